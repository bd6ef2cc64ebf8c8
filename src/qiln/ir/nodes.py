"""Ops, nodes and regions. All are immutable: a pass builds new ones.

A region may use any value of the regions around it. A size in a type is a use like any other, and
`Node.uses` is the one place that says what a node depends on.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from enum import Flag, auto
from functools import cache
from typing import Any, ClassVar, Protocol

from qiln.ir.errors import NOWHERE, Location, VerifyError
from qiln.ir.frozen_classes import frozen
from qiln.ir.sizes import Shape, Size
from qiln.ir.values import Operand, Var


class Effect(Flag):
    """What a node does besides computing its results. Nodes with effects keep their order."""

    NONE = 0
    RAISES = auto()
    MEMORY = auto()
    """It takes or gives up a reference to a buffer."""
    HOST = auto()
    """It calls Python."""
    QUANTUM = auto()
    IMPURE = auto()
    """It must run exactly once, so no transformation may repeat or drop it."""
    READS = auto()
    """It reads an array that Python shares. This alone does not keep an unused node."""
    WRITES = auto()
    """It may write to any array that Python shares."""

    __hash__ = object.__hash__  # Each combination is one object, and an enum's own hash is slow.


@cache
def _with_inner(own: Effect, inner: Effect, contained: Effect = Effect.NONE) -> Effect:
    """`own` plus the `inner` effects that are not `contained`. Cached, since flags are slow."""
    return own | (inner & ~contained)


class Evaluator(Protocol):
    """What an op's NumPy rule may ask of the interpreter."""

    def size(self, size: Size) -> Any: ...
    def shape(self, shape: Shape) -> tuple[int, ...]: ...
    def run(self, region: Region, arguments: Sequence[Any]) -> list[Any]: ...
    def call(
        self, label: int, defines: Sequence[Region], arguments: Sequence[Any]
    ) -> list[Any]: ...


@frozen
class Op:
    """An operation with its compile-time attributes. Each subclass holds all of its rules.

    A subclass that adds attributes is `frozen` again, so that equal ops compare equal.
    """

    effects: ClassVar[Effect] = Effect.NONE
    contains: ClassVar[Effect] = Effect.NONE
    """The effects of its regions that end with the node."""
    nested: ClassVar[bool] = False
    """Whether the node has regions."""
    indexed: ClassVar[bool] = False
    """Whether the node's sizes are an index into its first operand."""
    takes_objects: ClassVar[bool] = False
    """Whether its operands and results may be Python objects."""
    unique: ClassVar[bool] = False
    """Whether equal nodes must stay apart, for example because each result is written in place."""

    @property
    def name(self) -> str:
        raise NotImplementedError

    def attributes(self) -> dict[str, Any]:
        """What the printer shows beside the name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def shareable(self, node: Node) -> bool:
        """Whether an equal node later on may reuse this one's results."""
        return not (self.unique or node.regions)

    def belongs(self, around: Sequence[Op]) -> bool:
        """Whether the node may stand in the regions of these ops."""
        return True

    def verify(self, node: Node) -> None:
        """Raise `VerifyError` unless the node's operands, sizes and results fit together."""
        raise NotImplementedError

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        """The results on NumPy. The rule must not write to `values`."""
        raise NotImplementedError


def require(condition: object, rule: str) -> None:
    if not condition:
        raise VerifyError(rule)


def variables_in(sizes: Iterable[Size]) -> Iterator[Var]:
    """The values that these sizes mention, possibly with repeats."""
    for size in sizes:
        if size.constant is None:
            for leaf in size.leaves:
                if isinstance(leaf, Var):
                    yield leaf


class Node:
    """One application of an op."""

    __slots__ = ("_uses", "effects", "location", "op", "operands", "regions", "results", "sizes")

    def __init__(
        self,
        op: Op,
        operands: Sequence[Operand],
        results: Sequence[Var],
        sizes: Sequence[Size] = (),
        regions: Sequence[Region] = (),
        location: Location = NOWHERE,
    ) -> None:
        self.op = op
        self.operands = tuple(operands)
        self.results = tuple(results)
        self.sizes = tuple(sizes)
        self.regions = tuple(regions)
        self.location = location
        self.effects: Effect = op.effects
        for region in regions:
            self.effects = _with_inner(self.effects, region.effects, op.contains)
        self._uses: frozenset[Var] | None = None

    @property
    def result(self) -> Var:
        (only,) = self.results
        return only

    @property
    def body(self) -> Region:
        """The region of a node that has exactly one."""
        (only,) = self.regions
        return only

    @property
    def uses(self) -> frozenset[Var]:
        """The outer values that the node needs: in operands, sizes, types and regions."""
        if self._uses is None:
            found = {operand for operand in self.operands if isinstance(operand, Var)}
            if self.sizes:
                found.update(variables_in(self.sizes))
            for result in self.results:
                if result.shape:
                    found.update(variables_in(result.shape))
            for region in self.regions:
                found |= region.uses
            # One result may be a size in the type of another, which is no use of an outer value.
            self._uses = frozenset(found.difference(self.results))
        return self._uses

    def replace(self, **changes: Any) -> Node:
        names = ("op", "operands", "results", "sizes", "regions", "location")
        return Node(**{name: getattr(self, name) for name in names} | changes)


class Region:
    """Parameters, nodes in order, and the values that the region yields."""

    __slots__ = ("_inside", "_uses", "effects", "nodes", "params", "results")

    def __init__(
        self, params: Sequence[Var], nodes: Sequence[Node], results: Sequence[Operand]
    ) -> None:
        self.params = tuple(params)
        self.nodes = tuple(nodes)
        self.results = tuple(results)
        self.effects = Effect.NONE
        for effects in {node.effects for node in nodes}:
            self.effects = _with_inner(self.effects, effects)
        self._uses: frozenset[Var] | None = None
        self._inside: list[Node] | None = None

    @property
    def uses(self) -> frozenset[Var]:
        """The region's free variables."""
        if self._uses is None:
            found = {result for result in self.results if isinstance(result, Var)}
            for param in self.params:
                if param.shape:
                    found.update(variables_in(param.shape))
            # Going backwards, each definition removes the uses that come after it.
            for node in reversed(self.nodes):
                found.difference_update(node.results)
                found |= node.uses
            self._uses = frozenset(found.difference(self.params))
        return self._uses

    @property
    def defines(self) -> set[Var]:
        """The parameters and the results of the region's own nodes."""
        return {*self.params, *(result for node in self.nodes for result in node.results)}

    def walk(self) -> Iterator[Node]:
        """Every node, nested ones included, in program order."""
        if self._inside is None:
            # Most passes begin with a walk, and most regions outlast many passes.
            found = []
            for node in self.nodes:
                found.append(node)
                for region in node.regions:
                    found.extend(region.walk())
            self._inside = found
        return iter(self._inside)


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes and all nested ones, in program order."""
    for node in nodes:
        yield node
        for region in node.regions:
            yield from region.walk()
