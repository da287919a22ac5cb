"""What can be said of a checkpoint before its graph is built, and so without torch."""

import json
import math
import random

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convert_large import ModelError, convert
from convert_large.stages.loader.checkpoint.folder import INDEX, WEIGHTS, Folder
from convert_large.stages.loader.checkpoint.views import Joined, View

KINDS = {"F32": "f4", "F16": "f2", "BF16": ml_dtypes.bfloat16, "F64": "f8"}
ENTRY = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}


def encoded(header, data=bytes(32)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def folder_with(folder, files, **config):
    folder.mkdir(exist_ok=True)
    for name, content in ({"config.json": {"model_type": "llama"} | config} | files).items():
        (folder / name).write_bytes(
            content if isinstance(content, bytes) else json.dumps(content).encode()
        )
    return folder


def index(file):
    return {INDEX: {"weight_map": {"w": file}}}


SOUND = {WEIGHTS: encoded({"w": ENTRY})}
BROKEN = {
    "pickle files": {"pytorch_model.bin": b"PK"},
    "not a safetensors file": {WEIGHTS: (2**62).to_bytes(8, "little") + b"{}"},
    "is truncated": {WEIGHTS: b""},
    "Git LFS": {WEIGHTS: b"version https://git-lfs.github.com/spec/v1".ljust(130)},
    "not valid JSON": {WEIGHTS: encoded(b"[" * 100_000)},
    "'w' twice": {WEIGHTS: encoded(b'{"w": 1, "w": 2}')},
    "before the end of 'w'": {WEIGHTS: encoded({"w": ENTRY}, bytes(15))},
    "'v' and 'w' overlap": {WEIGHTS: encoded({"v": ENTRY, "w": ENTRY | {"data_offsets": [8, 24]}})},
    "does not fit its shape": {WEIGHTS: encoded({"w": ENTRY | {"shape": [2**60, 2**60]}})},
    "no valid type": {WEIGHTS: encoded({"w": ENTRY | {"data_offsets": [-16, 0]}})},
    "unknown type 'Q4'": {WEIGHTS: encoded({"w": ENTRY | {"dtype": "Q4"}})},
    "a.safetensors is missing": index("a.safetensors"),
    "lacks 'w'": index("a") | {"a": encoded({"v": ENTRY})},
    "no weight_map": {INDEX: {"weight_map": {"w": 1}}},
    "config.json is not a JSON object": SOUND | {"config.json": []},
    "no model_type": SOUND | {"config.json": {}},
    "'novel' is not one": SOUND | {"config.json": {"model_type": "novel"}},
    "quantized already, with 'awq'": SOUND
    | {"config.json": {"model_type": "llama", "quantization_config": {"quant_method": "awq"}}},
    "limit is 1,024": SOUND | {"config.json": {"model_type": "llama", "num_hidden_layers": 10**9}},
}


@pytest.mark.parametrize("cause", BROKEN)
async def test_broken_checkpoint_is_refused_by_name(cause, tmp_path, out):
    with pytest.raises(ModelError, match=cause):
        await convert(folder_with(tmp_path / "in", BROKEN[cause]), out)
    assert not out.exists()


@pytest.mark.parametrize(
    "name", ["../secret", "{}/secret", "link", "..\\secret", "s3://a/b", "a\0"]
)
def test_shard_outside_the_folder_is_refused(name, tmp_path):
    (tmp_path / "secret").write_bytes(SOUND[WEIGHTS])
    folder = folder_with(tmp_path / "in", index(name.format(tmp_path)))
    (folder / "link").symlink_to(tmp_path / "secret")
    with pytest.raises(ModelError, match="leads outside"):
        Folder(folder)


def test_damaged_headers_and_indexes_are_refused_or_stay_inside_their_files(tmp_path):
    seeded, outcomes = random.Random(0), set()
    sound = index("a") | {"a": encoded({"v": ENTRY | {"data_offsets": [16, 32]}, "w": ENTRY})}
    sound[INDEX] = json.dumps(sound[INDEX]).encode()
    for _ in range(1500):
        content = bytearray(sound[name := seeded.choice(list(sound))])
        for at in seeded.sample(range(len(content)), seeded.randint(1, 3)):
            content[at] = seeded.choice(b'0129-"[]{},:.e/\\\0\xff')
        try:
            tensors = Folder(folder_with(tmp_path, sound | {name: bytes(content)})).tensors
            assert all(t.offset + t.length <= t.file.stamp.size for t in tensors.values())
            outcomes.add("read")
        except ModelError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def fetch(file, memory, offset, size):
    memory[:size] = np.frombuffer(file.read(offset, size), np.uint8)


def view_of(base, whole, part):
    offset = (part.ctypes.data - whole.ctypes.data) // 4
    return View(base, offset, part.shape, tuple(stride // 4 for stride in part.strides))


@given(st.data(), st.sampled_from(list(KINDS)))
def test_any_run_of_a_view_equals_numpys(tmp_path_factory, data, kind):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    stored = np.arange(math.prod(shape)).reshape(shape).astype(KINDS[kind])
    header = {"w": {"dtype": kind, "shape": shape, "data_offsets": [0, stored.nbytes]}}
    folder = folder_with(
        tmp_path_factory.mktemp("view"), {WEIGHTS: encoded(header, stored.tobytes())}
    )
    base, whole = Folder(folder).tensors["w"], stored.astype("f4")
    for is_last in (False, True):
        cuts = [
            slice(data.draw(st.integers(0, n - 1)), None, data.draw(st.integers(1, 2)))
            for n in whole.shape
        ]
        part = whole[tuple(cuts)].transpose(data.draw(st.permutations(range(whole.ndim))))
        view, axis = view_of(base, whole, part), data.draw(st.integers(0, whole.ndim - 1))
        if not is_last:
            base = Joined((view, view), axis, 2, 1)
            whole = np.ascontiguousarray(np.concatenate([part, part], axis) * 2 + 1)
    start = data.draw(st.integers(0, part.size - 1))
    view.read(start, run := np.empty(data.draw(st.integers(1, part.size - start)), "f4"), fetch)
    np.testing.assert_array_equal(run, part.reshape(-1)[start : start + run.size])
