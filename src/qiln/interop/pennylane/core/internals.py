"""Every use of what PennyLane and autoray do not document.

A few of their functions are *diverted* while a trace uses PennyLane. Each keeps its identity, since
many are imported by name, and gets code that sends the tracing thread to a replacement and all
other threads to a copy of the original.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

import autoray
import pennylane as qml
from pennylane.queuing import AnnotatedQueue, QueuingManager

from qiln.ir import CompileError
from qiln.trace.core import Array, Scalar, active
from qiln.trace.values import running_plugin

SUPPORTED = ("0.45",)
"""The series of PennyLane that all of this is known to fit."""
STATE = ("data", "scalar", "operands", "_coeffs", "_hyperparameters")
"""The attributes of an operator that can change its meaning. The others are fixed, or caches."""
QNODE_STATE = (
    "device", "diff_method", "execute_kwargs", "gradient_kwargs", "_shots", "_compile_pipeline",
)  # fmt: skip
DEVICE_STATE = ("_wires", "_rng")
CACHES = frozenset(
    ("_batch_size", "_ndim_params", "_pauli_rep", "_hash", "_overlapping_ops", "mo_coefficients")
)
"""What PennyLane sets on an object as it uses it."""

_lock = threading.Lock()
_traces = 0
_originals: dict[FunctionType, FunctionType] = {}


def _is_supported() -> bool:
    return ".".join(qml.__version__.split(".")[:2]) in SUPPORTED


def require_supported() -> None:
    if not _is_supported():
        raise CompileError(
            f"qiln compiles programs of PennyLane {' and '.join(SUPPORTED)}, but this is "
            f"{qml.__version__}. Install qiln[pennylane]"
        )
    if qml.capture.enabled():
        raise CompileError("PennyLane's program capture is for JAX. Call capture.disable() first")


def _targets() -> dict[str, FunctionType]:
    """The functions to divert, under the names that `divert` gets their replacements by."""
    found = {
        "push": QueuingManager.add_active_queue,
        "pop": QueuingManager.remove_active_queue,
        "recording": QueuingManager.recording,
        "active_context": QueuingManager.active_context,
        "stop_recording": QueuingManager.stop_recording.__wrapped__,
        "append": QueuingManager.append,
        "enter": AnnotatedQueue.__enter__,
        "exit": AnnotatedQueue.__exit__,
        "is_abstract": qml.math.is_abstract,
        "set_index": inspect.unwrap(qml.math.set_index),
        "is_tensor": qml.typing._is_jax,
        "labels": qml.wires._process,
        "array_function": autoray.autoray.get_lib_fn,
        "norm": qml.math.norm.__wrapped__,
        "expm": qml.math.expm.__wrapped__,
        "execute": qml.execute,
        "outcome_truth": qml.ops.MeasurementValue.__bool__,
        "call_qnode": qml.QNode.__call__,
        "call_grad": qml.grad.__call__,
        "call_jacobian": qml.jacobian.__call__,
    }
    return {name: getattr(each, "__func__", each) for name, each in found.items()}


def _forward(*args: Any, _qiln: Any, **kwargs: Any) -> Any:
    return _qiln(args, kwargs)


def _forward_generator(*args: Any, _qiln: Any, **kwargs: Any) -> Iterator[Any]:
    yield from _qiln(args, kwargs)


def _copy(function: FunctionType) -> FunctionType:
    code = function.__code__
    original = FunctionType(code, function.__globals__, code.co_name, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    return original


def _redirect(function: FunctionType, target: Callable[[Any, Any], Any]) -> None:
    """The new code cannot have a closure, so it gets its target from a keyword's default."""
    # In this order, and the reverse to restore it, the function works at every moment.
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_qiln": target}
    stub = _forward_generator if inspect.isgeneratorfunction(function) else _forward
    function.__code__ = stub.__code__


def _divert(function: FunctionType, replacement: Callable[..., Any]) -> None:
    original = _originals[function] = _copy(function)

    def choose(args: Any, kwargs: Any) -> Any:
        if active.get() is None or running_plugin() is None:
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    _redirect(function, choose)


