"""Failure, cancellation, back-pressure and good manners in someone else's event loop."""

import asyncio
import gc
import platform
import signal
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
from blockbuster import blockbuster_ctx

from convert_large import StageError, convert, convert_batch, convert_sync, verify
from convert_large.pipeline import BufferPool, Pipeline, Span, Stage
from convert_large.pipeline.running import buffers
from convert_large.pipeline.stage import Tuning
from convert_large.stages import Clip, Loader, Split, Writer
from tests import reference
from tests.models import holding, save


@pytest.fixture(autouse=True)
async def nothing_leaks():
    def resources():
        files = [(file.fd, file.path) for file in psutil.Process().open_files()]
        return {*threading.enumerate(), *files}, len(asyncio.all_tasks())

    held, tasks = resources()
    yield
    assert (resources()[0] - held, resources()[1]) == (set(), tasks)


def small_chunks(source):
    return Loader(source, chunk_size="16KiB")


def slow(chunk):
    time.sleep(0.02)


async def stuck(chunk):
    await asyncio.Event().wait()


@pytest.mark.parametrize("is_async", [False, True])
async def test_exception_arrives_as_itself_with_stage_and_tensor(is_async, source, out):
    error = KeyError("mine")

    def fails(chunk):
        if chunk.tensor.name == "w3":
            raise error

    async def fails_async(chunk):
        fails(chunk)

    stage = fails_async if is_async else fails
    with pytest.raises(KeyError) as raised:
        await Pipeline(small_chunks(source), stage, Split(), Writer(out)).run()
    assert raised.value is error
    assert error.__notes__ == [f"in stage {stage.__name__}, tensor 'w3'"]
    assert not list(out.iterdir())


async def test_stop_iteration_in_a_stage_does_not_hang(source):
    with pytest.raises(RuntimeError, match="StopIteration"):
        await Pipeline(Loader(source), lambda chunk: next(iter([]))).run()


async def test_stage_that_cancels_itself_commits_nothing(source, out):
    async def cancelled(chunk):
        raise asyncio.CancelledError

    with pytest.raises(StageError, match="cancelled"):
        await asyncio.wait_for(Pipeline(Loader(source), cancelled, Writer(out)).run(), 20)
    assert not list(out.iterdir())


@pytest.mark.parametrize("stage", [slow, stuck])
@pytest.mark.parametrize("delay", [0, 0.002, 0.01, 0.1])
async def test_timeout_leaks_nothing_and_frees_the_output(stage, delay, source, out):
    pool = BufferPool("64KiB")
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(delay):
            await Pipeline(small_chunks(source), stage, Split(), Writer(out), max_memory=pool).run()
    again = Pipeline(small_chunks(source), Clip(), Split(), Writer(out), max_memory=pool)
    reference.assert_converted(source, (await asyncio.wait_for(again.run(), 20)).model)


async def test_cancelling_over_and_over_still_waits_for_the_threads(source, out):
    task = asyncio.create_task(Pipeline(small_chunks(source), slow, Split(), Writer(out)).run())
    await asyncio.sleep(0.1)
    while not task.done():
        task.cancel()
        await asyncio.sleep(0.001)
    assert task.cancelled()
    assert not list(out.iterdir())


async def test_leaving_a_stream_early(source):
    async with Pipeline(small_chunks(source), Clip()).stream() as chunks:
        async for _ in chunks:
            break
    assert chunks.report is None


async def test_errors_in_a_stream_arrive_as_themselves(source):
    with pytest.raises(ZeroDivisionError):
        async with Pipeline(Loader(source), lambda chunk: 1 / 0).stream() as chunks:
            [chunk async for chunk in chunks]
    with pytest.raises(KeyError):
        async with Pipeline(Loader(source)).stream():
            raise KeyError


@pytest.mark.parametrize(
    ("memory", "most"),
    # Besides the one that is offered, a chunk for each worker and for each place in two queues.
    [(100_000, 100_000), ("1GB", (1 + 8 + 1 + 2 * 2) * 16384)],
    ids=["by memory", "by the queues"],
)
async def test_slow_consumer_holds_the_loader_back(memory, most, source):
    reads = []

    def listen(event):
        if isinstance(event, Span) and event.activity == "read":
            reads.append(event.nbytes)

    pipeline = Pipeline(
        small_chunks(source), Clip(), max_memory=memory, workers=1, listeners=[listen]
    )
    async with pipeline.stream() as chunks:
        await asyncio.sleep(0.2)
        assert 0 < sum(reads) <= most
        total = sum([chunk.nbytes async for chunk in chunks])
    assert total > 1_500_000


