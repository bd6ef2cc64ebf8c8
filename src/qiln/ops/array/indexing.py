"""Reading and writing through an index.

An index has one size per axis of the indexed array, written in the axes `$0`, `$1`, ... of the
window that it opens. One form covers elements, slices, transposes, broadcasts and diagonals:

    view %a[%i, %j]        : f64            a[i, j]
    view %a[$1 + 1, 2*$0]  : f64[m, n]      a[1:, ::2].T
    view %v[$1]            : f64[n, m]      broadcast_to(v, (n, m))

The index of a view or an update is affine in those axes. An index never leaves its array.
The front end checks that before it emits one of these ops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import INT64, Builder, Evaluator, Node, Operand, Shape, Type, identity_index, require
from qiln.ops.array.elementwise import copy
from qiln.ops.core import Batch, Batchable, Cotangents, Elements, Fusible, Linear, batched_type


def verify_index(index: Shape, axes: int) -> None:
    numbers = [leaf.number for size in index for leaf in size.leaves if isinstance(leaf, ir.Axis)]
    require(max(numbers, default=-1) < axes, "the index mentions an axis that is not there")


def evaluate_index(
    cx: Evaluator, index: Shape, window: Shape, gathered: Sequence[Any] = ()
) -> tuple[Any, ...]:
    """The index as NumPy integer arrays of the window's shape."""
    shape = cx.shape(window)
    # `$k` is the position along the window's axis k. The gathered arrays are numbered after those.
    grids = [*np.indices(shape, sparse=True), *gathered]

    def value_of(leaf: ir.Atom) -> Any:
        return grids[leaf.number] if isinstance(leaf, ir.Axis) else cx.size(ir.Size.of(leaf))

    numbers = tuple(size.evaluate(value_of) for size in index)
    return tuple(np.broadcast_to(n, shape) for n in numbers) if shape else numbers


def _nonnegative(index: tuple[Any, ...]) -> tuple[Any, ...]:
    # NumPy would wrap a negative index around, and hide the fault from a test.
    require(not any(np.any(i < 0) for i in index), "an index is negative")
    return index


def _verify_window(node: Node, window: Operand, indices: Sequence[Operand]) -> None:
    """Check the index into the node's first operand. `window` is what is read or written there."""
    array = node.operands[0]
    require(len(node.sizes) == len(array.shape), "one index per axis")
    require(array.dtype == window.dtype, "the window has the array's dtype")
    require(all(i.type == (INT64, window.shape) for i in indices), "indices fit the window")
    verify_index(node.sizes, len(window.shape) + len(indices))


class Read(Fusible, Linear, Batchable):
    """The rules that `view` and `gather` share. A view is a gather without integer arrays."""

    indexed = True

    def verify(self, node: Node) -> None:
        _verify_window(node, node.result, node.operands[1:])

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        index = evaluate_index(cx, node.sizes, node.result.shape, values[1:])
        return [values[0][_nonnegative(index)]]

    def element(self, cx: Elements, node: Node, position: Shape) -> Operand:
        gathered = [ir.size_of(cx.at(index, position)) for index in node.operands[1:]]
        return cx.at(node.operands[0], ir.compose(node.sizes, [*position, *gathered]))

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        cx.add_at(node.operands[0], node.sizes, cotangents[0], node.operands[1:])

    def batch(self, cx: Batch, node: Node) -> Operand:
        source = node.operands[0]
        index, indices = cx.index(node.sizes, node.result.shape, node.operands[1:])
        if cx.is_batched(source):
            source, index = cx.stacked(source), (*identity_index(1), *index)
        # A batched size in the index has become an integer array, which a view cannot take.
        op = Gather() if indices or not ir.is_affine(index) else View()
        return cx.builder.emit(op, [source, *indices], batched_type(cx, node), index)


class View(Read):
    """The window that the node's index opens on its operand."""

    name = "view"

    def cost(self, node: Node) -> int:
        return 0

    def verify(self, node: Node) -> None:
        super().verify(node)
        require(len(node.operands) == 1 and node.sizes, "it takes one array")

    def reads(self, node: Node, operand: int) -> Shape | None:
        return node.sizes

    def batch(self, cx: Batch, node: Node) -> Operand:
        window = super().batch(cx, node)
        # A scalar does not change when its array is written later, so the batch needs a copy.
        return window if node.result.shape else copy(cx.builder, window)


