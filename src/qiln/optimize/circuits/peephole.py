"""Peephole passes over the gates of a circuit. Each keeps its unitary, global phase included.

They work within each region, at any depth. Two gates are adjacent if all that stands between them
is on other wires. Run-time wires are the same only if they are one polynomial, and differ only if
their difference is a constant, so `i` and `i + 1` commute while `i` and `j` do not.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qiln import ops
from qiln.ir import Builder, Const, Effect, Node, Operand, Region, Size, size_of
from qiln.ops import GATES, gates

_WINDOW = 256
"""How far back to search for an adjacent gate. It keeps the passes linear in time."""
_FULLY_SYMMETRIC = (
    "CZ",
    "CCZ",
    "SWAP",
    "ISWAP",
    "SISWAP",
    "PSWAP",
    "MultiRZ",
    "ControlledPhaseShift",
    "GlobalPhase",
    "IsingXX",
    "IsingYY",
    "IsingZZ",
    "IsingXY",
)
_SYMMETRIC = {
    **dict.fromkeys(_FULLY_SYMMETRIC, slice(None)),
    "Toffoli": slice(2),
    "CSWAP": slice(1, 3),
}
"""The wires whose order does not matter."""


def _core(name: str) -> gates.Core | None:
    """The core of a gate that has one step. A Pauli rotation behaves as `RZ` does."""
    if len(steps := GATES[name].steps) != 1:
        return None
    return gates.CORES.get("RZ" if steps[0].core == "pauli" else steps[0].core)


def is_own_inverse(name: str) -> bool:
    if (core := _core(name)) is None:
        return name == "ECR"
    return not core.frequency and np.allclose(core.matrix.dot(core.matrix), np.eye(2))


def is_rotation(name: str) -> bool:
    """Whether the angles of two such gates add."""
    core = _core(name)
    return bool(core and core.frequency and np.array_equal(core.matrix, np.eye(2)))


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
        """The wires that a node acts on, at any depth. None stands for any wire."""
        op = node.op
        operands: Sequence[Operand] = ()
        if isinstance(op, ops.Gate) and not op.has_masks:
            parts = op.parts(node)
            operands = (*parts.wires, *parts.controls)
        elif isinstance(op, ops.Measure | ops.Collapse):
            operands = node.operands[:1]
        elif isinstance(op, ops.Modified):
            operands, _ = op.controls(node.operands)
        elif not node.regions or isinstance(op, ops.Call):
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
        # Interchangeable wires compare as a set.
        names[free] = [frozenset(names[free])]
        return op.gate, op.word, names, set(zip(controls, values, strict=True))

    def region(self, region: Region) -> Region:
        nodes: list[Node | None] = []
        # The quantum nodes so far: each one's place in `nodes`, its kind and its wires.
        acting: list[tuple[int, object, set[Size | None]]] = []
        for node in region.nodes:
            # A node that contains quantum effects is another circuit, with passes of its own.
            if node.regions and not node.op.contains:
                node = node.replace(regions=list(map(self.region, node.regions)))
            if not _acts(node):
                nodes.append(node)
                continue
            kind, wires = self.kind(node), set(self.wires(node))
            remaining: Sequence[Node] = [node]
            for k in reversed(range(len(acting))[-_WINDOW:] if kind else ()):
                place, other_kind, others = acting[k]
                if other_kind == kind and (first := nodes[place]):
                    builder = Builder(node.location)
                    if (joined := self.joined(builder, first, node)) is not None:
                        # The result takes the later place, where both gates' angles are defined.
                        nodes[place], remaining = None, joined
                        nodes += builder.block.nodes
                        del acting[k]
                        break
                # The search goes past a node only if its wires are surely other ones.
                if not all(a and b and (a - b).constant for a in wires for b in others):
                    break
            for each in remaining:
                if kind or wires:
                    acting.append((len(nodes), kind, wires))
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
        # A user's matrix need not be unitary, so its adjoint need not cancel it.
        same = a.parts(first).params == b.parts(second).params and not a.has_matrix
        return [] if same and (a.inverse != b.inverse or is_own_inverse(a.gate)) else None


class _Merging(_Peephole):
    def joined(self, builder: Builder, first: Node, second: Node) -> Sequence[Node] | None:
        a, b = _gate(first), _gate(second)
        if not is_rotation(a.gate):
            return None
        name = "add" if a.inverse == b.inverse else "subtract"
        x, (y, *wires) = first.operands[0], second.operands
        if isinstance(x, Const) and isinstance(y, Const):
            total: Operand = Const(getattr(np, name)(x.value, y.value), x.dtype)
        else:
            total = ops.ufunc(builder, name, x, y)
        merged = second.replace(op=replace(b, inverse=a.inverse), operands=[total, *wires])
        return [] if isinstance(total, Const) and total.value == 0 else [merged]


class _Phases(_Merging):
    """An uncontrolled phase commutes with everything."""

    def kind(self, node: Node) -> object:
        op = node.op
        return isinstance(op, ops.Gate) and op.gate == "GlobalPhase" and not op.controls

    def wires(self, node: Node) -> Iterator[Size | None]:
        return iter(())


def cancel_inverses(body: Region) -> Region:
    """No gate is left adjacent to its inverse.

        gate<gate='Hadamard', wires=1> i64(0)
        gate<gate='RX', wires=1> %x, i64(1)
        gate<gate='Hadamard', wires=1> i64(0)

    becomes

        gate<gate='RX', wires=1> %x, i64(1)
    """
    return _Cancellation(body).region(body)


def merge_rotations(body: Region) -> Region:
    """Adjacent rotations of one kind become one, or none if the angle is the literal 0.

        gate<gate='RX', wires=1> %x, i64(0)
        gate<gate='Hadamard', wires=1> i64(1)
        gate<gate='RX', wires=1, inverse=True> %y, i64(0)

    becomes

        gate<gate='Hadamard', wires=1> i64(1)
        %1: f64 = subtract %x, %y
        gate<gate='RX', wires=1> %1, i64(0)
    """
    return _Merging(body).region(body)


def combine_global_phases(body: Region) -> Region:
    """Each region is left with at most one uncontrolled `GlobalPhase`.

        gate<gate='GlobalPhase', wires=0> %x
        gate<gate='Hadamard', wires=1> i64(0)
        gate<gate='GlobalPhase', wires=0> %y

    becomes

        gate<gate='Hadamard', wires=1> i64(0)
        %1: f64 = add %x, %y
        gate<gate='GlobalPhase', wires=0> %1
    """
    return _Phases(body).region(body)
