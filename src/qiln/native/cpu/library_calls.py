"""The ops that leave a program's own code: for BLAS, NumPy's routines, and prebuilt libraries."""

from __future__ import annotations

from collections.abc import Sequence

from qiln import ops
from qiln.ir import BOOL, ONE, ZERO, Failure, Node, Operand, Type, Var, product
from qiln.native.abi import numpy_routines
from qiln.native.cpu.frame import CONTEXT, Frame, LibraryOp, slots
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Lanes, lanes, tiles


def records(frame: Frame, scope: Scope, operands: Sequence[Operand]) -> list[str]:
    """Temporary records of the operands, one after another."""
    pairs = zip(operands, slots(operands), strict=False)
    return [frame.temporary_record(scope, operand, start) for operand, start in pairs]


def matmul(frame: Frame, scope: Scope, node: Node) -> None:
    op = node.op
    assert isinstance(op, ops.MatMul)
    frame.allocate(scope, node, node.result)
    code, dtype, stacks = frame.code, node.result.dtype, []
    for operand in node.operands:
        array, missing = scope.array(operand), 3 - len(operand.shape)
        stacks.append(Var(Type(dtype, (ONE,) * missing + operand.shape)))
        scope.bind(stacks[-1], array._replace(strides=(ZERO,) * missing + array.strides))
    pointers = [frame.link(numpy_routines.blas(dtype)), *records(frame, scope, stacks)]
    pointers.append(scope.array(node.result).data)
    is_tiled = dtype.kind == "f" and ONE not in node.result.shape[-2:]
    count = 2 * frame.unit.vector_bytes // dtype.itemsize * is_tiled
    pointers += [
        code.symbol(tiles.symbol(n, dtype, count)) if count else "null"
        for n in ("multiply", "pack")
    ]
    arguments = CONTEXT, *(("ptr", p) for p in pointers), ("i64", str(count))
    worked = code.call("ptr", "qiln.matmul", *arguments)
    frame.need_memory(scope, node, node.result, worked)
    if op.sparse is not None:
        options = op.sparse, lanes.part_dtype(dtype).itemsize, int(op.encodes)
        numbers = [("i64", str(option)) for option in options]
        worked = code.call("ptr", "qiln.mend_product", *arguments[:5], *numbers)
        frame.need_memory(scope, node, node.result, worked)


def ufunc_loop(frame: Frame, scope: Scope, node: Node, op: ops.UfuncLoop) -> None:
    operands, (*results, failed) = list(node.operands), node.results
    if op.overwrites:
        frame.copy(scope, node, results[0], "qiln.clone_on_threads")
        operands[0] = results.pop(0)
    for result in results:
        frame.allocate(scope, node, result)
    for k, size in enumerate(node.sizes):
        lanes.store(scope.size(size), frame.scratch("%arguments", 8 * k, 8))
    arrays = [*operands, *results]
    loop, first = frame.link(numpy_routines.ufunc_loop(op)), records(frame, scope, arrays)[0]
    arguments = ("ptr", loop), ("ptr", first), ("i64", str(len(arrays))), ("ptr", "%arguments")
    code = frame.code
    outcome = code.call("i64", "qiln.ufunc_loop", *arguments)
    no_memory = Failure(MemoryError, f"Unable to allocate the workspace of {op.function.__name__}")
    frame.fail_if(scope, code.let(f"icmp eq i64 {outcome}, 0"), node, no_memory, (), ())
    scope.bind(failed, Lanes(code, BOOL, 1, code.let(f"icmp eq i64 {outcome}, 2")))


def sort(frame: Frame, scope: Scope, node: Node, op: ops.Sort) -> None:
    (source,), positions = node.operands, "null"
    values = Var(source.type) if op.indirect else node.result
    if op.indirect:
        frame.allocate(scope, node, node.result)
        positions = scope.array(node.result).data
    frame.copy(scope, node, values, "qiln.clone_on_threads")
    pointers = frame.link(numpy_routines.sort(op, source.dtype)), *records(frame, scope, [values])
    worked = frame.code.call("ptr", "qiln.sort", *(("ptr", p) for p in (*pointers, positions)))
    frame.need_memory(scope, node, node.result, worked)
    if op.indirect:
        frame.release(scope, values)


def draw(frame: Frame, scope: Scope, node: Node, op: ops.Draw) -> None:
    code, (*words, values) = frame.code, node.results
    places = [frame.scratch("%arguments", 8 * k, 8) for k in range(ops.GENERATOR_WORDS + 3)]
    for operand, place in zip(node.operands, places, strict=False):
        lanes.store(scope.number(operand), place)
    if values.shape:
        frame.allocate(scope, node, values)
    out = scope.array(values).data if values.shape else places[-1]
    pointers = frame.link(numpy_routines.sampler(op.method)), places[0], out
    numbers = scope.size(product(values.shape)).typed, ("i64", str(int(op.method == "integers")))
    code.call("void", "qiln.draw", *(("ptr", p) for p in pointers), *numbers)
    for word, place in zip(words, places, strict=False):
        scope.bind(word, lanes.load(code, word.dtype, place))
    if not values.shape:
        scope.bind(values, lanes.load(code, values.dtype, out))


def routine(frame: Frame, scope: Scope, node: Node, op: LibraryOp) -> None:
    call = op.library_call(node)
    for k, result in enumerate(node.results):
        if k < op.in_place:
            scope.bind(result, scope.array(node.operands[k]))
        else:
            frame.allocate(scope, node, result)
    frame.unit.libraries.append(call.library)
    first = records(frame, scope, [*node.operands, *node.results])[0]
    worked = frame.code.call("ptr", call.symbol, ("ptr", first))
    frame.need_memory(scope, node, call.largest, worked)
