"""The tokenizer, which works on one line at a time, and errors that point at a token."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

from qiln.ir import CompileError

T = TypeVar("T")

MAX_DEPTH = 100
"""How deeply regions may nest, and the brackets in one line."""
# The quantifiers are possessive (`++`, `*+`), so that no input makes matching backtrack for long.
_FLOAT = r"(?:(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?\d++)?|nan|inf)"
_TOKEN = re.compile(
    rf"""\s*+(?:(?P<end>//.*|$)
    |(?P<string>[fb]?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"))
    |(?P<number>{_FLOAT}j?(?!\w))
    |(?P<value>%\w+(?:\.\d+)?)
    |(?P<word>[^\W\d]\w*)
    |(?P<sign>.))""",
    re.VERBOSE | re.DOTALL,
)
_SHOWN = 60
"""How many characters an error shows on each side of its position."""


class ParseError(CompileError):
    """The text is not a valid program. `line` and `column` count from 1."""

    __module__ = "qiln"

    def __init__(self, message: str, line: int = 1, column: int = 1) -> None:
        super().__init__(message)
        self.line, self.column = line, column


class Line:
    """A cursor over one line. `token` is the next token, or empty at the end of the line."""

    def __init__(self, text: str, number: int) -> None:
        self.text, self.number, self.depth = text, number, 0
        self.token = self.kind = ""
        self.start = self.stop = 0
        self.take()
        self.indent = self.start

    def take(self) -> str:
        """Advance by one token, and return the one that was passed."""
        taken, found = self.token, _TOKEN.match(self.text, self.stop)
        assert found and found.lastgroup
        self.kind, (self.start, self.stop) = found.lastgroup, found.span(found.lastgroup)
        self.token = "" if self.kind == "end" else found[self.kind]
        return taken

    def fail(self, cause: str, start: int | None = None) -> NoReturn:
        start = self.start if start is None else start
        left = max(start - _SHOWN, 0)
        shown = "".join(c if c.isprintable() else " " for c in self.text[left : start + _SHOWN])
        message = f"line {self.number}, column {start + 1}: {cause}"
        message += f"\n  {shown.rstrip()}\n  {'^':>{start - left + 1}}"
        raise ParseError(message, self.number, start + 1) from None

    def unexpected(self, wanted: str) -> NoReturn:
        found = repr(self.token[:_SHOWN]) if self.token else "the end of the line"
        self.fail(f"expected {wanted}, but found {found}")

    def accept(self, token: str) -> bool:
        return self.token == token and bool(self.take())

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.unexpected(repr(token))

    def of_kind(self, kind: str, wanted: str) -> str:
        return self.take() if self.kind == kind else self.unexpected(wanted)

    def integer(self) -> int:
        if not self.token.isdecimal() or len(self.token) > 400:
            self.unexpected("a whole number")
        return int(self.take())

    def finish(self) -> None:
        if self.token:
            self.unexpected("the end of the line")

    def until(self, closing: str, item: Callable[[], T]) -> list[T]:
        """Read items with commas between them, and then the closing bracket."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            self.fail(f"brackets nest more than {MAX_DEPTH} deep")
        items = []
        while not self.accept(closing):
            items.append(item())
            if self.token != closing and not self.accept(","):
                self.unexpected(f"',' or {closing!r}")
        self.depth -= 1
        return items

    def several(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items
