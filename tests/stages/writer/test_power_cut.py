"""Cut the power after every disk call of a run, on a disk that keeps only what was synced."""

import os
import random
import stat
import sys
import threading

import pytest

from convert_large import convert
from convert_large.pipeline import Pipeline
from convert_large.stages import Clip, Loader, Split, Writer
from convert_large.stages.writer import local
from tests.models import contents, layered, save

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="intercepts Linux's calls")


class ForgetfulDisk:
    """Follows a folder. Of the writes and name changes since their sync, a cut keeps any."""

    def __init__(self, root, monkeypatch):
        self.root, self.images = root, []
        self.chance, self.lock = random.Random(0), threading.RLock()
        self.handles = {}  # By inode. Holding them open also keeps the numbers from being reused.
        self.names = self.seen = self.scan()
        self.synced = {inode: self.read(inode) for inode in self.handles}
        self.changes = []  # One dict per call, from path to inode or None. A rename is atomic.
        for name in ("write", "pwritev", "fsync", "ftruncate", "replace", "unlink"):
            monkeypatch.setattr(os, name, self.watched(name, getattr(os, name)))

    def scan(self):
        found = {path: path.stat().st_ino for path in self.root.rglob("*") if path.is_file()}
        for path, inode in found.items():
            if inode not in self.handles:
                self.handles[inode] = path.open("rb", buffering=0)
        return found

    def read(self, inode):
        fd = self.handles[inode].fileno()
        return os.pread(fd, 10**8, 0), os.fstat(fd).st_mtime_ns

    def note_names(self):
        now = self.scan()
        if change := {p: now.get(p) for p in {*now, *self.seen} if now.get(p) != self.seen.get(p)}:
            self.changes.append(change)
        self.seen = now

    def watched(self, name, real):
        def call(*args):
            with self.lock:
                self.note_names()
                result = real(*args)
                self.note_names()
                if name == "fsync":
                    self.sync(os.fstat(args[0]))
                self.images += [self.image(lambda path: False), self.image(self.by_chance)]
                self.images.append(self.image(lambda path: not path.name.endswith(".data")))
                return result

        return call

    def sync(self, status):
        if not stat.S_ISDIR(status.st_mode):
            self.synced[status.st_ino] = self.read(status.st_ino)
            return
        folders = [p for p in (self.root, *self.root.iterdir()) if p.stat().st_ino == status.st_ino]
        durable = {path for change in self.changes for path in change if path.parent in folders}
        later = []
        for change in reversed(self.changes):  # A durable rename needs the name that it moved.
            if durable & change.keys():
                durable |= change.keys()
            else:
                later.insert(0, change)
        for change in self.changes:
            if not any(change is other for other in later):
                self.names = self.names | change
        self.changes = later

    def by_chance(self, path):
        return self.chance.random() < 0.5

    def image(self, survives):
        names, lost = dict(self.names), set()
        for change in self.changes:
            if not lost & change.keys() and survives(next(iter(change))):
                names |= change
            else:
                lost |= change.keys()
        image = {}
        for path, inode in names.items():
            if inode is not None:
                now, modified = self.read(inode)
                # A file's new length may outlive its new content.
                safe, safe_time = self.synced.get(inode, (b"", 0))
                forgotten = safe.ljust(len(now), b"\0"), safe_time
                image[path.relative_to(self.root)] = (
                    (now, modified) if survives(path) else forgotten
                )
        return image


def job(source, out, overwrite):
    stages = (
        Loader(source, chunk_size="16KiB"),
        Clip(),
        Split("90kB"),
        Writer(out, overwrite=overwrite),
    )
    return Pipeline(*stages, max_memory="64KiB").run()


@pytest.mark.parametrize("overwrite", [False, True])
async def test_power_cut_at_any_moment_loses_no_model_and_resumes_exactly(
    overwrite, tmp_path, out, monkeypatch
):
    source = save(layered(layers=3, width=100), tmp_path / "model.onnx")
    out.mkdir()
    if overwrite:
        await convert(source, out, max_shard_size="50kB", clip=False)
    old = contents(out)
    with monkeypatch.context() as patches:
        patches.setattr(local, "CHECKPOINT_SECONDS", 0)
        disk = ForgetfulDisk(out, patches)
        await job(source, out, overwrite)
    for handle in disk.handles.values():
        handle.close()
    new, resumed = contents(out), 0
    last = {str(path): data for path, (data, _) in disk.images[-3].items()}
    assert new.items() <= last.items(), "the finished model was not synced"

    distinct = {
        repr(sorted((p, hash(v)) for p, v in image.items())): image for image in disk.images
    }
    for index, image in enumerate(distinct.values()):
        folder = tmp_path / str(index)
        for path, (data, modified) in image.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
            os.utime(folder / path, ns=(modified, modified))
        present = contents(folder)
        if "model.onnx" in present:
            assert any(files and files.items() <= present.items() for files in (old, new))
        resumed += (await job(source, folder, overwrite)).effort.bytes_resumed > 0
        assert contents(folder) == new
    assert resumed > 20
