"""Clusters, with real worker processes on loopback."""

import os
import signal
import subprocess
import sys

import pytest
from distributed import Client, LocalCluster

from convert_large import (
    convert,
    convert_sync,
)
from convert_large.pipeline import Map, Pipeline
from convert_large.stages import Clip, Loader, Quantize, Split, Writer
from tests import processes, reference
from tests.models import contents, layered, save
from tests.pipeline.storage.test_remote import model_files, objects

# The libraries leave their connection pools to the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore")
SHARDS = {"max_shard_size": "600kB"}


@pytest.fixture(scope="module")
def client(s3):
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize(
    "options", [SHARDS, {"dtype": "int4", "compute": "fp16", "max_shard_size": "20kB"}]
)
async def test_cluster_gives_the_local_bytes_and_report(options, client, s3, bucket, source, out):
    expected, files = await convert(source, out, **options), contents(out)
    out.rename(out.with_name("local"))
    assert await convert(source, out, cluster=client, **options) == expected
    assert (contents(out), len(list(out.iterdir()))) == (files, len(files))
    await convert(f"{bucket}/in/model.onnx", f"{bucket}/out", cluster=client, **options)
    assert model_files(objects(s3, f"{bucket}/out")) == model_files(files)


def test_batch_on_a_cluster_from_the_command_line(client, source, out):
    other = save(layered(seed=1), source.with_name("other.onnx"))
    result = processes.run(
        "batch", ".", out, "--cluster", client.scheduler.address, cwd=source.parent
    )
    assert result.returncode == 0, result.stderr
    for path in (source, other):
        reference.assert_converted(path, out / path.name)


async def test_killed_worker_costs_only_its_shard(client, source, out, tmp_path):
    log, ours = tmp_path / "log", os.getpid()

    def deadly(chunk):
        if chunk.start == 0 and chunk.tensor.name[0] == "w":
            assert os.getpid() != ours
            with log.open("a") as file:
                file.write(chunk.tensor.name)
            if chunk.tensor.name == "w3" and log.read_text().count("w3") == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    stages = Loader(source), Map(deadly, identity=1), Clip(), Split("300kB"), Writer(out)
    await Pipeline(*stages, cluster=client).run()
    reference.assert_converted(source, out / "model.onnx")
    assert log.read_text().count("w3") == 2
    assert sorted(log.read_text()[1::2]) == list("0123345")
    assert not (out / ".model.partial").exists()


def test_killed_client_costs_only_unfinished_shards(client, source, out):
    dies = (
        "import os, sys; from convert_large import convert_sync;"
        "stop = lambda event: type(event).__name__ == 'Advanced' and os._exit(9);"
        "_, source, out, address = sys.argv;"
        "convert_sync(source, out, cluster=address, max_shard_size='300kB', listeners=[stop])"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", dies, source, out, client.scheduler.address]
        ).returncode
        == 9
    )
    report = convert_sync(source, out, cluster=client, max_shard_size="300kB")
    assert report.effort.bytes_resumed >= 250_000
    reference.assert_converted(source, report.model)


async def test_task_that_runs_twice_does_no_harm_and_carries_no_weights(client, source, out):
    sizes = []

    class Twice:
        def submit(self, function, task, *arguments, key, **options):
            sizes.append(len(task))
            client.submit(function, task, *arguments, key=f"{key}-again").result()
            return client.submit(function, task, *arguments, key=key, **options)

    reference.assert_converted(
        source, (await convert(source, out, cluster=Twice(), **SHARDS)).model
    )
    assert len(sizes) == 3
    assert max(sizes) < 10_000


async def test_turned_weights_cross_shards_workers_and_stores(client, s3, bucket, source, out):
    def job(model, folder, **options):
        stages = Loader(model, chunk_size="16KiB"), Quantize(), Split("20kB"), Writer(folder)
        return Pipeline(*stages, **options).run()

    await job(source, out / "local")
    await job(source, out / "cluster", cluster=client)
    await job(f"{bucket}/in/model.onnx", f"{bucket}/out")
    assert contents(out / "cluster") == contents(out / "local")
    assert model_files(objects(s3, f"{bucket}/out")) == model_files(contents(out / "local"))
