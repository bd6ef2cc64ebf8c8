"""Walks the op table: every op meets finite differences, its transpose and a looped `vmap`."""

import dataclasses
import inspect
import itertools
import math

import numpy as np
import pytest
from derivatives import check_derivatives, check_vmap
from oracle import define, expression, listed, rand, same

import qiln
from qiln import ops
from qiln.ir import Op
from qiln.ops.array.lapack_derivatives import _RULES

FRONT_ENDS = {
    "complex": "np.array([complex(a, b) for a, b in zip(x, y)])",
    "real": "x.real",
    "imag": "x.imag",
    **{
        name: f"np.array([math.{name}(v) for v in x])"
        for name in ("erf", "erfc", "gamma", "lgamma")
    },
}
SMOOTH = [
    (name, kind)
    for name, row in ops.UFUNCS.items()
    for kind in "fc"
    if kind in row.kinds and row.result != "bool"
]


def sample(name, kind, seed):
    x = rand(5, seed=seed) * 0.9
    if name in ("log", "log2", "log10", "sqrt", "power", "arccosh"):
        x = x + 2
    return x + 0.5j * rand(5, seed=seed + 7) if kind == "c" else x


@pytest.mark.parametrize(("name", "kind"), SMOOTH)
def test_ufunc(name, kind):
    names = "xy"[: ops.UFUNCS[name].arity]
    f = expression(", ".join(names), FRONT_ENDS.get(name, f"np.{name}({', '.join(names)})"))
    calls = [[sample(name, kind, 2 * k + j) for j in range(len(names))] for k in range(3)]
    assert name in {node.op.name for node in qiln.capture(f)(*calls[0]).body.walk()}
    check_derivatives(f, *calls[0])
    check_vmap(lambda *args: f(*args) + 0, calls, [0])


@pytest.mark.parametrize(
    "name", [name for name, row in ops.UFUNCS.items() if "i" in row.kinds and hasattr(np, name)]
)
def test_ufunc_on_a_batch_of_integers(name):
    names = "xy"[: ops.UFUNCS[name].arity]
    f = expression(", ".join(names), f"np.{name}({', '.join(names)})")
    check_vmap(f, [[np.arange(4) * k + j + 1 for j in range(len(names))] for k in range(3)])


def test_gamma_far_from_one_and_on_the_negative_side():
    for x in (-7.3, -0.2, 0.01, 0.5, 30.5):
        check_derivatives(lambda x: math.lgamma(x), x, compile=qiln.jit)


CASES = listed("""
m.astype(complex) * v; (m * 1j + v).astype(np.complex128).real; np.where(m > 0, m, v[0]) * m
np.full((n, 2), v[0]) * v[1]; m[n - 1, ::-1] * m[1:, n].sum(); np.diagonal(m) ** 3; m.T[::2] * v[0]
np.broadcast_to(v, m.shape) * m; np.lib.stride_tricks.sliding_window_view(v, 2) ** 2; v[::n] ** 2
m[np.array([0, 2, 0, n]), 1:] ** 2; np.sin(m).reshape(-1)[n:] ** 2; m[:1] * m
np.concatenate([m, v[None] ** 2, np.ones((n, 3))]); np.sum(m[m > 0] ** 3)
np.arange(n, n + 3) * v**2; v**2 * np.array([1.0, 2, 4]); tuple(np.linalg.qr(m))
tuple(np.linalg.qr(m.T * 1j + v[:, None])); np.linalg.eig(m[:3] * 1j + v)[1]
(m.sum(0) ** 2, m.prod(0), m.prod(), m.max(1) ** 2, m.min()); (m * 1j + v).prod(1)
np.prod(np.stack([m, m * m]), (0, 2)); np.cumsum(m, 0) ** 2; np.cumprod(m, 1)
np.maximum.accumulate(v) ** 2
(m @ v, v @ m.T, m @ m.T, v @ v); np.stack([m, m * 2]) @ m.T; (m * 1j + v) @ v; np.sort(m, 0) * m
np.ldexp(v, n) ** 2; np.logaddexp2(m, v); np.modf(v * 3)[0] ** 2; np.log1p(v * 1j); np.expm1(v * 1j)
np.frexp(m)[0] ** 2; np.interp(m * 2, np.sort(v), v, 5, 6); np.linalg.pinv(m)
put(v, n, m[0, 0] ** 2); put(m, slice(n - 1, n), v**2); put(v, np.array([1, n, 1, 0]), m[:, 0] ** 2)
at(np.add, v, n, m); at(np.multiply, v, n, m); at(np.maximum, v, n, m)
np.random.default_rng(1).normal(v, v * v); qiln.checkpoint(np.sin)(m) * v; doubled(v) ** 2
qiln.lax.platform_dependent(v, cpu=np.sin, tpu=np.cos); nested(v, n) * v[0]; shrunk(v).sum() ** 2
np.linalg.solve(square(m), v); np.linalg.solve(square(m * 1j + v), m.T); np.linalg.inv(square(m))
np.linalg.det(square(m * 1j + v)); np.linalg.det(np.stack([m[:3], m[1:]])); np.linalg.slogdet(m[:3])
np.linalg.slogdet(square(m * 1j + v)); np.linalg.cholesky(square(m)); np.linalg.eigvalsh(m[:3])
np.linalg.cholesky(square(m * 1j + v), upper=True); np.linalg.eigvalsh(m[:3] * 1j + v, "U")
rebuilt(*np.linalg.eigh(m[:3])); rebuilt(*np.linalg.eigh(m[:3] * 1j + v, "U"))
np.sum(np.linalg.eigvals(m[:3]) ** 3).real; np.sum(np.abs(np.linalg.eig(m[:3])[0]))
np.linalg.svdvals(m); np.linalg.pinv(m.T * 1j + v[:, None]); np.linalg.norm(ground(m[:3] + v) - v)
np.linalg.svd(m)[1]; polar(*np.linalg.svd(m[:3])); polar(*np.linalg.svd(m, False))
polar(*np.linalg.svd(m.T * 1j + v[:, None], False)); np.linalg.lstsq(m, m[:, 0] ** 2)
np.linalg.lstsq(m.T, v)[0]; (np.linalg.norm(m), np.linalg.norm(v, 3), np.linalg.norm(m, 2))
""")
HELPERS = """
def put(array, key, value):
    array[key] = value
    return array * array
def at(ufunc, v, n, m):
    ufunc.at(v, np.array([1, n, 1, 0]), m[:, 0])
    return v * v
def square(m):
    return m[:3] * 0.3 + 2 * np.eye(3)
def rebuilt(values, vectors):
    return (vectors * np.exp(values)) @ vectors.conj().T
def ground(a):
    return np.sqrt(np.linalg.eigh(a)[1][:, 0] ** 2 + 1)
def polar(u, s, vh):
    return (u * s**2) @ vh, u @ vh
def nested(v, n):
    return v if n == 0 else np.sin(nested(v * v, n - 1)) * v
def shrunk(v):
    while np.abs(v).max() > 0.05:
        v = v * v
    return v
doubled = qiln.custom_jvp(lambda x: 2 * x)
doubled.defjvp(lambda primals, tangents: (doubled(*primals), doubled(*tangents)))
"""
CALLS = [(rand(4, 3, seed=k), rand(3, seed=k + 5), n) for k, n in enumerate([2, 2, 2])]
SAME_SIZES = ("np.full((n", "[::n]", "[n:]", "np.ones((n")
"""With these, the size of the result depends on `n`."""


