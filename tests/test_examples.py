"""The scripts and the docs' examples do what they say."""

import ast
import inspect
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from convert_large import convert_sync, verify
from convert_large.cli import arguments, commands
from convert_large.jobs.options import OPTIONS
from tests import reference
from tests.models import arrays_of, layered, save
from tests.stages.calibration.models import language_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
SHELL_BLOCK = re.compile(r"```sh\n(.*?)```", re.DOTALL)


def script(name, *arguments, **options):
    command = [sys.executable, ROOT / "scripts" / name, *arguments]
    return subprocess.check_output(command, text=True, **options)


def test_demo(tmp_path):
    assert "Intact: 1 model" in script("demo.py", cwd=tmp_path)
    reference.assert_converted(tmp_path / "demo/llama/model.onnx", tmp_path / "demo/out/model.onnx")


def test_demo_model_converts_after_onnx_has_loaded_and_saved_it(tmp_path, out):
    script("models/make_llama.py", tmp_path / "llama")
    onnx.save(onnx.load(tmp_path / "llama/model.onnx"), source := tmp_path / "again.onnx")
    reference.assert_converted(source, convert_sync(source, out).model)


def test_custom_stage(source, out):
    script("examples/stage.py", source, out)
    weight = arrays_of(source)["w1"]
    expected = np.where(abs(weight) < 1e-3, 0, weight)
    np.testing.assert_equal(arrays_of(out / "model.onnx")["w1"], expected)


def test_custom_sink(source, tmp_path):
    script("examples/sink.py", source, tmp_path / "pack")
    offset = json.loads((tmp_path / "pack.json").read_text())["w2"]
    packed = np.fromfile(tmp_path / "pack", np.float32, 250 * 250, offset=offset)
    np.testing.assert_equal(packed, reference.clipped(arrays_of(source)["w2"]).ravel())


def test_resumable_batch(source, out):
    assert "read 1506020 bytes" in script("examples/batch.py", source, out)
    assert "read 0 bytes" in script("examples/batch.py", source, out)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if PYTHON_BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
async def test_python_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("model.onnx", "export/encoder.onnx"):
        save(layered(), tmp_path / path)
    np.savez("x.npz", x=np.random.default_rng(0).standard_normal((4, 250), np.float32) / 1e4)
    names = {}
    for block in PYTHON_BLOCK.findall(page.read_text("utf-8")):
        result = eval(compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(result):
            await result
    for manifest in tmp_path.rglob("*.manifest.json"):
        (model,) = (result := await verify(manifest)).models
        assert result.ok
        onnx.checker.check_model(model, full_check=True)


def test_local_commands_in_the_docs_run(tmp_path, monkeypatch):
    """The lines of a block are alternatives, so they may overwrite each other's output."""
    for index, block in enumerate(
        b for p in PAGES for b in SHELL_BLOCK.findall(p.read_text("utf-8"))
    ):
        (folder := tmp_path / str(index)).mkdir()
        monkeypatch.chdir(folder)
        for name in (
            "llama",
            "llama70b",
            "upscaler",
            "a/model",
            "b/model",
            "export/m",
            "whisper/m",
        ):
            save(layered(layers=2, width=64), folder / f"{name}.onnx")
        if "chat/model.onnx" in block:
            language_model(folder / "chat", layers=1)
        Path("models.txt").write_text("llama.onnx")
        np.savez("x.npz", x=np.random.default_rng(0).standard_normal((4, 64), np.float32) / 1e5)
        for line in block.splitlines():
            program, *words = shlex.split(line, comments=True)
            if program == "convert-large" and not re.search(r"://|notes.txt|Llama-", line):
                parsed = arguments.parse(words)
                parsed.options |= (
                    {"overwrite": True} if parsed.command in ("convert", "batch") else {}
                )
                assert commands.run(parsed) == 0, line


def test_every_option_is_documented_and_every_link_leads_somewhere():
    manual = (ROOT / "docs/converting.md").read_text("utf-8")
    for name in OPTIONS:
        assert re.search(rf"--(no-)?{name.replace('_', '-')}\b", manual)
    for page in PAGES:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name} links to {link}"
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, f"{page.name} links to {link}#{anchor}"
