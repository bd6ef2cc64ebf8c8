"""Joins the values that several paths leave in one place: the arms of a branch, or the start of a
loop and the end of its body. What is the same on all paths stays, and the rest goes into carries.
"""

from __future__ import annotations

import operator
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from enum import Enum
from typing import Any

from qiln.ir import (
    BOOL,
    FALSE,
    INT64,
    TRUE,
    Const,
    Operand,
    Shape,
    Size,
    axis,
    identity_index,
    linear_offset,
    product,
    tree,
)
from qiln.trace.control.object_joins import (
    join_in_python,
    join_key,
    no_common_form,
    was_carried_in_python,
)
from qiln.trace.control.slots import Carry, resolved, signed
from qiln.trace.control.union_joins import Build, Join, join_numbers, join_union
from qiln.trace.core import (
    Array,
    LayoutPlan,
    Layouts,
    Memo,
    Provenance,
    RunTime,
    Scalar,
    Scope,
    Steps,
    as_operand,
    as_size,
    current,
    dtype_of,
    is_number,
    wrap,
)
from qiln.trace.numbers import Mixed, kinds_of
from qiln.trace.values import (
    DEAD,
    PLAIN,
    UNBOUND,
    Algebraic,
    Choice,
    Conflict,
    Deferred,
    Maybe,
    Objects,
    Place,
    RunTimeList,
    components,
    identity,
    make_run_time,
    options_of,
    plugin_spec_of,
    structure,
)


class _Lifted(dict[Hashable, Any]):
    """What `Merge.lifted` has made of each value in each scope."""


class _Form(Enum):
    """How one storage stands for those of several arrays."""

    AS_THEY_ARE = 0
    FLATTENED = 1
    """Their ranks differ, so each is seen as one vector."""
    COPIED = 2
    """It holds only what the arrays show. Being cheaper, it is tried before `FLATTENED`."""


def describe(value: Any) -> str:
    if isinstance(value, Array):
        return f"a {len(value.extents)}-dimensional array"
    if is_number(value):
        return "a number"
    if isinstance(value, RunTime):
        return (
            "one of several objects"
            if isinstance(value, Choice)
            else f"a run-time {value.python_type.__name__}"
        )
    items = tree.children(value)
    if items is not None:
        size = f"keys {list(items)}" if isinstance(value, tree.DICTS) else f"length {len(items)}"
        return f"a {type(value).__name__} with {size}"
    return repr(value) if isinstance(value, PLAIN) else f"a {type(value).__name__} object"


def _joins(value: Any) -> bool:
    return is_number(value) or (isinstance(value, Algebraic) and not tree.children(value))


