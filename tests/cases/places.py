"""Valid models: where the tensors sit."""

from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, helper
from onnx.helper import make_node as node
from onnx.numpy_helper import from_array

from tests.cases.building import (
    OUTLIER,
    WIDTH,
    Case,
    branch,
    constant,
    function,
    info,
    int64,
    linear,
    model,
    projections,
    sparse_model,
    valid,
)


@valid
def constant_nodes(case: Case) -> None:
    """Weights in Constant nodes whose tensor names are empty, repeated or another value's."""
    names = {"a": "", "b": "", "c": "value", "d": "value", "e": "a"}
    nodes = [constant(output, case.weight(name)) for output, name in names.items()]
    case.runnable(model([*nodes, *projections(list(names))]))


@valid
def constant_nodes_external(case: Case) -> None:
    """Unnamed Constant tensors stored in a data file."""
    nodes = [constant(output, case.external(case.weight(""))) for output in "ab"]
    case.runnable(model([*nodes, *projections(["a", "b"])]))


@valid
def constant_value_floats(case: Case) -> None:
    """Out-of-range constants that are plain attributes rather than tensors."""
    nodes = [
        node("Constant", [], ["flat"], value_floats=[OUTLIER, *case.values(WIDTH**2 - 1).tolist()]),
        node("Constant", [], ["shape"], value_ints=[WIDTH, WIDTH]),
        node("Constant", [], ["floor"], value_float=-1e9),
        node("Reshape", ["flat", "shape"], ["w"]),
        node("MatMul", ["x", "w"], ["product"]),
        node("Max", ["product", "floor"], ["y"]),
    ]
    case.runnable(model(nodes))


@valid
def if_branches(case: Case) -> None:
    """Sibling branches whose different weights share one name; one is external."""
    branches: dict[str, Any] = {
        "then_branch": branch(case.weight("w")),
        "else_branch": branch(case.external(case.weight("w"))),
    }
    nodes = [
        node("Not", ["flag"], ["opposite"]),
        node("If", ["flag"], ["first"], **branches),
        node("If", ["opposite"], ["second"], **branches),
        node("Sub", ["first", "second"], ["y"]),
    ]
    case.runnable(model(nodes, inputs=[info("flag", [], TensorProto.BOOL)]), flag=np.array(True))


@valid
def loop_with_nested_if(case: Case) -> None:
    """A Loop body that uses its own weight, an outer one, and two more inside an If."""
    branches: dict[str, Any] = {f"{s}_branch": branch(case.weight("w")) for s in ("then", "else")}
    nodes = [
        node("Identity", ["go"], ["again"]),
        node("Cast", ["step"], ["later"], to=TensorProto.BOOL),
        node("If", ["later"], ["nested"], **branches),
        node("MatMul", ["x", "inner"], ["own"]),
        node("MatMul", ["x", "outer"], ["captured"]),
        node("Sum", ["total", "nested", "own", "captured"], ["next"]),
    ]
    body = helper.make_graph(
        nodes,
        "body",
        [info("step", [], TensorProto.INT64), info("go", [], TensorProto.BOOL), info("total")],
        [info("again", [], TensorProto.BOOL), info("next")],
        [case.weight("inner")],
    )
    weights = [int64("trips", 2), from_array(np.array(True), "start"), case.weight("outer")]
    case.runnable(model([node("Loop", ["trips", "start", "x"], ["y"], body=body)], weights))


@valid
def scan_body(case: Case) -> None:
    """A Scan body with an external weight."""
    body = helper.make_graph(
        [node("MatMul", ["row", "w"], ["mapped"])],
        "body",
        [info("row", [WIDTH])],
        [info("mapped", [WIDTH])],
        [case.external(case.weight("w"))],
    )
    case.runnable(model([node("Scan", ["x"], ["y"], body=body, num_scan_inputs=1)]))


@valid
def local_function(case: Case) -> None:
    """A function with one inline and one external Constant."""
    nodes = [constant("a", case.weight("")), constant("b", case.external(case.weight("")))]
    result = model([node("Dense", ["x"], ["y"], domain="local")])
    result.functions.append(function([*nodes, *projections(["a", "b"])]))
    case.runnable(result)


@valid
def function_attributes(case: Case) -> None:
    """A function whose weight is an attribute: an external default, overridden by one call."""
    reference = node("Constant", [], ["w"])
    reference.attribute.add(name="value", ref_attr_name="weight", type=AttributeProto.TENSOR)
    default = helper.make_attribute("weight", case.external(case.weight("")))
    nodes = [
        node("Dense", ["x"], ["first"], domain="local"),
        node("Dense", ["x"], ["second"], domain="local", weight=case.weight("")),
        node("Sub", ["first", "second"], ["y"]),
    ]
    result = model(nodes)
    result.functions.append(function([reference, *projections(["w"])], attribute_protos=[default]))
    case.runnable(result)


@valid
def sparse_inline(case: Case) -> None:
    """A sparse initializer and a sparse Constant."""
    case.runnable(sparse_model(case, external=False))


@valid
def sparse_external(case: Case) -> None:
    """Sparse tensors whose values are in a data file."""
    case.runnable(sparse_model(case, external=True))


@valid
def training_info(case: Case) -> None:
    """An external tensor in a training graph."""
    result = linear(case.weights())
    update = helper.make_graph(
        [node("Neg", ["momentum"], ["updated"])],
        "update",
        [],
        [info("updated", [WIDTH, WIDTH])],
        [case.external(case.weight("momentum"))],
    )
    result.training_info.add(algorithm=update).update_binding.add(key="momentum", value="updated")
    case.runnable(result)


@valid
def initializers_as_inputs(case: Case) -> None:
    """IR version 3, where every initializer is also a graph input."""
    weights = case.weights()
    inputs = [info(weight.name, weight.dims) for weight in weights]
    case.runnable(linear(weights, inputs=inputs, opset=8, ir_version=3))


@valid
def custom_domain(case: Case) -> None:
    """An operator no runtime knows, with tensor-list and graph-list attributes."""
    tensors = [case.weight(""), case.external(case.weight(""))]
    graphs = [branch(case.weight("w")), branch(case.external(case.weight("w")))]
    custom = node("Mix", ["x", "kernel"], ["y"], domain="com.example", tables=tensors, arms=graphs)
    case.save(model([custom], [case.weight("kernel")]))


@valid
def no_weights(case: Case) -> None:
    """Nothing to convert or to move."""
    case.runnable(model([node("Relu", ["x"], ["y"])]))
