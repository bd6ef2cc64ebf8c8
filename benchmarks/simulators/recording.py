"""A circuit as a list of gates, for the peers that have circuit classes of their own."""

import numpy as np


class Recorder:
    """Stands for `qp`. Each gate is a name, its wires and its angles."""

    def __init__(self, circuit, *arguments):
        self.gates = []
        self.measured = circuit(self, *arguments).wires

    def __getattr__(self, name):
        return lambda *angles, wires: self.gates.append((name, np.ravel(wires).tolist(), angles))

    def Rot(self, *angles, wires):
        for name, angle in zip(("RZ", "RY", "RZ"), angles, strict=True):
            getattr(self, name)(angle, wires=wires)

    def AngleEmbedding(self, angles, wires):
        for angle, wire in zip(angles, wires, strict=True):
            self.RX(angle, wires=wire)

    def QFT(self, wires):
        for i in wires:
            self.H(wires=i)
            for j in wires[i + 1 :]:
                self.CPhase(np.pi / 2 ** (j - i), wires=[j, i])
        for i in wires[: len(wires) // 2]:
            self.SWAP(wires=[i, wires[-1 - i]])

    def Z(self, wire):
        return Parity([wire])

    def expval(self, parity):
        return parity


class Parity:
    def __init__(self, wires):
        self.wires = wires

    def __matmul__(self, other):
        return Parity(self.wires + other.wires)
