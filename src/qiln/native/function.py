"""A bufferized program as LLVM text.

    i64 main(ptr context, ptr inputs, ptr outputs)

reads one `ARRAY` record for each parameter and fills one for each result. It returns 0, or the
number of the check that failed, whose values it leaves in place of the results.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qiln import ops
from qiln.ir import (
    BOOL,
    INDEX,
    INT64,
    ZERO,
    Atom,
    DType,
    Failure,
    Location,
    Node,
    Operand,
    Program,
    Region,
    Shape,
    Size,
    Var,
    axis,
    dense_strides,
    linear_offset,
)
from qiln.native import arithmetic, lanes
from qiln.native.code import Code, Module, Typed
from qiln.native.kernels import PARAMS, SLOT, KernelCode, define_combine, total_dtype
from qiln.native.lanes import Lanes, Number, llvm_type
from qiln.native.library import BLAS_PREFIX
from qiln.native.records import array_words, offset_of
from qiln.native.runtime.threads import CHUNK_WORK, MAX_CHUNKS
from qiln.native.schedule import Schedule
from qiln.native.scope import Array, Scope

_CONTEXT: Typed = ("ptr", "%context")


class Raise(NamedTuple):
    """One way for a program to fail. Its values lie `SLOT` bytes apart."""

    failure: Failure
    dtypes: tuple[DType, ...]
    location: Location


def slots(operands: Sequence[Operand]) -> list[int]:
    """The byte offset of each operand's record, and then their total size."""
    return [0, *itertools.accumulate(8 * array_words(len(o.shape)) for o in operands)]


def _no_memory(var: Operand) -> Failure:
    shape = ", ".join(f"{{{k}}}" for k in range(len(var.shape))) + "," * (len(var.shape) == 1)
    text = f"Unable to allocate an array with shape ({shape}) and data type {var.dtype}"
    return Failure(MemoryError, text)


