"""The hidden folder in which an output is built, and the commit that moves it into place."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import filelock

from convert_large.pipeline import OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.storage import disk, file_names, locks
from convert_large.pipeline.storage.access import Access
from convert_large.stages.writer import journal


class Staging:
    def __init__(self, folder: Path, stem: str) -> None:
        self.folder, self.stem = folder, stem
        self.path = folder / file_names.staging_name(stem)
        self._lock: locks.Lock | None = None

    def claim(self, access: Access) -> None:
        """Lock the output, and hide the unfinished files from those who may not read them."""
        with os_errors_as(OutputError, "write to", self.folder):
            if self.path.is_symlink():
                raise OutputError(f"{self.path} is a link, but the output is built there.")
            created = [path for path in (self.path, *self.path.parents) if not path.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            access.restrict(self.path)
            try:
                lock = locks.Lock(self.path)
            except filelock.Timeout:
                raise OutputError(
                    f"another run is writing {self.folder / file_names.model_name(self.stem)}. "
                    "Wait for it, or choose another output."
                ) from None
        self._lock = lock
        for path in created:
            disk.sync_folder(path.parent)

    def check_claim(self) -> None:
        if self._lock and self._lock.is_lost:
            raise OutputError(f"another run took over {self.folder} while this one stood still.")

    def release(self, *, keep: bool) -> None:
        """Unlock and, unless there is work to keep, remove the folder."""
        lock, self._lock = self._lock, None
        if lock is None:
            return
        try:
            if not keep and not lock.is_lost:
                with suppress(OutputError):
                    self.clear()
                with suppress(OSError):  # Windows removes it as the lock is released.
                    (self.path / locks.NAMES[0]).unlink()
        finally:
            lock.release()
        with suppress(OSError):
            self.path.rmdir()

    def clear(self, keep: Collection[str] = ()) -> None:
        """Remove what earlier runs left. The journal goes first, as it vouches for the rest."""
        with os_errors_as(OutputError, "clear", self.path):
            for name in sorted(os.listdir(self.path), key=lambda name: name != journal.NAME):
                if name not in locks.NAMES and name not in keep:
                    path = self.path / name
                    if path.is_dir() and not path.is_symlink():  # A cluster's worker builds in one.
                        shutil.rmtree(path, ignore_errors=True)
                    else:
                        path.unlink(missing_ok=True)  # A stray worker may just have renamed it.

    def starting_with(self, prefix: str) -> list[str]:
        with os_errors_as(OutputError, "read", self.path):
            return [name for name in os.listdir(self.path) if name.startswith(prefix)]

    def size_of(self, name: str) -> int:
        """Return a staged file's size, or 0 for anything that is not ours to write into."""
        with suppress(FileNotFoundError):
            status = os.lstat(self.path / name)
            return status.st_size if stat.S_ISREG(status.st_mode) and status.st_nlink < 2 else 0
        return 0

    def disk_used(self) -> int:
        with suppress(OSError):
            statuses = [os.lstat(self.path / name) for name in os.listdir(self.path)]
            return sum(min(s.st_size, getattr(s, "st_blocks", s.st_size) * 512) for s in statuses)
        return 0

    def commit(
        self, log: journal.Journal, shards: Sequence[str], stale: Collection[str], access: Access
    ) -> None:
        """Move the synced files into place. At no moment is a graph beside another's shards."""
        model, manifest = file_names.model_name(self.stem), file_names.manifest_name(self.stem)
        with os_errors_as(OutputError, "move the finished model into", self.folder):
            statuses = {name: os.stat(self.path / name) for name in (*shards, manifest, model)}
            for name in statuses:
                access.restrict(self.path / name)
            disk.sync_folder(self.path)
            log.begin_commit(
                [
                    journal.FinishedFile(name, s.st_size, s.st_mtime_ns)
                    for name, s in statuses.items()
                ]
            )
            # The old manifest lists the stale shards, so it must outlast them.
            for group in ([model], stale):
                self._remove(group)
            for group in ([*shards, manifest], [model]):
                for name in group:
                    os.replace(self.path / name, self.folder / name)
                disk.sync_folder(self.folder)

    def half_committed(self, files: Sequence[journal.FinishedFile]) -> list[str]:
        """Name the files that an interrupted commit has moved into place."""
        model = file_names.model_name(self.stem)
        # The graph moves last, and an old one goes first: with one in place, the commit is whole.
        if os.path.lexists(self.folder / model):
            return []
        manifest = file_names.manifest_name(self.stem)
        return [
            file.name
            for file in files
            if file.name == manifest or file_names.is_shard_name(self.stem, file.name)
            if not os.path.lexists(self.path / file.name) and file.is_at(self.folder / file.name)
        ]

    def undo_commit(self, files: Sequence[journal.FinishedFile]) -> None:
        """Take those files back, so that the run resumes like any other."""
        with os_errors_as(OutputError, "resume the commit in", self.folder):
            for name in (moved := self.half_committed(files)):
                os.replace(self.folder / name, self.path / name)
        if moved:
            disk.sync_folder(self.folder)

    def _remove(self, group: Collection[str]) -> None:
        present = [name for name in group if os.path.lexists(self.folder / name)]
        for name in present:
            os.unlink(self.folder / name)
        if present:
            disk.sync_folder(self.folder)
