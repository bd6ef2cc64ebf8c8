"""QIR 2, as LLVM text with opaque pointers, which `qirrunner` runs.

A late value is a register, and an array of them is that many registers. Loops keep their counters:

    for i in range(3):          loop1:
        RX(angles[i], i)          %v2 = phi i64 [0, %entry], [%v6, %loop1]
                                  %v3 = getelementptr double, ptr @c7, i64 %v2
                                  %v4 = load double, ptr %v3
                                  %v5 = inttoptr i64 %v2 to ptr
                                  call void @__quantum__qis__rx__body(double %v4, ptr %v5)
                                  ...
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from qiln import ir, ops
from qiln.exporters.core import (
    Action,
    Inexpressible,
    Raised,
    Readout,
    assembled,
    flattened,
    is_late,
    merged,
    refilled,
    require_shapes,
    same,
    scalars,
    summary,
)
from qiln.exporters.qir import qir_profiles as profiles
from qiln.exporters.qir.qir_arithmetic import Arithmetic, Register, Scaled, spelled, type_of, typed
from qiln.ir import BOOL, FLOAT64, INT64, CompileError, Failure, Node, Program, Shape, Size
from qiln.optimize.synthesis import Instruction

_GATES = {
    **{(name, 0): f"{name}__body" for name in ("x", "y", "z", "h", "s", "t", "rx", "ry", "rz")},
    ("sdg", 0): "s__adj",
    ("tdg", 0): "t__adj",
    ("swap", 0): "swap__body",
    ("x", 1): "cnot__body",
    ("z", 1): "cz__body",
    ("x", 2): "ccx__body",
}
"""By name and number of controls."""
_RECORDED = {"b": ("bool", BOOL), "f": ("double", FLOAT64)}
"""How a number is recorded, by its kind of dtype, unless it is an integer."""
_RESULT_ACCESS = {"mz__body(ptr, ptr": " writeonly", "read_result(ptr": " readonly"}


def export_qir(program: Program, values: Sequence[Any]) -> str:
    """The circuit that the program runs for these flat arguments, without its global phase.

    Qubit `w` is the device's wire number `w`. Each shot records up to three groups, in a tuple
    if there are several. In `final`, the result labelled `final[w]` is the final measurement of
    wire `w`. `mid` has the mid-circuit measurements in the order of the text, and one in a loop
    that is kept leaves only its last outcome. `value` has the numbers that the QNode computes from
    outcomes and returns. Comments give each of the function's results as a formula in these labels.

    A check that depends on an outcome or on a kept loop's counter calls `__quantum__rt__fail`.
    """
    try:
        text = (kept := _Qir(program, keeps_loops=True)).export(values)
    except Inexpressible as error:
        try:
            # What a kept loop gives is late, but may have to be known further on.
            return _Qir(program, keeps_loops=False).export(values)
        except CompileError:
            raise CompileError(error.args[0], error.location) from None
    if kept.profile != profiles.BASE and kept.has_loops:
        # Unrolling may also meet the error that the kept loop's check gives at run time.
        with suppress(Exception):
            other = (unrolled := _Short(program, keeps_loops=False)).export(values)
            rank = profiles.PROFILES.index
            is_narrower = rank(unrolled.profile) < rank(kept.profile)
            return other if is_narrower and unrolled.bits == kept.bits else text
    return text


class _Qir(Arithmetic):
    format = "QIR"
    progress = *Arithmetic.progress, "label"
    label = "entry"
    profile = profiles.CUSTOM
    has_loops = False

    def start(self, label: str) -> None:
        self.block.append(f"{label}:")
        self.label = label

    def perform(self, name: str, *arguments: str) -> None:
        self.block.append(f"  {self.calling('void', f'__quantum__{name}', *arguments)}")

    def pointer(self, number: Any) -> str:
        """A qubit or a result. QIR names either by its number, cast to a pointer."""
        if isinstance(number, Register):
            return f"ptr {self.assign(INT64, f'inttoptr {typed(number)} to ptr').name}"
        return f"ptr inttoptr (i64 {number} to ptr)" if number else "ptr null"

    def string(self, text: str) -> str:
        data = text.replace("\0", " ").encode(errors="replace") + b"\0"
        # An `@` is escaped too, since the text is later searched for the globals that it uses.
        escaped = "".join(
            chr(byte) if 32 <= byte < 127 and byte not in b'"\\@' else f"\\{byte:02X}"
            for byte in data
        )
        definition = f'[{len(data)} x i8] c"{escaped}"'
        return f"ptr {self.constant(definition)}"

    # Gates

    def is_native(self, name: str, controls: int) -> bool:
        return (name, controls) in _GATES or (name, controls) == ("gphase", 0)

    def write(self, instruction: Instruction) -> None:
        name, wires, angle, controls = instruction
        if name == "gphase":
            return  # QIR has no such gate, and without controls nothing can measure it.
        if isinstance(angle, Scaled):
            register, factor = angle.register, angle.factor
            angle = register if factor == 1 else self.ufunc("multiply", FLOAT64, register, factor)
        elif angle is not None:
            angle = np.float64(angle)
        arguments = [] if angle is None else [typed(angle)]
        arguments += map(self.pointer, (*controls, *wires))
        self.perform(f"qis__{_GATES[name, len(controls)]}", *arguments)

    def measure(self, wire: Any, reset: bool) -> Any:
        qubit, result = self.pointer(wire), self.pointer(self.bits)
        self.bits += 1
        self.perform("qis__mz__body", qubit, result)
        if reset:
            self.perform("qis__reset__body", qubit)
        return self.assign(BOOL, self.calling("i1", "__quantum__rt__read_result", result))

    # Control flow

    def stop(self, message: str) -> None:
        text = self.calling("ptr", "__quantum__rt__string_create", self.string(message))
        self.perform("rt__fail", f"ptr {self.assign(INT64, text).name}")
        self.block.append("  ret i64 1")

    def require(self, condition: Any, failure: Failure, values: Sequence[Any]) -> None:
        if not is_late(condition) and condition:
            return
        shown = [_Unshown() if is_late(value) else value.item() for value in values]
        if not is_late(condition):
            self.fail(failure, *shown)
        passed, failed = self.fresh("passed"), self.fresh("failed")
        self.block.append(f"  br {typed(condition)}, label %{passed}, label %{failed}")
        self.start(failed)
        self.stop(summary(failure.exception(shown, self.location)))
        self.start(passed)

    def diverge(self, selector: Any, arms: Sequence[Action]) -> list[Any]:
        labels, end = [self.fresh("arm") for _ in arms], self.fresh("join")
        if selector.dtype == BOOL:
            self.block.append(f"  br {typed(selector)}, label %{labels[0]}, label %{labels[1]}")
        else:
            cases = " ".join(f"i64 {k}, label %{label}" for k, label in enumerate(labels[:-1]))
            self.block.append(f"  switch {typed(selector)}, label %{labels[-1]} [{cases}]")
        results, sources, errors, before, after = [], [], [], self.used, frozenset[int]()
        for label, arm in zip(labels, arms, strict=True):
            self.used = before
            self.start(label)
            restore = self.snapshot()
            try:
                results.append(arm())
            except Raised as raised:
                # An arm that always raises becomes a call of `fail`, and does not reach the join.
                restore()
                errors.append(raised)
                self.stop(summary(raised.error))
                continue
            sources.append(self.label)
            after |= self.used
            self.block.append(f"  br label %{end}")
        if not results:
            raise errors[0]
        self.used = after
        self.start(end)
        return merged(results, lambda *parts: self.assign(parts[0].dtype, _phi(parts, sources)))

    def keep(self, node: Node, count: Any, carries: list[Any]) -> list[Any]:
        """The test follows the body, so the loop's results are what the body yields."""
        initial, varying, entry = flattened(carries), set[int](), self.label
        conditions = len(ops.boundary(node).controls)
        kind = profiles.OPEN_LOOP if conditions or is_late(count) else profiles.COUNTED_LOOP
        self.has_loops = True
        # A fixed point: write the body again until each carry that changes has a phi.
        while True:
            restore, used, head = self.snapshot(), self.used, self.fresh(kind)
            self.block.append(f"  br label %{head}")
            self.start(head)
            top, counter, current = len(self.block), Register(self.fresh("%i"), INT64), initial[:]
            for k in varying:
                current[k] = Register(self.fresh("%v"), initial[k].dtype)
            position = counter
            if self.reversing:
                last = self.ufunc("subtract", INT64, count, 1)
                position = self.ufunc("subtract", INT64, last, counter)
            results = self.walk(node.body, [position, *refilled(carries, current)])
            self.location, following = node.location, flattened(results)
            require_shapes(carries, results)
            # The condition is true in every iteration.
            places = range(conditions, len(initial))
            changed = {k for k in places if not same(current[k], following[k])}
            if changed and self.reversing:
                raise Inexpressible("the adjoint of a loop whose end depends on a measurement")
            if changed <= varying and self.used <= used:
                break
            varying, used = varying | changed, used | self.used
            restore()
            self.used = used
        done, end = self.ufunc("add", INT64, counter, 1), self.fresh("end")
        tests = [] if count is None else [self.ufunc("less", INT64, done, count)]
        going = self.folded("bitwise_and", BOOL, [*tests, *following[:conditions]])
        self.block.append(f"  br {typed(going)}, label %{head}, label %{end}")
        # The phis need the values at the body's end, so they are put in last.
        phis = [(counter, np.int64(0), done)]
        phis += [(current[k], initial[k], following[k]) for k in sorted(varying)]
        self.block[top:top] = [
            f"  {register.name} = {_phi(parts, [entry, self.label])}" for register, *parts in phis
        ]
        self.start(end)
        return results

    # Checks, and arrays with late indices

    def other(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        op = node.op
        if isinstance(op, ops.Check):
            self.require(operands[0], op.failure, [*operands[1:], *map(self.number, node.sizes)])
            return []
        if isinstance(op, ops.Checked):
            result, fits = self.checked(op.function, *operands)
            self.require(fits, op.failure, operands)
            return [result]
        if isinstance(op, ops.CheckIndex):
            (index,), length = operands, self.number(node.sizes[0])
            wrapped = self.ufunc("add", INT64, index, length)
            result = self.where(self.ufunc("less", INT64, index, 0), wrapped, index)
            known = getattr(result, "values", None)
            if not known or is_late(length) or min(known) < 0 or max(known) >= length:
                # One unsigned compare rejects negative and large indices.
                self.require(self.binary("icmp ult", result, length), op.failure, [index, length])
            return [result]
        shapes = [self.shape(var.shape) for var in node.results]
        if any(0 in shape for shape in (*map(np.shape, operands), *shapes)):
            raise Inexpressible(f"{op.name} of an empty array and a value from a measurement")
        if isinstance(op, ops.SizeOf):
            return [assembled(list(self.offsets(node.sizes, (1,), shapes[0])), shapes[0])]
        if isinstance(op, ops.View | ops.Gather):
            source, *indices = operands
            places = self.offsets(node.sizes, source.shape, shapes[0], indices)
            return [assembled([self.lookup(source.ravel(), k) for k in places], shapes[0])]
        if isinstance(op, ops.Update):
            (base, value), parts = operands, scalars(operands[0])
            places = self.offsets(node.sizes, base.shape, np.shape(value))
            # There is no memory, so a store at a late index is a select for every element.
            for place, new in zip(places, scalars(value), strict=True):
                self.spend(len(parts))
                hits = (self.ufunc("equal", INT64, place, k) for k in range(len(parts)))
                parts = [self.where(hit, new, old) for hit, old in zip(hits, parts, strict=True)]
            return [assembled(parts, base.shape)]
        # Any other op is lowered to simpler ones, which are walked in its place.
        builder = ir.Builder(node.location)
        results = op.lower(builder, node) if isinstance(op, ops.Composite) else None
        if results is None and isinstance(op, ops.MatMul):
            results = [op.as_sum(builder, *node.operands)]
        if results is None:
            raise Inexpressible(f"{op.name} of values that depend on a measurement")
        return self.walk(builder.block.region((), results))

    def offsets(
        self,
        index: Shape,
        array: tuple[int, ...],
        window: tuple[int, ...],
        gathered: Sequence[Any] = (),
    ) -> Iterator[Any]:
        """Where in the flattened array each element of the window is."""
        offset = ir.linear_offset(index, ir.dense_strides(tuple(map(Size.of, array))))
        for position in np.ndindex(window):
            numbers = [*map(np.int64, position), *(each[position] for each in gathered)]
            axes: dict[ir.Atom, Any] = {ir.axis(k): number for k, number in enumerate(numbers)}
            yield self.number(offset, axes)

    # The text

    def record(self, groups: dict[str, list[tuple[int, str, str]]]) -> None:
        """A shot has one output, and only a tuple may hold items of different types."""
        groups = {label: entries for label, entries in groups.items() if entries}
        if len(groups) != 1:
            self.perform("rt__tuple_record_output", f"i64 {len(groups)}", self.string("output"))
        for label, entries in groups.items():
            container = "array" if len({kind for _, kind, _ in entries}) == 1 else "tuple"
            count = f"i64 {len(entries)}"
            self.perform(f"rt__{container}_record_output", count, self.string(label))
            for k, kind, argument in entries:
                self.perform(f"rt__{kind}_record_output", argument, self.string(f"{label}[{k}]"))

    def text(self, readout: Readout) -> str:
        values: list[tuple[int, str, str]] = []

        def recorded(value: Any) -> str:
            if not is_late(value):
                return repr(value.item())
            kind, dtype = _RECORDED.get(value.dtype.kind, ("int", INT64))
            wide = value if value.dtype == dtype else self.converted(value, dtype)
            values.append((len(values), kind, typed(wide)))
            name = f"value[{len(values) - 1}]"
            return f"{name} % 2**64" if value.dtype == np.uint64 else name

        legend = readout.legend(recorded)
        finals = {wire: self.pointer(self.bits + k) for k, wire in enumerate(readout.wires)}
        measuring = len(self.block)
        for wire, result in finals.items():
            self.perform("qis__mz__body", self.pointer(wire), result)
        recording = len(self.block)
        mid = [(k, "result", self.pointer(k)) for k in range(self.bits)]
        final = [(wire, "result", result) for wire, result in finals.items()]
        self.record({"mid": mid, "final": final, "value": values})
        self.profile, flags = profiles.profile_of(self.block)
        if self.profile == profiles.BASE:
            # That profile asks for four blocks, each with its own kind of call.
            for place, label in ((recording, "output"), (measuring, "measurements"), (0, "body")):
                self.block[place:place] = [f"  br label %{label}", f"{label}:"]
        start = self.calling("void", "__quantum__rt__initialize", "ptr null")
        body = "\n".join(["entry:", f"  {start}", *self.block, "  ret i64 0"])
        # Attempts that were given up have left declarations that nothing uses.
        used = [self.declarations[name] for name in dict.fromkeys(re.findall(r"@[\w.]+", body))]
        attributes = {
            "output_labeling_schema": "labeled",
            "qir_profiles": self.profile,
            "required_num_qubits": self.qubits,
            "required_num_results": self.bits + len(finals),
        }
        pairs = " ".join(f'"{name}"="{value}"' for name, value in attributes.items())
        parts = [
            [f"; {line}" for line in (*self.heading(), *legend)],
            [line for line in used if line.startswith("@")],
            ["define i64 @main() #0 {", body, "}"],
            [_with_attributes(line) for line in used if line[0] != "@"],
            [f'attributes #0 = {{ "entry_point" {pairs} }}', 'attributes #1 = { "irreversible" }'],
            [f"!llvm.module.flags = !{{{', '.join(f'!{k}' for k in range(len(flags)))}}}"],
            [f"!{k} = !{{{flag}}}" for k, flag in enumerate(flags)],
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


class _Short(_Qir):
    """Unrolls a circuit in the hope of a narrower profile, and gives up on a long one."""

    max_gates = 2000


class _Unshown:
    """Stands in a message for a value that is late."""

    def __format__(self, _: str = "") -> str:
        return "?"

    __repr__ = __format__


def _with_attributes(declaration: str) -> str:
    for start, access in _RESULT_ACCESS.items():
        declaration = declaration.replace(start, start + access)
    return f"{declaration} #1" if re.search(r"__(mz|reset)__body", declaration) else declaration


def _phi(parts: Sequence[Any], sources: Sequence[str]) -> str:
    pairs = (f"[{spelled(part)}, %{source}]" for part, source in zip(parts, sources, strict=True))
    return f"phi {type_of(parts[0].dtype)} {', '.join(pairs)}"
