"""PennyLane itself is the reference for the programs that are written with it."""

import numpy as np
import pennylane as qml

import qiln


def close(got, want, atol=1e-7):
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        got, want = [got[key] for key in want], list(want.values())
    if isinstance(want, tuple | list):
        assert type(got) is type(want)
        for ours, theirs in zip(got, want, strict=True):
            close(ours, theirs, atol)
    else:
        assert np.shape(got) == np.shape(want)
        np.testing.assert_allclose(got, np.asarray(want), atol=atol)


def agree(function, *args, atol=1e-7):
    """Gives the compiled function."""
    compiled = qiln.jit(function)
    close(compiled(*args), function(*args), atol)
    return compiled


def node(body, wires=3, **options):
    return qml.QNode(body, qml.device("default.qubit", wires=wires), **options)
