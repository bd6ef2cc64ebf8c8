"""Decides how each loop of a bufferized program runs, and writes that on its op. No result changes.

    %1: i64[%n] = for [%n] %0               %1: i64[%n] = for<threaded=True, vectors=4> [%n] %0
      (%i: i64, %2: i64[%n]) {        ->      (%i: i64, %2: i64[%n]) {
        ... = while ...                         ... = while ...

Only a loop whose iterations are independent gets a schedule:

- `as_kernel`: it is innermost, and a long run becomes a kernel once its indices have been tested.
- `threaded`: it may be long, and no loop around it has the threads. Each chunk of its iterations
  has its own copy of the `private` arrays.
- `vectors`: so many vector registers of iterations run side by side, if that is estimated to pay.

What depends on sizes is tested as the loop starts. The back end finds those tests by the same
analysis, so a schedule in edited text cannot give a wrong result.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from qiln import analysis, ops
from qiln.analysis import LAST, Dependent, Estimate, Plan, is_hot, is_leaf, plan_loop, vectors
from qiln.ir import Effect, Location, Node, Program, Region, Var

MIN_THREADED_WORK = 120_000
"""A loop that is sure to do less than this many additions would not fill two chunks."""
MIN_GAIN = 1.4
"""How many times as fast vector lanes must seem to be."""
MIN_LEAF_CYCLES = 8
"""An innermost loop that does less than this in an iteration is not worth a second form."""
_THREADED = "a loop, threaded if it is long and its iterations stay apart"


class _Around(NamedTuple):
    """The loops around some code."""

    depth: int = 0
    is_hot: bool = False
    """Whether they are compiled as one function, by LLVM's optimiser."""
    is_threaded: bool = False
    is_declared_parallel: bool = False
    is_fallback: bool = False
    """Whether it is the second version of a nest, which is not worth compiling for lanes."""


def scheduled(program: Program) -> Program:
    scheduler = _Scheduler(program)
    body = scheduler.region(program.body, _Around())
    found = dict.fromkeys(scheduler.remarks(body))
    # Passes may have made several loops of one line. If one is threaded, the others need no word.
    threaded = {location for location, words in found if words == _THREADED}
    own = (
        r
        for r in found
        if r[0] not in threaded or r[1] == _THREADED or not r[1].startswith("a loop")
    )
    return replace(program, body=body, remarks=(*program.remarks, *own))


def _with(node: Node, regions: list[Region], op: ops.Loop | None = None) -> Node:
    is_same = all(new is old for new, old in zip(regions, node.regions, strict=True))
    return (
        node
        if is_same and op in (None, node.op)
        else node.replace(op=op or node.op, regions=regions)
    )


