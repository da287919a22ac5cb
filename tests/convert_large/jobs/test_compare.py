import asyncio
import json
import random
import sys
import threading

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from convert_large import SettingsError, compare, convert
from tests import half, processes, reference
from tests.cases import VALID, write_case
from tests.meanings.building import built
from tests.meanings.precision import one_massive_input_channel
from tests.models import F16, F32, ROWS, WIDTH, chain, layered, model_of, node, save, tensor, weight
from tests.operator_cases import (
    RANDOM,
    is_applicable,
    operator_cases,
    outputs_if_runnable,
    with_weights,
)

info = helper.make_tensor_value_info


def test_strict_run_of_operator_cases_equals_onnxruntimes():
    cases = operator_cases()
    control = [
        c
        for c in cases
        if c.name.startswith(("test_if", "test_loop", "test_scan", "test_sequence"))
    ]
    ran = 0
    for case in control + random.Random(1).sample(cases, 150):
        model = with_weights(case)
        expected = outputs_if_runnable(model) if model and is_applicable(model) else None
        if expected is not None and not any(word in case.name for word in RANDOM):
            is_half = F16 in half.types_of(model).values()
            half.assert_close(half.run_strictly(model), expected, 5e-3 if is_half else 1e-5)
            ran += 1
    assert ran > 100


@pytest.mark.parametrize("name", VALID)
def test_strict_run_of_awkward_models_equals_onnxruntimes(name, tmp_path):
    source = write_case(tmp_path, name)
    if (inputs := source.with_name("inputs.npz")).exists():
        feeds = dict(np.load(inputs))
        expected = reference.session(source, optimise=False).run(None, feeds)
        half.assert_close(half.run_strictly(source, **feeds), expected, 1e-5)


def squared_and_back(data_type, inside):
    """Return sqrt(x * x), computed in a type, in a subgraph or a function."""
    nodes = [
        node("Cast", ["x"], ["low"], to=data_type),
        node("Mul", ["low", "low"], ["square"], name="the_square"),
        node("Sqrt", ["square"], ["root"]),
        node("Cast", ["root"], ["r"], to=F32),
    ]
    if inside == "function":
        imports = [helper.make_opsetid("", 21)]
        function = helper.make_function("local", "F", ["x"], ["r"], nodes, imports)
        return model_of([node("F", ["x"], ["y"], domain="local")], functions=[function])
    inputs = [
        info("i", TensorProto.INT64, []),
        info("go", TensorProto.BOOL, []),
        info("old", F32, ["n"]),
    ]
    outputs = [info("on", TensorProto.BOOL, []), info("r", F32, ["n"])]
    body = helper.make_graph(nodes + chain("on = Identity go"), "body", inputs, outputs)
    return model_of([node("Loop", ["n", "", "x"], ["y"], body=body)], [tensor("n", 2, np.int64)])


@pytest.mark.parametrize("inside", ["function", "loop"])
async def test_overflow_that_onnxruntime_hides_is_found_and_named(inside):
    feeds, broken = {"x": np.float32([1, 1000])}, squared_and_back(F16, inside)
    assert np.isfinite(reference.session(broken).run(None, feeds)).all()
    result = await compare(squared_and_back(F32, inside), broken, feeds)
    assert (result.ok, result.outputs[0].non_finite) == (False, 1)
    assert "Mul node 'the_square" in result.first_overflow


async def test_metrics_equal_numpys_and_the_first_divergence_is_named():
    def network(noise):
        weights = [weight("a"), tensor("b", onnx.numpy_helper.to_array(weight("b", 4)) + noise)]
        nodes = chain("h = MatMul x a \n g = MatMul h b \n logits = Identity g")
        return model_of(nodes, weights, {"x": ["n", WIDTH]}, {"logits": ["n", WIDTH]})

    generator = np.random.default_rng(0)
    models = network(0), network(generator.standard_normal((WIDTH, WIDTH)) / 5)
    feeds = {"x": generator.standard_normal((200, WIDTH), np.float32)}
    a, b = (reference.session(model).run(None, feeds)[0].astype("f8") for model in models)
    p, q = (np.exp(z) / np.exp(z).sum(1, keepdims=True) for z in (a, b))

    result = await compare(*models, feeds)
    (output,) = result.outputs
    assert output.cosine == pytest.approx((a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b))
    assert output.largest_error == pytest.approx(abs(a - b).max())
    assert 0.3 < output.top1 == (a.argmax(1) == b.argmax(1)).mean() < 1
    assert output.kl_divergence == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-5)
    assert (result.ok, result.first_divergence) == (False, "MatMul node 'g'")


async def test_wrong_scale_fails_although_the_cosine_is_perfect():
    models = [model_of(chain("y = Mul x s"), [tensor("s", s)], *ROWS) for s in (1, 2)]
    assert "off by 100" in (await compare(*models)).failures[0]


