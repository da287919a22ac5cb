"""Small models from fields other than language, each with something that rounding would ruin."""

import numpy as np
from onnx import TensorProto

INT64, FLOAT = TensorProto.INT64, TensorProto.FLOAT


def dense(g, x, inner, outer, scale=1.0):
    return g.Gemm(x, g.matrix(inner, outer) * scale, g.normal(outer, scale=0.1))


def hidden(g, x, inner, width=128):
    return g.Relu(dense(g, g.Relu(dense(g, x, inner, width)), width, width))


def norm(g, x, width=128):
    return g.LayerNormalization(x, 1 + g.normal(width, scale=0.1))


# Forecasting


def reversible_instance_norm(g):
    x = g.input(3e5 + g.normal(16, 96, scale=2e3))
    centred = g.Sub(x, mean := g.ReduceMean(x, [1]))
    spread = g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), [1]), 1e-5))
    y = dense(g, hidden(g, g.Div(centred, spread), 96), 128, 96)
    return g.Sub(g.Add(g.Mul(y, spread), mean), x)


def linear_forecast_of_raw_demand(g):
    x = g.input(abs(g.normal(16, 96, scale=2e5)))
    trend = g.Squeeze(g.AveragePool(g.Unsqueeze(x, [1]), kernel_shape=[25], pads=[12, 12]), [1])
    return g.Add(dense(g, trend, 96, 32), dense(g, g.Sub(x, trend), 96, 32))


def seasons_from_timestamps(g):
    days = g.Div(g.Cast(g.input(1_700_000_000 + np.arange(32)[:, None] * 5000), to=FLOAT), 86400.0)
    angles = g.MatMul(days, 2 * np.pi * np.arange(1, 33)[None] / 365.25)
    return dense(g, hidden(g, g.Concat(g.Sin(angles), g.Cos(angles), axis=1), 64), 128, 32)


def recurrent_net_on_meter_readings(g):
    x = g.input(9e4 + g.normal(12, 4, 32, scale=1e4))
    weights = g.normal(1, 256, 32, scale=2e-6), g.normal(1, 256, 64, scale=0.1)
    _, last = g.LSTM(x, *weights, hidden_size=64, results=2)
    return dense(g, g.Squeeze(last, [0]), 64, 32)


def scale_for_each_shop(g):
    sizes = g.Gather(np.exp(g.normal(200, 32, scale=3) + 6), g.input(np.arange(64)))
    return g.Mul(g.Softplus(dense(g, hidden(g, g.input(g.normal(64, 32)), 32), 128, 32)), sizes)


# Ranking


def unscaled_columns(g):
    scales = np.r_[1e6, 2e3, 40, np.ones(61)]
    x = g.Relu(g.MatMul(g.input(g.normal(64, 64) * scales), g.matrix(64, 128) / scales[:, None]))
    return dense(g, hidden(g, x, 128), 128, 32)


def feature_store(g):
    scales = np.r_[5e3, 300, np.ones(30)]
    rows = g.Gather(g.normal(500, 32) * scales, g.input(np.arange(64)))
    return dense(g, hidden(g, g.Div(rows, scales), 32), 128, 32)


def matrix_factorisation(g):
    users, items = (g.Gather(g.normal(900, 64, scale=0.3), g.input(np.arange(256))) for _ in "ui")
    return g.ReduceSum(g.Mul(users, items), [1])


def counts_beside_normalised_features(g):
    features = norm(g, hidden(g, g.input(g.normal(64, 32)), 32))
    views = g.Cast(g.input(g.rng.integers(0, 200_000, (64, 1))), to=FLOAT)
    weights = g.matrix(129, 128)
    weights[0] = 0
    x = g.Relu(g.MatMul(g.Concat(views, features, axis=1), weights))
    return dense(g, x, 128, 32)


def candidates_by_id(g):
    neighbours = g.Gather(g.rng.integers(0, 3000, (300, 32)).astype("f4"), g.input(np.arange(16)))
    rows = g.Gather(g.normal(3000, 64), g.Cast(neighbours, to=INT64))
    return g.MatMul(rows, g.matrix(64, 32))


# Detection and vision


def convolution(g, x, inner, outer):
    return g.Conv(x, g.normal(outer, inner, 3, 3, scale=(9 * inner) ** -0.5), pads=[1] * 4)


def boxes_in_a_large_image(g):
    x = g.Relu(convolution(g, g.input(g.normal(1, 8, 16, 16)), 8, 32))
    offsets = g.Sigmoid(convolution(g, g.Relu(convolution(g, x, 32, 32)), 32, 2))
    grid = np.stack(np.mgrid[3000:3016, 3000:3016])[None].astype("f4")
    return g.Sub(g.Mul(g.Add(offsets, grid), 8.0), grid * 8)