class _Scheduler:
    def __init__(self, program: Program) -> None:
        self.program, self.cold = program, analysis.cold_loops(program.body)
        self.obstacles: dict[Var, str] = {}
        """Why a loop stays serial, by its counter, which outlasts the rebuilding of the node."""
        self.plans: dict[Var, Plan] = {}
        self.gains: dict[Node, float] = {}

    @cached_property
    def strided(self) -> set[Var]:
        return analysis.strided_values(self.program)

    @cached_property
    def visible(self) -> set[Var]:
        return analysis.visible_arrays(self.program)

    def region(self, region: Region, around: _Around) -> Region:
        nodes = [self.node(node, around) if node.regions else node for node in region.nodes]
        is_same = all(new is old for new, old in zip(nodes, region.nodes, strict=True))
        return region if is_same else Region(region.params, nodes, region.results)

    def node(self, node: Node, around: _Around) -> Node:
        if isinstance(node.op, ops.Loop):
            return self.loop(node, node.op, around)
        if isinstance(node.op, ops.Recursion):
            around = around._replace(depth=1, is_hot=True)
        elif not isinstance(node.op, ops.Branch):
            return node
        elif _is_versioned(node):
            fast, other = node.regions
            return _with(
                node,
                [self.region(fast, around), self.region(other, around._replace(is_fallback=True))],
            )
        return _with(node, [self.region(region, around) for region in node.regions])

    def plan(self, node: Node, op: ops.Loop, may_thread: bool) -> Plan | None:
        edge = op.boundary(node)
        dense = [k for k, v in enumerate(edge.params) if v.shape and v not in self.strided]
        try:
            plan = plan_loop(node, op, dense if may_thread else ())
            # After an error, the caller must find a scratch array as Python leaves it.
            scratch = (edge.params[k] for k in dense if k in plan.reductions)
            kinds = (plan.reductions[k].kind for k in dense if k in plan.reductions)
            if any(
                kind == LAST and v in self.visible for v, kind in zip(scratch, kinds, strict=True)
            ):
                plan = plan_loop(node, op)
        except Dependent as reason:
            self.obstacles[edge.counter] = str(reason)
            return None
        self.plans[edge.counter] = plan
        return plan

    def loop(self, node: Node, op: ops.Loop, around: _Around) -> Node:
        op = replace(op, as_kernel=False, threaded=False, vectors=0, private=())
        is_parallel = around.is_declared_parallel or op.independent
        inner = around._replace(depth=around.depth + 1, is_declared_parallel=is_parallel)
        if op.blocks:
            # The loops inside may be threaded too. They get the threads if there is only one block.
            return _with(node, [self.region(node.body, inner)], replace(op, threaded=True))
        if node in self.cold or op.tiles:
            return _with(node, [self.region(node.body, inner)], op)
        is_innermost, edge = is_leaf(node), op.boundary(node)
        is_outlined = not around.is_hot and is_hot(node)
        inner = inner._replace(is_hot=around.is_hot or is_outlined)

        count = edge.extents[0].constant if edge.extents else 0
        may_be_wide = count is None or count >= vectors.MIN_COUNT
        # Even a call would slow the innermost loop of a deep nest, which is seldom long.
        is_too_deep = is_innermost and around.is_hot and around.depth >= 2 and not op.independent
        may_thread = not around.is_threaded and not is_too_deep and _may_be_long(node, op)
        may_vectorize = may_be_wide and (is_innermost or _may_have_lanes(node))
        # A `prange` is always analysed, so that the user hears if it cannot hold.
        is_wanted = may_vectorize or may_thread or op.independent
        plan = self.plan(node, op, may_thread) if is_wanted else None
        # Under `prange`, another thread may own the elements that a branch here leaves alone.
        if (
            plan
            and is_innermost
            and may_vectorize
            and vectors.as_kernel(node, plan, not is_parallel)
        ):
            return node.replace(op=replace(op, as_kernel=True))
        if plan and may_thread:
            private = tuple(k for k in plan.reductions if edge.params[k].shape)
            op = replace(op, threaded=True, private=private)
            # If a test at run time may keep this loop serial, the loops inside may be threaded too.
            inner = inner._replace(is_threaded=not plan.choices)
        elif is_outlined:
            inner = inner._replace(depth=1)
        node = _with(node, [self.region(node.body, inner)], op)
        if plan and may_vectorize and not around.is_fallback:
            return self.in_lanes(node, op, plan, not is_parallel)
        return node

    def in_lanes(self, node: Node, op: ops.Loop, plan: Plan, may_rewrite: bool) -> Node:
        """The loops inside have their schedules. If this one gets the lanes, they lose them."""
        if (form := vectors.in_lanes(node, plan, may_rewrite)) is None:
            return node
        cost = vectors.LaneCost(form, self.gains)
        if cost.gain < MIN_GAIN or cost.scalar < MIN_LEAF_CYCLES:
            return node
        node = _with(node, [_without_lanes(node.body)], replace(op, vectors=cost.vectors))
        self.gains[node] = vectors.LaneCost(form, {}).gain if self.gains else cost.gain
        return node

    def remarks(self, region: Region) -> Iterator[tuple[Location, str]]:
        for node in region.nodes:
            if isinstance(op := node.op, ops.Loop) and op.cold:
                continue
            if isinstance(op, ops.Loop) and not (op.as_kernel or op.tiles or op.blocks):
                yield from ((node.location, words) for words in self.words(node, op))
            for inner in node.regions if isinstance(op, ops.ControlFlow) else ():
                yield from self.remarks(inner)

    def words(self, node: Node, op: ops.Loop) -> Iterator[str]:
        counter = op.boundary(node).counter
        if op.threaded:
            yield _THREADED
        elif counter in self.obstacles:
            yield f"a loop on one thread, because {self.obstacles[counter]}"
        else:
            yield "a loop"
        for k in op.private:
            if self.plans[counter].reductions[k].kind == LAST:
                yield "each thread has its own copy of the scratch array"
            else:
                yield "each thread accumulates in its own copy of the array, if that is small"
        if op.vectors:
            yield "several iterations run at a time, each in a lane of the vector registers"


def _is_versioned(branch: Node) -> bool:
    """Whether both arms have the same line's loop, and only the second has checks."""
    if len(branch.regions) != 2 or any(Effect.RAISES in n.effects for n in branch.regions[0].nodes):
        return False
    loops = ({n.location for n in r.nodes if isinstance(n.op, ops.Loop)} for r in branch.regions)
    return bool(set.intersection(*loops)) and Effect.RAISES in branch.effects


def _may_be_long(node: Node, op: ops.Loop) -> bool:
    # The work's term `()` is its constant part. Any other term has a size that may be large.
    total = Estimate(node, op).total
    return any(total) or total[()] >= MIN_THREADED_WORK


def _may_have_lanes(node: Node) -> bool:
    """Lanes take kernels only if those are short, and that must be likely to be worth compiling.

    The width of a matrix is taken to be short if several kernels, or one in an inner loop, go over
    its rows, and no loop counts up to it.
    """
    if not vectors.may_have_lanes(node.body):
        return False
    inside = list(node.body.walk())
    kernels = [n for n in inside if isinstance(n.op, ops.Kernel)]
    lengths = analysis.leaves_of(size for n in kernels for size in ops.Kernel.domain(n))
    if not lengths:
        return True
    loops = [n for n in inside if isinstance(n.op, ops.Loop)]
    matrices = [v for v in (*node.uses, *node.body.params) if len(v.shape) > 1]
    counts = [*(size for n in (node, *loops) for size in n.sizes), *(v.shape[0] for v in matrices)]
    is_repeated = any(isinstance(n.op, ops.Kernel) for loop in loops for n in loop.body.walk())
    widths = analysis.leaves_of(v.shape[-1] for v in matrices)
    is_row = is_repeated or len(kernels) > 1
    return (
        is_row and not lengths.isdisjoint(widths) and lengths.isdisjoint(analysis.leaves_of(counts))
    )


def _without_lanes(region: Region) -> Region:
    nodes = []
    for node in region.nodes:
        op = replace(node.op, vectors=0) if isinstance(node.op, ops.Loop) else None
        nodes.append(_with(node, list(map(_without_lanes, node.regions)), op))
    is_same = all(new is old for new, old in zip(nodes, region.nodes, strict=True))
    return region if is_same else Region(region.params, nodes, region.results)
