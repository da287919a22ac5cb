"""What format version 1 left on disks and in buckets. `v1/` was written by c9a69bf: never edit it.

`job` made each folder but `int4`, which is from `convert(source, dtype="int4")`. It was stopped at
the tensor w2 for `unfinished` and `receipts`, and before its last rename for `in_commit`.
"""

import json
import os
import shutil
from pathlib import Path

import onnx
import pytest

from convert_large import verify
from convert_large.pipeline import Map, Pipeline
from convert_large.stages import Clip, Loader, Split, Writer
from tests.models import contents

V1 = Path(__file__).with_name("v1")
MODEL = {name: data for name, data in contents(V1 / "finished").items() if ".onnx" in name}


def job(out):
    loader = Loader(onnx.load(V1 / "source.onnx"))
    loader.identity = "released"

    def gate(chunk):
        pass

    stages = Map(gate, identity=1), Clip(everything=True), Split(4096)
    return Pipeline(loader, *stages, Writer(out)).run()


def assert_whole(report):
    found = [(f.tensor, f.action, f.count, f.largest) for f in report.changed]
    weights = [(name, "clipped", 2, -2e5) for name in ("w0", "w2")]
    assert found == [("floor", "clipped", 1, -1e9), *weights]


@pytest.mark.parametrize("name", ["finished", "int4"])
async def test_finished_output_verifies_and_its_damage_is_found(name, out):
    shutil.copytree(V1 / name, out)
    (model,) = (result := await verify(out)).models
    assert result.ok
    model.write_bytes(model.read_bytes()[:-1] + b"?")
    assert not (await verify(out)).ok


async def test_finished_output_is_up_to_date(out):
    shutil.copytree(V1 / "finished", out)
    report = await job(out)
    assert report.effort.up_to_date
    assert_whole(report)


@pytest.mark.parametrize(("name", "shards"), [("unfinished", 2), ("in_commit", 3)])
async def test_journal_resumes(name, shards, out):
    shutil.copytree(V1 / name, out)
    last_line = (out / ".model.partial/journal").read_bytes().splitlines()[-1]
    for file in json.loads(last_line[17:])["commit"]:  # Git keeps no times.
        os.utime(next(out.rglob(file["name"])), ns=(file["modified"],) * 2)
    report = await job(out)
    assert report.effort.bytes_resumed == shards * 4096
    assert_whole(report)
    assert MODEL.items() <= contents(out).items()
    assert (await verify(out)).ok


@pytest.mark.filterwarnings("ignore")
async def test_receipts_resume(s3):
    s3.mkdir("released")
    s3.pipe({f"released/{name}": data for name, data in contents(V1 / "receipts").items()})
    report = await job("s3://released")
    assert report.effort.bytes_resumed == 2 * 4096
    assert_whole(report)
    assert {name: s3.cat_file(f"released/{name}") for name in MODEL} == MODEL
    assert (await verify("s3://released")).ok
