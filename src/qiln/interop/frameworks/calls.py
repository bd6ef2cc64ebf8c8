"""A call of a compiled function, as a flat function from a framework's arrays to arrays.

The framework's arrays are the call's *values*. The rest of the arguments is a *template*, with None
at the *path* of each value. The derivative of a call is another call, with one more *step*:

    call                            x, y       ->  f(x, y)
    call.pulled_back(active=[0])    x, y, df   ->  dx
    call.pushed_forward([0])        x, y, dx   ->  df

Such a call runs the function again, so it needs one without effects. A first derivative in eager
code has no such need, since `linearized` runs the function once and keeps the residuals.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple, NoReturn

import numpy as np

from qiln import ops
from qiln.api import core
from qiln.api.autodiff import LinearMap, Recording, jvp
from qiln.api.jit import Dispatcher, Signature, Transformation, trace_afresh
from qiln.ir import Cloning, CompileError, Node, tree
from qiln.trace import Traced
from qiln.trace.calls import Direct, adopt, call
from qiln.trace.core import Array, current

Path = tuple[Any, ...]
Values = Sequence[Any]
Pullback = Callable[[Values], Values]
ArrayType = tuple[tuple[int, ...], np.dtype[Any]]
_VALUES = "the framework's arrays"
"""The keyword by which a program gets the values, beside the template's own arguments."""


class RefusedError(CompileError):
    """The framework would get a wrong result from this function."""

    __module__ = "qiln"


class _Step(NamedTuple):
    """A derivative by the `active` ones among the first `count` values."""

    is_reverse: bool
    active: tuple[int, ...]
    count: int  # type: ignore[assignment]


class _Recipe(NamedTuple):
    """What a program computes. With `saves`, it also gives a pullback for those values."""

    framework: str
    paths: tuple[Path, ...]
    steps: tuple[_Step, ...] = ()
    saves: tuple[int, ...] | None = None


def _found(structure: Any, wanted: Callable[[Any], bool], path: Path) -> Iterator[tuple[Path, Any]]:
    if wanted(structure):
        yield path, structure
    for key, child in (tree.children(structure) or {}).items():
        yield from _found(child, wanted, (*path, key))


def _filled(structure: Any, paths: Sequence[Path], values: Values, made: list[Any]) -> Any:
    """The tree with these values at these paths. Only the containers in `made` are new."""
    if paths[0] == ():
        return values[0]
    items, inner = dict(tree.children(structure) or {}), dict[Any, list[tuple[Path, Any]]]()
    for path, value in zip(paths, values, strict=True):
        inner.setdefault(path[0], []).append((path[1:], value))
    for key, pairs in inner.items():
        items[key] = _filled(items[key], [p for p, _ in pairs], [v for _, v in pairs], made)
    made.append(tree.assemble(type(structure), list(items), list(items.values())))
    return made[-1]


def _name(function: Dispatcher) -> str:
    return getattr(function, "__name__", "the function")


def _refuse(message: str) -> NoReturn:
    trace = current()
    with trace.fallback.boundary():
        raise RefusedError(message, trace.location)


def _contents(holder: Any) -> list[Any]:
    """What a write to an array or a container would change."""
    if isinstance(holder, Array):
        return [holder.storage.read()]
    return [part for item in (tree.children(holder) or {}).items() for part in item]


def _trace_plain(function: Any, recipe: _Recipe, template: Any, values: Values) -> Any:
    containers: list[Any] = []
    args, kwargs = adopt(_filled(template, recipe.paths, values, containers))
    before = [(holder, _contents(holder)) for holder in (*values, *containers)]
    result = core.as_arrays(core.unified(call(function, args, dict(kwargs))))
    for holder, contents in before:
        if list(map(id, contents)) != list(map(id, _contents(holder))):
            named = function._signature.arguments(args, kwargs)
            name = next(a.name for a in named if any(_found(a.value, partial(is_, holder), ())))
            _refuse(
                f"{_name(function)} writes to its argument {name}, and {recipe.framework} would "
                "not see that. Write to a copy, and return it"
            )
    core.values_in(result, "the result")
    return result


