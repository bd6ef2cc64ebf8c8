"""Joins the values that several paths leave in one place.

The paths are the arms of a branch, or the start of a loop and the end of its body. A value that is
the same on all paths stays as it is, even if it is a compile-time object. Any other is taken apart,
and only the parts that differ become carries. After `y, k = x, 1`, the statement
`if c: y, k = x * 2.0, 1` has one result, and `k` is still the constant 1:

    %y: f64 = branch %c
      { %0: f64 = multiply %x, f64(2.0)
        yield %0 }
      { yield %x }

A loop's join also gets the *prior* value, with which the body was last traced. What was a carry
then stays one, so that each join is at least as general as the last and the tracing ends.

A join never fails by itself. Values with no common form give a `Conflict`, which is an error only
if the variable is read.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from qiln.ir import BOOL, CompileError, Const, tree
from qiln.trace.control.array_joins import join_arrays
from qiln.trace.control.carry_table import Build, Carry, CarryTable
from qiln.trace.control.object_joins import join_in_python, join_key
from qiln.trace.control.union_joins import join_numbers, join_union
from qiln.trace.core import (
    Array,
    RunTime,
    Scalar,
    Steps,
    as_operand,
    current,
    dtype_of,
    is_number,
    wrap,
)
from qiln.trace.numbers import Mixed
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
    identity,
    make_run_time,
    narrowed,
    options_of,
    plugin_spec_of,
    structure,
    without_dead,
)


class _Coerced(dict[Hashable, Any]):
    """What `_coerced` has made of each value in each scope."""


def describe(value: Any) -> str:
    """The value's type, for an error message."""
    if isinstance(value, Array):
        return f"a {len(value.extents)}-dimensional array"
    if is_number(value):
        return "a number"
    if isinstance(value, Choice):
        return "one of several objects"
    if isinstance(value, RunTime):
        return f"a run-time {value.python_type.__name__}"
    if (items := tree.children(value)) is not None:
        size = f"keys {list(items)}" if isinstance(value, tree.DICTS) else f"length {len(items)}"
        return f"a {type(value).__name__} with {size}"
    return repr(value) if isinstance(value, PLAIN) else f"a {type(value).__name__} object"


def _can_coerce(value: Any) -> bool:
    return is_number(value) or (isinstance(value, Algebraic) and not tree.children(value))


def _coerced(model: Algebraic, value: Any) -> Any:
    """Gives a value the form of `model`, as for the 0 that starts a sum of observables.

    The result is cached, since a loop settles only if each join starts from the same object.
    """
    made, key = current().plan[_Coerced], (current().scope, identity(value))
    if key not in made:
        made[key] = model.joinable(value)
    return made[key]


def _keys(value: Any) -> list[Any] | None:
    items = tree.children(value)
    return None if items is None else list(items)


