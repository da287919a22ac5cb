"""Small networks, and inputs that vary together as real ones do."""

import json

import numpy as np
from onnx import TensorProto, helper

from tests import reference
from tests.models import chain, model_of, node, save, tensor, weight

WIDE, WIDER, TOKENS = 96, 160, 257


def rows(count, width=WIDE, seed=0):
    """Most of their variation lies in eight directions, and some features are large."""
    fixed, random = np.random.default_rng(width), np.random.default_rng([seed, 1])
    values = random.standard_normal((count, 8)) @ fixed.standard_normal((8, width))
    values += 0.3 * random.standard_normal((count, width))
    return (values * np.exp(fixed.standard_normal(width))).astype(np.float32)


def saved_rows(folder, count=1500, width=WIDE, **more):
    np.savez(folder / "inputs.npz", x=rows(count, width), **more)
    return folder / "inputs.npz"


def gain(name, width=WIDE):
    return tensor(
        name, np.exp(np.random.default_rng(list(name.encode())).standard_normal(width) / 2)
    )


def network(text, constants, width=WIDE, more=()):
    nodes = chain(text) if isinstance(text, str) else text
    shapes = {"x": ["batch", width]}, {name: ["batch", None] for name in ("y", *more)}
    return model_of(nodes, constants, *shapes)


def gated(x="x", y="y", tag=""):
    """Return the nodes and constants of a Llama's second half."""
    text = """n# = LayerNormalization {x} gain# bias#
        a# = MatMul n# gate# \n b# = MatMul n# up# \n s# = Sigmoid a# \n t# = Mul a# s#
        h# = Mul t# b# \n d# = MatMul h# down# \n {y} = Add {x} d#"""
    constants = [gain(f"gain{tag}"), gain(f"bias{tag}"), weight(f"down{tag}", 0.3, (WIDER, WIDE))]
    constants += [weight(f"{name}{tag}", 0.5, (WIDE, WIDER)) for name in ("gate", "up")]
    return chain(text.format(x=x, y=y).replace("#", tag)), constants


def language_model(folder, layers=3, tied=False):
    """Return the path of a model of bytes, with its tokenizer beside it."""
    nodes, constants = chain("x0 = Gather table input_ids"), [tensor("table", rows(TOKENS) / 4)]
    for i in range(layers):
        more = gated(f"x{i}", f"x{i + 1}", str(i))
        nodes, constants = nodes + more[0], constants + more[1]
    nodes += chain(f"last = LayerNormalization x{layers} final \n logits = MatMul last head")
    nodes[-1:-1] = [node("Transpose", ["table"], ["head"])] * tied
    constants += [gain("final"), *[weight("head", 0.5, (WIDE, TOKENS))] * (not tied)]
    inputs = {"input_ids": (TensorProto.INT64, ["batch", "tokens"])}
    model = model_of(nodes, constants, inputs, {"logits": ["batch", "tokens", TOKENS]})
    path = save(model, folder / "model.onnx")
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"?": 256}
    bpe = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    settings = {"version": "1.0", "added_tokens": [], "model": bpe}
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return path


def mixture(experts=4, activation="silu"):
    """The last expert is never chosen, and the one before it seldom."""
    fused = activation == "swiglu"
    random, inner = np.random.default_rng(0), WIDER * (1 + fused)
    constants = [
        tensor("router", random.standard_normal((WIDE, experts)) / 100),
        tensor("leaning", [0] * (experts - 2) + [-1.5, -100]),
        tensor("first", random.standard_normal((experts, inner, WIDE)) / 40),
        tensor("first_bias", random.standard_normal((experts, inner))),
        tensor("second", random.standard_normal((experts, WIDE, WIDER)) / 10),
        tensor("second_bias", random.standard_normal((experts, WIDE)) / 10),
    ]
    settings = {"k": 2, "activation_type": activation, "normalize_routing_weights": 1}
    settings |= (
        {"swiglu_fusion": 1, "activation_alpha": 1.702, "swiglu_limit": 7.0} if fused else {}
    )
    inputs = ["x", "scores", "first", "first_bias", "second", "second_bias"]
    nodes = chain("r = MatMul x router \n scores = Add r leaning")
    return network(
        [*nodes, node("MoE", inputs, ["y"], domain="com.microsoft", **settings)], constants
    )


def with_branches():
    """As Optimum merges a decoder with and without a cache: both branches read the same weights."""
    branches = {}
    for name in ("then_branch", "else_branch"):
        nodes, constants = gated(y=name)
        result = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        branches[name] = helper.make_graph(nodes, name, [], [result])
    inputs = {"x": ["batch", WIDE], "cached": (TensorProto.BOOL, [1])}
    return model_of(
        [node("If", ["cached"], ["y"], **branches)], constants, inputs, {"y": ["batch", WIDE]}
    )


def error(source, converted, feeds=None, output=0):
    """Return the relative error on inputs that calibration never saw, in a default session."""
    feeds = feeds or {"x": rows(300, seed=1)}
    before, after = (
        reference.session(model).run(None, feeds)[output] for model in (source, converted)
    )
    return np.linalg.norm(after.astype("f8") - before) / np.linalg.norm(before.astype("f8"))
