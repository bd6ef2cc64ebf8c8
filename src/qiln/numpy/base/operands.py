"""What every NumPy function does first: make arrays of its arguments, and broadcast them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from qiln import ir, ops
from qiln.ir import INT64, ONE, ZERO, Const, DType, Failure, Operand, Shape, Size, identity_index
from qiln.trace import core
from qiln.trace.control import each_object, each_type, promoted
from qiln.trace.core import Array, Tracer, as_operand, as_size, current, dtype_of, integer
from qiln.trace.numbers import Mixed, all_of, compare_sizes, each_case, require
from qiln.trace.outside import Outside
from qiln.trace.values import Choice, Range, RunTimeList

NUMPY_VERSION = tuple(map(int, np.__version__.split(".")[:2]))
_MAX_ATOMS = 64
_CAPTURED_ONE = (
    ". An argument's axis of length 1 broadcasts in a captured program only if it had that length "
    "at the capture, or is named in abstracted_axes"
)


def new_array(operand: Operand) -> Array:
    """An array in C order. `laid_out` makes one in another order."""
    return Array(core.Storage(operand))


def value_of(value: Any) -> Any:
    """A traced array, or else the number as it is, so that a Python number stays weakly typed."""
    return value if core.is_number(value) else as_array(value)


def as_array(value: Any, dtype: DType | None = None) -> Array:
    """`dtype` applies only to the elements of nested sequences, which are converted one by one."""
    if isinstance(value, Array):
        return value
    if isinstance(value, Tracer):
        return new_array(as_operand(value, value.dtype if dtype is None else dtype))
    if isinstance(value, Choice):
        if isinstance(merged := promoted(each_object(value, as_array)), Choice):
            current().refuse("the rank of this array is known only at run time")
        return as_array(merged)
    if isinstance(value, RunTimeList):
        if value.is_mixed:
            return as_array(each_type(value, as_array))
        if value.holds_numbers:
            return new_array(ops.copy(current(), value.table(0).read()))
        return core.native_form("stack a list")(value) if value.item_type else as_array([], dtype)
    if isinstance(value, Range):
        length, start = value.counted().length, as_size(value.start)
        index = start + identity_index(1)[0] * as_size(value.step)
        return new_array(ops.size(current(), index, new_shape([length])))
    if isinstance(value, list | tuple) and core.holds_tracer(value):
        return _stacked(value, dtype)
    return core.constant_array(np.array(value, dtype))


def _stacked(items: Sequence[Any], dtype: DType | None) -> Array:
    """The array of a list or tuple that holds traced values."""
    trace = current()
    parts = [item if core.is_number(item) else as_array(item, dtype) for item in items]
    dtype = core.supported(np.result_type(*map(dtype_of, parts))) if dtype is None else dtype
    shapes = [shape_of(part) for part in parts]
    message = (
        "setting an array element with a sequence. The requested array has an inhomogeneous shape"
    )
    if len(set(map(len, shapes))) > 1:
        raise ValueError(message)
    pairs = [pair for shape in shapes for pair in zip(shapes[0], shape, strict=True)]
    require_equal(pairs, Failure(ValueError, message))
    result = ops.empty(trace, dtype, (Size.of(len(parts)), *shapes[0]))
    for k, part in enumerate(parts):
        index = (Size.of(k), *identity_index(len(shapes[0])))
        result = ops.update(trace, result, index, spread(part, dtype, shapes[0]))
    return new_array(result)


def shape_of(value: Any) -> Shape:
    return value.extents if isinstance(value, Tracer) else ()


def shape_texts(*shapes: Shape, separator: str = ",") -> list[str]:
    """Templates for a message whose values are the sizes of all these shapes."""
    texts, count = [], 0
    for shape in shapes:
        fields = separator.join(f"{{{count + k}}}" for k in range(len(shape)))
        texts.append(f"({fields}{',' * (len(shape) == 1)})")
        count += len(shape)
    return texts


def require_equal(
    pairs: Sequence[tuple[Size, Size]], failure: Failure, shown: Sequence[Size] = ()
) -> None:
    """Check that the sizes of each pair are equal, and record that as a fact."""
    facts = current().facts
    require(all_of([compare_sizes("equal", a, b) for a, b in pairs]), failure, sizes=shown)
    for a, b in pairs:
        facts.assume_equal(a, b)


def may_be_one(size: Size) -> bool:
    """Whether the size can be 1 at run time, and so may have to broadcast.

    An argument's unnamed axis is never 1, since a call with that length compiles a variant of its
    own.
    """
    trace = current()

    def skips_one(size: Size) -> bool:
        # A sum is not 1 if each of its terms is 0 or at least 2.
        return all(
            trace.facts.nonnegative(Size({monomial: coefficient}))
            and (coefficient > 1 or any(map(is_unnamed_axis, monomial)))
            for monomial, coefficient in size.terms
        )

    def is_unnamed_axis(atom: Any) -> bool:
        return trace[core.Provenance].inputs.get(atom) is not None and atom in trace[Outside].sizes

    if size.constant is not None:
        return size == ONE
    spellings = {size, trace.facts.canonical(size)}
    return not any(map(skips_one, spellings)) and not trace.facts.different(size, ONE)


def _require_fit(
    pairs: Sequence[tuple[Size, Size]], kind: type[Exception], message: str, shown: Sequence[Size]
) -> None:
    """Check that the first size of each pair equals the second, or is 1."""
    trace, equal, stretching, conditions = current(), [], [], []
    facts, wrong = trace.facts, set[Size]()
    for size, target in pairs:
        if facts.broadcasts(size, target):
            continue
        # Two sizes that broadcast to each other are equal.
        if not may_be_one(size) or facts.broadcasts(target, size):
            equal.append((target, size))
            conditions.append(compare_sizes("equal", target, size))
        else:
            stretching.append((size, target))
            wrong |= ir.misfits(size, target)
    # Stretching is free in a forward pass, but its transpose is a sum. Under a derivative, prefer
    # to trace again with the arguments' sizes tied together.
    is_costly = trace.derivatives.count and not trace.options.standalone
    if is_costly and sum(trace[Outside].tie({size, *ir.members(to)}) for size, to in stretching):
        raise core.Retrace
    if wrong:
        # As one size, the test adds no more ops to a loop than that of two equal sizes.
        count = ops.size(trace, sum(wrong, ZERO))
        conditions.append(ops.ufunc(trace, "equal", count, Const(0, count.dtype)))
    hint = _CAPTURED_ONE if equal and trace.options.standalone else ""
    require(all_of(conditions), Failure(kind, message, if_one=hint), sizes=shown)
    for pair in equal:
        facts.assume_equal(*pair)
    for pair in stretching:
        facts.assume_broadcasts(*pair)


def _atoms(size: Size) -> int:
    """How many values the size mentions, with repeats. This measures how long it is in print."""
    atoms = [atom for monomial, _ in size.terms for atom in monomial]
    return sum(sum(map(_atoms, a.parts)) if isinstance(a, ir.Compound) else 1 for a in atoms)


def _common_size(sizes: Sequence[Size], target: Size | None) -> Size:
    """What these sizes broadcast to, if they do."""
    trace, facts = current(), current().facts
    if len(sizes) == 1:
        return sizes[0]
    if certain := [size for size in sizes if not may_be_one(size)]:
        # A size that cannot be 1 must be the result. A constant is the simplest such size.
        return min(certain, key=lambda size: size.constant is None)
    for size in sizes:
        if all(facts.broadcasts(other, size) for other in sizes):
            return size
    if target is not None:
        return target
    common = ir.common_length(set[Size]().union(*map(ir.members, sizes)))
    if _atoms(common) > _MAX_ATOMS:
        # Each round of slicing and broadcasting would triple its length, so make it a value.
        common = ir.size_of(ops.size(trace, common))
    return common


def broadcast_shape(
    shapes: Sequence[Shape], kind: type[Exception] = ValueError, into: Shape = ()
) -> Shape:
    """The shape that these broadcast to. A mismatch raises an error of this `kind`.

    If the result must then fit `into` a shape, it takes that shape's sizes where those are simpler.
    """
    result: list[Size] = []
    pairs = []
    for k in range(-max(map(len, shapes), default=0), 0):
        sizes = list(dict.fromkeys(s[k] for s in shapes if len(s) >= -k and s[k] != 1)) or [ONE]
        result.append(common := _common_size(sizes, into[k] if len(into) >= -k else None))
        pairs += [(size, common) for size in sizes if size != common]
    if pairs:
        texts = " ".join(shape_texts(*shapes))
        message = f"operands could not be broadcast together with shapes {texts}"
        _require_fit(pairs, kind, message, [size for shape in shapes for size in shape])
        for _, common in pairs:
            current().facts.assume_extent(common)
    return tuple(result)


def require_broadcasts(shape: Shape, target: Shape) -> None:
    """Check that `shape` broadcasts to `target`. Any extra leading axes must have size 1."""
    padded = (*[ONE] * (len(shape) - len(target)), *target)
    pairs = [(a, b) for a, b in zip(shape[::-1], padded[::-1], strict=False) if a not in (ONE, b)]
    if pairs:
        message = "could not broadcast input array from shape {} into shape {}"
        message = message.format(*shape_texts(shape, target))
        _require_fit(pairs, ValueError, message, [*shape, *target])


def _step(size: Size, target: Size) -> Size:
    """How far the index into an axis moves for each position along the one it broadcasts to."""
    if size == target:
        return ONE
    facts = current().facts
    if facts.nonnegative(1 - size):
        return ZERO  # The size is at most 1, as that of `x[:1]` is.
    is_same = facts.equal(size, target) or not may_be_one(size)
    return ONE if is_same else ir.stretch_factor(size)


def _stretching_index(extents: Shape, shape: Shape) -> Shape:
    axes, skipped = identity_index(len(shape)), len(shape) - len(extents)
    return tuple(
        ZERO if k < 0 else axes[k] * _step(size, shape[k])
        for k, size in enumerate(extents, skipped)
    )


def stretched(array: Array, shape: Shape) -> Array:
    """A view in a shape that the array is known to broadcast to."""
    return array.window(_stretching_index(array.extents, shape), shape)


def elements(value: Any, dtype: DType, shape: Shape) -> Operand:
    """An operand for an elementwise op of this shape. A scalar stays one."""
    if not shape_of(value):
        return as_operand(value, dtype)
    index = _stretching_index(value.extents, shape)
    if any(map(ir.stretch_factors, index)):
        # As a view of its own, the stretching has a cheap transpose.
        value = new_array(value.read())
    return as_operand(value.window(index, shape), dtype)


def spread(value: Any, dtype: DType, shape: Shape) -> Operand:
    """As `elements`, but a scalar is repeated to fill the shape."""
    operand = elements(value, dtype, shape)
    return operand if operand.shape else ops.full(current(), operand, shape)


def sizes_of(shape: Any) -> list[Size]:
    """A shape argument, which may be a lone integer."""
    several = isinstance(shape, list | tuple | range) or shape_of(shape)
    return [s if isinstance(s, Size) else as_size(s) for s in (shape if several else [shape])]


def new_shape(shape: Any) -> Shape:
    """Convert and check the shape of an array that is about to be made."""
    trace, sizes = current(), sizes_of(shape)
    facts, (text,) = trace.facts, shape_texts(tuple(sizes), separator=", ")
    negative = Failure(ValueError, f"negative dimensions are not allowed: {text}")
    require(all_of([compare_sizes("less_equal", ZERO, s) for s in sizes]), negative, sizes=sizes)
    limits = [compare_sizes("less_equal", size, ir.MAX_ELEMENTS) for size in sizes]
    if len(sizes) > 1 and facts.range(ir.product(sizes))[1] > ir.MAX_ELEMENTS:
        # Multiply as floats, since the product of the integers may wrap.
        total: Operand = Const(1, ir.FLOAT64)
        for size in sizes:
            factor = ops.convert(trace, ops.size(trace, size), ir.FLOAT64)
            total = ops.ufunc(trace, "multiply", total, factor)
        limits.append(ops.ufunc(trace, "less_equal", total, Const(ir.MAX_ELEMENTS, ir.FLOAT64)))
    too_large = Failure(MemoryError, f"Unable to allocate an array with shape {text}")
    require(all_of(limits), too_large, sizes=sizes)
    for size in sizes:
        facts.assume_extent(size)
    return tuple(sizes)


def as_count(value: Any) -> Any:
    """NumPy's integers as Python's, or in an array as int64. Anything else stays as it is."""
    if type(value) in (tuple, list):
        return type(value)(map(as_count, value))
    if isinstance(value, Mixed):
        return each_case(as_count, value)
    if not isinstance(value, Tracer | np.integer | np.ndarray) or value.dtype.kind not in "iu":
        return value
    if core.is_number(value) or not value.ndim:
        return integer(as_size(value))
    return value if value.dtype == INT64 else new_array(as_operand(as_array(value), INT64))


def one_axis(axis: Any, rank: int) -> int:
    return int(normalize_axis_index(operator.index(axis), rank))


def several_axes(axes: Any, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    found = tuple(one_axis(k, rank) for k in (axes if isinstance(axes, tuple | list) else [axes]))
    if len(set(found)) < len(found):
        raise ValueError("repeated axis")
    return found
