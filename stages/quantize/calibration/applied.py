"""Match a calibration's results with the graph that the Quantize stage gets."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from convert_large.pipeline import Loss, Plan, SettingsError, Tensor
from convert_large.pipeline.graph.flow import Step
from convert_large.pipeline.graph.sites import Kind, Site
from convert_large.pipeline.graph.walk import Value
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.stages.quantize.calibration.folding import Folding
from convert_large.stages.quantize.calibration.results import (
    PROBE,
    Calibration,
    Matrix,
    Rounded,
    form_of,
    probe_of,
)
from convert_large.stages.quantize.choice import Choice
from convert_large.stages.quantize.packing import Blocks, paired
from convert_large.stages.quantize.scheme import Scheme


class Applied:
    """It marks the choice's schemes whose blocks come from the calibration."""

    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self.by_name = {matrix.name: matrix for matrix in calibration.matrices}
        self.rounded: dict[str, Rounded] = {}
        self.folded: dict[Tensor, str] = {}
        """The gains and biases that take an input's factors in, with the name of its matrix."""

    def factors(self, name: str, count: int) -> Array:
        return self.calibration.factors(self.by_name[name], count)

    def mark(self, plan: Plan, choice: Choice) -> dict[Site, Array]:
        """Return the factors that are left for a Mul."""
        self.folded = {}
        sites: dict[Value, list[Site]] = defaultdict(list)
        for site in choice.schemes:
            sites[site.weight].append(site)
        matrices: dict[Site, Matrix] = {}
        for weight, users in sites.items():
            tensor = plan.tensor_at(choice.graph.constants[weight])
            matrix = tensor and self.by_name.get(tensor.root.name)
            if tensor and matrix and all(_suits(matrix, choice, site) for site in users):
                if self.calibration.folder:
                    _check_unchanged(plan, choice, weight, tensor, matrix)
                matrices |= dict.fromkeys(users, matrix)
        for site, matrix in matrices.items():
            for schemes, rounded in zip(
                (choice.schemes, choice.values), matrix.rounded, strict=False
            ):
                schemes[site] = replace(schemes[site], rounded=rounded.file)
                self.rounded[rounded.file] = rounded
        return self._fold(
            plan,
            choice,
            matrices,
            {s.step: s for s in matrices if sites[s.weight] == [s] and s.kind is Kind.PRODUCT},
        )

    def _fold(
        self, plan: Plan, choice: Choice, matrices: dict[Site, Matrix], products: dict[Step, Site]
    ) -> dict[Site, Array]:
        if not matrices:
            return {}
        siblings: dict[tuple[Value, str], list[Site]] = defaultdict(list)
        for site, matrix in matrices.items():
            if matrix.factors:
                siblings[site.step.inputs[0].value, matrix.factors].append(site)
        folding, left = Folding(choice.anatomy, products, choice.fixed), dict[Site, Array]()
        for (value, _), group in siblings.items():
            name, width = matrices[group[0]].name, choice.schemes[group[0]].inner
            if (homes := folding.homes(value, {site.step for site in group}, width)) is None:
                left |= dict.fromkeys(group, self.factors(name, width))
                continue
            for constant in homes.constants:
                tensor = plan.tensor_at(choice.graph.constants[constant])
                assert tensor
                self.folded[tensor] = name
            for schemes in (choice.schemes, choice.values):
                schemes |= {
                    s: replace(schemes[s], folded=name) for s in homes.products if s in schemes
                }
        return left

    def blocks(self, scheme: Scheme, first: int, rows: int) -> tuple[Blocks, Rounded]:
        """Return the blocks of some rows of the source. The first bear the whole matrix's loss."""
        known = self.rounded[scheme.rounded]
        blocks = self.calibration.blocks(known, scheme, first, rows)
        codes, scales, zeros = (blocks[name].copy() for name in ("codes", "scale", "zero"))
        if scheme.folded:
            outputs = (
                range(first, first + rows) if scheme.axis else scheme.only or range(scheme.columns)
            )
            scales *= self.factors(scheme.folded, scheme.source[1 - scheme.axis])[outputs, None]
        codes = low_codes = codes.view(np.uint8)
        if scheme.in_halves:
            codes, low_codes = paired(codes >> 4), paired(codes & 15)
        loss = Loss() if first else Loss(known.error, known.norm)
        return Blocks(codes, low_codes, scales, zeros, loss, known.largest), known


def _suits(matrix: Matrix, choice: Choice, site: Site) -> bool:
    forms = [form_of(scheme) for scheme in choice.schemes_of(site)]
    return site.kind in (Kind.PRODUCT, Kind.EXPERTS) and forms == [
        rounded.form for rounded in matrix.rounded
    ]


def _check_unchanged(
    plan: Plan, choice: Choice, weight: Value, tensor: Tensor, matrix: Matrix
) -> None:
    (values,) = plan.sample([(choice.graph.constants[weight], range(min(PROBE, tensor.size)))])
    changes = {how for t in tensor.lineage() for stage, how in t.treatments if stage}
    if changes - {"cast"} or probe_of(values) != matrix.probe:
        raise SettingsError(
            f"{tensor.name!r} is not what it was in calibration. That must be made from the same "
            "source, and only Cast may change a weight before Quantize."
        )
