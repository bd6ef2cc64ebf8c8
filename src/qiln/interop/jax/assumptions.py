"""Finds the least that JAX must know about sizes and integers in order to trace a call.

At first each size is a symbol of its own, and each integer is a value. Most calls trace that way.
For one that fails, more is assumed until it traces, and then all that it can do without is dropped:

    jnp.ones(n)              the integer `n` is a size
    jnp.max(x)               the size of `x` is at least 1
    jnp.dot(x, y)            the two sizes are equal
    jnp.sum(x, axis=k)       `k` has the value that it has in this call

What is left is guarded, so that a call which breaks it compiles again. A size that no guard can
reach, as in a captured program, is checked at run time instead.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from qiln.interop.jax.core import KeyArray, Symbols, abstract
from qiln.ir import INT64_MAX, CompileError, Failure, Size
from qiln.numpy.base import require_equal
from qiln.trace.core import Provenance, Retrace, Source, Tracer, current, integer
from qiln.trace.numbers import compare_sizes, require
from qiln.trace.outside import Outside

T = TypeVar("T")
_MOST_REFINEMENTS = 24
"""How many traces may be spent on dropping assumptions. One too many can only cost a compile."""
_ANY_SIZE = 7
"""Stands in for the present value of a size that depends on data."""


class Kind(enum.IntEnum):
    """From the weakest to the strongest."""

    IS_SIZE = 0
    AT_LEAST = 1
    EQUALS_OTHERS = 2
    """It equals each other size that is assumed so with the same number."""
    HAS_VALUE = 3


class Assumption(NamedTuple):
    kind: Kind
    size: Size
    number: int = 0


class Attempt(NamedTuple):
    """What JAX gets for each traced value: a type, or for an integer perhaps a dimension."""

    symbols: Symbols
    inputs: list[Any]


def is_integer(value: Tracer) -> bool:
    return not value.extents and value.dtype.kind in "iu" and not isinstance(value, KeyArray)


def _reaches(size: Size, axis: int | None, least: int, value: Any) -> bool:
    number = int(value) if axis is None else value.shape[axis]
    return bool(size.evaluate(lambda _: number) >= least)


def _input_behind(size: Size) -> tuple[Source, int | None] | None:
    """The integer, or the array and its axis, from which alone the size is computed."""
    trace = current()
    if len(size.leaves) != 1 or trace.options.standalone:
        return None
    (leaf,) = size.leaves
    for parameter in trace[Outside].parameters:
        if parameter.var is leaf:
            return parameter.source, None
        shape = parameter.var.shape[:: -1 if parameter.transposed else 1]
        if Size.of(leaf) in shape:
            return parameter.source, shape.index(Size.of(leaf))
    return None


class Search:
    """The search for one call, whose traced values these are."""

    def __init__(self, name: str, values: Sequence[Tracer]) -> None:
        self.trace, self.name, self.values = current(), name, values
        self.shapes = [tuple(map(self.trace.facts.canonical, value.extents)) for value in values]
        self.integers: dict[int, Size] = {}
        """The integers by position, once it has turned out that some may have to be sizes."""
        self.constants = {n.constant for shape in self.shapes for n in shape} - {None, 1}

    def attempt(self, assumed: Sequence[Assumption]) -> Attempt:
        symbols, facts = Symbols(), self.trace.facts
        least: dict[Size, int] = {}
        same: dict[Size, Size] = {}
        firsts: dict[int, Size] = {}
        for kind, size, number in sorted(assumed, key=lambda each: (each.kind, each.number)):
            if kind <= Kind.AT_LEAST:
                least[size] = number
            else:
                is_known = kind == Kind.HAS_VALUE
                same[size] = Size.of(number) if is_known else firsts.setdefault(number, size)

        def dimension(size: Size) -> Any:
            size = same.get(size, size)
            return symbols.dimension(size, max(least.get(size, 0), min(facts.range(size)[0], 2)))

        inputs, sizes = [], {each.size for each in assumed if each.kind != Kind.AT_LEAST}
        for k, (value, shape) in enumerate(zip(self.values, self.shapes, strict=True)):
            if self.integers.get(k) in sizes:
                size = self.integers[k]
                inputs.append(dimension(size))
                symbols.has_integers |= all(size not in each for each in self.shapes)
            else:
                inputs.append(abstract(value, tuple(map(dimension, shape))))
        return Attempt(symbols, inputs)

    def _stages(self) -> Iterator[list[Assumption]]:
        """Ever stronger assumptions. Each holds for the call that is being compiled."""
        facts, numbers = self.trace.facts, self.trace[Outside].numbers()
        for k, value in enumerate(self.values):
            if is_integer(value):
                self.integers[k] = facts.canonical(value.to_size())
        sizes = [*(n for shape in self.shapes for n in shape), *self.integers.values()]
        now = {
            n: int(n.evaluate(numbers.get)) if n.leaves <= numbers.keys() else None for n in sizes
        }
        assumed = [
            Assumption(Kind.HAS_VALUE, n, n.constant)
            for n in self.integers.values()
            if n.constant is not None
        ]
        now = {n: number for n, number in now.items() if n.constant is None}
        usable = {n: number for n, number in now.items() if number is None or number >= 0}
        assumed += [Assumption(Kind.IS_SIZE, n) for n in usable if n in self.integers.values()]
        yield assumed
        assumed += [Assumption(Kind.AT_LEAST, n, 1) for n in usable if usable[n] != 0]
        yield assumed
        # A size that depends on data is tried as each of the others.
        guesses = sorted(
            {*filter(None, usable.values()), *filter(None, self.constants)} or {_ANY_SIZE}
        )
        guesses = guesses if None in now.values() else guesses[:1]

        def guessing(kind: Kind, sizes: dict[Size, int | None], guess: int) -> list[Assumption]:
            return [Assumption(kind, n, guess if k is None else k) for n, k in sizes.items()]

        for guess in guesses:
            yield assumed + guessing(Kind.EQUALS_OTHERS, usable, guess)
        assumed += [
            Assumption(Kind.AT_LEAST, n, k) for n, k in usable.items() if k and _input_behind(n)
        ]
        for guess in guesses:
            ties = guessing(Kind.EQUALS_OTHERS, usable, guess)
            yield assumed + ties
            yield assumed + ties + guessing(Kind.HAS_VALUE, now, guess)

    def run(self, trace: Callable[[Attempt], T | Exception]) -> tuple[Attempt, T | Exception]:
        """Gives the attempt that has succeeded, with its assumptions in force, or else the last."""

        def outcome(assumed: Sequence[Assumption]) -> tuple[Attempt, T | Exception]:
            return (attempt := self.attempt(assumed)), trace(attempt)

        if not isinstance((found := outcome([]))[1], Exception):
            return found
        for assumed in self._stages():
            if not isinstance((found := outcome(assumed))[1], Exception):
                break
        else:
            return found
        # The strongest go first: all of a kind at once, and then one by one.
        for kind in reversed(Kind):
            group = sorted((a for a in assumed if a.kind == kind), key=lambda a: -a.number)
            for dropped in [group, *([each] for each in group[:_MOST_REFINEMENTS])]:
                fewer = [each for each in assumed if each not in dropped]
                if fewer != assumed and not isinstance((result := outcome(fewer))[1], Exception):
                    assumed, found = fewer, result
        self._enforce(assumed)
        return found

    def _enforce(self, assumed: Sequence[Assumption]) -> None:
        groups: dict[int, list[Size]] = {}
        for kind, size, number in assumed:
            if kind == Kind.EQUALS_OTHERS:
                groups.setdefault(number, []).append(size)
        has_tied = [self.trace[Outside].tie(group) for group in groups.values()]
        for kind, size, number in assumed:
            if kind == Kind.HAS_VALUE:
                self._fix(size, number)
        if any(has_tied):
            raise Retrace
        for first, *others in groups.values():
            for size in others:
                self._require_equal(first, size)
        for kind, size, number in assumed:
            is_extent = kind != Kind.AT_LEAST and any(size in shape for shape in self.shapes)
            if kind != Kind.HAS_VALUE and not is_extent:
                self._bound(size, number if kind == Kind.AT_LEAST else 0)

    def _require_equal(self, a: Size, b: Size) -> None:
        failure = Failure(TypeError, f"{self.name} got incompatible sizes, {{0}} and {{1}}")
        require_equal([(a, b)], failure, [a, b])

    def _fix(self, size: Size, number: int) -> None:
        if size.constant is None:
            try:
                integer(size).concrete(self.name)
            except CompileError:
                if number not in self.constants:
                    raise
            self._require_equal(size, Size.of(number))

    def _bound(self, size: Size, least: int) -> None:
        trace = self.trace
        if trace.facts.nonnegative(size - least):
            return
        scopes = [trace.scope]
        if (found := _input_behind(size)) is not None:
            if (size, least) not in trace[Outside].bounded:
                trace[Outside].bounded.add((size, least))
                trace[Outside].guard(found[0], partial(_reaches, size, found[1], least))
            scopes = list(trace.scope.chain())
        else:
            message = f"{self.name} needs a size of at least {least} here, and got {{0}}"
            require(
                compare_sizes("less_equal", Size.of(least), size),
                Failure(ValueError, message),
                sizes=[size],
            )
        if size.atom in size.leaves:
            for scope in scopes:
                scope.block.facts.assume_between(size.atom, least, INT64_MAX)


def is_constant(value: Tracer) -> bool:
    return current()[Provenance].is_constant(value.read())
