"""Makes real functions of code that the trace holds as syntax: nested functions and outlined code.

Each variable that such code uses gets a new cell with its present value. That is wrong if the
variable is assigned again before the code runs, or by the code itself. The plan then notes it, and
in the next attempt the variable lives in one cell from the start (`values/cells.py`).
"""

from __future__ import annotations
import __future__

import ast
import copy
import sys
from collections.abc import Collection, Sequence
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from qiln.ir import named
from qiln.trace.calls import Reach, uses_of
from qiln.trace.interpreter import Function, Names
from qiln.trace.syntax import FunctionNode, nested_code
from qiln.trace.values import DEAD, UNBOUND, Apply, Cell, Literal, Maybe, Recipes, Variable

_LITERALS = (type(None), type(...), bool, int, float, complex, str, bytes)
_ANNOTATE = "def __annotate__(_qiln_format, /):\n if _qiln_format > 2: raise NotImplementedError"


class _Compilable(ast.NodeTransformer):
    """Desugaring puts objects in constants, which `compile` refuses. This makes them variables.

    `first` is the name of the enclosing method's first parameter.
    """

    def __init__(self, first: str | None) -> None:
        self.first, self.constants = first, dict[str, Any]()

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if type(node.value) in _LITERALS:
            return node
        name = f"_qiln_constant_{len(self.constants)}"
        self.constants[name] = node.value
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """`super()` finds its arguments in the method's own frame, which this code is not."""
        if self.first and getattr(node.func, "id", None) == "super" and not node.args:
            node.args = [ast.Name(name, ast.Load()) for name in ("__class__", self.first)]
        return self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        first, self.first = self.first, None
        self.generic_visit(node)
        self.first = first
        return node


@lru_cache(maxsize=1024)
def compiled(
    node: FunctionNode, host: CodeType, file: str, around: tuple[str, ...]
) -> tuple[CodeType, dict[str, Any]]:
    """Compiles a function as if nested in `host`, with the variables `around` in its closure.

    Also gives the values of the variables that `_Compilable` has added.
    """
    is_method = "__class__" in host.co_freevars and host.co_argcount
    rewriter = _Compilable(host.co_varnames[0] if is_method else None)
    node = rewriter.visit(copy.deepcopy(node))
    module = ast.parse(f"def outer({', '.join([*around, *rewriter.constants])}): pass")
    statement = ast.Expr(node) if isinstance(node, ast.Lambda) else node
    module.body[0].body = [ast.copy_location(statement, node)]  # type: ignore[attr-defined]
    flags = host.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(module), file, "exec", flags, dont_inherit=True)
    (outer,) = nested_code(code)
    return nested_code(outer)[-1], rewriter.constants


@lru_cache(maxsize=1024)
def _annotator(node: FunctionNode, are_text: bool) -> ast.FunctionDef | None:
    """A function that gives the node's annotations, by the protocol of `__annotate__`."""
    spec = node.args
    params = [*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg]
    given = {a.arg: a.annotation for a in params if a} | {"return": getattr(node, "returns", None)}
    table = ast.Dict([], [])
    for name, value in given.items():
        if value is not None:
            if isinstance(value, ast.Starred) and not are_text:
                value = ast.Subscript(ast.Tuple([value], ast.Load()), ast.Constant(0), ast.Load())
            table.keys.append(ast.Constant(name))
            table.values.append(ast.Constant(ast.unparse(value)) if are_text else value)
    if not table.keys:
        return None
    function = ast.parse(_ANNOTATE).body[0]
    assert isinstance(function, ast.FunctionDef)
    for part in ast.walk(function):
        ast.copy_location(part, node)
    function.body.append(ast.copy_location(ast.Return(table), node))
    return function


def _annotate(function: Any, annotator: FunctionType) -> None:
    if sys.version_info >= (3, 14):
        function.__annotate__ = annotator
    else:
        function.__annotations__ = annotator(1)


def owners(scope: Names | None) -> dict[str, Names]:
    """For each variable that is visible in a scope, the scope that it belongs to."""
    if scope is None:
        return {}
    outer = {name: each for name, each in owners(scope.parent).items() if name not in scope.globals}
    return outer | dict.fromkeys(filter(str.isidentifier, scope.variables), scope)


@named("new_cell")
def _new_cell() -> CellType:
    return CellType()


@named("fill_cell")
def _fill(cell: CellType, bound: bool, value: Any) -> None:
    if bound:
        cell.cell_contents = value


