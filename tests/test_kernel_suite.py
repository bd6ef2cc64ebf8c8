"""Each program of the benchmark's kernel suite compiles unchanged, once for two sizes."""

import pytest
from kernels import SUITE
from oracle import agree


@pytest.mark.parametrize("name", SUITE)
def test_kernel(name):
    function, arguments, _ = SUITE[name]
    agree(function, arguments(5), arguments(12))
