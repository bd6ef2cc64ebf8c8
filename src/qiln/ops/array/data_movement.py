"""Ops that move elements where no affine index can: concatenate, nonzero, scatter and resize."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import (
    INT64,
    ZERO,
    Builder,
    Evaluator,
    Node,
    Operand,
    Shape,
    frozen,
    identity_index,
    require,
)
from qiln.ops import core
from qiln.ops.array.constructors import empty, size
from qiln.ops.array.elementwise import convert, ufunc, zeros
from qiln.ops.array.indexing import Gather, Write, cast, evaluate_index, update, view
from qiln.ops.array.reductions import reduce, without
from qiln.ops.array.ufunc_table import UFUNCS
from qiln.ops.core import Batch, Batchable, Composite, Cotangents, Linear


@frozen
class Concatenate(Composite, Linear, Batchable):
    """The operands one after another along `axis`."""

    name = "concatenate"
    axis: int

    def verify(self, node: Node) -> None:
        result = node.result
        others = {(o.dtype, without(o.shape, [self.axis])) for o in (*node.operands, result)}
        require(len(others) == 1, "the operands agree in dtype and in all other axes")
        total = sum((operand.shape[self.axis] for operand in node.operands), ZERO)
        require(result.shape[self.axis] == total, "the lengths add up")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [np.concatenate(values, self.axis)]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        result = empty(builder, *node.result.type)
        index = list(identity_index(len(result.shape)))
        for piece in node.operands:
            result = update(builder, result, tuple(index), piece)
            index[self.axis] += piece.shape[self.axis]
        return [result]

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        index = list(identity_index(len(node.result.shape)))
        for piece in node.operands:
            cx.add(piece, view(cx.builder, cotangents[0], tuple(index), piece.shape))
            index[self.axis] += piece.shape[self.axis]

    def batch(self, cx: Batch, node: Node) -> Operand:
        return concatenate(cx.builder, [cx.stacked(o) for o in node.operands], self.axis + 1)


class Nonzero(Composite):
    """The positions where a vector is true. The result's length must be their count."""

    name = "nonzero"

    def verify(self, node: Node) -> None:
        (mask,) = node.operands
        require(mask.dtype == ir.BOOL and len(mask.shape) == 1, "it takes a boolean vector")
        require(node.result.dtype == INT64 and len(node.result.shape) == 1, "it gives positions")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [np.flatnonzero(values[0]).reshape(cx.shape(node.result.shape))]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        (mask,), (count,) = node.operands, node.result.shape

        # Every position is stored, and only a true one is kept: no branch to mispredict. The spare
        # slot takes the rest, even if another thread changes the mask after it was counted.
        def step(i: ir.Size, found: Operand, positions: Operand) -> Sequence[Operand]:
            slot = builder.facts.minimum(ir.size_of(found), count)
            positions = update(builder, positions, (slot,), size(builder, i))
            kept = convert(builder, view(builder, mask, (i,)), INT64)
            return ufunc(builder, "add", found, kept), positions

        initial = [ir.Const(0, INT64), empty(builder, INT64, (count + 1,))]
        _, positions = core.for_range(builder, mask.shape[0], initial, step)
        return [view(builder, positions, identity_index(1), (count,))]


