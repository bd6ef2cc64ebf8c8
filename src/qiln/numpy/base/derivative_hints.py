"""Lets a composite function state its derivative where the chain rule would not find it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import DType, Operand, Size, product
from qiln.numpy.base.operands import as_array, elements, new_array
from qiln.trace.core import Array, Tracer, as_operand, current, wrap


def magnitude(squares: Any) -> Any:
    """The root of a sum of squares, which has slope 0 at zero."""
    if not isinstance(squares, Tracer):
        return np.sqrt(squares)
    operand = as_operand(squares, squares.dtype)
    return wrap(current().emit(ops.Magnitude(), [operand], operand.type))


def without_derivative_at_zeros(values: Any, source: Any) -> Array:
    """`values`, with a derivative of NaN where `source` is zero."""
    array, source = as_array(values), as_array(source)
    operands = array.read(), elements(source, source.dtype, array.extents)
    return new_array(current().emit(ops.Kink(), operands, operands[0].type))


def without_derivative(a: Any) -> Array:
    operand = as_array(a).read()
    return new_array(current().emit(ops.StopGradient(), [operand], operand.type))


def _stack(x: Array, dtype: DType, batch: Sequence[Size], *core: Size) -> Operand:
    """The matrices of `x` along a single leading axis, as the ops of linear algebra take them."""
    return ops.reshape(current(), elements(x, dtype, (*batch, *core)), (product(batch), *core))


def as_pseudoinverse(a: Any, inverse: Any) -> Array:
    """`inverse`, with the derivatives that it has as the pseudoinverse of `a`."""
    trace, a, inverse = current(), as_array(a), as_array(inverse)
    *batch, m, n = a.extents
    given = ops.Term(trace, _stack(inverse, inverse.dtype, batch, n, m))
    result = ops.as_pseudoinverse(given, given.of(_stack(a, inverse.dtype, batch, m, n)))
    return new_array(ops.reshape(trace, result.operand, (*batch, n, m)))


def as_factors(a: Any, q: Any, r: Any) -> tuple[Array, ...]:
    """`q` and `r`, with the derivatives that they have as the QR factors of `a`."""
    trace, (*batch, m, n), inner = current(), a.extents, q.extents[-1]
    parts = (a, m, n), (q, m, inner), (r, inner, n)
    stacks = [_stack(x, q.dtype, batch, rows, columns) for x, rows, columns in parts]
    results = trace.emit_several(ops.Factors(), stacks, [each.type for each in stacks[1:]])
    return tuple(new_array(ops.reshape(trace, x, (*batch, *x.shape[1:]))) for x in results)
