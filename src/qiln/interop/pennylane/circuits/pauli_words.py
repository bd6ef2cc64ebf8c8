"""PennyLane's operators as qiln's observables, as Pauli words and as matrices."""

from __future__ import annotations

from typing import Any

import numpy as np
import pennylane as qml

from qiln.api.core import dtype, rank
from qiln.interop.pennylane.core import from_pennylane, has_run_time_wires, to_pennylane, wires_of
from qiln.quantum import array, insist, observables
from qiln.trace.calls import call
from qiln.trace.core import Tracer, current, is_user_function

_LETTERS = {qml.X: "X", qml.Y: "Y", qml.Z: "Z", qml.Hadamard: "H"}
_ROUNDING = 1e-10


def number(value: Any) -> Any:
    """A parameter, without PennyLane's tensor around it."""
    return value.unwrap() if isinstance(value, qml.numpy.tensor) else value


def real(value: Any, message: str) -> Any:
    """PennyLane keeps many real numbers as complex ones."""
    if dtype(value := number(value)).kind != "c":
        return value
    is_real = np.all(np.abs(value.imag) <= _ROUNDING * (1 + np.abs(value.real)))
    if not isinstance(is_real, Tracer) and not is_real:
        current().refuse(message)
    insist(is_real, ValueError, message)
    return value.real


def users(op: Any, method: str) -> Any:
    """The method, if the operator's class is the user's and defines it. It must be traced."""
    found = getattr(type(op), method)
    return found if is_user_function(found) else None


def traced_call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return to_pennylane(call(function, from_pennylane(args), from_pennylane(kwargs)))


def matrix_of(op: Any) -> Any:
    """Its dense matrix, as traced code holds it."""
    if method := users(op, "compute_matrix"):
        matrix = traced_call(method, *op.data, **op.hyperparameters)
    elif not op.has_matrix and op.has_sparse_matrix:
        matrix = op.sparse_matrix().toarray()
    else:
        matrix = qml.matrix(op)
    return array(from_pennylane(matrix))


def words_of(op: Any) -> tuple[list[Any], list[Any]] | None:
    """The weights and the Pauli words of a sum of them."""
    if (sentence := op.pauli_rep) is None:
        return None
    weights = list(map(number, sentence.values()))
    if any(map(rank, weights)):
        current().leave_to_plugin(
            "an observable with a batch of coefficients cannot be compiled. Use vmap"
        )
    return weights, list(sentence)


def observable(op: Any) -> Any:
    kind, wires = type(op), wires_of(op)
    if kind in _LETTERS:
        return observables.word(_LETTERS[kind], wires[0])
    if not has_run_time_wires(wires) and (found := words_of(op)) is not None:
        return observables.sum_of_words(*found) if found[1] else observables.summed()
    if isinstance(op, qml.ops.Sum):
        return observables.summed(*map(observable, op.operands))
    if isinstance(op, qml.ops.Prod):
        return observables.pauli_product(*map(observable, op.operands))
    if isinstance(op, qml.ops.SProd):
        return observables.s_prod(number(op.scalar), observable(op.base))
    if kind is qml.Identity:
        return observables.word("I", 0)
    if isinstance(op, qml.Projector):
        return observables.Projector(from_pennylane(op.data[0]), wires)
    return observables.Hermitian(matrix_of(op), wires)
