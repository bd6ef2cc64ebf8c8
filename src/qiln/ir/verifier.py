"""Checks that a program is well formed: scopes, single definitions, and each op's own rule."""

from __future__ import annotations

from collections.abc import Iterable

from qiln.ir.errors import VerifyError
from qiln.ir.nodes import Program, Region, require
from qiln.ir.printer import print_node
from qiln.ir.sizes import Axis, Size
from qiln.ir.values import DTYPE_NAMES, INDEX, Operand, Var


def verify(program: Program) -> None:
    """Raise `VerifyError`, naming the node, if the program breaks a rule of the IR."""
    body = program.body
    bound = {size.atom for param in body.params for size in param.shape}
    require(bound.issuperset(program.sizes), "every size of a program is some parameter's axis")
    verifier = _Verifier()
    verifier.define(program.sizes)
    verifier.region(body)
    require(len(program.written) <= len(body.results), "every written parameter has a final value")
    finals = body.results[len(body.results) - len(program.written) :]
    for position, final in zip(program.written, finals, strict=True):
        require(final.type == body.params[position].type, "a written parameter keeps its type")


class _Verifier:
    def __init__(self) -> None:
        self.visible: set[Var] = set()
        self.defined: set[Var] = set()

    def use(self, operands: Iterable[Operand]) -> None:
        for operand in operands:
            if isinstance(operand, Var):
                require(operand in self.visible, f"{operand} is used outside its scope")

    def use_sizes(self, sizes: Iterable[Size], axes_allowed: bool) -> None:
        for size in sizes:
            for leaf in size.leaves:
                if isinstance(leaf, Var):
                    self.use([leaf])
                    require(leaf.type == INDEX, f"{leaf} is in a size, but is no i64 scalar")
                else:
                    require(axes_allowed and isinstance(leaf, Axis), "a type mentions an axis")

    def define(self, variables: Iterable[Var]) -> None:
        for var in variables:
            require(var not in self.defined, f"{var} is defined twice")
            require(var.dtype in DTYPE_NAMES, f"{var.dtype} is not a dtype of the IR")
            self.use_sizes(var.shape, axes_allowed=False)
            self.defined.add(var)
            self.visible.add(var)

    def region(self, region: Region) -> None:
        self.define(region.params)
        for node in region.nodes:
            for inner in node.regions:
                self.region(inner)
            try:
                self.use(node.operands)
                self.use_sizes(node.sizes, axes_allowed=True)
                self.define(node.results)
                node.op.verify(node)
            except (VerifyError, ValueError, IndexError) as error:
                # The last two come from a rule that unpacks the wrong number of operands.
                raise VerifyError(f"{error}, in:\n  {print_node(node)}\n{node.location}") from None
        self.use(region.results)
        self.visible.difference_update(region.params, *(node.results for node in region.nodes))
