#!/usr/bin/env python3
"""Time the way from a checkpoint: `checkpoint.py SCRATCH TOKENIZER_FOLDER [1b] [8b] [70b]` (Linux).

It needs the `checkpoint` extra, onnxruntime-genai and 40 GB of disk. The peers want a tokenizer.
Memory is that of all a job's processes together. Every run starts with no graph in our cache.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from conversion import SCRIPTS, set_cache

OURS = [sys.executable, "-m", "convert_large", "--quiet"]
GENAI = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", "int4"]
MOBIUS = [sys.executable, "-m", "mobius", "build", "--dtype", "f16"]
CONTESTS = {
    "int4": {
        "convert-large": lambda source, out: [*OURS, source, out, "--dtype", "int4"],
        "genai's builder": lambda source, out: [*GENAI, "-i", source, "-o", out, "-c", out],
    },
    "fp16": {
        "convert-large": lambda source, out: [*OURS, source, out, "--dtype", "fp16"],
        "mobius build": lambda source, out: [*MOBIUS, "--config", source, out],
    },
}
ROUNDS = 3


def run(command, cache, kill_when=lambda: False):
    """Return the seconds until the output is synced, the peak MiB, and what was printed."""
    environment, peak = os.environ | {"XDG_CACHE_HOME": str(cache)}, 0
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        job = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        while job.poll() is None and not kill_when():
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in (job, *job.children(True))))
            time.sleep(0.02)
        if (code := job.poll()) is None:
            job.kill()
        job.wait()
        os.sync()
        output.seek(0)
        if code:
            raise SystemExit(f"{command} failed:\n{output.read().decode()[-2000:]}")
        return time.perf_counter() - start, peak / 2**20, output.read()


def make(scratch, tokenizer, *flags):
    folder = scratch / "checkpoint"
    subprocess.run(
        [sys.executable, SCRIPTS / "models/make_checkpoint.py", folder, *flags], check=True
    )
    for file in Path(tokenizer).glob("tokenizer*"):
        shutil.copy(file, folder)
    subprocess.run([sys.executable, SCRIPTS / "models/make_llama.py", scratch / "tiny"], check=True)
    # This compiles the quantizer's kernel, which a machine does once.
    run([*OURS, scratch / "tiny/model.onnx", scratch / "tiny/out", "--dtype", "int4"], scratch)
    return folder


def beside_peers(scratch, tokenizer):
    source, out = make(scratch, tokenizer, "--size", "1b"), scratch / "out"
    print("\n| 1B | Method | Seconds | Time over ours | Peak MiB |\n|---|---|--:|--:|--:|")
    for job, contestants in CONTESTS.items():
        results = {name: [] for name in contestants}
        for name, command in [*contestants.items()] * ROUNDS:
            for graph in scratch.glob("convert-large/graph-*"):
                graph.unlink()
            set_cache(source, cold=True)
            results[name].append(run(command(source, out), scratch)[:2])
            shutil.rmtree(out)
        medians = {name: statistics.median(s for s, _ in runs) for name, runs in results.items()}
        for name, seconds in medians.items():
            ratio, peak = seconds / medians["convert-large"], max(p for _, p in results[name])
            print(f"| {job} | {name} | {seconds:.1f} | {ratio:.1f} | {peak:,.0f} |", flush=True)


def killed_and_resumed(scratch, tokenizer):
    source, out = make(scratch, tokenizer, "--size", "8b"), scratch / "out"
    print("\n| 8B | Killed after, s | Then, s | Share kept | Peak MiB |\n|---|--:|--:|--:|--:|")
    for dtype in ("fp16", "int4"):
        command, journal = (
            [*OURS, source, out, "--dtype", dtype, "--json"],
            out / ".model.partial/journal",
        )
        first, first_peak, _ = run(
            command, scratch, lambda j=journal: j.exists() and j.read_bytes().count(b"\n") > 4
        )
        second, peak, report = run(command, scratch)
        effort = json.loads(report)["effort"]
        kept = effort["bytes_resumed"] / (effort["bytes_resumed"] + effort["bytes_read"])
        run([*OURS[:-1], "verify", out], scratch)
        print(
            f"| {dtype} | {first:.1f} | {second:.1f} | {kept:.0%} | {max(peak, first_peak):.0f} |",
            flush=True,
        )
        shutil.rmtree(out)


def sparse(scratch, tokenizer):
    source = make(scratch, tokenizer, "--size", "70b", "--holes")
    print("\n| 70B of holes | Seconds | GB hashed | Peak MiB |\n|---|--:|--:|--:|")
    for job in ("fp16", "int4"):
        command = [sys.executable, SCRIPTS / "benchmarks/scale.py", "stream", source, job]
        seconds, peak, hashed = run(command, scratch)
        print(f"| {job} | {seconds:.0f} | {int(hashed) / 1e9:.0f} | {peak:.0f} |", flush=True)


def main(scratch, tokenizer, *names):
    parts = {"1b": beside_peers, "8b": killed_and_resumed, "70b": sparse}
    if shutil.disk_usage(scratch).free < 40e9:
        raise SystemExit(f"{scratch} has less than 40 GB free")
    for name in names or parts:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            parts[name](Path(folder), tokenizer)


if __name__ == "__main__":
    main(*sys.argv[1:])
