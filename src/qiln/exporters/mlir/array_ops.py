"""Array ops, in stablehlo where it has one with NumPy's meaning, and else in the tensor dialect.

What neither has as one op is a `tensor.generate` of the scalar formula:

    %b = tensor.generate %n {
    ^bb0(%i: index):
      ...
      tensor.yield %element : f64
    } : tensor<?xf64>
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from qiln import ir, ops
from qiln.exporters.core import formulas
from qiln.exporters.mlir import scalar_ops, syntax
from qiln.exporters.mlir.scalar_ops import IMPRECISE, size_value, ufunc
from qiln.exporters.mlir.syntax import Tensor, Value, Writer, declared, listed, type_text
from qiln.ir import BOOL, ONE, Axis, Node, Operand, Shape, Size, Type, identity_index

_rows = partial(formulas.op_rows, "stablehlo.")
_STABLEHLO = {
    **_rows("iufc", "add subtract multiply negative=negate"),
    **_rows("b", "add=or multiply=and maximum=or minimum=and"),
    **_rows("biu", "bitwise_and=and bitwise_or=or bitwise_xor=xor invert=not"),
    **_rows("if", "maximum minimum"),
    **_rows("ifc", "absolute=abs"),
    **_rows("fc", "divide sqrt power exp=exponential log sin=sine cos=cosine tan tanh"),
    **_rows("f", "floor ceil rint=round_nearest_even cbrt arctan2=atan2 fmod=remainder complex"),
    **_rows("f", "expm1=exponential_minus_one log1p=log_plus_one"),
    **_rows("c", "real imag"),
}
Slice = list[tuple[Size, Size, int | None]]
"""For each axis of an array: the offset, the stride, and the window's axis that runs along it."""


def can_reduce(function: str, dtype: ir.DType) -> bool:
    return (function, dtype.kind) in _STABLEHLO


def as_slice(index: Shape, window: Shape, array: Shape) -> Slice | None:
    """The index as a slice, if it runs forwards along the axes in their order."""
    parts: Slice = []
    for size, length in zip(index, array, strict=True):
        number = min((leaf.number for leaf in size.leaves if isinstance(leaf, Axis)), default=None)
        offset, stride, last = size, ONE, size
        if number is not None:
            stride = size.coefficient(ir.axis(number))
            offset = size - stride * Size.of(ir.axis(number))
            last = offset + stride * (window[number] - 1)
        if (stride.constant or 0) < 1 or any(isinstance(leaf, Axis) for leaf in offset.leaves):
            return None
        # MLIR rejects a slice that is plainly outside its array, even where it never runs.
        if any((gap.constant or 0) < 0 for gap in (offset, length - 1 - offset, length - 1 - last)):
            return None
        parts.append((offset, stride, number))
    moving = [number for _, _, number in parts if number is not None]
    return parts if moving == list(range(len(window))) else None


def _slice_text(out: Writer, parts: Slice, window: Shape) -> str:
    rows = [(at, ONE if k is None else window[k], stride) for at, stride, k in parts]

    def entry(size: Size) -> object:
        return out.index(size_value(out, size)) if size.constant is None else max(size.constant, 0)

    return " ".join(f"[{listed(map(entry, column))}]" for column in zip(*rows, strict=True))


def _extents(out: Writer, shape: Shape) -> str:
    return listed(out.index(size_value(out, size)) for size in shape if size.constant is None)


def _place(out: Writer, index: Shape, axes: Sequence[Value] = ()) -> str:
    return listed(
        out.index(size_value(out, size, axes) if size.constant is None else size.constant)
        for size in index
    )


def element(out: Writer, array: Value, index: Shape, axes: Sequence[Value] = ()) -> Value:
    text = f"tensor.extract {array}[{_place(out, index, axes)}] : {array.type}"
    return out.let(text, array.dtype)


def _at(out: Writer, operand: Operand, axes: Sequence[Value]) -> Value:
    value = out[operand]
    return element(out, value, identity_index(len(axes)), axes) if operand.shape else value


def boxed(out: Writer, value: Value) -> Value:
    """A scalar as a tensor of rank 0."""
    type = Tensor(value.dtype)
    return out.let(f"tensor.from_elements {value} : {type_text(type)}", type)


