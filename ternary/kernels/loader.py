"""Machine code for a kernel: from this process, from the user's cache folder, or newly compiled."""

import functools
import hashlib
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from ternary.errors import TernaryError
from ternary.kernels.isa import Isa
from ternary.kernels.target import ENTRY, target_options
from ternary.system import disk_cache
lazy from ternary.kernels.source.compiler import compile_kernel

_CACHE_BYTES = 64 << 20
_DIGEST_BYTES = 32

log = logging.getLogger(__name__)
_engines: list[llvm.ExecutionEngine] = []  # they own the executable memory
_loading = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM's and Numba's locks while they are held
    os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


@functools.cache
def load(name: str, isa: Isa, **parameters: Any) -> int:
    """The address of a kernel, which stays valid for the life of the process."""
    with _loading:
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise TernaryError(f"this system does not let a program run code that it has compiled: {error}") from None
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(**target_options(isa))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(_object_code(name, isa, parameters)))
        engine.finalize_object()
        _engines.append(engine)
        if not (address := engine.get_function_address(ENTRY)):
            raise TernaryError(f"the {name} kernel cannot be loaded on {llvm.get_process_triple()}")
        return address


def _object_code(name: str, isa: Isa, parameters: dict[str, Any]) -> bytes:
    def compiled() -> bytes:
        log.info("compiling kernels for %s (first use only)", isa.name)
        return compile_kernel(name, isa, parameters).emit_native_object()

    return cached(name, isa, parameters, compiled)


def cached(name: str, isa: Isa, subject: object, make: Callable[[], bytes]) -> bytes:
    """Something that follows from the kernels' source, from the cache folder if it is there and whole."""
    source = disk_cache.source_digest(Path(__file__).parent)
    key = repr((source, llvmlite.__version__, llvm.get_process_triple(), isa, subject))
    path = disk_cache.folder("kernels") / f"{name}-{isa.name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    content = stored[_DIGEST_BYTES:]
    if hashlib.sha256(content).digest() != stored[:_DIGEST_BYTES]:
        content = make()
        disk_cache.store(path, [hashlib.sha256(content).digest(), content])
        disk_cache.trim(path.parent, path.suffix, _CACHE_BYTES)
    return content
