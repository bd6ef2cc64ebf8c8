"""Rewrites the region of a job until its only modifier is an `adjoint` that gives nothing.

The dialect has no controlled region, so controls move onto each gate:

    modified<inverse=False> i64(2), bool(True)
      {
        gate<gate='RX', wires=1> %x, i64(0)
        yield
      }

becomes

    gate<gate='RX', wires=1, controls=1> %x, i64(0), i64(2), bool(True)

The checks that the simulator makes become ordinary code, whose state loops and branches carry: the
mask of the wires that have been `used`, and whether all postselected outcomes were `valid`.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import UnionType

from qiln import ops
from qiln.analysis import calls_any
from qiln.exporters.mlir.lightning_gates import Gates, number
from qiln.ir import TRUE, Cloning, Const, Effect, Failure, Node, Operand, Region, Var, walk
from qiln.ops import Term

_OVERLAP = Failure(ValueError, "a control wire is also used by the controlled gates")
_NOT_FIRST = Failure(ValueError, "StatePrep must come before any other gate on its wires")


def _must_retry(region: Region) -> bool:
    """Whether postselection needs runs to be discarded.

    Catalyst forces the outcome. That is the same only if no earlier outcome was left to chance,
    since those would otherwise keep the odds that they had without the condition.
    """
    by_chance = False
    for node in region.nodes:
        wanted = [each.operands[1:] for each in walk([node]) if isinstance(each.op, ops.Collapse)]
        by_chance |= not all(wanted)
        if any(each and (by_chance or not isinstance(each[0], Const)) for each in wanted):
            return True
    return False


def _without(region: Region, kinds: type | UnionType) -> Region:
    nodes = [
        node.replace(regions=[_without(inner, kinds) for inner in node.regions])
        for node in region.nodes
        if not isinstance(node.op, kinds)
    ]
    return Region(region.params, nodes, region.results)


class Flattening:
    """Emits a job's nodes again, but for its final measurements."""

    def __init__(self, gates: Gates, body: Region) -> None:
        self.gates, self.builder = gates, gates.builder
        self.first = next((node for node in body.nodes if Effect.QUANTUM in node.effects), None)
        self.controls: list[tuple[Sequence[Operand], Sequence[Operand]]] = []
        self.is_inverted = False
        self.functions: dict[int, int] = {}
        """How many controlled regions are around each recursion that applies gates."""
        self.carries: dict[str, Operand] = {"valid": TRUE} if _must_retry(body) else {}
        # Only a `StatePrep` after the first gate has to know which wires are used.
        later = (node.op for node in body.walk() if node is not self.first)
        if any(isinstance(op, ops.Gate) and op.gate == "StatePrep" for op in later):
            self.carries["used"] = number(0)

    def nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.builder.location = node.location
            match op := node.op:
                case ops.Gate():
                    self.gate(node, op)
                case ops.Collapse():
                    self.collapse(node, op)
                case ops.Modified():
                    self.modified(node, op)
                case _ if Effect.QUANTUM in node.effects or calls_any(node, self.functions):
                    self.control(node)
                case _:
                    self.builder.keep(node)

    def renewed(self) -> list[Var]:
        variables = {name: Var(value.type, name) for name, value in self.carries.items()}
        self.carries = dict(variables.items())
        return list(variables.values())

    def control(self, node: Node) -> None:
        """Pass the carries through a loop, a branch or a call."""
        builder, op, functions = self.builder, node.op, self.functions
        if isinstance(op, ops.Call):
            depth = len(self.controls)
            if self.is_inverted or functions.get(op.label, depth) != depth:
                builder.refuse(
                    "Catalyst cannot take the adjoint of a recursive function, or control one "
                    f"from within itself (the op {op.name}). Write it as a loop"
                )
            self.functions = functions | {op.label: depth}
        elif not isinstance(op, ops.Loop | ops.Branch):
            builder.refuse(f"the op {op.name} has gates or measurements that Catalyst cannot run")
        before, regions, is_branch = self.carries, [], isinstance(op, ops.Branch)
        for region in node.regions:
            self.carries = dict(before)
            with builder.inside() as block:
                params = [*region.params, *([] if is_branch else self.renewed())]
                self.nodes(region.nodes)
                regions.append(block.region(params, [*region.results, *self.carries.values()]))
        operands = [*node.operands, *([] if is_branch else before.values())]
        results, self.functions = [*node.results, *self.renewed()], functions
        builder.keep(node.replace(operands=operands, results=results, regions=regions))

    def acted_on(self, op: ops.Gate, wires: Sequence[Operand]) -> Term:
        if op.gate == "PauliRot":
            flips, signs = self.gates.masks(op, wires)
            return flips.bitwise_or(signs)
        return self.gates.mask(() if op.gate == "GlobalPhase" else wires)

    def gate(self, node: Node, op: ops.Gate) -> None:
        gates, parts = self.gates, op.parts(node)
        if op.gate != "Identity" and (self.controls or "used" in self.carries):
            own = self.acted_on(op, parts.wires)
            touched = own.bitwise_or(gates.mask(parts.controls))
            for controls, values in reversed(self.controls):
                touched.bitwise_and(gates.mask(controls)).equal(0).require(_OVERLAP)
                touched = touched.bitwise_or(gates.mask(controls))
                parts = parts._replace(
                    controls=[*parts.controls, *controls], values=[*parts.values, *values]
                )
            if "used" in self.carries:
                used = gates.term(self.carries["used"])
                if op.gate == "StatePrep":
                    used.bitwise_and(own).equal(0).require(_NOT_FIRST)
                self.carries["used"] = used.bitwise_or(touched).operand
        gates.gate(op, parts, node is self.first)

    def collapse(self, node: Node, op: ops.Collapse) -> None:
        (wire, *wanted), term, carries = node.operands, self.gates.term, self.carries
        # A run that may be discarded measures freely, and compares the outcome afterwards.
        self.builder.keep(node.replace(operands=[wire]) if "valid" in carries else node)
        if wanted and "valid" in carries:
            agrees = term(node.result).equal(term(wanted[0]))
            carries["valid"] = agrees.bitwise_and(term(carries["valid"])).operand
        if op.reset and "used" in carries:
            others = self.gates.mask([wire]).invert()
            carries["used"] = others.bitwise_and(term(carries["used"])).operand

    def modified(self, node: Node, op: ops.Modified) -> None:
        builder, body = self.builder, node.body
        outer = self.controls, self.is_inverted
        if node.operands:
            self.controls = [*self.controls, op.controls(node.operands)]
        if op.inverse:
            self.is_inverted = True
            with builder.inside() as block:
                self.nodes(body.nodes)
            gated = block.region((), ())
            # Values cannot leave Catalyst's adjoint, so they come from a run without the gates.
            for each in _without(gated, ops.Gate | ops.Modified).nodes:
                builder.keep(each)
            # That run has made the checks too.
            inverted = Cloning().region(_without(gated, ops.Check))
            builder.add(Node(op, (), (), (), [inverted], node.location))
        else:
            self.nodes(body.nodes)
        self.controls, self.is_inverted = outer
        op.define_results(builder, node)
