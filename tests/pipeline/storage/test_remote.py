"""URLs, against real servers on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from email.utils import formatdate
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import onnx
import pytest

from convert_large import (
    ModelError,
    OutputError,
    SettingsError,
    convert,
    convert_batch,
    convert_sync,
    inspect,
    verify,
)
from convert_large.cli import arguments, commands
from convert_large.pipeline import Map, Pipeline
from convert_large.pipeline.storage import locate, remote, requests
from convert_large.stages import Clip, Loader, Split, Writer
from tests import processes, reference
from tests.cases import write_case
from tests.cases.building import relocate
from tests.models import contents, layered, save
from tests.pipeline.graph.test_targets import LIMITS
from tests.servers import S3_ENVIRONMENT, http_server

# The libraries leave their connection pools to the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore")
SHARDS = {"max_shard_size": "600kB"}


@pytest.fixture
def web(source, monkeypatch):
    monkeypatch.setattr(requests, "HTTP_WAITS", (0, 0, 0))
    with http_server(source.parent) as server:
        yield server


def objects(s3, prefix):
    return {key[len(prefix) - 4 :]: s3.cat_file(key) for key in s3.find(prefix)}


def model_files(files):
    """A manifest also names the source's stamps, which differ between copies of it."""
    return {name: data for name, data in files.items() if not name.endswith(".json")}


def without_versions(files):
    """In a store, the manifest also records each shard's ETag."""
    return {n: re.sub(rb'"version": \d{5,}', b'"version": 0', data) for n, data in files.items()}


def job(source, out, stop="", **options):
    gate = Map(lambda chunk: 1 / 0 if chunk.tensor.name == stop else None, identity=1)
    stages = (
        Loader(source, chunk_size="64KiB"),
        gate,
        Clip(),
        Split("300kB"),
        Writer(out, **options),
    )
    return Pipeline(*stages, max_memory="80KiB").run()


@pytest.mark.parametrize(
    "options", [SHARDS, {"split": False}, {"dtype": "int4", "compute": "fp16"}]
)
async def test_s3_to_s3_gives_the_local_bytes(options, s3, bucket, source, out):
    local = await convert(source, out, **options)
    report = await convert(f"{bucket}/in/model.onnx", f"{bucket}/out", **options)
    assert model_files(objects(s3, f"{bucket}/out")) == model_files(contents(out))
    assert (str(report.model), report.changed) == (f"{bucket}/out/model.onnx", local.changed)
    assert (await convert(f"{bucket}/in/model.onnx", f"{bucket}/out", **options)).effort.up_to_date
    assert (await verify(f"{bucket}/out")).ok


async def test_remote_output_resumes_from_its_sealed_shards_alone(
    s3, bucket, source, out, tmp_path, monkeypatch
):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    upload, held = remote.Url.upload, []

    def slow_upload(url, *arguments):
        time.sleep(0.05)
        held.append(len(list(scratch.rglob("*.data"))))
        upload(url, *arguments)

    monkeypatch.setattr(remote.Url, "upload", slow_upload)
    with pytest.raises(ZeroDivisionError):
        await job(source, f"{bucket}/out", stop="w5")
    assert not s3.exists(f"{bucket}/out/model.onnx")
    assert not (await verify(f"{bucket}/out")).ok
    s3.pipe_file(f"{bucket}/out/model_0.onnx.data", bytes(250_000))

    report = await job(source, f"{bucket}/out")
    assert report.effort.bytes_resumed in (500_000, 750_000, 1_000_000)
    await job(source, out)
    assert without_versions(objects(s3, f"{bucket}/out")) == contents(out)
    assert (max(held), list(scratch.iterdir())) == (2, [])


def test_next_run_removes_a_killed_runs_shards_but_not_a_live_ones(
    bucket, source, tmp_path, monkeypatch
):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    stalls = (
        "import sys, time; from convert_large import convert_sync;"
        "from convert_large.pipeline.storage import Url;"
        "Url.upload = lambda *_: print(flush=True) or time.sleep(60);"
        "convert_sync(*sys.argv[1:])"
    )
    command = [sys.executable, "-c", stalls, source, f"{bucket}/stalled"]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            process.stdout.readline()
            convert_sync(source, f"{bucket}/first")
        finally:
            process.kill()
    assert len(list(scratch.rglob("*.data"))) == 1
    convert_sync(source, f"{bucket}/second")
    assert not list(scratch.iterdir())


