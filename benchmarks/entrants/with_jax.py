import jax
import numpy as np
from entrants import functional

jax.config.update("jax_enable_x64", True)
jit = jax.jit


def prepare(name):
    return jax.jit(functional.workloads(jax.lax.fori_loop, jax.lax.while_loop, jax.lax.cond)[name])


def place(argument):
    """JAX is timed on its own arrays, so that it pays for no conversion."""
    return jax.device_put(argument) if isinstance(argument, np.ndarray) else argument


def wait(result):
    return result.block_until_ready()
