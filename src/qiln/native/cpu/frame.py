"""One LLVM function under construction: its stack, its records, and its ways to fail."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from qiln import analysis, ir, ops
from qiln.ir import INT64, DType, Failure, Node, Operand, Program, Shape, Var
from qiln.native import abi
from qiln.native.abi import Array, Form, Header
from qiln.native.cpu.partial_results import SLOT
from qiln.native.cpu.scope import ArrayRef, Scope
from qiln.native.llvm import Code, Effort, Lanes, Library, Module, Source, Typed, lanes

CONTEXT = "%context"
"""The call's `Context`. It also serves as the header of every array that is not counted."""
_PYTHON_FORMS = {
    "b": Form.BOOL,
    "i": Form.INT,
    "u": Form.UNSIGNED,
    "f": Form.FLOAT,
    "c": Form.COMPLEX,
}
_MAX_STACK_BYTES = 1 << 12
_PART_SIZES = 1 << 30, 12_000, 8_000
"""By effort, about how many characters of text one thread takes at a time."""


class Raise(NamedTuple):
    """One way for a program to fail. Its values lie `SLOT` bytes apart."""

    failure: Failure
    dtypes: tuple[DType, ...]
    location: ir.Location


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


class KernelForm(NamedTuple):
    """The width of a kernel's vectors, and whether it runs on threads when it is large."""

    lanes: int
    is_threaded: bool


def failure_bytes(raises: Iterable[Raise]) -> int:
    """The room that the values of any one of these failures need."""
    return SLOT * max((len(each.dtypes) for each in raises), default=0)


def value_spec(operand: Operand, form: str, **fields: int) -> list[int]:
    """The words of its `ValueSpec`. The `form` is one of `ir.FORMS`, and objects ignore it."""
    if ir.is_object(operand):
        code = Form.OBJECT
    elif form == "python":
        code = _PYTHON_FORMS[operand.dtype.kind]
    else:
        code = Form.ARRAY if form == "array" else Form.NUMPY_SCALAR
    fields = {"form": code, "dtype": id(operand.dtype)} | fields
    return abi.ValueSpec.pack(rank=len(operand.shape), itemsize=operand.dtype.itemsize, **fields)


def slots(operands: Sequence[Operand]) -> list[int]:
    """The byte offset of each operand's record, and then their total size."""
    return [0, *itertools.accumulate(abi.array_size(len(o.shape)) for o in operands)]


def _no_memory(var: Operand) -> Failure:
    shape = "{0}," if len(var.shape) == 1 else ", ".join(f"{{{k}}}" for k in range(len(var.shape)))
    text = f"Unable to allocate an array with shape ({shape}) and data type {var.dtype}"
    return Failure(MemoryError, text)


def _stack_arrays(program: Program) -> dict[Var, list[Operand]]:
    marked = ops.Release(on_stack=True)
    if not any(node.op == marked for node in program.body.walk()):
        return {}
    return {
        array: [node.operands[0] for node in releases]
        for array, releases in analysis.short_lived(program.body, _MAX_STACK_BYTES)
        if all(node.op == marked for node in releases)
    }


class Unit:
    """What all the functions of one program share."""

    def __init__(self, program: Program, vector_bytes: int) -> None:
        self.modules = {effort: Module() for effort in Effort}
        """By effort: the code between kernels, the kernels, and the hot scalar loops."""
        self.raises: list[Raise] = []
        self.imports: dict[str, int] = {}
        self.pinned = abi.Pinned()
        self.libraries: list[Library] = []
        self.vector_bytes = vector_bytes
        self.function_numbers = itertools.count()
        self.kernel_names: dict[tuple[str, bool], str] = {}
        self.kernels: dict[Node, KernelForm] = {}
        """Each kernel, and each loop that has become one."""
        self.cold = analysis.cold_loops(program.body)
        self.on_stack = _stack_arrays(program)
        """The arrays that may be made on the stack, with the values that they are released as."""
        self.uncounted: set[Operand] = set()
        """Those values, for the arrays that have been made there."""
        self.loaded = analysis.loaded_arrays(program)
        self.shares_arrays = bool(program.body.effects & (ir.Effect.READS | ir.Effect.WRITES))
        """Whether some arrays lie in memory that Python shares, where they may overlap."""
        self.strided = analysis.strided_values(program)
        self.in_rows = set(program.strided).intersection(program.written) <= set(program.rows)
        """Whether the last axis of every `strided` value is contiguous."""

    def sources(self) -> list[Source]:
        return [
            Source(str(part), effort)
            for effort, module in self.modules.items()
            for part in module.parts(_PART_SIZES[effort])
        ]


