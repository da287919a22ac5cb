import json
import sys

import onnx
import pytest

from convert_large import SettingsError, convert
from convert_large.pipeline import Pipeline
from convert_large.pipeline.graph.targets import Target
from convert_large.stages import Cast, Loader
from tests import half, reference
from tests.models import F16, F32, ROWS, chain, layered, model_of, weight

BOTH, SINGLE = {"dataTypes": ["float32", "float16"]}, {"dataTypes": ["float32"]}
LIMITS = {
    "maxTensorByteLength": 10**6,
    "input": BOTH, "constant": BOTH, "output": BOTH,
    "cast": {"input": BOTH, "output": BOTH},
    "matmul": {"a": BOTH, "b": BOTH, "output": BOTH},
    "relu": {"input": BOTH, "output": BOTH},
    "tanh": {"input": SINGLE, "output": SINGLE},
}  # fmt: skip


def network():
    nodes = chain("h = MatMul x a \n r = Relu h \n t = Tanh r \n y = MatMul t b")
    return model_of(nodes, [weight("a"), weight("b")], *ROWS)


@pytest.fixture
def webnn(tmp_path):
    def write(encoding="utf-8", **changes):
        (path := tmp_path / "limits.json").write_text(json.dumps(LIMITS | changes), encoding)
        return str(path)

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_what_webnn_cannot_run_stays_float32(encoding, webnn, out):
    nodes = chain("h = MatMul x a \n r = Relu h \n g = MatMul r a \n t = Tanh g \n y = MatMul t b")
    model = model_of(nodes, [weight("a"), weight("b")], *ROWS)
    report = await convert(model, out, dtype="fp16", target=webnn(encoding), convert_io="x")
    types = half.types_of(onnx.load(report.model))
    assert [types[name] for name in "hrtb"] == [F16, F16, F32, F16]


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"maxTensorByteLength": 2047}, {}, "'a' would take 2,048 bytes"),
        ({"matmul": {"a": BOTH, "b": SINGLE}}, {}, "no weight convertible"),
        ({}, {"dtype": "bf16"}, "no weight convertible"),
        ({"input": SINGLE}, {"convert_io": True}, "'x'"),
        ({"constant": None}, {}, "opSupportLimits"),
        ({"maxTensorByteLength": "big"}, {}, "not a number"),
    ],
)
async def test_impossible_target_is_an_error_when_planning(changes, options, cause, webnn, out):
    with pytest.raises(SettingsError, match=cause):
        await convert(network(), out, target=webnn(**changes), **{"dtype": "fp16"} | options)
    assert not out.exists()


async def test_onnxruntime_target_follows_its_kernels(out, monkeypatch):
    report = await convert(network(), out / "a", dtype="fp16", target="onnxruntime")
    assert report.retyped == {"float16": 2}
    with pytest.raises(SettingsError, match="cannot run MatMul"):
        await convert(network(), out / "b", dtype="bf16", target="onnxruntime:CPU")
    report = await convert(
        network(), out / "b", dtype="bf16", target="onnxruntime", weights_only=True
    )
    reference.session(report.model)
    with pytest.raises(SettingsError, match="only for cpu"):
        await convert(network(), out / "c", dtype="fp16", target="onnxruntime:quantum")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SettingsError, match="extra"):
        await convert(network(), out / "c", dtype="fp16", target="onnxruntime")


async def test_target_is_asked_once_for_each_operator():
    asked = []

    class Counting(Target):
        def look_up(self, signature, variables, data_type):
            asked.append(signature.op)
            return True

    await Pipeline(Loader(layered(layers=20, width=8)), Cast(target=Counting())).dry_run()
    assert "Gemm" in asked
    assert len(asked) == len(set(asked))
