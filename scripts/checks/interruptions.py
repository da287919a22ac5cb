#!/usr/bin/env python3
"""Interrupt real conversions at seeded points, and check that each resumes to the same bytes.

interruptions.py SCRATCH_FOLDER --count 240     # kills, signals, full disks and I/O errors
interruptions.py SCRATCH_FOLDER --commit-steps  # a kill before each step of the commit
"""

import argparse
import errno
import hashlib
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

DISK_CALLS = ("write", "pwritev", "preadv", "fsync", "ftruncate", "replace", "unlink", "rmdir")
FAULTS = ("SIGKILL", "SIGTERM", "SIGINT", "ENOSPC", "EIO", "timed SIGKILL")
NEW_FLAGS = ["--max-shard-size", "12MB", "--json"]
OLD_FLAGS = ["--max-shard-size", "4MB", "--no-clip", "--json"]


def victim(fault, step, seed, in_commit, *arguments):
    """Run the command line with a fault at one of its disk calls, and with short writes."""
    from convert_large.cli import main
    from convert_large.stages.writer import local

    local.CHECKPOINT_SECONDS = 0.002
    calls, chance = itertools.count(), random.Random(seed)
    counting = [in_commit == "False"]
    commit = local.LocalDestination.commit

    def counted_commit(*args):
        counting[0] = True
        commit(*args)

    def patch(name, real):
        def call(*args, **kwargs):
            if counting[0] and next(calls) == int(step):
                if fault.startswith("E"):
                    raise OSError(getattr(errno, fault), os.strerror(getattr(errno, fault)))
                os.kill(os.getpid(), getattr(signal, fault))
            if name in ("write", "pwritev") and in_commit == "False" and chance.random() < 0.2:
                data = args[1] if name == "write" else args[1][0]
                part = data[: chance.choice([4096, chance.randint(1, len(data))])]
                args = (args[0], part if name == "write" else [part], *args[2:])
            return real(*args, **kwargs)

        setattr(os, name, call)

    local.LocalDestination.commit = counted_commit
    for name in DISK_CALLS:
        if hasattr(os, name):
            patch(name, getattr(os, name))
    sys.argv[1:] = arguments
    main()


def make_model(path, scale):
    """Write a model with one tensor of several chunks, and many smaller ones."""
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    generator = np.random.default_rng(0)
    sizes = [100, 9_000_000 // scale, *generator.integers(200, 900_000, 12)]
    weights = [
        numpy_helper.from_array(generator.standard_normal(size, np.float32) * 2e4, f"w{i}")
        for i, size in enumerate(sizes)
    ]
    join = helper.make_node("Concat", [weight.name for weight in weights], ["y"], axis=0)
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n"])
    model = helper.make_model(helper.make_graph([join], "main", [], [output], weights))
    onnx.save(model, path, save_as_external_data=True, location="weights")


def digests(folder):
    files = (path for path in folder.iterdir() if path.is_file())
    return {path.name: hashlib.sha1(path.read_bytes()).digest() for path in files}


class Trials:
    def __init__(self, scratch, scale):
        self.source, self.out, self.old = scratch / "model.onnx", scratch / "out", scratch / "old"
        make_model(self.source, scale)
        self.finish(OLD_FLAGS)
        self.old_files = digests(self.out.rename(self.old))
        self.report, _ = self.finish(NEW_FLAGS)
        self.new_files = digests(self.out)
        self.resumed = 0

    def finish(self, flags):
        command = [sys.executable, "-m", "convert_large", self.source, self.out, *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        expect(result.returncode == 0, f"the last run failed: {result.stderr}")
        report = json.loads(result.stdout)
        del report["notices"]
        return report, report.pop("effort")

    def reset(self, overwrite):
        shutil.rmtree(self.out)
        if overwrite:
            shutil.copytree(self.old, self.out)
        return [*NEW_FLAGS, *["--overwrite"] * overwrite]

    def interrupt(self, flags, fault, step, seed=0, in_commit=False):
        """Return whether the fault stopped the run."""
        timed = fault.startswith("timed")
        plan = [fault, -1 if timed else step, seed, in_commit]
        command = [sys.executable, __file__, "victim", *plan, self.source, self.out, *flags]
        process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        if timed:
            while process.poll() is None and not (self.out / ".model.partial").exists():
                time.sleep(0.001)
            time.sleep(step / 1000)
            process.kill()
        _, errors = process.communicate(timeout=60)
        expect("Traceback" not in errors, f"{plan} gave {errors}")
        if (self.out / "model.onnx").exists():
            present = digests(self.out).items()
            whole = any(files.items() <= present for files in (self.old_files, self.new_files))
            expect(whole, f"{plan} left a graph without its own shards")
        return process.returncode != 0

    def check_resumes(self, flags):
        report, effort = self.finish(flags)
        self.resumed += effort["bytes_resumed"] > 0
        expect(digests(self.out) == self.new_files, "the resumed bytes differ")
        expect(set(os.listdir(self.out)) == set(self.new_files), "something was left behind")
        expect(report == self.report, "the resumed report differs")


def expect(condition, failure):
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


def random_faults(trials, count, seed):
    chance, landed = random.Random(seed), Counter()
    faults = itertools.cycle(FAULTS)
    while landed.total() < count:
        flags = trials.reset(overwrite=chance.random() < 0.5) + chance.choice(
            [[], ["--no-direct-io"]]
        )
        for _ in range(chance.randint(1, 3)):
            fault = next(faults)
            landed[fault] += trials.interrupt(flags, fault, chance.randrange(75), chance.random())
        trials.check_resumes(flags)
    return landed


def commit_steps(trials):
    steps, stopped = 0, True
    while stopped:
        flags = trials.reset(overwrite=True)
        steps += (stopped := trials.interrupt(flags, "SIGKILL", steps, in_commit=True))
        trials.check_resumes(flags)
    return Counter({"SIGKILL in the commit": steps})


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("scratch", type=Path, help="a folder on the disk to test")
    parser.add_argument("--count", type=int, default=240)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--commit-steps", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        trials = Trials(Path(scratch), scale=100 if args.commit_steps else 1)
        landed = (
            commit_steps(trials)
            if args.commit_steps
            else random_faults(trials, args.count, args.seed)
        )
    print(f"{landed.total()} interruptions, no byte lost or wrong: {dict(landed)}")
    print(f"{trials.resumed} of the closing runs built on earlier work")


if __name__ == "__main__":
    victim(*sys.argv[2:]) if sys.argv[1:2] == ["victim"] else main()
