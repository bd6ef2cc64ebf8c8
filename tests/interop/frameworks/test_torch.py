"""PyTorch's autograd differentiates a compiled function. `make test-frameworks` has PyTorch."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import qiln

torch = pytest.importorskip("torch")


def leaf(values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


@qiln.jit
def model(x, z, data):
    total = 0.0
    for k in range(len(x)):
        if x[k] > 0:
            total += np.sin(x[k]) * data[k]
    return {"total": total, "waves": np.exp(z * x), "best": np.argmax(x)}


def inexact(x, z):
    result = model(x, z, data=torch.arange(3))
    assert result["best"] == 2
    return result["total"], result["waves"]


def test_first_and_second_derivatives_match_finite_differences():
    inputs = leaf([0.5, -1.0, 2.0]), leaf(0.3 + 0.4j, torch.complex128)
    assert torch.autograd.gradcheck(inexact, inputs)
    assert torch.autograd.gradgradcheck(inexact, inputs)


def test_torch_func():
    ours, theirs = qiln.jit(lambda x: np.sin(x) * x[0]), lambda x: torch.sin(x) * x[0]
    xs = torch.arange(6.0).reshape(2, 3)
    found = (torch.func.vmap(torch.func.jacrev(f))(xs) for f in (ours, theirs))
    assert_allclose(*found, rtol=1e-5)


def test_the_gradient_belongs_to_the_run_that_happened():
    weights, random = np.ones(3), np.random.default_rng(0)
    x = leaf([1.0, 1.0, 1.0], torch.float32)
    y = qiln.jit(lambda x: x * weights * random.random(3))(x)
    weights[:] = 5
    y.sum().backward()
    assert x.grad.dtype == torch.float32
    assert_allclose(x.grad, y.detach(), rtol=1e-6)


def test_a_call_without_gradients_does_not_catch_those_with_them():
    f = qiln.jit(lambda x: np.sin(x).sum())
    with warnings.catch_warnings(action="ignore"):
        f(torch.zeros(3, dtype=torch.float64))
    x = leaf([0.0, 0.0, 0.0])
    f(x).backward()
    assert x.grad.tolist() == [1, 1, 1]
    with torch.no_grad():
        assert not f(x).requires_grad


@pytest.mark.parametrize("function", [lambda x: torch.relu(x).sum(), lambda x: x.relu().sum(dim=0)])
def test_torchs_own_functions_run_in_python(function):
    x = leaf([1.0, -1.0])
    with pytest.warns(qiln.PerformanceWarning):
        qiln.jit(function)(x).backward()
    assert x.grad.tolist() == [1, 0]


def test_a_write_to_an_argument():
    def f(x, out):
        out[:] = x
        return x.sum()

    with pytest.raises(qiln.CompileError, match="f writes to its argument out, and PyTorch"):
        qiln.jit(f)(leaf([1.0]), torch.zeros(1))
