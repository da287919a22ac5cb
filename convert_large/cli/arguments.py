"""The commands' flags. This imports nothing heavy, so that `--help` answers at once."""

from argparse import (
    SUPPRESS,
    ArgumentParser,
    BooleanOptionalAction,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Container
from functools import partial
from typing import Any, NoReturn

from convert_large import __version__
from convert_large.jobs.options import OPTIONS

_OTHER_COMMANDS = """\
other commands, each with its own --help:
  convert-large batch SOURCE... OUT       convert many models and folders
  convert-large verify OUT                check models against their manifests
  convert-large inspect MODEL             see what a conversion would do
  convert-large compare SOURCE CONVERTED  run both as a GPU would, and compare
"""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from convert_large.pipeline.errors import without_secrets

        super().error(without_secrets(message))  # It quotes the arguments that it did not expect.


def parse(words: list[str]) -> Namespace:
    """Return the command's name, its own arguments and, as `options`, the fields of Options."""
    command = words[0] if words and words[0] in _COMMANDS else ""
    parser = _Parser(
        f"convert-large {command}".strip(),
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    _COMMANDS[command](parser)
    display = parser.add_argument_group("display")
    display.add_argument("-q", "--quiet", action="store_true", help="print nothing but errors")
    display.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--version", action="version", version=f"convert-large {__version__}")
    arguments = parser.parse_intermixed_args(words[bool(command) :])
    arguments.command = command or "convert"
    given = {name: getattr(arguments, name, None) for name in OPTIONS}
    arguments.options = {name: value for name, value in given.items() if value is not None}
    return arguments


def _convert(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s SOURCE OUT [options]"
    parser.description = (
        "Convert a model of any size. After an interruption, the same command resumes."
    )
    parser.epilog = _OTHER_COMMANDS
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="an .onnx file, or a Hugging Face checkpoint's folder; or a URL",
    )
    parser.add_argument("out", metavar="OUT", help="a folder, or a path that ends in .onnx")
    _add_options(parser)


def _batch(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s SOURCE... OUT [options]"
    parser.description = "Convert many models. Running it again does only what is left."
    parser.add_argument(
        "paths", metavar="SOURCE... OUT", nargs="+", help="model files or folders, then the output"
    )
    parser.add_argument(
        "--from-file",
        metavar="LIST",
        action="append",
        default=[],
        help="a text file with more sources, one path a line; repeatable",
    )
    _add_options(parser)


def _verify(parser: ArgumentParser) -> None:
    parser.description = "Check converted models against their manifests."
    parser.add_argument("out", metavar="OUT", help="a folder and its sub-folders, or a model")


def _compare(parser: ArgumentParser) -> None:
    parser.description = "Run two models as a GPU and as onnxruntime would, and compare them."
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("converted", metavar="CONVERTED")
    flag = partial(parser.add_argument, default=SUPPRESS)
    flag(
        "--inputs", metavar="FILE", help="text, or an .npz of arrays (default: made up from --seed)"
    )
    flag("--tokenizer", metavar="FILE", help="for text (default: tokenizer.json beside the model)")
    flag("--seed", metavar="N", type=int)
    flag("--logits", metavar="PATTERN", action="append", help="such outputs (default: *logits*)")
    flag("--min-cosine", metavar="X", type=float, help="fail below this (default: by the type)")
    flag(
        "--max-kl",
        metavar="X",
        type=float,
        help="fail above this, for logits (default: by the type)",
    )
    flag(
        "--whole",
        action=BooleanOptionalAction,
        help="also run a default session (default: up to 2 GiB)",
    )


def _inspect(parser: ArgumentParser) -> None:
    parser.description = "Show what is in a model, and where half precision or int4 would hurt."
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "--no-values", dest="values", action="store_false", help="read only the graph"
    )
    parser.add_argument("--html", metavar="FILE", help="also write a page with charts")
    _add_options(parser, only=("max_memory", "workers"))


def _add_options(parser: ArgumentParser, only: Container[str] = ()) -> None:
    groups: dict[str, Any] = {}
    for keyword, option in OPTIONS.items():
        if only and keyword not in only:
            continue
        if option.group not in groups:
            groups[option.group] = parser.add_argument_group(option.group)
        group, flag, name = groups[option.group], dict(option.flag), keyword.replace("_", "-")
        if help := flag.pop("all", None):
            group = group.add_mutually_exclusive_group()
            group.add_argument(
                f"--{name}-all", dest=keyword, action="store_const", const="all", help=help
            )
        if option.default is True:
            name, flag["action"] = f"no-{name}", "store_false"
        elif option.default is False:
            flag["action"] = "store_true"
        elif option.default == ():
            flag["action"] = "append"
        group.add_argument(f"--{name}", dest=keyword, default=None, **flag)


_COMMANDS = {
    "": _convert,
    "batch": _batch,
    "verify": _verify,
    "compare": _compare,
    "inspect": _inspect,
}
