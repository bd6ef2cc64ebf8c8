"""What gives NumPy's composed functions their derivatives at singular points."""

from __future__ import annotations

from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import product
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


def as_pseudoinverse(a: Any, inverse: Any) -> Array:
    """`inverse`, with the derivatives that it has as the pseudoinverse of `a`."""
    trace, a, inverse = current(), as_array(a), as_array(inverse)
    *batch, m, n = a.extents

    def stacked(x: Array, *core: Any) -> ops.Term:
        whole = elements(x, inverse.dtype, (*batch, *core))
        return ops.Term(trace, ops.reshape(trace, whole, (product(batch), *core)))

    result = stacked(inverse, n, m).as_pseudoinverse_of(stacked(a, m, n))
    return new_array(ops.reshape(trace, result.operand, (*batch, n, m)))
