#!/usr/bin/env python3
"""Export small, random mixtures of experts with torch's two exporters: `make_experts.py FOLDER`.

Needs what export_models.py does.
"""

import sys
from pathlib import Path

import torch
import transformers
from export_models import Named, export

SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
MODELS = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 256},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 64},
}


def main(root):
    for kind, own in MODELS.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **SIZES, **own),
            attn_implementation="eager",
            experts_implementation="batched_mm",
        )
        ids = torch.randint(512, (2, 16))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for name, dynamo in (("dynamo", True), ("torchscript", False)):
            (folder := Path(root, f"{kind}-{name}")).mkdir(parents=True, exist_ok=True)
            with torch.no_grad():
                module = Named(model, list(inputs), use_cache=False)
                export(module, inputs, folder, "logits", dynamo=dynamo)


if __name__ == "__main__":
    main(sys.argv[1])
