"""Finds how far each statement of a time step must lag behind those before it.

A *sweep* is a statement that goes through the rows `x`, from its *anchor* on, and touches the
storages only at constant distances from `x`. Any other statement must stay near its anchor, as a
boundary condition does. It counts as a sweep that has only that one `x`.

Suppose that a statement runs its rows from `low + left` up to `high - right`. Its *lags* `left` and
`right` grow by the same *slopes* with each step. They are the least for which all that those rows
depend on lies between `low` and `high` too. For `v[1:-1] = u[:-2] + u[2:]` with swapped buffers,
both slopes are 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qiln import ops
from qiln.ir import ZERO, Node, Operand, Region, Size
from qiln.optimize.stencils.blocks import shift_from
from qiln.optimize.stencils.steps import Step, Unfit, require

_STEEPEST, _MOST_STATEMENTS = 16, 40


class Statement(NamedTuple):
    node: Node
    axis: int | None
    """Which of a sweep's counters goes through the rows."""
    anchor: Size
    reads: dict[int, list[int]]
    writes: dict[int, list[int]]
    """For each storage, the distances from `x` to the rows that are touched."""


class _Dependence(NamedTuple):
    """Row `x` of `later` must run after row `x + distance` of `earlier`, so many steps before."""

    earlier: int
    later: int
    distance: int
    steps: int


class Lags(NamedTuple):
    slope: int
    starts: list[int]
    """Each statement's lag in the first step."""


class Skew:
    """The lags of these statements. Making one raises `Unfit` if there are none."""

    def __init__(self, step: Step, body: Region, nodes: Sequence[Node]) -> None:
        require(len(nodes) <= _MOST_STATEMENTS)
        self.step = step
        self.zeros: dict[Size, None] = {}
        self.gaps: dict[Size, None] = {}
        """The lags hold if the `zeros` are 0, and the `gaps` are further from 0 than `reach`."""
        self.reach = 0
        self.statements = [self._statement(node) for node in nodes]
        self.numbers = {node: k for k, node in enumerate(nodes)}
        dependences = {*self._through_memory(), *self._through_loads(body, {})}
        self.left, self.right = (_lags(len(nodes), dependences, sign) for sign in (-1, 1))
        self.widest = max((abs(each.distance) for each in dependences), default=0)

    def _statement(self, node: Node) -> Statement:
        accesses, counters = (
            self.step.accesses[node],
            list(node.body.params if node.regions else ()),
        )
        if isinstance(node.op, ops.Loop):
            # Its iterations must pass on nothing but the storages, and must not stop early.
            require(not node.op.conditional and all(r in self.step.values for r in node.results))
            del counters[1:]
        first = next(iter(accesses)).row
        axis = next((k for k, counter in enumerate(counters) if counter in first.leaves), None)
        moving = ZERO if axis is None else Size.of(counters[axis])
        is_from_top = axis is not None and shift_from(counters[axis], first)
        made = Statement(node, axis, ZERO if is_from_top else first - moving, {}, {})
        for storage, row, writes in accesses:
            if axis is None or not is_from_top:
                distance = self._distance(row - moving, made.anchor)
            elif found := shift_from(counters[axis], row):
                distance = found[0]
                self.zeros.update((Size.of(factor) - 1, None) for factor in found[1])
            else:
                raise Unfit
            (made.writes if writes else made.reads).setdefault(storage, []).append(distance)
        if axis is not None:
            # The rows of one sweep must not depend on one another.
            require(all(len({*w, *made.reads.get(k, ())}) == 1 for k, w in made.writes.items()))
        return made

    def _distance(self, row: Size, anchor: Size) -> int:
        """It may need two lengths to be equal, as that between the last rows of two arrays does."""
        gap = row - anchor
        if gap.constant is None:
            require(_may_cancel(gap))
            self.zeros[gap - gap.offset] = None
        return gap.offset

    def _through_memory(self) -> Iterator[_Dependence]:
        """Dependences over more steps than the storages need to return follow from these."""
        turns = self.step.turns
        for steps in range(len(turns) + 1):
            turn = turns[steps % len(turns)]
            for q, later in enumerate(self.statements):
                for p, earlier in enumerate(self.statements if steps else self.statements[:q]):
                    pairs = (earlier.writes, later.reads), (earlier.reads, later.writes)
                    for before, after in (*pairs, (earlier.writes, later.writes)):
                        for storage, rows in after.items():
                            if others := before.get(turn[storage]):
                                for distance in self._distances(earlier, others, later, rows):
                                    yield _Dependence(p, q, distance, steps)

    def _distances(
        self, earlier: Statement, others: list[int], later: Statement, rows: list[int]
    ) -> set[int]:
        """The least and the greatest distance at which two statements may touch the same row."""
        low, high = min(rows) - max(others), max(rows) - min(others)
        if earlier.axis is None and later.axis is None:
            gap = earlier.anchor - later.anchor
            if gap.constant is not None:
                return {gap.constant} if low <= gap.constant <= high else set()
            if not _may_cancel(gap):
                # Such as the first and the last row, which meet only in a tiny array.
                self.gaps[max(gap, -gap, key=lambda size: size.key)] = None
                self.reach = max(self.reach, -low, high)
                return set()
        return {low, high}

    def _through_loads(self, body: Region, loads: dict[Operand, set[int]]) -> Iterator[_Dependence]:
        """An element that is loaded alone must run in the same block as the stores that use it.

        Every block makes the load, but only there is its value sure to be right. `loads` tells for
        each scalar which loads it is computed from.
        """
        for node in body.nodes:
            number = self.numbers.get(node)
            if isinstance(node.op, ops.Branch):
                require(node.operands[0] not in loads)
                for arm in node.regions:
                    yield from self._through_loads(arm, loads)
                continue
            used = {load for value in node.uses for load in loads.get(value, ())}
            if number is None or isinstance(node.op, ops.View):
                # Nothing that may be wrong is used as an index.
                require(not used or isinstance(node.op, ops.Elementwise))
                if sources := used if number is None else {number}:
                    loads[node.result] = sources
                continue
            for load in used:
                user = self.statements[number]
                require(user.axis is None)
                distance = self._distance(self.statements[load].anchor, user.anchor)
                yield _Dependence(load, number, distance, 0)
                yield _Dependence(number, load, -distance, 0)
        require(loads.keys().isdisjoint(body.results))


def _may_cancel(size: Size) -> bool:
    """Whether it is a constant if all the values in it are equal."""
    return sum(coefficient for _, coefficient in size.terms) == size.offset


def _lags(count: int, dependences: set[_Dependence], sign: int) -> Lags:
    """The least slope and lags. They are longest paths, which exist if no cycle gains length."""
    for slope in range(_STEEPEST + 1):
        gains: dict[tuple[int, int], int] = {}
        for earlier, later, distance, steps in dependences:
            gain = sign * distance - slope * steps
            gains[earlier, later] = max(gain, gains.get((earlier, later), gain))
        lags = [0] * count
        for _ in range(count + 1):
            before = list(lags)
            for (earlier, later), gain in gains.items():
                lags[later] = max(lags[later], lags[earlier] + gain)
            if lags == before:
                return Lags(slope, lags)
    raise Unfit
