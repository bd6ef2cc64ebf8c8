"""Runs a statement or an expression that has no native form in Python, at its place in the program.

It becomes the body of a function whose variables are cells. The variables that it assigns come back
as objects. A `break`, a `continue` or a `return` in it comes back as the number of a `Jump`:
`_WRAPPER` puts the code in a loop of one iteration, and tells from how that ends which it was.
"""

from __future__ import annotations

import ast
import copy
from functools import lru_cache
from types import CellType
from typing import Any

from qiln.ir import BOOL
from qiln.trace.core import as_operand
from qiln.trace.interpreter import CheckedReads, Expressions
from qiln.trace.python.closures import owners
from qiln.trace.python.escape import Handover
from qiln.trace.python.python_calls import PythonCalls
from qiln.trace.python.thunks import Invoke
from qiln.trace.syntax import DEFERRED, Jump, bound_names, targets
from qiln.trace.values import DEAD, UNBOUND, Apply, Cell, Maybe, cell_contents

_RETURN, _EMPTY = Jump.RETURN.value, CellType()
_WRAPPER = """
def statement():
    for _qiln_once in (0,):
        BODY
        return NONE
    else:
        return CONTINUE
    return BREAK
"""


class _OwnScope(ast.NodeTransformer):
    """The wrapper declares the variables, and Python does not let those be annotated."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return ast.copy_location(plain, node)

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    def visit_FunctionDef(self, node: ast.stmt) -> ast.stmt:
        return node

    visit_Nonlocal = visit_Global
    visit_ClassDef = visit_AsyncFunctionDef = visit_FunctionDef


@lru_cache(maxsize=1024)
def _wrapped(
    node: ast.stmt | ast.expr,
    name: str,
    globals: frozenset[str],
    variables: frozenset[str],
    unsure: frozenset[str],
) -> ast.FunctionDef:
    """`_WRAPPER` around the node. Of the frame's `variables`, those in `unsure` may be unbound."""
    function = ast.parse(_WRAPPER).body[0]
    assert isinstance(function, ast.FunctionDef)
    for part in ast.walk(function):
        ast.copy_location(part, node)
        if isinstance(part, ast.Return):
            part.value = ast.copy_location(ast.Constant(Jump[part.value.id]), node)  # type: ignore[union-attr,arg-type]
    own = CheckedReads(variables, unsure).visit(_OwnScope().visit(copy.deepcopy(node)))
    body = own if isinstance(own, ast.stmt) else ast.copy_location(ast.Return(own), node)
    function.body[0].body[0] = body  # type: ignore[attr-defined]
    for kind, names in ((ast.Nonlocal, bound_names(node) - globals), (ast.Global, globals)):
        if names:
            function.body.insert(0, ast.copy_location(kind(sorted(names)), node))
    function.name = name if name.isidentifier() else "statement"
    return function


def _jump(result: Any) -> int:
    return result._value_ if type(result) is Jump else _RETURN


def _is_bound(cell: CellType) -> bool:
    return cell_contents(cell, _EMPTY) is not _EMPTY


def _calls_a_value(node: ast.stmt | ast.expr) -> bool:
    """Whether it calls what it has just fetched, as from a queue, which may be any function."""
    defined = {n.name for n in ast.walk(node) if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    variables = bound_names(node) - defined
    return any(
        isinstance(callee, ast.Subscript)
        or getattr(getattr(callee, "func", None), "attr", "").startswith(("get", "pop"))
        or getattr(callee, "id", None) in variables
        for callee in (part.func for part in ast.walk(node) if isinstance(part, ast.Call))
    )


def _label(node: ast.stmt | ast.expr) -> str:
    first, *rest = ast.unparse(node).split("\n")
    text = first.rstrip(":") if rest else first
    return f"`{text if len(text) < 60 else text[:56] + ' ...'}`"


def outline(
    scope: Expressions,
    node: ast.stmt | ast.expr,
    reason: str,
    before: frozenset[str] | None = None,
    after: frozenset[str] | None = None,
) -> tuple[Any, Any]:
    """Emits the call, and gives its value and the number of its `Jump`.

    `before` and `after` are the names that are live on each side of the node, or None for all.
    """
    trace, visible, handover = scope.trace, owners(scope), Handover()
    if trace.fallback.circuits:
        trace.refuse(f"{_label(node)} cannot be compiled in a circuit. Move it outside")

    def is_live(name: str, live: frozenset[str] | None) -> bool:
        return live is None or name in live or visible[name] is not scope

    assigned = sorted(bound_names(node) & visible.keys())
    own = {
        name: v.value for name, v in scope.variables.items() if not getattr(v, "is_volatile", False)
    }
    unsure = frozenset(name for name, v in own.items() if v is UNBOUND or isinstance(v, Maybe))
    wrapper = _wrapped(node, scope.name, frozenset(scope.globals), frozenset(own), unsure)
    code, constants = handover.code(wrapper, scope.function, scope)
    # A function or a generator that the code makes may use its variables after it has ended.
    nested = [n for part in ast.walk(node) if isinstance(part, DEFERRED) for n in ast.walk(part)]
    kept = {n.id for n in nested if isinstance(n, ast.Name)}
    rebound = {name for n in nested if isinstance(n, ast.Nonlocal) for name in n.names}
    function, fresh = handover.closure(code, constants, scope.function, scope, kept, rebound)
    handover.fill([variable for variable in fresh if is_live(variable.name, before)])

    unbinds = any(isinstance(n, ast.Delete | ast.ExceptHandler) for n in ast.walk(node))
    if _calls_a_value(node):
        handover.reach.give_up()
    call = Invoke(function, (), {})
    results: list[tuple[Any, Any]] = [(call, object), (Apply(_jump, call), int)]
    variables = [visible[name].variables[name] for name in assigned if is_live(name, after)]
    for variable in variables:
        cell = handover.cells[variable]
        results += [(Apply(cell_contents, cell), object), (Apply(_is_bound, cell), bool)]
    trace[PythonCalls].announce(_label(node), reason)
    value, jump, *rest = trace[PythonCalls].emit(_label(node), handover, call, results)

    # Python reports whether each variable is bound. The flag is used only where there is doubt.
    sure = frozenset().union(*map(targets, node.targets if isinstance(node, ast.Assign) else ()))
    for variable, new, bound in zip(variables, rest[::2], rest[1::2], strict=True):
        old = new if isinstance(variable, Cell) and variable.is_volatile else variable.value
        was_bound = not (old is UNBOUND or old is DEAD or isinstance(old, Maybe) or unbinds)
        is_bound = variable.name in sure or (was_bound and is_live(variable.name, before))
        variable.assign(new if is_bound else Maybe(as_operand(bound, BOOL), new))
    return value, jump