class Merge(Join):
    def __init__(self, scopes: Sequence[Scope], inner: Scope, memo: Memo | None = None) -> None:
        super().__init__(scopes, inner, memo)
        self.unrollable: Hashable | None = None
        """The loop, if unrolling it can resolve a conflict."""
        self.claims: Counter[int] = Counter()
        """How many merged containers each original has gone into, by its `id`."""

    def place(self, place: Place, values: Sequence[Any], hint: Any) -> Build:
        """For a loop. A place that ends up as it began leaves no mark on the signature."""
        start = len(self.signature)
        build = self.value(place.name, values, hint)
        unchanged = self.signature[start:] == [identity(values[0])]
        self.signature[start:] = [] if unchanged else [place, *self.signature[start:]]
        return build

    def value(self, name: str, values: Sequence[Any], hint: Any = DEAD) -> Build:
        """`hint` is what a loop's body was last traced with."""
        real = [value for value in values if value is not DEAD]
        same = len(set(map(identity, real))) == 1
        if not real or (same and not self.loosened(hint) and self.is_outer(real[0])):
            kept = real[0] if real else DEAD
            self.signature.append(identity(kept))
            return lambda: kept
        for value in (*real, hint):
            if isinstance(value, Conflict):
                return self.conflict(value)
        if any(value is UNBOUND or isinstance(value, Maybe) for value in real):
            return self.maybe(name, values, hint)
        if any(map(operator.is_not, values, live := self.narrowed(values))):
            return self.value(name, live, hint)
        if (build := join_in_python(self, name, values, hint)) is not None:
            return build
        if any(isinstance(v, Choice) for v in real) or (
            isinstance(hint, Choice) and self.loosened(hint)
        ):
            return join_union(self, name, values, hint) or self.mismatch(name, real)
        if all(isinstance(v, Array) and structure(v) == structure(real[0]) for v in real):
            return self.array(name, [None if v is DEAD else v for v in values], hint)
        if all(map(is_number, real)):
            carried = isinstance(hint, Scalar) and self.loosened(hint)
            build = join_numbers(self, name, values, hint if carried else DEAD)
            return build or self.mismatch(name, real)
        if len(real) == 1 and isinstance(real[0], Deferred):
            return self.deferred(name, values, real[0])
        model = next((v for v in real if isinstance(v, Algebraic) and tree.children(v)), None)
        if model is not None and any(map(_joins, real)):
            return self.value(name, self.lifted(model, values), hint)
        shapes = [(type(v), None if (c := tree.children(v)) is None else list(c)) for v in real]
        outside = any(id(v) in self.trace[Steps].sources for v in real) and tree.is_record(
            type(real[0])
        )
        if (
            shapes[0][1] is not None
            and not (outside and all(map(self.is_outer, real)))
            and shapes.count(shapes[0]) == len(shapes)
        ):
            return self.container(name, values, shapes[0][0], shapes[0][1], hint)

        if all(type(v) in (list, deque, RunTimeList) for v in real):
            make_run_time(*real)
            if all(isinstance(v, RunTimeList) for v in real):
                return self.run_time_list(name, values, hint)
        return join_union(self, name, values, hint) or self.mismatch(name, real)

    def narrowed(self, values: Sequence[Any]) -> Sequence[Any]:
        """Each union without the members that its path rules out."""
        found = list(values)
        for k, value in enumerate(values):
            if isinstance(value, Choice | Mixed):
                with self.trace.at(self.scopes[k]):
                    found[k] = value.narrowed()
        return found

    def mismatch(self, name: str, real: Sequence[Any]) -> Build:
        real = [item for value in real for item in options_of(value) if item is not DEAD]
        first, *others = dict.fromkeys(map(describe, real))
        problem = f"is {first} that depends on the path taken"
        if others:
            problem = f"is {first} on one path and {others[0]} on another"
        message = (
            f"'{name}' {problem}, and the path is known only at run time. Give it the same "
            "structure and rank on all paths, made of numbers and arrays"
        )
        error = no_common_form(self, name, message)
        if any(map(plugin_spec_of, real)):
            # These have no run-time form, so the path is specialised on, if it can be.
            return self.conflict(Conflict(error, self.inner.loop, self.inner.selector))
        return self.conflict(Conflict(error, self.unrollable))

    def deferred(self, name: str, values: Sequence[Any], made: Deferred) -> Build:
        """Text, say, from the one path that does not raise."""
        with self.trace.at(self.scopes[[v is made for v in values].index(True)]):
            parts = tuple(map(wrap, made.call.operands))
        build = self.value(name, [parts if value is made else DEAD for value in values])
        return lambda: made.on([as_operand(part, dtype_of(part)) for part in build()])

    def lifted(self, model: Algebraic, values: Sequence[Any]) -> list[Any]:
        """A loop settles only if each of its merges starts from the same object."""
        found, made = list(values), self.trace.plan[_Lifted]
        for k, scope in enumerate(self.scopes):
            if _joins(values[k]):
                key: Hashable = scope, identity(values[k])
                if key not in made:
                    with self.trace.at(scope):
                        made[key] = model.joinable(values[k])
                found[k] = made[key]
        return found

    def conflict(self, conflict: Conflict) -> Build:
        self.signature.append(Conflict)
        return lambda: conflict

    def loosened(self, hint: Any) -> bool:
        """Whether any part of the value was a carry."""
        if self.memo is None:
            return False
        if was_carried_in_python(self, hint):
            return True
        if isinstance(hint, Scalar) and not isinstance(hint, Mixed):
            return self.was_carried(hint.content)
        if isinstance(hint, RunTimeList):
            return self.loosened(hint.first_state)
        if isinstance(hint, Array):
            sizes = _sizes(hint, _Form.AS_THEY_ARE)
            return hint.storage.carried_by is self.memo or any(map(self.was_carried, sizes))
        return any(map(self.loosened, components(hint) or (tree.children(hint) or {}).values()))

    def is_outer(self, value: Any) -> bool:
        """Whether the value can outlive the scopes as it is."""
        trace, inner = self.trace, self.inner
        if isinstance(value, Array):
            older = all(
                trace[Provenance].is_older(size, inner)
                for size in (*value.extents, *value.position)
            )
            return older and self.outer.within(value.storage.scope)
        if isinstance(value, Scalar) and not isinstance(value, Mixed):
            return isinstance(value.content, Const) or trace[Provenance].is_older(
                Size.of(value.content), inner
            )
        if id(value) in trace[Objects].births:
            return self.outer.within(trace[Objects].births[id(value)][1])
        return all(map(self.is_outer, components(value) or ()))

    def maybe(self, name: str, values: Sequence[Any], hint: Any) -> Build:
        flags = [
            v.bound if isinstance(v, Maybe) else FALSE if v is UNBOUND else TRUE for v in values
        ]
        bound = self.carry(object(), Carry(f"has_{name}", BOOL, flags.__getitem__))
        self.signature.append((Maybe, bound.number))
        *inner, hint = (
            v.value if isinstance(v, Maybe) else DEAD if v is UNBOUND else v
            for v in (*values, hint)
        )
        build = self.value(name, inner, hint)
        return lambda: Maybe(bound.var, build())

    def container(
        self, name: str, values: Sequence[Any], kind: type, keys: list[Any], hint: Any
    ) -> Build:
        self.signature.append((kind, keys))
        rows = [(type(v) is kind and tree.children(v)) or {} for v in (*values, hint)]
        builds = []
        for key in keys:
            *parts, part_hint = (row.get(key, DEAD) for row in rows)
            builds.append(self.value(name + tree.path_step(kind, key), parts, part_hint))

        def build() -> Any:
            parts = [each() for each in builds]
            if conflicts := [part for part in parts if isinstance(part, Conflict)]:
                return conflicts[0]
            merged = tree.assemble(kind, keys, parts)
            return (
                merged if issubclass(kind, tuple) else self.replacement(name, merged, values, which)
            )

        which = self.which_outside(name, values, hint)
        self.claims.update({id(value) for value in values})
        return build

    def which_outside(self, name: str, values: Sequence[Any], hint: Any) -> Build:
        """Joins the numbers that tell which outside container each value is, if any may be one."""
        *numbers, hinted = (
            v if v is DEAD else self.trace[Steps].number_of(v) for v in (*values, hint)
        )
        if self.trace.needs_native or not any(
            isinstance(n, Scalar) or n for n in (*numbers, hinted) if n is not DEAD
        ):
            return lambda: None
        return self.value(f"{name}_is_outside", numbers, hinted)

    def replacement(self, name: str, merged: Any, values: Sequence[Any], which: Build) -> Any:
        """A new mutable object, which a write to one of the originals would not reach."""
        trace, originals = self.trace, [value for value in values if value is not DEAD]
        trace[Objects].births[id(merged)] = merged, trace.scope
        trace[Objects].origins[id(merged)] = join_key(self, name)
        if (number := which()) is not None:
            trace[Steps].joined[id(merged)] = number
        if type(merged) is list:
            trace[Objects].sites[id(merged)] = trace[Objects].sites.get(id(originals[0]))
        if any(
            self.claims[id(v)] > 1 or id(v) in trace[Objects].frozen or self.is_outer(v)
            for v in originals
        ):
            trace[Objects].frozen.update(map(id, [merged, *originals]))
        return merged

    def run_time_list(self, name: str, values: Sequence[Any], hint: Any) -> Build:
        first = next(value for value in values if value is not DEAD)
        self.signature.append((RunTimeList, first.site))
        self.claims.update({id(value) for value in values})
        states = [
            v if v is DEAD else v.state_in(s) for v, s in zip(values, self.scopes, strict=True)
        ]
        state = self.value(
            name, states, hint.first_state if isinstance(hint, RunTimeList) else DEAD
        )

        def build() -> Any:
            merged = RunTimeList(first.site, first.python_type).restore(state())
            merged.first_state = merged.state
            return self.replacement(name, merged, values, which)

        which = self.which_outside(name, values, hint)
        return build

    def number(self, name: str, values: Sequence[Any], hint: Any) -> Build:
        """Numbers of one type."""

        def emit(path: int) -> Operand:
            return as_operand(0 if values[path] is DEAD else values[path], dtype)

        dtype, weak, _ = next(kinds_of(v)[0] for v in (*values, hint) if v is not DEAD)
        if dtype == INT64:
            *sizes, hinted = (None if v is DEAD else as_size(v) for v in (*values, hint))
            carry = self.size_carry(name, sizes, hinted)
        else:
            key = dtype, *map(identity, (*values, hint))
            carry = self.carry(key, Carry(name, dtype, emit))
        self.signature.append((dtype, weak, carry.number))
        return lambda: Scalar(carry.var, weak)

    def array(self, name: str, arrays: Sequence[Array | None], hint: Any) -> Build:
        real = [array for array in arrays if array is not None]
        rank = len(real[0].extents)
        hint = hint if structure(hint) == structure(real[0]) else None
        held = hint is not None and self.memo is not None and hint.storage.carried_by is self.memo
        samples = [*real, hint] if held else real
        dtype, form = real[0].dtype, _form(samples)
        flattened = form is _Form.FLATTENED or (form is _Form.AS_THEY_ARE and real[0].flattened)

        rows = [None if array is None else _sizes(array, form) for array in arrays]
        width = len(_sizes(real[0], form))
        hints = () if hint is None else _sizes(hint, form)
        split = len(_layout(real[0], form)[0])
        parts = [
            (self.extent if k < split + rank else self.size)(
                [row[k] if row else None for row in rows], hints[k] if len(hints) == width else None
            )
            for k in range(width)
        ]
        base, extents, index = parts[:split], parts[split : split + rank], parts[split + rank :]
        for part in (*base, *extents):
            if isinstance(part, Carry):
                part.is_extent = True

        storage, holder = real[0].storage, None
        stays = self.outer.within(storage.scope) and all(a.storage is storage for a in real)
        if held or not stays or form is not _Form.AS_THEY_ARE:
            copied = [form is _Form.COPIED and a is not None and not a.is_whole for a in arrays]
            holder = self.holder(name, arrays, copied, dtype, base, hint.storage if held else None)
        read_only = any(array.read_only for array in samples)
        source = f"#{holder.carry.number}" if holder else storage.serial
        self.signature.append((dtype, flattened, read_only, source, signed(parts)))

        def build() -> Array:
            numbers, axes = resolved(index), identity_index(rank)
            position = tuple(
                numbers[k] + linear_offset(axes, numbers[k + 1 : k + 1 + rank])
                for k in range(0, len(numbers), rank + 1)
            )
            window = position, resolved(extents)
            merged = Array(holder.storage if holder else storage, window, flattened, read_only)
            merged.is_merged = True
            return merged

        return build