def _generate(out: Writer, type: Type, formula: Callable[[Sequence[Value]], Value]) -> Value:
    if not type.shape:
        return formula(())
    extents, result = _extents(out, type.shape), out.fresh(type)
    out.line(f"tensor.generate {extents} {{" if extents else "tensor.generate {", [result])
    position = [out.fresh("index", "i") for _ in type.shape]
    out.line(f"^bb0({declared(position)}):")
    with out.indented(f"}} : {result.type}"):
        out.finish("tensor.yield", [formula(list(map(out.integer, position)))])
    return result


def renewed(out: Writer, value: Operand) -> Value:
    """A copy of an array that no canonicalisation takes for the original."""
    return _generate(out, value.type, lambda axes: _at(out, value, axes))


def _filled(out: Writer, operand: Operand, shape: Shape) -> Value:
    if operand.shape:
        return out[operand]
    type, extents = Type(operand.dtype, shape), _extents(out, shape)
    text = f"tensor.splat {out[operand]}{f'[{extents}]' if extents else ''} : {type_text(type)}"
    return out.let(text, type)


def _stablehlo_op(out: Writer, node: Node) -> str | None:
    op, kind, result = node.op, node.operands[0].dtype.kind, node.result.dtype.kind
    if isinstance(op, ops.Select):
        return "stablehlo.select"
    if isinstance(op, ops.Convert):
        # For the other pairs of kinds, stablehlo's conversion is not NumPy's.
        return "stablehlo.convert" if kind + result in ("bi", "bf", "ii", "if", "ff") else None
    if op.name in formulas.PREDICATES and kind in "if":
        return f"stablehlo.compare {formulas.PREDICATES[op.name].upper()},"
    return None if out.exporting and op.name in IMPRECISE else _STABLEHLO.get((op.name, kind))


def _elementwise(out: Writer, node: Node, op: ops.Elementwise) -> Value | None:
    type, operands = node.result.type, node.operands
    if isinstance(op, ops.Bitcast):
        return None
    if isinstance(op, ops.Ufunc) and not scalar_ops.has_formula(op.function, operands[0].dtype):
        return None
    if isinstance(op, ops.Copy):
        if type.shape and not operands[0].shape:
            return _filled(out, operands[0], type.shape)
        # Tensors are values, so an export needs no copy. A dump shows it.
        return out[operands[0]] if out.exporting else None
    if type.shape and (name := _stablehlo_op(out, node)):
        return out.call(name, [_filled(out, operand, type.shape) for operand in operands], type)

    def formula(axes: Sequence[Value]) -> Value:
        return scalar_ops.elementwise(out, op, type.dtype, [_at(out, o, axes) for o in operands])

    return _generate(out, type, formula)


def _read(out: Writer, node: Node, index: Shape) -> Value:
    """A view or a gather, element by element."""
    source, *indices = node.operands

    def formula(axes: Sequence[Value]) -> Value:
        return element(out, out[source], index, [*axes, *(_at(out, i, axes) for i in indices)])

    return _generate(out, node.result.type, formula)


def _is_static(*operands: Operand) -> bool:
    return all((size.constant or 0) > 0 for operand in operands for size in operand.shape)


def _view(out: Writer, node: Node) -> Value:
    (source,), shape, type = node.operands, node.result.shape, node.result.type
    axes = [size.atom.number for size in node.sizes if isinstance(size.atom, Axis)]
    # An index of distinct whole axes is a transpose, or a broadcast if the result has more.
    if len(set(axes)) == len(node.sizes) and tuple(shape[k] for k in axes) == source.shape:
        if len(axes) == len(shape):
            order = [axes.index(k) for k in range(len(axes))]
            return out.call("stablehlo.transpose", [out[source]], type, f", dims = {order}")
        if _is_static(node.result):
            return out.call("stablehlo.broadcast_in_dim", [out[source]], type, f", dims = {axes}")
    if shape and (parts := as_slice(node.sizes, shape, source.shape)):
        window = f"{out[source]}{_slice_text(out, parts, shape)}"
        text = f"tensor.extract_slice {window} : {out[source].type} to {type_text(type)}"
        return out.let(text, type)
    return _read(out, node, node.sizes)


def _update(out: Writer, node: Node) -> Value | None:
    (base, value), shape = out.read(node.operands), node.operands[1].shape
    if not shape:
        text = f"tensor.insert {value} into {base}[{_place(out, node.sizes)}] : {base.type}"
    elif parts := as_slice(node.sizes, shape, node.result.shape):
        window = f"{base}{_slice_text(out, parts, shape)}"
        text = f"tensor.insert_slice {value} into {window} : {value.type} into {base.type}"
    else:
        return None
    return out.let(text, node.result.type)


