"""Views that depend on the dtype or the layout share memory exactly where NumPy's do."""

import itertools
import warnings

import numpy as np
import pytest
from oracle import agree, central_difference, close, define, rand, same
from scenarios import Thing

import qiln
from qiln.ir import tree


def observed(f, args):
    """The result, the arguments afterwards, and which of all those arrays share memory."""
    result = f(*args)
    arrays = [leaf for leaf in tree.leaves((args, result)) if isinstance(leaf, np.ndarray)]
    return result, args, [np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2)]


def check(body, *makers, native=True):
    f = define("def f(a, n):\n    " + body.replace("; ", "\n    ").replace(" | ", "; ") + "\n")
    compiled = qiln.jit(f)
    for make, n in itertools.product(makers, (1, 2, 4)):
        action = "error" if native else "ignore"
        with warnings.catch_warnings(action=action, category=qiln.PerformanceWarning):
            same(observed(compiled, (make(), n)), observed(f, (make(), n)), exact=True)


def matrix():
    return rand(4, 4)


def complex_matrix():
    return rand(4, 4) + 1j * rand(4, 4, seed=1)


@pytest.mark.parametrize(
    "body",
    [
        "return a.real**2 + a.imag**2",
        "return a.real, a.imag[1:], np.real(a.T)",
        "b = 2 * a; return b, b.imag",
        "b = 2 * a; return b.real, b.real[n:], b.imag",
        "r = a.real; r[0] = 5; a.imag[1, 2] = np.inf; return r",
        "r = a.imag; a *= 1j; return r + 0",
        "a.real = n; a[1:].imag = a.real[0] * 2",
        "r, s = a.real, a[::-1].real; r[r > 0] = 0; s += 1; return r.sum()",
        "r = a.real; for i in range(n): r[i] += a[i - 1].imag | a[i] *= 1j; return r.sum()",
        "b = a.copy(); if n > 1: b.imag[...] = 0; return b",
        "b = np.array(a[0, 0]); b.real[...] = n; return b",
        "return a.real.reshape(-1)",
    ],
)
def test_the_parts_of_a_complex_array(body):
    check(body, complex_matrix, lambda: complex_matrix().astype(np.complex64).T)


@pytest.mark.parametrize(
    "body",
    [
        "return a[:, :n].reshape(-1), a[:n].T.ravel(), np.ascontiguousarray(a[:, :n])",
        "return a[:, :n].reshape(2, -1)",
        "b = a + 1; return b[:, :n].ravel(), b",
        "r = a[:, :n].reshape(-1); r[1] = 5; return r",
        "r = a[:, ::n].reshape(-1); a += 1; return r + 0",
        "r = a[:n].T.ravel(); for i in range(len(r)): r[i] = a[0, 0] + i",
        "r = np.ascontiguousarray(a[:, :n]); r[0] = 5; return r",
        "r = a[:, :n].ravel(); if n > 1: r = r[::-1]; return r",
    ],
)
def test_a_reshape_that_is_a_view_for_some_sizes(body):
    check(body, matrix)


LAYOUTS = lambda: rand(8, 4)[::2], lambda: rand(4, 8)[:, ::2], lambda: matrix().T


def test_a_reshape_of_a_strided_argument_is_returned_as_numpy_makes_it():
    check("return a.reshape(-1), a.ravel()[1:], a.reshape(-1).sum()", *LAYOUTS)


@pytest.mark.parametrize(
    "body",
    [
        "r = a.reshape(-1); r[0] = 5; return a.sum()",
        "r = a.reshape(2, -1); a[0] = 5; return r + 0",
        "b = 2 * a; return b, b.reshape(-1)",
    ],
)
def test_python_makes_a_view_whose_layout_is_unknown(body):
    check(body, *LAYOUTS, native=False)


