"""What the functions that carry a rule for a transformation have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

from qiln import ir
from qiln.api import core
from qiln.api.core import Function
from qiln.api.pickling import Portable, Saved
from qiln.ir import Block, Operand, signature_of
from qiln.trace.calls import Inlined, Interpreted, adopt, call, held_by
from qiln.trace.control import flow
from qiln.trace.core import Scope, States, active, current

Code = Callable[[], list[Operand]]


class Wrapper(Interpreted, Portable):
    """Calls the function plainly, unless the call may come to be differentiated."""

    __wrapped__: Function
    __name__ = "function"

    def __init__(self, fun: Function) -> None:
        if not callable(fun):
            raise TypeError(f"expected a function, not {type(fun).__name__}")
        functools.update_wrapper(core.born_if_traced(self), fun, updated=())

    def _saved(self) -> Saved:
        return {}, (self.__wrapped__,)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (trace := active.get()) is None:
            return self.__wrapped__(*args, **kwargs)
        function = held_by(self, "__wrapped__")
        if not trace.derivatives.order and not trace.options.standalone:
            return call(function, args, kwargs)
        return self._trace(function, args, kwargs)

    def _trace(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _positional(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """All arguments by position, defaults included, which is how a rule gets them."""
        written = isinstance(function, FunctionType | MethodType | Interpreted | Inlined)
        bound = signature_of(function if written else lambda *args: None).bind(*args, **kwargs)
        bound.apply_defaults()
        if not kwargs.keys().isdisjoint(bound.kwargs):
            raise TypeError(
                f"{self.__name__} has a custom rule, so it takes no keyword-only arguments"
            )
        return list(adopt(bound.args))


def isolated(complaint: str, body: Code) -> tuple[Block, list[Operand] | None]:
    """Trace code into a block of its own. The results are None if it always raises.

    A derivative may skip such code or run it again, so it must not write to anything outside.
    `complaint` starts the message that says so.
    """
    trace, results = current(), []
    scope = Scope(trace.scope, Block(trace.block), selector=ir.TRUE, is_isolated=True)
    finals = flow.run_in(scope, lambda: results.append(body()))
    if finals or any(trace.scope.within(storage.scope) for storage in scope[States]):
        trace.refuse(f"{complaint} write to its arguments or to anything outside it")
    return scope.block, results[0] if results else None
