"""Small models that `dtype` once got wrong, each with the runs that must hold."""

import numpy as np
from onnx import TensorProto

from tests.meanings.building import MICROSOFT

FP16 = {"dtype": "fp16", "max_error": 0.01}
INT8 = {"dtype": "int8", "max_error": 0.02}
INT4 = {"dtype": "int4", "max_error": 0.2}
EXACT = [run | {"max_error": 0} for run in (FP16, INT8, INT4)]
SHRUNK = INT4 | {"max_size": 0.3}
RUNS = []


def case(*runs):
    """`max_error` is relative to the output's RMS, and `max_size` to the source's bytes."""

    def register(build):
        RUNS.extend((build, run) for run in runs)
        return build

    return register


# Matrices that are not learned features


def lookup(g, table):
    return g.Gather(table, g.input(np.arange(len(table))))


@case(*EXACT)
def table_of_ids(g):
    ids = lookup(g, g.rng.integers(0, 200_000, (500, 32)).astype(np.float32))
    return g.Cast(g.Cast(ids, to=TensorProto.INT64), to=TensorProto.FLOAT)


@case(*EXACT)
def table_of_probabilities(g):
    return g.Log(lookup(g, g.rng.dirichlet(np.full(64, 0.2), 500) + 1e-12))


@case(FP16, INT8, INT4 | {"max_error": 0.02})
def attention_bias_with_mask(g):
    bias = lookup(g, np.where(np.tri(64, dtype=bool), g.normal(64, 64), -1e9))
    return g.Softmax(g.Add(g.input(g.normal(64, 64)), bias))


@case(FP16, INT8, INT4 | {"max_error": 0.02})
def log_mel_front_end(g):
    time, bins = np.arange(400)[:, None], np.arange(201)
    tones = np.arange(3200).reshape(8, 400)
    x = g.input(0.5 * np.sin(tones * 0.11) + g.normal(8, 400, scale=1e-4))
    angles, window = 2 * np.pi * time * bins / 400, np.hanning(400)[:, None]
    real, imaginary = (g.MatMul(x, wave(angles) * window) for wave in (np.cos, np.sin))
    power = g.Add(g.Mul(real, real), g.Mul(imaginary, imaginary))
    bands = np.maximum(0, 1 - abs(bins[:, None] - np.linspace(2, 198, 80)) / 3)
    return g.Log(g.Max(g.MatMul(power, bands), 1e-10))


@case(INT4 | {"max_error": 0.1})
def router_before_top_k(g):
    """The output marks the experts that each token gets."""
    x = g.input(g.normal(512, 256))
    x = g.Add(x, g.MatMul(x, g.normal(256, 256, scale=1e-5)))
    _, chosen = g.TopK(g.Softmax(g.MatMul(x, g.matrix(256, 64))), [4], results=2)
    marks = g.ReduceSum(g.OneHot(chosen, 64, [0.0, 1]), [1], keepdims=0)
    later = g.MatMul(g.Relu(g.MatMul(marks, g.matrix(64, 256))), g.matrix(256, 64))
    return g.Add(marks, g.Mul(later, 1e-3))


# Large activations


@case(FP16)
def output_scaled_back_to_prices(g):
    return g.Add(g.Mul(g.MatMul(g.input(g.normal(8, 64)), g.matrix(64, 64)), 4e4), 5e4)


@case(FP16)
def raw_input_that_joins_late(g):
    delay = g.MatMul(g.input(g.normal(8, 64)), g.matrix(64, 1))
    return g.Add(delay, g.input(np.full((8, 1), 1e5)))


@case(FP16 | {"max_error": 0.03})
def attention_with_large_biases(g):
    """As in Qwen2, the raw scores pass 65504."""
    x, bias = g.input(g.normal(1, 16, 64)), np.r_[200.0, 200, np.zeros(62)]
    q, k = (g.Add(g.MatMul(x, g.normal(64, 64, scale=0.01)), bias) for _ in "qk")
    shares = g.Softmax(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), 0.125))
    mixed = g.MatMul(shares, g.MatMul(x, g.matrix(64, 64)))
    return g.Add(x, g.MatMul(mixed, g.matrix(64, 64)))


