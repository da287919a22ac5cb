"""From options to the stages between the Loader and the Writer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import convert_large.stages as stages
from convert_large.jobs.options import Options
from convert_large.pipeline import Plan, SettingsError, Stage

HALF_TYPES, INTEGER_TYPES = ("fp16", "bf16"), ("int8", "int4")
DTYPES = (*HALF_TYPES, *INTEGER_TYPES)


def middle_stages(options: Options, peaks: Mapping[str, float] | None = None) -> list[Stage]:
    _check(options)
    middle = list(_value_stages(options, peaks))
    if options.split:
        middle.append(stages.Split(options.max_shard_size, options.size_threshold, options.naming))
    return middle or [Copy()]


def _value_stages(options: Options, peaks: Mapping[str, float] | None) -> Iterator[Stage]:
    shared: dict[str, Any] = {"keep": options.keep, "keep_op": options.keep_op}
    shared |= {"target": options.target} if options.target else {}
    if options.drop_qdq:
        yield stages.DropQDQ(**shared)
    if options.dtype is None and options.clip:
        yield stages.Clip(options.keep, everything=options.clip == "all")
    # Cast comes first, so that its rules see plain products.
    if half := options.dtype if options.dtype in HALF_TYPES else options.compute:
        yield stages.Cast(
            half,
            weights_only=options.weights_only,
            convert_io=options.convert_io,
            peaks=peaks,
            **shared,
        )
    if options.dtype in INTEGER_TYPES:
        shared |= {} if options.block_size is None else {"block_size": options.block_size}
        yield stages.Quantize(
            options.dtype, symmetric=options.symmetric, uniform_bits=options.uniform_bits, **shared
        )


def _check(options: Options) -> None:
    """Refuse options that would be ignored."""
    for name, choices in (("dtype", DTYPES), ("compute", HALF_TYPES)):
        if (value := getattr(options, name)) not in (None, *choices):
            raise SettingsError(f"--{name} must be one of {', '.join(choices)}, not {value!r}.")
    if options.clip not in (True, False, "all"):
        raise SettingsError(f'clip must be True, False or "all", not {options.clip!r}.')
    if options.clip == "all" and options.dtype:
        raise SettingsError("--clip-all has no use with --dtype, which takes clipping's place.")
    is_half, is_integer = options.dtype in HALF_TYPES, options.dtype in INTEGER_TYPES
    for names, allowed, problem in [
        ("weights_only", is_half, "needs --dtype fp16 or bf16"),
        (
            "convert_io calibrate",
            is_half or options.compute,
            "needs --dtype fp16 or bf16, or --compute",
        ),
        ("compute block_size symmetric uniform_bits", is_integer, "needs --dtype int8 or int4"),
        ("keep_op target", options.dtype or options.drop_qdq, "needs --dtype or --drop-qdq"),
        ("max_shard_size size_threshold", options.split, "has no use with --no-split"),
    ]:
        for name in names.split():
            value = getattr(options, name)
            if not allowed and value is not None and value is not False and value not in ((), []):
                raise SettingsError(f"--{name.replace('_', '-')} {problem}.")


class Copy(Stage):
    """Stands in when there is nothing to do, to say so."""

    edits_graph = False
    identity = True

    def plan(self, plan: Plan) -> None:
        plan.notices.append("With --no-clip and --no-split, this is only a copy into one file.")
