"""`reduce` and `accumulate`: combining the elements along axes with a ufunc."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import (
    ONE,
    Builder,
    Const,
    DType,
    Evaluator,
    Node,
    Operand,
    Shape,
    Type,
    frozen,
    require,
)
from qiln.ops import core
from qiln.ops.array.constructors import SizeOf
from qiln.ops.array.elementwise import copy, select, ufunc
from qiln.ops.array.indexing import update, view
from qiln.ops.array.ufunc_table import UFUNCS
from qiln.ops.core import Batch, Batchable, Composite, Cotangents, Linear, Tangent, Tangents

REDUCERS = ("add", "multiply", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor")
"""The ufuncs whose operands may be combined in any order, unless `depends_on_order`."""
POSITIONS = {"argmax": "maximum", "argmin": "minimum"}
"""The reductions that tell where an extreme lies, each with the ufunc that finds that extreme."""


def depends_on_order(function: str, dtype: DType) -> bool:
    """Whether reordering the reduction could change more than its rounding.

    A partial float product may overflow where the whole does not, and 0 * inf is NaN. A complex min
    or max is the first element with a NaN in either part.
    """
    return (dtype.kind, function) == ("f", "multiply") or (dtype.kind == "c" and function != "add")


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
        # All bits set.
        return Const(~dtype.type(0), dtype)
    return Const(function == "multiply", dtype)


def reduce_values(function: str, values: Any, axes: tuple[int, ...]) -> Any:
    if function in POSITIONS:
        if not values.shape[axes[0]]:
            return np.full(np.delete(values.shape, axes), ir.INT64_MAX)[()]
        return getattr(np, function)(values, *axes)
    reducer: Any = UFUNCS[function].function
    start = identity(function, values.dtype).value
    return reducer.reduce(values, axes, dtype=values.dtype, initial=start)


def without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(size for k, size in enumerate(shape) if k not in axes)


@frozen
class Reduce(Linear, Batchable):
    """Combines the elements along `axes` with one of `REDUCERS`."""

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

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        if self.function == "add":
            return super().jvp(cx, node, *tangents)
        (source,) = node.operands
        x, tangent = cx.term(source), cx.term(cx.dense(tangents[0], source))
        if self.function == "multiply":
            # Dividing the product by each element would give NaN at a zero.
            return [(tangent * x.product_of_others(self.axes)).sum(*self.axes).operand]
        # Elements that tie for the extreme share its derivative.
        tied = x.equal(cx.term(node.result).repeated(self.axes, source.shape))
        count = tied.astype(source.dtype).sum(*self.axes)
        return [(tied.where(tangent, 0).sum(*self.axes) / count.nonzero()).operand]

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return self.function == "add"

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (source,) = node.operands
        cx.add(source, cx.term(cotangents[0]).repeated(self.axes, source.shape).operand)

    def batch(self, cx: Batch, node: Node) -> Operand:
        axes = [k + 1 for k in self.axes]
        return reduce(cx.builder, self.function, cx.stacked(node.operands[0]), axes)


@frozen
class Position(Composite):
    """Where the first NaN lies along an axis, or else the first extreme. See `POSITIONS`.

    Along an empty axis it is the largest int64, as a `minimum` of no positions is.
    """

    name = "position"
    function: str
    axis: int

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.axis,)

    def emit(self, builder: Builder, source: Operand) -> Operand:
        return builder.emit(self, [source], Type(ir.INT64, without(source.shape, [self.axis])))

    def verify(self, node: Node) -> None:
        (source,) = node.operands
        require(self.function in POSITIONS and source.dtype.kind != "c", "no such position")
        require(0 <= self.axis < len(source.shape), "no such axis")
        require(node.result.type == (ir.INT64, without(source.shape, [self.axis])), "wrong type")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [reduce_values(self.function, values[0], (self.axis,))]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        (source,), axes = node.operands, [self.axis]
        index = ir.identity_index(len(source.shape))
        extreme = reduce(builder, POSITIONS[self.function], source, axes)
        spread = view(builder, extreme, without(index, axes), source.shape)
        is_nan = ufunc(builder, "not_equal", source, source)
        found = ufunc(builder, "bitwise_or", ufunc(builder, "equal", source, spread), is_nan)
        places = builder.emit(SizeOf(), [], Type(ir.INT64, source.shape), [index[self.axis]])
        chosen = select(builder, found, places, identity("minimum", ir.INT64))
        return [reduce(builder, "minimum", chosen, axes)]


@frozen
class Accumulate(Composite, Linear, Batchable):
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

        # The first element along the axis stays. Each later one is combined with the one before it.
        steps = (*source.shape[:k], source.shape[k] - 1, *source.shape[k + 1 :])
        return core.for_each(builder, steps, [copy(builder, source)], step)

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return self.function == "add"

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        # The transpose of a running sum is the running sum from the other end.
        builder, k = cx.builder, self.axis
        totals = accumulate(builder, "add", flip(builder, cotangents[0], k), k)
        cx.add(node.operands[0], flip(builder, totals, k))

    def batch(self, cx: Batch, node: Node) -> Operand:
        return accumulate(cx.builder, self.function, cx.stacked(node.operands[0]), self.axis + 1)


def flip(builder: Builder, source: Operand, axis: int) -> Operand:
    index = list(ir.identity_index(len(source.shape)))
    index[axis] = source.shape[axis] - 1 - index[axis]
    return view(builder, source, tuple(index), source.shape)


def reduce(builder: Builder, function: str, source: Operand, axes: Sequence[int]) -> Operand:
    if not axes:
        return copy(builder, source)
    type = Type(source.dtype, without(source.shape, axes))
    return builder.emit(Reduce(function, tuple(sorted(axes))), [source], type)


def accumulate(builder: Builder, function: str, source: Operand, axis: int) -> Operand:
    return builder.emit(Accumulate(function, axis), [source], source.type)