def _reshape(out: Writer, node: Node) -> Value:
    (source,), result = node.operands, node.result
    counts = {ir.product(each.shape) for each in (source, result)}
    if _is_static(source, result) and len(counts) == 1:
        return out.call("stablehlo.reshape", [out[source]], result.type)
    # Each element's offset in C order is taken apart into an index of the source.
    offset = ir.linear_offset(identity_index(len(result.shape)), ir.dense_strides(result.shape))
    index = []
    for stride in ir.dense_strides(source.shape):
        index.append(offset // stride)
        offset -= index[-1] * stride
    return _read(out, node, tuple(index))


def _reduce(out: Writer, node: Node, op: ops.Reduce) -> Value:
    (source,), type = node.operands, node.result.type
    start = boxed(out, out[ops.identity(op.function, type.dtype)])
    result = out.let(
        f"stablehlo.reduce({out[source]} init: {start}) applies "
        f"{_STABLEHLO[op.function, type.dtype.kind]} across dimensions = {list(op.axes)} : "
        f"({syntax.types([out[source], start])}) -> {type_text(Tensor(*type))}",
        Tensor(*type),
    )
    return result if type.shape else element(out, result, ())


def _matmul(out: Writer, node: Node) -> Value:
    *batch, rows, columns = range(len(node.result.shape))
    axes = f", batching_dims = {batch} x {batch}" if batch else ""
    axes += f", contracting_dims = [{columns}] x [{rows}]"
    return out.call("stablehlo.dot_general", out.read(node.operands), node.result.type, axes)


def _sorts_before(out: Writer, a: Value, b: Value) -> Value:
    less = ufunc(out, "less", a, b)
    if a.dtype.kind != "f":
        return less
    # As in NumPy, NaNs go last.
    only_b = ufunc(out, "bitwise_and", ufunc(out, "equal", a, a), ufunc(out, "not_equal", b, b))
    return ufunc(out, "bitwise_or", less, only_b)


def _sort(out: Writer, node: Node, op: ops.Sort) -> Value:
    operands = [out[node.operands[0]]]
    # `argsort` sorts the positions along with the values.
    if op.indirect:
        operands.append(_generate(out, node.result.type, lambda axes: axes[1]))
    results = list(map(out.fresh, operands))
    options = f"dimension = 1 : i64, is_stable = {str(op.stable).lower()}"
    out.line(f'"stablehlo.sort"({listed(operands)}) <{{{options}}}> ({{', results)
    params = [out.fresh(Tensor(each.dtype)) for each in operands for _ in range(2)]
    out.line(f"^bb0({declared(params)}):")
    with out.indented(f"}}) : ({syntax.types(operands)}) -> ({syntax.types(results)})"):
        pair = (element(out, param, ()) for param in params[:2])
        out.finish("stablehlo.return", [boxed(out, _sorts_before(out, *pair))])
    return results[-1]


def write_array_op(out: Writer, node: Node) -> Value | None:
    """The result of an op on scalars or arrays. None, with nothing written, if it has no form."""
    type = node.result.type
    match op := node.op:
        case ops.Elementwise():
            return _elementwise(out, node, op)
        case ops.Cast():
            source = out[node.operands[0]]
            if source.type != type_text(type) or out.exporting:
                return out.cast(source, type_text(type))
            return out.let(f"tensor.cast {source} : {source.type} to {source.type}", type)
        case ops.View():
            return _view(out, node)
        case ops.Gather():
            return _read(out, node, node.sizes)
        case ops.Update():
            return _update(out, node)
        case ops.Reshape():
            return _reshape(out, node)
        case ops.Reduce() if can_reduce(op.function, type.dtype):
            return _reduce(out, node, op)
        case ops.MatMul() if type.dtype != BOOL:
            return _matmul(out, node)
        case ops.Concatenate():
            pieces = out.read(node.operands)
            return out.call("stablehlo.concatenate", pieces, type, f", dim = {op.axis}")
        case ops.Sort() if node.operands[0].dtype.kind != "c":
            return _sort(out, node, op)
        case ops.SizeOf():
            return _generate(out, type, partial(size_value, out, node.sizes[0]))
        case ops.Empty():
            return out.let(f"tensor.empty({_extents(out, type.shape)}) : {type_text(type)}", type)
        case ops.Constant() if type.shape:
            out.arrays[node.result] = op.data
            return out.let(f"stablehlo.constant {syntax.dense(op.data)} : {type_text(type)}", type)
        case ops.Constant():
            return out.number(op.data[()], type.dtype)
    return None
