"""MLIR's syntax: types, literals, names and blocks.

A scalar is a plain MLIR scalar and an array is a tensor. All integers are signless, as `arith`
needs them, so a value keeps its NumPy dtype beside its type and the ops carry the sign.
"""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from qiln.ir import INT64, OBJECT, Const, DType, Operand, Type, Var

_LISTED = 256
"""A literal array with more elements is written as its bytes."""


class Value(NamedTuple):
    name: str
    type: str
    dtype: DType = INT64

    def __str__(self) -> str:
        return self.name


class Tensor(Type):
    """A type that is a tensor even if its rank is 0."""


Kind = Type | DType | Value | str
"""What a new value is: an IR type, a scalar's dtype, a value like it, or any other type's text."""
Body = Callable[..., Sequence[Value]]
"""Writes the ops of a region, and gives what the region yields."""


def type_text(kind: Kind) -> str:
    if isinstance(kind, str):
        return kind
    if isinstance(kind, Value):
        return kind.type
    if isinstance(kind, Type):
        if not kind.shape and not isinstance(kind, Tensor):
            return type_text(kind.dtype)
        # A size can be negative only after a check that always fails.
        axes = ("?" if size.constant is None else max(size.constant, 0) for size in kind.shape)
        return f"tensor<{''.join(f'{axis}x' for axis in axes)}{type_text(kind.dtype)}>"
    if kind == OBJECT:
        return "!qiln.object"
    bits = 8 * kind.itemsize
    return {"b": "i1", "f": f"f{bits}", "c": f"complex<f{bits // 2}>"}.get(kind.kind, f"i{bits}")


def quoted(text: str) -> str:
    data = text.encode("utf-8", "backslashreplace")
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data)
    return f'"{"".join(plain)}"'


def identifier(text: str) -> str:
    """The text with only the characters that a C name may have, and no digit in front."""
    return re.sub(r"^(?=\d)|\W", "_", text, flags=re.ASCII)


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def types(values: Iterable[Value]) -> str:
    return listed(value.type for value in values)


def declared(values: Iterable[Value]) -> str:
    return listed(f"{value}: {value.type}" for value in values)


def _literal(value: Any) -> str:
    kind, width = value.dtype.kind, value.dtype.itemsize
    if kind == "b":
        return str(bool(value)).lower()
    if kind == "c":
        return f"({_literal(value.real)}, {_literal(value.imag)})"
    if kind != "f":
        return str(value.view(f"i{width}"))  # Integers are signless.
    if not np.isfinite(value):
        return f"0x{int(value.view(f'u{width}')):X}"
    # MLIR reads a float only if it has a point.
    digits, letter, exponent = repr(float(value)).partition("e")
    return f"{digits}{'' if '.' in digits else '.0'}{letter}{exponent}"


def dense(data: np.ndarray) -> str:
    def nested(part: Any) -> str:
        return f"[{listed(map(nested, part))}]" if part.ndim else _literal(part)

    if data.dtype.kind != "b" and (data.size > _LISTED or not np.isfinite(data).all()):
        raw = data.astype(data.dtype.newbyteorder("<")).tobytes()
        return f'dense<"0x{raw.hex().upper()}">'
    return f"dense<{nested(data) if data.size else ''}>"


