"""JAX's functions that take functions are qiln's own, so Python's control flow works in them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import qiln

X = np.linspace(0.5, 2.0, 4)


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, value, power=2):
        self.value, self.power = value, power

    def tree_flatten(self):
        return (self.value,), self.power

    @classmethod
    def tree_unflatten(cls, power, children):
        return cls(*children, power)


def test_control_flow(agree):
    def f(x, n):
        return (
            lax.fori_loop(0, n, lambda i, total: total + x[i], 0),
            lax.while_loop(lambda c: c["a"].sum() < 9, lambda c: {"a": c["a"] * 2}, {"a": x}),
            lax.scan(lambda c, v: (c + v, (c, 1.0)), 0.0, x),
            lax.cond(n > 1, jnp.sin, jnp.cos, x),
            lax.switch(n, [lambda: 1.0, lambda: x[0]]),
            lax.map(lambda v: v * n, x),
            lax.associative_scan(lambda a, b: a * b, x),
        )

    agree(f, (jnp.asarray(X), 6), (jnp.asarray(X), 0), oracle=jax.jit(f))


def test_derivatives_and_batches(agree):
    def g(x, scale=2):
        return jnp.sum(jnp.sin(x) * scale)

    def f(x):
        value, pull_back = jax.vjp(jnp.cos, x)
        policy = jax.checkpoint_policies.save_only_these_names("a")
        return (
            jax.value_and_grad(lambda p: (g(p["x"]) * p["y"], p["y"]), has_aux=True)(
                {"x": x, "y": 2.0}
            ),
            (jax.hessian(g)(x), jax.jvp(g, (x,), (x,)), pull_back(value)),
            jax.vmap(jax.grad(jax.checkpoint(g, policy=policy)), in_axes=(0, None))(x, 3),
            jax.vmap(lambda v: (v / lax.psum(v, "i"), lax.axis_index("i")), axis_name="i")(x),
            jnp.zeros(jax.eval_shape(jnp.outer, x, x).shape),
        )

    compiled = agree(f, (X,), oracle=jax.jit(f))
    assert compiled(X[:3])[2].shape == (3,) and compiled.stats.compiles == 1


def test_python_control_flow_works_inside_them(same):
    def halved(x):
        while x > 1:
            x = x / 2
        return x

    same(qiln.jit(lambda x: jax.vmap(jax.grad(halved))(x))(4 * X), jnp.array([4, 2, 1, 1]) / 8)


@jax.custom_vjp
def clipped(x):
    return x * x


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


clipped.defvjp(lambda x: (x * x, x), lambda x, t: (jnp.clip(2 * x * t, -1.5, 1.5),))
rounded.defjvps(lambda t, _, x: t)


@partial(jax.jit, static_argnames="power")
def loss(x, power):
    return jnp.sum(clipped(x) + rounded(x) ** power + jax.nn.relu(x - 1))


def test_functions_that_were_transformed_outside(agree):
    slopes = jax.vmap(jax.grad(loss), (0, None))
    agree(lambda x: (loss(x, 2), slopes(x, 3)), (X,))


def test_qilns_own_transformations_keep_jaxs_arrays(same):
    def f(x):
        return x.at[9].get() * x[0]

    rows = jnp.asarray(X).reshape(2, 2)
    same(qiln.vmap(qiln.grad(f))(rows), rows[:, ::-1])
    same(qiln.jacrev(jnp.sin)(rows[0]), jax.jacrev(jnp.sin)(rows[0]))


@pytest.mark.parametrize("x64", [False], indirect=True)
def test_a_jacobian_by_numpys_array_has_jaxs_width(same):
    same(qiln.jacrev(jnp.sin)(X) + 1, jax.jacrev(jnp.sin)(X) + 1)


def test_finite_differences_move_jaxs_arrays():
    slope = qiln.grad(lambda x: jnp.sin(x[9]), method="fd")(jnp.asarray(X))
    assert isinstance(slope, jax.Array)
    np.testing.assert_allclose(slope, [0, 0, 0, np.cos(2)], atol=1e-6)


def test_registered_pytrees(agree):
    slope = qiln.grad(lambda box: box.value**box.power)(Box(3.0, 3))
    assert (slope.value, slope.power) == (27, 3)

    def f(box, n):
        for _ in range(n):
            slope = jax.grad(lambda b: jnp.sum(b.value**b.power))(box)
            box = jax.tree.map(lambda a, b: a - 0.1 * b, box, slope)
        leaves, structure = jax.tree.flatten({"b": box, "a": None})
        return structure.unflatten(leaves)

    agree(f, (Box(jnp.asarray(X)), 3))
    agree(lambda box: lax.scan(lambda b, _: (Box(2 * b.value), None), box, length=2), (Box(X),))


@pytest.mark.parametrize("x64", [False], indirect=True)
def test_optax_and_jax_random_in_a_python_loop(agree):
    optimizer = optax.adam(0.1)

    def train(w, steps):
        key, state = jax.random.key(0), optimizer.init(w)
        for _ in range(steps):
            key, draw = jax.random.split(key)
            target = jax.random.normal(draw, w.shape)
            slope = jax.grad(lambda w: jnp.sum(jax.nn.softplus(w - target)))(w)
            change, state = optimizer.update(slope, state)
            w = optax.apply_updates(w, change)
        return w

    compiled = agree(train, (jnp.ones(3), 2), oracle=jax.jit(train, static_argnums=1))
    assert compiled(jnp.ones(6), 7).shape == (6,) and compiled.stats.compiles == 1


def test_an_optimizer_with_a_run_time_rate(agree):
    def step(w, rate):
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(rate, momentum=0.9))
        return optimizer.update(w, optimizer.init(w))

    agree(step, ({"w": X}, 0.1), ({"w": X}, 0.2))


def test_what_a_schedule_reads_is_guarded(agree):
    rates = [0.1]
    optimizer = optax.sgd(lambda count: rates[0] / (1 + count))

    def step(w):
        return optimizer.update(w, optimizer.init(w))[0]

    compiled = agree(step, (X,))
    rates[0] = 0.5
    np.testing.assert_allclose(compiled(X), -0.5 * X)


def test_jax_takes_a_derivative_that_qiln_cannot(same):
    def f(x):
        return jax.grad(lambda y: jax.scipy.special.i0e(y))(x)

    with pytest.warns(qiln.PerformanceWarning) as caught:
        same(qiln.jit(f)(0.5), f(0.5))
    assert any("primitive bessel_i0e" in str(each.message) for each in caught)


@pytest.mark.parametrize("x64", [False], indirect=True)
def test_differences_through_single_precision_take_its_step(x64):
    x = np.array([0.5, 1.0])
    for f in (lambda v: float(jnp.sin(v).sum()), lambda v: np.asarray(jnp.sin(v), float).sum()):
        np.testing.assert_allclose(qiln.grad(f, method="fd")(x), np.cos(x), atol=2e-3)
    assert type(qiln.grad(lambda v: jnp.sin(v).sum(), method="fd")(x)) is np.ndarray
    # A mask in single precision rounds nothing away.
    masked = qiln.grad(lambda v: (np.sin(v) * (v > 0).astype(np.float32)).sum(), method="fd")
    np.testing.assert_allclose(masked(x), np.cos(x), atol=1e-6)


@pytest.mark.parametrize("size", [0, 2])
def test_differences_of_jaxs_arrays(size):
    x = jnp.ones((size, 2))
    found = [
        qiln.grad(lambda v: jnp.sin(v).sum(), method="fd")(x),
        qiln.jvp(jnp.sin, (x,), (x,), method="fd")[1],
        *qiln.vjp(jnp.sin, x, method="fd")[1](x),
    ]
    for slope in found:
        assert isinstance(slope, jax.Array)
        np.testing.assert_allclose(slope, jnp.cos(x), atol=1e-6)


def test_a_loop_that_starts_with_weak_arrays_has_one_copy_of_its_optimizer(agree):
    optimizer = optax.adam(0.1)

    def f(w, steps):
        state, half = optimizer.init(w), jnp.ones(3, jnp.float32)
        for _ in range(steps):
            half = jnp.multiply(half.astype(jnp.float32), w)
            # Without a loop in it, the first iteration would be peeled off.
            slope = lax.fori_loop(0, steps, lambda i, v: jnp.cos(v), w.astype(float))
            updates, state = optimizer.update(slope, state)
            w = optax.apply_updates(w, updates)
        return w, state, half

    weak = jnp.sin(1.0 + jnp.arange(3))
    agree(f, *((weak, steps) for steps in range(4)))
    assert str(qiln.capture(f)(weak, 3)).count("sqrt") == 1


@partial(jnp.vectorize, signature="(n,m),(m)->(n),()", excluded={"scale"})
def image_and_norm(matrix, vector, scale=1):
    return scale * matrix @ vector, jnp.sum(vector**2)


def test_vectorize(agree):
    def f(matrices, vectors):
        clipped = jnp.vectorize(lambda a, b, c: lax.cond(a > b, lambda: a * c, lambda: b + c))
        slope = jax.grad(lambda v: clipped(v, v[:1].T[:1], 2).sum())(vectors)
        return image_and_norm(matrices, vectors, scale=3), slope, clipped(1.0, 2.0, 3.0)

    def arrays(*shapes):
        return [jnp.sin(jnp.arange(np.prod(each), dtype=float)).reshape(each) for each in shapes]

    compiled = agree(f, arrays((4, 1, 2, 3), (5, 3)), arrays((2, 1, 4, 2), (3, 2)))
    with pytest.raises(ValueError, match="inconsistent size for core dimension 'm'"):
        compiled(*arrays((4, 1, 2, 3), (5, 2)))


def test_permutation_and_choice_compile_once(agree):
    def f(key, x, n):
        permutation, choice = jax.random.permutation, jax.random.choice
        return (
            (permutation(key, x), permutation(key, x, -1, independent=True)),
            (choice(key, n, (2, 2)), choice(key, x), choice(key, x, (3,), False, axis=1)),
        )

    # From 1,626 elements on, JAX sorts twice.
    key = jax.random.key(1)
    compiled = agree(f, *((key, np.arange(3.0 * n).reshape(n, 3), n) for n in (1625, 1626)))
    with pytest.raises(ValueError, match="larger sample"):
        compiled(key, np.ones((3, 2)), 3)
