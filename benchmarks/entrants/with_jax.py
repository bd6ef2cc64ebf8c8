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


def place(argument):
    """JAX is timed on its own arrays, so that it pays for no conversion."""
    return jax.device_put(argument) if isinstance(argument, np.ndarray | list) else argument


def wait(result):
    return (
        result.block_until_ready()
        if isinstance(result, jax.Array)
        else jax.block_until_ready(result)
    )
