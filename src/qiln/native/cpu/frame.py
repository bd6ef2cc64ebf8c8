"""One LLVM function under construction: its stack, its records, and its ways to fail."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from qiln import analysis, ops
from qiln.analysis import queueing_loops
from qiln.ir import (
    INDEX,
    INT64,
    DType,
    Failure,
    Location,
    Node,
    Operand,
    Program,
    Shape,
    Size,
    Var,
    dense_strides,
)
from qiln.native.abi import PYTHON_ERROR, Array, Header, array_size, offset_of
from qiln.native.cpu.kernels import SLOT
from qiln.native.cpu.scope import ArrayRef, Scope
from qiln.native.llvm import Code, Effort, Lanes, Library, Module, Source, Typed, lanes, llvm_type

CONTEXT: Typed = ("ptr", "%context")
_PART_SIZES = 1 << 30, 12_000, 8_000
"""By effort, about how many characters of text one thread takes at a time."""


class Raise(NamedTuple):
    """One way for a program to fail. Its values lie `SLOT` bytes apart."""

    failure: Failure
    dtypes: tuple[DType, ...]
    location: Location


class LibraryCall(NamedTuple):
    """The call `symbol(first)` that implements an `ops.Routine`, into a prebuilt library.

    It gets the array records of the node's operands and then of its results, one after another.
    It returns 0 if it has run out of memory. The MemoryError then describes the `largest` array.
    """

    library: Library
    symbol: str
    largest: Operand


class LibraryOp(ops.Routine):
    """A routine that names its own library, so that the back end needs to know no simulator."""

    def library_call(self, node: Node) -> LibraryCall:
        raise NotImplementedError


def slots(operands: Sequence[Operand]) -> list[int]:
    """The byte offset of each operand's record, and then their total size."""
    return [0, *itertools.accumulate(array_size(len(o.shape)) for o in operands)]


def _no_memory(var: Operand) -> Failure:
    shape = ", ".join(f"{{{k}}}" for k in range(len(var.shape))) + "," * (len(var.shape) == 1)
    text = f"Unable to allocate an array with shape ({shape}) and data type {var.dtype}"
    return Failure(MemoryError, text)


class Unit:
    """What all the functions of one program share."""

    def __init__(self, program: Program, vector_bytes: int) -> None:
        self.modules = {effort: Module() for effort in Effort}
        """The code between kernels, the kernels, and the loops that compute with scalars."""
        self.raises: list[Raise] = []
        self.imports: dict[str, int] = {}
        self.kept: list[Any] = []
        """The objects that `imports` point into."""
        self.libraries: list[Library] = []
        self.vector_bytes = vector_bytes
        self.function_numbers = itertools.count()
        self.kernel_names: dict[str, str] = {}
        self.kernels: dict[Node, tuple[int, bool]] = {}
        """The width of each kernel's vectors, and whether threads may share it."""
        self.loops: dict[Node, str | None] = {}
        """Why each loop that was looked at stays on one thread, or None if it need not."""
        self.cold = queueing_loops(program.body)
        self.loaded = analysis.loaded_arrays(program)
        self.strided = analysis.strided_values(program)
        self.in_rows = set(program.strided).intersection(program.written) <= set(program.rows)

    def sources(self) -> list[Source]:
        return [
            Source(str(part), effort)
            for effort, module in self.modules.items()
            for part in module.parts(_PART_SIZES[effort])
        ]


