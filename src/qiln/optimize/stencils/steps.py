"""Follows the arrays through one step of a time loop, and notes which rows each statement touches.

A *storage* is the memory of a carried array, or of a temporary that the step makes. Each use must
be of a storage's latest value, so that bufferization never copies one. Storages have the numbers of
their carries, and the temporaries come after those.

A *statement* is a kernel, a loop nest, or the load or store of one element.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from qiln import analysis, ir, ops
from qiln.ir import Atom, Node, Operand, Size, Var


class Unfit(Exception):
    """The loop cannot be tiled in time."""


def require(condition: object) -> None:
    if not condition:
        raise Unfit


class Access(NamedTuple):
    storage: int
    row: Size
    writes: bool


_Latest = dict[int, Var]
"""The value that each storage has at one point of the step."""


class Step:
    """Making one raises `Unfit` unless the step only updates its storages in place."""

    def __init__(self, loop: Node) -> None:
        self.edge = edge = ops.boundary(loop)
        require(not any(map(ir.is_object, edge.params)))
        self.values: dict[Operand, tuple[int, Var]] = {}
        """For each value of a storage: the storage, and the value from before any casts."""
        self.temporaries: dict[Var, int] = {}
        self.accesses: dict[Node, dict[Access, None]] = defaultdict(dict)
        """The statements, in order."""
        self.latest = _Latest()
        for k, param in enumerate(edge.params):
            if param.shape:
                self.assign(self.latest, k, param)
        for node in loop.body.nodes:
            self.follow(node, self.latest, None)
            for array in _made(node):
                self.temporaries[array] = len(edge.params) + len(self.temporaries)
                self.assign(self.latest, self.temporaries[array], array)
                if isinstance(node.op, ops.Kernel):
                    row = Size.of(node.body.params[0])
                    self.accesses[node][Access(self.temporaries[array], row, True)] = None

        axes = [(size, k, a) for k, p in enumerate(edge.params) for a, size in enumerate(p.shape)]
        self.lengths = {s.atom: (k, a) for s, k, a in reversed(axes) if s.atom in edge.params}
        """The carries that are the length of an axis, with the storage and the axis."""
        require(all(s.atom in self.lengths or s.leaves.isdisjoint(edge.params) for s, *_ in axes))
        self.sources = self._sources()
        """For each storage and each scalar that only changes places: whose value it gets next."""
        self.turns = [{k: k for k in self.sources}]
        """The same after 0, 1, 2, ... steps, until all are back in their places."""
        while (turn := {k: self.sources[j] for k, j in self.turns[-1].items()}) != self.turns[0]:
            self.turns.append(turn)
            require(len(self.turns) <= 6)
        others = (k for k, param in enumerate(edge.params) if param not in self.lengths)
        self.evolving = [k for k in others if k not in self.sources]
        """The remaining scalar carries."""

    def lengths_at(self, turn: dict[int, int]) -> dict[Atom, Size]:
        """The value of each of the `lengths`, when the storages have taken this turn."""
        inputs = self.edge.inputs
        return {var: inputs[turn[k]].shape[axis] for var, (k, axis) in self.lengths.items() if var}

    def _sources(self) -> dict[int, int]:
        params, (yields,) = self.edge.params, self.edge.yields
        arrays = {k: self.storage(yields[k], self.latest) for k, p in enumerate(params) if p.shape}
        sources = {k: storage for k, storage in arrays.items() if storage is not None}
        places = {storage: k for k, storage in sources.items()}
        require(len(places) == len(arrays))
        for temporary in self.temporaries.values():
            # One that becomes a carry gets the memory of the carry that it pushes out.
            last = temporary
            while last in places:
                last = places[last]
            require(last == temporary or not self.lengths)
            sources[temporary] = last
        scalars: dict[Operand, int] = {
            p: k for k, p in enumerate(params) if not p.shape and p not in self.lengths
        }
        copied = {k: scalars[y] for k in scalars.values() if (y := yields[k]) in scalars}
        while len(cycles := {k: j for k, j in copied.items() if j in copied}) < len(copied):
            copied = cycles
        return sources | (copied if len(set(copied.values())) == len(copied) else {})

    def assign(self, latest: _Latest, storage: int, value: Var) -> None:
        latest[storage], self.values[value] = value, (storage, value)

    def storage(self, value: Operand, latest: _Latest) -> int | None:
        """Whose latest value this is. None if it belongs to no storage."""
        if value not in self.values:
            return None
        storage, original = self.values[value]
        require(latest[storage] is original)
        return storage

    def storages(self, values: Iterable[Operand], latest: _Latest) -> list[int | None]:
        return [self.storage(value, latest) for value in values]

    def follow(self, node: Node, latest: _Latest, statement: Node | None) -> None:
        if self.values.keys().isdisjoint(node.uses):
            return
        if isinstance(op := node.op, ops.Branch):
            return self.branch(node, latest, statement)
        statement = statement or node
        if isinstance(op, ops.Loop):
            return self.loop(node, latest, statement)
        if isinstance(op, ops.Kernel):
            return self.kernel(node, op, latest, statement)
        storage = self.storage(node.operands[0], latest) if node.operands else None
        if storage is None or not isinstance(op, ops.View | ops.Update):
            raise Unfit
        if isinstance(op, ops.Cast):
            self.values[node.result] = self.values[node.operands[0]]
            return None
        writes = isinstance(op, ops.Update)
        require(not (node.operands[1] if writes else node.result).shape)
        self.accesses[statement][Access(storage, node.sizes[0], writes)] = None
        if writes:
            self.assign(latest, storage, node.result)
        return None

    def kernel(self, node: Node, op: ops.Kernel, latest: _Latest, statement: Node) -> None:
        for load in node.body.nodes:
            self.follow(load, latest, statement)
        for output in op.each_output(node):
            storage = self.storage(output.target, latest) if output.target else None
            if output.target and storage is not None:
                same = [v for v in node.uses if v in self.values and self.values[v][0] == storage]
                require(len(same) == 1 and analysis.updates_in_place(node, output.target))
                (row,) = ir.compose(output.index[:1], map(Size.of, node.body.params))
                self.accesses[statement][Access(storage, row, True)] = None
                self.assign(latest, storage, output.result)
            else:
                # Inside a loop nest, a kernel may also make what only one iteration uses.
                require(statement is not node or output.kind == ops.NEW)

    def loop(self, node: Node, latest: _Latest, statement: Node) -> None:
        edge = ops.boundary(node)
        carried, inner = self.storages(edge.inputs, latest), dict(latest)
        self.rename(inner, carried, edge.params)
        for each in node.body.nodes:
            self.follow(each, inner, statement)
        require(self.storages(edge.yields[0], inner) == carried)
        require(all(inner[k] is latest[k] for k in latest if k not in carried))
        self.rename(latest, carried, node.results)

    def branch(self, node: Node, latest: _Latest, statement: Node | None) -> None:
        yielded = []
        for arm in node.regions:
            inner = dict(latest)
            for each in arm.nodes:
                require(statement or not _made(each))
                self.follow(each, inner, statement)
            yielded.append(self.storages(arm.results, inner))
            require(yielded[-1] == yielded[0])
            require(all(inner[k] is latest[k] for k in latest if k not in yielded[0]))
        self.rename(latest, yielded[0], node.results)

    def rename(self, latest: _Latest, storages: list[int | None], values: Sequence[Var]) -> None:
        """Values that cross the edge of a region become the latest ones of their storages."""
        pairs = [pair for pair in zip(storages, values, strict=True) if pair[0] is not None]
        require(len(dict(pairs)) == len(pairs))
        for storage, value in pairs:
            assert storage is not None
            self.assign(latest, storage, value)


def _made(node: Node) -> list[Var]:
    """The new arrays among a node's results."""
    if isinstance(node.op, ops.Kernel):
        return [o.result for o in node.op.each_output(node) if o.kind == ops.NEW]
    return [node.result] if isinstance(node.op, ops.Empty) and node.result.shape else []
