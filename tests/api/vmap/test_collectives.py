"""Collectives over a named batch, and `custom_vmap`. Most cases run on JAX too."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from oracle import central_difference, close, rand, same

import qiln
from qiln import lax

X = np.linspace(0.5, 2.0, 4)
M = rand(4, 3)


def like_jax(make, *args, compiles=False):
    """`make(library, lax, numpy)` gives the function. qiln's is captured, unless it `compiles`."""
    with jax.enable_x64():
        want = jax.tree.leaves(jax.jit(make(jax, jax.lax, jax.numpy))(*args))
    f = make(qiln, lax, np)
    got = f(*args) if compiles else qiln.evaluate(qiln.capture(f)(*args), *args)
    for ours, theirs in zip(jax.tree.leaves(got), want, strict=True):
        close(np.asarray(ours, float), np.asarray(theirs, float))


def test_each_collective():
    def make(lib, lax, np):
        def f(x):
            return (
                lax.psum({"a": x, "b": x[0] > 0, "c": 1}, "i"),
                (lax.pmean(x, "i"), lax.pmax(x, "i"), lax.pmin(x[1], "i")),
                (lax.axis_index("i"), lax.axis_size("i"), lax.all_gather(x[0], "i")),
                (lax.all_gather(x, "i", axis=1), lax.all_gather(x, "i", tiled=True)),
            )

        return lib.vmap(f, axis_name="i")

    like_jax(make, M, compiles=True)


def moving(lib, lax, np):
    def f(x):
        return (
            lax.ppermute({"a": x, "b": x[0, 0] > 0}, "i", [(0, 1), (1, 2), (2, 0)]),
            (lax.pshuffle(x, "i", [2, 0, 1]), lax.pswapaxes(x, "i", 0)),
            (lax.psum_scatter(x, "i"), lax.psum_scatter(x, "i", scatter_dimension=1, tiled=True)),
            [lax.all_to_all(x, "i", 0, k) for k in (0, 1)],
            [lax.all_to_all(x, "i", 1, k, tiled=True) for k in (0, 1)],
        )

    return lib.vmap(f, axis_name="i")


def test_collectives_that_move_values():
    def slope(lib, lax, np):
        def leaves(x):
            return [y for part in moving(lib, lax, np)(x)[1:] for y in part]

        return lib.grad(lambda x: sum([np.sin(y * y[0]).sum() for y in leaves(x)]))

    like_jax(moving, rand(3, 3, 6), compiles=True)
    like_jax(slope, rand(3, 3, 6))


def test_pbroadcast():
    same(qiln.vmap(lambda x: lax.pbroadcast(x, "i", 1), axis_name="i")(M), M[[1] * 4])


def test_a_ring_of_any_size_and_an_element_that_gets_nothing():
    def shift(x):
        return lax.ppermute(x, "i", [(k, k + 1) for k in range(lax.axis_size("i") - 1)])

    shifted = qiln.vmap(shift, axis_name="i")
    for n in (4, 2, 0):
        same(shifted(X[:n]), np.append(0, X)[:n])
    assert shifted.stats.compiles == 1


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: lax.ppermute(x, "i", [(0, -1)]), r"pair \(0, -1\) for a batch of 4"),
        (lambda x: lax.pshuffle(x, "i", [0, 0, 1, 2]), "no permutation"),
        (lambda x: lax.psum_scatter(x, "i", tiled=True), "size 3 cannot be split"),
        (lambda x: lax.all_to_all(x, "i", 0, 0), "size 3 cannot be split"),
    ],
)
def test_values_that_cannot_be_moved(f, message):
    with pytest.raises(ValueError, match=message):
        qiln.vmap(f, axis_name="i")(M)


def test_extremes_of_an_empty_batch():
    f = qiln.vmap(lambda x: (lax.pmax(x, "i"), lax.pmin((x, x > 0), "i")), 0, (0, None), "i")
    same(f(np.zeros(0, np.int8)), (np.zeros(0, np.int8), (np.int8(127), np.True_)))


