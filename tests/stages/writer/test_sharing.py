"""On a real XFS, unchanged chunks share the source's blocks and the bytes stay the same."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from convert_large import ModelError, verify
from convert_large.pipeline import Map, Pipeline, Stage
from convert_large.stages import Cast, Clip, Loader, Quantize, Split, Writer
from tests.models import contents, layered, model_of, node, save, tensor

MIB = 2**20
unable = pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="module")
def mounted(tmp_path_factory):
    if not shutil.which("mkfs.xfs") or os.geteuid():
        unable("making an XFS takes xfsprogs and root")
    point = tmp_path_factory.mktemp("xfs")
    image = point.with_suffix(".img")
    image.touch()
    os.truncate(image, 400 * MIB)
    subprocess.run(["mkfs.xfs", "-q", "-m", "reflink=1", image], check=True)
    if subprocess.run(["mount", "-o", "loop", image, point]).returncode:
        unable("this machine cannot mount an XFS image")
    yield point
    subprocess.run(["umount", point], check=True)
    image.unlink()


@pytest.fixture
def xfs(mounted):
    return Path(tempfile.mkdtemp(dir=mounted))


def matrices(path, first=1024, external=True):
    """Save a vector of `first` values and two matrices of 4 MiB, the last with one outlier."""
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024))
    b[300, 5] = 1e9
    weights = [tensor("first", np.ones(first)), tensor("a", a), tensor("b", b)]
    nodes = [node("MatMul", ["x", "a"], ["h"]), node("MatMul", ["h", "b"], ["y"])]
    return save(model_of(nodes, weights, {"x": [1, 1024]}, {"y": [1, 1024]}), path, external)


def job(source, out, *middle, **options):
    return Pipeline(Loader(source, chunk_size=MIB), *middle, Writer(out, **options)).run()


def shared_bytes(folder):
    """Ask the file system, which lists each extent's length in sectors and then its flags."""
    total = 0
    for path in folder.glob("*.onnx*"):
        listing = subprocess.check_output(["xfs_io", "-r", "-c", "fiemap -v", path], text=True)
        for *_, sectors, flags in (row.split() for row in listing.splitlines()[2:]):
            total += int(sectors) * 512 if flags[:2] == "0x" and int(flags, 16) & 0x2000 else 0
    return total


class Doubling(Clip):
    def process(self, chunk):
        super().process(chunk)
        chunk.values *= 2


class Watching(Stage):
    identity = True

    def process(self, chunk):
        assert chunk.values.size


def negate(chunk):
    chunk.values *= -1


@pytest.mark.parametrize("direct_io", [True, False])
@pytest.mark.parametrize(
    ("middle", "mib"),
    [
        (lambda: [Clip(), Split()], 7),
        (lambda: [Split("5MiB")], 8),
        (lambda: [Watching(), Clip(), Split()], 7),
        (lambda: [Cast(keep="a"), Split()], 4),
        (lambda: [Quantize("int8"), Split()], 0),
        (lambda: [Map(negate, identity=1), Split()], 0),
        (lambda: [Doubling(), Split()], 0),
        (lambda: [Clip()], 0),
    ],
    ids=["clip", "shards", "watched", "kept", "int8", "function", "subclass", "inline"],
)
async def test_only_unchanged_chunks_are_shared(xfs, out, middle, mib, direct_io):
    source = matrices(xfs / "source" / "model.onnx")
    await job(source, xfs / "out", *middle(), direct_io=direct_io)
    await job(source, out, *middle())  # Another file system, so all of it is written.
    assert contents(xfs / "out") == contents(out)
    assert shared_bytes(xfs / "out") == mib * MIB


@pytest.mark.parametrize(
    "make",
    [
        lambda path: matrices(path, first=1000),
        lambda path: matrices(path, external=False),
        lambda path: save(layered(width=300), path),
    ],
    ids=["offset", "inline", "length"],
)
async def test_values_that_are_not_whole_blocks_are_written(xfs, out, make):
    source = make(xfs / "source" / "model.onnx")
    for folder in (xfs / "out", out):
        await job(source, folder, Clip(), Split())
    assert contents(xfs / "out") == contents(out)
    assert shared_bytes(xfs / "out") == 0


async def test_source_and_output_stay_independent(xfs):
    source = matrices(xfs / "source" / "model.onnx")
    before = contents(source.parent)
    for name in ("kept", "spoilt"):
        await job(source, xfs / name, Clip(), Split())

    with (xfs / "spoilt" / "model_0.onnx.data").open("r+b") as file:
        file.write(bytes(8 * MIB))
    assert contents(source.parent) == before
    with source.with_name("model.onnx.data").open("r+b") as file:
        file.write(bytes(8 * MIB))
    assert not (await verify(xfs / "kept")).damage
    assert (await verify(xfs / "spoilt")).damage


async def test_source_that_changes_after_its_read_is_not_shared(xfs):
    source = matrices(xfs / "source" / "model.onnx")

    class Meddling(Stage):
        identity = True

        def process(self, chunk):
            if (chunk.tensor.name, chunk.stop) == ("b", chunk.tensor.size):
                with source.with_name("model.onnx.data").open("r+b") as file:
                    file.seek(-4, os.SEEK_END)
                    file.write(bytes(4))

    with pytest.raises(ModelError, match="changed during the conversion"):
        await job(source, xfs / "out", Meddling(), Split())
    assert not (xfs / "out" / "model.onnx").exists()
