"""The ops that call the simulator's native routines, with all their rules.

`evolve` and `propagate` run a queue of gates, and are differentiable in its angles and matrices.
Their tangent is the linear op `derivative`, whose transpose is the adjoint sweep, `pullback`.
`values` and `sum` are bilinear, and each is the other's transpose.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qiln import ir, ops
from qiln.ir import Builder, Evaluator, Node, Operand, Size, Type, Var, frozen, require
from qiln.native.cpu import LibraryCall, LibraryOp
from qiln.ops import Cotangents, Formula, Linear, Tangent, Tangents
from qiln.simulators import gate_queue
from qiln.simulators.statevector import reference
from qiln.simulators.statevector.native import library_call

PAULIS, BASIS = "paulis", "basis"
"""The families of observables. Pauli words are given by two masks, and basis states by wires."""
_ANGLES, _MATRICES = -3, -2
"""Their positions among the operands of an op whose last four are a queue."""


class Settings(NamedTuple):
    """`shifts` derivatives come from shifted angles, and the one after them from a single sweep."""

    dtype: str = "complex128"
    shifts: int = 0

    def evolve(
        self, builder: Builder, length: Size, queue: Sequence[Operand], initial: Operand | None
    ) -> Var:
        type = Type(np.dtype(self.dtype), (length,))
        if initial is None:
            return builder.emit(Evolve(self.shifts), queue, type)
        return builder.emit(Propagate(self.shifts), [initial, *queue], type)


@frozen
class Routine(LibraryOp):
    def library_call(self, node: Node) -> LibraryCall:
        return library_call(node, self.name)


def _conjugate(cx: Cotangents, operand: Operand) -> Operand:
    """A complex cotangent is the conjugate of the vector that a routine takes or gives."""
    return cx.term(operand).conjugate().operand


def _verify_queue(queue: Sequence[Operand]) -> None:
    kinds = [(operand.dtype, len(operand.shape)) for operand in queue]
    require(
        kinds == [(ir.INT64, 2), (ir.FLOAT64, 1), (ir.COMPLEX128, 1), (ir.INT64, 1)],
        "it takes a queue",
    )
    require(queue[0].shape == (*queue[1].shape, gate_queue.ROW_WORDS), "each row has an angle")


@frozen
class Evolve(Routine):
    """The state after a queue's gates, starting from |0...0>."""

    name = "evolve"
    shifts: int = 0

    def verify(self, node: Node) -> None:
        _verify_queue(node.operands[self.in_place :])
        require(node.result.dtype.kind == "c" and len(node.result.shape) == 1, "it gives a state")

    def queued_rows(self, node: Node) -> Sequence[Operand]:
        return [node.operands[self.in_place]]

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        (length,), initial = cx.shape(node.result.shape), values[0] if self.in_place else ()
        return [reference.states(length, initial, *values[-4:])[-1].astype(node.result.dtype)]

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        if self.shifts:
            return [self._by_shifts(cx, node, tangents)]
        # An empty vector stands for the state |0...0>, and for a tangent of zero.
        initial = moved = ops.empty(cx.builder, node.result.dtype, (ir.ZERO,))
        if self.in_place:
            initial, moved = node.operands[0], tangents[0] or moved
        queue = node.operands[-4:]
        linear = [cx.dense(tangents[k], queue[k]) for k in (_ANGLES, _MATRICES)]
        operands = [moved, *linear, node.result, initial, *queue]
        return [cx.builder.emit(Derivative(), operands, node.result.type)]

    def _by_shifts(self, cx: Tangents, node: Node, tangents: Sequence[Tangent]) -> Operand:
        """A sum of states at other parameters, which is exact and can be differentiated again."""
        builder, op, type = cx.builder, self.__class__(self.shifts - 1), node.result.type

        def shifted(position: int, k: Size, step: Formula) -> Formula:
            """The state with a step added to element `k` of one operand."""
            operands, array = list(node.operands), node.operands[position]
            element = cx.term(array).view([k], ()) + step
            operands[position] = ops.update(builder, array, (k,), element.operand)
            return cx.term(builder.emit(op, operands, type))

        def change(position: int, k: Size, step: Formula) -> Formula:
            back = -step
            return shifted(position, k, step) - shifted(position, k, back)

        def by_angle(k: Size, moved: Formula) -> Formula:
            # The state is a sinusoid in the angle, so a quarter period each way gives its slope.
            word = cx.term(node.operands[-4]).view([k, ir.ZERO], ())
            code = ir.size_of(word.bitwise_and(gate_queue.INVERSE - 1).operand)
            rate = cx.term(
                ops.view(builder, ops.constant(builder, gate_queue.FREQUENCIES), (code,))
            )

            def slope() -> Formula:
                difference = change(_ANGLES, k, math.pi / 2 / rate)
                return (difference * (moved * rate / 2)).astype(type.dtype)

            return rate.greater(0).choose(slope, lambda: cx.term(cx.dense(None, node.result)))

        def by_entry(k: Size, moved: Formula) -> Formula:
            # The state is linear in the real and in the imaginary part of an entry.
            real, imag = (change(_MATRICES, k, moved.like(step)) for step in (0.5, 0.5j))
            return (real * moved.real + imag * moved.imag).astype(type.dtype)

        def add(part: Any, tangent: Operand, k: Size, total: Operand) -> list[Operand]:
            # Reverse mode computes the shifted states again, instead of storing them all.
            term = ops.checkpointed(
                builder, lambda: part(k, cx.term(tangent).view([k], ())).operand
            )
            return [(cx.term(total) + cx.term(term)).operand]

        total = cx.dense(None, node.result)
        if self.in_place and tangents[0]:
            total = builder.emit(op, [tangents[0], *node.operands[1:]], type)
        for position, part in ((_ANGLES, by_angle), (_MATRICES, by_entry)):
            if tangent := tangents[position]:
                count = node.operands[position].shape[0]
                (total,) = ops.for_range(builder, count, [total], partial(add, part, tangent))
        return total


