"""A number whose type depends on the path taken, as that of `s = 0` does once `s += x[i]` may run.

It has flags that say which *kind* of number it is, and a *payload* for each of their dtypes. A
payload also holds the members that would be promoted to it, already converted. So `s + x[i]` reads
the same float64 payload whether `s` is the int or the float64, and nothing reads the flag.

An operation is traced once for each member, without a branch: equal nodes are shared, results that
differ are selected by the flags, and a check applies only where its member's flag is set.

Whatever does not ask for the members sees the number that NumPy would promote them to.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qiln import ops
from qiln.ir import (
    BOOL,
    FALSE,
    FLOAT64,
    INT64,
    INT64_MAX,
    INT64_MIN,
    TRUE,
    Const,
    DType,
    Failure,
    Node,
    Operand,
    Size,
    Var,
    size_of,
)
from qiln.trace.core import (
    Scalar,
    Tracer,
    Unreachable,
    any_of,
    as_operand,
    as_size,
    current,
    dtype_of,
    integer,
    is_weak,
    native_form,
    supported,
    wrap,
)
from qiln.trace.numbers.conditions import Conditions, assume_value
from qiln.trace.numbers.kinds import PYTHON_INT, Kind, in_order, layout, promotion
from qiln.trace.numbers.member_guards import Guard, any_holds, assumption, holds, negated
from qiln.trace.numbers.signs import avoid_complex

Bounds = tuple[int, int]
"""What a Python int lies between. The int in a union is often a small constant, such as 0."""
UNBOUNDED = INT64_MIN, INT64_MAX


class Member(Scalar):
    """One member of a union, which knows the payloads that hold it."""

    def __init__(self, kind: Kind, payloads: Mapping[DType, Any], bounds: Bounds) -> None:
        own = payloads[kind.dtype]
        content = own.content if isinstance(own, Scalar) else Const(own, kind.dtype)
        super().__init__(content, kind.weak)
        self.payloads, self.bounds = payloads, bounds

    def converted(self, dtype: DType) -> Operand:
        if dtype in self.payloads:
            return as_operand(self.payloads[dtype], dtype)
        return super().converted(dtype)


class Mixed(Scalar):
    """`flags[k]` says that it is of one of the kinds up to `kinds[k]`. The last needs no flag."""

    def __init__(
        self,
        kinds: tuple[Kind, ...],
        flags: Sequence[Operand],
        payloads: Mapping[DType, Any],
        bounds: Bounds,
    ) -> None:
        self._note_birth()
        self.kinds, self.flags, self.payloads, self.bounds = kinds, tuple(flags), payloads, bounds
        self.weak = all(kind.weak for kind in kinds)
        self.dtype = supported(promotion(kinds))
        if not all(self._fits(kind) for kind in kinds if kind.weak and not kind.literal):
            self.dtype = np.result_type(*(kind.dtype for kind in kinds))

    def _fits(self, kind: Kind) -> bool:
        """Whether the promoted dtype can hold a Python number. A `uint8` cannot hold -1."""
        if kind == PYTHON_INT and self.dtype.kind in "iu":
            limits, (low, high) = np.iinfo(self.dtype), self.bounds
            return (
                self.bounds == UNBOUNDED and limits.bits == 64
            ) or limits.min <= low <= high <= limits.max
        value = self.payloads[kind.dtype]
        is_finite = isinstance(value, np.float64) and math.isfinite(value)
        return not (is_finite and abs(float(value)) > float(np.finfo(self.dtype).max))

    @property
    def content(self) -> Operand:  # type: ignore[override]
        return self.read()

    def read(self) -> Operand:
        avoid_complex(self.payloads, promotes=True)
        return self.to_operand(self.dtype)

    def member(self, kind: Kind) -> Any:
        if kind.literal is not None:
            return kind.literal
        held = layout(self.kinds)
        payloads = {dtype: value for dtype, value in self.payloads.items() if kind in held[dtype]}
        return Member(kind, payloads, self.bounds)

    def plain(self, kind: Kind) -> Any:
        """A member on its own, which may be a constant."""
        return assembled((kind,), (), self.payloads, self.bounds)

    def narrowed(self) -> Any:
        conditions = Conditions()
        live = tuple(
            kind
            for k, kind in enumerate(self.kinds)
            if (assumed := assumption({self.flags: k})) and conditions.allow(assumed)
        )
        if len(live) in (0, len(self.kinds)):
            return self
        payloads = {dtype: self.payloads[dtype] for dtype in layout(live)}
        return assembled(live, [flag_of(self, kind) for kind in live[:-1]], payloads, self.bounds)

    def tag(self) -> Size:
        """The position of its kind."""
        return size_of(position_of(self, self.kinds, INT64))

    def _whole(self, dtype: DType) -> Any:
        """The payload of this dtype, if it holds every member."""
        return self.payloads[dtype] if layout(self.kinds).get(dtype) == self.kinds else None

    def to_operand(self, dtype: DType) -> Operand:
        # A payload of 64 bits is zero only where its member is. A narrower int needs a check.
        whole = self._whole(
            self.dtype if dtype == BOOL and self.dtype in (INT64, FLOAT64) else dtype
        )
        if whole is not None and (dtype.kind not in "iu" or dtype == INT64):
            return as_operand(whole, dtype)
        return as_operand(each_case(lambda member: wrap(as_operand(member, dtype)), self), dtype)

    def to_size(self) -> Size:
        if (whole := self._whole(INT64)) is not None:
            return as_size(whole)
        return as_size(each_case(lambda member: integer(as_size(member)), self))

    @property
    def python_type(self) -> type:
        trace = current()
        if not trace.upcalls.has_plugin():
            trace.refuse("the type of this number is known only at run time", needs_value=True)
        return super().python_type

    def concrete(self, purpose: str) -> Any:
        self.require_live()
        flags = (Scalar(flag, weak=True).concrete(purpose) for flag in self.flags)
        member = self.plain(self.kinds[next((k for k, flag in enumerate(flags) if flag), -1)])
        return member.concrete(purpose) if isinstance(member, Tracer) else member

    def for_python(self) -> Any:
        return native_form("union for Python")(self)

    def __index__(self) -> int:
        return int(Scalar(self.to_size(), weak=True).concrete("this use as a Python integer"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a number has no attribute '{name}'")
        self.require_live()
        if current().upcalls.plugin_has_control():
            return super().__getattr__(name)
        if name in ("real", "imag"):
            return each_case(lambda member: getattr(member, name), self)
        return native_form("attribute of a union")(self, name)


def kinds_of(number: Any) -> tuple[Kind, ...]:
    if isinstance(number, Mixed):
        return number.kinds
    if type(number) is int and not INT64_MIN <= number <= INT64_MAX:
        return (Kind(INT64, True, number),)
    return (Kind(dtype_of(number), is_weak(number)),)


def bounds_of(*numbers: Any) -> Bounds:
    """Those of the Python ints that these numbers may be."""
    found = [
        n.bounds if isinstance(n, Mixed | Member) else current().facts.range(as_size(n))
        for n in numbers
        if PYTHON_INT in kinds_of(n)
    ]
    low, high = min(found or [UNBOUNDED])[0], max(high for _, high in found or [UNBOUNDED])
    return max(low, INT64_MIN), min(high, INT64_MAX)


def flag_of(number: Any, kind: Kind) -> Operand:
    """Whether a number is of this kind or an earlier one."""
    count = sum(own.rank <= kind.rank for own in kinds_of(number))
    return (FALSE, *(number.flags if isinstance(number, Mixed) else ()), TRUE)[count]


def position_of(number: Any, kinds: Sequence[Kind], dtype: DType) -> Operand:
    """The position of a number's kind among these."""
    *earlier, last = kinds_of(number)
    tag: Operand = Const(kinds.index(last), dtype)
    for kind in reversed(earlier):
        tag = ops.select(current(), flag_of(number, kind), Const(kinds.index(kind), dtype), tag)
    return tag


