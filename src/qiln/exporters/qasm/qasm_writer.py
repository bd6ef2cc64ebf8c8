"""OpenQASM 3, in the part of it that Qiskit reads and Aer runs without transpiling.

That part has no variables, and a condition is one bit. So a late value is a tree of choices
between known values, and whatever uses one is written once for each case:

    a, b = measure(0), measure(1)         if (mid[0]) {
    if a ^ b:                               if (!mid[1]) { rx(0.75) q[2]; }
        RX(0.5 + a / 4, 2)                } else {
                                            if (mid[1]) { rx(0.5) q[2]; }
                                          }
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.exporters.core import (
    Action,
    Exporter,
    Inexpressible,
    Late,
    Raised,
    Readout,
    flattened,
    is_late,
    merged,
    refilled,
    require_shapes,
    same,
    scalars,
    summary,
)
from qiln.exporters.qasm import qasm_statements as statements
from qiln.exporters.qasm.qasm_statements import SCRATCH, Break, For, If, Measure, Reset, While
from qiln.ir import CompileError, DType, Node, Program
from qiln.optimize.synthesis import Instruction

MAX_CARRIED_VALUES = 32
"""How many values a variable may take, if a `while` on outcomes carries it in bits."""

_NO_VARIABLES = (
    f"a variable takes more than {MAX_CARRIED_VALUES} values in a loop that a measurement ends, "
    "and Qiskit reads no arithmetic. Give the loop a limit, or export to QIR"
)


def export_qasm(program: Program, values: Sequence[Any]) -> str:
    """The circuit that the program runs for these flat arguments.

    `q[w]` is the device's wire number `w`, and `final[w]` its final measurement, if it has one.
    Qiskit prints a register with its last bit first. `mid` has the mid-circuit measurements in the
    order of the text, and one in a loop that is kept leaves only its last outcome. Comments give
    each of the function's results as a formula in these bits.

    A `while` whose condition needs several bits, or that passes a value to its next iteration,
    keeps those in the register `carried`, which it writes by measuring one more qubit, `scratch`.
    """
    try:
        return _Qasm(program).export(values)
    except Inexpressible as error:
        raise CompileError(error.args[0], error.location) from None


@dataclass(frozen=True, eq=False)
class _Choice(Late):
    """A node of a decision tree: one of two scalars, by a measured bit.

    It lies below the choices of the branches in which that bit is measured.
    """

    bit: int
    one: Any
    zero: Any

    def __eq__(self, other: Any) -> bool:
        return self.bit == other.bit and same(self.one, other.one) and same(self.zero, other.zero)


_UNKNOWN = Late()
"""A kept loop's counter, or a carry that no bits hold. Only a use of it is an error."""


def _nodes(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, _Choice):
        yield from _nodes(value.one)
        yield from _nodes(value.zero)


def _bits(values: Sequence[Any]) -> set[int]:
    return {each.bit for value in values for each in _nodes(value) if isinstance(each, _Choice)}


def _is_unknown(value: Any) -> bool:
    return any(each is _UNKNOWN for part in scalars(value) for each in _nodes(part))


def _decoded(bits: Sequence[int], options: Sequence[Any]) -> Any:
    """The option whose number the bits spell, lowest first."""
    if len(options) == 1:
        return options[0]
    return _Choice(bits[0], _decoded(bits[1:], options[1::2]), _decoded(bits[1:], options[::2]))