def test_one_compile_serves_every_batch_size():
    @qiln.vmap(in_axes=(0, None), out_axes=(0, None), axis_name="i")
    def centre(x, scale):
        return scale * (x - lax.pmean(x, "i")), lax.psum(x, "i")

    for n in (3, 8):
        x = rand(n, 2)
        same(centre(x, 2.0), (2 * (x - x.mean(0)), x.sum(0)))
    assert centre.stats.compiles == 1


def test_a_decorator_inside_a_compiled_function():
    def f(x):
        @qiln.vmap(in_axes=1)
        def total(column):
            return column.sum()

        return total(x)

    same(qiln.jit(f)(M), M.sum(0))


def test_nested_batches():
    def make(lib, lax, np):
        def f(x):
            return (
                (lax.psum(x, "i"), lax.psum(x, "j"), lax.pmean(x, ("i", "j"))),
                (lax.all_gather(x, "i"), lax.pmax(x, ("j", "i")), lax.axis_index(("i", "j"))),
            )

        return lib.vmap(lib.vmap(f, axis_name="j"), axis_name="i")

    like_jax(make, M)
    both = qiln.vmap(qiln.vmap(lambda x: lax.all_gather(x, ("i", "j")), 0, None, "j"), 0, None, "i")
    same(both(M), M.ravel())


def test_a_collective_inside_a_branch():
    def share(x, scaled):
        return lax.cond(scaled, lambda: x / lax.psum(x, "i"), lambda: x + lax.axis_index("i"))

    batched = qiln.vmap(share, in_axes=(0, None), axis_name="i")
    close(batched(X, True), X / X.sum())
    close(batched(X, False), X + np.arange(4))


def in_branch(lax, np, x):
    return lax.cond(x > 1.2, lambda: x * lax.psum(x * x, "i"), lambda: lax.pmean(np.sin(x), "i"))


def in_scan(lax, np, x):
    return lax.scan(lambda c, _: (np.sin(c) + lax.pmean(c * x, "i"), c), x, length=3)[1].sum()


def in_while(lax, np, x):
    return lax.while_loop(lambda c: c < 5, lambda c: c + lax.pmean(c, "i"), x)


def in_condition(lax, np, x):
    return lax.while_loop(lambda c: lax.psum(c, "i") < 30, lambda c: c * 1.5, x)


def in_uneven_loop(lax, np, x):
    return lax.fori_loop(0, lax.axis_index("i"), lambda k, c: c + lax.psum(c * k, "i"), x)


def gathered(lax, np, x):
    return np.sin(lax.all_gather(x * x, "i") * x).sum()


@pytest.mark.parametrize("body", [in_branch, in_scan, in_while, in_condition, in_uneven_loop])
def test_control_flow_and_the_gradient_around_it(body):
    like_jax(lambda lib, lax, np: lib.vmap(partial(body, lax, np), axis_name="i"), X)
    program = qiln.capture(qiln.vmap(partial(body, lax, np), axis_name="i"))(X)
    f = qiln.vmap(partial(body, lax, np), axis_name="i")
    slope = qiln.grad(lambda x: (f(x) * X).sum())(X)
    close(slope, X @ central_difference(partial(qiln.evaluate, program), X))


@pytest.mark.parametrize("body", [in_scan, gathered])
def test_derivatives_inside_the_batch(body):
    def make(lib, lax, np):
        f = partial(body, lax, np)
        return lib.vmap(lambda x: (lib.grad(f)(x), lib.jvp(f, (x,), (x,))), axis_name="i")

    like_jax(make, X)


def test_collectives_in_checkpoints_and_custom_rules():
    def make(lib, lax, np):
        mean = lib.custom_jvp(lambda x: lax.pmean(x, "i"))
        mean.defjvp(lambda p, t: (mean(*p), 3 * lax.psum(t[0], "i")))
        inner = lib.checkpoint(lambda x: np.sin(x * lax.psum(x, "i")))
        f = lib.vmap(lambda x, w: inner(x * w) * mean(x), (0, None), axis_name="i")
        return lib.grad(lambda x, w: f(x, w).sum(), (0, 1))

    like_jax(make, X, 0.3)


