"""Checks that a program is well formed: scopes, single definitions, and each op's own rule."""

from __future__ import annotations

from collections.abc import Iterable

from qiln.ir.errors import OutOfScopeError, VerifyError
from qiln.ir.nodes import Op, Region, require
from qiln.ir.printer import Printer
from qiln.ir.program import Program, writes
from qiln.ir.sizes import Axis, Size
from qiln.ir.values import DTYPE_NAMES, INDEX, Operand, Var, is_object

_MISFIT = "its operands, sizes, attributes or results are not those that it needs"


def verify(program: Program) -> None:
    """Raise `VerifyError`, naming the node, if the program breaks a rule of the IR."""
    body = program.body
    bound = {size.atom for param in body.params for size in param.shape}
    require(bound.issuperset(program.sizes), "every size of a program is some parameter's axis")
    verifier = _Verifier()
    verifier.define(program.sizes)
    verifier.region(body)
    require(len(program.written) <= len(body.results), "every written parameter has a final value")
    count = len(body.results) - len(program.written)
    require(len(program.forms) == count, "every result has a form")
    for form, result in zip(program.forms, body.results, strict=False):
        require(form == "array" or not result.shape, "an array is returned as one")
        require((form == "object") == is_object(result), "only an object is returned as one")
    for param, final in writes(program):
        require(final.type == param.type, "a written parameter keeps its type")
        require(not is_object(final), "an object is no written parameter")


class _Verifier:
    def __init__(self) -> None:
        self.visible: set[Var] = set()
        self.around: list[Op] = []
        self.defined: set[Var] = set()

    def use(self, operands: Iterable[Operand]) -> None:
        for operand in operands:
            if isinstance(operand, Var) and operand not in self.visible:
                raise OutOfScopeError(f"{operand} is used outside its scope")

    def use_sizes(self, sizes: Iterable[Size], axes_allowed: bool) -> None:
        for size in sizes:
            for leaf in size.leaves:
                if isinstance(leaf, Var):
                    self.use([leaf])
                    if leaf.type != INDEX:
                        raise VerifyError(f"{leaf} is in a size, but is no i64 scalar")
                else:
                    require(axes_allowed and isinstance(leaf, Axis), "a type mentions an axis")

    def define(self, variables: Iterable[Var]) -> None:
        for var in variables:
            if var in self.defined:
                raise VerifyError(f"{var} is defined twice")
            if is_object(var):
                require(not var.shape, "there are no arrays of objects")
            elif var.dtype not in DTYPE_NAMES:
                # Not `require`, which would format the dtype each time. That is slower than all
                # checks.
                raise VerifyError(f"{var.dtype} is not a dtype of the IR")
            self.use_sizes(var.shape, axes_allowed=False)
            self.defined.add(var)
            self.visible.add(var)

    def region(self, region: Region) -> None:
        self.define(region.params)
        for node in region.nodes:
            # Regions come first, so that they cannot see the node's own results.
            self.around.append(node.op)
            for inner in node.regions:
                self.region(inner)
            self.around.pop()
            try:
                self.use(node.operands)
                self.use_sizes(node.sizes, axes_allowed=True)
                self.define(node.results)
                require(node.op.nested == bool(node.regions), "the number of regions is wrong")
                has_objects = any(map(is_object, (*node.operands, *node.results)))
                require(node.op.takes_objects or not has_objects, "it takes and gives no objects")
                node.op.verify(node)
                require(
                    node.op.belongs(self.around), "it is outside the op that gives it a meaning"
                )
            except (VerifyError, ValueError, LookupError, TypeError, AttributeError) as error:
                # Python's own errors come from a rule that unpacks an operand that is missing.
                rule = str(error) if isinstance(error, VerifyError) else _MISFIT
                where = f", in:\n  {Printer().heading(node)}\n{node.location}"
                kind = type(error) if isinstance(error, VerifyError) else VerifyError
                raise kind(f"{node.op.name}: {rule}", node, where) from None
        self.use(region.results)
        self.visible.difference_update(region.params, *(node.results for node in region.nodes))
