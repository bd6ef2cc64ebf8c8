"""One body makes a circuit for qiln and for PennyLane, which is the reference."""

import numpy as np


def close(got, want, atol=1e-9):
    if isinstance(want, tuple):
        for g, w in zip(got, want, strict=True):
            close(g, w, atol)
    else:
        assert np.shape(got) == np.shape(want)
        np.testing.assert_allclose(got, want, atol=atol)


def node(qp, body, wires=4, **options):
    return qp.QNode(
        lambda *args: body(qp, *args), qp.device("default.qubit", wires=wires), **options
    )


def entangle(qp):
    for wire in range(4):
        qp.Rot(0.3 + wire, 0.7 * wire + 0.2, 1.1, wires=wire)
        qp.CNOT(wires=[wire, (wire + 1) % 4])


def unitary(size, seed=0):
    random = np.random.default_rng(seed)
    return np.linalg.qr(random.normal(size=(size, size)) + 1j * random.normal(size=(size, size)))[0]
