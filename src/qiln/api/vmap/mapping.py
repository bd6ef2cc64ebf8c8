"""`vmap` gives what a loop over the batch would give, with the results stacked.

>>> print(qiln.vmap(lambda row, k: row[k])(np.array([[1, 2], [3, 4]]), np.array([1, 0])))
[2 3]
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from qiln.api.core import Function, is_leaf
from qiln.api.jit import transformed
from qiln.api.vmap.batches import Axes, vectorized
from qiln.ir import tree
from qiln.trace.calls import Direct, aware
from qiln.trace.control import describe


@aware
def vmap(
    fun: Function | None = None,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable = None,
    axis_size: Any = None,
    *,
    executor: Any = None,
) -> Function:
    """A function that maps `fun` over an axis of its arguments, and stacks the results.

    Without `fun`, it gives a decorator.

    Args:
        in_axes: The axis to map, or None to pass an argument whole. It may be a tuple with an entry
            for each positional argument, and an entry may be a tree. Keyword arguments use axis 0.
        out_axes: Where the batch goes in each result. None is for a result that does not vary.
        axis_name: The name by which `lax.psum` and the other collectives refer to the batch.
        axis_size: The size of the batch, which is needed only if nothing is mapped.
        executor: A `concurrent.futures` executor or a Dask client, over which to spread the batch.
            The function then may write to nothing outside itself.
    """
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if not isinstance(in_axes, tuple) and not is_leaf(in_axes):
        raise TypeError("vmap in_axes must be an int, None, or a tuple with an entry per argument")
    for leaf in tree.leaves((in_axes, out_axes)):
        if leaf is not None and (isinstance(leaf, bool) or not hasattr(leaf, "__index__")):
            raise TypeError(
                f"vmap in_axes and out_axes must hold ints and None, not {describe(leaf)}"
            )
    if axis_name is not None and executor is not None:
        raise ValueError("the parts of a batch on an executor cannot communicate by an axis_name")
    axes = Axes(in_axes, out_axes, axis_size, axis_name)
    if fun is None:
        return Direct(functools.partial(vmap, **axes._asdict(), executor=executor))
    if executor is None:
        return transformed(vectorized, fun, axes)
    from qiln.api.vmap.sweeps import Sweep  # It would slow down `import qiln`.

    return Sweep(fun, axes, executor)
