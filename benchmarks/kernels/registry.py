from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Kernel(NamedTuple):
    """`arguments(n)` makes a call of size `n`. At `size`, NumPy takes 10 ms to 1 s."""

    function: Callable
    arguments: Callable
    size: int


SUITE = {}


def kernel(arguments, size):
    def register(function):
        SUITE[function.__name__] = Kernel(function, arguments, size)
        return function

    return register


def rand(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def positive_definite(n):
    m = rand(n, n)
    return m @ m.T + n * np.eye(n)
