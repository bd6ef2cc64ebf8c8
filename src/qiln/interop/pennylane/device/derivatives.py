"""The Jacobian of a tape and its products, by the simulator's adjoint sweep or by forward mode."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pennylane.exceptions import DeviceError

from qiln.interop.pennylane.device.encoding import Encoding, Queue
from qiln.interop.pennylane.device.execution import alone_or_tuple, measures_midway
from qiln.interop.pennylane.device.paths import Simulation
from qiln.interop.pennylane.device.readouts import Readout, readout_of
from qiln.ir import tree
from qiln.simulators.statevector import programs


class _Point:
    """The final state of one queue, and its derivative by the tape's parameters."""

    def __init__(self, encoding: Encoding, queue: Queue, simulation: Simulation) -> None:
        self._encoding, self._queue = encoding, queue
        self.state = self._final = simulation.evolve(queue)
        if encoding.projects:
            self._scale = 1 / (float(np.linalg.norm(self._final)) or math.nan)
            self.state = self._final * self._scale

    def _normalising(self, vector: np.ndarray) -> Any:
        """The derivative of `final / |final|`, which is its own transpose."""
        if not self._encoding.projects:
            return vector
        return (vector - self.state * np.vdot(self.state, vector).real) * self._scale

    def pull_back(self, back: np.ndarray) -> np.ndarray:
        found = programs.pull_back(self._normalising(back), self._final, *self._queue)
        return self._encoding.cotangents(*found)

    def push_forward(self, params: np.ndarray) -> Any:
        tangents = self._encoding.tangents(params)
        return self._normalising(programs.push_forward(self._final, *tangents, *self._queue))


class Constant(NamedTuple):
    """Stands in for `Derivatives` if the tape has no trainable parameter, whatever it measures."""

    results: Any
    measurements: int
    is_for_jax: bool

    def jacobian(self) -> tuple[Any, Any]:
        # PennyLane declares empty tuples to JAX, but its own products need empty arrays.
        empty = () if self.is_for_jax else np.zeros(0)
        return self.results, alone_or_tuple([empty] * self.measurements)

    def jvp(self, tangents: Sequence[Any]) -> tuple[Any, Any]:
        return self.results, tree.map_leaves(np.zeros_like, self.results)

    def vjp(self, cotangents: Any) -> tuple[Any, Any]:
        return self.results, ()


class Derivatives:
    """Each method gives the tape's results, and then the derivative, in PennyLane's nesting."""

    def __init__(self, tape: Any, simulation: Simulation) -> None:
        if tape.shots or measures_midway(tape):
            what = "shots" if tape.shots else "mid-circuit measurements that are not deferred"
            raise DeviceError(f"the adjoint method of qiln.qubit does not support {what}")
        self._simulation, self._trainable = simulation, list(tape.trainable_params)
        self._encoding = encoding = Encoding(simulation.places, tape.operations)
        for k in self._trainable:
            if not encoding.is_number(k):
                owner = tape.par_info[k]["op"].name
                raise DeviceError(
                    f"the adjoint method of qiln.qubit cannot differentiate this {owner} as it is. "
                    "Execute the tape with pennylane.execute, or leave it out of trainable_params"
                )
        self._queues = encoding.queues()
        self._readouts = [readout_of(each, simulation.places) for each in tape.measurements]
        self._results: list[list[Any]] = []

    def _points(self) -> Iterator[_Point]:
        """The items of the batch, one state at a time."""
        for queue in self._queues:
            point = _Point(self._encoding, queue, self._simulation)
            self._results.append([r.result(r.moments(point.state, {})) for r in self._readouts])
            yield point

    def _by_measurement(self, batch: Sequence[Sequence[Any]], axis: int = 0) -> Sequence[Any]:
        if not self._encoding.is_batched:
            return batch[0]
        return [np.stack(items, axis) for items in zip(*batch, strict=True)]

    def _with_results(self, derivative: Any) -> tuple[Any, Any]:
        return alone_or_tuple(self._by_measurement(self._results)), derivative

    def _tangents(self, point: _Point, trainable: Any) -> list[Any]:
        params = np.zeros(self._encoding.parameter_count)
        params[self._trainable] = trainable
        tangent = point.push_forward(params)
        return [each.tangent(point.state, tangent) for each in self._readouts]

    def _by_rows(self, point: _Point, readout: Readout) -> np.ndarray:
        size = math.prod(readout.shape)
        units = (np.eye(1, size, k).reshape(readout.shape) for k in range(size))
        rows = np.array([point.pull_back(readout.back(point.state, unit)) for unit in units])
        return rows.T[self._trainable].reshape(len(self._trainable), *readout.shape)

    def _jacobians(self, point: _Point) -> list[np.ndarray]:
        """For each measurement, an array whose first axis runs over the trainable parameters."""
        count = len(self._trainable)
        # Reverse mode takes a sweep for each output, and forward mode one for each parameter.
        if sum(math.prod(each.shape) for each in self._readouts) <= count:
            return [self._by_rows(point, each) for each in self._readouts]
        columns = [self._tangents(point, np.eye(1, count, k)[0]) for k in range(count)]
        return [np.array(items) for items in zip(*columns, strict=True)]

    def jacobian(self) -> tuple[Any, Any]:
        found = self._by_measurement(list(map(self._jacobians, self._points())), axis=1)
        nested = [alone_or_tuple(list(map(np.asarray, each))) for each in found]
        return self._with_results(alone_or_tuple(nested))

    def jvp(self, tangents: Sequence[Any]) -> tuple[Any, Any]:
        given = np.array(tangents, float).reshape(len(self._trainable))
        found = self._by_measurement([self._tangents(point, given) for point in self._points()])
        return self._with_results(alone_or_tuple(list(map(np.asarray, found))))

    def vjp(self, cotangents: Any) -> tuple[Any, Any]:
        readouts, batch = self._readouts, len(self._queues)
        if len(readouts) == 1:
            is_wrapped = isinstance(cotangents, tuple) and len(cotangents) == 1
            cotangents = cotangents if is_wrapped else (cotangents,)
        given = [np.array(np.real(each), float) for each in cotangents]
        # `jax.jacobian` passes many cotangents at once, along an axis in front.
        extra = given[0].ndim - len(readouts[0].shape) - self._encoding.is_batched
        front = np.broadcast_shapes(*(each.shape[: max(extra, 0)] for each in given))
        count = math.prod(front)
        given = [
            each.reshape(count, batch, *r.shape) for each, r in zip(given, readouts, strict=True)
        ]
        total = np.zeros((count, self._encoding.parameter_count))
        for item, point in enumerate(self._points()):
            for k in range(count):
                pairs = zip(readouts, (each[k, item] for each in given), strict=True)
                backs = (readout.back(point.state, part) for readout, part in pairs if part.any())
                if (first := next(backs, None)) is not None:
                    total[k] += point.pull_back(sum(backs, first))
        found = total.T[self._trainable].reshape(len(self._trainable), *front)
        return self._with_results(tuple(found))