def case(source):
    return define(f"{HELPERS}\ndef f(m, v, n):\n    return {source}\n")


@pytest.mark.parametrize("source", CASES)
def test_derivatives(source):
    check_derivatives(case(source), *CALLS[0])


@pytest.mark.parametrize("source", CASES)
def test_batching(source):
    varies = not any(part in source for part in SAME_SIZES)
    calls = [(m, v, n - k % 2 * varies) for k, (m, v, n) in enumerate(CALLS)]
    for mapped in ([0], [1], [2], [0, 1, 2]):
        check_vmap(case(source), calls, mapped, compile=qiln.jit)


def subclasses(kind):
    return {kind}.union(*map(subclasses, kind.__subclasses__()))


def measured(x):
    qiln.adjoint(lambda: [qiln.RX(x, 0), qiln.CRY(x, [0, 1])])()
    if qiln.measure(0):
        qiln.RY(x * x, 1)
    return qiln.var(qiln.X(1) + qiln.Z(0))


def test_a_circuit():
    circuit = qiln.QNode(measured, qiln.device("default.qubit", 2), mcm_method="tree-traversal")
    check_derivatives(qiln.jit(circuit), 0.7)
    check_vmap(qiln.jit(circuit), [(0.7,), (0.2,), (2.0,)], [0], compile=qiln.jit)


def test_every_op_is_tried():
    def twice(f):
        return lambda *args: qiln.jacfwd(qiln.jacrev(lambda *a: np.real(np.sum(f(*a))), 1), 1)(
            *args
        )

    programs = [qiln.capture(case(source))(*CALLS[0]) for source in CASES]
    second_order = [s for s in CASES if "shrunk" in s or "point" in s or "ground" in s]
    programs += [qiln.capture(twice(case(source)))(*CALLS[0]) for source in second_order]
    circuit = qiln.QNode(measured, qiln.device("default.qubit", 2), mcm_method="tree-traversal")
    programs += [qiln.capture(each(circuit))(0.3) for each in (qiln.jit, qiln.grad, qiln.jacfwd)]
    programs += [qiln.capture(qiln.QNode(measured, circuit.device))(0.3)]
    used = [node.op for program in programs for node in program.body.walk()]
    abstract = {kind for kind in subclasses(Op) if kind.name is Op.name}
    after_differentiation = {ops.Kernel, ops.Share, ops.Own, ops.Clone, ops.Release}
    after_differentiation |= {ops.Threads, ops.MatVecPair, ops.Position}
    tested_with_their_functions = {ops.Host, ops.StopGradient, ops.CustomLinear, ops.Barrier}
    tested_with_their_functions |= {ops.Load, ops.Store, ops.Probe, ops.Borrow, ops.Bitcast}
    tested_with_their_functions |= {ops.Collective, ops.Named}
    only_exported = {ops.Job, ops.Collapse, ops.Observe}
    tried = set(map(type, used)) | only_exported | tested_with_their_functions
    assert subclasses(Op) - abstract - after_differentiation <= tried
    assert set(_RULES) <= {getattr(op, "ufunc", "").rpartition(".")[2] for op in used}


