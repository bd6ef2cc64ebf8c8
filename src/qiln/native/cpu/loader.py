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
from qiln.native.abi import (
    QUARANTINE,
    STATE,
    api,
    check_support,
    immortal,
    numpy_errstate,
    offset_of,
    permanent,
    python_api,
    words,
)
from qiln.native.llvm import (
    Effort,
    Library,
    Source,
    engine,
    object_code,
    tiles,
    usable_cores,
    vector_math,
)

plain_python: ContextVar[bool] = ContextVar("plain_python", default=False)
"""While it is true, an entry point runs none of its variants."""

_HANDLER = ("numpy_malloc", "numpy_calloc", "numpy_realloc", "numpy_free")
_EXPORTS = (
    "enter",
    "allocate",
    "release",
    "take_over",
    "clone_on_threads",
    "unshare",
    "resize",
    "launch",
    "share_loop",
    "stops",
    "stack_floor",
    "following",
    "obtain",
    "obtain_zeros",
    "discard",
    "scratch",
    "matmul",
    "mend_product",
    "host",
    "release_box",
    "home_in",
    "probe",
    "disturbs",
    "store_array",
    "ufunc_loop",
    "sort",
    "draw",
    *_HANDLER,
)
_NUMPY_API = {
    "PyArray_Type": 2,
    "PyArray_Scalar": 60,
    "PyArray_NewFromDescr": 94,
    "PyArray_EquivTypes": 182,
}
_FASTCALL_WITH_KEYWORDS = 0x82


def runtime_source() -> Source:
    import pkgutil  # These are needed only when the cache is cold.

    from qiln.native.language import compiler

    package = importlib.import_module("qiln.native.runtime")
    names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    modules = [importlib.import_module(f"{package.__name__}.{name}") for name in names]
    return Source(compiler.translate(modules), Effort.OPTIMISED)


def _family_source(family: Any, symbol: str) -> Source:
    return Source(family.library(symbol), Effort.AS_WRITTEN)


class Runtime:
    """The runtime library, loaded into this process."""

    def __init__(self) -> None:
        check_support()
        self._state = permanent(words(STATE.pack(threads=usable_cores())))
        self._field("plain_python").value = immortal(plain_python)
        self._field("errstate").value = immortal(numpy_errstate.VARIABLE)
        self._field("missing").value = immortal(MISSING)
        self._field("count_cores").value = immortal(usable_cores)
        self._prepare_threads()
        if os.environ.get("QILN_DEBUG_ALLOCATOR") == "1":
            self._guard_blocks()

        imports = {name: api(k) for name, k in _NUMPY_API.items()} | {"qiln.state": self._state}
        exports = [f"qiln.{name}" for name in _EXPORTS]
        code = object_code(Library("runtime", runtime_source, exports))
        self.symbols = engine().link_for_good(code, imports, exports)
        self.symbols["qiln.state"] = self._state

        # NumPy's PyDataMem_Handler: a name, a version, a context and four functions.
        functions = words([0, *(self.symbols[f"qiln.{name}"] for name in _HANDLER)])
        handler = permanent(b"qiln".ljust(127, b"\0") + b"\1" + bytes(functions))
        new_capsule = python_api("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
        capsule = new_capsule(handler, permanent(b"mem_handler\0"), None)
        self._field("handler").value = immortal(capsule)

        method = [permanent(b"compiled\0"), self.symbols["qiln.enter"], _FASTCALL_WITH_KEYWORDS, 0]
        self._method = permanent(words(method))
        self._new_function = python_api(
            "PyCFunction_NewEx",
            ctypes.py_object,
            ctypes.c_void_p,
            ctypes.py_object,
            ctypes.c_void_p,
        )
        os.register_at_fork(after_in_child=self._forget_threads)

    def _field(self, name: str) -> ctypes.c_int64:
        return ctypes.c_int64.from_address(self._state + offset_of(name))

    def _prepare_threads(self) -> None:
        c = ctypes.CDLL(None)
        for name, destructor in (("turn_key", None), ("floor_key", None), ("scratch_key", c.free)):
            if failure := c.pthread_key_create(ctypes.byref(self._field(name)), destructor):
                raise OSError(failure, os.strerror(failure))
        query = getattr(c, "pthread_getattr_np", 0)
        self._field("stack_query").value = ctypes.cast(query, ctypes.c_void_p).value or 0
        errno = getattr(c, "__errno_location", None) or c["__error"]
        self._field("errno_query").value = ctypes.cast(errno, ctypes.c_void_p).value or 0
        self._field("main_thread").value = threading.main_thread().ident or 0

    def _guard_blocks(self) -> None:
        import mmap  # Only the debug allocator needs it.

        self._field("quarantine").value = permanent(words([0] * QUARANTINE))
        self._field("page").value = mmap.PAGESIZE
        self._field("anonymous").value = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

    def _forget_threads(self) -> None:
        for name in ("started", "busy", "claim", "pending", "sleepers", "attention", "ticking"):
            self._field(name).value = 0
        # The next call counts them, so that a worker can first set its environment or affinity.
        self._field("threads").value = 0
        main = self._field("main_thread")
        if main.value != threading.get_ident():
            main.value = threading.get_ident()
            self._field("running").value = self._field("raised").value = 0

    @property
    def leaked(self) -> int:
        """How many buffers programs have held on to at a normal return. Any is a compiler fault."""
        return self._field("leaked").value

    @property
    def cloned(self) -> int:
        """About how many bytes have been copied because a buffer could not be used where it was."""
        return self._field("cloned").value

    def entry_point(self, variants: list[Any]) -> Callable[..., Any]:
        """A built-in function that dispatches on the list, as `runtime/entry.py` describes."""
        function: Callable[..., Any] = self._new_function(self._method, variants, None)
        return function

    def address(self, symbol: str) -> int | None:
        """Where one of qiln's own symbols is. Libraries load when they are first asked for."""
        for family in (vector_math, tiles):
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
