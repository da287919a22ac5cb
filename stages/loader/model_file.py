"""Read an .onnx file's graph, leaving the weights inside it on disk."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from convert_large.pipeline import ModelError, Tensor
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.graph import wire
from convert_large.pipeline.graph.markers import Markers
from convert_large.pipeline.graph.walk import Walk
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.sizes import GIB, format_size
from convert_large.pipeline.plan import wrong_size
from convert_large.pipeline.storage import Location, files_below, is_folder
from convert_large.pipeline.storage.extents import Extent, SourceFile
from convert_large.stages.loader.varints import Varints
from convert_large.stages.loader.wrong_formats import HEAD_SIZE, refuse_wrong_format

_MAX_GRAPH = GIB
_MAX_PARTS = 3_000_000  # A 405B model has some tens of thousands.


class ModelFile:
    def __init__(self, path: Location) -> None:
        with os_errors_as(ModelError, "read", path):
            names_a_folder = is_folder(path)
        if names_a_folder:
            raise ModelError(advice_for_folder(path))
        self.file = SourceFile(path)
        self._payloads = Markers[tuple[str, range]]()
        size = self.file.stamp.size
        try:
            self.model = ModelProto.FromString(self._without_weights())
        except wire.TruncatedError as error:
            raise ModelError(
                f"{path} is truncated, or is not an ONNX model: it has {size:,} bytes, but "
                f"{error}. The copy or download is probably incomplete."
            ) from None
        except wire.TooManyPartsError:
            raise ModelError(
                f"{path} has more than {_MAX_PARTS:,} nodes, tensors and value descriptions."
            ) from None
        except (wire.WireError, DecodeError) as error:
            raise ModelError(f"{path} is damaged, or is not an ONNX model: {error}.") from None

    def _without_weights(self) -> bytes:
        path = self.file.path
        with self.file.open() as opened, opened.as_file() as file:
            refuse_wrong_format(path, file.read(HEAD_SIZE))
            pieces = wire.swap_payloads(
                file,
                self.file.stamp.size,
                lambda field, span: self._payloads.add((field, span)),
                _MAX_PARTS,
            )
            if (size := sum(map(len, pieces))) > _MAX_GRAPH:
                raise ModelError(
                    f"{path} has a graph of {format_size(size)} besides its weights, "
                    "but the limit is 1 GiB."
                )
            graph = bytearray()
            for piece in pieces:
                if isinstance(piece, range):
                    file.seek(piece.start)
                    piece = file.read(len(piece))
                graph += piece
        return bytes(graph)

    def locate(self, tensor: Tensor) -> Extent | None:
        """Return where in this file a tensor's values were cut out, if they were."""
        proto = tensor.place.proto
        payload = self._payloads.find(proto.raw_data)
        if payload is None or proto.data_location == TensorProto.EXTERNAL:
            return None
        field, span = payload
        if field not in ("raw_data", dtypes.typed_field(tensor.data_type)):
            raise tensor.place.error(f"has its values in {field}, which does not suit its type")
        if field in dtypes.VARINT_FIELDS:
            return Varints.index(tensor, self.file, span)
        if len(span) != tensor.nbytes:
            raise wrong_size(tensor, len(span))
        return Extent(self.file, span.start, len(span))


def advice_for_folder(folder: Location) -> str:
    with suppress(OSError):
        files = (
            file
            for file in islice(files_below(folder), 1000)
            if "/." not in str(file)[len(str(folder)) :]
        )
        if models := sorted(str(file) for file in files if file.name.endswith(".onnx")):
            return f"{folder} is a folder. Name a model in it, such as {models[0]}."
    return (
        f"{folder} is a folder with no .onnx file. Nor is it a checkpoint, which has "
        "config.json, and model.safetensors or model.safetensors.index.json."
    )


def check_model(model: ModelProto, label: str) -> None:
    if not model.HasField("graph"):
        raise ModelError(f"{label} has no graph: it is truncated, or is not an ONNX model.")
    if not model.opset_import and model.ir_version not in (1, 2):
        raise ModelError(f"{label} imports no opset. They come last, so it is probably truncated.")


def files_named_by(path: Location) -> set[Location]:
    """Return a model's data files, as far as it can be read and whether they are sound or not."""
    try:
        places = Walk(ModelFile(path).model).places
    except ModelError:
        return set()
    entries = (entry for place, _ in places for entry in place.proto.external_data)
    locations = {entry.value for entry in entries if entry.key == "location"}
    return {path.parent / name for name in locations if isinstance(name, str)}
