"""What qiln assumes of the process around it. Each assumption is checked before any code loads."""

from __future__ import annotations

import ctypes
import os
import sys

import numpy as np

from qiln.native.abi.cpython import (
    ERRSTATE,
    CInt,
    NdArray,
    NumpyDtype,
    PyObject,
    capsule_pointer,
    word_at,
)


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(".")[:2] if part.isdecimal())


def check_support() -> None:
    import llvmlite  # Tracing does not need it.

    numpy, llvm = np.__version__, llvmlite.__version__
    needs = {
        "CPython": sys.implementation.name == "cpython",
        "a build of Python with the GIL": "t" not in getattr(sys, "abiflags", ""),
        "POSIX threads, which Windows lacks": os.name == "posix",
        "a little-endian 64-bit processor": (sys.byteorder, sys.maxsize) == ("little", 2**63 - 1),
        f"NumPy 2, not {numpy}": _version(numpy) < (3,),
        f"NumPy 2.2 or later, not {numpy}": _version(numpy) >= (2, 2),
        f"llvmlite 0.50 or later, not {llvm}": _version(llvm) >= (0, 50),
    }
    if missing := [need for need, is_met in needs.items() if not is_met]:
        raise RuntimeError(f"qiln needs {' and '.join(missing)}")
    if not (_knows_arrays() and _knows_scalars() and _knows_errstate()):
        raise RuntimeError(f"qiln does not support this build of Python with NumPy {numpy}")


def _knows_arrays() -> bool:
    owner = np.zeros((2, 3))
    array = owner[:, 1:]
    seen = NdArray(id(array))
    # The plain fields come first, so that a wrong layout is noticed before a pointer is followed.
    return (
        (seen.type, seen.data, seen.rank) == (id(np.ndarray), array.ctypes.data, 2)
        and (seen.base, seen.dtype) == (id(owner), id(array.dtype))
        and (seen.flags, seen.handler) == (array.flags.num, 0)
        and (word_at(seen.shape, 0), word_at(seen.shape, 1)) == array.shape
        and (word_at(seen.strides, 0), word_at(seen.strides, 1)) == array.strides
        and "mem_handler" in repr(ctypes.cast(NdArray(id(owner)).handler, ctypes.py_object).value)
    )


def _knows_scalars() -> bool:
    for number in (1.5, 1.5 + 2j, np.float32(1.5), np.int8(3), np.complex64(2j), np.True_):
        data = np.array(number).tobytes()
        if ctypes.string_at(PyObject(id(number)).payload, len(data)) != data:
            return False
    swapped = np.dtype(">c8")
    seen = NumpyDtype(id(swapped))
    letters = seen.letters.to_bytes(4, "little")[:3]
    return (letters, seen.itemsize, seen.scalar_type) == (b"cF>", 8, id(np.complex64))


def _knows_errstate() -> bool:
    with np.errstate(divide="ignore", over="warn", under="raise", invalid="log"):
        modes = CInt(capsule_pointer(ERRSTATE.get(), b"numpy.ufunc.extobj"))
        return bool(modes.value == 0o5210)
