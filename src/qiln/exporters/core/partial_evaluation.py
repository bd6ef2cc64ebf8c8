"""Partial evaluation: computes what is known at export, and leaves the rest to the machine.

A value is NumPy's own, or a `Late` scalar that only the machine that runs the text will know, or an
object array of both kinds of scalar. Every shape is known. A format subclasses `Partial` to say
what a late scalar is, and how to compute with one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from qiln import ir, ops
from qiln.analysis import by_age
from qiln.ir import INT64, Atom, CompileError, Const, DType, Node, Operand, Size, Var

MAX_UNROLLED = 100_000
"""How many iterations of loops, and cases of late values, an export may write out one by one."""

Action = Callable[..., list[Any]]


class Late:
    """A scalar that depends on an outcome, or on the iteration of a loop that is kept."""

    def __int__(self) -> int:
        raise Inexpressible("the size of an array depends on a measurement")


class Inexpressible(CompileError):
    """The format cannot say this of a late value. Unrolling a loop may make the value known."""


class Raised(Exception):
    """The program raises its `error` if it gets here."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def summary(error: BaseException) -> str:
    """The error's first line, without the path of the user's file."""
    return f"{type(error).__name__}: {error}".splitlines()[0]


def is_late(value: Any) -> bool:
    return isinstance(value, Late) or value.dtype == object


def scalars(value: Any) -> list[Any]:
    return list(value.flat) if isinstance(value, np.ndarray) else [value]


