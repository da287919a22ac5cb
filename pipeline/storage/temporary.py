"""Folders in which shards are built before they are sent. Later runs clear up after a kill."""

import os
import platform
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from convert_large.pipeline.storage import Location, checksums, locks


class TemporaryFolder:
    """A folder that stays locked while its process lives, in `near` if that is on a disk."""

    def __init__(self, near: Location) -> None:
        if not (parent := near if isinstance(near, Path) else None):
            remove_abandoned()
        self.path = Path(tempfile.mkdtemp(prefix=_prefix(), dir=parent))
        self._lock = locks.Lock(self.path)

    def remove(self) -> None:
        self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)


def remove_abandoned() -> None:
    """Free the room that killed runs took in the temporary folder."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
        with suppress(OSError):  # Such as the Timeout of a lock that is held.
            # Shards come only after the lock, so a folder without any may be about to take it.
            if not folder.is_symlink() and set(os.listdir(folder)) - set(locks.NAMES):
                locks.Lock(folder, wait_for_lease=False).release()
                shutil.rmtree(folder)


def _prefix() -> str:
    """Name the host, as a shared file system may not show another's locks."""
    return f"convert-large-{checksums.hash_piece(os.fsencode(platform.node()))}-"
