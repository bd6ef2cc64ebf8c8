"""`eval_shape` gives JAX's shapes and dtypes, and runs nothing."""

import jax
import numpy as np
import pytest
from oracle import same

import qiln
from qiln import ShapeDtypeStruct

W = np.ones((3, 5), np.float32)


def model(p, *, scale):
    return {"y": (p["x"] @ W)[1:] * scale, "any": ((p["x"] > 0).any(), None)}


def test_shapes_and_dtypes_are_jaxs():
    huge = {"x": jax.ShapeDtypeStruct((10**9, 3), np.float32)}
    want = jax.eval_shape(model, huge, scale=2.0)
    got = qiln.eval_shape(model, huge, scale=2.0)
    assert got == jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), want)
    assert (got["y"].ndim, got["y"].size) == (2, 5 * (10**9 - 1))
    slope = qiln.eval_shape(qiln.grad(lambda x: (x * x).sum()), W)
    assert slope == ShapeDtypeStruct(W.shape, W.dtype)


def test_in_a_compiled_function_sizes_are_run_time_values_and_nothing_runs(capsys):
    def doubled(x):
        print("ran")
        x[0] = 9
        return np.concatenate([x, x])

    @qiln.jit
    def f(x):
        result = qiln.eval_shape(doubled, x)
        return np.zeros(result.shape, result.dtype), x.sum()

    for n in (2, 5):
        same(f(np.ones(n)), (np.zeros(2 * n), float(n)))
    assert qiln.eval_shape(doubled, np.ones(2)).shape == (4,)
    assert f.stats.compiles == 1 and not capsys.readouterr().out


def test_errors():
    with pytest.raises(ValueError, match="broadcast"):
        qiln.eval_shape(np.add, np.ones(2), np.ones(3))
    with pytest.raises(qiln.CompileError, match="depends on the contents"):
        qiln.eval_shape(lambda x: x[x > 0], np.ones(2))
