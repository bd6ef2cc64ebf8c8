"""Lowers a circuit to code that fills a queue of gates. No quantum op is left.

The queue's arrays pass through the circuit's loops and branches as carries. A gate appends its rows
and angles, so fusing gates can wait until run time, when their wires are known. In outline,

    gate<gate='RX', wires=1> %x, %wire

becomes

    %bit: i64 = left_shift i64(1), %wire
    %rows = update %rows[%used, 0], i64(9)        and likewise the row's other four words
    %angles = update %angles[%used], %x

A modifier changes the rows that its region has appended. A mid-circuit measurement runs what has
been queued, and starts a new queue with the projector on its outcome.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce

import numpy as np

from qiln import ir, ops
from qiln.ir import FLOAT64, INT64, Builder, Const, Node, Operand, Region, Size, Var, size_of
from qiln.ops import Gate, Growing, Term, gates
from qiln.simulators import gate_queue
from qiln.simulators.statevector import routines
from qiln.simulators.statevector.row_counts import check_count, row_count

_FIRST_ROWS = 48
_TABLE_ROWS = 6
"""From this many rows on, a run of gates is copied from a table."""
_IMPOSSIBLE = 1e-24
"""A probability below this is only the rounding error of an amplitude that is zero."""
_ROW, _WORD = ir.identity_index(2)
"""The axes of a view of the rows."""
_WIDTH = Size.of(gate_queue.ROW_WORDS)
_NONE = Const(0, INT64)
_CODE, _FIXED, _VALUE, _FLIP, _SIGNS = range(gate_queue.ROW_WORDS)


def _number(value: int) -> Const:
    return Const(value, INT64)


class Queueing:
    def __init__(
        self, builder: Builder, settings: routines.Settings, length: Size, body: Region
    ) -> None:
        self.builder, self.settings, self.length = builder, settings, length
        self.pending: list[tuple[list[Operand], Operand]] = []
        """The words and the angle of each row that has not been written yet."""
        self.functions: frozenset[int] = frozenset()
        """The labels of the recursive functions that carry the queue."""
        self.is_reserved = False
        """Whether there is room already for the rows that are being queued."""
        inside = [node.op for node in body.walk()]
        rows = [ir.Type(INT64, (_WIDTH,)), ir.Type(FLOAT64)]
        self.stores = {"rows": Growing.start(builder, rows, _number(_FIRST_ROWS))}
        self.loose: dict[str, Operand] = {}
        """The other carries, if the circuit measures: the `state` at the last measurement, the
        wires `used` before it, and the number of projector rows at the queue's `head`.
        """
        measures = any(isinstance(op, ops.Measure) for op in inside)
        if measures or any(isinstance(op, Gate) and op.has_matrix for op in inside):
            self.stores["matrices"] = Growing.start(builder, [ir.Type(ir.COMPLEX128)])
            self.stores["lists"] = Growing.start(builder, [ir.INDEX])
        if measures:
            state = settings.evolve(builder, length, self.queue(), None)
            self.loose = {"state": state, "used": _NONE, "head": _NONE}

    # Masks of wires, which stay literals where they can

    def apply(self, name: str, *operands: Operand) -> Operand:
        known = [operand.value for operand in operands if isinstance(operand, Const)]
        if len(known) == len(operands):
            return Const(ops.UFUNCS[name].function(*known), operands[0].dtype)
        return ops.ufunc(self.builder, name, *operands)

    def union(self, masks: Iterable[Operand]) -> Operand:
        """One mask from several, each of which may be a vector of masks."""
        whole = [
            ops.reduce(self.builder, "bitwise_or", mask, [0]) if mask.shape else mask
            for mask in masks
            if mask != _NONE
        ]
        return reduce(partial(self.apply, "bitwise_or"), whole) if whole else _NONE

    def mask(self, wires: Sequence[Operand], bits: Sequence[Operand] = ()) -> Operand:
        """The mask of the wires, or only of those whose bit is set."""
        ones = [ops.convert(self.builder, bit, INT64) for bit in bits] or [_number(1)] * len(wires)
        return self.union(self.apply("left_shift", *pair) for pair in zip(ones, wires, strict=True))

    def refuse(self, mask: Operand, failure: ir.Failure) -> None:
        """Raise unless the mask is empty, and name its first wire."""
        wires = Term(self.builder, mask)
        first = wires.bitwise_and(-wires).astype(FLOAT64).nonzero().log2().astype(INT64)
        ops.check(self.builder, wires.equal(0).operand, failure, [first.operand])

    # The stores

    def append(self, name: str, values: Operand) -> Operand:
        """Add the values to the matrices or the lists, and give their offset."""
        store, flat = self.stores[name], values
        if values.shape:
            flat = ops.reshape(self.builder, values, (ir.product(values.shape),))
        index = (size_of(store.used) + sum(ir.identity_index(len(flat.shape)), ir.ZERO),)
        grown = store.extended(self.builder, ir.product(flat.shape))
        self.stores[name] = grown.written(self.builder, 0, index, flat)
        return store.used

    def extended(self, count: Size) -> Growing:
        store = self.stores["rows"]
        if self.is_reserved:
            return store._replace(used=ops.size(self.builder, size_of(store.used) + count))
        return store.extended(self.builder, count)

    def flush(self) -> None:
        """Write the pending rows."""
        builder, pending, store = self.builder, self.pending, self.stores["rows"]
        if not pending:
            return
        start, self.pending = size_of(store.used), []
        store = self.extended(Size.of(len(pending)))
        tabled = len(pending) >= _TABLE_ROWS
        if tabled:
            # The table has the literals, and zeros where run-time values are written below.
            table = np.array([[getattr(o, "value", 0) for o in ws] for ws, _ in pending], INT64)
            angles = np.array([getattr(angle, "value", 0) for _, angle in pending], FLOAT64)
            store = store.written(builder, 0, (start + _ROW, _WORD), ops.constant(builder, table))
            store = store.written(builder, 1, (start + _ROW,), ops.constant(builder, angles))
        for k, (words, angle) in enumerate(pending):
            places = [(0, (start + k, Size.of(j)), each) for j, each in enumerate(words)]
            for number, index, value in (*places, (1, (start + k,), angle)):
                if not (tabled and isinstance(value, Const)):
                    store = store.written(builder, number, index, value)
        self.stores["rows"] = store

    def rows(self, start: Size = ir.ZERO) -> Term:
        store = self.stores["rows"]
        shape = size_of(store.used) - start, _WIDTH
        return Term(self.builder, store.arrays[0]).view((start + _ROW, _WORD), shape)

    def wires_used(self, rows: Term) -> Operand:
        words = _FIXED, _FLIP, _SIGNS
        return self.union(rows.view((_ROW, Size.of(k)), rows.shape[:1]).operand for k in words)

    def history(self) -> Operand:
        """The wires that may not be in |0>. The projector at the queue's head does not count."""
        rows = self.rows(size_of(self.loose.get("head", _NONE)))
        return self.union([self.wires_used(rows), self.loose.get("used", _NONE)])

    def queue(self) -> list[Operand]:
        """The rows, angles, matrices and lists."""
        builder, found = self.builder, []
        for store in self.stores.values():
            for array in store.arrays:
                shape = size_of(store.used), *array.shape[1:]
                found.append(ops.view(builder, array, ir.identity_index(len(shape)), shape))
        nothing = [ops.constant(builder, np.zeros(0, dtype)) for dtype in (ir.COMPLEX128, INT64)]
        return found if "matrices" in self.stores else found + nothing

    def carried(self) -> list[Operand]:
        self.flush()
        return [*(v for store in self.stores.values() for v in store.values), *self.loose.values()]

    def renewed(self) -> list[Var]:
        """Hold the carries in new variables, for a region's parameters or a node's results."""
        pairs = {name: store.renewed() for name, store in self.stores.items()}
        loose = {name: Var(value.type, name) for name, value in self.loose.items()}
        self.stores = {name: store for name, (store, _) in pairs.items()}
        self.loose = dict(loose.items())
        return [*(var for _, variables in pairs.values() for var in variables), *loose.values()]

    # The nodes

    def nodes(self, region: Region) -> None:
        for node in region.nodes:
            self.builder.location = node.location
            match op := node.op:
                case Gate():
                    self.gate(node, op)
                case ops.Measure():
                    self.measure(node, op)
                case ops.Queue():
                    self.finish(node)
                case ops.Modified():
                    self.modified(node, op)
                case ops.Request():
                    continue
                case _ if not self.queues(node):
                    self.builder.keep(node)
                case ops.Loop() if count := row_count([node]):
                    self.counted(node, count)
                case _:
                    self.control(node)

    def queues(self, node: Node) -> bool:
        calls = self.functions and self.functions & ops.outer_calls(node)
        return ir.Effect.QUANTUM in node.effects or bool(calls)

    def counted(self, node: Node, count: Size) -> None:
        """A loop whose rows are counted before it starts. It carries only the two arrays."""
        self.flush()
        builder, body, start = self.builder, node.body, size_of(self.stores["rows"].used)
        if not self.is_reserved:
            check_count(builder, count)
        store, was_reserved = self.extended(count), self.is_reserved
        params, results = (tuple(Var(a.type, "saved") for a in store.arrays) for _ in range(2))
        with builder.inside() as block:
            counter = Size.of(ops.boundary(node).counter)
            used = ops.size(builder, start + counter * (row_count(body.nodes) or ir.ZERO))
            self.stores["rows"], self.is_reserved = Growing(used, store.capacity, params), True
            self.nodes(body)
            self.flush()
            yields = *body.results, *self.stores["rows"].arrays
            region = block.region([*body.params, *params], yields)
        self.stores["rows"], self.is_reserved = store._replace(arrays=results), was_reserved
        operands, results = (*node.operands, *store.arrays), (*node.results, *results)
        builder.keep(node.replace(operands=operands, results=results, regions=[region]))

    def control(self, node: Node) -> None:
        """Any other loop, branch or call. A branch's arms read the carries from outside."""
        builder, is_branch = self.builder, isinstance(node.op, ops.Branch)
        carried, regions = self.carried(), []
        stores, loose, functions = self.stores, self.loose, self.functions
        if isinstance(node.op, ops.Call):
            self.functions |= {node.op.label}
        for region in node.regions:
            self.stores, self.loose = dict(stores), dict(loose)
            with builder.inside() as block:
                params = [*region.params, *([] if is_branch else self.renewed())]
                self.nodes(region)
                regions.append(block.region(params, [*region.results, *self.carried()]))
        operands = [*node.operands, *([] if is_branch else carried)]
        results, self.functions = [*node.results, *self.renewed()], functions
        builder.keep(
            ops.in_order(node).replace(operands=operands, results=results, regions=regions)
        )

    def gate(self, node: Node, op: Gate) -> None:
        rows = [self.row(op, step, op.parts(node)) for step in ops.GATES[op.gate].steps]
        self.pending += rows[::-1] if op.inverse else rows

    def row(self, op: Gate, step: gates.Step, parts: ops.Parts) -> tuple[list[Operand], Operand]:
        """The words and the angle for one step of a gate."""
        params, wires, controls, bits = parts
        own, targets = wires[: step.controls], wires[step.controls :]
        fixed = self.mask([*controls, *own])
        value = self.union([self.mask(controls, bits), self.mask(own)])
        angle: Operand = Const(step.scale, FLOAT64)
        if step.param is not None:
            param = params[step.param]
            angle = param if step.scale == 1 else self.apply("multiply", param, angle)
        code: Operand = _number(gate_queue.CODES[step.core])
        pattern = op.word if step.pattern is None else step.pattern

        def having(letters: str) -> Operand:
            pairs = zip(targets, pattern or "", strict=False)
            return self.mask([wire for wire, letter in pairs if letter in letters])

        if op.has_matrix:
            code, *masks = self.matrix(step.core, params[0], targets)
        elif step.core != "pauli":
            fixed, value = self.union([fixed, having("01")]), self.union([value, having("1")])
            masks = [having("01"), _NONE]
        elif pattern is not None:
            masks = list(map(having, gates.MASK_LETTERS))
        else:
            # Without a word, the op has the masks themselves, or else Z on each wire.
            masks = list(wires) if op.has_masks else [_NONE, self.mask(wires)]
        code = self.union([code, _number(gate_queue.INVERSE if op.inverse else 0)])
        return [code, fixed, value, *masks], angle

    def matrix(self, kind: str, matrix: Operand, wires: Sequence[Operand]) -> list[Operand]:
        """Store a matrix and its list. Gives its row's code, flip and signs."""
        mask = self.mask(wires)
        if kind == "prepare":
            self.flush()
            self.refuse(self.apply("bitwise_and", self.history(), mask), ops.NOT_FIRST)
        place = self.append("lists", self.append("matrices", matrix))
        for wire in wires:
            self.append("lists", wire)
        code = size_of(place) * 2**gate_queue.LIST_SHIFT + gate_queue.CODES[kind]
        return [ops.size(self.builder, code), mask, _NONE]

    def modified(self, node: Node, op: ops.Modified) -> None:
        builder, (controls, bits) = self.builder, op.controls(node.operands)
        self.flush()
        start = size_of(self.stores["rows"].used)
        self.nodes(node.body)
        self.flush()
        op.define_results(builder, node)
        builder.location = node.location
        rows, store = self.rows(start), self.stores["rows"]
        # Each change is an exclusive or on one word of every row.
        changes: dict[int, Operand] = {_CODE: _number(gate_queue.INVERSE)} if op.inverse else {}
        if controls:
            changes |= {_FIXED: self.mask(controls), _VALUE: self.mask(controls, bits)}
            overlap = self.apply("bitwise_and", self.wires_used(rows), changes[_FIXED])
            self.refuse(overlap, ops.OVERLAP)
        for number, change in changes.items():
            in_column = rows.size(_WORD, rows.shape).equal(number)
            rows = rows.bitwise_xor(in_column.where(rows.of(change), 0))
        changed = rows.operand
        if op.inverse:
            angles = ops.view(builder, store.arrays[1], (start + _ROW,), rows.shape[:1])
            backwards = ops.copy(builder, ops.flip(builder, angles, 0))
            store = store.written(builder, 1, (start + _ROW,), backwards)
            changed = ops.flip(builder, changed, 0)
        self.stores["rows"] = store.written(builder, 0, (start + _ROW, _WORD), changed)

    def measure(self, node: Node, op: ops.Measure) -> None:
        builder, (wire, number) = self.builder, node.operands
        self.flush()
        state = self.settings.evolve(builder, self.length, self.queue(), self.loose["state"])
        used, bit = self.history(), self.mask([wire])
        wires = [ops.full(builder, wire, (ir.ONE,))]
        found = routines.values(builder, routines.BASIS, state, state, wires, Size.of(2))
        both = Term(builder, found)
        zero, one = (both.view([Size.of(k)], ()) for k in (0, 1))
        total = zero + one
        # An impossible outcome is never chosen, whatever the random number is.
        picks = (both.of(number) * total).less(one).bitwise_and(one.greater(total * _IMPOSSIBLE))
        outcome = picks.bitwise_or(zero.less_equal(total * _IMPOSSIBLE))
        weight = outcome.where(one, zero)
        ops.define(builder, node.results[0], outcome.operand)
        ops.define(builder, node.results[1], (weight / total).operand)
        used = self.apply("bitwise_and", used, self.apply("invert", bit)) if op.reset else used
        self.loose = {"state": state, "used": used, "head": _number(1)}
        self.stores = {name: store._replace(used=_NONE) for name, store in self.stores.items()}
        # The projector is a 2x2 matrix with one entry, which also normalises the state. For an
        # outcome of 1 that is entry 3, which is |1><1|, or with a reset entry 1, which is |0><1|.
        place = outcome.astype(INT64) * (1 if op.reset else 3)
        chosen = both.size(_ROW, (Size.of(4),)).equal(place).operand
        scale = ops.convert(builder, (1 / weight.sqrt()).operand, ir.COMPLEX128)
        projector = ops.select(builder, chosen, scale, Const(0, ir.COMPLEX128))
        code, *masks = self.matrix("dense", projector, [wire])
        self.pending.append(([code, _NONE, _NONE, *masks], Const(0, FLOAT64)))

    def finish(self, node: Node) -> None:
        self.flush()
        queue = self.queue()
        lengths = [ops.size(self.builder, queue[k].shape[0]) for k in (0, 2, 3)]
        values = [*lengths, *queue, self.loose.get("state")]
        for result, value in zip(node.results, values, strict=False):
            assert value is not None
            ops.define(self.builder, result, ops.cast(self.builder, value, result.shape))
