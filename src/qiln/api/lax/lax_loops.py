"""`lax.while_loop`, `lax.fori_loop` and `lax.scan`. A carry keeps its structure, dtypes and shapes.

In a trace, each gives one loop node, as Python's own loop would. Outside, it is a Python loop that
makes the same checks.

>>> running_sum = qiln.jit(lambda xs: qiln.lax.scan(lambda s, x: (s + x, s + x), 0, xs))
>>> print(*running_sum(np.arange(4)))
6 [0 1 3 6]
"""

from __future__ import annotations

import copy
import operator
from typing import Any

import numpy as np

from qiln.api import core
from qiln.api.control import looping
from qiln.api.core import (
    Function,
    as_arrays,
    at,
    dtype,
    is_array,
    is_value,
    rank,
    type_text,
    unified,
)
from qiln.api.jit import transformed
from qiln.api.lax.conditionals import differences, ordered_like, run
from qiln.api.lax.misuse import misuse, reporting
from qiln.api.lax.stacking import Stacking, common_size, row_of
from qiln.ir import Size, tree
from qiln.numpy.base import new_shape
from qiln.trace.calls import Direct, aware
from qiln.trace.control import describe
from qiln.trace.core import active, current, is_weak
from qiln.trace.python import rearranged
from qiln.trace.values import Object, Python, Variable, conversions, read


def _require_callable(name: str, *functions: Any) -> None:
    if not all(map(callable, functions)):
        raise TypeError(f"the functions given to {name} must be callable")


def _checked_carry(name: str, before: Any, after: Any) -> Any:
    """The next carry, checked to have the type of the previous one."""

    def complain(path: str, old: str, new: str) -> None:
        rule = f"the body of {name} must keep the type of its carry"
        misuse(TypeError(f"{rule}, but{at(path)} it takes {old} and gives {new}"))

    for difference in differences(before, after):
        complain(*difference)
    for path, old, new in core.matched(as_arrays(before), after):
        if not is_array(old) or isinstance(new, Object):
            continue
        if active.get() is None:
            if old.shape != np.shape(new):
                complain(path, type_text(old), type_text(new))
        elif any(map(current().facts.different, old.extents, getattr(new, "extents", ()))):
            complain(path, type_text(old), type_text(new))
        else:  # Sizes that may or may not differ are checked at run time.
            core.require_shape(new, old.extents, f"the next carry{at(path)} of {name}", TypeError)
    return after if active.get() is None else ordered_like(before, after)


@aware
def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    """Replace the value with `body_fun(value)` as long as `cond_fun(value)` is true."""
    _require_callable("while_loop", cond_fun, body_fun)

    def holds(carry: Any) -> Any:
        going = conversions.truth(as_arrays(run(cond_fun, carry)))
        if not core.is_scalar(going) or dtype(going).kind != "b":
            misuse(TypeError(f"cond_fun must return a boolean scalar, not {type_text(going)}"))
        return going

    return _loop("while_loop", None, Direct(holds), body_fun, init_val)


def _loop(name: str, bounds: Any, condition: Any, body: Function, carry: Any) -> Any:
    """A loop over `range(*bounds)`, or else while the condition holds. Gives the last carry."""

    def step(*args: Any) -> Any:
        # The carry comes last, after the index if there is one.
        return _checked_carry(name, _snapshot(args[-1]), run(body, *args))

    loop = looping(bounds, condition, resizes=True)(Direct(step))
    with reporting():
        return unified(loop(unified(carry)))


def _snapshot(carry: Any) -> Any:
    """A copy of the carry's containers, which the body may change in place."""
    return tree.map_leaves(lambda leaf: leaf, unified(carry))


