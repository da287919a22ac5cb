"""Nothing that we write is more open than its source, or than the file that it replaces."""

import os
import stat
import sys

import pytest

from convert_large import convert, convert_batch, inspect
from convert_large.pipeline import Pipeline
from convert_large.stages import Loader, Split, Writer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes_in(folder):
    return {mode_of(path) for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
@pytest.mark.parametrize(
    ("given", "expected"), [(0o600, 0o600), (0o640, 0o640), (0o444, 0o644), (0o777, 0o644)]
)
async def test_output_follows_the_most_private_source_file(name, given, expected, source, out):
    for path in source.parent.iterdir():
        path.chmod(given if path.name == name else 0o644)
    await convert(source, out)
    await inspect(source, html=out / "page.html")
    assert modes_in(out) == {expected}


async def test_replaced_private_output_stays_private(source, out):
    await convert(source, out)
    (out / "model.onnx").chmod(0o600)
    await convert(source, out, dtype="fp16", overwrite=True)
    assert modes_in(out) == {0o600}


async def test_rights_of_one_group_do_not_pass_to_another(source, out):
    others = {*os.getgroups(), *([] if os.geteuid() else [12345])} - {os.getegid()}
    if not others:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs a second group")
    os.chown(source, -1, others.pop())
    source.chmod(0o640)
    await convert(source, out)
    assert modes_in(out) == {0o600}


async def test_unfinished_work_is_private_too(source, out):
    source.chmod(0o600)
    seen = set()
    await Pipeline(Loader(source), lambda _: seen.update(modes_in(out)), Split(), Writer(out)).run()
    assert seen == {0o700}


async def test_batch_keeps_the_modes_of_side_files_and_folders(source, out):
    (private := source.with_name("private")).mkdir(0o700)
    for path, mode in {"a.json": 0o600, "b.json": 0o644, "private/c.json": 0o644}.items():
        (source.parent / path).touch(mode)
    out.mkdir()
    (out / "b.json").write_text("old")
    (out / "b.json").chmod(0o640)
    assert (await convert_batch(source.parent, out, overwrite=True)).ok
    assert [mode_of(out / n) for n in ("a.json", "b.json", private.name)] == [0o600, 0o640, 0o700]
