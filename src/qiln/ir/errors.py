"""Source locations, and the errors that carry them."""

from __future__ import annotations

import linecache
import os
import sys
import warnings
from collections.abc import Hashable, Sequence
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

from qiln.ir.frozen_classes import frozen

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_own_frame(frame: FrameType) -> bool:
    """Whether it runs qiln's code."""
    return frame.f_code.co_filename.startswith(_PACKAGE)


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        where = f'  File "{self.file}", line {self.line}, in {self.function}'
        return f"{where}\n    {text}" if text else where

    def traceback(self) -> TracebackType | None:
        """A one-frame traceback that points here, so that debuggers and notebooks show the line."""
        # A traceback needs a real frame, so raise in code that claims to be at this location.
        code = on_one_line(compile("1 / 0", self.file, "eval"))
        code = code.replace(co_name=self.function, co_firstlineno=self.line)
        try:
            eval(code, {})
        except ZeroDivisionError as error:
            return error.__traceback__ and error.__traceback__.tb_next
        return None


def on_one_line(code: CodeType) -> CodeType:
    """The code with each instruction on its first line, with no columns.

    The table must be no longer than the code, or CPython 3.11 overruns a buffer under a profiler.
    """
    # One entry for each instruction: its kind, 13 for "no columns", and a line step of 0.
    return code.replace(co_linetable=bytes([0x80 | 13 << 3, 0]) * (len(code.co_code) // 2))


NOWHERE = Location("<unknown>", 0, "<unknown>")


class CompileError(Exception):
    """The function cannot be compiled. The message says where, and what to write instead."""

    __module__ = "qiln"

    fallback_sites: tuple[Hashable, ...] | None = None
    """The code that Python could run instead, innermost first. None until the tracer sets it."""
    causes: tuple[str, ...] = ()
    """The sentences that `add_cause` has put in the message."""

    def __init__(
        self, message: str, location: Location | None = None, *, needs_value: bool = False
    ) -> None:
        """`needs_value` means that Python asked for a value that is known only at run time."""
        super().__init__(message)
        self.location, self.needs_value = location, needs_value

    def add_cause(self, sentence: str) -> None:
        if sentence not in self.causes:
            self.causes += (sentence,)
            self.args = (f"{self.args[0]}. {sentence}",)

    @property
    def summary(self) -> str:
        """The message without its advice, which is about how to get the function compiled."""
        return ". ".join([self.args[0].partition(". ")[0], *self.causes])

    def __str__(self) -> str:
        return f"{self.args[0]}\n{self.location}" if self.location else str(self.args[0])


class PerformanceWarning(UserWarning):
    """The function gives the right result, but more slowly than it could."""

    __module__ = "qiln"


def warn_caller(message: str) -> None:
    """Give a `PerformanceWarning` that names the line which has called qiln."""
    frame, level = sys._getframe(), 1
    while is_own_frame(frame) and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PerformanceWarning, stacklevel=level)


class VerifyError(Exception):
    """A program breaks a rule of the IR, in this node if there is one."""

    def __init__(self, rule: str, node: Any = None, where: str = "") -> None:
        super().__init__(rule + where)
        self.rule, self.node = rule, node


class OutOfScopeError(VerifyError):
    """A variable is used outside the scope of its definition."""


@frozen
class Failure:
    """An exception to raise at run time.

    `template` is a `str.format` string over the failing node's values. An exception that the user's
    own code made is kept as `prototype`, and its message is left as the user wrote it.
    """

    kind: type[BaseException]
    template: str | None
    prototype: BaseException | None = None
    if_one: str = ""
    """Added to the message if one of the values is 1."""

    def exception(self, values: Sequence[Any], location: Location) -> BaseException:
        message = None if self.template is None else self.template.format(*values)
        if self.prototype is None:
            error = self.kind(f"{message}{self.if_one if 1 in values else ''}\n{location}")
        else:
            # Copy the prototype without running the user's `__init__` a second time.
            error = self.kind.__new__(self.kind, *self.prototype.args)
            vars(error).update(vars(self.prototype))
            error.args = self.prototype.args if message is None else (message,)
        return error.with_traceback(location.traceback())
