"""Arguments that overlap themselves, as a writeable sliding window does.

A program assumes that the elements of a parameter are distinct in memory, so it must not write to
such an array.
"""

from __future__ import annotations

import numpy as np

from qiln.ir import Layout, is_nested
from qiln.trace.core import Parameter, Steps, order_of

_MAX_WORK = 100_000


def is_unsafe(array: np.ndarray) -> bool:
    """Whether it can be written, and two of its elements may share memory."""
    if array.flags.forc or is_nested(array.transpose(order_of(array))) or not array.flags.writeable:
        return False
    # Take the first axis on which the indices of two such elements differ. Shifting both keeps them
    # overlapping, so it is enough to test index 0 on that axis against all the others.
    rests = (array[(0,) * k] for k in range(array.ndim))
    try:
        return any(np.shares_memory(rest[:1], rest[1:], _MAX_WORK) for rest in rests)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def refuse_self_overlap(steps: Steps, parameter: Parameter) -> None:
    """Guards, for an array that the program writes to, that it does not overlap itself."""
    source = parameter.original or parameter.source
    if parameter.original or Layout.of(source.value).is_irregular:
        steps.guard(source, is_unsafe)
        if is_unsafe(source.value):
            raise ValueError(
                f"the elements of {source.name} overlap in memory, and this function writes to it. "
                "Pass a copy"
            )