class Writer:
    """The text of one function. `symbols` has the module's other functions, by name."""

    def __init__(self, exporting: bool, symbols: dict[str, list[str]]) -> None:
        self.exporting, self.symbols = exporting, symbols
        self.lines: list[str] = []
        self.values: dict[Var, Value] = {}
        self.arrays: dict[Operand, np.ndarray] = {}
        """The data of the arrays that are literals."""
        self._constants: ChainMap[str, Value] = ChainMap()
        """The constants and casts in scope, by their text, so that each is written once."""
        self._count = 0

    def fresh(self, kind: Kind, name: str = "") -> Value:
        self._count += 1
        text = f"%{identifier(name)}.{self._count}" if name else f"%{self._count}"
        dtype: Any = INT64 if isinstance(kind, str) else getattr(kind, "dtype", kind)
        return Value(text, type_text(kind), dtype)

    def line(self, text: str, results: Sequence[Value] = ()) -> None:
        indent = "  " * len(self._constants.maps)  # There is a map for each open region.
        self.lines.append(indent + (f"{listed(results)} = " if results else "") + text)

    def let(self, text: str, kind: Kind) -> Value:
        result = self.fresh(kind)
        self.line(text, [result])
        return result

    @contextmanager
    def indented(self, end: str = "}") -> Iterator[None]:
        self._constants = self._constants.new_child()
        yield
        self._constants = self._constants.parents
        self.line(end)

    def finish(self, op: str, values: Sequence[Value]) -> None:
        self.line(f"{op} {listed(values)} : {types(values)}" if values else op)

    def call(self, op: str, operands: Sequence[Value], kind: Kind, attributes: str = "") -> Value:
        """An op in the form that most of stablehlo's have."""
        signature = f"({types(operands)}) -> {type_text(kind)}"
        return self.let(f"{op} {listed(operands)}{attributes} : {signature}", kind)

    def _constant(self, text: str, kind: Kind) -> Value:
        if text not in self._constants:
            self._constants[text] = self.let(text, kind)
        return self._constants[text]

    def number(self, number: Any, dtype: DType = INT64) -> Value:
        value, type = dtype.type(number), type_text(dtype)
        if dtype.kind == "c":
            parts = (f"{_literal(p)} : {type_text(p.dtype)}" for p in (value.real, value.imag))
            return self._constant(f"complex.constant [{listed(parts)}] : {type}", dtype)
        suffix = "" if dtype.kind == "b" else f" : {type}"
        # Signed and unsigned integers share their constants.
        made = self._constant(f"arith.constant {_literal(value)}{suffix}", dtype)
        return made._replace(dtype=dtype)

    def index(self, value: Value | int) -> Value:
        if isinstance(value, int):
            return self._constant(f"arith.constant {value} : index", "index")
        return self._constant(f"arith.index_cast {value} : i64 to index", "index")

    def integer(self, index: Value) -> Value:
        result = self.let(f"arith.index_cast {index} : index to i64", INT64)
        # Casting the result back to an index then needs no op.
        self._constants[f"arith.index_cast {result} : i64 to index"] = index
        return result

    def __getitem__(self, operand: Operand) -> Value:
        if isinstance(operand, Const):
            return self.number(operand.value, operand.dtype)
        return self.values[operand]

    def read(self, operands: Iterable[Operand]) -> list[Value]:
        return [self[operand] for operand in operands]

    def cast(self, value: Value, type: str) -> Value:
        """A tensor under a type that knows more of its sizes, or fewer."""
        if value.type == type:
            return value
        # Two sizes that are known to differ meet only after a check that always fails.
        pairs = zip(*(re.findall(r"(\d+|\?)x", text) for text in (value.type, type)), strict=True)
        if any(old != new and "?" not in (old, new) for old, new in pairs):
            value = self.cast(value, re.sub(r"\d+x", "?x", type))
        return self.let(f"tensor.cast {value} : {value.type} to {type}", value._replace(type=type))

    def fitted(self, values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        return [self.cast(value, other.type) for value, other in zip(values, like, strict=True)]

    def branch(self, test: Value, results: Sequence[Value], *arms: Body) -> None:
        self.line(f"scf.if {test}{f' -> ({types(results)})' if results else ''} {{", results)
        for arm, end in zip(arms, ("} else {", "}"), strict=True):
            with self.indented(end):
                self.finish("scf.yield", self.fitted(arm(), results))

    def switch(self, case: Value, results: Sequence[Value], *arms: Body) -> None:
        """The last arm is the default."""
        arrow = f" -> {types(results)}" if results else ""
        self.line(f"scf.index_switch {self.index(case)}{arrow}", results)
        for k, arm in enumerate(arms):
            self.line(f"case {k} {{" if k < len(arms) - 1 else "default {")
            with self.indented():
                self.finish("scf.yield", self.fitted(arm(), results))

    def counted(self, stop: Value, initial: Sequence[Value], body: Body) -> list[Value]:
        """An `scf.for`. The body gets the counter as an i64, and then the carries."""
        bounds = f"{self.index(0)} to {self.index(stop)} step {self.index(1)}"
        counter, carries = self.fresh("index", "i"), list(map(self.fresh, initial))
        results = list(map(self.fresh, initial))
        pairs = listed(f"{carry} = {value}" for carry, value in zip(carries, initial, strict=True))
        state = f" iter_args({pairs}) -> ({types(carries)})" if carries else ""
        self.line(f"scf.for {counter} = {bounds}{state} {{", results)
        with self.indented():
            self.finish("scf.yield", self.fitted(body(self.integer(counter), *carries), carries))
        return results

    def repeated(
        self, initial: Sequence[Value], test: Callable[..., Value], body: Body
    ) -> list[Value]:
        """An `scf.while`. Both functions get the carries."""
        before, after, results = (list(map(self.fresh, initial)) for _ in range(3))
        pairs = listed(f"{carry} = {value}" for carry, value in zip(before, initial, strict=True))
        self.line(f"scf.while ({pairs}) : ({types(before)}) -> ({types(before)}) {{", results)
        with self.indented("} do {"):
            self.finish(f"scf.condition({test(*before)})", before)
        self.line(f"^bb0({declared(after)}):")
        with self.indented():
            self.finish("scf.yield", self.fitted(body(*after), after))
        return results
