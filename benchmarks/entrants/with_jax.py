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


def _compiled(function, arguments, donated=()):
    """The integers are built in."""
    static = [k for k, argument in enumerate(arguments) if isinstance(argument, int)]
    jitted = jax.jit(function, static_argnums=static, donate_argnums=donated, keep_unused=True)
    compiled = jitted.lower(*arguments).compile()
    return lambda *given: wait(compiled(*(a for k, a in enumerate(given) if k not in static)))


def program(entry, arguments):
    from ports import arrays_with_jax as ports

    name = entry.function.__name__
    function = _compiled(getattr(ports, name), arguments, entry.writes)
    return (lambda *given: function(*given)[0]) if name in ports.WITH_ARGUMENTS else function


def gradient_of(kernel, position, arguments):
    from ports import gradients_with_jax
    from ports.with_jax import PORTS
    from programs.gradients import loss_of

    port = PORTS[kernel.__name__]
    function = (lambda *given: port.function(*given)[0]) if port.writes else port.function
    function = getattr(gradients_with_jax, kernel.__name__, function)
    return _compiled(jax.grad(loss_of(function, jax.numpy.asarray), position), arguments)


def own_copy(argument):
    return wait(jax.tree.map(jax.numpy.array, argument))


def place(argument):
    """JAX is timed on its own arrays, so that it pays for no conversion."""
    return jax.device_put(argument) if isinstance(argument, np.ndarray | list) else argument


def wait(result):
    return (
        result.block_until_ready()
        if isinstance(result, jax.Array)
        else jax.block_until_ready(result)
    )
