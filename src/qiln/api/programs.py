"""`capture` turns a call into a program, and `evaluate` runs one on NumPy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.jit import tracing
from qiln.api.signature import AbstractedAxes, Signature
from qiln.ir import Node, Program, Var, tree
from qiln.optimize import drop_bookkeeping
from qiln.trace import History, Options, trace_call, users_part
from qiln.trace.recipes import in_form, make
from qiln.trace.tracers import PYTHON_DTYPES
from qiln.transforms.evaluate import evaluate_flat


def capture(
    function: Callable[..., Any],
    /,
    *,
    dynamic: bool = True,
    abstracted_axes: AbstractedAxes = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    autograph: bool = True,
    checks: bool = True,
) -> Callable[..., Program]:
    """`capture(f)(*args)` is the `Program` that `f` traces to. The options are those of `jit`.

    A program stands alone: what `f` reads from globals and closures is baked into it.
    """
    signature = Signature(function, static_argnums, static_argnames, abstracted_axes)
    return capturing(function, signature, Options(dynamic, autograph, checks, standalone=True))


def capturing(
    function: Callable[..., Any], signature: Signature, options: Options
) -> Callable[..., Program]:
    @functools.wraps(function, updated=())
    def captured(*args: Any, **kwargs: Any) -> Program:
        arguments = signature.arguments(args, kwargs)
        try:
            with tracing():
                traced = trace_call(function, arguments, list(kwargs), options, History())
        except Exception as error:
            raise error.with_traceback(users_part(error))  # noqa: B904

        def is_bookkeeping(node: Node) -> bool:
            spelling = isinstance(node.op, ops.SizeOf | ops.View | ops.Empty | ops.Constant)
            return spelling or not traced.bookkeeping.isdisjoint(node.results)

        return drop_bookkeeping(traced.program, is_bookkeeping)

    return captured


def _parameter(param: Var, form: str, value: Any) -> Any:
    if form == "array":
        fits = isinstance(value, np.ndarray) and (value.dtype, value.ndim) == (
            param.dtype,
            len(param.shape),
        )
    else:
        dtype = PYTHON_DTYPES.get(type(value), getattr(value, "dtype", None))
        fits = np.isscalar(value) and dtype is not None and np.can_cast(dtype, param.dtype)
    if not fits:
        wanted = f"a {len(param.shape)}-dimensional array" if form == "array" else "a scalar"
        raise TypeError(f"argument {param.name} must be {wanted} of {param.dtype}, not {value!r}")
    return value if form == "array" else param.dtype.type(value)


def _match(
    expected: Any, value: Any, path: str, params: tuple[Var, ...], found: dict[int, Any]
) -> None:
    if isinstance(expected, tree.Leaf):
        found[expected.position] = _parameter(params[expected.position], expected.form, value)
        return
    parts, given = tree.children(expected), tree.children(value)
    if type(expected) is not type(value) or (parts or {}).keys() != (given or {}).keys():
        raise TypeError(f"{path} does not have the structure that the program was captured with")
    if parts is None and expected != value:
        raise ValueError(f"{path} is {value!r}, but the program was captured for {expected!r}")
    for key, part in (parts or {}).items():
        _match(part, (given or {})[key], path + tree.path_step(type(value), key), params, found)


def evaluate(program: Program, /, *args: Any, **kwargs: Any) -> Any:
    """Run a program op by op on NumPy, at any size. It may write to its arguments."""
    params, found = program.body.params, dict[int, Any]()
    for expected, given, name in zip(
        program.arguments, (args, kwargs), ("args", "kwargs"), strict=True
    ):
        _match(expected, given, name, params, found)
    for k in program.written:
        if any(j != k and np.shares_memory(found[k], other) for j, other in found.items()):
            raise ValueError(f"argument {params[k].name} is written, and overlaps another")

    flat = [found[k] if param.shape else found[k][()] for k, param in enumerate(params)]
    values = [np.array(value) for value in evaluate_flat(program, flat)]
    for k, final in zip(reversed(program.written), reversed(values), strict=False):
        found[k][...] = final

    return make(program.returns, list(map(in_form, values, program.forms)), {})
