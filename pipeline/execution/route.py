"""Cut a model into the steps of a sweep, which all batches take before any takes the next."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from convert_large.pipeline.graph.order import reads
from convert_large.pipeline.graph.sites import Kind, Site
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.graph.walk import Node, Scope
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.sizes import MIB

_CONSTANTS_AT_ONCE = 64 * MIB


@dataclass(eq=False)
class Leg:
    """Products that share their input, or a table, or a look at an MoE, or a run of nodes."""

    sites: list[Site] = field(default_factory=list)
    experts: list[Site] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    constant_bytes: int = 0
    needed_after: set[str] = field(default_factory=set)


def result_of(site: Site) -> str:
    """Name what a site's leg makes. Its node, in a later leg, only adds what a Gemm does more."""
    return site.node.outputs[0] + "\0"


def input_of(site: Site) -> str:
    return site.node.inputs[1 if site.kind is Kind.TABLE else 0]


class Route:
    def __init__(
        self,
        graph: TypedGraph,
        sites: Sequence[Site],
        batches: Sequence[Mapping[str, Array]],
        studied: Collection[Site],
        *,
        to_the_end: bool,
    ) -> None:
        """It goes as far as the inputs of the `studied` sites, or `to_the_end`."""
        self._graph, self._batches = graph, batches
        self.all_sites = sites
        self.sites = {site.node: site for site in sites if self._is_streamed(site)}
        self._experts: dict[Node, list[Site]] = {}
        for stacked in (site for site in studied if site.kind is Kind.EXPERTS):
            self._experts.setdefault(stacked.node, []).append(stacked)
        self.branches: dict[Node, Scope] = {}
        """Of each If whose condition is an input, as in a decoder with and without a cache."""
        nodes, needed, kept = list(self._flattened(graph.main)), set[str](), list[Node]()
        self.finished: set[Node] = set()
        """The nodes whose results are needed."""
        for node in reversed(nodes):
            site = self.sites.get(node)
            is_output = to_the_end and not set(node.outputs).isdisjoint(graph.main.outputs)
            if is_output or not needed.isdisjoint(node.outputs):
                self.finished.add(node)
                needed.update(self.reads(node))
            elif site not in studied and node not in self._experts:
                continue
            needed.update([input_of(site)] if site else node.inputs[:2] * (node in self._experts))
            kept.append(node)
        self.legs = self._cut(kept[::-1])
        self.needed = self._mark_needs()
        """The inputs that it reads."""

    def reads(self, node: Node) -> list[str]:
        """Return the names that a node reads in its own leg, but for constants."""
        scope, names = node.scope, list(reads(node))
        if site := self.sites.get(node):
            names = [result_of(site), *filter(None, node.inputs[2:])]
        elif branch := self.branches.get(node):
            scope, names = branch, list(branch.outputs)
        return [name for name in names if scope.resolve(name) not in self._graph.constants]

    def _is_streamed(self, site: Site) -> bool:
        graph, node = self._graph, site.node
        is_table = site.kind is Kind.TABLE and node.op == "Gather"
        return (
            (site.kind is Kind.PRODUCT or is_table)
            and len(graph.shapes[site.weight]) == 2
            and graph.constants[site.weight].is_operand
            and node.scope.resolve(input_of(site)) not in graph.constants
        )

    def _flattened(self, scope: Scope) -> Iterator[Node]:
        for node in self._graph.order[scope]:
            if node.op == "If" and node.inputs[0] in self._batches[0]:
                taken = {bool(np.all(batch[node.inputs[0]])) for batch in self._batches}
                names = {"then_branch" if condition else "else_branch" for condition in taken}
                graphs = [a.g for a in node.proto.attribute if {a.name} == names]
                for branch in (s for s in node.subgraphs if any(s.body is g for g in graphs)):
                    self.branches[node] = branch
                    yield from self._flattened(branch)
            if node.outputs and (scope, node.outputs[0]) not in self._graph.constants:
                yield node

    def _cut(self, nodes: list[Node]) -> list[Leg]:
        legs, siblings = [Leg()], dict[object, Leg]()
        for node in nodes:
            if site := self.sites.get(node):
                shared = node.scope.resolve(input_of(site)), node.attribute("transA", 0)
                if (key := shared if site.kind is Kind.PRODUCT else site) not in siblings:
                    legs += [siblings.setdefault(key, Leg()), Leg()]
                siblings[key].sites.append(site)
            if node in self._experts:
                legs += [Leg(experts=self._experts[node]), Leg()]
            if node in self.finished:
                size = 0 if site or node in self.branches else self._constant_bytes(node)
                if legs[-1].constant_bytes + size > _CONSTANTS_AT_ONCE:
                    legs.append(Leg())
                legs[-1].nodes.append(node)
                legs[-1].constant_bytes += size
        return [leg for leg in legs if leg.sites or leg.experts or leg.nodes]

    def _constant_bytes(self, node: Node) -> int:
        """As float32, and with those of its subgraphs."""
        graph = self._graph
        own = graph.constants.keys() & map(node.scope.resolve, node.inputs)
        inner = (child for scope in node.subgraphs for child in scope.nodes)
        return sum(4 * math.prod(graph.shapes[v]) for v in own) + sum(
            map(self._constant_bytes, inner)
        )

    def _mark_needs(self) -> set[str]:
        needed: set[str] = set()
        for leg in reversed(self.legs):
            leg.needed_after = set(needed)
            for node in reversed(leg.nodes):
                needed.difference_update(node.outputs)
                needed.update(self.reads(node))
            needed.difference_update(map(result_of, leg.sites))
            needed.update(map(input_of, leg.sites))
            needed.update(name for site in leg.experts for name in site.node.inputs[:2])
        return needed
