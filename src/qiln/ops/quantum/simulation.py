"""The simulator's routines. A state is a vector, in which wire 0 is the index's highest bit.

A *queue* is four arrays: the rows of `ops/quantum/gates.py`, an angle for each, and the matrices
and lists that some rows point into. The state that it leads to is differentiable in the angles and
the matrices.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qiln.ir import (
    COMPLEX128,
    FLOAT64,
    INT64,
    ZERO,
    Builder,
    DType,
    Evaluator,
    Node,
    Operand,
    Size,
    Type,
    Var,
    identity_index,
    named,
    require,
    size_of,
)
from qiln.ops.array import checkpointed, constant, empty, flip, update, view
from qiln.ops.core import Cotangents, Differentiable, Formula, Linear, Tangent, Tangents, for_range
from qiln.ops.quantum import reference
from qiln.ops.quantum.gate_queue import FREQUENCIES, INVERSE, ROW_WORDS

PAULIS, BASIS = "paulis", "basis"
"""The families of observables. Pauli words are given by two masks, and basis states by wires."""


@named("Simulator")
class Simulator(NamedTuple):
    """`shifts` derivatives come from shifted angles, and the one after them from a single sweep."""

    dtype: str = "complex128"
    shifts: int = 0


@dataclass(frozen=True)
class Routine(Differentiable):
    """It gets its operands in C order. The first few become its first results, in place."""

    in_place: ClassVar[int] = 0

    @property
    def symbol(self) -> str:
        return self.name

    def shareable(self, node: Node) -> bool:
        return not self.in_place


def _verify_queue(queue: Sequence[Operand]) -> None:
    kinds = [(operand.dtype, len(operand.shape)) for operand in queue]
    require(kinds == [(INT64, 2), (FLOAT64, 1), (COMPLEX128, 1), (INT64, 1)], "it takes a queue")
    require(queue[0].shape == (*queue[1].shape, ROW_WORDS), "each row has an angle")


def _nothing(builder: Builder, dtype: DType) -> Operand:
    """Stands for the state |0...0>, and for its tangent."""
    return empty(builder, dtype, (ZERO,))


@dataclass(frozen=True)
class Evolve(Routine):
    """The state after a queue's gates, starting from |0...0>."""

    name = "evolve"
    shifts: int = 0

    def verify(self, node: Node) -> None:
        _verify_queue(node.operands[self.in_place :])
        require(node.result.dtype.kind == "c" and len(node.result.shape) == 1, "it gives a state")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        (length,), initial = cx.shape(node.result.shape), values[0] if self.in_place else ()
        return [reference.states(length, initial, *values[-4:])[-1].astype(node.result.dtype)]

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        if self.shifts:
            return [self._by_shifts(cx, node, tangents)]
        builder, queue, nothing = (
            cx.builder,
            node.operands[-4:],
            _nothing(cx.builder, node.result.dtype),
        )
        initial, moved = (
            (node.operands[0], tangents[0] or nothing) if self.in_place else (nothing,) * 2
        )
        linear = moved, cx.dense(tangents[-3], queue[1]), cx.dense(tangents[-2], queue[2])
        return [
            builder.emit(Derivative(), [*linear, node.result, initial, *queue], node.result.type)
        ]

    def _by_shifts(self, cx: Tangents, node: Node, tangents: Sequence[Tangent]) -> Operand:
        """A sum of states at other parameters, which is exact and can be differentiated again."""
        builder, op, type = cx.builder, self.__class__(self.shifts - 1), node.result.type
        rows, angles, matrices, _ = node.operands[-4:]

        def state(position: int, value: Operand) -> Formula:
            operands = list(node.operands)
            operands[position] = value
            return cx.term(builder.emit(op, operands, type))

        def change(position: int, k: Size, step: Formula) -> Formula:
            array = node.operands[position]
            ahead, behind = (
                state(
                    position,
                    update(builder, array, (k,), (cx.term(array).view([k], ()) + s).operand),
                )
                for s in (step, -step)
            )
            return ahead - behind

        def by_angle(k: Size, moved: Formula) -> Formula:
            code = cx.term(rows).view([k, ZERO], ()).bitwise_and(INVERSE - 1).operand
            rate = cx.term(view(builder, constant(builder, FREQUENCIES), (size_of(code),)))
            return rate.greater(0).choose(
                lambda: (change(-3, k, math.pi / 2 / rate) * (moved * rate / 2)).astype(type.dtype),
                lambda: cx.term(cx.dense(None, node.result)),
            )

        def by_entry(k: Size, moved: Formula) -> Formula:
            real, imag = (change(-2, k, moved.like(step)) for step in (0.5, 0.5j))
            return (real * moved.real + imag * moved.imag).astype(type.dtype)

        total = cx.dense(None, node.result)
        if self.in_place and tangents[0]:
            total = builder.emit(
                Propagate(self.shifts - 1), [tangents[0], *node.operands[1:]], type
            )
        for array, tangent, part in (
            (angles, tangents[-3], by_angle),
            (matrices, tangents[-2], by_entry),
        ):

            def add(
                k: Size, total: Operand, tangent: Any = tangent, part: Any = part
            ) -> list[Operand]:
                term = checkpointed(
                    builder, lambda: part(k, cx.term(tangent).view([k], ())).operand
                )
                return [(cx.term(total) + cx.term(term)).operand]

            if tangent:
                (total,) = for_range(builder, array.shape[0], [total], add)
        return total


