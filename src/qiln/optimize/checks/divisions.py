"""Makes integer divisions in loops cheaper where the ranges of their operands are known.

A remainder that wraps an index around by at most one length needs no division. With `0 <= %i < %n`:

    %0: i64 = size [%i + 1]                   %1: bool = less %0, %n
    %1: i64 = remainder %0, %n        ->      %2: i64 = subtract %0, %n
                                              %3: i64 = select %1, %0, %2

Where neither operand is negative, an unsigned division gives Python's result with no correction.
No result changes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from qiln import ops
from qiln.analysis.bounds import Bounds
from qiln.ir import INT64, UINT64, Builder, Const, Node, Operand, Program
from qiln.optimize.core import Rewriter

_Form = Callable[[Builder, str, Operand, Operand], Operand]


def with_cheaper_divisions(program: Program, divisions: Collection[Node]) -> Program:
    bounds = Bounds(program, divisions)
    forms = {node: form for node in divisions if (form := _form(bounds, node))}
    return _Divisions(forms).program(program) if forms else program


def _form(bounds: Bounds, node: Node) -> _Form | None:
    proves, (a, b) = bounds.before[node].proves, map(bounds.formula, node.operands)
    if node.op.name == "remainder":
        if proves(a, b * 2 - 1 - a):
            return _past_the_end
        if proves(a + b, b - 1 - a):
            return _before_the_start
    return _unsigned if proves(a, b - 1) else None


def _past_the_end(builder: Builder, _: str, a: Operand, b: Operand) -> Operand:
    is_inside = ops.ufunc(builder, "less", a, b)
    return ops.select(builder, is_inside, a, ops.ufunc(builder, "subtract", a, b))


def _before_the_start(builder: Builder, _: str, a: Operand, b: Operand) -> Operand:
    is_negative = ops.ufunc(builder, "less", a, Const(0, INT64))
    return ops.select(builder, is_negative, ops.ufunc(builder, "add", a, b), a)


def _unsigned(builder: Builder, function: str, *operands: Operand) -> Operand:
    unsigned = (ops.convert(builder, operand, UINT64) for operand in operands)
    return ops.convert(builder, ops.ufunc(builder, function, *unsigned), INT64)


class _Divisions(Rewriter):
    def __init__(self, forms: dict[Node, _Form]) -> None:
        super().__init__()
        self.forms = forms

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        if (form := self.forms.get(self.originals[-1])) is None:
            return None
        what = "needs no correction of signs" if form is _unsigned else "becomes a comparison"
        self.remarks.append((node.location, f"an integer division {what}"))
        return [form(self.builder, node.op.name, *node.operands)]
