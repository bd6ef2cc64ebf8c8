"""`lax.map`: a loop over rows, or over chunks of rows with a `vmap` over each.

>>> print(qiln.lax.map(lambda row: row.sum(), np.ones((3, 2)), batch_size=2))
[2. 2. 2.]
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from qiln.api import core
from qiln.api.core import Function
from qiln.api.jit import transformed
from qiln.api.lax import common_size, run, scan
from qiln.api.vmap.mapping import vmap
from qiln.ir import ZERO, Failure, tree
from qiln.trace.calls import Direct, aware
from qiln.trace.core import as_size, integer, of_same_library
from qiln.trace.numbers import compare_sizes, require
from qiln.trace.values import Object, conversions

_UNEQUAL = "map got values with different leading axis sizes: {0} and {1}"
_NEGATIVE = Failure(ValueError, "the batch_size of map cannot be negative, but is {0}")


@aware
def map(f: Function, xs: Any, *, batch_size: int | None = None) -> Any:
    """`f(x)` for each `x` along the first axis of `xs` in turn, stacked.

    With a `batch_size`, `vmap(f)` gets so many rows at a time, or all of them if that is 0.
    """
    if not callable(f):
        raise TypeError("the function given to map must be callable")
    if batch_size is None:
        return _by_rows(f, xs)
    return transformed(_by_chunks, f)(xs, batch_size)


def _by_rows(f: Function, xs: Any) -> Any:
    return scan(Direct(lambda _, x: (None, run(f, x))), None, xs)[1]


def _each(function: Function, structure: Any) -> Any:
    """Applies a function for NumPy's arrays to each array or Python object of the tree."""

    def apply(leaf: Any) -> Any:
        if isinstance(leaf, Object):
            return function(leaf)
        if not core.is_value(leaf):
            return leaf
        return of_same_library(leaf, function(core.fresh(core.operand_of(leaf))))

    return core.map_leaves(apply, structure)


def _by_chunks(f: Function, _: None, args: Any, kwargs: Any) -> Any:
    xs, given = core.as_arrays(core.unified(args[0])), as_size(conversions.index(args[1]))
    arrays = [leaf for leaf in tree.leaves(xs) if leaf is not None]
    if not arrays or not all(core.is_array(each) and core.rank(each) for each in arrays):
        return _by_rows(f, xs)  # It says what is wrong, or else leaves Python's objects to Python.
    require(compare_sizes("less_equal", ZERO, given), _NEGATIVE, sizes=[given])
    count = integer(common_size([each.extents[0] for each in arrays], _UNEQUAL))
    wanted = integer(given) + count * (integer(given) == 0)
    size = run(max, run(min, wanted, count), 1)

    def chunk(start: Any) -> Any:
        """The last one may be shorter. Its last result is repeated, so that all can be stacked."""
        rows = _each(lambda array: array[start : start + size], xs)
        places = run(np.minimum, run(np.arange, size), count - start - 1)
        return _each(lambda y: run(np.take, y, places, 0), vmap(f)(rows))

    def joined(stack: Any) -> Any:
        if isinstance(stack, Object):
            return run(operator.getitem, run(np.concatenate, stack), slice(count))
        first, second, *rest = stack.shape
        return stack.reshape((first * second, *rest))[:count]

    return _each(joined, _by_rows(Direct(chunk), run(np.arange, 0, count, size)))
