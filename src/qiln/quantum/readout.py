"""From a state to the results of final measurements.

Each measurement first gives a `Tally`. Without shots that holds *moments*, which are linear in the
density matrix, and so can be averaged over paths and differentiated by shifts. With shots it holds
a sample for each shot, from which the moments follow.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.jit import dtype, fresh, operand_of, rank, unified, values_in, with_values
from qiln.api.lax import run as call_with
from qiln.ir import COMPLEX128, FLOAT64, INT64, Node, Operand, named
from qiln.quantum.devices import Run
from qiln.quantum.known_arrays import array, insist, known, length, traced
from qiln.quantum.measurements import Measurement
from qiln.quantum.observables import run_time_range
from qiln.quantum.operations import operands_of
from qiln.trace.calls import aware
from qiln.trace.core import as_size, current
from qiln.trace.values import Deferred

SAMPLED = ("sample", "counts")


@dataclass(frozen=True, eq=False)
class Tally:
    """Samples are the numbers of basis states if they have a `width` in bits, and else values."""

    kind: str
    data: Any
    width: Any = None
    all_outcomes: Any = None


@aware
def forbid(reason: str, *values: Any) -> None:
    trace = current()
    if trace.derivatives.order:
        operands = [v if hasattr(v, "type") else operand_of(v) for v in values]
        trace.add(Node(ops.Forbidden(reason), operands, (), location=trace.location))


@aware
def weighted(result: Any, weight: Any, total: Any = None) -> Any:
    """`total + weight * result` for the numbers and arrays of two trees."""

    def scaled(value: Any) -> Any:
        product = np.multiply(value, weight)
        return product.astype(value.dtype) if rank(value) and dtype(value).kind in "fc" else product

    result = unified(result)
    parts = list(map(scaled, values_in(result, "the result of a QNode")))
    if total is not None:
        parts = list(map(np.add, values_in(unified(total), ""), parts))
    return with_values(result, parts)


def numbers_of(bits: Any) -> Any:
    """The number of the basis state with these bits, along the last axis."""
    count = bits.shape[-1]
    return np.sum(bits << (count - 1 - array(run_time_range(count), INT64)), axis=-1)


def bits_at(index: Any, positions: Any, count: Any) -> Any:
    """Each index's bits on these wires, along a new last axis."""
    return index[..., None] >> (count - 1 - positions) & 1


def probabilities(state: Operand, positions: Any) -> Any:
    size = as_size(np.left_shift(1, length(positions)))
    return fresh(
        ops.values(current(), ops.BASIS, state, state, operands_of([positions], INT64), size)
    )


def pauli_values(state: Operand, flips: Any, signs: Any) -> Any:
    masks = operands_of([flips, signs], INT64)
    return fresh(ops.values(current(), ops.PAULIS, state, state, masks, masks[0].shape[0]))


def _density_matrix(run: Run, state: Operand, positions: Any) -> Any:
    every = traced(array(run_time_range(run.count), INT64))
    others = every[~np.any(every[:, None] == positions, axis=1)]

    def offsets(wires: Any) -> Any:
        count = length(wires)
        index = call_with(np.arange, 1 << count)
        bits = bits_at(index, array(run_time_range(count), INT64), count)
        return np.sum(bits << (run.count - 1 - wires), axis=1)

    rows = fresh(state)[offsets(positions)[:, None] + offsets(others)]
    return rows @ rows.conj().T


def moments(run: Run, state: Operand, request: Measurement) -> Any:
    """The exact ones."""
    kind, source, data = request.kind, request.source, [known(part) for part in request.data]
    if kind == "state":
        return fresh(state)
    if source == "value":
        return from_samples(tally_of_values(request, 1))
    if kind == "density_matrix":
        return _density_matrix(run, state, data[0])
    if kind == "probs":
        return probabilities(state, data[0])
    if source == "projector":
        first = second = probabilities(state, data[1])[numbers_of(data[0])]
    elif source == "matrix":
        product = _density_matrix(run, state, data[1]) @ data[0]
        first, second = np.trace(product).real, kind == "var" and np.sum(product.T * data[0]).real
    else:
        first, second = np.sum(pauli_values(state, *data[1:]) * data[0]), None
        if kind == "var":
            weights, masks = operands_of(data[:1], FLOAT64), operands_of(data[1:], INT64)
            image = fresh(ops.combined(current(), ops.PAULIS, state, weights[0], masks))
            second = np.sum(image.real**2 + image.imag**2, dtype=FLOAT64)
    return first if kind == "expval" else array([first, second])


