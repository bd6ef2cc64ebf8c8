"""Joins neighbouring loops of one extent that pass over the same array, so that it is read once.

    %1: f64[%n] = for [%n] %t                   %1: f64[%n], %2: f64[%n] = for [%n] %t, %u
      (%i: i64, %t.1: f64[%n]) {                  (%i: i64, %t.1: f64[%n], %u.1: f64[%n]) {
        %t.2: f64[%n] = update %t.1[%i], ...  ->    %t.2: f64[%n] = update %t.1[%i], ...
    %2: f64[%n] = for [%n] %u                       %0: f64 = view %t.2[%i]
      (%j: i64, %u.1: f64[%n]) {
        %0: f64 = view %1[%j]

The joined loop must carry no dependence but sums of scalars. It then gives what the two loops gave,
and is as fit for vectors and threads as they were. Loops that `hoist-checks` has versioned join
under both of their tests: if either fails, an error is on its way, and the two cold loops run.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace

from qiln import analysis, ops
from qiln.analysis.nests import is_independent, read_nest, references, statements
from qiln.ir import (
    BOOL,
    Builder,
    Cloning,
    Location,
    Node,
    Operand,
    Program,
    Region,
    Renaming,
    Type,
    Var,
)
from qiln.optimize.nests.candidates import fast_loop, has_neighbours

_MAX_COST, _MAX_CARRIES, _MAX_DEPTH = 40, 5, 3
"""A costlier loop does not wait for memory, and more arrays strain the prefetcher."""


def fuse(program: Program) -> Program:
    remarks: list[tuple[Location, str]] = []
    body = _region(program.body, remarks)
    return replace(program, body=body, remarks=(*program.remarks, *remarks)) if remarks else program


def _region(region: Region, remarks: list[tuple[Location, str]]) -> Region:
    nodes: list[Node] = []
    may_fuse = has_neighbours(region)
    for number, node in enumerate(region.nodes):
        last = len(nodes) - 1
        while last >= 0 and _is_movable(nodes[last]):
            last -= 1
        if may_fuse and last >= 0 and fast_loop(nodes[last]) and fast_loop(node):
            first, between = nodes[last], nodes[last + 1 :]
            later = Region((), region.nodes[number + 1 :], region.results).uses
            is_free = all(each.uses.isdisjoint(first.results) for each in between)
            if is_free and (both := _joined_versions(first, node, later)):
                remarks.append((node.location, "the loop is joined with the one before it"))
                nodes[last:] = [*between, *both]
                continue
        nodes.append(node)
    for k, node in enumerate(nodes):
        if isinstance(node.op, ops.ControlFlow):
            nodes[k] = node.replace(regions=[_region(inner, remarks) for inner in node.regions])
    return Region(region.params, nodes, region.results)


def _is_movable(node: Node) -> bool:
    """Whether it may go before a loop: it has no effect, and touches no array but a new one."""
    is_loop = isinstance(node.op, ops.ControlFlow) and bool(fast_loop(node))
    return not (is_loop or node.effects or any(use.shape for use in node.uses))


def _joined_versions(first: Node, second: Node, later: Set[Operand]) -> list[Node]:
    """The nodes that replace two loops, each of which may be a branch. `later` is still needed."""
    a, b = fast_loop(first), fast_loop(second)
    assert a and b
    tests = [node.operands[0] for node in (first, second) if isinstance(node.op, ops.Branch)]
    results = [r for r in first.results if r not in b.operands] + list(second.results)
    if not later.isdisjoint(set(first.results) - set(results)):
        return []
    (names := Renaming()).bind_all(first.results, a.results)
    if a.sizes != b.sizes or not (loop := _joined(a, names.node(b))):
        return []
    if not tests:
        return [loop.replace(results=results)]
    # The cold arm has both loops as they were, with their checks.
    names, cold = Cloning(), Builder()
    for node in (first, second):
        is_versioned = isinstance(node.op, ops.Branch)
        plain = Region((), [node.replace(op=ops.Loop(cold=True))], node.results)
        names.bind_all(node.results, names.inline(cold, node.regions[1] if is_versioned else plain))
    arms = Region((), [loop], loop.results), cold.block.region((), names.operands(results))
    both = Node(
        ops.Ufunc("bitwise_and"), [tests[0], tests[-1]], [Var(Type(BOOL))], location=loop.location
    )
    return [both, Node(ops.Branch(), both.results, results, (), arms, first.location)]


def _joined(first: Node, second: Node) -> Node | None:
    """It carries what only the first loop does, and then what the second does."""
    a, b = ops.boundary(first), ops.boundary(second)
    shares = any(use.shape and (use in first.uses or use in first.results) for use in second.uses)
    if not shares or any(not r.shape and r in second.uses for r in first.results):
        return None
    if any(c.param.type != c.result.type for c in (*a.carries, *b.carries)):
        return None
    own = [carry for carry in a.carries if carry.result not in b.inputs]
    earlier = {carry.result: carry for carry in a.carries}
    # The first body reads an array that the second one writes through the carry that holds it.
    early, late = Renaming(), Renaming()
    inputs, params = [carry.initial for carry in own], [carry.param for carry in own]
    for initial, param, _, _ in b.carries:
        passed = earlier.get(initial) if isinstance(initial, Var) else None
        inputs.append(passed.initial if passed else initial)
        params.append(passed.param if passed else param)
        if passed:
            late.bind(param, passed.yielded)
        elif isinstance(initial, Var) and initial.shape:
            early.bind(initial, param)
    late.bind(b.counter, a.counter)
    late.bind_all(first.results, a.yields[0])
    nodes = [*map(early.node, first.body.nodes), *map(late.node, second.body.nodes)]
    yields = [*early.operands([carry.yielded for carry in own]), *late.operands(b.yields[0])]
    body, results = Region([a.counter, *params], nodes, yields), [Var(p.type) for p in params]
    loop = Node(first.op, inputs, results, first.sizes, [body], first.location)
    return loop if _is_sound(loop, inputs) else None


def _is_sound(loop: Node, inputs: Sequence[Operand]) -> bool:
    arrays = [value for value in inputs if value.shape]
    if len(set(arrays)) < len(arrays) or not loop.body.uses.isdisjoint(arrays):
        return False
    cost = sum(map(analysis.scalar_cost, loop.body.walk()))
    nest = read_nest(loop) if cost <= _MAX_COST and len(inputs) <= _MAX_CARRIES else None
    if nest is None or any(len(path) > _MAX_DEPTH for _, path in statements([nest.root])):
        return False
    refs = references([nest.root])
    if any(ref.statement.definitions.keys() & analysis.leaves_of(ref.element) for ref in refs):
        return False
    return is_independent(nest.root)
