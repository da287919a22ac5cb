"""A listener that writes Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter
from typing import Any, Self

import aiofiles
import anyio

from convert_large.pipeline import Event, OutputError, Span
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.running.threads import Threads, task_group
from convert_large.pipeline.storage import local_path

_HEAD, _TAIL = '{"traceEvents":[', "\n]}\n"
_FLUSH_SECONDS = 0.25


class Trace:
    """`async with Trace(path) as trace:`, then pass `trace` as a listener.

    Each model is a process and each worker a thread. Events go to the file as they come, so that
    memory does not grow with the model.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = local_path(path, "`trace`")
        self._spans: list[Span] = []
        self._ids: dict[tuple[str, ...], int] = {}
        self._began = perf_counter()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Span):
            self._spans.append(event)

    async def __aenter__(self) -> Self:
        self._session = self._recording()
        return await self._session.__aenter__()

    async def __aexit__(self, *failure: Any) -> bool | None:
        return await self._session.__aexit__(*failure)

    @asynccontextmanager
    async def _recording(self) -> AsyncIterator[Self]:
        with Threads() as threads:
            await threads.run(self._create)
            closing = anyio.Event()
            async with task_group() as tasks:
                tasks.start_soon(self._write, threads, closing)
                try:
                    yield self
                finally:
                    closing.set()

    def _create(self) -> None:
        with os_errors_as(OutputError, "write", self._path):
            if self._path.is_file():
                with self._path.open("rb") as file:
                    if not _HEAD.encode().startswith(file.read(len(_HEAD))):
                        raise OutputError(f"{self._path} exists and is not a trace.")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(_HEAD, encoding="ascii")

    async def _write(self, threads: Threads, closing: anyio.Event) -> None:
        # Shielded, since the trace of a failed or interrupted run is the interesting one.
        with anyio.CancelScope(shield=True), os_errors_as(OutputError, "write", self._path):
            # `async with` would close it on the loop's own threads, which then linger.
            file = await aiofiles.open(self._path, "ab", executor=threads.executor)
            try:
                while self._spans or not closing.is_set():
                    with anyio.move_on_after(_FLUSH_SECONDS):
                        await closing.wait()
                    spans, self._spans = self._spans, []
                    await file.write(await threads.run(self._encode, spans))
                await file.write(_TAIL.encode())
            finally:
                await file.close()

    def _encode(self, spans: list[Span]) -> bytes:
        is_first = not self._ids
        events: list[dict[str, Any]] = []
        for span in spans:
            process, thread = (span.model,), (span.model, f"{span.stage} {span.worker}")
            new = [key for key in (process, thread) if key not in self._ids]
            for key in new:
                self._ids[key] = len(self._ids) + 1
            lane = {"pid": self._ids[process], "tid": self._ids[thread]}
            for key in new:
                name = "process_name" if key is process else "thread_name"
                events.append({"ph": "M", "name": name, **lane, "args": {"name": key[-1]}})
            events.append({"ph": "X", **lane, **self._describe(span)})
        text = "".join(",\n" + json.dumps(event, separators=(",", ":")) for event in events)
        return (text[1:] if is_first else text).encode()

    def _describe(self, span: Span) -> dict[str, Any]:
        start, end = (round((time - self._began) * 1e6) for time in (span.start, span.end))
        event = {"name": span.activity, "cat": span.stage, "ts": start, "dur": end - start}
        if span.tensors:
            event["args"] = {"tensor": ", ".join(span.tensors), "bytes": span.nbytes}
        return event
