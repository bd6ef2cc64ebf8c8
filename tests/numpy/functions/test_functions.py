"""NumPy's functions and methods, each compiled once for two sets of sizes."""

import numpy as np
import pytest
from oracle import agree, agree_at_every_stage, behaves_alike, expression, listed, rand, same

import qiln
import qiln.numpy as qnp

EXPRESSIONS = """
np.zeros(n); np.ones((n, 2), bool); np.full((2, n), v[0]); np.full(n, 3); np.full(m.shape, v)
np.empty((n, 3)).shape; np.empty_like(m).shape; np.ndarray((n, n), np.int8).dtype; np.zeros(())
np.zeros_like(m, np.int32); np.ones_like(v, shape=(n,)); np.full_like(m, 2); np.zeros_like(n)
np.eye(n); np.eye(n, 3, -1, dtype=int); np.identity(n); np.tri(n, 4, 1); np.tril(m); np.triu(m, 1)
np.arange(n); np.arange(2, 3 * n, 2); np.arange(n, -3, -n); np.arange(n, dtype=np.float32)
np.arange(0, n, 0.3); np.arange(0.5, 2); np.linspace(0, 1, n)
np.linspace(v[0], 2, n, endpoint=False); np.linspace(0, n, 4, retstep=True)
np.linspace(0, 1, n - n + 1); np.array([n, 2.5]); np.array([v, v * 2])
np.array([[n, 1], [2, 3]], np.int16); np.array([1.0, 2.0]) * n; np.asarray(v, np.float32)
np.array(n); np.array(v, ndmin=3); np.array(range(n)); np.copy(m.T); m.copy()
(m * 9).astype(np.int8); np.astype(v, bool); np.float32(v[0]); np.int32(n); np.float64(v)
np.asanyarray(m); np.diag(v); np.diag(v, -2); np.diag(m, 1); m.T; m.mT; m.transpose(1, 0)
np.transpose(m[None], (2, 0, 1)); m.swapaxes(0, 1); np.moveaxis(m[None], 0, -1); m.reshape(-1)
m.reshape(len(v), -1); m.T.reshape(-1); m.reshape(-1, order="F"); np.reshape(v, (1, -1, 1))
m[:, 1:].reshape(-1); m[1:].reshape(-1)[::2]; np.arange(6 * n).reshape(n, 2, 3)
np.arange(6 * n).reshape(3, -1); m.ravel(); m.T.ravel(); m.flatten(); v[::2].ravel()
np.expand_dims(m, (0, 2)); m[:, None].squeeze(); m[:1].squeeze(0); np.broadcast_to(v, (n, len(v)))
np.flip(m); np.flip(m, 1); m.diagonal(-1); np.atleast_1d(n); np.atleast_2d(v)
np.concatenate([m, m * 2], axis=1); np.concatenate((m, v), axis=None); np.append(v, n)
np.concatenate([v, np.arange(n)]); np.stack([v, v], axis=1); np.vstack([m, v]); np.hstack([v, 1])
np.column_stack([v, m.T]); np.shape(m); np.ndim(m); np.size(m)
m.size + m.ndim + m.itemsize + m.nbytes; m.sum(); m.sum(0); m.sum(axis=1, keepdims=True)
np.sum(m, (0, 1), keepdims=True); (m > 0).sum(axis=0); m.sum(dtype=np.float32)
m.sum(0, where=m > 0, initial=2); m.prod(1); m.max(); m.min(0); np.amax(m, -1)
np.amin(v[:0], initial=3); (m > 0).any(1); np.all(m, 0); m.mean(); m.mean(0); np.arange(n).mean()
m.var(1); m.std(0, ddof=1); (m * 1j + 1).var(); m.argmax(); m.argmin(0)
np.argmax(m, 1, keepdims=True); (v > 0).argmax(); np.argmax(np.where(v > 0, np.nan, v))
np.max(np.where(v > 0, np.nan, v)); np.count_nonzero(m > 0, axis=0); m.cumsum(); np.cumsum(m, 1)
m.cumprod(0); np.maximum.accumulate(v); np.add.reduce(m); np.subtract.outer(v, m)
np.logical_or.reduce(m > 0.5); np.bitwise_xor.reduce(np.arange(n)); m.trace(); np.diff(m, 2, axis=0)
v[0] in m; m @ v; v @ m.T; v @ v; m.T @ m; m @ m.T; m[::-1, ::2] @ m.T[::2]
m[None] @ np.stack([m.T, m.T]); v @ m.T[None]; np.matmul(m > 0, m.T > 0)
(m * 5).astype(int) @ np.arange(len(v)); m.astype(np.float32) @ v; m.dot(v); np.dot(n, v)
(m * 1j) @ m.T; np.dot(m, np.stack([m.T, m.T])); np.inner(m, m); np.vdot(m * 1j, m); np.outer(v, m)
m[:, :0] @ m.T[:0]; np.linalg.norm(m); np.linalg.norm(m, axis=1); np.linalg.norm(v, 1)
np.linalg.norm(v * 1j, np.inf); np.where(m > 0, m, v); np.where(v > 0, 1, 0.5); np.where(m > 0)
np.nonzero(v > 0); np.flatnonzero(m > 0); np.clip(m, -0.5, 0.5); m.clip(max=v); np.round(m * 10)
np.around(m, 2); np.isclose(m, v); np.allclose(v, v); np.divmod(m, 0.3)
np.add(v, 1, dtype=np.float32); np.multiply(m, 2, out=np.ones(m.shape), where=m > 0); (v * 1j).imag
np.real(v + 1j); np.imag(v); (v * 1j).conj(); v[0].item(); v[0].tolist(); np.take(m, [0, 1], 1)
m.take(n); np.result_type(v, 1); np.iscomplexobj(v); np.isrealobj(v); np.isscalar(n)
v**2 + v**3 + 2**v; m[1]; m[-1, 0]; m[n % 2]; m[..., 1]; m[1, ...]; m[::-2, None, 1:]; m[1:100]
v[n:]; v[-n:]; v[:-n:-1]; v[::n]; m - m[:1]; m / m[:, -1:]; v * v[n % 3 : n % 3 + 1]; v[v > 0]
m[m > 0]; m[m[:, 0] > 0]; m[:, v > 0]; m[[0, -1]]; m[:, [1, 0]]; m[np.arange(2), np.arange(2)]
m[[[0], [1]], [0, 1]]; m[None][0, :, [0, 1]]; m[None, [0, 1], 1:]; v[[]]; v[np.array(1)]; v[0][()]
m.T[1:][v[1:] > 0]
np.from_dlpack(m) * 2
"""
SOURCES = listed(EXPRESSIONS)


