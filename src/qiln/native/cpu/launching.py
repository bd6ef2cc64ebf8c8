"""The call of a kernel: its results' memory, its arguments, and the joining of its chunks."""

from __future__ import annotations

from functools import partial

from qiln import ops
from qiln.ir import Node, Operand, Size, Var, dense_strides, product
from qiln.native.abi import CHUNK_WORK, Layers
from qiln.native.cpu.frame import Frame, KernelForm
from qiln.native.cpu.kernels import (
    BLOCK_COLUMNS,
    LAYER_ROWS,
    PARAMS,
    KernelCode,
    define_combiner,
    most_columns,
)
from qiln.native.cpu.partial_results import PARTIALS_BYTES, SLOT
from qiln.native.cpu.rows import Total
from qiln.native.cpu.schedule import Schedule
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Effort, Lanes, lanes, ufunc_formulas, word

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
    is_flat = all(n.sizes == position for n in body.nodes if isinstance(n.op, ops.View))
    if result.dtype.itemsize <= 2 and len(position) > 1 and not is_flat:
        return False  # In place, each row would end with up to 31 elements taken one by one.
    return all(read.operands == (array,) and read.sizes == position for read in reads)


def kernel(
    frame: Frame,
    scope: Scope,
    node: Node,
    dying: list[Operand],
    placed: Operand | None = None,
    of_loop: bool = False,
) -> None:
    """A new array reuses the memory of a `dying` one if it can, since that is in the cache.

    The result that is `placed` has its memory already, and the kernel may also read that. A
    kernel `of_loop` stands for a loop, whose sums keep the sign of a zero.
    """
    code, unit, op = frame.code, frame.unit, node.op
    partials, takes_over = dict[Operand, str](), False
    assert isinstance(op, ops.Kernel)
    for output in op.each_output(node):
        if output.target is not None:
            scope.bind(output.result, scope.array(output.target))
        elif output.result is placed:
            takes_over = True
        elif output.kind == ops.NEW:
            old = next((a for a in dying if _can_become(scope, node, a, output.result)), None)
            frame.allocate(scope, node, output.result, old)
            takes_over |= old is not None
        elif not output.result.shape:
            start = PARTIALS_BYTES * len(partials)
            partials[output.result] = frame.scratch("%partials", start, PARTIALS_BYTES)

    # A reduction's array gets its memory below, once the schedule has shown how much it needs.
    reduced = [o.result for o in op.each_output(node) if o.kind not in (ops.NEW, ops.INTO)]
    reduced = [result for result in reduced if result.shape and result is not placed]
    for result in reduced:
        scope.bind_dense(result, "", "")
    plan = partial(Schedule, node, lambda a: scope.array(a).strides, unit.vector_bytes)
    if (schedule := plan()).divides and schedule.lanes == 1:
        schedule = plan(joins_stretched=False)  # Every element would pay for a division.
    schedule.is_layered &= placed is None or all(
        o.result is not placed for o in schedule.reductions
    )
    # Computing an element twice is wrong once the first result has overwritten its operand.
    schedule.overlaps &= not takes_over
    is_tiny = frame.effort == Effort.QUICK and (product(op.domain(node)).constant or _FEW) < _FEW
    is_tiny |= frame.is_cold
    module = unit.modules[Effort.QUICK if is_tiny else Effort.AS_WRITTEN]
    kernel = KernelCode(module, schedule, of_loop)
    # Kernels with the same text and effort get the same name, and so are compiled once.
    names, text = unit.kernel_names, kernel.code.text()
    if (name := names.get((text, False)) or names.get((text, is_tiny))) is None:
        name = names[text, is_tiny] = f"kernel.{len(names)}"
        kernel.code.define("i64", name, PARAMS)

    extent = scope.size(schedule.extents[schedule.split])
    work = scope.saturated_product(schedule.cost, op.domain(node))
    if schedule.is_layered:
        length = extent
        layers, extent = _cut_into_layers(frame, scope, schedule, work)
    for result in reduced:
        if schedule.is_layered:
            # The other layers lie behind the result, in the same buffer.
            frame.allocate(scope, node, result, copies=layers)
        else:
            frame.allocate(scope, node, result)

    for k, operand in enumerate(kernel.arguments):
        slot = frame.scratch("%arguments", SLOT * k, SLOT)
        if operand.shape or operand in partials:
            code.store(partials.get(operand) or scope.array(operand).data, slot)
        else:
            lanes.store(scope.number(operand), slot)

    is_serial = schedule.in_order and schedule.split in schedule.reduced
    is_threaded = not is_serial and (work.constant is None or work.constant >= CHUNK_WORK)
    unit.kernels[node] = KernelForm(schedule.lanes, is_threaded)
    if is_threaded:
        function = code.function("i64", name, ["ptr", *["i64"] * 4])
        chunks = code.call("i64", "qiln.launch", function, "%arguments", extent.typed, work.typed)
        frame.stop_unless(chunks)
    else:
        code.call("i64", name, "%arguments", 0, extent.typed, 0, 0)
    for output in schedule.reductions:
        if place := partials.get(output.result):
            total = Total.of(output)
            if is_threaded:
                with code.rarely(code.let(f"icmp sgt i64 {chunks}, 1")):
                    combiner = define_combiner(unit.modules[Effort.QUICK], total, False)
                    code.call("void", combiner, place, ("i64", chunks), 1)
            found = total.load(code, total.in_slot(code, place))[-1]
            scope.bind(output.result, ufunc_formulas.convert(found, output.result.dtype))
        elif schedule.is_layered:
            with code.when((layers > 1).ref):
                total = Total(output.kind, output.result.dtype, widens=False)
                combiner = define_combiner(unit.modules[Effort.AS_WRITTEN], total, True)
                code.call(
                    "void", combiner, scope.array(output.result).data, layers.typed, length.typed
                )


def _cut_into_layers(
    frame: Frame, scope: Scope, schedule: Schedule, work: Lanes
) -> tuple[Lanes, Lanes]:
    """Bind the kernel's arguments for that, and give the numbers of its layers and of its parts."""
    code, cut = frame.code, frame.scratch("%arguments", 0, Layers.SIZE)
    sizes = (scope.size(schedule.extents[schedule.loops[k]]).typed for k in (0, -1))
    code.call("void", "qiln.cut_into_layers", cut, *sizes, most_columns(schedule), work.typed)
    fields = Layers.height, Layers.width, Layers.count, Layers.parts
    height, width, count, parts = (
        word(code, code.load("i64", frame.field(cut, f))) for f in fields
    )
    scope.bind(LAYER_ROWS, height)
    scope.bind(BLOCK_COLUMNS, width)
    return count, parts
