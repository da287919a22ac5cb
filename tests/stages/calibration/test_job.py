"""Calibration's data, its costs, and its way of resuming."""

import asyncio
import random
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import distributed
import numpy as np
import psutil
import pytest

from convert_large import (
    ModelError,
    OutputError,
    SettingsError,
    calibrate_weights,
    convert,
    convert_batch,
    verify,
)
from convert_large.jobs.calibrate import work
from convert_large.pipeline import Advanced, Map, Pipeline, Started
from convert_large.stages import Loader, Quantize, Split, Writer
from tests import processes
from tests.models import contents, save
from tests.stages.calibration.models import (
    error,
    gated,
    language_model,
    network,
    saved_rows,
)

AUTO = {"dtype": "int4", "calibrate": "auto"}
UNSEEN = "Rain is expected by the weekend, the forecast says; take 2 coats (or 3).\n"
FEEDS = {"input_ids": np.array([list(UNSEEN.encode())])}


@pytest.fixture
def model(tmp_path):
    return language_model(tmp_path / "source")


async def plain_error(model, tmp_path):
    return error(model, (await convert(model, tmp_path / "plain", dtype="int4")).model, FEEDS)


def starts(events):
    return [e for e in events if isinstance(e, Started) and e.unit == "operation"]


@pytest.mark.parametrize("tied", [False, True])
async def test_auto_needs_no_data_and_its_progress_has_a_true_total(tied, tmp_path, out):
    model, events = language_model(tmp_path / "source", tied=tied), []
    report = await convert(model, out, listeners=[events.append], **AUTO)
    assert error(model, report.model, FEEDS) < 0.6 * await plain_error(model, tmp_path)
    steps = [e.nbytes for e in events if isinstance(e, Advanced) and e.model == "calibration"]
    assert [sum(steps)] == [event.total for event in starts(events)]
    assert max(steps) < sum(steps) / 8


async def test_without_a_tokenizer_it_uses_random_tokens_and_says_so(model, tmp_path, out):
    elsewhere = shutil.move(model.with_name("tokenizer.json"), tmp_path / "words.json")
    report = await convert(model, out, **AUTO)
    assert "random tokens" in report.notices[0]
    assert error(model, report.model, FEEDS) < await plain_error(model, tmp_path)
    assert not (await convert(model, tmp_path / "named", tokenizer=elsewhere, **AUTO)).notices


@pytest.mark.parametrize("text", ["a", "0 1 " * 50_000], ids=["short", "narrow"])
async def test_poor_text_still_gains(text, model, tmp_path, out):
    (tmp_path / "notes.txt").write_text(text)
    report = await convert(model, out, dtype="int4", calibrate=tmp_path / "notes.txt")
    assert error(model, report.model, FEEDS) < 0.7 * await plain_error(model, tmp_path)


async def test_data_is_part_of_the_fingerprint_however_it_is_saved(model, tmp_path, out):
    options, events = {"dtype": "int4", "calibrate": (notes := tmp_path / "notes.txt")}, []
    notes.write_bytes("naïve\ncafé".encode())
    first = await convert(model, out, **options)
    notes.write_bytes("naïve\r\ncafé\r\n".encode("utf-8-sig"))
    again = await convert(model, out, listeners=[events.append], **options)
    assert (again, again.effort.up_to_date, starts(events)) == (first, True, [])
    notes.write_text("other")
    with pytest.raises(OutputError, match="already exists"):
        await convert(model, out, listeners=[events.append], **options)
    assert not starts(events)


async def test_output_of_another_source_is_replaced(tmp_path, out):
    options = {"dtype": "int4", "calibrate": saved_rows(tmp_path), "overwrite": True}
    await convert(save(model := network(*gated()), tmp_path / "model.onnx"), out, **options)
    for tensor in model.graph.initializer:
        tensor.raw_data = (-np.frombuffer(tensor.raw_data, "f4")).tobytes()
    assert (
        error(model, (await convert(save(model, tmp_path / "model.onnx"), out, **options)).model)
        < 0.02
    )


@pytest.mark.parametrize("options", [{"dtype": "fp16"}, {"dtype": "int4", "compute": "fp16"}])
async def test_one_run_finds_the_peaks_too(options, model, out):
    events = []
    report = await convert(model, out, calibrate="auto", listeners=[events.append], **options)
    assert len(starts(events)) == 1
    assert '"peaks"' in (out / "model.manifest.json").read_text()
    assert error(model, report.model, FEEDS) < 0.1
    assert (await convert(model, out, calibrate="auto", **options)).effort.up_to_date


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b" \n", {}, "is empty"),
        ("text".encode("utf-16"), {}, "Save text as UTF-8"),
        (b"text", {"dtype": None}, "`calibrate` needs `dtype`"),
        (b"text", {"calibrate": None, "tokenizer": "t.json"}, "`tokenizer` needs `calibrate`"),
        (b"text", {"calibrate": {"input_ids": [[1]]}, "tokenizer": "t.json"}, "no use with arrays"),
    ],
)
async def test_unusable_data_names_the_cause(content, options, cause, model, tmp_path, out):
    (tmp_path / "notes.txt").write_bytes(content)
    with pytest.raises(SettingsError, match=cause):
        await convert(
            model, out, **{"dtype": "int4", "calibrate": tmp_path / "notes.txt"} | options
        )
    assert not out.exists()