class Gather(Read):
    """A view whose index also depends on data.

    Operands after the first are integer arrays of the result's shape. In a result of rank r, the
    index calls their elements `$r`, `$r+1`, and so on.
    """

    name = "gather"

    def cost(self, node: Node) -> int:
        return 4

    def reads(self, node: Node, operand: int) -> Shape | None:
        return identity_index(len(node.result.shape)) if operand else None


class Write(Linear, Batchable):
    """The base of `update` and `scatter`. They take an array, values, and any integer arrays."""

    indexed = True
    unique = True

    def verify(self, node: Node) -> None:
        base, values, *indices = node.operands
        require(base.type == node.result.type, "it keeps the type")
        _verify_window(node, values, indices)


class Update(Write):
    """The first operand with a window replaced by the second, whose shape is the window's."""

    name = "update"

    def verify(self, node: Node) -> None:
        super().verify(node)
        require(len(node.operands) == 2 and node.sizes, "it takes an array and a value")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        result = np.array(values[0])
        result[_nonnegative(evaluate_index(cx, node.sizes, node.operands[1].shape))] = values[1]
        return [result]

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (base, value), (cotangent,) = node.operands, cotangents
        # As a view, the window would keep the whole array from being written in place.
        window = copy(cx.builder, view(cx.builder, cotangent, node.sizes, value.shape))
        cx.add_around(base, node.sizes, value.shape, cotangent)
        cx.add(value, window)

    def batch(self, cx: Batch, node: Node) -> Operand:
        base, value = map(cx.stacked, node.operands)
        index, indices = cx.index(node.sizes, node.operands[1].shape, ())
        return cx.write(base, (*identity_index(1), *index), value, indices)


class Reshape(Linear, Batchable):
    """The same elements in C order, in the result's shape."""

    name = "reshape"

    def verify(self, node: Node) -> None:
        (source,) = node.operands
        require(source.shape and node.result.shape, "it takes and gives arrays")
        require(source.dtype == node.result.dtype, "a reshape keeps the dtype")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [values[0].reshape(cx.shape(node.result.shape))]

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (source,) = node.operands
        cx.add(source, reshape(cx.builder, cotangents[0], source.shape))


def is_whole(index: Shape, window: Shape, array: Shape) -> bool:
    """Whether the index shows all of the array, as it is."""
    return window == array and index == identity_index(len(array))


def view(builder: Builder, source: Operand, index: Shape, shape: Shape = ()) -> Operand:
    if not source.shape or is_whole(index, shape, source.shape):
        return source
    return builder.emit(View(), [source], Type(source.dtype, shape), index)


class Cast(View):
    """The operand with other sizes in its type. An earlier check has shown that they are equal."""

    name = "cast"

    def verify(self, node: Node) -> None:
        super().verify(node)
        require(node.sizes == identity_index(len(node.result.shape)), "a cast moves no element")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        require(values[0].shape == cx.shape(node.result.shape), "a cast changed the shape")
        return values

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (source,) = node.operands
        cx.add(source, cast(cx.builder, cotangents[0], source.shape))

    def batch(self, cx: Batch, node: Node) -> Operand:
        source, type = cx.stacked(node.operands[0]), batched_type(cx, node)
        return cx.builder.emit(self, [source], type, identity_index(len(type.shape)))


def cast(builder: Builder, source: Operand, shape: Shape) -> Operand:
    if source.shape == shape:
        return source
    return builder.emit(Cast(), [source], Type(source.dtype, shape), identity_index(len(shape)))


def gather(builder: Builder, source: Operand, index: Shape, indices: Sequence[Operand]) -> Operand:
    return builder.emit(Gather(), [source, *indices], Type(source.dtype, indices[0].shape), index)


def update(builder: Builder, base: Operand, index: Shape, value: Operand) -> Operand:
    if not base.shape:
        return value
    return builder.emit(Update(), [base, value], base.type, index)


def reshape(builder: Builder, source: Operand, shape: Shape) -> Operand:
    if source.shape == shape:
        return source
    return builder.emit(Reshape(), [source], Type(source.dtype, shape))
