"""Writes each gate with those that Lightning has, on single wires, and keeps its unitary.

    gate<gate='CNOT', wires=2, controls=1> i64(0), i64(1), i64(2), bool(True)

becomes

    gate<gate='PauliX', wires=1, controls=2> i64(1), i64(2), i64(0), bool(True), bool(True)

A vector of wires whose length is known only at run time becomes a branch, with an arm for each
length that the device allows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from qiln import ir, ops
from qiln.exporters.mlir.legalize import bit_count
from qiln.ir import FLOAT64, TRUE, Builder, Const, Node, Operand, Size, Var
from qiln.ops import GATES, MAX_QUBITS, Parts, Term

_BY_STEPS = ("U1", "U2", "U3", "CH", "CCZ", "ECR")
"""Lightning lacks these."""
_CORES = {**{name: f"Pauli{name}" for name in "XYZ"}, "H": "Hadamard", "phase": "PhaseShift"}
_SWAPS = {"ISWAP": math.pi, "SISWAP": math.pi / 2}
"""Each is an `IsingXY` of this angle."""
_MAX_MATRIX_WIRES = 12

Emit = Callable[[], object]


class FoldingBuilder(Builder):
    """A builder that can evaluate those of its values that are constants."""

    def __init__(self) -> None:
        super().__init__()
        self.definitions: dict[Operand, Node] = {}
        self.known = cache(self._evaluated)

    def add(self, node: Node) -> tuple[Var, ...]:
        self.definitions.update(dict.fromkeys(node.results, node))
        return super().add(node)

    def keep(self, node: Node) -> None:
        self.definitions.update(dict.fromkeys(node.results, node))
        super().keep(node)

    def _evaluated(self, operand: Operand) -> Any:
        """The operand's value in NumPy, or None."""
        if isinstance(operand, Const):
            return operand.value
        node = self.definitions.get(operand)
        if node is None or node.effects or node.regions:
            return None
        if any(self.known(each) is None for each in node.uses):
            return None
        evaluation = ir.Evaluation()
        evaluation.values = {each: self.known(each) for each in node.uses}
        # An index may be out of range after a check that always fails.
        with np.errstate(all="ignore"), suppress(IndexError, ValueError, ir.VerifyError):
            return evaluation.run(ir.Region((), [node], [operand]), [])[0]
        return None

    def folded(self, operand: Operand) -> Operand:
        """A literal, if the value is known and its type says how large it is."""
        value = self.known(operand)
        fits = value is not None and np.shape(value) == operand.shape
        return ops.constant(self, np.asarray(value)) if fits else operand

    def refuse(self, message: str) -> NoReturn:
        raise ir.CompileError(f"cannot export to MLIR: {message}", self.location)


def number(value: int) -> Const:
    return Const(value, ir.INT64)


