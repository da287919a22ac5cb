"""Ways in which a stage could go wrong without a word."""

import hashlib
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from convert_large import OutputError, SettingsError, StageError, convert
from convert_large.jobs.calibrate.work import Work
from convert_large.pipeline import Map, Pipeline, Source, Stage
from convert_large.stages import Cast, Clip, Loader, Quantize, Split, Writer
from tests import reference
from tests.cases import write_case
from tests.models import arrays_of, chain, contents, layered, model_of, node, save, weight

MANUAL = (Path(__file__).parents[2] / "docs/stages.md").read_text("utf-8")


def from_the_manual(name):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        if f"class {name}" in block or "class HalfStorage" in block:
            exec(re.split(r"\n(?:report = )?await ", block)[0], names)
    return names[name]


async def test_stages_with_one_treatment_do_not_merge_what_they_treat_differently(tmp_path, out):
    class Scale(Stage):
        def __init__(self, tensor, factor):
            self.tensor, self.factor = tensor, factor

        def wants(self, tensor):
            return tensor.name == self.tensor

        def treatment(self, tensor):
            return "scale"

        def process(self, chunk):
            chunk.values *= self.factor

    source = write_case(tmp_path, "tied_weights")
    await Pipeline(Loader(source), Scale("kernel", 2), Scale("tied", 4), Split(), Writer(out)).run()
    before, after = arrays_of(source), arrays_of(out / "model.onnx")
    np.testing.assert_equal([after["kernel"], after["tied"]], [before["tied"] * n for n in (2, 4)])


class Named(Stage):
    identity = "named"


class Configured(Stage):
    def __init__(self):
        self.identity = "configured"


@pytest.mark.parametrize("parent", [Clip, Named, Configured])
async def test_identity_is_not_inherited(parent, source, out):
    def job(factor, own=False):
        class Scaled(parent):
            def process(self, chunk):
                chunk.values *= factor

        class Known(Scaled):
            def __init__(self):
                super().__init__()
                self.identity = [self.identity, factor]

        stage = Known() if own else Scaled()
        return Pipeline(Loader(source), stage, Split(), Writer(out, overwrite=True)).run()

    for factor in (2, 4):
        await job(factor)
        np.testing.assert_equal(
            arrays_of(out / "model.onnx")["w1"], arrays_of(source)["w1"] * factor
        )
    assert [(await job(8, own=True)).effort.up_to_date for _ in range(2)] == [False, True]


async def test_hook_that_would_never_run_is_refused(source):
    class Batched(Stage):
        async def process_batch(self, chunks):
            pass

    class Picky(Stage):
        async def wants(self, tensor):
            return False

    for stage, cause in [(Batched(), "process_batch"), (Picky(), "wants must be a plain")]:
        with pytest.raises(SettingsError, match=cause):
            await Pipeline(Loader(source), stage).run()


async def test_hooks_of_a_subclass_of_the_loader_or_the_writer_run(source, out):
    calls = []

    class Reading(Loader):
        def process(self, chunk):
            super().process(chunk)
            chunk.values *= 2

    class Watching(Writer):
        def process(self, chunk):
            calls.append(chunk.tensor.name)
            super().process(chunk)

        def finish(self, run):
            calls.append((out / "model.onnx").exists())

    await Pipeline(Reading(source), Split(), Watching(out)).run()
    assert (set(calls[:-1]), calls[-1]) == (set(arrays_of(source)), True)
    np.testing.assert_equal(arrays_of(out / "model.onnx")["w1"], arrays_of(source)["w1"] * 2)


@pytest.mark.parametrize("name", ["w1", "floor"])
async def test_writer_that_is_not_given_a_chunk_commits_nothing(name, source, out):
    class Forgetful(Writer):
        def process(self, chunk):
            if chunk.tensor.name != name:
                super().process(chunk)

    with pytest.raises(StageError, match=f"'{name}' never got to"):
        await Pipeline(Loader(source), Split(), Forgetful(out)).run()
    assert not (out / "model.onnx").exists()


async def test_subclass_of_a_stage_that_edits_nothing_may_edit(source, out):
    class Renaming(Clip):
        def plan(self, plan):
            plan.model.graph.initializer.append(weight("extra"))

    await Pipeline(Loader(source), Renaming(), Map(lambda c: c.values * 2), Writer(out)).run()
    expected = onnx.numpy_helper.to_array(weight("extra")) * 2
    np.testing.assert_equal(arrays_of(out / "model.onnx")["extra"], expected)


async def test_flags_of_the_first_release_do_no_harm(source, out):
    class Flagged(Stage):
        borrows = takes_turns = reports_changes = True

        def process(self, chunk):
            chunk.values *= 2

    await Pipeline(Loader(source), Flagged(), Split(), Writer(out)).run()
    np.testing.assert_equal(arrays_of(out / "model.onnx")["w1"], arrays_of(source)["w1"] * 2)


async def test_new_kernel_starts_over(source, out, monkeypatch):
    def job(stop=""):
        gate = Map(lambda chunk: 1 / 0 if chunk.tensor.name == stop else None, identity=1)
        stages = Loader(source, chunk_size="16KiB"), gate, Cast(), Split(), Writer(out)
        return Pipeline(*stages, max_memory="32KiB").run()

    with pytest.raises(ZeroDivisionError):
        await job("w3")
    monkeypatch.setattr(Cast, "_kernel_version", Cast._kernel_version + 1)
    report = await job()
    assert (report.effort.bytes_resumed, "another version" in report.notices[0]) == (0, True)


