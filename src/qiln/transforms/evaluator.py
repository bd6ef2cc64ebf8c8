"""Runs a program on NumPy, node by node. This is the reference for every other back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln.ir import Evaluation, Program, Var, is_object


def evaluate_flat(
    program: Program, arguments: Sequence[Any], evaluation: Evaluation | None = None
) -> list[Any]:
    """What the body yields for these parameters, which have the right dtypes and ranks."""
    evaluation = evaluation or Evaluation()
    for param, argument in zip(program.body.params, arguments, strict=True):
        if is_object(param):
            continue
        for size, length in zip(param.shape, np.shape(argument), strict=True):
            # The first axis that has a size binds it, and the others must agree.
            if isinstance(size.atom, Var) and size.atom in program.sizes:
                evaluation.values.setdefault(size.atom, np.int64(length))
            if (expected := evaluation.size(size)) != length:
                raise ValueError(
                    f"argument {param.name} has shape {np.shape(argument)}, but the program needs "
                    f"size {expected} where that has size {length}"
                )
    with np.errstate(all="ignore"):
        return evaluation.run(program.body, arguments)
