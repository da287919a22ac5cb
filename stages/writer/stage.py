"""The Writer stage."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from convert_large.pipeline import Chunk, OutputError, OutputFile, Plan, Run, Sink
from convert_large.pipeline.sizes import MIB
from convert_large.stages import names
from convert_large.stages.damage import Damage, find_damage
from convert_large.stages.manifest import Manifest
from convert_large.stages.writer import checks, journal
from convert_large.stages.writer.draft import Draft
from convert_large.stages.writer.graph_file import GraphFile
from convert_large.stages.writer.layout import Layout
from convert_large.stages.writer.staging import Staging

_BOOKKEEPING_PER_TENSOR = 400  # Bytes of journal and manifest.


class Writer(Sink):
    """Write the model into a folder. The same job resumes, and a finished one is not repeated."""

    concurrency = 4
    borrows = True
    identity = True  # None of its settings affects the bytes.

    def __init__(
        self, folder: str | os.PathLike[str], *, overwrite: bool = False, direct_io: bool = True
    ) -> None:
        self._folder, self._overwrite, self._direct_io = Path(folder), overwrite, direct_io
        self._draft: Draft | None = None
        self._found_staging = False

    def plan(self, plan: Plan) -> None:
        checks.check_stem(plan.name)
        self._graph = GraphFile(plan)
        self._staging = Staging(self._folder, plan.name)
        self._manifest_path = self._folder / names.manifest_name(plan.name)
        self._targets = [self._folder / name for name in (self._graph.name, *plan.shards)]
        self._targets.append(self._manifest_path)
        staged = self._staging.path.glob("*")
        checks.check_spares_source([*self._targets, *staged], plan.source_files)

    async def preview(self, run: Run) -> None:
        await run.threads.run(self._describe, run)
        try:
            await self._has_work(run)
        except OutputError as error:
            run.notice(f"The conversion would be refused: {error}")

    async def start(self, run: Run) -> None:
        await run.threads.run(self._describe, run)
        self._found_staging = await run.threads.run(os.path.lexists, self._staging.path)
        # Look before writing anything, and again once no other run can interfere.
        if not self._found_staging and not await self._has_work(run):
            return
        earlier = await run.threads.run(self._claim)
        if not await self._has_work(run):
            self._found_staging = False  # It only escaped the clean-up after the commit.
            return
        if (
            earlier.chunks
            and not earlier.commit
            and earlier.fingerprint != self._layout.fingerprint
        ):
            run.notice("An unfinished run had another source or other settings; starting over.")
        await run.threads.run(self._begin, run, earlier)

    def process_batch(self, chunks: Sequence[Chunk]) -> None:
        assert self._draft
        self._draft.write(chunks)

    def finish(self, run: Run) -> None:
        assert self._draft
        old = self._old_manifest()
        stale = {self._folder / file.name for file in old.files} if old else set()
        stale -= set(self._targets)
        if stale:
            # An old shard can be this run's source.
            sources = checks.inodes(run.plan.source_files)
            stale = {path for path in stale if not checks.inodes([path]).keys() & sources.keys()}
        # Hours may have passed since the first look.
        checks.check_way_is_clear(self._targets, overwrite=self._overwrite)
        self._draft.commit([path.name for path in stale])

    def close(self) -> None:
        draft, self._draft = self._draft, None
        self._staging.release(keep=draft.close() if draft else self._found_staging)

    def _describe(self, run: Run) -> None:
        self._layout = layout = Layout(run, self._graph)
        counts = {name: len(tensors) for name, tensors in layout.tensors.items()}
        counts[self._graph.name] += len(self._graph.small)
        run.files = [
            OutputFile(self._folder / n, size, counts[n]) for n, size in layout.sizes.items()
        ]

    def _claim(self) -> journal.Entry:
        self._staging.claim()
        earlier = journal.read(self._staging.path)
        self._staging.undo_commit(earlier.commit)
        return earlier

    def _begin(self, run: Run, earlier: journal.Entry) -> None:
        self._draft = Draft(
            run, self._graph, self._layout, self._staging, direct_io=self._direct_io
        )
        self._draft.begin(earlier)

    async def _has_work(self, run: Run) -> bool:
        """Say whether the job is still to be done, and raise if it cannot be."""
        old, why = await run.threads.run(self._old_manifest), ""
        if old and old.fingerprint and old.fingerprint == self._layout.fingerprint:
            damage = await self._first_damage(run, old)
            if damage is None:
                run.earlier_findings = old.findings
                return False
            why = f", but {damage.file.name} {damage.problem}"
        elif old and old.fingerprint and self._layout.fingerprint:
            why = ", made from another source or with other settings"
        await run.threads.run(self._check_way, run, why)
        return True

    def _check_way(self, run: Run, why: str) -> None:
        size = sum(self._layout.sizes.values())
        bookkeeping = _BOOKKEEPING_PER_TENSOR * (len(run.plan.tensors) + size // MIB // 4 + 100)
        run.disk_needed = max(size - self._staging.disk_used(), 0) + bookkeeping
        checks.check_way_is_clear(self._targets, overwrite=self._overwrite, why=why)
        checks.check_room(self._folder, run.disk_needed)

    async def _first_damage(self, run: Run, manifest: Manifest) -> Damage | None:
        """Read the files that were touched after the commit or, with `overwrite`, all of them."""
        for entry in manifest.files:
            path = self._folder / entry.name
            if self._overwrite or not await run.threads.run(self._untouched, path, entry.size):
                for damage in await find_damage(path, entry, run.threads):
                    return damage
        return None

    def _untouched(self, path: Path, size: int) -> bool:
        with suppress(OSError):
            status, manifest = path.stat(), self._manifest_path.stat()
            return status.st_size == size and status.st_mtime_ns <= manifest.st_mtime_ns
        return False

    def _old_manifest(self) -> Manifest | None:
        with suppress(OutputError):
            return Manifest.read(self._manifest_path)
        return None
