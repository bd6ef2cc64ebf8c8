"""The device's class, which implements PennyLane's `Device` interface."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError

from qiln.interop.pennylane.device import execution, preprocessing
from qiln.interop.pennylane.device.derivatives import Constant, Derivatives
from qiln.interop.pennylane.device.paths import Simulation
from qiln.quantum import memory_limit
from qiln.simulators.statevector import StateVector

Batch = Sequence[Any]


def _postselect_mode(config: Any) -> Any:
    return None if config is None else config.mcm_config.postselect_mode


def _for_transforms(config: Any, circuit: Any) -> Any:
    """The configuration for a circuit that PennyLane differentiates itself, if at all."""
    order = preprocessing.derivative_order(circuit)
    if order < 2 or config.gradient_method is None:
        return config
    postselects = any(getattr(op, "postselect", None) is not None for op in circuit.operations)
    if postselects and config.gradient_method is qml.gradients.param_shift:
        raise DeviceError("parameter shifts cannot give a second derivative after a postselection")
    # With too low a `max_diff`, PennyLane would give zeros.
    return replace(config, derivative_order=max(order, config.derivative_order))


def _unzipped(pairs: Sequence[tuple[Any, Any]]) -> tuple[Batch, Batch]:
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


@qml.devices.modifiers.simulator_tracking
@qml.devices.modifiers.single_tape_support
class QilnQubit(qml.devices.Device):  # type: ignore[misc]
    """qiln's state-vector simulator as a device of PennyLane's.

    Args:
        wires: Their number or their labels. Without them, a circuit has the wires that it uses.
        shots: The default for QNodes on it. PennyLane prefers `set_shots` on the QNode.
        seed: A seed or a generator for its samples. "global" takes a seed from `np.random`.
        c_dtype: complex128, or complex64 for half the memory and about twice the speed.
    """

    pennylane_requires = ">=0.45"

    def __init__(
        self,
        wires: Any = None,
        shots: Any = None,
        seed: Any = "global",
        c_dtype: Any = np.complex128,
    ) -> None:
        super().__init__(wires=wires, shots=shots)
        self.c_dtype = np.dtype(c_dtype)
        if self.c_dtype.name not in ("complex64", "complex128"):
            raise ValueError(f"c_dtype must be complex64 or complex128, not {self.c_dtype}")
        is_global = isinstance(seed, str) and seed == "global"
        self._rng = np.random.default_rng(np.random.randint(2**31) if is_global else seed)
        self._most_qubits = StateVector(self.c_dtype.name).most_qubits(memory_limit())

    @property
    def name(self) -> str:
        return preprocessing.NAME

    def supports_derivatives(self, execution_config: Any = None, circuit: Any = None) -> bool:
        """The adjoint method gives first derivatives without shots. PennyLane shifts the rest."""
        config = execution_config
        is_ours = config is None or (
            config.gradient_method in ("best", "adjoint", "device") and config.derivative_order == 1
        )
        if not is_ours or circuit is None:
            return is_ours
        return not circuit.shots and preprocessing.derivative_order(circuit) <= 1

    supports_jvp = supports_vjp = supports_derivatives

    def setup_execution_config(self, config: Any = None, circuit: Any = None) -> Any:
        config = config or qml.devices.ExecutionConfig()
        if unknown := list(config.device_options):
            raise DeviceError(f"{self.name} has no device option {unknown[0]}")
        if config.mcm_config.mcm_method == "single-branch-statistics":
            raise DeviceError(
                f"{self.name} supports 'single-branch-statistics' only under qiln.jit"
            )
        if not self.supports_derivatives(config, circuit):
            return config if circuit is None else _for_transforms(config, circuit)
        changes: dict[str, Any] = {"gradient_method": "adjoint"}
        if config.use_device_gradient is None:
            changes["use_device_gradient"] = True
        if config.grad_on_execution is None:
            # One simulation then serves both the results and the Jacobian.
            changes["grad_on_execution"] = circuit is not None and preprocessing.has_tracked(
                circuit
            )
        is_done = all(getattr(config, name) == value for name, value in changes.items())
        return config if is_done else replace(config, **changes)

    def preprocess_transforms(self, execution_config: Any = None) -> Any:
        pipeline, config = qml.CompilePipeline(), execution_config or self.setup_execution_config()
        pipeline.add_transform(preprocessing.prepare, self.wires, config)
        if execution_config is None:
            # PennyLane looks for this step to see whether `jax.vmap` must loop. It must, since a
            # tape can have only one batch axis.
            pipeline.add_transform(qml.transforms.broadcast_expand)
        return pipeline

    def _simulation(self, tape: Any, config: Any = None) -> Simulation:
        places = execution.places_of(tape, self.wires)
        if len(places) > self._most_qubits:
            needed = self.c_dtype.itemsize << len(places)
            raise MemoryError(
                f"the state of {len(places)} qubits needs {needed} bytes, but there are "
                f"{memory_limit()}"
            )
        return Simulation(places, self.c_dtype, self._rng, _postselect_mode(config) == "fill-shots")

    def _execute(self, tape: Any, config: Any) -> Any:
        pads = _postselect_mode(config) == "pad-invalid-samples"
        return execution.execute(tape, self._simulation(tape, config), pads)

    def execute(self, circuits: Batch, execution_config: Any = None) -> Batch:
        return tuple(self._execute(tape, execution_config) for tape in circuits)

    def _derivatives(self, tape: Any, config: Any) -> Derivatives | Constant:
        if tape.trainable_params:
            return Derivatives(tape, self._simulation(tape, config))
        is_for_jax = config is not None and config.interface == qml.math.Interface.JAX_JIT
        return Constant(self._execute(tape, config), len(tape.measurements), is_for_jax)

    def _jacobians(self, circuits: Batch, config: Any) -> tuple[Batch, Batch]:
        return _unzipped([self._derivatives(tape, config).jacobian() for tape in circuits])

    def _jvps(self, circuits: Batch, tangents: Batch, config: Any) -> tuple[Batch, Batch]:
        pairs = zip(circuits, tangents, strict=True)
        return _unzipped([self._derivatives(tape, config).jvp(given) for tape, given in pairs])

    def _vjps(self, circuits: Batch, cotangents: Batch, config: Any) -> tuple[Batch, Batch]:
        pairs = zip(circuits, cotangents, strict=True)
        return _unzipped([self._derivatives(tape, config).vjp(given) for tape, given in pairs])

    # A tracker counts each of these, so none calls another.

    def compute_derivatives(self, circuits: Batch, execution_config: Any = None) -> Batch:
        return self._jacobians(circuits, execution_config)[1]

    def execute_and_compute_derivatives(
        self, circuits: Batch, execution_config: Any = None
    ) -> Batch:
        return self._jacobians(circuits, execution_config)

    def compute_jvp(self, circuits: Batch, tangents: Batch, execution_config: Any = None) -> Batch:
        return self._jvps(circuits, tangents, execution_config)[1]

    def execute_and_compute_jvp(
        self, circuits: Batch, tangents: Batch, execution_config: Any = None
    ) -> Batch:
        return self._jvps(circuits, tangents, execution_config)

    def compute_vjp(
        self, circuits: Batch, cotangents: Batch, execution_config: Any = None
    ) -> Batch:
        return self._vjps(circuits, cotangents, execution_config)[1]

    def execute_and_compute_vjp(
        self, circuits: Batch, cotangents: Batch, execution_config: Any = None
    ) -> Batch:
        return self._vjps(circuits, cotangents, execution_config)
