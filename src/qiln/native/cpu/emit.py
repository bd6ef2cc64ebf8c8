"""A bufferized program as LLVM text.

    i64 main(ptr context, ptr inputs, ptr outputs)

reads one `Array` record for each parameter and fills one for each result. It returns 0, or the
number of the check that failed, whose values it leaves in place of the results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from qiln import ops
from qiln.ir import INT64, OBJECT, Node, Operand, Program, Region, Var, dense_strides, is_object
from qiln.native.abi import Array, State
from qiln.native.cpu import host_ops, launching, library_calls, shared_access
from qiln.native.cpu.control_flow import Function
from qiln.native.cpu.frame import CONTEXT, LibraryOp, Unit, slots
from qiln.native.cpu.loop_forms import emit_loop
from qiln.native.cpu.outlining import Outline
from qiln.native.cpu.scope import ArrayRef, Scope
from qiln.native.llvm import Effort, Lanes, lanes, ufunc_formulas, word

_EMITTERS: dict[type, Callable[..., None]] = {
    ops.MatMul: library_calls.matmul,
    ops.MatVecPair: library_calls.matvec_pair,
    ops.UfuncLoop: library_calls.ufunc_loop,
    ops.Sort: library_calls.sort,
    ops.Draw: library_calls.draw,
    ops.Host: host_ops.host,
    ops.Probe: shared_access.probe,
    ops.Load: shared_access.load,
}
"""The ops that a function of the frame, the scope, the node and the op emits."""


def emit(program: Program, vector_bytes: int) -> Unit:
    main = _Emitter(Unit(program, vector_bytes), Effort.QUICK)
    scope = Scope(main.code)
    main.read_params(scope, program)
    results = main.region(scope, program.body)
    for result, slot in zip(results, slots(results), strict=False):
        main.write_record(scope, result, main.code.offset("%outputs", slot))
    main.define("main", "ptr %context, ptr noalias %inputs, ptr noalias %outputs")
    return main.unit


def _released(nodes: Iterator[Node]) -> tuple[list[Operand], Node | None]:
    """What the leading `release` nodes release, and the first node after them."""
    released: list[Operand] = []
    for node in nodes:
        if not isinstance(node.op, ops.Release):
            return released, node
        released += node.operands
    return released, None


class _Emitter(Function):
    def read_params(self, scope: Scope, program: Program) -> None:
        params = program.body.params
        for k, (param, slot) in enumerate(zip(params, slots(params), strict=False)):
            record, rank = self.code.offset("%inputs", slot), len(param.shape)
            if is_object(param):
                self.bind_box(scope, param, self.field(record, Array.shape))
                continue
            data = self.pointer(record, Array.data)
            if not rank:
                scope.load(param, data)
                continue
            for number, size in enumerate(param.shape):
                if isinstance(size.atom, Var) and size.atom not in scope.known:
                    # The range tells LLVM that a length is never negative.
                    place = self.field(record, Array.shape, number)
                    ref = self.code.let(f"load i64, ptr {place}, !range !{{i64 0, i64 {2**62}}}")
                    scope.bind(size.atom, word(self.code, ref))
            strides = dense_strides(param.shape, param.dtype.itemsize)
            if k in program.strided:
                count = rank - 1 if k in program.rows else rank
                places = [self.field(record, Array.shape, rank + axis) for axis in range(count)]
                refs = [self.code.load("i64", place) for place in places]
                strides = scope.run_time_strides(param, refs)
            scope.bind(param, ArrayRef(self.pointer(record, Array.buffer), data, strides))

    def region(self, scope: Scope, region: Region) -> Sequence[Operand]:
        for number, node in enumerate(region.nodes, 1):
            later = (region.nodes[k] for k in range(number, len(region.nodes)))
            self.node(scope, node, later)
        return region.results

    def kernel(self, scope: Scope, node: Node, later: Iterator[Node]) -> None:
        """Look ahead for memory to write to: an operand that dies here, or a store's window."""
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
            case ops.Loop(cold=True) if not self.is_cold:
                self.cold_loop(scope, node)
            case ops.Loop():
                emit_loop(self, scope, node, op)
            case ops.Branch():
                arms = [partial(self.region, region=region) for region in node.regions]
                self.either(scope, scope.lanes(node.operands[0]), node.results, arms)
            case ops.Check():
                failed = (~scope.lanes(node.operands[0])).ref
                self.fail_if(scope, failed, node, op.failure, node.operands[1:], node.sizes)
            case ops.CheckIndex():
                self.check_index(scope, node, op)
            case ops.Checked():
                a, b = map(scope.lanes, node.operands)
                value, overflow = ufunc_formulas.checked(op.function, a, b)
                self.fail_if(scope, overflow.ref, node, op.failure, node.operands)
                scope.bind(node.result, value)
            case ops.Empty() if is_object(node.result):
                self.bind_box(scope, node.result, CONTEXT)  # The context is a box that holds None.
            case ops.Empty():
                self.allocate(scope, node, node.result)
            case ops.Threads():
                count = self.field(self.code.symbol("qiln.state"), State.threads)
                scope.load(node.result, count)
            case ops.Resize():
                self.resize(scope, node, op.clears)
            case ops.Constant():
                self.unit.pinned.append(op.data)
                scope.bind_dense(node.result, CONTEXT, self.link(op.data.ctypes.data))
            case ops.Reshape():
                scope.bind_dense(node.result, *scope.array(node.operands[0])[:2])
            case LibraryOp():
                library_calls.routine(self, scope, node, op)
            case ops.Borrow():
                shared_access.load(self, scope, node, op)
                self.borrow(scope, node.result)
            case ops.Store():
                shared_access.store(self, scope, node)
            case ops.Recursion():
                self.recursion(scope, node, op.label)
            case ops.Recur():
                self.recur(scope, node, self.recursions[op.label])
            case ops.Release() if is_object(box := node.operands[0]):
                self.code.call("void", "qiln.release_box", CONTEXT, scope.lanes(box).typed)
            case ops.Release():
                self.release(scope, node.operands[0])
            case ops.Share():
                self.share(scope, node)
            case ops.Clone():
                self.copy(scope, node, node.result)
            case ops.Own():
                self.own(scope, node)
            case _ if emitter := _EMITTERS.get(type(op)):
                emitter(self, scope, node, op)
            case _:
                scope.compute(node)

    def cold_loop(self, scope: Scope, node: Node) -> None:
        """A function of its own, so that it takes the least effort wherever it stands."""
        outline = Outline(self, "cold", scope, (), node.uses)
        arguments = outline.arguments(self, scope, ())
        callee = type(self)(self.unit, Effort.QUICK, self.is_in_prange)
        callee.is_cold = True
        outline.define(callee, arguments, node.results, lambda own: callee.loop(own, node))
        outline.call(self, scope, node.results, *arguments)

    def check_index(self, scope: Scope, node: Node, op: ops.CheckIndex) -> None:
        """One unsigned compare sends negative and out-of-range indices to the cold path."""
        index, length = scope.lanes(node.operands[0]), scope.size(node.sizes[0])
        with self.code.rarely(index.is_outside(length).ref) as blocks:
            # Given a plain sum, LLVM would keep it up to date in each iteration of the hot loop.
            wrapped = index + (length & (index >> 63))
            outside = wrapped.is_outside(length)
            self.fail_if(scope, outside.ref, node, op.failure, node.operands, node.sizes)
        scope.bind(node.result, index.merge(wrapped, blocks))

    def index(self, scope: Scope, node: Node) -> None:
        array = scope.array(node.operands[0])
        part = scope.view(array, node.sizes, len(node.result.shape))
        if isinstance(node.op, ops.Update):
            # Only single elements are updated here. A window is written by a kernel.
            lanes.store(scope.number(node.operands[1]), part.data)
            scope.bind(node.result, array)
        elif node.result.shape:
            scope.bind(node.result, part)
        else:
            scope.load(node.result, part.data)

    def bind_box(self, scope: Scope, var: Var, pointer: str) -> None:
        """An object's register has the address of its box, as `runtime/boxes.py` describes."""
        address = self.code.let(f"ptrtoint ptr {pointer} to i64")
        scope.bind(var, Lanes(self.code, OBJECT, 1, address))

    def share(self, scope: Scope, node: Node) -> None:
        """A box and a buffer's header both start with their count of references."""
        code, value = self.code, scope.known[node.operands[0]]
        count = code.let(f"inttoptr {value} to ptr") if is_object(node.result) else value.buffer
        lanes.store(lanes.load(code, INT64, count).parts[0] + 1, count)
        scope.bind(node.result, value)

    def own(self, scope: Scope, node: Node) -> None:
        """Copy the array, unless it has the only reference."""
        references = lanes.load(self.code, INT64, scope.array(node.operands[0]).buffer).parts[0]
        unshare = partial(self.copy, node=node, result=node.result, routine="qiln.unshare")
        self.rarely_moves(scope, node, references.differs(1), unshare)

    def resize(self, scope: Scope, node: Node, clears: bool) -> None:
        (source,), result = node.operands, node.result

        def move(inner: Scope) -> None:
            (record,) = self.records(inner, [source])
            size = inner.saturated_product(result.dtype.itemsize, result.shape)
            self.call_for_memory(
                inner, node, result, "qiln.resize", CONTEXT, record, size.typed, clears
            )
            self.bind_record(inner, result, record)

        changes = scope.size(result.shape[0] - source.shape[0]).differs(0)
        self.rarely_moves(scope, node, changes, move)

    def rarely_moves(
        self, scope: Scope, node: Node, condition: Lanes, move: Callable[[Scope], None]
    ) -> None:
        """The result is the operand's memory, unless the condition holds and `move` binds it."""
        kept = self.registers(scope, node.results, node.operands)
        with self.code.rarely(condition.ref) as blocks:
            inner = scope.nested()
            move(inner)
            copied = self.registers(inner, node.results, node.results)
        self.bind_merged(scope, node.results, [kept, copied], blocks)