class Function:
    """The text of a program: `main`, and apart from it the `kernels`, which need no optimising."""

    def __init__(self, program: Program, vector_bytes: int) -> None:
        self.main, self.kernels = Module(), Module()
        self.raises: list[Raise] = []
        self.constants: dict[str, np.ndarray] = {}
        self.code = Code(self.main)
        self._vector_bytes = vector_bytes
        self._kernel_names: dict[str, str] = {}
        self._strided = ops.strided_values(program)
        self._in_rows = set(program.strided).intersection(program.written) <= set(program.rows)
        self._scratch = {"%arguments": 0, "%partials": 0, "%record": 0}

        scope = Scope(self.code)
        self.read_params(scope, program)
        self.region(scope, program.body)
        results = program.body.results
        for result, slot in zip(results, slots(results), strict=False):
            record = self.code.offset("%outputs", slot)
            if result.shape:
                self.write_record(scope, result, record)
            else:
                lanes.store(scope.number(result), self.field(record, "shape"))
        self.code.do("ret i64 0")
        for name, size in self._scratch.items():
            self.code.reserve(size, name)
        self.code.define("i64", "main", "ptr %context, ptr noalias %inputs, ptr noalias %outputs")

    def field(self, record: str, name: str, word: int = 0) -> str:
        return self.code.offset(record, offset_of(name) + 8 * word)

    def pointer(self, record: str, name: str) -> str:
        return self.code.let(f"load ptr, ptr {self.field(record, name)}")

    def scratch(self, name: str, start: int, size: int) -> str:
        self._scratch[name] = max(self._scratch[name], start + size)
        return self.code.offset(name, start)

    def run_time_strides(self, scope: Scope, var: Operand, refs: Sequence[str]) -> Shape:
        """Strides from registers. One too few means that the last axis is contiguous."""
        atoms = [Var(INDEX) for _ in refs]
        for atom, ref in zip(atoms, refs, strict=True):
            scope.bind(atom, Lanes(self.code, INT64, 1, ref))
        return (*map(Size.of, atoms), Size.of(var.dtype.itemsize))[: len(var.shape)]

    def read_params(self, scope: Scope, program: Program) -> None:
        params = program.body.params
        for k, (param, slot) in enumerate(zip(params, slots(params), strict=False)):
            record, rank = self.code.offset("%inputs", slot), len(param.shape)
            data = self.pointer(record, "data")
            if not rank:
                scope.bind(param, lanes.load(self.code, param.dtype, data))
                continue
            for number, size in enumerate(param.shape):
                if isinstance(size.atom, Var) and size.atom not in scope.known:
                    place = self.field(record, "shape", number)
                    ref = self.code.let(f"load i64, ptr {place}, !range !{{i64 0, i64 {2**62}}}")
                    scope.bind(size.atom, Lanes(self.code, INT64, 1, ref))
            strides = dense_strides(param.shape, param.dtype.itemsize)
            if k in program.strided:
                places = range(rank, 2 * rank - (k in program.rows))
                refs = [f"load i64, ptr {self.field(record, 'shape', word)}" for word in places]
                strides = self.run_time_strides(scope, param, list(map(self.code.let, refs)))
            scope.bind(param, Array(self.pointer(record, "buffer"), data, strides))

    def write_record(self, scope: Scope, operand: Operand, record: str) -> None:
        array = scope.array(operand)
        self.code.do(f"store ptr {array.buffer}, ptr {self.field(record, 'buffer')}")
        self.code.do(f"store ptr {array.data}, ptr {self.field(record, 'data')}")
        for word, size in enumerate((*operand.shape, *array.strides)):
            lanes.store(scope.size(size), self.field(record, "shape", word))

    def temporary_record(self, scope: Scope, operand: Operand, start: int = 0) -> str:
        record = self.scratch("%record", start, 8 * array_words(len(operand.shape)))
        self.code.do(f"store i64 {len(operand.shape)}, ptr {self.field(record, 'rank')}")
        self.code.do(f"store i64 {operand.dtype.itemsize}, ptr {self.field(record, 'itemsize')}")
        self.write_record(scope, operand, record)
        return record

    # Values that pass through a phi, as lists of registers.

    def stride_count(self, var: Var) -> int:
        return len(var.shape) - self._in_rows if var in self._strided else 0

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

    def bind_registers(self, scope: Scope, variables: Sequence[Var], refs: Sequence[str]) -> None:
        rest = iter(refs)
        for var in variables:
            if var.shape:
                buffer, data, *strides = itertools.islice(rest, 2 + self.stride_count(var))
                dense = dense_strides(var.shape, var.dtype.itemsize)
                known = self.run_time_strides(scope, var, strides) if strides else dense
                scope.bind(var, Array(buffer, data, known))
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
        self.raises.append(Raise(failure, dtypes, node.location))
        with self.code.rarely(condition, rejoin=False):
            inner = scope.nested()
            for k, number in enumerate([*map(inner.number, values), *map(inner.size, sizes)]):
                lanes.store(number, self.code.offset("%outputs", SLOT * k))
            self.code.do(f"ret i64 {len(self.raises)}")

    def need_memory(self, scope: Scope, node: Node, var: Var, obtained: str) -> None:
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

    def allocate(self, scope: Scope, node: Node, var: Var) -> None:
        size = self.saturated_product(scope, var.dtype.itemsize, var.shape)
        buffer = self.code.call("ptr", "qiln.allocate", _CONTEXT, size.typed)
        self.need_memory(scope, node, var, buffer)
        self.bind_dense(scope, var, buffer, self.pointer(buffer, "block"))

    def bind_dense(self, scope: Scope, var: Var, buffer: str, data: str) -> None:
        scope.bind(var, Array(buffer, data, dense_strides(var.shape, var.dtype.itemsize)))

    def region(self, scope: Scope, region: Region) -> None:
        for node in region.nodes:
            self.node(scope, node)

    def node(self, scope: Scope, node: Node) -> None:
        match op := node.op:
            case ops.View() | ops.Update():
                self.index(scope, node)
            case ops.Kernel():
                self.kernel(scope, node)
            case ops.Loop():
                self.loop(scope, node, op.conditional)
            case ops.Branch():
                self.branch(scope, node)
            case ops.Check():
                failed = (~scope.lanes(node.operands[0])).ref
                self.fail_if(scope, failed, node, op.failure, node.operands[1:], node.sizes)
            case ops.CheckIndex():
                index, length = scope.lanes(node.operands[0]), scope.size(node.sizes[0])
                index = (index < 0).choose(index + length, index)
                outside = index.compare("", "uge", "", length).ref
                self.fail_if(scope, outside, node, op.failure, node.operands, node.sizes)
                scope.bind(node.result, index)
            case ops.Checked():
                value, overflow = arithmetic.checked(op.function, *map(scope.lanes, node.operands))
                self.fail_if(scope, overflow.ref, node, op.failure, node.operands, ())
                scope.bind(node.result, value)
            case ops.Empty():
                self.allocate(scope, node, node.result)
            case ops.Constant():
                name = f"constant.{len(self.constants)}"
                self.constants[name] = op.data
                self.bind_dense(scope, node.result, "%context", self.code.symbol(name))
            case ops.Reshape():
                self.bind_dense(scope, node.result, *scope.array(node.operands[0])[:2])
            case ops.MatMul():
                self.matmul(scope, node)
            case ops.Transfer() | ops.Release():
                self.ownership(scope, node)
            case _:
                scope.compute(node)

    def index(self, scope: Scope, node: Node) -> None:
        array = scope.array(node.operands[0])
        offset = linear_offset(node.sizes, array.strides)
        axes = [axis(k) for k in range(len(node.result.shape))]
        origin: dict[Atom, Size] = dict.fromkeys(axes, ZERO)
        pointer = self.code.offset(array.data, scope.size(offset.substitute(origin)).ref)
        if isinstance(node.op, ops.Update):
            lanes.store(scope.number(node.operands[1]), pointer)
            scope.bind(node.result, array)
        elif axes:
            scope.bind(
                node.result, Array(array.buffer, pointer, tuple(map(offset.coefficient, axes)))
            )
        else:
            scope.bind(node.result, lanes.load(self.code, node.result.dtype, pointer))

    def ownership(self, scope: Scope, node: Node) -> None:
        code, (source,) = self.code, node.operands
        array = scope.array(source)
        if isinstance(node.op, ops.Release):
            code.call("void", "qiln.release", _CONTEXT, ("ptr", array.buffer))
            return
        result = node.result
        if isinstance(node.op, ops.Clone):
            self.copy(scope, node, "qiln.clone")
            return
        references = lanes.load(code, INT64, array.buffer).parts[0]
        if isinstance(node.op, ops.Share):
            lanes.store(references + 1, array.buffer)
            scope.bind(result, array)
            return
        kept, before = self.registers(scope, [result], [source]), code.block
        with code.rarely(references.differs(1).ref):
            inner = scope.nested()
            self.copy(inner, node, "qiln.unshare")
            copied, cold = self.registers(inner, [result], [result]), code.block
        pairs = zip(kept, copied, strict=True)
        phis = [code.phi(type, [(a, before), (b, cold)]) for (type, a), (_, b) in pairs]
        self.bind_registers(scope, [result], phis)

    def copy(self, scope: Scope, node: Node, routine: str) -> None:
        record = self.temporary_record(scope, node.operands[0])
        worked = self.code.call("ptr", routine, _CONTEXT, ("ptr", record))
        self.need_memory(scope, node, node.result, worked)
        buffer, data = self.pointer(record, "buffer"), self.pointer(record, "data")
        self.bind_dense(scope, node.result, buffer, data)

    def matmul(self, scope: Scope, node: Node) -> None:
        self.allocate(scope, node, node.result)
        pointers = [self.code.symbol(BLAS_PREFIX + node.result.dtype.name)]
        for k, operand in enumerate(node.operands):
            pointers.append(self.temporary_record(scope, operand, 8 * k * array_words(2)))
        pointers.append(scope.array(node.result).data)
        worked = self.code.call("ptr", "qiln.matmul", _CONTEXT, *(("ptr", p) for p in pointers))
        self.need_memory(scope, node, node.result, worked)

    def loop(self, scope: Scope, node: Node, conditional: bool) -> None:
        code, (body,) = self.code, node.regions
        counter, *carries = body.params
        limit = scope.size(node.sizes[0]).ref if node.sizes else None

        def more(refs: list[str]) -> str:
            if limit is None:
                return refs[1]
            below = code.let(f"icmp slt i64 {refs[0]}, {limit}")
            return code.let(f"and i1 {below}, {refs[1]}") if conditional else below

        def iteration(refs: list[str]) -> list[str]:
            inner = scope.nested()
            self.bind_registers(inner, body.params, refs)
            self.region(inner, body)
            following = [ref for _, ref in self.registers(inner, carries, body.results)]
            return [code.let(f"add nuw nsw i64 {refs[0]}, 1"), *following]

        initial = [(llvm_type(counter.dtype), "0"), *self.registers(scope, carries, node.operands)]
        self.bind_registers(scope, node.results, code.loop(initial, more, iteration)[1:])

    def branch(self, scope: Scope, node: Node) -> None:
        code, selector = self.code, scope.lanes(node.operands[0])
        labels, after = [code.label() for _ in node.regions], code.label()
        if selector.dtype == BOOL:
            code.fork(selector.ref, *labels)
        else:
            cases = " ".join(f"i64 {k}, label %{label}" for k, label in enumerate(labels[:-1]))
            code.do(f"switch {selector}, label %{labels[-1]} [{cases}]")
        arms = []
        for label, region in zip(labels, node.regions, strict=True):
            code.start(label)
            inner = scope.nested()
            self.region(inner, region)
            arms.append((self.registers(inner, node.results, region.results), code.block))
            code.jump(after)
        code.start(after)
        phis = [
            code.phi(type, [(registers[k][1], block) for registers, block in arms])
            for k, (type, _) in enumerate(arms[0][0])
        ]
        self.bind_registers(scope, node.results, phis)

    def kernel(self, scope: Scope, node: Node) -> None:
        assert isinstance(node.op, ops.Kernel)
        code, partials = self.code, dict[Operand, str]()
        for output in node.op.each_output(node):
            if output.target is not None:
                scope.bind(output.result, scope.array(output.target))
            elif output.result.shape:
                self.allocate(scope, node, output.result)
            else:
                size = SLOT * MAX_CHUNKS
                partials[output.result] = self.scratch("%partials", size * len(partials), size)

        schedule = Schedule(node, lambda array: scope.array(array).strides, self._vector_bytes)
        kernel = KernelCode(self.kernels, schedule)
        name = self._kernel_names.setdefault(
            kernel.code.text(), f"kernel.{len(self._kernel_names)}"
        )
        kernel.code.define("void", name, PARAMS)
        for k, operand in enumerate(kernel.arguments):
            slot = self.scratch("%arguments", SLOT * k, SLOT)
            if operand.shape or operand in partials:
                pointer = partials.get(operand) or scope.array(operand).data
                code.do(f"store ptr {pointer}, ptr {slot}")
            else:
                lanes.store(scope.number(operand), slot)

        extent = scope.size(schedule.extents[schedule.split]).typed
        work = self.saturated_product(scope, schedule.cost, node.op.domain(node))
        arguments, chunks = ("ptr", "%arguments"), "1"
        if work.constant is not None and work.constant < CHUNK_WORK:
            code.call("void", name, arguments, ("i64", "0"), extent, ("i64", "0"))
        else:
            function = "ptr", code.function("void", name, ["ptr", "i64", "i64", "i64"])
            chunks = code.call("i64", "qiln.launch", function, arguments, extent, work.typed)
        for output in schedule.reductions:
            if place := partials.get(output.result):
                if chunks != "1":
                    combine = define_combine(self.kernels, output.kind, total_dtype(output))
                    code.call("void", combine, ("ptr", place), ("i64", chunks))
                total: Number = lanes.load(code, total_dtype(output), place)
                scope.bind(output.result, arithmetic.convert(total, output.result.dtype))