@dataclass(frozen=True)
class Propagate(Evolve, Linear):
    """The state after a queue's gates, starting from the first operand."""

    name = "propagate"
    in_place = 1

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return not any(linear[1:])

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        state, rows, angles, *rest = node.operands
        table, (row, word), (count, _) = cx.term(rows), identity_index(2), rows.shape
        marks = table.size(word, rows.shape).equal(0).where(table.like(INVERSE), 0)
        undone = table.view([count - 1 - row, word], rows.shape).bitwise_xor(marks)
        queue = undone.operand, flip(cx.builder, angles, 0), *rest
        back = cx.builder.emit(
            self, [cx.term(cotangents[0]).conjugate().operand, *queue], state.type
        )
        cx.add(state, cx.term(back).conjugate().operand)


@dataclass(frozen=True)
class Derivative(Routine, Linear):
    """The final state's tangent, from those of the initial state, the angles and the matrices.

    The other operands are the final state, the initial one and the queue. An empty initial state is
    |0...0>, and an empty tangent for it is zero.
    """

    name = "derivative"

    def verify(self, node: Node) -> None:
        _verify_queue(node.operands[5:])
        require(
            [o.type for o in node.operands[1:3]] == [o.type for o in node.operands[6:8]],
            "wrong tangents",
        )
        require(node.result.type == node.operands[3].type, "it gives a state")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [reference.derivative(*values).astype(node.result.dtype)]

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        if any(tangents[3:]):
            return None
        linear = map(cx.dense, tangents[:3], node.operands)
        return [cx.builder.emit(self, [*linear, *node.operands[3:]], node.result.type)]

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return not any(linear[3:])

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        moved, angles, matrices, final, *known = node.operands
        operands = cx.term(cotangents[0]).conjugate().operand, final, *known
        types = final.type, final.type, angles.type, matrices.type
        back, _, *parts = cx.builder.emit_several(Pullback(), operands, types)
        if moved.shape == final.shape:
            cx.add(moved, cx.term(back).conjugate().operand)
        cx.add(angles, parts[0])
        cx.add(matrices, parts[1])


@dataclass(frozen=True)
class Pullback(Routine):
    """The adjoint sweep, which undoes the gates one by one and so stores no state.

    It takes the conjugate of the final state's cotangent, the final state, the initial one and the
    queue. It gives that conjugate for the initial state, a spent state, and the cotangents of the
    angles and the matrices.
    """

    name = "pullback"
    in_place = 2

    def verify(self, node: Node) -> None:
        _verify_queue(node.operands[3:])
        wanted = [node.operands[k].type for k in (0, 0, 4, 5)]
        require([result.type for result in node.results] == wanted, "the results' types are wrong")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        back, angles, matrices = reference.pullback(values[0], *values[2:])
        return [back.astype(values[0].dtype), values[1], angles, matrices]

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        return None


@dataclass(frozen=True)
class Bilinear(Routine, Linear):
    """Its first two operands are the factors, and the others name members of the family."""

    family: str

    @property
    def symbol(self) -> str:
        return f"{self.family}_{self.name}"

    def verify(self, node: Node) -> None:
        names = node.operands[2:]
        require(len(names) == 1 + (self.family == PAULIS), "the operands do not fit the family")
        require(all(len(o.shape) == 1 for o in node.operands), "the operands are vectors")

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        a, b, *names = node.operands
        pairs = [(x, y) for x, y in ((tangents[0], b), (a, tangents[1])) if x and y]
        parts = [
            cx.term(cx.builder.emit(self, [*pair, *names], node.result.type))
            for pair in pairs[a is b :]
        ]
        return [(parts[0] * 2 if a is b else sum(parts[1:], parts[0])).operand]

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return not all(linear[:2])


@dataclass(frozen=True)
class Values(Bilinear):
    """The real part of `<a|P|b>` for each observable `P`."""

    name = "values"

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        (a, b, *names), (count,) = values, cx.shape(node.result.shape)
        images = (reference.combined(self.family, b, unit, *names) for unit in np.eye(count))
        return [np.array([np.vdot(a, image).real for image in images], FLOAT64)]

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        a, b, *names = node.operands
        linear, known = (a, b) if cx.is_linear(a) else (b, a)
        image = combined(cx.builder, self.family, known, cotangents[0], names)
        cx.add(linear, cx.term(image).conjugate().operand)


@dataclass(frozen=True)
class Combined(Bilinear):
    """A sum of the observables with real weights, applied to a state."""

    name = "sum"

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [reference.combined(self.family, *values).astype(node.result.dtype)]

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (state, weights, *names), back = node.operands, cx.term(cotangents[0]).conjugate().operand
        if cx.is_linear(state):
            cx.add(
                state,
                cx.term(combined(cx.builder, self.family, back, weights, names))
                .conjugate()
                .operand,
            )
        else:
            cx.add(weights, values(cx.builder, self.family, back, state, names, weights.shape[0]))


def evolve(
    builder: Builder,
    simulator: Simulator,
    length: Size,
    queue: Sequence[Operand],
    initial: Operand | None = None,
) -> Var:
    op, type = (
        (Propagate if initial else Evolve)(simulator.shifts),
        Type(np.dtype(simulator.dtype), (length,)),
    )
    return builder.emit(op, [initial, *queue] if initial else queue, type)


def values(
    builder: Builder, family: str, a: Operand, b: Operand, names: Sequence[Operand], count: Size
) -> Var:
    return builder.emit(Values(family), [a, b, *names], Type(FLOAT64, (count,)))


def combined(
    builder: Builder, family: str, state: Operand, weights: Operand, names: Sequence[Operand]
) -> Var:
    return builder.emit(Combined(family), [state, weights, *names], state.type)
