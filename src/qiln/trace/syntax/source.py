"""Finds a function's syntax tree, and makes sure that it is the code that Python would run."""

from __future__ import annotations
import __future__

import ast
import copy
import linecache
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from qiln.trace.syntax.desugar import simplified

FunctionNode = ast.FunctionDef | ast.Lambda


class Text(NamedTuple):
    """Source that starts on `line` of its file, inside the class `owner` if there is one."""

    text: str
    line: int
    module: ast.Module
    owner: str | None
    imports: tuple[str, ...]


class Found(NamedTuple):
    """A function's tree, both simplified for tracing and as it is `written`, and its source text.

    `owner` is the innermost class around it, and `imports` are the names that its module imports.
    """

    node: FunctionNode
    written: FunctionNode
    text: str
    line: int
    owner: str | None
    imports: tuple[str, ...]


arrived: dict[Any, Text] = {}
"""The source texts that came in pickles. They match by code, since file names are lost."""


def find(code: CodeType, names: dict[str, Any] | None = None) -> Found | None:
    """Look in the code's file, and then in the texts that pickles have brought.

    Gives None if there is no source, or if the file has changed since the code was compiled.
    """
    # The cached lines may be out of date, so read the file afresh once.
    for _ in range(2):
        if found := _in_file(code, "".join(linecache.getlines(code.co_filename, names))):
            return found
        linecache.checkcache(code.co_filename)
    for text in list(arrived.values()):
        covers = 0 <= code.co_firstlineno - text.line <= text.text.count("\n")
        if covers and (found := _match(code, text)):
            return found
    return None


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """The statements of one scope, at any depth."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr | ast.FunctionDef | ast.ClassDef):
            yield child
            yield from _statements(child)


def first_line(node: ast.AST) -> int:
    return min(getattr(n, "lineno", 0) for n in (node, *getattr(node, "decorator_list", ())))


def _candidates(
    node: ast.AST, line: int, owner: str | None
) -> Iterator[tuple[FunctionNode, str | None]]:
    """The functions that start on the line, with or without their decorators."""
    for child in ast.iter_child_nodes(node):
        first = first_line(child)
        if first <= line <= (getattr(child, "end_lineno", None) or line):
            if isinstance(child, FunctionNode) and line in (first, child.lineno):
                yield child, owner
            inner = child.name if isinstance(child, ast.ClassDef) else owner
            yield from _candidates(child, line, inner)


@lru_cache(maxsize=16)
def _parse(text: str) -> Text | None:
    text = text.removeprefix("\ufeff")
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
    except (SyntaxError, ValueError):
        return None
    # Python compiles a method call differently if it saw the object's name being imported.
    imported = tuple(
        (alias.asname or alias.name).partition(".")[0]
        for statement in _statements(module)
        if isinstance(statement, ast.Import | ast.ImportFrom)
        for alias in statement.names
        if alias.name != "*"
    )
    return Text(text, 1, module, None, imported)


@lru_cache(maxsize=1024)
def _in_file(code: CodeType, text: str) -> Found | None:
    """A trace knows a function by its nodes, so this cache keeps them after `_parse` drops them."""
    whole = _parse(text)
    return None if whole is None else _match(code, whole)


@lru_cache(maxsize=1024)
def _match(code: CodeType, text: Text) -> Found | None:
    """The function in the text that compiles to this very bytecode, if there is one."""
    flags = code.co_flags & __future__.annotations.compiler_flag
    for node, owner in _candidates(text.module, code.co_firstlineno, text.owner):
        if getattr(node, "name", "<lambda>") == code.co_name:
            # A notebook compiles each statement apart, so its imports may not have been seen.
            for imports in (text.imports, ()):
                compiled = compile_alone(
                    node, owner, code.co_filename, code.co_freevars, imports, flags
                )
                if compiled is not None and _same_code(compiled, code):
                    traced = simplified(_mangled(node, owner))
                    return Found(traced, node, text.text, text.line, owner, imports)
    return None


def compile_alone(
    node: FunctionNode,
    owner: str | None,
    file: str,
    closure: Sequence[str],
    imports: Sequence[str],
    flags: int,
) -> CodeType | None:
    """Compile the node in surroundings that give its names the meaning that they had."""
    free = [name for name in closure if name != "__class__"]
    lines = [f"import {name}" for name in imports]
    # The class gives private names their mangling, and `outer` makes the closure's cells.
    lines += [f"class {owner}:" if owner else "if True:", f" def outer({', '.join(free)}): pass"]
    module = ast.parse("\n".join(lines))
    # Defaults and decorators are evaluated outside the function, and are no part of its code.
    bare = copy.copy(node)
    bare.args = copy.copy(node.args)
    bare.args.defaults, bare.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    body: list[ast.stmt]
    if isinstance(bare, ast.FunctionDef):
        bare.decorator_list = []
        body = [bare] if bare.name in free else [ast.Global([bare.name]), bare]
    else:
        body = [ast.Return(bare)]
    for statement in body:
        ast.copy_location(statement, node)
    module.body[-1].body[0].body = body  # type: ignore[attr-defined]
    try:
        with warnings.catch_warnings(action="ignore"):
            code: CodeType = compile(module, file, "exec", flags, dont_inherit=True)
    except SyntaxError:
        return None
    wanted = getattr(node, "name", "<lambda>"), node.lineno
    while (code.co_name, code.co_firstlineno) != wanted or code.co_qualname == "outer":
        if not (inner := nested_code(code)):
            return None
        code = inner[-1]
    return code


def nested_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def all_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and classes in it, at any depth."""
    yield code
    for inner in nested_code(code):
        yield from all_code(inner)


def _behaviour(value: Any) -> Any:
    """What decides how a code object or a constant behaves, without its lines and its file."""
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        counts = value.co_argcount, value.co_kwonlyargcount, value.co_posonlyargcount
        return value.co_code, names, counts, [_behaviour(c) for c in value.co_consts]
    if isinstance(value, str) and ".<locals>." in value:
        return value.rpartition(".")[2]  # A class's qualified name says where it was compiled.
    return value if isinstance(value, frozenset) else repr(value)


def _words(code: CodeType) -> set[str]:
    """The names and numbers in the code, at any depth."""
    constants = (repr(c) for c in code.co_consts if isinstance(c, int | float | complex))
    found = {*code.co_names, *code.co_varnames, *constants}
    return found.union(*map(_words, nested_code(code)))


def _same_code(compiled: CodeType, running: CodeType) -> bool:
    if _behaviour(compiled) == _behaviour(running):
        return True
    # pytest rewrites assertions as it imports a test, so there only the words can be compared.
    rewritten = any(word.startswith("@py") for word in _words(running))
    return rewritten and {word for word in _words(compiled) if word[0] != "-"} <= _words(running)


def _mangled(node: FunctionNode, owner: str | None) -> FunctionNode:
    """The tree with its private names mangled: in a class, `self.__x` is `self._Class__x`."""

    def private(child: ast.AST) -> Iterator[tuple[str, str]]:
        for field in ("attr", "id", "arg"):
            name = getattr(child, field, None)
            if name and name.startswith("__") and not name.endswith("__"):
                yield field, name

    prefix = (owner or "").lstrip("_")
    if not prefix or not any(any(private(child)) for child in ast.walk(node)):
        return node
    node = copy.deepcopy(node)
    for child in ast.walk(node):
        for field, name in private(child):
            setattr(child, field, f"_{prefix}{name}")
    return node
