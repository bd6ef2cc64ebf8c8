"""Rewrites syntax into simpler syntax with the same meaning, which the interpreter can run.

A comprehension, or a generator with its consumer, becomes a function with a loop. That loop can
then stay a loop at run time. `any(x > 0 for x in xs)` is a call of this function on `xs`:

    def fold(items, total):
        for x in items:
            if x > 0: return True
        return False

A `match` becomes a chain of `if`, and so does `a if c else b` as a statement.
"""

from __future__ import annotations

import ast
import copy
from functools import lru_cache
from typing import Any, TypeVar

from qiln.trace.syntax import sums

Node = TypeVar("Node", bound=ast.AST)

_FOLDS: dict[Any, str] = {
    None: "LOOP: ELEMENT",
    list: "LOOP: total_.append(ELEMENT)\nreturn total_",
    sum: "total_ = total_, 0.0, 0.0\nLOOP: total_ = ADD(total_, ELEMENT)\nreturn SETTLE(total_)"
    if sums.IS_COMPENSATED
    else "LOOP: total_ = total_ + ELEMENT\nreturn total_",
    next: "LOOP: return ELEMENT\nif total_: return total_[0]\nraise STOP",
    any: "LOOP:\n if ELEMENT: return True\nreturn False",
    all: "LOOP:\n if not ELEMENT: return False\nreturn True",
    **{
        function: f"""seen_ = False
LOOP:
 item_ = ELEMENT
 if not seen_ or item_ {symbol} best_: best_ = item_
 seen_ = True
if seen_: return best_
if total_: return total_[0]
raise EMPTY('{function.__name__}() iterable argument is empty')"""
        for function, symbol in ((min, "<"), (max, ">"))
    },
}
"""The body for each consumer. None stands for a list comprehension whose value is dropped.

`LOOP` is replaced by the clauses and `ELEMENT` by the element. Other names get a prefix.
"""
_MATCHES_AS_SEQUENCE = 1 << 5
_CONSTANTS: dict[str, Any] = {
    "EMPTY": ValueError,
    "STOP": StopIteration,
    "ADD": sums.with_term,
    "SETTLE": sums.settled,
}
_EXTRAS: dict[Any, list[str | None]] = {
    sum: [None, "start"],
    next: [None],
    min: ["default"],
    max: ["default"],
}
"""The keywords by which each may get its one further argument. None means by position."""


def is_fold(function: Any, call: ast.Call) -> bool:
    """Whether the call consumes a generator expression in a way that `fold` knows."""
    if not any(function is each for each in _FOLDS) or not call.args:
        return False
    extras = [*[None] * len(call.args[1:]), *(keyword.arg or "**" for keyword in call.keywords)]
    fits = len(extras) < 2 and set(extras) <= set(_EXTRAS.get(function, ()))
    return fits and isinstance(call.args[0], ast.GeneratorExp)


def _placed(node: Node, like: ast.AST) -> Node:
    for child in ast.walk(node):
        if not hasattr(child, "lineno"):
            ast.copy_location(child, like)
    return node


@lru_cache(maxsize=1024)
def unstarred(
    node: ast.ListComp | ast.SetComp | ast.GeneratorExp,
) -> tuple[list[ast.comprehension], ast.expr]:
    """Its clauses and its element. `[*a for a in b]` is `[each for a in b for each in a]`."""
    if not isinstance(node.elt, ast.Starred):
        return node.generators, node.elt
    target, element = (_placed(ast.Name("_qiln_each", c), node) for c in (ast.Store(), ast.Load()))
    return [*node.generators, ast.comprehension(target, node.elt.value, [], 0)], element


