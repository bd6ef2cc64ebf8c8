"""An entrant has a `jit`. `Entrant` in `measure.py` shows what else it may have."""


def jit(function):
    return function


def program(entry, arguments):
    return entry.function
