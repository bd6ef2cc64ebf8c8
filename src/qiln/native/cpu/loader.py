"""What every compiled program links against: the runtime library, vector math and BLAS."""

from __future__ import annotations

import ctypes
import importlib
import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from qiln.ir import MISSING
from qiln.native import abi, llvm
from qiln.native.abi import State, immortal, permanent, python_api, words
from qiln.native.llvm import Effort, Library, Source, engine, object_code, usable_cores

plain_python: ContextVar[bool] = ContextVar("plain_python", default=False)
"""While it is true, an entry point runs none of its variants."""

_HANDLER = ("numpy_malloc", "numpy_calloc", "numpy_realloc", "numpy_free")
_EXPORTS = (
    *("enter", *_HANDLER),  # For CPython and NumPy.
    *("allocate", "release", "take_over", "clone_on_threads", "unshare", "resize"),
    *("launch", "launch_loop", "cut_into_layers", "stops", "stack_floor"),
    *("matmul", "matvec_pair", "mend_product", "ufunc_loop", "sort", "draw"),
    *("host", "release_box", "ndarray_in", "probe", "clobbers", "store_array"),
    *("next_array", "raw_malloc", "raw_calloc", "raw_free", "scratch"),  # For other libraries.
)
"""The routines that others call. They are listed so that a warm start imports none of them."""
_NUMPY_API = {
    "PyArray_Type": 2,
    "PyArray_Scalar": 60,
    "PyArray_NewFromDescr": 94,
    "PyArray_EquivTypes": 182,
}
_FASTCALL_WITH_KEYWORDS = 0x82


def runtime_source() -> Source:
    import pkgutil  # These are needed only when the cache is cold.

    from qiln.native.language import translate

    package = importlib.import_module("qiln.native.runtime")
    names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    modules = [importlib.import_module(f"{package.__name__}.{name}") for name in names]
    return Source(translate(modules), Effort.OPTIMISED)


def _family_source(family: Any, symbol: str) -> Source:
    return Source(family.library(symbol), Effort.AS_WRITTEN)


class Runtime:
    """The runtime library, loaded into this process."""

    def __init__(self) -> None:
        abi.check_support()
        fields = State.pack(
            threads=usable_cores(),
            plain_python=immortal(plain_python),
            errstate=immortal(abi.ERRSTATE),
            missing=immortal(MISSING),
            count_cores=immortal(usable_cores),
        )
        self.state = State(permanent(words(fields)))
        self._prepare_threads()
        if os.environ.get("QILN_DEBUG_ALLOCATOR") == "1":
            self._guard_blocks()

        self.symbols = {"qiln.state": int(self.state)}
        imports = {name: abi.numpy_routines.api(k) for name, k in _NUMPY_API.items()} | self.symbols
        exports = [f"qiln.{name}" for name in _EXPORTS]
        code = object_code(Library("runtime", runtime_source, exports))
        self.symbols |= engine().link_for_good(code, imports, exports)

        # NumPy's PyDataMem_Handler: a name, a version, a context and four functions.
        functions = words([0, *(self.symbols[f"qiln.{name}"] for name in _HANDLER)])
        handler = permanent(b"qiln".ljust(127, b"\0") + b"\1" + bytes(functions))
        new_capsule = python_api("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
        capsule = new_capsule(handler, permanent(b"mem_handler\0"), None)
        self.state.handler = immortal(capsule)

        # The PyMethodDef of every entry point.
        method = [permanent(b"compiled\0"), self.symbols["qiln.enter"], _FASTCALL_WITH_KEYWORDS, 0]
        self._method = permanent(words(method))
        parameters = ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        self._new_function = python_api("PyCFunction_NewEx", ctypes.py_object, *parameters)
        os.register_at_fork(after_in_child=self._forget_threads)

    def _prepare_threads(self) -> None:
        c = ctypes.CDLL(None)
        keys = (State.claim_key, None), (State.floor_key, None), (State.scratch_key, c.free)
        for field, destructor in keys:
            key = ctypes.c_void_p(self.state + abi.offset_of(field))
            if failure := c.pthread_key_create(key, destructor):
                raise OSError(failure, os.strerror(failure))
        self.state.stack_query = abi.function_address(getattr(c, "pthread_getattr_np", 0))
        errno = getattr(c, "__errno_location", None) or c["__error"]
        self.state.errno_query = abi.function_address(errno)
        self.state.main_thread = threading.main_thread().ident or 0

    def _guard_blocks(self) -> None:
        import mmap  # Only the debug allocator needs it.

        self.state.debug_ring = permanent(words([0] * abi.DEBUG_RING))
        self.state.page = mmap.PAGESIZE
        self.state.mmap_flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

    def _forget_threads(self) -> None:
        """A forked child has only the thread that forked."""
        state = self.state
        state.started = state.busy = state.unclaimed = state.pending = state.sleepers = 0
        state.poll_flag = state.ticking = 0
        # The next call counts them, so that a worker can first set its environment or affinity.
        state.threads = 0
        if state.main_thread != threading.get_ident():
            # The call that the old main thread was running has not come along.
            state.main_thread, state.running, state.raised = threading.get_ident(), 0, 0

    def entry_point(self, variants: list[Any]) -> Callable[..., Any]:
        """A built-in function that tries the variants in turn, and else calls the first item.

        Each variant is a pair, of its table's address and of what keeps the table alive.
        """
        tables = words([*(address for address, _ in variants[1:]), 0])
        own = ctypes.addressof(tables), variants[0], tables, variants
        function: Callable[..., Any] = self._new_function(self._method, own, None)
        return function

    def address(self, symbol: str) -> int | None:
        """Where one of qiln's own symbols is. Libraries load when they are first asked for."""
        for family in (llvm.vector_math, llvm.tiles):
            if symbol not in self.symbols and symbol.startswith(family.PREFIX):
                self.load(Library(symbol, partial(_family_source, family, symbol), [symbol]))
        return self.symbols.get(symbol)

    def load(self, library: Library) -> None:
        """Add its exports to `symbols`, unless they are there."""
        if library.exports[0] not in self.symbols:
            imports = {name: self.address(name) or 0 for name in library.imports}
            imports |= {name: permanent(data) for name, data in library.data.items()}
            self.symbols |= engine().link_for_good(object_code(library), imports, library.exports)


@cache
def runtime() -> Runtime:
    return Runtime()
