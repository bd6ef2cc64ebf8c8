"""Which names a function binds, and which of them may still be read after each statement.

A variable that nothing reads again need not come out of a branch or go round a loop.
"""

from __future__ import annotations

import ast
import enum
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from qiln.trace.syntax.source import FunctionNode

Names = frozenset[str]
_NONE: Names = frozenset()
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_TYPE_ALIAS: Any = getattr(ast, "TypeAlias", ast.Lambda)  # Since Python 3.12.
DEFERRED = (*_DEFINITIONS, ast.Lambda, ast.GeneratorExp, _TYPE_ALIAS)
"""Their code may run after the statement that they are in."""
_SCOPES, _LEAVES = (*_DEFINITIONS, ast.Lambda), (ast.Name, ast.Constant)
_NAMED = (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)
_SEE_FRAME = ("locals", "eval", "exec", "vars", "dir", "breakpoint")
_TAKE_FORMULAS = {"query": r"@(\w+)"} | dict.fromkeys(
    ("eval", "evaluate", "dmatrix", "ols"), r"\w+"
)
"""Functions of pandas, numexpr, patsy and statsmodels, and how their text names a variable."""


class Jump(enum.Enum):
    """How a statement ends."""

    NONE = 0
    CONTINUE = 1
    BREAK = 2
    RETURN = 3


_JUMPS = {ast.Return: Jump.RETURN, ast.Break: Jump.BREAK, ast.Continue: Jump.CONTINUE}


def _children(node: ast.AST) -> list[ast.AST]:
    """As `ast.iter_child_nodes` but quicker, and without operators and contexts."""
    found: list[ast.AST] = []
    for name in () if isinstance(node, _LEAVES) else node._fields:
        value = getattr(node, name, None)
        if type(value) is list:
            found += [item for item in value if isinstance(item, ast.AST)]
        elif isinstance(value, ast.AST) and value._fields:
            found.append(value)
    return found


def _walk(*roots: ast.AST | None) -> list[ast.AST]:
    nodes = [root for root in roots if root]
    for node in nodes:
        nodes += _children(node)
    return nodes


def _own_nodes(*roots: ast.AST) -> list[ast.AST]:
    """These nodes and those below, except the ones that bind names in another scope."""
    nodes = list(roots)
    for node in nodes:
        if isinstance(node, ast.comprehension):
            nodes += [node.iter, *node.ifs]
        elif not isinstance(node, _SCOPES):
            nodes += _children(node)
    return nodes


def _read(*nodes: ast.AST | None) -> Names:
    names = set[str]()
    for part in _walk(*nodes):
        if type(part) is ast.Name:
            if type(part.ctx) is not ast.Store:
                names.add(part.id)
        elif type(part) is ast.AugAssign:
            names |= targets(part.target)
    return frozenset(names)


