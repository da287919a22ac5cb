"""Models to refuse, each with a word that the message must contain."""

import hashlib
import json
import os
import struct
import zipfile
from pathlib import Path

from tests.cases.building import (
    DATA,
    WIDTH,
    Case,
    invalid,
    linear,
    relocate,
    set_entry,
)


def save_with_entry(case: Case, key: str, value: object) -> None:
    """Save the default external model with one entry of `kernel` replaced."""
    result = case.external_model()
    set_entry(result.graph.initializer[0], key, value)
    case.save(result)


def move_data_away(case: Case) -> Path:
    """Move the data file out of the model's folder and return its relative path."""
    target = Path("elsewhere", case.folder.name, DATA)
    (case.root / target).parent.mkdir(parents=True, exist_ok=True)
    (case.folder / DATA).replace(case.root / target)
    return Path("..", "..") / target


def replace_with_pointer(path: Path) -> None:
    """Replace a file by the text that a clone without Git LFS leaves."""
    content = path.read_bytes()
    lines = [
        "version https://git-lfs.github.com/spec/v1",
        f"oid sha256:{hashlib.sha256(content).hexdigest()}",
        f"size {len(content)}",
    ]
    path.write_bytes("\n".join([*lines, ""]).encode())


@invalid(DATA)
def data_file_missing(case: Case) -> None:
    """The data file was not copied along."""
    case.save(case.external_model())
    (case.folder / DATA).unlink()


@invalid(DATA)
def data_file_cut_short(case: Case) -> None:
    """The data file ends inside the last weight."""
    case.save(case.external_model())
    path = case.folder / DATA
    os.truncate(path, path.stat().st_size - 100)


@invalid("kernel")
def length_too_small(case: Case) -> None:
    """A length that covers half of what the shape needs."""
    save_with_entry(case, "length", WIDTH * WIDTH * 2)


@invalid("kernel")
def length_too_large(case: Case) -> None:
    """A length that runs on into the next weight."""
    save_with_entry(case, "length", WIDTH * WIDTH * 8)


@invalid("kernel")
def raw_data_too_small(case: Case) -> None:
    """Inline data that is one element short of its shape."""
    weights = case.weights()
    weights[0].raw_data = weights[0].raw_data[:-4]
    case.save(linear(weights))


@invalid("offset")
def start_below_zero(case: Case) -> None:
    """A negative offset."""
    save_with_entry(case, "offset", -4096)


@invalid("offset")
def start_not_a_number(case: Case) -> None:
    """An offset that is not a number."""
    save_with_entry(case, "offset", "None")


@invalid(DATA)
def location_leaves_folder(case: Case) -> None:
    """A location that climbs out of the model's folder to an intact data file."""
    result = case.external_model()
    case.save(relocate(result, move_data_away(case).as_posix()))


@invalid(DATA)
def location_is_absolute(case: Case) -> None:
    """An absolute location, of an intact data file outside the model's folder."""
    result = case.external_model()
    case.save(relocate(result, (case.folder / move_data_away(case)).resolve()))


@invalid(DATA)
def symlink_leaves_folder(case: Case) -> None:
    """A regular model file whose data file is a symlink out of its folder."""
    case.save(case.external_model())
    (case.folder / DATA).symlink_to(move_data_away(case))


@invalid("lfs")
def pointer_for_model(case: Case) -> None:
    """A Git LFS pointer instead of the model."""
    case.save(linear(case.weights()))
    replace_with_pointer(case.path)


@invalid("lfs")
def pointer_for_data(case: Case) -> None:
    """A Git LFS pointer instead of the data file."""
    case.save(case.external_model())
    replace_with_pointer(case.folder / DATA)


@invalid("empty")
def zero_bytes(case: Case) -> None:
    """An empty file, which protobuf reads as a model with no fields."""
    case.save(b"")


@invalid("safetensors")
def renamed_checkpoint(case: Case) -> None:
    """A safetensors file named .onnx."""
    data = case.values(WIDTH).tobytes()
    header = json.dumps({"w": {"dtype": "F32", "shape": [WIDTH], "data_offsets": [0, len(data)]}})
    case.save(struct.pack("<Q", len(header)) + header.encode() + data)


@invalid("zip")
def renamed_archive(case: Case) -> None:
    """A zip archive, the container of PyTorch checkpoints, named .onnx."""
    with zipfile.ZipFile(case.path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data/0"), case.values(WIDTH).tobytes())


@invalid("truncated")
def model_cut_short(case: Case) -> None:
    """A model file that ends inside a weight."""
    content = linear(case.weights()).SerializeToString()
    case.save(content[: len(content) // 2])


@invalid("opset")
def model_cut_after_graph(case: Case) -> None:
    """A model file that ends right after the graph: sound protobuf, but no opset imports."""
    result = linear(case.weights())
    result.ClearField("opset_import")
    case.save(result)


@invalid("kernel")
def absurd_dims(case: Case) -> None:
    """A shape of 2**80 elements, which is zero in 64-bit arithmetic, with no length."""
    weights = [case.external(weight, omit=["length"]) for weight in case.weights()]
    weights[0].dims[:] = [2**40, 2**40]
    case.save(linear(weights))


@invalid("kernel")
def negative_dims(case: Case) -> None:
    """Two negative dimensions whose product matches the data."""
    weights = case.weights()
    weights[0].dims[:] = [-WIDTH, -WIDTH]
    case.save(linear(weights))
