"""A model's typed graph, with its functions inlined and its weights read on demand."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from convert_large.pipeline.chunk import Chunk
from convert_large.pipeline.graph.editing import body
from convert_large.pipeline.graph.inlining import inlined
from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.graph.types import TypedGraph
from convert_large.pipeline.graph.walk import Node, Value
from convert_large.pipeline.numbers import dtypes
from convert_large.pipeline.numbers.casts import widened
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.numbers.memory import aligned_buffer
from convert_large.pipeline.numbers.sizes import PAGE
from convert_large.pipeline.plan import Plan
from convert_large.pipeline.stage import Source
from convert_large.pipeline.storage.checksums import cut
from convert_large.pipeline.tensor import Tensor

_VALUES_PER_READ = 2**24


class LazyModel:
    def __init__(self, source: Source) -> None:
        self._source, plan = source, Plan()
        source.plan(plan)
        with plan.editing(0, set()):
            plan.model = inlined(plan.model)
        self.graph = TypedGraph(plan.model)
        self._tensors = {id(tensor.place.proto): tensor for tensor in plan.tensors}
        self.source_files = plan.source_files
        self.nbytes = sum(tensor.nbytes for tensor in plan.tensors)

    def constant(self, value: Value) -> Array:
        place, (scope, name) = self.graph.constants[value], value
        maker = scope.definitions[str(name)]
        if isinstance(maker, Node):
            sparse = [a.sparse_tensor for a in maker.proto.attribute if a.HasField("sparse_tensor")]
        else:
            sparse = [s for s in body(scope).sparse_initializer if s.values.name == name]
        return self._dense(sparse[0]) if sparse else self._read_place(place)

    def read(self, proto: TensorProto) -> Array:
        if id(proto) not in self._tensors:  # Strings stay in the graph.
            return numpy_helper.to_array(proto)
        tensor = self._tensors[id(proto)]
        data = self._bytes(tensor.root, range(tensor.size))
        return dtypes.unpack(data, tensor.data_type, tensor.shape)

    def _read_place(self, place: Place) -> Array:
        if place.floats is None:
            return self.read(place.proto)
        return np.frombuffer(place.read() or b"", np.float32).reshape(place.describe()[1])

    def tensor_at(self, place: Place) -> Tensor | None:
        return self._tensors.get(id(place.proto))

    def sample(self, wanted: Iterable[tuple[Place, range]]) -> Iterator[Array]:
        """Yield runs of some float constants' values, as float32."""
        for place, span in wanted:
            if tensor := self.tensor_at(place):
                yield widened(self._bytes(tensor.root, span).view(tensor.dtype))
            else:
                yield self._read_place(place).reshape(-1)[span.start : span.stop]

    def _bytes(self, tensor: Tensor, span: range) -> dtypes.Bytes:
        nbytes = partial(dtypes.byte_count, tensor.data_type)
        if type(tensor.origin) is bytes:
            return np.frombuffer(tensor.origin, np.uint8, nbytes(len(span)), nbytes(span.start))
        memory = aligned_buffer(nbytes(len(span)) + 2 * PAGE)
        for part in cut(span, _VALUES_PER_READ):
            rest = memory[nbytes(part.start - span.start) :]
            self._source.process(Chunk(tensor, part.start, part.stop, rest))
        return memory[: nbytes(len(span))]

    def _dense(self, sparse: SparseTensorProto) -> Array:
        values, indices = self.read(sparse.values), self.read(sparse.indices)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense
