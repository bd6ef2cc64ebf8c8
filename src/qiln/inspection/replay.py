"""Traces nodes again, with an interpreter's rules in place of the ops that they match.

A loop or branch that holds such an op becomes one of the tracer's own, so that what a rule writes,
such as a count, is carried like any variable of the user's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qiln import ir, ops
from qiln.api.core import Span, conformed, fresh
from qiln.api.jit import with_passes_applied
from qiln.ir import Block, Cloning, Const, Node, Op, Region, Size, Var
from qiln.ops import CONTROLLED
from qiln.quantum import NULL, Device, Run, without
from qiln.trace.calls import call
from qiln.trace.control import flow
from qiln.trace.core import Scope, Unroll, as_operand, current, wrap
from qiln.trace.values import DEAD, Variable, read

EVERY, GATE = "*", "gate"


class Rules(NamedTuple):
    interpreter: Any
    by_name: dict[str, Any]


def has_rules(kind: type[Op]) -> bool:
    """Whether an op can have a rule. It must have no regions, and do more than bookkeeping."""
    bookkeeping = ops.Quantum, ops.Call, ops.Transfer, ops.Release, ops.Access
    return not (kind.nested or issubclass(kind, bookkeeping))


@contextmanager
def unshared() -> Iterator[None]:
    """Keep new nodes from being merged with equal earlier ones, and so escaping their rules."""
    hidden = []
    block: Block | None = current().block
    while block is not None:
        hidden.append((block, block.known))
        block.known, block = {}, block.parent
    try:
        yield
    finally:
        for block, known in hidden:
            block.known = block.known | known


def as_named(rules: Rules, node: Node) -> Node:
    """`ctrl(X)` as the `CNOT` that it is shown as, if that has a rule."""
    if isinstance(op := node.op, ops.Gate):
        params, wires, controls, values = op.parts(node)
        name = CONTROLLED.get((op.gate, op.controls), "")
        if name in rules.by_name and all(value == ir.TRUE for value in values):
            whole = ops.Gate(name, op.wires + op.controls, inverse=op.inverse)
            return node.replace(op=whole, operands=[*params, *controls, *wires])
    return node


def rule_for(rules: Rules, node: Node) -> tuple[Any, tuple[str, ...]]:
    """The node's rule, if any, and its leading arguments: the name, for a general rule."""
    op, found = as_named(rules, node).op, rules.by_name
    if isinstance(op, ops.Gate):
        name, general = op.gate, found.get(GATE) or found.get(EVERY)
    elif has_rules(type(op)):
        name, general = op.name, found.get(EVERY)
    else:
        return None, ()
    return (found[name], ()) if name in found else (general, (name,))


def wanted(rule: Any, node: Node, wires: Any = None) -> dict[str, Any]:
    """The attributes for which the rule has parameters."""
    parameters = ir.signature_of(rule).parameters
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    if isinstance(op := node.op, ops.Constant | ops.Host | ops.Check):
        return {}
    own = {"word": op.word, "wires": wires} if isinstance(op, ops.Gate) else op.attributes()
    return {k: v for k, v in own.items() if k in parameters or (takes_all and v is not None)}


def results_of(node: Node, given: Any) -> Sequence[Any]:
    count = len(node.results)
    if count > 1 and not (isinstance(given, tuple | list) and len(given) == count):
        raise TypeError(f"the rule for {node.op.name} must give {count} values")
    return given if count > 1 else [given] * count


