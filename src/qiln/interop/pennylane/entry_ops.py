"""The entry point `qiln.ops`: PennyLane's control flow, measurements and derivatives in a trace.

The signatures are PennyLane's. The interpreter comes here directly, and PennyLane itself when an
installed library calls it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pennylane as qml

from qiln import quantum
from qiln.api import autodiff
from qiln.api.control import Cond
from qiln.api.core import Function, is_value, rank, with_items
from qiln.interop.pennylane import core
from qiln.interop.pennylane.core import from_pennylane, session, to_pennylane
from qiln.ir import tree
from qiln.quantum import Applied
from qiln.trace.calls import Direct, Handle, call
from qiln.trace.core import Tracer, current
from qiln.trace.interpreter import explicit
from qiln.trace.values import born, plugin_spec_of

__all__ = [
    "adjoint", "cond", "ctrl", "for_loop", "grad", "jacobian", "jvp", "measure", "value_and_grad",
    "vjp", "while_loop",
]  # fmt: skip


def _traced(function: Function) -> Function:
    """One of this module's closures, as a callable that traced code may hold."""
    return born(Direct(function))  # type: ignore[no-any-return]


def _pennylanes(function: Any, *args: Any, compares_wires: bool = True, **kwargs: Any) -> Any:
    """Call PennyLane's own version, which acts as if no compiler were active."""
    args, kwargs = to_pennylane((args, kwargs))
    return from_pennylane(session().run(lambda: function(*args, **kwargs), compares_wires))


def _dequeue(values: Any) -> None:
    """Take these operators off the queue. The function that gets them will apply them itself."""
    for leaf in tree.leaves(values):
        if isinstance(leaf, qml.operation.Operator):
            qml.QueuingManager.remove(leaf)
    session().settle()


def _without_operators(body: Function) -> Function:
    """A body such as `lambda: X(0)` returns its gate. Make it return None instead."""

    def run(*args: Any, **kwargs: Any) -> Any:
        result = call(body, args, kwargs)
        leaves = list(tree.leaves(result))
        is_gate = all(isinstance(leaf, qml.operation.Operator | Handle | None) for leaf in leaves)
        return None if is_gate and session().queue is not None else result

    return _traced(run)


def _loop(bounds: Any, condition: Function | None, resizes: Any) -> Function:
    def decorate(body: Function) -> Function:
        def loop(*initial: Any) -> Any:
            session().settle()
            step = body if initial else _without_operators(body)
            carries = explicit.loop(bounds, condition, step, from_pennylane(initial), bool(resizes))
            return carries[0] if len(carries) == 1 else carries or None

        return _traced(loop)

    return _traced(decorate)


def for_loop(
    start: Any, stop: Any = None, step: Any = 1, *, allow_array_resizing: Any = "auto"
) -> Function:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    return _loop(bounds, None, allow_array_resizing)


def while_loop(cond_fn: Function, allow_array_resizing: Any = "auto") -> Function:
    return _loop(None, cond_fn, allow_array_resizing)