@case(FP16 | {"max_size": 0.6})
def residual_stream_through_an_upsampler(g):
    """As in a diffusion model's decoder, the stream passes 65504 and then meets Resize and Conv."""

    def conv(x, gain=1):
        weights = g.normal(32, 32, 3, 3, scale=gain / 17)
        return g.Conv(x, weights, g.normal(32, scale=0.1), pads=[1] * 4)

    def norm(x):
        groups = g.InstanceNormalization(g.Reshape(x, [0, 8, -1]), np.ones(8), np.zeros(8))
        x = g.Reshape(groups, g.Shape(x))
        return g.Mul(x, g.Sigmoid(x))

    def block(x, gain=1):
        return g.Add(x, conv(norm(conv(norm(x))), gain))

    x = block(block(conv(g.input(g.normal(1, 32, 8, 8)))), gain=50_000)
    x = conv(g.Resize(x, "", [1.0, 1, 2, 2], mode="nearest"))
    return conv(norm(block(x)))


@case(INT8, INT4)
def one_massive_input_channel(g):
    """A kernel that rounds its input to 8 bits loses the rest of that channel's block."""
    x, weights = g.normal(64, 64), g.matrix(64, 256)
    x[:, 7], weights[7] = 2000, 0
    return g.MatMul(g.input(x), weights)


def features(g):
    return g.Relu(g.MatMul(g.Tanh(g.input(g.normal(16, 32))), g.matrix(32, 128)))


@case(FP16 | {"max_size": 0.6})
def dense_network_on_unscaled_data(g):
    x = g.input(g.normal(16, 128, scale=3e5))
    for _ in range(3):
        x = g.Relu(g.MatMul(x, g.matrix(128, 128)))
    return x


@case(FP16)
def factors_that_multiply_up(g):
    return g.MatMul(g.Div(g.Mul(features(g), 500.0), 0.002), g.matrix(128, 32))


@case(FP16)
def factor_that_fp16_would_zero(g):
    return g.Mul(g.MatMul(g.Mul(features(g), 1e-8), g.matrix(128, 32)), 1e8)


@case(FP16, INT8, INT4)
def raw_input_as_a_factor(g):
    weights, factors = g.matrix(128, 32), np.ones((16, 128))
    weights[3], factors[:, 3] = 0, 2e5
    unit = g.LayerNormalization(features(g), np.ones(128))
    return g.MatMul(g.Mul(unit, g.input(factors)), weights)


@case(*EXACT)
def router_with_nothing_after_it(g):
    _, chosen = g.TopK(g.MatMul(g.input(g.normal(512, 256)), g.matrix(256, 64)), [4], results=2)
    return g.Cast(chosen, to=TensorProto.FLOAT)


@case(FP16 | {"max_size": 0.6})
def residual_stream_through_two_layers(g):
    def conv(x, gain=1):
        return g.Conv(x, g.normal(32, 32, 3, 3, scale=gain / 17), pads=[1] * 4)

    def norm(x):
        return g.InstanceNormalization(x, np.ones(32), np.zeros(32))

    x = conv(g.input(g.normal(1, 32, 8, 8)))
    x = g.Add(x, conv(g.Relu(conv(norm(x), 300)), 300))
    return conv(norm(conv(g.Resize(conv(x), "", [1.0, 1, 2, 2]))))


# Graphs that must load


