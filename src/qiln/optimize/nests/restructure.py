"""Gives each nest without effects the form that suits the memory, whichever way it was written.

A nest is read as statements (`analysis/nests/`), and gets the first of these that applies: matrix
products (`contractions.py`), one kernel, or the order of least stride with tiles (`tiling.py`). No
dependence is reversed, so every element gets the same value, except that the terms of a sum may be
added in another order. The nest as it was stays for small sizes:

    for [%m] %a                                 branch %is_large
      (%j: i64, %0: f64[%n, %m]) {                {
        for [%n - 1] %0                             for<blocks=True> [%strips] %a
          (%i: i64, %1: f64[%n, %m]) {     ->         for [%n - 1]
            %2: f64 = view %1[%i, %j]                   kernel<outputs=('into',)> [%width, ...]
            ...                                   }
            update %1[%i + 1, %j], %3             { the nest }
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from qiln import ops
from qiln.analysis.nests import Nest, read_nest
from qiln.ir import Builder, Location, Node, Program, Region, Var
from qiln.optimize.core import eliminate_dead_code
from qiln.optimize.nests.candidates import is_nest
from qiln.optimize.nests.contractions import raise_products
from qiln.optimize.nests.strides import Layouts
from qiln.optimize.nests.tiling import in_best_order, in_tiles
from qiln.optimize.nests.versions import Version
from qiln.optimize.nests.writer import Writer


def restructure(program: Program) -> Program:
    walk = _Walk(program)
    body = walk.region(program.body)
    if not walk.remarks:
        return program
    return eliminate_dead_code(
        replace(program, body=body, remarks=(*program.remarks, *walk.remarks))
    )


class _Walk:
    def __init__(self, program: Program) -> None:
        self.layouts = Layouts(program)
        self.around: list[Node] = []
        self.remarks: list[tuple[Location, str]] = []

    def region(self, region: Region) -> Region:
        nodes = [new for node in region.nodes for new in self.node(node)]
        return Region(region.params, nodes, region.results)

    def node(self, node: Node) -> list[Node]:
        self.layouts.note(node)
        if not isinstance(node.op, ops.ControlFlow) or getattr(node.op, "cold", False):
            return [node]
        nest = read_nest(node, self.around) if is_nest(node) else None
        if nest and (version := self.best_version(node, nest)):
            self.remarks += version.remarks
            new = self.versioned(node, nest, version)
        else:
            self.around.append(node)
            new = [node.replace(regions=list(map(self.region, node.regions)))]
            self.around.pop()
        self.layouts.note(node)
        return new

    def best_version(self, node: Node, nest: Nest) -> Version | None:
        version = raise_products(nest.root)
        if version is None and self.layouts.are_known(node):
            version = in_tiles(nest) or in_best_order(nest)
        is_possible = version and all(test.outcome is not False for test in version.tests)
        return version if is_possible else None

    def versioned(self, node: Node, nest: Nest, version: Version) -> list[Node]:
        builder = Builder(node.location)
        tests = [test.emit(builder) for test in dict.fromkeys(version.tests)]
        holds = reduce(partial(ops.ufunc, builder, "bitwise_and"), tests)
        with builder.inside() as block:
            for step in version.setup.block.nodes:
                builder.keep(step.replace(location=node.location))
            writer = Writer(builder, nest, version.long, version.ranges, version.strips)
            fast = block.region((), writer.write(version.items))
        small = node.replace(results=[Var(result.type) for result in node.results])
        arms = fast, Region((), [small], small.results)
        return [
            *builder.block.nodes,
            Node(ops.Branch(), [holds], node.results, (), arms, node.location),
        ]
