"""The table of operators: all that we know about each, beyond what its schema says."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

MICROSOFT = "com.microsoft"
Slots = Container[int]
ALL, REST = range(2**31), range(1, 2**31)


@dataclass(frozen=True, eq=False)
class Operator:
    moves: bool = False
    """Its results hold values of its first input, in other places."""
    looks_up: bool = False
    """The same, but it picks them by index."""
    selects: bool = False
    """Its results are the largest or the smallest of some values."""
    product: bool = False
    convolution: bool = False
    heavy: bool = False
    """Where the weights and the work are. Products and convolutions are."""
    packed: bool = False
    """Its weights are integers already, and its float constants their scales."""
    sums: bool = False
    arithmetic: bool = False
    """A constant that is combined with it stays part of a formula."""
    norm: bool = False
    softmax: bool = False
    contest: bool = False
    """Very low values count for nothing in it."""
    compares: bool = False
    periodic: bool = False
    bounded: bool = False
    """Its results are small, whatever goes in."""
    unbounded: bool = False
    """Its results, or steps towards them, can pass 65504 when the inputs are far below it."""
    sensitive: bool = False
    """It needs float32, like all that leads to it since the last heavy operator."""
    keeps_types: bool = False
    safe_extras: bool = False
    """Its outputs that are no floats do not jump when the floats are rounded."""
    retypable: bool = False
    """It makes floats from something else, of a type that can be rewritten."""
    shapes: Slots = ()
    """The inputs that shape inference reads, which cannot open a data file."""
    formula: Slots = ()
    """Those at which a constant is part of a formula, such as a divisor or a scale."""
    exact: Slots = ()
    """Angles, positions, coordinates and counts. In FP16, integers above 2048 are not exact."""
    ignored: Slots = ()
    """Those whose values do not matter."""
    fills: Slots = ()
    """Those whose values are put in some places of the result, and not in others."""
    carries: Slots = ()
    """Others through which a mask stays a mask."""
    learned: Slots = ()
    """Those at which a constant is a learned weight. For a heavy operator, all but the mask."""
    ranks: Slots = ()
    """Those of which it picks the best."""
    caches: tuple[tuple[int, int], ...] = ()
    """Each input that holds past keys or values, with the output that it is updated into."""
    mask: int | None = None
    """The input that fused attention adds to its scores."""
    integer_bits: int = 0
    """The widest quantized integers that runtimes let it work on as they are."""
    webnn: str = ""
    """What onnxruntime-web builds for it, where that is not its own name in camelCase."""
    types: str = ""
    """For onnxruntime's own, so that no result depends on whether that is installed: the inputs,
    the outputs, and "bf16" if allowed. T is the float type, unless the slot holds integers;
    F is float32, and - any other."""


TABLE: dict[tuple[str, str], Operator] = {}
UNKNOWN = Operator(keeps_types=True)


def operator_of(domain: str, op: str) -> Operator:
    """onnxruntime's twins of standard operators share their rows."""
    twin = ("" if domain in ("ai.onnx", MICROSOFT) else domain, op)
    return TABLE.get((domain, op)) or TABLE.get(twin, UNKNOWN)


def _row(names: str, traits: str = "", domain: str = "", **facts: Any) -> None:
    facts |= dict.fromkeys(traits.split(), True)
    facts["heavy"] = any(trait in facts for trait in ("heavy", "product", "convolution"))
    for name in names.split():
        assert (domain, name) not in TABLE, name
        TABLE[domain, name] = Operator(**facts)


def _fused(names: str, traits: str = "", **facts: Any) -> None:
    _row(names, traits, MICROSOFT, **facts)


