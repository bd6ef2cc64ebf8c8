"""Python's built-in functions, and its `is`, `in` and `not`, on traced values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, COMPLEX128, FLOAT64, INT64, Const, Failure
from qiln.ir.guards import Action
from qiln.trace import flow, numbers
from qiln.trace.context import current
from qiln.trace.foreign import call_library
from qiln.trace.numbers import negation, only_element, require
from qiln.trace.objects import (
    apply_operator,
    call,
    get_attribute,
    iterate,
    set_attribute,
    special_method,
)
from qiln.trace.places import DEAD, Variable
from qiln.trace.sequences import Range
from qiln.trace.storage import any_of
from qiln.trace.tracers import (
    FUNCTIONS,
    Array,
    Tracer,
    as_operand,
    as_size,
    implements,
    integer,
    is_number,
    wrap,
)

_NOTHING: Any = object()


def truth(value: Any) -> Any:
    if method := special_method(value, "__bool__") or special_method(value, "__len__"):
        value = call(method, [], {})
    return numbers.truth(value)


implements(bool, always=True)(lambda value=False: truth(value))


def logical_not(condition: Any) -> Any:
    return wrap(negation(as_operand(condition, BOOL)), weak=True)


def identical(a: Any, b: Any) -> Any:
    trace = current()
    if a is b:
        return True
    sources = [trace.outside.sources.get(id(value)) for value in (a, b)]
    if sources[0] and sources[1]:
        trace.outside.step(Action.OTHER_THAN, sources[0], sources[1].step)
        return False
    for flag, other in ((a, b), (b, a)):
        if isinstance(flag, Tracer) and flag.python_type is bool and type(other) is bool:
            return apply_operator(operator.eq, flag, other)
    linked = isinstance(a, Array) and isinstance(b, Array) and b.storage in a.storage.links
    if linked or (
        is_number(a)
        and is_number(b)
        and python_type(a) is python_type(b)
        and any(isinstance(v, Tracer) for v in (a, b))
    ):
        trace.refuse("whether these are one object is known only at run time. Compare their values")
    if id(a) in trace.frozen and id(b) in trace.frozen:
        trace.refuse("whether these are one object is known only at run time")
    return False


def contains(container: Any, item: Any) -> Any:
    if method := special_method(container, "__contains__"):
        return truth(call(method, [item], {}))
    if isinstance(container, Array):
        return FUNCTIONS[operator.contains](container, item)
    if (
        isinstance(item, Tracer)
        and isinstance(container, range | Range)
        and item.dtype.kind in "iu"
    ):
        offset = integer(as_size(item)) - container.start
        steps = offset // container.step
        return (offset % container.step == 0) & (steps >= 0) & (steps < _len(container))
    if isinstance(container, list | tuple | set | frozenset | dict):
        values = (item, *container)
        if all(map(is_number, values)) and any(isinstance(value, Tracer) for value in values):
            matches = [
                as_operand(truth(apply_operator(operator.eq, item, v)), BOOL) for v in container
            ]
            return wrap(any_of(current(), matches), weak=True)
    return call_library(operator.contains, [container, item], {})


def python_type(value: Any) -> type:
    if isinstance(value, Range):
        return range
    return value.python_type if isinstance(value, Tracer) else type(value)


@implements(type, always=True)
def _type(value: Any, /) -> type:
    return python_type(value)


@implements(isinstance, always=True)
def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Tracer | Range):
        return issubclass(python_type(value), kinds)
    return isinstance(value, kinds)


@implements(getattr, always=True)
def _getattr(value: Any, name: str, default: Any = _NOTHING) -> Any:
    try:
        return get_attribute(value, name)
    except AttributeError:
        if default is _NOTHING:
            raise
        return default


@implements(hasattr, always=True)
def _hasattr(value: Any, name: str) -> bool:
    if isinstance(value, Tracer):
        return hasattr(value.python_type, name)
    return _getattr(value, name, DEAD) is not DEAD


implements(setattr, always=True)(set_attribute)


@implements(len, always=True)
def _len(value: Any) -> Any:
    if method := special_method(value, "__len__"):
        return call(method, [], {})
    if isinstance(value, Range):
        return integer(value.counted().length)
    if isinstance(value, Tracer):
        if not value.extents:
            raise TypeError("len() of unsized object")
        return integer(value.extents[0])
    return len(value)


def _python_number(value: Any, kind: type) -> Any:
    """The operand that `int`, `float` or `complex` converts."""
    if value.extents:
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    if value.python_type is complex and kind is not complex:
        kind(1j)  # Raises Python's own TypeError.
    return only_element(value, Failure(TypeError, ""))


@implements(int)
def to_int(value: Any) -> Any:
    trace, operand = current(), _python_number(value, int)
    if value.dtype.kind in "biu":
        return integer(as_size(value))
    real = ops.convert(trace, operand, FLOAT64)
    not_nan = ops.ufunc(trace, "equal", real, real)
    require(not_nan, Failure(ValueError, "cannot convert float NaN to integer"))
    above = ops.ufunc(trace, "greater_equal", real, Const(-(2.0**63), FLOAT64))
    below = ops.ufunc(trace, "less", real, Const(2.0**63, FLOAT64))
    failure = Failure(OverflowError, "cannot convert {0} to a 64-bit integer")
    require(numbers.all_of([above, below]), failure, [real])
    return wrap(ops.convert(trace, real, INT64), weak=True)


@implements(float)
def to_float(value: Any) -> Any:
    if not isinstance(value, Tracer):
        return float(value)
    return wrap(ops.convert(current(), _python_number(value, float), FLOAT64), weak=True)


@implements(complex)
def _complex(real: Any = 0.0, imag: Any = 0.0) -> Any:
    trace = current()
    if all(np.dtype(python_type(part)).kind != "c" for part in (real, imag)):
        parts = (as_operand(to_float(part), FLOAT64) for part in (real, imag))
        return wrap(ops.ufunc(trace, "complex", *parts), weak=True)
    real, imag = (wrap(as_operand(part, COMPLEX128), weak=True) for part in (real, imag))
    return _complex(real.real - imag.imag, real.imag + imag.real)


@implements(round)
def _round(value: Any, ndigits: Any = None) -> Any:
    if getattr(value, "python_type", None) in (complex, np.ndarray):
        raise TypeError(f"type {value.python_type.__name__} doesn't define __round__ method")
    if ndigits is None:
        return to_int(value if value.dtype.kind in "biu" else np.rint(value))
    if not isinstance(value, Tracer) or value.weak:
        current().refuse("round() to a number of digits cannot be compiled. Use np.round")
    return np.round(value, ndigits)


@implements(pow)
def _pow(base: Any, exp: Any) -> Any:
    return apply_operator(operator.pow, base, exp)


def _extreme(builtin: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> None:
    def extreme(*values: Any, **options: Any) -> Any:
        items = list(iterate(values[0])) if len(values) == 1 else list(values)
        if options or not items or not all(map(is_number, items)):
            key = options.pop("key", None)
            if key is not None:
                options["key"] = lambda item: call(key, [item], {})
            return call_library(builtin, [items], options)
        best = Variable(f"{builtin.__name__}()", items[0])
        for item in items[1:]:
            wins = as_operand(apply_operator(beats, item, best.value), BOOL)
            flow.branch(wins, [lambda item=item: best.assign(item), lambda: None])  # type: ignore[misc]
        return best.value

    implements(builtin, always=True)(extreme)


_extreme(min, operator.lt)
_extreme(max, operator.gt)


@implements(sum, always=True)
def _sum(items: Iterable[Any], /, start: Any = 0) -> Any:
    if isinstance(items, Array) and len(items.extents) == 1 and items.dtype.itemsize == 8:
        return apply_operator(operator.add, start, np.sum(items))
    for item in iterate(items):
        start = apply_operator(operator.add, start, item)
    return start


def _quantifier(builtin: Callable[[Any], bool]) -> None:
    decisive = builtin is any

    def quantify(items: Any, /) -> Any:
        if isinstance(items, Array) and len(items.extents) == 1:
            return truth(np.any(items) if decisive else np.all(items))
        if isinstance(items, list | tuple) and all(map(is_number, items)):
            found = [as_operand(truth(item), BOOL) for item in items]
            return wrap(any_of(current(), found) if decisive else numbers.all_of(found), weak=True)
        return builtin(map(truth, iterate(items)))

    implements(builtin, always=True)(quantify)


_quantifier(any)
_quantifier(all)
