"""The tokenizer and configs that make a converted checkpoint's folder ready to use."""

from __future__ import annotations

import json

from convert_large.jobs.folders.browser import MODELS, for_browser
from convert_large.jobs.folders.configs import (
    CONFIG,
    TEMPLATE,
    TOKENIZER_CONFIG,
    differ_only_in_counts,
    with_template,
)
from convert_large.jobs.folders.side_files import read_side_file
from convert_large.jobs.options import Options
from convert_large.pipeline import ModelError, OutputError, Plan, Stage
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.stage import Tuning
from convert_large.pipeline.storage import Location, checks, is_file
from convert_large.pipeline.storage.access import Access
from convert_large.pipeline.storage.boundary import Boundary
from convert_large.pipeline.storage.folders import replace_file
from convert_large.stages import Checkpoint, Loader

# By name, as a web server lists no folder.
_NAMES = f"""{CONFIG} generation_config.json tokenizer.json tokenizer_config.json tokenizer.model
    special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt spiece.model
    sentencepiece.bpe.model chat_template.jinja chat_template.json preprocessor_config.json
    LICENSE LICENSE.txt LICENSE.md NOTICE""".split()


_GENAI = "genai_config.json"


class SideFiles(Stage):
    """As a stage, it only refuses to replace other files, before any work is done."""

    _tuning = Tuning(edits_graph=False)
    identity = True

    def __init__(self, checkpoint: Loader, folder: Location, options: Options) -> None:
        assert isinstance(checkpoint, Checkpoint)
        self._checkpoint, self._home = checkpoint, checkpoint.folder
        self._for_browser, self._overwrite = for_browser(options), options["overwrite"]
        self._folder = folder.parent if self._for_browser and folder.name == MODELS else folder

    def plan(self, plan: Plan) -> None:
        self._missing()

    def add(self) -> None:
        for name, content in self._missing().items():
            target = self._folder / name
            with os_errors_as(OutputError, "write", target):
                access = Access.of([self._home / CONFIG, self._home / name, target])
                replace_file(target, content, access)

    def _missing(self) -> dict[str, bytes]:
        with os_errors_as(OutputError, "read", self._folder):
            files = {n: c for n, c in self._wanted().items() if not self._is_there(n, c)}
            checks.check_no_conflict([self._folder / n for n in files], overwrite=self._overwrite)
        return files

    def _wanted(self) -> dict[str, bytes]:
        home, files = self._home, dict[str, bytes]()
        boundary = Boundary(home, [home / CONFIG])
        with os_errors_as(ModelError, "read", home):
            for name in (name for name in _NAMES if is_file(home / name)):
                if home / name not in boundary:
                    raise ModelError(
                        f"{home / name} is a link out of its folder. Put the file there."
                    )
                files[name] = read_side_file(home / name)
        if self._for_browser:
            if TEMPLATE in files and TOKENIZER_CONFIG in files:
                files[TOKENIZER_CONFIG] = with_template(files[TOKENIZER_CONFIG], files[TEMPLATE])
            return files
        made = {n: c for n, c in self._checkpoint.runtime_files.items() if n in (*files, _GENAI)}
        return files | {name: (json.dumps(c, indent=2) + "\n").encode() for name, c in made.items()}

    def _is_there(self, name: str, content: bytes) -> bool:
        if not is_file(target := self._folder / name):
            return False
        if checks.identities([target]).keys() & checks.identities([self._home / name]).keys():
            return True  # The output lies in the checkpoint's own folder.
        if (present := read_side_file(target)) == content:
            return True
        if name == _GENAI:  # People tune its search and its providers.
            return not self._overwrite and _same_model(present, content)
        return name == CONFIG and differ_only_in_counts(present, content)


def _same_model(*configs: bytes) -> bool:
    try:
        first, second = (
            json.loads(config)["model"]["decoder"] | {"session_options": 0} for config in configs
        )
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
    return bool(first == second)
