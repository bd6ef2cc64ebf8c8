"""The functions that run on NumPy's own compiled routines: ufunc loops, LAPACK and sorts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, INT64, ONE, ZERO, Operand, Shape, Type, identity_index, product
from qiln.numpy.base import NUMPY_VERSION, as_array, broadcast_shape, elements, new_array, one_axis
from qiln.numpy.functions.shapes import flat_copy, swapaxes
from qiln.trace.core import (
    Unsupported,
    as_operand,
    as_size,
    current,
    implements,
    supported,
    wrap,
)


def ufunc_loop(
    op: ops.UfuncLoop,
    operands: Sequence[Operand],
    batch: Shape,
    cores: Sequence[Shape],
    sizes: Shape = (),
) -> tuple[list[Operand], Operand]:
    """Run a ufunc's inner loop, and return its results and whether it failed.

    Each operand's shape starts with `batch`. `cores` are the rest of each result's shape.
    """
    trace, count = current(), product(batch)

    # The op takes exactly one leading axis, so `batch` is flattened, or an axis of size 1 is added.
    def rows(operand: Operand) -> Operand:
        if operand.shape and batch:
            return ops.reshape(trace, operand, (count, *operand.shape[len(batch) :]))
        if operand.shape:
            index = identity_index(len(operand.shape) + 1)[1:]
            return ops.view(trace, operand, index, (ONE, *operand.shape))
        return ops.full(trace, operand, (count,))

    def restored(result: Operand) -> Operand:
        if batch:
            return ops.reshape(trace, result, (*batch, *result.shape[1:]))
        core = result.shape[1:]
        return ops.view(trace, result, (ZERO, *identity_index(len(core))), core)

    inputs = list(map(rows, operands))
    dtypes = map(supported, op.types.partition("->")[2])
    types = [Type(dtype, (count, *core)) for dtype, core in zip(dtypes, cores, strict=True)]
    types = [*(each.type for each in inputs[: op.overwrites]), *types, Type(BOOL)]
    *results, failed = trace.emit_several(op, inputs, types, (count, *sizes))
    return list(map(restored, results)), failed


def lapack(name: str, *arrays: Any, overwrites: bool = False, **known: Any) -> tuple[Any, ...]:
    """Call one of the ufuncs behind `np.linalg` in double precision. The last result is true on
    failure.

    The sizes of core axes come from the arrays, or else from `known`.
    """
    op = ops.UfuncLoop(f"{ops.LAPACK}.{name}", "", overwrites)
    # A signature such as `(m,m),(m,n)->(m,n)` names the core axes of each operand and result.
    inputs, outputs = (
        [[axis for axis in group.split(",") if axis] for group in side[1:-1].split("),(")]
        for side in op.function.signature.replace(" ", "").split("->")
    )
    given = list(map(as_array, arrays))
    first = "D" if any(array.dtype.kind == "c" for array in given) else "d"
    types = next(types for types in op.function.types if types[0] == first)
    splits = [len(array.extents) - len(axes) for array, axes in zip(given, inputs, strict=True)]
    batch = broadcast_shape([array.extents[:k] for array, k in zip(given, splits, strict=True)])
    sizes = {name: as_size(size) for name, size in known.items()}
    operands = []
    for array, axes, k, char in zip(given, inputs, splits, types, strict=False):
        for axis, size in zip(axes, array.extents[k:], strict=True):
            # The caller has checked that these are equal. Core axes never stretch.
            current().facts.assume_equal(sizes.setdefault(axis, size), size)
        core = [sizes[axis] for axis in axes]
        operands.append(elements(array, supported(char), (*batch, *core)))
    order = dict.fromkeys(axis for axes in (*inputs, *outputs) for axis in axes)
    cores = [tuple(sizes[axis] for axis in axes) for axes in outputs]
    op = ops.UfuncLoop(op.ufunc, types, overwrites)
    results, failed = ufunc_loop(op, operands, batch, cores, tuple(sizes[axis] for axis in order))
    return *map(wrap, results), wrap(failed, weak=True)


def _reversed(a: Any) -> Any:
    """Values that sort the other way round, but for NaNs, which stay last."""
    return -a if a.dtype.kind in "fc" else ~a


def _sorted(
    indirect: bool,
    a: Any,
    axis: Any = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: Any = None,
) -> Any:
    is_known = kind in (None, "quicksort", "stable", "mergesort")
    if not is_known or (kind and (stable, descending) != (None, None)):
        raise Unsupported
    if descending is not None and NUMPY_VERSION < (2, 5):
        raise Unsupported
    if descending and indirect and not stable:
        raise Unsupported  # The order of ties is then NumPy's to choose.
    if descending:
        found = _sorted(indirect, _reversed(as_array(a)), axis, stable=stable)
        return found if indirect else _reversed(found)
    trace, array = current(), flat_copy(as_array(a)) if axis is None else as_array(a)
    axis = one_axis(axis or 0, len(array.extents))
    # The op sorts the rows of a matrix.
    array = swapaxes(array, axis, -1)
    shape = array.extents
    rows = ops.reshape(trace, as_operand(array, array.dtype), (product(shape[:-1]), shape[-1]))
    op = ops.Sort(bool(stable) or kind in ("stable", "mergesort"), indirect)
    result = trace.emit(op, [rows], Type(INT64 if indirect else array.dtype, rows.shape))
    return new_array(swapaxes(new_array(ops.reshape(trace, result, shape)), axis, -1).read())


sort = implements(np.sort)(partial(_sorted, False))
implements(np.argsort)(partial(_sorted, True))
