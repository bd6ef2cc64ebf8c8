"""Subscripts, operators and iteration, on any mix of Python's objects and traced values."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence, Set
from typing import Any

import numpy as np

from qiln.ir import BOOL, INT64, INT64_MAX, UINT64, Failure, tree
from qiln.trace import core, values
from qiln.trace.calls import foreign
from qiln.trace.calls.dispatch import with_arrays
from qiln.trace.calls.foreign import adopt, call_library, move_to_python
from qiln.trace.calls.protocols import class_of, needs_python, special_method
from qiln.trace.calls.reach import Reach
from qiln.trace.control import each_object, promoted, resolved, select, subscript
from qiln.trace.core import Array, Provenance, RunTime, Tracer, current, faults, is_number
from qiln.trace.numbers import kinds_of, require, truth
from qiln.trace.outside import Outside
from qiln.trace.values import UNBOUND, Algebraic, Choice, Object, Python, Text, conversions, spelled

_FEW_KEYS = 16
"""A dict with more keys than this is searched by bisection."""


def _stays_unknown(key: Any) -> bool:
    """Whether an index is a run-time value that a little unrolling would not settle."""
    is_integer = isinstance(key, Tracer) and not key.extents and key.dtype.kind in "biu"
    return is_integer and not current()[Provenance].is_cheap_to_know(key.read())


def _look_up(table: dict[Any, Any], key: Tracer) -> Any:
    """The value of a dict with int keys at a run-time key."""
    position: Any = -1
    if len(table) > _FEW_KEYS and key.dtype != UINT64 and max(map(abs, table)) <= INT64_MAX:
        known, order = adopt(np.sort(list(table))), adopt(np.argsort(list(table)))
        place = np.minimum(np.searchsorted(known, key), len(table) - 1)
        position = np.where(known[place] == key, order[place], position)[()]
    else:
        for k, each in enumerate(table):
            position = np.where(key == each, k, position)[()]
    is_found = core.as_operand(position >= 0, BOOL)
    require(is_found, Failure(KeyError, "{0}"), [core.as_operand(key, INT64)])
    return select(core.as_size(position), list(table.values()))


def get_item(value: Any, key: Any) -> Any:
    if method := special_method(value, "__getitem__"):
        return method(key)
    if isinstance(value, Choice) or isinstance(key, Choice):
        return resolved([value, key], lambda pair: get_item(*pair))
    if isinstance(value, list | tuple | str | values.RunTimeList):
        key = conversions.index(key)
    if not isinstance(key, Tracer | int) and values.holds_opaque(key):
        return current()[Python].operate("indexing", operator.getitem, [value, key])
    if isinstance(value, RunTime) and not isinstance(value, Text):
        return value[key]  # type: ignore[index]
    if implementation := core.rule_for(value).subscript:
        return implementation(key)
    if isinstance(value, list | tuple | str) and _stays_unknown(key):
        return subscript(value, key)
    is_dict = type(value) in tree.DICTS
    if is_dict and _stays_unknown(key) and all(type(each) is int for each in value):
        return _look_up(value, key)
    is_list_slice = type(value) is list and isinstance(key, slice)
    if is_list_slice and any(map(_stays_unknown, (key.start, key.stop))):
        values.make_run_time(value)
    key = spelled(key)
    if plugin := values.plugin_for(value):
        return plugin.call(operator.getitem, [value, key], {})
    # The two commonest cases skip the checks of `call_library`.
    if type(value) in (list, tuple) and type(key) is int and -len(value) <= key < len(value):
        return value[key]
    if is_dict and type(key) is str and key in value:
        return value[key]
    return call_library(operator.getitem, [spelled(value), key])


def set_item(value: Any, key: Any, new: Any) -> None:
    if method := special_method(value, "__setitem__"):
        method(key, new)
    elif isinstance(value, Choice) or isinstance(key, Choice):
        resolved([value, key], lambda pair: set_item(pair[0], pair[1], new))
    elif isinstance(value, RunTime):
        _set_run_time_item(value, key, new)
    elif isinstance(key, Object) or (type(value) is dict and not foreign.is_key_known(key)):
        move_to_python(value)
        current()[Python].operate("setting an item", operator.setitem, [value, key, new], None)
    elif type(value) is dict or (type(value) is list and not isinstance(key, slice)):
        if type(value) is list and _stays_unknown(key):
            values.make_run_time(value)
            # It cannot be a run-time list, so each item is written in a branch of its own.
            places = range(len(value))
            choice = Choice(core.as_size(subscript(places, key)), tuple(places))
            each_object(choice, lambda k: set_item(value, k, new))
        else:
            current()[Outside].assign(_item(value, spelled(key)), new)
    else:
        call_library(operator.setitem, [value, key, new])


def _set_run_time_item(value: Any, key: Any, new: Any) -> None:
    if not isinstance(key, Tracer | int) and values.holds_opaque(key):
        current()[Python].operate("setting an item", operator.setitem, [value, key, new], None)
        return
    if isinstance(value, Array) and not isinstance(new, Tracer) and values.holds_opaque(new):
        is_array_like = core.offers_array(type(new)) and current().needs_native
        new = with_arrays(np.asarray, new) if is_array_like else conversions.stored(new, value[key])
    value[key] = new


def _item(container: Any, key: Any) -> values.Place:
    """An item of a compile-time list or dict, as a place that can be assigned to."""
    if isinstance(container, list):
        if not -len(container) <= (key := operator.index(key)) < len(container):
            raise IndexError("list assignment index out of range")
        key %= len(container)
    elif isinstance(key, Tracer):
        key = key.concrete("a dict key")
    # A new key in an outside dict, or in a long loop, is better added by Python.
    if isinstance(container, dict) and key not in container:
        is_outside = id(container) in current()[Outside].sources
        if is_outside or not core.are_short(current().since(foreign.birth_for_writing(container))):
            move_to_python(container)

    def get() -> Any:
        return container[key] if isinstance(container, list) else container.get(key, UNBOUND)

    def put(new: Any) -> None:
        if new is UNBOUND:
            del container[key]
        else:
            container[key] = new

    name, birth = f"{type(container).__name__}[{key!r}]", foreign.birth_for_writing(container)
    return values.Member((id(container), "item", key), name, birth, get, put)


_REFLECTED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def _defines(value: Any, *operators: str) -> bool:
    methods = (f"__{name}__" for name in operators)
    return any(getattr(type(value), m, None) is not getattr(object, m, None) for m in methods)


def _right_goes_first(name: str, left: type, right: type) -> bool:
    """Python asks a subclass before its base, in a comparison or if it overrides the method."""
    if left is right or left not in right.__mro__:
        return False
    base, own = (getattr(kind, f"__r{name}__", None) for kind in (left, right))
    return name in _REFLECTED or own is not base


def _is_numbers(value: Any) -> bool:
    return isinstance(value, tuple) and all(is_number(part) or _is_numbers(part) for part in value)


def _compare_sequences(function: Callable[..., Any], left: Any, right: Any) -> Any:
    """Compare tuples of numbers by their first difference, without a branch."""
    result = function(len(left), len(right))
    for a, b in reversed(list(zip(left, right, strict=False))):
        same, decision = (truth(apply_operator(f, a, b)) for f in (operator.eq, function))
        result = (same & result) | ((same ^ True) & decision)
    return result


def _apply_to_numbers(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    try:
        return function(*operands)
    except Exception as error:
        are_plain = not any(isinstance(operand, Tracer) for operand in operands)
        if are_plain or _raises_on_samples(function, operands, type(error)):
            faults.accept(error)  # Python's operator would raise it too.
        raise


def _raises_on_samples(function: Callable[..., Any], operands: Sequence[Any], kind: type) -> bool:
    """Whether plain numbers of these types raise such an error too, as NumPy's bools do in `-`."""
    if not all(map(is_number, operands)):
        return False
    options = [[k.sample for k in kinds_of(v)] if isinstance(v, Tracer) else [v] for v in operands]
    for samples in itertools.product(*options):
        try:
            with np.errstate(all="ignore"):
                function(*samples)
        except (TypeError, ArithmeticError) as error:
            if type(error) is kind:
                return True
    return False