class _Cond(Cond):
    """Also notes whether a branch after a mid-circuit measurement has side effects."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _dequeue((args, kwargs))
        is_known = not any(isinstance(predicate, Tracer) for predicate, _ in self._cases)
        # Branches that are joined at run time must agree in their results, so gates are dropped.
        wrap = (lambda body: body) if is_known else _without_operators
        cases = [(predicate, wrap(body)) for predicate, body in self._cases]
        gates = session().queue.gates if session().streams and not is_known else None
        changes = core.Changes() if gates and gates.measures else None
        result = explicit.cond(cases, wrap(self._default), args, kwargs)
        if gates and changes:
            gates.writes_in_cond |= bool(changes.written() - gates.bookkeeping)
        return result

    def else_if(self, pred: Any) -> Any:
        return _traced(super().else_if(pred))


def cond(
    condition: Any,
    true_fn: Function | None = None,
    false_fn: Function | None = None,
    elifs: Sequence[Any] = (),
) -> Any:
    if isinstance(condition, qml.ops.MeasurementValue):  # A tape is being recorded.
        return _pennylanes(qml.cond, condition, true_fn, false_fn, elifs)
    # One pair of a predicate and a body may stand alone.
    pairs = [elifs] if len(elifs) == 2 and callable(elifs[1]) else elifs

    def decorate(body: Function) -> Any:
        default = false_fn or _traced(lambda *args, **kwargs: None)
        return _Cond(default, [(condition, body), *pairs])

    return _traced(decorate) if true_fn is None else decorate(true_fn)


def _labels(wires: Any) -> Any:
    return core.wires_of(wires, "labels") if isinstance(wires, qml.wires.Wires) else wires


def measure(wires: Any, reset: bool = False, postselect: Any = None) -> Any:
    state = session()
    if not state.streams:  # On a tape, the outcome is symbolic.
        return _pennylanes(qml.measure, wires, reset=reset, postselect=postselect)
    state.settle()
    return state.queue.gates.collapse(_labels(wires), reset, postselect)


def _modified(target: Any, ours: Function, theirs: Function) -> Any:
    """Apply qiln's modifier, which keeps loops and branches, if possible. Else PennyLane's."""
    if isinstance(target, Applied):
        return ours(target)
    if not callable(target) or plugin_spec_of(target):
        return theirs(target)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not session().streams:
            return call(theirs(target), args, kwargs)
        _dequeue((args, kwargs))
        return ours(target)(*args, **kwargs)

    return _traced(run)


def adjoint(fn: Any, lazy: bool = True) -> Any:
    return _modified(fn, quantum.adjoint, lambda each: _pennylanes(qml.adjoint, each, lazy))


def ctrl(
    op: Any,
    control: Any,
    control_values: Any = None,
    work_wires: Any = None,
    work_wire_type: str = "borrowed",
) -> Any:
    options = control, control_values, work_wires, work_wire_type
    return _modified(
        op,
        lambda each: quantum.ctrl(each, _labels(control), control_values),
        lambda each: _pennylanes(qml.ctrl, each, *options, compares_wires=False),
    )


def _positions(argnums: Any, args: Sequence[Any]) -> int | tuple[int, ...]:
    """The arguments to differentiate: by default the trainable tensors, or else the first."""
    if argnums is not None:
        return tuple(argnums) if isinstance(argnums, Sequence) else argnums
    if not session().has_tensors:
        return 0
    # A flag of None means that the value is computed, so it may or may not be trainable.
    flags = list(map(core.requires_grad, args))
    found = tuple(k for k, flag in enumerate(flags) if flag is not False)
    is_frozen = bool(args) and core.is_tensor(args[0])
    if (None in flags and len(found) > 1) or (not found and is_frozen):
        current().refuse(
            "which arguments are trainable is not clear here, since requires_grad is not handed "
            "on to computed values. Pass argnums="
        )
    return found if len(found) > 1 else found[0] if found else 0


def _scalar(function: Function) -> Function:
    """PennyLane's `grad` also accepts a result that is an array of one element."""

    def run(*args: Any, **kwargs: Any) -> Any:
        result = call(function, args, kwargs)
        return result.reshape(())[()] if is_value(result) and rank(result) else result

    return _traced(run)


def _derivative(transformation: Any, function: Any, argnums: Any, method: Any, h: Any) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        derivative = transformation(function, _positions(argnums, args), method=method, h=h)
        return derivative(*from_pennylane(args), **kwargs)

    return _traced(run)


def grad(func: Function, argnums: Any = None, h: Any = None, method: Any = None) -> Function:
    return _derivative(autodiff.grad, _scalar(func), argnums, method, h)


def value_and_grad(func: Function, argnums: Any = 0, method: Any = None, h: Any = None) -> Function:
    return _derivative(autodiff.value_and_grad, func, argnums, method, h)


def jacobian(func: Function, argnums: Any = None, method: Any = None, h: Any = None) -> Function:
    return _derivative(autodiff.jacrev, func, argnums, method, h)


def _partial(function: Function, params: Sequence[Any], argnums: Any) -> tuple[Function, Any]:
    """A function of the chosen parameters alone, and the values of those parameters."""
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums or 0]

    def run(*chosen: Any) -> Any:
        return call(function, with_items(params, positions, chosen), {})

    return _traced(run), tuple(params[k] for k in positions)


def jvp(
    f: Function,
    params: Sequence[Any],
    tangents: Sequence[Any],
    method: Any = None,
    h: Any = None,
    argnums: Any = None,
) -> Any:
    return autodiff.jvp(*_partial(f, params, argnums), tuple(tangents), method=method, h=h)


def vjp(
    f: Function,
    params: Sequence[Any],
    cotangents: Any,
    method: Any = None,
    h: Any = None,
    argnums: Any = None,
) -> Any:
    function, primals = _partial(f, params, argnums)
    result, pull_back = autodiff.vjp(function, *primals, method=method, h=h)
    # The cotangents may be nested in another way than the results are.
    leaves = tree.leaves(cotangents)
    if len(list(tree.leaves(result))) != len(list(tree.leaves(cotangents))):
        raise ValueError("vjp needs one cotangent for each result of the function")
    found = call(pull_back, [tree.map_leaves(lambda _: next(leaves), result)], {})
    return result, found if isinstance(argnums, Sequence) else found[0]