# Moving values
_row("Identity", "moves")
_row("Cast", "retypable")
_row("CastLike", "retypable", ignored=[1])
_row("Transpose", "moves", integer_bits=16)
_row("Flatten", "moves", integer_bits=16, webnn="reshape")
_row("Reshape Squeeze Unsqueeze", "moves", shapes=REST, integer_bits=16, webnn="reshape")
_row("Expand Tile Slice", "moves", shapes=REST, integer_bits=16)
_row("DepthToSpace SpaceToDepth", "moves", integer_bits=8, webnn="reshape transpose")
_row("Split", "moves", shapes=REST)
_row("Pad", "moves", shapes=[1, 3], fills=[2])
_row("Dropout", "moves safe_extras", exact=[1, 2], webnn="identity")
_row("Gather GatherElements", "looks_up", integer_bits=16)
_row("GatherND", "looks_up")
_row("Where", fills=[1, 2])
_row("Trilu", fills=[0], webnn="triangular")
_row("Scatter ScatterND ScatterElements", fills=[0, 2])
_row("OneHot", shapes=[0, 1], exact=ALL, fills=[2])
_row("Resize", shapes=REST, formula=REST, exact=[1, 2], integer_bits=8, webnn="resample2d")
_row("Upsample", shapes=REST, formula=REST, exact=[1])
_row("GridSample RoiAlign MaxRoiPool", exact=[1])
_row("SplitToSequence Col2Im CenterCropPad Unpack", shapes=REST)
_row("Concat Compress MaxUnpool ReverseSequence TensorScatter")

# Layers
_row("MatMul", "product", webnn="matmul")
_row("Gemm", "product")
_row("Einsum", "product", webnn="matmul mul reduceSum reshape transpose")
_row("Conv", "convolution", webnn="conv2d")
_row("ConvTranspose", "convolution", webnn="convTranspose2d")
_row("GRU", "heavy", webnn="gru")
_row("LSTM", "heavy", webnn="lstm")
_row("RNN DeformConv GroupedMatMul CausalConvWithState LinearAttention", "heavy")
_row("Attention", "heavy", mask=3, caches=((4, 1), (5, 2)))
_NORM, _ROTARY = "norm bounded sensitive", "add concat gather mul reshape slice split"
_row("GroupNormalization InstanceNormalization", _NORM, learned=[1, 2])
_row("RMSNormalization", _NORM, learned=[1])
_row("LayerNormalization", _NORM, learned=[1, 2], types="TTT TFF bf16")  # Before opset 17.
_row("SimplifiedLayerNormalization", _NORM, learned=[1], types="TT TF bf16")
_row("LpNormalization MeanVarianceNormalization", _NORM)
_row("LRN", _NORM, webnn="add averagePool2d div mul pad pow transpose")
_row("BatchNormalization", learned=[1, 2], formula=[4])  # The variance is a divisor.
_row("PRelu", learned=[1], webnn="prelu")
_row("RotaryEmbedding", webnn=_ROTARY)

# Arithmetic
_row("Add Sub", "sums arithmetic", carries=ALL)
_row("Sum", "sums", carries=ALL)
_row("Mul Neg", "arithmetic", carries=ALL)
_row("Div", "arithmetic", carries=[0], formula=REST)
_row("Min Max", carries=ALL)
_row("Clip", carries=ALL, webnn="clamp")
_row("Abs", "arithmetic")
_row("Floor Ceil Round", "arithmetic", exact=ALL)
_row("Mod", formula=ALL, exact=ALL)
_row("Pow Reciprocal", "unbounded sensitive", formula=ALL)
_row("Sqrt Log Log1p", "sensitive", formula=ALL)
_row("Exp Expm1", "unbounded sensitive contest")
_row("Acos Asin Acosh Atanh", "sensitive")
_row("Sin Cos", "periodic bounded", exact=ALL)
_row("Tan", "periodic unbounded", exact=ALL)
_row("Sigmoid", "bounded contest")
_row("HardSigmoid Tanh Erf Softsign Sign Atan", "bounded")
_row("Sinh Cosh Softplus Mish Det CumProd LogCumSumExp NegativeLogLikelihoodLoss", "unbounded")
_row("CumSum", "unbounded", webnn="cumulativeSum")
_row("DFT", "unbounded", shapes=REST)
_row("STFT", "unbounded", shapes=[1, 3])
_row("Mean Asinh Relu LeakyRelu ThresholdedRelu Elu Celu Selu Gelu Swish HardSwish Shrink")
_row("GeGLU SwiGLU")
_row("Equal Less LessOrEqual Greater GreaterOrEqual", "compares")