@pytest.mark.parametrize("source", SOURCES)
def test_expression(source):
    calls = (rand(4, 3), rand(3), 2), (rand(37, 21, seed=1), rand(21, seed=2), 5)
    agree_at_every_stage(expression("m, v, n", source), *calls)


@pytest.mark.parametrize(
    "source",
    [
        "m + v[1:]", "m @ m", "v @ v[1:]", "m.reshape(5, -1)", "m.reshape(-1, -1)", "v[:0].max()",
        "v[:0].argmin()", "np.concatenate([m, m.T])", "np.concatenate([m, v])", "m.sum(2)",
        "m[n]", "m[0, -n]", "m[0, 0, 0]", "v[[0, n]]", "v[[-n]]", "m[v > 0]", "v[0.5]", "v[::0]",
        "np.zeros((2, -n))", "np.eye(-n)", "np.linspace(0, 1, -n)", "np.array([v, v[1:]])",
        "bool(v)", "float(v)", "len(n)", "v.item()", "np.broadcast_to(v, (2, n))", "np.zeros(v[0])",
        "np.add(v, 1j, out=v)", "np.add(m, 1, out=v)", "v & 1", "m.squeeze(0)", "n.shape", "n[0]",
    ],
)  # fmt: skip
def test_bad_input_raises_what_numpy_raises(source):
    f = expression("m, v, n", source)
    with pytest.raises(Exception):  # noqa: B017
        f(rand(4, 3), rand(3), 7)
    behaves_alike(f, (rand(4, 3), rand(3), 7))


def test_qiln_numpy_has_numpys_names():
    assert qnp.ones is np.ones and qnp.linalg is np.linalg
    same(qiln.jit(lambda n: qnp.ones(n) * qnp.pi)(3), np.full(3, np.pi))


def test_clipping_uint64_to_python_ints_is_native():
    f = expression("x, k", "(np.clip(x, 1, 5), np.clip(x, -1, k))")
    agree(f, (np.array([0, 3, 2**64 - 1], np.uint64), 4))
