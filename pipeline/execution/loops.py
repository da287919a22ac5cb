"""Loop, Scan and SequenceMap. With no iterations, the scanned outputs are left out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Body = Callable[..., list[Any]]


def loop(body: Body, inputs: list[Any]) -> list[Any]:
    count, condition, *state = inputs
    scanned: list[list[Any]] = []
    going = np.array(True) if condition is None else condition
    while (count is None or len(scanned) < count.item()) and (condition is None or going.item()):
        going, *results = body(np.array(len(scanned), np.int64), going, *state)
        state, rest = results[: len(state)], results[len(state) :]
        scanned.append(rest)
    return [*state, *map(np.stack, zip(*scanned, strict=True))]


def scan(
    body: Body,
    inputs: list[Any],
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Any]:
    state, scanned = inputs[:-num_scan_inputs], []
    sequences = [
        np.moveaxis(array, _at(scan_input_axes, i), 0)[
            :: -1 if _at(scan_input_directions, i) else 1
        ]
        for i, array in enumerate(inputs[-num_scan_inputs:])
    ]
    for items in zip(*sequences, strict=True):
        results = body(*state, *map(np.array, items))
        state, rest = results[: len(state)], results[len(state) :]
        scanned.append(rest)
    return state + [
        np.stack(items[:: -1 if _at(scan_output_directions, i) else 1], _at(scan_output_axes, i))
        for i, items in enumerate(zip(*scanned, strict=True))
    ]


def sequence_map(body: Body, inputs: list[Any]) -> list[Any]:
    results = [
        body(*(value[index] if isinstance(value, list) else value for value in inputs))
        for index in range(len(inputs[0]))
    ]
    return list(map(list, zip(*results, strict=True)))


def _at(settings: Sequence[int], index: int) -> int:
    return settings[index] if settings else 0


LOOPS: dict[str, Callable[..., list[Any]]] = {
    "Loop": loop,
    "Scan": scan,
    "SequenceMap": sequence_map,
}
