"""LLVM instructions for the scalar ops, with NumPy's meaning.

A ufunc that is no one instruction is written by its formula in `exporters/core/formulas.py`.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qiln import ops
from qiln.exporters.core import Exporter, Inexpressible, Late, formulas, is_late, op_rows
from qiln.ir import BOOL, INT64, DType, Program

_INSTRUCTIONS = {
    **op_rows("", "biu", "bitwise_and=and bitwise_or=or bitwise_xor=xor"),
    **op_rows("", "b", "add=or multiply=and"),
    **op_rows("", "iu", "add subtract=sub multiply=mul"),
    **op_rows("", "f", "add=fadd subtract=fsub multiply=fmul divide=fdiv fmod=frem"),
}
_UNGUARDED = {
    **op_rows("", "i", "floor_divide=sdiv fmod=srem left_shift=shl right_shift=ashr"),
    **op_rows("", "u", "floor_divide=udiv fmod=urem left_shift=shl right_shift=lshr"),
}
"""These have NumPy's meaning only inside a formula."""
_INTRINSICS = {
    **op_rows("llvm.", "f", "absolute=fabs power=pow floor ceil trunc rint copysign"),
    **op_rows("llvm.", "f", "sqrt exp exp2 log log2 log10 sinh cosh tanh"),
    **op_rows("llvm.", "f", "sin cos tan arcsin=asin arccos=acos arctan=atan arctan2=atan2"),
}
_EXACT = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_FEW = 32


@dataclass(frozen=True)
class Register(Late):
    name: str
    dtype: DType
    values: frozenset[int] | None = field(default=None, compare=False)
    """Every value that an int64 can take, if they are few, as for a sum of outcomes.

    Such a number needs no overflow check, table or conversion, none of which QIR's profiles allow.
    """

    def __mul__(self, factor: float) -> Scaled:
        return Scaled(self, factor)


@dataclass(frozen=True)
class Scaled:
    """An angle while a gate is being decomposed. The product is computed where it is used."""

    register: Register
    factor: float

    def __mul__(self, factor: float) -> Scaled:
        return Scaled(self.register, self.factor * factor)


def _possible_values(value: Any) -> frozenset[int] | None:
    if value.dtype != INT64:
        return None
    return value.values if isinstance(value, Register) else frozenset({int(value)})


def _possible_results(function: Any, left: Any, right: Any) -> frozenset[int] | None:
    """Every value that a function of two int64s can give, if they are few and none overflows."""
    found = frozenset(
        function(a, b) for a in _possible_values(left) or () for b in _possible_values(right) or ()
    )
    return found if 0 < len(found) <= _FEW and max(abs(int(k)) for k in found) < 2**63 else None


def type_of(dtype: DType) -> str:
    if dtype.kind == "c":
        raise Inexpressible("a complex number depends on a measurement")
    if dtype.kind == "f":
        return "double" if dtype.itemsize == 8 else "float"
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def spelled(value: Any) -> str:
    if isinstance(value, Register):
        return value.name
    if value.dtype.kind != "f":
        return str(value.item()).lower()
    text = repr(float(value))
    # LLVM reads a decimal number only if it has a point.
    return text if "." in text else f"0x{struct.pack('>d', value).hex().upper()}"


def typed(value: Any) -> str:
    return f"{type_of(value.dtype)} {spelled(value)}"


