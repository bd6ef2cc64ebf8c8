"""Random draws that are left to Python still give native numbers and arrays.

A draw cannot be tried on the user's generator, so its type is learnt on a spare one.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import getitem
from typing import Any

import numpy as np

from qiln.numpy.base import checked_results, first_sample, kind_of, new_array
from qiln.trace.core import RunTime, Tracer, current, declare, once_imported, wrap
from qiln.trace.python import Handover, Invoke, PythonCalls, Touches
from qiln.trace.values import Apply, Call, is_known, parts_of

_NOT_DRAWS = ("shuffle", "seed", "spawn", "bytes", "get_state", "set_state")
_OF_PYTHON = ("random", "uniform", "gauss", "randint", "randrange")
"""These and the `*variate` methods of `random.Random` give a type that no data can change."""


def _draw(
    spare: Any, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], label: str
) -> Any:
    """Call a generator's method in Python. Returns None if the result has no known native type."""
    trace, values = current(), [*args, *kwargs.values()]
    is_draw = name not in _NOT_DRAWS and "out" not in kwargs
    if spare.__module__ == "random":
        is_draw = name in _OF_PYTHON or name.endswith("variate")
    parts = [part for part in parts_of(values) if isinstance(part, RunTime)]
    is_typed = all(isinstance(part, Tracer) and part.for_python() is part for part in parts)
    if not (is_draw and is_typed and is_known(values)):
        return None
    _, sample = first_sample(Call(getattr(spare(0), name), args, kwargs))
    if (found := kind_of(sample)) is None:
        return None
    handover = Handover(copies=True)
    method = Apply(getattr, handover.recipe(owner), name)
    named = {key: handover.recipe(value) for key, value in kwargs.items()}
    action = Invoke(method, list(map(handover.recipe, args)), named)
    dtype, rank, is_weak = found
    # A number needs no check: it can differ from the sample only by being too large an int.
    result = Apply(getitem, Apply(checked_results, label, [found], action), 0) if rank else action
    touches = Touches.GENERATORS if isinstance(owner, RunTime) else Touches.NOTHING
    (made,) = trace[PythonCalls].emit(
        label, handover, action, [(result, (dtype, rank))], touches, True
    )
    if isinstance(sample, np.ndarray):
        return made if rank else new_array(made.read())
    return wrap(made.read(), is_weak)


@once_imported("random")
def _declare_pythons() -> None:
    import random

    declare(random.Random, draw=partial(_draw, random.Random))


@once_imported("numpy.random")
def _declare_numpys() -> None:
    declare(np.random.Generator, draw=partial(_draw, np.random.default_rng))
    declare(np.random.RandomState, draw=partial(_draw, np.random.RandomState))
