"""Valid models: how the bytes are stored."""

import hashlib
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto
from onnx.helper import make_node as node
from onnx.numpy_helper import from_array

from tests.cases.building import (
    DATA,
    OUTLIER,
    WIDTH,
    Case,
    field,
    info,
    linear,
    model,
    move_to_blobs,
    projections,
    set_entry,
    typed,
    valid,
    varint,
    with_initializers,
)


@valid
def inline_raw_data(case: Case) -> None:
    """Weights inside the model file, as raw_data."""
    case.runnable(linear(case.weights()))


@valid
def inline_float_data(case: Case) -> None:
    """Weights inside the model file, as float_data."""
    case.runnable(linear([typed(w.name, onnx.numpy_helper.to_array(w)) for w in case.weights()]))


@valid
def one_data_file(case: Case) -> None:
    """All weights back to back in one data file."""
    case.runnable(case.external_model())


@valid
def file_per_tensor(case: Case) -> None:
    """One file per weight, with a location and no other key."""
    weights = [case.external(w, w.name, omit=["offset", "length"]) for w in case.weights()]
    case.runnable(linear(weights))


@valid
def sub_folders(case: Case) -> None:
    """Data files of one name in different sub-folders."""
    locations = [f"a/{DATA}", f"b/c/{DATA}", f"./{DATA}"]
    weights = [case.external(w, to) for w, to in zip(case.weights(), locations, strict=True)]
    case.runnable(linear(weights))


@valid
def missing_length_or_offset(case: Case) -> None:
    """A shared file where the first weight has no offset and the other two no length."""
    first, *rest = case.weights()
    case.external(first, omit=["offset"])
    case.runnable(linear([first, *(case.external(w, omit=["length"]) for w in rest)]))


@valid
def unaligned_offsets(case: Case) -> None:
    """Offsets that are not multiples of four, in the reverse of graph order."""
    weights = case.weights()
    for weight in reversed(weights):
        case.external(weight, gap=3)
    case.runnable(linear(weights))


@valid
def tied_weights(case: Case) -> None:
    """Two weights that share one byte range, and a third that half overlaps it."""
    kernel, gate = case.external(case.weight("kernel")), case.external(case.weight("gate"))
    tied, overlap = TensorProto(), TensorProto()
    tied.CopyFrom(kernel)
    overlap.CopyFrom(kernel)
    tied.name, overlap.name = "tied", "overlap"
    set_entry(overlap, "offset", WIDTH * WIDTH * 2)
    case.runnable(linear([kernel, gate, tied, overlap]))


@valid
def hub_cache_symlinks(case: Case) -> None:
    """Hugging Face cache layout: model and data are symlinks into ../../blobs."""
    case.runnable(case.external_model())
    move_to_blobs(case)


@valid
def hub_cache_shared_blobs(case: Case) -> None:
    """The newer cache layout, where each blob links on into a folder named by its hash."""
    case.save(case.external_model())
    for blob in move_to_blobs(case):
        stored = Path(blob.name[:2], blob.name)
        (blob.parent / stored.parent).mkdir(exist_ok=True)
        blob.replace(blob.parent / stored)
        blob.symlink_to(stored)


@valid
def hard_linked_data(case: Case) -> None:
    """A data file with a second hard link, as de-duplicating caches leave."""
    case.runnable(case.external_model())
    os.link(case.folder / DATA, case.folder / "second_link.bin")


@valid
def checksum_key(case: Case) -> None:
    """The SHA-1 of the data file, which goes stale once the bytes change."""
    result = case.external_model()
    digest = hashlib.sha1((case.folder / DATA).read_bytes(), usedforsecurity=False).hexdigest()
    for tensor in result.graph.initializer:
        tensor.external_data.add(key="checksum", value=digest)
    case.runnable(result)


@valid
def basepath_key(case: Case) -> None:
    """A leftover basepath key, which onnx ignores and onnxruntime refuses."""
    result = case.external_model()
    for tensor in result.graph.initializer:
        tensor.external_data.add(key="basepath", value="old/export/folder")
    case.save(result)


@valid
def one_huge_tensor(case: Case) -> None:
    """A weight of just over 1 MiB, for small shard and chunk sizes; its last value is too big."""
    table = case.values(8193, WIDTH)
    table[-1, -1] = OUTLIER
    nodes = [node("Gather", ["table", "ids"], ["rows"]), node("Add", ["x", "rows"], ["y"])]
    weights = [case.external(from_array(table, "table"))]
    result = model(nodes, weights, inputs=[info("ids", [2], TensorProto.INT64)])
    case.runnable(result, ids=np.array([0, 8192], np.int64))


@valid
def unusual_encoding(case: Case) -> None:
    """Data before shape, packed dims, and float_data both unpacked and in two packed runs."""
    weights = case.weights()
    raw, unpacked, split = (weight.raw_data for weight in weights)
    floats = TensorProto.FLOAT_DATA_FIELD_NUMBER
    payloads = [
        field(TensorProto.RAW_DATA_FIELD_NUMBER, raw),
        b"".join(varint(floats << 3 | 5) + unpacked[i : i + 4] for i in range(0, len(raw), 4)),
        field(floats, split[:400]) + field(floats, split[400:]),
    ]
    dims = field(TensorProto.DIMS_FIELD_NUMBER, varint(WIDTH) * 2)
    encoded = [
        payload + TensorProto(name=w.name, data_type=w.data_type).SerializeToString() + dims
        for payload, w in zip(payloads, weights, strict=True)
    ]
    case.runnable(with_initializers([weight.name for weight in weights], encoded))


@valid
def graph_in_two_parts(case: Case) -> None:
    """The graph field twice, as a writer that appends weights leaves it; protobuf merges them."""
    weights = case.weights()
    head = model(projections([weight.name for weight in weights]))
    tail = ModelProto(graph=GraphProto(initializer=weights))
    case.runnable(head.SerializeToString() + tail.SerializeToString())


@valid
def unknown_fields(case: Case) -> None:
    """Fields from some later ONNX version, of all four wire types, at four levels."""
    extra = field(900, b"keep me") + varint(901 << 3) + varint(300)
    extra += varint(902 << 3 | 1) + bytes(8) + varint(903 << 3 | 5) + bytes(4)
    result = linear(case.weights())
    for message in (result, result.graph, result.graph.node[0], result.graph.initializer[0]):
        message.MergeFromString(extra)
    case.runnable(result)