@aware
def fori_loop(
    lower: Any, upper: Any, body_fun: Function, init_val: Any, *, unroll: Any = None
) -> Any:
    """Replace the value with `body_fun(i, value)` for each `i` in `range(lower, upper)`.

    `unroll` is taken for JAX's sake, and changes nothing.
    """
    _require_callable("fori_loop", body_fun)
    lower, upper = map(conversions.index, as_arrays((lower, upper)))
    for bound in (lower, upper):
        if not core.is_scalar(bound) or dtype(bound).kind not in "iu":
            raise TypeError(f"the bounds of fori_loop must be integers, not {type_text(bound)}")
    return _loop("fori_loop", (lower, upper, 1), None, body_fun, init_val)


_UNEQUAL = "scan got values with different leading axis sizes: {0} and {1}"


@aware
def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    unroll: Any = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`.

    Gives the last carry and the stacked `y`s. `length` is needed only if there are no `xs`.
    `unroll` is taken for JAX's sake, and changes nothing.
    """
    _require_callable("scan", f)
    if any(isinstance(leaf, Object) for leaf in tree.leaves(xs)):  # Only Python can index it.
        pair = current()[Python].call(scan, (f, init, xs, length, reverse), {})
        carry, ys = conversions.unpack(pair, 2, None)
        return carry, ys
    init, xs, length = unified(init), as_arrays(unified(xs)), conversions.index(length)
    arrays = [leaf for leaf in tree.leaves(xs) if leaf is not None]
    for leaf in arrays:
        if not is_array(leaf) or not rank(leaf):
            raise ValueError(
                f"scan got a value with no leading axis to scan over: {type_text(leaf)}"
            )
    if not arrays and length is None:
        raise ValueError("scan got no values to scan over, and no length")
    order = -1 if reverse else 1

    def step(carry: Any, rows: list[Any]) -> tuple[Any, Any]:
        before, result = _snapshot(carry), run(f, carry, core.with_values(xs, rows))
        if not core.is_pair(result):
            misuse(TypeError(f"the body of scan must return a pair, not {describe(result)}"))
        return _checked_carry("scan", before, result[0]), as_arrays(result[1])

    with reporting():
        if active.get() is not None:
            return _traced_scan(step, init, [a[::order] for a in arrays], length, order)
        count, *others = [*([] if length is None else [operator.index(length)]), *map(len, arrays)]
        for other in set(others) - {count}:
            raise ValueError(_UNEQUAL.format(count, other))
        if count <= 0:  # Only a trace can tell the types of what is never computed.
            return transformed(_empty_scan, f, count)(init, xs)  # type: ignore[no-any-return]
        rows = []
        for k in range(count)[::order]:
            init, y = step(init, [array[k] for array in arrays])
            rows.append(list(map(copy.copy, core.value_leaves(y))))  # A later step may write to y.
        return init, core.with_values(y, map(_stacked, zip(*rows[::order], strict=True)))


def _stacked(values: Any) -> Any:
    # Python's own numbers go in as values, so that they adapt to the dtypes of the others.
    kinds = {value if is_weak(value) else value.dtype for value in values}
    return np.array(values, np.result_type(*kinds))


def _empty_scan(f: Function, length: int, args: Any, _: Any) -> Any:
    return scan(f, args[0], args[1], length)


def _traced_scan(
    step: Function, init: Any, arrays: list[Any], length: Any, order: int
) -> tuple[Any, Any]:
    sizes: list[Size] = [] if length is None else [*new_shape([length])]
    count = common_size(sizes + [array.extents[0] for array in arrays], _UNEQUAL)
    carry = Variable("the carry", init)

    def body(counter: Size) -> Any:
        following, y = step(read(carry), [row_of(array, counter) for array in arrays])
        carry.assign(following)
        return y

    ys = Stacking(count, body, {carry.name: carry}, batched=False).stacked()

    def in_order(y: Any) -> Any:
        if isinstance(y, Object):
            return rearranged(y, 0, order)
        return y[::order] if is_value(y) else y

    return unified(read(carry)), core.map_leaves(in_order, ys)
