"""Makes a parameter of an outside array, with a symbolic size for each axis.

A parameter is always in C order, or has a known stride. A Fortran array is passed as its transpose,
and the traced code gets a window that turns it back. A byte-swapped or unaligned array is passed as
a native copy. An axis of length 1 is a constant, because broadcasting depends on it.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import INDEX, Action, Input, Layout, Node, Size, Type, Var, identity_index, is_nested
from qiln.trace import core
from qiln.trace.core import Array, Order, Parameter, Provenance, Source, Storage
from qiln.trace.values import INPUTS, Memory, SharedArray

_MAX_WORK = 100_000


class _TiedAxes(dict[str, str]):
    """The group of each input axis that is guarded to have the same length as others."""


def needs_copy(array: np.ndarray) -> bool:
    return not (array.dtype.isnative and array.flags.aligned)


def is_unsafe(array: np.ndarray) -> bool:
    """Whether it can be written, and two of its elements may share memory."""
    if (
        array.flags.forc
        or is_nested(array.transpose(core.order_of(array)))
        or not array.flags.writeable
    ):
        return False
    # Take the first axis on which the indices of two such elements differ. Shifting both keeps them
    # overlapping, so it is enough to test index 0 on that axis against all the others.
    rests = (array[(0,) * k] for k in range(array.ndim))
    try:
        return any(np.shares_memory(rest[:1], rest[1:], _MAX_WORK) for rest in rests)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def refuse_self_overlap(steps: core.Steps, parameter: Parameter) -> None:
    """Guards, for an array that the program writes to, that it does not overlap itself.

    A writeable sliding window does. A program assumes that a parameter's elements are distinct.
    """
    source = parameter.original or parameter.source
    if parameter.original or Layout.of(source.value).is_irregular:
        steps.guard(source, is_unsafe)
        if is_unsafe(source.value):
            raise ValueError(
                f"the elements of {source.name} overlap in memory, and this function writes to it. "
                "Pass a copy"
            )


def _native_copy(array: Any) -> np.ndarray | None:
    if type(array) is not np.ndarray or not needs_copy(array):
        return None
    copy = array.astype(array.dtype.newbyteorder("="))
    copy.flags.writeable = array.flags.writeable
    return copy


def _form_of_original(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype.isnative, array.flags.forc


def _order_without_broadcast(array: np.ndarray) -> Order:
    return tuple(k for k in core.order_of(array) if array.strides[k] or array.shape[k] < 2)


class ArrayInputs(core.Steps):
    def __init__(self, trace: core.Trace, transformation: Any) -> None:
        super().__init__(trace)
        self.transformation = transformation
        """What is being compiled, if it is not a Python function that Python could run instead."""
        self.sizes: list[Var] = []
        """The program's symbolic sizes."""
        self.has_arrays = False
        self._tied: dict[str | None, Size] = {}
        self._named: dict[str, tuple[Size, int, str]] = {}
        """For each axis name of the user's, its size, its length now, and its first array."""

    def _axis(self, source: Source, number: int, name: str | None) -> Size:
        """The size of one axis. `name` is the user's, for an axis that is declared to vary."""
        trace, length = self.trace, source.value.shape[number]
        key = f"{source.name}.shape[{number}]"
        if name is None and (length == 1 or key in trace.plan.static or not trace.options.dynamic):
            return Size.of(length)
        if name in self._named:
            size, expected, first = self._named[name]
            if length != expected:
                raise ValueError(
                    f"the axes named {name!r} must be equal, but {first} has size {expected} "
                    f"and {source.name} has size {length}"
                )
            return size
        if (group := trace.plan[_TiedAxes].get(key)) in self._tied:
            return self._tied[group]
        var = Var(INDEX, name or f"{source.name}_{number}")
        self.sizes.append(var)
        trace[Provenance].inputs[var] = None if name else key
        # The array may first be read deep inside a loop, but its size is valid in every open scope.
        for scope in trace.scope.chain():
            scope.block.facts.assume_extent(Size.of(var))
        if group is not None:
            self._tied[group] = Size.of(var)
        if name:
            self._named[name] = Size.of(var), length, source.name
        return Size.of(var)

    def tie(self, sizes: Collection[Size]) -> bool:
        """Plans to guard that the axes behind these sizes are equal, if they are in this call.

        That is for slices that cut the same amount off each axis, as `u[1:-1]` and `v[2:]` do. They
        differ only if one is broadcast, which is rare and may compile again. Tells whether the plan
        has changed.
        """
        trace, plain = self.trace, [size.unclamped() for size in sizes]
        axes = [(size - size.offset).atom for size in plain]
        if len({size.offset for size in plain}) > 1 or not all(a in self.sizes for a in axes):
            return False
        keys = {trace[Provenance].inputs[a] for a in self.sizes if a in axes}
        lengths = self.numbers()
        if None in keys or len({lengths[a] for a in axes}) > 1:
            return False
        tied = trace.plan[_TiedAxes]
        # Unite the groups of these axes under the least of their names.
        groups = {tied.get(key, key) for key in keys if key}
        members = {*filter(None, keys), *(key for key in tied if tied[key] in groups)}
        tied.update(dict.fromkeys(members, min(groups)))
        return len(groups) > 1

    def _array(self, source: Source, dynamic: bool | None, axes: core.Axes) -> Array:
        trace, original = self.trace, None
        dtype = source.value.dtype.newbyteorder("=")
        self.has_arrays = True
        # A captured program has no steps to fetch a global with, so its elements are baked in.
        if trace.options.standalone and not dynamic:
            with trace.at(trace.root):
                array = core.constant_array(source.value)
            array.storage.read_only = True
            return array
        if needs_copy(source.value):
            self.guard(source, _form_of_original)
            original, source = source, self.fetch(Action.CALL, source, _native_copy, source.name)
        rank = source.value.ndim
        names = {k % rank: name for k, name in axes.items() if -rank <= k < rank}
        # This is the name under which the plan specialises on the array's elements.
        contents = f"{source.name}[...]"
        if contents in trace.plan.static:
            trace.plan.static.update(f"{source.name}.shape[{k}]" for k in range(rank))
        shape = tuple(self._axis(source, k, names.get(k)) for k in range(rank))
        layout = Layout.C if trace.options.standalone else Layout.of(source.value)
        step = -1 if layout == Layout.FORTRAN else 1
        var = Var(Type(core.supported(dtype), shape[::step]), source.name)
        trace[Provenance].inputs[var] = None
        any_size = tuple(range(rank)[::step].index(k) for k in names)
        passed = Input(np.ndarray, var.dtype, layout, any_size, original.step if original else None)
        self.step(Action.PASS, source, passed)
        order = tuple(range(rank))
        if layout.is_irregular:
            self.guard(source, _order_without_broadcast)
            order = _order_without_broadcast(source.value)
        trace.plan[core.LayoutPlan].lays_out |= layout == Layout.FORTRAN
        if INPUTS in trace.plan.in_python and original is None:
            self.parameters.append(Parameter(source, var, transposed=step < 0))
            return self._shared(source, Type(var.dtype, shape), layout, order[::step])
        if contents in trace.plan.static:
            self._pin(source, var, step < 0)
        elif not (names or trace.options.standalone):
            trace[Provenance].contents[var] = contents
        ordered = layout <= Layout.FORTRAN and (original or source).value.flags.forc
        storage = Storage(var, ordered, trace.root)
        storage.order = order
        storage.is_swapped = original is not None and not original.value.dtype.isnative
        if storage.is_swapped and self.transformation is None and not trace.options.standalone:
            trace[core.Layouts].swapped.add(var.dtype)
        storage.read_only, storage.origin = not source.value.flags.writeable, INPUTS
        self.parameters.append(Parameter(source, var, storage, original, step < 0))
        return Array(storage, (identity_index(rank)[::step], shape))

    def _shared(self, source: Source, type: Type, layout: Layout, order: Order) -> Array:
        """The program loads from and stores to the caller's own ndarray, as Python may too."""
        with self.trace.at(self.trace.root):
            backing = SharedArray(self.reference(source), type, layout != Layout.C)
        if layout.is_irregular:
            self.guard(source, is_unsafe)
        backing.is_input = self.trace[Memory].is_used = True
        storage = Storage.of(backing)
        storage.origin, storage.order = INPUTS, order
        return Array(storage)

    def _pin(self, source: Source, var: Var, transposed: bool) -> None:
        """Specialises on the elements. It stays a parameter, so that writes still reach it."""
        self.guard(source, np.ndarray.tobytes)
        data = np.array(source.value.T if transposed else source.value, order="C")
        data.flags.writeable = False
        self.trace.define(Node(ops.Constant(data), (), [var]))