def warp_by_optical_flow(g):
    line = g.input(g.normal(1, 8, 1, 4096))
    shift = g.Transpose(
        convolution(g, g.Relu(convolution(g, line, 8, 16)), 16, 2), perm=[0, 2, 3, 1]
    )
    grid = np.stack([np.linspace(-1, 1, 4096), np.zeros(4096)], -1)[None, None]
    return convolution(g, g.GridSample(line, g.Add(g.Mul(shift, [2e-4, 0]), grid)), 8, 8)


def gram_matrix_of_features(g):
    x = g.Relu(g.MatMul(g.Tanh(g.input(g.normal(4096, 32))), g.matrix(32, 64) * 20))
    return dense(g, g.Div(g.MatMul(g.Transpose(x), x), 4096.0), 64, 32)


def codebook(g):
    """Its entries are closer to each other than 4 bits can tell."""
    entries = 3 + g.normal(256, 32, scale=0.1)
    x = g.Tanh(g.input(g.normal(64, 32)))
    distances = g.Sub(
        (entries**2).sum(1), g.Mul(g.MatMul(g.Add(g.Mul(x, 0.1), 3.0), entries.T), 2.0)
    )
    return g.MatMul(
        g.Gather(g.normal(256, 64), g.ArgMin(distances, axis=1, keepdims=0)), g.matrix(64, 32)
    )


# Audio


def tone(g, *shape):
    return 0.5 * np.sin(np.arange(np.prod(shape)) * 0.21).reshape(shape) + g.normal(
        *shape, scale=1e-4
    )


def waves(size):
    angles = 2 * np.pi * np.arange(size // 2 + 1)[:, None] * np.arange(size) / size
    return np.concatenate([np.cos(angles), np.sin(angles)]) * np.hanning(size)


def spectrum_by_convolution(g):
    parts = g.Conv(g.input(tone(g, 1, 1, 4096)), waves(256)[:, None], strides=[128])
    sizes = g.ReduceL2(g.Reshape(parts, [1, 2, 129, -1]), [1], keepdims=0)
    return convolution(g, g.Unsqueeze(g.Log(g.Add(sizes, 1e-9)), [1]), 1, 8)


def cepstrum(g):
    bands = g.Log(g.input(np.exp(g.normal(32, 64) - 20)))
    cosines = np.cos(np.pi * (np.arange(64)[:, None] + 0.5) * np.arange(1, 33) / 64) / 5
    return dense(g, hidden(g, g.MatMul(bands, cosines), 32), 128, 32)


def sixteen_bit_samples(g):
    x = g.Cast(g.input((tone(g, 1, 1, 2048) * 6e4).astype(np.int16)), to=FLOAT)
    x = g.Conv(x, g.normal(32, 1, 64), strides=[16])
    x = g.Relu(g.InstanceNormalization(x, np.ones(32), np.zeros(32)))
    return g.Conv(x, g.normal(32, 32, 3, scale=0.1))


# Science


def energies_of_atoms(g):
    """What matters is what binding adds to the atoms' own large energies."""
    kinds, own = g.input(g.rng.integers(0, 90, 64)), -abs(g.normal(90, 1, scale=4e3))
    binding = dense(g, hidden(g, g.Gather(g.normal(90, 64), kinds), 64), 128, 1)
    return g.Sub(g.Add(binding, g.Gather(own, kinds)), g.input(own[g.feeds[kinds]]))


def trace_gases(g):
    """One head gives pressures in pascals and mixing ratios near 1e-9. Both must be right."""
    units = np.r_[np.full(16, 1e4), np.full(16, 1e-9)]
    y = g.MatMul(hidden(g, g.input(g.normal(64, 32)), 32), g.matrix(128, 32) * units)
    return g.Div(y, units)


def hidden_markov_step(g):
    beliefs = g.Softmax(dense(g, g.Tanh(g.input(g.normal(64, 32))), 32, 64, scale=20))
    return g.Log(g.MatMul(beliefs, g.rng.dirichlet(np.full(64, 0.1), 64) + 1e-20))


FIELDS = [
    reversible_instance_norm, linear_forecast_of_raw_demand, seasons_from_timestamps,
    recurrent_net_on_meter_readings, scale_for_each_shop, unscaled_columns, feature_store,
    matrix_factorisation, counts_beside_normalised_features, candidates_by_id,
    boxes_in_a_large_image, warp_by_optical_flow, gram_matrix_of_features, codebook,
    spectrum_by_convolution, cepstrum, sixteen_bit_samples, energies_of_atoms, trace_gases,
    hidden_markov_step,
]  # fmt: skip
