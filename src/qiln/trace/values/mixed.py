"""A number whose type depends on the path taken, as that of `s = 0` does once `s += x[i]` may run.

It has a flag for each *kind* of number that it may be, and a *payload* for each of their dtypes. A
payload also holds the members that would be promoted to it, already converted. So `s + x[i]` reads
the same float64 payload whether `s` is the int or the float64, and nothing reads the flag.

An operation is traced once for each member, without a branch: equal nodes are shared, results that
differ are selected by the flags, and a check applies only where its member's flag is set.

Whatever does not ask for the members sees the number that NumPy would promote them to.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial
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
    CompileError,
    Const,
    DType,
    Failure,
    Node,
    Operand,
    Size,
    Var,
    size_of,
)
from qiln.trace.context import Unreachable, current
from qiln.trace.storage import any_of
from qiln.trace.tracers import (
    FUNCTIONS,
    Scalar,
    Tracer,
    as_operand,
    as_size,
    dtype_of,
    integer,
    is_weak,
    supported,
    wrap,
)
from qiln.trace.values.conditions import Conditions, assume_value
from qiln.trace.values.signs import avoid_complex

_EXACT = (INT64, FLOAT64)
Guard = Callable[[], Operand]
"""Emits the condition of a case. Most are never needed."""


class Kind(NamedTuple):
    """A type of number. A Python int beyond 64 bits has no payload, and is its own `literal`."""

    dtype: DType
    weak: bool
    literal: int | None = None

    @property
    def name(self) -> str:
        return type(self.sample).__name__

    @property
    def sample(self) -> Any:
        one = self.dtype.type(1)
        return one.item() if self.weak else one


def kinds_of(number: Any) -> tuple[Kind, ...]:
    if isinstance(number, Mixed):
        return number.kinds
    if type(number) is int and not INT64_MIN <= number <= INT64_MAX:
        return (Kind(INT64, True, number),)
    return (Kind(dtype_of(number), is_weak(number)),)


def in_order(kinds: Collection[Kind]) -> tuple[Kind, ...]:
    """Python's types come first. Sums start as those, so their flags are only ever cleared."""
    return tuple(sorted(set(kinds), key=lambda k: (not k.weak, k.dtype.num, k.literal or 0)))


@cache
def layout(kinds: tuple[Kind, ...]) -> dict[DType, tuple[Kind, ...]]:
    """The dtypes of the payloads, each with the members that it holds."""
    stored = [kind for kind in kinds if kind.literal is None]

    def holds(owner: Kind, kind: Kind) -> bool:
        if kind.dtype == owner.dtype:
            return True
        promotes = np.result_type(owner.sample, kind.sample) == owner.dtype
        return promotes and (kind.weak or not owner.weak)

    return {
        dtype: tuple(k for k in stored if any(holds(o, k) for o in stored if o.dtype == dtype))
        for dtype in dict.fromkeys(kind.dtype for kind in stored)
    }


def _retyped(number: Any, weak: bool) -> Any:
    """The same bits as Python's number or as NumPy's."""
    content = number.content if isinstance(number, Scalar) else Const(number, dtype_of(number))
    if isinstance(content, Size) and content.constant is None:
        return Scalar(content, weak)
    return wrap(ops.size(current(), content) if isinstance(content, Size) else content, weak)


class _Member(Scalar):
    """One member of a union, which knows the payloads that hold it."""

    def __init__(self, kind: Kind, payloads: Mapping[DType, Any]) -> None:
        own = payloads[kind.dtype]
        super().__init__(
            own.content if isinstance(own, Scalar) else Const(own, kind.dtype), kind.weak
        )
        self.payloads = payloads

    def converted(self, dtype: DType) -> Operand:
        if dtype in self.payloads:
            return as_operand(self.payloads[dtype], dtype)
        return super().converted(dtype)


