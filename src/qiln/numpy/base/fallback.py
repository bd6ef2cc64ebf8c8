"""Calls a function that has no native form in NumPy itself, at run time.

The program must know each result's dtype and rank. They are learnt by calling the function on small
samples, and checked on every real call. Where samples cannot tell, the result is an object.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import DTYPE_NAMES, INDEX, TRUE, ZERO, CompileError, Const, Operand, Size, named, tree
from qiln.trace import core
from qiln.trace.calls import adopt
from qiln.trace.control import EmptyListPlan
from qiln.trace.core import Array, current
from qiln.trace.numbers import raise_at_run_time
from qiln.trace.outside import Outside
from qiln.trace.values import Call, Python, is_known

_SAMPLE_SIZES = (4, 6, 12, 2)
_TYPED_BY_DATA = """roots real_if_close poly sqrtm logm fractional_matrix_power eig eigvals squeeze
    min_scalar_type polyroots"""


def _sample(operand: Operand, length: int, known: dict[Any, int]) -> Any:
    """A value of the operand's type. Every size and integer that is not `known` is `length`."""
    trace = current()

    def number(size: Size) -> int:
        return int(trace.facts.canonical(size).evaluate(lambda leaf: known.get(leaf, length)))

    if isinstance(operand, Const):
        return operand.value
    node = trace.definitions.get(operand)
    if node is not None and isinstance(node.op, ops.Constant):
        return node.op.data
    if operand.type == INDEX:
        is_size = node is not None and isinstance(node.op, ops.SizeOf)
        return np.int64(number(node.sizes[0] if node and is_size else Size.of(operand)))
    shape = tuple(max(number(size), 0) for size in operand.shape)
    steps = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    # Irregular values between 0 and 1 are in most domains, and make matrices invertible.
    values = 0.5 + 0.4 * np.sin(1 + steps**2) if operand.dtype.kind in "fc" else (steps + 1) % 2
    array = np.array(values, operand.dtype)
    array.flags.writeable = False
    return array


def first_sample(call: Call) -> tuple[list[Any] | None, Any]:
    """Arguments on which the call succeeds, and its result. Both are None if there are none.

    Small samples are tried first, and then ones as large as the real arguments.
    """
    small: list[tuple[int, Any]] = [(size, {}) for size in _SAMPLE_SIZES]
    for length, known in [*small, (4, current()[Outside].numbers())]:
        try:
            samples = [_sample(operand, length, known) for operand in call.operands]
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                result = call.run(*samples)
        except Exception:
            continue
        return samples, result
    return None, None


def _is_of_empty_list(value: Any) -> bool:
    is_empty = isinstance(value, Array) and value.extents == (ZERO,)
    return is_empty and bool(current().plan[EmptyListPlan].splits)


def kind_of(value: Any) -> tuple[Any, ...] | None:
    """The dtype, rank and weakness of a result, or None if it has no native type."""
    if not (type(value) is np.ndarray or core.is_number(value)):
        return None
    dtype = np.asarray(value).dtype
    return (dtype, np.ndim(value), core.is_weak(value)) if dtype in DTYPE_NAMES else None


def _typed_by_data(name: str) -> CompileError:
    return CompileError(
        f"the dtype, rank or number of the results of {name} depends on its data. "
        "Call it outside the compiled function"
    )


@named("checked_results")
def checked_results(name: str, kinds: list[Any], result: Any) -> Sequence[Any]:
    values = list(tree.leaves(result))
    if list(map(kind_of, values)) != kinds:
        raise _typed_by_data(name)
    return values


@core.implements("call in NumPy")
def call_in_numpy(name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace = current()
    values = list(tree.leaves((args, kwargs)))
    is_typed = function.__name__ not in _TYPED_BY_DATA.split() and "scimath" not in name
    takes_code = any(callable(value) and not isinstance(value, type | np.ufunc) for value in values)
    writes = any(name.startswith("overwrite") and flag is True for name, flag in kwargs.items())
    if not core.is_numerical(function) or takes_code or writes or not is_known(values):
        return trace[Python].call(function, args, kwargs)
    call = Call(function, args, kwargs)
    provenance = trace[core.Provenance]
    # Another library's function on constants runs now, so that the program does not need it.
    if not name.startswith(("numpy", "ndarray")) and all(
        map(provenance.is_constant, call.operands)
    ):
        error = CompileError(f"{name} needs its arguments", trace.location)
        return adopt(call.run(*(np.array(provenance.concrete(o, error)) for o in call.operands)))
    samples, result = first_sample(call) if is_typed or trace.needs_native else (None, None)
    if is_typed and samples is None and any(map(_is_of_empty_list, values)):
        # NumPy rejects it. Sharing the arrays with Python would slow the path with items too.
        call.emit(name)
        raise_at_run_time(_typed_by_data(name))
        raise core.Unreachable
    kinds = list(map(kind_of, tree.leaves(result)))

    def is_view(leaf: Any) -> bool:
        is_array = isinstance(leaf, np.ndarray)
        return is_array and any(np.may_share_memory(leaf, sample) for sample in samples or ())

    # The program gets copies of the results, so a view is left to Python where that is possible.
    loses_view = any(map(is_view, tree.leaves(result))) and not trace.needs_native
    if samples is None or None in kinds or loses_view:
        return trace[Python].call(function, args, kwargs)

    trace.fallback.taken.setdefault(name, core.Fallback(trace.location, "NumPy"))
    types = [kind[:2] for kind in kinds if kind]
    results = iter(call.emit(name, partial(checked_results, name, kinds), types))
    arrays = [value for value in values if isinstance(value, Array)]
    are_known = all(core.known_order(array) is not None for array in arrays)

    def traced(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return core.wrap(next(results), core.is_weak(leaf))
        array = core.laid_out(next(results), core.order_of(leaf) if are_known else None)
        if is_view(leaf):
            for source in arrays:
                array.storage.overlaps(source.storage, TRUE)
        return array

    return adopt(tree.map_leaves(traced, result))
