"""Build a checkpoint's graph without its weights: `build.py FOLDER`, in a process of its own.

The folder holds `request.json`. It gets `graph.onnx`, `constants` and `answer.json`. Nothing of
convert-large is imported here, and nothing that is imported here is anywhere else.
"""
# The libraries are not installed where the types are checked.
# mypy: ignore-errors

import dataclasses
import gc
import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

if __name__ == "__main__":
    gc.disable()  # Much of the time would go to looking through the imported modules.

import mobius
import onnx_ir as ir
import transformers
from mobius.integrations.ort_genai import write_ort_genai_config

Tracing = runpy.run_path(str(Path(__file__).with_name("tracing.py")))["Tracing"]
rotary = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("rotary.py"))))
tidy = runpy.run_path(str(Path(__file__).with_name("tidying.py")))["tidy"]
_LARGE = 64 * 1024
_GENAI_TYPES = ("llama", "mistral", "qwen2", "gemma", "phi", "phi3")  # It refuses unknown ones.


class RefusedError(Exception):
    pass


def build(folder, request):
    (folder / "config.json").write_text(json.dumps(request["config"]))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    standard = choose_form(config, request["safe"]) == "standard"
    # Apart, the values' projection can get more bits than those of the queries and keys.
    settings = {"name": "apart", "qkv_pack_dtypes": frozenset()}
    mobius.register_ep(dataclasses.replace(mobius.get_ep("cpu"), **settings), overwrite=True)
    modules = []

    class Kept(mobius.registry.get(request["config"]["model_type"])):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            modules.append(self)

    with rotary.deferred(config) as tables:
        package = mobius.build(
            str(folder),
            module_class=Kept,
            dtype="f32",
            load_weights=False,
            trust_remote_code=False,
            execution_provider="onnx-standard" if standard else "apart",
        )
    if len(package) != 1:
        raise RefusedError(f"it has several parts: {', '.join(package)}")
    (model,) = package.values()
    tracing, (module,) = Tracing(), modules
    weights = {name: tracing.stored(name, shape) for name, shape in request["shapes"].items()}
    with tracing:
        weights = getattr(module, "preprocess_weights", dict)(weights)
    tidy(model, standard)
    if scalar := getattr(config, "query_pre_attn_scalar", None):  # Overlooked in Gemma 3 27B.
        for node in (n for n in model.graph if n.op_type in ("Attention", "GroupQueryAttention")):
            node.attributes["scale"] = ir.AttrFloat32("scale", scalar**-0.5)
    views = point_at(model.graph, weights, tracing)
    answer = {"views": views, "files": runtime_files(package, folder, request)}
    answer["waves"] = rotary.waves_in(model.graph, tables)
    answer["constants"] = save(model, {*views, *answer["waves"]}, folder)
    return answer


