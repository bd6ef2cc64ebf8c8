"""Joins of values that live in Python, for `Merge`.

If one path has an object, or the paths have no native type in common, all give objects. If one has
an array that Python shares, all must, and the join is of their backing ndarrays.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from qiln import ops
from qiln.ir import OBJECT, CompileError, Operand, Size, Type, axis, identity_index, linear_offset
from qiln.trace.control.slots import Carry, CarryTable, resolved, signed
from qiln.trace.core import Array, Provenance, Storage, named_origin
from qiln.trace.values import DEAD, Object, Python, SharedArray

Build = Callable[[], Any]


def join_key(merge: CarryTable, name: str) -> Hashable:
    """In the plan if the join is to be of objects."""
    return "join", merge.trace.location, merge.trace.stack.path, name


def join_in_python(merge: CarryTable, name: str, values: Sequence[Any], hint: Any) -> Build | None:
    """How to build the joined value, or None if it is native."""
    trace = merge.trace
    if not trace[Python].count and not trace.plan.in_python:
        return None
    real = [value for value in values if value is not DEAD]
    if join_key(merge, name) in trace.plan.in_python:
        trace[Python].unannounced.setdefault(f"assigning to {name}", trace.location)
        return _objects(merge, name, values, hint)
    if any(isinstance(v, Object) for v in (*real, hint)):
        return _objects(merge, name, values, hint)
    arrays = [value for value in real if isinstance(value, Array)]
    is_shared = any(isinstance(v, Array) and v.storage.shared for v in (*arrays, hint))
    if not arrays or not (is_shared or named_origin(name) in trace.plan.in_python):
        return None
    for scope, array in zip(merge.scopes, values, strict=True):
        if not isinstance(array, Array) or array.storage.shared is not None:
            continue
        if (origin := array.storage.origin) == named_origin(name):
            trace.fallback.leave_to_python(
                origin
            )  # An inner join made it, and must share its arrays.
            continue
        with trace.at(scope):
            if trace.derivatives.perturbed and trace[Provenance].may_vary(array.storage.read()):
                trace.refuse(f"a derivative would pass through '{name}', which Python can see")
        if origin is None or not trace.fallback.leave_to_python(origin):
            trace.refuse(f"'{name}' may be an array that Python can see, or one that it cannot")
    if len(arrays) < len(real) or not all(array.storage.shared for array in arrays):
        return None
    first, held = arrays[0].storage, was_carried_in_python(merge, hint)
    if not held and merge.outer.within(first.scope) and all(a.storage is first for a in arrays):
        return None
    if len({_form(array) for array in ([*arrays, hint] if held else arrays)}) > 1:
        return _objects(merge, name, values, hint)
    return _shared_arrays(merge, name, values, hint if held else None)


def was_carried_in_python(merge: CarryTable, hint: Any) -> bool:
    if isinstance(hint, Array) and hint.storage.shared is not None:
        return merge.was_carried(hint.storage.shared.operand)
    return isinstance(hint, Object) and merge.was_carried(hint.operand)


def no_common_form(merge: CarryTable, name: str, message: str) -> CompileError:
    """What reading a variable raises if its paths give it values that no native type holds."""
    trace = merge.trace
    error = CompileError(message, trace.location)
    trace.fallback.attach(error, *([] if trace.needs_native else [join_key(merge, name)]))
    return error


def _objects(merge: CarryTable, name: str, values: Sequence[Any], hint: Any) -> Build:
    def emit(path: int) -> Operand:
        return merge.trace[Python].box(None if values[path] is DEAD else values[path])

    real = [value for value in (*values, hint) if value is not DEAD]
    kinds = {value.kind if isinstance(value, Object) else None for value in real}
    kind = kinds.pop() if len(kinds) == 1 else None
    carry = merge.carry(object(), Carry(name, OBJECT, emit))
    is_fetched = any(isinstance(value, Object) and value.is_fetched for value in real)
    merge.signature.append((Object, kind, is_fetched, carry.number))

    def build() -> Object:
        merged = Object(carry.var, kind)
        merged.is_fetched = is_fetched
        return merged

    return build


def _form(array: Array) -> Hashable:
    return array.dtype, len(array.extents), array.flattened, len(array.storage.type.shape)


def _sizes(array: Array) -> list[Size]:
    """The ndarray's shape, the window's, and for each index a start and the steps."""
    axes, found = identity_index(len(array.extents)), [*array.storage.type.shape, *array.extents]
    for size in array.position:
        steps = [size.coefficient(axis(k)) for k in range(len(axes))]
        found += [size - linear_offset(axes, steps), *steps]
    return found


def _shared_arrays(
    merge: CarryTable, name: str, values: Sequence[Any], hint: Array | None
) -> Build:
    arrays = [value for value in (*values, hint) if isinstance(value, Array)]
    first, backings = arrays[0], [array.storage.shared for array in arrays if array.storage.shared]
    rows = [None if value is DEAD else _sizes(value) for value in values]
    hints = _sizes(hint) if hint is not None else [None] * len(_sizes(first))
    parts = [merge.size([row and row[k] for row in rows], h) for k, h in enumerate(hints)]  # type: ignore[misc]
    split, rank = len(first.storage.type.shape), len(first.extents)
    for part in parts[: split + rank]:
        if isinstance(part, Carry):
            part.is_extent = True

    def emit(path: int) -> Operand:
        if values[path] is DEAD:
            return ops.empty(merge.trace, OBJECT, ())
        backing: Operand = values[path].storage.shared.operand
        return backing

    carry = merge.carry(object(), Carry(name, OBJECT, emit))
    strided, read_only = any(h.strided for h in backings), any(a.read_only for a in arrays)
    merge.signature.append(
        (SharedArray, _form(first), strided, read_only, carry.number, signed(parts))
    )

    def build() -> Array:
        sizes, axes = resolved(parts), identity_index(rank)
        backing = SharedArray(carry.var, Type(first.dtype, sizes[:split]), strided)
        index = sizes[split + rank :]
        position = tuple(
            index[k] + linear_offset(axes, index[k + 1 : k + 1 + rank])
            for k in range(0, len(index), rank + 1)
        )
        window = position, sizes[split : split + rank]
        merged = Array(Storage.of(backing), window, first.flattened, read_only)
        merged.is_merged = True
        return merged

    return build
