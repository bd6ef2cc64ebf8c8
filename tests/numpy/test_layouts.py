"""Results have NumPy's order in memory, and so are views or copies where NumPy's are."""

import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from oracle import agree, agree_in_python, behaves_alike, define, expression, listed, rand, same

import qiln
from qiln.ir import tree

CUBES = {
    "C": lambda: rand(4, 4, 4),
    "Fortran": lambda: rand(4, 4, 4).T,
    "permuted": lambda: rand(4, 4, 4).transpose(1, 2, 0),
    "strided": lambda: rand(4, 4, 8)[..., ::2],
}
GROUPS = {
    "elementwise": """
        t + 1; t.T * 2; t + t.T; t * t[0, 0]; np.where(t > 0, t, 0); t[:, ::k] - 1; (t * 1j).imag
        t.sum(1); t.T.max(0); np.cumsum(t, 1); t.argmax(1); np.subtract.reduce(t, 1); (t * 2).T
    """,
    "copies": """
        t.copy(); np.copy(t); t.copy('A'); t.copy('F'); t.astype('f4'); np.array(t, order='f')
        np.asfortranarray(t); np.ascontiguousarray(t); np.require(t, None, ['F', 'W'])
        np.zeros((k, 3), order='F'); np.ones_like(t); np.ones_like(t, shape=(2, 3)); t.ravel('K')
        t.flatten('A'); (t.T * 2).ravel('K'); t.reshape(8, 8, order='A') + 0
        np.broadcast_to(t[0] * 2, (k, 4, 4)); np.broadcast_to(t[0, 0], (k, 4)).copy('K')
    """,
    "composite": """
        t[:, i]; t[i]; t[:, i, i]; np.take(t, i, 1); np.concatenate([t, t], 1); np.stack([t, t], 1)
        np.delete(t, 1, 1); np.repeat(t, [1, 2, 1, 1], 1); np.pad(t, 1); np.sort(t, 1); t @ t
        np.einsum('bij,bkj->bki', t, t); np.rot90(t * 2); np.argwhere(t > 0); np.polyval(i, t)
        [t * n for n in range(k)]; np.stack([t * n for n in range(k)], 1)
    """,
}


def observed(f, *args):
    """The result and the arguments, and each array's axes by stride, aliases and writeability."""
    result = f(*args)
    given = [arg for arg in args if isinstance(arg, np.ndarray)]
    forms = [
        (
            sorted((k for k in range(a.ndim) if a.strides[k]), key=lambda k: -abs(a.strides[k])),
            [np.shares_memory(a, arg) for arg in given],
            a.flags.writeable,
        )
        for a in tree.leaves(result)
        if isinstance(a, np.ndarray)
    ]
    return result, args, forms


def check(f, *makers, native=True):
    compiled = qiln.jit(f)
    for make in makers:
        with warnings.catch_warnings(action="error" if native else "ignore"):
            same(observed(compiled, *make()), observed(f, *make()), exact=True)


def program(body):
    return define("def f(t, k):\n    " + body.replace("; ", "\n    ").replace(" | ", "; ") + "\n")


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("cube", CUBES)
def test_order_of_results(group, cube):
    f = expression("t, i, k", ", ".join(listed(GROUPS[group])))
    check(f, lambda: (CUBES[cube](), np.array([2, 0, 1]), 2))


@pytest.mark.parametrize(
    "body",
    [
        "u = t.T * 2; u.reshape(-1)[1] = 9; u.ravel('K')[2] = 8; u.T.reshape(-1)[3] = 7; return u",
        "u = np.asfortranarray(t); u[0, 1] = 9; return u",
        "u = t.copy('F'); np.require(u, requirements='F')[0] = 9; u.ravel()[1] = 8; return u",
        "u = t.copy(); for _ in range(k): u = t.T * 2; return u",
        "for _ in range(k): t = t * 2; return t.copy('F'), t",
        "o = [t + 1]; for _ in range(k): o.append(o[-1] * 2); return o, o[-1] + 1",
    ],
)
def test_what_depends_on_the_order(body):
    check(
        program(body), *(lambda c=c, k=k: (CUBES[c](), k) for c in list(CUBES)[:2] for k in (0, 3))
    )


