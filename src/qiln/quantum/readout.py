"""From a state to the results of final measurements.

Each measurement first gives a `Tally`. Without shots that holds *moments*, which are linear in the
density matrix, and so can be averaged over paths and differentiated by shifts. With shots it holds
a sample for each shot, from which the moments follow.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from qiln import ops
from qiln.api.core import dtype, escaped, fresh, operand_of, rank, unified, values_in, with_values
from qiln.api.lax import run as call_with
from qiln.ir import COMPLEX128, FLOAT64, INT64, named, tree
from qiln.ops import FinalKind, finals
from qiln.quantum.known_arrays import array, indices, insist, known, length, traced
from qiln.quantum.measurements import Measurement
from qiln.simulators import State
from qiln.trace.calls import aware, call, get_attribute
from qiln.trace.control import select
from qiln.trace.core import Retrace, Tracer, as_size, current, is_number
from qiln.trace.values import Deferred, Python, spelled

_MOST_SPELLED_BITS = 6
"""A loop over all the outcomes of more wires is not unrolled."""
NUMPY = "numpy"


@dataclass(frozen=True, eq=False)
class Tally:
    """Samples are the numbers of basis states if they have a `width` in bits, and else values."""

    kind: FinalKind
    data: Any
    width: Any = None
    all_outcomes: Any = None
    """For `counts`, the possible values, or with a `width` whether to list every basis state."""
    style: str | None = None
    """With `NUMPY`, the dict of `counts` is PennyLane's: it holds NumPy's numbers, and lists the
    possible values as they are given."""


@aware
def forbid(reason: str, *values: Any) -> None:
    """Make it an error to differentiate these values."""
    trace = current()
    if trace.derivatives.order:
        operands = [v if hasattr(v, "type") else operand_of(v) for v in values]
        trace.emit_several(ops.Forbidden(reason), operands, ())


@aware
def weighted(result: Any, weight: Any, total: Any = None) -> Any:
    """`total + weight * result` for the numbers and arrays of two trees."""

    def scaled(value: Any) -> Any:
        # A weight of float64 must not widen an array of single precision.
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
    return np.sum(bits << (count - 1 - indices(count)), axis=-1)


def bits_at(index: Any, positions: Any, count: Any) -> Any:
    """Each index's bits on these wires, along a new last axis."""
    return index[..., None] >> (count - 1 - positions) & 1


def moments(state: State, request: Measurement) -> Any:
    """The exact moments. Those of a variance are the mean and the mean square."""
    kind = request.kind
    is_variance = kind is FinalKind.var
    match request.mapped(known).subject:
        case finals.OfWires(wires) if kind.is_distribution:
            return state.probabilities(wires)
        case finals.OfWires(wires):
            return state.amplitudes() if kind.has_phase else state.density_matrix(wires)
        case finals.OfProjector(bits, wires):
            # A projector is its own square.
            mean = square = state.probabilities(wires)[numbers_of(bits)]
        case finals.OfMatrix(matrix, wires):
            product = state.density_matrix(wires) @ matrix
            mean, square = np.trace(product).real, is_variance and np.sum(product.T * matrix).real
        case finals.OfPaulis(weights, flips, signs):
            mean = np.sum(state.expectations(flips, signs) * weights)
            square = is_variance and state.mean_square(weights, flips, signs)
        case _:
            return from_samples(tally_of_values(request, 1))
    return array([mean, square]) if is_variance else mean


def tally_of_values(request: Measurement, shots: Any) -> Tally:
    """A value that the function has computed is the same for all the shots of one path."""
    kind, value, width = request.kind, request.subject[0], None
    if kind.is_distribution or (kind is FinalKind.counts and rank(value)):
        # A list of outcomes stands for the basis state with those bits.
        value = (value if rank(value) else value[None]).astype(INT64)
        insist(np.all(value >> 1 == 0), ValueError, f"{kind} takes a list of outcomes, each 0 or 1")
        value, width = numbers_of(value), length(value)
    samples = call_with(np.full, (shots, *np.shape(value)), value)
    possible = (0, 1) if request.all_outcomes and width is None else request.all_outcomes
    return Tally(kind, samples, width, possible)


def from_samples(tally: Tally) -> Any:
    """The moments that a tally's samples give."""
    kind, samples = tally.kind, tally.data
    if kind.is_distribution:
        return np.bincount(samples, minlength=1 << tally.width) / length(samples)
    if not kind.is_moment:
        return samples
    mean = np.mean(samples, axis=0)
    return array([mean, np.mean(samples * samples, axis=0)]) if kind is FinalKind.var else mean


@named("count_samples")
def _counted(
    samples: np.ndarray, width: int | None, outcomes: Any, style: str | None = None
) -> dict[Any, Any]:
    found, number = Counter(samples.tolist()), np.int64 if style else int
    if width is not None:
        keys = range(1 << width) if outcomes else sorted(found)
        return {format(key, f"0{width}b"): number(found[key]) for key in keys}
    possible = () if not np.ndim(outcomes) else np.asarray(outcomes, samples.dtype).tolist()
    if not style:
        return {key: found[key] for key in sorted({*found, *possible})}
    values = (*possible, *sorted(found))
    return {np.float64(key) if type(key) is float else key: number(found[key]) for key in values}


class _CountsPlan:
    in_python = False
    """The function does something with its counts that only a real dict can."""


