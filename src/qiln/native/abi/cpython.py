"""Raw memory, CPython's C API, and the structs of CPython and NumPy that qiln reads directly.

`support.py` checks each of these layouts against live objects.
"""

from __future__ import annotations

import ctypes
from contextvars import ContextVar
from typing import Any

import numpy as np

from qiln.native.abi.record_types import Record, Word, c_int, inline

C_ORDER, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400
"""Bits of `NdArray.flags`."""
ERRSTATE: ContextVar[Any] = np._core.umath._extobj_contextvar  # type: ignore[attr-defined]
"""NumPy's error state: a capsule whose struct starts with three bits for each kind of error."""
STRICT_BITS = 0o6666
"""Some of them are set by all modes but "ignore" (0) and "warn" (1)."""


class CInt(Record):
    """Any four bytes."""

    value: Word = c_int()


class PyObject(Record):
    """The `payload` of a float, a complex or a NumPy scalar is its value."""

    head: Word = inline(object.__basicsize__ - 8)
    type: Word
    payload: Word = inline(0)


class NumpyDtype(PyObject):
    """The bytes of `letters` are its kind, its type and its byte order."""

    scalar_type: Word
    letters: Word = c_int()
    type_number: Word = c_int()
    flags: Word
    itemsize: Word


class NdArray(PyObject):
    data: Word
    rank: Word = c_int()
    shape: Word
    strides: Word
    base: Word
    dtype: NumpyDtype
    flags: Word = c_int()
    weak_references: Word
    buffer_info: Word
    handler: Word


def python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def capsule_pointer(capsule: Any, name: bytes | None) -> int:
    get = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(get(capsule, name))


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def word_at(address: int, number: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * number).value


def permanent(data: Any) -> int:
    """The address of a copy of a buffer that is never freed, not even as the interpreter exits."""
    content = bytes(data)
    address: int = python_api("PyMem_RawMalloc", ctypes.c_void_p, ctypes.c_size_t)(len(content))
    ctypes.memmove(address, content, len(content))
    return address


def immortal(value: Any) -> int:
    """The address of an object, which now is never freed."""
    python_api("Py_IncRef", None, ctypes.py_object)(value)
    return id(value)


def has_strict_errstate() -> bool:
    """Whether a floating-point error must do more than give a warning."""
    return not {"ignore", "warn"}.issuperset(np.geterr().values())
