"""What the implementations of NumPy's functions share."""

from qiln.numpy.base.derivative_hints import (
    as_factors,
    as_pseudoinverse,
    magnitude,
    without_derivative,
    without_derivative_at_zeros,
)
from qiln.numpy.base.fallback import checked_results, first_sample, kind_of
from qiln.numpy.base.operands import (
    NUMPY_VERSION,
    as_array,
    as_count,
    broadcast_shape,
    elements,
    may_be_one,
    new_array,
    new_shape,
    one_axis,
    require_broadcasts,
    require_equal,
    several_axes,
    shape_of,
    shape_texts,
    sizes_of,
    spread,
    stretched,
    value_of,
)
