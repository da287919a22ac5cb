"""Turn a text file into a batch of tokens."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable

import numpy as np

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


def tokenizer_beside(models: Iterable[Location]) -> Location:
    """transformers.js keeps its models a folder below the tokenizer."""
    for folder in (folder for model in models for folder in (model.parent, model.parent / "..")):
        if is_file(folder / _FILE_NAME):
            return folder / _FILE_NAME
    raise SettingsError(
        f"text needs a {_FILE_NAME} beside the model. Or name one with `tokenizer`."
    )


def decoded(content: bytes, name: object) -> str:
    if (text := as_text(content)) is None:
        raise SettingsError(
            f"{name} is neither UTF-8 text nor an .npz file. Save text as UTF-8, and arrays with "
            "numpy.savez(path, input_name=array, ...)."
        )
    return text


def tokens_of(text: str, tokenizer: Location, graph: TypedGraph) -> dict[str, Array]:
    """Cut the text's beginning into rows of one length, each with the special tokens."""
    if (info := token_input(graph)) is None or len(sizes := sizes_of(info)) not in (0, 2):
        raise SettingsError("this model takes no tokens, so `inputs` must be an .npz file.")
    encode = _encoder(tokenizer / _FILE_NAME if is_folder(tokenizer) else tokenizer)
    text = text.strip()[:_MOST_CHARACTERS]
    ids, framed = encode(text, False), encode(text, True)
    extra = len(framed) - len(ids)
    start = next((i for i in range(extra) if framed[i : i + len(ids)] == ids), extra)
    rows, length = sizes or (0, 0)
    if length:
        rows = rows or min(len(ids) // max(length - extra, 1), _ROWS) or 1
    else:
        rows = rows or min(-(-len(ids) // (_LENGTH - extra)), _ROWS) or 1
        length = max(min(len(ids) // rows + extra, _LENGTH), extra + 2)
    if len(ids) < (needed := rows * (step := max(length - extra, 1))):
        raise SettingsError(f"the text has {len(ids)} tokens, but this model needs {needed}.")
    before, after = framed[:start], framed[start + len(ids) :]
    return {
        info.name: np.array([before + ids[i : i + step] + after for i in range(0, needed, step)])
    }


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
