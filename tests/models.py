"""Models for tests that need no awkward ones."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

node = helper.make_node
F32, F16 = TensorProto.FLOAT, TensorProto.FLOAT16
WIDTH = 32
ROWS = {"x": [4, WIDTH]}, {"y": [4, WIDTH]}


def tensor(name, values, dtype=np.float32):
    return numpy_helper.from_array(np.asarray(values, dtype), name)


def model_of(nodes, initializers=(), inputs=None, outputs=None, opset=21, **options):
    """Inputs and outputs map names to shapes, or to (element type, shape)."""

    def infos(values):
        typed = {
            k: v if isinstance(v, tuple) else (TensorProto.FLOAT, v) for k, v in values.items()
        }
        return [helper.make_tensor_value_info(name, *kind) for name, kind in typed.items()]

    inputs = {"x": ["n"]} if inputs is None else inputs
    graph = helper.make_graph(
        nodes, "main", infos(inputs), infos(outputs or {"y": ["m"]}), initializers
    )
    domains = sorted({node.domain for node in nodes} - {""})
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10, **options)


def holding(arrays):
    """Return a model whose outputs are the given arrays."""
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    nodes = [node("Identity", [t.name], [f"{t.name}_out"]) for t in tensors]
    outputs = {f"{t.name}_out": (t.data_type, list(t.dims)) for t in tensors}
    return model_of(nodes, tensors, {}, outputs)


def layered(layers=6, width=250, seed=0):
    """Return a runnable stack of dense layers. Every second weight has two outliers.

    Its last values are filled in with a mask where they are NaN.
    """
    random = np.random.default_rng(seed)
    nodes, weights, x = [], [tensor("floor", -1e9), tensor("shape", [-1, width], np.int64)], "x"
    for i in range(layers):
        weight = random.standard_normal((width, width), np.float32) / width
        if i % 2 == 0:
            weight[0, 0], weight[-1, -1] = 1e5, -2e5
        weights += [tensor(f"w{i}", weight), tensor(f"b{i}", random.standard_normal(width))]
        nodes += [
            node("Gemm", [x, f"w{i}", f"b{i}"], [f"g{i}"]),
            node("Tanh", [f"g{i}"], [f"t{i}"]),
        ]
        x = f"t{i}"
    nodes += chain(f"lost = IsNaN {x} \n top = Where lost floor {x} \n y = Reshape top shape")
    return model_of(nodes, weights, {"x": ["n", width]}, {"y": ["n", width]})


def save(model, path, external=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = path.with_name(f"{path.name}.data")
    data.unlink(missing_ok=True)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    threshold = 1060  # Some releases count a header of 33 bytes.
    onnx.save(
        copy, path, save_as_external_data=external, location=data.name, size_threshold=threshold
    )
    return path


def arrays_of(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def contents(folder):
    """Return every file below a folder, hidden ones too."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def weight(name, scale=1.0, shape=(WIDTH, WIDTH)):
    random = np.random.default_rng(list(name.encode()))
    return tensor(name, random.standard_normal(shape) * scale / WIDTH**0.5)


def chain(text):
    """Return nodes from lines such as "y = Add a b"."""
    lines = (line.split() for line in text.strip().splitlines())
    return [node(op, inputs, [output]) for output, _, op, *inputs in lines]
