#!/usr/bin/env python3
"""Write a checkpoint of a Llama's shape: `make_checkpoint.py FOLDER [--size 1b] [--holes]`.

Its BF16 weights are seeded noise, in shards of 5 GB. It needs no torch.
"""

import argparse
import json
from pathlib import Path

import ml_dtypes
import numpy as np
from make_llama import NOISE_LENGTH, SHAPES

SHARD = 5 * 10**9


def shapes_of(shape, layers, tied):
    hidden, found = shape.hidden, {"model.embed_tokens.weight": [shape.vocabulary, shape.hidden]}
    layer = {f"self_attn.{n}_proj": [hidden, hidden] for n in "qo"}
    layer |= {f"self_attn.{n}_proj": [shape.key_value, hidden] for n in "kv"}
    layer |= {f"mlp.{n}_proj": [shape.mlp, hidden] for n in ("gate", "up")}
    layer |= {"mlp.down_proj": [hidden, shape.mlp]}
    layer |= {f"{n}_layernorm": [hidden] for n in ("input", "post_attention")}
    for number in range(layers):
        found |= {f"model.layers.{number}.{name}.weight": dims for name, dims in layer.items()}
    head = {} if tied else {"lm_head.weight": [shape.vocabulary, hidden]}
    return found | {"model.norm.weight": [hidden]} | head


def write_shard(path, shapes, noise):
    """Without noise, the values are holes."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, dims in shapes.items():
        start, end = end, end + 2 * int(np.prod(dims))
        header[name] = {"dtype": "BF16", "shape": dims, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, len(noise)) if noise else ():
            file.write(noise[: end - start])
        file.truncate(8 + len(text) + end)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=SHAPES, default="tiny")
    parser.add_argument("--layers", type=int, help="fewer layers than the real network has")
    parser.add_argument("--holes", action="store_true", help="all-zero weights in sparse files")
    args = parser.parse_args()
    args.folder.mkdir(parents=True)
    shape, tied = SHAPES[args.size], args.size == "1b"
    head = 128 if shape.hidden > 2048 else 64
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_hidden_layers": args.layers or shape.layers,
        "num_attention_heads": shape.hidden // head,
        "num_key_value_heads": shape.key_value // head,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "rope_scaling": rope | {"original_max_position_embeddings": 8192},
        "tie_word_embeddings": tied,
        "torch_dtype": "bfloat16",
    }
    (args.folder / "config.json").write_text(json.dumps(config))
    noise = np.random.default_rng(0).normal(0, 0.02, NOISE_LENGTH).astype(ml_dtypes.bfloat16)
    shards, used = [{}], 0
    for name, dims in shapes_of(shape, config["num_hidden_layers"], tied).items():
        if (used := used + 2 * np.prod(dims)) > SHARD:
            shards, used = [*shards, {}], 2 * np.prod(dims)
        shards[-1][name] = dims
    files = {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}
    for file, shapes in files.items():
        write_shard(args.folder / file, shapes, b"" if args.holes else noise.tobytes())
    index = {"metadata": {}, "weight_map": {n: file for file, s in files.items() for n in s}}
    (args.folder / "model.safetensors.index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    main()
