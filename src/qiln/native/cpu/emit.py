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
from qiln.native.abi import Array
from qiln.native.cpu import host_ops, launching, library_calls, shared_access
from qiln.native.cpu.control_flow import Function, Nesting
from qiln.native.cpu.frame import CONTEXT, LibraryOp, Unit, slots
from qiln.native.cpu.loop_forms import emit_loop
from qiln.native.cpu.scope import ArrayRef, Scope
from qiln.native.llvm import Effort, Lanes, lanes, ufunc_formulas, word


def emit(program: Program, vector_bytes: int) -> Unit:
    main = _Emitter(Unit(program, vector_bytes), Effort.QUICK, Nesting())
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
                scope.bind(param, lanes.load(self.code, param.dtype, data))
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
                strides = self.run_time_strides(scope, param, refs)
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
            case ops.Resize():
                self.resize(scope, node, op.clears)
            case ops.Constant():
                self.unit.pinned.append(op.data)
                self.bind_dense(scope, node.result, CONTEXT, self.link(op.data.ctypes.data))
            case ops.Reshape():
                self.bind_dense(scope, node.result, *scope.array(node.operands[0])[:2])
            case ops.MatMul():
                library_calls.matmul(self, scope, node, op)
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
                shared_access.load(self, scope, node, op)
                self.borrow(scope, node.result)
            case ops.Load():
                shared_access.load(self, scope, node, op)
            case ops.Store():
                shared_access.store(self, scope, node)
            case ops.Recursion():
                self.recursion(scope, node, op.label)
            case ops.Recur():
                self.recur(scope, node, self.recursions[op.label])
            case ops.Share() | ops.Release() if is_object(node.operands[0]):
                self.count_box(scope, node)
            case ops.Transfer() | ops.Release():
                self.ownership(scope, node)
            case _:
                scope.compute(node)

    def check_index(self, scope: Scope, node: Node, op: ops.CheckIndex) -> None:
        """One unsigned compare sends negative and out-of-range indices to the cold path."""
        code, index, length = self.code, scope.lanes(node.operands[0]), scope.size(node.sizes[0])
        before = code.block
        with code.rarely(index.is_outside(length).ref):
            wrapped = index + length
            outside = (index >= 0) | (wrapped < 0)
            self.fail_if(scope, outside.ref, node, op.failure, node.operands, node.sizes)
            cold = code.block
        ref = code.phi("i64", [(index.ref, before), (wrapped.ref, cold)])
        scope.bind(node.result, word(code, ref))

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
            scope.bind(node.result, lanes.load(self.code, node.result.dtype, part.data))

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
        # What is left is `own`, which copies the array unless it has the only reference.
        shared = references.differs(1)
        self.rarely_moves(scope, node, shared, lambda s: self.copy(s, node, result, "qiln.unshare"))

    def resize(self, scope: Scope, node: Node, clears: bool) -> None:
        (source,), result = node.operands, node.result

        def move(inner: Scope) -> None:
            (record,) = self.records(inner, [source])
            size = self.saturated_product(inner, result.dtype.itemsize, result.shape)
            worked = self.code.call("ptr", "qiln.resize", CONTEXT, record, size.typed, clears)
            self.need_memory(inner, node, result, worked)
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
