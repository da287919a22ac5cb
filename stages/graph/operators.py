"""What operators do to the range and the precision of their values."""


def _set(names: str) -> frozenset[str]:
    return frozenset(names.split())


PRODUCTS = _set("MatMul Gemm FusedMatMul Einsum")
CONVOLUTIONS = _set("Conv ConvTranspose NhwcConv")
LINEAR = PRODUCTS | CONVOLUTIONS
"""Scaling the data input and the bias scales the result."""
LOOKUPS = _set("Gather GatherND GatherElements")
HEAVY = LINEAR | _set(
    "DeformConv LSTM GRU RNN FusedConv FusedGemm GemmFastGelu Attention MultiHeadAttention "
    "GroupQueryAttention MoE EmbedLayerNormalization"
)
"""Where the weights and the work are. A float32 region ends at these."""

MOVES = _set(
    "Identity Reshape Transpose Squeeze Unsqueeze Flatten Expand Tile Slice Split Dropout Pad "
    "DepthToSpace SpaceToDepth"
)
SUMS = _set("Add Sub Sum BiasAdd SkipLayerNormalization SkipSimplifiedLayerNormalization")
NORMS = _set(
    "LayerNormalization SimplifiedLayerNormalization RMSNormalization GroupNormalization "
    "InstanceNormalization LpNormalization MeanVarianceNormalization LRN"
)
BOUNDED = NORMS | _set("Sigmoid HardSigmoid Tanh Erf Sin Cos Softmax Softsign Sign Atan")
"""Small results, whatever goes in."""
UNBOUNDED = _set(
    "Pow Exp Sinh Cosh Tan Reciprocal Softplus Mish Det DFT STFT CumSum CumProd Range GlobalLpPool "
    "LpPool ReduceSum ReduceSumSquare ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
    "SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss SkipLayerNormalization "
    "SkipSimplifiedLayerNormalization ReduceMean AveragePool GlobalAveragePool"
)
"""Results, or steps towards them, that can pass 65504 when the inputs are far below it."""
SENSITIVE = NORMS | _set(
    "Softmax LogSoftmax Log Sqrt Reciprocal Pow Exp Acos Asin Acosh Atanh ReduceLogSum "
    "SkipLayerNormalization SkipSimplifiedLayerNormalization"
)
"""Computed in float32, like all that leads to them since the last heavy operator."""

EXACT_INPUTS: dict[str, tuple[int, ...] | range] = {
    **dict.fromkeys(_set("Sin Cos Tan Floor Ceil Round Mod Range OneHot BitCast"), range(3)),
    **dict.fromkeys(_set("Resize Upsample GridSample RoiAlign MaxRoiPool Dropout"), (1, 2)),
    "AffineGrid": (0,),
    "NonMaxSuppression": range(5),
}
"""Angles, positions, coordinates and counts. In FP16, integers above 2048 are not exact."""

MASK_SLOTS = {
    ("", "Attention"): 3,
    ("com.microsoft", "Attention"): 5,
    ("com.microsoft", "MultiHeadAttention"): 5,
    ("com.microsoft", "GroupQueryAttention"): 10,
}
ANY_TYPE = _set("Shape Size")
QUANTIZATION = _set(
    "QuantizeLinear DequantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul"
)
SAFE_EXTRAS = _set("Dropout EmbedLayerNormalization")
"""Have outputs that are no floats, and yet do not jump when the floats are rounded."""
RETYPABLE = _set("Cast CastLike ConstantOfShape")
"""Make floats from something else, of a type that can be rewritten."""
