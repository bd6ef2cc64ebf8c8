"""A function's source, cut out so that it can travel to where its file is not.

Bytecode differs between versions of Python and text does not, so the other process compiles it.
"""

from __future__ import annotations
import __future__

import ast
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from qiln.trace.syntax import source


class Excerpt(NamedTuple):
    """`text` starts on `line` of `file`. The rest is what gives its names their meaning.

    `owner` is the class around the function, `free` has the variables of its closure, and `imports`
    has the names in it that its module imports.
    """

    file: str
    line: int
    text: str
    qualname: str
    owner: str | None
    free: tuple[str, ...]
    imports: tuple[str, ...]
    lazy_annotations: bool


def excerpt_of(code: CodeType) -> Excerpt | None:
    """None if the code's source cannot be found."""
    found = source.find(code)
    return None if found is None else _cut(found, code, code.co_filename, code.co_qualname)


@lru_cache(maxsize=1024)
def _cut(found: source.Found, code: CodeType, file: str, qualname: str) -> Excerpt:
    """`file` and `qualname` are part of the cache's key, since equality of code ignores them."""
    node, line = found.written, source.first_line(found.written)
    # Not `splitlines`, which also breaks at characters that Python's own lines may hold.
    rows = found.text.split("\n")[line - found.line : (node.end_lineno or line) - found.line + 1]
    if isinstance(node, ast.Lambda):
        # Cut away the rest of its lines but keep its column. The offsets count bytes.
        rows[-1] = rows[-1].encode()[: node.end_col_offset].decode()
        rows[0] = " " * node.col_offset + rows[0].encode()[node.col_offset :].decode()
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return Excerpt(
        file,
        line,
        "\n".join(rows),
        qualname,
        found.owner,
        code.co_freevars,
        tuple(sorted(names.intersection(found.imports))),
        bool(code.co_flags & __future__.annotations.compiler_flag),
    )


@lru_cache(maxsize=1024)
def code_of(excerpt: Excerpt) -> CodeType:
    """Compile an excerpt, and register its text so that the tracer finds the source."""
    file, line, text, qualname, owner, free, imports, lazy_annotations = excerpt
    node: source.FunctionNode
    if text.lstrip().startswith("lambda"):
        node = ast.parse(f"(\n{text}\n)").body[0].value  # type: ignore[attr-defined]
    else:
        # An indented definition keeps its columns inside an `if`.
        head = "if True:" if text[0].isspace() else ""
        top = ast.parse(f"{head}\n{text}\n").body[0]
        node = top.body[0] if head else top  # type: ignore[attr-defined,assignment]
    ast.increment_lineno(node, line - 2)
    flags = __future__.annotations.compiler_flag if lazy_annotations else 0
    code = source.compile_alone(node, owner, file, free, imports, flags)
    if code is None or code.co_freevars != free:
        raise SyntaxError(f"{qualname} does not mean the same to this version of Python")
    module = ast.Module([node], [])  # type: ignore[list-item]
    source.arrived.setdefault(excerpt, source.Text(text, line, module, owner, imports))
    return code.replace(co_qualname=qualname)
