"""The batches that calibration runs: from arrays, from text, or from our own text alone."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources

import numpy as np
from onnx import ValueInfoProto

from convert_large.pipeline.errors import SettingsError
from convert_large.pipeline.execution.inputs import (
    Inputs,
    arrays_or_text,
    digest_of,
    feeds_for,
    required,
    sizes_of,
)
from convert_large.pipeline.execution.made_up import completed, index_limit, token_input
from convert_large.pipeline.execution.text import Framing, decoded, token_shape
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.storage import Location

AUTO = "auto"
TOKENS_AT_ONCE, _VALUES_AT_ONCE = 1024, 2**20
_MOST_TOKENS, _EXCERPTS, _EXCERPT = 16384, 64, 2000
_RANDOM_ROWS, _RANDOM_LENGTH = 16, 64
_BATCH_AXIS = re.compile(r"batch|^[nb]$", re.I)


@dataclass(frozen=True)
class Samples:
    batches: list[dict[str, Array]]
    digest: str
    is_random: bool
    """Random tokens show how large each feature is, but not how features vary together."""
    examples: float
    """How many the user's arrays hold. Tokens that we add are taken to leave nothing unseen."""


def samples_for(
    graph: TypedGraph, inputs: Inputs, tokenizer: Location | None, beside: Location | None
) -> Samples:
    """`tokenizer` is the one that the user named, and `beside` the one at the model."""
    is_auto = isinstance(inputs, str) and inputs == AUTO
    given = b"" if is_auto else arrays_or_text(inputs)
    is_random, examples = is_auto and not (tokenizer or beside), math.inf
    if is_random:
        given = _random_tokens(graph)
    elif isinstance(given, bytes):
        text = decoded(given, inputs).strip()
        if not text and not is_auto:
            raise SettingsError(
                f"{inputs} is empty. With no text of your own, pass `calibrate='auto'`."
            )
        given = _tokens(text, Framing(tokenizer or beside, graph))
    elif tokenizer:
        raise SettingsError("`tokenizer` has no use with arrays, only with text or 'auto'.")
    else:
        largest = max(map(np.atleast_1d, given.values()), key=np.size, default=())
        examples = max(len(largest), 1)
    batches = [feeds_for(graph, completed(graph, part)) for part in _split(graph, given)]
    return Samples(batches, digest_of(given), is_random, examples)


def _tokens(text: str, framing: Framing) -> dict[str, Array]:
    """Ours follows the user's, so that a narrow or a short text leaves nothing unseen."""
    step = max(len(text) // _EXCERPTS, _EXCERPT)
    parts = [framing.encode(text[i : i + _EXCERPT]) for i in range(0, len(text), step)]
    share = _MOST_TOKENS / max(sum(map(len, parts)), _MOST_TOKENS)
    ids = [token for part in parts for token in part[: round(len(part) * share)]]
    ids += framing.encode(resources.files(__package__).joinpath("varied.txt").read_text("utf-8"))
    return {framing.name: framing.rows(ids, len(ids))}


def _random_tokens(graph: TypedGraph) -> dict[str, Array]:
    info, (rows, length) = token_shape(graph)
    shape = _RANDOM_ROWS + -_RANDOM_ROWS % (rows or 1), length or _RANDOM_LENGTH
    # Unlike a Generator's, this stream stays the same in every release of numpy.
    return {
        info.name: np.random.RandomState(0).randint(0, index_limit(graph, info), shape, np.int64)
    }


def _split(graph: TypedGraph, arrays: Mapping[str, Array]) -> list[Mapping[str, Array]]:
    """Cut the arrays along their first axis, if that is surely the batch's."""
    infos = [info for info in required(graph) if info.name in arrays]
    counts = {np.shape(arrays[info.name])[:1] for info in infos}
    fixed = {size for info in infos for size in sizes_of(info)[:1]}
    if len(counts) != 1 or len(fixed) > 1 or not (count := sum(counts.pop())):
        return [arrays]
    if any(fixed):
        step = count if count % (step := fixed.pop()) else step
    elif (tokens := token_input(graph)) and np.ndim(arrays.get(tokens.name, 0)) > 1:
        step = TOKENS_AT_ONCE // max(arrays[tokens.name].shape[1], 1)
    elif all(map(_is_batched, infos)):
        step = _VALUES_AT_ONCE * count // max(sum(arrays[info.name].size for info in infos), 1)
    else:
        step = count
    step = max(step, 1)
    return [{i.name: arrays[i.name][at : at + step] for i in infos} for at in range(0, count, step)]


def _is_batched(info: ValueInfoProto) -> bool:
    first, *rest = [dim.dim_param for dim in info.type.tensor_type.shape.dim] or [""]
    return bool(_BATCH_AXIS.search(first)) and first not in rest
