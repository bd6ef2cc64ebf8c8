"""Moves a loop that repeats one elementwise kernel inside it. No result changes.

    %y: f64[%n] = for [%steps] %x               %y: f64[%n] = for [%n] %x
      (%k: i64, %a: f64[%n]) {                    (%i: i64, %a: f64[%n]) {
        %b: f64[%n] = kernel [%n]                   %0: f64 = view %a[%i]
          (%i: i64) {                     ->        %1: f64 = for [%steps] %0
            %0: f64 = view %a[%i]                     (%k: i64, %2: f64) {
            %1: f64 = cos %0                            %3: f64 = cos %2
            yield %1                                    yield %3
          }                                           }
        yield %b                                    %b: f64[%n] = update %a[%i], %1
      }                                             yield %b
                                                  }

An element then stays in a register for all its steps, and `schedule.py` gives the outer loop
threads and lanes. If a mask that depends on the element alone guards all its updates, as in
`z[bounded] = f(z[bounded])`, its steps end once that is false.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from qiln import analysis, ir, ops
from qiln.ir import BOOL, INDEX, TRUE, Cloning, Node, Operand, Program, Region, Size, Type, Var
from qiln.optimize.core import Rewriter, eliminate_dead_code

MIN_STEPS, MIN_ELEMENTS = 6, 64
"""With fewer of either, the loop runs as it is. That is tested at run time."""
_SHARED_COST = 8
"""The most scalar work in a step, which each block of elements will repeat."""


def iterate_elements(program: Program) -> Program:
    if not any(map(_kernel_of, program.body.walk())):
        return program
    return eliminate_dead_code(_Elements(program).program(program))


def _kernel_of(loop: Node) -> Node | None:
    """The loop's one kernel, if that replaces each element of the carries by a function of it."""
    op = loop.op
    if not isinstance(op, ops.Loop) or op != ops.Loop() or loop.effects or not loop.body.nodes:
        return None
    *scalars, kernel = loop.body.nodes
    edge = op.boundary(loop)
    if not isinstance(kernel.op, ops.Kernel) or {*kernel.results} != {*edge.yields[0]}:
        return None
    domain, position = kernel.op.domain(kernel), tuple(map(Size.of, kernel.body.params))
    carried = {carry.yielded: carry.param for carry in edge.carries}
    if len(carried) < len(edge.carries) or any(param.shape != domain for param in edge.params):
        return None
    for output in kernel.op.each_output(kernel):
        is_whole = output.index == ir.identity_index(len(domain))
        if output.kind != ops.NEW and not (is_whole and output.target is carried[output.result]):
            return None
    if any((size.constant or 0) < 0 for size in _signs(loop, kernel)):
        return None
    if not all(isinstance(n.op, ops.Fusible) and not n.result.shape for n in scalars):
        return None
    if any(not n.uses.isdisjoint(edge.params) for n in scalars):
        return None
    if len(domain) > 1 and not {*kernel.body.params}.isdisjoint(kernel.body.results):
        return None  # The axes become one, so none has a position of its own.
    if sum(map(analysis.scalar_cost, scalars)) > _SHARED_COST:
        return None
    in_time = _depending([*scalars, *kernel.body.nodes], {edge.counter, *edge.params})
    in_space = _depending(kernel.body.nodes, {*kernel.body.params})
    for node in kernel.body.nodes:
        if not isinstance(node.op, ops.View):
            is_flat = len(domain) == 1 or node.uses.isdisjoint(kernel.body.params)
            fits = is_flat and analysis.scalar_cost(node) < 128
        elif node.sizes == position and node.operands[0].shape == domain:
            fits = True
        else:
            # A row for each step is better read along the row.
            is_steady = len(domain) == 1 and node.result not in in_time
            fits = node.operands[0] not in edge.params and (
                is_steady or node.result not in in_space
            )
        if not fits:
            return None
    return kernel


def _signs(loop: Node, kernel: Node) -> list[Size]:
    return [loop.sizes[0] - MIN_STEPS, ir.product(ops.Kernel.domain(kernel)) - MIN_ELEMENTS]