def _inexact(result: Any) -> tuple[Any, ...]:
    return tuple(leaf for leaf in core.value_leaves(result) if core.dtype(leaf).kind in "fc")


def _trace(function: Any, recipe: _Recipe, template: Any, values: Values) -> Any:
    """Trace the function, or its derivative."""
    if recipe.saves is not None:
        plain = Direct(lambda *own: _trace(function, recipe._replace(saves=None), template, own))
        recording = Recording(plain, values, {}, recipe.saves)
        derivative = LinearMap(recording, _inexact(recording.result))
        return recording.result, derivative.function(transposed=True)
    if not recipe.steps:
        return _trace_plain(function, recipe, template, values)
    step, inner = recipe.steps[-1], recipe._replace(steps=recipe.steps[:-1])
    primals, linear = values[: step.count], tuple(values[step.count :])

    def of_active(*active: Any) -> Any:
        own = core.with_items(primals, step.active, active)
        return _inexact(_trace(function, inner, template, own))

    chosen = [primals[k] for k in step.active]
    if not step.is_reverse:
        return call(jvp, [Direct(of_active), tuple(chosen), linear], {})[1]
    recording = Recording(Direct(of_active), chosen, {}, range(len(chosen)))
    return LinearMap(recording, recording.result).backward(Cloning(), linear)


def _rule(function: Any, recipe: _Recipe, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    others = {name: value for name, value in kwargs.items() if name != _VALUES}
    return _trace(function, recipe, (tuple(args), others), kwargs[_VALUES])


def _effect(node: Node) -> str | None:
    """What the node does that must happen exactly once."""
    if not isinstance(node.op, ops.Host):
        return None
    # A generator with a seed among the operands draws the same numbers each time.
    if node.op.label == "seed" and not node.operands:
        return "draws fresh random numbers"
    is_effect = node.op.impure or node.op.label in ("print", "debug.print", "debug.callback")
    return f"runs {node.op.label} in Python" if is_effect else None


def _require_pure(function: Dispatcher, traced: Traced, reason: str) -> None:
    for node in traced.program.body.walk():
        if effect := _effect(node):
            raise RefusedError(f"{_name(function)} {effect}, but {reason}", node.location)
    if traced.changed:
        raise RefusedError(f"{_name(function)} changes {traced.changed[0]}, but {reason}")


class _Program(Dispatcher):
    """The compiled form of a recipe. It has the function's options and static arguments."""

    __slots__ = ("_function", "_recipe")

    def __init__(self, function: Dispatcher, recipe: _Recipe) -> None:
        transformation = Transformation(_rule, function, recipe)
        settings = function._signature.settings | {"abstracted_axes": None}
        signature = Signature(function.__wrapped__, **settings)
        super().__init__(transformation, signature, function._options)
        self._function, self._recipe = function, recipe

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_strict: bool) -> Traced:
        traced = super()._trace(args, kwargs, is_strict)
        if self._recipe.steps:
            reason = (
                f"this derivative in {self._recipe.framework} would run it again. Only a plain "
                "first gradient runs it once"
            )
            _require_pure(self._function, traced, reason)
        return traced