class Counts(Deferred):
    """The dict of `counts`. Python builds it from the samples, once the program has run.

    Reading it compiles to work on the samples. Anything else, such as a write or a loop over keys
    that depend on the samples, starts the trace again with a real dict in its place.
    """

    python_type = dict

    @property
    def tally(self) -> Tally:
        """It comes from the call's operands, since a join after a branch replaces those."""

        def value(part: Any) -> Any:
            return fresh(self.call.operands[part.position]) if isinstance(part, tree.Leaf) else part

        return Tally(FinalKind.counts, *tree.map_leaves(value, self.call.run.arguments[0]))

    def _look_up(self, key: Any) -> tuple[Any, Any]:
        """How often the key occurred, and whether the dict has it."""
        tally, key = self.tally, spelled(key)
        if not (isinstance(key, str) or is_number(key)):
            self._use_real_dict()
        if tally.width is None and not isinstance(key, str):
            hits, possible = tally.data == key, array(tally.all_outcomes)
            is_listed = np.any(possible == key) if rank(possible) else False
        elif tally.width is not None and isinstance(key, str) and re.fullmatch("[01]{1,62}", key):
            fits = tally.width == len(key)
            hits, is_listed = (tally.data == int(key, 2)) & fits, fits & tally.all_outcomes
        else:
            return 0, False
        count = call(np.int64 if tally.style else int, [np.count_nonzero(hits)])
        return count, call(bool, [(count > 0) | is_listed])

    def __getitem__(self, key: Any) -> Any:
        count, is_there = self._look_up(key := spelled(key))
        shown = (escaped(key),) if isinstance(key, str) else ("{0}", key)
        insist(is_there, KeyError, *shown)
        return count

    def __contains__(self, key: Any) -> Any:
        return self._look_up(key)[1]

    def get(self, key: Any, default: Any = None, /) -> Any:
        count, is_there = self._look_up(key)
        if not isinstance(is_there, Tracer):
            return count if is_there else default
        is_zero = type(default) is int and default == 0 and not self.tally.style
        return count if is_zero else select(as_size(is_there), [default, count])

    def _sizes(self) -> Any:
        """The dict's values, as an array."""
        tally = self.tally
        if tally.width is not None:
            table = np.bincount(tally.data, minlength=1 << tally.width)
            return table[(table > 0) | tally.all_outcomes]
        if rank(array(tally.all_outcomes)):
            self._use_real_dict()
        return np.unique(tally.data, return_counts=True)[1]

    def __len__(self) -> Any:
        return length(self._sizes())

    def values(self) -> Any:
        sizes = self._sizes()
        return call(list, [sizes]) if self.tally.style else call(get_attribute(sizes, "tolist"), ())

    def _spelled_out(self) -> Any:
        """A dict of traced counts, if its keys are few and do not depend on the samples."""
        width, outcomes = self.tally.width, self.tally.all_outcomes
        if outcomes is not True or not isinstance(width, int) or width > _MOST_SPELLED_BITS:
            self._use_real_dict()
        keys = (format(k, f"0{width}b") for k in range(1 << width))
        return {key: self[key] for key in keys}

    def __iter__(self) -> Any:
        return iter(self._spelled_out())

    def keys(self) -> Any:
        return traced(self._spelled_out().keys())

    def items(self) -> Any:
        return traced(self._spelled_out().items())

    def _use_real_dict(self, *args: Any) -> NoReturn:
        current().plan[_CountsPlan].in_python = True
        raise Retrace

    __setitem__ = __delitem__ = __or__ = __ror__ = __reversed__ = _use_real_dict
    __eq__ = __ne__ = __bool__ = before_sharing = _use_real_dict
    __hash__ = Deferred.__hash__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(dict, name):
            raise AttributeError(f"'dict' object has no attribute '{name}'")
        self._use_real_dict()


def _counts(tally: Tally) -> Any:
    trace, style = current(), [tally.style] if tally.style else []
    parts = tally.data, tally.width, tally.all_outcomes, *style
    if trace.plan[_CountsPlan].in_python:
        return trace[Python].operate("the dict of counts", _counted, parts, copies=True)
    # Each traced value becomes a plain operand of the call, where `Counts.tally` finds it.
    own = tree.map_leaves(lambda x: fresh(operand_of(x)) if isinstance(x, Tracer) else x, parts)
    return Counts(_counted, *own)


def result_of(tally: Tally) -> Any:
    """What the QNode returns. The tally has moments, unless its kind needs the samples."""
    kind, data, width = tally.kind, tally.data, tally.width
    if kind is FinalKind.counts:
        return _counts(tally)
    if kind.is_per_shot and width is not None:
        return bits_at(data, indices(width), width)
    return data[1] - data[0] * data[0] if kind is FinalKind.var else data


def averaged(tally: Tally) -> Tally:
    """A tally of samples as one of moments, unless the samples are what is wanted."""
    return tally if tally.kind.is_per_shot else replace(tally, data=from_samples(tally), width=None)


def unsimulated(request: Measurement, shots: Any) -> Tally:
    """What `null.qubit` gives: zeros, and the probabilities and amplitudes of |0...0>."""
    kind, subject = request.kind, request.subject
    if isinstance(subject, finals.OfValue):
        return averaged(tally_of_values(request, 1 if shots is None else shots))
    width = length(subject.wires) if isinstance(subject, finals.OfWires) else None
    if kind.is_per_shot:
        samples = call_with(np.zeros, shots, FLOAT64 if width is None else INT64)
        return Tally(kind, samples, width, request.all_outcomes and width is not None)
    if width is None:
        return Tally(kind, traced(np.zeros(2)) if kind is FinalKind.var else np.float64(0))
    # The vector of the first basis state.
    first = call_with(np.eye, 1, 1 << width)[0]
    row = first.astype(COMPLEX128) if kind.reads_state else first
    return Tally(kind, np.outer(row, first) if kind.axes == 2 else row)
