"""The public names, and the rules of the layout that import-linter cannot see."""

import inspect
import re
from pathlib import Path

import convert_large
from convert_large import pipeline, stages
from convert_large.stages import pooling

ROOT = Path(__file__).parents[1]


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_public_names_stay():
    exported = {
        convert_large: """BatchItem BatchReport Comparison ConversionError Inspection ModelError
            Options OutputError Report SettingsError StageError Trace Verification calibrate
            calibrate_weights compare compare_sync
            convert convert_batch convert_batch_sync convert_sync inspect inspect_sync
            verify verify_sync""",
        pipeline: """Advanced BufferPool Chunk ConversionError Effort Ended Event Finding Loss Map
            ModelError Notice OutputError OutputFile Pipeline Plan Queued Report Run SettingsError
            Sink Source Span Stage StageError Started Tensor""",
        stages: "Cast Checkpoint Clip DropQDQ Loader Quantize Split Statistics WidenBF16 Writer",
    }
    for module, names in exported.items():
        assert set(module.__all__) == set(names.split())
        assert all(getattr(module, name) for name in module.__all__)
    assert {"AVERAGE", "MAX", "MIN", "SUM", "Kind", "Pooling", "lp", "pool"} <= public(pooling)


def test_every_member_of_a_stage_is_documented():
    manual = (ROOT / "docs/stages.md").read_text("utf-8")
    members = public(pipeline.Source) | public(pipeline.Sink)
    assert len(members) == 10
    assert [name for name in members if not re.search(rf"^\|[^|]*`{name}\b", manual, re.M)] == []


def test_keywords_are_typed():
    for function in (convert_large.convert, convert_large.convert_batch):
        assert inspect.signature(function).parameters["options"].annotation == "Unpack[Options]"


def test_only_storage_tells_paths_from_urls():
    files = [
        p for top in ("convert_large", "stages", "pipeline") for p in (ROOT / top).rglob("*.py")
    ]
    telling = {
        p.parent.name
        for p in files
        if re.search(r"isinstance\([^)]*\b(Path|Url)\b", p.read_text("utf-8"))
    }
    assert telling == {"storage"}
