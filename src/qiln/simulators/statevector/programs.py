"""The simulator's routines as compiled functions of NumPy arrays, for callers outside a trace.

Gates arrive as a queue, which is data. So each program is compiled once for a dtype, and then
serves every circuit. The caller vouches that all masks and lists name wires of the state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.core import conformed, fresh, operand_of
from qiln.api.jit import Transformation, Transformed
from qiln.ir import INT64, ZERO, Operand, Size, Type
from qiln.simulators import gate_queue
from qiln.simulators.statevector import routines
from qiln.simulators.statevector.routines import BASIS, PAULIS
from qiln.trace.core import as_size, current


def _program(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that emits ops. It has no plain form, so `disable_jit` leaves it alone."""
    return Transformed(Transformation(lambda _, __, args, ___: emit(*args), emit, None))


def _queue(arrays: Sequence[Any]) -> list[Operand]:
    angles, matrices, lists = map(operand_of, arrays[1:])
    rows = Type(INT64, (*angles.shape, Size.of(gate_queue.ROW_WORDS)))
    return [conformed(arrays[0], rows, "the rows"), angles, matrices, lists]


def _like(array: Any, other: Operand) -> Operand:
    return conformed(array, other.type, "an array")


def _power_of_two(exponent: Any) -> Size:
    size = as_size(np.left_shift(1, exponent))
    current().facts.assume_extent(size)
    return size


@_program
def evolve(zero: Any, qubits: Any, *queue: Any) -> Any:
    """The state after the queue, from |0...0>. It has the dtype of the scalar `zero`."""
    settings = routines.Settings(zero.dtype.name)
    return fresh(settings.evolve(current(), _power_of_two(qubits), _queue(queue), None))


@_program
def propagate(state: Any, *queue: Any) -> Any:
    """A new state: this one after the queue."""
    initial, settings = operand_of(state), routines.Settings(state.dtype.name)
    return fresh(settings.evolve(current(), initial.shape[0], _queue(queue), initial))


@_program
def expectations(state: Any, flips: Any, signs: Any) -> Any:
    """The expectation value of each Pauli word."""
    vector, masks = operand_of(state), operand_of(flips)
    names = [masks, _like(signs, masks)]
    return fresh(routines.values(current(), PAULIS, vector, vector, names, masks.shape[0]))


@_program
def times_paulis(state: Any, weights: Any, flips: Any, signs: Any) -> Any:
    """A sum of Pauli words with real weights, applied to the state."""
    factors = operand_of(weights)
    names = [conformed(each, Type(INT64, factors.shape), "the masks") for each in (flips, signs)]
    return fresh(routines.combined(current(), PAULIS, operand_of(state), factors, names))


@_program
def probabilities(state: Any, wires: Any) -> Any:
    """The probability of each basis state of these wires."""
    vector, count = operand_of(state), _power_of_two(wires.shape[0])
    return fresh(routines.values(current(), BASIS, vector, vector, [operand_of(wires)], count))


@_program
def overlaps(state: Any, other: Any, wires: Any) -> Any:
    """The real part of `<state|P|other>`, for the projector on each basis state of these wires."""
    left, count = operand_of(state), _power_of_two(wires.shape[0])
    right = _like(other, left)
    return fresh(routines.values(current(), BASIS, left, right, [operand_of(wires)], count))


@_program
def times_diagonal(state: Any, diagonal: Any, wires: Any) -> Any:
    """A real diagonal matrix on these wires, applied to the state."""
    factors = operand_of(diagonal)
    factors = conformed(
        diagonal, Type(factors.dtype, (_power_of_two(wires.shape[0]),)), "a diagonal"
    )
    names = [operand_of(wires)]
    return fresh(routines.combined(current(), BASIS, operand_of(state), factors, names))


@_program
def push_forward(final: Any, angles: Any, matrices: Any, *queue: Any) -> Any:
    """The tangent of the state that `evolve` gave, from those of the angles and the matrices."""
    state, known = operand_of(final), _queue(queue)
    nothing = ops.empty(current(), state.dtype, (ZERO,))
    tangents = nothing, _like(angles, known[1]), _like(matrices, known[2])
    operands = [*tangents, state, nothing, *known]
    return fresh(current().emit(routines.Derivative(), operands, state.type))


@_program
def pull_back(back: Any, final: Any, *queue: Any) -> Any:
    """The cotangents of the angles and the matrices, for the real part of `<back|final>`."""
    state, known = operand_of(final), _queue(queue)
    operands = [_like(back, state), state, ops.empty(current(), state.dtype, (ZERO,)), *known]
    types = state.type, state.type, known[1].type, known[2].type
    *_, angles, matrices = current().emit_several(routines.Pullback(), operands, types)
    return fresh(angles), fresh(matrices)