@pytest.mark.parametrize(
    ("stage", "version", "digest"),
    [
        (Clip(), 0, "0882c4f0ed7d"),
        (Cast("fp16"), 0, "f6e3da695944"),
        (Cast("bf16"), 0, "2bfaa573ba73"),
        (Quantize("int4"), 1, "c36a91d6e3c7"),
        (Quantize("int8"), 1, "f447bbdff064"),
    ],
)
async def test_kernel_that_gives_other_bytes_has_another_version(stage, version, digest, out):
    """If this fails, raise the stage's `_kernel_version`, and put both new values here."""
    values = (np.arange(64 * 64) ** 2 % 1021 - 500).astype(np.float32).reshape(64, 64) / 7
    values[3, 5] = 99 if isinstance(stage, Quantize) else 1e5
    if isinstance(stage, Cast):  # It would keep a small weight with that value in float32.
        values = np.concatenate([values, *[values.clip(max=99)] * 4])
    nodes = chain("t = Tanh x \n h = MatMul t w \n y = MatMul h h")
    model = model_of(nodes, [onnx.numpy_helper.from_array(values, "w")])
    await Pipeline(Loader(model), stage, Split(size_threshold=100), Writer(out)).run()
    actual = hashlib.sha1((out / "model_0.onnx.data").read_bytes()).hexdigest()[:12]
    assert (stage._kernel_version, actual) == (version, digest)


@pytest.mark.parametrize("dry_run", [False, True])
async def test_source_is_started_before_it_is_read_for_planning(dry_run):
    calls = []

    class Opened(Source):
        def plan(self, plan):
            plan.load(model_of([], [onnx.TensorProto(name="w", data_type=1, dims=[4])]))

        async def start(self, run):
            calls.append("start")

        def process(self, chunk):
            calls.append("process")
            return np.ones(4, np.float32)

        def close(self):
            calls.append("close")

    class Peeking(Stage):
        def plan(self, plan):
            assert plan.read(plan.tensors[0]).sum() == 4

    pipeline = Pipeline(Opened(), Peeking())
    await (pipeline.dry_run() if dry_run else pipeline.run())
    assert calls == ["start", *["process"] * (1 if dry_run else 2), "close"]


@pytest.mark.parametrize(("example", "error"), [("HalfStorage", 1e-3), ("Int8Rows", 2e-2)])
@pytest.mark.parametrize(
    "name",
    [
        "one_data_file", "constant_nodes", "if_branches", "loop_with_nested_if", "local_function",
        "function_attributes", "sparse_inline", "tied_weights", "one_huge_tensor",
    ],
)  # fmt: skip
async def test_stages_of_the_manual_work_wherever_a_weight_lies(
    name, example, error, tmp_path, out
):
    source = write_case(tmp_path, name)
    stages = Loader(source, chunk_size=4096), Clip(everything=True), from_the_manual(example)()
    report = await Pipeline(*stages, Split(), Writer(out)).run()

    expected = reference.normalised(source, clip=True)
    if reference.passes_checker(expected):
        onnx.checker.check_model(report.model, full_check=True)
    feeds = dict(np.load(source.with_name("inputs.npz")))
    before, after = (reference.session(m).run(None, feeds)[0] for m in (expected, report.model))
    assert np.linalg.norm(after - before) <= error * np.linalg.norm(before)
    has_operands = name not in ("function_attributes", "sparse_inline")
    assert (reference.normalised(report.model) != expected) == has_operands


async def test_edit_that_makes_a_name_twice_is_refused(tmp_path, out):
    class Renaming(Stage):
        def plan(self, plan):
            plan.tensors[0].place.proto.name = "other"  # A Constant goes by its output's name.
            plan.model.graph.node.insert(0, node("Identity", ["other"], [plan.tensors[0].name]))

    with pytest.raises(StageError, match="makes 'a' twice"):
        await Pipeline(
            Loader(write_case(tmp_path, "constant_nodes")), Renaming(), Writer(out)
        ).run()


async def test_model_is_calibrated_only_if_there_is_work_to_do(tmp_path, out, monkeypatch):
    source, runs, real = save(layered(), tmp_path / "model.onnx"), [], Work.run
    monkeypatch.setattr(Work, "run", lambda *args: runs.append(1) or real(*args))
    for name, scale in [("a", 1), ("b", 100)]:
        np.savez(tmp_path / name, x=np.full((1, 250), scale, np.float32))
    options = {"dtype": "fp16", "calibrate": tmp_path / "a.npz"}

    await convert(source, out, dry_run=True, **options)
    assert not runs
    first, files = await convert(source, out, **options), contents(out)
    again = await convert(source, out, **options)
    assert (again, again.effort.up_to_date, contents(out)) == (first, True, files)
    with pytest.raises(OutputError, match="already exists"):
        await convert(source, out, dtype="fp16", calibrate=tmp_path / "b.npz")
    assert len(runs) == 1
    assert first.retyped != (await convert(source, tmp_path / "plain", dtype="fp16")).retyped


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": False, "naming": "transformers-js"}, "`naming` has no use with `split=False`"),
        ({"split": False, "cluster": "tcp://127.0.0.1:1", "dry_run": True}, "`cluster` has no use"),
        ({"clip": False, "keep": "w"}, "`keep` has no use with `clip=False`"),
        ({"max_shard_size": "5G"}, "`max_shard_size` '5G' is ambiguous"),
    ],
)
async def test_option_that_would_be_ignored_is_refused_by_its_keyword(
    options, message, source, out
):
    with pytest.raises(SettingsError, match=message):
        await convert(source, out, **options)
