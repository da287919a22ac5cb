"""Each type keeps what a model means, as on a GPU and in a default onnxruntime session."""

import numpy as np
import pytest

from convert_large import compare, convert
from tests import half, reference
from tests.meanings.building import built
from tests.meanings.fields import FIELDS
from tests.meanings.precision import FP16, INT4, INT8, RUNS

# Up to four layers in a row each add their own error.
FIELD_RUNS = [(build, run) for build in FIELDS for run in (FP16, INT8, INT4 | {"max_error": 0.25})]
CASES = [
    pytest.param(build, run, target, id=f"{build.__name__}-{run['dtype']}-{target}")
    for build, run in RUNS + FIELD_RUNS
    for target in ([None] if run["dtype"] == "fp16" else [None, "onnx"])
]


@pytest.mark.parametrize(("build", "run", "target"), CASES)
async def test_result_stays(build, run, target, out):
    model, feeds = built(build)
    (expected,) = reference.session(model).run(None, feeds)
    report = await convert(model, out, dtype=run["dtype"], target=target)
    results = reference.session(report.model).run(None, feeds) + half.run_strictly(
        report.model, **feeds
    )
    for actual in results:
        assert np.linalg.norm(actual - expected) <= run["max_error"] * np.linalg.norm(expected)
    assert report.size <= run.get("max_size", np.inf) * model.ByteSize()
    assert (await compare(model, report.model, feeds)).failures == ()
