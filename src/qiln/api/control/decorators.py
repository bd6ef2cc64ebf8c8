"""Loops and branches as decorators, in Catalyst's style.

In a trace they give the nodes that `for`, `while` and `if` would. Outside, they are plain Python.

>>> triangle = qiln.jit(lambda n: qiln.for_loop(n)(lambda i, total: total + i)(0))
>>> print(triangle(5))
10
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from qiln.api.core import born_if_traced
from qiln.trace.calls import Interpreted, held_by
from qiln.trace.core import active
from qiln.trace.interpreter import explicit

Body = Callable[..., Any]


def looping(
    bounds: tuple[Any, Any, Any] | None, condition: Body | None, resizes: bool
) -> Callable[[Body], Body]:
    """The decorator for a loop over `range(*bounds)`, or else while the condition holds."""

    def decorate(body: Body) -> Body:
        def loop(*initial: Any) -> Any:
            if active.get() is not None:
                limits, holds, step = held_by(loop, "_parts")
                carries = explicit.loop(limits, holds, step, initial, resizes)
            else:
                carries = initial
                for index in range(*bounds) if bounds else itertools.count():
                    if condition is not None and not condition(*carries):
                        break
                    result = body(index, *carries) if bounds else body(*carries)
                    carries = explicit.as_carries(result, len(initial))
            return carries[0] if len(carries) == 1 else carries or None

        # As an attribute, a trace can read these under guards if the loop was made outside it.
        vars(loop)["_parts"] = bounds, condition, body
        return born_if_traced(functools.update_wrapper(loop, body, updated=()))

    return decorate


def for_loop(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    *,
    allow_array_resizing: bool = False,
    experimental_preserve_dimensions: bool = True,
) -> Callable[[Body], Body]:
    """Turn `body(i, *carries) -> carries` into a function from the first carries to the last.

    The bounds are those of `range`. Carried arrays keep their sizes, unless `allow_array_resizing`
    is true. `experimental_preserve_dimensions=False` is another way to say so.
    """
    bounds = (0, start, step) if stop is None else (start, stop, step)
    return looping(bounds, None, allow_array_resizing or not experimental_preserve_dimensions)


def while_loop(
    cond_fn: Body,
    *,
    allow_array_resizing: bool = False,
    experimental_preserve_dimensions: bool = True,
) -> Callable[[Body], Body]:
    """Like `for_loop`, but `body(*carries)` repeats as long as `cond_fn(*carries)` is true."""
    return looping(None, cond_fn, allow_array_resizing or not experimental_preserve_dimensions)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Choice(Interpreted):
    """Several bodies. A call runs one of them, with the call's arguments."""

    def __init__(self, default: Body, cases: Iterable[Sequence[Any]] = ()) -> None:
        self._cases: list[tuple[Any, Body]] = [(key, body) for key, body in cases]
        self._default = default
        born_if_traced(self)

    def _adder(self, key: Any) -> Callable[[Body], Any]:
        def add(body: Body) -> Any:
            self._cases.append((key, body))
            return self

        return add


class Cond(_Choice):
    """Runs the body of the first predicate that holds, or else the one given to `otherwise`."""

    def else_if(self, pred: Any) -> Callable[[Body], Cond]:
        return self._adder(pred)

    def otherwise(self, body: Body) -> Cond:
        self._default = body
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active.get() is not None:
            return explicit.cond(held_by(self, "_cases"), held_by(self, "_default"), args, kwargs)
        return next((body for pred, body in self._cases if pred), self._default)(*args, **kwargs)


class Switch(_Choice):
    """Runs the branch whose case equals the index, or else the decorated function."""

    def __init__(self, index: Any, default: Body) -> None:
        super().__init__(default)
        self._index = index

    def branch(self, case: int) -> Callable[[Body], Switch]:
        if operator.index(case) in dict(self._cases):
            raise ValueError(f"the switch already has a branch for {case}")
        return self._adder(operator.index(case))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active.get() is not None:
            index, cases, default = (held_by(self, n) for n in ("_index", "_cases", "_default"))
            return explicit.switch(index, cases, default, args, kwargs)
        return dict(self._cases).get(operator.index(self._index), self._default)(*args, **kwargs)


def cond(
    pred: Any,
    true_fn: Body | None = None,
    false_fn: Body | None = None,
    elifs: Iterable[Sequence[Any]] = (),
) -> Any:
    """A function that runs `true_fn` if `pred` holds. Without `true_fn`, it is a decorator.

    `elifs` are pairs of a predicate and a body. The branches may return arrays of different sizes.
    """
    pairs = list(elifs)
    if len(pairs) == 2 and callable(pairs[1]):  # One pair may stand alone.
        pairs = [pairs]

    def decorate(body: Body) -> Cond:
        return Cond(false_fn or _nothing, [(pred, body), *pairs])

    return decorate if true_fn is None else decorate(true_fn)


def switch(index: Any) -> Callable[[Body], Switch]:
    """Decorates the default case. Add the others with `.branch(case)`."""
    return lambda default: Switch(index, default)