def test_python_sees_the_order():
    body = (
        "u = t.T * 2; return u.strides, u.flags.f_contiguous, np.isfortran(t + 1), u.tobytes('A')"
    )
    check(program(body), *(lambda c=c: (CUBES[c](), 0) for c in list(CUBES)[:3]), native=False)


def test_each_order_of_a_strided_argument_has_its_variant():
    orders = (0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 1, 0), (0, 1, 2)
    makers = (lambda o=o: (rand(6, 6, 6)[1:, 1:, 1:].transpose(o), 0) for o in orders)
    check(program("return t + 1, t.flatten('K')"), *makers)


def test_a_transposed_temporary_costs_no_copy():
    def f(a, b):
        return np.sum(a.T * 2 + b.T)

    text = str(qiln.capture(f)(rand(3, 4), rand(3, 4)))
    assert "copy" not in text
    agree(f, (rand(3, 4), rand(3, 4)))


def test_a_gradient_follows_the_order_of_its_argument():
    gradient = qiln.grad(lambda a: a.ravel("K") @ np.arange(6))
    same(gradient(rand(2, 3)), np.arange(6.0).reshape(2, 3))
    same(gradient(rand(3, 2).T), np.arange(6.0).reshape(3, 2).T)


def test_size_along_several_axes():
    behaves_alike(lambda t: (np.size(t, (0, -1)), np.size(t, 1)), (rand(2, 3, 4),))


def test_none_and_text_fill_an_array_as_in_numpy():
    def fill(a):
        b, c = a.copy(), a.copy()
        b.fill(None)
        c[0], c[1:] = None, "2.5"
        return np.full_like(a, None), np.full(3, None, a.dtype), np.full_like(a, "1.5"), b, c

    agree(fill, (rand(12),))
    with pytest.raises(TypeError), warnings.catch_warnings(action="ignore"):
        qiln.jit(lambda a: np.full_like(a, None))(np.arange(3))


@pytest.mark.parametrize("call", ["np.copyto(t, None)", "t.fill(t[0])", "t.fill('x')"])
def test_what_cannot_fill_an_array(call):
    behaves_alike(program(call), (rand(3, 3), 0))


@pytest.mark.parametrize(
    "body", ["np.asarray(t, float)[0] = 9", "np.asarray(t, t.dtype)[0] = 9", "t.ravel()[1] = 9"]
)
def test_views_of_a_byte_swapped_argument(body):
    check(
        program(body),
        lambda: (rand(4).astype(">f8"), 0),
        lambda: (rand(8).astype(">f8")[::2], 0),
        native=False,
    )


def shift(p, q):
    p[1] = 9
    return q[0]


def misaligned(count):
    return np.zeros(8 * count + 1, np.uint8)[1:].view(float)


@pytest.mark.parametrize("make", [lambda n: np.zeros(n, ">f8"), misaligned])
def test_overlap_of_arguments_that_are_copied(make):
    f, a = qiln.jit(shift), make(4)
    assert f(make(4), make(3)) == 0
    with pytest.raises(ValueError, match="overlap"):
        f(a, a[1:])
    assert f(a[:2], a[2:]) == 0 and a[1] == 9
    with pytest.raises(ValueError, match="overlap"):
        f(a.view(np.uint8), a)


def test_an_argument_that_overlaps_itself():
    def increment(a):
        a += 1
        return a.sum()

    f, line = qiln.jit(increment), np.zeros(9)
    assert f(np.zeros((4, 6))[:, :3]) == f(np.zeros((3, 8))[:, ::2].T) == 12
    assert f(as_strided(line, (3, 2), (16, 24))) == 6  # Its axes interleave, but never meet.
    windows = sliding_window_view(line, 3, writeable=True)
    for a in windows, as_strided(line, (3, 2), (0, 8)), as_strided(line, (3,), (0,)):
        assert qiln.jit(np.sum)(a) == a.sum()
        with pytest.raises(ValueError, match="overlap"):
            f(a)


