"""`qiln.lax` has the signatures and semantics of `jax.lax`, eagerly and compiled."""

import numpy as np
import pytest
from oracle import rand, same

import qiln
import qiln.numpy as qnp
from qiln import lax
from qiln.ir import tree
from qiln.optimize.pipeline import optimize

both_ways = pytest.mark.parametrize("run", [lambda f: f, qiln.jit], ids=["eager", "compiled"])


@both_ways
def test_switch_clamps_its_index(run):
    f = run(lambda i, x: lax.switch(i, [lambda v: v + 1, lambda v: v * 2, lambda v: -v], x))
    assert [f(i, 5.0) for i in (-9, 0, 1, 2, 3, 2**40)] == [6, 6, 10, -5, -5, -5]


@both_ways
def test_cond_takes_numbers_trees_and_the_operand_keyword(run):
    f = run(
        lambda p, t: lax.cond(
            p, lambda t: {"a": t[0] + t[1]}, lambda t: {"a": t[0] - t[1]}, operand=t
        )
    )
    assert [f(p, (3.0, 1.0))["a"] for p in (True, False, 2, 0, -0.5, 0.0)] == [4, 2, 4, 2, 4, 2]


@both_ways
def test_loops(run):
    xs = rand(6)
    total, before = run(lambda xs: lax.scan(lambda c, x: (c + x, c), 0.0, xs, reverse=True))(xs)
    same((total, before), (xs.sum(), np.cumsum(xs[::-1])[::-1] - xs))
    assert run(lambda n: lax.fori_loop(0, n, lambda i, t: t + i, 0))(5) == 10
    assert run(lambda x: lax.while_loop(lambda v: v < 100, lambda v: v * 2, x))(3) == 192


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: lax.cond(None, lambda: x, lambda: x), TypeError, "None"),
        (lambda x: lax.cond(x > 0, lambda: x, lambda: x), TypeError, "scalar"),
        (lambda x: lax.cond(x[0] > 0, x, x), TypeError, "callable"),
        (lambda x: lax.cond(x[0] > 0, abs, abs, x, operand=x), TypeError, "operand"),
        (lambda x: lax.switch(x[0], [abs, abs], x), TypeError, "integer"),
        (lambda x: lax.cond(x[0] * 1j, abs, abs, x), TypeError, "complex"),
        (lambda x: lax.cond([True], abs, abs, x), TypeError, "scalar"),
        (lambda x: lax.switch(x.astype(int), [abs, abs], x), TypeError, "scalar"),
        (lambda x: lax.switch(0, [abs, x], x), TypeError, "callable"),
        (lambda x: lax.platform_dependent(x, cpu=x), TypeError, "callable"),
        (lambda x: lax.cond(x[0] > 0, lambda: x, lambda: x.astype("int32")), TypeError, "int32"),
        (lambda x: lax.switch(0, [], x), ValueError, "(?i)empty"),
        (
            lambda x: lax.cond(x[0] > 0, lambda: {"a": (x, x)}, lambda: {"a": [x, x]}),
            TypeError,
            r"\['a'\]",
        ),
        (
            lambda x: lax.cond(x[0] > 0, lambda: {"a": x, "b": x}, lambda: {"a": x, "b": x[0]}),
            TypeError,
            r"\['b'\]",
        ),
        (lambda x: lax.platform_dependent(x, gpu=abs), ValueError, "cuda"),
    ],
)
def test_misuse(f, error, message):
    with pytest.raises(error, match=message):
        qiln.jit(f)(rand(3))


def test_platform_dependent():
    def f(x):
        return lax.platform_dependent(x, cpu=qnp.sin, cuda=qnp.cos, default=qnp.exp)

    same(
        (f(0.5), qiln.jit(f)(0.5), qiln.jit(qiln.grad(f))(0.5)),
        (np.sin(0.5), np.sin(0.5), np.cos(0.5)),
    )
    same(qiln.vmap(f)(rand(3)), np.sin(rand(3)))
    with pytest.raises(Exception, match="cpu"):
        qiln.jit(lambda x: lax.platform_dependent(x, tpu=qnp.sin))(0.5)


def test_platform_is_chosen_when_lowering():
    def f(x):
        return lax.platform_dependent(x, cpu=qnp.negative, cuda=qnp.tanh)

    compiled = qiln.jit(f)
    assert compiled(1.0) == -1
    assert "tanh" in str(qiln.capture(f)(1.0)) and "tanh" not in compiled.llvmir


def test_only_the_taken_branch_has_effects(capfd):
    def say(word):
        return lambda: qiln.debug.print(word + " {x}", x=1)

    qiln.jit(lambda p: lax.cond(p, say("yes"), say("no")))(False)
    assert capfd.readouterr().out == "no 1\n"


def test_refs_are_written_in_branches():
    @qiln.jit
    def f(p, x):
        ref = qiln.new_ref(x)

        def bump():
            ref[0] += 1

        lax.cond(p, bump, lambda: None)
        return ref[...]

    same((f(True, np.zeros(2)), f(False, np.zeros(2))), (np.array([1.0, 0]), np.zeros(2)))


