"""`np.errstate` for code that Python cannot run, such as a derivative or a circuit.

Machine code reports no floating-point errors, and the processor's flags would not help: passes
drop, reorder and speculate operations. So where the error state asks for more than a warning, a
function is traced again, and NumPy repeats each of the user's NumPy operations on copies of its
operands. That raises, calls or logs just as NumPy does. What qiln adds, such as the arithmetic
of a derivative, is not repeated.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from qiln.ir import tree
from qiln.trace import core
from qiln.trace.core import Tracer, current, is_numerical
from qiln.trace.values import Call, Python

_STRICT = ("raise", "call", "log", "print")
_DATA = (Tracer, np.ndarray, np.dtype, str, type)

inner_modes: ContextVar[tuple[dict[str, Any], ...] | None] = ContextVar("inner_modes", default=None)
"""The keywords of the `np.errstate` blocks around the code being traced, outermost first.

None unless the trace repeats operations.
"""


@contextmanager
def within(blocks: Iterable[dict[str, Any]]) -> Iterator[None]:
    outer = inner_modes.get()
    token = inner_modes.set(None if outer is None else (*outer, *blocks))
    try:
        yield
    finally:
        inner_modes.reset(token)


def repeat_operator(function: Any, *operands: Any) -> None:
    """Have NumPy repeat an operator, unless it is on Python's numbers, which ignore the state."""
    if inner_modes.get() is not None and any(
        isinstance(each, Tracer | np.ndarray | np.generic) and not core.is_weak(each)
        for each in operands
    ):
        _repeat(function, operands, {})


def repeat_call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Have NumPy repeat a call, if it is of one of its numerical functions or methods."""
    if inner_modes.get() is None:
        return
    if isinstance(function, core.Method) and not function.__self__.weak:
        function, args = function.parts[1], (function.__self__, *args)
        computes = is_numerical(function)
    elif isinstance(getattr(function, "__self__", None), np.ufunc):
        computes = is_numerical(function.__self__)
    else:
        is_numpy = core.is_numpys(function)
        computes = is_numpy and (is_numerical(function) or function in np.sctypeDict.values())
    if computes:
        _repeat(function, args, kwargs)


def _is_data(leaf: Any) -> bool:
    return leaf is None or core.is_number(leaf) or isinstance(leaf, _DATA)


def _repeat(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    trace = current()
    # A custom derivative's rule must stay linear in its tangents, and may run any number of times.
    if trace.options.standalone or trace.scope.is_isolated:
        return
    if all(map(_is_data, tree.leaves((tuple(args), kwargs)))):
        Call(_run, (inner_modes.get(), function, tuple(args), kwargs), {}).emit("np.errstate")


def _run(blocks: Sequence[dict[str, Any]], function: Any, *given: Any) -> None:
    if blocks:
        with np.errstate(**blocks[0]):
            return _run(blocks[1:], function, *given)
    # An array that is known while tracing is shared by all calls, and the function may write.
    args, kwargs = tree.map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else x, given)
    function(*args, **kwargs)


@core.implements(np.seterr, always=True)
def _seterr(*args: Any, **kwargs: Any) -> Any:
    trace = current()
    if any(isinstance(mode, str) and mode in _STRICT for mode in (*args, *kwargs.values())):
        trace.give_up("np.seterr changes what all later arithmetic does")
    return trace[Python].call(np.seterr, args, kwargs)
