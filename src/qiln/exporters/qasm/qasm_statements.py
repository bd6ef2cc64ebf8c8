"""The part of OpenQASM 3 that Qiskit reads, as a tree of statements, and its text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qiln.optimize.synthesis import Instruction

SCRATCH = -1
"""The wire through which a value reaches a bit, since Qiskit reads no assignments."""

STANDARD = {
    **{(name, 0): name for name in "x y z h s sdg t tdg sx rx ry rz p swap gphase".split()},  # noqa: SIM905
    # `ch` is missing because Aer runs it only after transpiling.
    **{(name, 1): f"c{name}" for name in ("x", "y", "z", "rx", "ry", "rz", "p", "swap")},
    ("sxdg", 0): "inv @ sx",
    ("x", 2): "ccx",
}
"""By name and number of controls."""
ANY_CONTROLS = ("x", "p")

_ROUNDING = 1e-13


class Ramp(NamedTuple):
    """An angle that grows with the counter of the `for` directly around its gate."""

    start: float
    step: float


@dataclass(frozen=True)
class Reset:
    wire: int


@dataclass(frozen=True)
class Measure:
    wire: int
    bit: int
    reset: bool = False


@dataclass(frozen=True)
class Break:
    pass


@dataclass(frozen=True)
class If:
    bit: int
    one: list[Statement]
    zero: list[Statement]


@dataclass(frozen=True)
class For:
    count: int
    body: list[Statement]


@dataclass(frozen=True)
class While:
    """Goes on while the bit has the value. With `starts` it is a do-while loop."""

    bit: int
    value: bool
    body: list[Statement]
    starts: bool = False


Statement = Instruction | Reset | Measure | Break | If | For | While


def tested(block: Sequence[Statement]) -> Iterator[int]:
    """The bit of each condition, at any depth."""
    for each in block:
        if isinstance(each, If | While):
            yield each.bit
        if isinstance(each, If):
            yield from tested([*each.one, *each.zero])
        elif isinstance(each, For | While):
            yield from tested(each.body)


def repeated(count: int, body: list[Statement]) -> list[Statement]:
    """A `for` without a `break`. Its global phase moves out, since Aer would lose it inside."""
    phase, rest = 0.0, []
    for each in body:
        if isinstance(each, Instruction) and each.name == "gphase":
            start, step = each.angle if isinstance(each.angle, Ramp) else (each.angle, 0)
            phase += count * (start + step * (count - 1) / 2)
        else:
            rest.append(each)
    loop: list[Statement] = [For(count, rest)] if rest and count > 1 else rest
    return [*loop, Instruction("gphase", (), phase)] if phase else loop


def rolled(iterations: list[list[Statement]]) -> list[Statement]:
    """One `for` if the iterations differ only in angles that grow evenly, or else all of them."""
    if len(iterations) > 1 and len(set(map(len, iterations))) == 1:
        body = [_common(statements) for statements in zip(*iterations, strict=True)]
        if all(body):
            return repeated(len(iterations), list(filter(None, body)))
    return [statement for block in iterations for statement in block]


def _common(statements: Sequence[Statement]) -> Statement | None:
    """One statement for those at the same place in each iteration, if there is one."""
    if all(each == statements[0] for each in statements):
        return statements[0]
    gates = [each for each in statements if isinstance(each, Instruction)]
    # Any two angles lie on a line, so a ramp needs three.
    if len(gates) < max(len(statements), 3) or len({each._replace(angle=0) for each in gates}) > 1:
        return None
    angles = np.array([each.angle for each in gates])
    ramp = Ramp(float(angles[0]), float(angles[-1] - angles[0]) / (len(angles) - 1))
    fits = np.allclose(ramp.start + ramp.step * np.arange(len(angles)), angles, 1e-15, _ROUNDING)
    return gates[0]._replace(angle=ramp) if fits else None


class Printer:
    """Bits get their places in `mid` and `carried` in the order of the text.

    `reported` are the bits that results are computed from.
    """

    def __init__(self, block: Sequence[Statement], reported: Iterable[int]) -> None:
        self.reads = Counter([*tested(block), *reported])
        self.names: dict[int, str] = {}
        self.sizes = Counter[str]()
        self.lines = list(self.block(block, 0))

    def name(self, statement: Measure) -> str:
        if statement.bit not in self.names:
            register = "carried" if statement.wire == SCRATCH else "mid"
            self.names[statement.bit] = f"{register}[{self.sizes[register]}]"
            self.sizes[register] += 1
        return self.names[statement.bit]

    def test(self, bit: int, value: bool) -> str:
        return f"({'' if value else '!'}{self.names[bit]})"

    def nested(self, head: str, block: Sequence[Statement], depth: int) -> Iterator[str]:
        yield f"{head} {{"
        yield from (f"  {line}" for line in self.block(block, depth))
        yield "}"

    def block(self, block: Sequence[Statement], depth: int) -> Iterator[str]:
        """`depth` counts the `for` loops around it."""
        for k, each in enumerate(block):
            loop = self.retry(block[k - 1], each) if k else None
            yield from self.statement(loop or each, depth)

    def retry(self, before: Statement, statement: Statement) -> While | None:
        """In `while measure(0)`, both measurements can share a bit if nothing else reads it."""
        if not (isinstance(before, Measure) and isinstance(statement, If)):
            return None
        loop, *others = *statement.one, *statement.zero
        if others or not (isinstance(loop, While) and loop.starts):
            return None
        is_private = before.bit == statement.bit and self.reads[before.bit] == 1
        measured = (each.bit for each in loop.body if isinstance(each, Measure))
        if not is_private or loop.value != bool(statement.one) or loop.bit not in measured:
            return None
        self.names[loop.bit] = self.names[before.bit]
        return While(loop.bit, loop.value, loop.body)

    def statement(self, each: Statement, depth: int) -> Iterator[str]:
        match each:
            case Instruction():
                yield _gate(each, depth)
            case Measure(wire, _, reset):
                yield f"{self.name(each)} = measure {_qubit(wire)};"
                if reset:
                    yield f"reset {_qubit(wire)};"
            case Reset(wire):
                yield f"reset {_qubit(wire)};"
            case Break():
                yield "break;"
            case For(count, body):
                yield from self.nested(f"for int i{depth} in [0:{count - 1}]", body, depth + 1)
            case While(bit, value, body, starts):
                # OpenQASM has no do-while, so the first iteration is written before the loop.
                yield from self.block(body if starts else [], depth)
                yield from self.nested(f"while {self.test(bit, value)}", body, depth)
            case If(bit, one, zero):
                *lines, end = self.nested(f"if {self.test(bit, bool(one))}", one or zero, depth)
                yield from lines
                yield from self.nested("} else", zero, depth) if one and zero else [end]


def _qubit(wire: int) -> str:
    return "scratch" if wire == SCRATCH else f"q[{wire}]"


def _gate(gate: Instruction, depth: int) -> str:
    name, wires, angle, controls = gate
    text = STANDARD.get((name, len(controls))) or f"ctrl({len(controls)}) @ {name}"
    if isinstance(angle, Ramp):
        text += f"({angle.start!r} + {angle.step!r} * i{depth - 1})"
    elif angle is not None:
        text += f"({angle!r})"
    return f"{text} {', '.join(map(_qubit, (*controls, *wires)))}".rstrip() + ";"
