"""Give the graph its new types, with a Cast wherever a value's type is not the one wanted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import helper

from convert_large.pipeline import Plan
from convert_large.pipeline.graph.annotations import mend_value_info
from convert_large.pipeline.graph.editing import Editor, body
from convert_large.pipeline.graph.flow import Operand
from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.graph.signatures import BFLOAT16, FLOAT, FLOAT16, FLOATS
from convert_large.pipeline.graph.uses import A_FEW
from convert_large.pipeline.graph.walk import Node, Scope, Value
from convert_large.pipeline.numbers.dtypes import numpy_dtype
from convert_large.stages.cast.new_types import HEADROOM, NewTypes

_SUFFIXES: dict[int, str] = {FLOAT: "fp32", FLOAT16: "fp16", BFLOAT16: "bf16"}


class Rewrite:
    """Values keep their names, so that a converted model can be compared with its source."""

    def __init__(self, plan: Plan, typing: NewTypes) -> None:
        self._plan, self._typing, self._half = plan, typing, typing.half
        self._flow, self._graph = typing.flow, typing.flow.graph
        self._editor = Editor(self._graph)
        self._versions: dict[Value, dict[int, str]] = defaultdict(dict)
        """The name of a value in each type that it is made or stored in."""
        self._casts: dict[tuple[Scope, Value, int], str] = {}
        self._factors: dict[tuple[Scope, float], str] = {}
        self._output_names: dict[Value, dict[int, str]] = {}
        self._storage = self._choose_storage()

    def _changes_anything(self) -> bool:
        types, typing = self._graph.types, self._typing
        return (
            bool(typing.scaled)
            or any(types[value] != data_type for value, data_type in typing.made.items())
            or any(stored != [types[value]] for value, stored in self._storage.items())
            or any(self._wanted(operand) != operand.data_type for operand in self._operands())
        )

    def apply(self) -> bool:
        """Say whether there was anything to change."""
        if not self._changes_anything():
            return False
        main = self._graph.main
        for operand in self._outputs(main):
            name = main.outputs[operand.slot]
            self._output_names.setdefault(operand.value, {}).setdefault(self._wanted(operand), name)
        for value, stored in self._storage.items():
            self._store(value, stored)
        self._rewrite(main)
        self._editor.finish()
        self._plan.model = self._graph.model
        mend_value_info(self._graph)
        return True

    def _retype(self, place: Place, data_type: int) -> None:
        self._plan.retype(place, numpy_dtype(data_type))

    def _wanted(self, operand: Operand) -> int:
        return self._typing.wanted.get(operand.use, operand.data_type)

    def _outputs(self, scope: Scope) -> Iterator[Operand]:
        return filter(None, (self._flow.operand((scope, i)) for i in range(len(scope.outputs))))

    def _operands(self) -> Iterator[Operand]:
        yield from (operand for step in self._flow.steps for operand in step.inputs)
        for scope in self._graph.order:
            yield from self._outputs(scope)

    def _choose_storage(self) -> dict[Value, list[int]]:
        """Return the types to store each constant in. The first keeps the constant's name."""
        graph = self._graph
        wanted: dict[Value, set[Any]] = defaultdict(set)
        named: dict[Value, int] = {}
        for operand in self._operands():
            value, (user, slot) = operand.value, operand.use
            if value not in graph.constants:
                continue
            if isinstance(user, Scope) and user.outputs[slot] != value[1]:
                wanted[value].add(graph.types[value])  # The source's own Cast makes the output.
                continue
            wanted[value].add(self._wanted(operand))
            if user is graph.main:
                named[value] = self._wanted(operand)
        storage = {}
        for value, types in wanted.items():
            source = graph.types[value]
            # A Cast at run time is exact when it widens, and could overflow when it narrows.
            widens = source == self._half and self._flow.count(value) > A_FEW
            if widens or value in self._typing.stored_half:
                types = {self._half} | (types - {FLOAT})
            first = named.get(value, source)
            types |= {named[value]} if value in named else set()
            storage[value] = sorted(types, key=lambda data_type: (data_type != first, data_type))
        return storage

    def _store(self, value: Value, stored: list[int]) -> None:
        (scope, name), source = value, self._graph.types[value]
        places = {stored[0]: self._graph.constants[value]}
        self._versions[value][stored[0]] = str(name)
        for data_type in stored[1:]:
            twin = self._versions[value][data_type] = self._name_for(value, data_type)
            places[data_type] = self._editor.copy_constant(value, twin)
        for data_type, place in places.items():
            if data_type != source:
                self._retype(place, data_type)
        if isinstance(index := scope.definitions[str(name)], int):  # It is listed as an input too.
            body(scope).input[index].type.tensor_type.elem_type = stored[0]

    def _rewrite(self, scope: Scope) -> None:
        graph = body(scope)
        for info in graph.input:
            if (value := (scope, info.name)) in self._typing.made:
                info.type.tensor_type.elem_type = self._typing.made[value]
                self._versions[value][self._typing.made[value]] = info.name
        for node in self._graph.order[scope]:
            if not node.outputs or (scope, node.outputs[0]) not in self._flow.aliases:
                self._rewrite_node(node)
        results: set[str] = set()
        for operand in self._outputs(scope):
            info, data_type = graph.output[operand.slot], self._wanted(operand)
            if info.name not in results or scope is not self._graph.main:
                info.name = self._make_result(scope, operand.value, data_type, info.name, results)
            results.add(info.name)
            if data_type != operand.data_type:
                info.type.tensor_type.elem_type = data_type

    def _make_result(
        self, scope: Scope, value: Value, data_type: int, name: str, taken: set[str]
    ) -> str:
        """The main graph's outputs keep their names. A subgraph's must be its own, and distinct."""
        versions = self._versions_of(value)
        if scope is self._graph.main:
            if self._get(scope, value, data_type) == name:
                return name
        elif versions.get(data_type) == name and name not in taken:
            return name
        else:
            name = self._editor.fresh_name(f"{value[1]}_{_SUFFIXES[data_type]}")
        if data_type in versions:
            return self._editor.add(scope, "Identity", [versions[data_type]], name)
        return self._editor.add(scope, "Cast", [next(iter(versions.values()))], name, to=data_type)

    def _rewrite_node(self, node: Node) -> None:
        scope, proto, scaled = node.scope, node.proto, self._typing.scaled.get(node, ())
        if node.op == "CastLike" and len(node.inputs) == 2:
            self._replace_cast_like(node)
        for slot in range(len(proto.input)):
            if not (operand := self._flow.operand((node, slot))):
                continue
            if 0 in node.facts.ignored:
                proto.input[slot] = next(iter(self._versions_of(operand.value).values()))
                continue
            name = self._get(scope, operand.value, self._wanted(operand))
            proto.input[slot] = self._scale_down(scope, name) if slot in scaled else name
        for subgraph in node.subgraphs:
            self._rewrite(subgraph)
        self._editor.keep(node)
        for slot, name in enumerate(node.outputs):
            data_type = self._typing.made.get(value := (scope, name), self._graph.types.get(value))
            if (
                value in self._graph.constants
                or not isinstance(data_type, int)
                or data_type not in FLOATS
            ):
                continue
            if scope is self._graph.main and self._is_output_in_other_type(value, data_type):
                name = self._name_for(value, data_type)
            self._versions[value][data_type] = name
            proto.output[slot] = self._scale_up(scope, name) if scaled else name
            if node.facts.retypable and self._graph.types[value] != data_type:
                self._set_result_type(node, data_type)

    def _replace_cast_like(self, node: Node) -> None:
        """Its second input only lends a type, which may be about to change."""
        like = self._flow.operand((node, 1))
        if like:
            node.proto.op_type = "Cast"
            del node.proto.input[1]
            node.proto.attribute.append(helper.make_attribute("to", like.data_type))

    def _set_result_type(self, node: Node, data_type: int) -> None:
        for attribute in node.proto.attribute:
            if attribute.name == "to":
                attribute.i = data_type
            elif attribute.name == "value":
                self._retype(Place(attribute.t, node.outputs[0]), data_type)

    def _is_output_in_other_type(self, value: Value, data_type: int) -> bool:
        names = self._output_names.get(value)
        return names is not None and any(n == value[1] for t, n in names.items() if t != data_type)

    def _versions_of(self, value: Value) -> dict[int, str]:
        source = self._graph.types[value]
        assert isinstance(source, int)
        return self._versions.get(value) or {source: str(value[1])}

    def _get(self, scope: Scope, value: Value, data_type: int) -> str:
        """Return the name of a value in a type, casting it here unless that has been done."""
        versions = self._versions_of(value)
        if data_type in versions:
            return versions[data_type]
        outer: Scope | None = scope
        while outer:
            if name := self._casts.get((outer, value, data_type)):
                return name
            outer = outer.parent
        name = self._name_for(value, data_type, scope)
        self._editor.add(scope, "Cast", [next(iter(versions.values()))], name, to=data_type)
        self._casts[scope, value, data_type] = name
        return name

    def _name_for(self, value: Value, data_type: int, scope: Scope | None = None) -> str:
        names = self._output_names.get(value, {})
        if (scope or value[0]) is self._graph.main and data_type in names:
            return names[data_type]
        return self._editor.fresh_name(f"{value[1]}_{_SUFFIXES[data_type]}")

    # Both Muls are float32, outside the Casts. Inside, onnxruntime would fuse them away.

    def _scale_down(self, scope: Scope, name: str) -> str:
        editor, factor = self._editor, self._factor(scope, 1 / HEADROOM)
        small = editor.add(scope, "Mul", [name, factor], editor.fresh_name(f"{name}_scaled"))
        return editor.add(scope, "Cast", [small], editor.fresh_name(f"{small}_fp16"), to=FLOAT16)

    def _scale_up(self, scope: Scope, name: str) -> str:
        """Make `name` from a scaled result, and return the name for that."""
        editor, factor = self._editor, self._factor(scope, HEADROOM)
        half, small = editor.fresh_name(f"{name}_scaled_fp16"), editor.fresh_name(f"{name}_scaled")
        editor.add(scope, "Cast", [half], small, to=FLOAT)
        editor.add(scope, "Mul", [small, factor], name)
        return half

    def _factor(self, scope: Scope, factor: float) -> str:
        if (scope, factor) not in self._factors:
            values = np.array(factor, np.float32)
            self._factors[scope, factor] = self._editor.add_constant(scope, "headroom", values)
        return self._factors[scope, factor]
