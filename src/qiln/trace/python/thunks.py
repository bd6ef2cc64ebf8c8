"""Turns recipes into the Python function that a `host` op calls.

Following a recipe at each call would take several microseconds, so it is compiled to straight-line
code. `Invoke(f, [Leaf(0), [Leaf(1), "a"]], {})` becomes:

    def run(v0, v1, c0=f, c1="a"): t0 = [v1, c1]; t1 = c0(v0, t0); ...

The text holds only generated names, and the user's objects are default arguments. The code claims
the user's file, line and globals, which is what a warning or a log record then shows.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from qiln.ir import Location, on_one_line, tree
from qiln.trace.syntax import nested_code
from qiln.trace.values import Apply, Invocation, Literal, Pick, Recipe, make


class Invoke(Recipe):
    """A call whose function may itself be a recipe."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, tuple(args), kwargs

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        # `made` goes by `id`, so it must never be given a temporary.
        parts = self.function, self.args, self.kwargs
        function, args, kwargs = (make(part, values, made) for part in parts)
        return function(*args, **kwargs)


def unpacked_results(recipe: Any, kinds: Iterable[Any]) -> list[tuple[Any, Any]]:
    """The results of a `host` op that are the items of what one recipe makes, with their types."""
    return [(Apply(operator.getitem, recipe, k), kind) for k, kind in enumerate(kinds)]


class _Irregular(Exception):
    """Part of the recipe has no straight-line form."""


def _is_made(recipe: Any) -> bool:
    return isinstance(recipe, Recipe) or tree.children(recipe) is not None


def _follow(recipes: list[Any], values: Sequence[Any]) -> Any:
    return make(recipes, values, {})[-1]


class _Writer:
    """Writes one assignment for each part of a recipe. `leaf` spells the value at a position."""

    def __init__(self, leaf: Callable[[int], str]) -> None:
        self.leaf = leaf
        self.constants: list[Any] = []
        self.lines: list[str] = []
        self.names: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def name(self, recipe: Any) -> str:
        if isinstance(recipe, tree.Leaf):
            return self.leaf(recipe.position)
        if isinstance(recipe, Literal):
            return self.constant(recipe.value)
        if not _is_made(recipe):
            return self.constant(recipe)
        if id(recipe) not in self.names:
            text = self.expression(recipe)
            self.names[id(recipe)] = f"t{len(self.lines)}"
            self.lines.append(f"{self.names[id(recipe)]} = {text}")
        return self.names[id(recipe)]

    def listed(self, recipes: Sequence[Any]) -> str:
        return "".join(f"{self.name(recipe)}, " for recipe in recipes)

    def mapping(self, recipes: dict[Any, Any]) -> str:
        pairs = (f"{self.constant(key)}: {self.name(part)}" for key, part in recipes.items())
        return f"{{{', '.join(pairs)}}}"

    def inlined(self, call: Invocation, operands: Sequence[Any]) -> str:
        """Spells a `Deferred`, such as an f-string, whose leaves are its own operands."""
        params, outer = list(map(self.name, operands)), (self.leaf, self.names)
        self.leaf, self.names = params.__getitem__, {}
        text = self.expression(Invoke(call.function, *call.arguments))
        self.leaf, self.names = outer
        return text

    def expression(self, recipe: Any) -> str:
        if isinstance(recipe, Invoke):
            function, args = self.name(recipe.function), self.listed(recipe.args)
            named = f"**{self.mapping(recipe.kwargs)}" if recipe.kwargs else ""
            return f"{function}({args}{named})"
        if type(recipe) is Apply and type(recipe.function) is Invocation:
            return self.inlined(recipe.function, recipe.args)
        if type(recipe) is Apply:
            return f"{self.constant(recipe.function)}({self.listed(recipe.args)})"
        if type(recipe) in (tuple, list):
            return ("({})" if type(recipe) is tuple else "[{}]").format(self.listed(recipe))
        if type(recipe) is dict:
            return self.mapping(recipe)
        # This evaluates every option, so none may have anything to make.
        if isinstance(recipe, Pick) and not any(map(_is_made, recipe.options)):
            return f"({self.listed(recipe.options)})[{self.name(recipe.index)}]"
        raise _Irregular

    def function(self, params: Sequence[str], steps: Sequence[Any], result: Any) -> FunctionType:
        self.listed(steps)
        returned = self.name(result)
        params = [*params, *(f"c{k}" for k in range(len(self.constants)))]
        code = _code(
            f"def run({', '.join(params)}): {'; '.join([*self.lines, f'return {returned}'])}"
        )
        return FunctionType(code, {}, None, tuple(self.constants))


@lru_cache(maxsize=1024)
def _code(text: str) -> CodeType:
    (code,) = nested_code(compile(text, "<thunk>", "exec", dont_inherit=True))
    return on_one_line(code)


def finisher(steps: Sequence[Any], result: Any) -> Callable[[Sequence[Any]], Any]:
    """A function of one sequence of values, which makes the `steps` and gives the `result`."""
    try:
        return _Writer("values[{}]".format).function(["values"], steps, result)
    except _Irregular:
        return partial(_follow, [*steps, result])


def thunk(
    count: int, steps: Sequence[Any], results: Sequence[Any], at: Location, names: dict[str, Any]
) -> Callable[..., Sequence[Any]]:
    """A function of `count` values that makes the `steps` in order, and gives the `results`."""
    params = [f"v{k}" for k in range(count)]
    try:
        run = _Writer(params.__getitem__).function(params, steps, tuple(results))
    except _Irregular:
        # The recipes are followed at each call, but still from a frame with the user's line.
        leaves = [tree.Leaf(k, "object") for k in range(count)]
        follow = Apply(_follow, Literal([*steps, list(results)]), leaves)
        run = _Writer(params.__getitem__).function(params, [], follow)
    code = run.__code__.replace(co_filename=at.file, co_firstlineno=at.line, co_name=at.function)
    return FunctionType(code, names, at.function, run.__defaults__)