def extend_specs(replacement: Callable[..., Any]) -> None:
    """`specs` has no hook for a compiler other than Catalyst, so it is diverted for good."""
    function = qml.specs
    with _lock:
        if _is_supported() and function.__code__ is not _forward.__code__:
            function.__signature__, original = inspect.signature(function), _copy(function)
            _redirect(function, lambda args, kwargs: replacement(original, *args, **kwargs))


def divert(replacements: Mapping[str, Callable[..., Any]]) -> None:
    """Each replacement gets the original, and then its arguments. Pair this with `restore`."""
    global _traces
    with _lock:
        if not _traces:  # Traces in several threads share one diversion.
            for kind in (Array, Scalar):
                autoray.register_backend(kind, "numpy")
            for name, function in _targets().items():
                _divert(function, replacements[name])
        _traces += 1


def restore() -> None:
    global _traces
    with _lock:
        _traces -= 1
        while _originals and not _traces:
            function, original = _originals.popitem()
            function.__code__ = original.__code__
            function.__kwdefaults__ = original.__kwdefaults__


def records_in_this_thread(_: Any = None) -> bool:
    """Whether the caller of a compiled function is in a queue of PennyLane's own."""
    return bool(QueuingManager._active_contexts) and bool(AnnotatedQueue._lock._is_owned())


def is_autoray(function: Any) -> bool:
    return str(getattr(function, "__module__", None)).startswith("autoray")


def shots_of(qnode: Any, kwargs: dict[str, Any]) -> Any:
    """The shots of a call. If they are among its keywords, they are removed from there."""
    return qml.measurements.Shots(qnode._get_shots(kwargs))


def generator_of(device: Any) -> Any:
    return getattr(device, "_rng", None)


def snapshots_of(device: Any) -> dict[Any, Any] | None:
    """The dict for the device's snapshots, if `pennylane.snapshots` is running a QNode on it."""
    debugger = getattr(device, "_debugger", None)
    is_taking = debugger is not None and debugger.active and device.name != "null.qubit"
    return device._debugger.snapshots if is_taking else None


def is_plain_simulator(device: Any) -> bool:
    """A transform such as `add_noise` gives a device of a subclass, with the same name."""
    kind = type(device)
    known = {
        ("pennylane.devices.default_qubit", "DefaultQubit"),
        ("pennylane.devices.null_qubit", "NullQubit"),
        ("pennylane_lightning.lightning_qubit.lightning_qubit", "LightningQubit"),
        ("qiln.interop.pennylane.device.qubit_device", "QilnQubit"),
    }
    return (kind.__module__, kind.__name__) in known


def transforms_of(pipeline: Any) -> list[Any]:
    """The list that a pipeline keeps, and changes in place."""
    return pipeline._compile_pipeline  # type: ignore[no-any-return]


def wire_order(tape: Any) -> list[Any]:
    """The order that a simulator without wires of its own gives to the tape's wires."""
    places = tape._get_standard_wire_map()
    return sorted(tape.wires) if places is None else [w for w in places if w in tape.wires]


def sample_dtype(measurement: Any) -> Any:
    return measurement._dtype


def mutual_wires(measurement: Any) -> Any:
    """The two sets of wires of a mutual information."""
    return measurement.raw_wires


def derivative_options(derivative: Any) -> tuple[Any, dict[str, Any]]:
    """The function of a `grad`, `jacobian` or `value_and_grad`, and its options."""
    options = {"argnums": derivative._argnums, "method": derivative._method, "h": derivative._h}
    return derivative._func, options


def control_flow(value: Any) -> tuple[str, ...] | None:
    """If this is a loop or a branch, its maker and the attributes that hold its parts."""
    return {
        "ForLoopCallable": ("for_loop", "start", "stop", "step", "body_fn"),
        "WhileLoopCallable": ("while_loop", "cond_fn", "body_fn"),
        "CondCallable": ("cond", "preds", "branch_fns", "otherwise_fn"),
    }.get(type(value).__name__)


def take_for_numpys(kind: type) -> None:
    """Has `pennylane.math` use NumPy's functions for this class of traced arrays too."""
    autoray.register_backend(kind, "numpy")
