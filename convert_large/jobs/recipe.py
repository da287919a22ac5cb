"""From options to the stages between the Loader and the Writer."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import convert_large.stages as stages
from convert_large.jobs.folders.browser import for_browser
from convert_large.jobs.options import OPTIONS, Options
from convert_large.pipeline import Plan, SettingsError, Stage
from convert_large.pipeline.stage import Tuning

if TYPE_CHECKING:
    from convert_large.jobs.calibrate import Calibrated

HALF_TYPES, INTEGER_TYPES = ("fp16", "bf16"), ("int8", "int4")
DTYPES = (*HALF_TYPES, *INTEGER_TYPES)
_OTHER_SPELLINGS = [
    (r"fp?32|float(32)?", "", ""),
    (r"fp?16|float16|half", "fp16", ""),
    (r"bf(loat)?16", "bf16", ""),
    (r"q4f16", "int4", " with `compute='fp16'`"),
    (r"gptq|awq", "int4", " with `calibrate='auto'`"),
    (r"q4(_\w+)?|q?u?int4|i4|nf4|bnb4|4-?(bits?)?|w4a16", "int4", ""),
    (r"q8(_\w+)?|q?u?int8|i8|quantized|8-?(bits?)?|w8a16", "int8", ""),
]


def middle_stages(options: Options, found: Calibrated | None = None) -> list[Stage]:
    _check(options)
    middle = list(_value_stages(options, found))
    if options["split"]:
        middle.append(
            stages.Split(options["max_shard_size"], options["size_threshold"], options["naming"])
        )
    return middle or [Copy()]


def half_of(options: Options) -> str | None:
    return options["dtype"] if options["dtype"] in HALF_TYPES else options["compute"]


def _value_stages(options: Options, found: Calibrated | None) -> Iterator[Stage]:
    shared: dict[str, Any] = {"keep": options["keep"], "keep_op": options["keep_op"]}
    shared |= {"target": options["target"]} if options["target"] else {}
    if options["drop_qdq"]:
        yield stages.DropQDQ(**shared)
    if options["dtype"] is None and options["clip"]:
        yield stages.Clip(options["keep"], everything=options["clip"] == "all")
    # Cast comes first, so that its rules see plain products.
    if half := half_of(options):
        yield stages.Cast(
            half,
            weights_only=options["weights_only"],
            convert_io=options["convert_io"],
            peaks=found.peaks if found else None,
            **shared,
        )
    if options["dtype"] in INTEGER_TYPES:
        if not options["compute"]:
            yield stages.WidenBF16()
        shared |= {} if options["block_size"] is None else {"block_size": options["block_size"]}
        yield stages.Quantize(
            options["dtype"],
            symmetric=options["symmetric"],
            uniform_bits=options["uniform_bits"],
            round_activations=options["round_activations"],
            calibration=found.weights if found else None,
            **shared,
        )


def _check(options: Options) -> None:
    """Refuse options that would be ignored."""
    given: Mapping[str, Any] = options
    choices = {"dtype": DTYPES, "compute": HALF_TYPES, "clip": (True, False, "all")}
    for name, allowed in choices.items():
        if given[name] not in (OPTIONS[name].default, *allowed):
            listed = ", ".join(map(str, allowed))
            advice = _our_spelling(name, str(given[name])) if name != "clip" else ""
            raise SettingsError(f"`{name}` must be one of {listed}, not {given[name]!r}.{advice}")
    dtype, rewrites = options["dtype"], options["dtype"] or options["drop_qdq"]
    if options["clip"] == "all" and dtype:
        raise SettingsError("`clip='all'` has no use with `dtype`, which takes clipping's place.")
    if for_browser(options) and "bf16" in (dtype, options["compute"]):
        raise SettingsError("transformers.js has no BF16. Choose fp16, or another `naming`.")
    for names, applies, problem in [
        ("weights_only", dtype in HALF_TYPES, "needs `dtype` fp16 or bf16"),
        ("calibrate", dtype, "needs `dtype`"),
        ("tokenizer", options["calibrate"] is not None, "needs `calibrate`"),
        (
            "convert_io",
            half_of(options),
            "needs `dtype` fp16 or bf16, or `compute`",
        ),
        (
            "compute block_size symmetric uniform_bits round_activations",
            dtype in INTEGER_TYPES,
            "needs `dtype` int8 or int4",
        ),
        ("keep_op target", rewrites, "needs `dtype` or `drop_qdq`"),
        ("keep", rewrites or options["clip"], "has no use with `clip=False`"),
        (
            "max_shard_size size_threshold naming cluster",
            options["split"],
            "has no use with `split=False`",
        ),
    ]:
        for name in () if applies else names.split():
            default = OPTIONS[name].default
            if given[name] not in (default, [], default is True):
                raise SettingsError(f"`{name}` {problem}.")


def _our_spelling(name: str, given: str) -> str:
    for pattern, dtype, more in _OTHER_SPELLINGS:
        if re.fullmatch(pattern, given.lower().removeprefix("torch.")):
            if not dtype:
                return f" For float32, leave out `{name}`."
            is_usable = name == "dtype" or dtype in HALF_TYPES
            return f" Here that is `{name}={dtype!r}`{more}." if is_usable else ""
    return ""


class Copy(Stage):
    """Stands in when there is nothing to do, to say so."""

    _tuning = Tuning(edits_graph=False)
    identity = True

    def plan(self, plan: Plan) -> None:
        plan.notices.append(
            "With `clip=False` and `split=False`, this is only a copy into one file."
        )
