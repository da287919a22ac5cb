"""The folder in which a calibration keeps its results, and the checkpoint from which it resumes."""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from convert_large.pipeline import OutputError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.execution.held import Filed
from convert_large.pipeline.storage import checksums, disk, locks
from convert_large.pipeline.storage.access import Access
from convert_large.pipeline.storage.folders import replace_file
from convert_large.pipeline.storage.records import from_json, to_json
from convert_large.stages.quantize.calibration.results import Matrix

_CHECKPOINT = "checkpoint"
_PRIVATE = Access(0o700)  # The user's data lies here, and may be more secret than the model.


@dataclass
class Checkpoint:
    key: str
    """A hash of all that the results depend on. Empty if the source has no identity."""
    legs_done: int = 0
    matrices: list[Matrix] = field(default_factory=list)
    values: list[Filed] = field(default_factory=list)
    peak_names: list[str] = field(default_factory=list)
    peaks: list[float] = field(default_factory=list)

    def results(self) -> set[str]:
        """Name the files that are called by their hash."""
        files = {rounded.file for matrix in self.matrices for rounded in matrix.rounded}
        return files | {matrix.factors for matrix in self.matrices if matrix.factors}


class Workspace:
    def __init__(self, path: Path) -> None:
        self.path, self._synced = path, set[str]()
        with os_errors_as(OutputError, "write to", path):
            if path.is_symlink():
                raise OutputError(f"{path} is a link, but calibration keeps its work there.")
            path.mkdir(parents=True, exist_ok=True)
            _PRIVATE.restrict(path)
            try:
                self._lock = locks.Lock(path)
            except filelock.Timeout:
                raise OutputError(
                    f"another run is calibrating in {path}. Wait for it, or choose another output."
                ) from None

    def resume(self, key: str) -> Checkpoint:
        """Return how far this very work had come, and remove all else."""
        found = Checkpoint(key)
        with suppress(OSError, ValueError, RecursionError):
            digest, _, content = (self.path / _CHECKPOINT).read_bytes().partition(b" ")
            saved = from_json(Checkpoint, json.loads(content))
            is_whole = digest.decode() == checksums.hash_piece(content)
            if key and saved.key == key and is_whole and self._is_intact(saved):
                found = saved
        self._synced = found.results()
        kept = {*self._synced, *(filed.file for filed in found.values), *locks.NAMES}
        for name in (
            set(os.listdir(self.path)) - kept - ({_CHECKPOINT} if found.legs_done else set())
        ):
            (self.path / name).unlink()
        return found

    def save(self, checkpoint: Checkpoint) -> None:
        for name in checkpoint.results() - self._synced:
            disk.sync_file(self.path / name)
            self._synced.add(name)
        disk.sync_folder(self.path)
        content = json.dumps(checkpoint, default=to_json).encode()
        digest = checksums.hash_piece(content).encode()
        replace_file(self.path / _CHECKPOINT, digest + b" " + content, _PRIVATE)

    def close(self, *, keep: bool) -> None:
        keep = keep and (self.path / _CHECKPOINT).exists()
        if not keep:
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock.release()
        if not keep:  # Windows and NFS hold on to the lock's file until now.
            shutil.rmtree(self.path, ignore_errors=True)

    def _is_intact(self, saved: Checkpoint) -> bool:
        hashes = {name: name for name in saved.results()} | {f.file: f.hash for f in saved.values}
        return set(os.listdir(self.path)).issuperset(hashes) and all(
            checksums.hash_file(self.path / name) == digest for name, digest in hashes.items()
        )