class Mixed(Scalar):
    """At most one of `flags` is set. The last kind has none: it is what remains."""

    def __init__(
        self, kinds: tuple[Kind, ...], flags: Sequence[Operand], payloads: Mapping[DType, Any]
    ) -> None:
        self._note_birth()
        self.kinds, self.flags, self.payloads = kinds, tuple(flags), payloads
        self.weak = all(kind.weak for kind in kinds)
        self.dtype = supported(np.result_type(*(kind.sample for kind in kinds)))
        if not all(self._fits(kind) for kind in kinds if kind.weak):
            self.dtype = np.result_type(*(kind.dtype for kind in kinds))

    def _fits(self, kind: Kind) -> bool:
        """Whether the promoted dtype can hold a Python number. A `uint8` cannot hold -1."""
        if kind.literal is not None or self.dtype in (kind.dtype, BOOL) or kind.dtype.kind in "bc":
            return True
        value = self.payloads[kind.dtype]
        if self.dtype.kind in "iu":
            low, high = current().facts.range(as_size(value))
            limits = np.iinfo(self.dtype)
            return (self.dtype.itemsize == 8 and isinstance(value, Tracer)) or (
                limits.min <= low and high <= limits.max
            )
        is_large = not isinstance(value, Tracer) and math.isfinite(value)
        return not (is_large and abs(float(value)) > float(np.finfo(self.dtype).max))

    @property
    def content(self) -> Operand:  # type: ignore[override]
        return self.read()

    def read(self) -> Operand:
        avoid_complex(self.payloads, promotes=True)
        return self.to_operand(self.dtype)

    def flag(self, kind: Kind) -> Operand:
        if kind not in self.kinds:
            return FALSE
        if kind != self.kinds[-1]:
            return self.flags[self.kinds.index(kind)]
        return _negated(any_of(current(), self.flags))

    def assumption(self, kind: Kind) -> dict[Operand, bool]:
        """The flags' values where it is of this kind."""
        return {flag: each == kind for flag, each in zip(self.flags, self.kinds, strict=False)}

    def member(self, kind: Kind) -> Any:
        if kind.literal is not None:
            return kind.literal
        held = layout(self.kinds)
        return _Member(kind, {d: value for d, value in self.payloads.items() if kind in held[d]})

    def plain(self, kind: Kind) -> Any:
        """A member on its own, which may be a constant."""
        return assembled((kind,), (), self.payloads)

    def narrowed(self) -> Any:
        conditions = Conditions()
        live = tuple(kind for kind in self.kinds if conditions.allow(self.assumption(kind)))
        if len(live) in (0, len(self.kinds)):
            return self
        payloads = {dtype: self.payloads[dtype] for dtype in layout(live)}
        return assembled(live, [self.flag(kind) for kind in live[:-1]], payloads)

    def tag(self) -> Size:
        """The position of its kind."""
        trace, tag = current(), Const(len(self.flags), INT64)
        for k, flag in enumerate(self.flags):
            tag = ops.select(trace, flag, Const(k, INT64), tag)  # type: ignore[assignment]
        return size_of(tag)

    def _whole(self, dtype: DType) -> Any:
        """The payload of this dtype, if it holds every member."""
        return self.payloads[dtype] if layout(self.kinds).get(dtype) == self.kinds else None

    def to_operand(self, dtype: DType) -> Operand:
        # A payload of 64 bits is zero only where its member is. A narrower int needs a check.
        whole = self._whole(self.dtype if dtype == BOOL and self.dtype in _EXACT else dtype)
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
        if trace.guest is None:
            trace.refuse("the type of this number is known only at run time")
        return super().python_type

    def concrete(self, purpose: str) -> Any:
        self.require_live()
        flags = (Scalar(flag, weak=True).concrete(purpose) for flag in self.flags)
        kind = next((k for k, flag in zip(self.kinds, flags, strict=False) if flag), self.kinds[-1])
        member = self.plain(kind)
        return member.concrete(purpose) if isinstance(member, Tracer) else member

    def for_python(self) -> Any:
        return FUNCTIONS["union for Python"](self)

    def __index__(self) -> int:
        return int(Scalar(self.to_size(), weak=True).concrete("this use as a Python integer"))

    def __getattr__(self, name: str) -> Any:
        guest = current().guest
        if name.startswith("__") or (guest is not None and guest.has_control):
            return super().__getattr__(name)
        if name in ("real", "imag"):
            return each_case(lambda member: getattr(member, name), self)
        return FUNCTIONS["attribute of a union"](self, name)


def _negated(flag: Operand) -> Operand:
    if isinstance(flag, Const):
        return FALSE if flag.value else TRUE
    return ops.ufunc(current(), "invert", flag)


def _both(*guards: Guard) -> Operand:
    first, *others = dict.fromkeys(guard() for guard in guards)
    for other in others:
        first = other if first == TRUE else ops.ufunc(current(), "bitwise_and", first, other)
    return first


def _unchecked(number: Any, dtype: DType) -> Any:
    """A number as a payload. One that does not fit wraps, and is checked where it is used."""
    if dtype_of(number) == dtype:
        return _retyped(number, weak=False)
    if isinstance(number, Tracer):
        return wrap(number.converted(dtype))
    with np.errstate(all="ignore"):
        return wrap(ops.convert(current(), Const(number, dtype_of(number)), dtype))


def _selected(cases: Sequence[tuple[Guard, Any]], dtype: DType) -> Any:
    """The payload that gives each case its number. The last case needs no condition."""
    trace, values = current(), [_unchecked(number, dtype) for _, number in cases]
    keys = [as_size(value) if dtype == INT64 else as_operand(value, dtype) for value in values]
    result = values[-1]
    for (guard, _), value, key in zip(cases, values, keys, strict=True):
        if key != keys[-1]:
            result = wrap(
                ops.select(trace, guard(), as_operand(value, dtype), as_operand(result, dtype))
            )
    return result


def _members(number: Any) -> Iterator[tuple[Kind, Guard, Any]]:
    for kind in kinds_of(number):
        if isinstance(number, Mixed):
            yield kind, partial(number.flag, kind), number.member(kind)
        else:
            yield kind, lambda: TRUE, number


