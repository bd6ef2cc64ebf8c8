"""An entrant has a `jit`. `Entrant` in `measure.py` shows what else it may have."""


def jit(function):
    return function
