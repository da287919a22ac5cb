"""Load the kernel's machine code, compiling it first if this machine has never done so.

numba takes much time and memory even to load from its own cache. So it runs once, in another
process, and afterwards only LLVM's linker is needed.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import runpy
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs
import xxhash

_KERNEL, _ENTRY = Path(__file__).with_name("kernel.py"), "convert_large_quantize"
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 7, *[ctypes.c_int64] * 9)
_LLVM_CODE = re.compile(rb"^(\w+)-(\w+) r-xp .*/libllvmlite\.so$", re.M)
_lock = threading.Lock()


class CompilerError(Exception):
    pass


def kernel() -> Callable[..., None]:
    """Return `kernel.quantize`, which takes addresses and releases the interpreter's lock."""
    with _lock:
        return _SIGNATURE(_linked()[0][_ENTRY])


@cache
def _linked() -> tuple[Any, Any]:
    """Return the library, and the linker that it must not outlive."""
    imports, _, code = _machine_code().partition(b"\n")
    linker, library = llvm.create_lljit_compiler(_machine()), llvm.JITLibraryBuilder()
    library.add_object_img(code).add_current_process().export_symbol(_ENTRY)
    for name in imports.decode().split():  # For raising exceptions, which the kernel never does.
        library.import_symbol(
            name, ctypes.cast(ctypes.pythonapi.Py_FatalError, ctypes.c_void_p).value
        )
    linked = library.link(linker, _ENTRY)
    _unmap_llvm()
    return linked, linker


def _unmap_llvm() -> None:
    """Give back the pages of LLVM's code, which Linux may have mapped 2 MiB at a time.

    They are never written, so any that is needed again comes back from the file. madvise(2).
    """
    if sys.platform != "linux":
        return
    with suppress(OSError):
        for span in _LLVM_CODE.findall(Path("/proc/self/maps").read_bytes()):
            start, end = (int(address, 16) for address in span)
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
            )


def _machine_code() -> bytes:
    facts = llvmlite.__version__, llvm.get_process_triple(), llvm.get_host_cpu_name(), _features()
    key = xxhash.xxh3_128_hexdigest(repr(facts).encode() + _KERNEL.read_bytes())
    path = platformdirs.user_cache_path("convert-large") / f"kernel-{key}"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:16] == xxhash.xxh3_128_digest(stored[16:]):
            return stored[16:]
    # Run by its path, and with -P, it imports neither the package nor a module of the user's.
    result = subprocess.run([sys.executable, "-P", __file__], capture_output=True, check=False)
    if result.returncode:
        raise CompilerError(result.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    with suppress(OSError):  # With nowhere to keep it, each process compiles it.
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(xxhash.xxh3_128_digest(result.stdout) + result.stdout)
        os.replace(file.name, path)
    return result.stdout


def _features() -> str:
    with suppress(RuntimeError):  # LLVM cannot tell on every system.
        return str(llvm.get_host_cpu_features().flatten())
    return ""


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(llvm.get_host_cpu_name(), _features(), 3, "pic", jit=True)


def _compile() -> bytes:
    """Return a line with the names that the code imports, and then the code."""
    # Vector gathers and scatters are slower than plain loads and stores on most processors.
    os.environ["NUMBA_CPU_FEATURES"] = _features() + ",+prefer-no-gather,+prefer-no-scatter" * (
        "+avx2" in _features()
    )
    function = runpy.run_path(str(_KERNEL))["quantize"]
    module = llvm.parse_assembly(function.inspect_llvm())
    module.get_function(function.native_name).name = _ENTRY
    names = (v.name for v in (*module.functions, *module.global_variables) if v.is_declaration)
    imports = " ".join(name for name in names if name.startswith(("numba", "NRT", "Py")))
    return imports.encode() + b"\n" + bytes(_machine().emit_object(module))


if __name__ == "__main__":
    sys.stdout.buffer.write(_compile())
