"""Numbers in registers. One class serves scalars and vectors, so each formula is written once."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from qiln.ir import BOOL, INT64, DType, frozen
from qiln.native.llvm.llvm_text import Code, Typed

_Operator = Callable[["Lanes", "Lanes | float"], "Lanes"]


@cache
def llvm_type(dtype: DType, count: int = 1) -> str:
    if dtype.kind == "f":
        element = "double" if dtype.itemsize == 8 else "float"
    else:
        element = "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
    return element if count == 1 else f"<{count} x {element}>"


def part_dtype(dtype: DType) -> DType:
    """The dtype of a complex number's parts. Any other dtype is its own."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def part_count(dtype: DType) -> int:
    return 2 if dtype.kind == "c" else 1


def _literal(value: Any, dtype: DType) -> str:
    if dtype.kind == "f":
        # LLVM spells every float literal as the bits of a double, even one of single precision.
        return "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    if dtype == BOOL:
        return "true" if value else "false"
    # Integer literals are signed, whatever the dtype.
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(value) + half) % (2 * half) - half)


def _arithmetic(floating: str, signed: str, unsigned: str = "") -> _Operator:
    """The operator that emits one of these instructions, by the kind of the dtype."""
    return lambda a, b: a.binary(a.pick(floating, signed, unsigned), b)


def _comparison(floating: str, signed: str, unsigned: str) -> _Operator:
    names = f"fcmp {floating}", f"icmp {signed}", f"icmp {unsigned}"
    return lambda a, b: a.let(f"{a.pick(*names)} {a}, {a.like(b).ref}", BOOL)


