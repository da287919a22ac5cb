"""Users' own stages, sources and sinks."""

import asyncio

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from convert_large import SettingsError, StageError, verify
from convert_large.pipeline import Chunk, Map, Pipeline, Plan, Sink, Source, Stage
from convert_large.stages import Clip, Loader, Split, Writer
from tests import reference
from tests.cases import write_case
from tests.models import arrays_of, holding, model_of, node, save, tensor


def small_chunks(source):
    return Loader(source, chunk_size="16KiB")


def returning(chunk):
    return chunk.values * 2


def in_place(chunk):
    chunk.values *= 2


async def awaiting(chunk):
    await asyncio.sleep(0)
    return chunk.values * 2


@pytest.mark.parametrize("stage", [returning, in_place, awaiting, Map(returning, concurrency=3)])
async def test_function_changes_weights_and_nothing_else(stage, source, out):
    report = await Pipeline(small_chunks(source), Clip(), stage, Split(), Writer(out)).run()

    expected = {
        name: values
        if name == "shape"
        else reference.clipped(values) * (1 if name == "floor" else 2)
        for name, values in arrays_of(source).items()
    }
    np.testing.assert_equal(arrays_of(report.model), expected)


async def test_function_never_sees_shapes_or_formula_constants():
    constants = {"w": np.ones((4, 4)), "bases": [1e4, 5e5], "eps": 1e-5, "scales": [1, 2]}
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Pow", ["bases", "a"], ["b"]),
        node("Add", ["b", "eps"], ["c"]),
        node("Resize", ["c", "", "scales"], ["y"]),
    ]
    seen = []
    model = model_of(nodes, [tensor(name, values) for name, values in constants.items()])
    await Pipeline(Loader(model), lambda chunk: seen.append(chunk.tensor.name)).run()
    assert seen == ["w"]


async def test_function_that_goes_by_name_unties_weights(tmp_path, out):
    def double_one(chunk):
        return chunk.values * (2 if chunk.tensor.name == "tied" else 1)

    source = write_case(tmp_path, "tied_weights")
    report = await Pipeline(Loader(source), double_one, Split(), Writer(out)).run()
    before, after = arrays_of(source), arrays_of(report.model)
    np.testing.assert_equal(after, before | {"tied": before["tied"] * 2})


async def test_stream_yields_in_plan_order_and_kept_arrays_stay(source):
    pipeline = Pipeline(small_chunks(source), Clip(), max_memory="64KiB", workers=4)
    async with pipeline.stream() as chunks:
        kept = [(chunk.tensor.name, chunk.start, chunk.values) async for chunk in chunks]

    names = list(expected := arrays_of(source))
    order = [(names.index(name), start) for name, start, _ in kept]
    assert order == sorted(set(order))
    for name, values in expected.items():
        streamed = np.concatenate([part for owner, _, part in kept if owner == name])
        np.testing.assert_equal(streamed, reference.clipped(values).ravel())
    assert len(chunks.report.changed) == 4


async def test_array_that_a_function_keeps_is_changed_by_no_later_stage(source):
    kept = []
    keep = lambda chunk: kept.append(chunk.values)  # noqa: E731
    await Pipeline(small_chunks(source), keep, Clip(), max_memory="64KiB").run()
    weights = [v.ravel() for name, v in arrays_of(source).items() if name[0] in "wb"]
    np.testing.assert_equal(np.concatenate(kept), np.concatenate(weights))


class HalfStorage(Stage):
    """Stores matrices as FP16. It rebuilds the graph's lists, so that every message moves."""

    def plan(self, plan):
        graph = plan.model.graph
        nodes = list(graph.node)
        for weight in plan.tensors:
            if len(weight.shape) == 2 or weight.name == "b0":
                plan.retype(weight, np.float16)
                weight.place.proto.name = f"{weight.name}_half"
                nodes.insert(0, node("Cast", [f"{weight.name}_half"], [weight.name], to=1))
        edited = onnx.GraphProto(node=nodes, initializer=graph.initializer[::-1])
        del graph.node[:], graph.initializer[:]
        graph.MergeFrom(edited)

    def wants(self, tensor):
        return False

    def process(self, chunk):
        return chunk.values.astype(np.float16)


