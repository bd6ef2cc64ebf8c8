import inspect
from time import perf_counter

import numba

jit = numba.njit


def with_helpers(function, jit):
    """As if the decorator stood on the function and on each one of its module that it calls."""
    names = function.__globals__
    compiled = names[function.__name__] = jit(function)
    for name in function.__code__.co_names:
        if inspect.isfunction(names.get(name)):
            with_helpers(names[name], jit)
    return compiled


def kernel(original, arguments, jit=jit):
    from ports import with_numba as ports  # Not at the top, where start-up would pay for it.

    name = original.__name__
    adapt = ports.ARGUMENTS.get(name, lambda *arguments: arguments)
    function = with_helpers(getattr(ports, name, original), jit)
    signature, start = tuple(map(numba.typeof, adapt(*arguments))), perf_counter()
    function.compile(signature)
    figures = {"compile": perf_counter() - start, "ported": hasattr(ports, name)}
    return function, figures, adapt, lambda *outcome: outcome


def compiled_for(function, arguments):
    function.compile(tuple(map(numba.typeof, arguments)))
    return function


def program(entry, arguments, jit=jit):
    from ports import arrays_with_numba as ports

    return compiled_for(jit(getattr(ports, entry.function.__name__, entry.function)), arguments)
