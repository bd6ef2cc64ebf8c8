"""Has JAX trace one call of a pure function, and imports the jaxpr.

The function and its arguments are flattened together. Each traced leaf becomes an input of the
jaxpr, and each other leaf must be a constant. What cannot be imported runs at run time:

    a primitive or a dtype has no rule    JAX makes the call, and its results are native again
    JAX needs an array's elements         Python makes the call, and its result is an object
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from qiln.api.core import is_value
from qiln.interop.jax import assumptions, purity
from qiln.interop.jax.core import (
    JaxArray,
    KeyArray,
    NoRule,
    WeakArray,
    class_for,
    flatten,
    held_dtype,
    in_jax,
    internals,
)
from qiln.interop.jax.primitives import Importer
from qiln.ir import CompileError
from qiln.numpy.base import new_array
from qiln.trace import core, values
from qiln.trace.calls import Interpreted, adopt
from qiln.trace.control import describe, each_type, promoted, unions_in
from qiln.trace.core import Tracer, as_operand, current, faults
from qiln.trace.numbers import Mixed, mapped

_MOST_UNIONS = 3
"""With more unions than this among the arguments, they are promoted and not traced apart."""
_NEEDS_ELEMENTS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


class _Slice(NamedTuple):
    """JAX takes a slice for a leaf, but its bounds may be traced."""

    start: Any
    stop: Any
    step: Any


class _Call:
    """A function and its arguments as a list of leaves."""

    def __init__(self, parts: tuple[Any, Sequence[Any], dict[str, Any]]) -> None:
        outer, self._outer = flatten(parts)
        opened = [_Slice(x.start, x.stop, x.step) if isinstance(x, slice) else x for x in outer]
        leaves, self._inner = flatten(opened)
        self.leaves: list[Any] = [
            x.concrete() if isinstance(x, values.Range) else values.spelled(x) for x in leaves
        ]

    @property
    def places(self) -> list[int]:
        """Those of the traced leaves."""
        return [k for k, leaf in enumerate(self.leaves) if isinstance(leaf, Tracer)]

    def parts(self, traced: Sequence[Any]) -> Any:
        """The function, `args` and `kwargs`, with these values for the traced leaves."""
        given = dict(zip(self.places, traced, strict=True))
        opened = self._inner.unflatten([given.get(k, leaf) for k, leaf in enumerate(self.leaves)])
        return self._outer.unflatten([slice(*x) if type(x) is _Slice else x for x in opened])

    def key(self, inputs: Sequence[Any]) -> Hashable:
        constants = (None if isinstance(x, Tracer) else values.identity(x) for x in self.leaves)
        types = ((str(each), getattr(each, "weak_type", None)) for each in inputs)
        return self._outer, self._inner, tuple(constants), tuple(types)


class _Traced(NamedTuple):
    jaxpr: Any
    structure: Any
    leaves: list[Any]
    """Those of the result. None stands for an output of the jaxpr."""


class _Traces(dict[Hashable, tuple[list[Any], _Traced | Exception]]):
    """What JAX has made of each call, with its leaves, which keep the ids in the key valid."""


@jax.tree_util.register_pytree_node_class
class Closure(Interpreted):
    """A function that JAX's code has made of traced values, as in `optax.sgd(rate).update`.

    It would hold JAX's tracers after their trace has ended, so it is made anew for each call.
    """

    is_users = True

    def __init__(self, position: int, maker: Any) -> None:
        self.position, self.maker = position, maker

    def tree_flatten(self) -> tuple[Any, int]:
        return (self.maker,), self.position

    @classmethod
    def tree_unflatten(cls, position: int, children: Any) -> Closure:
        return cls(position, *children)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if core.active.get() is not None:
            return apply("a function of JAX's", self, args, kwargs)
        function, earlier, named = self.maker
        return jax.tree.leaves(function(*earlier, **named))[self.position](*args, **kwargs)


def _trace(call: _Call, attempt: assumptions.Attempt) -> _Traced | Exception:
    known, key = current().plan[_Traces], call.key(attempt.inputs)
    if key in known:
        return known[key][1]
    is_input = [isinstance(each, jax.ShapeDtypeStruct) for each in attempt.inputs]
    found: list[Any] = []

    def function(*tracers: Any) -> list[Any]:
        rest = iter(tracers)
        given = [
            next(rest) if flag else x for flag, x in zip(is_input, attempt.inputs, strict=True)
        ]
        inner, args, kwargs = call.parts(given)
        leaves, structure = flatten(inner(*args, **kwargs))
        found[:] = structure, [None if isinstance(x, jax.Array) else x for x in leaves]
        return [x for x in leaves if isinstance(x, jax.Array)]

    result: _Traced | Exception
    try:
        with in_jax():
            types = (x for flag, x in zip(is_input, attempt.inputs, strict=True) if flag)
            result = _Traced(jax.make_jaxpr(function)(*types), *found)
    except Exception as error:
        result = error
    known[key] = call.leaves, result
    return result


def _learn_values(name: str, call: _Call, error: Exception) -> None:
    """No assumption has helped. Gives JAX the values that can be known, or else raises."""
    trace, needs_elements = current(), isinstance(error, _NEEDS_ELEMENTS)
    traced = {k: call.leaves[k] for k in call.places if not isinstance(call.leaves[k], KeyArray)}
    wanted = [k for k, leaf in traced.items() if assumptions.is_constant(leaf)]
    if needs_elements and not wanted:
        # Specialising on a float is of no use if an array's elements may be needed too.
        are_numbers = not any(leaf.extents for leaf in traced.values())
        wanted = [k for k, x in traced.items() if x.weak and (are_numbers or x.dtype.kind != "f")]
    for k in wanted:
        value = traced[k].concrete(name)
        with in_jax():
            call.leaves[k] = traced[k].export(value) if isinstance(traced[k], JaxArray) else value
    if wanted:
        return
    if needs_elements:
        trace.refuse(f"{name} needs the elements of an array to know the shape of its result")
    # The error is the program's own, but only for these sizes and integers.
    sizes = [core.integer(size) for k in call.places for size in call.leaves[k].extents]
    try:
        for value in (*sizes, *filter(assumptions.is_integer, traced.values())):
            if isinstance(value, Tracer):
                value.concrete(name)
    except CompileError:
        trace.refuse(f"JAX cannot trace {name} here: {str(error).splitlines()[0]}")
    faults.accept(error)
    raise error


def _operand(value: Tracer, aval: Any) -> Any:
    return as_operand(value, held_dtype(aval.dtype))


def _call_now(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[np.ndarray]:
    """At run time, the arrays that the function gives."""
    arrays = (x for x in jax.tree.leaves(function(*args, **kwargs)) if isinstance(x, jax.Array))
    return [
        KeyArray.data_of(x) if internals.is_threefry(x.dtype) else np.asarray(x) for x in arrays
    ]


def _run_in_jax(label: str, call: _Call, jaxpr: Any, importer: Importer) -> list[Any]:
    trace = current()
    try:
        kinds = [(held_dtype(aval.dtype), len(aval.shape)) for aval in jaxpr.out_avals]
    except NoRule as signal:
        trace.refuse(f"{signal} has no native form")
    trace.fallback.taken.setdefault(label, core.Fallback(trace.location, "JAX"))
    made = values.Call(_call_now, call.parts([call.leaves[k] for k in call.places]), {})
    return list(map(importer.conformed, made.emit(label, tuple, kinds), jaxpr.out_avals))


def _result_leaf(name: str, call: _Call, symbols: Any, position: int, leaf: Any) -> Any:
    """A leaf of the result that is no array."""
    if jax.export.is_symbolic_dim(leaf):
        return core.integer(symbols.size(leaf))
    if core.is_constant(leaf) or is_value(leaf) or isinstance(leaf, type):
        return leaf
    if purity.is_optax_object(leaf) and not call.places:
        return leaf
    if not callable(leaf):
        current().refuse(f"{name} gives a {type(leaf).__name__}, which has no native form")
    if not call.places:
        return purity.vouch_for(leaf)
    # An ndarray may be written before the function is called, so it gets the present elements.
    held = (call.leaves[k] for k in call.places)
    kept = [new_array(x.read()) if type(x) is core.Array else x for x in held]
    return values.born(Closure(position, call.parts(kept)))


def _checked_call(name: str, parts: Any) -> _Call:
    call = _Call(parts)
    for leaf in call.leaves:
        if isinstance(leaf, values.RunTimeList):
            leaf.give_up(name)
        if not isinstance(leaf, Tracer) and not purity.is_fixed(leaf):
            current().refuse(f"JAX would use {describe(leaf)}, where qiln cannot follow it")
    return call


def _apply(name: str, parts: tuple[Any, Sequence[Any], dict[str, Any]]) -> Any:
    trace, call = current(), _checked_call(name, parts)
    while True:
        given = [call.leaves[k] for k in call.places]
        attempt, traced = assumptions.Search(name, given).run(partial(_trace, call))
        if not isinstance(traced, Exception):
            break
        _learn_values(name, call, traced)
    if traced.jaxpr.effects:
        trace.refuse(f"{name} has effects")

    importer, avals = Importer(attempt.symbols), traced.jaxpr.out_avals
    inputs = zip(given, attempt.inputs, strict=True)
    try:
        operands = [
            _operand(x, each) for x, each in inputs if isinstance(each, jax.ShapeDtypeStruct)
        ]
        results = importer.run(traced.jaxpr, operands)
    except NoRule as signal:
        results = _run_in_jax(str(signal), call, traced.jaxpr, importer)
    arrays = (class_for(aval).of(x.read()) for aval, x in zip(avals, results, strict=True))
    leaves = [
        next(arrays) if leaf is None else _result_leaf(name, call, attempt.symbols, k, leaf)
        for k, leaf in enumerate(traced.leaves)
    ]
    return adopt(traced.structure.unflatten(leaves))


def _may_be_weak(union: Any) -> bool:
    """Whether its members are JAX's arrays that differ in nothing but their weak type."""
    if not isinstance(union, values.Choice):
        return False
    items = values.without_dead(union.items)
    are_arrays = all(type(item) in (JaxArray, WeakArray) for item in items)
    return are_arrays and len({(item.dtype, len(item.extents)) for item in items}) == 1


