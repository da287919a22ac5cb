"""Seeded random models and settings."""

import asyncio
import random
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx import ModelProto, TensorProto

from convert_large import convert_sync, verify_sync
from convert_large.pipeline import Chunk, Map, Pipeline
from convert_large.stages import Clip, Loader, Split, Writer
from tests import reference
from tests.cases.building import field, typed, varint
from tests.models import chain, contents, holding, model_of, node, save

TYPES = [
    np.float32,
    np.float32,
    np.float16,
    np.int8,
    np.int64,
    ml_dtypes.int4,
    ml_dtypes.float6_e2m3fn,
]
TENSORS = st.lists(st.tuples(st.sampled_from(TYPES), st.integers(0, 150_000)), max_size=8)


def random_model(tensors, seed, layout):
    generator = np.random.default_rng(seed)
    arrays = {}
    for index, (dtype, size) in enumerate(tensors):
        if dtype is np.float32 and layout != "typed":  # Every bit pattern, NaNs included.
            arrays[f"t{index}"] = np.frombuffer(generator.bytes(4 * size), dtype)
        else:
            arrays[f"t{index}"] = generator.integers(-7, 8, size).astype(np.float32).astype(dtype)
    model = holding(arrays)
    if layout == "typed":
        for proto, array in zip(model.graph.initializer, arrays.values(), strict=True):
            proto.CopyFrom(typed(proto.name, array))
    return model


@settings(max_examples=60)
@example([(np.float32, n) for n in (70_001, 999, 40_003, 5000)], 1, "inline", (10**6, 0), 50_000)
@given(
    TENSORS,
    st.integers(0, 2**32),
    st.sampled_from(["external", "inline", "typed"]),
    st.none() | st.tuples(st.integers(1, 900_000), st.integers(0, 20_000)),
    st.sampled_from([4096, 50_000, 300_000]),
)
def test_bytes_are_right_whatever_the_workers_memory_and_timing(
    tensors, seed, layout, split, chunk
):
    chance = random.Random(seed)
    jitter = Map(lambda _: time.sleep(chance.random() ** 8 / 500), identity=1, concurrency=None)
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(tensors, seed, layout)
        source = save(model, Path(folder, "model.onnx"), external=layout == "external")
        outputs = []
        for workers, memory, direct_io in [(1, 320_000, True), (7, "8MB", False)]:
            out = Path(folder, str(workers))
            loader = Loader(source, chunk_size=chunk, direct_io=direct_io)
            stages = [loader, Clip(everything=True), jitter, *[Split(*split or ())] * bool(split)]
            writer = Writer(out, direct_io=direct_io)
            report = asyncio.run(
                Pipeline(*stages, writer, workers=workers, max_memory=memory).run()
            )
            outputs.append(contents(out))
        assert outputs[0] == outputs[1]
        reference.assert_converted(source, report.model)
        assert verify_sync(out).ok
        for shard in report.files[1:]:
            assert shard.size <= split[0] or shard.tensors == 1


@given(st.integers(0, 2**32), st.integers(1, 200), st.sampled_from([0x7F800001, 0x7FC00000]))
def test_no_nan_hides_an_outlier(seed, size, nan):
    generator = np.random.default_rng(seed)
    values = generator.standard_normal(size, np.float32)
    values[generator.integers(size)] = generator.choice([-7e4, 7e4])
    values.view(np.uint32)[generator.integers(size, size=2)] = nan
    Clip().process(chunk := Chunk.of(values))
    assert chunk.values.tobytes() == reference.clipped(values).tobytes()


@st.composite
def spellings(draw):
    """Return a model with one mask, `w`, written in one of the ways that protobuf allows."""
    values = np.full(draw(st.sampled_from([1, 2, 31, 32, 256, 257, 300])), -1e9, np.float32)
    raw, floats = values.tobytes(), TensorProto.FLOAT_DATA_FIELD_NUMBER
    unpacked = b"".join(varint(floats << 3 | 5) + value.tobytes() for value in values)
    payloads = [field(9, raw), field(floats, raw), unpacked, field(9, raw) + field(floats, raw)]
    payloads += [field(floats, raw[:4]) + field(floats, raw[4:]), field(9, b"old!") + field(9, raw)]
    extras = [
        TensorProto(data_location=TensorProto.DEFAULT),
        TensorProto(external_data=[{"key": "location", "value": "stale"}]),
        TensorProto(doc_string="", metadata_props=[{"key": "a", "value": "b"}]),
        TensorProto(int64_data=[1]),
    ]
    parts = [draw(st.sampled_from(payloads))]
    parts += [TensorProto(name="w", data_type=1, dims=values.shape).SerializeToString()]
    parts += [extra.SerializeToString() for extra in extras if draw(st.booleans())]
    parts += [field(900, b"unknown")] * draw(st.booleans())
    encoded = b"".join(draw(st.permutations(parts)))
    model = model_of(chain("lost = IsNaN x \n y = Where lost w x"))
    if draw(st.booleans()):
        return model.SerializeToString() + field(7, field(5, encoded)), values.size
    constant = node("Constant", [], ["w"], value=TensorProto.FromString(encoded))
    if draw(st.booleans()):
        constant = node("Constant", [], ["w"], value_floats=values.tolist())
    model.graph.node.insert(0, constant)
    return model.SerializeToString(), values.size


@settings(max_examples=300)
@given(spellings(), st.sampled_from([{}, {"split": False}, {"size_threshold": 0}]), st.booleans())
def test_tensor_is_clipped_however_it_is_spelled(spelling, options, in_memory):
    content, size = spelling
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "model.onnx")).write_bytes(content)
        model = ModelProto.FromString(content) if in_memory else source
        report = convert_sync(model, Path(folder, "out"), **options)
        (y,) = reference.session(report.model).run(None, {"x": np.full(size, np.nan, "f4")})
        assert y.tolist() == [-65504] * size
        assert verify_sync(report.model).ok
