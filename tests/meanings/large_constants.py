"""Models with constants beyond FP16. By default only the masks are clipped, and no result moves."""

import numpy as np
from onnx import TensorProto, helper

from tests.meanings.building import LARGEST, MICROSOFT

FLOAT = TensorProto.FLOAT
SPARED, MASKED = [], []


def spared(build):
    SPARED.append(build)
    return build


def masked(build):
    MASKED.append(build)
    return build


@masked
def resaved_with_inline_weights(g):
    """onnx.load and onnx.save leave an explicit data_location on what was external."""
    mask = g.Mul(g.input([[0.0, 0, 1, 1]]), -1e9)
    g.constants[-1].data_location = TensorProto.DEFAULT
    return g.Softmax(g.Add(g.input(g.normal(1, 4)), mask))


@spared
def regression_with_large_bias(g):
    return g.Gemm(g.input(g.normal(4, 3)), [[8e4], [1.2e4], [3e3]], [3.5e5])


@spared
def batch_norm_with_large_mean(g):
    x = g.input(g.normal(4, 3) * [1e5, 1, 1] + [2e5, 0, 0])
    return g.BatchNormalization(x, np.ones(3), np.zeros(3), [2e5, 0, 0], [1e10, 1, 1])


@spared
def clamp_with_no_upper_bound(g):
    x = g.input([10.0, 1000, 30000])
    return g.Log(g.Clip(g.Mul(x, x), 1e-10, LARGEST))


@spared
def missing_value_marker(g):
    x = g.input([1.0, -999999, 3])
    return g.Where(g.Equal(x, -999999.0), 0.0, x)


@spared
def tree_thresholds(g):
    return g.Cast(g.Less(g.input([[9e4, 2e5, 4e5]]), [1e5, 2.5e5, 5e5]), to=TensorProto.FLOAT)


@spared
def constant_cast_to_double(g):
    x, wide = (g.Cast(value, to=TensorProto.DOUBLE) for value in (g.input([1.0, 2]), 1e9))
    return g.Cast(g.Mul(x, wide), to=TensorProto.FLOAT)


@masked
def mask_compared_with_its_own_value(g):
    """Clipping only one of the two constants would end their equality."""
    mask = g.Where(g.input([[True, True, False], [False] * 3]), 0.0, -LARGEST)
    is_masked = g.Cast(g.Equal(mask, -LARGEST), to=TensorProto.FLOAT)
    opened = g.Mul(mask, g.Sub(1.0, g.ReduceMin(is_masked, [1])))
    return g.Softmax(g.Add(g.MatMul(g.input(g.normal(2, 64)), g.matrix(64, 3)), opened))


def lookup(g, table):
    return g.Gather(table, g.input(np.arange(len(table))))


@spared
def table_of_ids(g):
    ids = lookup(g, g.rng.integers(0, 200_000, (500, 32)).astype(np.float32))
    return g.Cast(g.Cast(ids, to=TensorProto.INT64), to=TensorProto.FLOAT)


def scores(g):
    return g.MatMul(g.input(g.normal(4, 8)), g.input(g.normal(8, 4)))


def visible(g):
    return g.input(np.tri(4, dtype=bool))


def hidden(g):
    return g.Sub(1.0, g.Cast(visible(g), to=FLOAT))


def one_large(g, *shape):
    values = g.normal(*shape)
    values.flat[7] = 3e5
    return values


@masked
def mask_in_the_first_branch(g):
    return g.Softmax(g.Where(g.Not(visible(g)), -1e5, scores(g)))


@masked
def modest_mask_times_a_switch(g):
    return g.Softmax(g.Add(scores(g), g.Mul(hidden(g), -1e5)))


@masked
def positive_mask_that_is_subtracted(g):
    return g.LogSoftmax(g.Slice(g.Sub(scores(g), g.Mul(1e6, hidden(g))), [3], [4]))


@masked
def stored_causal_mask(g):
    table = np.where(np.tri(200, dtype=bool), 0, -LARGEST)
    mask = g.Slice(table, [0, 0], [4, 4])
    is_blind = g.ReduceMin(g.Cast(g.Equal(mask, -LARGEST), to=FLOAT), [1])
    return g.Softmax(g.Add(scores(g), g.Mul(mask, g.Sub(1.0, is_blind))))


