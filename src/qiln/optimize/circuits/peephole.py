"""Passes over the gates of a circuit. Each keeps its unitary, with the global phase.

They work within each region, at any depth. Two gates meet if all that stands between them is on
other wires. Run-time wires are the same only if they are one polynomial, and differ only if their
difference is a constant, so `i` and `i + 1` commute while `i` and `j` do not.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from qiln import ops
from qiln.ir import Builder, Const, Effect, Node, Operand, Region, Size, size_of
from qiln.ops import CORES, GATES

_WINDOW = 256
"""How many gates a gate may pass on its way back to another."""
_SYMMETRIC = {
    **dict.fromkeys(("CZ", "CCZ", "SWAP", "ISWAP", "SISWAP", "PSWAP", "MultiRZ"), slice(None)),
    **dict.fromkeys(("ControlledPhaseShift", "GlobalPhase"), slice(None)),
    **dict.fromkeys(("IsingXX", "IsingYY", "IsingZZ", "IsingXY"), slice(None)),
    "Toffoli": slice(2),
    "CSWAP": slice(1, 3),
}
"""The wires whose order does not matter."""


def _core(name: str) -> ops.gates.Core | None:
    steps = GATES[name].steps
    return (
        CORES.get("RZ" if steps[0].core == "pauli" else steps[0].core) if len(steps) == 1 else None
    )


def is_own_inverse(name: str) -> bool:
    core = _core(name)
    is_fixed = core is not None and not core.frequency
    return name == "ECR" or bool(
        core and is_fixed and np.allclose(core.matrix.dot(core.matrix), np.eye(2))
    )


def is_rotation(name: str) -> bool:
    """Whether the angles of two such gates add."""
    core = _core(name)
    return bool(core and core.frequency and np.array_equal(core.matrix, np.eye(2)))


def with_regions(node: Node, change: Callable[[Region], Region]) -> Node:
    """Apply a pass inside a node of this circuit, but not to another circuit."""
    if not node.regions or node.op.contains:
        return node
    return node.replace(regions=list(map(change, node.regions)))


class _Peephole:
    def __init__(self, body: Region) -> None:
        sizes = (n for n in body.walk() if isinstance(n.op, ops.SizeOf) and not n.result.shape)
        self.sizes: dict[Operand, Size] = {node.result: node.sizes[0] for node in sizes}

    def joined(self, builder: Builder, first: Node, second: Node) -> Sequence[Node] | None:
        """What replaces two gates of one kind on the same wires, if anything."""
        raise NotImplementedError

    def wire(self, operand: Operand) -> Size:
        return self.sizes.get(operand) or size_of(operand)

    def wires(self, node: Node) -> Iterator[Size | None]:
        """None stands for any wire."""
        op, operands = node.op, node.operands
        if isinstance(op, ops.Gate):
            parts = op.parts(node)
            operands = (*parts.wires, *parts.controls)
            if op.has_masks:
                yield None
        elif isinstance(op, ops.Measure | ops.Collapse | ops.Modified):
            operands = operands[: len(operands) // 2 if node.regions else 1]
        elif node.regions and not isinstance(op, ops.Call):
            operands = ()
        else:
            operands = ()
            yield None
        yield from (None if operand.shape else self.wire(operand) for operand in operands)
        for inner in (inner for region in node.regions for inner in region.nodes):
            if _acts(inner):
                yield from self.wires(inner)

    def kind(self, node: Node) -> object:
        """Equal for gates that differ at most in their angles and direction."""
        if not isinstance(op := node.op, ops.Gate):
            return None
        _, wires, controls, values = op.parts(node)
        names: list[object] = [w if w.shape or op.has_masks else self.wire(w) for w in wires]
        free = _SYMMETRIC.get(op.gate, slice(0))
        names[free] = [frozenset(names[free])]
        return op.gate, op.word, names, set(zip(controls, values, strict=True))

    def region(self, region: Region) -> Region:
        nodes: list[Node | None] = []
        acting: list[tuple[int, object, set[Size | None]]] = []
        for node in region.nodes:
            node = with_regions(node, self.region)
            if not _acts(node):
                nodes.append(node)
                continue
            kind, wires = self.kind(node), set(self.wires(node))
            left: Sequence[Node] = [node]
            for k in reversed(range(len(acting))[-_WINDOW:] if kind else ()):
                place, other_kind, others = acting[k]
                if other_kind == kind and (first := nodes[place]):
                    builder = Builder()
                    builder.location = node.location
                    if (joined := self.joined(builder, first, node)) is not None:
                        nodes[place], left = None, joined
                        nodes += builder.block.nodes
                        del acting[k]
                        break
                if not all(a and b and (a - b).constant for a in wires for b in others):
                    break
            for each in left:
                acting += [(len(nodes), kind, wires)] * bool(kind or wires)
                nodes.append(each)
        return Region(region.params, list(filter(None, nodes)), region.results)


def _acts(node: Node) -> bool:
    return Effect.QUANTUM in node.effects or bool(ops.outer_calls(node))


def _gate(node: Node) -> ops.Gate:
    assert isinstance(node.op, ops.Gate)
    return node.op


class _Cancellation(_Peephole):
    def joined(self, builder: Builder, first: Node, second: Node) -> Sequence[Node] | None:
        a, b = _gate(first), _gate(second)
        # A matrix need not be unitary.
        same = a.parts(first).params == b.parts(second).params and not ops.has_matrix(a)
        return [] if same and (a.inverse != b.inverse or is_own_inverse(a.gate)) else None


class _Merging(_Peephole):
    def joined(self, builder: Builder, first: Node, second: Node) -> Sequence[Node] | None:
        a, b = _gate(first), _gate(second)
        if not is_rotation(a.gate):
            return None
        name, x, y = (
            "add" if a.inverse == b.inverse else "subtract",
            *(n.operands[0] for n in (first, second)),
        )
        if isinstance(x, Const) and isinstance(y, Const):
            total: Operand = Const(getattr(np, name)(x.value, y.value), x.dtype)
        else:
            total = ops.ufunc(builder, name, x, y)
        merged = second.replace(
            op=replace(b, inverse=a.inverse), operands=[total, *second.operands[1:]]
        )
        return [] if isinstance(total, Const) and total.value == 0 else [merged]


class _Phases(_Merging):
    """An uncontrolled phase commutes with everything."""

    def kind(self, node: Node) -> object:
        op = node.op
        return isinstance(op, ops.Gate) and op.gate == "GlobalPhase" and not op.controls

    def wires(self, node: Node) -> Iterator[Size | None]:
        return iter(())


def cancel_inverses(body: Region) -> Region:
    return _Cancellation(body).region(body)


def merge_rotations(body: Region) -> Region:
    return _Merging(body).region(body)


def combine_global_phases(body: Region) -> Region:
    return _Phases(body).region(body)