async def test_remote_overwrite_keeps_the_old_model_until_the_commit(s3, bucket, source, out):
    await convert(source, f"{bucket}/out", max_shard_size=2000, size_threshold=10)
    old = objects(s3, f"{bucket}/out")
    with pytest.raises(OutputError, match="overwrite=True"):
        await job(source, f"{bucket}/out")
    with pytest.raises(ZeroDivisionError):
        await job(source, f"{bucket}/out", stop="w5", overwrite=True)
    assert old.items() <= objects(s3, f"{bucket}/out").items()
    await job(source, f"{bucket}/out", overwrite=True)
    await job(source, out)
    assert without_versions(objects(s3, f"{bucket}/out")) == contents(out)
    with pytest.raises(OutputError, match="would replace the source"):
        await convert(f"{bucket}/in/model.onnx", f"{bucket}/in", overwrite=True)


async def test_batch_verify_and_inspect_take_urls(s3, bucket, source):
    s3.pipe_file(f"{bucket}/in/config.json", b"{}")
    assert (await convert_batch(f"{bucket}/in", f"{bucket}/out", naming="transformers-js")).ok
    config = json.loads(s3.cat_file(f"{bucket}/out/config.json"))
    assert config["transformers.js_config"]["use_external_data_format"] == {"model.onnx": 1}
    assert (await inspect(f"{bucket}/in/model.onnx")).tensors == (await inspect(source)).tensors
    shard = f"{bucket}/out/onnx/model.onnx_data"
    s3.pipe_file(shard, b"oops" + s3.cat_file(shard)[4:])
    assert [damage.tensor for damage in (await verify(f"{bucket}/out")).damage] == ["w0"]


@pytest.mark.parametrize("name", ["awkward_names", "sub_folders", "dtypes_typed_fields", "large"])
async def test_http_source_gives_the_right_model(name, tmp_path, out):
    if name == "large":
        source = save(layered(width=700), tmp_path / "large/model.onnx", external=False)
    else:
        source = write_case(tmp_path, name)
    with http_server(source.parent) as server:
        report = await convert(f"{server.url}/model.onnx", out, clip="all")
    reference.assert_converted(source, report.model)


@pytest.mark.parametrize("fault", ["short", "drop", 429, 503])
async def test_passing_faults_are_retried_and_lasting_ones_are_errors(fault, web, source, tmp_path):
    seen = set()
    web.fault = lambda *request: None if request in seen else seen.add(request) or fault
    report = await job(f"{web.url}/model.onnx", tmp_path / "passing")
    reference.assert_converted(source, report.model)
    web.fault = lambda name, start: fault if name.endswith("data") and start > 10**6 else None
    with pytest.raises(ModelError, match=r"model\.onnx\.data"):
        await job(f"{web.url}/model.onnx", tmp_path / "lasting")
    assert not (tmp_path / "lasting/model.onnx").exists()


async def test_server_that_ignores_range_is_an_error(web, out):
    web.fault = lambda *_: "ignores range"
    with pytest.raises(ModelError, match="ignores Range"):
        await job(f"{web.url}/model.onnx", out)


@pytest.mark.parametrize("kind", ["http", "s3"])
async def test_object_that_changes_during_the_run_is_an_error(kind, web, s3, bucket, source, out):
    def meddle(chunk):
        if (chunk.tensor.name, chunk.start) == ("w2", 0):
            source.with_name("model.onnx.data").write_bytes(bytes(1_500_000))
            s3.pipe_file(f"{bucket}/in/model.onnx.data", bytes(1_500_000))

    loader = Loader(
        f"{web.url if kind == 'http' else f'{bucket}/in'}/model.onnx", chunk_size="64KiB"
    )
    with pytest.raises(ModelError, match="changed during"):
        await Pipeline(loader, meddle, Split(), Writer(out), max_memory="80KiB").run()


@pytest.mark.parametrize(
    "location", ["../secret", "/secret", "%2e%2e/secret", "a/../../secret", "http://x/y"]
)
async def test_location_cannot_leave_its_prefix(location, web, source, out):
    source.with_name("secret").write_bytes(bytes(2 * 10**6))
    (inner := source.with_name("inner")).mkdir()
    model = relocate(
        onnx.load(write_case(out, "one_data_file"), load_external_data=False), location
    )
    (inner / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match=r"outside|missing"):
        await convert(f"{web.url}/inner/model.onnx", out / "result")
    assert all(path.startswith("/inner/") and "/.." not in path for path in web.requests)