async def test_made_up_inputs_are_seeded_and_fit_the_tables(out):
    inputs = {"ids": (TensorProto.INT64, ["batch", "tokens"])}
    model = model_of(chain("y = Gather table ids"), [weight("table")], inputs, {"y": None})
    report = await convert(model, out, dtype="fp16")
    first, second, other = [await compare(model, report.model, seed=seed) for seed in (0, 0, 1)]
    assert (first.ok, first.made_up_inputs) == (True, True)
    assert first == second != other


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"z": np.ones(1)}, "lack 'x'"),
        ({"x": np.ones(3)}, "shape"),
        ({"x": np.array([{}])}, "plain arrays"),
    ],
)
async def test_wrong_inputs_name_the_cause(arrays, cause, source, tmp_path):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(SettingsError, match=cause):
        await compare(source, source, tmp_path / "x.npz")


async def test_cancelling_stops_an_endless_loop():
    model = squared_and_back(F32, "loop")
    model.graph.initializer[0].CopyFrom(tensor("n", 2**60, np.int64))
    threads = threading.active_count()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(compare(model, model), 0.3)
    assert threading.active_count() == threads


def test_command_exits_non_zero_on_failure(source, tmp_path):
    other = save(layered(seed=1), tmp_path / "other.onnx")
    assert "The models agree" in processes.run("compare", source, source).stdout
    result = processes.run("compare", source, other, "--json")
    assert (result.returncode, json.loads(result.stdout)["ok"]) == (1, False)
    assert "Tanh node 't0'" in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="measures with getrusage")
def test_only_the_current_nodes_weights_are_held(tmp_path):
    size, layers = 2048, 60  # 1 GB, all of it a hole in the file.
    weights = [
        TensorProto(name=f"w{i}", data_type=F32, dims=[size, size], data_location=1)
        for i in range(layers)
    ]
    for index, proto in enumerate(weights):
        proto.external_data.add(key="location", value="zeros")
        proto.external_data.add(key="offset", value=str(index * size * size * 4))
    with (tmp_path / "zeros").open("wb") as file:
        file.truncate(layers * size * size * 4)
    nodes = [node("MatMul", [f"v{i}", f"w{i}"], [f"v{i + 1}"]) for i in range(layers)]
    model = model_of(nodes, weights, {"v0": [1, size]}, {f"v{layers}": [1, size]})
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert processes.peak_mib(*processes.COMMAND, "compare", path, path) < 256


async def test_product_that_rounds_its_input_is_found_node_by_node(out):
    model, feeds = built(one_massive_input_channel)
    converted = onnx.load((await convert(model, out, dtype="int4")).model)
    assert (await compare(model, converted, feeds)).ok
    converted.graph.node[-1].attribute.append(helper.make_attribute("accuracy_level", 4))
    assert not (await compare(model, converted, feeds, whole=False)).ok


async def test_fusion_that_rounds_the_input_is_found_in_a_default_session(out):
    model, feeds = built(one_massive_input_channel)
    converted = onnx.load((await convert(model, out, dtype="int4", target="onnx")).model)
    next(n for n in converted.graph.node if n.op_type == "Max").op_type = "Identity"
    assert (await compare(model, converted, feeds, whole=False)).ok
    assert not (await compare(model, converted, feeds)).ok


async def test_model_that_only_a_whole_session_refuses_fails():
    source = model_of(chain("y = MatMul x a"), [weight("a")], *ROWS)
    broken = model_of(chain("y = MatMul x a"), [weight("a")], ROWS[0], {"y": (F16, [4, WIDTH])})
    assert "session cannot run" in (await compare(source, broken, whole=True)).failures[0]


@pytest.mark.parametrize("kind", [np.float32, np.int64])
async def test_ids_that_are_close_are_wrong(kind):
    ids = np.random.default_rng(0).integers(100_000, 200_000, 100)
    output = {"y": (helper.np_dtype_to_tensor_dtype(np.dtype(kind)), [100])}
    models = [
        model_of(chain("y = Identity ids"), [tensor("ids", values, kind)], {}, output)
        for values in (ids, ids + (np.arange(100) < 89))
    ]
    result = await compare(*models)
    assert result.outputs[0].cosine > 0.99999
    assert result.failures == ("output 'y' holds ids or labels, of which 89.0% differ.",)


async def test_logits_that_are_all_nan_agree_nowhere():
    shapes = ROWS[0], {"logits": [4, WIDTH]}
    models = [model_of(chain("logits = Mul x s"), [tensor("s", s)], *shapes) for s in (1, np.nan)]
    (output,) = (await compare(*models)).outputs
    assert (output.top1, output.cosine, output.kl_divergence) == (0, 0, None)


WORDS = ["[UNK]", "<s>", "the", "cat", "sat", "on", "a", "café", "mat"]
TEXT = "the cat sat\non a café mat\n" * 60


