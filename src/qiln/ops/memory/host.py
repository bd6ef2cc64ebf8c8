"""Calls into Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import (
    INDEX,
    Builder,
    DType,
    Evaluator,
    Node,
    Op,
    Operand,
    Size,
    Type,
    Var,
    frozen,
    require,
)

_IN_FORM: dict[str, Callable[[Any], Any]] = {
    "python": lambda value: value.item(),
    "scalar": lambda value: value,
    "array": lambda value: np.array(value, order="C"),
    "object": lambda value: value,
}


@frozen(eq=False)
class Host(Op):
    """Calls a Python function on the operands. The function returns a sequence of values.

    Each value is a result, and is preceded by one result for each of its sizes. `forms` say how the
    function gets each operand, as in `tree.Leaf`. An array is a copy, which Python may keep.

    An `impure` call has state, so it runs exactly once. One that `clobbers` is impure, and may also
    write to any array that a `load` reads.
    """

    name = "host"
    takes_objects = True
    unique = True
    label: str
    function: Callable[..., Any]
    forms: tuple[str, ...] | None = None
    impure: bool = False
    clobbers: bool = False

    # Ops are compared by identity, since the function may not be hashable.
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    @property
    def effects(self) -> ir.Effect:  # type: ignore[override]
        effects = ir.Effect.HOST | ir.Effect.RAISES
        if self.clobbers:
            return effects | ir.Effect.IMPURE | ir.Effect.WRITES
        return effects | ir.Effect.IMPURE if self.impure else effects

    def attributes(self) -> dict[str, Any]:
        # Defaults are left out of the text.
        given = super().attributes().items()
        return {key: value for key, value in given if value is not None and value is not False}

    @staticmethod
    def values(node: Node) -> list[Var]:
        """The results that stand for the function's values, without their sizes."""
        sizes = {size.atom for result in node.results for size in result.shape}
        return [result for result in node.results if result not in sizes]

    def operand_forms(self, node: Node) -> Sequence[str]:
        return list(map(ir.plain_form, node.operands)) if self.forms is None else self.forms

    def verify(self, node: Node) -> None:
        spelled = [part for v in self.values(node) for part in (*(s.atom for s in v.shape), v)]
        require(spelled == list(node.results), "each value follows its sizes")
        forms = self.operand_forms(node)
        require(len(forms) == len(node.operands), "each operand has a form")
        for form, operand in zip(forms, node.operands, strict=True):
            is_number = ir.plain_form(operand) == "scalar"
            fits = form in ir.FORMS if is_number else form == ir.plain_form(operand)
            require(fits, f"the form {form!r} does not fit its operand")

    def conform(self, values: Sequence[Var], given: Any) -> tuple[Any, ...]:
        """What the function gave, with each number and array as an ndarray of its value's dtype."""
        if not isinstance(given, tuple | list) or len(given) != len(values):
            raise TypeError(f"{self.label} must give a tuple or a list of {len(values)} values")
        pairs = zip(values, given, strict=True)
        return tuple(item if ir.is_object(var) else self._array(var, item) for var, item in pairs)

    def _array(self, var: Var, item: Any) -> np.ndarray:
        # As in NumPy, a Python number takes the wanted dtype unless it is of a higher kind.
        is_weak = type(item) in (int, float, complex)
        takes_dtype = is_weak and np.result_type(item, var.dtype) == var.dtype
        array = np.asarray(item, var.dtype if takes_dtype else None)
        if array.ndim != len(var.shape) or not np.can_cast(array.dtype, var.dtype):
            raise TypeError(
                f"{self.label} must give {var.dtype} of rank {len(var.shape)}, "
                f"but gave {array.dtype} of rank {array.ndim}"
            )
        return array.astype(var.dtype)

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        pairs = zip(self.operand_forms(node), values, strict=True)
        given = self.function(*(_IN_FORM[form](value) for form, value in pairs))
        wanted, results = self.values(node), list[Any]()
        for var, item in zip(wanted, self.conform(wanted, given) if wanted else (), strict=True):
            results += [*map(np.int64, item.shape), item] if var.shape else [item]
        return results


def host(
    builder: Builder,
    label: str,
    function: Callable[..., Any],
    operands: Sequence[Operand],
    kinds: Sequence[tuple[DType, int]] = (),
    *,
    forms: Sequence[str] | None = None,
    impure: bool = False,
    clobbers: bool = False,
) -> list[Var]:
    """`kinds` has the dtype and the rank of each value that the function gives."""
    given = None if forms is None else tuple(forms)
    op, results = Host(label, function, given, impure or clobbers, clobbers), list[Var]()
    for dtype, rank in kinds:
        sizes = [Var(INDEX, "size") for _ in range(rank)]
        results += [*sizes, Var(Type(dtype, tuple(map(Size.of, sizes))))]
    node = Node(op, operands, results, location=builder.here())
    builder.add(node)
    for result in node.results:
        for size in result.shape:
            builder.facts.assume_extent(size)
    return Host.values(node)
