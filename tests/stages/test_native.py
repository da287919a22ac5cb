"""The cache of the quantizer's machine code."""

import os
import subprocess
import sys

import pytest

from tests import processes
from tests.models import contents

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets XDG_CACHE_HOME")


def quantized(source, out, cache):
    result = processes.run(
        source, out, "--dtype", "int4", env=os.environ | {"XDG_CACHE_HOME": str(cache)}
    )
    assert result.returncode == 0, result.stderr
    return contents(out)


def test_cache_may_be_unwritable_or_damaged(source, tmp_path):
    (tmp_path / "file").touch()
    expected = quantized(source, tmp_path / "a", tmp_path / "file")
    assert quantized(source, tmp_path / "b", tmp_path / "cache") == expected
    (stored,) = (tmp_path / "cache/convert-large").iterdir()
    sound = stored.read_bytes()
    stored.write_bytes(sound[:-100])
    assert quantized(source, tmp_path / "c", tmp_path / "cache") == expected
    assert len(stored.read_bytes()) == len(sound)


def test_only_quantizing_loads_llvm_and_converting_loads_no_other_job(source, out):
    script = f"""import sys, convert_large
convert_large.convert_sync({str(source)!r}, {str(out)!r}, dtype="int4", dry_run=True)
convert_large.convert_sync({str(source)!r}, {str(out)!r}, dtype="fp16")
assert not {{"llvmlite", "numba", "convert_large.jobs.calibrate"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script], check=True)
