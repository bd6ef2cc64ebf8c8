"""`lax.cond`, `lax.switch`, `lax.platform_dependent` and `lax.select`.

Exactly one branch runs. All are traced, and they must agree in structure, rank and dtype. Outside a
trace, each is plain Python with the same checks of its arguments.

>>> safe_root = qiln.jit(lambda x: qiln.lax.cond(x > 0, np.sqrt, np.abs, x))
>>> print(safe_root(4.0), safe_root(-3.0))
2.0 3.0
"""

from __future__ import annotations

import inspect
import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from qiln import ops
from qiln.api import core
from qiln.api.core import Function, as_arrays, dtype, is_leaf, is_value, rank, type_text, unified
from qiln.api.lax.misuse import misuse, reporting, require_not_passed
from qiln.api.lax.refs import Ref, second_handle
from qiln.ir import BOOL, INDEX, INT64, Const, Location, Operand, Var, tree
from qiln.numpy.base import shape_of
from qiln.trace.calls import Direct, Handle, adopt, aware, call
from qiln.trace.control import describe
from qiln.trace.core import Array, active, as_operand, current, is_numpys, is_weak, next_serial
from qiln.trace.interpreter import explicit, noted, statements
from qiln.trace.values import Object, Objects, Python, conversions

_NO_OPERAND: Any = object()


def run(function: Function, *args: Any) -> Any:
    """Call one of the user's functions, in a trace or outside one. Types promote, as in JAX."""
    if active.get() is None:
        return function(*args)
    values = list(map(unified, args))
    if not (isinstance(function, partial | BuiltinFunctionType) or is_numpys(function)):
        return unified(call(function, values, {}))
    # A library function's result has no expression of the user's. It gets a fallback site here,
    # so that Python can make the result on a later attempt if it needs a real object.
    trace = current()
    key = "expression", trace.location, trace.stack.path
    serial, births = next_serial(), len(trace[Objects].births)
    if key in trace.plan.in_python:
        return trace[Python].call(function, values, {})
    return unified(noted(call(function, values, {}), key, serial, births))


def _are_of_two_libraries(a: Any, b: Any) -> bool:
    return isinstance(a, Array) and isinstance(b, Array) and a.is_foreign != b.is_foreign


def differences(first: Any, second: Any) -> Iterator[tuple[str, str, str]]:
    """Where two trees differ in structure, rank or dtype, and what each has there."""
    for path, a, b in core.matched(as_arrays(first), as_arrays(second)):
        if isinstance(a, Object) or isinstance(b, Object):
            continue  # Its type is known only at run time.
        if _are_of_two_libraries(a, b):
            same = rank(a) == rank(b)  # Each keeps its own type, as it does outside a trace.
        elif is_value(a) and is_value(b):
            same = rank(a) == rank(b) and (dtype(a) == dtype(b) or is_weak(a) or is_weak(b))
        else:
            same = is_leaf(a) and is_leaf(b) and not (is_value(a) or is_value(b))
            same = same and (a is None) == (b is None)
        if not same:
            yield path, type_text(a), type_text(b)


def ordered_like(template: Any, value: Any) -> Any:
    """The value with its dicts in the template's order, which does not matter to JAX."""
    ours, theirs = tree.children(template), tree.children(value)
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        return value
    parts = [ordered_like(child, theirs[key]) for key, child in ours.items()]
    if list(ours) == list(theirs) and all(map(operator.is_, parts, theirs.values())):
        return value
    return adopt(tree.assemble(type(value), list(ours), parts))


def _source(function: Any) -> str:
    """Where a branch is defined, as lines for an error message."""
    function = inspect.unwrap(getattr(function, "func", getattr(function, "__func__", function)))
    if isinstance(function, statements.Function):
        file = function.real.__code__.co_filename
        return f"\n{Location(file, function.node.lineno, function.__name__)}"
    code = getattr(function, "__code__", None)
    return f"\n{Location(code.co_filename, code.co_firstlineno, code.co_name)}" if code else ""


def _own_handle(leaf: Any) -> Any:
    """A branch gets a second handle on each ref, so a use through a closure can be detected."""
    if not isinstance(leaf, Ref):
        return leaf
    require_not_passed(leaf)
    return run(second_handle, leaf)


def _choose(
    name: str, choice: int | Operand, branches: dict[str, Function], operands: tuple[Any, ...]
) -> Any:
    """`choice` is the number of the branch, or in a trace the `branch` op's operand."""
    refs = [leaf for leaf in tree.leaves(operands) if isinstance(leaf, Ref)]
    if len(set(map(id, refs))) < len(refs):
        raise ValueError("the same ref is passed to a branch more than once")
    if refs:
        operands = core.map_leaves(_own_handle, operands)
    results: dict[str, Any] = {}

    def arm(label: str) -> Any:
        result = run(branches[label], *operands)
        result = None if isinstance(result, Handle) else result
        if any(isinstance(leaf, Ref) for leaf in tree.leaves(result)):
            misuse(ValueError(f"{label} of {name} returns a ref. Read it with ref[...]"))
        for other, earlier in results.items():
            for path, theirs, ours in differences(earlier, result):
                message = (
                    f"the branches of {name} must agree in structure, rank and dtype, but"
                    f"{core.at(path)} {other} gives {theirs}{_source(branches[other])}\n"
                    f"and {label} gives {ours}{_source(branches[label])}"
                )
                misuse(TypeError(message))
        results[label] = ordered_like(next(iter(results.values()), None), result)
        return results[label]

    with reporting(refs):
        if isinstance(choice, int):
            return arm(list(branches)[choice])
        selector = choice
        if isinstance(selector, Const):  # A constant would trace one branch, but all are checked.
            ops.define(current(), selector := Var(choice.type), choice)
        result = explicit.choose(selector, [partial(arm, label) for label in branches])
        pairs = itertools.pairwise(map(tree.leaves, results.values()))
        is_mixed = any(any(map(_are_of_two_libraries, *pair)) for pair in pairs)
        return result if is_mixed and not current().needs_native else unified(result)


