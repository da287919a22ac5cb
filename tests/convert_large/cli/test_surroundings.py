"""The command in hard places: lost displays, lean builds of Python, and disks without locks."""

import errno
import os
import subprocess
import sys
import threading

import onnx
import pytest

from convert_large import OutputError, convert, convert_sync, verify_sync
from convert_large.pipeline import Pipeline
from convert_large.pipeline.storage import locks
from convert_large.stages import Loader, Split, Writer
from tests import processes, reference
from tests.cases.building import set_entry

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's devices and calls")
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def patched(code, *arguments):
    program = f"{code}\nfrom convert_large.cli import main\nmain()"
    return subprocess.run([sys.executable, "-c", program, *arguments], timeout=60).returncode


def shell(line, *arguments):
    command = ["bash", "-c", f"set -o pipefail; {line}", "-", *processes.COMMAND, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    "line",
    [
        '"$@" 2>&1 | true',
        'FORCE_COLOR=1 TTY_INTERACTIVE=1 "$@" 2>&1 | true',
        '"$@" --json 2>&1 | true',
        '"$@" 2>/dev/full',
        '"$@" >&- 2>&-',
    ],
)
def test_lost_display_stops_nothing(line, source, out):
    assert shell(line, source, out, "--keep", "none").returncode == 0
    assert verify_sync(out).ok


@pytest.mark.parametrize("flags", [[], ["--json"], ["--help"]])
def test_full_stdout_gets_one_line(flags, source, out):
    result = shell('"$@" >/dev/full', source, out, *flags)
    message = "error: cannot write to standard output: No space left on device.\n"
    assert (result.returncode, result.stderr) == (1, message)
    assert flags == ["--help"] or verify_sync(out).ok


@pytest.mark.parametrize("leave", [SystemExit, KeyboardInterrupt])
def test_listener_that_exits_does_not_hang_the_caller(leave, source, out):
    def listen(event):
        if type(event).__name__ == "Advanced":
            raise leave

    threads = threading.active_count()
    with pytest.raises(leave):
        convert_sync(source, out, listeners=[listen])
    assert threading.active_count() == threads
    assert convert_sync(source, out).model.exists()


@pytest.mark.parametrize(
    "words",
    ["{m} {o}", "batch {m} {o}", "{m} {o} --trace {o}.json", "inspect {m} --html {o}.html"],
)
def test_deleted_current_folder_matters_only_to_relative_paths(words, source, out, tmp_path):
    line = f'mkdir {tmp_path}/gone; cd {tmp_path}/gone; rmdir ../gone; "$@"'
    assert shell(line, *words.format(m=source, o=out).split()).returncode == 0
    result = shell(line, *words.format(m=source, o="out").split())
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "current folder no longer exists" in result.stderr


@pytest.mark.parametrize("command", [[], ["inspect"], ["batch", "--overwrite"]])
def test_data_file_that_the_locale_cannot_spell_gets_one_line(command, source, out):
    model = onnx.load(source, load_external_data=False)
    set_entry(model.graph.initializer[2], "location", "é.data")
    source.write_bytes(model.SerializeToString())
    out.mkdir()
    paths = [source] if command == ["inspect"] else [source, out]
    result = processes.run(*command, *paths, env=os.environ | ASCII)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Use a UTF-8 locale" in result.stderr


@pytest.mark.parametrize(
    "lack",
    [
        "fcntl.F_GET_SEALS mmap.MADV_HUGEPAGE os.posix_fadvise os.setxattr os.getxattr",
        "os.O_DIRECT",
        "os.preadv",
        "os.pwritev",
        "os.posix_fallocate",
    ],
)
def test_python_that_lacks_constants_and_calls(lack, source, out):
    code = "import fcntl, mmap, os, sys, onnx; sys.modules['ctypes'] = None\n" + "".join(
        "vars({}).pop('{}', None)\n".format(*name.split(".")) for name in lack.split()
    )
    assert [patched(code, source, out) for _ in range(2)] == [0, 0]
    reference.assert_converted(source, out / "model.onnx")


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def no_flock(request, monkeypatch):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    return request.param


def test_without_flock_a_run_killed_on_another_host_blocks_nobody(no_flock, source, out):
    code = f"""
import fcntl, os, socket
from convert_large.stages import Clip
from convert_large.pipeline.storage import locks
def refuse(*_): raise OSError({no_flock}, "")
fcntl.flock, socket.gethostname, locks.LEASE_SECONDS = refuse, lambda: "another-host", 0.5
Clip.process = lambda *_: os._exit(9)
"""
    assert patched(code, source, out) == 9
    assert b"another-host" in (out / ".model.partial/lock.lease").read_bytes()
    reference.assert_converted(source, convert_sync(source, out).model)
    assert not (out / ".model.partial").exists()


async def test_without_flock_a_live_run_still_keeps_others_out(no_flock, source, out):
    async def intrude(chunk):
        if chunk.tensor.name == "w0":
            with pytest.raises(OutputError, match="another run is writing"):
                await convert(source, out, overwrite=True)

    await Pipeline(Loader(source), intrude, Split(), Writer(out)).run()
    reference.assert_converted(source, out / "model.onnx", clip=False)


async def test_run_whose_lease_was_taken_over_commits_nothing(no_flock, source, out):
    def lose_lease(chunk):
        if chunk.tensor.name == "w0":
            (out / ".model.partial/lock.lease").unlink()
            threading.Event().wait(1)

    with pytest.raises(OutputError, match="took over"):
        await Pipeline(Loader(source), lose_lease, Split(), Writer(out)).run()
    assert not (out / "model.onnx").exists()
