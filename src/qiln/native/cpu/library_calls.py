"""The ops that leave a program's own code: for BLAS, NumPy's routines, and prebuilt libraries."""

from __future__ import annotations

from qiln import ops
from qiln.ir import ONE, UINT64, ZERO, DType, Failure, Node, Operand, Type, Var, product
from qiln.native.abi import numpy_routines
from qiln.native.cpu.frame import CONTEXT, Frame, LibraryOp
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Effort, Lanes, lanes, pcg, tiles, word


def _tiles(frame: Frame, dtype: DType, keeps_sign: bool = False) -> str:
    count = 2 * frame.unit.vector_bytes // dtype.itemsize
    name = tiles.symbol(dtype, count, keeps_sign)
    return frame.code.symbol(name) if dtype.kind == "f" else "null"


def _stack(scope: Scope, operand: Operand) -> Var:
    """The runtime takes stacks of matrices, so a single matrix gets a leading axis."""
    array, missing = scope.array(operand), max(3 - len(operand.shape), 0)
    stack = array._replace(strides=(ZERO,) * missing + array.strides)
    return scope.new_var(Type(operand.dtype, (ONE,) * missing + operand.shape), stack)


def matmul(frame: Frame, scope: Scope, node: Node, op: ops.MatMul) -> None:
    result, dtype = node.result, node.result.dtype
    frame.allocate(scope, node, result)
    stacks = [_stack(scope, operand) for operand in node.operands]
    blas = frame.link(numpy_routines.blas(dtype))
    arguments = CONTEXT, blas, *frame.records(scope, stacks), scope.array(result).data
    outcome = frame.call_for_memory(
        scope,
        node,
        result,
        "qiln.matmul",
        *arguments,
        _tiles(frame, dtype, op.keeps_sign),
        op.tiled,
    )
    if op.sparse is not None:
        options = op.sparse, lanes.part_dtype(dtype).itemsize, op.encodes, outcome
        frame.call_for_memory(scope, node, result, "qiln.mend_product", *arguments, *options)


def matvec_pair(frame: Frame, scope: Scope, node: Node, op: ops.MatVecPair) -> None:
    dtype = node.results[0].dtype
    for result in node.results:
        frame.allocate(scope, node, result)
    factors = [*node.operands, node.results[0]][:4]
    first = frame.records(scope, [_stack(scope, factor) for factor in factors])[0]
    blas, results = frame.link(numpy_routines.blas(dtype)), map(scope.array, node.results)
    arguments = CONTEXT, blas, first, *(result.data for result in results), _tiles(frame, dtype)
    frame.call_for_memory(scope, node, node.results[1], "qiln.matvec_pair", *arguments)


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
    """In a hot loop, the usual case of a single float or integer needs no call."""
    is_single = not node.results[-1].shape and op.method in ("random", "integers")
    if not (is_single and frame.effort == Effort.OPTIMISED and numpy_routines.draws_are_known()):
        return _call_sampler(frame, scope, node, op)
    given = [Lanes(frame.code, UINT64, 1, scope.lanes(operand).ref) for operand in node.operands]
    if op.method == "random":
        drawn = pcg.uniform(given)
    else:
        *words, least, greatest = given
        drawn, is_doubtful = pcg.bounded(words, least, greatest - least)
        with frame.code.rarely(is_doubtful.ref) as blocks:
            _call_sampler(frame, inner := scope.nested(), node, op)
        pairs = zip(drawn, map(inner.lanes, node.results), strict=True)
        drawn = [own.merge(numpys, blocks) for own, numpys in pairs]
    return frame.bind_registers(scope, node.results, (value.ref for value in drawn))


def _call_sampler(frame: Frame, scope: Scope, node: Node, op: ops.Draw) -> None:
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
