"""Find where the factors on a product's input can go, so that they need no Mul of their own."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

from convert_large.pipeline.graph.anatomy import Anatomy
from convert_large.pipeline.graph.flow import Step
from convert_large.pipeline.graph.signatures import BFLOAT16
from convert_large.pipeline.graph.sites import Site
from convert_large.pipeline.graph.walk import Value

_KEEP_FACTORS = ("Relu", "LeakyRelu", "Identity", "Reshape", "Flatten")
_LAST_AXIS_NORMS = ("LayerNormalization", "RMSNormalization")


class Homes(NamedTuple):
    """Constants to multiply by the factors, and products whose scales are."""

    constants: tuple[Value, ...] = ()
    products: tuple[Site, ...] = ()


class Folding:
    """`products` are those whose scales may change, and `fixed` the constants that may not."""

    def __init__(
        self, anatomy: Anatomy, products: Mapping[Step, Site], fixed: Container[Value]
    ) -> None:
        self._fixed = fixed
        self._flow, self._products, self._outputs = anatomy.flow, products, set(anatomy.outputs)

    def homes(self, value: Value, readers: set[Step], width: int) -> Homes | None:
        """Return what to multiply so that a value is, if only the `readers` would notice."""
        step = self._flow.maker.get(value)
        if (
            not step
            or step.frozen
            or step.outputs[0] != value
            or not self._is_only_for(value, readers)
        ):
            return None
        slots = {operand.slot: operand.value for operand in step.inputs}

        def with_vectors(homes: Homes | None, *wanted: int) -> Homes | None:
            vectors = [slots[slot] for slot in wanted if slot in slots]
            fit = all(self._is_own_vector(vector, step, width) for vector in vectors)
            return (
                homes._replace(constants=(*homes.constants, *vectors))
                if homes is not None and fit
                else None
            )

        def behind(slot: int) -> Homes | None:
            return self.homes(slots[slot], {step}, width) if slot in slots else None

        if site := self._products.get(step):
            fits = self._flow.graph.shapes[site.weight][1 - site.axis] == width
            return with_vectors(Homes(products=(site,)), 2) if fits else None
        if step.op.endswith(_LAST_AXIS_NORMS) and step.facts.learned:
            gain, bias = (
                (2, 3) if step.facts.sums else (1, 2)
            )  # A fused sum's own bias comes first.
            has_bias = "Simplified" not in step.op
            return with_vectors(Homes(), gain, *[bias] * has_bias) if gain in slots else None
        if step.op in _KEEP_FACTORS:
            return behind(0)
        if step.op in ("Mul", "Add") and len(set(slots.values())) == 2:
            for one, other in ((0, 1), (1, 0)):
                if step.op == "Add":
                    found = with_vectors(Homes(), one) and with_vectors(behind(other), one)
                else:
                    found = with_vectors(Homes(), one) or behind(one)
                if found:
                    return found
        return None

    def _is_only_for(self, value: Value, readers: set[Step]) -> bool:
        uses = self._flow.readers[value]
        return value not in self._outputs and len(uses) == len(readers) and readers == set(uses)

    def _is_own_vector(self, value: Value, step: Step, width: int) -> bool:
        """BF16 is too coarse to hold the result."""
        graph = self._flow.graph
        return (
            value in graph.constants
            and graph.constants[value].is_operand
            and graph.shapes[value][-1:] == (width,)
            and not self._flow.is_matrix(value)
            and graph.types[value] != BFLOAT16
            and value not in self._fixed
            and self._is_only_for(value, {step})
        )
