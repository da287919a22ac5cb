"""The errors that a conversion raises on purpose. Each message is meant for the user."""

from collections.abc import Iterator
from contextlib import contextmanager


class ConversionError(Exception):
    """The base of every error that this package raises on purpose."""


class ModelError(ConversionError):
    """The source is broken, unsafe or unreadable, or it changed during the run."""


class OutputError(ConversionError):
    """The output cannot be written, or is not what its manifest says."""


class SettingsError(ConversionError, ValueError):
    """The options or the order of the stages are impossible."""


class StageError(ConversionError):
    """A stage broke its contract."""


@contextmanager
def os_errors_as(kind: type[ConversionError], action: str, path: object) -> Iterator[None]:
    """Turn a failed system call into "cannot <action> <path>: <cause>"."""
    try:
        yield
    except OSError as error:
        raise kind(f"cannot {action} {path}: {error.strerror or error}.") from error
