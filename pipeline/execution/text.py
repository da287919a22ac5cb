"""Turn a text file into a batch of tokens."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
from onnx import ValueInfoProto

from convert_large.pipeline.errors import SettingsError, os_errors_as
from convert_large.pipeline.execution.inputs import sizes_of
from convert_large.pipeline.execution.made_up import token_input
from convert_large.pipeline.graph.runtime import import_extra
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.sizes import MIB
from convert_large.pipeline.storage import Location, as_text, is_file, is_folder, read_small

_FILE_NAME = "tokenizer.json"
_ROWS, _LENGTH = 4, 256  # Their logits take 1 GB for the largest vocabularies.
_MOST_CHARACTERS = 100_000
_LIMITS = (
    ("tokenizer_config.json", "model_max_length"),
    ("config.json", "max_position_embeddings"),
    ("config.json", "n_positions"),
)


def tokenizer_beside(models: Iterable[Location]) -> Location | None:
    """transformers.js keeps its models a folder below the tokenizer."""
    folders = (folder for model in models for folder in (model.parent, model.parent / ".."))
    return next(filter(is_file, (folder / _FILE_NAME for folder in folders)), None)


def decoded(content: bytes, name: object) -> str:
    if (text := as_text(content)) is None:
        raise SettingsError(
            f"{name} is neither UTF-8 text nor an .npz file. Save text as UTF-8, and arrays with "
            "numpy.savez(path, input_name=array, ...)."
        )
    return text


def tokens_of(text: str, tokenizer: Location | None, graph: TypedGraph) -> dict[str, Array]:
    """Cut the text's beginning into one batch."""
    framing = Framing(tokenizer, graph)
    return {
        framing.name: framing.rows(framing.encode(text.strip()[:_MOST_CHARACTERS]), _ROWS)[
            : framing.batch or _ROWS
        ]
    }


def token_shape(graph: TypedGraph) -> tuple[ValueInfoProto, list[int]]:
    """Return the input that takes tokens, with its rows and their length, or 0 where open."""
    if (info := token_input(graph)) is None or len(sizes := sizes_of(info)) not in (0, 2):
        raise SettingsError("this model takes no tokens, so its inputs must be an .npz file.")
    return info, sizes or [0, 0]


class Framing:
    """Cuts tokens into rows that a model takes: of one length, each with the special tokens."""

    def __init__(self, tokenizer: Location | None, graph: TypedGraph) -> None:
        info, (self.batch, self._length) = token_shape(graph)
        if tokenizer is None:
            raise SettingsError(
                f"text needs a {_FILE_NAME} beside the model. Or name one with `tokenizer`."
            )
        path = tokenizer / _FILE_NAME if is_folder(tokenizer) else tokenizer
        self.name, self._encode = info.name, _encoder(path)
        self._longest = _longest_row(path.parent)
        ids, framed = self._encode("a", False), self._encode("a", True)
        extra = len(framed) - len(ids)
        start = next((i for i in range(extra) if framed[i : i + len(ids)] == ids), extra)
        self._before, self._after = framed[:start], framed[start + len(ids) :]

    def encode(self, text: str) -> list[int]:
        return self._encode(text, False)

    def rows(self, ids: list[int], most: int) -> Array:
        """Return up to `most` rows, or a whole number of batches where their size is fixed."""
        extra, batch = len(self._before) + len(self._after), self.batch or 1
        step = max((self._length or self._longest) - extra, 1)
        count = min(len(ids) // step if self._length else -(-len(ids) // step), most)
        count = max(count // batch, 1) * batch
        step = step if self._length else max(min(len(ids) // count, step), 2)
        if len(ids) < (needed := count * step):
            raise SettingsError(f"the text has {len(ids)} tokens, but this model needs {needed}.")
        starts = range(0, needed, step)
        return np.array([self._before + ids[i : i + step] + self._after for i in starts])


def _longest_row(folder: Location) -> int:
    """A model may have fewer positions, as CLIP's 77."""
    longest = _LENGTH
    for name, key in _LIMITS:
        with suppress(OSError, ValueError, LookupError, TypeError, OverflowError):
            longest = min(
                longest, max(int(json.loads(read_small(folder / name, 16 * MIB))[key]), 8)
            )
    return longest


def _encoder(path: Location) -> Callable[[str, bool], list[int]]:
    tokenizers = import_extra("tokenizers", "text")
    with os_errors_as(SettingsError, "read", path):
        content = read_small(path, 256 * MIB)
    try:
        # Many are saved with the padding and the truncation that their training had.
        settings = json.loads(content) | {"padding": None, "truncation": None}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0.
    except Exception as error:  # Before 1.0 it raises a bare Exception.
        raise SettingsError(f"{path} is not a Hugging Face {_FILE_NAME}: {error}") from None
    return lambda text, special: list(
        map(int, tokenizer.encode(text, add_special_tokens=special).ids)
    )
