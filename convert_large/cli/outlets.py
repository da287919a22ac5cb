"""Standard output and error, whose loss never stops a job."""

import os
import sys
from contextlib import suppress
from io import TextIOWrapper
from typing import Any, TextIO


class Outlet:
    """Stands in for a stream. After a failed write, it keeps the error and discards the rest."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or open(os.devnull, "w")  # noqa: SIM115
        self.error: OSError | None = None
        if isinstance(self._stream, TextIOWrapper):
            self._stream.reconfigure(errors="backslashreplace")  # Names come in every script.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, call: Any, *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            self.error = self.error or error
            with suppress(OSError):  # What is still buffered would fail again at the exit.
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def exit_code_after(stdout: Outlet, code: int) -> int:
    """A reader that left, as `head` does, wanted no more. A full disk lost what was asked for."""
    stdout.flush()
    if stdout.error is None or isinstance(stdout.error, BrokenPipeError):
        return code
    print(f"error: cannot write to standard output: {stdout.error.strerror}.", file=sys.stderr)
    return code or 1
