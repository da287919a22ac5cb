#!/usr/bin/env python3
"""Export real models to ONNX, for the checks on real models: `export_models.py FOLDER [NAME...]`.

Needs torch, transformers and onnxscript, which the project itself does not. Each model gets
`FOLDER/NAME/model.onnx` and, as `*.npz`, inputs of real text in padded batches.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The harbour was quiet that morning. Fishing boats rocked against the pier while gulls circled "
    "above the market, and the old lighthouse keeper walked down the hill to buy bread, as he had "
    "done every day for thirty years. He noticed at once that something had changed in the town.",
    "To sort a list in Python, call the sorted function, which returns a new list, or the sort "
    "method, which changes the list in place. Both take a key function and are stable.",
    "Water boils at a lower temperature on a mountain because the air pressure is lower there.",
    "Paris is the capital of France, and Berlin is the capital of Germany. The two cities are "
    "joined by a direct train, which takes about eight hours and stops in Strasbourg.",
]


class Named(torch.nn.Module):
    """Calls a transformers model with named inputs, and returns its first output."""

    def __init__(self, model, names, **fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]


def tokens(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    return {key: batch[key] for key in ("input_ids", "attention_mask")}


def export(module, inputs, folder, output, *, dynamo, axes=("batch", "tokens")):
    dynamic = {name: dict(enumerate(axes)) for name in inputs}
    shapes = {"dynamic_shapes": (tuple(dynamic.values()),)} if dynamo else {"dynamic_axes": dynamic}
    torch.onnx.export(
        module.eval(),
        tuple(inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=[output],
        dynamo=dynamo,
        opset_version=18,
        **shapes,
    )
    save_inputs(folder / "inputs.npz", inputs)


def save_inputs(path, inputs):
    np.savez(path, **{name: value.numpy() for name, value in inputs.items()})


def causal_lm(name):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )


def smol(folder, *, dynamo):
    inputs = tokens(SMOL)
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    module = Named(causal_lm(SMOL), list(inputs), use_cache=False)
    export(module, inputs, folder, "logits", dynamo=dynamo)
    save_inputs(folder / "far.npz", inputs | {"position_ids": inputs["position_ids"] + 6000})


MODELS = {
    "smol-dynamo": lambda folder: smol(folder, dynamo=True),
    "smol-torchscript": lambda folder: smol(folder, dynamo=False),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(MODELS)}")
    args = parser.parse_args()
    for name in args.names or MODELS:
        (args.folder / name).mkdir(parents=True, exist_ok=True)
        with torch.no_grad():
            MODELS[name](args.folder / name)


if __name__ == "__main__":
    main()
