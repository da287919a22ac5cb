"""Which matrices a calibration studies, and their rounding as a sweep reaches them."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from convert_large.pipeline.execution.experts import Experts
from convert_large.pipeline.execution.lazy_model import LazyModel
from convert_large.pipeline.execution.route import Leg, Route
from convert_large.pipeline.execution.samples import Samples
from convert_large.pipeline.execution.sweep import Sweep
from convert_large.pipeline.graph.signatures import BFLOAT16, FLOAT
from convert_large.pipeline.graph.sites import Kind, Site
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.stages.quantize.calibration.moments import Moments
from convert_large.stages.quantize.calibration.results import PROBE, Matrix, form_of, probe_of
from convert_large.stages.quantize.calibration.study import Product, Study
from convert_large.stages.quantize.choice import Choice
from convert_large.stages.quantize.scheme import Scheme


class Matrices:
    def __init__(self, model: LazyModel, samples: Samples) -> None:
        self._model, self._graph = model, model.graph
        self._feeds_back, self._examples = not samples.is_random, samples.examples
        self.judged: dict[Site, list[Scheme]] = {}
        """Those whose inputs are looked at."""
        self.rounded: dict[Site, list[Scheme]] = {}
        """Those of them that serve nothing but their product, as a tied head does."""

    def choose(self, choice: Choice, whole: Route, half: int | None) -> None:
        """`half` is the type that the model is to compute in, which its scales then get."""
        names = Counter(place.name for place in self._graph.constants.values())
        for tied in choice.ties:
            users = [s for s in tied if s.kind is not Kind.TABLE and s.node in whole.finished]
            if len(users) != 1:  # A matrix that serves several layers would only suit the first.
                continue
            (site,) = users
            is_reached = site.node in whole.sites or self._has_plain_experts(site)
            if is_reached and site in choice.schemes and names[self.name(site)] == 1:
                own = choice.schemes[site].scale_type
                scale_type = half or (FLOAT if own == BFLOAT16 else own)
                self.judged[site] = [
                    replace(s, scale_type=scale_type) for s in choice.schemes_of(site)
                ]
                if all(_is_like(site, other) for other in tied):
                    self.rounded[site] = self.judged[site]

    @property
    def identity(self) -> list[object]:
        return [
            (self.name(site), site in self.rounded, [(form_of(s), s.scale_type) for s in schemes])
            for site, schemes in self.judged.items()
        ]

    def name(self, site: Site) -> str:
        return self._graph.constants[site.weight].name

    def take(self, leg: Leg, sweep: Sweep, folder: Path) -> list[Matrix]:
        """Take a leg of the sweep, and return what became of its matrices."""
        products = self._prepare([site for site in leg.sites if site in self.judged], sweep, folder)
        for site in leg.experts:
            products[site] = self._round_experts(site, sweep, folder)

        def on_band(site: Site, first: int, band: Array) -> None:
            if site in products:
                products[site].add(first, band)

        sweep.take(leg, on_band)
        return [product.result(self._probe(site)) for site, product in products.items()]

    def _prepare(self, sites: list[Site], sweep: Sweep, folder: Path) -> dict[Site, Product]:
        if not sites:
            return {}
        rounded = [site for site in sites if site in self.rounded]
        scheme = self.judged[(rounded or sites)[0]][0]
        study = Study(
            Moments(partial(sweep.inputs, sites[0]), scheme.inner, sweep.spent, self._examples),
            folder,
            scales=bool(rounded) and not sites[0].node.attribute("transA", 0),
            block=scheme.block if rounded and self._feeds_back else None,
        )
        # The order of rounding suits one size of block.
        rounded = [site for site in rounded if self.judged[site][0].block == scheme.block]
        products = {site: self._product(site, rounds=site in rounded) for site in sites}
        for product in products.values():
            product.study = study
        return products

    def _round_experts(self, site: Site, sweep: Sweep, folder: Path) -> Product:
        """Each has statistics of its own, from the rows that are routed to it."""
        (scheme,), experts = self.judged[site], Experts(self._model, sweep, site)
        product, block = self._product(site, rounds=site in self.rounded), scheme.block
        for number in range(scheme.source[0]):
            moments = Moments(
                experts.inputs(number).__iter__, scheme.inner, sweep.spent, self._examples
            )
            product.study = Study(
                moments, folder, scales=False, block=block if self._feeds_back else None
            )
            for first, band in experts.bands(number):
                product.add(first, band)
        return product

    def _has_plain_experts(self, site: Site) -> bool:
        """Whether it is a fused MoE's, all of whose weights are constants."""
        weights = (operand.value for operand in site.step.inputs if operand.slot > 1)
        return site.kind is Kind.EXPERTS and all(map(self._graph.constants.__contains__, weights))

    def _product(self, site: Site, *, rounds: bool) -> Product:
        return Product(self._graph.constants[site.weight], self.judged[site], rounds=rounds)

    def _probe(self, site: Site) -> str:
        first = range(min(PROBE, math.prod(self._graph.shapes[site.weight])))
        return probe_of(*self._model.sample([(self._graph.constants[site.weight], first)]))


def _is_like(site: Site, other: Site) -> bool:
    """Whether another use of the matrix is its twin, as in an If's other branch."""
    uses = ((s.kind, s.weight, s.axis, s.node.attribute("transA", 0)) for s in (site, other))
    return len(set(uses)) == 1
