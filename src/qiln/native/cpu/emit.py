"""A bufferized program as LLVM text.

    i64 main(ptr context, ptr inputs, ptr outputs)

reads one `Array` record for each parameter and fills one for each result. It returns 0, or the
number of the check that failed, whose values it leaves in place of the results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from qiln import ops
from qiln.analysis import is_brief
from qiln.ir import (
    BOOL,
    INT64,
    OBJECT,
    ZERO,
    Atom,
    Node,
    Operand,
    Program,
    Region,
    Size,
    Var,
    axis,
    dense_strides,
    is_object,
    linear_offset,
    variables_in,
)
from qiln.native.abi import Array
from qiln.native.cpu import host_ops, launching, library_calls, shared_access
from qiln.native.cpu.frame import CONTEXT, Frame, LibraryOp, Unit, slots
from qiln.native.cpu.loop_forms import place_loop
from qiln.native.cpu.scope import ArrayRef, Scope
from qiln.native.llvm import Effort, Lanes, Typed, lanes, llvm_type, ufunc_formulas

_MAX_DEPTH = 200_000
"""How far recursion may go, if the thread's stack lasts."""
_COMMON = [("ptr", "%context"), ("ptr", "%outputs")]


def emit(program: Program, vector_bytes: int) -> Unit:
    function = Function(Unit(program, vector_bytes), Effort.QUICK)
    scope, results = Scope(function.code), program.body.results
    function.read_params(scope, program)
    function.region(scope, program.body)
    for result, slot in zip(results, slots(results), strict=False):
        function.write_record(scope, result, function.code.offset("%outputs", slot))
    function.define("main", "ptr %context, ptr noalias %inputs, ptr noalias %outputs")
    return function.unit


def _released(nodes: Iterator[Node]) -> tuple[list[Operand], Node | None]:
    """What the first of the nodes release, and the node after those."""
    released: list[Operand] = []
    for node in nodes:
        if not isinstance(node.op, ops.Release):
            return released, node
        released += node.operands
    return released, None


class Callee(NamedTuple):
    """A recursive function. It is passed the outer values that it uses, after its arguments."""

    name: str
    node: Node
    captured: list[Var]


class Around(NamedTuple):
    """The loops around some code: how many, if threads share one, and if one is a `prange`."""

    depth: int = 0
    is_shared: bool = False
    is_vouched: bool = False