@pytest.mark.parametrize(
    "body", ["return a.real if n > 1 else a.imag", "r = a.real if n > 1 else a.imag; r[0] = 5"]
)
def test_a_part_that_a_branch_chooses(body):
    check(body, complex_matrix, native=False)


def test_a_view_that_is_stored_outside():
    state = Thing(None)

    def keep(z):
        state.k = z.imag

    qiln.jit(keep)(z := complex_matrix())
    assert np.shares_memory(state.k, z)


def test_a_part_of_a_read_only_array_cannot_be_written():
    def clear(z):
        z.real[0] = 0

    (z := complex_matrix()).flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        qiln.jit(clear)(z)


def test_derivatives_follow_writes_through_views():
    def f(x, n):
        z, y = x * (1 + 2j), x + 1
        z.imag[0] = x[1] ** 2
        y[:, :n].reshape(-1)[1] = 0
        return np.sum(abs(z) * y)

    for n in (2, 4):
        close(qiln.grad(f)(matrix(), n), central_difference(f, matrix(), n))


def test_the_first_power_of_a_matrix_is_the_matrix():
    check("return np.linalg.matrix_power(a, n)", matrix, *LAYOUTS)
    check("b = np.linalg.matrix_power(a, n); b[0] = 0; return b", matrix)
    power, a = qiln.jit(lambda a, n: np.linalg.matrix_power(a, n)), matrix()
    assert power(a, 1) is a


EACH = "for i in range(n):"


@pytest.mark.parametrize(
    "body",
    [
        f"o = []; {EACH} o.append(a); return o",
        f"o = [a]; {EACH} a = a / 2 | o.append(a); return a, o, np.array(o)",
        f"o = []; {EACH} o.append(a) | a = a / 2; return o, a",
        f"o = []; {EACH} a = a + 1 if i % 2 else a | o.append((i, a)); return o",
        f"o = [a + 1]; {EACH} o.append(o[-1] * 2); return o, o[1:], o[0]",
        f"o, p = [], []; {EACH} b = a * i | o.append(b) | p.append(b); return o, p",
        f"o, b = [], a + 1; {EACH} o.append(b); return o",
        f"o, b = [], a + 1; {EACH} o.append(a[i]) | o.append(b[::-2, i]); o.reverse(); return o, b",
        f"o, b = [], a + 1; {EACH} o.append(b) | a, b = b, a; return o, a",
        f"o = []; {EACH} o.append(a if i else None); return o",
        f"o, b = [], a + 1; {EACH} o.append(b[i : i + 2]); return o",
    ],
)
def test_an_array_in_a_list_that_grows(body):
    check(body, matrix, LAYOUTS[1], LAYOUTS[2])


@pytest.mark.parametrize(
    "body",
    [
        f"o = []; {EACH} o.append(a); a[0] = 9; return o[0][0], o",
        f"o = []; {EACH} o.append(a[i]); o[0][0] = 9",
        f"o = []; {EACH} o.append(a[i].real); return o",
    ],
)
def test_python_holds_a_list_whose_arrays_must_be_views(body):
    check(body, complex_matrix, native=False)


def test_an_array_that_comes_out_of_a_list():
    body = f"o = [a]; {EACH} o.append(o[-1] + 1 if i else o[0]); return o[1], o[-1], o[-1]"
    check(body, matrix, LAYOUTS[1])
    check(body, LAYOUTS[2], native=False)
    check(f"o = []; {EACH} o.append(a[i]); return o[-1]", matrix, native=False)


def test_a_list_that_a_recursion_fills():
    def f(a, n):
        found = []

        def visit(x, depth):
            if depth:
                found.append(x)
                visit(x + 1, depth - 1)

        visit(a, n)
        return found

    agree(f, (matrix(), 3))
    assert qiln.jit(f)(a := matrix(), 3)[0] is a


def test_views_in_an_object_that_the_function_makes():
    def f(z):
        w = 2 * z
        return Thing((w, Thing(w.real), w[1:]))

    whole, real, rest = qiln.jit(f)(complex_matrix()).k
    assert np.shares_memory(whole, real.k) and np.shares_memory(whole, rest)


