"""What the Writer refuses, replaces and resumes."""

import asyncio
import errno
import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from convert_large import OutputError, SettingsError, convert, verify
from convert_large.pipeline import Map, Pipeline
from convert_large.stages import Clip, Loader, Split, Writer
from convert_large.stages.writer import destination, local
from tests import reference
from tests.models import contents, holding, layered, model_of, save


class Stop(Exception):
    pass


def job(source, out, stop_at=None, identity="v1", shard="600kB", **options):
    """A conversion in small chunks, which fails on reaching a (tensor, start)."""

    def gate(chunk):
        if (chunk.tensor.name, chunk.start) == stop_at:
            raise Stop

    stages = Loader(source, chunk_size="16KiB"), Map(gate, identity=identity), Clip(), Split(shard)
    return Pipeline(*stages, Writer(out, **options), max_memory="24KiB").run()


async def interrupted(source, out, **options):
    with pytest.raises(Stop):
        await job(source, out, ("w4", 40960), **options)
    assert not (out / "model.onnx").exists() or options.get("overwrite")


@pytest.fixture
async def clean(source, tmp_path):
    await job(source, tmp_path / "clean")
    return contents(tmp_path / "clean")


async def test_interrupted_run_resumes_inside_a_tensor_to_the_same_bytes_and_report(source, out):
    expected, files = await job(source, out), contents(out)
    shutil.rmtree(out)
    await interrupted(source, out)
    report = await job(source, out)
    assert report.effort.bytes_resumed == 4 * 250_000 + 4 * 40960
    assert (report, contents(out)) == (expected, files)


@pytest.mark.parametrize(
    "harm", ["torn tail", "damaged line", "no journal", "lost shard", "cut shard"]
)
async def test_harm_to_unfinished_work_only_costs_time(harm, source, out, clean, monkeypatch):
    monkeypatch.setattr(local, "CHECKPOINT_SECONDS", 0)
    await interrupted(source, out)
    journal, shard = out / ".model.partial/journal", out / ".model.partial/model_0.onnx.data"
    text = journal.read_bytes()
    match harm:
        case "torn tail":
            journal.write_bytes(text[:-20] + bytes(500))
        case "damaged line":
            journal.write_bytes(text.replace(b'"offset":32768', b'"offset":32769', 1))
        case "no journal":
            journal.unlink()
        case "lost shard":
            shard.unlink()
        case "cut shard":
            os.truncate(shard, 100_000)
    # Stopping again shows whether the journal still claims what has been recreated empty.
    with pytest.raises(Stop):
        await job(source, out, ("w5", 0) if harm == "torn tail" else ("w1", 8192))
    await job(source, out)
    assert contents(out) == clean


@pytest.mark.parametrize("change", ["source", "shard size", "identity"])
async def test_old_and_new_work_are_never_mixed(change, source, out, tmp_path):
    await interrupted(source, out)
    options = {"shard size": {"shard": "1MB"}, "identity": {"identity": "v2"}}.get(change, {})
    if change == "source":
        data = source.with_name("model.onnx.data")
        status = data.stat()
        data.write_bytes(bytes(status.st_size))
        os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    report = await job(source, out, **options)
    assert report.effort.bytes_resumed == 0
    assert any("starting over" in notice for notice in report.notices)
    await job(source, tmp_path / "fresh", **options)
    assert contents(out) == contents(tmp_path / "fresh")


async def test_stage_without_identity_is_never_resumed_or_skipped(source, out):
    await interrupted(source, out, identity=None)
    assert (await job(source, out, identity=None)).effort.bytes_resumed == 0
    with pytest.raises(OutputError, match="overwrite=True"):
        await job(source, out, identity=None)
    assert (await job(source, out, identity=None, overwrite=True)).effort.bytes_read > 0


@pytest.mark.parametrize("overwrite", [False, True])
async def test_finished_conversion_is_not_repeated(overwrite, source, out):
    first = await convert(source, out)
    stamps = [path.stat().st_mtime_ns for path in (out, *out.iterdir())]
    again = await convert(source, out, overwrite=overwrite, workers=1, max_memory="9MB")
    assert (again, again.effort.up_to_date) == (first, True)
    assert [path.stat().st_mtime_ns for path in (out, *out.iterdir())] == stamps


async def test_damaged_output_is_not_up_to_date_and_overwrite_mends_it(source, out, clean):
    await job(source, out)
    await asyncio.sleep(0.02)  # File times are coarse.
    with (out / "model_1.onnx.data").open("r+b") as file:
        file.write(b"oops")
    with pytest.raises(OutputError, match=r"model_1\.onnx\.data is damaged"):
        await job(source, out)
    await job(source, out, overwrite=True)
    assert contents(out) == clean


@pytest.mark.parametrize("way", ["cp -p", "mv", "all copied", "graph and manifest"])
async def test_wrong_file_of_the_right_size_is_not_up_to_date(way, source, out, tmp_path):
    other = tmp_path / "other"
    await convert(save(layered(seed=1), tmp_path / "seed/model.onnx"), other)
    await convert(source, out)
    if way == "graph and manifest":
        for name in ("model.onnx", "model.manifest.json"):
            shutil.copy(out / name, other)
        out = other
    else:
        move = shutil.move if way == "mv" else shutil.copy2
        move(other / "model_0.onnx.data", out / "model_0.onnx.data")
    if way == "all copied":
        out = shutil.copytree(out, tmp_path / "copy")
    with pytest.raises(OutputError, match="is damaged in tensor"):
        await convert(source, out)


