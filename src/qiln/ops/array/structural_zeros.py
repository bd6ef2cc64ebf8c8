"""The encoding of structural zeros, which `transforms/sparsity.py` explains."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln.ir import BOOL, Builder, Const, DType, Node, Operand, Type, require
from qiln.ops.array.elementwise import Elementwise, ufunc
from qiln.ops.core import Composite


def negative_zero(dtype: DType) -> Const:
    """The one number that leaves every other unchanged when it is added, +0.0 included."""
    return Const(complex(-0.0, -0.0) if dtype.kind == "c" else -0.0, dtype)


class IsStructuralZero(Composite, Elementwise):
    """Whether an element of a tangent or a cotangent is -0.0, in both parts if it is complex."""

    name = "is_structural_zero"

    def verify(self, node: Node) -> None:
        (source,) = node.operands
        require(source.dtype.kind in "fc", "it takes inexact numbers")
        require(node.result.type == (BOOL, source.shape), "it gives a boolean for each")

    def apply(self, dtype: DType, *values: Any) -> Any:
        (x,) = values
        return (x == 0) & np.signbit(x.real) & (np.signbit(x.imag) | np.isrealobj(x))

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        (x,) = node.operands
        if x.dtype.kind == "c":
            parts = (ufunc(builder, part, x) for part in ("real", "imag"))
            tests: list[Operand] = [builder.emit(self, [part], node.result.type) for part in parts]
        else:
            # -0.0 compares equal to 0.0, so its sign is read with `copysign`.
            zero, sign = Const(0, x.dtype), ufunc(builder, "copysign", Const(1, x.dtype), x)
            tests = [ufunc(builder, "equal", x, zero), ufunc(builder, "less", sign, zero)]
        return [ufunc(builder, "bitwise_and", *tests)]


def is_structural_zero(builder: Builder, value: Operand) -> Operand:
    return builder.emit(IsStructuralZero(), [value], Type(BOOL, value.shape))
