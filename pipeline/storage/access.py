"""Who may read what we write: nobody who could not read its sources, or the files it replaces."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from convert_large.pipeline.storage import Location


@dataclass(frozen=True)
class Access:
    mode: int = 0o777
    groups: frozenset[int] = frozenset()
    """Those that had more rights than the public. No other group inherits them."""

    @classmethod
    def of(cls, locations: Iterable[Location]) -> Access:
        """Return what all those that exist allow."""
        mode, groups = 0o777, set()
        for location in locations:
            with suppress(OSError):
                if isinstance(location, Path):
                    mode &= (status := os.stat(location)).st_mode
                    if status.st_mode >> 3 & ~status.st_mode & 0o7:
                        groups.add(status.st_gid)
        return cls(mode, frozenset(groups))

    def restrict(self, path: Path) -> None:
        """Take rights away from others. The owner keeps them, to be able to go on writing."""
        status = os.stat(path)
        group, public = self.mode >> 3 & 0o7, self.mode & 0o7
        if self.groups - {status.st_gid}:
            group &= public
        if stat.S_ISDIR(status.st_mode):
            group, public = (0o7 if rights & 0o4 else 0 for rights in (group, public))
        mode = stat.S_IMODE(status.st_mode) & (0o7700 | group << 3 | public)
        if mode != stat.S_IMODE(status.st_mode):
            with suppress(PermissionError):  # FAT and some network shares have no modes.
                os.chmod(path, mode)

    def create(self, path: Path) -> None:
        """Make sure that a file exists, and is restricted before anything is written to it."""
        if not path.exists():
            path.touch(self.mode & 0o066 | 0o600)
        if path.is_file():
            self.restrict(path)
