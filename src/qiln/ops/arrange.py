"""Ops that move elements to places that an index alone cannot describe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qiln.ir import (
    BOOL,
    INT64,
    ZERO,
    Builder,
    Const,
    Evaluator,
    Node,
    Operand,
    Shape,
    Size,
    Type,
    compose,
    identity_index,
    require,
    size_of,
)
from qiln.ops.base import Composite
from qiln.ops.control import for_each, for_range
from qiln.ops.create import empty, size
from qiln.ops.elementwise import UFUNCS, convert, ufunc
from qiln.ops.indexing import evaluate_index, update, verify_index, view
from qiln.ops.reductions import reduce, without


@dataclass(frozen=True)
class Concatenate(Composite):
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


@dataclass(frozen=True)
class Nonzero(Composite):
    """The positions where a vector is true. The result's length must be their count."""

    name = "nonzero"

    def verify(self, node: Node) -> None:
        (mask,) = node.operands
        require(mask.dtype == BOOL and len(mask.shape) == 1, "it takes a boolean vector")
        require(node.result.dtype == INT64 and len(node.result.shape) == 1, "it gives positions")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [np.flatnonzero(values[0]).reshape(cx.shape(node.result.shape))]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        (mask,), (count,) = node.operands, node.result.shape

        # Every position is stored, and only a true one is kept: no branch to mispredict. The spare
        # slot takes the rest, even if another thread changes the mask after it was counted.
        def step(i: Size, found: Operand, positions: Operand) -> Sequence[Operand]:
            slot = builder.facts.minimum(size_of(found), count)
            positions = update(builder, positions, (slot,), size(builder, i))
            kept = convert(builder, view(builder, mask, (i,)), INT64)
            return ufunc(builder, "add", found, kept), positions

        initial = [Const(0, INT64), empty(builder, INT64, (count + 1,))]
        _, positions = for_range(builder, mask.shape[0], initial, step)
        return [view(builder, positions, identity_index(1), (count,))]


@dataclass(frozen=True)
class Scatter(Composite):
    """The inverse of `gather`: operands are the base, the values, and the integer arrays.

    Elements are written in C order, so the last of several for one place stays. With a `function`,
    each is instead combined with what is there, as by `ufunc.at`.
    """

    name = "scatter"
    indexed = True
    function: str | None = None

    def shareable(self, node: Node) -> bool:
        return False

    def verify(self, node: Node) -> None:
        base, values, *indices = node.operands
        require(len(node.sizes) == len(base.shape), "one index per axis")
        require(base.type == node.result.type and base.dtype == values.dtype, "it keeps the type")
        require(all(i.type == (INT64, values.shape) for i in indices), "indices fit the values")
        verify_index(node.sizes, len(values.shape) + len(indices))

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
        base, values, *indices = node.operands

        def write(position: Shape, array: Operand) -> Sequence[Operand]:
            gathered = [size_of(view(builder, index, position)) for index in indices]
            target = compose(node.sizes, [*position, *gathered])
            value = view(builder, values, position)
            if self.function is not None:
                value = ufunc(builder, self.function, view(builder, array, target), value)
            return [update(builder, array, target, value)]

        return for_each(builder, values.shape, [base], write)


def concatenate(builder: Builder, pieces: Sequence[Operand], axis: int) -> Operand:
    shape = list(pieces[0].shape)
    shape[axis] = sum((piece.shape[axis] for piece in pieces), ZERO)
    return builder.emit(Concatenate(axis), pieces, Type(pieces[0].dtype, tuple(shape)))


def nonzero(builder: Builder, mask: Operand) -> Operand:
    """Count, then collect. Equal masks share the count, and so the size."""
    count = size_of(reduce(builder, "add", convert(builder, mask, INT64), [0]))
    if count.atom is not None:
        builder.facts.assume_between(count.atom, 0, mask.shape[0])
    return builder.emit(Nonzero(), [mask], Type(INT64, (count,)))


def scatter(
    builder: Builder,
    base: Operand,
    index: Shape,
    values: Operand,
    indices: Sequence[Operand],
    function: str | None = None,
) -> Operand:
    return builder.emit(Scatter(function), [base, values, *indices], base.type, index)
