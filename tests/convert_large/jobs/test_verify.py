import json
import os
import random

import numpy as np
import pytest
import xxhash

from convert_large import OutputError, convert, verify
from tests.models import arrays_of, holding, save


@pytest.mark.parametrize("options", [{"max_shard_size": "600kB"}, {"split": False}])
async def test_any_flipped_bit_is_found_with_its_file_and_tensor(options, source, out):
    report, chance = await convert(source, out, **options), random.Random(0)
    raw = {
        name: values.tobytes() for name, values in arrays_of(report.model).items() if name[0] == "w"
    }
    for path in (file.path for file in report.files):
        original = path.read_bytes()
        starts = {name: original.index(data) for name, data in raw.items() if data in original}
        edges = [0, len(original) - 1, *(start - 1 for start in starts.values() if start)]
        for position in edges + chance.sample(range(len(original)), 5):
            damaged = bytearray(original)
            damaged[position] ^= 1
            path.write_bytes(damaged)
            owner = [n for n, start in starts.items() if 0 <= position - start < len(raw[n])]
            (damage,) = (await verify(out)).damage
            assert (damage.file, damage.tensor) == (path, owner[0] if owner else None)
        path.write_bytes(original)
    assert (await verify(report.model)).ok


async def test_missing_and_short_shards_are_named(source, out):
    await convert(source, out, max_shard_size="600kB")
    (out / "model_0.onnx.data").unlink()
    os.truncate(out / "model_2.onnx.data", 300_000)
    found = [(d.file.name, d.tensor) for d in (await verify(out)).damage]
    assert found == [("model_0.onnx.data", None), ("model_2.onnx.data", "w5")]


async def test_manifest_is_as_documented(tmp_path, out):
    values = np.arange(5_000_000, dtype=np.int32)
    await convert(save(holding({"w": values}), tmp_path / "m.onnx"), out, keep="w")
    manifest = json.loads((out / "m.manifest.json").read_text())

    assert (manifest["format"], manifest["version"]) == ("convert-large manifest", 1)
    assert {"stage": "Clip", "identity": {"keep": ["w"], "by_role": True}} in manifest["settings"]
    assert str(tmp_path) not in json.dumps(manifest)
    (entry,) = manifest["files"][1]["tensors"]
    raw, step = values.tobytes(), entry["chunk_bytes"]
    digests = [xxhash.xxh3_64_digest(raw[i : i + step]) for i in range(0, len(raw), step)]
    assert (len(digests), entry["checksum"]) == (3, xxhash.xxh3_64_hexdigest(b"".join(digests)))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[:100], "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "later convert-large"),
        (lambda text: text.replace('"offset": 0', '"offset": -5'), "impossible"),
        (lambda text: text.replace('"offset": 0', '"offset": "0"'), "damaged"),
        (lambda text: text.replace('"model_0.onnx.data"', '"/etc/passwd"'), "no shard"),
    ],
)
async def test_bad_manifest_fails_with_the_cause(edit, cause, source, out):
    await convert(source, out)
    path = out / "model.manifest.json"
    path.write_text(edit(path.read_text()))
    (damage,) = (await verify(out)).damage
    assert cause in damage.problem


async def test_nothing_to_verify_is_no_success(source, out):
    with pytest.raises(OutputError, match="no manifest"):
        await verify(source.parent)
    await convert(source, out)
    (out / ".other.partial").mkdir()
    (out / ".other.partial/journal").touch()
    (damage,) = (await verify(out)).damage
    assert (damage.file.name, "unfinished" in damage.problem) == ("other.onnx", True)