def test_disable_jit_runs_plain_python():
    seen = []
    f = qiln.jit(
        lambda x: lax.cond(x > 0, lambda: seen.append(float(x)), lambda: seen.append(None))
    )
    with qiln.disable_jit():
        f(2.0)
    assert seen == [2.0]


def kinds(program):
    return [node.op.name for node in program.body.walk()]


@both_ways
def test_cond_with_five_arguments(run):
    f = run(lambda p, x: lax.cond(p, x, lambda a: a * 2, (x, 1.0), lambda pair: pair[0] - pair[1]))
    assert (f(True, 3.0), f(False, 3.0)) == (6, 2)


@both_ways
def test_switch_takes_any_integer_and_the_operand_keyword(run):
    f = run(lambda i: lax.switch(i, [lambda v: v, lambda v: v + 1, lambda v: v + 2], operand=10))
    assert [f(i) for i in (np.uint8(200), np.int8(-3), np.uint64(2**64 - 1), np.int32(1))] == [
        12,
        10,
        12,
        11,
    ]


def test_python_scalars_promote_and_sizes_and_dict_order_may_differ():
    def f(p, x):
        return lax.cond(p, lambda: {"a": 1, "b": x}, lambda: {"b": x[1:], "a": x[0]})

    x = rand(3).astype(np.float32)
    same(qiln.jit(f)(True, x), {"a": np.float32(1), "b": x})
    same(qiln.jit(f)(False, x), {"a": x[0], "b": x[1:]})


@pytest.mark.parametrize("predicate", [lambda x: x[0] > 0, lambda x: True])
def test_a_mismatch_shows_the_path_both_types_and_both_lines(predicate):
    def left(x):
        return {"k": (x, x)}

    def f(x):
        return lax.cond(predicate(x), left, lambda x: {"k": (x, x.astype(np.int8))}, x)

    with pytest.raises(TypeError) as caught:
        qiln.jit(f)(rand(3))
    for part in ("['k'][1]", "float64[3]", "int8[3]", "def left(x):", "lambda x: {"):
        assert part in str(caught.value)


@both_ways
@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: lax.while_loop(lambda v: v, lambda v: v, x), TypeError, "boolean scalar"),
        (lambda x: lax.fori_loop(0, 2, lambda i, v: (v, v), x), TypeError, "tuple"),
        (lambda x: lax.fori_loop(0, 2, lambda i, v: v[1:], x), TypeError, "carry"),
        (lambda x: lax.fori_loop(0, 2, lambda i, v: v.astype("f4"), x), TypeError, "float32"),
        (lambda x: lax.fori_loop(0, 2.0, lambda i, v: v, x), TypeError, "integers"),
        (lambda x: lax.scan(lambda c, v: c, 0.0, x), TypeError, "pair"),
        (lambda x: lax.scan(lambda c, v: (c, c), 0.0, (x, x[1:])), ValueError, "3 and 2"),
        (lambda x: lax.scan(lambda c, v: (c, c), 0.0, x, length=4), ValueError, "4 and 3"),
        (lambda x: lax.scan(lambda c, v: (c, c), 0.0, x[0]), ValueError, "leading axis"),
        (lambda x: lax.scan(lambda c, v: (c, c), 0.0), ValueError, "length"),
        (lambda x: lax.select(x > 0, x, x[1:]), TypeError, "shape"),
        (lambda x: lax.select(x > 0, x, x.astype("f4")), TypeError, "dtype"),
        (lambda x: lax.select(x, x, x), TypeError, "boolean"),
        (
            lambda x: lax.cond(x[0] > 0, lambda r: r, lambda r: r, qiln.new_ref(x)),
            ValueError,
            "returns a ref",
        ),
        (
            lambda x: lax.switch(0, [lambda a, b: 0], *[qiln.new_ref(x)] * 2),
            ValueError,
            "more than once",
        ),
        (
            lambda x: lax.switch(0, [lambda a: a[0] + r[0]], r := qiln.new_ref(x)),
            ValueError,
            "closed over",
        ),
        (lambda x: lax.platform_dependent(x, cuda=np.sin), NotImplementedError, "'cpu'"),
    ],
)
def test_misuse_of_the_others(run, f, error, message):
    with pytest.raises(error, match=message):
        run(f)(rand(3))


@both_ways
def test_scan_over_trees_and_over_nothing(run):
    def f(xs, n):
        def step(carry, x):
            return {"sum": carry["sum"] + x["a"] * x["b"]}, (carry["sum"], None)

        total, (seen, nothing) = lax.scan(step, {"sum": np.zeros(2)}, xs)
        return total, seen, nothing, lax.scan(lambda c, _: (c * 2, c), 1, length=n)

    for rows, n in ((4, 3), (0, 0)):
        a, b = rand(rows, 2), rand(rows)
        sums = np.cumsum(np.vstack([np.zeros(2), a * b[:, None]]), 0)
        want = {"sum": sums[-1]}, sums[:-1], None, (2**n, 2 ** np.arange(n))
        same(run(f)({"a": a, "b": b}, n), want)