class Gates:
    """Emits gates on a device with `count` qubits."""

    def __init__(self, builder: FoldingBuilder, count: Operand) -> None:
        self.builder, self.count = builder, count
        self.zero = self.term(number(0))

    def term(self, operand: Operand) -> Term:
        return Term(self.builder, operand)

    def mask(self, wires: Sequence[Operand]) -> Term:
        total = self.zero
        for wire in wires:
            bits = total.like(1).left_shift(self.term(wire))
            total = total.bitwise_or(bits.reduce("bitwise_or", *range(len(wire.shape))))
        return total

    def when(self, condition: Term, if_true: Emit, if_false: Emit = list) -> None:
        """Emit gates that act only where the condition holds, and others for where it does not."""

        def arm(emit: Emit) -> list[Operand]:
            emit()
            return []

        known = self.builder.known(condition.operand)
        if known is None:
            arms = partial(arm, if_true), partial(arm, if_false)
            ops.branch(self.builder, condition.operand, *arms)
        else:
            arm(if_true if known else if_false)

    def on_each(self, mask: Term, emit: Callable[[Operand], object]) -> None:
        """Emit gates for each wire of a mask."""

        def step(k: Size) -> list[Operand]:
            wire = mask.size(k)
            self.when(mask.right_shift(wire).bitwise_and(1).equal(1), lambda: emit(wire.operand))
            return []

        known = self.builder.known(mask.operand)
        if known is None:
            ops.for_range(self.builder, ir.size_of(self.count), [], step)
            return
        for k in range(MAX_QUBITS):
            if known >> k & 1:
                emit(number(k))

    def put(self, name: str, parts: Parts, inverse: bool = False) -> None:
        """Emit a gate that Lightning has."""
        op = ops.Gate(name, len(parts.wires), len(parts.controls), inverse)
        values = [value if isinstance(value, Const) else TRUE for value in parts.values]
        operands = [*parts.params, *parts.wires, *parts.controls, *values]
        # Catalyst's adjoint of a loop loses control values that the loop computes, so a wire with
        # such a value is flipped instead.
        pairs = zip(parts.controls, parts.values, strict=True)
        varying = [(wire, value) for wire, value in pairs if not isinstance(value, Const)]
        for wire, value in varying:
            self.flip_unless(value, wire)
        self.builder.emit_several(op, operands, ())
        for wire, value in varying:
            self.flip_unless(value, wire)

    def flip_unless(self, value: Operand, wire: Operand) -> None:
        self.when(self.term(value).invert(), partial(self.plain, "PauliX", wire))

    def plain(self, name: str, *wires: Operand, inverse: bool = False) -> None:
        self.put(name, Parts((), wires, (), ()), inverse)

    @contextmanager
    def rotated(self, flips: Term, signs: Term) -> Iterator[None]:
        """Until the block ends, the basis is one in which each X and Y of a Pauli word is Z."""
        ys, hadamard = flips.bitwise_and(signs), partial(self.plain, "Hadamard")
        # The inverse of S takes Y to X, and a Hadamard gate takes X to Z.
        self.on_each(ys, partial(self.plain, "S", inverse=True))
        self.on_each(flips, hadamard)
        yield
        self.on_each(flips, hadamard)
        self.on_each(ys, partial(self.plain, "S"))

    @contextmanager
    def parity(self, mask: Term) -> Iterator[Operand]:
        """Gives the mask's lowest wire, which holds the parity of them all until the block ends."""
        lowest = mask.bitwise_and(-mask)
        target = bit_count(lowest - 1).operand
        self.on_each(mask - lowest, lambda wire: self.plain("CNOT", wire, target))
        yield target
        self.on_each(mask - lowest, lambda wire: self.plain("CNOT", wire, target))

    def gate(self, op: ops.Gate, parts: Parts, is_first: bool = False) -> None:
        """`is_first` says that all wires are still in |0>."""
        builder, wires = self.builder, parts.wires
        if op.gate == "Identity":
            return
        if op.gate == "GlobalPhase":
            parts = parts._replace(wires=())
        elif op.gate == "MultiRZ" and ops.run_time_length(wires):
            # As a mask, any number of wires is one operand.
            op = replace(op, gate="PauliRot")
            parts = parts._replace(wires=(number(0), self.mask(wires).operand))
        length = ops.run_time_length([operand for part in parts[1:] for operand in part])
        if length is None:
            self.on_single_wires(op, Parts(parts.params, *map(self.elements, parts[1:])), is_first)
            return
        limit = builder.known(self.count)
        if limit is None:
            builder.refuse(
                f"the gate {op.gate} has a run-time number of wires on a device with a run-time "
                "number of qubits. Fix one of the two"
            )

        def with_length(k: int) -> list[Operand]:
            sized = (
                [ops.cast(builder, o, (Size.of(k),)) if o.shape == (length,) else o for o in part]
                for part in parts[1:]
            )
            self.gate(op, Parts(parts.params, *sized), is_first)
            return []

        arms = (partial(with_length, k) for k in range(limit + 1))
        ops.branch(builder, ops.size(builder, length), *arms)

    def elements(self, operands: Sequence[Operand]) -> list[Operand]:
        return list(map(self.builder.folded, ops.unpacked(self.builder, operands)))

    def on_single_wires(self, op: ops.Gate, parts: Parts, is_first: bool) -> None:
        name, inverse = op.gate, op.inverse
        if name == "PauliRot" or (name == "MultiRZ" and not parts.wires):
            self.pauli_rotation(op, parts)
        elif op.has_matrix:
            self.matrix(op, parts, is_first)
        elif name == "GlobalPhase" and parts.controls:
            self.controlled_phase(parts, inverse)
        elif name == "SX":
            self.plain("Hadamard", *parts.wires)
            self.put("S", parts, inverse)
            self.plain("Hadamard", *parts.wires)
        elif name in _SWAPS:
            self.put("IsingXY", parts._replace(params=[Const(_SWAPS[name], FLOAT64)]), inverse)
        elif name in _BY_STEPS or (name in ops.CONTROLLED.values() and parts.controls):
            # Lightning takes no further controls on a gate that has some of its own.
            for step in GATES[name].steps[:: -1 if inverse else 1]:
                self.step(step, parts, inverse)
        else:
            self.put(name, parts, inverse)

    def controlled_phase(self, parts: Parts, inverse: bool) -> None:
        """Catalyst cannot compile a `gphase` that has several controls."""
        (wire, *controls), (value, *values) = parts.controls, parts.values
        self.flip_unless(value, wire)
        self.put("PhaseShift", Parts(parts.params, [wire], controls, values), not inverse)
        self.flip_unless(value, wire)

    def masks(self, op: ops.Gate, wires: Sequence[Operand]) -> list[Term]:
        """The flips and signs of a `PauliRot`."""
        if op.has_masks:
            return list(map(self.term, wires))
        pairs = list(zip(self.elements(wires), op.word or "", strict=False))
        return [self.mask([w for w, c in pairs if c in both]) for both in ops.gates.MASK_LETTERS]

    def step(self, step: ops.gates.Step, parts: Parts, inverse: bool) -> None:
        own, targets = parts.wires[: step.controls], parts.wires[step.controls :]
        angle = Const(step.scale, FLOAT64) if step.param is None else parts.params[step.param]
        name = "SWAP" if step.pattern == "01" else _CORES.get(step.core, step.core)
        op = ops.Gate(name, 0, inverse=inverse)
        if step.core == "pauli":
            op = replace(op, gate="PauliRot", word=step.pattern)
        inner = Parts(
            [angle] * len(GATES[op.gate].params),
            targets[: len(step.pattern or "")],
            [*parts.controls, *own],
            [*parts.values, *[TRUE] * len(own)],
        )
        self.on_single_wires(op, inner, False)

    def pauli_rotation(self, op: ops.Gate, parts: Parts) -> None:
        """Lightning's `PauliRot` takes no controls and no run-time word, so this uses `MultiRZ`."""
        flips, signs = self.masks(op, parts.wires)
        mask, inverse = flips.bitwise_or(signs), op.inverse

        def phase() -> None:
            half = (self.term(parts.params[0]) / 2).operand
            self.gate(ops.Gate("GlobalPhase", 0, inverse=inverse), parts._replace(params=[half]))

        def rotation() -> None:
            if self.builder.known(mask.operand) is not None:
                wires: list[Operand] = []
                self.on_each(mask, wires.append)
                self.put("MultiRZ", parts._replace(wires=wires), inverse)
                return
            with self.parity(mask) as target:
                self.put("RZ", parts._replace(wires=[target]), inverse)

        with self.rotated(flips, signs):
            self.when(mask.equal(0), phase, rotation)

    def matrix(self, op: ops.Gate, parts: Parts, is_first: bool) -> None:
        side, (row, column) = Size.of(1 << len(parts.wires)), ir.identity_index(2)
        data = self.term(parts.params[0]).cast((side,) * len(parts.params[0].shape))
        is_modified = parts.controls or op.inverse
        if op.gate == "StatePrep" and is_first and parts.wires and not is_modified:
            # Lightning's `StatePrep` also clears all the other wires, so it can only come first.
            self.put("StatePrep", parts._replace(params=[data.operand]))
            return
        if not parts.wires:
            # A matrix on no wires is one phase.
            entry = data.view([ir.ZERO] * len(data.shape), ())
            angle = -entry.imag.arctan2(entry.real)
            self.gate(replace(op, gate="GlobalPhase"), parts._replace(params=[angle.operand]))
            return
        if op.gate != "QubitUnitary":
            if len(parts.wires) > _MAX_MATRIX_WIRES:
                self.builder.refuse(
                    f"the gate {op.gate} needs a matrix on {len(parts.wires)} wires. Catalyst "
                    "takes a state as a vector only in a circuit's first gate, and a diagonal never"
                )
            # A state becomes the first column of a matrix, and a diagonal its diagonal.
            place = column if op.gate == "StatePrep" else row - column
            filled = data.size(place, (side, side)).equal(0)
            data = filled.where(data.view([row], (side, side)), 0)
        self.put("QubitUnitary", parts._replace(params=[data.operand]), op.inverse)
