"""Matrices that are turned around as they stream."""

import asyncio
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convert_large import OutputError
from convert_large.pipeline import Map, Pipeline
from convert_large.pipeline.running import bands
from convert_large.stages import Cast, Loader, Quantize, Split, Writer
from tests import processes
from tests.models import arrays_of, chain, contents, model_of, save, weight


def two_products(inner, outer):
    weights = [weight("a", shape=(inner, outer)), weight("b", shape=(outer, inner))]
    nodes = chain("h = MatMul x a \n y = MatMul h b")
    return model_of(nodes, weights, {"x": [1, inner]}, {"y": [1, inner]})


def job(source, out, *later, dtype="int4", chunk_size="16KiB", **options):
    stages = Loader(source, chunk_size=chunk_size), Quantize(dtype), *later, Split("40kB")
    return Pipeline(*stages, Writer(out), **options).run()


@settings(max_examples=40)
@given(st.integers(70, 700), st.integers(40, 400), st.sampled_from(["int4", "int8"]), st.booleans())
def test_bands_join_to_what_one_chunk_gives(tmp_path_factory, inner, outer, dtype, spills):
    model, out = two_products(inner, outer), tmp_path_factory.mktemp("bands")
    whole = asyncio.run(job(model, out / "whole", dtype=dtype, chunk_size="8MiB"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bands, "_IN_MEMORY", 3000 if spills else 2**20)
        banded = asyncio.run(job(model, out / "banded", dtype=dtype, workers=3))
    np.testing.assert_equal(arrays_of(banded.model), arrays_of(whole.model))
    assert [(f.count, f.error) for f in banded.changed] == [
        (f.count, pytest.approx(f.error)) for f in whole.changed
    ]


def stopping_at(name, start):
    def gate(chunk):
        if chunk.tensor.name == name and chunk.start >= start:
            raise ZeroDivisionError

    gate = Map(gate, identity=1)
    gate.wants = lambda tensor: True
    return gate


async def test_resuming_inside_a_turned_weight_gives_the_same_bytes(tmp_path, out):
    source = save(two_products(1024, 256), tmp_path / "source/model.onnx")
    expected = await job(source, tmp_path / "clean", stopping_at("", 0))
    with pytest.raises(ZeroDivisionError):
        await job(source, out, stopping_at("b_int8", 60_000), max_memory="400KiB")
    staged = contents(out / ".model.partial")
    assert staged["journal"].count(b'"offset"') > 20, "some of its chunks should be on record"
    report = await job(source, out, stopping_at("", 0))
    assert 0 < report.effort.bytes_resumed < 2 * 1024 * 256 * 4
    assert (report.changed, contents(out)) == (expected.changed, contents(tmp_path / "clean"))


async def test_temporary_folder_that_cannot_be_written_is_named(monkeypatch, tmp_path, out):
    monkeypatch.setattr(bands, "_IN_MEMORY", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(OutputError, match=r"temporary file in .*missing"):
        await job(two_products(256, 256), out)


def test_large_weight_is_turned_within_the_memory_bound(tmp_path, out):
    source = save(two_products(4096, 12_000), tmp_path / "model.onnx")
    assert processes.peak_mib(*processes.COMMAND, source, out, "--dtype", "int8") < 256


async def test_later_stage_may_retype_a_turned_tensor(out):
    model = two_products(512, 256)
    banded = await job(model, out / "banded", Cast())
    whole = await job(model, out / "whole", Cast(), chunk_size="8MiB")
    assert arrays_of(banded.model)["a_scales"].dtype == np.float16
    np.testing.assert_equal(arrays_of(banded.model), arrays_of(whole.model))
