"""Raw memory and CPython's C API, from Python."""

from __future__ import annotations

import ctypes
from typing import Any


def python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def word_at(address: int, number: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * number).value


def permanent(data: Any) -> int:
    """The address of a copy of a buffer that is never freed, not even as the interpreter exits."""
    content = bytes(data)
    address: int = python_api("PyMem_RawMalloc", ctypes.c_void_p, ctypes.c_size_t)(len(content))
    ctypes.memmove(address, content, len(content))
    return address


def immortal(value: Any) -> int:
    python_api("Py_IncRef", None, ctypes.py_object)(value)
    return id(value)
