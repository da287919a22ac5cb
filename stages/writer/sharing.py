"""On XFS and Btrfs, a chunk that no stage changed shares the source's blocks, unwritten."""

from pathlib import Path

from convert_large.pipeline import Chunk
from convert_large.pipeline.numbers.sizes import KIB, PAGE
from convert_large.pipeline.storage.disk import OutputFile
from convert_large.pipeline.storage.extents import Extent
from convert_large.pipeline.storage.local import InputFile

_SMALLEST = 256 * KIB  # Smaller chunks are quicker to write together, and would fragment the file.


def share(chunk: Chunk, file: OutputFile, offset: int) -> bool:
    """Say whether the chunk is now in the file. If not, it is still to be written."""
    if not file.can_share or chunk.nbytes < _SMALLEST or not chunk.is_unchanged:
        return False
    origin = chunk.tensor.root.origin
    if type(origin) is not Extent or not isinstance(origin.file.path, Path):
        return False
    start = origin.offset + chunk.byte_start
    if start % PAGE or offset % PAGE or chunk.nbytes % PAGE:
        return False
    with origin.file.open() as source:  # Raises if the file has changed since the plan.
        assert isinstance(source, InputFile)
        return file.share(offset, source.fileno(), range(start, start + chunk.nbytes))