@frozen
class Scatter(Composite, Write):
    """The inverse of `gather`: operands are the base, the values, and the integer arrays.

    Elements are written in C order, so the last of several for one place stays. With a `function`,
    each is instead combined with what is there, as by `ufunc.at`.
    """

    name = "scatter"
    function: str | None = None

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        result = np.array(values[0])
        index = evaluate_index(cx, node.sizes, node.operands[1].shape, values[2:])
        if self.function is None:
            result[tuple(np.ravel(i) for i in index)] = np.ravel(values[1])
        else:
            function: Any = UFUNCS[self.function].function
            function.at(result, index, values[1])
        return [result]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        base, values = node.operands[:2]

        def write(position: Shape, array: Operand) -> Sequence[Operand]:
            target = self._target(builder, node, position)
            value = view(builder, values, position)
            if self.function is not None:
                value = ufunc(builder, self.function, view(builder, array, target), value)
            return [update(builder, array, target, value)]

        return core.for_each(builder, values.shape, [base], write)

    @staticmethod
    def _target(builder: Builder, node: Node, position: Shape) -> Shape:
        """The index into the base that the value at `position` goes to."""
        gathered = [ir.size_of(view(builder, index, position)) for index in node.operands[2:]]
        return ir.compose(node.sizes, [*position, *gathered])

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return self.function in (None, "add")

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (base, values, *indices), builder = node.operands, cx.builder

        def take_back(step: Shape, rest: Operand, taken: Operand) -> Sequence[Operand]:
            position = tuple(n - 1 - i for n, i in zip(values.shape, step, strict=True))
            target = self._target(builder, node, position)
            taken = update(builder, taken, position, view(builder, rest, target))
            return update(builder, rest, target, zeros(builder, rest.dtype, ())), taken

        if self.function is None:
            # Of several writes to one place only the last counts. So go backwards, give the
            # cotangent to the first write met, and leave a zero for the others.
            initial = [cotangents[0], empty(builder, *values.type)]
            rest, taken = core.for_each(builder, values.shape, initial, take_back)
        else:
            rest = cotangents[0]
            # Every value was added once, so each gets the cotangent of the place that it went to.
            taken = builder.emit(Gather(), [rest, *indices], values.type, node.sizes)
        cx.add(base, rest)
        cx.add(values, taken)

    def batch(self, cx: Batch, node: Node) -> Operand:
        base, values = map(cx.stacked, node.operands[:2])
        index, indices = cx.index(node.sizes, node.operands[1].shape, node.operands[2:])
        # Each member of the batch writes to its own slice of the base.
        index = (*identity_index(1), *index)
        return scatter(cx.builder, base, index, values, indices, self.function)


@frozen
class Resize(Linear, Batchable):
    """The operand with a first axis of another length, in its own memory if that has the room.

    New rows are zero if `clears`, and otherwise unspecified.
    """

    name = "resize"
    unique = True
    clears: bool = False

    def verify(self, node: Node) -> None:
        (source,), result = node.operands, node.result
        require(source.shape and source.dtype == result.dtype, "it keeps an array's dtype")
        require(result.shape and source.shape[1:] == result.shape[1:], "it keeps the rows' shape")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        result = np.zeros(cx.shape(node.result.shape), node.result.dtype)
        result[: len(values[0])] = values[0][: len(result)]
        return [result]

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (source,) = node.operands
        cx.add(source, cx.builder.emit(Resize(clears=True), cotangents, source.type))

    def batch(self, cx: Batch, node: Node) -> Operand:
        # The rows of a batch lie on its second axis, which cannot grow in place.
        shape = core.batched_type(cx, node).shape
        return self.by_copying(cx.builder, cx.stacked(node.operands[0]), shape, axis=1)

    def by_copying(self, builder: Builder, source: Operand, shape: Shape, axis: int) -> Operand:
        """The same along any axis. It copies only if the length changes, so appends stay cheap."""
        growth = shape[axis] - source.shape[axis]

        def copy() -> list[Operand]:
            corner, common = identity_index(len(shape)), list(shape)
            common[axis] -= growth.clamped()
            blank = (zeros if self.clears else empty)(builder, source.dtype, shape)
            return [update(builder, blank, corner, view(builder, source, corner, tuple(common)))]

        changes = ufunc(builder, "not_equal", size(builder, growth), ir.Const(0, INT64))
        return core.branch(builder, changes, copy, lambda: [cast(builder, source, shape)])[0]


def concatenate(builder: Builder, pieces: Sequence[Operand], axis: int) -> Operand:
    shape = list(pieces[0].shape)
    shape[axis] = sum((piece.shape[axis] for piece in pieces), ZERO)
    return builder.emit(Concatenate(axis), pieces, ir.Type(pieces[0].dtype, tuple(shape)))


def nonzero(builder: Builder, mask: Operand) -> Operand:
    """Count, then collect. Equal masks share the count, and so the size."""
    count = ir.size_of(reduce(builder, "add", convert(builder, mask, INT64), [0]))
    if count.atom is not None:
        # The count is a new size, and its bounds let later checks be proved.
        builder.facts.assume_between(count.atom, 0, mask.shape[0])
    return builder.emit(Nonzero(), [mask], ir.Type(INT64, (count,)))


def scatter(
    builder: Builder,
    base: Operand,
    index: Shape,
    values: Operand,
    indices: Sequence[Operand],
    function: str | None = None,
) -> Operand:
    return builder.emit(Scatter(function), [base, values, *indices], base.type, index)