def decoder(at_padding=0.0, layers=1, noise=0.0):
    """Return a model with the inputs that Optimum gives a language model."""
    nodes = [node("Cast", ["attention_mask"], ["real"], to=F32)]
    nodes += chain("""
        words = Gather table input_ids
        places = Gather offsets position_ids
        scores = Add words places
        padding = Sub one real
        column = Unsqueeze padding last
        junk = Mul column row
        logits = Add scores junk
        new = Unsqueeze scores second
    """)
    tokens = TensorProto.INT64, ["batch", "tokens"]
    inputs = dict.fromkeys(["input_ids", "attention_mask", "position_ids"], tokens)
    outputs = {"logits": ["batch", "tokens", 9]}
    for i in range(layers):
        inputs[f"past.{i}"], outputs[f"present.{i}"] = (
            ["batch", 1, "past", 9],
            ["batch", 1, "all", 9],
        )
        nodes.append(node("Concat", [f"past.{i}", "new"], [f"present.{i}"], axis=2))
    table = onnx.numpy_helper.to_array(weight("table", 9, (9, 9))) + noise * np.eye(9)
    constants = [tensor("table", table), weight("offsets", shape=(256, 9)), tensor("one", 1)]
    constants += [tensor("row", np.arange(9) * at_padding), tensor("last", [-1], np.int64)]
    return model_of(nodes, [*constants, tensor("second", [1], np.int64)], inputs, outputs)


def save_tokenizer(path):
    start, words = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    settings = {
        "version": "1.0",
        "truncation": {
            "max_length": 8,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": "Right",
        },
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, words],
            "pair": [words, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "WordLevel",
            "vocab": {w: i for i, w in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
    path.write_text(json.dumps(settings))


async def test_padded_positions_do_not_count():
    given = {"input_ids": np.full((2, 4), 3), "attention_mask": np.array([[0, 0, 1, 1], [1] * 4])}
    assert (await compare(decoder(), decoder(at_padding=50), given)).failures == ()
    assert not (await compare(decoder(), decoder(noise=5), given)).ok


async def test_caches_are_made_up_empty_and_the_verdict_stays_short(tmp_path):
    paths = [save(decoder(layers=30, noise=n), tmp_path / f"{n}.onnx") for n in (0, 5)]
    result = processes.run("compare", *paths)
    assert (result.returncode, result.stderr.count("error:")) == (1, 2)
    assert "30 caches" in result.stdout
    assert "present" not in result.stdout


@pytest.mark.parametrize(
    "content",
    [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")],
    ids=["unix", "windows"],
)
async def test_text_gives_the_perplexity_before_and_after(content, tmp_path):
    (tmp_path / "onnx").mkdir()
    save_tokenizer(tmp_path / "tokenizer.json")
    (text := tmp_path / "notes.txt").write_bytes(content)
    models = decoder(), decoder(noise=1)
    result = await compare(save(models[0], tmp_path / "onnx/model.onnx"), models[1], text)

    ids = np.insert(
        np.reshape([WORDS.index(word) for word in TEXT.split()], (2, 210)), 0, 1, axis=1
    )
    feeds = {
        "input_ids": ids,
        "attention_mask": ids * 0 + 1,
        "past.0": np.zeros((2, 1, 0, 9), "f4"),
    }
    feeds["position_ids"] = np.tile(np.arange(211), (2, 1))
    for model, actual in zip(models, result.outputs[0].perplexity, strict=True):
        odds = np.exp(reference.session(model).run(None, feeds)[0][:, :-1])
        shares = np.take_along_axis(odds, ids[:, 1:, None], 2)[..., 0] / odds.sum(2)
        assert actual == pytest.approx(np.exp(-np.log(shares).mean()), rel=1e-5)


@pytest.mark.parametrize(
    ("content", "tokenizer", "cause"),
    [
        (TEXT.encode("utf-16"), "tokenizer.json", "Save text as UTF-8"),
        (TEXT.encode("cp1252"), "tokenizer.json", "Save text as UTF-8"),
        (b" \n", "tokenizer.json", "has 0 tokens"),
        (TEXT.encode(), None, "tokenizer.json beside the model"),
        (TEXT.encode(), "notes.txt", "not a Hugging Face tokenizer"),
    ],
    ids=range(5),
)
async def test_unusable_text_names_the_cause(content, tokenizer, cause, tmp_path):
    save_tokenizer(tmp_path / "tokenizer.json")
    (text := tmp_path / "notes.txt").write_bytes(content)
    with pytest.raises(SettingsError, match=cause):
        await compare(decoder(), decoder(), text, tokenizer=tokenizer and tmp_path / tokenizer)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "int8", "int4"])
async def test_limits_suit_the_converted_type(dtype, out):
    model = model_of(chain("y = MatMul x a"), [weight("a")], *ROWS)
    result = await compare(model, (await convert(model, out, dtype=dtype)).model)
    assert (result.dtype, result.failures) == (dtype, ())
