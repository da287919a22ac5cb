"""Make the library's graph load in more runtimes."""
# The libraries are not installed where the types are checked.
# mypy: ignore-errors

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

_KERNELS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_OLDER_OPSET, _OLDER_IR = 21, 10
# Up to opset 24, all other operators only gained types.
_NEWER = {"Attention", "RotaryEmbedding", "Swish", "TensorScatter"}


def tidy(model, standard):
    for key in [key for key in model.functions if key[1] in _KERNELS and not standard]:
        del model.functions[key]
    common.InlinePass()(model)
    common.RemoveUnusedFunctionsPass()(model)
    nodes = list(model.graph.all_nodes())
    if not any(node.op_type in _NEWER and not node.domain for node in nodes):
        for node in (node for node in nodes if node.op_type == "RMSNormalization"):
            _spell_out(node)
        model.opset_imports[""], model.ir_version = _OLDER_OPSET, _OLDER_IR
    common.RemoveUnusedOpsetsPass()(model)
    common.NameFixPass()(model)
    for part in (model, model.graph, *model.graph.all_nodes()):
        part.metadata_props.clear()  # They hold this machine's paths.
    model.graph.name = "main"
    for value in (v for v in (*model.graph.inputs, *model.graph.outputs) if v.shape is not None):
        # transformers.js sizes an empty cache by this name.
        value.shape = ir.Shape(["batch_size" if size == "batch" else size for size in value.shape])


def _spell_out(norm):
    """onnxruntime fuses these nodes again."""
    (data, gain), (result,), nodes = norm.inputs, norm.outputs, []

    def add(op, *inputs, **attributes):
        nodes.append(ir.node(op, inputs, attributes, name=f"{norm.name}/{len(nodes)}"))
        nodes[-1].outputs[0].name = nodes[-1].name
        return nodes[-1].outputs[0]

    def constant(values, dtype):
        return add("Constant", value=ir.tensor(np.array(values, dtype)))

    axis = norm.attributes.get_int("axis", -1)
    axes = constant(range(axis, 0 if axis < 0 else len(data.shape)), np.int64)
    mean = add("ReduceMean", add("Pow", data, constant(2, np.float32)), axes)
    epsilon = constant(norm.attributes.get_float("epsilon", 1e-5), np.float32)
    spelled = add("Mul", add("Div", data, add("Sqrt", add("Add", mean, epsilon))), gain)
    ir.convenience.replace_nodes_and_values(norm.graph, norm, [norm], nodes, [result], [spelled])
