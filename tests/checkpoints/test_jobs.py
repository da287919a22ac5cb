"""A checkpoint is a source like any other, and what cannot be converted is refused."""

import json
import subprocess
import sys

import distributed
import pytest
import safetensors.torch
import torch

from convert_large import ModelError, OutputError, convert, convert_batch, inspect
from convert_large.pipeline import Pipeline, Stage
from convert_large.stages import Checkpoint, Split, Writer
from convert_large.stages.loader.checkpoint.builder.tracing import Tracing
from tests import processes
from tests.checkpoints import tiny
from tests.models import contents
from tests.servers import http_server


def without_manifest(folder):
    return {name: data for name, data in contents(folder).items() if "manifest" not in name}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    """A single file takes the place of the shards."""
    weights = {
        k: v
        for f in folder.glob("*.safetensors")
        for k, v in safetensors.torch.load_file(f).items()
    }
    change(weights)
    safetensors.torch.save_file(weights, folder / "model.safetensors")


async def test_every_interface_gives_the_same_folder(llama, tmp_path, out):
    await convert(llama, out, dtype="int4")
    assert {"genai_config.json", "config.json", "tokenizer.json"} < set(contents(out))
    assert processes.run(llama, tmp_path / "command", "--dtype", "int4").returncode == 0
    assert (await convert_batch(llama, tmp_path / "batch", dtype="int4")).ok
    with http_server(tmp_path) as server:
        await convert(f"{server.url}/llama", tmp_path / "url", dtype="int4")
        assert (await convert_batch(f"{server.url}/llama/", tmp_path / "urls", dtype="int4")).ok
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None) as client:
        await convert(llama, tmp_path / "cluster", dtype="int4", cluster=client)
    for name in ("command", "batch", "url", "urls", "cluster"):
        assert without_manifest(tmp_path / name) == without_manifest(out), name
    assert str(tmp_path).encode() not in b"".join(contents(out).values())


def test_builder_runs_apart_and_no_code_of_the_checkpoint_runs(llama, out):
    (llama / "own.py").write_text(f"open({str(llama / 'ran')!r}, 'w')")
    edit_config(llama, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    code = "import sys, convert_large; convert_large.convert_sync(*sys.argv[1:])\n"
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, llama, out], check=True)
    assert not (llama / "ran").exists()


async def test_resumed_run_does_not_build_again(llama, tmp_path, out, builds):
    class Failing(Stage):
        identity = 1

        def __init__(self, after):
            self.left = after

        def process(self, chunk):
            self.left -= 1
            assert self.left

    def run(folder, after=-1):
        source = Checkpoint(llama, chunk_size="4KiB")
        return Pipeline(source, Failing(after), Split(), Writer(folder), max_memory="64KiB").run()

    with pytest.raises(AssertionError):
        await run(out, 100)
    assert (await run(out)).effort.bytes_resumed
    await run(tmp_path / "whole")
    assert (contents(out), len(builds)) == (contents(tmp_path / "whole"), 1)
    assert (
        tiny.error(
            tiny.run((await convert(llama, tmp_path / "c")).model, tiny.tokens()),
            tiny.run(out / "model.onnx", tiny.tokens()),
        )
        == 0
    )


async def test_folder_for_transformers_js(llama, out):
    report = await convert(llama, out, dtype="int4", naming="transformers-js")
    assert {"config.json", "tokenizer.json", "onnx/model_q4.onnx"} < set(contents(out))
    assert "[batch_size, " in (await inspect(report.model)).inputs["past_key_values.0.key"]
    assert (await convert(llama, out, dtype="int4", naming="transformers-js")).effort.up_to_date


async def test_inspect_counts_what_transformers_does(tmp_path):
    model = tiny.save("gpt2", tmp_path / "gpt")
    result = await inspect(tmp_path / "gpt")
    assert (result.parameters, result.title) == (model.num_parameters(), "gpt")
    assert None not in result.converted_sizes.values()


async def test_other_files_are_never_replaced_unasked(llama, out):
    out.mkdir()
    (out / "tokenizer.json").write_text("mine")
    with pytest.raises(OutputError, match=r"tokenizer\.json already exists"):
        await convert(llama, out)
    assert contents(out) == {"tokenizer.json": b"mine"}
    await convert(llama, out, overwrite=True)
    tuned = json.loads((out / "genai_config.json").read_text())
    tuned["search"]["top_k"] = 40
    (out / "genai_config.json").write_text(json.dumps(tuned))
    assert (await convert(llama, out)).effort.up_to_date
    assert json.loads((out / "genai_config.json").read_text()) == tuned


async def test_unused_tensor_is_reported(llama, out):
    edit_weights(llama, lambda weights: weights.update(extra=torch.ones(3)))
    assert [(f.tensor, f.action) for f in (await convert(llama, out)).left_alone] == [
        ("extra", "left out")
    ]
    assert "1 tensor of the checkpoint" in processes.run(llama, out).stdout


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w.pop(NORM), f"lacks the tensor for '{NORM}'"),
        (
            lambda w: w.update({NORM: torch.ones(3)}),
            rf"'{NORM}' has the shape \[3\], but .* \[256\]",
        ),
        (lambda w: w.update({NORM: w[NORM].to(torch.int8)}), f"'{NORM}' is I8"),
    ],
)
async def test_unusable_tensor_is_named(change, cause, llama, out):
    edit_weights(llama, change)
    with pytest.raises(ModelError, match=cause):
        await convert(llama, out)
    assert not out.exists()


async def test_setting_that_the_graph_gets_wrong_is_refused(llama, out):
    edit_config(llama, rope_parameters=None, rope_scaling={"type": "dynamic", "factor": 2.0})
    with pytest.raises(ModelError, match=r"rope_type is 'dynamic'"):
        await convert(llama, out)


def test_tracing_knows_what_it_cannot_follow():
    tracing = Tracing()
    weight = tracing.stored("w", [4, 6])
    with tracing:
        turned, computed = weight[:, ::2].T.contiguous(), weight.exp()
        with pytest.raises(NotImplementedError, match="in place"):
            weight.mul_(2)
    assert tracing.describe(turned) == {
        "base": "w",
        "offset": 0,
        "shape": [3, 4],
        "strides": [2, 6],
    }
    assert tracing.describe(computed)["base"] == {"computed": "exp"}
