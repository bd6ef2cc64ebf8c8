"""Writes every gate of a circuit with those of a set, by the identities that need the fewest.

The unitary stays the same, but for a global phase that no measurement shows. For `RZ` and `CNOT`,

    gate<gate='CRZ', wires=2> %x, i64(0), i64(1)

becomes

    %1: f64 = multiply %x, f64(0.5)
    gate<gate='RZ', wires=1> %1, i64(1)
    gate<gate='CNOT', wires=2> i64(0), i64(1)
    %2: f64 = multiply %x, f64(-0.5)
    gate<gate='RZ', wires=1> %2, i64(1)
    gate<gate='CNOT', wires=2> i64(0), i64(1)

A controlled region hands its controls to its gates. An inverted one stays, and its gates are chosen
so that their inverses are in the set.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import partial
from itertools import product
from typing import Any, NoReturn

from qiln import ops
from qiln.ir import FLOAT64, TRUE, Builder, CompileError, Const, Node, Operand, Region
from qiln.ops import shown_name
from qiln.optimize.synthesis.identities import ONE, PARAMS, Kind, Part, Parts, identities, undone

MAX_GATES = 100_000
"""The most that one gate may become."""
_PHASE = "GlobalPhase"
Control = tuple[Operand, Operand]


def decompose(body: Region, *names: str) -> Region:
    """Global phases that are not in the set are left out, unless the state itself is returned."""
    finals = (ops.final_of(node) for node in body.walk() if isinstance(node.op, ops.Final))
    keeps_phase = any(final.kind.has_phase for final in finals)
    return _Decomposition(names, keeps_phase).region(body, [], False)


class _Decomposition:
    def __init__(self, names: Collection[str], keeps_phase: bool) -> None:
        self.names, self.keeps_phase, self.builder = names, keeps_phase, Builder()
        self.rules: dict[Kind, list[Parts]] = {}
        self.costs: dict[Kind, float] = {}
        self.best: dict[Kind, Parts] = {}
        self.functions: dict[int, tuple[int, bool]] = {}
        """For each recursion, the controls and the direction that its gates are written for."""

    def allows(self, kind: Kind, plain: bool = True) -> bool:
        name = shown_name(kind.name, kind.controls, kind.inverse, plain)
        return name in self.names or name == _PHASE

    def search(self, start: Kind) -> None:
        """Find the cheapest identity for each kind of gate that this one can lead to."""
        todo, found = [start], []
        while todo:
            if (kind := todo.pop()) not in self.rules:
                allowed = self.allows(kind)
                self.rules[kind] = [] if allowed else list(identities(kind))
                # A global phase is nearly free, since it is usually dropped.
                cost = 0.01 if kind.name == _PHASE else 1
                self.costs[kind] = cost if allowed else math.inf
                todo += [each.kind for parts in self.rules[kind] for each in parts]
                found.append(kind)
        # The identities have cycles, so costs are relaxed to a fixed point, as in Bellman-Ford.
        improved = True
        while improved:
            improved = False
            for kind in reversed(found):
                for parts in self.rules[kind]:
                    # The small extra cost keeps two names of one gate from leading to each other.
                    cost = 1e-6 + sum(self.costs[each.kind] for each in parts)
                    if cost < self.costs[kind]:
                        self.costs[kind], self.best[kind], improved = cost, parts, True

    def expanded(self, whole: Part) -> Parts:
        if whole.kind not in self.best:
            return [whole]

        def substituted(angle: Any) -> Any:
            terms = (c * value for c, value in zip(angle[1:], whole.angles, strict=False))
            return sum(terms, angle * ONE)

        found = []
        for kind, angles, places in self.best[whole.kind]:
            wires = tuple(whole.wires[k] for k in places)
            found += self.expanded(Part(kind, tuple(map(substituted, angles)), wires))
        return found

    def region(self, region: Region, controls: Sequence[Control], inverse: bool) -> Region:
        builder = self.builder
        with builder.inside() as block:
            for node in region.nodes:
                builder.location, op, inner, flipped = node.location, node.op, controls, inverse
                if isinstance(op, ops.Gate):
                    self.gate(node, op, controls, inverse)
                    continue
                if isinstance(op, ops.Call):
                    self.call(node, op, (len(controls), inverse))
                if isinstance(op, ops.Modified):
                    own = self.controls(*op.controls(node.operands))
                    self.require_apart(controls, [wire for wire, _ in own])
                    inner, flipped = [*controls, *own], inverse != op.inverse
                    node = node.replace(operands=())
                if node.regions and not op.contains:
                    regions = [self.region(each, inner, flipped) for each in node.regions]
                    node = node.replace(regions=regions)
                builder.keep(node)
            return block.region(region.params, region.results)

    def call(self, node: Node, op: ops.Call, modifiers: tuple[int, bool]) -> None:
        if any(isinstance(each.op, ops.Gate) for r in node.regions for each in r.walk()):
            self.functions[op.label] = modifiers
        elif not node.regions and self.functions.get(op.label, modifiers) != modifiers:
            self.refuse("split a function that controls or inverts itself. Write it as a loop")

    def refuse(self, message: str) -> NoReturn:
        raise CompileError(f"decompose cannot {message}", self.builder.location)

    def scalars(self, operands: Sequence[Operand]) -> list[Operand]:
        if ops.run_time_length(operands) is not None:
            self.refuse("split a gate whose number of wires is known only at run time")
        return ops.unpacked(self.builder, operands)

    def controls(self, wires: Sequence[Operand], values: Sequence[Operand]) -> list[Control]:
        return list(zip(self.scalars(wires), self.scalars(values), strict=True))

    def require_apart(self, controls: Sequence[Control], wires: Sequence[Operand]) -> None:
        for (control, _), wire in product(controls, wires):
            if not (isinstance(control, Const) and isinstance(wire, Const) and control != wire):
                is_apart = ops.ufunc(self.builder, "not_equal", control, wire)
                ops.check(self.builder, is_apart, ops.OVERLAP, [wire])

    def gate(self, node: Node, op: ops.Gate, outer: Sequence[Control], inverse: bool) -> None:
        params, wires, own, values = op.parts(node)
        # No gate has a name for 3 or more controls, so 3 can stand for a run-time number of them.
        count = sum((w.shape[0].constant or 3) if w.shape else 1 for w in own)
        kind = Kind(op.gate, 0, count, op.inverse != inverse, op.word)
        if not outer and self.allows(kind, all(value == TRUE for value in values)):
            self.add(node, kind)
            return
        if op.has_masks:
            self.refuse("split or control a PauliRot whose word is known only at run time")
        wires, controls = self.scalars(wires), self.controls(own, values)
        wires = () if op.gate in (_PHASE, "Identity") else wires
        touched = [wire for k, wire in enumerate(wires) if not op.word or op.word[k] != "I"]
        self.require_apart(outer, [*touched, *(wire for wire, _ in controls)])
        controls = [*outer, *controls]
        every = [*(wire for wire, _ in controls), *wires]
        kind = kind._replace(wires=len(wires), controls=len(controls))

        # The identities are for controls on 1, so a control on 0 is flipped before and after.
        def flip_open_controls() -> None:
            for wire, value in controls:
                flip = partial(self.emit, Kind("PauliX", 1), (), [wire], inverse)
                if not isinstance(value, Const):
                    ops.branch(self.builder, value, list, flip)
                elif not value.value:
                    flip()

        flip_open_controls()
        self.emit(kind, params, every, inverse)
        flip_open_controls()

    def emit(
        self, kind: Kind, params: Sequence[Operand], wires: Sequence[Operand], inverse: bool
    ) -> list[Operand]:
        self.search(kind)
        name = shown_name(kind.name, kind.controls, kind.inverse)
        if self.costs[kind] == math.inf:
            self.refuse(f"write {name} with {sorted(self.names)}. Add it to the gate set")
        if self.costs[kind] > MAX_GATES:
            self.refuse(f"write {name} in {MAX_GATES} gates. Add it to the gate set")
        parts = self.expanded(Part(kind, tuple(PARAMS[: len(params)]), tuple(range(len(wires)))))
        for each, angles, places in undone(parts) if inverse else parts:
            on, count = [wires[k] for k in places], each.controls
            op = ops.Gate(each.name, each.wires, count, each.inverse, each.word)
            given = params if op.has_matrix else [self.angle(a, params) for a in angles]
            operands = [*given, *on[count:], *on[:count], *[TRUE] * count]
            self.add(Node(op, operands, (), location=self.builder.location), each)
        return []

    def add(self, node: Node, kind: Kind) -> None:
        if kind.name != _PHASE or kind.controls or self.keeps_phase or _PHASE in self.names:
            self.builder.keep(node)

    def angle(self, coefficients: Any, params: Sequence[Operand]) -> Operand:
        """Emit the linear combination of the parameters, with its literals folded."""
        known, terms = coefficients[0], []
        for factor, param in zip(coefficients[1:], params, strict=False):
            if isinstance(param, Const):
                known += factor * param.value if factor else 0
            elif factor:
                term = ops.Term(self.builder, param)
                terms.append(term if factor == 1 else term * float(factor))
        if not terms:
            return Const(known, FLOAT64)
        total = sum(terms[1:], terms[0])
        return (total + float(known) if known else total).operand
