"""`capture` turns a call into a program, and `evaluate` runs one on NumPy.

>>> program = qiln.capture(lambda x: np.sum(x * x))(np.ones(2))
>>> print(qiln.evaluate(program, np.arange(4.0)))
14.0
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.core import Function, as_arrays
from qiln.api.jit.compiling import trace_afresh
from qiln.api.jit.inlining import parameters
from qiln.api.jit.signature import AbstractedAxes, Signature
from qiln.ir import Evaluation, Node, Program, is_object
from qiln.optimize.core import eliminate_dead_code
from qiln.trace.core import Limits, Options
from qiln.trace.values import in_form, make


def capture(
    function: Function,
    /,
    *,
    dynamic: bool = True,
    abstracted_axes: AbstractedAxes = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    autograph: bool = True,
    checks: bool = True,
    limits: Mapping[str, int] | None = None,
) -> Callable[..., Program]:
    """`capture(f)(*args)` is the `Program` that `f` traces to. The options are those of `jit`.

    A program stands alone: what `f` reads from globals and closures is baked into it.
    """
    signature = Signature(function, static_argnums, static_argnames, abstracted_axes)
    options = Options(dynamic, autograph, checks, standalone=True, limits=Limits.of(limits))
    return capturing(function, signature, options)


def capturing(function: Function, signature: Signature, options: Options) -> Callable[..., Program]:
    """`capture` with its options already parsed. `export` starts here too."""

    @functools.wraps(function, updated=())
    def captured(*args: Any, **kwargs: Any) -> Program:
        traced = trace_afresh(function, signature.arguments(args, kwargs), kwargs, options)

        # Unused nodes that only the tracer asked for are dropped. The user's own unused ones stay.
        def is_bookkeeping(node: Node) -> bool:
            spelling = isinstance(node.op, ops.SizeOf | ops.View | ops.Empty | ops.Constant)
            return spelling or not traced.bookkeeping.isdisjoint(node.results)

        return eliminate_dead_code(traced.program, is_bookkeeping)

    return captured


def flat_values(program: Program, args: Any, kwargs: Any) -> list[Any]:
    """A call's value for each of the program's parameters, with numbers in their dtypes."""
    pairs = zip(program.body.params, parameters(program, *as_arrays((args, kwargs))), strict=True)
    return [
        value if isinstance(value, np.ndarray) or is_object(param) else param.dtype.type(value)
        for param, value in pairs
    ]


def evaluate(program: Program, /, *args: Any, **kwargs: Any) -> Any:
    """Run a program op by op on NumPy, at any size. It may write to its arguments."""
    return evaluate_with(Evaluation(), program, args, kwargs)


def evaluate_with(evaluation: Evaluation, program: Program, args: Any, kwargs: Any) -> Any:
    if not isinstance(program, Program):
        raise TypeError(f"expected a Program, as capture and parse give, not {program!r}")
    params, found = program.body.params, flat_values(program, args, kwargs)
    arrays = {k: value for k, value in enumerate(found) if isinstance(value, np.ndarray)}
    for k in program.written:
        if any(j != k and np.shares_memory(found[k], other) for j, other in arrays.items()):
            raise ValueError(f"argument {params[k].name} is written, and overlaps another")

    flat = [v if p.shape or is_object(p) else v[()] for p, v in zip(params, found, strict=True)]
    from qiln.transforms import evaluate_flat  # Compiling does not need the transformations.

    pairs = zip(program.body.results, evaluate_flat(program, flat, evaluation), strict=True)
    values = [value if is_object(result) else np.array(value) for result, value in pairs]
    # The last results are the final contents of the arguments that the program writes to.
    for k, final in zip(reversed(program.written), reversed(values), strict=False):
        found[k][...] = final

    formed = zip(values, program.forms, strict=False)
    return make(program.returns, [v if f == "object" else in_form(v, f) for v, f in formed], {})