def _operands(operands: tuple[Any, ...], operand: Any) -> tuple[Any, ...]:
    if operand is not _NO_OPERAND and operands:
        raise TypeError("pass either positional operands or the keyword operand, not both")
    return operands if operand is _NO_OPERAND else (operand,)


def _require_scalar(value: Any, what: str, kinds: str, words: str) -> None:
    if not is_value(value):
        raise TypeError(f"{what} must be a scalar, but is {describe(value)}")
    if rank(value):
        raise TypeError(f"{what} must be a scalar, but has shape {core.shape_text(value)}")
    if dtype(value).kind not in kinds:
        raise TypeError(f"{what} must be {words}, not {dtype(value)}")


def _require_callables(name: str, branches: dict[str, Any]) -> None:
    for label, function in branches.items():
        if not callable(function):
            raise TypeError(f"{label} of {name} must be callable, but is {describe(function)}")


@aware
def cond(
    pred: Any, true_fun: Any, false_fun: Any, *operands: Any, operand: Any = _NO_OPERAND
) -> Any:
    """`true_fun(*operands)` if `pred` is true or not zero, and else `false_fun(*operands)`.

    The older `cond(pred, true_operand, true_fun, false_operand, false_fun)` works too.
    """
    is_older_form = len(operands) == 2 and not callable(true_fun)
    if is_older_form and callable(false_fun) and callable(operands[1]):
        functions, operands = (false_fun, operands[1]), (true_fun, operands[0])
        true_fun, false_fun = (_Taking(f, k) for k, f in enumerate(functions))
    branches = {"true_fun": true_fun, "false_fun": false_fun}
    _require_callables("cond", branches)
    operands = _operands(operands, operand)
    pred = conversions.truth(as_arrays(unified(pred)))
    _require_scalar(pred, "the predicate of cond", "biuf", "a boolean or a real number")
    choice = int(not pred) if active.get() is None else as_operand(pred, BOOL)
    return _choose("cond", choice, branches, operands)


class _Taking(Direct):
    """Calls a function with just one of the operands."""

    def __init__(self, function: Function, position: int) -> None:
        super().__init__(lambda *operands: run(function, operands[position]))
        self.__wrapped__ = function


@aware
def switch(
    index: Any, branches: Sequence[Function], *operands: Any, operand: Any = _NO_OPERAND
) -> Any:
    """`branches[index](*operands)`, with the index clamped into range."""
    named = {f"branch {k}": function for k, function in enumerate(branches)}
    _require_callables("switch", named)
    operands = _operands(operands, operand)
    index = conversions.index(as_arrays(unified(index)))
    _require_scalar(index, "the index of switch", "iu", "an integer")
    if not named:
        raise ValueError("switch needs branches, but their sequence is empty")
    if active.get() is None:
        return _choose("switch", min(max(int(index), 0), len(named) - 1), named, operands)
    if type(index) is int:  # It may be too large for an int64.
        index = max(min(index, len(named)), 0)
    trace, value = current(), core.operand_of(index)
    # The `branch` op takes its last arm for any index that is out of range.
    positive = ops.ufunc(trace, "maximum", value, Const(0, value.dtype))
    return _choose("switch", ops.convert(trace, positive, INT64), named, operands)


@aware
def platform_dependent(
    *args: Any, default: Function | None = None, **per_platform: Function
) -> Any:
    """Call the function for the platform that the program is compiled for, such as `cpu=`.

    All are traced, so they must give the same types, but only that one is compiled.
    """
    branches = per_platform | ({} if default is None else {"default": default})
    _require_callables("platform_dependent", branches)
    if "gpu" in per_platform:
        raise ValueError("platform_dependent takes cuda= or rocm=, but not gpu=")
    op = ops.Platform(tuple(per_platform), default is not None)
    if active.get() is None or not branches:
        return _choose("platform_dependent", op.position(ops.CPU), branches, args)
    return _choose("platform_dependent", current().emit(op, (), INDEX), branches, args)


@aware
def select(pred: Any, on_true: Any, on_false: Any) -> Any:
    """`np.where` without broadcasting or promotion. `pred` may be a scalar."""
    values = pred, on_true, on_false
    if any(isinstance(value, Object) for value in values):
        return current()[Python].call(select, values, {})
    pred, on_true, on_false = values = as_arrays(unified(values))
    for value in values:
        if not is_value(value):
            raise TypeError(f"select takes numbers and arrays, not {describe(value)}")
    if dtype(pred).kind not in "biu":
        raise TypeError(f"the predicate of select must be boolean or integer, not {dtype(pred)}")
    for _, first, second in differences(on_true, on_false):
        raise TypeError(
            f"the cases of select must have one shape and dtype, not {first} and {second}"
        )
    shaped = {"on_false": on_false, "pred": pred} if rank(pred) else {"on_false": on_false}
    for name, value in shaped.items():
        if active.get() is not None:
            core.require_shape(value, shape_of(on_true), f"{name} of select", TypeError)
        elif np.shape(value) != np.shape(on_true):
            raise TypeError(
                f"{name} of select must have the shape {np.shape(on_true)}, not {np.shape(value)}"
            )
    return run(np.where, *values)[()]
