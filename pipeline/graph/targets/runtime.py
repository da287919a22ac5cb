"""The kernels of an installed onnxruntime provider."""

from collections import defaultdict
from typing import Any

from convert_large.pipeline.errors import SettingsError
from convert_large.pipeline.graph.runtime import import_onnxruntime
from convert_large.pipeline.graph.signatures import FLOAT, FLOAT16, Signature, type_name
from convert_large.pipeline.graph.targets.base import Target

_CPU = "CPUExecutionProvider"


class OnnxRuntime(Target):
    def __init__(self, provider: str) -> None:
        super().__init__()
        try:  # There is no public way to ask.
            kernels = import_onnxruntime().capi._pybind_state.get_all_opkernel_def()
        except AttributeError:
            raise SettingsError("this onnxruntime does not list its kernels.") from None
        providers = {_short(kernel.provider): kernel.provider for kernel in kernels}
        if _short(provider) not in providers:
            raise SettingsError(
                f"the installed onnxruntime lists no kernels for {provider!r}, only for "
                f"{', '.join(sorted(providers))}."
            )
        self.name = f"onnxruntime:{_short(provider)}"
        self._provider = providers[_short(provider)]
        self._kernels: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for kernel in kernels:
            if kernel.provider == self._provider:
                self._kernels[kernel.domain, kernel.op_name].append(kernel)

    def has_kernel(self, domain: str, op: str, data_type: int) -> bool:
        return any(
            self._serving(data_type).intersection(types)
            for kernel in self._kernels[domain, op]
            for types in kernel.type_constraints.values()
        )

    def _serving(self, data_type: int) -> set[str]:
        """The CPU provider casts up where it has no FP16 kernel."""
        casts_up = data_type == FLOAT16 and self._provider == _CPU
        return {type_name(data_type), type_name(FLOAT if casts_up else data_type)}

    def _runs(self, signature: Signature, variables: frozenset[str], data_type: int) -> bool:
        wanted = self._serving(data_type)
        version = signature.schema.since_version if signature.schema else 1
        return any(
            kernel.version_range[0] <= version <= kernel.version_range[1]
            and all(wanted & set(kernel.type_constraints.get(v, wanted)) for v in variables)
            for kernel in self._kernels[signature.domain, signature.op]
        )


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")
