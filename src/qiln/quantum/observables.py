"""Observables. They are pytrees of arrays, so Hamiltonians of any length share their code."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from qiln.api.core import is_value, rank, shape_text, unified
from qiln.api.pickling import makes, record
from qiln.ir import COMPLEX128, INT64
from qiln.ops import gates
from qiln.quantum.devices import Run, listed, maybe_running
from qiln.quantum.known_arrays import array, first_bit, indices, insist, known, length, traced
from qiln.trace.calls import aware
from qiln.trace.control import describe, each_object
from qiln.trace.core import Tracer, integer
from qiln.trace.values import Algebraic, Choice

_TOP_BIT, _MAX_NAMES = 62, 31
_POWERS_OF_I = np.array([1, 1j, -1, -1j])


class Operator(Algebraic):
    """Anything that can be written as a sum of Pauli words."""

    __array_ufunc__ = None
    apply: ClassVar[Any]
    """Applies one as a gate."""

    def paulis(self) -> PauliSum:
        raise NotImplementedError

    def joinable(self, value: Any) -> PauliSum:
        return value.paulis() if isinstance(value, Operator) else s_prod(value, word("I", 0))

    def dropped(self) -> None:
        # An observable that is a statement of its own in a circuit is applied as a gate.
        if maybe_running():
            Operator.apply(self)

    def __pow__(self, exponent: Any) -> PauliSum:
        if (count := operator.index(exponent)) < 0:
            raise ValueError(f"an observable has no negative power, such as {count}")
        return pauli_product(word("I", 0), *[self.paulis()] * count)

    def __add__(self, other: Any) -> PauliSum:
        return summed(self, other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> PauliSum:
        return summed(self, -unified(other))

    def __rsub__(self, other: Any) -> PauliSum:
        return summed(-self, other)

    def __mul__(self, factor: Any) -> PauliSum:
        return s_prod(factor, self)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> PauliSum:
        return s_prod(1 / unified(divisor), self)

    def __neg__(self) -> PauliSum:
        return s_prod(-1, self)

    def __matmul__(self, other: Any) -> Any:
        return pauli_product(self, other)


@makes("pauli sum")
@dataclass(frozen=True, eq=False)
class PauliSum(Operator):
    """Each word has a mask of its wires with X or Y, and one of those with Y or Z.

    A small integer's bit is that of its own number. Any other label is among `names`, whose bits
    count down from the top.
    """

    weights: Any
    flips: Any
    signs: Any
    names: tuple[Hashable, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return record("pauli sum", self.weights, self.flips, self.signs, self.names)

    def paulis(self) -> PauliSum:
        return self

    @property
    def parts(self) -> tuple[Any, Any, Any]:
        return known(self.weights), known(self.flips), known(self.signs)

    def conjugated(self) -> PauliSum:
        weights, flips, signs = self.parts
        return _made(np.conjugate(weights), flips, signs, self.names)

    def renamed(self, names: Sequence[Hashable]) -> tuple[Any, Any, Any]:
        """The weights and masks, with the bits that a sum with these names would use."""
        weights, *masks = self.parts
        if tuple(names[: len(self.names)]) != self.names:
            places = {_TOP_BIT - k: _TOP_BIT - names.index(n) for k, n in enumerate(self.names)}
            masks = [mask & _numbered(self.names) | _moved(mask, places) for mask in masks]
        return weights, masks[0], masks[1]

    def on(self, run: Run) -> tuple[Any, Any, Any]:
        """Real weights, and masks of positions on the device."""
        weights, *masks = self.parts
        used = np.bitwise_or.reduce(masks[0] | masks[1]) & _numbered(self.names)
        places = {_TOP_BIT - k: run.position(name) for k, name in enumerate(self.names)}
        if run.labels is None:
            beyond = used >> np.minimum(run.count, _TOP_BIT)
            run.require_on_device(beyond == 0, first_bit(beyond) + run.count)
            if places:
                masks = [mask & _numbered(self.names) | _moved(mask, places) for mask in masks]
        else:
            # The numbers are labels too. Run-time masks may use any that the device has.
            if isinstance(used, Tracer):
                numbers: list[Any] = list(filter(_is_small, run.labels))
            else:
                numbers = [k for k in range(_TOP_BIT) if _is_small(k) and used >> k & 1]
            places |= {k: run.position(k) for k in numbers}
            run.note_use(sorted(places.values()))
            beyond = used & ~sum(1 << k for k in numbers)
            run.require_on_device(beyond == 0, first_bit(beyond))
            masks = [_moved(mask, places) for mask in masks]
        return weights.real, masks[0], masks[1]


def _numbered(names: Sequence[Hashable]) -> int:
    """The bits that stand for their own numbers."""
    return (1 << _TOP_BIT + 1 - len(names)) - 1


def _moved(masks: Any, places: dict[int, Any]) -> Any:
    return reduce(operator.or_, ((masks >> a & 1) << b for a, b in places.items()), masks & 0)


def _is_small(label: Any) -> bool:
    return isinstance(label, int | np.integer) and 0 <= int(label) <= _TOP_BIT - _MAX_NAMES


def _is_large(label: Any) -> bool:
    return isinstance(label, int) and not _is_small(label)


def _made(weights: Any, flips: Any, signs: Any, names: Sequence[Hashable]) -> PauliSum:
    if len(names) > _MAX_NAMES:
        raise ValueError(f"an observable may have at most {_MAX_NAMES} wires with labels")
    made: PauliSum = traced(PauliSum(weights, flips, signs, tuple(names)))
    return made


def word(letter: str, wire: Any) -> PauliSum:
    """One of X, Y, Z, I and H on one wire."""
    run = maybe_running()
    # A run-time wire can only be a bit's own number, so other labels must be known now.
    if isinstance(wire, Choice):
        wire = wire.items[operator.index(integer(wire.index))]
    elif isinstance(wire, Tracer) and run and any(map(_is_large, run.labels or ())):
        wire = operator.index(wire)
    if letter == "H":
        return (word("X", wire) + word("Z", wire)) / math.sqrt(2)
    names = () if isinstance(wire, Tracer) or _is_small(wire) or letter == "I" else (wire,)
    if is_value(wire) and not names and letter != "I":
        insist((wire >= 0) & (wire < _TOP_BIT), ValueError, "wire {0} is not on the device", wire)
    # A label is the first of the word's names, so it takes the top bit.
    bit = 0 if letter == "I" else np.left_shift(np.int64(1), _TOP_BIT if names else wire)
    flips, signs = (array([bit * (letter in both)], INT64) for both in gates.MASK_LETTERS)
    return _made(np.ones(1, COMPLEX128), flips, signs, names)


def sum_of_words(weights: Any, words: Sequence[Mapping[Any, str]]) -> PauliSum:
    """Each word has X, Y or Z for some wires, all known now. It costs no code for each word."""
    labels = dict.fromkeys(wire for each in words for wire in each)
    names = [wire for wire in labels if not _is_small(wire)]
    bits = {w: 1 << (int(w) if _is_small(w) else _TOP_BIT - names.index(w)) for w in labels}
    flips, signs = (
        np.array([sum(bits[w] for w in each if each[w] in letters) for each in words], INT64)
        for letters in gates.MASK_LETTERS
    )
    return _made(array(weights, COMPLEX128), flips, signs, names)


def as_operator(value: Any, what: str) -> Any:
    """A `PauliSum` or a `Dense`. A gate that this is made of is no longer applied."""
    if isinstance(value, Choice):
        return each_object(value, lambda each: as_operator(each, what))
    if not isinstance(value, Operator):
        raise TypeError(f"{what} takes observables, not {describe(value)}")
    return value if isinstance(value, Dense) else value.paulis()


def _aligned(operators: Iterable[Any], what: str) -> tuple[list[Any], list[Hashable]]:
    """The weights and masks of each operator under common names, and those names."""
    sums = [as_operator(each, what).paulis() for each in operators]
    names = list(dict.fromkeys(name for each in sums for name in each.names))
    return [each.renamed(names) for each in sums], names


@aware
def summed(*operators: Any) -> PauliSum:
    """The sum of observables. A number stands for that multiple of the identity."""
    # Python's `sum` starts from the integer 0, which adds no term.
    given = (o for o in map(unified, operators) if not (type(o) is int and o == 0))
    terms = [s_prod(o, word("I", 0)) if is_value(o) else o for o in given]
    parts, names = _aligned(terms or [s_prod(0, word("I", 0))], "a sum")
    weights, flips, signs = map(np.concatenate, zip(*parts, strict=True))
    return _made(weights, flips, signs, names)


@aware
def s_prod(scalar: Any, operator: Any) -> PauliSum:
    """A number times an observable."""
    scalar = unified(scalar)
    if not is_value(scalar) or rank(scalar):
        found = describe(scalar)
        raise TypeError(f"an observable can be multiplied by a number, not by {found}. Use @")
    ((weights, flips, signs),), names = _aligned([operator], "a multiple")
    return _made(np.multiply(weights, known(scalar)), flips, signs, names)


def pauli_product(*operators: Any) -> PauliSum:
    parts, names = _aligned(operators, "a product")
    weights, x, z = parts[0]
    for other, other_x, other_z in parts[1:]:
        weights, x, z = (each[:, None] for each in (weights, x, z))
        both = x ^ other_x, z ^ other_z
        # A word is i**(its Ys) times its Xs times its Zs. Moving a Z past an X gives i**2.
        ys = (x & z, other_x & other_z, z & other_x, both[0] & both[1])
        turns = sum(np.bitwise_count(mask) * k for mask, k in zip(ys, (1, 1, 2, 3), strict=True))
        phases = np.where(turns & 1, 1j, 1) * np.where(turns & 2, -1, 1)
        weights, x, z = map(np.ravel, (weights * other * phases, *both))
    return _made(weights, x, z, names)


@aware
def Hamiltonian(
    coeffs: Any, observables: Sequence[Any], grouping_type: Any = None, method: Any = None
) -> PauliSum:
    """The sum of the observables times the coefficients, which may be run-time values."""
    coeffs, (parts, names) = array(coeffs), _aligned(observables, "Hamiltonian")
    if rank(coeffs) != 1:
        found = f"of shape {shape_text(coeffs)}"
        raise ValueError(f"the coefficients of a Hamiltonian must be a vector, not {found}")
    message = "a Hamiltonian has {0} coefficients for {1} observables"
    insist(length(coeffs) == len(parts), ValueError, message, length(coeffs), len(parts))
    if not parts:
        return summed()
    weights, flips, signs = map(np.concatenate, zip(*parts, strict=True))
    # An observable of several words repeats its coefficient for each.
    counts = [length(each[0]) for each in parts]
    if all(isinstance(count, int) and count == 1 for count in counts):
        return _made(weights * coeffs, flips, signs, names)
    return _made(weights * np.repeat(coeffs, array(counts)), flips, signs, names)


@aware
def dot(coeffs: Any, ops: Sequence[Any]) -> PauliSum:
    """Another spelling of `Hamiltonian`."""
    return Hamiltonian(coeffs, ops)


@makes("dense observable")
@dataclass(frozen=True, eq=False)
class Dense(Operator):
    """A Hermitian matrix, or the projector on the basis state whose bits are a vector."""

    data: Any
    wires: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return record("dense observable", self.data, self.wires)

    def paulis(self) -> PauliSum:
        data, wires = known(self.data), list(listed(self.wires))
        parts, names = _aligned((word("X", wire) for wire in wires), "Hermitian")
        every = reduce(operator.or_, (part[1][0] for part in parts))
        insist(np.bitwise_count(every) == len(wires), ValueError, "an observable has a wire twice")
        if rank(data) == 1:
            factors = ((1 + (1 - 2 * data[k]) * word("Z", w)) / 2 for k, w in enumerate(wires))
            return pauli_product(*factors)
        size, index = 2 ** len(wires), np.arange(2 ** len(wires))
        masks = sum((index >> len(wires) - 1 - k & 1) * part[1][0] for k, part in enumerate(parts))
        # A word's weight is tr(word @ matrix) / size. Rows run over flips, and columns over signs.
        ys = np.bitwise_count(index[:, None] & index)
        traces = np.take(data, index * size + (index[:, None] ^ index)) @ (-1.0) ** ys
        weights = np.ravel(traces * _POWERS_OF_I[ys % 4] / size)
        return _made(weights, np.repeat(masks, size), np.tile(masks, size), names)


def square(matrix: Any, count: Any, what: str) -> Any:
    """The matrix as a complex array, after checking that it fits so many wires."""
    matrix = array(matrix, COMPLEX128)
    if rank(matrix) != 2:
        raise ValueError(f"{what} needs a matrix, not an array of shape {shape_text(matrix)}")
    size, (rows, columns) = 1 << count, matrix.shape
    message = f"{what} on {{0}} wires needs a matrix of shape ({{1}}, {{1}}), not ({{2}}, {{3}})"
    insist((rows == size) & (columns == size), ValueError, message, count, size, rows, columns)
    return matrix


def binary(bits: Any, count: Any, what: str) -> Any:
    """A basis state as a vector of integers, from one or from its number."""
    bits = array(bits)
    if not rank(bits):
        message = f"{what}: {{0}} is no state of {{1}} wires"
        insist((bits >= 0) & (bits >> count == 0), ValueError, message, bits[()], count)
        return bits >> indices(count)[::-1] & 1
    if rank(bits) != 1:
        raise ValueError(f"{what} needs a vector of bits, not an array of shape {shape_text(bits)}")
    message = f"{what} has {{0}} bits for {{1}} wires"
    insist(length(bits) == count, ValueError, message, length(bits), count)
    insist(np.all((bits == 0) | (bits == 1)), ValueError, f"{what} takes only zeros and ones")
    return bits.astype(INT64)


@aware
def Hermitian(A: Any, wires: Any) -> Dense:
    """The observable with this matrix."""
    wires = listed(wires)
    matrix = square(A, length(wires), "Hermitian")
    is_hermitian = np.allclose(matrix, matrix.conj().T)
    insist(is_hermitian, ValueError, "the matrix of an observable must be Hermitian")
    made: Dense = traced(Dense(matrix, wires))
    return made


@aware
def Projector(state: Any, wires: Any) -> Dense:
    """The projector on a state, which is a bit for each wire or else a vector of amplitudes."""
    state, wires = array(state), listed(wires)
    if rank(state) == 1 and length(state) != length(wires):
        return Hermitian(np.outer(state, np.conjugate(state)), wires)
    made: Dense = traced(Dense(binary(state, length(wires), "Projector"), wires))
    return made
