"""`a.view(dtype)`. The view has no value of its own: reads and writes go through to `a`.

Where the item sizes differ, each *wide* element holds several *narrow* ones along the last axis,
the first in its lowest bits.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from qiln import ir, ops
from qiln.ir import ONE, TRUE, ZERO, DType, Failure, Operand, Shape, Size, Type, identity_index
from qiln.numpy.base import as_array, require_equal
from qiln.numpy.functions.shapes import is_contiguous
from qiln.numpy.functions.ufuncs import op
from qiln.trace import core
from qiln.trace.core import Array, Tracer, current, wrap

_PARTS = "real", "imag"


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _part_of(dtype: DType) -> DType:
    return np.dtype(dtype.char.lower())


def _recast(x: Operand, dtype: DType) -> Operand:
    """The same bits in a dtype of the same size. Neither is complex."""
    change = ops.bitcast if (x.dtype.kind == "f") != (dtype.kind == "f") else ops.convert
    return change(current(), x, dtype)


def _joined(pieces: Sequence[Operand], dtype: DType) -> Operand:
    """The wide element that consists of these narrow ones."""
    if dtype.kind == "c":
        return op("complex", *(_recast(x, _part_of(dtype)) for x in pieces))
    wide = _unsigned(dtype)
    bits = (ops.convert(current(), _recast(x, _unsigned(x.dtype)), wide) for x in pieces)
    shifted = (op("left_shift", x, 8 * k * pieces[0].dtype.itemsize) for k, x in enumerate(bits))
    return _recast(reduce(partial(op, "bitwise_or"), shifted), dtype)


def _piece(x: Operand, number: Size, dtype: DType) -> Operand:
    """The narrow element of this number in each wide one. The number may mention the axes."""
    trace = current()
    place = ops.size(trace, number, x.shape if number.constant is None else ())
    if x.dtype.kind == "c":
        real, imag = (op(name, x) for name in _PARTS)
        return _recast(ops.select(trace, op("equal", place, 0), real, imag), dtype)
    bits = _recast(x, _unsigned(x.dtype))
    shift = ops.convert(trace, op("multiply", place, 8 * dtype.itemsize), bits.dtype)
    return _recast(ops.convert(trace, op("right_shift", bits, shift), _unsigned(dtype)), dtype)


class _Regrouped(core.Derived):
    """The source's bits in another dtype. A wide element holds `count` narrow ones."""

    def __init__(self, source: Array, type: Type, count: int) -> None:
        super().__init__(source, type)
        self._count = count


class _Wider(_Regrouped):
    """Each element is `count` of the source's, which may be one."""

    def _windows(self, position: Shape, extents: Shape) -> list[Array]:
        if self._count == 1:
            return [self.source.window(position, extents)]
        *outer, last = position
        indices = ((*outer, last * self._count + k) for k in range(self._count))
        return [self.source.window(index, extents) for index in indices]

    def load(self, position: Shape, extents: Shape) -> Operand:
        first, *others = (window.read() for window in self._windows(position, extents))
        dtype = self.type.dtype
        return _joined([first, *others], dtype) if others else _recast(first, dtype)

    def store(self, position: Shape, value: Operand) -> bool:
        # The value is taken before the first write, which it may have read.
        value, dtype = ops.copy(current(), value), self.source.dtype
        for k, window in enumerate(self._windows(position, value.shape)):
            part = _recast(value, dtype) if self._count == 1 else _piece(value, Size.of(k), dtype)
            window.write(part)
        return True