class Arithmetic(Exporter):
    """Writes scalar ops. Its `block` is a list of lines of LLVM text."""

    computes = True
    serial = 0

    def __init__(self, program: Program, keeps_loops: bool) -> None:
        super().__init__(program, keeps_loops)
        self.constants: dict[str, str] = {}
        self.declarations: dict[str, str] = {}

    def fresh(self, stem: str) -> str:
        self.serial += 1
        return f"{stem}{self.serial}"

    def assign(self, dtype: DType, text: str) -> Register:
        register = Register(self.fresh("%v"), dtype)
        self.block.append(f"  {register.name} = {text}")
        return register

    def calling(self, result: str, name: str, *arguments: str) -> str:
        """The text of a call, whose arguments have their types."""
        types = ", ".join(argument.split()[0] for argument in arguments)
        self.declarations.setdefault(f"@{name}", f"declare {result} @{name}({types})")
        return f"call {result} @{name}({', '.join(arguments)})"

    def binary(self, instruction: str, left: Any, right: Any) -> Register:
        dtype = BOOL if "cmp" in instruction else left.dtype
        return self.assign(dtype, f"{instruction} {typed(left)}, {spelled(right)}")

    def where(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        return self.apply(ops.Select(), if_true.dtype, condition, if_true, if_false)

    def scalar(self, op: ops.Elementwise, dtype: DType, operands: Sequence[Any]) -> Any:
        if isinstance(op, ops.Select):
            chosen = self.assign(dtype, f"select {', '.join(map(typed, operands))}")
            one, other = map(_possible_values, operands[1:])
            either = one | other if one and other else frozenset()
            return replace(chosen, values=either) if 0 < len(either) <= _FEW else chosen
        if isinstance(op, ops.Convert):
            return self.converted(operands[0], dtype)
        source = operands[0].dtype
        type, kind = type_of(source), source.kind
        if op.name in formulas.PREDICATES:
            # A comparison that all possible values agree on is known, which removes most checks.
            verdicts = _possible_results(getattr(np, op.name), *operands)
            if verdicts and len(verdicts) == 1:
                return np.bool_(*verdicts)
            compare = "fcmp" if kind == "f" else "icmp"
            return self.binary(f"{compare} {formulas.predicate(op.name, kind)}", *operands)
        if instruction := _INSTRUCTIONS.get((op.name, kind)):
            values = _possible_results(_EXACT[op.name], *operands) if op.name in _EXACT else None
            return replace(self.binary(instruction, *operands), values=values)
        if intrinsic := _INTRINSICS.get((op.name, kind)):
            name = f"{intrinsic}.f{8 * source.itemsize}"
            return self.assign(dtype, self.calling(type, name, *map(typed, operands)))
        if op.name in formulas.FORMULAS:
            return formulas.expand(op.name, source, operands, lambda c: c.value, self.unguarded)
        if op.name == "power" and not is_late(operands[1]) and 0 <= operands[1] <= 64:
            return self.folded("multiply", dtype, [operands[0]] * int(operands[1]))
        raise Inexpressible(f"{op.name} of {source} values that depend on a measurement")

    def unguarded(self, op: ops.Elementwise, dtype: DType, operands: Sequence[Any]) -> Any:
        """An op inside a formula, where LLVM's own divisions and shifts are safe."""
        instruction = _UNGUARDED.get((op.name, dtype.kind))
        if instruction and any(map(is_late, operands)):
            return self.binary(instruction, *operands)
        return self.apply(op, dtype, *operands)

    def converted(self, value: Register, dtype: DType) -> Any:
        source = value.dtype
        if dtype == BOOL:
            return self.ufunc("not_equal", source, value, 0)
        if type_of(source) == type_of(dtype):
            return value if source == dtype else Register(value.name, dtype)
        # The adaptive profile has `select`, but no conversion of integers to floats.
        if dtype.kind == "f" and source == BOOL:
            return self.where(value, dtype.type(1), dtype.type(0))
        if dtype.kind == "f" and value.values:
            return self.selected(value, {k: dtype.type(k) for k in sorted(value.values)})
        grows = source == BOOL or dtype.itemsize > source.itemsize
        if source.kind == "f":
            sizing = "fpext" if grows else "fptrunc"
            instruction = {"f": sizing, "i": "fptosi", "u": "fptoui"}[dtype.kind]
        elif dtype.kind == "f":
            instruction = "sitofp" if source.kind == "i" else "uitofp"
        else:
            instruction = ("sext" if source.kind == "i" else "zext") if grows else "trunc"
        result = self.assign(dtype, f"{instruction} {typed(value)} to {type_of(dtype)}")
        return replace(result, values=frozenset({0, 1})) if source == BOOL else result

    def selected(self, key: Register, options: dict[int, Any]) -> Any:
        """The option for the key, which must be one of them."""
        self.spend(len(options))
        (_, found), *others = options.items()
        for k, option in others:
            found = self.where(self.ufunc("equal", key.dtype, key, k), option, found)
        return found

    def checked(self, function: str, left: Any, right: Any) -> tuple[Any, Any]:
        """Arithmetic on Python's ints, and whether the result fits."""
        dtype = left.dtype
        if function in _EXACT and _possible_results(_EXACT[function], left, right):
            return self.ufunc(function, dtype, left, right), np.True_
        if function == "left_shift":
            result = self.ufunc(function, dtype, left, right)
            # The shift has lost no bit if shifting back restores the operand.
            back = self.ufunc("right_shift", dtype, result, right)
            return result, self.ufunc("equal", dtype, back, left)
        if function == "power":
            # A known base has fewer than 64 powers that fit, so they make a table.
            if not isinstance(left, Late) and abs(int(left)) > 1:
                powers = [p for k in range(64) if -(2**63) <= (p := int(left) ** k) < 2**63]
                fits = self.ufunc("less", dtype, right, len(powers))
                return self.lookup(np.array(powers), self.where(fits, right, dtype.type(0))), fits
            if isinstance(right, Late) or right > 64:
                raise Inexpressible("a power of integers whose exponent depends on a measurement")
            result, fits = dtype.type(1), np.True_
            for _ in range(right):
                result, step_fits = self.checked("multiply", result, left)
                fits = self.ufunc("bitwise_and", BOOL, fits, step_fits)
            return result, fits
        name = f"llvm.s{function[:3]}.with.overflow.i64"
        pair = self.assign(dtype, self.calling("{ i64, i1 }", name, typed(left), typed(right)))
        result = self.assign(dtype, f"extractvalue {{ i64, i1 }} {pair.name}, 0")
        overflows = self.assign(BOOL, f"extractvalue {{ i64, i1 }} {pair.name}, 1")
        return result, self.ufunc("invert", BOOL, overflows)

    def constant(self, definition: str) -> str:
        """The name of a global with this definition."""
        name = self.constants.setdefault(definition, f"@c{len(self.constants)}")
        self.declarations[name] = f"{name} = internal constant {definition}"
        return name

    def lookup(self, vector: np.ndarray, index: Any) -> Any:
        if not isinstance(index, Register):
            return vector[index]
        if vector.dtype == object:
            return self.selected(index, dict(enumerate(vector)))
        if vector.dtype == index.dtype and np.array_equal(vector, np.arange(len(vector))):
            return index
        # For an index with few values, selects fit the adaptive profile. A load would not.
        if places := [k for k in sorted(_possible_values(index) or ()) if 0 <= k < len(vector)]:
            return self.selected(index, {k: vector[k] for k in places})
        type = type_of(vector.dtype)
        table = self.constant(f"[{len(vector)} x {type}] [{', '.join(map(typed, vector))}]")
        place = self.assign(index.dtype, f"getelementptr {type}, ptr {table}, {typed(index)}")
        return self.assign(vector.dtype, f"load {type}, ptr {place.name}")
