"""Run the real command."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "convert_large"]
# A child's `ru_maxrss` starts from its parent's, so a small process stands in between.
_MEASURE = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def run(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, **options)


def peak_mib(*command):
    result = subprocess.check_output([sys.executable, "-c", _MEASURE, *map(str, command)])
    return int(result) / (2**20 if sys.platform == "darwin" else 2**10)
