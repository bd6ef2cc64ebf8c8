"""Gates and measurements in Catalyst's quantum dialect.

Each op takes its qubits out of the register and puts them back, so a run-time wire can never name a
qubit that is out, and loops and branches carry nothing but the register:

    %1 = quantum.extract %register[0] : !quantum.reg -> !quantum.bit
    %2 = quantum.custom "RX"(%angle) %1 : !quantum.bit
    %3 = quantum.insert %register[0], %2 : !quantum.reg, !quantum.bit
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln import ops
from qiln.exporters.mlir.array_ops import element
from qiln.exporters.mlir.scalar_ops import size_value
from qiln.exporters.mlir.syntax import Value, Writer, listed, quoted, type_text, types
from qiln.ir import BOOL, FLOAT64, Const, Node, Operand, Size, Type
from qiln.ops import FinalKind, finals

REGISTER, _QUBIT, _OBSERVABLE = "!quantum.reg", "!quantum.bit", "!quantum.obs"
_FINALS = FinalKind.expval, FinalKind.var, FinalKind.probs, FinalKind.sample, FinalKind.state
"""Those that the dialect has, each as an op of the same name."""

Wire = Value | int


class Register:
    """The qubits of one circuit. `value` is the register after the latest op."""

    def __init__(self, out: Writer, value: Value) -> None:
        self.out, self.value = out, value

    @staticmethod
    def allocate(out: Writer, count: Value) -> Register:
        return Register(out, out.let(f"quantum.alloc({count}) : {REGISTER}", REGISTER))

    def release(self) -> None:
        self.out.line(f"quantum.dealloc {self.value} : {REGISTER}")

    def touch(self) -> None:
        """Use the register, and change nothing."""
        self._put(0, self._take(0))

    def write(self, node: Node) -> Sequence[Value] | None:
        """The node's results. None, with nothing written, if the dialect has no form for it."""
        op = node.op
        if isinstance(op, ops.Gate):
            return self._gate(node, op)
        if isinstance(op, ops.Measure | ops.Collapse):
            return self._measure(node, op)
        return self._observe(node) if isinstance(op, ops.Observe) else None

    def _elements(self, operand: Operand) -> list[Value]:
        out = self.out
        if not operand.shape:
            return [out[operand]]
        places = range(operand.shape[0].constant or 0)
        return [element(out, out[operand], (Size.of(k),)) for k in places]

    def _wires(self, operands: Sequence[Operand]) -> list[Wire]:
        wires: list[Wire] = []
        for operand in operands:
            known = operand.value if isinstance(operand, Const) else self.out.arrays.get(operand)
            # The dialect has no negative literal, though one may follow a check that fails.
            if known is not None and (known >= 0).all():
                wires += known.ravel().tolist()
            else:
                wires += self._elements(operand)
        return wires

    def _take(self, wire: Wire) -> Value:
        text = f"quantum.extract {self.value}[{wire}] : {REGISTER} -> {_QUBIT}"
        return self.out.let(text, _QUBIT)

    def _put(self, wire: Wire, qubit: Value) -> None:
        text = f"quantum.insert {self.value}[{wire}], {qubit} : {REGISTER}, {_QUBIT}"
        self.value = self.out.let(text, REGISTER)

    def _gate(self, node: Node, op: ops.Gate) -> Sequence[Value] | None:
        out, parts = self.out, op.parts(node)
        is_modified = op.inverse or op.controls
        if op.has_masks or ops.run_time_length(node.operands[len(parts.params) :]):
            return None
        if op.gate == "DiagonalQubitUnitary" or (op.gate == "StatePrep" and is_modified):
            return None
        count = sum((w.shape[0].constant or 0) if w.shape else 1 for w in parts.wires)
        sizes = {size.constant for param in parts.params for size in param.shape}
        if not sizes <= {None, 1 << count} or not (count or op.gate == "GlobalPhase"):
            return None
        # The dialect needs a matrix's size in its type.
        params = [
            out.cast(out[p], type_text(Type(p.dtype, (Size.of(1 << count),) * len(p.shape))))
            for p in parts.params
        ]
        targets = self._wires(() if op.gate == "GlobalPhase" else parts.wires)
        controls = self._wires(parts.controls)
        bits = [bit for operand in parts.values for bit in self._elements(operand)]
        qubits, held = list(map(self._take, targets)), list(map(self._take, controls))
        name = {
            "GlobalPhase": "gphase",
            "MultiRZ": "multirz",
            "PauliRot": f"paulirot [{listed(map(quoted, op.word or ''))}]",
            "QubitUnitary": "unitary",
            "StatePrep": "set_state",
        }.get(op.gate, f"custom {quoted(op.gate)}")
        typed = f" : {types(params)}" if op.gate == "QubitUnitary" else ""
        text = f"quantum.{name}({listed(params)}{typed}) {listed(qubits)}".rstrip()
        text += " adj" if op.inverse else ""
        text += f" ctrls({listed(held)}) ctrlvals({listed(bits)})" if held else ""
        signature = types(qubits) + (f" ctrls {types(held)}" if held else "")
        if op.gate == "StatePrep":
            signature = f"({types([*params, *qubits])}) -> ({signature})"
        results = list(map(out.fresh, [*qubits, *held]))
        out.line(f"{text} : {signature.strip()}" if signature else text, results)
        for wire, qubit in zip([*targets, *controls], results, strict=True):
            self._put(wire, qubit)
        return []

    def _measure(self, node: Node, op: ops.Measure | ops.Collapse) -> Sequence[Value] | None:
        out, (place, *others), wanted = self.out, node.operands, ""
        if isinstance(op, ops.Collapse) and others:
            if not isinstance(others[0], Const) or others[0].value not in (0, 1):
                return None
            wanted = f" postselect {others[0].value}"
        (wire,) = self._wires([place])
        before, outcome, qubit = self._take(wire), out.fresh(BOOL), out.fresh(_QUBIT)
        out.line(f"quantum.measure {before}{wanted} : i1, {_QUBIT}", [outcome, qubit])
        self._put(wire, qubit)
        # The dialect has no reset, so an outcome of 1 is flipped back.
        if op.reset:
            start = self.value

            def flipped() -> list[Value]:
                self._gate(node.replace(operands=[place]), ops.Gate("PauliX", 1))
                return [self.value]

            joined = out.fresh(start)
            out.branch(outcome, [joined], flipped, lambda: [start])
            self.value = joined
        if isinstance(op, ops.Collapse):
            return [outcome]
        # The dialect's measurement takes no random number, and gives no probability.
        text = f'"qiln.probability"({outcome}, {out[others[0]]}) : (i1, f64) -> f64'
        return [outcome, out.let(text, FLOAT64)]

    def _observe(self, node: Node) -> Sequence[Value] | None:
        out, operands, (dtype, shape) = self.out, node.operands, node.result.type
        final = ops.final_of(node)
        kind, subject = final.kind, final.subject
        if isinstance(subject, finals.OfRegister) or kind is FinalKind.state:
            observable = self._observable(f"compbasis qreg {self.value}")
        elif ops.run_time_length(operands) or kind not in _FINALS:
            return None
        elif isinstance(subject, finals.OfWires):
            qubits = listed(map(self._take, self._wires(subject)))
            observable = self._observable(f"compbasis qubits {qubits}")
        elif not kind.is_moment:
            return None
        elif isinstance(subject, finals.OfMatrix):
            matrix = out[subject.matrix]
            qubits = listed(map(self._take, self._wires([subject.wires])))
            observable = self._observable(f"hermitian({matrix} : {matrix.type}) {qubits}")
        elif isinstance(subject, finals.OfPaulis) and all(
            len(out.arrays.get(m, ())) for m in subject[1:]
        ):
            observable = self._pauli_sum(*subject)
        else:
            return None
        extents = listed(size_value(out, size) for size in shape if size.constant is None)
        # Catalyst gives samples as floats.
        type = Type(FLOAT64 if kind.is_per_shot else dtype, shape)
        text = f"quantum.{kind} {observable}{f' shape {extents}' if extents else ''}"
        found = out.let(f"{text} : {type_text(type)}", type)
        if type.dtype != dtype:
            found = out.call("stablehlo.convert", [found], node.result.type)
        return [found]

    def _observable(self, text: str) -> Value:
        return self.out.let(f"quantum.{text} : {_OBSERVABLE}", _OBSERVABLE)

    def _pauli_sum(self, weights: Operand, flips: Operand, signs: Operand) -> Value:
        known, factors = self.out.arrays, self.out[weights]
        words = list(map(self._word, known[flips].tolist(), known[signs].tolist()))
        if weights in known and known[weights].tolist() == [1]:
            return words[0]
        return self._observable(f"hamiltonian({factors} : {factors.type}) {listed(words)}")

    def _word(self, flips: int, signs: int) -> Value:
        names = {wire: f"Pauli{letter}" for wire, letter in ops.letters_of(flips, signs).items()}
        first, *others = (
            self._observable(f"namedobs {self._take(wire)}[{name}]")
            for wire, name in (names or {0: "Identity"}).items()
        )
        return self._observable(f"tensor {listed([first, *others])}") if others else first