def _steps(jaxpr: Any) -> Iterator[Hashable]:
    """Its primitives with their dtypes, less the conversions that change only a weak type."""
    for each in jaxpr.eqns:
        taken, given = ([var.aval.dtype for var in side] for side in (each.invars, each.outvars))
        if each.primitive.name != "convert_element_type" or taken != given:
            yield each.primitive.name, *taken, *given
        for inner in jaxprs_in_params(each.params):
            yield from _steps(inner)


def _outline(name: str, parts: Any) -> Any:
    """All that weak types could change about the call. None if JAX needs to know its sizes."""
    call = _checked_call(name, parts)
    traced = _trace(
        call, assumptions.Search(name, [call.leaves[k] for k in call.places]).attempt([])
    )
    if isinstance(traced, Exception):
        return None
    return list(_steps(traced.jaxpr.jaxpr)), list(map(class_for, traced.jaxpr.out_avals))


def _without_weak_choices(name: str, parts: Any) -> Any:
    """The call with one array for each choice of a weak and a strong one, if that changes nothing.

    A loop that starts with weak arrays carries such choices, and would import its optimizer once
    for each combination of them. Promotion is monotone, so if the call is the same with all of them
    weak as with all of them strong, it is the same for every combination.
    """
    unions = unions_in(parts)
    if not unions or not all(map(_may_be_weak, unions)):
        return parts
    arrays = {id(union): promoted(union) for union in unions}
    weakened = {key: WeakArray.of(array.read()) for key, array in arrays.items()}
    strong = mapped(lambda leaf: arrays.get(id(leaf), leaf), parts)
    weak = mapped(lambda leaf: weakened.get(id(leaf), leaf), parts)
    outline = _outline(name, strong)
    return strong if outline is not None and outline == _outline(name, weak) else parts


def _has_few_unions(parts: Any) -> bool:
    unions = [each for each in unions_in(parts) if not isinstance(each, values.RunTimeList)]
    return len({u.flags if isinstance(u, Mixed) else u.index for u in unions}) <= _MOST_UNIONS


def apply(name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces a call of one of JAX's pure functions. `name` is for messages."""
    purity.guard_settings()
    parts = _without_weak_choices(name, (function, tuple(args), kwargs))
    return each_type(parts if _has_few_unions(parts) else promoted(parts), partial(_apply, name))