def _retyped(number: Any, weak: bool) -> Any:
    """The same bits as Python's number or as NumPy's."""
    content = number.content if isinstance(number, Scalar) else Const(number, dtype_of(number))
    if isinstance(content, Size) and content.constant is None:
        return Scalar(content, weak)
    return wrap(ops.size(current(), content) if isinstance(content, Size) else content, weak)


def _unchecked(number: Any, dtype: DType) -> Any:
    """A number as a payload. One that does not fit wraps, and is checked where it is used."""
    if dtype_of(number) == dtype:
        return _retyped(number, weak=False)
    if isinstance(number, Tracer):
        return wrap(number.converted(dtype))
    with np.errstate(all="ignore"):
        return wrap(ops.convert(current(), Const(number, dtype_of(number)), dtype))


def _selected(cases: Sequence[tuple[Guard, Any]], dtype: DType) -> Any:
    """The payload that gives each case its number."""
    groups: dict[Any, tuple[Any, list[Guard]]] = {}
    for guard, number in reversed(cases):
        value = _unchecked(number, dtype)
        key = as_size(value) if dtype == INT64 else as_operand(value, dtype)
        groups.setdefault(key, (value, []))[1].append(guard)
    (result, others), *rest = groups.values()
    for value, guards in rest:
        operands = as_operand(value, dtype), as_operand(result, dtype)
        result = wrap(ops.select(current(), any_holds(guards, others), *operands))
        others = [*others, *guards]
    return result


def _members(number: Any, guard: Guard) -> Iterator[tuple[Kind, Guard, Any]]:
    if not isinstance(number, Mixed):
        yield kinds_of(number)[0], guard, number
        return
    for k, kind in enumerate(number.kinds):
        if guard.get(number.flags, k) == k:
            yield kind, {**guard, number.flags: k}, number.member(kind)


