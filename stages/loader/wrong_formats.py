"""Name the files that people mistake for models."""

import re

from convert_large.pipeline import ModelError
from convert_large.pipeline.storage.extents import SourceFile

HEAD_SIZE = 64
_LFS_POINTER = b"version https://git-lfs"
_EXPORT = "Export it to ONNX first."
_SIGNATURES = {
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint. Unpack it or export it to ONNX.",
    rb".{4}\0{4}\{": "a safetensors file. Name the folder that holds it and its config.json.",
    rb"GGUF": f"a GGUF file. {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model. {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as an old PyTorch checkpoint. {_EXPORT}",
    rb".{4}ORTM": "in onnxruntime's own .ort format. Use the .onnx file that it was made from.",
    rb"\x1f\x8b": "compressed with gzip. Unpack it first.",
    rb"(?i)\s*<(!doctype|html)": "a web page. Download the file itself, not the page about it.",
}


def refuse_wrong_format(path: object, head: bytes) -> None:
    """`head` is the first `HEAD_SIZE` bytes of a model's file."""
    if not head:
        raise ModelError(f"{path} is empty. The copy or download probably failed.")
    _refuse_pointer(path, head)
    for signature, description in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise ModelError(f"{path} is not an ONNX model: it is {description}")


def refuse_lfs_pointer(file: SourceFile) -> None:
    # The specification keeps pointers under 1024 bytes.
    if 100 < file.stamp.size < 1024:
        _refuse_pointer(file.path, file.read(0, HEAD_SIZE))


def _refuse_pointer(path: object, head: bytes) -> None:
    if head.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