@pytest.mark.parametrize("split", [[], [Split()]])
async def test_class_can_retype_rename_and_reorder_tensors(split, source, out):
    report = await Pipeline(small_chunks(source), Clip(), HalfStorage(), *split, Writer(out)).run()

    onnx.checker.check_model(report.model, full_check=True)
    after = arrays_of(report.model)
    for name in ("w0", "w5", "b0"):
        expected = reference.clipped(arrays_of(source)[name]).astype(np.float16)
        assert after[f"{name}_half"].dtype == expected.dtype
        np.testing.assert_array_equal(after[f"{name}_half"], expected)
    assert after["floor"] == -65504
    assert (await verify(out)).ok


async def test_class_can_add_drop_duplicate_and_read_tensors(tmp_path, out):
    class Edit(Stage):
        def plan(self, plan):
            graph = plan.model.graph
            total = plan.read(plan.tensors[1]).sum()
            with pytest.raises(StageError, match="64 KiB"):
                plan.read(plan.tensors[0])
            graph.initializer.extend([graph.initializer[0], tensor("sum", np.full(999, total))])
            graph.initializer[2].name = "twin"
            del graph.initializer[1]

    large = np.arange(50_000, dtype=np.float32)
    source = save(holding({"a": large, "b": np.ones(700, np.float32)}), tmp_path / "m.onnx")
    report = await Pipeline(small_chunks(source), Edit(), returning, Split(), Writer(out)).run()
    expected = {"a": large * 2, "twin": large * 2, "sum": np.full(999, 1400)}
    np.testing.assert_equal(arrays_of(report.model), expected)


async def test_own_source_and_sink_replace_loader_and_writer(out):
    class Counting(Source):
        def plan(self, plan):
            ramp = TensorProto(name="ramp", data_type=TensorProto.FLOAT, dims=[3_000_000])
            plan.load(model_of([node("Add", ["x", "ramp"], ["y"])], [ramp]), "ramp")

        async def process(self, chunk):
            return np.arange(chunk.start, chunk.stop, dtype=np.float32)

    class Collect(Sink):
        def start(self, run):
            self.shards = {name: bytearray(size) for name, size in run.plan.shards.items()}

        async def process(self, chunk):
            file, offset = chunk.address
            self.shards[file][offset : offset + chunk.nbytes] = chunk.values.tobytes()

    report = await Pipeline(Counting(), Clip(everything=True), Split(), Writer(out)).run()
    await Pipeline(Counting(), Clip(everything=True), Split(), sink := Collect()).run()
    np.testing.assert_equal(arrays_of(report.model)["ramp"], np.arange(3_000_000).clip(max=65504))
    assert sink.shards == {"ramp_0.onnx.data": (out / "ramp_0.onnx.data").read_bytes()}


def test_stages_work_alone():
    chunk = Chunk.of(np.float32([1, 1e9, -np.inf]))
    Clip().process(chunk)
    assert chunk.values.tolist() == [1, 65504, -np.inf]

    plan = Plan(holding({name: np.ones(1000, np.float32) for name in "abc"}))
    Split(max_shard_size=8192).plan(plan)
    assert plan.shards == {"model_0.onnx.data": 8096, "model_1.onnx.data": 4000}


@pytest.mark.parametrize(
    "wrong",
    [
        lambda chunk: chunk.values[:1],
        lambda chunk: chunk.values.astype(np.float64),
        lambda chunk: chunk.values.view(np.int32),
        lambda chunk: 0.0,
        lambda chunk: chunk.values.tolist(),
        lambda chunk: awaiting(chunk),
    ],
)
async def test_wrong_size_or_type_is_an_error(wrong, source, out):
    with pytest.raises(StageError):
        await Pipeline(Loader(source), wrong, Split(), Writer(out)).run()
    assert not list(out.iterdir())


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        ("CL", "must begin with a source"), ("", "must begin with a source"),
        ("LSC", "Clip cannot come after Split"), ("LWS", "Split cannot come after Writer"),
        ("LL", "one source"), ("LSS", "one layout"), ("LWW", "one sink"),
    ],
)  # fmt: skip
async def test_impossible_order_is_refused_when_planning(order, cause, source, out):
    make = {"L": lambda: Loader(source), "C": Clip, "S": Split, "W": lambda: Writer(out)}
    with pytest.raises(SettingsError, match=cause):
        await Pipeline(*(make[letter]() for letter in order)).run()
    assert not out.exists()


async def test_one_writer_cannot_serve_two_runs_at_once(source, out):
    writer = Writer(out)
    runs = [Pipeline(Loader(source, name=name), Split(), writer).run() for name in "ab"]
    first, second = await asyncio.gather(*runs, return_exceptions=True)
    reference.assert_converted(source, first.model, clip=False)
    assert isinstance(second, SettingsError)