def choose_form(config, safe):
    """Return the first form of graph that is known to be right with all of these settings."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        usual = config.max_position_embeddings / rope["original_max_position_embeddings"]
        if rope.get("attention_factor") or (rope.get("factor") or usual) != usual:
            raise RefusedError("its graph is wrong where LongRoPE has a factor of its own")
    for form, limits in safe.items():
        found = ((name, setting(config, name)) for name in limits)
        if not (unsafe := [f"{n} is {value!r}" for n, value in found if value not in limits[n]]):
            return form
    raise RefusedError(f"the graph of a {config.model_type} is wrong where {unsafe[0]}")


def setting(config, name):
    """Return a value as transformers understands it. A name may be a path, as in `a.b`."""
    first, *rest = name.split(".")
    value, longest = getattr(config, first, None), getattr(config, "max_position_embeddings", 0)
    for key in rest:
        value = (value or {}).get(key)
    never_slides = name == "sliding_window" and value and longest and value >= longest
    return None if never_slides else json.loads(json.dumps(value))


def point_at(graph, weights, tracing):
    """Return each initializer's view, in the order of axes in which the checkpoint has it."""
    found = {}
    for name, value in list(graph.initializers.items()):
        if name not in weights and value.const_value is None and value.uses():
            raise RefusedError(f"it lacks the tensor for {name!r}")
        if name in weights:
            tensor, shape = weights[name], list(value.shape)
            if list(tensor.shape) != shape:
                raise RefusedError(
                    f"the tensor for {name!r} has the shape {list(tensor.shape)}, "
                    f"but its config makes that {shape}"
                )
            value.const_value = None if tensor.is_meta else ir.tensor(tensor.float().numpy())
            found |= {value: tensor} if tensor.is_meta else {}
    for node in list(graph):
        parts = [found.get(value) for value in node.inputs]
        if not parts or any(part is None for part in parts):
            continue
        if node.op_type == "Concat":
            tensor = tracing.join(parts, node.attributes.get_int("axis"))
        elif (
            node.op_type == "Transpose"
            and parts[0].ndim == 2
            and parts[0].stride(1) > parts[0].stride(0)
        ):
            tensor = parts[0].permute(*node.attributes.get_ints("perm", (1, 0)))
        else:
            continue
        name, shape = f"{node.inputs[0].name}_{node.op_type.lower()}", ir.Shape(tensor.shape)
        value = ir.Value(name=name, shape=shape, type=node.inputs[0].type)
        graph.initializers[name], found[value] = value, tensor
        node.outputs[0].replace_all_uses_with(value)
        graph.remove(node, safe=True)
    for value in [value for value in graph.initializers.values() if not value.uses()]:
        del graph.initializers[value.name]
    return {value.name: tracing.describe(t) for value, t in found.items() if value.uses()}


def runtime_files(package, folder, request):
    """Return what onnxruntime-genai needs beside the model, if it is one that generates text."""
    (model,) = package.values()
    names = {value.name.rpartition(".")[2] for value in model.graph.inputs}
    if "key" not in names or names - {
        "input_ids",
        "attention_mask",
        "position_ids",
        "key",
        "value",
    }:
        return {}
    (given := folder / "given").mkdir()
    (given / "tokenizer_config.json").write_text(json.dumps(request["tokenizer_config"]))
    write_ort_genai_config(package, str(folder / "made"), local_config_dir=str(given))
    made = {path.name: json.loads(path.read_bytes()) for path in (folder / "made").glob("*.json")}
    about = made["genai_config.json"]["model"]
    about["type"] = about["type"] if about["type"] in _GENAI_TYPES else "decoder"
    if made["tokenizer_config.json"] == request["tokenizer_config"]:
        del made["tokenizer_config.json"]
    return made


def save(model, streamed, folder):
    """Write the graph, and return where its other large constants lie."""
    places = {}
    with (folder / "constants").open("wb") as file:
        for name, value in model.graph.initializers.items():
            if name not in streamed and value.const_value.nbytes > _LARGE:
                if not all(value.const_value.numpy().strides):
                    raise RefusedError(f"its table {name!r} cannot be computed")
                places[name] = file.tell()
                file.write(value.const_value.tobytes())
            if name in streamed or name in places:
                value.const_value = ir.ExternalTensor(
                    "", 0, 0, value.dtype, shape=value.shape, name=name
                )
    (folder / "graph.onnx").write_bytes(ir.to_proto(model).SerializeToString())
    return places


def answer(folder):
    try:
        result = build(folder, json.loads((folder / "request.json").read_bytes()))
    except RefusedError as error:
        result = {"refusal": str(error)}
    except Exception as error:
        cause = str(error).replace(str(folder), "").strip().partition("\n\n")[0][:500]
        result = {"refusal": f"its graph cannot be built ({type(error).__name__}: {cause})"}
    (folder / "answer.json").write_text(json.dumps(result))


if __name__ == "__main__":
    answer(Path(sys.argv[1]))
    os._exit(0)  # Tearing these libraries down is slow.