class Join(CarryTable):
    def place(self, place: Place, values: Sequence[Any], prior: Any) -> Build:
        """`value` for a loop. A place that ends up as it began is left out of the signature."""
        start = len(self.signature)
        build = self.value(place.name, values, prior)
        unchanged = self.signature[start:] == [identity(values[0])]
        self.signature[start:] = [] if unchanged else [place, *self.signature[start:]]
        return build

    def value(self, name: str, values: Sequence[Any], prior: Any = DEAD) -> Build:
        """Joins one value from each path. `name` is for messages and for the IR's variables."""
        live = without_dead(values)
        is_same = len(set(map(identity, live))) == 1
        if not live or (is_same and not self.has_carry(prior) and self.predates(live[0])):
            kept = live[0] if live else DEAD
            self.signature.append(identity(kept))
            return lambda: kept
        for value in (*live, prior):
            if isinstance(value, Conflict):
                return self.conflict(value)
        if any(value is UNBOUND or isinstance(value, Maybe) for value in live):
            return self.maybe(name, values, prior)
        # Each union loses the members that its path rules out.
        narrower = self.on_paths(values, lambda v: isinstance(v, Choice | Mixed), narrowed)
        if any(map(operator.is_not, values, narrower)):
            return self.value(name, narrower, prior)
        # From the most precise join to the most general. Each gives None if it does not apply.
        return (
            join_in_python(self, name, values, prior)
            or self.alike(name, values, live, prior)
            or join_union(self, name, values, prior)
            or self.mismatch(name, live)
        )

    def alike(self, name: str, values: Sequence[Any], live: list[Any], prior: Any) -> Build | None:
        """Joins values of one structure, which need no `Choice`."""
        first, was_choice = live[0], isinstance(prior, Choice) and self.has_carry(prior)
        if was_choice or any(isinstance(v, Choice) for v in live):
            return None
        if all(isinstance(v, Array) and structure(v) == structure(first) for v in live):
            return join_arrays(self, name, [None if v is DEAD else v for v in values], prior)
        if all(map(is_number, live)):
            carried = prior if isinstance(prior, Scalar) and self.has_carry(prior) else DEAD
            return join_numbers(self, name, values, carried) or self.mismatch(name, live)
        if len(live) == 1 and isinstance(first, Deferred):
            return self.deferred(name, values, first)
        model = next((v for v in live if isinstance(v, Algebraic) and tree.children(v)), None)
        if model is not None and any(map(_can_coerce, live)):
            return self.value(
                name, self.on_paths(values, _can_coerce, partial(_coerced, model)), prior
            )

        kind, keys = type(first), _keys(first)
        if keys is not None and all(type(v) is kind and _keys(v) == keys for v in live):
            # Dataclasses from outside keep their identity in a `Choice`, so that writes reach them.
            is_outside = tree.is_record(kind) and any(
                id(v) in self.trace[Steps].sources for v in live
            )
            if not (is_outside and all(map(self.predates, live))):
                return self.container(name, values, kind, keys, prior)
        if all(structure(v) == "list" for v in live):
            make_run_time(*live)  # The trace starts again, unless they are such lists or cannot be.
            if all(isinstance(v, RunTimeList) for v in live):
                return self.run_time_list(name, values, first, prior)
        return None

    def mismatch(self, name: str, live: Sequence[Any]) -> Build:
        """The conflict for values that have no common form."""
        live = without_dead(item for value in live for item in options_of(value))
        first, *others = dict.fromkeys(map(describe, live))
        problem = f"is {first} that depends on the path taken"
        if others:
            problem = f"is {first} on one path and {others[0]} on another"
        message = (
            f"'{name}' {problem}, and the path is known only at run time. Give it the same "
            "structure and rank on all paths, made of numbers and arrays"
        )
        # Its first fallback site is this join, which would then be one of Python's objects.
        trace, error = self.trace, CompileError(message, self.trace.location)
        trace.fallback.attach(error, *([] if trace.needs_native else [join_key(self, name)]))
        if any(map(plugin_spec_of, live)):
            # A plugin's objects have no run-time form, so the loop or branch itself must go.
            return self.conflict(Conflict(error, self.inner.loop, self.inner.selector))
        return self.conflict(Conflict(error, self.unrollable))

    def deferred(self, name: str, values: Sequence[Any], made: Deferred) -> Build:
        """Joins the operands of a value such as an f-string, which only one path gives."""
        with self.trace.at(self.scopes[[v is made for v in values].index(True)]):
            parts = tuple(map(wrap, made.call.operands))
        build = self.value(name, [parts if value is made else DEAD for value in values])
        return lambda: made.on([as_operand(part, dtype_of(part)) for part in build()])

    def conflict(self, conflict: Conflict) -> Build:
        self.signature.append(Conflict)
        return lambda: conflict

    def maybe(self, name: str, values: Sequence[Any], prior: Any) -> Build:
        """Joins a variable that some path leaves unbound, with a flag that says if it is bound."""
        flags = [v.bound if isinstance(v, Maybe) else Const(v is not UNBOUND, BOOL) for v in values]
        bound = self.carry(object(), Carry(f"has_{name}", BOOL, flags.__getitem__))
        self.signature.append((Maybe, bound.number))
        *inner, prior = (
            v.value if isinstance(v, Maybe) else DEAD if v is UNBOUND else v
            for v in (*values, prior)
        )
        build = self.value(name, inner, prior)
        return lambda: Maybe(bound.var, build())

    def container(
        self, name: str, values: Sequence[Any], kind: type, keys: list[Any], prior: Any
    ) -> Build:
        """Joins containers of one type and with the same keys, item by item."""
        self.signature.append((kind, keys))
        rows = [(type(v) is kind and tree.children(v)) or {} for v in (*values, prior)]
        builds = []
        for key in keys:
            *parts, prior_part = (row.get(key, DEAD) for row in rows)
            builds.append(self.value(name + tree.path_step(kind, key), parts, prior_part))
        which = self.claim(name, values, prior)

        def build() -> Any:
            parts = [each() for each in builds]
            if conflicts := [part for part in parts if isinstance(part, Conflict)]:
                return conflicts[0]
            made = tree.assemble(kind, keys, parts)
            return made if issubclass(kind, tuple) else self.replacement(name, made, values, which)

        return build

    def run_time_list(self, name: str, values: Sequence[Any], first: Any, prior: Any) -> Build:
        """Joins the lists' lengths and tables."""
        self.signature.append((RunTimeList, first.site))
        pairs = zip(values, self.scopes, strict=True)
        states = [DEAD if value is DEAD else value.state_in(scope) for value, scope in pairs]
        prior_state = prior.first_state if isinstance(prior, RunTimeList) else DEAD
        state, which = self.value(name, states, prior_state), self.claim(name, values, prior)

        def build() -> Any:
            made = RunTimeList(first.site, first.python_type).restore(state())
            made.first_state = made.state
            return self.replacement(name, made, values, which)

        return build

    def claim(self, name: str, values: Sequence[Any], prior: Any) -> Build:
        """Notes that a new container will stand for these.

        If one may be from outside, this also joins a number that says which it is. A result can
        then be the caller's own object, and not a copy.
        """
        self.claims.update({id(value) for value in values})
        numbers = [v if v is DEAD else self.trace[Steps].number_of(v) for v in (*values, prior)]
        may_be_outside = any(isinstance(n, Scalar) or n for n in numbers if n is not DEAD)
        if self.trace.needs_native or not may_be_outside:
            return lambda: None
        return self.value(f"{name}_is_outside", numbers[:-1], numbers[-1])

    def replacement(self, name: str, made: Any, values: Sequence[Any], which: Build) -> Any:
        """Registers a new mutable container, which stands for one original on each path."""
        objects, originals = self.trace[Objects], without_dead(values)
        objects.births[id(made)] = made, self.trace.scope
        objects.origins[id(made)] = join_key(self, name)
        if (number := which()) is not None:
            self.trace[Steps].joined[id(made)] = number
        if type(made) is list:
            objects.sites[id(made)] = objects.sites.get(id(originals[0]))
        # If an original can still be reached another way, a write to one would miss the other.
        for original in originals:
            is_aliased = self.claims[id(original)] > 1 or id(original) in objects.frozen
            if is_aliased or self.predates(original):
                objects.frozen.update(map(id, [made, *originals]))
        return made
