"""The ops that leave a program's own code: for BLAS, NumPy's routines, and prebuilt libraries."""

from __future__ import annotations

from qiln import ops
from qiln.ir import ONE, ZERO, Failure, Node, Type, Var, product
from qiln.native.abi import numpy_routines
from qiln.native.cpu.frame import CONTEXT, Frame, LibraryOp
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import lanes, tiles, word


def matmul(frame: Frame, scope: Scope, node: Node, op: ops.MatMul) -> None:
    code, result, dtype, stacks = frame.code, node.result, node.result.dtype, []
    frame.allocate(scope, node, result)
    # The runtime takes stacks of matrices, so a single matrix gets a leading axis.
    for operand in node.operands:
        array, missing = scope.array(operand), 3 - len(operand.shape)
        stack = array._replace(strides=(ZERO,) * missing + array.strides)
        stacks.append(scope.new_var(Type(dtype, (ONE,) * missing + operand.shape), stack))
    blas = frame.link(numpy_routines.blas(dtype))
    arguments = CONTEXT, blas, *frame.records(scope, stacks), scope.array(result).data
    count, routines = 0, ["null", "null"]
    if dtype.kind == "f" and ONE not in result.shape[-2:]:
        # If the product turns out to be thin, the runtime uses these instead of BLAS.
        count = 2 * frame.unit.vector_bytes // dtype.itemsize
        routines = [code.symbol(tiles.symbol(name, dtype, count)) for name in ("multiply", "pack")]
    frame.call_for_memory(scope, node, result, "qiln.matmul", *arguments, *routines, count)
    if op.sparse is not None:
        options = op.sparse, lanes.part_dtype(dtype).itemsize, op.encodes
        frame.call_for_memory(scope, node, result, "qiln.mend_product", *arguments, *options)


def ufunc_loop(frame: Frame, scope: Scope, node: Node, op: ops.UfuncLoop) -> None:
    code, operands, (*results, failed) = frame.code, list(node.operands), node.results
    if op.overwrites:
        frame.copy(scope, node, results[0])
        operands[0] = results.pop(0)
    for result in results:
        frame.allocate(scope, node, result)
    for k, size in enumerate(node.sizes):
        lanes.store(scope.size(size), frame.scratch("%arguments", 8 * k, 8))
    arrays = [*operands, *results]
    loop, first = frame.link(numpy_routines.ufunc_loop(op)), frame.records(scope, arrays)[0]
    outcome = code.call("i64", "qiln.ufunc_loop", loop, first, len(arrays), "%arguments")
    no_memory = Failure(MemoryError, f"Unable to allocate the workspace of {op.function.__name__}")
    frame.fail_if(scope, word(code, outcome).equals(0).ref, node, no_memory)
    scope.bind(failed, word(code, outcome).equals(2))


def sort(frame: Frame, scope: Scope, node: Node, op: ops.Sort) -> None:
    (source,), positions = node.operands, "null"
    values = Var(source.type) if op.indirect else node.result
    if op.indirect:
        frame.allocate(scope, node, node.result)
        positions = scope.array(node.result).data
    frame.copy(scope, node, values)
    function = frame.link(numpy_routines.sort(op, source.dtype))
    (record,) = frame.records(scope, [values])
    frame.call_for_memory(scope, node, node.result, "qiln.sort", function, record, positions)
    if op.indirect:
        frame.release(scope, values)


def draw(frame: Frame, scope: Scope, node: Node, op: ops.Draw) -> None:
    code, (*state, values) = frame.code, node.results
    # After the generator's words come two bounds, and room for a scalar result.
    places = [frame.scratch("%arguments", 8 * k, 8) for k in range(ops.GENERATOR_WORDS + 3)]
    for operand, place in zip(node.operands, places, strict=False):
        lanes.store(scope.number(operand), place)
    if values.shape:
        frame.allocate(scope, node, values)
    out = scope.array(values).data if values.shape else places[-1]
    sampler = frame.link(numpy_routines.sampler(op.method))
    count = scope.size(product(values.shape))
    code.call("void", "qiln.draw", sampler, places[0], out, count.typed, op.method == "integers")
    for part, place in zip(state, places, strict=False):
        scope.load(part, place)
    if not values.shape:
        scope.load(values, out)


def routine(frame: Frame, scope: Scope, node: Node, op: LibraryOp) -> None:
    call = op.library_call(node)
    for k, result in enumerate(node.results):
        if k < op.in_place:
            scope.bind(result, scope.array(node.operands[k]))
        else:
            frame.allocate(scope, node, result)
    frame.unit.libraries.append(call.library)
    first = frame.records(scope, [*node.operands, *node.results])[0]
    frame.call_for_memory(scope, node, call.largest, call.symbol, first)