@case(FP16 | {"max_error": 0.03})
def attention_with_an_int8_cache(g):
    x = g.input(g.normal(1, 1, 64))
    qkv = [g.MatMul(x, g.matrix(64, 64)) for _ in "qkv"]
    cache = [g.input(np.ones((1, 4, 3, 16), np.int8)) for _ in "kv"]
    lengths = g.input(np.int32([3])), g.input(np.int32(4))
    heads = {"num_heads": 4, "kv_num_heads": 4, "kv_cache_bit_width": 8}
    heads |= {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR"}
    operands = *qkv, *cache, *lengths, *[""] * 5, [0.03], [0.03]
    mixed, _, _ = g.GroupQueryAttention(*operands, results=3, domain=MICROSOFT, **heads)
    return g.MatMul(mixed, g.matrix(64, 64))


@case(FP16 | {"max_size": 0.93})
def four_bit_model_to_half(g):
    """Its scales, and the values between its products, can be FP16."""
    x = g.input(g.normal(8, 256))
    for _ in range(3):
        codes = g.rng.integers(0, 256, (256, 8, 16), np.uint8)
        layout = {"K": 256, "N": 256, "bits": 4, "block_size": 32}
        x = g.Relu(g.MatMulNBits(x, codes, np.full(2048, 0.02), domain=MICROSOFT, **layout))
    return x


# Weights that must shrink


@case(SHRUNK)
def table_read_through_a_transposed_head(g):
    """onnxruntime-genai's builder ties them this way."""
    head = g.constant(g.matrix(256, 4096))
    x = g.Gather(g.Transpose(head, perm=[1, 0]), g.input(g.rng.integers(0, 4096, (1, 8))))
    return g.MatMul(g.MatMul(x, g.matrix(256, 256)), head)


@case(SHRUNK)
def stacked_experts(g):
    """torch's dynamo exporter picks them with GatherND, and its older one with Gather."""
    x, chosen = g.input(g.normal(6, 128, 1)), g.input(g.rng.integers(0, 8, (6, 1)))
    up = g.MatMul(g.GatherND(g.matrix(8, 256, 128), chosen), x)
    down = g.MatMul(g.Gather(g.matrix(8, 128, 256), g.Squeeze(chosen, [1])), g.Relu(up))
    return g.MatMul(g.Squeeze(down, [2]), g.matrix(128, 64))


@case(SHRUNK | {"max_error": 0.3})
def fused_experts(g):
    x, gate = g.input(g.normal(8, 128)), g.input(g.normal(8, 8))
    experts = g.matrix(8, 256, 128), "", g.matrix(8, 128, 128)
    x = g.MoE(x, gate, *experts, domain=MICROSOFT, k=2, activation_type="swiglu", swiglu_fusion=1)
    return g.MatMul(x, g.matrix(128, 64))


@case(SHRUNK)
def packed_projection_behind_a_split(g):
    x = g.input(g.normal(8, 256))
    first, rest = g.Split(g.matrix(768, 256), [256, 512], results=2)
    both = g.Concat(g.Gemm(x, first, transB=1), g.MatMul(x, g.Transpose(rest)), axis=1)
    return g.MatMul(both, g.matrix(768, 32))


@case(SHRUNK)
def weight_with_a_leading_one(g):
    x = g.MatMul(g.input(g.normal(1, 8, 256)), g.matrix(1, 256, 512))
    return g.MatMul(x, g.matrix(512, 32))


@case(SHRUNK | {"max_error": 0.3}, INT8 | {"max_size": 0.4})
def fused_experts_with_biases_in_a_batch(g):
    x, gate = g.input(g.normal(2, 4, 128)), g.input(g.normal(8, 8))
    experts = g.matrix(8, 256, 128), g.normal(8, 256), g.matrix(8, 128, 128), g.normal(8, 128)
    settings = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1}
    return g.MoE(x, gate, *experts, domain=MICROSOFT, normalize_routing_weights=1, **settings)


@case(SHRUNK)
def weights_behind_a_concat_and_a_slice(g):
    x = g.MatMul(
        g.input(g.normal(8, 250)), g.Concat(g.matrix(250, 190), g.matrix(250, 310), axis=1)
    )
    return g.MatMul(x, g.Slice(g.matrix(600, 161), [100], [600], [0]))


@case(SHRUNK)
def all_experts_at_once(g):
    x = g.MatMul(g.input(g.normal(8, 4, 128)), g.matrix(8, 128, 256))
    return g.Einsum(g.Relu(x), g.matrix(8, 256, 64), equation="etk,ekn->tn")