async def test_credentials_reach_no_output_trace_manifest_or_error(web, out):
    web.query = "X-Signature=SECRET%2F1"
    url = f"{web.url.replace('//', '//me:SECRET@')}/model.onnx?{web.query}"
    results = [
        processes.run(url, out, "--json", "--trace", out / "trace"),
        processes.run("inspect", url, "--json"),
    ]
    results.append(
        processes.run("batch", url, url.replace("model", "lost"), out / "batch", "--json")
    )
    assert [result.returncode for result in results] == [0, 0, 1]
    assert not any("SECRET" in result.stdout + result.stderr for result in results)
    assert not any(b"SECRET" in data for data in contents(out).values())
    with pytest.raises(ModelError, match="403") as refusal:
        await convert(url + "2", out)
    assert "SECRET" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    "option", ["inputs", "calibrate", "from-file", "target", "trace", "html", ""]
)
def test_query_of_a_url_given_to_any_option_is_never_printed(option, web, source, out):
    url = f"{web.url.replace('//', '//me:SECRET@')}/lost.json?sig=SECRET&x=1"
    before = {
        "inputs": ["compare", source, source],
        "from-file": ["batch", out],
        "html": ["inspect", source],
    }.get(option, [source, out, "--dtype", "fp16"])
    result = processes.run(
        *before, *[f"--{option}"] * bool(option), url, "--json", cwd=source.parent
    )
    assert (result.returncode, "lost.json" in result.stderr) == (2, True)
    assert "SECRET" not in result.stdout + result.stderr
    assert not list(source.parent.glob("http*"))


async def test_small_files_may_be_urls_too(web, source, out):
    web.query = "sig=SECRET"
    source.with_name("limits.json").write_text(json.dumps(LIMITS | {"gemm": LIMITS["matmul"]}))
    source.with_name("list.txt").write_text(str(source))
    np.savez(source.with_name("x.npz"), x=np.zeros((1, 250), np.float32))
    target, calibrate, listed = (
        f"{web.url}/{n}?sig=SECRET" for n in ("limits.json", "x.npz", "list.txt")
    )
    batch = await convert_batch(
        [], out, from_file=listed, dtype="fp16", target=target, calibrate=calibrate
    )
    assert batch.models[0].report.retyped
    assert not any(b"SECRET" in data for data in contents(out).values())


@pytest.mark.parametrize("path", ["refs%2Fpr%2F1", "a%2Bb", "a+b", "a%20b/", "%c3%a9"])
async def test_path_is_asked_for_as_it_was_spelled_and_uncompressed(path, tmp_path, out):
    source = save(layered(), tmp_path / unquote(path) / "m+1.onnx")
    with http_server(tmp_path) as server:
        report = await convert(f"{server.url}/{path}/m%2B1.onnx", out)
    reference.assert_converted(source, out / "m+1.onnx")
    assert report.model.name == "m+1.onnx"
    assert f"/{path}/m%2B1.onnx" in server.requests
    assert all(request.startswith(f"/{path}") for request in server.requests)
    assert server.encodings == {"identity"}


async def test_signed_redirect_is_followed_as_it_is_spelled(web, source, out):
    web.query = "sig=a%2Fb%7E%3d"
    web.redirects = {f"/r/{n}": f"/{n}?{web.query}" for n in ("model.onnx", "model.onnx.data")}
    reference.assert_converted(source, (await convert(f"{web.url}/r/model.onnx", out)).model)


@pytest.mark.parametrize("start", ["file://", "file://localhost", "FILE://"])
async def test_file_url_is_decoded(start, tmp_path, out):
    source = save(layered(), tmp_path / "a b%é/model.onnx")
    report = await convert(source.as_uri().replace("file://", start), out.as_uri())
    reference.assert_converted(source, report.model)


@pytest.mark.parametrize("as_date", [False, True])
async def test_retry_after_is_obeyed_within_reason(as_date, web, source, tmp_path, monkeypatch):
    waits, faults = [], [429]
    monkeypatch.setattr(requests, "time", SimpleNamespace(sleep=waits.append, time=lambda: 0))
    web.retry_after = formatdate(70, usegmt=True) if as_date else "70"
    web.fault = lambda *_: faults.pop() if faults else None
    await convert(f"{web.url}/model.onnx", tmp_path / "a")
    web.retry_after, web.fault = "86400", lambda *_: 503
    with pytest.raises(ModelError, match="asks to wait 86,400 s"):
        await convert(f"{web.url}/model.onnx", tmp_path / "b")
    assert waits == [70]


def test_stalled_server_is_named_while_it_stalls_and_then_given_up(web, out, monkeypatch, capsys):
    monkeypatch.setattr(requests, "SLOW_SECONDS", 0.05)
    monkeypatch.setattr(requests, "STALL_SECONDS", 0.3)
    web.fault = lambda *_: "stall"
    assert commands.run(arguments.parse([f"{web.url}/model.onnx", str(out)])) == 1
    first, *_, last = capsys.readouterr().err.splitlines()
    assert first == f"note: Still waiting for {web.url}/model.onnx."
    assert last.endswith("model.onnx: the server stopped answering.")


