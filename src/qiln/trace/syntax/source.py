"""Finds a function's syntax tree, and makes sure that it is the code that Python would run."""

from __future__ import annotations
import __future__

import ast
import copy
import linecache
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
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

    def covers(self, line: int) -> bool:
        return 0 <= line - self.line <= self.text.count("\n")


class Found(NamedTuple):
    """A function to trace and as it is `written`, with the text that it is in.

    `owner` is the innermost class around it, and `imports` are those that it was compiled with.
    """

    node: FunctionNode
    written: FunctionNode
    text: str
    line: int
    owner: str | None
    imports: tuple[str, ...]


arrived: dict[Any, Text] = {}
"""The source that has come in pickles. It serves any equal code: cloudpickle drops file names."""


def find_source(function: FunctionType) -> FunctionNode | None:
    """None if there is no source, or if the file has changed since the function was compiled."""
    found = find(function.__code__, function.__globals__)
    return None if found is None else found.node


def find(code: CodeType, names: dict[str, Any] | None = None) -> Found | None:
    for _ in range(2):
        if found := _in_file(code, "".join(linecache.getlines(code.co_filename, names))):
            return found
        linecache.checkcache(code.co_filename)
    texts = (text for text in list(arrived.values()) if text.covers(code.co_firstlineno))
    return next(filter(None, (_match(code, text) for text in texts)), None)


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
    """A function keeps its nodes, by which a trace knows it, when its file's parse is dropped."""
    whole = _parse(text)
    return None if whole is None else _match(code, whole)


@lru_cache(maxsize=1024)
def _match(code: CodeType, text: Text) -> Found | None:
    flags = code.co_flags & __future__.annotations.compiler_flag
    for node, owner in _candidates(text.module, code.co_firstlineno, text.owner):
        if getattr(node, "name", "<lambda>") == code.co_name:
            for imports in (text.imports, ()):
                compiled = compile_alone(
                    node, owner, code.co_filename, code.co_freevars, imports, flags
                )
                if compiled is not None and _same_code(compiled, code):
                    traced = _mangled(node, owner)
                    traced = simplified(traced)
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
    try:
        with warnings.catch_warnings(action="ignore"):
            code: CodeType = compile(module, file, "exec", flags, dont_inherit=True)
    except SyntaxError:
        return None
    while not (
        code.co_name == getattr(node, "name", "<lambda>")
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
    if isinstance(value, str) and ".<locals>." in value:
        return value.rpartition(".")[2]  # A class's qualified name says where it was compiled.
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
