#!/usr/bin/env python3
"""Time convert-large beside its peers: `conversion.py SCRATCH_FOLDER [SCENARIO...]` (Linux).

Every contestant is a whole process, timed until its output is synced. They take turns, and the
table shows medians. The scratch folder needs 20 GB, and is emptied afterwards. It needs the
`checkpoint` extra, and the peers.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
SCRIPTS = Path(__file__).parents[1]
PACKAGE = [SCRIPTS.parent / "convert_large" / part for part in ("", "pipeline", "stages")]
OURS = "convert-large"
COMMAND = str(Path(sys.executable).with_name(OURS))


def ours(*flags):
    return lambda model, out: [COMMAND, model, out, *flags]


def peer(name):
    return lambda model, out: [sys.executable, SCRIPTS / "benchmarks/peers.py", name, model, out]


def python(code):
    return lambda model, out: [sys.executable, "-c", f"import sys\n{code}", model, out]


def inspect(html=False):
    return lambda model, out: [COMMAND, "inspect", model, *["--html", out / "page.html"] * html]


def batch(model, out):
    return [COMMAND, "batch", model.parent, out]


def cp(model, out):
    return ["cp", "-r", "--reflink=never", model.parent, out]


def interfaces(stage, source="Loader", before="", **options):
    """The same job through the command, `convert()` and a hand-built pipeline."""
    path = (lambda model: model.parent) if source == "Checkpoint" else (lambda model: model)
    ways = {
        OURS: ours(*(f"--{name}={value}" for name, value in options.items())),
        "convert()": python(
            f"import convert_large as c\nc.convert_sync(*sys.argv[1:], **{options})"
        ),
        "Pipeline": python(
            "import asyncio, convert_large as c, convert_large.stages as s\n"
            f"source = s.{source}(sys.argv[1])\n{before}\n"
            f"stages = source, s.{stage}, s.Split(), s.Writer(sys.argv[2])\n"
            "asyncio.run(c.pipeline.Pipeline(*stages).run())"
        ),
    }
    return {name: lambda m, out, way=way: way(path(m), out) for name, way in ways.items()}


CALIBRATED = interfaces(
    "Quantize(calibration=found.weights)",
    before="found = asyncio.run(c.calibrate_weights(source, s.Quantize(), 'auto', sys.argv[2]))",
    dtype="int4",
    calibrate="auto",
)
MODELS = {
    "4gb": ["--size", "1b", "--layers", "8"],
    "inline": ["--size", "tiny", "--layers", "400", "--layout", "inline"],
    "files": ["--size", "1b", "--layers", "8", "--layout", "per-tensor"],
    "200 models": ["--size", "tiny", "--layers", "1", "--layout", "inline"],
    "100mb": ["--size", "tiny", "--layers", "34", "--layout", "inline"],
}


@dataclass(frozen=True)
class Scenario:
    model: str
    contestants: dict
    cold: bool = True


FAST_PEERS = {"cp": cp, "onnx-ir": peer("onnx_ir")}
CLIP, FP16 = interfaces("Clip()"), interfaces("Cast()", dtype="fp16")
INT4 = interfaces("Quantize()", dtype="int4")
SCENARIOS = {
    "main": Scenario(
        "4gb",
        {
            **CLIP,
            "bare direct copy": peer("direct_copy"),
            **FAST_PEERS,
            "load all": peer("load_all"),
        },
    ),
    "fp16": Scenario(
        "4gb", {**FP16, "onnx-ir": peer("onnx_ir_cast"), "onnxruntime": peer("ort_float16")}
    ),
    "int4": Scenario("4gb", {**INT4, "onnxruntime": peer("ort_int4")}),
    "small": Scenario("100mb", {**CLIP, "load + save": peer("load_save")}),
    "small-fp16": Scenario("100mb", {**FP16, "onnxruntime": peer("ort_float16")}),
    "small-int4": Scenario("100mb", {**INT4, "onnxruntime": peer("ort_int4")}),
    "small-calibrated": Scenario("100mb", CALIBRATED),
    "checkpoint": Scenario("checkpoint", interfaces("Cast()", "Checkpoint", dtype="fp16")),
    "warm": Scenario("4gb", {OURS: ours(), **FAST_PEERS}, cold=False),
    "buffered": Scenario("4gb", {OURS: ours("--no-direct-io"), **FAST_PEERS}),
    "inline": Scenario("inline", {OURS: ours(), **FAST_PEERS, "load + save": peer("load_save")}),
    "files": Scenario("files", {OURS: ours(), **FAST_PEERS}),
    "batch": Scenario("200 models", {OURS: batch, "load + save": peer("load_save_each")}),
    "from-bf16": Scenario("bf16", {OURS: ours("--dtype", "fp16"), "onnx-ir": peer("onnx_ir_cast")}),
    "reading": Scenario(
        "4gb", {OURS: ours(), "inspect": inspect(), "inspect --html": inspect(html=True)}
    ),
}


def set_cache(folder, *, cold):
    for path in folder.iterdir():
        with path.open("rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(2**20):
                pass


def measure(command, out):
    """Return the seconds until the output is on disk, and the peak RSS in MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"failed: {command}")
    out.mkdir(exist_ok=True)
    for path in (out, *out.rglob("*")):
        fd = os.open(path, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def make(model, scratch):
    if (folder := scratch / model).exists():
        return folder
    if model == "checkpoint":
        maker = [sys.executable, SCRIPTS / "models/make_checkpoint.py", folder, "--size", "1b"]
        subprocess.run(maker, check=True)
    elif model == "bf16":
        convert = ours("--dtype", model, "--quiet")(make("4gb", scratch) / "model.onnx", folder)
        subprocess.run(convert, check=True)
    else:
        subprocess.run(
            [sys.executable, SCRIPTS / "models/make_llama.py", folder, *MODELS[model]], check=True
        )
    for index in range(199 if model == "200 models" else 0):
        shutil.copyfile(folder / "model.onnx", folder / f"copy{index}.onnx")
    return folder


def run(name, scenario, folder, out, rounds):
    results = {contestant: [] for contestant in scenario.contestants}
    for _ in range(rounds):
        for contestant, command in scenario.contestants.items():
            os.sync()
            set_cache(folder, cold=scenario.cold)
            results[contestant].append(measure(command(folder / "model.onnx", out), out))
            shutil.rmtree(out)
    size = sum(path.stat().st_size for path in folder.iterdir())
    print(f"\n{name}: {size / 1e9:.2f} GB, {'cold' if scenario.cold else 'warm'} input\n")
    print("| Method | Seconds | Range | Time over ours | Peak MiB |\n|---|--:|--:|--:|--:|")
    baseline = statistics.median(seconds for seconds, _ in results[OURS])
    for contestant, runs in results.items():
        times, peaks = zip(*runs, strict=True)
        median = statistics.median(times)
        print(
            f"| {contestant} | {median:.2f} | {min(times):.2f} to {max(times):.2f} "
            f"| {median / baseline:.2f} | {max(peaks):.0f} |",
            flush=True,
        )


def comparing(folder, scratch):
    """Beside the least that any comparison takes: a default session for each of the two models."""
    half, inputs = scratch / f"{folder.name}-fp16/model.onnx", folder / "inputs.npz"
    subprocess.run(ours("--dtype", "fp16", "-q")(folder / "model.onnx", half), check=True)
    both = python(
        "import numpy, onnxruntime\n"
        f"for model in (sys.argv[1], {str(half)!r}):\n"
        f"    onnxruntime.InferenceSession(model).run(None, dict(numpy.load({str(inputs)!r})))"
    )
    compare = [COMMAND, "compare", "--inputs", inputs]
    return Scenario("", {OURS: lambda model, out: [*compare, model, half], "two sessions": both})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="a folder on the disk to measure")
    parser.add_argument("scenarios", nargs="*", help=f"by default all: {', '.join(SCENARIOS)}")
    parser.add_argument("--model", type=Path, action="append", default=[], help="your own folder")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    if shutil.disk_usage(args.scratch).free < 20e9:
        parser.error(f"{args.scratch} has less than 20 GB free")
    # pip compiles what it installs; an editable install may not have been.
    subprocess.run([sys.executable, "-m", "compileall", "-q", *PACKAGE], check=True)
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        out = Path(scratch, "out")
        for folder in args.model:
            peers = {"onnx-ir": peer("onnx_ir"), "load + save": peer("load_save")}
            run(folder.name, Scenario("", {OURS: ours(), **peers}), folder, out, args.rounds)
            peers = {"onnx-ir": peer("onnx_ir_cast"), "onnxruntime": peer("ort_float16")}
            half = Scenario("", {OURS: ours("--dtype", "fp16"), **peers})
            run(f"{folder.name} to fp16", half, folder, out, args.rounds)
            integers = Scenario("", {OURS: INT4[OURS], "onnxruntime": peer("ort_int4")})
            run(f"{folder.name} to int4", integers, folder, out, args.rounds)
            if (folder / "inputs.npz").exists():
                run(
                    f"{folder.name}, compared",
                    comparing(folder, Path(scratch)),
                    folder,
                    out,
                    args.rounds,
                )
        for name in args.scenarios or ([] if args.model else SCENARIOS):
            run(name, SCENARIOS[name], make(SCENARIOS[name].model, Path(scratch)), out, args.rounds)


if __name__ == "__main__":
    main()