def tally_of_values(request: Measurement, shots: Any) -> Tally:
    """What the function has computed is the same for all the shots of one path."""
    (value,), width = request.data, None
    if request.kind in ("probs", "counts") and (rank(value) or request.kind == "probs"):
        value = (value if rank(value) else value[None]).astype(INT64)
        message = f"{request.kind} takes a list of outcomes, each 0 or 1"
        insist(np.all(value >> 1 == 0), ValueError, message)
        value, width = numbers_of(value), length(value)
    samples = call_with(np.full, (shots, *np.shape(value)), value)
    return Tally(
        request.kind,
        samples,
        width,
        request.all_outcomes and (0, 1) if width is None else request.all_outcomes,
    )


def from_samples(tally: Tally) -> Any:
    """The moments that a tally's samples give."""
    samples = tally.data
    if tally.kind == "probs":
        return np.bincount(samples, minlength=1 << tally.width) / length(samples)
    if tally.kind in ("expval", "var"):
        mean = np.mean(samples, axis=0)
        return mean if tally.kind == "expval" else array([mean, np.mean(samples * samples, axis=0)])
    return samples


@named("count_samples")
def _counted(samples: np.ndarray, width: int | None, outcomes: Any) -> dict[Any, int]:
    found = Counter(samples.tolist())
    if width is not None:
        keys = range(1 << width) if outcomes else sorted(found)
        return {format(key, f"0{width}b"): found[key] for key in keys}
    possible = () if not np.ndim(outcomes) else np.asarray(outcomes, samples.dtype).tolist()
    return {key: found[key] for key in sorted({*found, *possible})}


class _Counts(Deferred):
    python_type = dict

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *args: Any) -> Any:
        current().refuse(
            "counts can only be returned or printed. Use sample or probs to compute with"
        )

    __getitem__ = __iter__ = __len__ = __contains__ = _refuse


def result_of(tally: Tally) -> Any:
    """From moments, or from the samples of `sample` and `counts`."""
    kind, data, width = tally.kind, tally.data, tally.width
    if kind == "counts":
        return _Counts(_counted, data, width, tally.all_outcomes)
    if kind == "sample" and width is not None:
        return bits_at(data, array(run_time_range(width), INT64), width)
    return data[1] - data[0] * data[0] if kind == "var" else data


def averaged(tally: Tally) -> Tally:
    """A tally of samples as one of moments, unless the samples are what is wanted."""
    return tally if tally.kind in SAMPLED else replace(tally, data=from_samples(tally), width=None)


def idle(run: Run, requests: Sequence[Measurement], shots: Any) -> list[Tally]:
    """What `null.qubit` gives: zeros, and the probabilities and amplitudes of |0...0>."""
    tallies = []
    for request in requests:
        kind, width = request.kind, length(request.data[0]) if request.source == "wires" else None
        if request.source == "value":
            tallies.append(averaged(tally_of_values(request, 1 if shots is None else shots)))
        elif kind in SAMPLED:
            samples = call_with(np.zeros, shots, FLOAT64 if width is None else INT64)
            tallies.append(Tally(kind, samples, width, request.all_outcomes and width is not None))
        elif width is None:
            tallies.append(Tally(kind, np.float64(0) if kind == "expval" else traced(np.zeros(2))))
        else:
            first = call_with(np.eye, 1, 1 << width)[0]
            amplitudes = first if kind == "probs" else first.astype(COMPLEX128)
            tallies.append(
                Tally(kind, np.outer(amplitudes, first) if kind == "density_matrix" else amplitudes)
            )
    return tallies
