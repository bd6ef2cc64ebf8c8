"""The *values* of a pytree, which are its numbers and arrays, whether traced or plain.

Other leaves, such as None and strings, are known at compile time and pass through unchanged.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import DType, Failure, Operand, Shape, Type, tree
from qiln.numpy.base import new_array, require_equal, shape_of, shape_texts
from qiln.trace import core
from qiln.trace.calls import adopt, with_arrays
from qiln.trace.control import describe, promoted
from qiln.trace.core import Array, Tracer, active, as_operand, current, dtype_of, offers_array
from qiln.trace.outside import Outside
from qiln.trace.values import RunTimeList

Function = Callable[..., Any]


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray)


def is_value(leaf: Any) -> bool:
    return core.is_number(leaf) or is_array(leaf)


def is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def as_pair(value: Any, complaint: str) -> Any:
    """The value, if it is a pair. `complaint` says what should have given one."""
    if not is_pair(value):
        raise TypeError(f"{complaint}, not {describe(value)}")
    return value


def is_scalar(value: Any) -> bool:
    """Whether it is a number, or an array with no axes."""
    return is_value(value) and not rank(value)


def dtype(value: Any) -> DType:
    found: DType = value.dtype if hasattr(value, "dtype") else core.PYTHON_DTYPES[type(value)]
    return found


def rank(value: Any) -> int:
    return len(value.extents) if isinstance(value, Tracer) else int(np.ndim(value))


def shape_text(value: Any) -> str:
    """A shape for a message: the sizes in the call being compiled, or `?` where unknown."""
    if not isinstance(value, Tracer):
        return str(np.shape(value))
    known = current()[Outside].numbers()
    sizes = [s.evaluate(known.get) if s.leaves <= known.keys() else "?" for s in value.extents]
    return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(map(str, sizes))})"


def type_text(value: Any) -> str:
    if not is_value(value):
        return describe(value)
    # As in float64[2, 3].
    return f"{dtype(value)}[{shape_text(value)[1:-1].rstrip(',')}]"


def unified(structure: Any) -> Any:
    """The tree with each union of types promoted, so that every value has a single type."""
    made = promoted(structure)
    return made if made is structure else adopt(made)


def map_leaves(function: Callable[[Any], Any], structure: Any) -> Any:
    """`tree.map_leaves`. In a trace, the new containers and arrays become the trace's own."""
    made = tree.map_leaves(function, structure)
    return made if active.get() is None else adopt(made)


def as_arrays(structure: Any) -> Any:
    """The tree with other libraries' arrays converted to NumPy's."""
    if not any(offers_array(type(leaf)) for leaf in tree.leaves(structure)):
        return structure
    if active.get() is not None:
        return map_leaves(partial(with_arrays, np.asarray), structure)
    return map_leaves(lambda x: core.converted(x) if offers_array(type(x)) else x, structure)


def value_leaves(structure: Any) -> list[Any]:
    return list(filter(is_value, tree.leaves(structure)))


def require_fixed_length(leaf: Any) -> None:
    """A list in a tree needs a leaf for each item, so the trace starts again to unroll its loop."""
    if isinstance(leaf, RunTimeList):
        leaf.give_up("a transformation")


def values_in(structure: Any, what: str) -> list[Any]:
    """Like `value_leaves`, but refuses any other leaf that is known only at run time."""
    for leaf in tree.leaves(structure):
        require_fixed_length(leaf)
        if isinstance(leaf, core.RunTime) and not is_value(leaf):
            current().refuse(f"{what} holds {describe(leaf)}. Make it an array with np.array")
    return value_leaves(structure)


def with_values(structure: Any, values: Iterable[Any]) -> Any:
    """A copy of the tree with these values in place of its own, in order."""
    rest = iter(values)
    return map_leaves(
        lambda leaf: core.of_same_library(leaf, next(rest)) if is_value(leaf) else leaf, structure
    )


def with_items(items: Sequence[Any], positions: Iterable[int], new: Iterable[Any]) -> list[Any]:
    """A copy of the sequence with new items at these positions."""
    changes = dict(zip(positions, new, strict=True))
    return list((dict(enumerate(items)) | changes).values())


def operand_of(value: Any) -> Operand:
    return as_operand(value, dtype_of(value))


def type_of(value: Any) -> Type:
    return Type(dtype_of(value), shape_of(value))


def fresh(operand: Operand, array: bool = False) -> Any:
    """A traced value that shares no memory. With no axes it is a scalar, unless `array`."""
    for size in operand.shape:  # The operand exists, so none of its sizes is negative.
        current().facts.assume_extent(size)
    return new_array(operand) if array else core.wrap(operand)


def matched(first: Any, second: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each leaf of `first`, with its path and what `second` has there.

    Where the trees differ in structure, the two subtrees are yielded whole.
    """
    ours, theirs = tree.children(first), tree.children(second)
    if ours is not None or theirs is not None:
        require_fixed_length(second if theirs is None else first)
    is_same_kind = type(first) is type(second)
    if ours is None or theirs is None or not is_same_kind or ours.keys() != theirs.keys():
        yield path, first, second
        return
    for key, child in ours.items():
        yield from matched(child, theirs[key], path + tree.path_step(type(first), key))


def is_leaf(value: Any) -> bool:
    return tree.children(value) is None


def at(path: str) -> str:
    return f" at {path}" if path else ""


def escaped(text: str) -> str:
    """The text as a literal part of a `Failure`'s template, in which braces mark values."""
    return text.replace("{", "{{").replace("}", "}}")


def conformed(value: Any, type: Type, what: str, exact: bool = False) -> Operand:
    """The value as an operand of this type. Unless `exact`, any same-kind cast is allowed."""
    if not is_value(value):
        raise TypeError(f"{what} must be a number or an array, not {describe(value)}")
    fits = np.can_cast(dtype(value), type.dtype, "same_kind")
    # Python's own numbers adapt to any dtype of their kind, even where it must be exact.
    if not fits or (exact and not core.is_weak(value) and dtype(value) != type.dtype):
        raise TypeError(f"{what} must have the dtype {type.dtype}, not {dtype(value)}")
    require_shape(value, type.shape, what, ValueError)
    return ops.cast(current(), as_operand(value, type.dtype), type.shape)


def require_shape(value: Any, shape: Shape, what: str, error: type[Exception]) -> None:
    """The rank is checked now. Sizes that cannot be proved equal are checked at run time."""
    actual = shape_of(value)
    if len(actual) != len(shape):
        raise error(
            f"{what} must have {len(shape)} dimensions, but has the shape {shape_text(value)}"
        )
    wanted, found = shape_texts(shape, actual, separator=", ")
    failure = Failure(error, f"{escaped(what)} must have the shape {wanted}, not {found}")
    require_equal(list(zip(shape, actual, strict=True)), failure, [*shape, *actual])
