"""A loop nest as a tree of loops and assignments, in which all versions of an array have one name.

    %c: f64[%n] = for [%n] %zeros                   for i in 0..n:
      (%i: i64, %c.1: f64[%n]) {                        s[i] = 0.0
        %s: f64 = for [%i] f64(0.0)                     for j in 0..i:
          (%j: i64, %s.1: f64) { ... }      ->              s[i] = s[i] + a[i, j]
        %c.2: f64[%n] = update %c.1[%i], %s             c[i] = s[i]
        yield %c.2
      }

A value that lives for one iteration is *private* to the loops around it, and has their counters as
its last indices. It therefore carries no dependence, and needs memory only along those loops that a
transformation splits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from qiln import ops
from qiln.ir import Atom, Location, Node, Operand, Shape, Size, Var, frozen

_PLAIN = ops.Loop()


class Storage(NamedTuple):
    """An array or a scalar that the nest writes. Only the root's carries have an initial value."""

    initial: Operand | None
    private: tuple[Var, ...] = ()


def load(array: Operand, index: Shape, result: Var) -> Node:
    """The read of one element. The array may be a storage, and then a scalar too."""
    return Node(ops.View(), [array], [result], index)


@frozen(eq=False)
class Statement:
    """`array[index] = value`, where the scalar `nodes` compute the value and the index.

    It runs only if each of the `guards`, which load a boolean, gives the truth value beside it.
    No size in its `domain` is negative when it runs, wherever a transformation may have put it.
    """

    array: Var
    index: Shape
    value: Operand
    nodes: tuple[Node, ...]
    location: Location
    guards: tuple[tuple[Node, bool], ...] = ()
    domain: tuple[Size, ...] = ()

    @cached_property
    def loads(self) -> list[Node]:
        nodes = (*(node for node, _ in self.guards), *self.nodes)
        return [node for node in nodes if isinstance(node.op, ops.View)]

    @cached_property
    def definitions(self) -> dict[Operand | Atom, Node]:
        return {result: node for node in self.nodes for result in node.results}

    def sources(self, values: Iterable[Operand | Atom]) -> set[Operand | Atom]:
        """These values, and all that they are computed from: arrays and counters too."""
        found = set(values)
        for node in reversed(self.nodes):
            if not found.isdisjoint(node.results):
                found |= node.uses
        return found

    def is_own_element(self, node: Node) -> bool:
        """Whether the node loads the element that the statement writes."""
        is_load = isinstance(node.op, ops.View)
        return is_load and node.operands[0] is self.array and node.sizes == self.index

    @cached_property
    def terms(self) -> list[tuple[int, Operand]]:
        """If the statement only adds to its element, the sign and value of each term."""
        own = [node.result for node in self.loads if self.is_own_element(node)]
        if len(own) != 1 or self.array.dtype.kind not in "iufc":
            return []
        if sum(node.operands.count(own[0]) or own[0] in node.uses for node in self.nodes) != 1:
            return []
        terms, todo = list[tuple[int, Operand]](), [(1, self.value)]
        while todo and len(terms) <= len(self.nodes):
            sign, value = todo.pop()
            match self.definitions.get(value):
                case Node(op=ops.Ufunc("add" | "subtract" as function), operands=[a, b]):
                    todo += [(sign if function == "add" else -sign, b), (sign, a)]
                case _:
                    terms.append((sign, value))
        others = [term for term in terms if term != (1, own[0])]
        is_sum = not todo and len(others) == len(terms) - 1
        return others if is_sum and own[0] not in self.sources(v for _, v in others) else []


@frozen(eq=False)
class For:
    """A loop whose counter runs from `start` up to `stop`.

    An item of its body may also be a node that computes a whole array for the items after it.
    """

    counter: Var
    start: Size
    stop: Size
    body: tuple[Item, ...]
    location: Location
    op: ops.Loop = _PLAIN
    kernel: Node | None = None
    """The kernel that the loop is an axis of, if it is."""

    @cached_property
    def extent(self) -> Size:
        """The number of iterations, if that is positive."""
        return (self.stop - self.start).unclamped()

    @cached_property
    def constraints(self) -> tuple[Size, Size]:
        """The sizes that are not negative in an iteration."""
        done = Size.of(self.counter) - self.start
        return done, self.extent - 1 - done

    @property
    def inner(self) -> For | None:
        """The loop that is all of the body."""
        return self.body[0] if len(self.body) == 1 and isinstance(self.body[0], For) else None

    @property
    def is_leaf(self) -> bool:
        return all(isinstance(item, Statement) for item in self.body)

    def moves_with(self, counter: Atom) -> bool:
        """Whether the bounds depend on that counter."""
        return counter in self.start.leaves or counter in self.stop.leaves


Item = For | Statement | Node


class Nest(NamedTuple):
    root: For
    storages: dict[Var, Storage]
    carried: list[Var]
    """The storage of each of the root's carries."""


class Reference(NamedTuple):
    """A read or a write of one element, with the loops around it from the outermost in."""

    array: Operand
    element: Shape
    writes: bool
    loops: tuple[For, ...]
    statement: Statement
    position: int
    """The number of the statement in program order."""

    @property
    def constraints(self) -> list[Size]:
        own = (size for loop in self.loops for size in loop.constraints)
        return list(dict.fromkeys([*own, *self.statement.domain]))

    @property
    def is_total(self) -> bool:
        """Whether it is the running total of a sum, which may take its terms in any order."""
        statement = self.statement
        is_own = self.array is statement.array and self.element == statement.index
        return is_own and bool(statement.terms)


def statements(
    items: Iterable[Item], around: tuple[For, ...] = ()
) -> Iterator[tuple[Statement, tuple[For, ...]]]:
    """Each statement in program order, with the loops around it."""
    for item in items:
        if isinstance(item, For):
            yield from statements(item.body, (*around, item))
        elif isinstance(item, Statement):
            yield item, around


def references(items: Iterable[Item], around: tuple[For, ...] = ()) -> list[Reference]:
    """All reads and writes in program order. A statement's equal reads count once."""
    found = []
    for position, (statement, loops) in enumerate(statements(items, around)):
        for read in dict.fromkeys((node.operands[0], node.sizes) for node in statement.loads):
            found.append(Reference(*read, False, loops, statement, position))
        found.append(Reference(statement.array, statement.index, True, loops, statement, position))
    return found
