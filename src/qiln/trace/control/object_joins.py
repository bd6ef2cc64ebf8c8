"""Joins values that live in Python.

If one path has a Python object, or the paths have no native type in common, every path boxes its
value and the carry is an object. If one path has a shared array, all arrays must be shared: the
plan notes the others, and the trace starts again.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from qiln.ir import OBJECT, Operand
from qiln.trace.control.array_joins import join_shared_arrays, shared_form
from qiln.trace.control.carry_table import Build, Carry, CarryTable
from qiln.trace.core import Array, Provenance, Scope, Storage, current, named_origin
from qiln.trace.values import DEAD, Object, Python, without_dead


def join_key(join: CarryTable, name: str) -> Hashable:
    """The key in `Plan.in_python` that makes this join one of objects."""
    return "join", join.trace.location, join.trace.stack.path, name


def join_in_python(join: CarryTable, name: str, values: Sequence[Any], prior: Any) -> Build | None:
    """How to build the joined value, or None if the join is a native one."""
    trace = join.trace
    if not trace[Python].count and not trace.plan.in_python:
        return None
    live = without_dead(values)
    if is_planned := join_key(join, name) in trace.plan.in_python:
        trace[Python].mention(f"assigning to {name}")
    if is_planned or any(isinstance(v, Object) for v in (*live, prior)):
        return _objects(join, name, values, prior)
    arrays = [value for value in live if isinstance(value, Array) and not value.is_foreign]
    is_shared = any(isinstance(v, Array) and v.storage.shared for v in (*arrays, prior))
    if not arrays or not (is_shared or named_origin(name) in trace.plan.in_python):
        return None
    for scope, array in zip(join.scopes, values, strict=True):
        if isinstance(array, Array) and array.storage.shared is None:
            _plan_to_share(name, array.storage, scope)
    if len(arrays) < len(live) or not all(array.storage.shared for array in arrays):
        return None  # The types differ, or this attempt will be discarded anyway.
    first, was_held = arrays[0].storage, join.carries_backing(prior)
    if not was_held and join.outer.within(first.scope) and all(a.storage is first for a in arrays):
        return None  # Only the window differs, and the native join handles that.
    if len(set(map(shared_form, [*arrays, prior] if was_held else arrays))) > 1:
        return _objects(join, name, values, prior)
    by_path = [None if value is DEAD else value for value in values]
    return join_shared_arrays(join, name, by_path, prior if was_held else None)


def _plan_to_share(name: str, storage: Storage, scope: Scope) -> None:
    """Has the next attempt make this a shared array, or else refuses the join."""
    trace, origin = current(), storage.origin
    if origin == named_origin(name):
        # An inner join of the same variable made it, and will share its own arrays in turn.
        trace.fallback.leave_to_python(origin)
        return
    with trace.at(scope):
        if trace.derivatives.perturbed and trace[Provenance].may_vary(storage.read()):
            trace.refuse(f"a derivative would pass through '{name}', which Python can see")
    if origin is None or not trace.fallback.leave_to_python(origin):
        trace.refuse(f"'{name}' may be an array that Python can see, or one that it cannot")


def _objects(join: CarryTable, name: str, values: Sequence[Any], prior: Any) -> Build:
    def emit(path: int) -> Operand:
        return join.trace[Python].box(None if values[path] is DEAD else values[path])

    live = without_dead([*values, prior])
    kinds = {value.kind if isinstance(value, Object) else None for value in live}
    kind = kinds.pop() if len(kinds) == 1 else None
    carry = join.carry(object(), Carry(name, OBJECT, emit))
    is_fetched = any(isinstance(value, Object) and value.is_fetched for value in live)
    join.signature.append((Object, kind, is_fetched, carry.number))

    def build() -> Object:
        joined = Object(carry.var, kind)
        joined.is_fetched = is_fetched
        return joined

    return build