def payload_of(number: Any, kinds: tuple[Kind, ...], dtype: DType) -> Any:
    """What a number puts in one payload of a union of these kinds. None if that is never read."""
    held = layout(kinds)[dtype]
    cases = [(guard, member) for kind, guard, member in _members(number, {}) if kind in held]
    return _selected(cases, dtype) if cases else None


def assembled(
    kinds: tuple[Kind, ...],
    flags: Sequence[Operand],
    payloads: Mapping[DType, Any],
    bounds: Bounds = UNBOUNDED,
) -> Any:
    """The union, or a plain number if there is only one kind."""
    if len(kinds) > 1:
        return Mixed(kinds, flags, payloads, bounds if PYTHON_INT in kinds else UNBOUNDED)
    if kinds == (PYTHON_INT,) and bounds[0] == bounds[1]:
        return bounds[0]
    return kinds[0].literal or _retyped(payloads[kinds[0].dtype], kinds[0].weak)


def mix(cases: Sequence[tuple[Guard, Any]]) -> Any:
    """The number of the case whose guard holds. Exactly one does."""
    members = [member for guard, number in cases for member in _members(number, guard)]
    kinds = in_order(kind for kind, *_ in members)
    payloads = {
        dtype: _selected([(guard, each) for kind, guard, each in members if kind in held], dtype)
        for dtype, held in layout(kinds).items()
    }
    flags = [
        any_holds(
            [guard for kind, guard, _ in members if kind.rank <= last.rank],
            [guard for kind, guard, _ in members if kind.rank > last.rank],
        )
        for last in kinds[:-1]
    ]
    return assembled(kinds, flags, payloads, bounds_of(*(each for *_, each in members)))


def either(condition: Operand, if_true: Any, if_false: Any) -> Any:
    """`if_true if condition else if_false`, for numbers."""
    if isinstance(condition, Const):
        return if_true if condition.value else if_false
    return mix([({(condition,): 0}, if_true), ({(condition,): 1}, if_false)])


class Case(NamedTuple):
    """One combination of the members of an operation's unions, and what it gives."""

    guard: Guard
    operands: Sequence[Any]
    result: Any = None


def cases_of(values: Sequence[Any]) -> Iterator[Case]:
    """Those that the flags allow."""
    tags = list(dict.fromkeys(value.flags for value in values if isinstance(value, Mixed)))
    for members in itertools.product(*(range(len(flags) + 1) for flags in tags)):
        if assumption(guard := dict(zip(tags, members, strict=True))):
            picked = (
                v.member(v.kinds[guard[v.flags]]) if isinstance(v, Mixed) else v for v in values
            )
            yield Case(guard, list(picked))


def _speculated(action: Callable[..., Any], case: Case) -> Case:
    """Trace scalar code that runs whether or not the guard holds, but raises only if it does.

    The case is left without a result if the code always raises.
    """
    trace, result = current(), None
    with trace.inside() as block, suppress(Unreachable):
        for member in case.operands:
            is_int = isinstance(member, Member) and member.python_type is int
            if is_int and isinstance(atom := member.to_size().atom, Var):
                trace.facts.assume_between(atom, *member.bounds)
        try:
            result = action(*case.operands)
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            ops.check(trace, FALSE, Failure(type(error), None, error.with_traceback(None)))
        if type(result) is Scalar and result.python_type is int:
            # Bounds can be assumed of a variable later on, but not of a polynomial.
            low, high = bounds = bounds_of(result)
            payload = wrap(result.read()) if high - low < 2**32 else result
            result = Member(PYTHON_INT, {INT64: payload}, bounds)
    for node in block.nodes:
        if isinstance(node.op, ops.Check):
            passes = any_of(trace, [node.operands[0], negated(holds(case.guard))])
            trace.add(node.replace(operands=[passes, *node.operands[1:]]))
        elif isinstance(node.op, ops.Checked):
            trace.keep(node.replace(op=ops.Ufunc(node.op.function)))
            ops.branch(trace, holds(case.guard), partial(_check_overflow, node), tuple)
        else:
            trace.keep(node)
    if result is None:
        assume_value(holds(case.guard), False)
    return case._replace(result=result)


def _check_overflow(node: Node) -> Sequence[Operand]:
    current().add(node.replace(results=[Var(node.result.type)]))
    return ()


def each_case(
    action: Callable[..., Any],
    *values: Any,
    share: Callable[[Case, Sequence[Case]], Any] = lambda case, _: case.result,
) -> Any:
    """`action(*values)` for each member of the unions among them. It gives a number or a tuple.

    `share` may give a case's number in terms of the other cases' numbers.
    """
    if not any(isinstance(value, Mixed) for value in values):
        return action(*values)
    cases = [_speculated(action, case) for case in cases_of(values)]
    if not (cases := [case for case in cases if case.result is not None]):
        raise Unreachable
    if isinstance(cases[0].result, tuple):
        parts = range(len(cases[0].result))
        return tuple(mix([(case.guard, case.result[k]) for case in cases]) for k in parts)
    return mix([(case.guard, share(case, cases)) for case in cases])


def by_case(action: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function of numbers take unions."""
    return partial(each_case, action)
