import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import onnx
import pytest

from convert_large import SettingsError, convert, convert_batch
from tests import processes, reference
from tests.models import contents, layered, model_of, node, save

CONFIG = {"model_type": "t5", "transformers.js_config": {"kv_cache_dtype": "float16"}}


def small(path, seed=0):
    return save(layered(layers=2, width=40, seed=seed), path)


def models_in(folder):
    return sorted(name for name in contents(folder) if name.endswith(".onnx"))


@pytest.fixture
def export(tmp_path):
    folder = tmp_path / "export"
    small(folder / "onnx/encoder_model.onnx", 1)
    small(folder / "onnx/decoder_model.onnx", 2)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for name in ("tokenizer.json", "spiece.model", "model.safetensors", ".gitattributes"):
        (folder / name).write_text(name)
    return folder


async def test_folder_is_mirrored_with_its_config_and_tokenizer(export, out):
    assert (await convert_batch(export, out)).ok
    for name in ("onnx/encoder_model.onnx", "onnx/decoder_model.onnx"):
        reference.assert_converted(export / name, out / name)
    copied = {name: data for name, data in contents(out).items() if "/" not in name}
    assert copied == {
        n: (export / n).read_bytes() for n in ("config.json", "spiece.model", "tokenizer.json")
    }


async def test_bad_model_stops_nothing_and_a_rerun_does_only_what_is_left(export, out):
    decoder = export / "onnx/decoder_model.onnx"
    decoder.write_bytes(b"")
    options = {"naming": "transformers-js", "max_shard_size": 7000}
    first = await convert_batch(export, out, **options)
    assert [(item.source, "empty" in str(item.error)) for item in first.failed] == [(decoder, True)]

    small(decoder)
    second = await convert_batch(export, out, **options)
    assert second.ok
    assert [item.report.effort.up_to_date for item in second.models] == [False, True]
    assert json.loads((out / "config.json").read_text())["transformers.js_config"] == {
        "kv_cache_dtype": "float16",
        "use_external_data_format": {"encoder_model.onnx": 2, "decoder_model.onnx": 2},
    }
    assert (out / "onnx/decoder_model.onnx_data_1").exists()


@pytest.mark.parametrize(
    ("files", "sources", "expected"),
    [
        ("a/m b/m c/n", "a/m.onnx b/m.onnx c/n.onnx a/m.onnx", "a/m b/m n"),
        ("a/x/m b/x/m", "a/x/m.onnx b/x/m.onnx", "a/x/m b/x/m"),
        ("a/x/m b/x/m", "a/x b/x", "a/x/m b/x/m"),
        ("a/m b/M", "a/m.onnx b/M.onnx", "a/m b/M"),
        ("a/m b/a/m c/m", "a b/a/m.onnx c/m.onnx", None),
    ],
)
async def test_namesakes_never_overwrite_each_other(files, sources, expected, tmp_path, out):
    for seed, name in enumerate(files.split()):
        small(tmp_path / f"{name}.onnx", seed)
    batch = await convert_batch([tmp_path / name for name in sources.split()], out, overwrite=True)
    assert len(models_in(out)) == len(batch.models) == len(files.split())
    if expected:
        assert models_in(out) == [f"{name}.onnx" for name in expected.split()]
    for item in batch.models:
        reference.assert_converted(item.source, item.target)


async def test_output_inside_the_source_folder_is_not_a_source(export):
    for _ in range(2):
        assert len((await convert_batch(export, export / "converted")).models) == 2


async def test_batch_never_replaces_any_of_its_sources(export, tmp_path):
    other = small(tmp_path / "out/encoder_model.onnx", 5)
    before = contents(tmp_path)
    assert not (await convert_batch(export, export, overwrite=True, naming="transformers-js")).ok
    assert not (await convert_batch([export / "onnx", other], export, overwrite=True)).ok
    assert before.items() <= contents(tmp_path).items()