@pytest.mark.parametrize(
    "words",
    [
        "{url}/m.onnx {out}",
        "{source} {url}",
        "verify {url}",
        "batch {url} {out}",
        "inspect {url}/m.onnx",
    ],
)
@pytest.mark.parametrize("url", ["s3://bucket", "hf://owner/model"])
def test_unreachable_store_gets_one_line(url, words, source, out):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        settings = {"AWS_ENDPOINT_URL": address, "HF_ENDPOINT": address, "AWS_MAX_ATTEMPTS": "1"}
        environment = os.environ | S3_ENVIRONMENT | settings
        result = processes.run(
            *words.format(url=url, source=source, out=out).split(), env=environment
        )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert result.stderr.startswith("error: ")


async def test_hub_is_refused_as_an_output_with_the_way_to_upload(source):
    with pytest.raises(OutputError, match="`hf upload`"):
        await convert(source, "hf://owner/model")


@pytest.mark.parametrize("size", [10**6, 84 * 10**9, 5 * 2**40])
def test_upload_to_s3_has_at_most_10000_parts(size, s3, tmp_path, monkeypatch):
    (path := tmp_path / "shard").touch()
    os.truncate(path, size)
    url, sent = locate("s3a://bucket/shard"), {}
    monkeypatch.setattr(url.fs, "put_file", lambda *_, **options: sent.update(options))
    url.upload(path)
    assert 5 * 2**20 <= sent["chunksize"] <= 5 * 2**30
    assert size / sent["chunksize"] <= 10_000


@pytest.mark.parametrize("spelling", ["s3a://{}/in", "S3://{}//in/", "s3://{}/out/../in", "web"])
async def test_source_is_spared_under_any_other_name(spelling, s3, bucket):
    before, source, output = objects(s3, bucket), f"{bucket}/in/model.onnx", f"{bucket}/in"
    if spelling == "web":
        for key in s3.find(bucket):
            s3.chmod(key, "public-read")
        source = source.replace("s3:/", os.environ["AWS_ENDPOINT_URL"])
    else:
        output = spelling.format(bucket.removeprefix("s3://"))
    with pytest.raises(OutputError, match="would replace the source"):
        await convert(source, output, overwrite=True)
    assert not (await convert_batch(source, output, overwrite=True)).ok
    assert objects(s3, bucket) == before


@pytest.mark.parametrize("name", ["model_1.onnx.data", "model.onnx"])
async def test_wrong_object_of_the_right_size_is_not_up_to_date(name, s3, bucket, source):
    await convert(source, f"{bucket}/out", **SHARDS)
    s3.pipe_file(key := f"{bucket}/out/{name}", b"oops" + s3.cat_file(key)[4:])
    with pytest.raises(OutputError, match=f"{name} is damaged"):
        await convert(source, f"{bucket}/out", **SHARDS)


async def test_up_to_date_store_is_not_downloaded(bucket, source, monkeypatch):
    await convert(source, f"{bucket}/out", **SHARDS)
    opened, real = [], remote.Url.open
    monkeypatch.setattr(remote.Url, "open", lambda url, n: opened.append(url.name) or real(url, n))
    assert (await convert(source, f"{bucket}/out", **SHARDS)).effort.up_to_date
    assert opened == ["model.onnx"]


async def test_urls_that_differ_in_their_query_are_two_models(tmp_path, out):
    sources = [save(layered(seed=n), tmp_path / f"id={n}/model.onnx") for n in (1, 2)]
    with http_server(tmp_path) as server:
        server.query = None
        batch = await convert_batch([f"{server.url}/model.onnx?id={n}" for n in (1, 2, 1)], out)
    assert [item.target for item in batch.models] == [out / "1/model.onnx", out / "2/model.onnx"]
    for source, item in zip(sources, batch.models, strict=True):
        reference.assert_converted(source, item.target)


def test_local_path_imports_no_extra_and_a_missing_one_is_named(source, out, monkeypatch):
    result = processes.run(source, out, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert not any(name in result.stderr for name in ("fsspec", "distributed", "onnxruntime"))
    for module in ("fsspec", "distributed"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SettingsError, match="`remote` extra"):
        convert_sync("s3://bucket/model.onnx", out)
    with pytest.raises(SettingsError, match="`cluster` extra"):
        convert_sync(source, out, cluster="tcp://127.0.0.1:1")
