"""Passes unions to code that takes one type.

`each_type` splits them: it branches on the tag, and traces the code once for each member.
`promoted` converts the members to their common type instead, for a transformation, whose types
cannot depend on the path.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, COMPLEX128, FLOAT64, INT64, CompileError, DType, Size, size_of, tree
from qiln.trace import core
from qiln.trace.control.choices import each_object, select
from qiln.trace.control.empty_lists import empty_or_not, may_be_empty
from qiln.trace.control.joins import describe
from qiln.trace.core import Array, Scalar, Tracer, as_operand, current, implements, is_number
from qiln.trace.numbers import (
    Mixed,
    avoid_complex,
    direct_parts,
    each_case,
    kinds_of,
    leaves_of,
    mapped,
    raise_at_run_time,
    with_parts,
)
from qiln.trace.values import Choice, RunTimeList, narrowed, without_dead

_MAX_CASES = 16
"""How many copies of one call its unions may ask for."""
_WIDE = (BOOL, INT64, FLOAT64, COMPLEX128)
"""Beside these dtypes, Python's number and NumPy's of the same dtype promote alike."""


def as_choice(union: Mixed | Choice) -> Choice:
    if isinstance(union, Choice):
        return union
    return Choice(union.tag(), tuple(map(union.plain, union.kinds)))


def unions_in(value: Any) -> list[Any]:
    """The unions in a nest of containers, and the run-time lists whose items differ in dtype."""
    return [
        leaf
        for leaf in leaves_of(value)
        if isinstance(leaf, Mixed | Choice) or (isinstance(leaf, RunTimeList) and leaf.is_mixed)
    ]


def _count(unions: Sequence[Any]) -> int:
    """How many combinations the unions of numbers have. Those with equal flags count once."""
    counts = {u.flags: len(u.kinds) for u in unions if isinstance(u, Mixed)}
    return math.prod(counts.values())


def _as_one_array(value: Any) -> Any:
    """Replaces each list of unions by NumPy's array of it, which needs only one case per dtype."""
    if _count(unions_in(value)) == 1 or not direct_parts(value):
        return value
    if not isinstance(value, tuple | list) or not all(map(is_number, leaves_of(value))):
        return with_parts(value, list(map(_as_one_array, direct_parts(value))))
    sample = np.False_
    for leaf in leaves_of(value):
        sample = each_case(_stacked_zero, sample, leaf)
    return each_type(sample, lambda zero: core.native_form(np.array)(value, zero.dtype))


def _stacked_zero(*numbers: Any) -> Any:
    return np.result_type(*(getattr(n, "dtype", type(n)) for n in numbers)).type(0)


def _stacked_sample(items: RunTimeList) -> Any:
    """A zero of the dtype that NumPy would find for the list's present items. It may be a union."""
    present = items.dtypes_present()
    # Tabulate the result for each subset of the dtypes, and index that with one bit per dtype.
    subsets = itertools.product(*([(), (dtype,)] for dtype in present))
    dtypes = [np.result_type(*(sum(subset, ()) or present)) for subset in subsets]
    index = Size.of(0)
    for flag in present.values():
        index = 2 * index + size_of(ops.convert(current(), flag, INT64))
    return select(index, [dtype.type(0) for dtype in dtypes])


def _in_dtype(items: RunTimeList, dtype: DType) -> Any:
    if items.holds_numbers:
        return items.numbers(dtype)
    return current().upcalls.interpret(_converted_items, [items, dtype], {})


def _converted_items(items: Any, dtype: DType) -> list[Any]:
    return [np.array(item, dtype) for item in items]


