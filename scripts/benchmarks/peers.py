#!/usr/bin/env python3
"""Run another tool's way of doing our job: `peers.py NAME MODEL OUT`. The benchmark times these.

Each imports only what it needs, since start-up counts.
"""

import os
import sys
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
LIMIT = 65504.0
SHARD = 10 * 2**30


def clipped(values):
    """Return the array with its finite values clipped, or itself if none needs it."""
    import numpy as np

    if values.dtype != np.float32 or not values.size:
        return values
    if values.max() <= LIMIT and values.min() >= -LIMIT:
        return values
    result = np.asarray(np.clip(values, -LIMIT, LIMIT))
    np.copyto(result, values, where=np.isinf(values))
    return result


def direct_copy(source, out):
    """The disk's own limit: eight threads copy with direct I/O, and never look at the bytes."""
    import mmap
    from concurrent.futures import ThreadPoolExecutor

    step, data = 2**22, Path(f"{source}.data")
    reader = os.open(data, os.O_RDONLY | os.O_DIRECT)
    writer = os.open(out / data.name, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(writer, 0, data.stat().st_size)
    offsets = iter(range(0, data.stat().st_size, step))

    def copy(_):
        buffer = mmap.mmap(-1, step, flags=mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for offset in offsets:
            os.pwritev(writer, [memoryview(buffer)[: os.preadv(reader, [buffer], offset)]], offset)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(copy, range(8)))


def load_all(source, out):
    """The method of QEfficient's pull request 546: load everything, use a thread pool, save."""
    from concurrent.futures import ThreadPoolExecutor

    import onnx
    from onnx import external_data_helper, numpy_helper

    model = onnx.load(source)

    def clip(tensor):
        values = numpy_helper.to_array(tensor)
        if (result := clipped(values)) is not values:
            tensor.CopyFrom(numpy_helper.from_array(result, tensor.name))
        return values.nbytes

    with ThreadPoolExecutor(os.cpu_count() * 4) as pool:
        sizes = list(pool.map(clip, model.graph.initializer))
    shard = used = 0
    for tensor, size in zip(model.graph.initializer, sizes, strict=True):
        if size > 1024:
            shard, used = (shard + 1, size) if used + size > SHARD else (shard, used + size)
            external_data_helper.set_external_data(tensor, f"model_{shard}.onnx.data")
    onnx.save(model, out / "model.onnx")


def save_lazily(source, out, convert, dtype=None):
    import onnx_ir as ir

    model = ir.load(source)

    def lazy(tensor):
        def compute():
            return ir.Tensor(convert(tensor.numpy()), name=tensor.name)

        return ir.LazyTensor(compute, dtype or tensor.dtype, tensor.shape, name=tensor.name)

    for value in model.graph.initializers.values():
        if value.const_value.dtype.is_floating_point():
            value.const_value = lazy(value.const_value)
            value.dtype = value.const_value.dtype
    ir.save(model, out / "model.onnx", external_data="model_0.onnx.data", max_workers=4)


def onnx_ir(source, out):
    """onnx-ir's lazy tensors, saved by four threads."""
    save_lazily(source, out, clipped)


def load_save(source, out):
    """`onnx.load`, then `onnx.save` with external data. It clips nothing."""
    import onnx

    model = onnx.load(source)
    onnx.save(model, out / "model.onnx", save_as_external_data=True, location="model_0.onnx.data")


def load_save_each(source, out):
    """`load_save` for every model in the source's folder, in one process."""
    for path in Path(source).parent.glob("*.onnx"):
        (out / path.stem).mkdir()
        load_save(path, out / path.stem)


def onnx_ir_cast(source, out):
    """onnx-ir's lazy tensors, cast to FP16. Only the weights: the graph is left invalid."""
    import onnx_ir as ir

    warnings.simplefilter("ignore")  # Its outliers overflow.
    save_lazily(source, out, lambda values: values.astype("float16"), ir.DataType.FLOAT16)


def onnx_ir_bf16(source, out):
    import onnx_ir as ir

    bf16 = ir.DataType.BFLOAT16
    save_lazily(source, out, lambda values: values.astype(bf16.numpy()), bf16)


def save_converted(convert, source, out, **options):
    import onnx

    model = convert(onnx.load(source), keep_io_types=True, **options)
    onnx.save(model, out / "model.onnx", save_as_external_data=True, location="model_0.onnx.data")


def ort_float16(source, out):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    # Its shape inference cannot take a model of more than 2 GiB.
    large = sum(path.stat().st_size for path in Path(source).parent.glob("model*")) > 2**31
    save_converted(convert_float_to_float16, source, out, disable_shape_infer=large)


def common_float16(source, out):
    from onnxconverter_common.float16 import convert_float_to_float16

    save_converted(convert_float_to_float16, source, out)


def ort_int4(source, out, method=None, **options):
    """onnxruntime's MatMulNBitsQuantizer with its defaults, but for our block size."""
    import logging

    from onnxruntime.quantization import matmul_nbits_quantizer as module

    logging.disable()
    config = method and getattr(module, f"{method}WeightOnlyQuantConfig")(**options)
    quantizer = module.MatMulNBitsQuantizer(source, block_size=32, algo_config=config)
    quantizer.process()
    quantizer.model.save_model_to_file(str(out / "model.onnx"), use_external_data_format=True)


def ort_hqq(source, out):
    """It needs torch."""
    ort_int4(source, out, "HQQ", block_size=32)


def ort_k_quant(source, out):
    ort_int4(source, out, "KQuant")


def ort_gptq(source, out):
    """On the very batches of our `--calibrate auto`."""
    from convert_large.pipeline.execution.lazy_model import LazyModel
    from convert_large.pipeline.execution.samples import samples_for
    from convert_large.stages import Loader

    samples = samples_for(LazyModel(Loader(source)).graph, "auto", Path(source).parent, None)
    ort_int4(source, out, "GPTQ", block_size=32, calibration_data_reader=samples.batches)


if __name__ == "__main__":
    name, source, out = sys.argv[1:]
    Path(out).mkdir()
    globals()[name](source, Path(out))
