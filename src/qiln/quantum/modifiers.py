"""`adjoint` and `ctrl`, of a gate or of a whole function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from qiln import ops
from qiln.api.core import Span, born_if_traced
from qiln.api.pickling import Portable, Saved
from qiln.ir import INT64, Effect, Operand
from qiln.quantum.devices import Run, this_run
from qiln.quantum.known_arrays import operands_of
from qiln.quantum.operations import Applied, as_gate, control_values
from qiln.trace.calls import Interpreted, aware, call, held_by
from qiln.trace.control import describe
from qiln.trace.core import wrap


def _modify(
    run: Run, name: str, body: Callable[[], Any], controls: Sequence[Any], values: Sequence[Operand]
) -> None:
    inverse, span = name == "adjoint", Span()
    run.modifiers.append(name)
    first_use = len(run.uses)
    try:
        body()
    finally:
        run.modifiers.pop()
    if inverse:
        # The adjoint uses its wires in the opposite order.
        run.uses[first_use:] = reversed(run.uses[first_use:])
    quantum = [node for node in span.nodes if Effect.QUANTUM in node.effects]
    # A single gate takes the modifier itself, so that the passes on gates can see it.
    if len(quantum) == 1 and isinstance(op := quantum[0].op, ops.Gate):
        params, wires, earlier, bits = op.parts(quantum[0])
        if controls:
            own = () if op.has_masks else (*wires, *earlier)
            run.require_distinct([*(wrap(wire, weak=not wire.shape) for wire in own), *controls])
        if not (controls and op.has_masks):
            new = replace(op, controls=op.controls + len(controls), inverse=op.inverse != inverse)
            operands = [*params, *wires, *earlier, *operands_of(controls, INT64), *bits, *values]
            if id(op) not in run.withdrawn:
                run.withdrawn.add(id(op))
                run.add(new, operands, quantum[0].location)
            return
    span.enclose(ops.Modified(inverse), [*operands_of(controls, INT64), *values])


class _Modified(Interpreted, Portable, kind="modified gates"):
    __wrapped__: Any

    def __init__(self, name: str, function: Any, control: Any = (), values: Any = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name, self._control, self._values = name, control, values
        born_if_traced(self)

    def _saved(self) -> Saved:
        return {"name": self._name}, (self.__wrapped__, self._control, self._values)

    def _restore(self, *held: Any, **settings: Any) -> None:
        super()._restore(settings["name"], *held)

    def __call__(self, *args: Any, **kwargs: Any) -> Applied:
        run = this_run(self._name)
        names = "__wrapped__", "_control", "_values"
        function, control, values = (held_by(self, name) for name in names)
        return _applied(run, self._name, lambda: call(function, args, kwargs), control, values)


def _applied(run: Run, name: str, body: Callable[[], Any], control: Any, values: Any) -> Applied:
    controls = run.positions(control)
    run.require_distinct(controls)
    bits = control_values(values, controls)
    return Applied(name, lambda: _modify(run, name, body, controls, bits))


def _of(name: str, target: Any, control: Any = (), values: Any = None) -> Any:
    if isinstance(target := as_gate(target), Applied):
        # The gate has been applied already, so it is taken back and applied with the modifier.
        target.withdraw()
        controls = len(target.run.uses)
        made = _applied(target.run, name, target.again, control, values)
        if target.uses:  # The controls come before the wires that they control.
            uses, made.uses = target.run.uses, range(target.uses.start, made.uses.stop)
            uses[target.uses.start][:0] = uses[controls]
        if name == "adjoint" and target.value:
            made.value = lambda: target.paulis().conjugated()
        return made
    if not callable(target):
        raise TypeError(f"{name} takes a gate or a function of gates, not {describe(target)}")
    return _Modified(name, target, control, values)


@aware
def adjoint(fn: Any, lazy: bool = True) -> Any:
    """The inverse of a gate, or a function that applies the inverse of all that `fn` applies.

    The function runs forwards, with its loops and branches, and its gates are then reversed.
    """
    return _of("adjoint", fn)


@aware
def ctrl(op: Any, control: Any, control_values: Any = None, work_wires: Any = None) -> Any:
    """A gate or function that acts only where the controls hold `control_values`, or ones."""
    return _of("ctrl", op, control, control_values)


@aware
def apply(op: Any) -> Any:
    """Apply a Pauli word, or a gate of this circuit once more."""
    if (made := as_gate(op)) is not op:
        return made
    if not isinstance(op, Applied):
        raise TypeError(f"apply takes a gate that was made in this QNode, not {describe(op)}")
    return Applied(op.name, op.again, op.value)