async def test_side_file_that_links_to_a_private_file_is_not_copied(export, out, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (export / "vocab.txt").symlink_to(tmp_path / "secret")
    (failure,) = (await convert_batch(export, out)).failed
    assert failure.source.name == "vocab.txt"
    assert "vocab.txt" not in contents(out)


async def test_hub_snapshot_converts_with_its_linked_files(export, out, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    for index, name in enumerate(contents(export)):
        (export / name).symlink_to((export / name).replace(blobs / str(index)))
    assert (await convert_batch(export, out)).ok
    assert json.loads((out / "config.json").read_text()) == CONFIG


async def test_users_own_config_in_the_output_needs_overwrite(export, out):
    out.mkdir()
    (out / "config.json").write_text("mine")
    assert not (await convert_batch(export, out)).ok
    assert (out / "config.json").read_text() == "mine"


@pytest.mark.parametrize(
    "text",
    [
        "a b.onnx\nsub/é.onnx",
        "\ufeffa b.onnx\r\n\r\nsub/é.onnx\r\n",
        '# models\n  "a b.onnx"  \n\t\n./sub/é.onnx\t\n',
        "'a b.onnx'\r~/sub/é.onnx\r",
    ],
)
async def test_lists_as_people_save_them(text, tmp_path, out, monkeypatch):
    small(tmp_path / "a b.onnx")
    small(tmp_path / "sub/é.onnx")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "list.txt").write_bytes(text.encode())
    assert (await convert_batch([], out, from_file=tmp_path / "list.txt")).ok
    assert models_in(out) == ["a b.onnx", "é.onnx"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, file names are always Unicode")
def test_a_listed_name_that_the_locale_cannot_spell_is_refused_with_the_cause(tmp_path, out):
    (tmp_path / "list.txt").write_text("é.onnx", "utf-8")
    result = subprocess.run(
        [*processes.COMMAND, "batch", "--from-file", tmp_path / "list.txt", out],
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        capture_output=True,
        check=False,
    )
    assert result.returncode == 2
    assert b"line 1" in result.stderr
    assert b"locale" in result.stderr


async def test_doubtful_lists_are_refused_with_the_cause(tmp_path, out, monkeypatch):
    small(tmp_path / "m.onnx")
    small(tmp_path / "lists/m.onnx")
    monkeypatch.chdir(tmp_path)
    for encoding, cause in [
        ("utf-8", "line 1.*ambiguous"),
        ("utf-16", "UTF-8"),
        ("utf-16-le", "UTF-8"),
    ]:
        Path("lists/all.txt").write_text("m.onnx", encoding)
        with pytest.raises(SettingsError, match=cause):
            await convert_batch([], out, from_file="lists/all.txt")


@pytest.mark.skipif(sys.platform == "win32", reason="measures with getrusage")
def test_memory_does_not_grow_with_the_number_of_models(tmp_path):
    names = ["x", *(f"v{i}" for i in range(4000)), "y"]
    model = model_of([node("Relu", [a], [b]) for a, b in pairwise(names)])

    def peak(count):
        for index in range(count):
            save(model, tmp_path / str(count) / f"{index}.onnx", external=False)
        folders = tmp_path / str(count), tmp_path / f"out{count}"
        return processes.peak_mib(*processes.COMMAND, "batch", *folders, "--dtype", "fp16")

    assert peak(18) < peak(4) + 30


BROWSER = {"naming": "transformers-js", "max_shard_size": 7000}


def counts_in(folder):
    section = json.loads((folder / "config.json").read_text())["transformers.js_config"]
    return section.get("use_external_data_format", {})


@pytest.mark.parametrize("overwrite", [False, True])
async def test_refused_or_failed_batch_leaves_a_working_folder_as_it_was(overwrite, export, out):
    await convert_batch(export, out, **BROWSER)
    before = contents(out)
    (export / "tokenizer.json").write_text("new")
    for model in export.glob("onnx/*.onnx") if overwrite else ():
        model.write_bytes(b"")
    assert not (await convert_batch(export, out, dtype="fp16", overwrite=overwrite)).ok
    assert contents(out) == before


async def test_count_of_a_model_that_fails_stays_beside_the_new_ones(export, out):
    await convert_batch(export, out, **BROWSER)
    (export / "onnx/decoder_model.onnx").write_bytes(b"")
    await convert_batch(export, out, naming="transformers-js", overwrite=True)
    assert counts_in(out) == {"decoder_model.onnx": 2, "encoder_model.onnx": 1}


@pytest.mark.parametrize("given", [True, 2, {"encoder_model": 1, "decoder_model.onnx": 3}, None])
async def test_no_split_leaves_no_stale_count(given, export, out):
    if given is None:
        await convert_batch(export, out, **BROWSER)
    else:
        config = {"transformers.js_config": {"use_external_data_format": given}}
        (export / "config.json").write_text(json.dumps(config))
    assert (await convert_batch(export, out, split=False, overwrite=True)).ok
    assert counts_in(out) == {}


@pytest.mark.parametrize("victim", ["a_0.onnx.data", "a_1.onnx.data", "a.manifest.json"])
async def test_batch_spares_the_data_files_of_its_other_sources(victim, tmp_path, out):
    first = small(tmp_path / "a.onnx")
    await convert(first, out, max_shard_size=7000)  # Its second shard would be removed as stale.
    (out / victim).unlink()
    model = layered(layers=2, width=40, seed=1)
    onnx.save(model, out / "b.bin", save_as_external_data=True, location=victim)
    before = (out / victim).read_bytes()
    batch = await convert_batch([first, out / "b.bin"], out, overwrite=True)
    assert (out / victim).read_bytes() == before
    reference.assert_converted(out / "b.bin", batch.models[1].report.model)


@pytest.mark.parametrize("bait", ["lost", "secret"])
async def test_link_into_a_folder_named_blobs_does_not_open_it(bait, export, out, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (blobs / "secret").write_text("secret")
    (export / "bait.onnx").symlink_to(blobs / bait)
    (export / "vocab.txt").symlink_to(blobs / "secret")
    batch = await convert_batch(export, out)
    assert [item.source.name for item in batch.failed] == ["bait.onnx", "vocab.txt"]
    assert "vocab.txt" not in contents(out)


async def test_earlier_outputs_in_a_source_folder_are_skipped_unless_named(export, tmp_path):
    await convert_batch(export, export / "fp16", dtype="fp16")
    batch = await convert_batch(export, export / "int4", dtype="int4")
    assert contents(export / "int4").keys() == contents(export / "fp16").keys()
    assert (len(batch.models), len(batch.skipped)) == (2, 2)
    for name in "ab":
        assert len((await convert_batch(export / "fp16", export / "fp16" / name)).models) == 2


def test_summary_lists_the_files_that_were_copied(export, out):
    shown = processes.run("batch", export, out).stdout
    assert all(str(out / n) in shown for n in ("config.json", "spiece.model", "tokenizer.json"))
