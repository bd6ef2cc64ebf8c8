"""QNodes. To `jit`, `grad` and `vmap` one is an ordinary function."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, Self

from qiln.api.core import born_if_traced
from qiln.api.jit import is_part_of_trace, pickled_as, transformed
from qiln.api.pickling import Portable, Saved
from qiln.quantum.devices import Device
from qiln.quantum.execution import Execution, Settings
from qiln.quantum.jobs import Export
from qiln.trace.calls import Direct, Interpreted, aware, call, held_by
from qiln.trace.control import describe
from qiln.trace.core import active, current

Function = Callable[..., Any]
_DIFF_METHODS = ("best", "adjoint", "backprop", "parameter-shift", "finite-diff", None)
_MCM_METHODS = (None, "one-shot", "single-branch-statistics", "tree-traversal", "deferred")
_POSTSELECT_MODES = (None, "fill-shots", "hw-like")
_FROM_DEVICE: Any = object()


@pickled_as("qnode")
def _called(qnode: QNode, _: None, args: Any, kwargs: Any) -> Any:
    return call(qnode, args, kwargs)


@aware
class QNode(Interpreted, Portable, kind="qnode"):
    """A quantum function on a device. Called outside a compiled function, it compiles.

    Args:
        diff_method: "adjoint", "parameter-shift", "finite-diff" or None. "best" is the first
            without shots and the second with them. "backprop" is another name for "adjoint".
        mcm_method: "tree-traversal", or "deferred", gives the exact average over all outcomes of
            mid-circuit measurements. Otherwise each shot, or each call without shots, samples them.
        postselect_mode: "hw-like" drops the shots that fail a postselection. Otherwise they are
            repeated.
        shots: In place of the device's. Several numbers give a tuple with a result for each,
            and a pair among them is a number and its copies.
        gradient_kwargs: `{"h": step}` for finite differences.
        interface: Taken for PennyLane's sake. Arguments and results are always NumPy's.
    """

    __slots__ = ("_settings",)  # `functools.wraps` does not hand a slot on.
    applies_gates = True

    def __init__(
        self,
        func: Function,
        device: Device,
        interface: str | None = "auto",
        diff_method: str | None = "best",
        *,
        shots: Any = _FROM_DEVICE,
        mcm_method: str | None = None,
        postselect_mode: str | None = None,
        gradient_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(func) or not isinstance(device, Device):
            found = f"{describe(func)} and {describe(device)}"
            raise TypeError(f"QNode takes a function and a device, not {found}")
        for value, name, known in (
            (diff_method, "diff_method", _DIFF_METHODS),
            (mcm_method, "mcm_method", _MCM_METHODS),
            (postselect_mode, "postselect_mode", _POSTSELECT_MODES),
        ):
            if value not in known:
                raise ValueError(f"{name} must be one of {list(known)}, not {value!r}")
        options = dict(gradient_kwargs or {})
        step = options.pop("h", None)
        if options:
            raise ValueError(f"gradient_kwargs takes only 'h', not {list(options)}")
        functools.update_wrapper(self, func, updated=())
        shots = device.shots if shots is _FROM_DEVICE else shots
        self.func, drops = func, postselect_mode == "hw-like"
        self._settings = Settings(device, shots, diff_method, mcm_method, step, drops_shots=drops)
        born_if_traced(self)

    def _saved(self) -> Saved:
        device, shots, diff_method, mcm_method, step, passes, drops, *_ = self._settings
        settings = {"shots": shots, "diff_method": diff_method, "mcm_method": mcm_method}
        settings |= {"postselect_mode": "hw-like"} if drops else {}
        return settings | {"gradient_kwargs": {"h": step}, "passes": passes}, (self.func, device)

    def _restore(self, *held: Any, **settings: Any) -> None:
        passes = settings.pop("passes")
        super()._restore(*held, **settings)
        self._settings = self._settings._replace(passes=passes)

    def _arrived(self) -> None:
        self._is_copy = True

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        # The copy must not share the compiled function that is cached on this one.
        vars(other).update((k, v) for k, v in vars(self).items() if k != "__transformed__")
        other._settings = self._settings
        return other

    @property
    def device(self) -> Device:
        return self._settings.device

    @property
    def shots(self) -> Any:
        return self._settings.shots

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_part_of_trace():
            return transformed(_called, self)(*args, **kwargs)
        function = held_by(self, "func")
        name = getattr(self, "__name__", "circuit")
        kind = Export if current().options.exporting else Execution
        return kind(self._settings, name, lambda: call(function, args, kwargs)).result()

    def __repr__(self) -> str:
        return f"<QNode {getattr(self, '__name__', '')} on {self.device.name}>"


@aware
def qnode(device: Device, *args: Any, **options: Any) -> Callable[[Function], QNode]:
    """The decorator that makes a `QNode`, with that class's options."""
    return Direct(lambda func: QNode(func, device, *args, **options))


@aware
def set_shots(qnode: Any = None, shots: Any = _FROM_DEVICE) -> Any:
    """A copy of a QNode with other shots, a run-time value or None. It is also a decorator."""
    if not isinstance(qnode, QNode):
        # As a decorator, it gets the shots first.
        count = qnode if shots is _FROM_DEVICE else shots
        if callable(qnode):
            raise TypeError(f"set_shots takes a QNode, not {describe(qnode)}. Put it above @qnode")
        return Direct(
            lambda each: set_shots(each if isinstance(each, QNode) else Direct(each), count)
        )
    if shots is _FROM_DEVICE:
        raise TypeError("set_shots needs the number of shots, or None")
    return changed(qnode, shots=shots)


def changed(qnode: QNode, passes: tuple[tuple[str, ...], ...] = (), **settings: Any) -> QNode:
    """A copy with other settings, and more passes."""
    other = copy.copy(qnode)
    other._settings = qnode._settings._replace(passes=qnode._settings.passes + passes, **settings)
    if active.get() is not None:
        other.func = held_by(qnode, "func")
    return born_if_traced(other)