# Reductions
_row("Softmax", "softmax bounded sensitive")
_row("LogSoftmax", "softmax sensitive")
_row("Hardmax", "softmax", ranks=[0])
_row("SoftmaxCrossEntropyLoss", "softmax unbounded")
_row("ReduceLogSumExp", "softmax unbounded", shapes=REST)
_row("ReduceLogSum", "unbounded sensitive", shapes=REST)
_row("ReduceSum ReduceSumSquare ReduceProd ReduceL1 ReduceL2 ReduceMean", "unbounded", shapes=REST)
_row("ReduceMax", "selects contest", shapes=REST, integer_bits=8)
_row("ReduceMin", "selects", shapes=REST, integer_bits=8)
_row("MaxPool", "selects contest", integer_bits=8, webnn="maxPool2d")
_row("GlobalMaxPool", "selects contest", webnn="maxPool2d")
_row("AveragePool GlobalAveragePool", "unbounded", webnn="averagePool2d")
_row("LpPool GlobalLpPool", "unbounded", webnn="l2Pool2d")
_row("TopK", "contest", shapes=REST, ranks=[0])
_row("ArgMax", "contest", ranks=[0])
_row("ArgMin", ranks=[0])
_row("NonMaxSuppression", exact=ALL)
_row("NonZero Unique IsInf IsNaN")

# Making values, control flow, and what holds no floats
_row("Shape Size", ignored=[0])
_row("ConstantOfShape", "retypable", shapes=ALL)
_row("Range", "unbounded", shapes=ALL, formula=ALL, exact=ALL)
_row("MelWeightMatrix HannWindow HammingWindow BlackmanWindow", shapes=ALL)
_row("AffineGrid", shapes=REST, exact=[0])
_row("If", shapes=[0])
_row("""Constant EyeLike Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike Loop Scan SequenceMap SequenceAt SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SequenceLength ConcatFromSequence Optional OptionalGetElement OptionalHasElement
    And Or Xor Not BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Pack ConvInteger
    MatMulInteger ImageDecoder RegexFullMatch StringConcat StringNormalizer StringSplit
    TfIdfVectorizer""")

# Quantization, whose only float constants are scales
_row("DequantizeLinear QLinearConv QLinearMatMul", "keeps_types", formula=ALL)
_row("QuantizeLinear", "keeps_types", formula=[1])
_row("DynamicQuantizeLinear DequantizePacked", "keeps_types")
_row("BitCast", "keeps_types", exact=ALL)
_fused("""QGemm QLinearAdd QLinearMul QLinearAveragePool QLinearConcat QLinearGlobalAveragePool
    QLinearLeakyRelu QLinearReduceMean QLinearSigmoid QLinearSoftmax QLinearWhere QOrderedGelu
    QEmbedLayerNormalization QOrderedLayerNormalization QOrderedMatMul QOrderedLongformerAttention
    """, formula=ALL)  # fmt: skip
_fused("QuantizeWithOrder DequantizeWithOrder", formula=[1])
_fused("MatMulNBits", "product packed", formula=[2, 3], types="T-TT-T T bf16")
_fused("GatherBlockQuantized", "heavy looks_up packed", formula=[2, 3], types="--T- T bf16")
_fused("MatMulIntegerToFloat", formula=[2, 3])
_fused("DynamicQuantizeMatMul MatMulBnb4", formula=[2])
_fused("QAttention", formula=[3, 4])
_fused("DynamicQuantizeLSTM", formula=[8, 10])
_fused("GemmFloat8", formula=[3, 4, 5])
_fused("QMoE", formula=[3, 6, 9], ranks=[1])
_fused("MatMulFpQ4", shapes=[2])

