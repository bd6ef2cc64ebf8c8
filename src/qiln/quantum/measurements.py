"""What a QNode may return, and `measure`. A final measurement is a request until it returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qiln import ops
from qiln.api.core import is_value, unified
from qiln.ir import BOOL, FLOAT64, INT64, Type, tree
from qiln.ops import FinalKind, FinalMeasurement, finals
from qiln.quantum.devices import Run, listed, this_run
from qiln.quantum.known_arrays import array, indices, insist, operands_of, traced
from qiln.quantum.observables import Dense, as_operator
from qiln.trace.calls import aware, call, get_attribute
from qiln.trace.core import Scalar, wrap
from qiln.trace.numbers import BoolLogic


@dataclass(frozen=True, eq=False)
class Measurement(FinalMeasurement):
    """What `expval` and the others give inside a QNode. Its subject holds traced values."""

    all_outcomes: bool = False

    def __float__(self) -> float:
        raise TypeError(f"{self.kind} has no value inside its QNode. Return it, and use the result")


def map_measurements(function: Callable[[Any], Any], value: Any, kind: type = Measurement) -> Any:
    """The tree with the function applied to each leaf. Objects of this `kind` count as leaves."""
    items = None if isinstance(value, kind) else tree.children(value)
    if items is None:
        return function(value)
    parts = [map_measurements(function, part, kind) for part in items.values()]
    return traced(tree.assemble(type(value), list(items), parts))


def _outside_modifiers(what: str) -> Run:
    run = this_run(what)
    if run.modifiers:
        modifier = run.modifiers[-1]
        run.trace.refuse(f"{what} is a measurement, which has no {modifier}. Move it outside")
    return run


def _subject(run: Run, kind: FinalKind, op: Any, wires: Any, all_outcomes: bool) -> finals.Subject:
    if op is None:
        every = wires is None or (isinstance(listed(wires), list) and not listed(wires))
        return finals.OfWires(indices(run.count) if every else run.vector(wires))
    # Arrays are copied, since the function may write to them before it returns.
    if is_value(op := unified(op)) or isinstance(op, list | tuple):
        value = array(op)
        if all_outcomes and value.dtype != BOOL and not value.ndim:
            raise ValueError("all_outcomes needs outcomes themselves, alone or in a list")
        return finals.OfValue(value.astype(INT64) if value.dtype == BOOL else value.copy())
    if isinstance(operator := as_operator(op, kind.name), Dense):
        form = finals.OfMatrix if operator.data.ndim == 2 else finals.OfProjector
        return form(operator.data.copy(), run.vector(operator.wires))
    return finals.OfPaulis(*operator.on(run))


def request(
    kind: FinalKind, op: Any = None, wires: Any = None, all_outcomes: bool = False
) -> Measurement:
    """A final measurement of an observable, of a value, or of wires."""
    run = _outside_modifiers(kind.name)
    if op is not None and wires is not None:
        raise ValueError(f"{kind} takes an observable or wires, not both")
    if op is None and kind.is_moment:
        raise TypeError(f"{kind} takes an observable, not None")
    subject = _subject(run, kind, op, wires, all_outcomes)
    if not isinstance(subject, finals.OfValue):
        run.finished.append(run.trace.scope)
    made: Measurement = traced(Measurement(kind, subject, bool(all_outcomes)))
    if kind.is_distribution and not isinstance(subject, finals.OfWires | finals.OfValue):
        advice = "Rotate into the observable's basis first"
        raise NotImplementedError(f"probs takes wires or outcomes. {advice}")
    return made


@aware
def expval(op: Any) -> Measurement:
    """The expectation value of an observable, or of a value from mid-circuit measurements."""
    return request(FinalKind.expval, op)


@aware
def var(op: Any) -> Measurement:
    """The variance of an observable, or of a value from mid-circuit measurements."""
    return request(FinalKind.var, op)


@aware
def probs(wires: Any = None, op: Any = None) -> Measurement:
    """The probabilities of the basis states of these wires, or of mid-circuit outcomes in `op`."""
    return request(FinalKind.probs, op, wires)


@aware
def sample(op: Any = None, wires: Any = None) -> Measurement:
    """For each shot, an observable's eigenvalue, a value, or a row of the wires' bits."""
    return request(FinalKind.sample, op, wires)


@aware
def counts(op: Any = None, wires: Any = None, all_outcomes: bool = False) -> Measurement:
    """A dict of how often each sample occurred. Bits become strings, such as "01"."""
    return request(FinalKind.counts, op, wires, all_outcomes)


@aware
def state() -> Measurement:
    """The amplitudes. The first wire is the highest bit of the index."""
    return request(FinalKind.state)


@aware
def density_matrix(wires: Any) -> Measurement:
    """The density matrix of these wires, with the others traced out."""
    return request(FinalKind.density_matrix, wires=wires)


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
        is_bit = (postselect == 0) | (postselect == 1)
        insist(is_bit, ValueError, "postselect is 0 or 1, not {0}", postselect)
    if run.trace.options.exporting:
        given = operands_of([wire[0]] if postselect is None else [wire[0], postselect], INT64)
        return Scalar(run.trace.emit(ops.Collapse(bool(reset)), given, Type(BOOL)), weak=True)
    # `outcomes` is an object of `paths.py`. It steers the measurement, and is told its result.
    outcomes = run.outcomes(postselect is not None)
    threshold = call(get_attribute(outcomes, "threshold"), [postselect], {})
    operands = [*operands_of([wire[0]], INT64), *operands_of([threshold], FLOAT64)]
    found = run.trace.emit_several(ops.Measure(bool(reset)), operands, [Type(BOOL), Type(FLOAT64)])
    outcome = Scalar(found[0], weak=True)
    call(get_attribute(outcomes, "note"), [outcome, wrap(found[1]), postselect], {})
    return outcome
