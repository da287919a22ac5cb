"""Dataclasses to JSON and back, checking each type, for files that anyone can edit."""

import dataclasses
import math
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from convert_large.pipeline.report import Finding, Loss

T = TypeVar("T")


def to_json(record: object) -> dict[str, Any]:
    """The `default` of `json.dumps`. It is many times quicker than `dataclasses.asdict`."""
    fields = vars(record)
    if type(record) is Finding:  # Its loss has no object of its own.
        hidden = (
            ("loss",) if record.output_error else ("loss", "output_error", "plain_output_error")
        )
        return {k: value for k, value in fields.items() if k not in hidden} | vars(record.loss)
    return fields


def from_json(kind: type[T], value: Any) -> T:
    """Return `value` as `kind`, or raise ValueError. Unknown keys are ignored."""
    result: Any = value
    if type(value) is kind or kind is Any:
        pass
    elif kind is float and type(value) is int and abs(value) < math.ldexp(1, 1023):
        result = float(value)
    elif get_origin(kind) is list and isinstance(value, list):
        item_kind = get_args(kind)[0]
        result = [from_json(item_kind, item) for item in value]
    elif dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = _hints(kind)
        if kind is Finding:
            value = value | {"loss": {key: value.get(key, 0) for key in _hints(Loss)}}
        try:
            result = kind(**{k: from_json(hints[k], v) for k, v in value.items() if k in hints})
        except TypeError:
            raise ValueError(f"a {kind.__name__} lacks a field") from None
    else:
        raise ValueError(f"a {type(value).__name__} stands where a {kind.__name__} belongs")
    return result  # type: ignore[no-any-return]


_hints = cache(get_type_hints)