@lru_cache(maxsize=1024)
def fold(function: Any, node: ast.ListComp | ast.GeneratorExp) -> ast.FunctionDef:
    """`function(node)` as a function of the first clause's items, and a start or `(default,)`."""
    clauses, element = unstarred(node)

    class Filler(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            if name.id in _CONSTANTS:
                return ast.Constant(_CONSTANTS[name.id])
            return element if name.id == "ELEMENT" else ast.Name(f"_qiln_{name.id}", name.ctx)

        def visit_While(self, loop: ast.While) -> ast.stmt:
            body = [self.visit(statement) for statement in loop.body]
            for k, clause in reversed(list(enumerate(clauses))):
                for condition in reversed(clause.ifs):
                    body = [ast.If(condition, body, [])]
                # As in Python, the first iterable is evaluated outside, and is an argument.
                items = clause.iter if k else ast.Name("_qiln_items_", ast.Load())
                body = [ast.For(clause.target, items, body, [])]
            statement: ast.stmt = body[0]
            return statement

    # `while 1` is only a placeholder that parses. `Filler` puts the clauses in its place.
    text = _FOLDS[function].replace("LOOP:", "while 1:").replace("\n", "\n ")
    template = ast.parse(f"def fold(_qiln_items_, _qiln_total_):\n {text}").body[0]
    assert isinstance(template, ast.FunctionDef)
    for child in ast.walk(template):
        ast.copy_location(child, node)
    template.body = [Filler().visit(statement) for statement in template.body]
    template = simplified(template) if function is None else template
    # A `:=` in a comprehension assigns to a variable of the function around it.
    assigned = [n.target.id for n in ast.walk(node) if isinstance(n, ast.NamedExpr)]
    template.body.insert(0, ast.Nonlocal(assigned))
    template.name = "<listcomp>" if function in (list, None) else "<genexpr>"
    return _placed(template, node)


def _call(function: Any, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Constant(function), list(args), [])


def _is_sequence(kind: type) -> bool:
    """CPython goes by this flag, which arrays have in newer versions of NumPy."""
    return bool(kind.__flags__ & _MATCHES_AS_SEQUENCE)


def _condition(pattern: ast.pattern, subject: ast.expr) -> ast.expr:
    """An expression that tests and binds the pattern. Raises `NotImplementedError` if none can."""
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(subject, [ast.Eq()], [value])
        case ast.MatchSingleton(constant):
            return ast.Compare(subject, [ast.Is()], [ast.Constant(constant)])
        case ast.MatchOr(patterns):
            return ast.BoolOp(ast.Or(), [_condition(each, subject) for each in patterns])
        case ast.MatchAs(inner, name):
            tests = [_condition(inner, subject) if inner else ast.Constant(True)]
            if name:
                binding = ast.NamedExpr(ast.Name(name, ast.Store()), subject)
                # A tuple with one item is true, whatever is bound.
                tests.append(ast.Tuple([binding], ast.Load()))
            return ast.BoolOp(ast.And(), tests)
        case ast.MatchClass(kind, [], []):
            return _call(isinstance, subject, kind)
        case ast.MatchSequence(patterns):
            length = ast.Compare(_call(len, subject), [ast.Eq()], [ast.Constant(len(patterns))])
            parts = (
                ast.Subscript(subject, ast.Constant(k), ast.Load()) for k in range(len(patterns))
            )
            is_sequence = _call(_is_sequence, _call(type, subject))
            return ast.BoolOp(ast.And(), [is_sequence, length, *map(_condition, patterns, parts)])
    raise NotImplementedError


def _can_be_simplified(node: ast.AST) -> bool:
    return isinstance(node.value, ast.IfExp) if type(node) is ast.Expr else type(node) is ast.Match


class _Simplifier(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        """As an `if` statement, the arms of `a if c else b` need no common type."""
        if not isinstance(choice := node.value, ast.IfExp):
            return node
        first, second = (self.visit_Expr(ast.Expr(arm)) for arm in (choice.body, choice.orelse))
        return _placed(ast.If(choice.test, [first], [second]), choice)

    def visit_Match(self, node: ast.Match) -> Any:
        self.generic_visit(node)
        name, rest = f"_qiln_subject_{node.lineno}", list[ast.stmt]()
        try:
            for case in reversed(node.cases):
                test = _condition(case.pattern, ast.Name(name, ast.Load()))
                test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
                rest = [_placed(ast.If(test, case.body, rest), case.pattern)]
        except NotImplementedError:
            return node
        return [_placed(ast.Assign([ast.Name(name, ast.Store())], node.subject), node), *rest]


def simplified(node: Node) -> Node:
    if not any(map(_can_be_simplified, ast.walk(node))):
        return node
    rewritten: Node = _Simplifier().visit(copy.deepcopy(node))
    return rewritten
