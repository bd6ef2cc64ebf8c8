"""Reductions along axes, and running ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qiln.ir import ONE, Builder, Const, DType, Evaluator, Node, Op, Operand, Shape, Type, require
from qiln.ops.base import Composite
from qiln.ops.control import for_each
from qiln.ops.elementwise import UFUNCS, copy, ufunc
from qiln.ops.indexing import update, view

REDUCERS = ("add", "multiply", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor")
"""The ufuncs whose operands may be combined in any order."""


def identity(function: str, dtype: DType) -> Const:
    """The value that reducing nothing gives."""
    if function in ("maximum", "minimum"):
        high = function == "minimum"
        if dtype.kind in "fc":
            bound = np.inf if high else -np.inf
            return Const(complex(bound, bound) if dtype.kind == "c" else bound, dtype)
        if dtype.kind == "b":
            return Const(high, dtype)
        return Const(np.iinfo(dtype).max if high else np.iinfo(dtype).min, dtype)
    if function == "bitwise_and":
        return Const(~dtype.type(0), dtype)
    return Const(function == "multiply", dtype)


def reduce_values(function: str, values: Any, axes: tuple[int, ...]) -> Any:
    reducer: Any = UFUNCS[function].function
    start = identity(function, values.dtype).value
    return reducer.reduce(values, axes, dtype=values.dtype, initial=start)


def without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(size for k, size in enumerate(shape) if k not in axes)


@dataclass(frozen=True)
class Reduce(Op):
    """Combines the elements along `axes` with one of `REDUCERS`, in any order."""

    name = "reduce"
    function: str
    axes: tuple[int, ...]

    def verify(self, node: Node) -> None:
        (source,) = node.operands
        require(self.function in REDUCERS, "the function is no reducer")
        require(source.dtype.kind in UFUNCS[self.function].kinds, "the dtype does not fit")
        require(self.axes and set(self.axes) <= set(range(len(source.shape))), "no such axis")
        require(node.result.type == (source.dtype, without(source.shape, self.axes)), "wrong type")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [reduce_values(self.function, values[0], self.axes)]


@dataclass(frozen=True)
class Accumulate(Composite):
    """`ufunc.accumulate`: the running combination along one axis, in order."""

    name = "accumulate"
    function: str
    axis: int

    def verify(self, node: Node) -> None:
        (source,) = node.operands
        require(UFUNCS[self.function].arity == 2, "the function takes two operands")
        require(0 <= self.axis < len(source.shape), "no such axis")
        require(node.result.type == source.type, "it keeps the type")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        function: Any = UFUNCS[self.function].function
        return [function.accumulate(values[0], self.axis, dtype=values[0].dtype)]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        (source,), k = node.operands, self.axis

        def step(before: Shape, running: Operand) -> Sequence[Operand]:
            here = (*before[:k], before[k] + ONE, *before[k + 1 :])
            pair = view(builder, running, before), view(builder, running, here)
            return [update(builder, running, here, ufunc(builder, self.function, *pair))]

        steps = (*source.shape[:k], source.shape[k] - 1, *source.shape[k + 1 :])
        return for_each(builder, steps, [copy(builder, source)], step)


def reduce(builder: Builder, function: str, source: Operand, axes: Sequence[int]) -> Operand:
    if not axes:
        return copy(builder, source)
    type = Type(source.dtype, without(source.shape, axes))
    return builder.emit(Reduce(function, tuple(sorted(axes))), [source], type)


def accumulate(builder: Builder, function: str, source: Operand, axis: int) -> Operand:
    return builder.emit(Accumulate(function, axis), [source], source.type)
