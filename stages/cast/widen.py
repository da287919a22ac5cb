"""The WidenBF16 stage."""

from convert_large.pipeline import Chunk, Plan, Stage, Tensor
from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.flow import Flow
from convert_large.pipeline.graph.inlining import inlined
from convert_large.pipeline.graph.signatures import BFLOAT16, FLOAT
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.numbers.casts import widened
from convert_large.pipeline.stage import Tuning
from convert_large.stages.cast.new_types import NewTypes
from convert_large.stages.cast.rewrite import Rewrite


class WidenBF16(Stage):
    """Make a BF16 model compute in float32, as onnxruntime's CPU provider needs.

    Its inputs and outputs become float32 too, and its weights stay as they are stored.
    """

    concurrency = None
    borrows = True
    identity = True
    _tuning = Tuning(takes_turns=True)

    def plan(self, plan: Plan) -> None:
        if not any(tensor.data_type == BFLOAT16 for tensor in plan.tensors):
            return
        flow = Flow(graph := TypedGraph(inlined(plan.model), plan.walk))
        typing, main = NewTypes(flow, BFLOAT16), graph.main
        for value in ((main, info.name) for info in body(main).input):
            if graph.types.get(value) == BFLOAT16 and value not in graph.constants:
                typing.made[value] = FLOAT
        for index, name in enumerate(main.outputs):
            if graph.types.get((main, name)) == BFLOAT16:
                typing.wanted[main, index] = FLOAT
        for step in flow.steps:
            typing.assign(step, FLOAT)
        if Rewrite(plan, typing).apply():
            plan.notices.append(
                "The source is BF16, which onnxruntime cannot compute with on a CPU. The model now "
                "takes, computes and returns float32. For BF16, pass `compute='bf16'`."
            )

    def wants(self, tensor: Tensor) -> bool:
        return False  # Only those that it retypes.

    def treatment(self, tensor: Tensor) -> str:
        return "cast"

    def process(self, chunk: Chunk) -> None:
        for output in chunk.outputs:
            output.values = widened(chunk.values)
