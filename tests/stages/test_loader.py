import os
import sys

import numpy as np
import onnx
import pytest
from onnx import GraphProto, ModelProto, TensorProto

from convert_large import ModelError, convert, verify_sync
from convert_large.pipeline import Pipeline
from convert_large.pipeline.storage import page_cache
from convert_large.stages import Clip, Loader, Split, Writer
from tests import processes, reference
from tests.cases import write_case
from tests.cases.building import field, varint
from tests.models import holding, layered, model_of, node, save


def write_with_hole(path, data_type, count, field_number, length):
    """Write a model whose one inline tensor is zeros, as a sparse file."""
    tensor = TensorProto(name="w", data_type=data_type, dims=[count]).SerializeToString()
    head = tensor + varint(field_number << 3 | 2) + varint(length)
    for number in (GraphProto.INITIALIZER_FIELD_NUMBER, ModelProto.GRAPH_FIELD_NUMBER):
        head = varint(number << 3 | 2) + varint(len(head) + length) + head
    path.write_bytes(model_of([node("Neg", ["w"], ["y"])]).SerializeToString() + head)
    os.truncate(path, path.stat().st_size + length)
    return path


@pytest.mark.skipif(sys.platform == "win32", reason="measures with getrusage")
@pytest.mark.parametrize(
    ("data_type", "field_number", "length", "flags"),
    [
        (TensorProto.FLOAT, 9, 400_000_000, []),
        (TensorProto.FLOAT, 4, 400_000_000, ["--no-split"]),
        (TensorProto.INT32, 5, 100_000_000, []),
    ],
)
def test_memory_does_not_grow_with_an_inline_tensor(
    data_type, field_number, length, flags, tmp_path, out
):
    source = write_with_hole(tmp_path / "m.onnx", data_type, 100_000_000, field_number, length)
    assert processes.peak_mib(*processes.COMMAND, source, out, *flags) < 256
    result = verify_sync(out)
    assert result.ok
    assert result.size > 400_000_000
    for path in out.iterdir():
        path.unlink()


async def test_single_file_over_2_gib_streams(tmp_path):
    source = write_with_hole(tmp_path / "m.onnx", TensorProto.FLOAT, 600_000_000, 9, 2_400_000_000)
    with source.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(1e6).tobytes())
    report = await Pipeline(Loader(source), Clip(everything=True)).run()
    assert [(f.tensor, f.count, f.largest) for f in report.changed] == [("w", 1, 1e6)]


@pytest.mark.skipif(sys.platform != "linux", reason="direct I/O")
@pytest.mark.parametrize("external", [False, True])
async def test_direct_reads_of_unaligned_neighbours_are_exact(external, tmp_path, out, monkeypatch):
    monkeypatch.setattr(page_cache, "holds", lambda *_: False)
    random = np.random.default_rng(0)
    sizes = [
        1025,
        4095,
        4096,
        4097,
        1100,
        1101,
        1102,
        900_001,
        3,
        8192,
        *random.integers(1, 9000, 1500),
    ]
    arrays = {f"t{i}": random.integers(0, 256, size, np.uint8) for i, size in enumerate(sizes)}
    source = save(holding(arrays), tmp_path / "m.onnx", external)
    reference.assert_converted(source, (await convert(source, out)).model)


@pytest.mark.parametrize("victim", ["w0", "w5"])
@pytest.mark.parametrize("change", ["edit", "edit and restore mtime", "cut", "delete"])
async def test_source_that_changes_during_the_run_is_an_error(change, victim, source, out):
    data = source.with_name("model.onnx.data")

    def meddle(chunk):
        if (chunk.tensor.name, chunk.start) == (victim, 0):
            status = data.stat()
            with data.open("r+b") as file:
                file.truncate(100) if change == "cut" else file.write(b"1234")
            if change == "delete":
                data.unlink()
            elif change.endswith("mtime"):
                os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))

    loader = Loader(source, chunk_size="64KiB")
    with pytest.raises(ModelError, match=r"model\.onnx\.data"):
        await Pipeline(loader, meddle, Split(), Writer(out), max_memory="200kB").run()
    assert not (out / "model.onnx").exists()


async def test_data_in_the_store_that_hub_repositories_share(tmp_path, out):
    source = write_case(tmp_path / "hub" / "models--a--b", "hub_cache_symlinks")
    blob = source.with_name("weights.bin").resolve()
    (store := tmp_path / "hub" / "blobs" / "ab").mkdir(parents=True)
    blob.symlink_to(blob.replace(store / blob.name))
    with pytest.raises(ModelError, match="outside"):
        await convert(source, out)
    (store.parent / ".huggingface-shared-blobs").write_text("1\n")
    reference.assert_converted(source, (await convert(source, out)).model)


async def test_linked_model_does_not_open_the_door_to_other_folders(tmp_path, out):
    source = write_case(tmp_path, "hub_cache_symlinks")
    data = source.with_name("weights.bin")
    private = data.resolve().replace(tmp_path / "private")
    data.unlink()
    data.symlink_to(private)
    with pytest.raises(ModelError, match="outside"):
        await convert(source, out)


@pytest.mark.parametrize(
    "location", ["link/secret", "link/../private/secret", "C:/secret", "\\\\host\\share\\secret"]
)
async def test_plain_file_behind_a_linked_folder_or_a_drive_is_outside(location, tmp_path, out):
    model = holding({"inside": np.ones(4, np.uint8), "outside": np.ones(4, np.uint8)})
    for tensor, name in zip(model.graph.initializer, ["data", location], strict=True):
        onnx.external_data_helper.set_external_data(tensor, name)
        tensor.ClearField("raw_data")
    for path in (tmp_path / "model/data", tmp_path / "private/secret"):
        path.parent.mkdir()
        path.write_bytes(b"1234")
    (tmp_path / "model/link").symlink_to(tmp_path / "private")
    (source := tmp_path / "model/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match=r"'outside' is stored in .* leads outside"):
        await convert(source, out)


@pytest.mark.skipif(sys.platform == "win32", reason="named pipes")
async def test_pipe_for_a_data_file_is_refused_rather_than_waited_for(source, out):
    (data := source.with_name("model.onnx.data")).unlink()
    os.mkfifo(data)
    with pytest.raises(ModelError, match="not a regular file"):
        await convert(source, out)


async def test_endless_nesting_is_refused(tmp_path, out):
    graph = bytes(GraphProto(name="x" * 2000).SerializeToString())
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))
    (source := tmp_path / "m.onnx").write_bytes(field(7, graph))
    with pytest.raises(ModelError, match="deep"):
        await convert(source, out)


async def test_model_marked_external_but_not_yet_saved_uses_its_own_values(source, out):
    model = layered()
    onnx.external_data_helper.convert_model_to_external_data(model, location="never_written")
    reference.assert_converted(source, (await convert(model, out)).model)
