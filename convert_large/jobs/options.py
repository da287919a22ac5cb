"""The options of a conversion, declared once for the command line and for Python."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

T = TypeVar("T")


def option(default: T, group: str, help: str, **flag: Any) -> T:
    """Declare a field. `flag` holds further arguments for argparse, or the help of `--x-all`."""
    return field(default=default, metadata={"group": group, "flag": {"help": help, **flag}})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Sizes are bytes, or text such as "5GB". None leaves the default to the stage."""

    clip: bool | Literal["all"] = option(
        True,
        "values",
        "do not clip masks and stray weights to ±65504",
        all="clip every float32 constant that is not part of a formula",
    )
    keep: str | Sequence[str] = option(
        (),
        "values",
        "leave matching tensors and nodes as they are, as in 'lm_head.*'; repeatable",
        metavar="PATTERN",
    )
    dtype: str | None = option(
        None, "values", "convert to fp16, bf16, int8 or int4, in place of clipping", metavar="TYPE"
    )
    weights_only: bool = option(False, "half precision", "store that type, but compute in float32")
    convert_io: bool | str | Sequence[str] = option(
        (),
        "half precision",
        "convert the graph's inputs and outputs too, or the matching ones",
        metavar="PATTERN",
        nargs="?",
        const="*",
    )
    keep_op: str | Sequence[str] = option(
        (), "values", "leave this operator as it is; repeatable", metavar="TYPE"
    )
    target: str | os.PathLike[str] | None = option(
        None,
        "values",
        "onnx, onnxruntime[:provider], or a JSON file of WebNN's limits",
        metavar="TARGET",
    )
    calibrate: str | os.PathLike[str] | None = option(
        None,
        "half precision",
        "also hold in float32 what nears the limit on these inputs",
        metavar="NPZ",
    )
    compute: str | None = option(
        None, "integers", "also convert the rest to fp16 or bf16", metavar="TYPE"
    )
    block_size: int | None = option(
        None, "integers", "values for each scale (default: 32)", metavar="N", type=int
    )
    symmetric: bool = option(False, "integers", "store no zero points")
    uniform_bits: bool = option(False, "integers", "give sensitive matrices no extra bits")
    drop_qdq: bool = option(False, "integers", "in an int8 model, move values as integers")
    split: bool = option(True, "files", "write one self-contained file, of at most 2 GiB")
    max_shard_size: int | str | None = option(
        None,
        "files",
        "such as 5GB or 500MiB (default: 10GiB; for transformers-js, 2046MiB)",
        metavar="SIZE",
    )
    size_threshold: int | str | None = option(
        None, "files", "larger tensors go to shards (default: 1024)", metavar="SIZE"
    )
    naming: str = option(
        "qefficient",
        "files",
        "qefficient (model_0.onnx.data, the default) or transformers-js (model.onnx_data)",
        metavar="STYLE",
    )
    overwrite: bool = option(False, "files", "replace files that are in the way")
    dry_run: bool = option(False, "files", "only show the plan and the disk needed")
    max_memory: int | str | None = option(
        None, "speed", "memory for buffers (default: 100MiB)", metavar="SIZE"
    )
    workers: int | None = option(
        None,
        "speed",
        "threads for computing (default: one per core, as memory allows)",
        metavar="N",
        type=int,
    )
    direct_io: bool = option(True, "speed", "read and write through the page cache")
    cluster: Any = option(
        None,
        "speed",
        "share the shards among the workers of this Dask scheduler",
        metavar="ADDRESS",
    )
    trace: str | os.PathLike[str] | None = option(
        None,
        "speed",
        "write a Chrome trace of every read, computation, write and wait",
        metavar="FILE",
    )
