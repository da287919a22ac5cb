#!/usr/bin/env python3
"""Time URLs and clusters on loopback: `remote.py SCRATCH_FOLDER`. Needs 9 GB.

The servers share the machine's cores with the conversion, so these figures are ratios, not rates.
"""

import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
from distributed import Client, LocalCluster

from convert_large import convert_sync

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests import processes
from tests.servers import http_server, s3_server

ROUNDS, SHARDS = 3, ["--max-shard-size", "128MiB"]
DOWNLOAD_CONVERT_UPLOAD = """
import sys, fsspec
from convert_large import convert_sync
s3, scratch = fsspec.filesystem("s3"), sys.argv[1]
s3.get("bench/in/", f"{scratch}/in", recursive=True)
convert_sync(f"{scratch}/in/model.onnx", f"{scratch}/out", max_shard_size="128MiB")
s3.put(f"{scratch}/out/", "bench/out", recursive=True)
"""


def table(title, methods, reset):
    """Each method returns its peak MiB, or None."""
    runs = {name: [] for name in methods}
    for _ in range(ROUNDS):
        for name, method in methods.items():
            start = time.perf_counter()
            peak = method()
            runs[name].append((time.perf_counter() - start, peak or 0))
            reset()
    print(f"\n| {title} | Seconds | Peak MiB |\n|---|--:|--:|")
    for name, results in runs.items():
        seconds, peaks = zip(*results, strict=True)
        print(
            f"| {name} | {statistics.median(seconds):.2f} | {round(max(peaks)) or ''} |", flush=True
        )


def make(folder, size, layers):
    script = Path(__file__).parents[1] / "models/make_llama.py"
    subprocess.run(
        [sys.executable, script, folder, "--size", size, "--layers", str(layers)], check=True
    )
    return folder


def s3_to_s3(scratch, out):
    with s3_server() as environment:
        os.environ.update(environment)
        s3 = fsspec.filesystem("s3", use_listings_cache=False)
        s3.mkdir("bench")
        # moto rereads all of an object for each range, so the source is in files of 8 MiB.
        source = make(scratch / "small", "tiny", 140) / "model.onnx"
        convert_sync(source, scratch / "parts", max_shard_size="8MiB", clip=False)
        s3.put(f"{scratch}/parts/", "bench/in", recursive=True)
        urls = "s3://bench/in/model.onnx", "s3://bench/out"
        methods = {
            "convert-large": lambda: processes.peak_mib(*processes.COMMAND, *urls, *SHARDS),
            "download, convert, upload": lambda: processes.peak_mib(
                sys.executable, "-c", DOWNLOAD_CONVERT_UPLOAD, out
            ),
        }

        def reset():
            s3.rm("bench/out", recursive=True)
            shutil.rmtree(out, ignore_errors=True)

        table("S3 to S3, 0.4 GB", methods, reset)


def latency(folder, out):
    with http_server(folder) as server:

        def run(delay):
            server.delay = delay
            return processes.peak_mib(
                *processes.COMMAND, f"{server.url}/model.onnx", out, "--quiet"
            )

        methods = {"no delay": lambda: run(0), "50 ms a request": lambda: run(0.05)}
        table("HTTP to disk, 4 GB", methods, lambda: shutil.rmtree(out))


def workers(folder, out):
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, **options) as one,
        LocalCluster(n_workers=2, **options) as two,
        Client(one) as first,
        Client(two) as second,
    ):

        def run(client):
            settings = {"dtype": "int4", "max_shard_size": "150MB", "workers": 1}
            convert_sync(folder / "model.onnx", out, cluster=client, **settings)

        methods = {"one worker": lambda: run(first), "two workers": lambda: run(second)}
        table("int4 on a cluster, 4 GB", methods, lambda: shutil.rmtree(out))


def main():
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        scratch = Path(name)
        s3_to_s3(scratch, scratch / "out")
        large = make(scratch / "large", "1b", 8)
        latency(large, scratch / "out")
        workers(large, scratch / "out")


if __name__ == "__main__":
    main()
