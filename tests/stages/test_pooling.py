from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convert_large.stages import pooling
from convert_large.stages.pooling import AVERAGE, MAX, MIN, Kind, Pooling, lp, pool
from tests import reference
from tests.models import model_of, node

KINDS = {
    "max": (MAX, "MaxPool", {}),
    "min": (MIN, "MaxPool", {}),
    "average": (AVERAGE, "AveragePool", {}),
    **{f"l{p}": (lp(p), "LpPool", {"p": p}) for p in (1, 2, 3)},
}


def onnxruntime_pool(name, values, window):
    _, op, attributes = KINDS[name]
    sign = -1 if name == "min" else 1
    pooled = node(op, ["x"], ["y"], kernel_shape=window, strides=window, ceil_mode=1, **attributes)
    session = reference.session(model_of([pooled], [], {"x": None}, {"y": None}))
    return sign * session.run(None, {"x": sign * values.astype(np.float32)[None, None]})[0][0, 0]


@settings(max_examples=300)
@given(
    st.data(), st.sampled_from(list(KINDS)), st.sampled_from(["f4", "f8", "f2", ml_dtypes.bfloat16])
)
def test_pooling_agrees_with_onnxruntime_whole_and_in_chunks(data, name, dtype):
    shape = tuple(data.draw(st.lists(st.integers(1, 70), min_size=1, max_size=2)))
    window = tuple(data.draw(st.integers(1, size)) for size in shape)
    values = np.random.default_rng(shape).standard_normal(shape).astype(dtype)
    expected, kind = onnxruntime_pool(name, values, window), KINDS[name][0]
    close = (
        {"rtol": 0, "atol": 0}
        if name in ("max", "min") and dtype != "f8"
        else {"rtol": 2e-5, "atol": 1e-6}
    )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pooling, "_BAND", data.draw(st.sampled_from([7, 100, 2**20])))
        np.testing.assert_allclose(pool(values, window, kind, workers=2), expected, **close)

    cuts = sorted({0, values.size, *data.draw(st.lists(st.integers(0, values.size), max_size=5))})
    chunks = data.draw(st.permutations(list(pairwise(cuts))))
    parts, flat = Pooling(kind, shape, window), values.reshape(-1).copy()
    partials = [
        partial for start, stop in chunks for partial in parts.fold(flat[start:stop], start)
    ]
    flat[:] = 0  # As when a buffer is reused.
    np.testing.assert_allclose(parts.combine(partials), expected, **close)


def test_a_new_kind_is_one_line_and_a_window_may_exceed_the_input():
    geometric = Kind(np.add, 0, np.log, lambda total, count: np.exp(total / count))
    np.testing.assert_allclose(pool(np.float32([1, 4, 2, 8, 5]), 2, geometric), [2, 4, 5], 1e-6)
    assert pool(np.float32([[1, 2], [3, 6]]), (9, 9), AVERAGE).tolist() == [[3]]
    assert pool(np.empty((0, 4), np.float32), (2, 2), MAX).shape == (0, 2)
    with pytest.raises(ValueError, match="window"):
        pool(np.ones((2, 2)), 2, MAX)


@pytest.mark.parametrize(("kind", "reduce"), [(MAX, np.max), (MIN, np.min), (AVERAGE, np.mean)])
def test_every_width_keeps_nan_and_infinity_to_their_own_windows(kind, reduce):
    values = np.random.default_rng(0).standard_normal((3, 1000), np.float32)
    values[0, 383], values[1, 384], values[2, 0] = np.nan, np.inf, -np.inf
    for width in range(1, 300):
        expected = [reduce(values[:, at : at + width], axis=1) for at in range(0, 1000, width)]
        pooled = pool(values, (1, width), kind)
        np.testing.assert_allclose(pooled, np.transpose(expected), rtol=2e-5, atol=1e-6)
