"""Converts values on their way into PennyLane's code, and back out of it.

PennyLane's code runs as plain Python, so the trace cannot see what it reads. It must therefore get
only values that are guarded already, and it must call the user's functions through the tracer.
"""

from __future__ import annotations

import copy
import enum
import functools
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import pennylane as qml

from qiln.interop.pennylane.core.internals import take_for_numpys
from qiln.interop.pennylane.core.session import session
from qiln.interop.pennylane.core.wires import Wire
from qiln.ir import Action, signature_of, tree
from qiln.quantum import known
from qiln.trace import core, values
from qiln.trace.calls import (
    Handle,
    Inlined,
    Interpreted,
    adopt,
    call,
    held_by,
    map_children,
)
from qiln.trace.core import Array, RunTime, Source, Tracer, current, is_user_class
from qiln.trace.outside import Outside
from qiln.trace.values import birth_of, born, plugin_spec_of


class TracedFunction(Interpreted):
    """Wraps a function of the user's for PennyLane, so that PennyLane's calls of it are traced."""

    __wrapped__: Any

    def __init__(self, function: Any) -> None:
        functools.update_wrapper(self, function, updated=())

    @property
    def __code__(self) -> Any:
        """PennyLane's tensor network templates read the number of a block's arguments here."""
        parameters = signature_of(self.__wrapped__).parameters.values()
        return SimpleNamespace(
            co_argcount=sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return called_back(self.__wrapped__, args, kwargs)


def called_back(function: Any, args: Any, kwargs: Any) -> Any:
    """Trace a call for a caller that may be PennyLane."""
    if not session().has_control:
        return call(function, from_pennylane(args), from_pennylane(kwargs))
    with session().control(False):
        result = call(function, from_pennylane(args), from_pennylane(kwargs))
    return None if isinstance(result, Handle) else to_pennylane(result)


def admitted(value: Any, name: str) -> Any:
    """Bring a value that one of PennyLane's objects holds into the trace, with guards."""
    if isinstance(value, TracedFunction):
        return value.__wrapped__
    is_traced = any(isinstance(leaf, RunTime) for leaf in tree.leaves(value))
    if is_traced or birth_of(value):
        return from_pennylane(value)
    outside = current()[Outside]
    return outside.admit(Source(value, outside.step(Action.CONSTANT, None, value), name))


def _is_users_callable(value: Any) -> bool:
    inner = value.__func__ if isinstance(value, MethodType) else value
    if isinstance(inner, Interpreted | Inlined | functools.partial) or core.is_user_function(inner):
        return not isinstance(inner, TracedFunction)
    return callable(value) and is_user_class(type(value)) and not plugin_spec_of(value)


def to_pennylane(value: Any) -> Any:
    """The value as PennyLane should get it: constants become plain, and functions stay traced."""
    if isinstance(value, Tracer):
        if value.is_foreign:
            take_for_numpys(type(value))
        return known(value)
    if isinstance(value, values.Object):
        current().refuse("PennyLane cannot take an object that Python makes only at run time")
    if isinstance(value, values.Conflict):
        value.raise_error()
    if isinstance(value, values.Range):
        return value.concrete()
    if isinstance(value, values.RunTimeList):
        value.give_up("handing it to PennyLane")
    if isinstance(value, Handle):
        current().refuse(f"PennyLane cannot take this {value!r}, which has been applied already")
    if isinstance(value, Inlined) and isinstance(value.__wrapped__, qml.QNode):
        # A compiled QNode is the QNode itself to PennyLane's transforms.
        return to_pennylane(held_by(value, "__wrapped__"))
    if _is_users_callable(value):
        return born(TracedFunction(value))
    if isinstance(value, qml.QNode) and not isinstance(value.func, TracedFunction):
        # The user's own QNode must not change, so a copy gets the wrapped function.
        other = born(copy.copy(value))
        other.func = born(TracedFunction(admitted(value.func, value.__name__)))
        return other
    if plugin_spec_of(value):
        return with_guarded_cells(value) if isinstance(value, FunctionType) else value
    if tree.children(value) is not None:
        return map_children(to_pennylane, value)
    outside = current()[Outside]
    # PennyLane reads what it is given with no guards, so that must not hold the user's data.
    is_data = outside.holds(value) and not (values.is_code(value) or isinstance(value, enum.Enum))
    if is_data and (values.is_opaque(value) or is_user_class(type(value))):
        current().refuse(
            f"{outside.sources[id(value)].name} is a {type(value).__name__} that is used by "
            "PennyLane, where qiln cannot see what is read from it. Pass its numbers and arrays "
            "instead"
        )
    return values.spelled(value)


def with_guarded_cells(function: FunctionType) -> FunctionType:
    """A copy of a wrapper made outside the trace, such as `adjoint(f)`, with guarded cells."""
    inner = getattr(function, "__wrapped__", None)
    wraps_library = plugin_spec_of(inner) and not isinstance(inner, qml.QNode | type)
    # A decorator around one of PennyLane's own functions holds nothing of the user's.
    is_plain = wraps_library and not hasattr(inner, "__wrapped__")
    if not function.__closure__ or birth_of(function) or is_plain:
        return function
    cells = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
        value = cell.cell_contents
        holds_users = isinstance(value, np.ndarray | qml.QNode | qml.operation.Operator)
        if holds_users or _is_users_callable(value):
            cell = CellType(to_pennylane(admitted(value, f"{function.__name__}.{name}")))
        elif isinstance(value, FunctionType) and value is not function and plugin_spec_of(value):
            cell = CellType(with_guarded_cells(value))
        cells.append(cell)
    code, defaults = function.__code__, function.__defaults__
    other = FunctionType(code, function.__globals__, function.__name__, defaults, tuple(cells))
    other.__kwdefaults__ = function.__kwdefaults__
    return born(functools.update_wrapper(other, function))  # type: ignore[no-any-return]


def as_parameter(value: Any) -> Any:
    """Make a list of run-time floats an array, since PennyLane would hand it to real NumPy."""
    leaves = list(tree.leaves(value)) if isinstance(value, list | tuple) else []
    is_numeric = all(core.is_number(leaf) or isinstance(leaf, Array) for leaf in leaves)
    traced = [leaf for leaf in leaves if isinstance(leaf, Tracer)]
    if is_numeric and any(core.dtype_of(leaf).kind in "fc" for leaf in traced):
        return call(np.asarray, [value], {})
    return value


def blames_tracers(error: Exception) -> bool:
    """Whether PennyLane may have raised this because it got a stand-in, and not a real value.

    PennyLane raises the same types for that as for a mistake of the user's, in hundreds of checks.
    What tells them apart is whether the function that made the check was holding a stand-in.
    """
    variables = core.faults.variables_at(error)
    kind: type = Tracer
    if isinstance(error, ValueError):
        # It takes a traced array for NumPy's, which some of its functions cannot differentiate.
        if isinstance(interface := variables.get("interface"), str) and interface == "numpy":
            return True
        kind = core.Scalar  # A traced array has its true shape, so a complaint about it holds.
    return any(issubclass(type(value), kind) for value in variables.values())


def note_tensor(array: Array, requires_grad: bool) -> Array:
    """Record that a traced array stands for a tensor of `pennylane.numpy`."""
    state, storage = session(), array.storage
    state.trainable[storage], state.has_tensors = requires_grad, True
    if requires_grad:
        state.trainable_values.add(storage.scope[core.States][storage].value)
    return array


def from_pennylane(value: Any) -> Any:
    """The value as traced code holds it. Tensors become arrays, and new objects are recorded."""
    if isinstance(value, Wire):
        return value.value
    if isinstance(value, qml.numpy.tensor):
        return note_tensor(adopt(value.view(np.ndarray)), bool(value.requires_grad))
    if isinstance(value, type | RunTime) or id(value) in current()[Outside].sources:
        return value
    if plugin_spec_of(value) and tree.children(value) is None:
        return born(value)  # The trace has made it, so it needs no guard.
    return adopt(map_children(from_pennylane, value))
