"""The end of a pipeline that hands its chunks to an `async for`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

import anyio

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.report import Report
from convert_large.pipeline.run import Run
from convert_large.pipeline.stage import Sink


class Consumer(Sink):
    """Stands for the code that iterates, in errors, traces and as the bottleneck."""

    def __init__(self, stream: ChunkStream) -> None:
        self._stream = stream

    async def start(self, run: Run) -> None:
        self._stream.plan = run.plan
        self._stream._planned.set()

    async def process(self, chunk: Chunk) -> None:
        await self._stream._send.send(chunk)


class ChunkStream:
    """An async iterator of chunks. A stage's error is raised here, not in the loop's body."""

    plan: Plan
    report: Report | None = None
    """Set once the last chunk has been taken."""

    def __init__(self) -> None:
        self.sink = Consumer(self)
        self._send, self._receive = anyio.create_memory_object_stream[Chunk]()
        self._planned = anyio.Event()
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._send.close()
        self._receive.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        with suppress(anyio.EndOfStream):
            return await self._receive.receive()
        raise self._error or StopAsyncIteration

    async def produce(self, run: Callable[[], Awaitable[Report]]) -> None:
        with self._send:
            try:
                self.report = await run()
            except Exception as error:
                self._error = error
            finally:
                self._planned.set()

    async def wait_for_plan(self) -> None:
        await self._planned.wait()
        if self._error and not hasattr(self, "plan"):
            raise self._error