class _Definition:
    """Makes a function from its cells and defaults."""

    def __init__(self, code: CodeType, names: dict[str, Any]) -> None:
        self.code, self.names = code, names

    def __call__(self, cells: tuple[CellType, ...], defaults: Any, keywords: Any) -> FunctionType:
        function = FunctionType(self.code, self.names, None, defaults or None, cells)
        function.__kwdefaults__ = keywords or None
        return function


class Closures(Recipes):
    """The part of a `Handover` that makes functions and their cells."""

    outlasts_assignments = True
    """Whether the program may go on to assign to the variables that Python gets."""

    def __init__(self, kept: bool) -> None:
        super().__init__()
        self.kept, self.reach = kept, self.trace[Reach]
        self.steps: list[Any] = []
        """The recipes to follow first, such as those that fill cells."""
        self.cells: dict[Variable, Any] = {}
        self._functions: dict[Function, Any] = {}

    def shared(self, value: Any) -> Any:
        raise NotImplementedError

    def definition(self, function: Function) -> Any:
        """The recipe that makes a nested function, with its defaults and annotations."""
        if function not in self._functions:
            code, constants = self.code(function.node, function.real, function.parent)
            parameters = function.__signature__.parameters.values()
            given = [p for p in parameters if p.default is not p.empty]
            shared = self.shared
            defaults = tuple(shared(p.default) for p in given if p.kind != p.KEYWORD_ONLY)
            keywords = {p.name: shared(p.default) for p in given if p.kind == p.KEYWORD_ONLY}
            kept = code.co_freevars if self.kept else ()
            made, fresh = self.closure(
                code, constants, function.real, function.parent, kept, uses_of(code).cells
            )
            made.args = made.args[0], defaults, keywords
            # A variable may hold the function itself, so the cells are filled afterwards.
            self._functions[function] = made
            self.fill(fresh)
            are_text = function.real.__code__.co_flags & __future__.annotations.compiler_flag
            if node := _annotator(function.node, bool(are_text)):
                annotator = self.definition(Function(node, function.real, (), {}, function.parent))
                self.steps.append(Apply(_annotate, made, annotator))
        return self._functions[function]

    def code(
        self, node: FunctionNode, real: FunctionType, scope: Names | None
    ) -> tuple[CodeType, dict[str, Any]]:
        host = real.__code__
        around = {*owners(scope), *host.co_freevars}.difference(scope.globals if scope else ())
        return compiled(node, host, host.co_filename, tuple(sorted(around)))

    def closure(
        self,
        code: CodeType,
        constants: dict[str, Any],
        real: FunctionType,
        scope: Names | None,
        kept: Collection[str],
        assigned: Collection[str],
    ) -> tuple[Apply, list[Variable]]:
        """The recipe for a function with this code, and the variables whose cells `fill` must fill.

        Code that may run later reads the variables in `kept`, and assigns to those in `assigned`.
        """
        visible, cells, fresh = owners(scope), list[Any](), list[Variable]()
        real_cells = dict(zip(real.__code__.co_freevars, real.__closure__ or (), strict=True))
        for name in code.co_freevars:
            if name in constants:
                cells.append(Literal(CellType(constants[name])))
            elif name not in visible:
                cells.append(Literal(real_cells[name]))
            else:
                variable = visible[name].variables[name]
                if variable not in self.cells and not isinstance(variable, Cell):
                    fresh.append(variable)
                cells.append(self._cell(visible[name], variable, name in kept, name in assigned))
        used = {n: c for n, c in real_cells.items() if n in code.co_freevars and n not in visible}
        self.reach.add_code(code, real.__globals__, used)
        return Apply(_Definition(code, real.__globals__), tuple(cells), (), {}), fresh

    def _cell(self, scope: Names, variable: Variable, is_kept: bool, is_assigned: bool) -> Any:
        name = variable.name
        if self.outlasts_assignments:
            if is_assigned:
                self.trace.fallback.leave_to_python(scope.cell_key(name, is_volatile=True))
            elif is_kept and not isinstance(variable, Cell) and scope.may_rebind(name):
                self.trace.fallback.leave_to_python(scope.cell_key(name, is_volatile=False))
        if variable not in self.cells:
            own = variable.cell if isinstance(variable, Cell) else None
            self.cells[variable] = Apply(_new_cell) if own is None else self.recipe(own)
        return self.cells[variable]

    def fill(self, variables: Sequence[Variable]) -> None:
        """Adds the steps that put the variables' present values in their cells."""
        for variable in variables:
            value, bound = variable.value, True
            if isinstance(value, Maybe):
                value, bound = value.value, self.leaf(value.bound, "python")  # type: ignore[assignment]
            if value is not UNBOUND and value is not DEAD:
                recipe = self.shared(value)
                self.steps.append(Apply(_fill, self.cells[variable], bound, recipe))
