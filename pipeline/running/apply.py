"""Apply one stage to one batch: hand it its chunks, check its results, and move on."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from convert_large.pipeline.chunk import Chunk, assign
from convert_large.pipeline.errors import StageError
from convert_large.pipeline.numbers.sizes import KIB
from convert_large.pipeline.running.schedule import Batch, heir
from convert_large.pipeline.running.threads import Threads, is_async
from convert_large.pipeline.stage import Phase, Stage
from convert_large.pipeline.tensor import Tensor

T = TypeVar("T")

_LONGEST_TRIP = 0.05
_QUICK_COPY = 256 * KIB  # Copying this much takes less time than a trip to a thread.


async def apply(stage: Stage, batch: Batch, threads: Threads) -> list[Chunk]:
    """Run a stage's chunk half on a batch, and return the chunks that it saw."""
    if stage.phase is Phase.SOURCE:
        batch.chunks = [batch.allocate(*piece) for piece in batch.pieces]
    wanted = [c for c in batch.chunks if c.tensor.is_seen_by(stage)]
    for chunk in wanted:
        if _is_replaced_by(stage, chunk.tensor):
            computed = [child for child in chunk.tensor.children if child.is_computed]
            chunk.outputs = tuple(batch.allocate(t, *_range_in(t, chunk)) for t in computed)
    if wanted:
        await process(stage, wanted, threads)
    if stage.phase is Phase.SOURCE:
        _copy_held(batch)  # After the read, so that a thread pays for a new buffer's page faults.
    batch.chunks = [new for chunk in batch.chunks for new in _successors(stage, chunk, batch)]
    return wanted


async def process(stage: Stage, chunks: Sequence[Chunk], threads: Threads) -> None:
    if stage.overrides("process_batch"):
        with noting(stage, chunks[0].tensor if len(chunks) == 1 else None):
            await threads.run(stage.process_batch, chunks)
    elif is_async(stage.process):
        for chunk in chunks:
            with noting(stage, chunk.tensor):
                given = await _off_loop_if_large(threads, chunk, _give, stage, chunk)
                result = await stage.process(given)  # type: ignore[misc]
                await _off_loop_if_large(threads, chunk, _take, stage, chunk, given, result)
    else:
        await _process_plain(stage, chunks, threads)


async def _process_plain(stage: Stage, chunks: Sequence[Chunk], threads: Threads) -> None:
    """Take many small chunks per trip to a thread, but return often enough to be cancelled."""
    remaining = iter(chunks)

    def work() -> bool:
        deadline = time.monotonic() + _LONGEST_TRIP
        for chunk in remaining:
            with noting(stage, chunk.tensor):
                given = _give(stage, chunk)
                _take(stage, chunk, given, stage.process(given))
            if time.monotonic() > deadline:
                return True
        return False

    while await threads.run(work):
        pass


async def _off_loop_if_large(
    threads: Threads, chunk: Chunk, function: Callable[..., T], *args: object
) -> T:
    return await threads.run(function, *args) if chunk.nbytes > _QUICK_COPY else function(*args)


def _give(stage: Stage, chunk: Chunk) -> Chunk:
    if stage.borrows:
        return chunk
    given = chunk.copy()
    # Memory that is yet to be filled holds whatever passed through the buffer before.
    for blank in [given] if stage.phase is Phase.SOURCE else given.outputs:
        blank.memory[:] = 0
    return given


def _take(stage: Stage, chunk: Chunk, given: Chunk, result: object) -> None:
    if inspect.iscoroutine(result):
        result.close()
        raise StageError(f"stage {stage.name} returned a coroutine: define it with `async def`.")
    if stage.phase is Phase.SINK:
        return
    if isinstance(result, Chunk):
        result = result.values
    if result is None:
        if given is chunk:
            return
        if chunk.outputs or stage.phase is Phase.SOURCE:
            raise StageError(
                f"stage {stage.name} returned no values for tensor {chunk.tensor.name!r}."
            )
        result = given.values
    targets = chunk.outputs or (chunk,)
    results = result if isinstance(result, tuple | list) and len(targets) > 1 else [result]
    if len(results) != len(targets):
        raise StageError(
            f"stage {stage.name} must return {len(targets)} arrays for {chunk.tensor.name!r}."
        )
    for target, values in zip(targets, results, strict=True):
        assign(target, values)


def _copy_held(batch: Batch) -> None:
    for chunk in batch.chunks:
        if (held := chunk.tensor.held) is not None:
            chunk.data[:] = np.frombuffer(held, np.uint8, chunk.nbytes, chunk.byte_start)


def _range_in(child: Tensor, chunk: Chunk) -> tuple[int, int]:
    if child.part is None:
        return chunk.start, chunk.stop
    return child.position(chunk.start), child.position(chunk.stop)


def _is_replaced_by(stage: Stage, tensor: Tensor) -> bool:
    return bool(tensor.children) and tensor.children[0].made_by is stage


def _successors(stage: Stage, chunk: Chunk, batch: Batch) -> Iterator[Chunk]:
    """Yield the chunks of the tensors that the stage's plan half put in this one's place."""
    if not _is_replaced_by(stage, chunk.tensor):
        yield chunk
        return
    outputs = iter(chunk.outputs)
    for child in chunk.tensor.children:
        if child.is_computed:
            successor = next(outputs)
        elif child is heir(chunk.tensor):
            successor = Chunk(child, chunk.start, chunk.stop, chunk.memory)
        else:
            successor = batch.allocate(child, chunk.start, chunk.stop)
            successor.data[:] = chunk.data
        if child.inherits_findings:
            successor.findings[:0] = chunk.findings
        yield successor


@contextmanager
def noting(stage: Stage, tensor: Tensor | None = None) -> Iterator[None]:
    """Let a stage's exception pass as itself, with a note on where it happened."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in stage {stage.name}" + (f", tensor {tensor.name!r}" if tensor else ""))
        raise
