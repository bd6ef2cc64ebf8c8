"""Attaches circuit passes to QNodes. `apply-transform-sequence` runs them."""

from __future__ import annotations

import re
from difflib import get_close_matches
from typing import Any, TypeVar, cast

from qiln.ops import ALIASES, GATES
from qiln.quantum.qnodes import QNode, changed
from qiln.trace.calls import Direct, aware
from qiln.trace.control import describe
from qiln.trace.values import plugin_hook

AnyQNode = TypeVar("AnyQNode")
_NAMES = (*GATES, "MultiControlledX", "ControlledQubitUnitary")


def _attached(qnode: AnyQNode, name: str, *arguments: str) -> AnyQNode:
    # Another library's QNode carries the pass in its own way.
    if (attach := plugin_hook(qnode, "with_pass")) and (found := attach(qnode, name, arguments)):
        return cast(AnyQNode, found)
    if not isinstance(qnode, QNode):
        raise TypeError(
            f"{name.replace('-', '_')} takes a QNode, not {describe(qnode)}. "
            "Put it above @qnode and below @jit"
        )
    return cast(AnyQNode, changed(qnode, passes=((name, *arguments),)))


@aware
def cancel_inverses(qnode: AnyQNode) -> AnyQNode:
    """Remove each pair of a gate and its inverse that only gates on other wires keep apart."""
    return _attached(qnode, "cancel-inverses")


@aware
def merge_rotations(qnode: AnyQNode) -> AnyQNode:
    """Add the angles of rotations of one kind that only gates on other wires keep apart."""
    return _attached(qnode, "merge-rotations")


@aware
def combine_global_phases(qnode: AnyQNode) -> AnyQNode:
    """Leave one `GlobalPhase` in the function's body, and in that of each loop and branch."""
    return _attached(qnode, "combine-global-phases")


def _name(gate: Any) -> str:
    name = gate if isinstance(gate, str) else getattr(gate, "__name__", None)
    if name is None:
        raise TypeError(f"a gate set holds gates or their names, not {describe(gate)}")
    if modified := re.fullmatch(r"(Adjoint|C)\((.*)\)", name):
        return f"{modified[1]}({_name(modified[2])})"
    if (name := ALIASES.get(name, name)) not in _NAMES:
        near = ", ".join(get_close_matches(name, _NAMES))
        raise ValueError(f"a gate set cannot hold {name!r}{near and f'. Near matches: {near}'}")
    return name


@aware
def decompose(qnode: Any = None, gate_set: Any = None) -> Any:
    """Write every gate with those of the set. `decompose(gate_set)` is a decorator.

    The set has gates or names, which may be `"Adjoint(S)"` or `"C(RX)"`. Without `GlobalPhase` in
    it, such phases are left out unless the QNode returns its state.
    """
    if gate_set is None:
        qnode, gate_set = None, qnode
    if gate_set is None or isinstance(gate_set, str) or callable(gate_set):
        raise TypeError("decompose needs a gate set, such as {'RX', 'RZ', 'CNOT'}")
    names = sorted(set(map(_name, gate_set)))
    attach = Direct(lambda each: _attached(each, "decompose", *names))
    return attach if qnode is None else attach(qnode)
