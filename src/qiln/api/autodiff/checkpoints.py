"""`checkpoint` encloses a call's nodes in one node, of which reverse mode saves little or nothing.

>>> print(qiln.grad(qiln.checkpoint(lambda x: x**3))(2.0))
12.0

A policy is asked about each kind of op while the call is traced, and the node keeps its answers.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from qiln import ir, ops, transforms
from qiln.api import core
from qiln.api.autodiff.wrappers import Wrapper
from qiln.api.control import ShapeDtypeStruct
from qiln.api.core import Function
from qiln.api.pickling import Saved
from qiln.trace.calls import Direct, aware, call
from qiln.trace.control import describe
from qiln.trace.core import Tracer, current


class _Primitive(str):
    """What a policy gets for an op, unless JAX is in use and has a primitive of that name."""

    @property
    def name(self) -> str:
        return str(self)


def _is_saved(policy: Function, kind: str) -> bool:
    """Ask as JAX does. Sizes are run-time values, so the operands are described as scalars."""
    params: dict[str, Any] = {}
    if kind.startswith(transforms.NAMED):
        kind, params["name"] = "name", kind.removeprefix(transforms.NAMED)
    elif kind in (transforms.PRODUCT, transforms.BATCHED_PRODUCT):
        batched = ((2,), (1,)), ((0,), (0,))
        params["dimension_numbers"] = (
            (((1,), (0,)), ((), ())) if kind == transforms.PRODUCT else batched
        )
        kind = transforms.PRODUCT
    primitive = _Primitive(kind)
    if "jax" in sys.modules:  # Its policies compare primitives by identity.
        known = importlib.import_module("jax.extend.core.primitives")
        primitive = getattr(known, f"{kind}_p", primitive)
    operands = [ShapeDtypeStruct((), float)] * (2 if kind == transforms.PRODUCT else 1)
    answer = policy(primitive, *operands, **params)
    # Besides booleans, JAX has markers. What it would offload to the host is saved.
    return bool(answer) and type(answer).__name__ != "RecomputeType"


class _Checkpointed(Wrapper, kind="checkpoint"):
    def __init__(self, fun: Function, policy: Function | None = None) -> None:
        super().__init__(fun)
        self._policy = policy

    def _saved(self) -> Saved:
        return {}, (self.__wrapped__, self._policy) if self._policy else (self.__wrapped__,)

    def _trace(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        span, result = core.Span(), call(function, args, kwargs)
        saves: tuple[str, ...] = ()
        if self._policy is not None:
            kinds = transforms.kinds_in(span.nodes)
            saves = tuple(kind for kind in kinds if _is_saved(self._policy, kind))
            if len(saves) == len(kinds):
                return result
        span.enclose(ops.Checkpoint(saves), [ir.Const(0, ir.INT64)])
        return result


@aware
def checkpoint(
    fun: Function | None = None,
    *,
    prevent_cse: bool = True,
    policy: Function | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
) -> Function:
    """Make reverse mode save only the function's inputs, and compute the rest again.

    Args:
        policy: Says which other values to save. It is one of `qiln.checkpoint_policies` or of
            JAX's, or a function `policy(primitive, *operands, **params)` of your own.

    The other options are taken for JAX's sake, and change nothing.
    """
    if policy is not None and not callable(policy):
        raise TypeError(f"the policy of checkpoint must be callable, but is {describe(policy)}")
    if fun is None:
        return Direct(functools.partial(checkpoint, policy=policy))
    return _Checkpointed(fun, policy)


@aware
def checkpoint_name(x: Any, name: str) -> Any:
    """A copy of a tree of numbers and arrays, with a name by which a policy can save them."""
    if not isinstance(name, str):
        raise TypeError(f"the name for checkpoint_name must be a string, not {describe(name)}")

    def named(value: Any) -> Any:
        if not isinstance(value, Tracer):
            return value.copy() if core.is_array(value) else value
        operand = core.operand_of(value)
        return core.stand_in(value, current().emit(ops.Named(name), [operand], operand.type))

    x = core.unified(x)
    return core.with_values(x, map(named, core.values_in(x, "the argument of checkpoint_name")))
