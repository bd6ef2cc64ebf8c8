"""Saves passes over the matrix of a matrix-vector product, whose time goes to reading it.

Two products of one matrix become a `matvec_pair`. The later one moves up to the earlier, behind a
test of the checks between them, which stay where they are. So the errors do not change, and nor do
the writes before them.

    %0: f64[%m, 1] = matmul %a, %x                %1: f64[%n, %m] = view %a[$1, $0]
    %1: f64[%n, %m] = view %a[$1, $0]      ->     %0: f64[%m, 1], %2: f64[%n, 1] = matvec_pair
    %2: f64[%n, 1] = matmul %1, %y                    %a, %x, %1, %y

A product whose matrix has just been computed becomes a sum, which `fuse` joins to that computation.

    %0: f64[%m, %n] = exp %a                      %2: f64[%m, %n] = view %x[$1, 0]
    %1: f64[%m, 1] = matmul %0, %x         ->     %3: f64[%m, %n] = multiply %0, %2
                                                  %4: f64[%m] = reduce<function='add', axes=(1,)> %3
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from qiln import analysis, ir, ops
from qiln.ir import ONE, ZERO, Builder, Location, Node, Operand, Program, Region
from qiln.optimize.core import eliminate_dead_code

_LOOK_AHEAD = 40
_ROW, _COLUMN = ir.identity_index(2)
_Arm = Callable[[], Sequence[Operand]]


def shared(program: Program) -> Program:
    sharing = _Sharing(program)
    body = sharing.region(program.body)
    if not sharing.remarks:
        return program
    remarks = (*program.remarks, *sharing.remarks)
    return eliminate_dead_code(replace(program, body=body, remarks=remarks))


def _is_matvec(node: Node) -> bool:
    if not isinstance(node.op, ops.MatMul) or node.op.sparse is not None:
        return False
    shape = node.result.shape
    return node.result.dtype.kind == "f" and len(shape) == 2 and shape.count(ONE) == 1


def _side(product: Node) -> int:
    """Which operand is the matrix."""
    return int(product.result.shape[0] == 1)


def _needed(nodes: Sequence[Node], values: Iterable[Operand]) -> list[Node]:
    """Those of the nodes that the values are computed from."""
    wanted, found = set(values), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.results):
            wanted |= node.uses
            found.append(node)
    return found[::-1]


def _is_plain(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise | ops.SizeOf | ops.View) and not node.effects


@dataclass
class _Lift:
    """Computes some values before the nodes that come before them, if the checks there will pass.

    The scalar `tests` move up, and the `rest` of those nodes stay.
    """

    tests: list[Node]
    rest: list[Node]
    inputs: Region

    @staticmethod
    def of(nodes: list[Node], values: Sequence[Operand], sizes: ir.Shape) -> _Lift | None:
        """The first of the nodes is to follow, so nothing may depend on it. Nor may the `sizes`."""
        if any(n.regions or (n.effects and not isinstance(n.op, ops.Check)) for n in nodes):
            return None
        conditions = [node.operands[0] for node in nodes if node.effects]
        tests = _needed(nodes, [*conditions, *ir.variables_in(sizes)])
        inputs = [node for node in _needed(nodes, values) if node not in tests]
        # The tests run before the checks, so they may read no memory.
        are_scalar = not any(var.shape for node in tests for var in (*node.uses, *node.results))
        if not are_scalar or nodes[0] in inputs or not all(map(_is_plain, (*tests, *inputs))):
            return None
        return _Lift(tests, [n for n in nodes if n not in tests], Region((), inputs, values))

    def values(self, builder: Builder) -> Sequence[Operand]:
        return ir.Cloning().inline(builder, self.inputs)

    def guarded(self, builder: Builder, passes: _Arm, fails: _Arm) -> Sequence[Operand]:
        conditions = [node.operands[0] for node in self.rest if node.effects]
        if not conditions:
            return passes()
        holds = reduce(partial(ops.ufunc, builder, "bitwise_and"), conditions)
        return ops.branch(builder, holds, passes, fails)


class _Sharing:
    def __init__(self, program: Program) -> None:
        self.definitions = analysis.definitions(program.body.walk())
        self.remarks: list[tuple[Location, str]] = []

    def source(self, array: Operand) -> tuple[Operand, ir.Shape]:
        """The array that this one is a view of, and the index into it."""
        node = self.definitions.get(array)
        if node and type(node.op) in (ops.View, ops.Cast):
            return node.operands[0], node.sizes
        return array, (_ROW, _COLUMN)

    def matrix(self, product: Node) -> tuple[Operand, set[ir.Shape]]:
        """Where the matrix lies, whichever way round it is read."""
        source, index = self.source(product.operands[_side(product)])
        return source, {index, ir.compose(index, (_COLUMN, _ROW))}

    def region(self, region: Region) -> Region:
        nodes = [
            node.replace(regions=list(map(self.region, node.regions))) if node.regions else node
            for node in region.nodes
        ]
        for step in (self.pair, self.inline):
            k = 0
            while k < len(nodes):
                if _is_matvec(nodes[k]):
                    step(nodes, k)
                k += 1
        return Region(region.params, nodes, region.results)

    def pair(self, nodes: list[Node], k: int) -> None:
        """Join a later product of the same matrix to node `k`, if there is one that can move up."""
        first, matrix = nodes[k], self.matrix(nodes[k])
        for j, second in enumerate(nodes[k + 1 : k + _LOOK_AHEAD], k + 1):
            is_partner = _is_matvec(second) and self.matrix(second) == matrix
            if is_partner and (joined := self.joined(first, nodes[k + 1 : j], second)):
                nodes[k : j + 1] = joined
                remark = "two products share one pass over the matrix"
                self.remarks += [(first.location, remark), (second.location, remark)]
                return

    def is_chained(self, first: Node, second: Node) -> bool:
        """Whether the second product's vector is all of the first one's result."""
        vector = second.operands[1 - _side(second)]
        source, index = self.source(vector)
        if source is not first.result or ir.product(vector.shape) != ir.product(source.shape):
            return False
        along = index[_side(first)].substitute({ir.axis(1 - _side(second)): ZERO})
        return along == (_ROW, _COLUMN)[_side(second)]

    def joined(self, first: Node, between: list[Node], second: Node) -> list[Node] | None:
        factors = [second.operands[_side(second)], second.operands[1 - _side(second)]]
        factors = factors[:1] if self.is_chained(first, second) else factors
        if not (lift := _Lift.of([first, *between], factors, second.result.shape)):
            return None
        builder = Builder(first.location)

        def both() -> Sequence[Operand]:
            operands = [first.operands[_side(first)], first.operands[1 - _side(first)]]
            operands = [_turned(builder, first, each) for each in operands]
            operands += [_turned(builder, second, each) for each in lift.values(builder)]
            columns = ops.MatVecPair().emit(builder, *operands)
            return [_turned(builder, *pair) for pair in zip((first, second), columns, strict=True)]

        def first_alone() -> Sequence[Operand]:
            return [ops.matmul(builder, *first.operands), ops.empty(builder, *second.result.type)]

        results = lift.guarded(builder, both, first_alone)
        for product, value in zip((first, second), results, strict=True):
            builder.keep(
                Node(ops.Cast(), [value], product.results, (_ROW, _COLUMN), (), product.location)
            )
        return [*lift.tests, *builder.block.nodes, *lift.rest[1:]]

    def inline(self, nodes: list[Node], k: int) -> None:
        """Make node `k` a sum, if it is the first to read a matrix that is computed before it."""
        product, side = nodes[k], _side(nodes[k])
        matrix, vector = product.operands[side], product.operands[1 - side]
        source, index = self.source(matrix)
        maker, earlier = self.definitions.get(source), nodes[max(k - _LOOK_AHEAD, 0) : k]
        if maker not in earlier or {*index} != {_ROW, _COLUMN} or len(index) != 2:
            return
        is_whole_update = isinstance(maker.op, ops.Update) and maker.sizes == (_ROW, _COLUMN)
        is_computed = isinstance(maker.op, ops.Elementwise) or is_whole_update
        if not is_computed or any(_is_matvec(n) and self.matrix(n)[0] is source for n in earlier):
            return
        # The terms lie as the matrix does in memory, so that its kernel has the same domain.
        builder, inner = Builder(product.location), index.index((_COLUMN, _ROW)[side])
        shape = matrix.shape if index[0] == _ROW else matrix.shape[::-1]
        is_cast = matrix is not source and isinstance(self.definitions[matrix].op, ops.Cast)
        shape, start, before, after = source.shape if is_cast else shape, k, [], []
        if is_whole_update:
            # The sum must come before any check, or the update would move past that to join it.
            start, length = nodes.index(maker), (shape[inner],)
            lift = _Lift.of(nodes[start:k], [vector], ())
            if not lift or shape != source.shape:
                return

            def copied() -> list[Operand]:
                at = (ZERO, _ROW) if side else (_ROW, ZERO)
                return [ops.view(builder, lift.values(builder)[0], at, length)]

            (line,) = lift.guarded(
                builder, copied, lambda: [ops.empty(builder, vector.dtype, length)]
            )
            builder.keep(maker)
            before, after, index = lift.tests, lift.rest[1:], ((_ROW, _COLUMN)[inner],)
        else:
            along = (_ROW, _COLUMN)[inner]
            line, index = vector, (ZERO, along) if side else (along, ZERO)
        elements = ops.view(builder, source, (_ROW, _COLUMN), shape)
        terms = ops.ufunc(builder, "multiply", elements, ops.view(builder, line, index, shape))
        total = ops.reduce(builder, "add", terms, [inner])
        last = Node(
            ops.View(), [total], product.results, [(_ROW, _COLUMN)[side]], (), product.location
        )
        nodes[start : k + 1] = [*before, *builder.block.nodes, *after, last]
        self.remarks.append((product.location, "the product joins the pass that makes its matrix"))


def _turned(builder: Builder, product: Node, array: Operand) -> Operand:
    """A row times a matrix is the transpose of that matrix's transpose times a column."""
    return ops.transposed(builder, array) if _side(product) else array
