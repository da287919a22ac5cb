"""Tiny random checkpoints, and how far a converted one is from what transformers computes."""

import copy

import numpy as np
import onnxruntime
import torch
import transformers

PROMPT, STEPS, WINDOW = 11, 4, 4
SIZES = {
    "vocab_size": 256,
    "hidden_size d_model n_embd dim embedding_size emb_dim word_embed_proj_dim": 256,
    "intermediate_size ffn_dim n_inner ffn_hidden_size hidden_dim dff d_ff d_inner": 288,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 32,
    "num_hidden_layers n_layer n_layers num_layers": 4,
    "num_attention_heads n_head n_heads attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "v_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank": 32,
    "rotary_dim qk_rope_head_dim": 16,
    "num_local_experts num_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k": 2,
    "n_group topk_group first_k_dense_replace max_window_layers": 1,
    "max_position_embeddings n_positions": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
SIZED = {name: size for names, size in SIZES.items() for name in names.split()}


def settings_for(kind):
    """Shrink each size that the architecture has. Its window is shorter than the prompt."""
    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    settings = {name: size for name, size in SIZED.items() if name in defaults}
    settings |= {
        n: WINDOW
        for n in ("sliding_window", "window_size", "attention_chunk_size")
        if defaults.get(n)
    }
    if layers := defaults.get("layer_types"):
        settings["layer_types"] = (list(dict.fromkeys(layers)) * 4)[:4]
    return settings


def save(kind, folder, settings=None, *, encoder=False, dtype=torch.bfloat16):
    """Return the model, in float32. No gain is 1 and no bias 0, so that a lost one shows."""
    settings = copy.deepcopy(settings_for(kind) if settings is None else settings)
    config = transformers.AutoConfig.for_model(kind, **settings)
    loader = transformers.AutoModel if encoder else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if sum(p.numel() for p in loader.from_config(config).parameters()) > 2e7:
            raise ValueError("it is not tiny")
    torch.manual_seed(0)
    model = loader.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for name, values in model.state_dict().items():
        if values.is_floating_point() and (
            name in dict(model.named_parameters()) or not values.any()
        ):
            spread = 0.2 if values.ndim < 2 else 1.5 / values.shape[-1] ** 0.5
            values.copy_((values * (values.ndim < 2) + spread * torch.randn_like(values)).to(dtype))
    copy.deepcopy(model).to(dtype).save_pretrained(folder, max_shard_size="1MB")
    return model


def tokens():
    return np.random.default_rng(0).integers(3, 256, (1, PROMPT + STEPS))


def run(path, ids, prompt=PROMPT):
    """Return the first output: for the prompt at once and then, with a cache, a token at a time."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    cache = {
        i.name: np.zeros(
            [1, *(n if isinstance(n, int) else 0 for n in i.shape[1:])],
            np.float16 if "16" in i.type else np.float32,
        )
        for i in session.get_inputs()
        if i.name.startswith("past")
    }
    results, ends = [], [0, *range(prompt if cache else ids.size, ids.size + 1)]
    for start, stop in zip(ends, ends[1:], strict=False):  # noqa: RUF007
        feeds = {"input_ids": ids[:, start:stop], "attention_mask": np.ones((1, stop), np.int64)}
        feeds |= {"position_ids": np.arange(start, stop)[None], "token_type_ids": ids * 0} | cache
        outputs = session.run(None, {i.name: feeds[i.name] for i in session.get_inputs()})
        names = (o.name.replace("present", "past_key_values") for o in session.get_outputs())
        cache = {name: value for name, value in zip(names, outputs, strict=True) if name in cache}
        results.append(outputs[0])
    return np.concatenate(results, axis=1)


def expected(model, ids):
    with torch.no_grad():
        return model(torch.tensor(ids), attention_mask=torch.ones(ids.shape, dtype=int))[0].numpy()


def error(truth, actual):
    """Return the relative error at the worst position."""
    if actual.shape != truth.shape or not np.isfinite(actual).all():
        return np.inf
    return (np.linalg.norm(actual - truth, axis=-1) / np.linalg.norm(truth, axis=-1)).max()
