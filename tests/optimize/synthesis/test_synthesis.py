"""Sequences of simple gates, multiplied out. The exporters' tests cover the table of gates."""

import numpy as np
import pytest
from quantum_oracle import unitary

from qiln.ops.quantum.gates import CORES
from qiln.optimize.synthesis import sequences
from qiln.optimize.synthesis.sequences import Instruction


def applied(sequence, states):
    """`states` has an axis for each wire, and then any others."""
    states = np.array(states, complex)
    for name, wires, angle, controls in sequence:
        part = states[tuple(slice(1, 2) if k in controls else slice(2) for k in range(8))]
        if name == "gphase":
            part *= np.exp(1j * angle)
            continue
        core = CORES["phase" if name == "p" else name.removesuffix("dg").upper()].at(angle or 0)
        part = np.moveaxis(part, wires[0], -1)
        part[...] = part @ (core.conj() if name.endswith("dg") else core.T)
    return states


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_matrices_with_and_without_equal_eigenvalues(count):
    size, random = 2**count, np.random.default_rng(count)
    fourier, one = np.fft.fft(np.eye(size), norm="ortho"), np.eye(size)
    permutations = [one[random.permutation(size)] for _ in range(4)]
    products = np.kron(unitary(2), np.eye(size // 2)), np.kron(np.eye(size // 2), unitary(2))
    for matrix in (unitary(size), fourier, one - 2 / size, one[::-1], *permutations, *products):
        sequence = sequences.unitary(matrix.astype(complex), tuple(range(count)))
        states = one.reshape((2,) * count + (1,) * (8 - count) + (size,))
        np.testing.assert_allclose(
            applied(sequence, states).reshape(size, size), matrix, atol=1e-12
        )
        assert len(sequence) < 3 * size**2


@pytest.mark.parametrize("name", ["x", "y", "h", "t", "sxdg", "p", "ry"])
def test_many_controls_need_no_other_wire(name):
    gate = Instruction(name, (3,), 0.7 if name in ("p", "ry") else None, (0, 7, 1, 6, 2, 5, 4))
    sequence = list(sequences.expanded([gate], is_small))
    state = np.random.default_rng(0).normal(size=(2,) * 8)
    np.testing.assert_allclose(applied(sequence, state), applied([gate], state), atol=1e-12)


def is_small(name, controls):
    return controls <= 2 if name == "x" else not controls and name in ("h", "rx", "rz", "gphase")


def test_the_cost_of_controls_is_quadratic():
    flip = Instruction("x", (0,), None, tuple(range(1, 41)))
    assert len(list(sequences.expanded([flip], is_small))) < 4 * 40**2