# onnxruntime's fused operators
_ATTENTION, _SKIP = "add concat div matmul reshape softmax transpose", "norm sums sensitive"
_fused("Attention", "heavy", mask=5, caches=((4, 1),), types="TTT-TT- TT bf16")
_fused(
    "MultiHeadAttention", "heavy", mask=5, caches=((6, 1), (7, 2)),
    types="TTTT-TTT-- TTTT bf16", webnn=_ATTENTION,
)  # fmt: skip
_fused(
    "GroupQueryAttention", "heavy", mask=10, shapes=[6], formula=[12, 13], caches=((3, 1), (4, 2)),
    types="TTTTT--TT-TTFFTT- TTTT bf16", webnn=f"{_ATTENTION} expand scatterND where",
)  # fmt: skip
_fused("PackedAttention DecoderMaskedSelfAttention", mask=5)
_fused("PackedMultiHeadAttention", mask=6)
_fused("DecoderMaskedMultiHeadAttention", mask=4)
_fused("QOrderedAttention", mask=19)
_fused("FusedMatMul", "product", types="TT T bf16")
_fused("NhwcConv", "convolution", types="TTT T")
_fused("FusedConv", "heavy", types="TTTT T")
_fused("FusedGemm", "heavy", types="TTT T")
_fused("GemmFastGelu", "heavy", types="TTT T bf16")
_fused("MoE", "heavy", ranks=[1], types="TTTTTTTT T bf16")
_fused("EmbedLayerNormalization", "heavy norm safe_extras", types="--TTTTT-- T-T")
_fused("SkipLayerNormalization", _SKIP, learned=[2, 3, 4], types="TTTTT TFFT bf16")
_fused("SkipSimplifiedLayerNormalization", _SKIP, learned=[2, 3], types="TTTT TFFT bf16")
_fused("RotaryEmbedding", types="T-TT T bf16", webnn=_ROTARY)
_fused("BiasAdd", "sums", types="TTT T")
_fused("BiasGelu FastGelu", learned=[1], types="TT T bf16")
_fused("BiasSplitGelu", types="TT T")
_fused("Gelu QuickGelu", types="T T bf16")
_fused("BeamSearch WhisperBeamSearch GreedySearch Sampling", shapes=[1, 2, 3, 4])
_fused("ExpandDims", shapes=REST)

# Nothing more is known of these. They keep their types, and their constants every value.
_row("""Affine Crop DynamicSlice GRUUnit GivenTensorFill ImageScaler MemcpyFromHost MemcpyToHost
    ParametricSoftplus Scale ScaledTanh DisentangledAttention_TRT EfficientNMS_TRT
    MultilevelCropAndResize_TRT PyramidROIAlign_TRT""", "keeps_types")  # fmt: skip
_row("""ArrayFeatureExtractor Binarizer CastMap CategoryMapper DictVectorizer FeatureVectorizer
    Imputer LabelEncoder LinearClassifier LinearRegressor Normalizer OneHotEncoder SVMClassifier
    SVMRegressor Scaler TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ZipMap
    """, "keeps_types", "ai.onnx.ml")  # fmt: skip
_fused("""AttnLSTM BiasDropout BiasSoftmax BifurcationDetector BitmaskBiasDropout BitmaskDropout
    BranchwiseRMSNorm CDist ComplexMul ComplexMulConj ConvStateReplay ConvTransposeWithDynamicPads
    CropAndResize DecoderAttention DequantizeBFP DynamicSparseAttention DynamicTimeWarping EPContext
    EngramGate FusedMatMulActivation GatedAdd GatedDeltaNet GatedDeltaNetStateReplay GatedRMSNorm
    GatedRelativePositionBias GatherPacked GemmaRotaryEmbedding GroupNorm HyperConnectionLowRankMix
    HyperConnectionPostMix HyperConnectionPreMix Inverse Irfft IsAllFinite LinearAttentionGate
    LongformerAttention MRotaryEmbedding Mamba2Verify MatMulBlockQuantizedFp4Weight
    MatMulBlockQuantizedFp8Weight MatMulInteger16 MatMulNBitsMlp MatMulNBitsQLoRA MatMulNBitsQkv
    MatMulPacked MaxpoolWithMask MoEGroupRouter MoEPacked MulInteger MurmurHash3 NGramHashMapping
    NGramRepeatBlock NhwcFusedConv NhwcMaxPool PackedSparseAttentionIndexer PagedAttention
    PackedSparseAttentionIndexerMerge QuantizeBFP RMSNormRotary ReduceSumInteger RemovePadding
    RelativePositionBias RestorePadding Rfft RouterGateUpProj SampleOp ScaledSiLU SkipGroupNorm Snpe
    SparseAttention SparseAttentionIndexer SparsePagedAttention SparseToDenseMatMul Tokenizer
    SpeculativePrefixCommit TorchEmbedding TransposeMatMul UnfoldTensor VarlenCausalConvWithState
    VarlenNGramHashMapping WordConvEmbedding""", "keeps_types")  # fmt: skip