@pytest.mark.parametrize("zeros", list(itertools.product([0.0, 2.0], repeat=3)))
def test_products_with_zeros(zeros):
    x = np.array([*zeros, 3.0])
    same(qiln.grad(np.prod)(x), np.array([np.prod(np.delete(x, k)) for k in range(4)]))


def test_determinant_of_a_singular_matrix():
    a = np.array([[1.0, 2, 3], [2, 4, 6], [1, 0, 1]])
    minors = [[np.delete(np.delete(a, i, 0), j, 1) for j in range(3)] for i in range(3)]
    signs = (-1.0) ** np.add.outer(range(3), range(3))
    same(qiln.grad(np.linalg.det)(a), signs * np.linalg.det(minors))


@pytest.mark.parametrize(
    ("source", "x", "slope", "curvature"),
    [
        ("x ** 0", 0.0, 0, 0),
        ("x ** 1", 0.0, 1, 0),
        ("np.float64(x) ** 2.0", 0.0, 0, 2),
        ("np.power(0.0, x)", 2.0, 0, 0),
        ("np.logaddexp(x, 1.0)", 1.0, 0.5, 0.25),
        ("np.logaddexp(x, -np.inf)", 1.0, 1, 0),
        ("np.sqrt(np.maximum(x, 0.0))", -1.0, 0, 0),
        ("np.maximum(x, 1.0)", 1.0, 0.5, 0),
        ("np.array([x, 1.0]).max()", 1.0, 0.5, 0),
        ("np.hypot(x, 0.0)", 0.0, 0, None),
        ("np.abs(x * 1j)", 0.0, 0, None),
        ("np.sinc(x)", 0.0, 0, -(np.pi**2) / 3),
    ],
)
def test_special_points(source, x, slope, curvature):
    gradient = qiln.grad(expression("x", source))
    assert gradient(x) == pytest.approx(slope)
    assert curvature is None or qiln.grad(gradient)(x) == pytest.approx(curvature)


@pytest.mark.filterwarnings("ignore::qiln.PerformanceWarning")
@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("np.i0(x).sum()", "numpy.i0"),
        ("qiln.pure_callback(np.sum, x[0, 0], x)", "pure_callback"),
    ],
)
def test_an_op_with_no_derivative_is_named(source, name):
    with pytest.raises(qiln.CompileError, match=f"{name} has no derivative") as caught:
        qiln.grad(expression("x", source))(rand(2, 2))
    assert source in str(caught.value)
    harmless = expression("x", f"x.sum() * ({source} < 99) + qiln.lax.stop_gradient({source})")
    same(qiln.grad(harmless)(rand(2, 2)), np.ones((2, 2)))


@pytest.mark.parametrize(
    "a",
    [
        [[1, 2], [2, 4]],
        [[1, 2], [2, 4 + 1e-12]],
        np.zeros((2, 2)),
        np.arange(9).reshape(3, 3),
        np.diag([1, 0, 0]),
    ],
)
def test_second_derivatives_of_a_singular_determinant(a):
    def by_permutations(a):
        orders = list(itertools.permutations(range(len(a))))
        signs = np.linalg.det(np.eye(len(a))[np.array(orders)])
        return signs @ np.prod(a[np.arange(len(a)), np.array(orders)], axis=1)

    a = np.array(a, float)
    same(qiln.hessian(np.linalg.det)(a), qiln.hessian(by_permutations)(a))


def test_elements_that_a_ufunc_skips_leak_no_nan():
    def f(a, b):
        return np.divide(a, b, out=np.zeros_like(a), where=b != 0).sum()

    same(
        qiln.grad(f, (0, 1))(np.ones(2), np.array([0.0, 2])),
        (np.array([0, 0.5]), np.array([0, -0.25])),
    )


def test_convolution_is_linear():
    transposed = qiln.linear_transpose(lambda a: np.convolve(a, np.array([1.0, 2])), np.ones(3))
    same(transposed(np.arange(4.0)), (np.array([2.0, 5, 8]),))


def test_every_op_with_regions_has_a_boundary_or_holds_a_users_rule():
    nested = {kind for kind in subclasses(Op) if kind.nested}
    assert nested - subclasses(ops.RegionOp) == {ops.Custom, ops.CustomLinear}


def test_an_op_with_attributes_is_a_dataclass_of_its_own():
    for kind in subclasses(Op):
        hints = inspect.get_annotations(kind)
        attributes = {name for name, hint in hints.items() if "ClassVar" not in str(hint)}
        assert attributes <= {field.name for field in dataclasses.fields(kind)}, kind
