"""Locks that a dead process never keeps, on file systems with and without `flock`."""

import errno
import logging
from pathlib import Path

import filelock

from convert_large.pipeline.storage.page_cache import UNSUPPORTED

NAMES = ("lock", "lock.lease")
LEASE_SECONDS = 30.0


class Lock:
    """Locks a folder, or raises `filelock.Timeout`.

    Lustre and some NFS mounts have no `flock`. There the holder renews a lease, which others take
    over at once if its process on their host is gone, and otherwise once they see it lapse.
    """

    def __init__(self, folder: Path, *, wait_for_lease: bool = True) -> None:
        plain, lease = (folder / name for name in NAMES)
        self._lock: filelock.BaseFileLock = filelock.FileLock(
            plain, thread_local=False, fallback_to_soft=False
        )
        try:
            self._lock.acquire(blocking=False)
            return
        except OSError as error:
            if error.errno not in (*UNSUPPORTED, errno.ENOLCK):
                raise
        self._lock = filelock.SoftFileLease(lease, lease_duration=LEASE_SECONDS, thread_local=False)
        try:
            self._lock.acquire(timeout=LEASE_SECONDS / 100)
        except filelock.Timeout:
            if not wait_for_lease:
                raise
            logging.getLogger("convert_large").warning(
                "Waiting up to %.0f s to see whether the run that locked %s is still alive.",
                LEASE_SECONDS,
                folder.parent,
            )
            self._lock.acquire(timeout=LEASE_SECONDS * 1.1)

    @property
    def is_lost(self) -> bool:
        """Whether another run took the lease over, while this one was suspended."""
        return getattr(self._lock, "compromise", None) is not None

    def release(self) -> None:
        self._lock.release()