class Lanes:
    """`count` booleans, integers or floats. Operators emit code. Python numbers are literals."""

    __slots__ = ("code", "constant", "count", "dtype", "ref")

    def __init__(self, code: Code, dtype: DType, count: int, ref: str, constant: Any = None):
        self.code, self.dtype, self.count, self.ref = code, dtype, count, ref
        self.constant = constant

    @staticmethod
    def of(code: Code, value: Any, dtype: DType, count: int = 1) -> Lanes:
        text = _literal(value, dtype)
        ref = text if count == 1 else f"splat ({llvm_type(dtype)} {text})"
        return Lanes(code, dtype, count, ref, value)

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.count)

    @property
    def typed(self) -> Typed:
        return self.type, self.ref

    @property
    def parts(self) -> tuple[Lanes, ...]:
        return (self,)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def opaque(self) -> Lanes:
        """The same integer, as a value that LLVM's loop strength reduction does not look into.

        That pass takes half the time of a kernel if it follows each address through all the loops.
        A `freeze` costs no instruction, but one of a counter itself would be moved out of its loop.
        """
        return self.let(f"freeze {self.binary('xor', 0)}")

    def like(self, other: Lanes | float) -> Lanes:
        if isinstance(other, Lanes):
            return other
        return Lanes.of(self.code, other, self.dtype, self.count)

    def held_in(self, ref: str) -> Lanes:
        """The value of this type that is in another register."""
        return Lanes(self.code, self.dtype, self.count, ref)

    def let(self, instruction: str, dtype: DType | None = None) -> Lanes:
        return Lanes(self.code, dtype or self.dtype, self.count, self.code.let(instruction))

    def pick(self, floating: str, signed: str, unsigned: str = "") -> str:
        """The instruction for this dtype's kind."""
        return {"f": floating, "i": signed}.get(self.dtype.kind, unsigned or signed)

    def binary(self, instruction: str, other: Lanes | float) -> Lanes:
        return self.let(f"{instruction} {self}, {self.like(other).ref}")

    def __add__(self, other: Lanes | float) -> Lanes:
        return self.binary("or" if self.dtype == BOOL else self.pick("fadd", "add"), other)

    __sub__ = _arithmetic("fsub", "sub")
    __mul__ = _arithmetic("fmul", "mul")
    # As in C, a quotient of integers is truncated, and a remainder has the dividend's sign.
    __truediv__ = _arithmetic("fdiv", "sdiv", "udiv")
    __mod__ = _arithmetic("frem", "srem", "urem")
    __and__ = _arithmetic("", "and")
    __or__ = _arithmetic("", "or")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "ashr", "lshr")

    __lt__ = _comparison("olt", "slt", "ult")
    __le__ = _comparison("ole", "sle", "ule")
    __gt__ = _comparison("ogt", "sgt", "ugt")
    __ge__ = _comparison("oge", "sge", "uge")
    equals = _comparison("oeq", "eq", "eq")
    differs = _comparison("une", "ne", "ne")
    # One unsigned compare tells whether an index is both nonnegative and below a length.
    is_within = _comparison("", "ult", "ult")
    is_outside = _comparison("", "uge", "uge")

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __neg__(self) -> Lanes:
        return self.let(f"fneg {self}") if self.dtype.kind == "f" else self.like(0) - self

    def __abs__(self) -> Lanes:
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return (self < 0).choose(-self, self) if self.dtype.kind == "i" else self

    def any(self) -> str:
        """An i1 that tells whether any lane is true."""
        if self.count == 1:
            return self.ref
        return self.code.call("i1", f"llvm.vector.reduce.or.{self.suffix}", self.typed)

    def is_nan(self) -> Lanes:
        return self.differs(self)

    def choose(self, if_true: Lanes | float, if_false: Lanes | float) -> Lanes:
        """Select by this condition. One of the two values must be `Lanes`, and gives the type."""
        model = if_true if isinstance(if_true, Lanes) else if_false
        assert isinstance(model, Lanes)
        return model.let(f"select {self}, {model.like(if_true)}, {model.like(if_false)}")

    def merge(self, other: Lanes, blocks: Sequence[str]) -> Lanes:
        """Where two blocks meet: this value if the first has run, and else the other."""
        return merged([self, other], blocks).parts[0]

    def cast(self, instruction: str, dtype: DType) -> Lanes:
        return self.let(f"{instruction} {self} to {llvm_type(dtype, self.count)}", dtype)

    @property
    def suffix(self) -> str:
        """How the names of LLVM's intrinsics spell this type."""
        element = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else llvm_type(self.dtype)
        return element if self.count == 1 else f"v{self.count}{element}"

    def call(self, name: str, *others: Lanes | float) -> Lanes:
        """A pure function from values of this type to one."""
        arguments = [self.typed, *(self.like(other).typed for other in others)]
        return self.held_in(self.code.call(self.type, name, *arguments, pure=True))

    def intrinsic(self, name: str, *others: Lanes | float) -> Lanes:
        return self.call(f"llvm.{name}.{self.suffix}", *others)

    def shuffle(self, order: Sequence[int], other: Lanes | None = None) -> Lanes:
        """Lanes of this value and `other`, by number."""
        if len(order) == 1:
            ref = self.code.let(f"extractelement {self}, i32 {order[0]}")
        else:
            mask = f"<{len(order)} x i32> <{', '.join(f'i32 {k}' for k in order)}>"
            ref = self.code.let(f"shufflevector {self}, {other or f'{self.type} poison'}, {mask}")
        return Lanes(self.code, self.dtype, len(order), ref)

    def spread(self, count: int) -> Lanes:
        """This value with `count` lanes. A scalar is repeated."""
        if count == self.count:
            return self
        if self.constant is not None:
            return Lanes.of(self.code, self.constant, self.dtype, count)
        first = self.code.let(f"insertelement {llvm_type(self.dtype, count)} poison, {self}, i32 0")
        return Lanes(self.code, self.dtype, count, first).shuffle([0] * count)


@frozen
class Complex:
    """Complex numbers, with the real and the imaginary parts in separate registers."""

    real: Lanes
    imag: Lanes

    @property
    def parts(self) -> tuple[Lanes, ...]:
        return self.real, self.imag


Number = Lanes | Complex


def word(code: Code, ref: str) -> Lanes:
    """The int64 scalar in a register."""
    return Lanes(code, INT64, 1, ref)


def positions(code: Code, count: int) -> Lanes:
    """The vector 0, 1, 2, ..."""
    return Lanes(code, INT64, count, f"<{', '.join(f'i64 {k}' for k in range(count))}>")


def join(parts: Sequence[Lanes]) -> Number:
    return parts[0] if len(parts) == 1 else Complex(*parts)


def spread(number: Number, count: int) -> Number:
    return join([part.spread(count) for part in number.parts])