class _Narrower(_Regrouped):
    """Each of the source's elements is `count` of these."""

    def load(self, position: Shape, extents: Shape) -> Operand:
        (*outer, last), source = position, self.source
        index = ir.compose(source.position, (*outer, last // self._count))
        kind = ops.View() if ir.is_affine(index) else ops.Gather()
        wide = current().emit(kind, [source.contents()], Type(source.dtype, extents), index)
        return _piece(wide, last - last // self._count * self._count, self.type.dtype)

    def store(self, position: Shape, value: Operand) -> bool:
        """Rewrites the wide elements that the window may touch."""
        trace, count = current(), self._count
        for scope in trace.scope.chain():
            scope.writes_parts = True
        # Take one wide element along each axis where the position is fixed, and all along the
        # others. Unpack that block, update it, and pack it again.
        is_fixed = [not any(isinstance(x, ir.Axis) for x in size.leaves) for size in position]
        units = [*[1] * (len(position) - 1), count]
        starts = [p // u if f else ZERO for p, u, f in zip(position, units, is_fixed, strict=True)]
        wide = tuple(ONE if f else n for n, f in zip(self.source.extents, is_fixed, strict=True))
        axes = identity_index(len(wide))
        corner = tuple(start * unit for start, unit in zip(starts, units, strict=True))
        block = self.load(tuple(map(operator.add, corner, axes)), (*wide[:-1], wide[-1] * count))
        block = ops.update(trace, block, tuple(map(operator.sub, position, corner)), value)
        pieces = [
            ops.view(trace, block, (*axes[:-1], axes[-1] * count + k), wide) for k in range(count)
        ]
        target = self.source.window(tuple(map(operator.add, starts, axes)), wide)
        target.write(_joined(pieces, self.source.dtype))
        return True


def _has_dense_rows(array: Array) -> bool:
    """Whether the last axis is sure to be contiguous."""
    *outer, last = array.extents
    row = array.window((*[ZERO] * len(outer), *identity_index(1)), (last,))
    return is_contiguous(row) == TRUE


def view(value: Tracer, dtype: Any = None) -> Any:
    trace = current()
    if dtype is None or dtype is np.ndarray:
        return value[...] if isinstance(value, Array) else value
    array, wanted = as_array(value), np.dtype(dtype)
    is_subclass = isinstance(dtype, type) and issubclass(dtype, np.ndarray)
    if is_subclass or wanted not in ir.DTYPE_NAMES or array.storage.is_swapped:
        trace.refuse(f"a view as {wanted} cannot be compiled")
    if wanted == array.dtype:
        return array[...] if array is value else value
    kinds = {array.dtype.kind, wanted.kind}
    is_linear = kinds == {"f", "c"} and _part_of(array.dtype) == _part_of(wanted)
    if trace.needs_native and kinds & {"f", "c"} and not is_linear:
        trace.refuse("a derivative or a captured program cannot follow the bits of a float")
    regroups = wanted.itemsize != array.dtype.itemsize or "c" in kinds
    if regroups and ("b" in kinds or not array.extents or not _has_dense_rows(array)):
        core.needs_layouts()
        trace.refuse("only contiguous rows of numbers can be viewed in another item size")
    result, *rows = array, *array.extents
    if wanted.itemsize > array.dtype.itemsize:
        count = wanted.itemsize // array.dtype.itemsize
        message = (
            "When changing to a larger dtype, its size must be a divisor of the total size in "
            "bytes of the last axis of the array."
        )
        require_equal([(rows[-1] // count * count, rows[-1])], Failure(ValueError, message))
    # A complex dtype converts only to and from that of its parts.
    for step in *(_part_of(each) for each in (array.dtype, wanted) if each.kind == "c"), wanted:
        result = _reinterpreted(result, step)
    if array is not value:
        return wrap(result.read())
    result.storage.order = core.known_order(array)
    result = core.standing_for(
        result.storage, core.View(array, partial(np.ndarray.view, dtype=wanted))
    )
    result.read_only = array.read_only
    return result


def _reinterpreted(source: Array, dtype: DType) -> Array:
    size, shape = source.dtype.itemsize, source.extents
    if dtype == source.dtype:
        return source
    if dtype.itemsize < size:
        count = size // dtype.itemsize
        return Array(_Narrower(source, Type(dtype, (*shape[:-1], shape[-1] * count)), count))
    if (count := dtype.itemsize // size) > 1:
        shape = (*shape[:-1], shape[-1] // count)
    return Array(_Wider(source, Type(dtype, shape), count))
