"""The interface through which the lower folders have Python do something at run time.

`PythonCalls` in `trace/python` implements it. That needs the interpreter, to hand functions over,
so the folders below the interpreter know it only as `trace[Python]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qiln.ir import Location, Var
from qiln.trace.core import Scope, current
from qiln.trace.values.journal import Variable


class Python:
    def __init__(self) -> None:
        self.trace = current()
        self.token = Variable("token", 0.0)
        """A float that passes through each call into Python under a derivative.

        Python may keep its arguments, so this makes every later result depend on them.
        """
        self.functions: dict[Any, tuple[Var, Scope]] = {}
        """The nested functions that have been made into real ones, each with its scope."""
        self.count = 0
        """How many calls into Python have been emitted."""
        self.globals: dict[str, dict[str, Any]] = {}
        """The globals of the user's modules, by file name."""
        self.unannounced: dict[str, Location] = {}
        """Small uses of Python. The first is named in a warning if nothing else is."""
        self.calls_back = False
        """Whether the program needs Python at run time."""

    def mention(self, label: str) -> None:
        """Notes a small use of Python at the current line."""
        self.unannounced.setdefault(label, self.trace.location)

    def call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str = ""
    ) -> Any:
        """Calls any function. A warning names it, with the reason."""
        raise NotImplementedError

    def call_method(
        self, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        raise NotImplementedError

    def access(self, label: str, function: Any, values: Sequence[Any], result: Any = object) -> Any:
        """Calls a function of qiln's that only reads or writes, and runs no code of the user's.

        `result` is the type that it gives, or None for no result.
        """
        raise NotImplementedError

    def operate(
        self,
        label: str,
        function: Any,
        values: Sequence[Any],
        result: Any = object,
        copies: bool = False,
    ) -> Any:
        """Applies an operator or the like to objects, which may run any code.

        `result` may also be a list of types. With `copies`, arrays and lists are only read.
        """
        raise NotImplementedError

    def box(self, value: Any) -> Var:
        """The value as one of Python's objects."""
        raise NotImplementedError

    def share(self, value: Any, callee: str) -> Any:
        """Turns what an expression has just made into a real object, since Python will need it."""
        raise NotImplementedError

    def make_function(self, function: Any) -> Var:
        """A real function for a nested one."""
        raise NotImplementedError

    def may_reach(self, value: Any) -> None:
        """Notes that Python's code can get at this object from now on."""
        raise NotImplementedError

    def may_write_arrays(self) -> bool:
        raise NotImplementedError
