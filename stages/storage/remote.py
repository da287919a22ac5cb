"""Objects at fsspec URLs. Every failure becomes an OSError whose text holds no credential."""

from __future__ import annotations

import errno
import io
import posixpath
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, Self, TypeVar
from urllib.parse import quote, unquote

import numpy as np

from convert_large.pipeline import SettingsError
from convert_large.pipeline.dtypes import Bytes
from convert_large.pipeline.sizes import KIB, MIB
from convert_large.stages import checksums
from convert_large.stages.storage.local import Read, Stamp, runs

T = TypeVar("T")

# What changes with an object's content, by file system, best first.
_VERSION_KEYS = (
    "crc32c",
    "ETag",
    "etag",
    "blob_id",
    "xet_hash",
    "Last-Modified",
    "mtime",
    "created",
)
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*")
# fsspec's HTTP client never retries. The other file systems do so themselves.
HTTP_WAITS = (0.2, 1.0, 4.0)
_BLOCK, _WHOLE = 128 * KIB, 8 * MIB
# s3fs would otherwise hold ten parts of 50 MiB.
_S3_UPLOAD = {"chunksize": 8 * MIB, "max_concurrency": 4}


@dataclass(frozen=True)
class Url:
    """A path in a remote file system. As text it has no password and no signature."""

    fs: Any = field(compare=False, repr=False)
    root: str = field(repr=False)
    """The scheme and, for HTTP, the host."""
    path: PurePosixPath
    query: str = field(default="", compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> Url:
        try:
            import fsspec

            if web := re.fullmatch(r"(https?://[^/?#]*)([^?#]*)(\?[^#]*)?(#.*)?", text, re.I):
                fs = fsspec.filesystem("http", encoded=True, client_kwargs={"trust_env": True})
                return cls(fs, web[1], PurePosixPath(unquote(web[2]) or "/"), web[3] or "")
            fs, path = fsspec.core.url_to_fs(text, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            problem = _SECRETS.sub("", f"cannot open {text}: {error}").rstrip(".")
        else:
            return cls(fs, text.partition("://")[0] + "://", PurePosixPath(path))
        raise SettingsError(f"{problem}. URLs need convert-large's `remote` extra.")

    def __str__(self) -> str:
        return _SECRETS.sub("", f"{self.root}{self.path}")

    def __truediv__(self, name: str | Path) -> Url:
        return replace(
            self, path=PurePosixPath(posixpath.normpath(self.path / Path(name).as_posix()))
        )

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def parent(self) -> Url:
        return replace(self, path=self.path.parent)

    def with_name(self, name: str) -> Url:
        return self.parent / name

    @property
    def is_web(self) -> bool:
        return self.root.lower().startswith(("http://", "https://"))

    @property
    def _key(self) -> str:
        return (
            self.root + quote(str(self.path), "/:@+=,") + self.query
            if self.is_web
            else str(self.path)
        )

    def stamp(self) -> Stamp:
        """Its `modified` is 0 if the server tells nothing about the content."""
        self.fs.invalidate_cache(self._key)
        info = self.call(lambda: self.fs.info(self._key))
        if info["type"] != "file":
            raise IsADirectoryError(errno.EISDIR, "it is a folder, not a file")
        if info["size"] is None:
            raise OSError(errno.EIO, "the server does not tell its size")
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        return Stamp(
            info["size"], int(checksums.hash_piece(version.encode()), 16) if version else 0, 0
        )

    def exists(self) -> bool:
        try:
            self.stamp()
        except (FileNotFoundError, IsADirectoryError):
            return False
        return True

    def is_dir(self) -> bool:
        return not self.is_web and bool(self.fs.isdir(self._key))

    def files_below(self) -> Iterator[Url]:
        keys = self.call(lambda: self.fs.find(self._key))
        found = (replace(self, path=PurePosixPath(key)) for key in keys if not key.endswith("/"))
        # A key may hold "..", which would lead out of a local folder.
        return (
            url for url in found if self.path in url.path.parents and ".." not in url.path.parts
        )

    def read_bytes(self) -> bytes:
        return bytes(self.call(lambda: self.fs.cat_file(self._key)))

    def write_bytes(self, content: bytes) -> None:
        self._make_parent()
        self.call(lambda: self.fs.pipe_file(self._key, content))

    def upload(self, path: Path, check_cancelled: Callable[[], None] = lambda: None) -> None:
        from fsspec.callbacks import Callback

        callback = Callback(hooks={"cancel": lambda *_, **__: check_cancelled()})
        options = _S3_UPLOAD if self.root.startswith("s3") else {}
        self._make_parent()
        self.call(lambda: self.fs.put_file(str(path), self._key, callback=callback, **options))

    def copy_to(self, other: Url) -> None:
        self.call(lambda: self.fs.cp_file(self._key, other._key))

    def unlink(self) -> None:
        self.call(lambda: self.fs.rm_file(self._key))

    def open(self, size: int) -> Any:
        """Unlike `cat_file`, this never downloads all of an object when Range is ignored."""
        return self.fs.open(
            self._key, "rb", cache_type="none", **({"size": size} if self.is_web else {})
        )

    def call(self, request: Callable[[], T]) -> T:
        for wait in (*(HTTP_WAITS if self.is_web else ()), None):
            try:
                return request()
            except Exception as error:  # Each library has errors of its own.
                failure = _as_os_error(error)
            if wait is None or failure.errno != errno.EIO:
                break
            time.sleep(wait)
        raise failure  # Outside the handler, so that the original, with its URL, is not attached.

    def _make_parent(self) -> None:
        if not getattr(self.fs, "async_impl", False):  # Object stores have no folders.
            self.call(lambda: self.fs.makedirs(str(self.path.parent), exist_ok=True))


def _as_os_error(error: BaseException) -> OSError:
    # fsspec reports every failed HTTP request as a missing file.
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    status = getattr(cause, "status", None)
    is_missing = isinstance(error, FileNotFoundError) and "aiohttp" not in type(cause).__module__
    if status == 404 or is_missing:
        return FileNotFoundError(errno.ENOENT, "No such file")
    text = f"HTTP {status} {getattr(cause, 'message', '')}" if status else str(cause) or repr(cause)
    if isinstance(error, ValueError) and "range" in text.lower():
        return OSError(errno.ENOTSUP, "the server ignores Range requests, so it cannot be streamed")
    is_final = isinstance(error, PermissionError) or status in (400, 401, 403, 416)
    return OSError(errno.EACCES if is_final else errno.EIO, _SECRETS.sub("", text).rstrip(". "))


class RemoteInput:
    """Reads ranges for one thread at a time, like `InputFile`."""

    def __init__(self, url: Url, size: int) -> None:
        self._url, self._size = url, size
        self._file: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass  # It holds no connection between reads.

    def read_into(self, memory: Bytes, offset: int, size: int) -> None:
        self.read([Read(memory, offset, size)])

    def read(self, reads: Iterable[Read]) -> None:
        for run in runs(reads, gap=256 * KIB):
            start = run[0].offset
            data = np.frombuffer(self.fetch(start, run[-1].offset + run[-1].size - start), np.uint8)
            for memory, offset, size in run:
                memory[:size] = data[offset - start : offset - start + size]

    def fetch(self, offset: int, size: int) -> bytes:
        def request() -> bytes:
            self._file = self._file or self._url.open(self._size)
            self._file.seek(offset)
            data: bytes = self._file.read(size)
            if len(data) != size:
                raise OSError(f"the server sent {len(data):,} bytes in place of {size:,}")
            return data

        return self._url.call(request) if size else b""

    def as_file(self) -> Any:
        """Return a file for many small reads."""
        if self._size <= _WHOLE:
            return io.BytesIO(self.fetch(0, self._size))
        return _Blocks(lambda start: self.fetch(start, min(_BLOCK, self._size - start)), self._size)


class _Blocks(io.RawIOBase):
    def __init__(self, fetch: Callable[[int], bytes], size: int) -> None:
        self._block, self._size, self._position = lru_cache(256)(fetch), size, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        start, self._position = self._position, min(self._position + size, self._size)
        first = start - start % _BLOCK
        blocks = b"".join(map(self._block, range(first, self._position, _BLOCK)))
        return blocks[start - first : self._position - first]
