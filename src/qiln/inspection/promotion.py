"""Gives one type to each result of a captured program, as an export needs."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import Builder, DType, Operand, Program, Region, tree
from qiln.trace.values import Pick


def with_promoted_results(program: Program) -> Program:
    """A union of numbers, or of arrays of one shape, becomes what NumPy would promote it to."""
    builder, count = Builder(), len(program.forms)
    results, forms = list(program.body.results[:count]), list(program.forms)

    def converted(value: Operand, dtype: DType) -> list[Operand]:
        return [ops.convert(builder, value, dtype)]

    def promoted(part: Any) -> Any:
        if not isinstance(part, Pick):
            return part
        options = list(map(promoted, part.options))
        if not all(isinstance(option, tree.Leaf) and option.form != "object" for option in options):
            return part
        values = [results[option.position] for option in options]
        if len({value.shape for value in values}) > 1:
            return part
        is_weak = [option.form == "python" for option in options]
        # A Python number promotes weakly, so a zero of its type stands for it.
        pairs = zip(values, is_weak, strict=True)
        dtype = np.result_type(*(v.dtype.type(0).item() if weak else v.dtype for v, weak in pairs))
        arms = (partial(converted, value, dtype) for value in values)
        results.extend(ops.branch(builder, results[part.index.position], *arms))
        forms.append("array" if values[0].shape else "python" if all(is_weak) else "scalar")
        return tree.Leaf(len(results) - 1, forms[-1])

    returns, body = tree.map_leaves(promoted, program.returns), program.body
    results += body.results[count:]
    body = Region(body.params, [*body.nodes, *builder.block.nodes], results)
    return replace(program, body=body, returns=returns, forms=tuple(forms))
