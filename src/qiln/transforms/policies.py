"""What a checkpoint's policy means for the nodes inside it.

A policy is stored on the `checkpoint` op, as the kinds of node whose results it `saves`. The kinds
are JAX's names of primitives, so JAX's policies apply, and they cover the nodes that a derivative
adds as well. `residuals.py` saves those results, and computes the others again from them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from qiln import ir, ops
from qiln.ir import Cloning, Node, Region

PRODUCT, BATCHED_PRODUCT, NAMED = "dot_general", "batched dot_general", "name "
"""The kind of a `checkpoint_name` is `NAMED` followed by that name."""

_RENAMED = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "power": "pow",
    "maximum": "max", "minimum": "min", "absolute": "abs", "select": "select_n",
    "convert": "convert_element_type",
}  # fmt: skip
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def _ufunc_kind(name: str) -> str:
    return _RENAMED.get(name, name).replace("arc", "a")


def kind_of(node: Node) -> str:
    op = node.op
    if isinstance(op, ops.MatMul):
        return BATCHED_PRODUCT if len(node.result.shape) > 2 else PRODUCT
    if isinstance(op, ops.Named):
        return NAMED + op.label
    if isinstance(op, ops.Reduce | ops.Accumulate):
        start = "reduce_" if isinstance(op, ops.Reduce) else "cum"
        return start + _REDUCTIONS.get(op.function, op.function)
    return _ufunc_kind(op.name) if isinstance(op, ops.Elementwise) else op.name


def kinds_in(nodes: Sequence[Node]) -> list[str]:
    """The kinds of these nodes, and of those that their derivatives are likely to add."""
    found = {kind_of(node) for node in ir.walk(nodes) if not node.regions}
    return sorted(found.union(map(_ufunc_kind, ops.UFUNCS), [PRODUCT, BATCHED_PRODUCT]))


def with_plain_checkpoints(nodes: Sequence[Node], saves: Collection[str] = ()) -> Sequence[Node]:
    """Under a policy, control flow that has nothing to save becomes a checkpoint of its own.

    It then saves neither its carries nor anything else, and runs again as a whole.
    """
    if not saves and not any(_has_policy(node) for node in ir.walk(nodes)):
        return nodes
    found = []
    for node in nodes:
        op = node.op
        is_checkpoint = isinstance(op, ops.Checkpoint)
        own = op.saves if isinstance(op, ops.Checkpoint) else saves
        if not isinstance(op, ops.ControlFlow) or ops.outer_calls(node):
            found.append(node)
        elif not own or any(kind_of(inner) in own for inner in ir.walk([node])):
            regions = [
                Region(r.params, with_plain_checkpoints(r.nodes, own), r.results)
                for r in node.regions
            ]
            found.append(node.replace(regions=regions))
        elif is_checkpoint:
            found.append(node.replace(op=ops.Checkpoint()))
        else:
            arm, selector = (
                Cloning().region(Region((), [node], node.results)),
                ir.Const(0, ir.INT64),
            )
            found.append(Node(ops.Checkpoint(), [selector], node.results, (), [arm], node.location))
    return found


def _has_policy(node: Node) -> bool:
    return isinstance(node.op, ops.Checkpoint) and bool(node.op.saves)
