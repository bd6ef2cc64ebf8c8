"""Unions of numbers: a number whose type depends on the path taken.

A `Mixed` has boolean *flags* that say which `Kind` of number it is, and one *payload* for each of
their dtypes. The invariant is that each payload has the number's value, converted, whenever the
current member is one that `layout` assigns to that payload. Otherwise the payload is garbage.

After `s = 0`, the loop `for v in x: s += v` makes `s` an int or a float64. The float64 payload
holds both members, so the addition reads no flag and the loop is still a plain reduction:

    %s: f64, %s_is_int: bool = for [%x_0] f64(0.0), bool(True)
      (%i: i64, %s.1: f64, %s_is_int.1: bool) {
        %0: f64 = view %x[%i]
        %1: f64 = add %s.1, %0
        yield %1, bool(False)
      }

`each_case` traces an operation once for each member, without a branch. Equal nodes are shared,
results that differ are selected by the flags, and a check fails only where its member is current.
Code that does not ask for the members reads the number that NumPy would promote them to.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qiln import ir, ops
from qiln.ir import FALSE, INT64, INT64_MAX, INT64_MIN, Const, DType, Operand, Size, Var
from qiln.trace import core
from qiln.trace.core import Scalar, Tracer, as_operand, as_size, current, dtype_of, wrap
from qiln.trace.numbers.conditions import (
    Conditions,
    Guard,
    any_holds,
    assume_value,
    assumption,
    holds,
)
from qiln.trace.numbers.kinds import PYTHON_INT, Kind, in_order, layout, promotion
from qiln.trace.numbers.predicates import negation, raise_at_run_time
from qiln.trace.numbers.signs import avoid_complex

Bounds = tuple[int, int]
"""The least and greatest value of a union's Python int, which is often a constant such as 0."""
UNBOUNDED = INT64_MIN, INT64_MAX


class UnionMember(Scalar):
    """One member of a union. Converting it reads a payload that holds it, and emits nothing."""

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
    """A union of numbers. `flags[k]` is true if its kind is `kinds[k]` or an earlier one.

    The last kind needs no flag. `dtype` is what the members promote to.
    """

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
        self.dtype = core.supported(promotion(kinds))
        if not all(self._fits(kind) for kind in kinds if kind.weak and not kind.literal):
            self.dtype = np.result_type(*(kind.dtype for kind in kinds))

    def _fits(self, kind: Kind) -> bool:
        """Whether the promoted dtype can hold a Python number. A `uint8` cannot hold -1."""
        if kind == PYTHON_INT and self.dtype.kind in "iu":
            limits, (low, high) = np.iinfo(self.dtype), self.bounds
            is_word = self.bounds == UNBOUNDED and limits.bits == 64
            return is_word or limits.min <= low <= high <= limits.max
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
        return UnionMember(kind, payloads, self.bounds)

    def plain(self, kind: Kind) -> Any:
        """One member as an ordinary number, which may be a constant."""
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
        """The position of its current kind in `kinds`."""
        return ir.size_of(position_of(self, self.kinds, INT64))

    def _common_payload(self, dtype: DType) -> Any:
        """The payload of this dtype, if it holds every member."""
        return self.payloads[dtype] if layout(self.kinds).get(dtype) == self.kinds else None

    def to_operand(self, dtype: DType) -> Operand:
        # A payload of 64 bits is zero only if the member is, so it can serve for a truth test.
        is_truth = dtype == ir.BOOL and self.dtype in (INT64, ir.FLOAT64)
        whole = self._common_payload(self.dtype if is_truth else dtype)
        # A payload of any other integer dtype may have wrapped, so each member is checked.
        if whole is not None and (dtype.kind not in "iu" or dtype == INT64):
            return as_operand(whole, dtype)
        return as_operand(each_case(lambda member: wrap(as_operand(member, dtype)), self), dtype)

    def to_size(self) -> Size:
        if (whole := self._common_payload(INT64)) is not None:
            return as_size(whole)
        return as_size(each_case(lambda member: core.integer(as_size(member)), self))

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
        return core.native_form("union for Python")(self)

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
        return core.native_form("attribute of a union")(self, name)


