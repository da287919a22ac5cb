"""A quick share of scripts/checks/interruptions.py, which kills real processes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts/checks/interruptions.py"


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize(("flags", "least"), [(["--count", "12"], 12), (["--commit-steps"], 15)])
def test_interrupted_processes_resume_to_identical_bytes(flags, least, tmp_path):
    output = subprocess.check_output([sys.executable, SCRIPT, tmp_path, *flags], text=True)
    interruptions, resumed = re.findall(r"^\d+", output, re.MULTILINE)
    assert int(interruptions) >= least
    assert int(resumed) > 0