class Function(Frame):
    def __init__(
        self, unit: Unit, effort: Effort, callees: dict[int, Callee] | None = None
    ) -> None:
        super().__init__(unit, effort)
        self.callees = callees or {}
        self.around = Around()

    def read_params(self, scope: Scope, program: Program) -> None:
        params = program.body.params
        for k, (param, slot) in enumerate(zip(params, slots(params), strict=False)):
            record, rank = self.code.offset("%inputs", slot), len(param.shape)
            if is_object(param):
                self.bind_box(scope, param, self.field(record, Array.shape))
                continue
            data = self.pointer(record, Array.data)
            if not rank:
                scope.bind(param, lanes.load(self.code, param.dtype, data))
                continue
            for number, size in enumerate(param.shape):
                if isinstance(size.atom, Var) and size.atom not in scope.known:
                    place = self.field(record, Array.shape, number)
                    ref = self.code.let(f"load i64, ptr {place}, !range !{{i64 0, i64 {2**62}}}")
                    scope.bind(size.atom, Lanes(self.code, INT64, 1, ref))
            strides = dense_strides(param.shape, param.dtype.itemsize)
            if k in program.strided:
                places = range(rank, 2 * rank - (k in program.rows))
                refs = [f"load i64, ptr {self.field(record, Array.shape, word)}" for word in places]
                strides = self.run_time_strides(scope, param, list(map(self.code.let, refs)))
            scope.bind(param, ArrayRef(self.pointer(record, Array.buffer), data, strides))

    def region(self, scope: Scope, region: Region) -> Sequence[Operand]:
        for number, node in enumerate(region.nodes, 1):
            later = (region.nodes[k] for k in range(number, len(region.nodes)))
            self.node(scope, node, later)
        return region.results

    def kernel(self, scope: Scope, node: Node, later: Iterator[Node]) -> None:
        dying, following = _released(later)
        placed = None
        if following and isinstance(following.op, ops.Store):
            value, is_alone = following.operands[1], len(following.uses & {*node.results}) == 1
            if is_alone and value in _released(later)[0]:
                placed = shared_access.place_for_store(self, scope, node, following)
        launching.kernel(self, scope, node, dying, placed)

    def node(self, scope: Scope, node: Node, later: Iterator[Node]) -> None:
        """`later` has the rest of its region."""
        match op := node.op:
            case ops.View() | ops.Update():
                self.index(scope, node)
            case ops.Kernel():
                self.kernel(scope, node, later)
            case ops.Loop():
                place_loop(self, scope, node, op)
            case ops.Branch():
                arms = [partial(self.region, region=region) for region in node.regions]
                self.either(scope, scope.lanes(node.operands[0]), node.results, arms)
            case ops.Check():
                failed = (~scope.lanes(node.operands[0])).ref
                self.fail_if(scope, failed, node, op.failure, node.operands[1:], node.sizes)
            case ops.CheckIndex():
                self.check_index(scope, node, op)
            case ops.Checked():
                value, overflow = ufunc_formulas.checked(
                    op.function, *map(scope.lanes, node.operands)
                )
                self.fail_if(scope, overflow.ref, node, op.failure, node.operands, ())
                scope.bind(node.result, value)
            case ops.Empty() if is_object(node.result):
                self.bind_box(scope, node.result, "%context")
            case ops.Empty():
                self.allocate(scope, node, node.result)
            case ops.Resize():
                self.resize(scope, node, op.clears)
            case ops.Constant():
                data = self.link(op.data.ctypes.data, op.data)
                self.bind_dense(scope, node.result, "%context", data)
            case ops.Reshape():
                self.bind_dense(scope, node.result, *scope.array(node.operands[0])[:2])
            case ops.MatMul():
                library_calls.matmul(self, scope, node)
            case ops.UfuncLoop():
                library_calls.ufunc_loop(self, scope, node, op)
            case ops.Sort():
                library_calls.sort(self, scope, node, op)
            case ops.Draw():
                library_calls.draw(self, scope, node, op)
            case LibraryOp():
                library_calls.routine(self, scope, node, op)
            case ops.Host():
                host_ops.host(self, scope, node, op)
            case ops.Probe():
                shared_access.probe(self, scope, node, op)
            case ops.Borrow():
                shared_access.borrow(self, scope, node, op)
            case ops.Load():
                shared_access.load(self, scope, node, op)
            case ops.Store():
                shared_access.store(self, scope, node)
            case ops.Recursion():
                self.recursion(scope, node, op.label)
            case ops.Recur():
                self.call(scope, node, self.callees[op.label])
            case ops.Share() | ops.Release() if is_object(node.operands[0]):
                self.count_box(scope, node)
            case ops.Transfer() | ops.Release():
                self.ownership(scope, node)
            case _:
                scope.compute(node)

    def check_index(self, scope: Scope, node: Node, op: ops.CheckIndex) -> None:
        """Nothing waits for the test, since a negative index takes the path of a wrong one."""
        code, index, length = self.code, scope.lanes(node.operands[0]), scope.size(node.sizes[0])
        before = code.block
        with code.rarely(index.compare("", "uge", "", length).ref):
            wrapped = index + length
            outside = (index >= 0) | (wrapped < 0)
            self.fail_if(scope, outside.ref, node, op.failure, node.operands, node.sizes)
            cold = code.block
        ref = code.phi("i64", [(index.ref, before), (wrapped.ref, cold)])
        scope.bind(node.result, Lanes(code, INT64, 1, ref))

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
                node.result, ArrayRef(array.buffer, pointer, tuple(map(offset.coefficient, axes)))
            )
        else:
            scope.bind(node.result, lanes.load(self.code, node.result.dtype, pointer))

    def bind_box(self, scope: Scope, var: Var, pointer: str) -> None:
        """An object's register has the address of its box, as `runtime/boxes.py` describes."""
        address = self.code.let(f"ptrtoint ptr {pointer} to i64")
        scope.bind(var, Lanes(self.code, OBJECT, 1, address))

    def count_box(self, scope: Scope, node: Node) -> None:
        code, box = self.code, scope.lanes(node.operands[0])
        if isinstance(node.op, ops.Release):
            code.call("void", "qiln.release_box", CONTEXT, box.typed)
            return
        count = code.let(f"inttoptr {box} to ptr")
        lanes.store(lanes.load(code, INT64, count).parts[0] + 1, count)
        scope.bind(node.result, box)

    def ownership(self, scope: Scope, node: Node) -> None:
        code, (source,) = self.code, node.operands
        array = scope.array(source)
        if isinstance(node.op, ops.Release):
            self.release(scope, source)
            return
        result = node.result
        if isinstance(node.op, ops.Clone):
            self.copy(scope, node, result, "qiln.clone_on_threads")
            return
        references = lanes.load(code, INT64, array.buffer).parts[0]
        if isinstance(node.op, ops.Share):
            lanes.store(references + 1, array.buffer)
            scope.bind(result, array)
            return
        shared = references.differs(1)
        self.rarely_moves(scope, node, shared, lambda s: self.copy(s, node, result, "qiln.unshare"))

    def resize(self, scope: Scope, node: Node, clears: bool) -> None:
        (source,), result = node.operands, node.result

        def move(inner: Scope) -> None:
            record = self.temporary_record(inner, source)
            size = self.saturated_product(inner, result.dtype.itemsize, result.shape)
            arguments = CONTEXT, ("ptr", record), size.typed, ("i64", str(int(clears)))
            self.need_memory(inner, node, result, self.code.call("ptr", "qiln.resize", *arguments))
            self.bind_record(inner, result, record)

        changes = scope.size(result.shape[0] - source.shape[0]).differs(0)
        self.rarely_moves(scope, node, changes, move)

    def rarely_moves(
        self, scope: Scope, node: Node, condition: Lanes, move: Callable[[Scope], None]
    ) -> None:
        """The result is the operand's memory, unless the condition holds and `move` binds it."""
        code, result = self.code, node.result
        kept, before = self.registers(scope, [result], node.operands), code.block
        with code.rarely(condition.ref):
            inner = scope.nested()
            move(inner)
            copied, cold = self.registers(inner, [result], [result]), code.block
        pairs = zip(kept, copied, strict=True)
        phis = [code.phi(type, [(a, before), (b, cold)]) for (type, a), (_, b) in pairs]
        self.bind_registers(scope, [result], phis)

    def either(
        self,
        scope: Scope,
        selector: Lanes,
        results: Sequence[Var],
        arms: Sequence[Callable[[Scope], Sequence[Operand] | None]],
    ) -> None:
        """Run one arm, as a branch does. Each gives the results' values, or else binds them."""
        code = self.code
        labels, after, ends = [code.label() for _ in arms], code.label(), []
        if selector.dtype == BOOL:
            code.fork(selector.ref, *labels)
        else:
            cases = " ".join(f"i64 {k}, label %{label}" for k, label in enumerate(labels[:-1]))
            code.do(f"switch {selector}, label %{labels[-1]} [{cases}]")
        for label, arm in zip(labels, arms, strict=True):
            code.start(label)
            inner = scope.nested()
            ends.append((self.registers(inner, results, arm(inner) or results), code.block))
            code.jump(after)
        code.start(after)
        phis = [
            code.phi(type, [(registers[k][1], block) for registers, block in ends])
            for k, (type, _) in enumerate(ends[0][0])
        ]
        self.bind_registers(scope, results, phis)

    def loop(self, scope: Scope, node: Node, span: tuple[str, str] | None = None) -> None:
        code, (body,), op = self.code, node.regions, node.op
        assert isinstance(op, ops.Loop)
        counter, *carries = body.params
        begin, limit = span or ("0", scope.size(node.sizes[0]).ref if node.sizes else None)

        def more(refs: list[str]) -> str:
            if limit is None:
                return refs[1]
            below = code.let(f"icmp slt i64 {refs[0]}, {limit}")
            return code.let(f"and i1 {below}, {refs[1]}") if op.conditional else below

        def iteration(refs: list[str]) -> list[str]:
            inner = scope.nested()
            self.bind_registers(inner, body.params, refs)
            depth, is_shared, is_vouched = outer = self.around
            self.around = Around(depth + 1, is_shared, is_vouched or op.independent)
            self.region(inner, body)
            self.around = outer
            if not is_brief(node):
                self.poll()
            following = [ref for _, ref in self.registers(inner, carries, body.results)]
            return [code.let(f"add nuw nsw i64 {refs[0]}, 1"), *following]

        initial = [
            (llvm_type(counter.dtype), begin),
            *self.registers(scope, carries, node.operands),
        ]
        self.bind_registers(scope, node.results, code.loop(initial, more, iteration)[1:])

    def captured(self, scope: Scope, uses: Iterable[Var]) -> list[Var]:
        """With the sizes and the strides of the arrays among them."""
        found = set(uses)
        for var in [var for var in found if var.shape]:
            found.update(variables_in((*var.shape, *scope.array(var).strides)))
        return sorted(found, key=lambda var: var.key)

    def bind_captured(
        self, scope: Scope, outer: Scope, captured: Sequence[Var], refs: Iterator[str]
    ) -> None:
        for var in captured:
            if var.shape:
                scope.bind(var, ArrayRef(next(refs), next(refs), outer.array(var).strides))
            else:
                self.bind_registers(scope, [var], refs)
        lengths = {size.atom for var in captured for size in var.shape}
        for var in filter(lengths.__contains__, captured if self.effort else ()):
            is_length = self.code.let(f"icmp ult i64 {scope.lanes(var).ref}, {2**62}")
            self.code.call("void", "llvm.assume", ("i1", is_length))

    def passed(self, scope: Scope, captured: Sequence[Var]) -> list[Typed]:
        return [typed for var in captured for typed in self.registers(scope, [var], [var])[:2]]

    def finish(
        self,
        scope: Scope,
        name: str,
        params: Sequence[Typed],
        variables: Sequence[Var],
        values: Sequence[Operand],
    ) -> None:
        """End a function that leaves its results in memory."""
        for k, register in enumerate(self.registers(scope, variables, values)):
            self.code.do(f"store {' '.join(register)}, ptr {self.code.offset('%results', 8 * k)}")
        self.define(name, ", ".join(map(" ".join, [*_COMMON, ("ptr", "%results"), *params])))

    def invoke(self, scope: Scope, node: Node, name: str, arguments: Sequence[Typed]) -> None:
        code = self.code
        types = [type for var in node.results for type in self.register_types(var)]
        results = code.reserve(8 * len(types))
        self.pass_on(code.call("i64", name, *_COMMON, ("ptr", results), *arguments))
        loads = (f"load {type}, ptr {code.offset(results, 8 * k)}" for k, type in enumerate(types))
        self.bind_registers(scope, node.results, [code.let(load) for load in loads])

    def outlined(self, scope: Scope, node: Node) -> None:
        """A loop as a function of its own, which LLVM optimises."""
        captured, inner = self.captured(scope, node.uses), Function(self.unit, Effort.OPTIMISED)
        arguments, own = self.passed(scope, captured), Scope(inner.code)
        params = [(type, inner.code.name()) for type, _ in arguments]
        inner.bind_captured(own, scope, captured, (ref for _, ref in params))
        inner.around = self.around._replace(depth=0)
        inner.loop(own, node)
        name = f"loop.{next(self.unit.function_numbers)}"
        inner.finish(own, name, params, node.results, node.results)
        self.invoke(scope, node, name, arguments)

    def recursion(self, scope: Scope, node: Node, label: int) -> None:
        (body,) = node.regions
        outer = (var for callee in self.callees.values() for var in callee.captured)
        name = f"recursion.{next(self.unit.function_numbers)}"
        callee = Callee(name, node, self.captured(scope, [*body.uses, *outer]))
        inner = Function(self.unit, Effort.OPTIMISED, self.callees | {label: callee})
        code, own = inner.code, Scope(inner.code)
        params = [(type, code.name()) for type, _ in self.arguments(scope, callee, node.operands)]
        rest = (ref for _, ref in params)
        inner.bind_registers(own, body.params, rest)
        inner.bind_captured(own, scope, callee.captured, rest)

        inner.around = self.around._replace(depth=1)
        here = code.let(f"ptrtoint ptr {code.reserve(8)} to i64")
        tests = f"icmp sgt i64 %depth, {_MAX_DEPTH}", f"icmp ult i64 {here}, %floor"
        too_deep = code.let(f"or i1 {', '.join(map(code.let, tests))}")
        inner.fail_if(own, too_deep, node, ops.TOO_DEEP, (), ())
        inner.poll()
        inner.region(own, body)
        inner.finish(
            own, name, [("i64", "%depth"), ("i64", "%floor"), *params], node.results, body.results
        )
        self.call(scope, node, callee)

    def arguments(self, scope: Scope, callee: Callee, operands: Sequence[Operand]) -> list[Typed]:
        own = self.registers(scope, callee.node.regions[0].params, operands)
        return own + self.passed(scope, callee.captured)

    def call(self, scope: Scope, node: Node, callee: Callee) -> None:
        code = self.code
        if self.callees:
            depth, floor = code.let("add i64 %depth, 1"), "%floor"
        else:
            depth, floor = "0", code.call("i64", "qiln.stack_floor")
        arguments = ("i64", depth), ("i64", floor), *self.arguments(scope, callee, node.operands)
        self.invoke(scope, node, callee.name, arguments)
