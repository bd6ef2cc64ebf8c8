"""Each program of the benchmark compiles unchanged. One compile of a kernel serves two sizes."""

import copy

import numpy as np
import pytest
from kernels import SUITE
from oracle import agree, same
from programs import PROGRAMS

import qiln


@pytest.mark.parametrize("name", SUITE)
def test_kernel(name):
    function, arguments, _ = SUITE[name]
    agree(function, arguments(5), arguments(12))


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    """The race copies only the arguments that a program says it writes."""
    program = PROGRAMS[name]
    function, before = program.function, program.arguments(9)
    ours, theirs = copy.deepcopy(before), copy.deepcopy(before)
    same(
        qiln.jit(function)(*ours), function(*theirs), rtol=1e-4 if program.work(9).single else 1e-9
    )
    for k, (old, new) in enumerate(zip(before, theirs, strict=True)):
        assert k in program.writes or np.array_equal(old, new, equal_nan=True)
    same(ours, theirs)
