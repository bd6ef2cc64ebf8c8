"""Python's built-in functions, and its `is`, `in` and `not`, on traced values.

Those that loop, such as `sum` and `max`, are written in plain Python and interpreted, so that a
loop over an array or a run-time list stays a loop.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, COMPLEX128, FLOAT64, INT64, Action, Const, DType, Failure, Operand, tree
from qiln.trace import control, core, values
from qiln.trace.calls.attributes import get_attribute, set_attribute
from qiln.trace.calls.dispatch import call
from qiln.trace.calls.foreign import call_library
from qiln.trace.calls.operators import apply_operator
from qiln.trace.calls.protocols import Super, has_object, special_method
from qiln.trace.control import as_choice, each_kind, each_object, flow
from qiln.trace.core import Array, Tracer, as_operand, current, implements, integer, is_number, wrap
from qiln.trace.numbers import Mixed, arithmetic, by_case, each_case, either, negation, require
from qiln.trace.outside import Outside
from qiln.trace.values import DEAD, Call, Choice, Object, Objects, Python, Range, RunTimeList, Text

_NOTHING: Any = object()
_NATIVE_CONTAINERS = (core.RunTime, list, tuple, dict, set, frozenset, range, str)
_replaces = partial(implements, always=True, declines=has_object)
"""For a native form that takes any object that is in a container, or that comes from outside."""

_replaces(super)(Super)
core.declare(range, declines=lambda bounds: False)


def _interpret(function: Any, *args: Any) -> Any:
    return current().upcalls.interpret(function, args, {})


@_replaces(bool)
def truth(value: Any = False) -> Any:
    if method := special_method(value, "__bool__") or special_method(value, "__len__"):
        value = method()
    if isinstance(value, Choice):
        return each_object(value, truth)
    value = integer(value.length) if isinstance(value, RunTimeList) else values.spelled(value)
    return arithmetic.truth(value)


def logical_not(condition: Any) -> Any:
    return wrap(negation(as_operand(condition, BOOL)), weak=True)


def _may_be_object(value: Any) -> bool:
    if isinstance(value, Choice):
        return any(map(_may_be_object, value.items))
    return isinstance(value, Object)


def identical(a: Any, b: Any) -> Any:
    """`a is b`."""
    trace = current()
    if _may_be_object(a) or _may_be_object(b):
        return trace[Python].access("`is`", operator.is_, [a, b], bool)
    if a is b:
        return True
    if isinstance(a, Choice) or isinstance(b, Choice):
        return control.resolved([a, b], lambda pair: identical(*pair))
    if is_number(a) and is_number(b) and (isinstance(a, Mixed) or isinstance(b, Mixed)):
        return each_case(identical, a, b)
    first, second = (trace[Outside].sources.get(id(value)) for value in (a, b))
    if first and second:
        # Two outside objects differ now. Guard that they do in later calls too.
        trace[Outside].step(Action.OTHER_THAN, first, second.step)
        return False
    # True and False are singletons, so for them identity is equality.
    for flag, other in ((a, b), (b, a)):
        if isinstance(flag, Tracer) and type(other) is bool and flag.python_type is bool:
            return apply_operator(operator.eq, flag, other)
    if _may_be_one(a, b):
        message = "whether these are one object is known only at run time. Compare their values"
        trace.refuse(message, needs_value=True)
    if id(a) in trace[Objects].frozen and id(b) in trace[Objects].frozen:
        trace.refuse("whether these are one object is known only at run time", needs_value=True)
    return False


def _may_be_one(a: Any, b: Any) -> bool:
    """Whether two different stand-ins may stand for one array or number."""
    if isinstance(a, Array) and isinstance(b, Array):
        if a.storage is b.storage:
            return a.is_merged or b.is_merged
        return b.storage in a.storage.links
    is_traced = isinstance(a, Tracer) or isinstance(b, Tracer)
    return is_traced and is_number(a) and is_number(b) and python_type(a) is python_type(b)


def _is_deferred_dict(value: Any) -> bool:
    """Its special methods give traced values, which `len` and `in` would convert."""
    return isinstance(value, values.Deferred) and getattr(value, "python_type", None) is dict


def contains(container: Any, item: Any) -> Any:
    """`item in container`."""
    is_native = isinstance(container, _NATIVE_CONTAINERS) and not isinstance(container, Object)
    if is_native and any(map(_may_be_object, values.parts_of(item))):
        return current()[Python].operate("`in`", operator.contains, [container, item], bool, True)
    if method := special_method(container, "__contains__"):
        return truth(method(item))
    if isinstance(container, Choice) or isinstance(item, Choice):
        return control.resolved([container, item], lambda pair: contains(*pair))
    if isinstance(container, RunTimeList):
        return _interpret(_holds, container, item)
    if _is_deferred_dict(container):
        return container.__contains__(item)
    item = values.spelled(item)
    if isinstance(container, Array):
        return core.native_form(operator.contains)(container, item)
    is_range = isinstance(container, range | Range)
    if is_range and isinstance(item, Mixed):
        return each_object(as_choice(item), partial(contains, container))
    if is_range and isinstance(item, Tracer) and item.dtype.kind in "iu":
        offset = integer(core.as_size(item)) - container.start
        steps = offset // container.step
        return (offset % container.step == 0) & (steps >= 0) & (steps < _len(container))
    if isinstance(container, list | tuple | set | frozenset | dict):
        # A number is never None, so a None among the options need not stop a native search.
        options = [v for v in container if v is not None or not is_number(item)]
        arguments = (item, *options)
        if all(map(is_number, tree.leaves(arguments))) and core.holds_tracer(arguments):
            matches = (truth(apply_operator(operator.eq, item, v)) for v in options)
            return wrap(core.any_of(current(), [as_operand(m, BOOL) for m in matches]), weak=True)
    return call_library(operator.contains, [container, item])


def _holds(items: Any, wanted: Any) -> bool:
    return any(item == wanted for item in items)


@_replaces(type)
def python_type(value: Any, /) -> Any:
    if isinstance(value, Mixed):
        return Choice(value.tag(), tuple(type(kind.sample) for kind in value.kinds))
    if isinstance(value, Choice):
        return control.shared_class(value) or each_kind(value, python_type)
    return value.python_type if isinstance(value, core.RunTime) else type(value)


@_replaces(isinstance)
def _isinstance(value: Any, kinds: Any) -> Any:
    if isinstance(kinds, Choice):
        return each_object(kinds, partial(_isinstance, value))
    if isinstance(value, Mixed):
        return each_case(partial(_isinstance, kinds=kinds), value)
    if isinstance(value, Choice) and not control.shared_class(value):
        return each_kind(value, lambda each: _isinstance(each, kinds))
    if isinstance(value, core.RunTime):
        return issubclass(python_type(value), kinds)
    return isinstance(value, kinds)


def _name_is_object(arguments: Sequence[Any]) -> bool:
    return isinstance(arguments[1], Object)


def _each_option(function: Any, union: Choice | Mixed, *args: Any) -> Any:
    """An attribute may exist on some paths only, so each is asked in its own branch."""
    if isinstance(union, Choice):
        return each_object(union, lambda each: call(function, [each, *args]))
    return each_kind(as_choice(union), lambda each: core.native_form(function)(each, *args))


@implements(getattr, always=True, declines=_name_is_object)
def _getattr(value: Any, name: str, default: Any = _NOTHING) -> Any:
    if default is _NOTHING:
        return get_attribute(value, name)
    if isinstance(value, Choice | Mixed):
        return _each_option(getattr, value, name, default)
    trace, found = current(), default
    calls_before = trace[Python].count
    with suppress(AttributeError):
        found = get_attribute(value, name)
    # If Python does the read, its AttributeError comes at run time, too late for the default.
    if trace[Python].count != calls_before:
        trace.refuse("only Python can tell whether it has this attribute")
    return found


@implements(hasattr, always=True, declines=lambda v: _name_is_object(v) or values.is_opaque(v[0]))
def _hasattr(value: Any, name: str) -> Any:
    if isinstance(value, Choice | Mixed):
        return _each_option(hasattr, value, name)
    if isinstance(value, Tracer):
        return hasattr(value.python_type, name)
    return _getattr(value, name, DEAD) is not DEAD


implements(setattr, always=True, declines=_name_is_object)(set_attribute)


@_replaces(len)
def _len(value: Any) -> Any:
    if method := special_method(value, "__len__"):
        return method()
    if isinstance(value, Choice):
        if all(item is DEAD or type(item) in (list, tuple, str, dict) for item in value.items):
            lengths = [item if item is DEAD else len(item) for item in value.items]
            return control.select(value.index, lengths)
        return each_object(value, _len)
    if isinstance(value, core.RunTime) and (sequence := values.counted(value)):
        return integer(sequence.length)
    if isinstance(value, Text):
        return len(str(value))
    if _is_deferred_dict(value):
        return value.__len__()
    if isinstance(value, Tracer):
        raise TypeError("len() of unsized object")
    return len(value)


def _python_number(value: Any, kind: type, dtype: DType) -> Operand:
    """The operand that `int` or `float` converts."""
    if value.extents:
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    if value.python_type is complex:
        kind(1j)  # Raises Python's own TypeError.
    return as_operand(value, dtype)


def _needs_parsing(arguments: Sequence[Any]) -> bool:
    """Whether only Python can make a number of these, such as a run-time string."""
    return bool(arguments) and (isinstance(arguments[0], Text) or values.holds_opaque(arguments))


@implements(int, declines=_needs_parsing)
@by_case
def to_int(value: Any) -> Any:
    if not isinstance(value, Tracer):
        return int(value)
    if value.dtype.kind in "biu" and not value.extents:
        return integer(core.as_size(value))
    trace, real = current(), _python_number(value, int, FLOAT64)
    not_nan = ops.ufunc(trace, "equal", real, real)
    require(not_nan, Failure(ValueError, "cannot convert float NaN to integer"))
    above = ops.ufunc(trace, "greater_equal", real, Const(-(2.0**63), FLOAT64))
    below = ops.ufunc(trace, "less", real, Const(2.0**63, FLOAT64))
    failure = Failure(OverflowError, "cannot convert {0} to a 64-bit integer")
    require(arithmetic.all_of([above, below]), failure, [real])
    return wrap(ops.convert(trace, real, INT64), weak=True)


@implements(float, declines=_needs_parsing)
@by_case
def to_float(value: Any) -> Any:
    if not isinstance(value, Tracer):
        return float(value)
    return wrap(_python_number(value, float, FLOAT64), weak=True)


@implements(complex, declines=_needs_parsing)
def _complex(real: Any = 0.0, imag: Any = 0.0) -> Any:
    if isinstance(real, Mixed) or isinstance(imag, Mixed):
        return each_case(_complex, real, imag)
    trace = current()
    if all(np.dtype(python_type(part)).kind != "c" for part in (real, imag)):
        parts = (as_operand(to_float(part), FLOAT64) for part in (real, imag))
        return wrap(ops.ufunc(trace, "complex", *parts), weak=True)
    # With complex arguments, Python computes `real + imag * 1j`.
    real, imag = (wrap(as_operand(part, COMPLEX128), weak=True) for part in (real, imag))
    return _complex(real.real - imag.imag, real.imag + imag.real)


@implements(round)
def _round(value: Any, ndigits: Any = None) -> Any:
    if isinstance(value, Mixed):
        return each_object(as_choice(value), lambda each: call(round, [each, ndigits]))
    if getattr(value, "python_type", None) in (complex, np.ndarray):
        raise TypeError(f"type {value.python_type.__name__} doesn't define __round__ method")
    if ndigits is None:
        return to_int(value if value.dtype.kind in "biu" else np.rint(value))
    if not isinstance(value, Tracer) or value.weak:
        # Python rounds the exact decimal expansion, which no short formula reproduces.
        in_python = Call(round, [value, ndigits], {})
        (result,) = in_python.emit("round", values.single, [(core.dtype_of(value), 0)])
        return wrap(result, core.is_weak(value))
    return np.round(value, ndigits)


@implements(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return apply_operator(operator.pow, base, exp)
    return core.native_form("modular power")(base, exp, mod)


def _total(items: Any, start: Any) -> Any:
    return sum((item for item in items), start)


def _any(items: Any) -> bool:
    return any(item for item in items)


def _all(items: Any) -> bool:
    return all(item for item in items)


def _best(items: Any, key: Any, least: bool, default: tuple[Any, ...]) -> Any:
    seen = False
    for item in items:
        score = item if key is None else key(item)
        if not seen or (score < top if least else score > top):  # type: ignore[has-type]  # noqa: F821
            best, top = item, score  # noqa: F841
        seen = True
    if seen:
        return best
    if default:
        return default[0]
    raise ValueError("min() or max() of an empty sequence")


def _extreme(beats: Any, *arguments: Any, key: Any = None, default: Any = _NOTHING) -> Any:
    items = arguments[0] if len(arguments) == 1 else arguments
    # A few numbers need no loop. Each wins only if it beats the best so far, as in Python.
    if key is None and isinstance(items, tuple) and items and all(map(is_number, items)):
        best = values.Variable("the result", items[0])
        for item in items[1:]:
            wins = as_operand(apply_operator(beats, item, best.value), BOOL)
            flow.branch(wins, [partial(best.assign, item), lambda: None])
        return best.value
    defaults = () if default is _NOTHING else (default,)
    return _interpret(_best, items, key, beats is operator.lt, defaults)


_replaces(min)(partial(_extreme, operator.lt))
_replaces(max)(partial(_extreme, operator.gt))


@_replaces(sum)
def _sum(items: Any, /, start: Any = 0) -> Any:
    is_vector = isinstance(items, Array) and len(items.extents) == 1
    # NumPy's own sum works in the same dtype as Python's loop only if neither promotes.
    is_wide = is_vector and items.dtype.itemsize == 8 and is_number(start)
    if is_wide and not isinstance(start, Mixed) and core.common_dtype(start, items) == items.dtype:
        is_empty = arithmetic.compare_sizes("equal", items.extents[0], 0)
        return either(is_empty, start, apply_operator(operator.add, start, np.sum(items)))
    return _interpret(_total, items, start)


_replaces(any)(lambda items, /: _interpret(_any, items))
_replaces(all)(lambda items, /: _interpret(_all, items))


@implements(print, always=True)
def _print(*items: Any, **options: Any) -> None:
    texts = [_text(str, item) if special_method(item, "__str__") else item for item in items]
    Call(print, texts, options).emit("print")


_TEXT_METHODS: dict[Any, tuple[str, ...]] = {
    format: ("__format__", "__str__", "__repr__"),
    str: ("__str__", "__repr__"),
    repr: ("__repr__",),
}
"""The special methods that each function tries, in order."""


def _text(function: Any, value: Any = "", *args: Any) -> Any:
    """`str`, `repr` or `format`."""
    for name in _TEXT_METHODS[function]:
        if method := special_method(value, name):
            return method(*args) if name == "__format__" else method()
    if core.holds_tracer((value, args)):
        return Text(function, value, *args)
    return call_library(function, [value, *args])


for _function in _TEXT_METHODS:
    _replaces(_function)(partial(_text, _function))
