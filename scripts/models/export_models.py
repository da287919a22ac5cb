#!/usr/bin/env python3
"""Export real models to ONNX, for the checks on real models: `export_models.py FOLDER [NAME...]`.

Needs torch, transformers, diffusers, onnxscript, onnxruntime and scikit-image. Each model gets
`FOLDER/NAME/model.onnx` and inputs as `*.npz`; text comes in padded batches.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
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


def save_text(folder, name):
    """Save 4096 tokens of English, from Python's reference manual, and the tokenizer."""
    prose = " ".join(
        topics[key] for key in ("objects", "execmodel", "exceptions", "naming", "import")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(folder)
    ids = tokenizer(" ".join(prose.split()))["input_ids"]
    np.save(folder / "text.npy", np.reshape(ids[:4096], (-1, 512)))


def causal_lm(name):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )


def smol(folder, *, dynamo):
    inputs = tokens(SMOL)
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    module = Named(causal_lm(SMOL), list(inputs), use_cache=False)
    export(module, inputs, folder, "logits", dynamo=dynamo)
    save_text(folder, SMOL)
    save_inputs(folder / "far.npz", inputs | {"position_ids": inputs["position_ids"] + 6000})


class WithCache(torch.nn.Module):
    """A causal model whose KV cache is plain inputs and outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True)
        layers = result.past_key_values.layers
        return result.logits, *(part for layer in layers for part in (layer.keys, layer.values))


def smol_with_cache(folder, *, dynamo):
    model, batch, seen = causal_lm(SMOL), tokens(SMOL), 12
    ids, mask = batch["input_ids"], batch["attention_mask"]
    layers = model(ids[:, :seen], mask[:, :seen], use_cache=True).past_key_values.layers
    parts = {
        f"{i}.{kind}": part.contiguous()
        for i, layer in enumerate(layers)
        for kind, part in (("key", layer.keys), ("value", layer.values))
    }
    positions = (mask.cumsum(1) - 1)[:, seen:].contiguous()
    inputs = {
        "input_ids": ids[:, seen:].contiguous(),
        "attention_mask": mask,
        "position_ids": positions,
    }
    axes = {name: {0: "batch", 1: "total" if "mask" in name else "tokens"} for name in inputs}
    inputs |= {f"past.{name}": part for name, part in parts.items()}
    axes |= {f"past.{name}": {0: "batch", 2: "past"} for name in parts}
    first, past = list(axes.values())[:3], list(axes.values())[3:]
    torch.onnx.export(
        WithCache(model).eval(),
        tuple(inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=["logits", *(f"present.{name}" for name in parts)],
        dynamo=dynamo,
        opset_version=18,
        **({"dynamic_shapes": (*first, tuple(past))} if dynamo else {"dynamic_axes": axes}),
    )
    save_inputs(folder / "inputs.npz", inputs)


def t5_encoder(folder, name="google/flan-t5-small"):
    model = transformers.T5EncoderModel.from_pretrained(name, attn_implementation="eager")
    inputs = tokens(name)
    export(Named(model, list(inputs)), inputs, folder, "last_hidden_state", dynamo=True)


def distilgpt2(folder, name="distilbert/distilgpt2"):
    inputs = tokens(name)
    inputs["position_ids"] = inputs["attention_mask"].cumsum(1) - 1
    module = Named(causal_lm(name), list(inputs), use_cache=False)
    export(module, inputs, folder, "logits", dynamo=False)
    save_text(folder, name)


def minilm(folder):
    name = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(huggingface_hub.hf_hub_download(name, "onnx/model.onnx"), folder / "model.onnx")
    inputs = tokens("sentence-transformers/all-MiniLM-L6-v2")
    save_inputs(folder / "inputs.npz", inputs | {"token_type_ids": inputs["input_ids"] * 0})


def minilm_int8(folder):
    from onnxruntime.quantization import quantize_dynamic

    minilm(folder)
    quantize_dynamic(folder / "model.onnx", folder / "model.onnx", op_types_to_quantize=["MatMul"])


def pictures(count=64):
    """Return crops of scikit-image's photographs, normalised as for ImageNet."""
    from skimage import data

    crops, random = [], np.random.default_rng(0)
    for photo in [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()] * (count // 4):
        size = int(min(photo.shape[:2]) * random.uniform(0.7, 1))
        top, left = (random.integers(length - size + 1) for length in photo.shape[:2])
        crop = torch.tensor(photo[top : top + size, left : left + size]).permute(2, 0, 1) / 255
        crops.append(torch.nn.functional.interpolate(crop[None], 224, mode="area"))
    return {"pixel_values": (torch.cat(crops) - 0.45) / 0.225}


def sound(seconds):
    """Return a voice-like sound at 16 kHz: a gliding, pulsing tone with overtones and noise."""
    time = np.arange(seconds * 16000) / 16000
    phase = 2 * np.pi * (140 * time + 12 * np.sin(3 * time))
    voice = sum(np.sin(n * phase) / n for n in range(1, 20)) * np.sin(5 * time).clip(0)
    return (voice / 5 + np.random.default_rng(0).normal(0, 0.005, time.size)).astype(np.float32)


def plain_model(folder, model, inputs, output, *, dynamo=False):
    export(Named(model, list(inputs)), inputs, folder, output, dynamo=dynamo, axes=["batch"])


def classifier(folder, name, count, **options):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    plain_model(folder, model, pictures(count), "logits", **options)


def whisper(folder, name="openai/whisper-tiny"):
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    inputs = dict(extract([sound(8), sound(3)], sampling_rate=16000, return_tensors="pt"))
    encoder = transformers.WhisperModel.from_pretrained(name).encoder
    plain_model(folder, encoder, inputs, "last_hidden_state")


def wav2vec2(folder, name="facebook/wav2vec2-base-960h"):
    inputs = {"input_values": torch.tensor(sound(6) / sound(6).std())[None]}
    plain_model(folder, transformers.AutoModelForCTC.from_pretrained(name), inputs, "logits")


def sdxl_vae(folder, *, decoder):
    import diffusers

    vae = diffusers.AutoencoderKL.from_pretrained("stabilityai/sdxl-vae")
    images = pictures(4)["pixel_values"][:2] * 0.45 - 0.1  # From -1 to 1.
    if decoder:
        module = torch.nn.Sequential(vae.post_quant_conv, vae.decoder)
        inputs = {"latents": vae.encode(images).latent_dist.mode()}
    else:
        module, inputs = torch.nn.Sequential(vae.encoder, vae.quant_conv), {"images": images}
    export(module, inputs, folder, "sample" if decoder else "moments", dynamo=False, axes=["batch"])


MODELS = {
    "smol-dynamo": partial(smol, dynamo=True),
    "smol-torchscript": partial(smol, dynamo=False),
    "smol-cache-dynamo": partial(smol_with_cache, dynamo=True),
    "smol-cache-torchscript": partial(smol_with_cache, dynamo=False),
    "flan-t5-encoder": t5_encoder,
    "minilm": minilm,
    "resnet-50": partial(classifier, name="microsoft/resnet-50", count=64),
    "distilgpt2": distilgpt2,
    "vit": partial(classifier, name="google/vit-base-patch16-224", count=8, dynamo=True),
    "whisper-encoder": whisper,
    "wav2vec2": wav2vec2,
    "minilm-int8": minilm_int8,
    "sdxl-vae-encoder": partial(sdxl_vae, decoder=False),
    "sdxl-vae-decoder": partial(sdxl_vae, decoder=True),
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