@implements("each type")
def each_type(values: Any, action: Callable[[Any], Any]) -> Any:
    """`action(values)`, in one arm for each combination of the members of its unions."""
    unions = unions_in(values)
    if not unions:
        return action(values)
    if lists := [union for union in unions if isinstance(union, RunTimeList)]:

        def convert(zero: Any) -> Any:
            uniform = _in_dtype(lists[0], zero.dtype)
            return each_type(mapped(lambda v: uniform if v is lists[0] else v, values), action)

        return each_type(_stacked_sample(lists[0]), convert)
    if _count(unions) > _MAX_CASES:
        values = type(values)(map(_as_one_array, values))
        if _count(unions := unions_in(values)) > _MAX_CASES:
            if not current().derivatives.order:
                current().refuse("too many of these numbers have a type that depends on the path")
            return each_type(mapped(_promoted_number, values), action)
        return each_type(values, action)

    if isinstance(unions[0], Mixed):
        avoid_complex(unions[0].payloads, promotes=False)

    def arm(member: Any) -> Any:
        if is_number(member) and not isinstance(member, Tracer) and not kinds_of(member)[0].literal:
            # The action was chosen for a traced value, and may not expect a constant.
            member = Scalar(as_operand(member, core.dtype_of(member)), core.is_weak(member))
        # Other unions may have the same tag, and this arm then narrows them too.
        picked = mapped(lambda v: member if v is unions[0] else narrowed(v), values)
        return each_type(picked, action)

    return each_object(as_choice(unions[0]), arm)


@implements("call with each type")
def _call(
    attempt: Callable[..., Any], function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Calls a library function with each type, unless the members would all be treated alike."""
    values = tuple(args), kwargs
    if (items := may_be_empty(values)) is not None:
        return empty_or_not(items, values, lambda each: _call(attempt, function, *each))
    unions, is_native = unions_in(values), core.rule_for(function).implementation
    # An elementwise ufunc handles unions itself, without a branch.
    if not unions or (is_native and isinstance(function, np.ufunc) and not function.signature):
        return attempt(args, kwargs)
    # Most of NumPy cannot tell a float from a float64, so such a union needs no branch.
    dtypes = (leaf.dtype for leaf in leaves_of(values) if isinstance(leaf, Tracer | np.generic))
    is_alike = all(isinstance(u, Mixed) and len(u.payloads) == 1 for u in unions)
    if is_alike and is_native and function is not np.result_type and set(dtypes) <= set(_WIDE):
        return attempt(args, kwargs)
    return each_type(values, lambda each: attempt(*each))


@implements("attribute of a union")
def _attribute(number: Mixed, name: str) -> Any:
    if not any(hasattr(kind.sample, name) for kind in number.kinds):
        getattr(number.kinds[-1].sample, name)  # Raises Python's own AttributeError.
    return each_object(
        as_choice(number),
        lambda n: n.__getattr__(name) if isinstance(n, Tracer) else getattr(n, name),
    )


def _promoted_number(value: Any) -> Any:
    return Scalar(value.read(), value.weak) if isinstance(value, Mixed) else value


def promoted(value: Any) -> Any:
    """The pytree with each union of numbers or arrays converted to the members' common type."""
    has_union = any(isinstance(leaf, Mixed | Choice) for leaf in tree.leaves(value))
    return tree.map_leaves(_promoted, value) if has_union else value


def _promoted(value: Any) -> Any:
    if not isinstance(value := narrowed(value), Choice):
        return _promoted_number(value)
    items = without_dead(value.items)
    if not all(is_number(item) or isinstance(item, Array) for item in items):
        return value
    # A sum of arrays that starts at 0 is an array unless it is empty, so the highest rank counts.
    widest = max(items, key=_rank)
    dtype = core.common_dtype(*(item for item in items if _rank(item) == _rank(widest)))
    avoid_complex(list(map(core.dtype_of, items)), promotes=True)
    if (foreign := core.first_foreign(items)) is not None:
        kind, dtype = foreign.common_type([item for item in items if _rank(item) == _rank(widest)])
    is_array = bool(_rank(widest)) or not any(map(is_number, items))

    def convert(item: Any) -> Any:
        if _rank(item) != _rank(widest):
            found, needed = describe(item), describe(widest)
            message = f"this is {found} on the path taken, where {needed} is needed"
            raise_at_run_time(CompileError(message, current().location))
            raise core.Unreachable
        if foreign is not None:
            return kind.of(as_operand(item, dtype))
        if is_array and item.dtype == dtype:
            return item
        operand = as_operand(item, dtype)
        return Array(core.Storage(operand)) if is_array else core.wrap(operand)

    return each_object(value, convert)


def _rank(value: Any) -> int:
    return len(value.extents) if isinstance(value, Tracer) else 0


@implements("union for Python")
def _for_python(union: Mixed | Choice) -> Any:
    """A `Choice` whose members can all be read. An exported function promotes the union instead."""
    if current().options.exporting and not isinstance(union := _promoted(union), Choice):
        return union
    return as_choice(union).readable()
