"""Keeps `UnboundLocalError` in a statement that Python runs.

Its variables are cells, and reading an empty cell raises `NameError` instead. So each read that may
come before an assignment is wrapped in a call that raises the right class.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection
from typing import Any

from qiln.trace.syntax import DEFERRED

_OWN_SCOPES = (*DEFERRED, ast.ListComp, ast.SetComp, ast.DictComp)
_MAY_NOT_RUN = ("body", "orelse", "finalbody", "handlers", "cases")


def unbound_local(name: str) -> Exception:
    text = f"cannot access local variable '{name}' where it is not associated with a value"
    return UnboundLocalError(text)


def _read(variable: Callable[[], Any]) -> Any:
    try:
        return variable()
    except NameError:
        raise unbound_local(variable.__code__.co_freevars[0]) from None


class CheckedReads(ast.NodeTransformer):
    """Of the `variables`, those that are `unsure` may have no value as the statement starts."""

    def __init__(self, variables: Collection[str], unsure: Collection[str]) -> None:
        self.variables, self.unsure = variables, set(unsure)

    def _checked(self, node: ast.Name) -> ast.expr:
        reader = ast.parse(f"lambda: {node.id}", mode="eval").body
        made = ast.Call(ast.Constant(_read), [reader], [])  # type: ignore[arg-type]
        for part in ast.walk(made):
            ast.copy_location(part, node)
        return made

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if isinstance(node.ctx, ast.Store):
            self.unsure.discard(node.id)
        elif isinstance(node.ctx, ast.Del):
            self.unsure.update({node.id}.intersection(self.variables))
        elif node.id in self.unsure:
            return self._checked(node)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Name) or node.target.id not in self.unsure:
            return self.generic_visit(node)
        first = ast.copy_location(ast.Expr(self._checked(node.target)), node)
        # `x += 1` reads its target, so check that first. The `if` makes the two one statement.
        both = ast.If(ast.Constant(True), [first, self.generic_visit(node)], [])  # type: ignore[list-item]
        return ast.copy_location(both, node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, _OWN_SCOPES):
            return node
        # What is assigned is evaluated before its target.
        fields = sorted(ast.iter_fields(node), key=lambda field: field[0] not in ("value", "iter"))
        for name, value in fields:
            before = set(self.unsure)
            if isinstance(value, list):
                value[:] = [self.visit(v) if isinstance(v, ast.AST) else v for v in value]
            elif isinstance(value, ast.AST):
                setattr(node, name, self.visit(value))
            # An assignment in a block that may be skipped does not make a variable sure.
            if name in _MAY_NOT_RUN and not isinstance(node, ast.With):
                self.unsure |= before
        return node
