"""Follow weights that have no values through a library's code, to learn where each comes from."""
# torch is not installed where the types are checked.
# mypy: ignore-errors

import torch
from torch.overrides import TorchFunctionMode

# These change no value. Leaving a transposed weight as it is keeps its rows streamable.
_SAME = {"contiguous", "clone", "detach", "float", "half", "bfloat16", "to", "type_as", "cpu"}
_AFFINE = {
    "mul": lambda number: (number, 0),
    "div": lambda number: (1 / number, 0),
    "add": lambda number: (1, number),
    "sub": lambda number: (1, -number),
}


class Tracing(TorchFunctionMode):
    """torch itself tracks views, as strides over a storage. This notes what each storage is."""

    def __init__(self):
        super().__init__()
        self._storages = {}

    def stored(self, name, shape):
        return self._note(torch.empty(shape, device="meta"), name)

    def describe(self, tensor):
        """Return a view in JSON, whose base is a name, a join, or what cannot be streamed."""
        _, base = self._storages[tensor.untyped_storage()]
        return {
            "base": base,
            "offset": tensor.storage_offset(),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
        }

    def join(self, parts, axis, times=1, plus=0):
        shape = list(parts[0].shape)
        if len(parts) > 1:
            axis %= len(shape)
            shape[axis] = sum(part.shape[axis] for part in parts)
        base = {
            "parts": list(map(self.describe, parts)),
            "axis": axis,
            "times": times,
            "plus": plus,
        }
        return self._note(torch.empty(shape, device="meta"), base)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        first = args[0] if args else None
        if name in ("cat", "concat", "stack") and first and all(map(_is_traced, first)):
            axis = args[1] if args[1:] else kwargs.get("dim", 0)
            return self.join([t.unsqueeze(axis) if name == "stack" else t for t in first], axis)
        if _is_traced(first):
            types = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)]
            if name in _SAME and all(kind.is_floating_point for kind in types):
                return first
            if name in _AFFINE and len(args) == 2 and type(args[1]) in (int, float) and not kwargs:
                return self.join([first], 0, *_AFFINE[name](args[1]))
            if name == "view" and not types:
                function, name = torch.Tensor.reshape, "reshape"
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                raise NotImplementedError(f"it changes a weight in place, with {name}")
        result = function(*args, **kwargs)
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if _is_traced(tensor) and tensor.untyped_storage() not in self._storages:
                if name in ("reshape", "flatten"):
                    return self.join([first], 0).view(tensor.shape)
                self._note(tensor, {"computed": name})
        return result

    def _note(self, tensor, base):
        self._storages[tensor.untyped_storage()] = tensor, base
        return tensor


def _is_traced(value):
    return isinstance(value, torch.Tensor) and value.is_meta
