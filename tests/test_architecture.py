"""Imports run one way, and no stage imports another."""

import re
from pathlib import Path

from convert_large import stages

ROOT = Path(__file__).parents[1]


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        text = path.read_text("utf-8")
        for module in re.findall(r"^\s*(?:from|import) (convert_large\S*)", text, re.MULTILINE):
            yield path.relative_to(ROOT), module.split(".")[1:]


def test_pipeline_imports_only_itself():
    assert {module[0] for _, module in imports("pipeline")} == {"pipeline"}


def test_stages_import_only_the_pipeline_and_what_they_share():
    homes = {getattr(stages, name).__module__.split(".")[2] for name in stages.__all__}
    for path, module in imports("stages"):
        assert module[0] in ("pipeline", "stages")
        if module[0] == "stages" and module[1:] and module[1] in homes:
            assert Path(path.parts[1]).stem in (module[1], "__init__"), path