def kinds_of(number: Any) -> tuple[Kind, ...]:
    if isinstance(number, Mixed):
        return number.kinds
    if type(number) is int and not INT64_MIN <= number <= INT64_MAX:
        return (Kind(INT64, True, number),)
    return (Kind(dtype_of(number), core.is_weak(number)),)


def bounds_of(*numbers: Any) -> Bounds:
    """Bounds that cover every Python int that one of these numbers may be."""
    found = [
        n.bounds if isinstance(n, Mixed | UnionMember) else current().facts.range(as_size(n))
        for n in numbers
        if PYTHON_INT in kinds_of(n)
    ]
    lows, highs = zip(*found or [UNBOUNDED], strict=True)
    return max(min(lows), INT64_MIN), min(max(highs), INT64_MAX)


def flag_of(number: Any, kind: Kind) -> Operand:
    """Whether a number is of this kind or an earlier one. It need not have that kind."""
    flags = number.flags if isinstance(number, Mixed) else ()
    count = sum(own.rank <= kind.rank for own in kinds_of(number))
    return (FALSE, *flags, ir.TRUE)[count]


def position_of(number: Any, kinds: Sequence[Kind], dtype: DType) -> Operand:
    """The position of a number's current kind in `kinds`, as a run-time integer."""
    *earlier, last = kinds_of(number)
    tag: Operand = Const(kinds.index(last), dtype)
    for kind in reversed(earlier):
        tag = ops.select(current(), flag_of(number, kind), Const(kinds.index(kind), dtype), tag)
    return tag


def _with_weakness(number: Any, weak: bool) -> Any:
    """The same value as Python's number if `weak`, or else as NumPy's."""
    content = number.content if isinstance(number, Scalar) else Const(number, dtype_of(number))
    if isinstance(content, Size) and content.constant is None:
        return Scalar(content, weak)
    return wrap(ops.size(current(), content) if isinstance(content, Size) else content, weak)


def _as_payload(number: Any, dtype: DType) -> Any:
    """Converts without a check. An int that does not fit wraps, and is checked where it is used."""
    if dtype_of(number) == dtype:
        return _with_weakness(number, weak=False)
    if isinstance(number, Tracer):
        return wrap(number.converted(dtype))
    with np.errstate(all="ignore"):
        return wrap(ops.convert(current(), Const(number, dtype_of(number)), dtype))


def _select_payload(cases: Sequence[tuple[Guard, Any]], dtype: DType) -> Any:
    """The payload whose value is the number of the case that holds."""
    # Cases with the same SSA value form one group. With a single group there is no select.
    groups: dict[Any, tuple[Any, list[Guard]]] = {}
    for guard, number in reversed(cases):
        value = _as_payload(number, dtype)
        key = as_size(value) if dtype == INT64 else as_operand(value, dtype)
        groups.setdefault(key, (value, []))[1].append(guard)
    (result, others), *rest = groups.values()
    for value, guards in rest:
        operands = as_operand(value, dtype), as_operand(result, dtype)
        result = wrap(ops.select(current(), any_holds(guards, others), *operands))
        others = [*others, *guards]
    return result


def _members(number: Any, guard: Guard) -> Iterator[tuple[Kind, Guard, Any]]:
    """Each member that the number may hold under the guard, with the guard for that member."""
    if not isinstance(number, Mixed):
        yield kinds_of(number)[0], guard, number
        return
    for k, kind in enumerate(number.kinds):
        if guard.get(number.flags, k) == k:
            yield kind, {**guard, number.flags: k}, number.member(kind)


def payload_of(number: Any, kinds: tuple[Kind, ...], dtype: DType) -> Any:
    """A number's value for one payload of a union of `kinds`, or None if that would be garbage."""
    held = layout(kinds)[dtype]
    cases = [(guard, member) for kind, guard, member in _members(number, {}) if kind in held]
    return _select_payload(cases, dtype) if cases else None


