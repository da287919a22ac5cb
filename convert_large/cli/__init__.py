"""The command line."""

import gc
import os
import sys
from argparse import Namespace
from contextlib import suppress
from typing import TextIO, cast

from convert_large.cli.arguments import parse
from convert_large.cli.outlets import Outlet, exit_code_after

_MALLOC = {-8: 1, -3: 12 * 2**20, -1: 24 * 2**20}  # M_ARENA_MAX, M_MMAP_THRESHOLD, M_TRIM_THRESHOLD


def main() -> None:
    stdout, stderr = Outlet(sys.stdout), Outlet(sys.stderr)
    sys.stdout, sys.stderr = cast(TextIO, stdout), cast(TextIO, stderr)
    try:
        code = _run(parse(sys.argv[1:]))
    except SystemExit as early:  # --help, --version and mistakes in the flags.
        code = int(early.code or 0)
    sys.exit(exit_code_after(stdout, code))


def _run(arguments: Namespace) -> int:
    """Start-up and exit are most of a small conversion, so both are trimmed."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin as numpy loads.
    gc.disable()
    try:
        from convert_large.cli.commands import run
    except KeyboardInterrupt:
        return 130
    _tune_malloc()
    gc.freeze()
    gc.set_threshold(100_000, 1000)  # Planning makes millions of objects that all live on.
    gc.enable()
    code = run(arguments)
    gc.freeze()
    return code


def _tune_malloc() -> None:
    """Give all threads one heap, which keeps freed arrays of a few MiB for the next. mallopt(3)."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):  # musl has no such call.
            import ctypes  # Not at the top, where --help would pay for it.

            for setting in _MALLOC.items():
                ctypes.CDLL(None).mallopt(*setting)
