"""Tells what a traced value may depend on, while the code around it is still being traced."""

from __future__ import annotations

from collections.abc import Collection

from qiln import ops
from qiln.ir import Operand, Var, is_inexact
from qiln.trace.core import Provenance, current


def may_depend_on(operand: Operand, sources: Collection[Var], derivatives: bool = False) -> bool:
    """With `derivatives`, only the paths that a tangent follows count.

    What an open loop will carry is not known yet, so a carry may depend on anything before it.
    """
    trace, oldest = current(), min(var.key for var in sources)
    origins, seen, todo = trace[Provenance], set[Var](), [operand]
    while todo:
        var = todo.pop()
        if not isinstance(var, Var) or var in seen or var.key < oldest or var in origins.inputs:
            continue
        seen.add(var)
        if derivatives and not is_inexact(var):
            continue
        if var in sources:
            return True
        if (node := trace.definitions.get(var)) is not None:
            if not (derivatives and isinstance(node.op, ops.Differentiable) and node.op.is_flat):
                todo += node.uses
        elif (loop := origins.loop_params.get(var)) is None:
            return True  # It is a parameter of a recursion or of a custom rule.
        elif loop.start < oldest:
            continue
        elif var in origins.before_loop and not derivatives:
            todo.append(origins.before_loop[var])
        elif var in origins.before_loop or var in loop.memo.params:
            return True
    return False
