"""Functions with no native form are called in NumPy itself, at run time.

The program must know each result's dtype and rank. They are learnt by calling the function on small
samples, and checked on every real call.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import DTYPE_NAMES, INDEX, TRUE, CompileError, Const, Operand, Size, tree
from qiln.ir.objects import named
from qiln.numpy.operands import new_array
from qiln.trace.context import current
from qiln.trace.foreign import adopt, refuse_if_unrepeatable
from qiln.trace.objects import Interpreted
from qiln.trace.recipes import Call
from qiln.trace.tracers import Array, Unsupported, implements, is_number, is_weak, wrap

_SAMPLE_SIZES = (4, 6, 12, 2)


def _sample(operand: Operand, length: int, known: dict[Any, int]) -> Any:
    """Every size and integer that is not `known` is `length`."""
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
    values = 0.5 + 0.4 * np.sin(1 + steps**2) if operand.dtype.kind in "fc" else (steps + 1) % 2
    array = np.array(values, operand.dtype)
    array.flags.writeable = False
    return array


def _trials(call: Call) -> Iterator[tuple[list[Any], Any]]:
    """Small samples first, and then ones as large as the real arguments."""
    for length, known in [
        *((size, {}) for size in _SAMPLE_SIZES),
        (4, current().outside.numbers()),
    ]:
        samples: list[Any] = []
        try:
            samples = [_sample(operand, length, known) for operand in call.operands]
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                result = call.run(*samples)
        except Exception as error:
            result = error
        yield samples, result


def _kind(value: Any) -> tuple[Any, ...] | None:
    if not (type(value) is np.ndarray or is_number(value)):
        return None
    dtype = np.asarray(value).dtype
    return (dtype, np.ndim(value), is_weak(value)) if dtype in DTYPE_NAMES else None


@named("checked_results")
def _collect(name: str, kinds: list[Any], result: Any) -> Sequence[Any]:
    values = list(tree.leaves(result))
    if list(map(_kind, values)) != kinds:
        raise CompileError(
            f"the dtype, rank or number of the results of {name} depends on its data. "
            "Call it outside the compiled function"
        )
    return values


@implements(Unsupported)
def call_in_numpy(name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace = current()
    refuse_if_unrepeatable(function)
    if any(
        isinstance(value, Interpreted) or hasattr(value, "__code__")
        for value in tree.leaves((args, kwargs))
    ):
        trace.refuse(f"{name} cannot be compiled with a function for an argument. Write a loop")
    call, problem = Call(function, args, kwargs), None
    for trial in _trials(call):
        samples, result = trial
        if not isinstance(result, Exception):
            break
        problem = problem or result
    else:
        reason = (
            "it writes to an argument"
            if "read-only" in str(problem)
            else f"it fails on sample data: {problem}"
        )
        trace.refuse(f"{name} has no native form, and cannot be left to NumPy, since {reason}")
    leaves = list(tree.leaves(result))
    kinds = list(map(_kind, leaves))
    if None in kinds:
        trace.refuse(f"{name} has no native form, and gives something other than arrays of numbers")

    trace.fallbacks.setdefault(name, trace.location)
    results = iter(
        call.emit(name, partial(_collect, name, kinds), [kind[:2] for kind in kinds if kind])
    )
    arrays = [value for value in tree.leaves((args, kwargs)) if isinstance(value, Array)]

    def traced(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return wrap(next(results), is_weak(leaf))
        array = new_array(next(results), leaf.flags.c_contiguous)
        if any(np.may_share_memory(leaf, sample) for sample in samples):
            for source in arrays:
                array.storage.overlaps(source.storage, TRUE)
        return array

    return adopt(tree.map_leaves(traced, result))