@pytest.mark.parametrize(
    "body",
    [
        "return t.dtype.str, t.dtype.isnative",
        "return t.copy().view(np.uint8)",
        "return t.copy().tobytes()",
        "return t.copy()",
        "return t.T.flatten()",
        "return np.zeros_like(t)",
        "return t[[1, 0]]",
        "return np.sort(t)[::2]",
        "return repr(t.copy())",
        "return [t.copy() for _ in range(k)]",
        "u = t * 2; for _ in range(k): u = t.copy(); return u",
        "u = np.roll(t, 1); u += 1; t[0] = 5; return u, t[1:]",
        "return (t + 1).astype('>f4'), np.zeros(k, '>i4')",
    ],
)
def test_byte_order_shows_as_in_numpy(body):
    makers = (lambda d=d: (np.arange(6).reshape(2, 3).astype(d), 2) for d in (">i2", "<i2"))
    check(program(body), *makers, native=False)


def test_arithmetic_on_a_byte_swapped_argument_is_native():
    body = (
        "u = t.copy(); o = np.zeros(3); for i in range(k): o[i] = u[i, 0]; t[0] += 1; "
        "return o, u * 2, -t, t @ t, t.sum(0), t.max(0), t.cumsum(1), t.mean(0), t.dot(t), t[1:], "
        "np.linalg.norm(t, axis=0), np.median(t), t.astype(float), np.add.reduce(t), np.sort(t + 1)"
    )
    check(program(body), lambda: (np.arange(9).reshape(3, 3).astype(">f8"), 2))
    same(qiln.grad(lambda x: x.copy() @ np.ones(2, x.dtype))(np.ones(2, ">f8")), np.ones(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: rand(4, 4, 4).transpose(1, 2, 0),
        lambda: rand(4, 4, 8)[..., ::2].T,
        lambda: rand(4, 4, 4).T,
        lambda: np.broadcast_to(rand(4, 4).T[:, None], (4, 4, 4)),
    ],
    ids=["permuted", "strided Fortran", "Fortran", "broadcast"],
)
def test_order_of_less_common_results(make):
    for text in (
        "np.round(t, 1), t.round(), np.around(t * 1j, 1), t.imag, np.imag(t), np.nan_to_num(t), "
        "np.nancumsum(t, 1), np.nansum(t, 0), np.angle(t), np.linalg.matrix_power(t, 0), "
        "np.linalg.matrix_power(t[0], 0)",
        "np.round(t.astype(int), -1), np.round(t.astype(int), 1)",
        "(t * 2).reshape(2, 2, 2, 2, 4), (t * 2).reshape(8, 8)",
    ):
        check(expression("t", text), lambda: (make(),))


def test_squeeze_of_sizes_that_data_decides():
    def matches(x):
        found = np.argwhere(x > 1).squeeze()
        return found, found.ndim, found + 1

    def through_view(x, n, m):
        part = x[:n, :m].squeeze()
        part[...] = 7
        return part.shape, part.sum()

    agree(matches, *((np.array(x),) for x in ([1.0, 2], [2.0, 2], [0.0, 0])))
    agree(through_view, *((rand(3, 3), n, m) for n in (0, 1, 2) for m in (1, 3)))
    agree_in_python(
        lambda x, n: x[:n, :n, : n + 1].squeeze(), *((rand(3, 3, 3), n) for n in (1, 2))
    )
    gradient = qiln.grad(lambda x: np.sum(x[x > 1].squeeze() ** 2))
    same([gradient(np.array([x, 2.0])) for x in (0, 3)], [np.array([0.0, 4]), np.array([6.0, 4])])