async def test_models_that_the_data_does_not_suit_are_refused(model, out):
    with pytest.raises(SettingsError, match="takes no tokens"):
        await convert(network(*gated()), out, **AUTO)
    with pytest.raises(ModelError, match="has 257 rows, but gets the index 300"):
        await convert(model, out, dtype="int4", calibrate={"input_ids": [[1, 300]]})


async def test_costs_are_stated_first_and_too_little_memory_is_refused(model, out, monkeypatch):
    report = await convert(model, out, dry_run=True, **AUTO)
    assert "Calibration takes about 0:00:" in report.notices[-1]
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=-(2**40)))
    with pytest.raises(SettingsError, match=r"needs \d+.\d MB of memory"):
        await convert(model, out, **AUTO)
    assert not out.exists()


async def cancelled(model, out, share):
    """Return how many operations were done."""
    events = []

    def watch(event):
        events.append(event)
        if starts(events) and spent() > share * starts(events)[0].total:
            task.cancel()

    def spent():
        return sum(e.nbytes for e in events if isinstance(e, Advanced))

    with pytest.raises(asyncio.CancelledError):
        await (task := asyncio.ensure_future(convert(model, out, listeners=[watch], **AUTO)))
    return spent()


@pytest.mark.parametrize("damaged", [False, True])
async def test_resuming_redoes_at_most_a_layer_and_trusts_no_damaged_file(
    damaged, tmp_path, out, monkeypatch
):
    monkeypatch.setattr(work, "CHECKPOINT_SECONDS", 0)
    model, events = language_model(tmp_path / "source", layers=6), []
    await convert(model, tmp_path / "whole", **AUTO)
    done = await cancelled(model, out, 0.6)
    assert (out / ".model.calibration").stat().st_mode & 0o077 == 0
    if damaged:
        victim = next(p for p in (out / ".model.calibration").iterdir() if len(p.name) == 16)
        victim.write_bytes(victim.read_bytes()[::-1])
    await convert(model, out, listeners=[events.append], **AUTO)
    (start,) = starts(events)
    assert start.resumed == 0 if damaged else start.resumed >= done - start.total / 6
    assert contents(out) == contents(tmp_path / "whole")


# Dies after so many of the calls that change files, wherever in the job that is.
DYING = """
import os, signal, sys
from convert_large import convert_sync
from convert_large.jobs.calibrate import work
work.CHECKPOINT_SECONDS, left = 0, int(sys.argv[3])
def hook(event, arguments):
    global left
    if event in ("open", "os.rename", "os.remove") and sys.argv[2] in str(arguments[0]):
        if (left := left - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
convert_sync(sys.argv[1], sys.argv[2], dtype="int4", calibrate=sys.argv[4])
"""


async def test_run_killed_at_random_points_ends_with_the_same_bytes(model, tmp_path, out):
    np.savez(data := tmp_path / "ids.npz", input_ids=np.arange(1500).reshape(-1, 500) % 251)
    # In a process like the others, as the bytes depend on how many threads BLAS has.
    assert not processes.run(
        model, tmp_path / "whole", "--dtype=int4", "--calibrate", data
    ).returncode
    points, kills = random.Random(0), 0
    for allowance in range(20, 1000, 12):
        command = [
            sys.executable,
            "-c",
            DYING,
            model,
            out,
            str(points.randrange(10, allowance)),
            data,
        ]
        if not (code := (await asyncio.to_thread(subprocess.run, command)).returncode):
            break
        assert code == -signal.SIGKILL
        kills += 1
    assert kills > 3
    assert contents(out) == contents(tmp_path / "whole")
    assert (await verify(out)).ok


async def test_hand_built_pipeline_and_batch_give_the_same(model, tmp_path, out):
    whole = await convert(model, tmp_path / "whole", **AUTO)
    assert [item.report.changed for item in (await convert_batch([model], out, **AUTO)).models] == [
        whole.changed
    ]
    found = await calibrate_weights(Loader(model), Quantize("int4"), "auto", tmp_path / "work")

    async def run(source, folder, *earlier):
        quantize = Quantize("int4", calibration=found.weights)
        loader = Loader(source, chunk_size="16KiB")
        return await Pipeline(loader, *earlier, quantize, Split(), Writer(tmp_path / folder)).run()

    assert (await run(model, "own")).files[1].path.read_bytes() == whole.files[1].path.read_bytes()
    with pytest.raises(SettingsError, match="not what it was in calibration"):
        await run(model, "changed", Map(lambda chunk: chunk.values * 2))


async def test_cluster_gives_the_same(model, tmp_path, out):
    options = {
        "dtype": "int4",
        "calibrate": {"input_ids": FEEDS["input_ids"]},
        "max_shard_size": "20kB",
    }
    await convert(model, tmp_path / "whole", **options)
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None) as client:
        await convert(model, out, cluster=client, **options)
    assert contents(out) == contents(tmp_path / "whole")


async def test_remote_output_is_calibrated(bucket, model, tmp_path, s3, monkeypatch):
    whole = await convert(model, tmp_path / "whole", **AUTO)
    s3.put(f"{model.parent}/", f"{bucket}/model", recursive=True)
    report = await convert(f"{bucket}/model/model.onnx", f"{bucket}/out", **AUTO)
    assert report.files[1].path.read_bytes() == whole.files[1].path.read_bytes()


def test_command_states_the_cost_and_shows_both_errors(model, out):
    result = processes.run(model, out, "--dtype", "int4", "--calibrate", "auto")
    assert "of memory" in result.stderr
    assert "Uncalibrated" in result.stdout
