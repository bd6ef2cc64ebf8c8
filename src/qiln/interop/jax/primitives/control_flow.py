"""The primitives that hold jaxprs. They come from JAX's own code, and never from the user's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from qiln.api import lax
from qiln.interop.jax.primitives.table import Equation, may_vary, rule
from qiln.trace.calls import Direct
from qiln.trace.core import Array, integer


def _run(equation: Equation, jaxpr: Any, *groups: Sequence[Any]) -> tuple[Array, ...]:
    return tuple(equation.importer.run(jaxpr, [value for group in groups for value in group]))


@rule("jit", "remat2")
def _call(equation: Equation, *arrays: Array) -> Any:
    return _run(equation, equation["jaxpr"] or equation["call_jaxpr"], arrays)


rule("custom_jvp_call", jax_derivative=True)(_call)


@rule("custom_vjp_call")
def _call_without_derivative(equation: Equation, *arrays: Array) -> Any:
    if any(map(may_vary, arrays)):
        raise equation.no_rule("under a derivative")
    return _call(equation, *arrays)


@rule("cond")
def _branch(equation: Equation, index: Array, *arrays: Array) -> Any:
    arms = [Direct(partial(_run, equation, jaxpr, arrays)) for jaxpr in equation["branches"]]
    return lax.switch(index, arms)


@rule("platform_index")
def _platform(equation: Equation) -> Any:
    return next(k for k, names in enumerate(equation["platforms"]) if not names or "cpu" in names)


@rule("while")
def _while(equation: Equation, *arrays: Array) -> Any:
    first, second = equation["cond_nconsts"], equation["cond_nconsts"] + equation["body_nconsts"]
    if equation["cond_jaxpr"].out_avals[0].shape:
        raise equation.no_rule("with a condition for each element of a batch")
    holds = Direct(lambda carry: _run(equation, equation["cond_jaxpr"], arrays[:first], carry)[0])
    step = Direct(partial(_run, equation, equation["body_jaxpr"], arrays[first:second]))
    return lax.while_loop(holds, step, arrays[second:])


@rule("scan")
def _scan(equation: Equation, *arrays: Array) -> Any:
    first, count = equation["num_consts"], equation["num_carry"]

    def step(carry: Sequence[Array], rows: Sequence[Any]) -> Any:
        results = _run(equation, equation["jaxpr"], arrays[:first], carry, rows)
        return results[:count], results[count:]

    length = integer(*equation.sizes([equation["length"]]))
    initial, xs = arrays[first : first + count], arrays[first + count :]
    carry, ys = lax.scan(Direct(step), initial, xs, length, equation["reverse"])
    return *carry, *ys


@rule("custom_linear_solve", jax_derivative=True)
def _solve(equation: Equation, *arrays: Array) -> Any:
    """The operands are the constants of each of its four jaxprs, and then the right-hand sides."""
    counts = equation["const_lengths"]
    start = counts.matvec + counts.vecmat
    constants, sides = arrays[start : start + counts.solve], arrays[sum(counts) :]
    return _run(equation, equation["jaxprs"].solve, constants, sides)