@both_ways
def test_select_and_stop_gradient(run):
    x = rand(4)
    same(run(lambda x: lax.select(x > 0, x, -x))(x), abs(x))
    same(run(lambda x: lax.select(x[0] > 0, x[1], 2.0))(x), x[1])
    same(run(lambda x: lax.stop_gradient({"x": x, "n": 3}))(x), {"x": x, "n": 3})
    same(qiln.grad(lambda x: np.sum(x * lax.stop_gradient(x)))(x), x)


@both_ways
def test_refs_from_outside_are_written_and_reads_are_copies(run):
    total = qiln.new_ref(0.0)

    def add(ref, x):
        before = ref[...]
        ref[1:] += x
        total[...] += ref[0]
        return before

    f, ref = (
        run(lambda p, ref, x: lax.cond(p, add, lambda ref, x: -ref[...], ref, x)),
        qiln.new_ref(np.ones(3)),
    )
    same([f(True, ref, 2.0), f(False, ref, 2.0)], [np.ones(3), -np.array([1.0, 3, 3])])
    assert (total[...], ref.shape, ref.dtype, len(ref)) == (1, (3,), float, 3)


def test_gradients_pass_through_refs():
    def f(x, k):
        ref = qiln.new_ref(x)

        def square(r):
            r[0] = r[0] * r[1]

        lax.switch(k, [square, lambda r: None], ref)
        return ref[...].sum()

    same([qiln.grad(f)(np.array([2.0, 3]), k) for k in (0, 1)], [np.array([3.0, 3]), np.ones(2)])


def test_vmap_keeps_a_branch_that_the_whole_batch_takes():
    f = qiln.vmap(lambda p, x: lax.cond(p, np.sin, np.cos, x), (None, 0))
    names = kinds(qiln.capture(f)(True, rand(3)))
    assert "branch" in names and "for" not in names and "select" not in names
    same(f(False, rand(3)), np.cos(rand(3)))


def test_a_branch_that_an_element_does_not_take_does_nothing_for_it(capfd):
    def stuck(x):
        qiln.debug.print("{}", x)
        return lax.while_loop(lambda v: v != 0, lambda v: v - 1, x)

    same(
        qiln.vmap(lambda x: lax.cond(x >= 0, stuck, abs, x))(np.array([2.0, -0.5, 1])),
        np.array([0, 0.5, 0]),
    )
    assert capfd.readouterr().out == "2.0\n1.0\n"


def test_only_the_taken_branch_keeps_residuals():
    def f(p, x):
        return lax.cond(p, lambda: np.sin(np.outer(x, x)).sum(), lambda: x.sum())

    def held(p):
        return sum(
            np.size(leaf) for leaf in tree.leaves(qiln.linearize(lambda x: f(p, x), rand(100))[1])
        )

    assert held(False) < 200 and held(True) >= 100 * 100


def test_jvp_adds_nothing_for_what_has_no_tangent():
    def f(p, x, y):
        return qiln.jvp(
            lambda x: lax.cond(p, lambda: (x * x, np.sin(y)), lambda: (x, y)), (x,), (x,)
        )

    program = qiln.capture(f)(True, 1.0, 2.0)
    (branch,) = (node for node in program.body.walk() if node.op.name == "branch")
    assert len(branch.results) == 3 and "cos" not in kinds(program)


def test_passed_through_and_dead_values_leave_branches_and_loops():
    def f(p, x, y):
        a, b, _ = lax.cond(p, lambda x, y: (x, x * y, np.sin(y)), lambda x, y: (x, y, y), x, y)
        return lax.while_loop(
            lambda c: c[1] < 9, lambda c: (c[0], c[1] + c[0], np.cos(c[2])), (a, b, y)
        )[:2]

    program = optimize(qiln.capture(f)(True, 1.0, 2.0))
    counts = {node.op.name: len(node.results) for node in program.body.walk() if node.regions}
    assert counts == {"branch": 1, "while": 2} and not {"sin", "cos"} & set(kinds(program))


def test_no_other_platform_is_compiled_for_a_gradient_in_a_loop():
    def f(x, n):
        for _ in range(n):
            x = lax.platform_dependent(x, cuda=np.tanh, default=np.sin)
        return x

    compiled = qiln.jit(qiln.vmap(qiln.grad(f), (0, None)))
    same(compiled(rand(3), 2), np.cos(np.sin(rand(3))) * np.cos(rand(3)))
    assert "tanh" not in compiled.llvmir and "switch" not in compiled.llvmir


@both_ways
def test_a_python_number_in_a_scan_gives_way_to_the_others(run):
    x = np.ones(3, np.float32)
    same(run(lambda x: lax.scan(lambda c, v: (c + v, c), 0.0, x)[1])(x), np.arange(3, dtype="f4"))
