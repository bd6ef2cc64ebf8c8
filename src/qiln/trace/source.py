"""Finds a function's syntax tree, and makes sure that it is the code that Python would run."""

from __future__ import annotations
import __future__

import ast
import copy
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from qiln.trace.desugar import without_match

FunctionNode = ast.FunctionDef | ast.Lambda
_Found = tuple[FunctionNode, str | None]
"""A function, and the name of the innermost class around it."""


def find_source(function: FunctionType) -> FunctionNode | None:
    """None if there is no source, or if the file has changed since the function was compiled."""
    code = function.__code__
    for _ in range(2):
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        if (node := _match(code, text)) is not None:
            return node
        linecache.checkcache(code.co_filename)
    return None


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """The statements of one scope, at any depth."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr | ast.FunctionDef | ast.ClassDef):
            yield child
            yield from _statements(child)


def _candidates(node: ast.AST, line: int, owner: str | None) -> Iterator[_Found]:
    for child in ast.iter_child_nodes(node):
        first = min(getattr(n, "lineno", 0) for n in (child, *getattr(child, "decorator_list", ())))
        if first <= line <= (getattr(child, "end_lineno", None) or line):
            if isinstance(child, FunctionNode) and first == line:
                yield child, owner
            inner = child.name if isinstance(child, ast.ClassDef) else owner
            yield from _candidates(child, line, inner)


@lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.removeprefix("\ufeff"))
    except (SyntaxError, ValueError):
        return None


@lru_cache(maxsize=1024)
def _match(code: CodeType, text: str) -> FunctionNode | None:
    module = _parse(text)
    if module is None:
        return None
    # Python compiles a method call differently if it saw the object's name being imported.
    imported = [
        (alias.asname or alias.name).partition(".")[0]
        for statement in _statements(module)
        if isinstance(statement, ast.Import | ast.ImportFrom)
        for alias in statement.names
        if alias.name != "*"
    ]
    for node, owner in _candidates(module, code.co_firstlineno, None):
        if getattr(node, "name", "<lambda>") == code.co_name:
            for imports in (imported, []):
                compiled = _compile(node, owner, code, imports)
                if compiled is not None and _same_code(compiled, code):
                    return without_match(_mangled(node, owner))
    return None


def _compile(
    node: FunctionNode, owner: str | None, like: CodeType, imports: list[str]
) -> CodeType | None:
    """Compile the node alone, in surroundings that give its names the meaning that they had."""
    free = [name for name in like.co_freevars if name != "__class__"]
    lines = [f"import {name}" for name in imports]
    lines += [f"class {owner}:" if owner else "if True:", f" def outer({', '.join(free)}): pass"]
    module = ast.parse("\n".join(lines))
    bare = copy.copy(node)
    bare.args = copy.copy(node.args)
    bare.args.defaults, bare.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    body: list[ast.stmt] = []
    if isinstance(bare, ast.FunctionDef):
        bare.decorator_list = []
        body = [bare] if bare.name in free else [ast.Global([bare.name]), bare]
    else:
        body = [ast.Return(bare)]
    for statement in body:
        ast.copy_location(statement, node)
    module.body[-1].body[0].body = body  # type: ignore[attr-defined]
    flags = like.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings(action="ignore"):
            code: CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    except SyntaxError:
        return None
    while not (
        code.co_name == like.co_name
        and code.co_firstlineno == node.lineno
        and code.co_qualname != "outer"
    ):
        inner = nested_code(code)
        if not inner:
            return None
        code = inner[-1]
    return code


def nested_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _essence(value: Any) -> Any:
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        counts = value.co_argcount, value.co_kwonlyargcount, value.co_posonlyargcount
        return value.co_code, names, counts, [_essence(c) for c in value.co_consts]
    return value if isinstance(value, frozenset) else repr(value)


def _words(code: CodeType) -> set[str]:
    constants = (repr(c) for c in code.co_consts if isinstance(c, int | float | complex))
    found = {*code.co_names, *code.co_varnames, *constants}
    return found.union(*map(_words, nested_code(code)))


def _same_code(compiled: CodeType, running: CodeType) -> bool:
    if _essence(compiled) == _essence(running):
        return True
    # pytest rewrites assertions as it imports a test, so there only the words can be compared.
    rewritten = any(word.startswith("@py") for word in _words(running))
    return rewritten and {word for word in _words(compiled) if word[0] != "-"} <= _words(running)


def _mangled(node: FunctionNode, owner: str | None) -> FunctionNode:
    """In a class, `self.__x` means `self._Class__x`."""

    def private(child: ast.AST) -> Iterator[tuple[str, str]]:
        for field in ("attr", "id", "arg"):
            name = getattr(child, field, None)
            if name and name.startswith("__") and not name.endswith("__"):
                yield field, name

    if not (owner or "").strip("_") or not any(any(private(child)) for child in ast.walk(node)):
        return node
    node = copy.deepcopy(node)
    for child in ast.walk(node):
        for field, name in private(child):
            setattr(child, field, f"_{(owner or '').lstrip('_')}{name}")
    return node
