"""What the lower folders can ask Python to do at run time.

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
        """Goes through each call under a derivative, which then sees what may depend on what."""
        self.functions: dict[Any, tuple[Var, Scope]] = {}
        """The nested functions that have been made real, and where."""
        self.count = 0
        """How many calls into Python have been emitted."""
        self.globals: dict[str, dict[str, Any]] = {}
        """By file name."""
        self.unannounced: dict[str, Location] = {}
        self.calls_back = False
        """Whether the program needs Python at run time."""

    def call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str = ""
    ) -> Any:
        raise NotImplementedError

    def call_method(
        self, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        raise NotImplementedError

    def access(self, label: str, function: Any, values: Sequence[Any], result: Any = object) -> Any:
        raise NotImplementedError

    def operate(
        self,
        label: str,
        function: Any,
        values: Sequence[Any],
        result: Any = object,
        copies: bool = False,
    ) -> Any:
        raise NotImplementedError

    def literal(self, value: Any) -> Any:
        raise NotImplementedError

    def box(self, value: Any) -> Var:
        raise NotImplementedError

    def share(self, value: Any, callee: str) -> Any:
        raise NotImplementedError

    def make_function(self, function: Any) -> Var:
        raise NotImplementedError

    def may_reach(self, value: Any) -> None:
        raise NotImplementedError

    def may_write_arrays(self) -> bool:
        raise NotImplementedError
