"""JAX rebuilds each pytree that enters or leaves a transformation, with its dicts sorted."""

from collections import OrderedDict, defaultdict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import qiln

X = np.array([0.5, 2.0])


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, held):
        self.held = held

    def tree_flatten(self):
        return (self.held,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def meddle(p):
    """It depends on the order of its argument, writes to all of that, and gives another order."""
    first, second = p["d"].values()
    p["l"][0], p["box"].held["k"], p["d"]["b"] = 7 * first, 8 * first, 9 * first
    d = {"b": first - 2 * second, "a": first * second}
    return {"l": p["l"], "d": d, "box": p["box"]}


def total(p):
    return sum(k * v.sum() for k, v in enumerate(meddle(p)["d"].values(), 1))


def with_aux(p):
    return total(p), {"z": p["d"]["a"], "d": {"b": p["l"][0], "a": p["d"]["a"]}}


def custom(kind, p):
    f = kind(meddle)
    if kind is jax.custom_jvp:
        f.defjvp(lambda primals, tangents: (f(*primals), tangents[0]))
    elif kind is jax.custom_vjp:
        f.defvjp(lambda p: (meddle(p), {"b": 2.0, "a": 3.0}), backward)
    else:
        f.def_vmap(lambda size, batched, p: (meddle(p), batched[0]))
    return f(p)


def backward(residuals, g):
    (first, second), (scale, _) = g["d"].values(), residuals.values()
    return (g | {"d": {"b": scale * first, "a": second}},)


def slope(kind, p):
    return jax.grad(lambda p: next(iter(custom(kind, p)["d"].values())).sum())(p)


OUTSIDE = jax.jit(meddle)
USES = {
    "jit": lambda p: jax.jit(meddle)(p),
    "jit from outside": lambda p: OUTSIDE(p),
    "keywords": lambda p: jax.jit(lambda **named: meddle(named))(**p),
    "checkpoint": lambda p: jax.checkpoint(meddle)(p),
    "grad": lambda p: jax.grad(total)(p),
    "aux": lambda p: jax.grad(with_aux, has_aux=True)(p)[1],
    "not differentiated": lambda p: {"d": {"g": jax.grad(lambda s, q: s * total(q))(1.0, p)}},
    "jacfwd": lambda p: jax.jacfwd(total)(p),
    "jvp": lambda p: jax.jvp(meddle, (p,), (p,))[1],
    "vjp": lambda p: jax.vjp(meddle, p)[1](p)[0],
    "vmap": lambda p: jax.vmap(meddle)(p),
    "not mapped": lambda p: jax.vmap(meddle, (None,), axis_size=2)(p),
    "cond": lambda p: lax.cond(p["l"][0][0] > 0, meddle, lambda q: q, p),
    "switch": lambda p: lax.switch(1, [meddle, meddle], p),
    "fori_loop": lambda p: lax.fori_loop(0, 2, lambda i, q: meddle(q), p),
    "while_loop": lambda p: lax.while_loop(lambda q: meddle(q)["l"][0][0] > 99, meddle, p),
    "carry": lambda p: lax.scan(lambda q, _: (meddle(q), None), p, length=2)[0],
    "rows": lambda p: lax.scan(lambda _, q: (None, meddle(q)), None, p)[1],
    "map": lambda p: lax.map(meddle, p, batch_size=2),
    "tree.map": lambda p: jax.tree.map(lambda a, b: a + b, p, p),
    "psum": lambda p: jax.vmap(lambda q: meddle(lax.psum(q, "i")), axis_name="i")(p),
    "device_put": lambda p: meddle(jax.device_put(p)),
    "checkpoint_name": lambda p: meddle(checkpoint_name(p, "p")),
    "closure_convert": lambda p: jax.closure_convert(meddle, p)[0](p),
    "custom_jvp": partial(custom, jax.custom_jvp),
    "custom_vjp": partial(custom, jax.custom_vjp),
    "custom_vmap": lambda p: jax.vmap(partial(custom, jax.custom_batching.custom_vmap))(p),
    "rule of custom_jvp": partial(slope, jax.custom_jvp),
    "rule of custom_vjp": partial(slope, jax.custom_vjp),
}


@pytest.mark.parametrize("name", USES)
def test_order_and_writes(agree, name):
    use = USES[name]

    def f(x):
        p = {"l": [x + 1], "d": {"b": x, "a": 3 * x}, "box": Box({"k": x + 2})}
        result = use(p)
        return list(result), list(result["d"].items()), result, list(p["d"].items()), p

    agree(f, (jnp.asarray(X),))


def grow(items, table):
    items.append(1.0)
    table["c"] = 1.0
    return len(items), [table[key] for key in table]


def test_the_callers_own_containers_are_left_alone(same):
    items, table = [X], {"b": X, "a": 2 * X}
    same(qiln.jit(lambda *args: jax.jit(grow)(*args))(items, table), jax.jit(grow)(items, table))
    assert (len(items), list(table)) == (1, ["b", "a"])


@pytest.mark.filterwarnings("ignore::qiln.PerformanceWarning")
@pytest.mark.parametrize("kind", [OrderedDict, partial(defaultdict, float), dict])
def test_other_dicts_and_lists_that_grow(same, kind):
    def f(x, n, given):
        items, own = [x * k for k in range(n)], kind(b=x, a=2 * x)
        found = jax.jit(grow)(items, own), jax.jit(grow)([], given)
        return found, len(items), list(own), list(given)

    x = jnp.asarray(X)
    same(qiln.jit(f)(x, 2, kind(b=x, a=-x)), f(x, 2, kind(b=x, a=-x)))


def test_a_choice_of_dicts(agree):
    def f(x, flag):
        table = {"b": x, "a": -x} if flag else {"a": x, "b": 2 * x}
        return jax.jit(grow)([], table), len(table)

    agree(f, (jnp.asarray(X), True), (jnp.asarray(X), False))


def test_callbacks_get_sorted_dicts(capsys):
    def f(x):
        jax.debug.callback(lambda d: print(*d), {"b": x, "a": x})
        return list(jax.pure_callback(lambda d: d, {"b": x, "a": x}, {"b": x, "a": x}))

    assert qiln.jit(f)(jnp.asarray(X)) == ["a", "b"]
    assert capsys.readouterr().out == "a b\n"
