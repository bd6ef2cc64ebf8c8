"""Which names a function binds, and which of them may still be read after each statement.

A variable that nothing reads again need not come out of a branch or go round a loop.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from functools import lru_cache

from qiln.trace.source import FunctionNode

Names = frozenset[str]
_NONE: Names = frozenset()
_DEFERRED = (ast.FunctionDef, ast.Lambda, ast.GeneratorExp)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes below, except those that bind names in another scope."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.comprehension) and child is node.target):
            yield child
            if not isinstance(child, ast.FunctionDef | ast.Lambda | ast.ClassDef):
                yield from _own_nodes(child)


def _read(*nodes: ast.AST | None) -> Names:
    names = (n for node in nodes if node for n in ast.walk(node) if isinstance(n, ast.Name))
    return frozenset(name.id for name in names if not isinstance(name.ctx, ast.Store))


def targets(node: ast.AST) -> Names:
    """The variables that assigning to `node` is sure to set."""
    if isinstance(node, ast.Tuple | ast.List):
        return _NONE.union(*map(targets, node.elts))
    if isinstance(node, ast.Starred):
        return targets(node.value)
    return frozenset([node.id]) if isinstance(node, ast.Name) else _NONE


def always_jumps(statements: Sequence[ast.stmt]) -> bool:
    last = statements[-1] if statements else None
    if isinstance(last, ast.If):
        return always_jumps(last.body) and always_jumps(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue | ast.Raise)


def breaks(statements: Sequence[ast.stmt]) -> bool:
    """Whether a `break` here would leave the loop that these statements are the body of."""
    return any(
        isinstance(s, ast.Break)
        or breaks(getattr(s, "orelse", ()))
        or (isinstance(s, ast.If | ast.With) and breaks(s.body))
        for s in statements
    )


class Liveness:
    """One function. Its `body` ends in a `return`. `captured` variables are always live."""

    def __init__(self, node: FunctionNode) -> None:
        last = ast.Return(node.body if isinstance(node, ast.Lambda) else None)
        ast.copy_location(last, node.body if isinstance(node, ast.Lambda) else node.body[-1])
        self.body: list[ast.stmt] = [last] if isinstance(node, ast.Lambda) else [*node.body, last]
        nodes = list(_own_nodes(ast.Module(self.body, [])))
        self.is_generator = any(isinstance(n, ast.Yield | ast.YieldFrom) for n in nodes)
        self.globals = {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
        self.locals = {a.arg for a in ast.iter_child_nodes(node.args) if isinstance(a, ast.arg)}
        self.captured: set[str] = set()
        for n in nodes:
            if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load):
                self.locals.add(n.id)
            elif isinstance(n, ast.FunctionDef):
                self.locals.add(n.name)
            elif isinstance(n, ast.alias):
                self.locals.add((n.asname or n.name).partition(".")[0])
            if isinstance(n, _DEFERRED):
                self.captured.update(name.id for name in ast.walk(n) if isinstance(name, ast.Name))
        self.locals -= self.globals
        self.locals.difference_update(*(n.names for n in nodes if isinstance(n, ast.Nonlocal)))
        self.after: dict[ast.stmt, Names] = {}
        self.around: dict[ast.stmt, Names] = {}
        """For a loop, what is live as an iteration ends, by whatever way."""
        self._needs: dict[ast.stmt, Names] = {}
        self._block(self.body, _NONE, _NONE)

    def _block(self, statements: Sequence[ast.stmt], live: Names, around: Names) -> Names:
        for statement in reversed(statements):
            self.after[statement] = live
            live = self._before(statement, live, around)
        return live

    def _before(self, node: ast.stmt, live: Names, around: Names) -> Names:
        match node:
            case ast.Assign():
                return live.difference(*map(targets, node.targets)) | _read(node)
            case ast.AugAssign():
                return live | _read(node) | targets(node.target)
            case ast.AnnAssign(value=ast.expr()):
                return live - targets(node.target) | _read(node.target, node.value)
            case ast.Return() | ast.Raise():
                return _read(node)
            case ast.Break() | ast.Continue():
                return around
            case ast.If():
                arms = (self._block(arm, live, around) for arm in (node.body, node.orelse))
                return _read(node.test).union(*arms)
            case ast.With():
                return _read(*node.items) | self._block(node.body, live, around)
            case ast.For() | ast.While():
                return self._loop(node, live, around)
        return live | _read(node)

    def _loop(self, node: ast.For | ast.While, live: Names, around: Names) -> Names:
        if node not in self._needs:
            needs = self._block(node.body, _NONE, _NONE)
            if isinstance(node, ast.For):
                self._needs[node] = needs - targets(node.target) | _read(node.target)
            else:
                self._needs[node] = needs | _read(node.test)
        head = self._needs[node] | live | self._block(node.orelse, live, around)
        self.around[node] = head
        self._block(node.body, head, head)
        return head | _read(node.iter if isinstance(node, ast.For) else None)


analyse = lru_cache(maxsize=1024)(Liveness)