async def test_buffers_that_make_way_for_other_sizes_are_freed(tmp_path, out, monkeypatch):
    class WholeTensors(Clip):
        def plan(self, plan):
            for tensor in plan.tensors:
                tensor.multiple = tensor.size

    made, allocate = [], buffers.aligned_buffer

    def counted(size):
        made.append((weakref.ref(buffer := allocate(size)), size))
        deadline = time.monotonic() + 5  # A thread drops its arguments just after it answers.
        while sum(size for ref, size in made if ref() is not None) > 250_000:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return buffer

    monkeypatch.setattr(buffers, "aligned_buffer", counted)
    arrays = {f"w{i}": np.ones(1024 * (20 + i), np.float32) for i in range(30)}
    loader = small_chunks(save(holding(arrays), tmp_path / "m.onnx"))
    await Pipeline(loader, WholeTensors(), Split(), Writer(out), max_memory=250_000).run()
    assert len(made) == len(arrays)


async def test_slowest_stage_is_named(source, out):
    loader = Loader(source, chunk_size="128KiB")
    report = await Pipeline(loader, Clip(), slow, Split(), Writer(out)).run()
    assert report.effort.bottleneck == "slow"


async def test_pipelines_share_a_loop_a_budget_and_a_clip(source, tmp_path):
    pool, clip = BufferPool("100KiB"), Clip()
    pipelines = [
        Pipeline(
            Loader(source, chunk_size=4096 * n),
            clip,
            Split(),
            Writer(tmp_path / str(n)),
            max_memory=pool,
        )
        for n in range(2, 7)
    ]
    for report in await asyncio.gather(*(pipeline.run() for pipeline in pipelines)):
        reference.assert_converted(source, report.model)


@pytest.mark.parametrize("in_turn", [True, False])
async def test_streams_on_one_pool_never_wait_for_each_other(in_turn, source, out):
    pool = BufferPool("64KiB")
    first, second = (Pipeline(small_chunks(source), max_memory=pool) for _ in range(2))
    async with asyncio.timeout(20), first.stream() as early:
        await asyncio.sleep(0.05)  # It takes every buffer meanwhile.
        await Pipeline(small_chunks(source), Split(), Writer(out), max_memory=pool).run()
        async with second.stream() as late:
            sizes = [(await anext(early)).nbytes if in_turn else c.nbytes async for c in late]
    assert sum(sizes) == 1_506_020


def test_library_leaves_mallocs_settings_alone(source, out):
    """glibc maps large blocks apart until it has seen one freed, and then keeps them."""
    code = """
import ctypes, sys, numpy as np
from convert_large import convert_sync
class Info(ctypes.Structure): _fields_ = [(f"f{i}", ctypes.c_size_t) for i in range(10)]
(info := ctypes.CDLL(None).mallinfo2).restype = Info
convert_sync(*sys.argv[1:])
before, block = info().f4, np.empty(11 * 2**20, np.uint8)
assert info().f4 - before >= block.size
"""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("asks glibc")
    subprocess.run([sys.executable, "-c", code, source, out], check=True)


async def test_blocking_twin_works_inside_a_running_loop_and_is_silent(source, out, capfd):
    handlers = []

    def look(_):
        handlers.append((signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)))

    look(None)
    reference.assert_converted(source, convert_sync(source, out, listeners=[look]).model)
    assert len(handlers) > 1
    assert len(set(handlers)) == 1
    assert capfd.readouterr() == ("", "")


async def test_event_loop_is_never_blocked(source, tmp_path):
    source.with_name("config.json").write_text("{}")
    await convert(source, tmp_path / "imports", trace=tmp_path / "trace.json")
    gc.collect()
    with blockbuster_ctx() as guard:
        # Idle threads are joined on the loop. Every other wait for a lock is a fault.
        for name in ("threading.Lock.acquire", "threading.Lock.acquire_lock"):
            guard.functions[name].can_block_in(
                "concurrent/futures/thread.py", {"shutdown", "submit"}
            )
        for _ in range(2):
            await convert(source, tmp_path / "a", trace=tmp_path / "trace.json", overwrite=True)
        await convert(source, tmp_path / "b", dry_run=True)
        assert (await convert_batch(source.parent, tmp_path / "c")).ok
        assert (await verify(tmp_path / "c")).ok
        async with Pipeline(Loader(source), Clip()).stream() as chunks:
            assert [chunk async for chunk in chunks]


@pytest.mark.parametrize(
    ("count", "takes_turns", "overlaps"),
    [(700, True, False), (700, False, True), (3, True, True)],
)
async def test_groups_of_many_chunks_take_turns_in_stages_that_agree(
    count, takes_turns, overlaps, tmp_path
):
    busy, met = threading.Lock(), threading.Event()

    class Slow(Stage):
        concurrency, borrows = 2, True

        def __init__(self):
            self._tuning = Tuning(self.process, takes_turns)

        def process(self, chunks):
            if busy.acquire(blocking=False):
                met.wait(10 if overlaps else 0.05)
                busy.release()
            else:
                met.set()

    Slow.__module__ = "convert_large.slow"  # Only built-in stages are tuned.
    arrays = {f"w{i}": np.ones(1000 if count > 3 else 500_000, np.float32) for i in range(count)}
    source = save(holding(arrays), tmp_path / "m.onnx")
    loader = Loader(source, chunk_size="2800KiB")  # Two groups.
    await Pipeline(loader, Slow()).run()
    assert met.is_set() == overlaps