def boxed(parts: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """An object array, whose known scalars keep their dtypes."""
    return np.fromiter(parts, object, len(parts)).reshape(shape) if shape else parts[0]


def assembled(parts: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """The value with these scalars: an ordinary array if all are known."""
    if not shape or any(isinstance(part, Late) for part in parts):
        return boxed(parts, shape)
    return np.array(parts).reshape(shape)


def flattened(values: Sequence[Any]) -> list[Any]:
    return [part for value in values for part in scalars(value)]


def refilled(values: Sequence[Any], parts: Sequence[Any]) -> list[Any]:
    """Values of the same shapes, with other scalars. This undoes `flattened`."""
    rest = iter(parts)
    return [
        assembled([next(rest) for _ in own], np.shape(value)) if (own := scalars(value)) else value
        for value in values
    ]


def same(left: Any, right: Any) -> bool:
    """Whether two scalars are surely equal, bit for bit."""
    if isinstance(left, Late) or isinstance(right, Late):
        return left is right or (type(left) is type(right) and bool(left == right))
    return bool(left.tobytes() == right.tobytes())


def require_shapes(*paths: Sequence[Any]) -> None:
    if len({tuple(map(np.shape, values)) for values in paths}) > 1:
        raise Inexpressible("the size of an array depends on a measurement")


def merged(paths: Sequence[Sequence[Any]], join: Callable[..., Any]) -> list[Any]:
    """The values at a join of control flow. `join` gets the scalars that differ between paths."""
    require_shapes(*paths)

    def scalar(first: Any, *others: Any) -> Any:
        return first if all(same(first, other) for other in others) else join(first, *others)

    return [
        values[0]
        if all(value is values[0] for value in values)
        else refilled(values[:1], list(map(scalar, *map(scalars, values))))[0]
        for values in zip(*paths, strict=True)
    ]


class Partial(ir.Evaluation):
    """Runs the nodes that have no regions and no quantum effect."""

    format: ClassVar[str]
    location = ir.NOWHERE
    unrolled = 0

    def scalar(self, op: ops.Elementwise, dtype: DType, operands: Sequence[Any]) -> Any:
        """An op on scalars, of which some are late."""
        raise NotImplementedError

    def other(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        """A node with late inputs that does more than move or combine elements."""
        raise NotImplementedError

    @contextmanager
    def setting(self, **changes: Any) -> Iterator[None]:
        """Change some attributes for the length of a `with` block."""
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)

    def spend(self, count: int) -> None:
        """Count iterations or cases that are written out against `MAX_UNROLLED`."""
        self.require_budget(count)
        self.unrolled += count

    def require_budget(self, count: int) -> None:
        if self.unrolled + count > MAX_UNROLLED:
            raise CompileError(
                f"{self.format} cannot keep this as it is, and writing it out takes more than the "
                f"limit of {MAX_UNROLLED:,} iterations and cases. Use fewer iterations, or let "
                "less depend on a loop's counter or on many outcomes at once",
                self.location,
            )

    def read(self, operands: Sequence[Operand]) -> list[Any]:
        return [o.value if isinstance(o, Const) else self.values[o] for o in operands]

    def late_inputs(self, node: Node) -> list[Var]:
        """In a fixed order, since OpenQASM nests its `if`s in the order of these."""
        return by_age(var for var in node.uses if is_late(self.values[var]))

    def evaluated(self, node: Node) -> list[Any]:
        """The results by NumPy's rule, when every input is known."""
        try:
            results = node.op.evaluate(self, node, *self.read(node.operands))
        except Exception as error:
            # The program's own error matters only if the machine gets to this node.
            if ir.Effect.RAISES in node.effects and not isinstance(error, Inexpressible):
                raise Raised(error) from None
            raise
        pairs = zip(node.results, results, strict=True)
        return [value if var.shape else var.dtype.type(value[()]) for var, value in pairs]

    def apply(self, op: ops.Elementwise, dtype: DType, *operands: Any) -> Any:
        if isinstance(op, ops.Copy):
            return operands[0]
        if isinstance(op, ops.Select) and not is_late(operands[0]):
            return operands[1 if operands[0] else 2]
        if any(map(is_late, operands)):
            return self.scalar(op, dtype, operands)
        return dtype.type(op.apply(dtype, *operands)[()])

    def ufunc(self, name: str, dtype: DType, *operands: Any) -> Any:
        """A ufunc of scalars of this dtype, to which any Python numbers are converted."""
        typed = [each if isinstance(each, Late) else dtype.type(each) for each in operands]
        return self.apply(ops.Ufunc(name), ops.UFUNCS[name].result_dtype(dtype), *typed)

    def number(self, size: Size, axes: Mapping[Atom, Any] | None = None) -> Any:
        """A size that may be late, at a position along the axes that it mentions."""

        def factor(atom: Atom) -> Any:
            if isinstance(atom, ir.Clamp):
                return self.ufunc("maximum", INT64, self.number(atom.parts[0], axes), 0)
            if isinstance(atom, ir.Quotient):
                parts = (self.number(part, axes) for part in atom.parts)
                return self.ufunc("floor_divide", INT64, *parts)
            return self.values[atom] if isinstance(atom, Var) else (axes or {})[atom]

        terms = []
        for monomial, coefficient in size.terms:
            factors = list(map(factor, monomial))
            if coefficient != 1:
                factors.append(np.int64(coefficient))
            terms.append(self.folded("multiply", INT64, factors))
        return self.folded("add", INT64, terms)

    def folded(self, name: str, dtype: DType, parts: Sequence[Any]) -> Any:
        if not parts:
            return ops.identity(name, dtype).value
        return reduce(lambda total, part: self.ufunc(name, dtype, total, part), parts)

    def computed(self, node: Node, late: Sequence[Var]) -> list[Any]:
        """The results of a node, given which of its inputs are late."""
        op, operands = node.op, self.read(node.operands)
        if isinstance(op, ops.Check) and not is_late(operands[0]) and operands[0]:
            return []
        if isinstance(op, ops.SizeOf) and not node.result.shape:
            return [self.number(node.sizes[0])]
        sizes = [*node.sizes, *(size for v in (*node.operands, *node.results) for size in v.shape)]
        # A late index or size is for the format to handle.
        if any(var in size.leaves for size in sizes for var in late):
            return self.other(node, operands)
        if isinstance(op, ops.Elementwise):
            shape, dtype = self.shape(node.result.shape), node.result.dtype
            count = int(np.prod(shape))
            columns = [scalars(each) if np.shape(each) else [each] * count for each in operands]
            parts = [self.apply(op, dtype, *row) for row in zip(*columns, strict=True)]
            return [assembled(parts, shape) if parts else np.zeros(shape, dtype)]
        if isinstance(op, ops.Reduce):
            shape, dtype = self.shape(node.result.shape), node.result.dtype
            rows = np.moveaxis(operands[0], op.axes, range(-len(op.axes), 0))
            parts = [self.folded(op.function, dtype, scalars(rows[k])) for k in np.ndindex(shape)]
            return [assembled(parts, shape)]
        if isinstance(op, ops.View | ops.Update | ops.Reshape | ops.Concatenate):
            operands = [v if is_late(v) else boxed(scalars(v), v.shape) for v in operands]
        elif not isinstance(op, ops.Gather) or any(map(is_late, operands[1:])):
            return self.other(node, operands)
        # These ops only move elements, so their NumPy rules work on object arrays.
        (result,) = op.evaluate(self, node, *operands)
        parts, shape = scalars(result), np.shape(result)
        return [assembled(parts, shape) if parts else np.zeros(shape, node.result.dtype)]