def _depending(nodes: Sequence[Node], sources: set[Var]) -> set[Var]:
    """The sources, and what these nodes compute from them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.uses):
            found.update(node.results)
    return found


class _Elements(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.is_dense = not program.strided and ir.Effect.READS not in program.body.effects

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        kernel = _kernel_of(node)
        # Several axes become one, which would copy an array that is not in C order.
        if kernel is None or (len(kernel.body.params) > 1 and not self.is_dense):
            return None
        self.remarks.append((node.location, "each element makes all its steps in a register"))
        builder, signs = self.builder, [s for s in _signs(node, kernel) if s.constant is None]
        if not signs:
            return self.moved_inside(node, kernel)
        least = reduce(
            partial(ops.ufunc, builder, "minimum"), (ops.size(builder, s) for s in signs)
        )
        is_large = ops.ufunc(builder, "greater_equal", least, ir.Const(0, ir.INT64))
        original = partial(Cloning().inline, builder, Region((), [node], node.results))
        return ops.branch(builder, is_large, partial(self.moved_inside, node, kernel), original)

    def moved_inside(self, node: Node, kernel: Node) -> Sequence[Operand]:
        builder, edge, domain = self.builder, ops.boundary(node), ops.Kernel.domain(kernel)
        flat = (ir.product(domain),)
        position = tuple(map(Size.of, kernel.body.params))
        loads = [n for n in kernel.body.nodes if n.op == ops.View() and n.sizes == position]
        loads = [n for n in loads if n.operands[0].shape == domain]
        outer = (n.operands[0] for n in loads if n.operands[0] not in edge.params)
        sources = {array: ops.reshape(builder, array, flat) for array in outer}

        def element(at: Size, *arrays: Operand) -> list[Operand]:
            first = [ops.view(builder, array, (at,)) for array in arrays]
            cloning = Cloning(kernel.body.params[:1], [ops.size(builder, at)])
            for load in loads:
                if load.operands[0] in sources:
                    cloning.bind(load.result, ops.view(builder, sources[load.operands[0]], (at,)))
            last = self.steps(node, kernel, loads, cloning, first)
            return [ops.update(builder, a, (at,), v) for a, v in zip(arrays, last, strict=True)]

        initial = [ops.reshape(builder, array, flat) for array in edge.inputs]
        finals = ops.for_range(builder, flat[0], initial, element)
        return [ops.reshape(builder, final, domain) for final in finals]

    def steps(
        self, loop: Node, kernel: Node, loads: list[Node], cloning: Cloning, first: list[Operand]
    ) -> Sequence[Operand]:
        """The loop on one element of each carry."""
        builder, edge = self.builder, ops.boundary(loop)
        counter, values = Var(INDEX, "i"), {p: Var(Type(p.dtype), p.name) for p in edge.params}
        cloning.bind(edge.counter, counter)
        for load in loads:
            if isinstance(array := load.operands[0], Var) and array in values:
                cloning.bind(load.result, values[array])
        nodes = [*loop.body.nodes[:-1], *(n for n in kernel.body.nodes if n not in loads)]
        yields = [kernel.body.results[kernel.results.index(each)] for each in edge.yields[0]]
        with builder.inside() as block:
            following = cloning.inline(builder, Region((), nodes, yields))
        mask = _mask(block.nodes, counter, [*values.values()], following)
        params = [counter, *([Var(Type(BOOL), "going")] if mask else []), *values.values()]
        body = block.region(params, [*([mask] if mask else []), *following])
        operands = [*([TRUE] if mask else []), *first]
        results = [Var(operand.type) for operand in operands]
        op = ops.Loop(conditional=mask is not None)
        return builder.add(Node(op, operands, results, loop.sizes, [body], loop.location))[
            -len(first) :
        ]


def _mask(
    nodes: Sequence[Node], counter: Var, old: Sequence[Var], new: Sequence[Operand]
) -> Operand | None:
    """A condition without which no carry changes, and which only the carries can change."""
    defined, found = analysis.definitions(nodes), set[Operand]()
    for before, after in zip(old, new, strict=True):
        node = defined.get(after)
        if node is None or node.op != ops.Select() or node.operands[2] is not before:
            return None
        found.add(node.operands[0])
    return (
        found.pop() if len(found) == 1 and found.isdisjoint(_depending(nodes, {counter})) else None
    )