def flag_of(number: Any, kind: Kind) -> Operand:
    if isinstance(number, Mixed):
        return number.flag(kind)
    return TRUE if kinds_of(number) == (kind,) else FALSE


def payload_of(number: Any, kinds: tuple[Kind, ...], dtype: DType) -> Any:
    """What a number puts in one payload of a union of these kinds. None if that is never read."""
    held = layout(kinds)[dtype]
    cases = [(guard, member) for kind, guard, member in _members(number) if kind in held]
    return _selected(cases, dtype) if cases else None


def assembled(
    kinds: tuple[Kind, ...], flags: Sequence[Operand], payloads: Mapping[DType, Any]
) -> Any:
    """The union, or a plain number if there is only one kind."""
    if len(kinds) > 1:
        return Mixed(kinds, flags, payloads)
    return kinds[0].literal or _retyped(payloads[kinds[0].dtype], kinds[0].weak)


def mix(cases: Sequence[tuple[Guard, Any]]) -> Any:
    """The number of the case whose condition holds. Exactly one does."""
    members = [
        (kind, partial(_both, guard, inner) if isinstance(number, Mixed) else guard, member)
        for guard, number in cases
        for kind, inner, member in _members(number)
    ]
    kinds = in_order([kind for kind, *_ in members])
    payloads = {
        dtype: _selected(
            [(guard, member) for kind, guard, member in members if kind in held], dtype
        )
        for dtype, held in layout(kinds).items()
    }
    flags = [
        any_of(current(), [guard() for each, guard, _ in members if each == kind])
        for kind in kinds[:-1]
    ]
    return assembled(kinds, flags, payloads)


def either(condition: Operand, if_true: Any, if_false: Any) -> Any:
    """`if_true if condition else if_false`, for numbers."""
    if isinstance(condition, Const):
        return if_true if condition.value else if_false
    return mix([(lambda: condition, if_true), (partial(_negated, condition), if_false)])


def cases_of(values: Sequence[Any]) -> Iterator[tuple[Guard, list[Any]]]:
    """Each combination of members that the flags allow, with its condition."""
    unions = list({id(value): value for value in values if isinstance(value, Mixed)}.values())
    for kinds in itertools.product(*(union.kinds for union in unions)):
        pairs = list(zip(unions, kinds, strict=True))
        assumed = {item for union, kind in pairs for item in union.assumption(kind).items()}
        if len(dict(assumed)) == len(assumed):
            members = {id(union): union.member(kind) for union, kind in pairs}
            guard = partial(_both, *(partial(union.flag, kind) for union, kind in pairs))
            yield guard, [members.get(id(value), value) for value in values]


def speculate(guard: Guard, action: Callable[[], Any]) -> Any:
    """Trace scalar code that runs whether or not the guard holds, but raises only if it does.

    Gives None if the code always raises.
    """
    trace, result = current(), None
    with trace.inside() as block:
        try:
            result = action()
        except (CompileError, RecursionError):
            raise
        except Unreachable:
            pass
        except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
            ops.check(trace, FALSE, Failure(type(error), None, error.with_traceback(None)))
    for node in block.nodes:
        if isinstance(node.op, ops.Check):
            passes = any_of(trace, [node.operands[0], _negated(guard())])
            trace.add(node.replace(operands=[passes, *node.operands[1:]]))
        elif isinstance(node.op, ops.Checked):
            trace.keep(node.replace(op=ops.Ufunc(node.op.function)))
            ops.branch(trace, guard(), partial(_check_overflow, node), tuple)
        else:
            trace.keep(node)
    if result is None:
        assume_value(guard(), False)
    return result


def _check_overflow(node: Node) -> Sequence[Operand]:
    current().add(node.replace(results=[Var(node.result.type)]))
    return ()


def each_case(action: Callable[..., Any], *values: Any, same_bits: bool = False) -> Any:
    """`action(*values)` for each member of the unions among them. It gives a number or a tuple.

    With `same_bits`, Python's result is NumPy's if the dtypes agree and Python does not raise.
    """
    if not any(isinstance(value, Mixed) for value in values):
        return action(*values)
    done = [
        (guard, tuple(map(dtype_of, members)) if same_bits else None, result)
        for guard, members in cases_of(values)
        if (result := speculate(guard, partial(action, *members))) is not None
    ]
    if not done:
        raise Unreachable
    if isinstance(done[0][-1], tuple):
        parts = range(len(done[0][-1]))
        return tuple(mix([(guard, result[k]) for guard, _, result in done]) for k in parts)
    numpys = {key: r for _, key, r in done if key and isinstance(r, Scalar) and not r.weak}

    def shared(key: Any, result: Any) -> Any:
        other = numpys.get(key)
        if other is None or isinstance(result, Mixed) or dtype_of(result) != other.dtype:
            return result
        return Scalar(other.content, is_weak(result))

    return mix([(guard, shared(key, result)) for guard, key, result in done])


def by_case(action: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function of numbers take unions."""
    return partial(each_case, action)
