from time import perf_counter

import jax
import numpy as np
from entrants import functional

jax.config.update("jax_enable_x64", True)
jit = jax.jit


def prepare(name):
    return jax.jit(functional.workloads(jax.lax.fori_loop, jax.lax.while_loop, jax.lax.cond)[name])


def gradient(name, arguments):
    """JAX differentiates a loop only if its count is static."""
    function = functional.workloads(jax.lax.fori_loop, jax.lax.while_loop, jax.lax.cond)[name]
    counts = [k for k, argument in enumerate(arguments) if isinstance(argument, int)]
    return jax.jit(jax.grad(function), static_argnums=counts)


def kernel(original, arguments):
    from ports.with_jax import PORTS  # Not at the top, where start-up would pay for it.

    if (port := PORTS.get(original.__name__)) is None:
        return None
    static = [k for k, argument in enumerate(arguments) if isinstance(argument, int)]
    start = perf_counter()
    function = jax.jit(port.function, static_argnums=static).lower(*arguments).compile()
    figures = {"compile": perf_counter() - start, "ported": True}

    def adapt(*arguments):
        return wait(jax.device_put([a for k, a in enumerate(arguments) if k not in static]))

    def restore(outcome, arguments):
        result, *written = outcome if port.writes else [outcome]
        return port.trim(result), (*written, *arguments[len(written) :])

    return function, figures, adapt, restore


def place(argument):
    """JAX is timed on its own arrays, so that it pays for no conversion."""
    return jax.device_put(argument) if isinstance(argument, np.ndarray | list) else argument


def wait(result):
    return (
        result.block_until_ready()
        if isinstance(result, jax.Array)
        else jax.block_until_ready(result)
    )