def _is_converted(function: Callable[..., Any], value: Any) -> bool:
    return core.offers_array(type(value)) and core.is_converted_by(function, type(value))


def _objects_as_reals(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert objects to real numbers where Python would hide the other operand from qiln."""
    trace = current()
    other = next((each for each in operands if not isinstance(each, Object)), None)
    is_needed = isinstance(other, Tracer) and (
        trace.fallback.circuits or trace[Provenance].may_vary(other.read())
    )
    if not (is_needed or isinstance(other, Algebraic)):
        return operands
    return tuple(conversions.real(o, other) if isinstance(o, Object) else o for o in operands)


def _in_python(function: Callable[..., Any], operands: tuple[Any, ...], in_place: bool) -> Any:
    """Emit the operator as a call into Python."""
    trace = current()
    if in_place and isinstance(operands[0], Array):
        if not isinstance(operands[-1], RunTime):
            trace[Reach].add(operands[-1])
        # `array += object` updates the array, unless the object takes the operator over.
        if trace.needs_native or not trace[Reach].sees_array_likes:
            return conversions.update(function, *operands)
    if in_place and type(operands[0]) in (list, dict, set):
        move_to_python(operands[0])
    copies = not in_place and not any(type(each) in (list, dict) for each in operands)
    label = f"{function.__name__.strip('_')}() of an object"
    return trace[Python].operate(label, function, operands, copies=copies)


def _apply_special_methods(function: Any, name: str, plain: str, operands: tuple[Any, ...]) -> Any:
    """Try the user's methods in Python's order, such as `__iadd__`, `__add__` and `__radd__`."""
    attempts = [(plain, operands)]
    if len(operands) == 2:
        place = 0 if _right_goes_first(plain, *map(class_of, operands)) else 1
        attempts.insert(place, (_REFLECTED.get(plain, f"r{plain}"), operands[::-1]))
    if name != plain:
        attempts.insert(0, (name, operands))
    for attempt, (first, *rest) in attempts:
        if needs_python(first, f"__{attempt}__"):
            return _in_python(function, operands, name != plain)
        method = special_method(first, f"__{attempt}__")
        if method and (result := method(*rest)) is not NotImplemented:
            return result
    if name == "ne" and special_method(operands[0], "__eq__"):
        return truth(apply_operator(operator.eq, *operands)) ^ True
    return NotImplemented


def apply_operator(function: Callable[..., Any], *operands: Any) -> Any:
    """Trace one of the functions of `operator`."""
    if (foreign := core.first_foreign(operands)) is not None:
        result = foreign.intercept(function, operands, {})
        if result is not NotImplemented:
            return result
    if all(isinstance(operand, Tracer) or core.is_weak(operand) for operand in operands):
        return _apply_to_numbers(function, operands)
    name = function.__name__.rstrip("_")
    # For an in-place operator such as `iadd`, this is `add`.
    plain = name[1:] if name[0] == "i" and name != "invert" else name
    if any(isinstance(operand, Object) for operand in operands) and current().needs_native:
        operands = _objects_as_reals(operands)
    first, last = operands[0], operands[-1]
    if isinstance(first, Algebraic):
        return function(*operands)
    if isinstance(last, Algebraic) and is_number(first) and hasattr(last, f"__r{plain}__"):
        return getattr(last, f"__r{plain}__")(first)
    if any(core.is_user_class(class_of(operand)) for operand in operands):
        result = _apply_special_methods(function, name, plain, operands)
        if result is not NotImplemented:
            return result
    # A plugin gets one type for each union. What is still a choice then gets a branch.
    if values.plugin_for(*operands):
        operands = tuple(map(promoted, operands))
    if any(isinstance(operand, Choice) for operand in operands):
        return resolved(operands, lambda each: apply_operator(function, *each))
    if plugin := values.plugin_for(*operands):
        return plugin.call(function, operands, {})
    left, right = operands[0], operands[-1]
    if isinstance(left, Array) and _is_converted(function, right):
        return function(left, with_arrays(function, right))
    is_left_converted = isinstance(right, Array) and _is_converted(function, left)
    if is_left_converted and not _defines(left, name, plain):
        return getattr(operator, f"__{plain}__")(with_arrays(function, left), right)
    # Arithmetic and formatting look inside containers. `list + list` does not.
    computes = isinstance(left, Tracer | str | Text) or isinstance(right, Array)
    if values.holds_opaque(operands) if computes else any(map(values.is_opaque, operands)):
        return _in_python(function, operands, name != plain)
    if not core.holds_tracer(operands):
        return call_library(function, operands)
    joins_text = plain == "add" and isinstance(right, str | Text)
    if isinstance(left, str | Text) and (plain == "mod" or joins_text):
        return Text(function, left, right)
    if isinstance(left, np.generic) and isinstance(right, Tracer):
        # NumPy's scalars would otherwise pass themselves on as arrays.
        return core.native_form(getattr(operator, f"__{plain}__"))(*operands)
    if name in _REFLECTED and _is_numbers(left) and _is_numbers(right):
        return _compare_sequences(function, left, right)
    if name == "iadd" and type(left) is list and isinstance(right, values.RunTimeList):
        values.make_run_time(left)
    return call_library(function, list(map(spelled, operands)))


def _as_list(value: Any) -> Any:
    return values.made(list(iterate(value)), values.new_site(current().location))


def by_position(value: Any) -> Any:
    """Make a choice of iterables one of sequences, so that indexing gives what iterating does."""
    if not isinstance(value, Choice):
        return value
    if any(special_method(option, "__iter__") for option in value.items):
        return each_object(value, _as_list)
    options = (
        tuple(iterate(o)) if isinstance(o, Mapping | MappingView | Set) else by_position(o)
        for o in value.items
    )
    return Choice(value.index, tuple(options))


def iterator_of(value: Any) -> Any:
    """An iterator that runs while compiling, or else one of Python's as an `Object`."""
    value = spelled(value)
    if method := special_method(value, "__iter__"):
        value = method()
    if isinstance(value, Object):
        return value
    is_users = core.is_user_class(type(value)) and not isinstance(value, tuple)
    if (is_users and not values.plugin_for(value)) or values.is_opaque(value):
        return current()[Python].operate("iter() of an object", iter, [value])
    iterator = call_library(iter, [value])
    return map(adopt, iterator) if isinstance(value, Iterator) else iterator


def iterate(value: Any) -> Iterator[Any]:
    """An iterator whose items are all taken while compiling."""
    iterator: Iterator[Any] = iterator_of(value)
    if isinstance(iterator, Object):
        current().refuse("only Python knows how many items this has")
    return iterator