class _Qasm(Exporter):
    format = "OpenQASM 3"
    computes = False

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.path: dict[int, bool] = {}
        """The bits that the `if`s around the current block have tested."""
        nodes = list(self.program.body.walk())
        regions = [self.program.body, *(region for node in nodes for region in node.regions)]
        self.needed = {result for region in regions for result in region.results}
        self.needed.update(var for node in nodes for var in node.uses)

    def is_native(self, name: str, controls: int) -> bool:
        return (name, controls) in statements.STANDARD or name in statements.ANY_CONTROLS

    def write(self, instruction: Instruction) -> None:
        self.block.append(instruction)

    def new_bits(self, count: int) -> range:
        self.bits += count
        return range(self.bits - count, self.bits)

    def measure(self, wire: Any, reset: bool) -> Any:
        (bit,) = self.new_bits(1)
        self.block.append(Measure(int(wire), bit, reset))
        return _Choice(bit, np.True_, np.False_)

    def joined(self, iterations: list[list[Any]]) -> list[Any]:
        return statements.rolled(iterations)

    # Cases

    def resolved(self, value: Any) -> Any:
        while isinstance(value, _Choice) and value.bit in self.path:
            value = value.one if self.path[value.bit] else value.zero
        return value

    def split(self, parts: Sequence[Any], action: Action) -> list[Any]:
        """Like `given`, but for scalars, and the action may get `_UNKNOWN`."""
        parts = list(map(self.resolved, parts))
        bit = next((part.bit for part in parts if isinstance(part, _Choice)), None)
        if bit is None:
            return action(*parts)
        self.spend(1)
        blocks, results, before, after = [], [], self.used, frozenset[int]()
        for outcome in (True, False):
            self.used = before
            with self.setting(path=self.path | {bit: outcome}, block=[]):
                try:
                    results.append(list(map(self.resolved, self.split(parts, action))))
                except Raised as raised:
                    problem = f"only some outcomes raise {summary(raised.error)}"
                    raise Inexpressible(problem) from None
                blocks.append(self.block)
            after |= self.used
        self.used = after
        # If both outcomes write the same statements, no `if` is needed.
        self.block += blocks[0] if blocks[0] == blocks[1] else [If(bit, *blocks)]
        return merged(results, partial(_Choice, bit))

    def given(self, values: Sequence[Any], action: Action) -> list[Any]:
        late = [value for value in values if is_late(value)]

        def known(*parts: Any) -> list[Any]:
            if any(part is _UNKNOWN for part in parts):
                raise Inexpressible(_NO_VARIABLES)
            found = iter(refilled(late, parts))
            return action(*(next(found) if is_late(value) else value for value in values))

        return self.split(flattened(late), known) if late else action(*values)

    def mapped(self, function: Callable[..., Any], *parts: Any) -> Any:
        return self.split(parts, lambda *known: [function(*known)])[0]

    def scalar(self, op: ops.Elementwise, dtype: DType, operands: Sequence[Any]) -> Any:
        def leaf(*known: Any) -> Any:
            return _UNKNOWN if any(map(is_late, known)) else self.apply(op, dtype, *known)

        return self.mapped(leaf, *operands)

    def diverge(self, selector: Any, arms: Sequence[Action]) -> list[Any]:
        return self.given([selector], lambda known: self.fork(known, arms))

    def other(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        if node.op == ops.Checked("add") and any(map(_is_unknown, operands)):
            # Counting tries must not stop a loop from being kept. Nothing can use this sum.
            return [_UNKNOWN]
        late = self.late_inputs(node)
        is_read = isinstance(node.op, ops.View) and len(late) > 1 and node.operands[0] in late
        is_write = isinstance(node.op, ops.Update) and not set(late) <= set(node.operands)
        # A late index needs cases, but the elements that it moves do not.
        moved = [var for var in late if var.shape and (is_read or is_write)]
        split = [var for var in late if var not in moved]

        def evaluate(*known: Any) -> list[Any]:
            values = ChainMap(dict(zip(split, known, strict=True)), self.values)
            with self.setting(values=values):
                return self.computed(node, moved) if moved else self.evaluated(node)

        return self.given(self.read(split), evaluate)

    # Loops

    def keep(self, node: Node, count: Any, carries: list[Any]) -> list[Any]:
        restore = self.snapshot()
        try:
            return self.carrying(node, count, carries, 0)
        except Inexpressible:
            if count is not None:
                raise  # Unrolling it needs no further qubit.
        restore()
        return self.carrying(node, count, carries, MAX_CARRIED_VALUES)

    def carrying(self, node: Node, count: Any, carries: list[Any], most: int) -> list[Any]:
        """Keep a loop, in which a scalar that changes is unknown if it has over `most` values.

        The bits of the last iteration outlast the loop, so its results are what the body yields.
        """
        has_condition = bool(ops.boundary(node).controls)
        initial = [self.mapped(lambda known: known, part) for part in flattened(carries)]
        options: dict[int, list[Any]] = {}
        """The values of each scalar that changes, or none if they are too many."""
        # A fixed point: write the body again until no carry takes a new value, and no new wire is
        # used.
        while True:
            restore, used, current, held = self.snapshot(), self.used, list(initial), {}
            for k, values in options.items():
                held[k] = self.new_bits(max(len(values) - 1, 0).bit_length())
                current[k] = _decoded(held[k], values) if values else _UNKNOWN
            with self.setting(block=[]):
                results = self.walk(node.body, [_UNKNOWN, *refilled(carries, current)])
                body, self.location = self.block, node.location
            require_shapes(carries, results)
            going = self.given(results[:1], lambda v: [v])[0] if has_condition else np.True_
            # What the last iteration yields never enters another.
            following = [
                self.mapped(lambda goes, new, old: new if goes else old, going, *pair)
                for pair in zip(flattened(results), initial, strict=True)
            ]
            wider = {
                k: _widened(options.get(k), pair, most)
                for k, pair in enumerate(zip(initial, following, strict=True))
                if k in options or not same(*pair)
            }
            sizes = [{k: len(values) for k, values in each.items()} for each in (options, wider)]
            if sizes[0] == sizes[1] and self.used <= used:
                break
            options, used = wider, used | self.used
            restore()
            self.used = used
        pairs = zip(node.results, results, strict=True)
        if any(var in self.needed and _is_unknown(value) for var, value in pairs):
            raise Inexpressible(_NO_VARIABLES)
        if count is not None:
            self.counted(int(count), body, going)
            return results
        # Only the carries whose bits something reads have to be stored.
        read = _bits(flattened(results)).union(statements.tested(body))
        stored = [k for k, bits in held.items() if read.intersection(bits)]
        self.repeat(body, going, [(held[k], options[k], initial[k], following[k]) for k in stored])
        return results

    def counted(self, count: int, body: list[Any], going: Any) -> None:
        def leave() -> list[Any]:
            self.block.append(Break())
            return []

        if not is_late(going):
            self.block += statements.repeated(count if going else 1, body)
            return
        with self.setting(block=body):
            self.fork(going, [list, leave])
        self.block.append(For(count, body))

    def repeat(self, body: list[Any], going: Any, stored: Sequence[tuple[Any, ...]]) -> None:
        """A `while`. Each stored scalar has bits, possible values, a first value and a next one."""
        if not is_late(going) and not going and not stored:
            self.block += body
            return
        # A condition that is one measured bit needs no scratch qubit.
        is_bit = is_late(going) and not is_late(going.one) and not is_late(going.zero)
        if is_bit and not stored:
            self.block.append(While(going.bit, bool(going.one), body, starts=True))
            return
        # The next values wait in bits of their own, so that the last iteration's stay readable.
        (flag,), truth = self.new_bits(1), [np.False_, np.True_]
        waiting = [self.new_bits(len(bits)) for bits, *_ in stored]
        self.store([flag], truth, np.True_)
        for spare, (_, options, first, _) in zip(waiting, stored, strict=True):
            self.store(spare, options, first)
        with self.setting(block=[]):
            for spare, (bits, *_) in zip(waiting, stored, strict=True):
                for source, target in zip(spare, bits, strict=True):
                    self.store([target], truth, _decoded([source], truth))
            self.block += body
            for spare, (_, options, _, following) in zip(waiting, stored, strict=True):
                self.store(spare, options, following)
            self.store([flag], truth, going)
            loop = While(flag, True, self.block)
        self.block.append(loop)

    def store(self, bits: Sequence[int], options: Sequence[Any], value: Any) -> None:
        """Make the bits spell the value's number among the options."""

        def flip(place: int, known: Any) -> list[Any]:
            number = next(k for k, option in enumerate(options) if same(option, known))
            if number >> place & 1:
                self.block.append(Instruction("x", (SCRATCH,)))
            return []

        for place, bit in enumerate(bits):
            self.block.append(Reset(SCRATCH))
            self.given([value], partial(flip, place))
            self.block.append(Measure(SCRATCH, bit))

    # The text

    def text(self, readout: Readout) -> str:
        printer = statements.Printer(self.block, _bits(flattened(readout.values)))

        def spelled(value: Any) -> str:
            if value is _UNKNOWN:
                raise Inexpressible(_NO_VARIABLES)
            if not isinstance(value, _Choice):
                return repr(value.item())
            one, zero, bit = spelled(value.one), spelled(value.zero), printer.names[value.bit]
            is_bit = (one, zero) in (("1", "0"), ("True", "False"))
            return bit if is_bit else f"({one} if {bit} else {zero})"

        sizes = printer.sizes
        sizes["final"] = self.qubits if readout.wires else 0
        lines = [
            "OPENQASM 3.0;",
            'include "stdgates.inc";',
            *(f"// {line}" for line in (*self.heading(), *readout.legend(spelled))),
            f"qubit[{self.qubits}] q;",
            *(["qubit scratch;"] if sizes["carried"] else []),
            *(f"bit[{sizes[name]}] {name};" for name in ("carried", "mid", "final") if sizes[name]),
            "reset q;",  # The language leaves a new qubit's state undefined.
            *printer.lines,
            *(f"final[{wire}] = measure q[{wire}];" for wire in readout.wires),
        ]
        return "\n".join(lines) + "\n"


def _widened(options: list[Any] | None, values: Sequence[Any], most: int) -> list[Any]:
    """The options and every leaf of the values, or an empty list if they are over `most`."""
    leaves = [each for value in values for each in _nodes(value) if not isinstance(each, _Choice)]
    if options == [] or any(map(is_late, leaves)):
        return []
    found = list({leaf.tobytes(): leaf for leaf in (*(options or ()), *leaves)}.values())
    return found if len(found) <= most else []
