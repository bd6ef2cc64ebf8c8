"""`eval_shape` traces a call on arrays that have no contents, and throws its nodes away.

>>> qiln.eval_shape(np.outer, qiln.ShapeDtypeStruct((2,), float), np.ones(3))
ShapeDtypeStruct(shape=(2, 3), dtype=float64)
"""

from __future__ import annotations

from typing import Any

from qiln import ir, ops
from qiln.api import core
from qiln.api.control import ShapeDtypeStruct
from qiln.api.core import Function
from qiln.api.jit.compiling import trace_afresh
from qiln.api.jit.reentry import is_part_of_trace
from qiln.api.jit.transformations import Transformation
from qiln.ir import Block, CompileError, Size, Var
from qiln.numpy.base import new_shape
from qiln.trace.calls import aware, call
from qiln.trace.core import Options, Provenance, Scope, Unreachable, current, integer, supported
from qiln.trace.values import undo


def _placeholder(leaf: Any) -> Any:
    """A variable that nothing defines, so no value can be computed from it."""
    if core.is_value(leaf) and not core.is_array(leaf):
        return leaf
    if isinstance(leaf, type) or not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        return leaf
    return core.fresh(Var(ir.Type(supported(leaf.dtype), new_shape(leaf.shape))))


def _raise_failure(block: Block) -> None:
    """The call always fails, and the block's last check says how."""
    trace = current()
    node = next(n for n in reversed(list(ir.walk(block.nodes))) if isinstance(n.op, ops.Check))
    assert isinstance(node.op, ops.Check)
    shown = [getattr(operand, "value", "?") for operand in node.operands[1:]]
    shown += ["?" if size.constant is None else size.constant for size in node.sizes]
    trace.location = node.location
    raise node.op.failure.exception(shown, node.location)


def _described(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    trace = current()
    scope = Scope(trace.scope, Block(trace.block), selector=ir.TRUE, is_isolated=True)
    origins = trace[Provenance]

    def outside(size: Size) -> Any:
        if not origins.is_older(size, scope):
            message = "eval_shape cannot tell a size that depends on the contents of an array"
            return int(origins.concrete(ops.size(trace, size), CompileError(message, location)))
        return integer(size)

    def description(value: Any) -> ShapeDtypeStruct:
        dtype, shape = core.type_of(value)
        return ShapeDtypeStruct(list(map(outside, shape)), dtype)

    location = trace.location
    try:
        with trace.at(scope):
            args, kwargs = core.map_leaves(_placeholder, core.unified((args, kwargs)))
            result = core.as_arrays(core.unified(call(function, args, kwargs)))
            found = list(map(description, core.values_in(result, "the result")))
    except Unreachable:
        _raise_failure(scope.block)
    finally:
        undo(scope)
    trace.location = location
    return core.with_values(result, found)


@aware
def eval_shape(fun: Function, *args: Any, **kwargs: Any) -> Any:
    """The result of the call with a `ShapeDtypeStruct` for each value. Nothing is computed.

    Anything with a `shape` and a `dtype` may stand for an array among the arguments.
    """
    if is_part_of_trace():
        return _described(fun, args, kwargs)
    found = []

    def rule(function: Any, *_: Any) -> None:
        found.append(_described(function, args, kwargs))

    trace_afresh(Transformation(rule, fun, None), [], [], Options(dynamic=False))
    return found[-1]
