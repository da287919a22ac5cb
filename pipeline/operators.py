"""What operators do to the range and the precision of their values."""

from collections.abc import Container

from onnx import TensorProto

from convert_large.pipeline.walk import Node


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

_ALL = range(2**31)
SOFTMAXES = _set("Softmax LogSoftmax Hardmax ReduceLogSumExp SoftmaxCrossEntropyLoss")
CONTESTS = _set("ArgMax ReduceMax TopK MaxPool GlobalMaxPool Exp Sigmoid")
COMPARISONS = _set("Equal Less LessOrEqual Greater GreaterOrEqual")
IGNORES: dict[str, Container[int]] = {"Shape": (0,), "Size": (0,), "CastLike": (1,)}
"""Inputs whose values do not matter."""
FILLS: dict[str, Container[int]] = {
    "Where": (1, 2),
    "Trilu": (0,),
    "Pad": (2,),
    "OneHot": (2,),
    **dict.fromkeys(_set("Scatter ScatterND ScatterElements"), (0, 2)),
}
"""Inputs whose values are put in some places of the result, and not in others."""
CARRIES: dict[str, Container[int]] = {
    **FILLS,
    **dict.fromkeys(_set("Add Sub Sum Mul Neg Min Max Clip"), _ALL),
    "Div": (0,),
}
"""Inputs through which a mask stays a mask."""
LEARNED: dict[str, Container[int]] = {
    **dict.fromkeys(HEAVY, _ALL),
    **dict.fromkeys(NORMS | _set("BatchNormalization PRelu BiasGelu FastGelu"), (1, 2)),
    **dict.fromkeys(_set("SkipLayerNormalization SkipSimplifiedLayerNormalization"), (2, 3, 4)),
}
"""Inputs at which a constant is a learned weight."""
_INTEGERS = {n for name, n in TensorProto.DataType.items() if name.startswith(("INT", "UINT"))}


def only_moves(node: Node, slot: int) -> bool:
    if node.op == "Cast":
        return not makes_integers(node)
    first = node.op in MOVES or node.op in LOOKUPS or node.op == "CastLike"
    return node.op == "Concat" or (first and slot == 0)


def makes_integers(cast: Node) -> bool:
    return any(a.name == "to" and a.i in _INTEGERS for a in cast.proto.attribute)


def mask_slot(node: Node) -> int | None:
    """Return the input that fused attention adds to its scores."""
    return MASK_SLOTS.get((node.proto.domain.removeprefix("ai.onnx"), node.op))
