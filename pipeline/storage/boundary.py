"""Which files belong to a model's folder. A downloaded link may lead to any private file."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from convert_large.pipeline.storage import Location

_MAX_LINKS = 40
_SHARED_STORE_MARKER = ".huggingface-shared-blobs"


class Boundary:
    """A folder, and the stores of the Hugging Face cache that its models link into.

    The models must have been read as such. Otherwise any link would open the folder it points to.
    """

    def __init__(self, folder: Location, models: Iterable[Location]) -> None:
        stores = (store for m in models if isinstance(m, Path) for store in _hub_stores(m))
        roots = {folder, *stores} if isinstance(folder, Path) else set()
        self._prefixes = tuple(os.path.join(os.path.realpath(root), "") for root in roots)
        self._folders: dict[str, bool] = {}

    def __contains__(self, path: Location) -> bool:
        if not isinstance(path, Path):  # Stores have no links.
            return True
        if not _is_plain_file(path):
            return self._holds(path)
        folder = os.path.dirname(path)  # Resolved once, as a model may have a file per tensor.
        if folder not in self._folders:
            self._folders[folder] = self._holds(folder)
        return self._folders[folder]

    def _holds(self, path: Path | str) -> bool:
        return os.path.join(os.path.realpath(path), "").startswith(self._prefixes)


def _is_plain_file(path: Path) -> bool:
    with suppress(OSError):
        return stat.S_ISREG(os.lstat(path).st_mode)
    return False


def _hub_stores(path: Path) -> list[Path]:
    """Follow a sound model's links to a `blobs` folder beside the snapshots that link there."""
    for _ in range(_MAX_LINKS):
        if not os.path.islink(path):
            break
        home, target = Path(os.path.realpath(path.parent)), path.parent / path.readlink()
        path = Path(os.path.realpath(target.parent), target.name)
        if path.parent.name == "blobs" and home.is_relative_to(repository := path.parent.parent):
            # A repository's large blobs link on into a store that all repositories share.
            shared = repository.parent / "blobs"
            is_shared = os.path.exists(shared / _SHARED_STORE_MARKER)
            return [path.parent, shared] if is_shared else [path.parent]
    return []
