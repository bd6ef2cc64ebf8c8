"""Keeps an element in a register from the iteration that stores it to the one that reads it.

A load moves to the end of the iteration before, where it meets the store, and becomes a carry. That
takes the trip through memory off the loop's critical path. No result changes.

                                                  %0: f64 = view %x[0]       if the loop runs
    %y: f64[%n] = for [%n - 1] %x                 %y: f64[%n], %1: f64 = for [%n - 1] %x, %0
      (%i: i64, %a: f64[%n]) {                      (%i: i64, %a: f64[%n], %left: f64) {
        %left: f64 = view %a[%i]            ->        %new: f64 = sin %left
        %new: f64 = sin %left                         %b: f64[%n] = update %a[%i + 1], %new
        %b: f64[%n] = update %a[%i + 1], %new         yield %b, %new
        yield %b                                    }
      }

The moved load cannot leave its array: the first is made only if the loop runs, and each later one
is of an element that its iteration has touched on every path. A store that the next iteration
overwrites unread, as in a run of swaps, is made only once, after the loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile

from qiln import analysis, ops
from qiln.ir import (
    INDEX,
    INT64,
    ZERO,
    Atom,
    Builder,
    Const,
    Node,
    Operand,
    Program,
    Region,
    Renaming,
    Shape,
    Size,
    Var,
    size_of,
)
from qiln.optimize.recurrences.splicing import spliced

MAX_CARRIES = 8
"""More forwarded elements than this would not stay in registers."""


def forwarded(program: Program, loops: Sequence[Node]) -> Program:
    changes = {loop: nodes for loop in loops if (nodes := Forwarding(loop).rewritten())}
    return spliced(program, changes, "what an iteration stores reaches the next in a register")


class Forwarding:
    """`moves` has the loads to move, each with its carry and the next iteration's index."""

    def __init__(self, loop: Node) -> None:
        self.loop, self.edge = loop, ops.boundary(loop)
        self.definitions = analysis.definitions(loop.body.walk())
        self.inside = analysis.defined_in(loop.body)
        self.moves: list[tuple[Node, ops.Carry, Shape]] = []
        carries = {carry.param: carry for carry in self.edge.carries}
        following: dict[Atom, Size] = {
            param: self.written_out(size_of(carry.yielded))
            for param, carry in carries.items()
            if param.type == INDEX
        }
        following[self.edge.counter] = Size.of(self.edge.counter) + 1
        # The first load is made before the loop, so no check may come before it.
        for load in takewhile(lambda node: not node.effects, loop.body.nodes):
            if type(load.op) is not ops.View or load.result.shape:
                continue
            index = self.index(load)
            source, _ = self.last_write(load.operands[0], index)
            if source in carries and analysis.leaves_of(index) & self.inside <= following.keys():
                assert isinstance(source, Var)
                carry, later = carries[source], tuple(s.substitute(following) for s in index)
                is_kept = carry.result.type == source.type and later != index
                if is_kept and self.is_passed_on(carry, later):
                    self.moves.append((load, carry, later))

    def written_out(self, size: Size) -> Size:
        return analysis.written_out(size, self.definitions)

    def index(self, node: Node) -> Shape:
        return tuple(map(self.written_out, node.sizes))

    def last_write(self, array: Operand, index: Shape) -> tuple[Operand, Operand | None]:
        """The array from before the updates of other elements, and this element if it is known."""
        while (node := self.definitions.get(array)) and isinstance(node.op, ops.Update):
            if (other := self.index(node)) == index:
                return array, node.operands[1]
            if node.operands[1].shape or not analysis.are_disjoint(index, other):
                break
            array = node.operands[0]
        return array, None

    def versions(self, array: Operand) -> Iterator[Operand]:
        """The values that an array has had in this iteration, the last one first."""
        todo = [array]
        for value in todo:
            yield value
            if (node := self.definitions.get(value)) and isinstance(node.op, ops.Update):
                todo.append(node.operands[0])
            elif node and isinstance(node.op, ops.Branch):
                yielded = ops.boundary(node).yielded(node.results.index(value))
                todo += [each for each in dict.fromkeys(yielded) if each not in todo]

    def is_passed_on(self, carry: ops.Carry, index: Shape) -> bool:
        """Whether an iteration may store this element, and touches it on every path."""
        versions = set(self.versions(carry.yielded))

        def touches(node: Node) -> bool:
            if isinstance(node.op, ops.Branch):
                return all(any(map(touches, arm.nodes)) for arm in node.regions)
            is_access = isinstance(node.op, ops.View | ops.Update) and node.operands[0] in versions
            element = node.operands[1] if isinstance(node.op, ops.Update) else None
            return is_access and not (element or node.result).shape and self.index(node) == index

        stores = (self.definitions.get(version) for version in versions)
        is_stored = any(n and isinstance(n.op, ops.Update) and touches(n) for n in stores)
        return is_stored and carry.param in versions and any(map(touches, self.loop.body.nodes))

    def rewritten(self) -> list[Node]:
        if not (moves := self.moves[:MAX_CARRIES]):
            return []
        loop, edge, body = self.loop, self.edge, self.loop.body
        before, after = Builder(loop.location), Builder(loop.location)
        first: dict[Atom, Size] = {
            carry.param: size_of(carry.initial)
            for carry in edge.carries
            if carry.param.type == INDEX
        }
        first[edge.counter] = ZERO
        tests = [*edge.inputs[: len(edge.controls)]]
        for count in edge.extents:
            tests.append(ops.ufunc(before, "greater", ops.size(before, count), Const(0, INT64)))

        def load_first() -> list[Operand]:
            indices = (
                [size.substitute(first) for size in self.index(load)] for load, _, _ in moves
            )
            pairs = zip(moves, indices, strict=True)
            return [ops.view(before, carry.initial, tuple(index)) for (_, carry, _), index in pairs]

        runs = ops.ufunc(before, "bitwise_and", *tests) if len(tests) > 1 else tests[0]
        params = [load.result for load, _, _ in moves]
        initial = ops.branch(before, runs, load_first, lambda: [Const(0, p.dtype) for p in params])
        yields = [
            self.last_write(carry.yielded, index)[1] or ops.view(after, carry.yielded, index)
            for _, carry, index in moves
        ]
        moved = {load for load, _, _ in moves}
        nodes = [*(node for node in body.nodes if node not in moved), *after.block.nodes]
        new = loop.replace(
            operands=[*loop.operands, *initial],
            results=[*loop.results, *(Var(param.type) for param in params)],
            regions=[Region([*body.params, *params], nodes, [*body.results, *yields])],
        )
        return [*before.block.nodes, *self.with_store_delayed(new, runs)]

    def overwritten_store(self) -> Node | None:
        """The store that is passed on, if the next iteration replaces it before anything reads it.

        No error and no signal can end such a loop, so nobody sees the array between iterations.
        """
        (moved, carry, later), *others = self.moves
        index, versions = self.index(moved), set(self.versions(carry.yielded))
        if others or self.loop.effects or not analysis.is_brief(self.loop):
            return None
        if self.edge.controls and self.edge.counter in analysis.leaves_of(index):
            return None
        stores: dict[Shape, Node] = {}
        for node in self.loop.body.walk():
            passed = (value for arm in node.regions for value in arm.results)
            if node is moved or versions.isdisjoint([*node.operands, *node.results, *passed]):
                continue
            if type(node.op) is ops.Update and node.result in versions:
                if stores.setdefault(self.index(node), node) is not node:
                    return None
            elif type(node.op) is not ops.View or node.result.shape:
                return None
            else:
                # A load from memory must not be of the element whose store is still to be made.
                source, known = self.last_write(node.operands[0], own := self.index(node))
                if not known and not (source is carry.param and analysis.are_disjoint(own, index)):
                    return None
        is_swap = stores.keys() == {index, later} and analysis.are_disjoint(index, later)
        is_whole = sum(value in versions for value in self.edge.yields[0]) == 1
        return stores[later] if is_swap and is_whole else None

    def with_store_delayed(self, loop: Node, runs: Operand) -> list[Node]:
        """In a run of swaps, only the last iteration need store the element that moves along."""
        if (store := self.overwritten_store()) is None:
            return [loop]
        (moved, carry, _), renaming = self.moves[0], Renaming()
        renaming.bind(store.result, store.operands[0])

        def without(region: Region) -> Region:
            nodes = []
            for node in (each for each in region.nodes if each is not store):
                is_load = type(node.op) is ops.View
                if is_load and (known := self.last_write(node.operands[0], self.index(node))[1]):
                    renaming.bind(node.result, renaming.operand(known))
                elif node.regions:
                    arms = list(map(without, node.regions))
                    nodes.append(
                        node.replace(operands=renaming.operands(node.operands), regions=arms)
                    )
                else:
                    nodes.append(renaming.node(node))
            return Region(region.params, nodes, renaming.operands(region.results))

        pending, after = Var(carry.result.type), Builder(loop.location)
        results = [pending if result is carry.result else result for result in loop.results]
        last: dict[Atom, Size] = {
            c.param: Size.of(c.result) for c in self.edge.carries if c.param.type == INDEX
        }
        last.update(zip(self.edge.indices, self.edge.extents, strict=False))
        index = tuple(size.substitute(last) for size in self.index(moved))
        ops.branch(
            after, runs, lambda: [ops.update(after, pending, index, results[-1])], lambda: [pending]
        )
        finish = after.block.nodes[0].replace(results=[carry.result])
        return [loop.replace(results=results, regions=[without(loop.body)]), finish]
