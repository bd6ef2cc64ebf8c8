"""The call of a kernel: its results' memory, its arguments, and the joining of its chunks."""

from __future__ import annotations

from functools import partial

from qiln import ops
from qiln.ir import Node, Operand, Size, Var, dense_strides, product
from qiln.native.abi import CHUNK_WORK
from qiln.native.cpu.frame import Frame, KernelForm
from qiln.native.cpu.kernels import PARAMS, KernelCode
from qiln.native.cpu.partial_results import PARTIALS_BYTES, SLOT, define_combiner
from qiln.native.cpu.rows import total_dtype
from qiln.native.cpu.schedule import Schedule
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Effort, lanes, ufunc_formulas

_FEW = 8
"""A kernel with fewer elements than this is compiled with the least effort."""


def _can_become(scope: Scope, node: Node, array: Operand, result: Var) -> bool:
    """Whether the result may overwrite the array, which is read only at the position written."""
    body, memory = node.body, scope.array(array)
    if array.type != result.type or result.shape != ops.Kernel.domain(node):
        return False
    if memory.strides != dense_strides(array.shape, array.dtype.itemsize):
        return False
    loads = (n for n in body.nodes if isinstance(n.op, ops.View))
    reads = (load for load in loads if scope.array(load.operands[0]).buffer == memory.buffer)
    position = tuple(map(Size.of, body.params))
    return all(read.operands == (array,) and read.sizes == position for read in reads)


def kernel(
    frame: Frame, scope: Scope, node: Node, dying: list[Operand], placed: Operand | None = None
) -> None:
    """A new array reuses the memory of a `dying` one if it can, since that is in the cache.

    The result that is `placed` has its memory already, and the kernel may also read that.
    """
    code, unit, op = frame.code, frame.unit, node.op
    partials, takes_over = dict[Operand, str](), False
    assert isinstance(op, ops.Kernel)
    for output in op.each_output(node):
        if output.target is not None:
            scope.bind(output.result, scope.array(output.target))
        elif output.result is placed:
            takes_over = True
        elif output.result.shape:
            old = next((a for a in dying if _can_become(scope, node, a, output.result)), None)
            frame.allocate(scope, node, output.result, old)
            takes_over |= old is not None
        else:
            start = PARTIALS_BYTES * len(partials)
            partials[output.result] = frame.scratch("%partials", start, PARTIALS_BYTES)

    plan = partial(Schedule, node, lambda a: scope.array(a).strides, unit.vector_bytes)
    if (schedule := plan()).divides and schedule.lanes == 1:
        schedule = plan(joins_stretched=False)  # Every element would pay for a division.
    # Computing an element twice is wrong once the first result has overwritten its operand.
    schedule.overlaps &= not takes_over
    is_tiny = frame.effort == Effort.QUICK and (product(op.domain(node)).constant or _FEW) < _FEW
    is_tiny |= frame.is_cold
    kernel = KernelCode(unit.modules[Effort.QUICK if is_tiny else Effort.AS_WRITTEN], schedule)
    # Kernels with the same text and effort get the same name, and so are compiled once.
    names, text = unit.kernel_names, kernel.code.text()
    if (name := names.get((text, False)) or names.get((text, is_tiny))) is None:
        name = names[text, is_tiny] = f"kernel.{len(names)}"
        kernel.code.define("i64", name, PARAMS)

    for k, operand in enumerate(kernel.arguments):
        slot = frame.scratch("%arguments", SLOT * k, SLOT)
        if operand.shape or operand in partials:
            code.store(partials.get(operand) or scope.array(operand).data, slot)
        else:
            lanes.store(scope.number(operand), slot)

    extent = scope.size(schedule.extents[schedule.split]).typed
    work = scope.saturated_product(schedule.cost, op.domain(node))
    is_serial = schedule.in_order and schedule.split in schedule.reduced
    is_threaded = not is_serial and (work.constant is None or work.constant >= CHUNK_WORK)
    unit.kernels[node] = KernelForm(schedule.lanes, is_threaded)
    if is_threaded:
        function = code.function("i64", name, ["ptr", *["i64"] * 4])
        chunks = code.call("i64", "qiln.launch", function, "%arguments", extent, work.typed)
        frame.stop_unless(chunks)
    else:
        code.call("i64", name, "%arguments", 0, extent, 0, 0)
    for output in schedule.reductions:
        if place := partials.get(output.result):
            dtype = total_dtype(output)
            if is_threaded:
                with code.rarely(code.let(f"icmp sgt i64 {chunks}, 1")):
                    combiner = define_combiner(unit.modules[Effort.QUICK], output.kind, dtype)
                    code.call("void", combiner, place, ("i64", chunks))
            total = lanes.load(code, dtype, place)
            scope.bind(output.result, ufunc_formulas.convert(total, output.result.dtype))
