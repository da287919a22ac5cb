"""Split: give each large tensor its address in a data file."""

from convert_large.pipeline import Plan, SettingsError, Stage, Tensor
from convert_large.pipeline.numbers.sizes import (
    GIB,
    KIB,
    MIB,
    PAGE,
    Size,
    format_size,
    parse_size,
    round_up,
)
from convert_large.pipeline.stage import Phase
from convert_large.pipeline.storage.file_names import NAMINGS, shard_name
from convert_large.pipeline.tensor import Address

_DEFAULT_THRESHOLD = 1024
_DEFAULT_SHARD_SIZE = 10 * GIB
_BROWSER_BUFFER = 0x7FE00000  # Chrome's largest ArrayBuffer
_BROWSER_FILES = 100  # transformers.js's MAX_EXTERNAL_DATA_CHUNKS


class Split(Stage):
    """Lay tensors out in shards, in graph order. A chunk's `address` follows from its tensor's."""

    _phase = Phase.LAYOUT

    def __init__(
        self,
        max_shard_size: Size | None = None,
        size_threshold: Size | None = None,
        naming: str = "qefficient",
    ) -> None:
        if naming not in NAMINGS:
            raise SettingsError(f"`naming` must be {' or '.join(NAMINGS)}, not {naming!r}.")
        if max_shard_size is None:
            max_shard_size = _BROWSER_BUFFER if naming == "transformers-js" else _DEFAULT_SHARD_SIZE
        if size_threshold is None:
            size_threshold = _DEFAULT_THRESHOLD
        self._limit = parse_size(max_shard_size, "`max_shard_size`", minimum=1)
        self._threshold = parse_size(size_threshold, "`size_threshold`")
        self._naming = naming
        self.identity = {
            "max_shard_size": self._limit,
            "size_threshold": self._threshold,
            "naming": naming,
        }

    def plan(self, plan: Plan) -> None:
        plan.merge_ties(self._moves_out)
        external = [tensor for tensor in plan.tensors if self._moves_out(tensor)]
        shard, end = "", 0
        for tensor in external:
            # Windows maps files at multiples of 64 KiB, which only large tensors are worth.
            offset = round_up(end, 64 * KIB if tensor.nbytes >= MIB else PAGE)
            if not shard or offset + tensor.nbytes > self._limit:
                shard, offset = shard_name(plan.name, len(plan.shards), self._naming), 0
            plan.shards[shard] = end = offset + tensor.nbytes
            for named in (tensor, *tensor.ties):
                named.address = Address(shard, offset)
                named.place.refer_to(shard, offset, tensor.nbytes)
        self._check(plan, external)

    def _moves_out(self, tensor: Tensor) -> bool:
        return tensor.nbytes > self._threshold and not tensor.place.inline

    def _check(self, plan: Plan, external: list[Tensor]) -> None:
        for_browser = self._naming == "transformers-js"
        if for_browser and len(plan.shards) > _BROWSER_FILES:
            raise SettingsError(
                f"this makes {len(plan.shards)} shards, but transformers.js loads at most "
                f"{_BROWSER_FILES}. Raise `max_shard_size`."
            )
        if oversized := [tensor for tensor in external if tensor.nbytes > self._limit]:
            largest = max(oversized, key=lambda tensor: tensor.nbytes)
            others = f" So do {len(oversized) - 1} more." if len(oversized) > 1 else ""
            plan.notices.append(
                f"A tensor cannot span files, so {largest.name!r} ({format_size(largest.nbytes)}) "
                f"gets a shard of its own, larger than {format_size(self._limit)}.{others}"
            )
        if for_browser and max(plan.shards.values(), default=0) > _BROWSER_BUFFER:
            plan.notices.append(
                f"Chrome cannot load a shard of more than {format_size(_BROWSER_BUFFER)}."
            )
