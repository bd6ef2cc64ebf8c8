"""Decides what each call, attribute and outside object of PennyLane's means in a trace.

Operators, measurements and QNodes are PennyLane's own objects, made by its own code, with traced
values in them. Only control flow, derivatives, array functions and execution are replaced.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np
import pennylane as qml

from qiln.api.autodiff import stop_gradient
from qiln.api.core import Function, assigned
from qiln.interop.pennylane import core, entry_ops
from qiln.interop.pennylane.circuits import NATIVE, qnode_calls, with_pass
from qiln.interop.pennylane.core import autoray_arrays, internals, marshalling, session
from qiln.interop.pennylane.resources import on_jit
from qiln.ir import CompileError, tree
from qiln.trace.calls import call, is_outside, watching
from qiln.trace.core import (
    Array,
    Provenance,
    Tracer,
    current,
    first_foreign,
    is_user_class,
    is_user_function,
)
from qiln.trace.outside import Outside
from qiln.trace.values import birth_of, born

__all__ = ["on_jit", "start", "with_pass"]

_REPLACED: dict[Any, Function] = {
    **{getattr(qml, name): getattr(entry_ops, name) for name in entry_ops.__all__},
    # These two choose by interface, and would choose wrongly.
    qml.math.detach: lambda tensor, like=None: stop_gradient(tensor),
    qml.math.requires_grad: lambda tensor, interface=None: core.is_trained(tensor),
    qml.math.int_to_binary: autoray_arrays.int_to_binary,
    qml.device: qnode_calls.make_device,
    qml.compiler.active: lambda: True,
    qml.compiler.active_compiler: lambda: "qiln",
}
_DERIVATIVES = (qml.grad, qml.jacobian, qml.value_and_grad)
_ONLY_HOLD_WIRES = {*NATIVE, qml.PauliRot, qml.QubitUnitary, qml.probs, qml.sample, qml.counts}
"""These compare wires only to see that they differ."""
_VALUES = (qml.operation.Operator, qml.measurements.MeasurementProcess, qml.wires.Wires, qml.QNode)
"""Their methods change nothing in them but caches."""


def _refuse_execution(*_: Any, **__: Any) -> NoReturn:
    current().leave_to_plugin("only PennyLane runs its devices. Call a QNode")


def _refuse_write() -> NoReturn:
    current().leave_to_plugin(
        "an operator of this QNode holds this array, and PennyLane would run it with the new "
        "elements. Write to a copy"
    )


class Frontend(core.Session):
    """The `Plugin` that the tracer asks about everything of PennyLane's."""

    admit = staticmethod(core.admit_object)

    def close(self) -> None:
        internals.restore()

    def get_attribute(self, value: Any, name: str) -> Any:
        if isinstance(value, Tracer):
            return autoray_arrays.tensor_attribute(value, name)
        if isinstance(value, _DERIVATIVES) and name == "forward":
            self.trace.refuse("a compiled gradient keeps no forward value. Use value_and_grad")
        # A property of a user's subclass is the user's code, so it is traced.
        member = inspect.getattr_static(value, name, None)
        getter = member.fget if isinstance(member, property) else None
        if is_user_function(getter) and not isinstance(value, type):
            return call(getter, [value], {})
        # An attribute that is stored on a mutable object from outside is read under a guard.
        if is_outside(value) and not isinstance(value, (*_VALUES, type)):
            is_stored = name in getattr(value, "__dict__", ()) and not internals.is_autoray(value)
            if is_stored:
                return self.trace[Outside].attribute(value, name).get()
        return core.from_pennylane(self.run(lambda: getattr(value, name)))

    def set_attribute(self, value: Any, name: str, new: Any) -> None:
        """Allowed only on an object that this trace has made and not yet applied."""
        trace = self.trace
        error = CompileError(
            f"setting .{name} on PennyLane's {type(value).__name__} cannot be compiled. "
            "Make a new one",
            trace.location,
        )
        is_applied = self.streams and self.queue.has_applied(value)
        if (made_in := birth_of(value)) is None or is_applied:
            raise error
        trace[Provenance].happens_once(made_in, error)
        setattr(value, name, core.to_pennylane(new))

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        owner = function.__self__ if isinstance(function, MethodType) else None
        if isinstance(function, qml.QNode):
            self.settle()
            result = qnode_calls.Call(function, args, kwargs).result()
            # PennyLane gives its results in the arrays of the library that the arguments are from.
            foreign = first_foreign(tree.leaves((args, kwargs)))
            return result if foreign is None else foreign.converting(result)
        if isinstance(function, _DERIVATIVES):  # It was made outside the trace.
            inner, options = internals.derivative_options(function)
            ours = getattr(entry_ops, type(function).__name__)
            return ours(core.admitted(inner, "function"), **options)(*args, **kwargs)
        if found := internals.control_flow(function):
            return _control_flow(function, *found)(*args, **kwargs)
        if isinstance(function, FunctionType | type) and function in _REPLACED:
            return _REPLACED[function](*args, **kwargs)
        if (plain := autoray_arrays.numpy_function(function)) is not None:
            return autoray_arrays.call_numpy(plain, args, kwargs)
        if isinstance(function, type) and issubclass(function, BaseException):
            return function(*args, **kwargs)
        if isinstance(function, type) and is_user_class(function):
            return self._construct(function, args, kwargs)
        self._refuse_if_unrepeatable(function, owner)
        return self._call_library(function, owner, args, kwargs)

    def _refuse_if_unrepeatable(self, function: Any, owner: Any) -> None:
        """Optimizers, global generators and devices have state, so they must run on every call."""
        home = function if owner is None else type(owner)
        bases = home.__mro__ if isinstance(home, type) else [home]
        modules = [f"{getattr(each, '__module__', '')}." for each in bases]
        name = getattr(home, "__name__", "this")
        if any(each.startswith("pennylane.optimize.") for each in modules):
            self.trace.leave_to_plugin(
                f"{name} cannot be compiled. Write the update in NumPy, or step outside with "
                "grad_fn=qjit(grad(cost))"
            )
        if any(each.startswith("pennylane.numpy.random.") for each in modules):
            self.trace.leave_to_plugin(
                f"{name} cannot be compiled. Pass a np.random.default_rng generator"
            )
        is_device = isinstance(owner, qml.devices.Device)
        if is_device and function.__name__.startswith(("execute", "compute")):
            _refuse_execution()

    def _construct(self, kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make an instance of a user's subclass. It is not applied until `__init__` has ended."""
        initialise = kind.__init__  # type: ignore[misc]
        if not is_outside(kind):
            core.guard_contents(self.trace[Outside].source_of(kind, kind.__name__))
        if not is_user_function(initialise):
            return self._call_library(kind, None, args, kwargs)
        instance = born(object.__new__(kind))
        self.settle()
        with assigned(self, unfinished=self.unfinished + 1):
            call(initialise, [instance, *args], kwargs)
        self.settle()
        return instance

    def _call_library(
        self, function: Any, owner: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Run a function of PennyLane's now, on traced values."""
        values, queued = [*args, *kwargs.values()], self.queued
        makes = owner if getattr(function, "__name__", "") == "__init__" else function
        if issubclass(makes if isinstance(makes, type) else type(makes), qml.operation.Operator):
            args = list(map(marshalling.as_parameter, args))
            kwargs = {name: marshalling.as_parameter(value) for name, value in kwargs.items()}
        if function is qml.math.set_index:  # It writes in place, and returns its array.
            return call(operator.setitem, args, {}) or args[0]
        args, kwargs = core.to_pennylane((tuple(args), kwargs))
        compares = not (isinstance(function, FunctionType | type) and function in _ONLY_HOLD_WIRES)
        if isinstance(function, FunctionType):
            function = marshalling.with_guarded_cells(function)
        if isinstance(owner, qml.QNode):  # The method may call the QNode's function.
            function = MethodType(function.__func__, core.to_pennylane(owner))
        with watching([each for each in (owner, *values) if not isinstance(each, _VALUES)]):
            try:
                result = self.run(lambda: function(*args, **kwargs), compares)
            except (TypeError, AttributeError, ValueError) as error:
                self._retry_with_real_values(values, error)
                raise
        # PennyLane's operators hold arrays by reference, but qiln has read their elements by now.
        if self.sealed is not None and self.queued > queued:
            for value in values:
                if isinstance(value, Array) and value.storage.sealed is None:
                    value.storage.sealed = _refuse_write
                    self.sealed.append(value.storage)
        return core.from_pennylane(result)

    def _retry_with_real_values(self, values: Sequence[Any], error: Exception) -> None:
        """PennyLane may have failed only because it got a traced value and not a real one."""
        # Asking for an int's value specialises on it and starts the trace again, where possible.
        for value in tree.leaves(values):
            if isinstance(value, Tracer) and value.weak and value.dtype.kind in "bi":
                with suppress(CompileError):
                    value.concrete("PennyLane")
        if marshalling.blames_tracers(error):
            self.trace.leave_to_plugin("PennyLane needs real arrays or tensors here")


def _control_flow(made: Any, maker: str, *names: str) -> Any:
    """qiln's version of a loop or a branch that PennyLane made outside the trace."""
    if is_outside(made):
        *parts, last = (current()[Outside].attribute(made, name).get() for name in names)
    else:
        *parts, last = (core.admitted(getattr(made, name), name) for name in names)
    if maker != "cond":
        return getattr(entry_ops, maker)(*parts)(last)
    (predicate, body), *others = zip(*parts, strict=True)
    return entry_ops.cond(predicate, body, last, others)


def _stop_recording(_: Any, manager: Any) -> Iterator[None]:
    with session().recording(None):
        yield


def _enter(_: Any, queue: Any) -> Any:
    session().push(queue)
    return queue


def _exit(_: Any, *details: Any) -> None:
    session().pop()


def _is_tensor(plain: Any, value: Any, subclass: bool = False) -> bool:
    return issubclass(value if subclass else type(value), Tracer) or plain(value, subclass)


def _outcome_truth(plain: Any, outcome: Any) -> Any:
    try:
        return plain(outcome)
    except ValueError as error:
        session().outcome_errors.append(error)
        raise


def _call_compiled(_: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return marshalling.called_back(function, args, kwargs)


_REPLACEMENTS: dict[str, Function] = {
    "push": lambda _, manager, queue: session().push(queue),
    "pop": lambda _, manager: session().pop(),
    "recording": lambda _, manager: session().queue is not None,
    "active_context": lambda _, manager: session().queue,
    "stop_recording": _stop_recording,
    "append": lambda _, manager, item, **notes: session().append(item, **notes),
    "enter": _enter,
    "exit": _exit,
    "is_abstract": lambda plain, tensor, like=None: (
        isinstance(tensor, Tracer) or plain(tensor, like)
    ),
    "set_index": autoray_arrays.set_index,
    "is_tensor": _is_tensor,
    "labels": core.processed_wires,
    "array_function": autoray_arrays.array_function,
    "norm": autoray_arrays.instead_of_scipy(np.linalg.norm),
    "expm": autoray_arrays.instead_of_scipy(core.expm),
    "execute": _refuse_execution,
    "outcome_truth": _outcome_truth,
    **dict.fromkeys(("call_qnode", "call_grad", "call_jacobian"), _call_compiled),
}
"""What runs in place of each function that `internals` diverts. Each gets the original first."""


def start() -> Frontend:
    internals.require_supported()
    frontend = Frontend()
    internals.divert(_REPLACEMENTS)
    return frontend
