"""Source locations, and the errors that carry them."""

from __future__ import annotations

import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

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
    return code.replace(co_linetable=bytes([0x80 | 13 << 3, 0]) * (len(code.co_code) // 2))


NOWHERE = Location("<unknown>", 0, "<unknown>")


class CompileError(Exception):
    """The function cannot be compiled. The message says where, and what to write instead."""

    __module__ = "qiln"

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.location = location

    def __str__(self) -> str:
        return f"{self.args[0]}\n{self.location}" if self.location else str(self.args[0])


class PerformanceWarning(UserWarning):
    """The function gives the right result, but more slowly than it could."""

    __module__ = "qiln"


class VerifyError(Exception):
    """A program breaks a rule of the IR, in this node if there is one."""

    def __init__(self, rule: str, node: Any = None, where: str = "") -> None:
        super().__init__(rule + where)
        self.rule, self.node = rule, node


@dataclass(frozen=True)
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
            error = self.kind.__new__(self.kind, *self.prototype.args)
            vars(error).update(vars(self.prototype))
            error.args = self.prototype.args if message is None else (message,)
        return error.with_traceback(location.traceback())