@dataclass(eq=False)
class Call:
    """Its methods take the values as the function should get them, and give NumPy's arrays."""

    function: Dispatcher
    template: Any
    recipe: _Recipe
    _result: Any = None
    """The tree that the function has returned, whose numbers and arrays are the outputs."""

    @staticmethod
    def of(
        framework: str, function: Dispatcher, arguments: Any, is_value: Callable[[Any], bool]
    ) -> tuple[Call, Values]:
        """The call with these `(args, kwargs)`, and its values."""
        paths, values = zip(*_found(arguments, is_value, ()), strict=True)
        template = _filled(arguments, paths, [None] * len(paths), [])
        return Call(function, template, _Recipe(framework, paths)), values

    @property
    def is_derivative(self) -> bool:
        return bool(self.recipe.steps)

    @property
    def primal_count(self) -> int:
        """A derivative is linear in the values after so many."""
        return self.recipe.steps[-1].count

    def _with_steps(self, *steps: _Step) -> Call:
        return Call(self.function, self.template, self.recipe._replace(steps=steps))

    def pulled_back(self, active: Sequence[int], count: int) -> Call:
        """After its `count` values, it takes a cotangent for each float or complex output."""
        return self._with_steps(*self.recipe.steps, _Step(True, tuple(active), count))

    def pushed_forward(self, active: Sequence[int], count: int) -> Call:
        return self._with_steps(*self.recipe.steps, _Step(False, tuple(active), count))

    def transposed(self) -> Call:
        *earlier, last = self.recipe.steps
        return self._with_steps(*earlier, last._replace(is_reverse=not last.is_reverse))

    def _program(self, recipe: _Recipe) -> _Program:
        programs: dict[_Recipe, _Program] = vars(self.function).setdefault("__frameworks__", {})
        return programs.get(recipe) or programs.setdefault(recipe, _Program(self.function, recipe))

    def _keywords(self, values: Iterable[Any]) -> dict[str, Any]:
        return {**self.template[1], _VALUES: tuple(values)}

    def _outputs(self, result: Any) -> list[np.ndarray]:
        result = core.as_arrays(result)
        self._result = core.with_values(result, repeat(0))
        return list(map(np.asarray, core.value_leaves(result)))

    def result(self, outputs: Values) -> Any:
        """The function's result, with the framework's arrays for the outputs."""
        return core.with_values(self._result, outputs)

    def run(self, values: Values) -> list[np.ndarray]:
        program = self._program(self.recipe)
        return self._outputs(program(*self.template[0], **self._keywords(values)))

    def linearized(self, values: Values, active: Sequence[int]) -> tuple[Values, Pullback]:
        """The outputs, and what `pulled_back` would do for these values."""
        program = self._program(self.recipe._replace(saves=tuple(active)))
        result, pull_back = program(*self.template[0], **self._keywords(values))
        return self._outputs(result), lambda given: core.as_arrays(pull_back(tuple(given)))

    def is_differentiable(self, examples: Iterable[Any], active: Sequence[int]) -> bool:
        """False if the function needs the framework's own arrays, as `torch.sin(x)` does."""
        program = self._program(self.recipe._replace(saves=tuple(active)))
        try:
            if not program.stats.compiles:
                program._warn(program._compile(self.template[0], self._keywords(examples)))
        except RefusedError:
            raise
        except Exception:
            return False
        return True

    def types(self, examples: Values, staging: str) -> list[ArrayType]:
        """The types of the outputs for values like these, without running the function."""
        name = _name(self.function)

        def note_types(function: Any, recipe: _Recipe, args: Any, kwargs: Any) -> None:
            result = _rule(function, recipe, args, kwargs)
            types[:] = map(core.type_of, core.value_leaves(result))
            self._result = tree.map_leaves(lambda x: 0 if core.is_value(x) else x, result)

        types: list[Any] = []
        keywords = self._keywords(examples)
        # As in JAX, what is not traced is a constant, and so may decide a size.
        given = self._program(self.recipe)._signature.arguments(self.template[0], keywords)
        arguments = [each._replace(static=each.name != _VALUES) for each in given]
        transformation = Transformation(note_types, self.function, self.recipe)
        options = replace(self.function._options, dynamic=False)
        traced = trace_afresh(transformation, arguments, keywords, options)
        reason = f"{staging} may repeat, reorder or drop the call. Call it outside, or make it pure"
        _require_pure(self.function, traced, reason)
        shapes = [tuple(size.constant for size in each.shape) for each in types]
        if any(None in shape for shape in shapes):
            raise RefusedError(
                f"the size of a result of {name} is known only at run time, but {staging} needs "
                "it beforehand. Call it outside, or pad the result to a fixed size"
            )
        return [(shape, each.dtype) for shape, each in zip(shapes, types, strict=True)]