class Replay:
    """Replays the nodes that the current block gets from now until `finish` is called."""

    def __init__(self, rules: Rules) -> None:
        self.rules, self.trace, self.span = rules, current(), Span()
        self.facts = ir.Facts(self.trace.facts)

    def matches(self, node: Node) -> bool:
        inside = (inner for region in node.regions for inner in region.nodes)
        if getattr(node.op, "passes", ()):
            return True  # They may bring the gates that a rule is for.
        return rule_for(self.rules, node)[0] is not None or any(map(self.matches, inside))

    def finish(self) -> None:
        trace, block, nodes = self.trace, self.span.block, self.span.nodes
        kinds = {type(node.op) for node in ir.walk(nodes)}
        is_lowered = ops.Circuit not in kinds and any(issubclass(k, ops.Routine) for k in kinds)
        if is_lowered and not self.rules.by_name.keys().isdisjoint([GATE, *ops.GATES]):
            trace.refuse("a transformed circuit has no gates left. Apply the interpreter first")
        # The replay must not use what the old nodes define, or the facts that their checks prove.
        gone, later, block.facts = Region((), nodes, ()).defines, block.facts, self.facts
        block.known = {k: made for k, made in block.known.items() if made and gone.isdisjoint(made)}
        self.span.replace(())
        for node in nodes:
            if self.matches(node):
                cloning = Cloning()
                self.node(node, cloning)
                for var in node.results:
                    ops.define(trace, var, cloning.operand(var))
            else:
                trace.keep(node)
        block.facts = later

    def bind(self, variables: Sequence[Var], values: Sequence[Any], cloning: Cloning) -> None:
        for var, value in zip(variables, values, strict=True):
            shape = cloning.shape(var.shape)
            cloning.bind(var, ops.cast(self.trace, as_operand(value, var.dtype), shape))

    def region(self, region: Region, cloning: Cloning, params: Sequence[Any] = ()) -> list[Any]:
        self.bind(region.params, params, cloning)
        self.nodes(region, cloning)
        return list(map(fresh, cloning.operands(region.results)))

    def nodes(self, region: Region, cloning: Cloning) -> None:
        for node in region.nodes:
            self.node(node, cloning)

    def node(self, node: Node, cloning: Cloning) -> None:
        self.trace.location, op = node.location, node.op
        if not self.matches(node):
            self.copy(node, cloning)
        elif isinstance(op, ops.Gate):
            self.gate(cloning.node(node))
        elif not node.regions:
            self.rule(node, cloning)
        elif isinstance(op, ops.Loop):
            self.loop(node, cloning)
        elif type(op) is ops.Branch:
            result = Variable("the result", DEAD)

            def arm(region: Region) -> None:
                result.assign(tuple(self.region(region, cloning)))

            flow.branch(cloning.operand(node.operands[0]), [partial(arm, r) for r in node.regions])
            self.bind(node.results, read(result), cloning)
        elif isinstance(op, ops.Scoped):
            self.scoped(node, cloning)
        else:
            self.sealed(node, cloning)

    def copy(self, node: Node, cloning: Cloning) -> None:
        cloning.bind_all(node.results, self.trace.add(cloning.node(node)))

    def rule(self, node: Node, cloning: Cloning) -> None:
        rule, name = rule_for(self.rules, node)
        args = [self.rules.interpreter, *name, *map(fresh, cloning.operands(node.operands))]
        given = call(rule, args, wanted(rule, node))
        if given is NotImplemented:
            self.copy(node, cloning)
            return
        for var, value in zip(node.results, results_of(node, given), strict=True):
            what = f"the result of the rule for {node.op.name}"
            cloning.bind(var, conformed(value, var.type.substitute(cloning.sizes), what))

    def gate(self, node: Node) -> None:
        """The rule gets the bare gate, and what it applies is then controlled and inverted."""
        (rule, name), span, new = rule_for(self.rules, node), Span(), as_named(self.rules, node)
        op = new.op
        assert isinstance(op, ops.Gate)
        params, wires, controls, values = op.parts(new)
        # A rule gets a list of wires, or one array if some of them are a vector.
        given: Any = [int(w.value) if isinstance(w, Const) else wrap(w, not w.shape) for w in wires]
        if any(wire.shape for wire in wires):
            given = np.hstack(given)
        named = wanted(rule, new, given)
        args = [self.rules.interpreter, *name, *map(fresh, params)]
        if call(rule, args, named) is NotImplemented:
            self.trace.add(node)
        elif op.has_masks:
            self.trace.refuse("no rule can replace a PauliRot whose word is known only at run time")
        elif controls or op.inverse:
            span.enclose(ops.Modified(op.inverse), [*controls, *values])

    def loop(self, node: Node, cloning: Cloning) -> None:
        body, edge, key = node.body, ops.boundary(node), (Replay, node)
        initial = map(fresh, cloning.operands(edge.inputs))
        carries = [Variable(f"carry {k}", value) for k, value in enumerate(initial)]
        going = Variable("going", carries[0].value) if edge.controls else None

        def iteration(counter: Size) -> None:
            values = [wrap(ops.size(self.trace, counter)), *map(read, carries)]
            for carry, value in zip(carries, self.region(body, cloning, values), strict=True):
                carry.assign(value)
            if going:
                going.assign(carries[0].value)

        limit = cloning.shape(node.sizes)[0].clamped() if node.sizes else None
        # The tracer's own loop also carries whatever the rules write.
        loop = flow.Loop(key, limit, going, iteration, {carry.name: carry for carry in carries})
        loop.stays_rolled = True
        try:
            loop.run()
        except Unroll as signal:
            if signal.key != key:
                raise
            advice = "Use NumPy operations on it"
            self.trace.refuse(f"a rule needs a value that changes in a loop. {advice}")
        self.bind(node.results, list(map(read, carries)), cloning)

    def scoped(self, node: Node, cloning: Cloning) -> None:
        span, operands = Span(), cloning.operands(node.operands)
        if node.op.contains:
            # The rules must see the gates that the circuit's passes leave.
            node = with_passes_applied(node)
            # Wires are positions by now, so a rule's gates are checked against the count alone.
            count = operands[1 if isinstance(node.op, ops.Circuit) else 0]
            run = Run(Device(NULL, wrap(count, True), None, None, complex), [], None)
            run.outcomes = lambda _: self.trace.refuse("a rule cannot measure")
            with run.open():
                values = self.region(node.body, cloning)
            span.replace(without(span.nodes, run.withdrawn))
        else:
            values = self.region(node.body, cloning)
        span.enclose(node.op, operands)
        if isinstance(node.op, ops.Circuit) and (watcher := self.trace.options.watcher):
            span.replace([watcher(span.nodes[0])])
        self.bind(node.results, values, cloning)

    def sealed(self, node: Node, cloning: Cloning) -> None:
        """Any other node with regions. Only its results can leave it, and no write of a rule's."""
        trace, regions = self.trace, []
        for region in node.regions:
            scope, params = Scope(trace.scope, Block(trace.block)), cloning.define(region.params)
            finals = flow.run_in(scope, partial(self.nodes, region, cloning))
            if finals is None or finals or flow.settled([scope])[0]:
                problem = "a rule cannot raise or write to what outlives it"
                trace.refuse(f"inside a {node.op.name}, {problem}")
            regions.append(scope.block.region(params, cloning.operands(region.results)))
        operands, sizes = cloning.operands(node.operands), cloning.shape(node.sizes)
        outputs = cloning.define(node.results)
        trace.keep(Node(node.op, operands, outputs, sizes, regions, node.location))
