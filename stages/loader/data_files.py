"""Follow a tensor's reference to external data, but never out of the model's folder."""

from __future__ import annotations

import os
import re

from convert_large.pipeline import ModelError, Tensor
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.numbers.sizes import format_size
from convert_large.pipeline.plan import wrong_size
from convert_large.pipeline.storage import Location
from convert_large.pipeline.storage.boundary import Boundary
from convert_large.pipeline.storage.extents import Extent, SourceFile
from convert_large.stages.loader.wrong_formats import refuse_lfs_pointer

_ROOTED = re.compile(r"(.:)?[/\\]")  # On any system.


class DataFiles:
    def __init__(self, folder: Location | None, model_path: Location | None = None) -> None:
        self._folder = folder
        self._boundary = Boundary(folder, [model_path] if model_path else []) if folder else ()
        self._by_location: dict[str, SourceFile] = {}
        self._by_inode: dict[object, SourceFile] = {}

    @property
    def opened(self) -> list[SourceFile]:
        return list(self._by_location.values())

    def locate(self, tensor: Tensor) -> Extent:
        entries = {entry.key: entry.value for entry in tensor.place.proto.external_data[:]}
        location = entries.get("location")
        if not location or not isinstance(location, str) or "\0" in location:
            raise tensor.place.error("is stored in a data file, but has no valid location")
        offset = _number(tensor, entries, "offset", 0)
        length = _number(tensor, entries, "length", tensor.nbytes)
        if location not in self._by_location:
            self._by_location[location] = self._open(location, tensor)
        # Two names for one file must not untie the weights in it.
        named = self._by_location[location]
        file = self._by_inode.setdefault(named.inode, named)
        if length != tensor.nbytes:
            raise wrong_size(tensor, length)
        if length and offset + length > file.stamp.size:
            has, needs = _distinct_sizes(file.stamp.size, offset + length)
            raise ModelError(
                f"{named.path} ends at {has}, but {tensor.name!r} needs it to reach {needs}. "
                "The copy or download is probably incomplete."
            )
        return Extent(file, offset, length)

    def _open(self, location: str, tensor: Tensor) -> SourceFile:
        if self._folder is None:
            raise tensor.place.error(f"is stored in {location!r}: pass its folder as base_dir")
        # Join to the path as given: in a Hugging Face cache the resolved one has no siblings.
        path = self._folder / location
        climbs = os.path.normpath(location).split(os.sep)[0] == os.pardir
        with os_errors_as(ModelError, "read", path):
            leaves = path not in self._boundary
        if climbs or leaves or _ROOTED.match(location) or "://" in location:
            raise tensor.place.error(
                f"is stored in {location!r}, which leads outside the model's folder. That could "
                "copy a private file into the output, so put the file itself beside the model"
            )
        try:
            file = SourceFile(path)
        except ModelError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            raise ModelError(
                f"{path} is missing, but it holds {tensor.name!r}. "
                "Keep a model's data files beside it."
            ) from None
        refuse_lfs_pointer(file)
        return file


def _number(tensor: Tensor, entries: dict[str, str], key: str, default: int) -> int:
    if key not in entries:
        return default
    if not re.fullmatch(r"\s*\+?[0-9]{1,30}\s*", str(entries[key])):
        raise tensor.place.error(f"has the {key} {entries[key][:40]!r}, which is no count of bytes")
    return int(entries[key])


def _distinct_sizes(*sizes: int) -> list[str]:
    rounded = [format_size(size) for size in sizes]
    return rounded if len(set(rounded)) > 1 else [f"byte {size:,}" for size in sizes]
