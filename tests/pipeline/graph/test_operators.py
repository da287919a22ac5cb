"""The table of operators, held against the installed schemas."""

import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

from convert_large import convert
from convert_large.pipeline.graph.operators import MICROSOFT, TABLE, UNKNOWN, operator_of
from tests import half
from tests.models import F32, ROWS, chain, model_of, weight

DOMAINS = ("", "ai.onnx.ml", MICROSOFT)
SCHEMAS = {
    (schema.domain, schema.name): schema
    for schemas in (get_all_operator_schema(), onnx.defs.get_all_schemas_with_history())
    for schema in sorted(schemas, key=lambda schema: schema.since_version)
    if schema.domain in DOMAINS
}


def test_table_has_every_operator_and_no_other():
    assert [key for key in SCHEMAS if operator_of(*key) is UNKNOWN] == []
    assert TABLE.keys() <= SCHEMAS.keys()


def test_every_listed_input_exists_and_masks_are_biases():
    for key, facts in TABLE.items():
        inputs = SCHEMAS[key].inputs
        for slots in vars(facts).values():
            assert not isinstance(slots, list) or max(slots) < len(inputs), key
        assert facts.mask is None or inputs[facts.mask].name in ("attn_mask", "attention_bias")


def test_only_what_computes_nothing_runs_on_quantized_integers():
    on_integers = {op for (_, op), facts in TABLE.items() if facts.integer_bits}
    inert = {op for (_, op), f in TABLE.items() if f.moves or f.looks_up or f.selects}
    assert on_integers - inert == {"Resize"}  # Its nearest mode.


@pytest.mark.parametrize("op", ["Exp", "Expm1", "Log", "Log1p"])
async def test_kin_are_treated_alike(op, out):
    nodes = chain(f"g = MatMul x a \n h = Relu g \n r = {op} h \n y = MatMul r b")
    model = model_of(nodes, [weight("a"), weight("b")], *ROWS, opset=onnx.defs.onnx_opset_version())
    report = await convert(model, out, dtype="fp16")
    assert (half.types_of(onnx.load(report.model))["r"], report.retyped) == (F32, {"float16": 2})


def test_table_of_fused_operators_agrees_with_onnxruntimes_schemas():
    schemas = {(s.domain, s.name): s for s in get_all_operator_schema() if s.since_version == 1}
    for key in (key for key, facts in TABLE.items() if facts.types):
        (inputs, outputs, *_), takes_bf16 = TABLE[key].types.split(), "bf16" in TABLE[key].types
        schema = schemas[key]
        for letters, slots in ((inputs, schema.inputs), (outputs, schema.outputs)):
            for letter, slot in zip(letters, slots, strict=True):
                kinds = {
                    "T": "tensor(float16)" in slot.types,
                    "-": "tensor(float)" not in slot.types,
                }
                assert kinds.get(letter, not any(kinds.values())), (key, slot.name)
                assert letter != "T" or takes_bf16 == ("tensor(bfloat16)" in slot.types), key
