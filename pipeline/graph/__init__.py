"""All that knows ONNX: the wire format, the walk, operators, types, editing and targets."""
