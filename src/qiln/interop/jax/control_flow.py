"""The functions of `jax.lax` that take functions. Each is qiln's own, on JAX's arrays.

So the user's functions are traced by qiln, and may use Python's control flow and QNodes. As in JAX,
all numbers and arrays become JAX's on their way in and out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from qiln.api import lax, vmap
from qiln.api.core import is_pair, value_leaves, with_values
from qiln.interop.jax.boundaries import entering, leaving, named_like, wrapped
from qiln.interop.jax.core import JaxArray, flatten
from qiln.trace.calls import Direct, adopt
from qiln.trace.core import Signal, as_operand

Function = Callable[..., Any]


class _Promote(Signal):
    """The body has given a carry of a weak type another dtype, with which the loop must start."""


def _retyped(carry: Any, types: Sequence[Any]) -> Any:
    """The carry with a class and a dtype for each of its arrays, in JAX's order of leaves."""
    leaves, structure = flatten(carry)
    pairs = zip(leaves, types, strict=True)
    return adopt(structure.unflatten([kind.of(as_operand(x, dtype)) for x, (kind, dtype) in pairs]))


class _Carry:
    """Follows JAX's rules for the types of a loop's carry.

    One of a weak type is promoted if the body gives it another dtype. The body then always gets the
    types that the loop starts with, and the loop's result has those that the body gives.
    """

    def __init__(self, initial: Any) -> None:
        self.initial = entering(initial)
        self._final: list[Any] | None = None

    def fitted(self, carry: Any) -> Any:
        """What the body has given, in the types that it takes. The loop reports any misfit."""
        (olds, before), (news, after) = map(flatten, (self.initial, carry))
        if before != after or not all(isinstance(x, JaxArray) for x in (*olds, *news)):
            return carry
        pairs, start = list(zip(olds, news, strict=True)), [(type(x), x.dtype) for x in olds]
        promoted = list(start)
        for k, (old, new) in enumerate(pairs):
            if old.is_weak_type and (dtype := old.common_type([old, new])[1]) != old.dtype:
                promoted[k] = JaxArray, dtype
        if promoted != start:
            raise _Promote(self, promoted)
        self._final = [(type(new), new.dtype) for new in news]
        return _retyped(carry, [(type(old), new.dtype) for old, new in pairs])

    def run(self, loop: Callable[[Any], tuple[Any, ...]]) -> tuple[Any, ...]:
        """`loop` gets the initial carry, and gives the last one and any other results."""
        while True:
            try:
                last, *rest = loop(self.initial)
            except _Promote as signal:
                if signal.args[0] is not self:
                    raise
                self.initial = _retyped(self.initial, signal.args[1])
            else:
                last = last if self._final is None else _retyped(last, self._final)
                return leaving((last, *rest))  # type: ignore[no-any-return]


def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    carry = _Carry(init_val)
    step = Direct(lambda value: carry.fitted(wrapped(body_fun)(value)))
    return carry.run(lambda initial: (lax.while_loop(wrapped(cond_fun), step, initial),))[0]


def fori_loop(
    lower: Any, upper: Any, body_fun: Function, init_val: Any, *, unroll: Any = None
) -> Any:
    carry = _Carry(init_val)

    def step(i: Any, value: Any) -> Any:
        kind, dtype = JaxArray.common_type([lower, upper])
        return carry.fitted(wrapped(body_fun)(kind.of(as_operand(i, dtype)), value))

    return carry.run(lambda initial: (lax.fori_loop(lower, upper, Direct(step), initial),))[0]


def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    unroll: Any = 1,
) -> Any:
    carry = _Carry(init)

    def step(value: Any, x: Any) -> Any:
        result = wrapped(f)(value, x)
        return (carry.fitted(result[0]), result[1]) if is_pair(result) else result

    return carry.run(lambda initial: lax.scan(Direct(step), initial, entering(xs), length, reverse))


def map_rows(f: Function, xs: Any, *, batch_size: Any = None) -> Any:
    return leaving(vmap.map(wrapped(f), entering(xs), batch_size=batch_size))


def associative_scan(fn: Function, elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    return leaving(lax.associative_scan(wrapped(fn), entering(elems), reverse, axis))


def _dtype_for(collective: Function, dtype: np.dtype[Any]) -> np.dtype[Any]:
    is_wide = dtype.itemsize == 8
    return np.dtype("i4" if collective is not vmap.pmean else "f8" if is_wide else "f4")


def _collective(ours: Function) -> Function:
    def run(x: Any, *args: Any, **kwargs: Any) -> Any:
        if ours is vmap.psum and type(x) is int:  # That is a size, which shapes may use.
            return ours(x, *args, **kwargs)
        found = ours(entering(x), *args, **kwargs)
        # NumPy's count of booleans and mean of integers are wider than JAX's.
        pairs = zip(value_leaves(entering(x)), value_leaves(found), strict=True)
        fitted = (
            JaxArray.of(as_operand(v, _dtype_for(ours, x.dtype))) if x.dtype != v.dtype else v
            for x, v in pairs
        )
        return leaving(with_values(found, fitted))

    return run


def axis_index(axis_name: Any) -> Any:
    return JaxArray.of(as_operand(vmap.axis_index(axis_name), np.dtype(np.int32)))


def _branching(branches: Sequence[Any], choose: Callable[[list[Any]], Any]) -> Any:
    """Branches may differ in their weak types. As in JAX, the result has those of the first."""
    found: dict[int, list[Any]] = {}

    def arm(number: int, function: Any) -> Any:
        def run(*args: Any) -> Any:
            leaves = jax.tree.leaves(result := wrapped(function)(*args))
            if not all(isinstance(leaf, JaxArray) for leaf in leaves):
                return result
            found[number] = [(type(x), x.dtype) for x in leaves]
            return _retyped(
                result, [(JaxArray if x.is_weak_type else type(x), x.dtype) for x in leaves]
            )

        return named_like(function, run) if callable(function) else function

    result = choose([arm(number, function) for number, function in enumerate(branches)])
    return leaving(_retyped(result, found[0]) if 0 in found else result)


def cond(pred: Any, true_fun: Any, false_fun: Any, *operands: Any, **named: Any) -> Any:
    args, kwargs = entering((operands, named))
    return _branching(
        [false_fun, true_fun], lambda arms: lax.cond(pred, *arms[::-1], *args, **kwargs)
    )


def switch(index: Any, branches: Sequence[Function], *operands: Any, **named: Any) -> Any:
    args, kwargs = entering((operands, named))
    return _branching(branches, lambda arms: lax.switch(index, arms, *args, **kwargs))


def platform_dependent(*args: Any, **branches: Function) -> Any:
    arms = {name: wrapped(function) for name, function in branches.items()}
    return leaving(lax.platform_dependent(*entering(args), **arms))


_COLLECTIVES = (
    *("psum", "pmean", "pmax", "pmin", "all_gather", "psum_scatter"),
    *("ppermute", "pshuffle", "pbroadcast", "all_to_all", "pswapaxes"),
)
FUNCTIONS: dict[Any, Function] = {
    jax.lax.while_loop: while_loop,
    jax.lax.fori_loop: fori_loop,
    jax.lax.scan: scan,
    jax.lax.map: map_rows,
    jax.lax.associative_scan: associative_scan,
    **{getattr(jax.lax, name): _collective(getattr(vmap, name)) for name in _COLLECTIVES},
    jax.lax.axis_index: axis_index,
    jax.lax.axis_size: vmap.axis_size,
    jax.lax.cond: cond,
    jax.lax.switch: switch,
    jax.lax.platform_dependent: platform_dependent,
}