class Frame:
    """Its scratch areas are reused by every call that it makes, so they grow to the largest."""

    def __init__(self, unit: Unit, effort: Effort) -> None:
        self.unit, self.effort, self.code = unit, effort, Code(unit.modules[effort])
        self.is_cold = False
        """Whether it holds a `cold` loop, whose kernels need not be fast either."""
        self._scratch = {"%arguments": 0, "%partials": 0, "%record": 0}

    def define(self, name: str, params: str) -> None:
        """End the function, which returns 0 unless it has failed."""
        self.code.do("ret i64 0")
        for scratch, size in self._scratch.items():
            self.code.reserve(size, scratch)
        self.code.define("i64", name, params)

    def link(self, address: int | None) -> str:
        """A symbol for an address in this process, since cached code must not contain one."""
        assert address is not None
        name = f"linked.{len(self.unit.imports)}"
        self.unit.imports[name] = address
        return self.code.symbol(name)

    def field(self, record: str, field: object, words: int = 0) -> str:
        """The address of a record's field, such as `Array.shape`, or so many words after it."""
        return self.code.offset(record, abi.offset_of(field) + 8 * words)

    def pointer(self, record: str, field: object) -> str:
        return self.code.load("ptr", self.field(record, field))

    def scratch(self, name: str, start: int, size: int) -> str:
        self._scratch[name] = max(self._scratch[name], start + size)
        return self.code.offset(name, start)

    def write_record(self, scope: Scope, operand: Operand, record: str) -> None:
        if not operand.shape:
            lanes.store(scope.number(operand), self.field(record, Array.shape))
            return
        array = scope.array(operand)
        self.code.store(array.buffer, self.field(record, Array.buffer))
        self.code.store(array.data, self.field(record, Array.data))
        for k, size in enumerate((*operand.shape, *array.strides)):
            lanes.store(scope.size(size), self.field(record, Array.shape, k))

    def records(self, scope: Scope, operands: Sequence[Operand]) -> list[str]:
        """An `Array` record for each, one after another. They last until the next are made."""
        records = []
        for operand, start in zip(operands, slots(operands), strict=False):
            record = self.scratch("%record", start, abi.array_size(len(operand.shape)))
            self.code.store(len(operand.shape), self.field(record, Array.rank))
            self.code.store(operand.dtype.itemsize, self.field(record, Array.itemsize))
            self.write_record(scope, operand, record)
            records.append(record)
        return records

    def stride_count(self, var: Var) -> int:
        """How many of an array's strides are known only at run time."""
        if var not in self.unit.strided:
            return 0
        return len(var.shape) - 1 if self.unit.in_rows else len(var.shape)

    def register_types(self, var: Var) -> list[str]:
        if var.shape:
            return ["ptr", "ptr", *["i64"] * self.stride_count(var)]
        return [lanes.llvm_type(lanes.part_dtype(var.dtype))] * lanes.part_count(var.dtype)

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
        """The inverse of `registers`. An iterator is advanced only as far as is needed."""
        rest = iter(refs)
        for var in variables:
            if var.shape:
                buffer, data, *strides = itertools.islice(rest, 2 + self.stride_count(var))
                if strides:
                    scope.bind(var, ArrayRef(buffer, data, scope.run_time_strides(var, strides)))
                else:
                    scope.bind_dense(var, buffer, data)
            else:
                dtype, parts = lanes.part_dtype(var.dtype), range(lanes.part_count(var.dtype))
                scope.bind(var, lanes.join([Lanes(self.code, dtype, 1, next(rest)) for _ in parts]))

    def fail_if(
        self,
        scope: Scope,
        condition: str,
        node: Node,
        failure: Failure,
        values: Sequence[Operand] = (),
        sizes: Shape = (),
    ) -> None:
        """Return the failure's number, and leave the values for its message in the outputs."""
        dtypes = (*(value.dtype for value in values), *[INT64] * len(sizes))
        self.unit.raises.append(Raise(failure, dtypes, node.location))
        with self.code.rarely(condition, rejoin=False):
            inner = scope.nested()
            for k, number in enumerate([*map(inner.number, values), *map(inner.size, sizes)]):
                lanes.store(number, self.code.offset("%outputs", SLOT * k))
            self.code.do(f"ret i64 {len(self.unit.raises)}")

    def stop_unless(self, worked: str) -> None:
        with self.code.rarely(self.code.let(f"icmp eq i64 {worked}, 0"), rejoin=False):
            self.code.do(f"ret i64 {abi.PYTHON_ERROR}")

    def pass_on(self, failure: str) -> None:
        """Return what a callee has returned, if that is a failure."""
        with self.code.rarely(self.code.let(f"icmp ne i64 {failure}, 0"), rejoin=False):
            self.code.do(f"ret i64 {failure}")

    def poll(self) -> None:
        """A chance to stop, as `runtime/stopping.py` describes."""
        code = self.code
        flag = code.let(f"load volatile i64, ptr {code.symbol('qiln.state')}")
        with code.rarely(code.let(f"icmp ne i64 {flag}, 0")):
            # The attribute lets LLVM keep the arrays' values in registers across the call.
            stops = code.function("i64", "qiln.stops", [], "memory(inaccessiblemem: readwrite)")
            self.stop_unless(code.let(f"xor i64 {code.let(f'call i64 {stops}()')}, 1"))

    def call_for_memory(
        self, scope: Scope, node: Node, var: Operand, routine: str, *arguments: Typed | str | int
    ) -> str:
        """Call a routine that gives null if it runs out of memory. The error describes `var`."""
        obtained = self.code.call("ptr", routine, *arguments)
        failed = self.code.let(f"icmp eq ptr {obtained}, null")
        self.fail_if(scope, failed, node, _no_memory(var), (), var.shape)
        return obtained

    def allocate(
        self,
        scope: Scope,
        node: Node,
        var: Var,
        like: Operand | None = None,
        copies: Lanes | None = None,
    ) -> None:
        """It reuses the memory of `like`, if at run time that has no other reference."""
        if var in self.unit.on_stack and not copies:
            self.unit.uncounted.update(self.unit.on_stack[var])
            return scope.bind_dense(var, CONTEXT, self.code.reserve(analysis.byte_count(var) or 0))
        shape = (*var.shape, *scope.new_sizes([copies.ref] if copies else []))
        size = scope.saturated_product(var.dtype.itemsize, shape)
        old = scope.array(like)[:2] if like else ()
        routine = "qiln.take_over" if like else "qiln.allocate"
        buffer = self.call_for_memory(scope, node, var, routine, CONTEXT, size.typed, *old)
        scope.bind_dense(var, buffer, self.pointer(buffer, Header.block))

    def bind_record(self, scope: Scope, var: Var, record: str) -> None:
        buffer, data = self.pointer(record, Array.buffer), self.pointer(record, Array.data)
        scope.bind_dense(var, buffer, data)

    def copy(
        self, scope: Scope, node: Node, result: Var, routine: str = "qiln.clone_on_threads"
    ) -> None:
        """Bind `result` to a C-ordered copy of the node's first operand."""
        (record,) = self.records(scope, node.operands[:1])
        self.call_for_memory(scope, node, result, routine, CONTEXT, record)
        self.bind_record(scope, result, record)

    def release(self, scope: Scope, array: Operand) -> None:
        if array not in self.unit.uncounted:
            self.code.call("void", "qiln.release", CONTEXT, scope.array(array).buffer)

    def borrow(self, scope: Scope, array: Var) -> None:
        """Give it a header with one reference and no block: it is written in place, never freed."""
        header = self.code.reserve(Header.SIZE)
        self.code.store(1, self.field(header, Header.references))
        self.code.store(0, self.field(header, Header.block))
        scope.bind(array, scope.array(array)._replace(buffer=header))