def test_collectives_in_a_backward_rule():
    f = qiln.custom_vjp(lambda x, w: x * w)
    f.defvjp(lambda x, w: (x * w, x), lambda x, g: (lax.psum(g, "i"), lax.pmean(g * x, "i")))
    batched = qiln.vmap(f, (0, None), axis_name="i")
    same(qiln.grad(lambda x, w: batched(x, w) @ X, (0, 1))(X, 0.3), (np.full(4, X.sum()), X @ X))


def test_each_element_prints(capsys):
    def f(x):
        qiln.debug.print("start")
        qiln.debug.print("{}", lax.psum(x, "i") - x)
        return x

    qiln.vmap(f, axis_name="i")(np.array([1, 2]))
    assert capsys.readouterr().out.split() == ["start", "start", "2", "1"]


def writes_outside(x, total):
    total[0] += lax.psum(x, "i")


def ragged(x, total):
    return lax.psum(np.ones(int(x * 2)), "i").sum()


def diverges(x, total):
    return qiln.grad(partial(in_branch, lax, np))(x)


def waits(x, total):
    return lax.while_loop(lambda c: c < lax.pmean(c, "i"), lambda c: c + 1, x)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (writes_outside, "writes outside itself"),
        (ragged, "sizes differ"),
        (diverges, "under a derivative inside the vmap"),
        (waits, "in its condition"),
    ],
)
def test_what_cannot_run_in_lockstep_is_refused(f, reason):
    with pytest.raises(qiln.CompileError, match=reason) as caught:
        qiln.vmap(f, (0, None), axis_name="i")(X, np.zeros(1))
    assert caught.value.location.file == __file__


def test_misuse():
    with pytest.raises(NameError, match="unbound axis name: i"):
        lax.psum(1.0, "i")
    with pytest.raises(NameError, match="unbound axis name: j"):
        qiln.vmap(lambda x: lax.psum(x, "j"), axis_name="i")(X)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="cannot communicate"):
        qiln.vmap(np.sin, axis_name="i", executor=pool)


def marked(lib, np):
    """Its rule differs from its body, and shows what it was told."""
    wrap = qiln.custom_vmap if lib is qiln else jax.custom_batching.custom_vmap
    f = wrap(lambda x, w: (np.sin(x) * w, w))

    @f.def_vmap
    def rule(size, batched, x, w):
        return (np.cos(x) * w + size + 10 * batched[0] + 100 * batched[1], w), (True, batched[1])

    return f


@pytest.mark.parametrize(
    "use",
    [
        lambda lib, f: lambda x: f(x, 2.0),
        lambda lib, f: lib.vmap(lambda x: (f(x, 2.0), f(2.0, x), f(1.0, 2.0))),
        lambda lib, f: lambda x: lib.vmap(lambda a: lib.vmap(f, (0, None))(x * a, 2.0))(x[:3]),
        lambda lib, f: lib.grad(lambda x: lib.vmap(f)(x, x * x)[0].sum()),
        lambda lib, f: lib.vmap(lambda x: lib.jvp(lambda a: f(a, 2.0)[0], (x,), (x,))),
        lambda lib, f: lib.vmap(lambda x: lib.lax.fori_loop(0, 2, lambda _, c: f(c, 2.0)[0], x)),
    ],
)
def test_custom_vmap(use):
    like_jax(lambda lib, lax, np: use(lib, marked(lib, np)), X)


def test_custom_vmap_compiles_and_pickles():
    f = pickle.loads(pickle.dumps(qiln.vmap(marked(qiln, np), (0, None), axis_name="i")))
    same(f(X, 2.0), (2 * np.cos(X) + 14, np.full(4, 2.0)))


def test_misuse_of_custom_vmap():
    f = qiln.custom_vmap(np.sin)
    with pytest.raises(AttributeError, match="no batching rule"):
        f(1.0)
    f.def_vmap(lambda size, batched, x: (x, [True]))
    with pytest.raises(ValueError, match="of one structure"):
        qiln.vmap(f)(X)
    f.def_vmap(lambda size, batched, x: (x[1:], True))
    with pytest.raises(ValueError, match="3 rows, for a batch of 4"):
        qiln.vmap(f)(X)