def _bindings(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if type(node) is ast.Name:
            if type(node.ctx) is not ast.Load:
                yield node.id
        elif isinstance(node, ast.alias):
            yield (node.asname or node.name).partition(".")[0]
        elif isinstance(node, _NAMED) and node.name:
            yield node.name
        elif isinstance(node, ast.MatchMapping) and node.rest:
            yield node.rest


def bound_names(node: ast.AST) -> Names:
    """The variables that a statement or an expression may assign to or delete."""
    return frozenset(_bindings(_own_nodes(node)))


def targets(node: ast.AST) -> Names:
    """The variables that assigning to `node` is sure to set."""
    if isinstance(node, ast.Tuple | ast.List):
        return _NONE.union(*map(targets, node.elts))
    if isinstance(node, ast.Starred):
        return targets(node.value)
    return frozenset([node.id]) if isinstance(node, ast.Name) else _NONE


def uses_type_parameters(node: ast.FunctionDef) -> bool:
    """Whether its body reads any of those in `def f[T](...)`."""
    names = {each.name for each in getattr(node, "type_params", ())}
    return bool(names and names & _read(*node.body))


def always_jumps(statements: Sequence[ast.stmt]) -> bool:
    """Whether control is sure not to reach the end of the block."""
    last = statements[-1] if statements else None
    if isinstance(last, ast.If):
        return always_jumps(last.body) and always_jumps(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue | ast.Raise)


def jumps(*nodes: ast.AST) -> set[Jump]:
    """The ways in which these statements may jump out of the code around them."""
    found = set()
    for node in nodes:
        if type(node) in _JUMPS:
            found.add(_JUMPS[type(node)])
        elif isinstance(node, ast.For | ast.While):
            # A loop absorbs the `break` and `continue` of its body, but not those of its `else`.
            found |= (jumps(*node.body) & {Jump.RETURN}) | jumps(*node.orelse)
        elif not isinstance(node, (*_DEFINITIONS, ast.expr)):
            found |= jumps(*ast.iter_child_nodes(node))
    return found


def _sees_frame(node: ast.Call) -> bool:
    if getattr(node.func, "attr", None) in ("_getframe", "currentframe"):
        return True
    name = getattr(node.func, "id", None)
    return name in _SEE_FRAME and (name in ("eval", "exec") or not node.args)


def _quoted_names(node: ast.Call) -> list[str]:
    """The variables that a library would look for in its caller's frame."""
    if getattr(node.func, "attr", None) not in _TAKE_FORMULAS:
        return []
    constants = (getattr(part, "value", None) for each in node.args[:1] for part in ast.walk(each))
    pattern = _TAKE_FORMULAS[node.func.attr]  # type: ignore[attr-defined]
    return re.findall(pattern, " ".join(text for text in constants if isinstance(text, str)))


class Liveness:
    """The facts about one function's variables. Its `body` is made to end in a `return`.

    `before` and `after` give the names that are live at each statement. Variables that an inner
    function has `captured` are always live.
    """

    def __init__(self, node: FunctionNode) -> None:
        self.body: list[ast.stmt]
        if isinstance(node, ast.Lambda):
            self.body = [ast.copy_location(ast.Return(node.body), node.body)]
        else:
            self.body = [*node.body, ast.copy_location(ast.Return(None), node.body[-1])]
        nodes = _own_nodes(*self.body)
        calls = [node for node in nodes if type(node) is ast.Call]
        self.is_generator = any(type(n) in (ast.Yield, ast.YieldFrom) for n in nodes)
        self.globals = {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
        self.sees_frame = any(map(_sees_frame, calls))
        params = [a.arg for a in ast.iter_child_nodes(node.args) if isinstance(a, ast.arg)]
        bindings = Counter([*params, *_bindings(nodes)])
        nonlocals = (n.names for n in nodes if isinstance(n, ast.Nonlocal))
        self.locals = set(bindings).difference(self.globals, *nonlocals)
        self.quotes_locals = any(name in bindings for n in calls for name in _quoted_names(n))
        inner = _walk(*[node for node in nodes if isinstance(node, DEFERRED)])
        self.captured = {part.id for part in inner if isinstance(part, ast.Name)}
        loops = [n for n in nodes if isinstance(n, ast.For | ast.While)] if self.captured else []
        self.rebound = {name for name, count in bindings.items() if count > 1}.union(
            *map(bound_names, loops), *(n.names for n in inner if isinstance(n, ast.Nonlocal))
        )
        """Includes each captured variable that may be assigned more than once."""
        self.before: dict[ast.stmt, Names] = {}
        self.after: dict[ast.stmt, Names] = {}
        self.around: dict[ast.stmt, Names] = {}
        """For each loop, what is live as an iteration ends, in whatever way."""
        self._needs: dict[ast.stmt, Names] = {}
        self._block(self.body, _NONE, _NONE)

    def _block(self, statements: Sequence[ast.stmt], live: Names, around: Names) -> Names:
        for statement in reversed(statements):
            self.after[statement] = live
            live = self.before[statement] = self._before(statement, live, around)
        return live

    def _before(self, node: ast.stmt, live: Names, around: Names) -> Names:
        match node:
            case ast.Assign():
                return live.difference(*map(targets, node.targets)) | _read(node)
            case ast.AnnAssign(value=ast.expr()):
                return live - targets(node.target) | _read(node.target, node.value)
            case ast.FunctionDef():
                return live - {node.name} | _read(node)
            case ast.Return() | ast.Raise():
                return _read(node)
            case ast.Break() | ast.Continue():
                return around
            case ast.If():
                arms = (self._block(arm, live, around) for arm in (node.body, node.orelse))
                return _read(node.test).union(*arms)
            case ast.With():
                # A context manager may swallow an exception, and so skip any assignment.
                return live | _read(*node.items) | self._block(node.body, live, around)
            case ast.Try() | ast.TryStar() | ast.Match():
                # Python runs these whole, and they may leave at any point.
                return live | around | _read(node)
            case ast.For() | ast.While():
                return self._loop(node, live, around)
        return live | _read(node)

    def _loop(self, node: ast.For | ast.While, live: Names, around: Names) -> Names:
        # No fixpoint is needed: the head has live what one iteration reads before it writes, and
        # what is live after the loop. The first part is cached, or nested loops would take
        # exponential time.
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