def test_a_read_only_view_in_a_list_stays_so():
    f = qiln.jit(lambda a, n: [np.broadcast_to(a[i], (2, 4)) for i in range(n)])
    first, _ = f(a := matrix(), 2)
    assert np.shares_memory(first, a) and not first.flags.writeable


def test_a_list_holds_the_very_arrays():
    def descend(x, steps):
        history = [x]
        for _ in range(steps):
            x = x / 2
            history.append(x)
        return x, history

    last, history = qiln.jit(descend)(first := matrix(), 3)
    assert history[0] is first and history[-1] is last


@pytest.mark.parametrize(
    "body",
    [
        "a.view(np.uint64)[:] ^= np.uint64(2**63); return a.view(np.int64)[n:], a.view()",
        "v = a.view(np.int64); for i in range(n): v[i, 1] += 1 | a[i] *= 2; return v.sum()",
        "b = a.view(np.uint8); b[1, 8 * n - 1] ^= 128; b[:, n] = 7; b[0, :n] = 1; return +b, b",
        "z = a.view(complex); z[1:] *= 1j; z[0, 1] = n; return z, (z + 1).view('i4') + 0",
        "z = a * (1 + 2j); v = z.view(float); v[1, ::n] = 0; v[0, n] = 1; return z, v",
        "b = (a > 0).view(np.uint8); return b.sum(), b.view(bool), a[0, 0].view(np.int64)",
        "b = (9 * a).astype(np.int16); w = b.view(np.int64); w[1:] = w[:-1]; return b, w + 1",
    ],
)
def test_a_view_as_another_dtype(body):
    check(body, matrix)


def test_a_view_of_the_same_width_takes_any_layout():
    check("v = a.view(np.int64); v[0] >>= n; return v, v + 1", *LAYOUTS)


def test_threads_do_not_share_the_bytes_of_one_element():
    def f(a, order):
        b = a.view(np.uint8)
        for i in qiln.prange(len(b)):
            b[order[i]] = i % 251 + 1

    order = np.random.default_rng(0).permutation(800_000)
    ours, theirs = np.zeros(100_000, np.int64), np.empty(800_000, np.uint8)
    theirs[order] = np.arange(800_000) % 251 + 1
    (compiled := qiln.jit(f))(ours, order)
    assert "threaded" not in compiled.explain()
    same(ours.view(np.uint8), theirs)


def test_a_view_that_numpy_rejects():
    f = qiln.jit(lambda a: a.view(complex).sum())
    for a in rand(2, 3), matrix().T, rand(4, 8)[:, ::2]:
        with (
            pytest.raises(ValueError, match=r"divisor|contiguous"),
            warnings.catch_warnings(action="ignore"),
        ):
            f(a)


def test_derivatives_pass_through_a_view_only_as_complex_parts():
    def f(x):
        z = (x * x).view(complex)
        z[0] *= 1j
        return np.sum(np.sin((z * z).view(float)))

    close(qiln.grad(f)(matrix()), central_difference(f, matrix()))
    with pytest.raises(qiln.CompileError, match="no derivative"):
        qiln.grad(lambda x: (x.view(np.int64) + 0).view(float).sum())(matrix())


def test_broadcast_arrays_can_be_written():
    check("x, y = np.broadcast_arrays(a, a[0]); x[0, 0] = 5; return x, y", matrix, native=False)


def halved(a, n):
    return a if n < 2 else halved(a[1:], n // 2) if n < 4 else halved(a + 1, n // 2)


def test_a_recursion_returns_its_argument():
    compiled = qiln.jit(halved)
    for n in (1, 2, 4):
        same(observed(compiled, (matrix(), n)), observed(halved, (matrix(), n)), exact=True)
    assert compiled(a := matrix(), 1) is a and compiled.stats.compiles == 1
