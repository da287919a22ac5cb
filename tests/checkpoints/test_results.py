"""Converted checkpoints are held against transformers, in onnxruntime and onnxruntime-genai."""

import math

import huggingface_hub
import numpy as np
import onnx
import onnxruntime_genai as genai
import pytest
import torch
import transformers

from convert_large import compare, convert, verify
from tests.checkpoints import tiny

FAMILIES = "llama mistral qwen2 qwen3 gemma3_text phi3 mixtral gpt_oss gpt2 gpt_neox".split()  # noqa: SIM905
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def left_to_fold(path):
    graph = onnx.load(path, load_external_data=False).graph
    large = {t.name for t in graph.initializer if len(t.dims) > 1 and math.prod(t.dims) >= 1024}
    return [
        n.name
        for n in graph.node
        if n.op_type in ("Cast", "Transpose", "Concat") and large.intersection(n.input)
    ]


def in_genai(folder, ids):
    """Return the logits after the prompt, and after each further token."""
    model = genai.Model(str(folder))
    generator, logits = genai.Generator(model, genai.GeneratorParams(model)), []
    for part in np.split(ids[0], range(tiny.PROMPT, ids.size)):
        generator.append_tokens(part.tolist())
        logits.append(generator.get_logits()[0, -1].copy())
    return np.array([logits])


@pytest.mark.parametrize("kind", FAMILIES)
async def test_logits_match_for_a_prompt_and_with_the_cache(kind, tmp_path, out):
    truth = tiny.expected(tiny.save(kind, tmp_path / "in"), ids := tiny.tokens())
    assert len(list((tmp_path / "in").glob("*.safetensors"))) > 1
    report = await convert(tmp_path / "in", out, max_shard_size="2MB")
    assert tiny.error(truth, tiny.run(report.model, ids)) < 1e-4
    assert tiny.error(truth[:, tiny.PROMPT - 1 :], in_genai(out, ids)) < 1e-4
    assert (left_to_fold(report.model), report.left_alone) == ([], ())
    onnx.checker.check_model(report.model, full_check=True)
    assert (await verify(out)).ok


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_oss", "gpt2"])
@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"dtype": "fp16"}, 0.01),
        ({"dtype": "int8"}, 0.06),
        ({"dtype": "int4"}, 0.6),
        ({"dtype": "int4", "compute": "fp16", "calibrate": "auto"}, 0.6),
        ({"dtype": "fp16", "target": "onnx"}, 0.01),
    ],
    ids=str,
)
async def test_every_type_stays_near(kind, options, limit, tmp_path, out):
    truth = tiny.expected(tiny.save(kind, tmp_path / "in"), ids := tiny.tokens())
    report = await convert(tmp_path / "in", out, **options)
    actual = tiny.run(report.model, ids)
    assert np.median([tiny.error(*pair) for pair in zip(truth[0], actual[0], strict=True)]) < limit
    assert not left_to_fold(report.model)
    domains = {node.domain for node in onnx.load(report.model).graph.node}
    assert "target" not in options or domains == {""}


async def test_gemma_3_with_vision_gives_its_language_model(tmp_path, out):
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    settings = {"text_config": tiny.settings_for("gemma3_text"), "vision_config": vision}
    truth = tiny.expected(tiny.save("gemma3", tmp_path / "in", settings), tiny.tokens())
    report = await convert(tmp_path / "in", out)
    assert tiny.error(truth, tiny.run(report.model, tiny.tokens())) < 1e-4
    assert any("vision" in finding.tensor for finding in report.left_alone)


@pytest.mark.parametrize("stored", [torch.float16, torch.float32])
async def test_encoder_matches(stored, tmp_path, out):
    model = tiny.save("bert", tmp_path / "in", encoder=True, dtype=stored)
    report = await convert(tmp_path / "in", out)
    assert (
        tiny.error(tiny.expected(model, tiny.tokens()), tiny.run(report.model, tiny.tokens()))
        < 1e-4
    )
    assert not (out / "genai_config.json").exists()


@pytest.mark.parametrize("dtype", [None, "fp16", "bf16", "int4"])
async def test_tied_table_and_head_are_stored_once(dtype, tmp_path):
    sizes = []
    for tied in (True, False):
        tiny.save(
            "llama",
            folder := tmp_path / str(tied),
            tiny.settings_for("llama") | {"tie_word_embeddings": tied},
        )
        sizes.append((await convert(folder, folder / "out", dtype=dtype, split=False)).size)
    assert sizes[1] - sizes[0] > 256 * 256 * {None: 4, "int4": 1}.get(dtype, 2)


async def test_smollm2_from_the_hub_matches_and_chats_as_int4(tmp_path, out):
    folder = huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    ids = np.array([tokenizer(prompt)["input_ids"]])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    report = await convert(folder, tmp_path / "float32")
    assert tiny.error(tiny.expected(model, ids), tiny.run(report.model, ids, 20)) < 1e-4

    report = await convert(f"hf://{SMOL}", out, dtype="int4")
    assert (await compare(folder, report.model, {"input_ids": ids})).ok
    model = genai.Model(str(out))
    words, generator = genai.Tokenizer(model), genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(words.encode(prompt))
    for _ in range(12):
        if not generator.is_done():
            generator.generate_next_token()
    assert "Paris" in words.decode(generator.get_sequence(0))
