"""What a QNode may return, and `measure`. A final measurement is a request until it returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qiln import ops
from qiln.api.jit import is_value, unified
from qiln.ir import BOOL, FLOAT64, INT64, Type, tree
from qiln.quantum.devices import Run, listed, this_run
from qiln.quantum.known_arrays import array, insist, traced
from qiln.quantum.observables import Dense, as_operator, run_time_range
from qiln.quantum.operations import operands_of
from qiln.trace.calls import aware, call, get_attribute
from qiln.trace.core import Scalar, wrap
from qiln.trace.numbers import BoolLogic


@dataclass(frozen=True, eq=False)
class Measurement:
    """`source` says what `data` has.

    "wires": their positions. "paulis": weights and two masks. "matrix": it, and positions.
    "projector": bits, and positions. "value": one that the function has computed, or several bits.
    """

    kind: str
    source: str
    data: tuple[Any, ...]
    all_outcomes: bool = False

    def __float__(self) -> float:
        raise TypeError(f"{self.kind} has no value inside its QNode. Return it, and use the result")


def map_measurements(function: Callable[[Any], Any], value: Any, kind: type = Measurement) -> Any:
    """The tree with the function applied to each of these, and to each other leaf."""
    items = None if isinstance(value, kind) else tree.children(value)
    if items is None:
        return function(value)
    parts = [map_measurements(function, part, kind) for part in items.values()]
    return traced(tree.assemble(type(value), list(items), parts))


def _outside_modifiers(what: str) -> Run:
    run = this_run(what)
    if run.modifiers:
        run.trace.refuse(
            f"{what} is a measurement, which has no {run.modifiers[-1]}. Move it outside"
        )
    return run


def _request(kind: str, op: Any, wires: Any, all_outcomes: bool = False) -> Measurement:
    run, data = _outside_modifiers(kind), tuple[Any, ...]()
    if op is not None and wires is not None:
        raise ValueError(f"{kind} takes an observable or wires, not both")
    if op is None and kind in ("expval", "var"):
        raise TypeError(f"{kind} takes an observable, not None")
    if op is None:
        every = wires is None or (isinstance(listed(wires), list) and not listed(wires))
        source, data = (
            "wires",
            (array(run_time_range(run.count), INT64) if every else run.vector(wires),),
        )
    elif is_value(op := unified(op)) or isinstance(op, list | tuple):
        value = array(op)
        if all_outcomes and value.dtype != BOOL and not value.ndim:
            raise ValueError("all_outcomes needs outcomes themselves, alone or in a list")
        source, data = "value", (value.astype(INT64) if value.dtype == BOOL else value.copy(),)
    elif isinstance(operator := as_operator(op, kind), Dense):
        source = "matrix" if operator.data.ndim == 2 else "projector"
        data = operator.data.copy(), run.vector(operator.wires)
    else:
        source, data = "paulis", operator.on(run)
    run.finished += [run.trace.scope] * (source != "value")
    made: Measurement = traced(Measurement(kind, source, data, bool(all_outcomes)))
    return made


@aware
def expval(op: Any) -> Measurement:
    """The expectation value of an observable, or of a value from mid-circuit measurements."""
    return _request("expval", op, None)


@aware
def var(op: Any) -> Measurement:
    """The variance of an observable, or of a value from mid-circuit measurements."""
    return _request("var", op, None)


@aware
def probs(wires: Any = None, op: Any = None) -> Measurement:
    """The probabilities of the basis states of these wires, or of mid-circuit outcomes in `op`."""
    made = _request("probs", op, wires)
    if made.source not in ("wires", "value"):
        raise NotImplementedError(
            "probs takes wires or outcomes. Rotate into the observable's basis first"
        )
    return made


@aware
def sample(op: Any = None, wires: Any = None) -> Measurement:
    """For each shot, an observable's eigenvalue, a value, or a row of the wires' bits."""
    return _request("sample", op, wires)


@aware
def counts(op: Any = None, wires: Any = None, all_outcomes: bool = False) -> Measurement:
    """A dict of how often each sample occurred. Bits become strings, such as "01"."""
    return _request("counts", op, wires, all_outcomes)


@aware
def state() -> Measurement:
    """The amplitudes. The first wire is the highest bit of the index."""
    return _request("state", None, None)


@aware
def density_matrix(wires: Any) -> Measurement:
    """The density matrix of these wires, with the others traced out."""
    return _request("density_matrix", None, wires)


@aware
def measure(wires: Any, reset: bool = False, postselect: Any = None) -> Any:
    """Measure one wire now. The outcome is a bool, which ordinary Python code can use.

    Args:
        reset: Set the wire to 0 afterwards.
        postselect: Keep only the runs of the circuit that have this outcome.
    """
    run = _outside_modifiers("measure")
    wire, run.trace[BoolLogic].negates_bools = run.vector(wires), True
    run.note(ops.Measure())
    insist(wire.shape[0] == 1, ValueError, "measure takes one wire, not {0}", wire.shape[0])
    if postselect is not None:
        insist(
            (postselect == 0) | (postselect == 1),
            ValueError,
            "postselect is 0 or 1, not {0}",
            postselect,
        )
    if run.trace.options.exporting:
        given = operands_of([wire[0], *[postselect] * (postselect is not None)], INT64)
        return Scalar(run.trace.emit(ops.Collapse(bool(reset)), given, Type(BOOL)), weak=True)
    outcomes = run.outcomes(postselect is not None)
    threshold = call(get_attribute(outcomes, "threshold"), [postselect], {})
    operands = [*operands_of([wire[0]], INT64), *operands_of([threshold], FLOAT64)]
    found = run.trace.emit_several(ops.Measure(bool(reset)), operands, [Type(BOOL), Type(FLOAT64)])
    outcome = Scalar(found[0], weak=True)
    call(get_attribute(outcomes, "note"), [outcome, wrap(found[1]), postselect], {})
    return outcome
