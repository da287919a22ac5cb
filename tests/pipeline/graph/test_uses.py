"""Formula constants are told from weights, masks and bounds by the slot that they feed."""

import random

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper

from convert_large import convert
from convert_large.pipeline import Plan
from tests import reference
from tests.models import model_of, node, tensor
from tests.operator_cases import RANDOM, operator_cases, outputs_if_runnable, with_weights

BIG = 500_000.0


def formula_of(nodes, values=BIG, **options):
    plan = Plan(model_of(nodes, [tensor("c", values)], **options))
    return next(t.place.formula for t in plan.tensors if t.name == "c")


def function(name, inputs, nodes, **options):
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, ["r"], nodes, imports, **options)


def subgraph(nodes, inputs=(), outputs=("r",), initializers=()):
    infos = [[helper.make_empty_tensor_value_info(n) for n in names] for names in (inputs, outputs)]
    return helper.make_graph(nodes, "sub", *infos, initializers)


@pytest.mark.parametrize(
    ("op", "inputs", "formula"),
    [
        ("Pow", "cx", "Pow input 0"), ("Div", "xc", "Div input 1"), ("Div", "cx", "Div input 0"),
        ("Range", "xcx", "Range input 1"), ("Mod", "xc", "Mod input 1"),
        ("QuantizeLinear", "xc", "QuantizeLinear input 1"),
        ("DequantizeLinear", "xc", "DequantizeLinear input 1"),
        ("BatchNormalization", "xxxxc", "BatchNormalization input 4"),
        ("Mul", "xc", ""), ("Add", "xc", ""), ("Where", "xcx", ""), ("Clip", "xxc", ""),
        ("Max", "xc", ""), ("Equal", "xc", ""), ("MatMul", "xc", ""), ("Pad", "xxc", ""),
        ("OneHot", "xxc", ""), ("QuantizeLinear", "cx", ""),
    ],
)  # fmt: skip
def test_operator_and_slot_decide(op, inputs, formula):
    assert formula_of([node(op, list(inputs), ["y"])]) == formula


def test_rotary_base_is_found_behind_casts_and_arithmetic():
    nodes = [
        node("CastLike", ["c", "x"], ["a"]),
        node("Mul", ["a", "x"], ["b"]),
        node("Pow", ["b", "x"], ["y"]),
    ]
    assert formula_of(nodes) == "Pow input 0"


def test_embedding_that_reaches_a_norm_is_a_weight():
    nodes = [node("Gather", ["c", "x"], ["a"]), node("Pow", ["a", "x"], ["y"])]
    assert formula_of(nodes, np.ones((50, 4))) == ""


def test_table_of_positions_is_a_formula():
    nodes = [node("Mul", ["c", "x"], ["a"]), node("Sin", ["a"], ["y"])]
    assert formula_of(nodes, np.arange(70_000)) == "Sin input 0"


def test_float_that_becomes_an_integer_is_a_formula():
    assert formula_of([node("Cast", ["c"], ["y"], to=TensorProto.INT64)]) == "Cast input 0"
    assert formula_of([node("Cast", ["c"], ["y"], to=TensorProto.FLOAT16)]) == ""


def test_captured_value_counts_unless_it_is_shadowed():
    def branches(*own):
        body = subgraph([node("Pow", ["c", "x"], ["r"])], initializers=own)
        return [node("If", ["x"], ["y"], then_branch=body, else_branch=body)]

    assert formula_of(branches()) == "Pow input 0"
    assert formula_of(branches(tensor("c", 2))) == ""


def test_value_carried_into_a_loop_counts():
    body = subgraph([node("Div", ["x", "d"], ["r"])], ["i", "go", "d"], ["go", "d", "r"])
    assert formula_of([node("Loop", ["x", "", "c"], ["last", "y"], body=body)]) == "Div input 1"


def test_function_shared_by_a_mask_and_a_divisor_keeps_them_apart():
    times = function("Times", ["a", "b"], [node("Mul", ["a", "b"], ["r"])])
    over = function("Over", ["a", "b"], [node("Div", ["a", "b"], ["r"])])
    nodes = [
        node("Times", ["x", "mask"], ["masked"], domain="local"),
        node("Times", ["x", "scale"], ["divisor"], domain="local"),
        node("Over", ["masked", "divisor"], ["y"], domain="local"),
    ]
    constants = [tensor("mask", -BIG), tensor("scale", BIG)]
    plan = Plan(model_of(nodes, constants, functions=[times, over]))
    assert [t.place.formula for t in plan.tensors] == ["", "Div input 1"]


async def test_float_attribute_that_a_function_makes_a_constant_is_clipped(out):
    constant = node("Constant", [], ["k"])
    constant.attribute.add(name="value_float", ref_attr_name="floor", type=AttributeProto.FLOAT)
    body = [constant, node("Max", ["a", "k"], ["r"])]
    floor = function("Floor", ["a"], body, attributes=["floor", "unused"])
    call = node("Floor", ["x"], ["y"], domain="local", floor=-1e9, unused=1e9)
    report = await convert(model_of([call], functions=[floor]), out, clip="all")

    (y,) = reference.session(report.model).run(None, {"x": np.float32([-1e20])})
    assert y == -65504
    assert [finding.tensor for finding in report.changed] == ["Floor.floor"]


async def test_operator_cases_still_run_with_every_possible_tensor_in_a_shard(tmp_path):
    cases = operator_cases()
    # These showed that conditions, and constants equal to a shape, must stay inline.
    telling = [c for c in cases if c.name in ("test_if", "test_spacetodepth_example_expanded")]
    ran = 0
    for case in telling + random.Random(0).sample(cases, 250):
        model = with_weights(case)
        if model and (expected := outputs_if_runnable(model)) is not None:
            report = await convert(model, tmp_path / str(ran), size_threshold=0, clip=False)
            actual = reference.session(report.model).run(None, {})
            if not any(word in case.name for word in RANDOM):
                np.testing.assert_equal(actual, expected, case.name)
            ran += 1
    assert ran > 150