@masked
def masked_scores_with_a_floor(g):
    lowest = helper.make_tensor("", FLOAT, [1], [-LARGEST])
    mask = g.Trilu(g.ConstantOfShape([4, 4], value=lowest), 1)
    return g.Softmax(g.Max(g.Add(scores(g), mask), -LARGEST))


@masked
def masked_maximum(g):
    return g.ReduceMax(g.Where(visible(g), scores(g), -1e9), [1])


@masked
def mask_of_fused_attention(g):
    q, k, v = (g.input(g.normal(1, 4, 8)) for _ in "qkv")
    mask = g.Reshape(g.Mul(hidden(g), -LARGEST), [1, 1, 4, 4])
    return g.Neg(g.MultiHeadAttention(q, k, v, "", "", mask, domain=MICROSOFT, num_heads=1))


@spared
def prices_chosen_by_where(g):
    return g.Where(visible(g), 250_000.0, 100_000.0)


@spared
def marker_put_in_by_where(g):
    return g.Where(visible(g), scores(g), -999_999.0)


@spared
def clamp_spelled_with_where(g):
    x = g.input([5.0, 9e4, 3e6])
    return g.Where(g.Greater(x, 1e6), 1e6, x)


@spared
def clamp_with_no_lower_bound(g):
    return g.Clip(g.input([-9e4, 5.0]), -LARGEST, 0.0)


@spared
def nearest_of_the_visible_distances(g):
    distances = g.Where(visible(g), g.input(np.full((4, 4), 4e5)), LARGEST)
    return g.ReduceMin(distances, [1])


@spared
def mask_found_by_a_threshold(g):
    """Clipped, neither would be less than the other."""
    mask = g.Where(visible(g), 0.0, -LARGEST)
    return g.Cast(g.Less(mask, -1e30), to=FLOAT)


@spared
def mask_found_again_after_it_was_added(g):
    """Only the unclipped mask absorbs the scores."""
    masked = g.Add(scores(g), g.Mul(hidden(g), -LARGEST))
    return g.Add(g.Softmax(masked), g.Cast(g.Equal(masked, -LARGEST), to=FLOAT))


@spared
def mask_found_again_behind_a_minimum(g):
    lowest = g.ReduceMin(g.Where(visible(g), 0.0, -LARGEST), [1])
    return g.Cast(g.Equal(lowest, -LARGEST), to=FLOAT)


@spared
def mask_that_the_caller_supplies(g):
    return g.Cast(g.Equal(g.input([0, -LARGEST]), -LARGEST), to=FLOAT)


@spared
def sharp_temperature(g):
    return g.Softmax(g.Mul(g.input(g.normal(4, 4) / 1e5), -2e5))


@spared
def classifier_with_its_scaler_folded_in(g):
    logits = g.MatMul(g.input([[3.5e5, 3.6e5]]), np.eye(2))
    return g.Softmax(g.Add(logits, [-3.5e5, -3.6e5]))


@spared
def offset_of_a_timestamp(g):
    return g.Add(g.input([1.7e9, 1.8e9]), -1.6e9)


@spared
def one_large_mean_among_many_features(g):
    return g.MatMul(g.Add(g.input(g.normal(2, 400)), one_large(g, 400)), g.matrix(400, 4))


@spared
def one_large_target_among_many(g):
    y = g.MatMul(g.input(g.normal(2, 8)), g.matrix(8, 400))
    return g.Add(g.Mul(y, one_large(g, 400)), one_large(g, 400))


@spared
def one_large_price_in_a_table(g):
    return g.Mul(lookup(g, one_large(g, 100, 8)), g.input([2.0]))


@spared
def weights_on_a_large_scale(g):
    return g.MatMul(g.input(g.normal(2, 64)), g.normal(64, 64, scale=1.8e4))


@spared
def weights_of_one_tiny_feature(g):
    weights = g.matrix(128, 128)
    weights[5] = 2e5
    return g.MatMul(g.input(g.normal(2, 128)), weights)


@spared
def feature_table_with_a_column_of_counts(g):
    table = g.normal(300, 128)
    table[:, 3] = 5e6
    return g.MatMul(lookup(g, table), g.matrix(128, 4))


@spared
def constant_that_is_a_mask_and_a_bound(g):
    lowest = g.constant(-1e9)
    shares = g.Softmax(g.Where(visible(g), scores(g), lowest))
    return g.Add(shares, g.Max(g.input([-9e4]), lowest))
