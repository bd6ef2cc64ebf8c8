"""Opens the kernels in a loop's body into loops, so that lanes can run array code on short rows.

    %d: f64[%m] = kernel<outputs=('new',)> [%m]         %d: f64[%m] = empty
      (%k: i64) {                                       for [%m]
        ...                                       ->      (%k: i64) {
        yield %0                                            ...
      }                                                     update %d[%k], %0
    release %d                                            }

The result is no ordinary IR. An array's name stands for its memory, which each `update` changes, so
inner loops and branches have no arrays among their results. Each `empty` is a *local* array, of
which every lane has its own. An array that changes hands is copied, since all of them are short.
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln import ir, ops
from qiln.analysis.vectors.fitness import require
from qiln.ir import FLOAT64, Builder, Node, Operand, Region, Shape, Size, Type, Var

MAX_EXTENT = 16
"""A kernel with a longer axis does better with vectors of its own."""
ARRAY_OPS = ops.Kernel | ops.Empty | ops.Share | ops.Own | ops.Clone | ops.Release


class Opened:
    """`loop` has the new body, which may run only if none of the `signs` is negative."""

    def __init__(self, loop: Node) -> None:
        self.extents: set[Size] = set()
        """Those of the kernels and the copies."""
        self.kernels: set[Var] = set()
        """The counter of the outermost loop of each."""
        self.counters: set[Var] = set()
        """The counters of all their loops."""
        self.origins: dict[Node, Node] = {}
        self.builder, self.renaming = Builder(loop.location), ir.Renaming()
        self.locals: set[Operand] = set()
        with self.builder.inside() as block:
            yields = self.inline(loop.body)
        self.loop = loop.replace(regions=[block.region(loop.body.params, yields)])
        require(loop.body.uses >= set(ir.variables_in(self.extents)))
        require(all((extent.constant or 0) <= MAX_EXTENT for extent in self.extents))
        self.signs = {MAX_EXTENT - extent for extent in self.extents}

    def inline(self, region: Region) -> list[Operand]:
        for node in region.nodes:
            self.builder.location = node.location
            self.renaming.bind_all(node.results, self.node(node))
        return list(self.renaming.operands(region.results))

    def node(self, node: Node) -> Sequence[Operand]:
        op, operands = node.op, self.renaming.operands(node.operands)
        if isinstance(op, ops.Kernel):
            return self.kernel(self.renaming.node(node), op)
        if isinstance(op, ops.Loop | ops.Branch):
            return self.control_flow(node)
        if isinstance(op, ops.Release | ops.Own):
            return operands[: len(node.results)]
        if isinstance(op, ops.Share | ops.Clone):
            return [self.copy(operands[0])]
        if isinstance(op, ops.Empty):
            return [self.local(node.result)]
        self.builder.block.nodes.append(new := self.renaming.node(node))
        return operands[:1] if isinstance(op, ops.Update) else new.results

    def local(self, like: Operand) -> Var:
        type = like.type.substitute(self.renaming.sizes)
        self.locals.add(array := self.builder.emit(ops.Empty(), [], type))
        return array

    def loops(self, extents: dict[Var, Size], nodes: list[Node], *carries: ops.Carry) -> list[Node]:
        """The nodes in a loop for each position, of which the last moves fastest."""
        self.extents.update(extents.values())
        self.counters.update(extents)
        for depth, (counter, extent) in reversed(list(enumerate(extents.items()))):
            starts = [Var(c.param.type) if depth else c.initial for c in carries]
            body = Region(
                [counter, *(c.param for c in carries)], nodes, [c.yielded for c in carries]
            )
            results = [Var(c.result.type) if depth else c.result for c in carries]
            nodes = [Node(ops.Loop(), starts, results, [extent], [body], self.builder.location)]
            outer = zip(carries, starts, results, strict=True) if depth else ()
            carries = tuple(
                c._replace(param=s, yielded=r) for c, s, r in outer if isinstance(s, Var)
            )
        return nodes

    def step(self, op: ir.Op, operands: Sequence[Operand], type: Type, index: Shape = ()) -> Node:
        return Node(op, operands, [Var(type)], index, (), self.builder.location)

    def copy(self, source: Operand, target: Operand | None = None) -> Operand:
        target = target or self.local(source)
        # An array that changes its shape would not fit in the memory that it had.
        require(target in self.locals and target.shape == source.shape)
        position = {Var(ir.INDEX): size for size in source.shape}
        index = tuple(map(Size.of, position))
        load = self.step(ops.View(), [source], Type(source.dtype), index)
        store = self.step(ops.Update(), [target, load.result], target.type, index)
        self.builder.block.nodes += self.loops(position, [load, store])
        return target

    def kernel(self, node: Node, op: ops.Kernel) -> list[Operand]:
        domain = dict(zip(node.body.params, op.domain(node), strict=True))
        reduced = {p: n for k, (p, n) in enumerate(domain.items()) if k in op.axes}
        kept = {p: n for p, n in domain.items() if p not in reduced}
        position = tuple(map(Size.of, domain))
        nodes, after, carries = list(node.body.nodes), list[Node](), list[ops.Carry]()
        results: list[Operand] = []

        def converted(steps: list[Node], value: Operand, dtype: ir.DType) -> Operand:
            if value.dtype != dtype:
                steps.append(self.step(ops.Convert(), [value], Type(dtype)))
            return value if value.dtype == dtype else steps[-1].result

        for output in op.each_output(node):
            value, steps, index = output.value, nodes, ir.compose(output.index, position)
            if output.kind not in (ops.NEW, ops.INTO):
                require(output.kind in ops.REDUCERS and value.dtype.kind != "c")
                # As in a kernel, floats are summed in double precision.
                type = (
                    Type(FLOAT64) if (output.kind, value.dtype.kind) == ("add", "f") else value.type
                )
                total, term = Var(type), converted(nodes, value, type.dtype)
                nodes.append(self.step(ops.Ufunc(output.kind), [total, term], type))
                start = ops.identity(output.kind, type.dtype)
                carries.append(ops.Carry(start, total, nodes[-1].result, Var(type)))
                value, steps = converted(after, carries[-1].result, value.dtype), after
                index = tuple(map(Size.of, kept))
            if output.result.shape:
                array = output.target or self.local(output.result)
                index = position if output.kind == ops.NEW else index
                steps.append(self.step(ops.Update(), [array, value], array.type, index))
            results.append(array if output.result.shape else value)
        self.kernels.add(next(iter(kept or reduced)))
        self.builder.block.nodes += self.loops(kept, self.loops(reduced, nodes, *carries) + after)
        return results

    def control_flow(self, node: Node) -> list[Operand]:
        """An array that a loop carries keeps its memory. So does one that all arms pass on."""
        edge, renaming = ops.boundary(node), self.renaming
        kept = [k for k, result in enumerate(node.results) if not result.shape]
        arrays = [k for k, result in enumerate(node.results) if result.shape]
        operands = renaming.operands(node.operands)
        places = {k: operands[k] for k in arrays if edge.feeds_back}
        renaming.bind_all([edge.params[k] for k in places], list(places.values()))
        blocks, yields = [], []
        for region in node.regions:
            with self.builder.inside() as block:
                blocks.append(block)
                yields.append(self.inline(region))
        for k in (k for k in arrays if k not in places):
            is_same = all(values[k] is yields[0][k] for values in yields)
            places[k] = yields[0][k] if is_same else self.local(node.results[k])
        regions = []
        params = [*edge.indices, *(edge.params[k] for k in kept if edge.feeds_back)]
        for block, values in zip(blocks, yields, strict=True):
            with self.builder.inside(block):
                moved = {k: values[k] for k in arrays if values[k] is not places[k]}
                # An array that takes another's place must be saved before its own is overwritten.
                saved = {k: self.copy(v) if v in places.values() else v for k, v in moved.items()}
                for k, source in saved.items():
                    self.copy(source, places[k])
            regions.append(block.region(params, [values[k] for k in kept]))
        operands = tuple(operands[k] for k in kept) if edge.feeds_back else operands
        results, sizes = [node.results[k] for k in kept], renaming.shape(node.sizes)
        self.builder.block.nodes.append(
            Node(node.op, operands, results, sizes, regions, node.location)
        )
        self.origins[self.builder.block.nodes[-1]] = node
        return [places.get(k, result) for k, result in enumerate(node.results)]
