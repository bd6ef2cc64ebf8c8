"""Hands one of the user's functions to Python, to be called at run time.

A function that was defined while tracing exists only as its syntax and its frame. It is made again
for each call, with the values that its frame's variables have at that point.
"""

from __future__ import annotations

import ast
import dis
from collections.abc import Sequence
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from qiln.ir import CompileError, tree
from qiln.ir.guards import Action
from qiln.trace.objects import Callback, Interpreted, get_attribute
from qiln.trace.places import Variable, read
from qiln.trace.recipes import Apply, Recipe, Recipes, make
from qiln.trace.source import FunctionNode, nested_code
from qiln.trace.statements import Function
from qiln.trace.tracers import Tracer

_LOST_WRITE = (
    "a callback changes {}, which belongs to the compiled function, so the change would be lost. "
    "Use pure_callback and return the new value"
)


@cache
def _compiled(node: FunctionNode, file: str, around: tuple[str, ...]) -> CodeType:
    """The function's code, in a scope that has these variables."""
    module = ast.parse(f"def outer({', '.join(around)}): pass")
    statement = ast.Expr(node) if isinstance(node, ast.Lambda) else node
    module.body[0].body = [ast.copy_location(statement, node)]  # type: ignore[attr-defined]
    (outer,) = nested_code(compile(module, file, "exec", dont_inherit=True))
    return nested_code(outer)[-1]


def _assigned_cells(code: CodeType) -> set[str]:
    own = (i.argval for i in dis.get_instructions(code) if i.opname == "STORE_DEREF")
    return {*own}.union(*map(_assigned_cells, nested_code(code))) & set(code.co_freevars)


def _contents(value: Any) -> list[Any]:
    items = tree.children(value)
    return [value] if items is None else [value, *(x for v in items.values() for x in _contents(v))]


class _Closure(Recipe):
    """A cell that the real function has is shared with it."""

    def __init__(self, code: CodeType, names: dict[str, Any]) -> None:
        self.code, self.names = code, names
        self.cells: list[Any] = []
        self.defaults: Any = ((), {})

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        cells = [cell if isinstance(cell, CellType) else CellType() for cell in self.cells]
        function = FunctionType(self.code, self.names, closure=tuple(cells))
        own: dict[str, CellType] = {}

        def guarded(*args: Any, **kwargs: Any) -> Any:
            before = {name: _contents(cell.cell_contents) for name, cell in own.items()}
            result = function(*args, **kwargs)
            for name, cell in own.items():
                if list(map(id, before[name])) != list(map(id, _contents(cell.cell_contents))):
                    raise CompileError(_LOST_WRITE.format(f"'{name}'"))
            return result

        made[id(self)] = guarded
        for name, cell, recipe in zip(self.code.co_freevars, cells, self.cells, strict=True):
            if cell is not recipe:
                cell.cell_contents = make(recipe, values, made)
                if not isinstance(recipe, Recipe):
                    own[name] = cell
                    for leaf in tree.leaves(cell.cell_contents):
                        if hasattr(leaf, "setflags") and leaf.shape:
                            leaf.setflags(write=False)
        function.__defaults__, function.__kwdefaults__ = make(self.defaults, values, made)
        return guarded


class Callbacks(Recipes):
    def __init__(self) -> None:
        super().__init__()
        self.trace.calls_back = True
        self.closures: dict[Function, _Closure] = {}

    def original(self, value: Any) -> Any:
        """An outside object as Python holds it, or else a recipe for the value."""
        outside = self.trace.outside
        if isinstance(value, MethodType):
            return Apply(MethodType, self.original(value.__func__), self.original(value.__self__))
        if isinstance(value, Tracer) or (source := outside.sources.get(id(value))) is None:
            owner = getattr(value, "__self__", None)
            if id(owner) in outside.sources or id(owner) in self.trace.births:
                if id(owner) not in outside.sources:
                    self.trace.refuse(_LOST_WRITE.format(f"a {type(owner).__name__}"))
                return Apply(getattr, self.original(owner), value.__name__)
            return self.recipe(value)
        outside.step(Action.IS, source, source.value)
        return Apply(lambda: source.value)

    def other(self, value: Any) -> Any:
        if isinstance(value, Callback):
            return self.original(value.function)
        if isinstance(value, Function):
            return self.closure(value)
        if self.trace.outside.holds(value):
            return self.original(value)
        if isinstance(value, partial):
            inner, args, named = (get_attribute(value, n) for n in ("func", "args", "keywords"))
            parts = self.original(inner), [self.original(arg) for arg in args], self.recipe(named)
            return Apply(lambda f, args, named: partial(f, *args, **named), *parts)
        if isinstance(value, Interpreted):
            self.trace.refuse("this function cannot be called back. Define it outside")
        return super().other(value)

    def closure(self, function: Function) -> _Closure:
        if function in self.closures:
            return self.closures[function]
        real, places, scope = function.real, dict[str, Variable](), function.parent
        while scope is not None:
            places = {n: v for n, v in scope.variables.items() if n.isidentifier()} | places
            scope = scope.parent  # type: ignore[assignment]
        cells = dict(zip(real.__code__.co_freevars, real.__closure__ or (), strict=True))
        code = _compiled(function.node, real.__code__.co_filename, tuple(sorted({*places, *cells})))
        if lost := _assigned_cells(code).intersection(places):
            self.trace.refuse(_LOST_WRITE.format(f"'{lost.pop()}'"))
        closure = self.closures[function] = _Closure(code, real.__globals__)
        for name in code.co_freevars:
            closure.cells.append(
                self.original(read(places[name])) if name in places else cells[name]
            )
        given = [p for p in function.__signature__.parameters.values() if p.default is not p.empty]
        closure.defaults = (
            tuple(self.original(p.default) for p in given if p.kind != p.KEYWORD_ONLY),
            {p.name: self.original(p.default) for p in given if p.kind == p.KEYWORD_ONLY},
        )
        return closure
