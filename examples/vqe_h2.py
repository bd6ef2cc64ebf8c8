"""Finds the ground energy of the hydrogen molecule. The whole optimisation is one compiled call."""

import numpy as np

import qiln as qp

X, Y, Z = qp.X, qp.Y, qp.Z

# In hartrees, at 0.7414 Å in the STO-3G basis, by the Jordan-Wigner map, from PennyLane's qchem.
HAMILTONIAN = (
    -0.0988640
    + 0.1711977 * (Z(0) + Z(1))
    - 0.2227859 * (Z(2) + Z(3))
    + 0.1686222 * Z(0) @ Z(1)
    + 0.1743484 * Z(2) @ Z(3)
    + 0.1205448 * (Z(0) @ Z(2) + Z(1) @ Z(3))
    + 0.1658670 * (Z(0) @ Z(3) + Z(1) @ Z(2))
    + 0.0453222 * (Y(0) @ X(1) @ X(2) @ Y(3) + X(0) @ Y(1) @ Y(2) @ X(3))
    - 0.0453222 * (Y(0) @ Y(1) @ X(2) @ X(3) + X(0) @ X(1) @ Y(2) @ Y(3))
)
FULL_CONFIGURATION_INTERACTION = -1.13727


@qp.qnode(qp.device("lightning.qubit", wires=4))
def energy(angles):
    qp.BasisState([1, 1, 0, 0], wires=range(4))
    qp.SingleExcitation(angles[0], wires=[0, 2])
    qp.SingleExcitation(angles[1], wires=[1, 3])
    qp.DoubleExcitation(angles[2], wires=[0, 1, 2, 3])
    return qp.expval(HAMILTONIAN)


@qp.qjit
def minimise(angles):
    steps, slope = 0, np.ones(3)
    while np.abs(slope).max() > 1e-7:
        slope = qp.grad(energy)(angles)
        angles, steps = angles - 0.4 * slope, steps + 1
    return energy(angles), steps


if __name__ == "__main__":
    lowest, steps = minimise(np.full(3, 0.1))
    print(f"ground energy {lowest:.5f} Ha, after {steps} steps")
    assert abs(lowest - FULL_CONFIGURATION_INTERACTION) < 1e-5
