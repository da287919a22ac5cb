"""The errors that a conversion raises on purpose. Each message is meant for the user."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# A URL's user and password, and its query. `Path` leaves a URL with a single slash.
_USER = re.compile(r"\b([a-z][a-z0-9+]{1,20}:/+)[^/\s]*@", re.I)
_QUERY = re.compile(r"\b([a-z][a-z0-9+]{1,20}:/[^\s?]{0,2048})\?[^\s'\"]*[^\s'\".,:;)]", re.I)


def without_secrets(text: str) -> str:
    return _QUERY.sub(r"\1", _USER.sub(r"\1", text))


class ConversionError(Exception):
    """The base of every error that this package raises on purpose."""

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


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
    except UnicodeEncodeError as error:
        raise kind(f"cannot {action} {path}: {unspellable(error)}") from None


def unspellable(error: UnicodeEncodeError) -> str:
    return f"this locale ({error.encoding}) cannot spell the name. Use a UTF-8 locale."
