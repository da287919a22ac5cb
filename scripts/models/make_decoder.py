#!/usr/bin/env python3
"""Write a small, random language model as onnxruntime-genai's builder would: `make_decoder.py DIR`.

It has a fused q, k and v, a table that is its head transposed, and both runtimes' configs.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WORDS, WIDTH, HEADS, SHARED_HEADS, HEAD, LONGEST = 1024, 256, 4, 2, 64, 64
MICROSOFT = {"domain": "com.microsoft"}


def decoder():
    random, nodes, constants = np.random.default_rng(0), [], []

    def constant(values):
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        constants.append(numpy_helper.from_array(values, f"c{len(constants)}"))
        return constants[-1].name

    def add(op, *inputs, to_names=(), **attributes):
        outputs = [name or f"v{len(nodes)}" for name in to_names or [""]]
        names = [x if isinstance(x, str) else constant(x) for x in inputs]
        nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs[0]

    def times(x, inner, outer):
        return add("MatMul", x, random.standard_normal((inner, outer)) / inner**0.5)

    def norm(x):
        return add("SimplifiedLayerNormalization", x, random.uniform(0.5, 1.5, WIDTH), epsilon=1e-6)

    head = constant(random.standard_normal((WIDTH, WORDS)) / 8)
    x = add("Gather", add("Transpose", head, perm=[1, 0]), "input_ids")
    seen = add("Sub", add("ReduceSum", "attention_mask", [1]), [1])
    lengths = seen, add("Gather", add("Shape", "attention_mask"), 1)
    angles = np.arange(LONGEST)[:, None] * 1e4 ** -np.linspace(0, 1, HEAD // 2)
    mixed = add(
        "GroupQueryAttention",
        times(norm(x), WIDTH, (HEADS + 2 * SHARED_HEADS) * HEAD),
        *("", "", "past_key_values.0.key", "past_key_values.0.value"),
        *(add("Cast", length, to=TensorProto.INT32) for length in lengths),
        *(np.cos(angles), np.sin(angles)),
        to_names=["", "present.0.key", "present.0.value"],
        **{"num_heads": HEADS, "kv_num_heads": SHARED_HEADS, "do_rotary": 1, **MICROSOFT},
    )
    x = add("Add", x, times(mixed, WIDTH, WIDTH))
    x = add("Add", x, times(add("Relu", times(norm(x), WIDTH, 512)), 512, WIDTH))
    add("MatMul", norm(x), head, to_names=["logits"])

    def info(name, *shape, kind=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, ["batch_size", *shape])

    inputs = [info("input_ids", "sequence_length", kind=TensorProto.INT64)]
    inputs += [info("attention_mask", "total_sequence_length", kind=TensorProto.INT64)]
    outputs = [info("logits", "sequence_length", WORDS)]
    for part in ("key", "value"):
        inputs += [info(f"past_key_values.0.{part}", SHARED_HEADS, "past_sequence_length", HEAD)]
        outputs += [info(f"present.0.{part}", SHARED_HEADS, "total_sequence_length", HEAD)]
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, constants)
    return helper.make_model(graph, ir_version=8, opset_imports=opsets)


def main(folder):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    onnx.save(decoder(), folder / "model.onnx")
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 1}
    sizes |= {"num_key_value_heads": SHARED_HEADS}
    tokens = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    about = {"type": "llama", "context_length": LONGEST, **tokens}
    about["decoder"] = {"filename": "model.onnx", "head_size": HEAD, **sizes}
    configs = {
        "config.json": {"model_type": "llama", **sizes, **tokens},
        "genai_config.json": {
            "model": about,
            "search": {"max_length": LONGEST, "past_present_share_buffer": True},
        },
    }
    for name, config in configs.items():
        (folder / name).write_text(json.dumps(config))


if __name__ == "__main__":
    main(sys.argv[1])
