"""Objects at fsspec URLs. Every failure becomes an OSError whose text holds no credential."""

from __future__ import annotations

import errno
import inspect
import io
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, Self, TypeVar
from urllib.parse import quote, unquote

import numpy as np

from convert_large.pipeline.errors import SettingsError, without_secrets
from convert_large.pipeline.numbers.dtypes import Bytes
from convert_large.pipeline.numbers.sizes import KIB, MIB, round_up
from convert_large.pipeline.storage import checksums, requests
from convert_large.pipeline.storage.local import Read, Stamp, runs

T = TypeVar("T")

# What changes with an object's content, by file system, best first.
_VERSION_KEYS = (
    "crc32c", "ETag", "etag", "blob_id", "xet_hash", "Last-Modified", "mtime", "created",
)  # fmt: skip
_BLOCK, _WHOLE = 128 * KIB, 8 * MIB
_S3_MOST_PARTS = 10_000


@dataclass(frozen=True)
class Url:
    """A path in a remote file system. As text it has no password and no signature.

    Two are equal if they name one object, by whichever scheme.
    """

    fs: Any = field(compare=False, repr=False)
    root: str = field(compare=False, repr=False)
    """The scheme as it was given and, for HTTP, the host."""
    store: str
    path: str
    """For HTTP it is percent-encoded, exactly as it was given."""
    query: str = field(default="", repr=False)

    @classmethod
    def parse(cls, text: str) -> Url:
        try:
            import fsspec

            if web := re.fullmatch(r"(https?://[^/?#]*)([^?#]*)(\?[^#]*)?(#.*)?", text, re.I):
                store, fs = without_secrets(web[1]).lower(), requests.http_file_system()
                return cls(fs, web[1], store, _encoded(web[2] or "/"), _encoded(web[3] or ""))
            scheme, _, rest = text.partition("://")
            fsspec.get_filesystem_class(scheme := scheme.lower())
        except (ImportError, ValueError) as error:
            problem = f"cannot open {text}: {error}".rstrip(".")
        else:
            # Some file systems connect at once.
            fs, path = requests.attempt(
                lambda: fsspec.core.url_to_fs(f"{scheme}://{rest}", use_listings_cache=False),
                without_secrets(text),
                retry=False,
            )
            protocol = fs.protocol if isinstance(fs.protocol, str) else fs.protocol[0]
            store = f"{protocol}://{getattr(fs, 'host', '')}"
            return cls(fs, f"{scheme}://", store, posixpath.normpath(path))
        raise SettingsError(f"{problem}. URLs need convert-large's `remote` extra.")

    def __str__(self) -> str:
        return without_secrets(self.root + self.path)

    def __truediv__(self, name: str | Path) -> Url:
        name = posixpath.normpath(Path(name).as_posix())
        if name == ".":
            return self
        return replace(self, path=posixpath.join(self.path, quote(name) if self.is_web else name))

    @property
    def name(self) -> str:
        return PurePosixPath(unquote(self.path) if self.is_web else self.path).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> Url:
        return replace(self, path=posixpath.dirname(self.path))

    def with_name(self, name: str) -> Url:
        return self.parent / name

    @property
    def is_web(self) -> bool:
        return self.store.startswith(("http://", "https://"))

    @property
    def _key(self) -> str:
        return self.root + self.path + self.query if self.is_web else self.path

    def stamp(self) -> Stamp:
        """Its `modified` is 0 if the server tells nothing about the content."""

        def fresh_info() -> Any:
            self.fs.invalidate_cache(self._key)
            return self.fs.info(self._key)

        info = self.call(fresh_info)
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
        return not self.is_web and bool(self.call(lambda: self.fs.isdir(self._key)))

    def serves(self, other: Url) -> bool:
        """Say whether this is the web address of an object in a store."""
        key = other.path.lstrip("/").partition("/")[2]
        is_named_alike = self.is_web and not other.is_web and unquote(self.path).endswith(f"/{key}")
        return is_named_alike and other.exists() and self.stamp() == other.stamp()

    def files_below(self) -> Iterator[Url]:
        keys, prefix = self.call(lambda: self.fs.find(self._key)), posixpath.join(self.path, "")
        for key in keys:
            # A key may hold "..", which would lead out of a local folder.
            if key.startswith(prefix) and key == posixpath.normpath(key):
                yield replace(self, path=key)

    def read_bytes(self) -> bytes:
        return bytes(self.call(lambda: self.fs.cat_file(self._key)))

    def check_writable(self) -> None:
        if self.is_web:
            raise OSError(errno.EROFS, "HTTP is read-only. Use an object store's URL")
        if self.store.startswith("hf://"):
            raise OSError(
                errno.EROFS,
                "the Hub makes a commit of each write, and allows too few for a large model. "
                "Convert into a folder, and send that with `hf upload`",
            )

    def write_bytes(self, content: bytes) -> None:
        self._make_parent()
        self.call(lambda: self.fs.pipe_file(self._key, content))

    def upload(self, path: Path, check_cancelled: Callable[[], None] = lambda: None) -> None:
        from fsspec.callbacks import Callback

        callback = Callback(hooks={"cancel": lambda *_, **__: check_cancelled()})
        options = self._s3_parts(path.stat().st_size) if self.store == "s3://" else {}
        self._make_parent()
        self.call(
            lambda: self.fs.put_file(str(path), self._key, callback=callback, **options),
            is_long=True,
        )

    def copy_to(self, other: Url) -> None:
        self.call(lambda: self.fs.cp_file(self._key, other._key), is_long=True)

    def unlink(self) -> None:
        self.call(lambda: self.fs.rm_file(self._key))

    def open(self, size: int) -> Any:
        """Unlike `cat_file`, this never downloads all of an object when Range is ignored."""
        return self.fs.open(
            self._key, "rb", cache_type="none", **({"size": size} if self.is_web else {})
        )

    def call(self, request: Callable[[], T], *, is_long: bool = False) -> T:
        return requests.attempt(request, self, retry=self.is_web, is_long=is_long)

    def _s3_parts(self, size: int) -> dict[str, int]:
        """s3fs would hold ten parts of 50 MiB. Older releases send one part at a time."""
        part = max(8 * MIB, round_up(-(-size // _S3_MOST_PARTS), MIB))
        wanted = {"chunksize": part, "max_concurrency": max(32 * MIB // part, 1)}
        known = inspect.signature(self.fs._put_file).parameters
        return {name: value for name, value in wanted.items() if name in known}

    def _make_parent(self) -> None:
        if not getattr(self.fs, "async_impl", False):  # Object stores have no folders.
            self.call(lambda: self.fs.makedirs(self.parent.path, exist_ok=True))


def _encoded(text: str) -> str:
    """Encode what cannot be in a URL, such as a space, and nothing else."""
    legal = "/?:@!$&'()*+,;=[]%"
    return quote(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", text), legal, errors="surrogateescape")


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
