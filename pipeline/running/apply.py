"""Apply one stage to one group: hand it its chunks, check its results, and move on."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from convert_large.pipeline.chunk import Chunk, assign
from convert_large.pipeline.errors import StageError
from convert_large.pipeline.numbers.sizes import KIB
from convert_large.pipeline.running.schedule import ChunkGroup, Schedule
from convert_large.pipeline.running.steps import Step
from convert_large.pipeline.running.threads import Threads, is_async
from convert_large.pipeline.stage import Phase
from convert_large.pipeline.tensor import Derivation, Tensor

T = TypeVar("T")
Children = Sequence[tuple[Tensor, Derivation]]

_LONGEST_TRIP = 0.05
_QUICK_COPY = 256 * KIB  # Copying this much takes less time than a trip to a thread.


async def apply(step: Step, group: ChunkGroup, schedule: Schedule, threads: Threads) -> list[Chunk]:
    """Run a stage's `process` on a group, and return the chunks that it saw."""

    def children(chunk: Chunk) -> Children:
        found = schedule.children.get(chunk.tensor, ())
        return found if found and found[0][1].stage == step.position else ()

    if step.phase is Phase.SOURCE:
        group.chunks = [
            group.allocate(*planned[:3]) for planned in group.ranges if not planned.is_joined
        ]
    wanted = [c for c in group.chunks if step.position in dict(c.tensor.treatments)]
    for chunk in wanted if step.edits_graph else ():
        computed = [child for child, how in children(chunk) if how.is_computed]
        chunk.outputs = tuple([group.allocate(t, *_range_in(t, chunk)) for t in computed])
    if wanted:
        await process(step, wanted, threads)
    if step.phase is Phase.SOURCE:
        for chunk in group.chunks:  # After the read, so that a thread pays for the page faults.
            if type(raw := chunk.tensor.origin) is bytes:
                chunk.data[:] = np.frombuffer(raw, np.uint8, chunk.nbytes, chunk.byte_start)
    if step.edits_graph:
        group.chunks = [new for c in group.chunks for new in _successors(c, children(c), group)]
    return wanted


async def process(step: Step, chunks: Sequence[Chunk], threads: Threads) -> None:
    if step.tuning.process_all:
        with step.noting(chunks[0].tensor if len(chunks) == 1 else None):
            await threads.run(step.tuning.process_all, chunks)
    elif is_async(step.stage.process):
        for chunk in chunks:
            with step.noting(chunk.tensor):
                given = await _off_loop_if_large(threads, chunk, _give, step, chunk)
                result = await step.stage.process(given)  # type: ignore[misc]
                await _off_loop_if_large(threads, chunk, _take, step, chunk, given, result)
    else:
        remaining = iter(chunks)
        while await threads.run(_process_some, step, remaining):
            pass


def _process_some(step: Step, chunks: Iterator[Chunk]) -> bool:
    """Take many small chunks per trip to a thread, but return often enough to be cancelled."""
    deadline = time.monotonic() + _LONGEST_TRIP
    for chunk in chunks:
        try:
            given = _give(step, chunk)
            _take(step, chunk, given, step.stage.process(given))
        except Exception as error:
            step.note(error, chunk.tensor)
            raise
        if time.monotonic() > deadline:
            return True
    return False


async def _off_loop_if_large(
    threads: Threads, chunk: Chunk, function: Callable[..., T], *args: object
) -> T:
    return await threads.run(function, *args) if chunk.nbytes > _QUICK_COPY else function(*args)


def _give(step: Step, chunk: Chunk) -> Chunk:
    if step.stage.borrows:
        if not step.tuning.reports_changes:
            chunk.copy_of = None
        return chunk
    given = chunk.copy()
    # Memory that is yet to be filled holds whatever passed through the buffer before.
    for blank in [given] if step.phase is Phase.SOURCE else given.outputs:
        blank.memory[:] = 0
    return given


def _take(step: Step, chunk: Chunk, given: Chunk, result: object) -> None:
    if chunk.findings:
        chunk.copy_of = None
    if result is None and given is chunk:
        return
    if inspect.iscoroutine(result):
        result.close()
        raise StageError(f"stage {step.name} returned a coroutine: define it with `async def`.")
    if step.phase is Phase.SINK:
        return
    if result is None and (chunk.outputs or step.phase is Phase.SOURCE):
        raise StageError(f"stage {step.name} returned no values for tensor {chunk.tensor.name!r}.")
    result = given if result is None else result
    result = result.values if isinstance(result, Chunk) else result
    targets = chunk.outputs or (chunk,)
    results = result if isinstance(result, tuple | list) and chunk.outputs else [result]
    if len(results) != len(targets):
        raise StageError(
            f"stage {step.name} must return {len(targets)} arrays for {chunk.tensor.name!r}."
        )
    for target, values in zip(targets, results, strict=True):
        assign(target, values)


def _range_in(child: Tensor, chunk: Chunk) -> tuple[int, int]:
    if child.part is None:
        return chunk.start, chunk.stop
    return child.position(chunk.start), child.position(chunk.stop)


def _successors(chunk: Chunk, children: Children, group: ChunkGroup) -> Iterator[Chunk]:
    """Yield the chunks of the tensors that the stage's plan put in this one's place."""
    if not children:
        yield chunk
    outputs, memory_is_free = iter(chunk.outputs), True
    for child, how in children:
        if how.is_computed:
            successor = next(outputs)
        elif memory_is_free:
            successor = Chunk(child, chunk.start, chunk.stop, chunk.memory, copy_of=chunk.copy_of)
            memory_is_free = False
        else:
            successor = group.allocate(child, chunk.start, chunk.stop)
            successor.data[:] = chunk.data
        if chunk.findings and not how.part_number:  # The parts of one tensor are reported as one.
            successor.findings[:0] = chunk.findings
        yield successor
