"""Have a checkpoint's graph built, or take it from the user's cache."""

from __future__ import annotations

import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from convert_large.pipeline import OutputError, SettingsError, StageError
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.storage.access import Access
from convert_large.pipeline.storage.checksums import hash_piece
from convert_large.pipeline.storage.folders import replace_file
from convert_large.stages.loader.checkpoint.architectures import refusal

_BUILDER = Path(__file__).with_name("builder")
_LIBRARIES = ("mobius-onnx", "transformers", "onnxscript", "onnx-ir", "torch")
_FILES = ("graph.onnx", "constants", "answer.json")
_MOST_KEPT = 32
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Built(NamedTuple):
    graph: bytes
    constants: bytes
    answer: dict[str, Any]


def built(request: dict[str, Any], source: object) -> Built:
    """The request holds all that the graph depends on: the config, and the tensors' shapes."""
    content = json.dumps(request).encode()
    code = b"".join(path.read_bytes() for path in sorted(_BUILDER.glob("*.py")))
    key = hash_piece(content + code + repr(_versions()).encode())
    path = platformdirs.user_cache_path("convert-large") / f"graph-{key}.zip"
    with (
        suppress(OSError, zipfile.BadZipFile, KeyError, EOFError),
        zipfile.ZipFile(path) as archive,
    ):
        graph, constants, answer = map(archive.read, _FILES)  # Each is checked against its CRC.
        return Built(graph, constants, json.loads(answer))
    graph, constants, answer = files = build(content, source)
    with suppress(OSError, OutputError):  # With nowhere to keep it, each run builds it.
        _keep(path, files)
    return Built(graph, constants, json.loads(answer))


def build(request: bytes, source: object) -> list[bytes]:
    with (
        os_errors_as(OutputError, "build a graph in", tempfile.gettempdir()),
        tempfile.TemporaryDirectory() as name,
    ):
        (folder := Path(name)).joinpath("request.json").write_bytes(request)
        failure = run_builder(folder)
        if not (folder / _FILES[-1]).exists():
            raise StageError(f"the process that builds the graph failed: {failure}")
        if why := json.loads((folder / _FILES[-1]).read_bytes()).get("refusal"):
            raise refusal(source, why)
        return [(folder / file).read_bytes() for file in _FILES]


def run_builder(folder: Path) -> str:
    """Return its last words. With -P, it imports no module from the user's folders."""
    command = [sys.executable, "-P", str(_BUILDER / "build.py"), str(folder)]
    result = subprocess.run(command, capture_output=True, env=os.environ | _OFFLINE, check=False)
    words = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"it was stopped by signal {-result.returncode}." if result.returncode < 0 else words


def _versions() -> list[str]:
    try:
        return list(map(metadata.version, _LIBRARIES))
    except metadata.PackageNotFoundError as error:
        raise SettingsError(
            f"a checkpoint needs {error.name}. Install convert-large with its `checkpoint` extra."
        ) from None


def _keep(path: Path, files: list[bytes]) -> None:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in zip(_FILES, files, strict=True):
            archive.writestr(name, data)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    replace_file(path, content.getvalue(), Access(0o700))
    for old in sorted(path.parent.glob("graph-*.zip"), key=os.path.getmtime)[:-_MOST_KEPT]:
        old.unlink()
