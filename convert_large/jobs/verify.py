"""`verify()`: recheck outputs against their manifests."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

from convert_large.jobs.blocking import blocking
from convert_large.pipeline import Advanced, Ended, OutputError, Started
from convert_large.pipeline.errors import os_errors_as
from convert_large.pipeline.events import Listener
from convert_large.pipeline.running.threads import run_stoppable
from convert_large.pipeline.storage import (
    Location,
    StrLocation,
    exists,
    file_names,
    files_below,
    is_folder,
    locate,
)
from convert_large.pipeline.storage.damage import Damage, find_damage
from convert_large.pipeline.storage.manifest import Manifest


@dataclass(frozen=True)
class Verification:
    models: tuple[Location, ...]
    size: int
    damage: tuple[Damage, ...]

    @property
    def ok(self) -> bool:
        return not self.damage


async def verify(output: StrLocation, *, listeners: Iterable[Listener] = ()) -> Verification:
    """Check an .onnx file or a manifest, or every model in a folder and its sub-folders."""
    return await run_stoppable(partial(_verify, output), listeners)


def _verify(output: StrLocation, emit: Listener) -> Verification:
    (manifests, damage), models, size = _find_manifests(output), [], 0

    def advance(label: str, file: str, nbytes: int) -> None:
        emit(Advanced(label, nbytes, "", file))

    for path in manifests:
        try:
            manifest = Manifest.read(path)
        except OutputError as error:
            damage.append(Damage(path, None, str(error).removeprefix(f"{path} ").rstrip(".")))
            continue
        models.append(path.with_name(manifest.files[0].name))
        label, total = str(models[-1]), sum(file.size for file in manifest.files)
        emit(Started(label, total, 0))
        for file in manifest.files:
            on_read = partial(advance, label, file.name)
            damage += find_damage(path.with_name(file.name), file, on_read)
        emit(Ended(label))
        size += total
    return Verification(tuple(models), size, tuple(damage))


def _find_manifests(where: StrLocation) -> tuple[list[Location], list[Damage]]:
    """Return the manifests, and as damage the conversions that have not finished."""
    with os_errors_as(OutputError, "read", output := locate(where)):
        if not is_folder(output):
            is_manifest = output.name.endswith(file_names.MANIFEST_SUFFIX)
            path = (
                output if is_manifest else output.with_name(file_names.manifest_name(output.stem))
            )
            if not exists(path):
                missing = path if exists(output) else output
                raise OutputError(f"{missing} does not exist, so there is nothing to check.")
            return [path], []
        files = sorted(files_below(output), key=str)
    stagings = {
        f.parent: None for f in files if fnmatchcase(f.parent.name, file_names.staging_name("*"))
    }
    manifests = [
        f for f in files if f.name.endswith(file_names.MANIFEST_SUFFIX) and f.parent not in stagings
    ]
    unfinished = []
    for staging in stagings:
        stem = staging.stem.removeprefix(".")
        if staging.with_name(file_names.manifest_name(stem)) not in manifests:
            model = staging.with_name(file_names.model_name(stem))
            unfinished.append(Damage(model, None, "is unfinished; run its conversion again"))
    if not manifests and not unfinished:
        raise OutputError(f"{output} holds no manifest, so convert-large finished no model there.")
    return manifests, unfinished


verify_sync = blocking(verify)
