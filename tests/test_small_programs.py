"""Short random programs, their gradients, and circuits, against CPython, differences and PennyLane.

`make fuzz` runs many more, on the debug allocator.
"""

import os
import random
import warnings

import numpy as np
import pennylane
import pytest
from oracle import define, outcome, same_outcome
from quantum_oracle import close, node
from small_programs import Arrays, Circuits, Loops

import qiln

BATCH = 25
FIRST_SEED = int(os.environ.get("FUZZ_SEED", 0))
PROGRAMS = int(os.environ.get("FUZZ_PROGRAMS", 0)) or 8 * BATCH

own_copy = qiln.jit(lambda array: array.copy())
"""In memory that the debug allocator guards."""


def in_guarded_memory(compiled):
    def call(*args):
        copies = [own_copy(a) if np.size(a) and np.ndim(a) else a for a in args]
        result = compiled(*copies)
        for array, written in zip(args, copies, strict=True):
            if np.ndim(array):
                array[...] = written
        return result

    return call


def check_program(generator, f):
    compiled = in_guarded_memory(qiln.jit(f))
    for attempt in range(3 + (generator.random.random() < 0.3)):
        args = generator.arguments(attempt)
        got, want = outcome(compiled, args), outcome(f, args)
        same_outcome(got, want, rtol=1e-7)


def check_slope(total, gradient, args, count):
    """Along one direction in the first arguments, unless the function has a kink or fails there."""
    directions = [np.cos(np.arange(np.size(a)) + 1).reshape(np.shape(a)) for a in args[:count]]

    def at(step):
        moved = [a + step * d for a, d in zip(args, directions, strict=False)]
        found = outcome(total, (*moved, *args[count:]))
        return np.nan if isinstance(found, Exception) else found[0]

    left, middle, right = at(-1e-6), at(0), at(1e-6)
    if abs(left + right - 2 * middle) < 1e-9 and abs(middle) < 1e3:
        got = outcome(gradient, args)
        assert not isinstance(got, Exception), got
        slope = sum(np.sum(g * d) for g, d in zip(got[0], directions, strict=True))
        np.testing.assert_allclose(slope, (right - left) / 2e-6, rtol=1e-4, atol=1e-3)


def check_gradient(generator, f):
    def total(*args):
        result = f(*args)
        return (
            np.sum(result[0] if isinstance(result, tuple) else result)
            + np.sum(args[0] * args[0])
            + args[2].sum()
        )

    gradient = qiln.jit(qiln.grad(total, (0, 1, 2, 3)))
    gradient.compile(*(first := generator.arguments(0)))
    for args in (first, generator.arguments(1)):
        check_slope(total, gradient, args, 4)


def check_circuit(generator, body):
    ours, theirs = (node(qp, body, generator.qubits) for qp in (qiln, pennylane))
    if generator.random.random() < 0.25:
        args = generator.arguments(0)
        gradient = qiln.grad(lambda *args: np.sin(np.real(ours(*args))).sum(), (0,))
        return check_slope(lambda *args: np.sin(np.real(theirs(*args))).sum(), gradient, args, 1)
    for args in map(generator.arguments, range(3)):
        got, want = outcome(ours, args), outcome(theirs, args)
        if isinstance(want, Exception):
            assert isinstance(got, ValueError) and "wire" in str(got), (got, want)
        elif isinstance(got, Exception):
            # PennyLane lets a controlled gate's control be given again.
            assert "is used twice" in str(got) and "qp.ctrl(qp.C" in str(got), got
        else:
            close(got[0], want[0])


KINDS = {
    "loops": (Loops, check_program, 0.375),
    "arrays": (Arrays, check_program, 0.375),
    "gradients": (lambda r: r.choice([Loops, Arrays])(r, smooth=True), check_gradient, 0.125),
    "circuits": (Circuits, check_circuit, 0.125),
}


@pytest.mark.parametrize(
    ("kind", "batch"),
    [
        (kind, FIRST_SEED + batch)
        for batch in range(PROGRAMS // BATCH)
        for kind, (*_, share) in KINDS.items()
        if batch < share * PROGRAMS / BATCH
    ],
)
def test_small_programs(kind, batch):
    make, check, _ = KINDS[kind]
    failures = []
    for number in range(BATCH):
        generator = make(random.Random(f"{kind} {batch} {number}"))
        source = generator.source()
        try:
            with warnings.catch_warnings(action="ignore"):
                check(generator, define(source))
        except Exception as error:
            failures.append(f"{source}{type(error).__name__}: {error}")
    assert not failures, "\n\n".join(failures)
