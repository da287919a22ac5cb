"""The command line."""

import gc
import os
import sys
from argparse import Namespace
from contextlib import suppress
from typing import TextIO, cast

from convert_large.cli.arguments import parse
from convert_large.cli.outlets import Outlet, exit_code_after

_M_ARENA_MAX = -8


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
    _share_one_heap()
    gc.freeze()
    gc.set_threshold(100_000, 1000)  # Planning makes millions of objects that all live on.
    gc.enable()
    code = run(arguments)
    gc.freeze()
    return code


def _share_one_heap() -> None:
    """glibc gives threads heaps of their own, and each keeps what was freed in it."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):  # musl has no such call.
            import ctypes  # Not at the top, where --help would pay for it.

            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
