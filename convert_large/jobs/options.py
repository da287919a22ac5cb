"""The options of a conversion, declared once for the command line and for Python."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, cast, get_type_hints

Size = int | str | None
Patterns = str | Sequence[str]
File = str | os.PathLike[str] | None


class Option:
    def __init__(self, default: Any, group: str, help: str, metavar: str = "", **more: Any) -> None:
        """`more` holds further arguments for argparse or, as `all`, the help of `--name-all`."""
        self.default, self.group = default, group
        self.flag = {"help": help, **({"metavar": metavar} if metavar else {}), **more}


_VALUES, _HALF, _INTEGERS, _FILES, _SPEED = "values", "half precision", "integers", "files", "speed"


class Options(TypedDict, total=False):
    """Sizes are bytes, or text such as "5GB". None leaves the default to the stage."""

    # fmt: off
    clip: Annotated[bool | Literal["all"], Option(
        True, _VALUES, "do not clip masks and stray weights to ±65504",
        all="clip every float32 constant that is not part of a formula")]
    keep: Annotated[Patterns, Option(
        (), _VALUES, "leave matching tensors and nodes as they are, as in 'lm_head.*'; repeatable",
        "PATTERN")]
    dtype: Annotated[Literal["fp16", "bf16", "int8", "int4"] | None, Option(
        None, _VALUES, "convert to fp16, bf16, int8 or int4, in place of clipping", "TYPE")]
    weights_only: Annotated[bool, Option(False, _HALF, "store that type, but compute in float32")]
    convert_io: Annotated[bool | Patterns, Option(
        (), _HALF, "convert the graph's inputs and outputs too, or the matching ones", "PATTERN",
        nargs="?", const="*")]
    keep_op: Annotated[Patterns, Option(
        (), _VALUES, "leave this operator as it is; repeatable", "TYPE")]
    target: Annotated[File, Option(
        None, _VALUES, "onnx, onnxruntime[:provider], or a JSON file of WebNN's limits", "TARGET")]
    calibrate: Annotated[File, Option(
        None, _VALUES, "run the model first, to lose less: auto, a text file or an .npz", "DATA")]
    tokenizer: Annotated[File, Option(
        None, _VALUES, "for --calibrate (default: tokenizer.json beside the model)", "FILE")]
    compute: Annotated[Literal["fp16", "bf16"] | None, Option(
        None, _INTEGERS, "also convert the rest to fp16 or bf16", "TYPE")]
    block_size: Annotated[int | None, Option(
        None, _INTEGERS, "values for each scale (default: 32)", "N", type=int)]
    symmetric: Annotated[bool, Option(False, _INTEGERS, "store no zero points")]
    uniform_bits: Annotated[bool, Option(False, _INTEGERS, "give sensitive matrices no extra bits")]
    round_activations: Annotated[bool, Option(
        True, _INTEGERS, "let no product round its input to 8 bits; exact, but slower")]
    drop_qdq: Annotated[bool, Option(False, _INTEGERS, "in an int8 model, move values as integers")]
    split: Annotated[bool, Option(True, _FILES, "write one self-contained file, of at most 2 GiB")]
    max_shard_size: Annotated[Size, Option(
        None, _FILES, "such as 5GB or 500MiB (default: 10GiB; for transformers-js, 2046MiB)",
        "SIZE")]
    size_threshold: Annotated[Size, Option(
        None, _FILES, "larger tensors go to shards (default: 1024)", "SIZE")]
    naming: Annotated[Literal["qefficient", "transformers-js"], Option(
        "qefficient", _FILES,
        "qefficient (model_0.onnx.data, the default) or transformers-js (a folder for it)",
        "STYLE")]
    overwrite: Annotated[bool, Option(False, _FILES, "replace files that are in the way")]
    dry_run: Annotated[bool, Option(False, _FILES, "only show the plan and the disk needed")]
    max_memory: Annotated[Size, Option(
        None, _SPEED, "memory for buffers (default: 100MiB)", "SIZE")]
    workers: Annotated[int | None, Option(
        None, _SPEED, "threads for computing (default: one per core, as memory allows)", "N",
        type=int)]
    direct_io: Annotated[bool, Option(True, _SPEED, "read and write through the page cache")]
    cluster: Annotated[Any, Option(
        None, _SPEED, "share the shards among the workers of this Dask scheduler", "ADDRESS")]
    trace: Annotated[File, Option(
        None, _SPEED, "write a Chrome trace of every read, computation, write and wait", "FILE")]
    # fmt: on


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
}


def with_defaults(given: Mapping[str, Any]) -> Options:
    for name in given.keys() - OPTIONS.keys():
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    return cast(
        Options, {name: given.get(name, option.default) for name, option in OPTIONS.items()}
    )
