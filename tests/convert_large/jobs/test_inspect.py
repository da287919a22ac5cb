import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from convert_large import OutputError, convert, inspect, inspect_sync
from convert_large.stages.loader.model_file import ModelFile
from tests import processes, reference
from tests.cases import VALID, write_case
from tests.models import contents, holding, layered, save
from tests.stages.calibration.models import language_model

HOSTILE = "</td></script><img src=x onerror=alert(1)>{{7*7}}\"'"


@pytest.mark.parametrize("name", VALID)
async def test_statistics_equal_numpys(name, tmp_path):
    source = write_case(tmp_path, name)
    reference.assert_statistics(source, await inspect(source))


async def test_statistics_across_chunks_and_at_the_edges_of_the_range(tmp_path):
    generator = np.random.default_rng(0)
    large = generator.standard_normal(5_000_000, np.float32) + np.float32(3)
    large[[5, 2_500_000, -1]] = np.nan, -np.inf, 1e-9
    arrays = {
        "large": large,
        "tiny": large[:999] * np.float32(1e-30),
        "all_nan": large[5:6].repeat(9),
    }
    arrays |= {"huge": np.full(99, -3e38, np.float32), "double": np.float64([1e300, -1e300, 5])}
    source = save(holding(arrays), tmp_path / "m.onnx")
    results = [await inspect(source, workers=workers) for workers in (1, 3)]
    reference.assert_statistics(source, results[0])
    assert results[0] == results[1]


async def test_overview_and_the_sizes_that_conversions_really_give(tmp_path):
    source = write_case(tmp_path, "tied_weights")
    result = await inspect(source, values=False)
    assert (result.parameters, result.size_by_type) == (3 * 1024, {"float32": 3 * 4096})
    assert (result.operators, result.opsets) == ({"MatMul": 4, "Sum": 1}, {"ai.onnx": 21})
    assert result.tied == (("kernel", "tied"),)
    assert [Path(path).name for path in result.files] == ["model.onnx", "weights.bin"]
    assert not any(tensor.figures for tensor in result.tensors)
    for dtype, size in result.converted_sizes.items():
        assert (await convert(source, tmp_path / dtype, dtype=dtype)).size == size


@pytest.mark.parametrize("external", [True, False])
async def test_graph_is_read_once_for_all_the_sizes(external, tmp_path, monkeypatch):
    source, reads = save(layered(), tmp_path / "model.onnx", external), []
    read = ModelFile._without_weights
    monkeypatch.setattr(ModelFile, "_without_weights", lambda f: reads.append(f) or read(f))
    sizes = (await inspect(source)).converted_sizes
    assert len(reads) == 1
    assert sizes == {t: (await convert(source, tmp_path / t, dtype=t)).size for t in sizes}


@pytest.fixture
def troubled(tmp_path):
    generator = np.random.default_rng(0)
    arrays = {f"fine{i}": generator.standard_normal((300, 256), np.float32) for i in range(30)}
    arrays["column"] = arrays.pop("fine0")
    arrays["column"][:, 100] *= 300
    arrays["fine1"], arrays[HOSTILE] = arrays["fine1"][:9], np.float32([np.nan, 1, np.inf])
    return save(holding(arrays), tmp_path / "m.onnx")


def test_terminal_shows_only_what_deserves_attention_and_json_is_valid(troubled):
    shown = processes.run("inspect", troubled).stdout.partition("Worth a look")[2]
    assert shown.index("1 NaN; 1 infinite") < shown.index("column")
    assert "fine" not in shown
    result = json.loads(
        processes.run("inspect", troubled, "--json").stdout, parse_constant=pytest.fail
    )
    assert (len(result["tensors"]), result["tensors"][-1]["figures"]["nan"]) == (31, 1)


async def test_page_never_replaces_the_model(troubled):
    with pytest.raises(OutputError, match="source"):
        await inspect(troubled, html=troubled)


async def test_page_replaces_only_an_earlier_page(source, troubled, tmp_path):
    (tmp_path / "index.html").write_text("<!doctype html><title>Mine</title>")
    before = contents(tmp_path)
    for path in (troubled, troubled.with_name("m.onnx.data"), tmp_path / "index.html"):
        with pytest.raises(OutputError, match="not a page of inspect"):
            await inspect(source, html=path)
    assert contents(tmp_path) == before
    for model in (source, troubled):
        await inspect(model, html=tmp_path / "page.html")
    assert "<title>m: inspection" in (tmp_path / "page.html").read_text()


def test_page_for_70b_or_very_many_tensors_stays_small(tmp_path):
    make = Path(__file__).parents[3] / "scripts/models/make_llama.py"
    subprocess.run([sys.executable, make, tmp_path / "70b", "--size", "70b", "--holes"], check=True)
    assert inspect_sync(tmp_path / "70b/model.onnx", values=False).parameters == 70_553_706_496
    many = holding({f"{'<' * 100}{'w' * 100}{i}": np.float32([1e9, 1e-9, i]) for i in range(4000)})
    inspect_sync(many, html=tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 5_000_000


CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
BRIGHTEST_COLUMN = """image => {
    const context = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    context.drawImage(image, 0, 0);
    const green = [...context.getImageData(0, 40, image.naturalWidth, 1).data].filter((_, i) => i % 4 == 1);
    return green.indexOf(Math.max(...green));
}"""  # noqa: E501


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")
def test_page_works_offline_in_chromium(troubled, tmp_path):
    assert processes.run("inspect", troubled, "--html", tmp_path / "page.html").returncode == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, surprises = browser.new_page(offline=True), []
        for event in ("dialog", "pageerror", "console", "requestfailed"):
            page.on(event, lambda surprise: surprises.append(surprise))
        page.goto((tmp_path / "page.html").as_uri())
        names = page.locator("#tensors tbody tr:visible .name")

        assert names.last.inner_text() == HOSTILE
        assert page.locator("#ranges rect").count() == 31
        maps = page.locator(".picture", has=page.locator("h3", has_text="column")).locator("img")
        assert [image.evaluate(BRIGHTEST_COLUMN) for image in maps.all()] == [50, 50]
        page.get_by_role("button", name="Max").click()
        assert names.first.inner_text() == "column"
        for _ in range(2):
            page.get_by_role("button", name="Size").click()
        assert names.all_inner_texts()[:2] == [HOSTILE, "fine1"]
        page.fill("#filter", "INT4 col")
        assert names.all_inner_texts() == ["column"]
        assert surprises == []
        browser.close()


@pytest.mark.parametrize(
    "options",
    [{}, {"uniform_bits": True}, {"target": "onnx"}, {"round_activations": False}],
    ids=str,
)
async def test_quantizing_changes_no_count_of_parameters(options, tmp_path):
    source = language_model(tmp_path / "bytes")
    report = await convert(source, tmp_path / "out", dtype="int4", **options)
    before, after = await inspect(source), await inspect(report.model)
    assert after.parameters == pytest.approx(before.parameters, rel=0.005)


async def test_inputs_outputs_and_a_telling_title_are_shown(tmp_path):
    source = language_model(tmp_path / "bytes/onnx")
    shown = processes.run("inspect", source, "--html", tmp_path / "page.html").stdout
    assert shown.startswith("bytes: ")
    assert "Inputs: input_ids (int64 [batch, tokens])" in shown
    assert "Outputs: logits (float32 [batch, tokens, 257])" in shown
    assert "<title>bytes: inspection" in (tmp_path / "page.html").read_text("utf-8")
