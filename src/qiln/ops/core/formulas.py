"""The notation that derivative rules are written in, such as `t * (1 / y) * -r`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeVar

from qiln.ir import Const, DType, Operand, Shape

F = TypeVar("F", bound="Formula")


def _operator(name: str, reflected: bool = False) -> Callable[[F, Any], F]:
    def apply(self: F, other: Any) -> F:
        return self.apply(name, *((other, self) if reflected else (self, other)))

    return apply


class Formula:
    """An operand whose operators and methods emit ops.

    `ops.Term` completes this. It is built on the array ops, so their rules cannot import it.
    """

    operand: Operand
    dtype: DType
    shape: Shape

    def apply(self, name: str, *values: Any) -> Self:
        """Emit a ufunc of the IR on formulas and Python numbers."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Callable[..., Self]:
        """Every ufunc of the IR, and the other methods of `ops.Term`."""
        raise NotImplementedError

    @property
    def constant(self) -> Any:
        return self.operand.value if isinstance(self.operand, Const) else None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)

    def __neg__(self) -> Self:
        return self.apply("negative", self)

    @property
    def real(self) -> Self:
        return self.apply("real", self) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Self:
        return self.apply("imag", self)
