"""`pennylane.numpy` and `pennylane.math` on traced values. Both come down to NumPy's functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import pennylane as qml

from qiln.api.core import Function
from qiln.interop.pennylane.core.marshalling import from_pennylane, note_tensor
from qiln.interop.pennylane.core.session import session
from qiln.ir import Action, Operand, Var, tree
from qiln.trace import core
from qiln.trace.calls import Direct, call
from qiln.trace.core import Array, Provenance, States, Tracer, current, holds_tracer, is_numerical
from qiln.trace.outside import Outside
from qiln.trace.values import Journal


def _plain(tensor: Any) -> Any:
    return tensor.view(np.ndarray)


def _requires_grad(tensor: Any) -> bool:
    return bool(tensor.requires_grad)


def admit_tensor(source: core.Source, dynamic: bool | None, axes: core.Axes) -> Array:
    """A tensor from outside enters as a plain array, with a guard on its `requires_grad`."""
    outside = current()[Outside]
    outside.step(Action.HAS_TYPE, source, type(source.value))
    outside.guard(source, _requires_grad)
    array = outside.admit(outside.fetch(Action.CALL, source, _plain, source.name), dynamic, axes)
    return note_tensor(array, _requires_grad(source.value))


def is_tensor(value: Any) -> bool:
    return isinstance(value, Array) and value.storage in session().trainable


def requires_grad(value: Any) -> bool | None:
    """The value's `requires_grad`. None for a computed value, since tracing does not track it."""
    trace = current()
    if is_tensor(value):
        return session().trainable[value.storage]
    if isinstance(value, Array):
        is_input = any(each.storage is value.storage for each in trace[Outside].parameters)
        return None if value.dtype.kind in "fc" and not is_input else False
    if isinstance(value, Tracer) and not value.weak and value.dtype.kind in "fc":
        return False if value.read() in trace[Provenance].inputs else None
    return False


def is_trained(value: Any) -> bool:
    """Whether a gate's parameter comes from a trainable tensor, or is being differentiated."""
    if not isinstance(value, Tracer) or value.dtype.kind not in "fc":
        return False
    trace, seen, todo = current(), set[Any](), [value.read()]
    # Walk back through the value's definitions, and from a loop's carry to its initial value.
    while todo:
        if (var := todo.pop()) in session().trainable_values or var in trace.derivatives.perturbed:
            return True
        if isinstance(var, Var) and var not in seen:
            seen.add(var)
            todo += trace.definitions[var].uses if var in trace.definitions else ()
            if scope := trace[Provenance].loop_params.get(var):
                todo += [
                    before for before, param in scope[core.CarriedArrays].values() if param is var
                ]
                todo += _first_values(scope, var)
    return False


def _first_values(loop: core.Scope, param: Var) -> Iterator[Operand]:
    """What the variable that a loop carries in this parameter held before the loop."""
    for place, before in loop[Journal].items():
        entry = loop.memo.entries.get(place, loop.memo.entries.get(place.name))
        for new, old in zip(tree.leaves(entry), tree.leaves(before), strict=False):
            if isinstance(new, Array) and new.storage in loop[States]:
                is_it = loop[States][new.storage].value is param
            else:
                is_it = isinstance(new, core.Scalar) and new.content is param
            if is_it and isinstance(old, Tracer):
                with current().at(loop.parent or loop):
                    found = old.read()
                yield found


def tensor_attribute(value: Tracer, name: str) -> Any:
    """The attributes that PennyLane's tensors have beyond those of NumPy's arrays."""
    if name in ("numpy", "unwrap"):
        return Direct(lambda: value if value.extents else value.item())
    if name == "requires_grad":
        if (answer := requires_grad(value)) is None:
            current().refuse(
                "requires_grad of a computed value is not known in a compiled function"
            )
        if is_tensor(value):
            return answer
    return value.__getattr__(name)


@cache
def _numpy_functions() -> dict[int, Any]:
    found = {id(qml.numpy.tensor): np.asarray}
    for theirs, ours in (
        (qml.numpy, np),
        (qml.numpy.linalg, np.linalg),
        (qml.numpy.fft, np.fft),
        (qml.numpy.random, np.random),
    ):
        for name, function in vars(theirs).items():
            if callable(function) and name in dir(ours) and not name.startswith("_"):
                found[id(function)] = getattr(ours, name)
    return found


def numpy_function(function: Any) -> Any:
    """NumPy's function of the same name, if this is one of `pennylane.numpy`."""
    return _numpy_functions().get(id(function))


def call_numpy(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call NumPy's function for one of `pennylane.numpy`, and set the result's trainability."""
    kwargs = dict(kwargs)
    trainable = kwargs.pop("requires_grad", None)
    result = call(function, args, kwargs)
    if not isinstance(result, Array):
        return result
    # Trainability belongs to the storage, so a view that should differ in it must be a copy.
    shares = any(getattr(each, "storage", None) is result.storage for each in args)
    if shares and trainable is not None and requires_grad(result) != trainable:
        result = result.copy()
    # A view keeps its base's flag, and a result of traced values gets none of its own.
    elif shares or (trainable is None and holds_tracer(list(args))):
        return result
    return note_tensor(result, trainable is None or bool(trainable))


def _scatter(indices: Any, values: Any, shape: Any) -> Any:
    made = call(np.zeros, [shape, values.dtype], {})
    made[indices] = values
    return made


_OWN: dict[str, Function] = {
    "gather": lambda values, indices: values[call(np.asarray, [indices], {})],
    "scatter": _scatter,
    "entr": lambda values: -np.sum(values * np.log(values), axis=-1),
}
"""PennyLane's versions of these hand their arguments to NumPy as concrete arrays."""


def array_function(original: Function, backend: str, name: str) -> Any:
    """Takes the place of autoray's look-up of a function."""
    plain = original(backend, name)
    if backend not in ("numpy", "builtins", "autograd") or isinstance(plain, type):
        return plain

    def function(*args: Any, **kwargs: Any) -> Any:
        if not holds_tracer((args, kwargs)):
            return plain(*args, **kwargs)
        found = _OWN.get(name) or original("numpy", name)
        if name in _OWN or is_numerical(found):
            args, kwargs = from_pennylane((args, kwargs))
        return call(found, args, kwargs) if is_numerical(found) else found(*args, **kwargs)

    return function if callable(plain) else plain


def instead_of_scipy(function: Function) -> Function:
    """A replacement for a function of `pennylane.math` that would call SciPy."""

    def replacement(plain: Any, tensor: Any, like: Any = None, **options: Any) -> Any:
        if not holds_tracer(tensor):
            return plain(tensor, like, **options)
        with session().control(False):
            return call(function, [call(np.asarray, [from_pennylane(tensor)], {})], options)

    return replacement


def set_index(plain: Any, array: Any, idx: Any, val: Any, like: Any = None) -> Any:
    """A plain array cannot hold a traced value, but PennyLane goes on with the one it gets back."""
    if not holds_tracer((array, idx, val)):
        return plain(array, idx, val, like)
    array, idx, val = from_pennylane((array, idx, val))
    array[idx] = val
    return array


def int_to_binary(integer: Any, width: Any) -> Any:
    """PennyLane's version takes anything that is not a real int for an array."""
    shifts = call(np.arange, [width - 1, -1, -1], {})
    return call(np.asarray, [integer], {})[..., None] >> shifts & 1
