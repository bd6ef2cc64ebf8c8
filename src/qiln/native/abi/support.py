"""What qiln assumes of the process around it. Each assumption is checked before any code loads."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any

import numpy as np

from qiln.native.abi import numpy_errstate
from qiln.native.abi.cpython import python_api, word_at
from qiln.native.abi.records import FIELDS, offset_of

_LEAST = {"NumPy": (2, 2), "llvmlite": (0, 50)}


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(".")[:2] if part.isdecimal())


def check_support() -> None:
    import llvmlite  # Tracing does not need it.

    needs = {
        "CPython": sys.implementation.name == "cpython",
        "a build of Python with the GIL": "t" not in getattr(sys, "abiflags", ""),
        "POSIX threads, which Windows lacks": os.name == "posix",
        "a little-endian 64-bit processor": (sys.byteorder, sys.maxsize) == ("little", 2**63 - 1),
        f"NumPy 2, not {np.__version__}": _version(np.__version__) < (3,),
    }
    for (name, least), found in zip(_LEAST.items(), (np, llvmlite), strict=True):
        need = f"{name} {least[0]}.{least[1]} or later, not {found.__version__}"
        needs[need] = _version(found.__version__) >= least
    if missing := [need for need, is_met in needs.items() if not is_met]:
        raise RuntimeError(f"qiln needs {' and '.join(missing)}")
    _check_layouts()


def _error_modes(**modes: Any) -> int:
    get = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    with np.errstate(**modes):
        struct = get(numpy_errstate.VARIABLE.get(), b"numpy.ufunc.extobj")
        return ctypes.c_int32.from_address(struct + offset_of("np_error_modes")).value


def _check_layouts() -> None:
    """The runtime reads a few of CPython's and NumPy's structs directly."""

    def field(value: Any, name: str) -> int:
        kind = ctypes.c_int32 if FIELDS[name][1] == 32 else ctypes.c_int64
        return kind.from_address(id(value) + offset_of(name)).value

    owner = np.zeros((2, 3))
    array = owner[:, 1:]
    lengths = [
        word_at(field(array, name), k) for name in ("np_shape", "np_strides") for k in (0, 1)
    ]
    names = ("ob_type", "np_data", "np_rank", "np_base", "np_dtype", "np_flags", "np_handler")
    expected = [
        id(np.ndarray),
        array.ctypes.data,
        2,
        id(owner),
        id(array.dtype),
        array.flags.num,
        0,
    ]
    swapped = np.dtype(">c8")
    numbers = (1.5, 1.5 + 2j, np.float32(1.5), np.int8(3), np.complex64(2j), np.True_)
    if (
        [field(array, name) for name in names] != expected
        or field(swapped, "np_letters").to_bytes(4, "little")[:3] != b"cF>"
        or field(swapped, "np_itemsize") != swapped.itemsize
        or field(swapped, "np_scalar_type") != id(np.complex64)
        or _error_modes(divide="ignore", over="warn", under="raise", invalid="log") != 0o5210
        or lengths != [*array.shape, *array.strides]
        or "mem_handler"
        not in repr(ctypes.cast(field(owner, "np_handler"), ctypes.py_object).value)
        or any(
            ctypes.string_at(id(x) + offset_of("payload"), len(data)) != data
            for x in numbers
            for data in [np.array(x).tobytes()]
        )
    ):
        raise RuntimeError(
            f"qiln does not support this build of Python with NumPy {np.__version__}"
        )