def assembled(
    kinds: tuple[Kind, ...],
    flags: Sequence[Operand],
    payloads: Mapping[DType, Any],
    bounds: Bounds = UNBOUNDED,
) -> Any:
    """The union with these parts, or a plain number if there is only one kind."""
    if len(kinds) > 1:
        return Mixed(kinds, flags, payloads, bounds if PYTHON_INT in kinds else UNBOUNDED)
    if kinds == (PYTHON_INT,) and bounds[0] == bounds[1]:
        return bounds[0]
    return kinds[0].literal or _with_weakness(payloads[kinds[0].dtype], kinds[0].weak)


def mix(cases: Sequence[tuple[Guard, Any]]) -> Any:
    """The union of the cases' numbers. Exactly one case's guard holds at run time."""
    members = [member for guard, number in cases for member in _members(number, guard)]
    kinds = in_order(kind for kind, *_ in members)
    payloads = {
        dtype: _select_payload(
            [(guard, each) for kind, guard, each in members if kind in held], dtype
        )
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
    """One combination of members for the unions among an operation's operands, and its result."""

    guard: Guard
    operands: Sequence[Any]
    result: Any = None


def cases_of(values: Sequence[Any]) -> Iterator[Case]:
    """The combinations of members, without those in which one flag would need two values."""
    tags = list(dict.fromkeys(value.flags for value in values if isinstance(value, Mixed)))
    for members in itertools.product(*(range(len(flags) + 1) for flags in tags)):
        if assumption(guard := dict(zip(tags, members, strict=True))):
            picked = (
                v.member(v.kinds[guard[v.flags]]) if isinstance(v, Mixed) else v for v in values
            )
            yield Case(guard, list(picked))


def _speculate(action: Callable[..., Any], case: Case) -> Case:
    """Trace scalar code that runs whether or not the guard holds, but raises only if it does.

    The case is left without a result if the code always raises.
    """
    trace, result = current(), None
    with trace.inside() as block, suppress(core.Unreachable):
        # The bounds of an int member often prove that its arithmetic cannot overflow.
        for member in case.operands:
            is_int = isinstance(member, UnionMember) and member.python_type is int
            if is_int and isinstance(atom := member.to_size().atom, Var):
                trace.facts.assume_between(atom, *member.bounds)
        try:
            result = action(*case.operands)
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            raise_at_run_time(error)
        if type(result) is Scalar and result.python_type is int:
            # Bounds can be assumed of a variable later on, but not of a polynomial.
            low, high = bounds = bounds_of(result)
            payload = wrap(result.read()) if high - low < 2**32 else result
            result = UnionMember(PYTHON_INT, {INT64: payload}, bounds)
    # Move the nodes into the enclosing block, and make those that can fail depend on the guard.
    for node in block.nodes:
        if isinstance(node.op, ops.Check):
            passes = core.any_of(trace, [node.operands[0], negation(holds(case.guard))])
            trace.add(node.replace(operands=[passes, *node.operands[1:]]))
        elif isinstance(node.op, ops.Checked):
            trace.keep(node.replace(op=ops.Ufunc(node.op.function)))
            ops.branch(trace, holds(case.guard), partial(_check_overflow, node), tuple)
        else:
            trace.keep(node)
    if result is None:
        # This case always raises, so the code that follows may rule it out.
        assume_value(holds(case.guard), False)
    return case._replace(result=result)


def _check_overflow(node: ir.Node) -> Sequence[Operand]:
    current().add(node.replace(results=[Var(node.result.type)]))
    return ()


def each_case(
    action: Callable[..., Any],
    *values: Any,
    share: Callable[[Case, Sequence[Case]], Any] = lambda case, _: case.result,
) -> Any:
    """`action(*values)`, traced for each combination of members and mixed into a union again.

    The action gives a number or a tuple of numbers, and has no effects but errors. `share` may
    express a case's number through those of the other cases, as `common_cases.py` does.
    """
    if not any(isinstance(value, Mixed) for value in values):
        return action(*values)
    cases = [_speculate(action, case) for case in cases_of(values)]
    if not (cases := [case for case in cases if case.result is not None]):
        raise core.Unreachable
    if isinstance(cases[0].result, tuple):
        parts = range(len(cases[0].result))
        return tuple(mix([(case.guard, case.result[k]) for case in cases]) for k in parts)
    return mix([(case.guard, share(case, cases)) for case in cases])


def by_case(action: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function of numbers so that it also takes unions."""
    return partial(each_case, action)
