"""`matmul`, `dot`, `inner`, `vdot` and `outer`."""

from __future__ import annotations

from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import Failure
from qiln.numpy import base
from qiln.numpy.base import as_array, elements, new_array
from qiln.numpy.functions.reducing import deliver, outer
from qiln.numpy.functions.shapes import flat_copy, swapaxes
from qiln.numpy.functions.ufuncs import apply
from qiln.trace.core import Array, current, implements, supported


def _require_aligned(name: str, a: Array, b: Array) -> None:
    inner = len(a.extents) + max(len(b.extents) - 2, 0)
    first, second = base.shape_texts(a.extents, b.extents)
    message = (
        f"{name}: shapes {first} and {second} not aligned: size {{{len(a.extents) - 1}}} is "
        f"different from size {{{inner}}}"
    )
    sizes = (*a.extents, *b.extents)
    base.require_equal([(a.extents[-1], sizes[inner])], Failure(ValueError, message), sizes)


def _product(name: str, a: Array, b: Array, out: Any) -> Any:
    _require_aligned(name, a, b)
    # A vector becomes a row on the left, or a column on the right. That axis is dropped at the end.
    left, right = a if a.extents[1:] else a[None], b if b.extents[1:] else b[:, None]
    batch = base.broadcast_shape([left.extents[:-2], right.extents[:-2]])
    (rows, inner), columns = left.extents[-2:], right.extents[-1]
    dtype = supported(np.result_type(a.dtype, b.dtype))
    first = elements(left, dtype, (*batch, rows, inner))
    second = elements(right, dtype, (*batch, inner, columns))
    result: Any = new_array(ops.matmul(current(), first, second))
    result.storage.is_swapped = False
    if left is not a or right is not b:
        key = (slice(None) if left is a else 0, slice(None) if right is b else 0)
        result = result[(..., *key) if batch else key]
    if out is not None and out is not ...:
        out = out[0] if isinstance(out, tuple) else out
        if not np.can_cast(dtype, out.dtype, "same_kind"):
            raise TypeError(f"Cannot cast {name} output from {dtype!r} to {out.dtype!r}")
    return deliver(result, out)


@implements(np.matmul)
def _matmul(x1: Any, x2: Any, /, out: Any = None) -> Any:
    a, b = as_array(x1), as_array(x2)
    if not a.extents or not b.extents:
        raise ValueError("matmul: an operand does not have enough dimensions")
    return _product("matmul", a, b, out)


@implements(np.dot)
def _dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    if not a.extents or not b.extents:
        return apply(np.multiply, a, b, out=out)
    if len(b.extents) <= 2 or len(a.extents) == 1:
        return _product("dot", a, b, out)
    _require_aligned("dot", a, b)
    # `dot` pairs every row of `a` with every matrix of `b`, where `matmul` would broadcast the
    # stacks.
    rows = a[(..., *[None] * (len(b.extents) - 1), slice(None))]
    return deliver(_product("dot", rows, b, None)[..., 0, :], out)


@implements(np.inner)
def _inner(a: Any, b: Any, /) -> Any:
    b = as_array(b)
    return _dot(a, swapaxes(b, -1, -2) if b.extents[1:] and as_array(a).extents else b)


@implements(np.vdot)
def _vdot(a: Any, b: Any, /) -> Any:
    a, b = (flat_copy(as_array(x)) for x in (a, b))
    return _dot(apply(np.conjugate, a) if a.dtype.kind == "c" else a, b)


@implements(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return outer(np.multiply, *(flat_copy(as_array(x)) for x in (a, b)))