def folded(vector: Lanes, combine: Callable[[Lanes, Lanes], Lanes], count: int) -> Lanes:
    """Combine the halves of a vector, until it has so many lanes."""
    while (width := vector.count) > count:
        vector = combine(
            vector.shuffle(range(width // 2)), vector.shuffle(range(width // 2, width))
        )
    return vector


def merged(cases: Sequence[Number], blocks: Sequence[str]) -> Number:
    """Where the blocks meet, the number from the one that has run."""
    parts = []
    for own in zip(*(case.parts for case in cases), strict=True):
        incoming = zip((part.ref for part in own), blocks, strict=True)
        parts.append(own[0].held_in(own[0].code.phi(own[0].type, incoming)))
    return join(parts)


def literal(code: Code, value: Any, dtype: DType) -> Number:
    parts = (value.real, value.imag) if dtype.kind == "c" else (value,)
    return join([Lanes.of(code, part, part_dtype(dtype)) for part in parts])


def _parts(numbers: Iterable[Number]) -> list[Lanes]:
    return [part for number in numbers for part in number.parts]


def while_loop(
    initial: Sequence[Number], test: Callable[..., Lanes], body: Callable[..., Sequence[Number]]
) -> list[Any]:
    """`while test(*carries): carries = body(*carries)`. The carries keep their initial types."""

    def carries(refs: list[str]) -> list[Number]:
        rest = iter(refs)
        return [join([part.held_in(next(rest)) for part in each.parts]) for each in initial]

    parts = _parts(initial)
    finals = parts[0].code.loop(
        [part.typed for part in parts],
        lambda refs: test(*carries(refs)).ref,
        lambda refs: [part.ref for part in _parts(body(*carries(refs)))],
    )
    return carries(finals)


def for_range(
    begin: Lanes, end: Lanes | int, step: Lanes | int, body: Callable[..., Any], *initial: Number
) -> list[Any]:
    """`for k in range(begin, end, step): carries = body(k, *carries)`.

    It gives the counter and the carries as they are at the end. With no carries, `body` gives None.
    """

    def advance(counter: Lanes, *carries: Number) -> list[Number]:
        following = body(counter, *carries) or ()
        return [counter.binary("add nsw", step), *following]

    return while_loop([begin, *initial], lambda counter, *_: counter < end, advance)


_BYTE = np.dtype(np.uint8)


def load(
    code: Code, dtype: DType, pointer: str, count: int = 1, is_volatile: bool = False
) -> Number:
    """Neighbouring elements. In memory, a bool is a byte and complex parts are interleaved."""
    stored = _BYTE if dtype == BOOL else part_dtype(dtype)
    count *= part_count(dtype)
    verb = "load volatile" if is_volatile else "load"
    ref = code.let(f"{verb} {llvm_type(stored, count)}, ptr {pointer}, align {stored.itemsize}")
    value = Lanes(code, stored, count, ref)
    if dtype.kind == "c":
        return Complex(value.shuffle(range(0, count, 2)), value.shuffle(range(1, count, 2)))
    return value.differs(0) if dtype == BOOL else value


def store(number: Number, pointer: str) -> None:
    value = number.parts[0]
    if isinstance(number, Complex) and value.count == 1:
        store(number.imag, value.code.offset(pointer, value.dtype.itemsize))
    elif isinstance(number, Complex):
        order = [k + half for k in range(value.count) for half in (0, value.count)]
        value = value.shuffle(order, number.imag)
    elif value.dtype == BOOL:
        value = value.cast("zext", _BYTE)
    value.code.do(f"store {value}, ptr {pointer}, align {value.dtype.itemsize}")


def vector_of(scalars: Sequence[Number]) -> Number:
    """One number in each lane."""
    like = scalars[0].parts
    if len(scalars) == 1:
        return scalars[0]
    vectors = [Lanes(part.code, part.dtype, len(scalars), "poison") for part in like]
    for lane, element in enumerate(scalars):
        pairs = zip(vectors, element.parts, strict=True)
        vectors = [v.let(f"insertelement {v}, {part}, i32 {lane}") for v, part in pairs]
    return join(vectors)


def gather(dtype: DType, pointer: str, offsets: Lanes) -> Number:
    """Elements at byte offsets. Separate loads are as quick as the processors' own gathers."""
    code = offsets.code
    places = (code.offset(pointer, offsets.shuffle([lane]).ref) for lane in range(offsets.count))
    return vector_of([load(code, dtype, place) for place in places])


def scatter(number: Number, pointer: str, offsets: Lanes) -> None:
    for lane in range(offsets.count):
        element = join([part.shuffle([lane]) for part in number.parts])
        store(element, offsets.code.offset(pointer, offsets.shuffle([lane]).ref))
