"""Types, SSA values and scalar literals."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qiln.ir.sizes import Atom, Shape, Size

DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX128: DType = np.dtype(np.complex128)
OBJECT: DType = np.dtype(object)
"""A reference to a Python object. Only scalars have this dtype, and it has no literals."""

DTYPE_NAMES: dict[DType, str] = {BOOL: "bool"} | {
    np.dtype(code): f"{code[0]}{8 * int(code[1:])}"
    for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16")
}
"""The native dtypes."""

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
MAX_ELEMENTS = 2**47
"""No array has more elements, or a longer axis. Sums of sizes therefore cannot overflow."""


class Type(NamedTuple):
    """A dtype and a shape. The type of rank 0 is the scalar."""

    dtype: DType
    shape: Shape = ()

    def substitute(self, mapping: Mapping[Atom, Size]) -> Type:
        if not self.shape or not mapping:
            return self
        return Type(self.dtype, tuple([size.substitute(mapping) for size in self.shape]))


INDEX = Type(INT64)
_serials = itertools.count()


class Var(Atom):
    """A value that is defined once. One of type `INDEX` may appear in sizes."""

    __slots__ = ("dtype", "name", "shape", "type")

    def __init__(self, type: Type, name: str = "") -> None:
        self.type = type
        self.dtype, self.shape = type
        self.name = name
        self.key = (0, next(_serials))

    def __repr__(self) -> str:
        return f"%{self.name}{self.key[1]}"


class Const:
    """A scalar literal. Literals are equal when their bits are."""

    __slots__ = ("_identity", "dtype", "type", "value")
    shape: Shape = ()

    def __init__(self, value: Any, dtype: DType) -> None:
        self.value = dtype.type(value)
        self.dtype = dtype
        self.type = Type(dtype)
        self._identity = (dtype, self.value.tobytes())

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._identity == other._identity

    def __repr__(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]}({str(self.value).strip('()')})"


Operand = Var | Const
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)


def size_of(operand: Operand) -> Size:
    """An integer operand as a size."""
    return Size.of(operand if isinstance(operand, Var) else int(operand.value))


def is_inexact(operand: Operand) -> bool:
    """Only real and complex values have derivatives."""
    return operand.dtype.kind in "fc"


def is_object(operand: Operand) -> bool:
    return operand.dtype.kind == "O"
