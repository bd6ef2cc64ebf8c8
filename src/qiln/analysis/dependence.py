"""Finds out whether the iterations of a bufferized loop can run in any order, and at once.

Each carry must be a reduction, or an array that is written in place (`carry_chains.py`). No
iteration may touch an element that another one writes. What depends on sizes is left as a test for
run time: the loop `for i in range(n): x[i + k] = f(x[i])` is independent if `k >= n`.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from qiln import ops
from qiln.analysis.carry_chains import Access, Reduction, follow_array, scalar_reductions
from qiln.analysis.obstacles import Dependent, Obstacle
from qiln.analysis.private_arrays import as_private
from qiln.analysis.ranges import Affine, LoopRanges, Span, may_be_nonnegative
from qiln.ir import ZERO, Atom, Effect, Node, Region, Size, is_object

_MAX_TESTS, _MAX_PAIRS = 16, 400

Proof = frozenset[Size]
"""A condition for run time, which holds if none of the sizes is negative."""
_CERTAIN: Proof = frozenset()


class Plan(NamedTuple):
    """The loop is independent if `signs` holds, and so does one proof from each of `choices`."""

    reductions: dict[int, Reduction]
    """By the position of the carry. An array is among them if each thread needs a copy of it."""
    signs: Proof
    choices: set[frozenset[Proof]]


def is_declared_parallel(node: Node) -> bool:
    """Whether it is a `prange` loop. The user's promise covers only the user's own writes."""
    return isinstance(node.op, ops.Loop) and node.op.independent


def plan_loop(loop: Node, op: ops.Loop, private: Container[int] = ()) -> Plan:
    """Raises `Dependent` if the iterations must keep their order.

    The arrays at the `private` positions may be copied for each thread, if they must be.
    """
    body = loop.body
    if obstacle := Obstacle.EARLY_EXIT if op.conditional else _effect_obstacle(body):
        raise Dependent(obstacle)
    carries, windows = list(enumerate(op.boundary(loop).params)), dict[Atom, Size]()
    reductions = scalar_reductions(body, {k: carry for k, carry in carries if not carry.shape})
    signs = _CERTAIN.union(*(how.signs for how in reductions.values()))
    followed = [(k, carry) for k, carry in carries if carry.shape and not op.blocks]
    arrays = {k: follow_array(body, carry, k, windows) for k, carry in followed}
    if not arrays:
        return Plan(reductions, signs, set())

    ranges, choices = LoopRanges(loop, windows), set[frozenset[Proof]]()
    for k, chain in arrays.items():
        try:
            separations = list(_separations(list(chain.accesses), ranges, op.independent))
        except Dependent:
            if k not in private or (how := as_private(body, chain, ranges)) is None:
                raise
            reductions[k], signs = how, signs | how.signs
            continue
        for proofs in separations:
            if _CERTAIN in proofs:
                signs |= proofs[_CERTAIN]
            else:
                choices.add(frozenset(proof | assumed for proof, assumed in proofs.items()))
    if len(signs) + sum(len(proof) for each in choices for proof in each) > _MAX_TESTS:
        raise Dependent(Obstacle.TOO_MANY_INDICES)
    return Plan(reductions, signs, choices)


def _effect_obstacle(body: Region) -> Obstacle | None:
    """An effect that rules out threads, whatever the indices are."""
    if Effect.HOST in body.effects:
        return Obstacle.HOST_CALL
    if Effect.WRITES in body.effects:
        return Obstacle.SHARED_WRITE
    # Each object that the body makes or shares is released in it, or else becomes a carry.
    released = (node.operands[0] for node in body.walk() if isinstance(node.op, ops.Release))
    if Effect.MEMORY in body.effects and any(map(is_object, released)):
        return Obstacle.USES_OBJECTS
    if any(map(is_object, body.params)):
        return Obstacle.CARRIES_OBJECT
    return Obstacle.RECURSION if any(map(ops.outer_calls, body.nodes)) else None


def _separations(
    accesses: Sequence[Access], ranges: LoopRanges, is_trusted: bool
) -> Iterator[dict[Proof, Proof]]:
    """For each write and each other access, the proofs that two iterations stay apart.

    Any one proof is enough, together with the assumptions that it maps to. A loop that is declared
    parallel `is_trusted` and needs none. It is refused only if it is sure to break that promise.
    """
    span, proofs_for = cache(ranges.span), cache(partial(_proofs, count=ranges.count))
    # With the writes first, each pair comes up once. A write is also paired with itself.
    accesses = sorted(accesses, key=lambda access: not access.writes)
    pairs = [(a, b) for k, a in enumerate(accesses) if a.writes for b in accesses[k:]]
    if len(pairs) > _MAX_PAIRS and not is_trusted:
        raise Dependent(Obstacle.TOO_MANY_INDICES)
    for a, b in pairs:
        found: dict[Proof, Proof] = {}
        # Two elements differ if they do along any one axis.
        for x, y in zip(map(span, a.position), map(span, b.position), strict=False):
            if x and y:
                found |= proofs_for(x, y)
            if _CERTAIN in found:
                break
        if not found and _at_fixed_distance([*map(span, a.position)], [*map(span, b.position)]):
            raise Dependent(Obstacle.OVERLAP)
        if not is_trusted:
            if not found:
                raise Dependent(Obstacle.POSSIBLE_OVERLAP)
            yield found


def _conditions(a: Span, b: Span, count: Size) -> Iterator[list[Size]]:
    """The ways in which two iterations can be sure to stay apart on one axis."""
    if a.step == b.step != ZERO:
        # Both spans fit in a tile of the step's width, and each iteration has its own tile.
        width = -a.step if (a.step.constant or 0) < 0 else a.step
        yield [width - 1 - (a.high - b.low), width - 1 - (b.high - a.low)]
    for above, below in ((a, b), (b, a)):
        # Over the whole loop, all of one access lies above all of the other.
        lows = Affine(above.step, above.low).least(count)
        negated_highs = Affine(-below.step, -below.high).least(count)
        yield [low + negated - 1 for low in lows for negated in negated_highs]


def _proofs(a: Span, b: Span, count: Size) -> dict[Proof, Proof]:
    """What is left for run time of each condition that may hold, with its assumptions."""
    found = {}
    for sizes in _conditions(a, b, count):
        if all(map(may_be_nonnegative, sizes)):
            found[frozenset(s for s in sizes if s.constant is None)] = a.assumptions | b.assumptions
        if _CERTAIN in found:
            break
    return found


def _at_fixed_distance(a: Sequence[Span | None], b: Sequence[Span | None]) -> bool:
    """Whether two accesses move in step. If no proof keeps them apart, they then overlap."""
    pairs = list(zip(a, b, strict=False))
    return bool(pairs) and all(
        x and y and x.step == y.step and (x.low - y.low).constant is not None for x, y in pairs
    )
