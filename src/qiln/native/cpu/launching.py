"""The call of a kernel: its results' memory, its arguments, and the joining of its chunks."""

from __future__ import annotations

from functools import partial

from qiln import ops
from qiln.ir import Node, Operand, Size, Var, dense_strides, product
from qiln.native.abi import CHUNK_WORK, MAX_CHUNKS
from qiln.native.cpu.frame import Frame
from qiln.native.cpu.kernels import PARAMS, SLOT, KernelCode, define_combine, total_dtype
from qiln.native.cpu.schedule import Schedule
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Effort, lanes, ufunc_formulas

_FEW = 8
"""Fewer elements than this are not worth good code."""


def _define(frame: Frame, schedule: Schedule, is_slight: bool) -> tuple[str, KernelCode]:
    unit = frame.unit
    kernel = KernelCode(unit.modules[Effort.QUICK if is_slight else Effort.AS_WRITTEN], schedule)
    text = kernel.code.text() + " " * is_slight
    name = unit.kernel_names.setdefault(text, f"kernel.{len(unit.kernel_names)}")
    kernel.code.define("i64", name, PARAMS)
    return name, kernel


def _can_become(scope: Scope, node: Node, array: Operand, result: Var) -> bool:
    """Whether the kernel reads each element of the array only where it makes the result's."""
    (body,), memory = node.regions, scope.array(array)
    loads = (n for n in body.nodes if isinstance(n.op, ops.View))
    return (
        array.type == result.type
        and result.shape == ops.Kernel.domain(node)
        and memory.strides == dense_strides(array.shape, array.dtype.itemsize)
        and all(
            load.operands == (array,) and load.sizes == tuple(map(Size.of, body.params))
            for load in loads
            if scope.array(load.operands[0]).buffer == memory.buffer
        )
    )


def kernel(
    frame: Frame, scope: Scope, node: Node, dying: list[Operand], placed: Operand | None = None
) -> None:
    """A new array takes the memory of one that is `dying`, which is in the cache, if it can.

    The result that is `placed` has its memory already, which the kernel may also read.
    """
    code, op, partials, takes_over = frame.code, node.op, dict[Operand, str](), False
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
            size = SLOT * MAX_CHUNKS
            partials[output.result] = frame.scratch("%partials", size * len(partials), size)

    plan = partial(Schedule, node, lambda a: scope.array(a).strides, frame.unit.vector_bytes)
    if (schedule := plan()).divides and schedule.lanes == 1:
        schedule = plan(joins_stretched=False)  # Every element would pay for a division.
    schedule.overlaps &= not takes_over
    is_slight = frame.effort == Effort.QUICK and (product(op.domain(node)).constant or _FEW) < _FEW
    name, kernel = _define(frame, schedule, is_slight)
    for k, operand in enumerate(kernel.arguments):
        slot = frame.scratch("%arguments", SLOT * k, SLOT)
        if operand.shape or operand in partials:
            code.do(f"store ptr {partials.get(operand) or scope.array(operand).data}, ptr {slot}")
        else:
            lanes.store(scope.number(operand), slot)

    extent = scope.size(schedule.extents[schedule.split]).typed
    work = frame.saturated_product(scope, schedule.cost, op.domain(node))
    arguments, zero, chunks = ("ptr", "%arguments"), ("i64", "0"), "1"
    is_serial = schedule.in_order and schedule.split in schedule.reduced
    if is_serial or (work.constant is not None and work.constant < CHUNK_WORK):
        code.call("i64", name, arguments, zero, extent, zero, zero)
    else:
        function = "ptr", code.function("i64", name, ["ptr", *["i64"] * 4])
        chunks = code.call("i64", "qiln.launch", function, arguments, extent, work.typed)
        frame.stop_unless(chunks)
    frame.unit.kernels[node] = schedule.lanes, chunks != "1"
    for output in schedule.reductions:
        if place := partials.get(output.result):
            dtype = total_dtype(output)
            if chunks != "1":
                with code.rarely(code.let(f"icmp sgt i64 {chunks}, 1")):
                    combine = define_combine(frame.unit.modules[Effort.QUICK], output.kind, dtype)
                    code.call("void", combine, ("ptr", place), ("i64", chunks))
            total = lanes.load(code, dtype, place)
            scope.bind(output.result, ufunc_formulas.convert(total, output.result.dtype))
