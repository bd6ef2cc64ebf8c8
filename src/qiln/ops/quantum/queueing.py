"""Lowers a circuit to ordinary arrays, which pass through its loops and branches as carries.

A gate appends its rows and angles, so fusing gates can wait until their wires are known. A run of
gates is stored as one table. A measurement runs what has been queued, and queues its projector.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from qiln.ir import (
    COMPLEX128,
    FALSE,
    FLOAT64,
    INDEX,
    INT64,
    ONE,
    ZERO,
    Builder,
    Cloning,
    Const,
    Effect,
    Evaluator,
    Failure,
    Node,
    Operand,
    Region,
    Size,
    Type,
    Var,
    identity_index,
    product,
    require,
    size_of,
)
from qiln.ops.array import (
    UFUNCS,
    Growing,
    Term,
    cast,
    check,
    constant,
    convert,
    copy,
    define,
    flip,
    full,
    reshape,
    select,
    size,
    ufunc,
    view,
)
from qiln.ops.core import Branch, Call, Composite, Loop, Scoped, in_order, outer_calls
from qiln.ops.quantum import gates
from qiln.ops.quantum.gate_queue import CODES, INVERSE, LIST_SHIFT, ROW_WORDS, Queue
from qiln.ops.quantum.instructions import NOT_FIRST, OVERLAP, Gate, Measure, Modified, Request
from qiln.ops.quantum.row_counts import check_count, row_count
from qiln.ops.quantum.simulation import BASIS, Simulator, evolve, values

_FIRST_ROWS = 48
_TABLE_ROWS = 6
"""From this many rows on, a run of gates is copied from a table."""
_IMPOSSIBLE = 1e-24
"""A probability below this is only the rounding error of an amplitude that is zero."""
_ROW = Size.of(ROW_WORDS)
_NONE = Const(0, INT64)


@dataclass(frozen=True)
class Circuit(Scoped, Composite):
    """Gives the region's quantum ops a state of their own.

    It takes the number of amplitudes, and for export's sake the qubits and the shots or else 0.
    Without a `simulator` the ops do nothing, and measure 0. The other attributes are a `job`'s.
    """

    name = "circuit"
    contains = Effect.QUANTUM
    label: str
    simulator: Simulator | None
    wires: tuple[str, ...] = ()
    averages: bool = False
    passes: tuple[tuple[str, ...], ...] = ()

    def attributes(self) -> dict[str, Any]:
        return {k: v for k, v in super().attributes().items() if v or k in ("label", "simulator")}

    def verify(self, node: Node) -> None:
        super().verify(node)
        require([o.type for o in node.operands] == [INDEX] * 3, "it takes three numbers")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        builder = Builder()
        results = self.lower(builder, node)
        return cx.run(builder.block.region((), results), [])

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        body = Cloning().region(node.regions[0])
        _Queueing(builder, self.simulator, size_of(node.operands[0]), body).nodes(body)
        return body.results


def _number(value: int) -> Const:
    return Const(value, INT64)


class _Queueing:
    def __init__(
        self, builder: Builder, simulator: Simulator | None, length: Size, body: Region
    ) -> None:
        self.builder, self.simulator, self.length = builder, simulator, length
        self.pending: list[tuple[list[Operand], Operand]] = []
        self.functions: frozenset[int] = frozenset()
        """The labels of the recursive functions that carry the queue."""
        self.is_reserved = False
        """Whether there is room already for the rows that are being queued."""
        inside = [node.op for node in body.walk()]
        rows = [Type(INT64, (_ROW,)), Type(FLOAT64)]
        self.stores = {"rows": Growing.start(builder, rows, _number(_FIRST_ROWS))}
        self.loose: dict[str, Operand] = {}
        """After a measurement: the state, the wires used so far, and its projector's rows."""
        measures = any(isinstance(op, Measure) for op in inside)
        if measures or any(isinstance(op, Gate) and op.has_matrix for op in inside):
            self.stores["matrices"] = Growing.start(builder, [Type(COMPLEX128)])
            self.stores["lists"] = Growing.start(builder, [INDEX])
        if measures and simulator:
            state = evolve(builder, simulator, length, self.queue())
            self.loose = {"state": state, "used": _NONE, "head": _NONE}

    # Whole numbers, which stay literals where they can

    def apply(self, name: str, *operands: Operand) -> Operand:
        known = [operand.value for operand in operands if isinstance(operand, Const)]
        if len(known) == len(operands):
            return Const(UFUNCS[name].function(*known), operands[0].dtype)
        return ufunc(self.builder, name, *operands)

    def union(self, masks: Iterable[Operand]) -> Operand:
        whole = [self.merged(mask) for mask in masks if mask != _NONE]
        return reduce(partial(self.apply, "bitwise_or"), whole) if whole else _NONE

    def merged(self, masks: Operand) -> Operand:
        axes = range(len(masks.shape))
        return Term(self.builder, masks).reduce("bitwise_or", *axes).operand if axes else masks

    def mask(self, wires: Iterable[Operand], bits: Iterable[Operand] | None = None) -> Operand:
        wires = list(wires)
        ones = (
            [_number(1)] * len(wires)
            if bits is None
            else [convert(self.builder, b, INT64) for b in bits]
        )
        return self.union(self.apply("left_shift", *pair) for pair in zip(ones, wires, strict=True))

    def refuse(self, mask: Operand, failure: Failure) -> None:
        """Raise unless the mask is empty, and name its first wire."""
        wires = Term(self.builder, mask)
        first = wires.bitwise_and(-wires).astype(FLOAT64).nonzero().log2().astype(INT64)
        check(self.builder, wires.equal(0).operand, failure, [first.operand])

    # The stores

    def append(self, name: str, values: Operand) -> Operand:
        store, flat = self.stores[name], values
        if values.shape:
            flat = reshape(self.builder, values, (product(values.shape),))
        index = (size_of(store.used) + sum(identity_index(len(flat.shape)), ZERO),)
        grown = store.extended(self.builder, product(flat.shape))
        self.stores[name] = grown.written(self.builder, 0, index, flat)
        return store.used

    def extended(self, count: Size) -> Growing:
        store = self.stores["rows"]
        if self.is_reserved:
            return store._replace(used=size(self.builder, size_of(store.used) + count))
        return store.extended(self.builder, count)

    def flush(self) -> None:
        builder, pending, store = self.builder, self.pending, self.stores["rows"]
        if not pending:
            return
        start, self.pending = size_of(store.used), []
        store = self.extended(Size.of(len(pending)))
        tabled, (row, word) = len(pending) >= _TABLE_ROWS, identity_index(2)
        if tabled:
            table = np.array(
                [[getattr(o, "value", 0) for o in words] for words, _ in pending], INT64
            )
            angles = np.array([getattr(angle, "value", 0) for _, angle in pending], FLOAT64)
            store = store.written(builder, 0, (start + row, word), constant(builder, table))
            store = store.written(builder, 1, (start + row,), constant(builder, angles))
        for k, (words, angle) in enumerate(pending):
            places = [(0, (start + k, Size.of(j)), each) for j, each in enumerate(words)]
            for number, index, value in (*places, (1, (start + k,), angle)):
                if not (tabled and isinstance(value, Const)):
                    store = store.written(builder, number, index, value)
        self.stores["rows"] = store

    def rows(self, start: Size = ZERO) -> Term:
        store, (row, word) = self.stores["rows"], identity_index(2)
        shape = size_of(store.used) - start, _ROW
        return Term(self.builder, view(self.builder, store.arrays[0], (start + row, word), shape))

    def column(self, rows: Term, word: int) -> Term:
        return rows.view((*identity_index(1), Size.of(word)), rows.shape[:1])

    def wires_used(self, rows: Term) -> Operand:
        return self.union(self.column(rows, word).operand for word in (1, 3, 4))

    def history(self) -> Operand:
        """The wires that may not be in |0>. The projector at the queue's head leaves them so."""
        earlier = self.loose.get("used", _NONE)
        return self.union(
            [self.wires_used(self.rows(size_of(self.loose.get("head", _NONE)))), earlier]
        )

    def queue(self) -> list[Operand]:
        """The rows, angles, matrices and lists."""
        builder, found = self.builder, []
        for store in self.stores.values():
            for array in store.arrays:
                shape = size_of(store.used), *array.shape[1:]
                found.append(view(builder, array, identity_index(len(shape)), shape))
        nothing = [constant(builder, np.zeros(0, dtype)) for dtype in (COMPLEX128, INT64)]
        return found + nothing[len(found) - 2 :]

    def carried(self) -> list[Operand]:
        self.flush()
        return [*(v for store in self.stores.values() for v in store.values), *self.loose.values()]

    def renewed(self) -> list[Var]:
        pairs = {name: store.renewed() for name, store in self.stores.items()}
        loose = {name: Var(value.type, name) for name, value in self.loose.items()}
        self.stores = {name: store for name, (store, _) in pairs.items()}
        self.loose = dict(loose.items())
        return [*(var for _, variables in pairs.values() for var in variables), *loose.values()]

    # The nodes

    def nodes(self, region: Region) -> None:
        for node in region.nodes:
            self.builder.location, op = node.location, node.op
            if isinstance(op, Gate):
                self.gate(node, op)
            elif isinstance(op, Measure):
                self.measure(node, op)
            elif isinstance(op, Request):
                continue
            elif isinstance(op, Queue):
                self.finish(node)
            elif isinstance(op, Modified):
                self.modified(node, op)
            elif self.simulator and isinstance(op, Loop) and (count := self.planned(node)):
                self.counted(node, count)
            elif self.queues(node):
                self.control(node)
            else:
                self.builder.keep(node)

    def queues(self, node: Node) -> bool:
        return Effect.QUANTUM in node.effects or bool(
            self.functions and self.functions & outer_calls(node)
        )

    def planned(self, node: Node) -> Size | None:
        return row_count([node]) if Effect.QUANTUM in node.effects else None

    def counted(self, node: Node, count: Size) -> None:
        self.flush()
        builder, (body,), start = self.builder, node.regions, size_of(self.stores["rows"].used)
        if not self.is_reserved:
            check_count(builder, count)
        store, was_reserved = self.extended(count), self.is_reserved
        params, results = (tuple(Var(a.type, "saved") for a in store.arrays) for _ in range(2))
        with builder.inside() as block:
            used = size(builder, start + Size.of(body.params[0]) * (row_count(body.nodes) or ZERO))
            self.stores["rows"], self.is_reserved = Growing(used, store.capacity, params), True
            self.nodes(body)
            self.flush()
            yields = *body.results, *self.stores["rows"].arrays
            region = block.region([*body.params, *params], yields)
        self.stores["rows"], self.is_reserved = store._replace(arrays=results), was_reserved
        operands = *node.operands, *store.arrays
        builder.keep(
            node.replace(operands=operands, results=node.results + results, regions=[region])
        )

    def control(self, node: Node) -> None:
        builder, is_branch = self.builder, isinstance(node.op, Branch)
        operands, regions = self.carried(), []
        before, functions = (self.stores, self.loose), self.functions
        if isinstance(node.op, Call):
            self.functions |= {node.op.label}
        for region in node.regions:
            self.stores, self.loose = dict(before[0]), dict(before[1])
            with builder.inside() as block:
                params = [*region.params, *([] if is_branch else self.renewed())]
                self.nodes(region)
                regions.append(block.region(params, [*region.results, *self.carried()]))
        self.functions, operands = functions, [*node.operands, *([] if is_branch else operands)]
        builder.keep(
            in_order(node).replace(
                operands=operands, results=[*node.results, *self.renewed()], regions=regions
            )
        )

    def gate(self, node: Node, op: Gate) -> None:
        params, wires, controls, bits = op.parts(node)
        for step in gates.GATES[op.gate].steps if self.simulator else ():
            own, targets = wires[: step.controls], wires[step.controls :]
            held = [
                self.mask([*controls, *own]),
                self.union([self.mask(controls, bits), self.mask(own)]),
            ]
            angle: Operand = Const(step.scale, FLOAT64)
            if step.param is not None:
                angle = (
                    params[step.param]
                    if step.scale == 1
                    else self.apply("multiply", params[step.param], angle)
                )
            code, pattern = (
                _number(CODES[step.core]),
                op.word if step.pattern is None else step.pattern,
            )

            def having(
                letters: str, pattern: str = pattern or "", targets: Any = targets
            ) -> Operand:
                return self.mask(
                    w for w, letter in zip(targets, pattern, strict=False) if letter in letters
                )

            if op.has_matrix:
                words = self.matrix(step.core, params[0], targets, held)
            elif step.core != "pauli":
                words = [
                    code,
                    self.union([held[0], having("01")]),
                    self.union([held[1], having("1")]),
                    having("01"),
                    _NONE,
                ]
            elif pattern is not None:
                words = [code, *held, having("XY"), having("YZ")]
            else:
                words = [code, *held, *(wires if op.has_masks else [_NONE, self.mask(wires)])]
            words[0] = self.union([words[0], _number(INVERSE * op.inverse)])
            self.pending.append((words, angle))
        if op.inverse and self.simulator and (count := len(gates.GATES[op.gate].steps)) > 1:
            self.pending[-count:] = self.pending[-count:][::-1]

    def matrix(
        self, kind: str, matrix: Operand, wires: Sequence[Operand], held: Sequence[Operand]
    ) -> list[Operand]:
        mask = self.mask(wires)
        if kind == "prepare":
            self.flush()
            self.refuse(self.apply("bitwise_and", self.history(), mask), NOT_FIRST)
        place = self.append("lists", self.append("matrices", matrix))
        for wire in wires:
            self.append("lists", wire)
        code = size(self.builder, size_of(place) * 2**LIST_SHIFT + CODES[kind])
        return [code, *held, mask, _NONE]

    def modified(self, node: Node, op: Modified) -> None:
        builder, (body,), half = self.builder, node.regions, len(node.operands) // 2
        self.flush()
        start = size_of(self.stores["rows"].used)
        self.nodes(body)
        self.flush()
        for result, value in zip(node.results, body.results, strict=True):
            define(builder, result, value)
        builder.location = node.location
        rows, store, (row, word) = self.rows(start), self.stores["rows"], identity_index(2)
        changes: dict[int, Operand] = {0: _number(INVERSE)} if op.inverse else {}
        if half and self.simulator:
            controls, bits = node.operands[:half], node.operands[half:]
            changes |= {1: self.mask(controls), 2: self.mask(controls, bits)}
            self.refuse(self.apply("bitwise_and", self.wires_used(rows), changes[1]), OVERLAP)
        for number, change in changes.items():
            rows = rows.bitwise_xor(
                rows.size(word, rows.shape).equal(number).where(rows.of(change), 0)
            )
        changed = rows.operand
        if op.inverse:
            angles = view(builder, store.arrays[1], (start + row,), rows.shape[:1])
            store = store.written(
                builder, 1, (start + row,), copy(builder, flip(builder, angles, 0))
            )
            changed = flip(builder, changed, 0)
        self.stores["rows"] = store.written(builder, 0, (start + row, word), changed)

    def measure(self, node: Node, op: Measure) -> None:
        builder, (wire, number) = self.builder, node.operands
        if self.simulator is None:
            define(builder, node.results[0], FALSE)
            define(builder, node.results[1], Const(1, FLOAT64))
            return
        self.flush()
        state = evolve(builder, self.simulator, self.length, self.queue(), self.loose["state"])
        used, bit = self.history(), self.mask([wire])
        both = Term(
            builder, values(builder, BASIS, state, state, [full(builder, wire, (ONE,))], Size.of(2))
        )
        zero, one = (both.view([Size.of(k)], ()) for k in (0, 1))
        total = zero + one
        picks = (both.of(number) * total).less(one).bitwise_and(one.greater(total * _IMPOSSIBLE))
        outcome = picks.bitwise_or(zero.less_equal(total * _IMPOSSIBLE))
        weight = outcome.where(one, zero)
        define(builder, node.results[0], outcome.operand)
        define(builder, node.results[1], (weight / total).operand)
        used = self.apply("bitwise_and", used, self.apply("invert", bit)) if op.reset else used
        self.loose = {"state": state, "used": used, "head": _number(1)}
        self.stores = {name: store._replace(used=_NONE) for name, store in self.stores.items()}
        place = outcome.astype(INT64) * (1 if op.reset else 3)
        chosen = both.size(identity_index(1)[0], (Size.of(4),)).equal(place).operand
        scale = convert(builder, (1 / weight.sqrt()).operand, COMPLEX128)
        projector = select(builder, chosen, scale, Const(0, COMPLEX128))
        words = self.matrix("dense", projector, [wire], [_NONE, _NONE])
        self.pending.append((words, Const(0, FLOAT64)))

    def finish(self, node: Node) -> None:
        self.flush()
        queue = self.queue()
        lengths = [size(self.builder, queue[k].shape[0]) for k in (0, 2, 3)]
        for result, value in zip(
            node.results, [*lengths, *queue, self.loose.get("state")], strict=False
        ):
            assert value is not None
            define(self.builder, result, cast(self.builder, value, result.shape))
