"""The command line."""

import gc
import os
import sys
from contextlib import suppress
from io import TextIOWrapper

from convert_large.cli.arguments import parse

_M_ARENA_MAX = -8


def main() -> None:
    """Run a command. Start-up and exit are most of a small conversion, so both are trimmed."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # Names come in every script.
    arguments = parse(sys.argv[1:])
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin as numpy loads.
    gc.disable()
    try:
        from convert_large.cli.commands import run
    except KeyboardInterrupt:
        sys.exit(130)
    _share_one_heap()
    gc.freeze()
    gc.set_threshold(100_000, 1000)  # Planning makes millions of objects that all live on.
    gc.enable()
    code = run(arguments)
    gc.freeze()
    sys.exit(code)


def _share_one_heap() -> None:
    """glibc gives threads heaps of their own, and each keeps what was freed in it."""
    import ctypes  # Not at the top, where --help would pay for it.

    if sys.platform == "linux":
        with suppress(AttributeError):  # musl has no such call.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