def _form(arrays: Sequence[Array]) -> _Form:
    if len({(a.flattened, len(a.storage.type.shape)) for a in arrays}) == 1:
        return _Form.AS_THEY_ARE
    can_flatten = all(a.storage.type.shape for a in arrays)
    trace = current()
    if can_flatten and trace.plan[LayoutPlan].exact_views:
        return _Form.FLATTENED
    trace[Layouts].has_copied_views |= can_flatten
    return _Form.COPIED


def _layout(array: Array, form: _Form) -> tuple[Shape, Shape]:
    """The storage's shape in this form, and the array's index into it."""
    if form is _Form.COPIED:
        return array.extents, identity_index(len(array.extents))
    shape = array.storage.type.shape
    return (
        ((product(shape),), (array.offset,)) if form is _Form.FLATTENED else (shape, array.position)
    )


def _sizes(array: Array, form: _Form) -> Shape:
    base, position = _layout(array, form)
    return (*base, *array.extents, *window_numbers(position, len(array.extents)))


def window_numbers(position: Shape, rank: int) -> list[Size]:
    """Each index's start, and its step along each of the window's axes."""
    numbers: list[Size] = []
    for size in position:
        steps = [size.coefficient(axis(k)) for k in range(rank)]
        numbers += [size - linear_offset(identity_index(rank), steps), *steps]
    return numbers