async def test_untouched_output_is_not_read_again(source, out, monkeypatch):
    await convert(source, out)
    monkeypatch.setattr(destination, "find_damage", None)
    assert (await convert(source, out)).effort.up_to_date


@pytest.mark.parametrize("name", ["model.onnx", "model_0.onnx.data", "model.manifest.json"])
async def test_file_in_the_way_needs_overwrite(name, source, out):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(OutputError, match=f"{name} already exists"):
        await convert(source, out)
    assert [path.name for path in out.iterdir()] == [name]
    reference.assert_converted(source, (await convert(source, out, overwrite=True)).model)


async def test_overwrite_keeps_the_old_model_until_the_commit_and_removes_only_ours(
    source, out, clean
):
    await convert(source, out, max_shard_size="300kB", clip=False)
    theirs = {"notes.txt": b"keep", "model_99.onnx.data": b"not in the manifest"}
    for name, content in theirs.items():
        (out / name).write_bytes(content)
    await interrupted(source, out, overwrite=True)
    reference.assert_converted(source, out / "model.onnx", clip=False)
    await job(source, out, overwrite=True)
    assert contents(out) == clean | theirs


async def test_manifest_cannot_make_overwrite_remove_other_files(source, out):
    await convert(source, out, max_shard_size="300kB")
    manifest = json.loads((path := out / "model.manifest.json").read_text())
    manifest["files"][-1]["name"] = "../precious"
    path.write_text(json.dumps(manifest))
    (precious := out.parent / "precious").write_text("mine")
    await convert(source, out, overwrite=True)
    assert precious.exists()


@pytest.mark.parametrize(
    "way", ["same folder", "local://", "file://", "linked folder", "symlink", "hard link"]
)
async def test_output_never_replaces_a_source_file(way, source, out):
    before = contents(source.parent)
    if way == "same folder":
        out = source.parent
    elif "://" in way:
        out = f"{way}{source.parent}"
    elif way == "linked folder":
        out.symlink_to(source.parent)
    else:
        out.mkdir()
        link = os.symlink if way == "symlink" else os.link
        link(source.with_name("model.onnx.data"), out / "model_0.onnx.data")
    with pytest.raises(OutputError, match="would replace the source"):
        await convert(source, out, overwrite=True)
    assert contents(source.parent) == before


async def test_output_may_lie_beside_its_source_under_another_name(source):
    report = await convert(source, source.with_name("small.onnx"))
    assert [file.path.name for file in report.files] == ["small.onnx", "small_0.onnx.data"]
    reference.assert_converted(source, report.model)


async def test_too_little_disk_is_found_first_and_a_dry_run_says_so(source, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=10**6))
    with pytest.raises(OutputError, match=r"needs 1\.6 MB, but 1\.0 MB is free"):
        await convert(source, out)
    plan = await convert(source, out, dry_run=True)
    assert "not enough disk space" in plan.notices[0]
    assert not out.exists()


async def test_dry_run_plans_the_very_files(source, out):
    plan = await convert(source, out, dry_run=True, max_shard_size="600kB")
    assert plan.files == (await convert(source, out, max_shard_size="600kB")).files
    assert plan.effort.disk_needed >= sum(map(len, contents(out).values()))


async def test_one_file_over_2_gib_is_refused_up_front(tmp_path, out):
    weight = onnx.TensorProto(name="w", data_type=1, dims=[2**29], data_location=1)
    weight.external_data.add(key="location", value="w")
    (source := tmp_path / "m.onnx").write_bytes(model_of([], [weight]).SerializeToString())
    (tmp_path / "w").touch()
    os.truncate(tmp_path / "w", 2**31)
    with pytest.raises(SettingsError, match="at most 2 GiB"):
        await convert(source, out, split=False)
    assert not out.exists()


async def test_second_run_into_one_output_is_refused(source, out):
    running, go_on = asyncio.Event(), asyncio.Event()

    async def pause(chunk):
        running.set()
        await go_on.wait()

    first = asyncio.create_task(Pipeline(Loader(source), pause, Split(), Writer(out)).run())
    await running.wait()
    with pytest.raises(OutputError, match="another run"):
        await convert(source, out, overwrite=True)
    await convert(source, out / "other.onnx")
    go_on.set()
    reference.assert_converted(source, (await first).model, clip=False)


async def test_failed_sync_is_never_followed_by_a_claim(source, out, monkeypatch):
    """After a failed writeback, Linux drops the data and lets the next fsync succeed."""
    monkeypatch.setattr(local, "CHECKPOINT_SECONDS", 0)
    shard, real, failed = out / ".model.partial/model_0.onnx.data", os.fsync, []

    def fsync(fd):
        if not failed and shard.exists() and os.path.samestat(os.fstat(fd), shard.stat()):
            failed.append(shard.write_bytes(bytes(shard.stat().st_size)))
            raise OSError(errno.EIO, "Input/output error")
        real(fd)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OutputError, match="Input/output error"):
        await Pipeline(Loader(source, chunk_size="16KiB"), Clip(), Split(), Writer(out)).run()
    report = await Pipeline(Loader(source, chunk_size="16KiB"), Clip(), Split(), Writer(out)).run()
    reference.assert_converted(source, report.model)


async def test_many_shards_and_files_need_few_descriptors(tmp_path, out):
    resource = pytest.importorskip("resource")
    model = holding({f"t{i}": np.full(300, i, np.float32) for i in range(600)})
    source = tmp_path / "m.onnx"
    onnx.save(model, source, save_as_external_data=True, all_tensors_to_one_file=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        report = await convert(source, out, max_shard_size=2000)
        assert (await verify(out)).ok
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(report.files) == 601
    reference.assert_converted(source, report.model)
