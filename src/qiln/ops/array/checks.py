"""Ops that raise at run time. They stay in order, and stay even when their results are unused."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import (
    INDEX,
    Builder,
    Evaluator,
    Failure,
    Node,
    Op,
    Operand,
    Shape,
    Size,
    frozen,
    require,
)
from qiln.ops.array.constructors import size
from qiln.ops.array.elementwise import select, ufunc
from qiln.ops.array.indexing import cast


@frozen
class Check(Op):
    """Raises unless its first operand is true. The message shows the other operands, then sizes."""

    name = "check"
    effects = ir.Effect.RAISES
    failure: Failure

    def verify(self, node: Node) -> None:
        require(node.operands[0].dtype == ir.BOOL and not node.results, "it tests a boolean")
        require(not any(operand.shape for operand in node.operands), "operands are scalars")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        if not values[0]:
            shown = [*(value.item() for value in values[1:]), *cx.shape(node.sizes)]
            raise self.failure.exception(shown, node.location)
        return []


@frozen
class CheckIndex(Op):
    """Python's index into an axis of the node's size. A negative one counts from the end."""

    name = "check_index"
    effects = ir.Effect.RAISES
    axis: int

    @property
    def failure(self) -> Failure:
        text = f"index {{0}} is out of bounds for axis {self.axis} with size {{1}}"
        return Failure(IndexError, text)

    def verify(self, node: Node) -> None:
        (index,) = node.operands
        require(index.type == node.result.type == INDEX, "an index is an i64")
        require(len(node.sizes) == 1, "it takes one size")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        index, length = int(values[0]), cx.size(node.sizes[0])
        if not -length <= index < length:
            raise self.failure.exception([index, length], node.location)
        return [np.int64(index % length)]

    def unchecked(self, builder: Builder, node: Node) -> Operand:
        """Recompute the result without the check, where that has already passed."""
        (index,) = node.operands
        wrapped = ufunc(builder, "add", index, size(builder, node.sizes[0]))
        return select(builder, ufunc(builder, "less", index, ir.Const(0, ir.INT64)), wrapped, index)


PYTHON_INTEGER: dict[str, tuple[str, Callable[[int, int], int]]] = {
    "add": ("+", operator.add),
    "subtract": ("-", operator.sub),
    "multiply": ("*", operator.mul),
    # Past 64, a larger exponent changes only how long Python takes to overflow.
    "power": ("**", lambda a, b: a ** min(b, 64 + b % 2)),
    "left_shift": ("<<", lambda a, b: a << min(b, 64)),
}


@frozen
class Checked(Op):
    """Arithmetic on Python's ints, which raises where the result needs more than 64 bits.

    The second operand of `power` and `left_shift` is not negative.
    """

    effects = ir.Effect.RAISES
    function: str

    @property
    def name(self) -> str:
        return f"checked_{self.function}"

    def attributes(self) -> dict[str, Any]:
        return {}

    @property
    def failure(self) -> Failure:
        symbol = PYTHON_INTEGER[self.function][0]
        return Failure(OverflowError, f"{{0}} {symbol} {{1}} does not fit in a 64-bit integer")

    def verify(self, node: Node) -> None:
        left, right = node.operands
        require(left.type == right.type == node.result.type == INDEX, "it works on i64 scalars")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        left, right = map(int, values)
        result = PYTHON_INTEGER[self.function][1](left, right)
        if not ir.INT64_MIN <= result <= ir.INT64_MAX:
            raise self.failure.exception([left, right], node.location)
        return [np.int64(result)]

    def unchecked(self, builder: Builder, node: Node) -> Operand:
        """Recompute the result without the check, where that has already passed."""
        return ufunc(builder, self.function, *node.operands)


def check(
    builder: Builder,
    condition: Operand,
    failure: Failure,
    values: Sequence[Operand] = (),
    sizes: Sequence[Size] = (),
) -> None:
    if condition != ir.TRUE:
        builder.emit_several(Check(failure), [condition, *values], (), sizes)


def check_index(builder: Builder, index: Operand, length: Size, axis: int) -> Size:
    result = builder.emit(CheckIndex(axis), [index], INDEX, [length])
    builder.facts.assume_between(result, 0, length - 1)
    return ir.size_of(result)


def checked(builder: Builder, function: str, left: Operand, right: Operand) -> Operand:
    return builder.emit(Checked(function), [left, right], INDEX)


def checked_cast(builder: Builder, value: Operand, shape: Shape, failure: Failure) -> Operand:
    """Cast after checking each size. The message gets the expected size, then the actual one."""
    for pair in zip(shape, value.shape, strict=True):
        if pair[0] != pair[1]:
            same = ufunc(builder, "equal", *(size(builder, each) for each in pair))
            check(builder, same, failure, sizes=pair)
    return cast(builder, value, shape)
