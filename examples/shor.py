"""Shor's algorithm, with its classical parts, as one compiled function for any small number.

One control qubit is measured and reused for each bit of the phase, which the earlier bits correct.
"""

import math

import numpy as np

import qiln as qp


def multiplication(factor, number, bits):
    """The permutation that multiplies by the factor, modulo the number."""
    values = np.arange(1 << bits)
    matrix = np.zeros((1 << bits, 1 << bits))
    matrix[np.where(values < number, values * factor % number, values), values] = 1
    return matrix


def estimate_phase(base, number, bits):
    @qp.qnode(qp.device("lightning.qubit", wires=bits + 1))
    def circuit():
        qp.X(bits)
        phase = 0.0
        for k in range(2 * bits - 1, -1, -1):
            factor = base
            for _ in range(k):
                factor = factor * factor % number
            qp.H(0)
            qp.ControlledQubitUnitary(multiplication(factor, number, bits), wires=range(bits + 1))
            qp.PhaseShift(-math.pi * phase, 0)
            qp.H(0)
            phase = (phase + qp.measure(0, reset=True)) / 2
        return phase

    return circuit()


def denominator(phase, limit):
    """That of the last convergent of the continued fraction that stays under the limit."""
    before, last = 0, 1
    while phase > 1e-9:
        whole, phase = divmod(1 / phase, 1)
        if before + int(whole) * last >= limit:
            break
        before, last = last, before + int(whole) * last
    return last


@qp.qjit(seed=0)
def factor(number):
    """Two factors, and the number of circuits that it took."""
    bits, random, runs = int(math.log2(number)) + 1, np.random.default_rng(), 0
    while True:
        base = int(random.integers(2, number - 1))
        if math.gcd(base, number) > 1:
            continue  # A lucky guess would leave nothing for the circuit to do.
        runs += 1
        order, root = denominator(estimate_phase(base, number, bits), number), 1
        for _ in range(order // 2):
            root = root * base % number
        found = math.gcd(root + 1, number)
        if order % 2 == 0 and root * root % number == 1 and 1 < found < number:
            return min(found, number // found), max(found, number // found), runs


if __name__ == "__main__":
    for number, expected in ((15, (3, 5)), (21, (3, 7))):
        small, large, runs = factor(number)
        print(f"{number} = {small} x {large}, from {runs} runs of the circuit")
        assert (small, large) == expected
    assert factor.stats.compiles == 1
