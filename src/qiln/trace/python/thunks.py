"""Turns recipes into the Python function that a `host` op calls.

Following a recipe at each call would take several microseconds, so it is compiled to straight-line
code. That code holds only generated names: the user's objects and strings are default arguments.
It claims the user's file, line and globals, which is what a warning or a log record then shows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from qiln.ir import Location, on_one_line, tree
from qiln.trace.syntax import nested_code
from qiln.trace.values import Apply, Invocation, Pick, Recipe, make


class Invoke(Recipe):
    """A call whose function may itself be a recipe."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, tuple(args), kwargs

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        # `made` goes by `id`, so it must never be given a temporary.
        function, args, kwargs = (
            make(p, values, made) for p in (self.function, self.args, self.kwargs)
        )
        return function(*args, **kwargs)


class Literal(Recipe):
    """This very object, even if it is a container."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        return self.value


class Item(Recipe):
    def __init__(self, items: Any, index: int) -> None:
        self.items, self.index = items, index

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        return make(self.items, values, made)[self.index]


class _Irregular(Exception):
    """Part of the recipe has no straight-line form."""


def _is_made(recipe: Any) -> bool:
    return isinstance(recipe, Recipe) or tree.children(recipe) is not None


def _follow(recipes: Literal, *values: Any) -> Any:
    return make(recipes.value, values, {})[-1]


def _params(count: int) -> list[str]:
    return [f"v{k}" for k in range(count)]


class _Items:
    def __getitem__(self, position: int) -> str:
        return f"values[{position}]"


class _Writer:
    """With no `count`, the leaves are the items of one parameter."""

    def __init__(self, count: int | None) -> None:
        self.params: list[str] | _Items = _Items() if count is None else _params(count)
        self.constants: list[Any] = []
        self.lines: list[str] = []
        self.names: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def name(self, recipe: Any) -> str:
        if isinstance(recipe, tree.Leaf):
            return self.params[recipe.position]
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
        """Text, say, whose recipe has leaves of its own."""
        params, outer = list(map(self.name, operands)), (self.params, self.names)
        self.params, self.names = params, {}
        text = self.expression(Invoke(call.function, *call.arguments))
        self.params, self.names = outer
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
        if isinstance(recipe, Item):
            return f"{self.name(recipe.items)}[{recipe.index}]"
        if type(recipe) in (tuple, list):
            return ("({})" if type(recipe) is tuple else "[{}]").format(self.listed(recipe))
        if type(recipe) is dict:
            return self.mapping(recipe)
        if isinstance(recipe, Pick) and not any(map(_is_made, recipe.options)):
            return f"({self.listed(recipe.options)})[{self.name(recipe.index)}]"
        raise _Irregular


@lru_cache(maxsize=1024)
def _code(text: str) -> CodeType:
    (code,) = nested_code(compile(text, "<thunk>", "exec", dont_inherit=True))
    return on_one_line(code)


def finisher(steps: Sequence[Any], result: Any) -> Callable[[Sequence[Any]], Any]:
    """A function of one sequence of values, which makes the `steps` and gives the `result`."""
    writer = _Writer(None)
    try:
        writer.listed(steps)
        returned = writer.name(result)
    except _Irregular:
        return lambda values: make([*steps, result], values, {})[-1]
    params = ", ".join(["values", *(f"c{k}" for k in range(len(writer.constants)))])
    code = _code(f"def finish({params}): {'; '.join([*writer.lines, f'return {returned}'])}")
    return FunctionType(code, {}, None, tuple(writer.constants))


def thunk(
    count: int, steps: Sequence[Any], results: Sequence[Any], at: Location, names: dict[str, Any]
) -> Callable[..., Sequence[Any]]:
    """A function of `count` values that makes the `steps` in order, and gives the `results`."""
    writer = _Writer(count)
    try:
        writer.listed(steps)
        returned = writer.listed(results)
        writer.lines.append(f"return ({returned})")
    except _Irregular:
        writer = _Writer(count)
        given = [writer.constant(Literal([*steps, list(results)])), *_params(count)]
        writer.lines.append(f"return {writer.constant(_follow)}({', '.join(given)})")
    params = [*_params(count), *(f"c{k}" for k in range(len(writer.constants)))]
    code = _code(f"def run({', '.join(params)}): {'; '.join(writer.lines)}")
    code = code.replace(co_filename=at.file, co_firstlineno=at.line, co_name=at.function)
    return FunctionType(code, names, at.function, tuple(writer.constants))
