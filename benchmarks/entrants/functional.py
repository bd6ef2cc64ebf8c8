"""The workloads without mutation or Python control flow, as JAX and Catalyst need them."""

import jax.numpy as jnp


def workloads(fori_loop, while_loop, cond):
    """The three forms have the signatures of `jax.lax`."""

    def small(x, y):
        for _ in range(8):
            y = jnp.abs(y - x) * 0.5
        return y.sum()

    def map_reduce(x):
        return jnp.sum(jnp.sin(2 * x) * jnp.exp(-0.5 * x * x) + x)

    def stencil(u, v, steps):
        def step(_, pair):
            u, v = pair
            around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            return v.at[1:-1, 1:-1].set(0.6 * u[1:-1, 1:-1] + 0.1 * around), u

        return fori_loop(0, steps, step, (u, v))[0].sum()

    def branchy(limit):
        def reduce(pair):
            a, b = pair
            return cond(
                a % 2 == 0,
                lambda: (a // 2, b),
                lambda: cond(a < b, lambda: (b - a, a), lambda: (a - b, b)),
            )

        def add(start, total):
            return total + while_loop(lambda pair: pair[0] != 0, reduce, (start, 1_000_003))[1]

        return fori_loop(1, limit, add, 0)

    def recurrence(rate, steps):
        return fori_loop(0, steps, lambda _, x: x + 1e-4 * (jnp.cos(x) - rate * x), 0.1)

    def indexed_writes(a):
        return fori_loop(1, len(a), lambda i, a: a.at[i].set(0.5 * a[i - 1] + i), a)[-1]

    def perceptron(layers, x, y):
        for w, b in layers[:-1]:
            x = jnp.tanh(x @ w + b)
        w, b = layers[-1]
        return jnp.mean((x @ w + b - y) ** 2)

    found = small, map_reduce, stencil, branchy, recurrence, indexed_writes, perceptron
    return {f.__name__: f for f in found}
