"""Tell without reading a finished model that none of its files was touched since the commit.

Times alone cannot, as copying keeps or renews them in any order. So the manifest has a hash of
all the files' inodes, sizes and times in an extended attribute, which leaves its bytes the same.
Where there are no such attributes, the files are read.
"""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from convert_large.pipeline.storage import Stamp, checksums

_ATTRIBUTE = "user.convert_large.seal"


def put(manifest: Path, names: Iterable[str]) -> None:
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            os.setxattr(manifest, _ATTRIBUTE, _seal(manifest, names))


def is_intact(manifest: Path, names: Iterable[str]) -> bool:
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            return os.getxattr(manifest, _ATTRIBUTE) == _seal(manifest, names)
    return False


def _seal(manifest: Path, names: Iterable[str]) -> bytes:
    statuses = (os.stat(manifest.with_name(name)) for name in names)
    facts = repr([(status.st_ino, *Stamp.of(status)) for status in statuses])
    return checksums.hash_piece(manifest.read_bytes() + facts.encode()).encode()
