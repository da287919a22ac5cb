#!/usr/bin/env python3
"""Run the largest jobs: `scale.py SCRATCH_FOLDER [8b] [70b] [growth]` (Linux).

8b needs 65 GB of disk. 70b reads sparse files and writes nothing.
"""

import argparse
import asyncio
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "convert_large"]
JOBS = {"clip": [], "fp16": ["--dtype", "fp16"], "int4": ["--dtype", "int4"]}


def run(*command, kill_after=None):
    """Return the seconds, the peak MiB and the output."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, limit)),
        )
        if kill_after:
            time.sleep(kill_after)
            process.kill()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != (-9 if kill_after else 0):
            raise SystemExit(f"{command} ended with {process.returncode}")
        output.seek(0)
        return time.perf_counter() - start, usage.ru_maxrss / 1024, output.read()


def llama(folder, *flags):
    run(sys.executable, Path(__file__).parents[1] / "models/make_llama.py", folder, *flags)
    return folder / "model.onnx"


def full_8b(scratch):
    source, out = llama(scratch / "8b", "--size", "8b"), scratch / "out"
    print("\n| 8B, 32 GB | Killed after, s | Then, s | GB kept | Peak MiB | verify, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, flags in JOBS.items():
        command = [*COMMAND, source, out, "--quiet", "--json", *flags]
        first, first_peak, _ = run(*command, kill_after=5)
        second, peak, report = run(*command)
        kept = json.loads(report)["effort"]["bytes_resumed"] / 1e9
        checking, *_ = run(*COMMAND, "verify", out, "--quiet")
        cells = f"{first:.1f} | {second:.1f} | {kept:.1f} | {max(first_peak, peak):.0f}"
        print(f"| {name} | {cells} | {checking:.1f} |", flush=True)
        shutil.rmtree(out)


def sparse_70b(scratch):
    source = llama(scratch / "70b", "--size", "70b", "--holes")
    print("\n| 70B, 282 GB of holes | Seconds | GB hashed | Peak MiB |\n|---|--:|--:|--:|")
    for name in JOBS:
        seconds, peak, hashed = run(sys.executable, __file__, "stream", source, name)
        print(f"| {name} | {seconds:.0f} | {int(hashed) / 1e9:.0f} | {peak:.0f} |", flush=True)


def stream(source, job):
    import xxhash

    from convert_large.jobs.sources import loader_for
    from convert_large.pipeline import Pipeline, Sink
    from convert_large.stages import Cast, Clip, Quantize, Split

    class Checksum(Sink):
        borrows, digest, size = True, xxhash.xxh3_64(), 0

        def process(self, chunk):
            self.digest.update(chunk.data)
            self.size += chunk.nbytes

    stage, sink = {"clip": Clip, "fp16": Cast, "int4": Quantize}[job](), Checksum()
    asyncio.run(Pipeline(loader_for(source), stage, Split(), sink).run())
    print(sink.size)


def make_chain(folder, weights, values, relus):
    """Write a chain of MatMuls, each with a file of its own, and with Relus after each."""
    import numpy as np
    from onnx import TensorProto, helper

    Path(folder).mkdir()
    weights, side, relus = int(weights), int(int(values) ** 0.5), int(relus)
    nodes, tensors, noise = [], [], np.random.default_rng(0).standard_normal(2**20, np.float32)
    for index in range(weights):
        with Path(folder, f"w{index}").open("wb") as file:
            file.writelines(
                noise[: side * side - start] for start in range(0, side * side, noise.size)
            )
        tensors.append(
            TensorProto(name=f"w{index}", data_type=1, dims=[side, side], data_location=1)
        )
        tensors[-1].external_data.add(key="location", value=f"w{index}")
        for op, extra in [("MatMul", [f"w{index}"]), *[("Relu", [])] * relus]:
            nodes.append(helper.make_node(op, [f"v{len(nodes)}", *extra], [f"v{len(nodes) + 1}"]))
    x, y = (helper.make_tensor_value_info(f"v{n}", 1, [1, side]) for n in (0, len(nodes)))
    graph = helper.make_graph(nodes, "chain", [x], [y], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    Path(folder, "model.onnx").write_bytes(model.SerializeToString())


GROWTH = {
    "10,000 tensors and files": ((10_000, 1024, 0), []),
    "100,000 tensors and files": ((100_000, 1024, 0), []),
    "20,000 nodes": ((400, 2**18, 49), []),
    "50,000 nodes": ((100, 1024, 499), []),
    "500,000 nodes": ((1000, 1024, 499), []),
    "one 0.8 GB tensor": ((1, 2 * 10**8, 0), []),
    "one 8 GB tensor": ((1, 2 * 10**9, 0), []),
    "100 shards": ((100, 2**18, 0), ["--max-shard-size", "600kB"]),
    "1,000 shards": ((1000, 2**18, 0), ["--max-shard-size", "600kB"]),
}


def growth(scratch):
    folder, out = scratch / "chain", scratch / "out"
    print("\n| To FP16, with 256 descriptors | Seconds | Peak MiB |\n|---|--:|--:|")
    for name, (shape, flags) in GROWTH.items():
        run(sys.executable, __file__, "make_chain", folder, *shape)
        os.sync()
        seconds, peak, _ = run(
            *COMMAND, folder / "model.onnx", out, "-q", "--dtype", "fp16", *flags
        )
        print(f"| {name} | {seconds:.1f} | {peak:.0f} |", flush=True)
        shutil.rmtree(folder)
        shutil.rmtree(out)


def main():
    parts = {"8b": full_8b, "70b": sparse_70b, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("parts", nargs="*")
    args = parser.parse_args()
    for name in args.parts or parts:
        if shutil.disk_usage(args.scratch).free < {"8b": 65e9, "growth": 13e9}.get(name, 0):
            parser.error(f"{args.scratch} has too little room for {name}")
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    helpers = {"stream": stream, "make_chain": make_chain}
    helpers[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] and sys.argv[1] in helpers else main()