class Frame:
    def __init__(self, unit: Unit, effort: Effort) -> None:
        self.unit, self.effort, self.code = unit, effort, Code(unit.modules[effort])
        self._scratch = {"%arguments": 0, "%partials": 0, "%record": 0}

    def define(self, name: str, params: str) -> None:
        """End the function, which returns 0 unless it has failed."""
        self.code.do("ret i64 0")
        for scratch, size in self._scratch.items():
            self.code.reserve(size, scratch)
        self.code.define("i64", name, params)

    def link(self, address: int | None, owner: Any = None) -> str:
        """A symbol for an address in this process, which must not be part of cached code."""
        assert address is not None
        name = f"linked.{len(self.unit.imports)}"
        self.unit.imports[name] = address
        self.unit.kept.append(owner)
        return self.code.symbol(name)

    def field(self, record: str, field: object, word: int = 0) -> str:
        """The address of a record's field, such as `Array.shape`, or of a word after it."""
        return self.code.offset(record, offset_of(field) + 8 * word)

    def pointer(self, record: str, field: object) -> str:
        return self.code.let(f"load ptr, ptr {self.field(record, field)}")

    def scratch(self, name: str, start: int, size: int) -> str:
        self._scratch[name] = max(self._scratch[name], start + size)
        return self.code.offset(name, start)

    def run_time_strides(self, scope: Scope, var: Operand, refs: Sequence[str]) -> Shape:
        """Strides from registers. One too few means that the last axis is contiguous."""
        atoms = [Var(INDEX) for _ in refs]
        for atom, ref in zip(atoms, refs, strict=True):
            scope.bind(atom, Lanes(self.code, INT64, 1, ref))
        return (*map(Size.of, atoms), Size.of(var.dtype.itemsize))[: len(var.shape)]

    def write_record(self, scope: Scope, operand: Operand, record: str) -> None:
        if not operand.shape:
            lanes.store(scope.number(operand), self.field(record, Array.shape))
            return
        array = scope.array(operand)
        self.code.do(f"store ptr {array.buffer}, ptr {self.field(record, Array.buffer)}")
        self.code.do(f"store ptr {array.data}, ptr {self.field(record, Array.data)}")
        for word, size in enumerate((*operand.shape, *array.strides)):
            lanes.store(scope.size(size), self.field(record, Array.shape, word))

    def temporary_record(self, scope: Scope, operand: Operand, start: int = 0) -> str:
        record = self.scratch("%record", start, array_size(len(operand.shape)))
        self.code.do(f"store i64 {len(operand.shape)}, ptr {self.field(record, Array.rank)}")
        self.code.do(
            f"store i64 {operand.dtype.itemsize}, ptr {self.field(record, Array.itemsize)}"
        )
        self.write_record(scope, operand, record)
        return record

    def stride_count(self, var: Var) -> int:
        return len(var.shape) - self.unit.in_rows if var in self.unit.strided else 0

    def register_types(self, var: Var) -> list[str]:
        if var.shape:
            return ["ptr", "ptr", *["i64"] * self.stride_count(var)]
        return [llvm_type(lanes.part_dtype(var.dtype))] * (1 + (var.dtype.kind == "c"))

    def registers(
        self, scope: Scope, variables: Sequence[Var], values: Sequence[Operand]
    ) -> list[Typed]:
        """The registers of `values`, in the form that `variables` are held in."""
        found: list[Typed] = []
        for var, value in zip(variables, values, strict=True):
            if var.shape:
                buffer, data, strides = scope.array(value)
                found += [("ptr", buffer), ("ptr", data)]
                found += [scope.size(stride).typed for stride in strides[: self.stride_count(var)]]
            else:
                found += [part.typed for part in scope.number(value).parts]
        return found

    def bind_registers(self, scope: Scope, variables: Sequence[Var], refs: Iterable[str]) -> None:
        rest = iter(refs)
        for var in variables:
            if var.shape:
                buffer, data, *strides = itertools.islice(rest, 2 + self.stride_count(var))
                dense = dense_strides(var.shape, var.dtype.itemsize)
                known = self.run_time_strides(scope, var, strides) if strides else dense
                scope.bind(var, ArrayRef(buffer, data, known))
            else:
                parts = list(itertools.islice(rest, 1 + (var.dtype.kind == "c")))
                scope.bind(var, lanes.named(self.code, var.dtype, parts))

    def fail_if(
        self,
        scope: Scope,
        condition: str,
        node: Node,
        failure: Failure,
        values: Sequence[Operand],
        sizes: Shape,
    ) -> None:
        dtypes = (*(value.dtype for value in values), *[INT64] * len(sizes))
        self.unit.raises.append(Raise(failure, dtypes, node.location))
        with self.code.rarely(condition, rejoin=False):
            inner = scope.nested()
            for k, number in enumerate([*map(inner.number, values), *map(inner.size, sizes)]):
                lanes.store(number, self.code.offset("%outputs", SLOT * k))
            self.code.do(f"ret i64 {len(self.unit.raises)}")

    def stop_unless(self, worked: str) -> None:
        with self.code.rarely(self.code.let(f"icmp eq i64 {worked}, 0"), rejoin=False):
            self.code.do(f"ret i64 {PYTHON_ERROR}")

    def pass_on(self, failure: str) -> None:
        with self.code.rarely(self.code.let(f"icmp ne i64 {failure}, 0"), rejoin=False):
            self.code.do(f"ret i64 {failure}")

    def poll(self) -> None:
        """A chance to stop, as `runtime/stopping.py` describes."""
        code = self.code
        attention = code.let(f"load volatile i64, ptr {code.symbol('qiln.state')}")
        with code.rarely(code.let(f"icmp ne i64 {attention}, 0")):
            stops = code.function("i64", "qiln.stops", [], "memory(inaccessiblemem: readwrite)")
            self.stop_unless(code.let(f"xor i64 {code.let(f'call i64 {stops}()')}, 1"))

    def need_memory(self, scope: Scope, node: Node, var: Operand, obtained: str) -> None:
        failed = self.code.let(f"icmp eq ptr {obtained}, null")
        self.fail_if(scope, failed, node, _no_memory(var), (), var.shape)

    def saturated_product(self, scope: Scope, factor: int, sizes: Sequence[Size]) -> Lanes:
        for size in sizes:
            factor *= 1 if size.constant is None else size.constant
        total = Lanes.of(self.code, min(factor, 2**64 - 1), INT64)
        for size in sizes:
            if size.constant is None:
                arguments = total.typed, scope.size(size).typed, ("i32", "0")
                ref = self.code.call("i64", "llvm.umul.fix.sat.i64", *arguments)
                total = Lanes(self.code, INT64, 1, ref)
        return total

    def allocate(self, scope: Scope, node: Node, var: Var, like: Operand | None = None) -> None:
        """In the memory of `like`, if it turns out that nothing else sees that."""
        size = self.saturated_product(scope, var.dtype.itemsize, var.shape)
        old = [("ptr", scope.array(like).buffer), ("ptr", scope.array(like).data)] if like else []
        routine = "qiln.take_over" if like else "qiln.allocate"
        buffer = self.code.call("ptr", routine, CONTEXT, size.typed, *old)
        self.need_memory(scope, node, var, buffer)
        self.bind_dense(scope, var, buffer, self.pointer(buffer, Header.block))

    def bind_dense(self, scope: Scope, var: Var, buffer: str, data: str) -> None:
        scope.bind(var, ArrayRef(buffer, data, dense_strides(var.shape, var.dtype.itemsize)))

    def bind_record(self, scope: Scope, var: Var, record: str) -> None:
        self.bind_dense(
            scope, var, self.pointer(record, Array.buffer), self.pointer(record, Array.data)
        )

    def copy(self, scope: Scope, node: Node, result: Var, routine: str) -> None:
        """Bind `result` to a C-ordered copy of the node's first operand."""
        record = self.temporary_record(scope, node.operands[0])
        self.need_memory(
            scope, node, result, self.code.call("ptr", routine, CONTEXT, ("ptr", record))
        )
        self.bind_record(scope, result, record)

    def release(self, scope: Scope, array: Operand) -> None:
        self.code.call("void", "qiln.release", CONTEXT, ("ptr", scope.array(array).buffer))
