"""The guards that decide whether a compiled program applies to a call, and fetch its parameters.

They are a list of steps, run in order on each call. A step may fetch an object, which later steps
refer to by that step's number. If any step's test fails, the program does not apply.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from qiln.ir.values import DType

MISSING = object()
"""What a step fetches when there is no such name, attribute or item."""


class Action(IntEnum):
    ARGUMENT = 0
    """Fetch the argument at position `operand`. Keyword arguments follow the others."""
    CONSTANT = 1
    ATTRIBUTE = 2
    ITEM = 3
    GLOBAL = 4
    """Fetch the name `operand[0]` from the dict `operand[1]`, or else from `operand[2]`."""
    CALL = 5
    """Fetch `operand(source)`."""
    IS = 6
    HAS_TYPE = 7
    EQUALS = 8
    """Test for the same type and value. Floats must have the same bits."""
    HAS_LENGTH = 9
    SAME_AS = 10
    """Test that the source is the object that step `operand` fetched."""
    OTHER_THAN = 11
    PASS = 12
    """Test the source against the `Input` in `operand`, and make it the next parameter."""


class Layout(IntEnum):
    """How an array argument lies in memory. Those with `ROWS` have a contiguous last axis."""

    C = 0
    FORTRAN = 1
    """The parameter is the array's transpose, which is C-ordered."""
    ROWS = 2
    STRIDED = 3
    IRREGULAR_ROWS = 4
    IRREGULAR = 5
    """The axes are not nested: some are permuted, broadcast or overlapping."""

    @property
    def is_irregular(self) -> bool:
        return self >= Layout.IRREGULAR_ROWS

    @staticmethod
    def of(array: np.ndarray) -> Layout:
        if array.flags.c_contiguous or array.flags.f_contiguous:
            return Layout.C if array.flags.c_contiguous else Layout.FORTRAN
        has_rows = array.strides[-1] == array.itemsize
        if is_nested(array):
            return Layout.ROWS if has_rows else Layout.STRIDED
        return Layout.IRREGULAR_ROWS if has_rows else Layout.IRREGULAR


def is_nested(array: np.ndarray) -> bool:
    """Whether each axis's stride is at least the span of all the later axes."""
    span = array.itemsize
    for size, stride in zip(array.shape[::-1], map(abs, array.strides[::-1]), strict=True):
        if size > 1 and stride < span:
            return False
        span += (size - 1) * stride
    return True


class Input(NamedTuple):
    """What an object must be to become a parameter.

    `kind` is its exact class. An array's axis whose size is no constant in the parameter's type may
    have size 1 only if it is listed in `any_size`. With the dtype `OBJECT`, the kind `object`
    stands for any class, and only `MISSING` does not pass.
    """

    kind: type
    dtype: DType
    layout: Layout = Layout.C
    any_size: tuple[int, ...] = ()
    original: int | None = None
    """The step that fetched the array of which this one is a native copy."""


class Step(NamedTuple):
    """One guard. `source` is the number of the step that fetched the object to work on."""

    action: Action
    source: int
    operand: Any
