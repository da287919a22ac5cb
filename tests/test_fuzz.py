"""Damaged input to each of our parsers gets a result or a clean error. Past a limit, quickly.

FUZZ_ROUNDS sets how long it goes on.
"""

import io
import json
import os
import random
import sys
from contextlib import suppress

import onnx
import pytest

from convert_large import ConversionError, convert_sync, inspect_sync, verify_sync
from convert_large.jobs.batch.lists import read_list
from convert_large.pipeline.numbers.sizes import parse_size
from convert_large.pipeline.storage import checksums
from convert_large.stages.writer import journal
from tests import processes
from tests.cases import write_case
from tests.cases.building import field, varint
from tests.models import layered
from tests.pipeline.graph.test_targets import LIMITS, network

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100))
ODD_VALUES = [None, True, -1, 0, 2**70, 1e308, 1.5, "", "../x", "\0", "\ud800", [], [[]], {}, [1]]


def mutated(data, chance, positions=None):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = max(chance.choice(positions or range(len(data))) - chance.randrange(4), 0)
        data[at] = chance.choice([chance.randrange(256), chance.randrange(8), data[at] ^ 1])
    return bytes(data)


def with_odd_value(document, chance):
    """Return a JSON document with one value, at any depth, replaced."""
    if not isinstance(document, dict | list) or not document or chance.random() < 0.1:
        return chance.choice(ODD_VALUES)
    copy = document.copy()
    key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = with_odd_value(copy[key], chance)
    return copy


@pytest.mark.parametrize(
    "name",
    [
        "loop_with_nested_if",
        "function_attributes",
        "sparse_external",
        "attention_mask",
        "quantized_weights",
    ],
)
def test_models(name, tmp_path, out):
    source, chance, refused = write_case(tmp_path, name), random.Random(name), 0
    original = source.read_bytes()
    # Aim at the structure, which is whatever does not look like float data.
    structure = [i for i in range(len(original)) if max(original[i : i + 12]) < 0x80]
    jobs = [{}, {"dtype": "fp16"}, {"dtype": "int4", "target": "onnx", "drop_qdq": True}, None]
    for index in range(ROUNDS):
        source.write_bytes(mutated(original, chance, structure))
        try:
            if (job := jobs[index % len(jobs)]) is None:
                inspect_sync(source)
            else:
                report = convert_sync(source, out, overwrite=True, keep="w", **job)
                onnx.load(report.model, load_external_data=False)
        except ConversionError:
            refused += 1
    assert 0 < refused < ROUNDS


def test_manifests(out):
    convert_sync(layered(layers=2, width=40), out)
    path, chance, damaged = out / "model.manifest.json", random.Random(0), 0
    original = path.read_bytes()
    for index in range(2 * ROUNDS):
        odd = json.dumps(with_odd_value(json.loads(original), chance)).encode()
        path.write_bytes(odd if index % 2 else mutated(original, chance))
        damaged += not verify_sync(out).ok
    assert damaged > ROUNDS / 2


def test_journals():
    records = [journal.ChunkRecord("a", 4096 * i, "00" * 8, []) for i in range(3)]
    original = journal.encode(journal.Line(1, "job", records, [journal.FinishedFile("a", 1, 2)]))
    chance, lines = random.Random(0), [json.loads(line[17:]) for line in original.splitlines()]
    for _ in range(20 * ROUNDS):
        torn = journal.decode(io.BytesIO(mutated(original, chance)), "journal")
        assert torn.chunks in ([], records)
        odd = json.dumps(with_odd_value(chance.choice(lines), chance)).encode()
        with suppress(ConversionError):
            journal.decode(
                io.BytesIO(b"%s %s" % (checksums.hash_piece(odd).encode(), odd)), "journal"
            )


def test_sizes_lists_and_targets(tmp_path, out):
    chance, path, accepted = random.Random(0), tmp_path / "file", 0
    for _ in range(20 * ROUNDS):
        text = "".join(chance.choices("0123456789._ -+eEkKmMGiIbB٣²İK", k=chance.randint(1, 6)))
        with suppress(ConversionError):
            accepted += parse_size(text, "size") >= 0
    for _ in range(ROUNDS):
        path.write_bytes(mutated(b'~/a.onnx\n"b c.onnx"\r\n# d\ns3://e/f\n' + b"x" * 300, chance))
        with suppress(ConversionError):
            accepted += bool(read_list(path))
        path.write_text(json.dumps(with_odd_value(LIMITS, chance)))
        with suppress(ConversionError):
            accepted += bool(convert_sync(network(), out, dtype="fp16", target=path, dry_run=True))
    assert accepted > ROUNDS


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize(("kind", "cause"), [("nodes", "3,000,000"), ("bytes", "1 GiB")])
def test_graph_past_a_limit_is_refused_under_a_memory_cap(kind, cause, tmp_path, out):
    import resource

    path = tmp_path / "m.onnx"
    if kind == "nodes":  # Parsed, these 40 MB would take over 3 GB.
        path.write_bytes(field(7, b"\x0a\x00" * 20_000_000))
    else:
        path.write_bytes(varint(6 << 3 | 2) + varint(2**30 + 1))
        os.truncate(path, path.stat().st_size + 2**30 + 1)
    result = processes.run(
        path, out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28))
    )
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