@frozen
class Propagate(Evolve, Linear):
    """The state after a queue's gates, starting from the first operand."""

    name = "propagate"
    in_place = 1

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return not any(linear[1:])

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        # The transpose runs the inverse of each row, in the opposite order.
        state, rows, angles, *rest = node.operands
        table, (row, word), (count, _) = cx.term(rows), ir.identity_index(2), rows.shape
        marks = table.size(word, rows.shape).equal(0).where(table.like(gate_queue.INVERSE), 0)
        undone = table.view([count - 1 - row, word], rows.shape).bitwise_xor(marks)
        queue = undone.operand, ops.flip(cx.builder, angles, 0), *rest
        back = cx.builder.emit(self, [_conjugate(cx, cotangents[0]), *queue], state.type)
        cx.add(state, _conjugate(cx, back))


@frozen
class Derivative(Routine, Linear):
    """The final state's tangent, from those of the initial state, the angles and the matrices.

    The other operands are the final state, the initial one and the queue. An empty initial state is
    |0...0>, and an empty tangent for it is zero.
    """

    name = "derivative"

    def verify(self, node: Node) -> None:
        _verify_queue(node.operands[5:])
        types = [operand.type for operand in node.operands]
        require(types[1:3] == types[6:8], "wrong tangents")
        require(node.result.type == types[3], "it gives a state")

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
        operands = _conjugate(cx, cotangents[0]), final, *known
        types = final.type, final.type, angles.type, matrices.type
        back, _, *parts = cx.builder.emit_several(Pullback(), operands, types)
        if moved.shape == final.shape:
            cx.add(moved, _conjugate(cx, back))
        cx.add(angles, parts[0])
        cx.add(matrices, parts[1])


@frozen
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

    def angle_cotangents(self, node: Node) -> Sequence[Operand]:
        return [node.results[2]]

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        back, angles, matrices = reference.pullback(values[0], *values[2:])
        return [back.astype(values[0].dtype), values[1], angles, matrices]

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        return None


@frozen
class Bilinear(Routine, Linear):
    """Its first two operands are the factors, and the others name members of the family."""

    family: str

    def library_call(self, node: Node) -> LibraryCall:
        return library_call(node, f"{self.family}_{self.name}")

    def verify(self, node: Node) -> None:
        names = node.operands[2:]
        require(len(names) == 1 + (self.family == PAULIS), "the operands do not fit the family")
        require(all(len(o.shape) == 1 for o in node.operands), "the operands are vectors")

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        a, b, *names = node.operands
        pairs = [(x, y) for x, y in ((tangents[0], b), (a, tangents[1])) if x and y]
        # For `<a|P|a>`, the two terms of the product rule are equal.
        pairs = pairs[1:] if a is b else pairs
        parts = [cx.term(cx.builder.emit(self, [*p, *names], node.result.type)) for p in pairs]
        return [(parts[0] * 2 if a is b else sum(parts[1:], parts[0])).operand]

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return not all(linear[:2])


@frozen
class Values(Bilinear):
    """The real part of `<a|P|b>` for each observable `P`."""

    name = "values"

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        (a, b, *names), (count,) = values, cx.shape(node.result.shape)
        images = (reference.combined(self.family, b, unit, *names) for unit in np.eye(count))
        return [np.array([np.vdot(a, image).real for image in images], ir.FLOAT64)]

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        a, b, *names = node.operands
        linear, known = (a, b) if cx.is_linear(a) else (b, a)
        image = combined(cx.builder, self.family, known, cotangents[0], names)
        cx.add(linear, _conjugate(cx, image))


@frozen
class Combined(Bilinear):
    """A sum of the observables with real weights, applied to a state."""

    name = "sum"

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [reference.combined(self.family, *values).astype(node.result.dtype)]

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (state, weights, *names), back = node.operands, _conjugate(cx, cotangents[0])
        if cx.is_linear(state):
            cx.add(state, _conjugate(cx, combined(cx.builder, self.family, back, weights, names)))
        else:
            cx.add(weights, values(cx.builder, self.family, back, state, names, weights.shape[0]))


def values(
    builder: Builder, family: str, a: Operand, b: Operand, names: Sequence[Operand], count: Size
) -> Var:
    return builder.emit(Values(family), [a, b, *names], Type(ir.FLOAT64, (count,)))


def combined(
    builder: Builder, family: str, state: Operand, weights: Operand, names: Sequence[Operand]
) -> Var:
    return builder.emit(Combined(family), [state, weights, *names], state.type)
