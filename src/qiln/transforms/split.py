"""Splits nodes into a known part, which runs now, and a linear part, which can run later.

    %y: f64, %dy: f64 = for [%n] %x, %dx
      (%i: i64, %a: f64, %da: f64) {
        %e: f64 = tanh %a
        %de: f64 = multiply %da, %e
        yield %e, %de
      }

becomes a known loop, which also runs `update %saved[%row + %i], %e`, and the linear loop

    %dy: f64 = for [%n] %dx
      (%i: i64, %da: f64) {
        %e: f64 = view %saved[%row + %i]
        %de: f64 = multiply %da, %e
        yield %de
      }

The linear part is a region from tangents to tangents. Its free variables are the residuals, which
the known part defines. In each of its regions the known nodes depend on no linear one. Its loops
are counted, and apart from linear values they carry only those values' sizes, so `transpose` can
run them backwards.

This file builds the linear part. `residuals.py` decides what that needs saved, and `recording.py`
then builds the known part.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from qiln import ir, ops
from qiln.analysis import Dataflow, by_age, picked, positions_in
from qiln.ir import Builder, Cloning, CompileError, Effect, Node, Operand, Region, Size, Var
from qiln.transforms.policies import with_plain_checkpoints
from qiln.transforms.recording import Recorder, Site
from qiln.transforms.residuals import Frame, Residuals, Table

UNREPEATABLE = ir.Failure(
    ValueError, "a size was {0}, but is {1} when a derivative computes it again"
)
_STATE = Effect.IMPURE | Effect.READS | Effect.WRITES


class Split(NamedTuple):
    known: list[Node]
    linear: Region


def split(
    nodes: Sequence[Node], params: Sequence[Var], results: Sequence[Operand], kept: Collection[Var]
) -> Split:
    """`results` are linear in `params`. The known part must define all of `kept`."""
    nodes, flow, linear = require_linear(with_plain_checkpoints(nodes), params)
    for node in nodes:
        if any(result in linear and result in kept for result in node.results):
            raise CompileError("a custom rule's primal result depends on a tangent", node.location)
    planner = _Planner(linear, linear & flow.before(results))
    frame = planner.residuals.open(Region(params, nodes, results), None, None)
    plan = planner.region(frame, params, lambda _: results)
    return Split(planner.record(frame), Cloning().region(plan))


def require_linear(
    nodes: Sequence[Node], params: Sequence[Var]
) -> tuple[Sequence[Node], Dataflow, set[Var]]:
    """Raise `CompileError` unless all that depends on `params` is linear in them.

    It gives the nodes as `_expanded` leaves them, their graph, and the linear values.
    """
    flow = Dataflow(nodes)
    linear = flow.after(params)
    if (expanded := _expanded(nodes, linear)) != list(nodes):
        return require_linear(expanded, params)
    _check(nodes, linear)
    return nodes, flow, linear


def _changed_inside(node: Node, change: Callable[[Sequence[Node]], list[Node]]) -> Node:
    """The node with the nodes of each region changed, or the same node if nothing changes."""
    regions = [Region(r.params, change(r.nodes), r.results) for r in node.regions]
    is_same = [r.nodes for r in regions] == [r.nodes for r in node.regions]
    return node if is_same else node.replace(regions=regions)


def _expanded(nodes: Sequence[Node], linear: set[Var]) -> list[Node]:
    """The nodes without two ops that may act on a tangent although they are not `Linear`.

    A function with a custom rule is transposed by its body. An inner derivative's tests for
    structural zeros are dropped, since the transposed code gets tests of its own.
    """
    builder = Builder()
    for node in nodes:
        if isinstance(node.op, ops.Custom) and not linear.isdisjoint(node.uses):
            _define_all(builder, node.results, node.op.lower(builder, node))
        elif isinstance(node.op, ops.IsStructuralZero) and node.operands[0] in linear:
            ops.define(builder, node.result, ops.full(builder, ir.FALSE, node.result.shape))
        elif isinstance(node.op, ops.ControlFlow):
            builder.block.nodes.append(_changed_inside(node, partial(_expanded, linear=linear)))
        else:
            builder.block.nodes.append(node)
    return builder.block.nodes


def _check(nodes: Sequence[Node], linear: set[Var]) -> None:
    for node in nodes:
        if isinstance(node.op, ops.ControlFlow):
            for region in node.regions:
                _check(region.nodes, linear)
        elif not linear.isdisjoint(node.uses):
            flags = [operand in linear for operand in node.operands]
            if not isinstance(node.op, ops.Linear) or not node.op.is_linear(node, flags):
                name = getattr(node.op, "label", node.op.name)
                message = f"{name} is not linear in a value that is transposed"
                raise CompileError(message, node.location)


def has_state(nodes: Sequence[Node]) -> bool:
    """Whether the nodes see or change Python's state, so that they must not run a second time."""
    return any(node.effects & _STATE for node in nodes if node.effects)


def without_prints(nodes: Sequence[Node]) -> list[Node]:
    """The nodes for a second run, whose output the first has printed already."""
    kept = []
    for node in nodes:
        if not node.regions and has_state([node]):
            what = getattr(node.op, "label", "an access to an array that Python can see")
            message = f"{what} must run exactly once, but this derivative would run it again"
            raise CompileError(f"{message}. Use reverse mode", node.location)
        if node.effects and node.regions and not isinstance(node.op, ops.CustomLinear):
            kept.append(_changed_inside(node, without_prints))
        elif node.results or not isinstance(node.op, ops.Host):
            kept.append(node)
    return kept


def _can_run_again(node: Node) -> bool:
    """Whether a checkpoint can be repeated later. If not, it is split like any other branch.

    Python's state may have changed by then, and no table can hold an object until then.
    """
    return not (has_state([node]) or ops.outer_calls(node) or any(map(ir.is_object, node.uses)))


class _Function(NamedTuple):
    """The linear parameters and results of a recursive function."""

    entering: list[int]
    takes: ops.Carries
    leaving: list[int]
    gives: ops.Carries


class _Planner:
    """Builds the linear part. A known value keeps its variable there, until the part is cloned.

    Only the linear values that are `wanted`, since a result depends on them, are computed.
    """

    def __init__(self, linear: set[Var], wanted: set[Var]) -> None:
        self.linear, self.wanted = linear, wanted
        self.residuals = Residuals(linear)
        self.sites: dict[Node, Site] = {}
        self.functions: dict[int, _Function] = {}

    def record(self, frame: Frame) -> list[Node]:
        recorder = Recorder(self.linear, self.residuals.frames, self.sites)
        recorder.nodes(frame.region, None)
        return recorder.builder.block.nodes

    def nodes(self, builder: Builder, frame: Frame) -> None:
        for node in frame.region.nodes:
            if self.wanted.isdisjoint(node.results):
                continue
            builder.location = node.location
            if isinstance(node.op, ops.Checkpoint) and not node.op.saves and _can_run_again(node):
                self.checkpoint(builder, node)
            elif isinstance(node.op, ops.Branch):
                self.branch(builder, frame, node)
            elif isinstance(node.op, ops.Loop):
                self.loop(builder, frame, node, node.op)
            elif isinstance(node.op, ops.Call):
                self.call(builder, frame, node, node.op)
            else:
                builder.keep(node)

    def region(
        self,
        frame: Frame,
        params: Sequence[Var],
        leave: Callable[[Builder], Sequence[Operand]],
        find_row: Callable[[Builder], Operand] | None = None,
        builder: Builder | None = None,
    ) -> Region:
        """A region's linear form. `leave` emits its yields. `builder` may hold its first nodes."""
        builder, start = builder or Builder(), Builder()
        self.nodes(builder, frame)
        body = builder.block.region(params, leave(builder))
        # Only the finished body shows which residuals it needs, and so whether it needs a row.
        prelude = self.residuals.prelude(frame, body.uses - self.linear)
        if frame.columns and find_row:
            ops.define(start, frame.row, find_row(start))
        return Region(params, [*start.block.nodes, *prelude, *body.nodes], body.results)

    def site(self, frame: Frame, node: Node) -> Site:
        site = self.sites[node] = Site(self.residuals.made_in(frame, "row"))
        return site

    def branch(self, builder: Builder, frame: Frame, node: Node) -> None:
        site, positions = self.site(frame, node), positions_in(node.results, self.wanted)
        results = picked(node.results, positions)

        def plan(arm: Region) -> Region:
            def leave(inner: Builder) -> list[Operand]:
                pairs = zip(picked(arm.results, positions), results, strict=True)
                return [ops.cast(inner, value, result.shape) for value, result in pairs]

            inner = self.residuals.open(arm, frame, node)
            return self.region(inner, (), leave, lambda _: site.row)

        arms = list(map(plan, node.regions))
        builder.keep(node.replace(op=ops.Branch(), results=results, regions=arms))

    def loop(self, builder: Builder, frame: Frame, node: Node, op: ops.Loop) -> None:
        site, body, edge = self.site(frame, node), node.body, op.boundary(node)
        counter, params = edge.counter, edge.params
        positions = positions_in(params, self.wanted)
        carries = ops.Carries(picked(params, positions), params)
        variables, inner = carries.variables(), self.residuals.open(body, frame, node)
        if op.conditional:
            site.count = self.residuals.made_in(frame, "count")

        def find_row(start: Builder) -> Operand:
            if not (op.conditional and ops.outer_calls(node)):
                return ops.size(start, Size.of(site.row) + Size.of(counter))
            # The calls run this loop too, so its rows are not next to one another.
            site.rows = Table()
            rows = site.rows.add(counter, ())
            self.residuals.frame_of.update(dict.fromkeys(site.rows.variables, frame))
            return ops.view(start, rows, (Size.of(counter),))

        entry = Builder()
        _define_all(entry, picked(params, positions), carries.unpack(variables))
        leave = partial(carries.pack, values=picked(body.results, positions))
        region = self.region(inner, [counter, *variables], leave, find_row, entry)
        count = Size.of(site.count) if site.count else edge.extents[0]
        initial = carries.pack(builder, picked(edge.inputs, positions))
        results = carries.variables()
        builder.keep(Node(ops.Loop(), initial, results, [count], [region], node.location))
        _define_all(builder, picked(node.results, positions), carries.unpack(results))

    def call(self, builder: Builder, frame: Frame, node: Node, op: ops.Call) -> None:
        """The linear function takes the row of its residuals, and then its linear arguments."""
        site = self.site(frame, node)
        regions = [self.function(frame, node, op.label, body) for body in node.regions]
        entering, takes, leaving, gives = self.functions[op.label]
        operands = takes.pack(builder, picked(node.operands, entering))
        results = gives.variables()
        builder.keep(Node(op, [site.row, *operands], results, (), regions, node.location))
        _define_all(builder, picked(node.results, leaving), gives.unpack(results))

    def function(self, frame: Frame, node: Node, label: int, body: Region) -> Region:
        entering, leaving = (positions_in(v, self.wanted) for v in (body.params, node.results))
        takes = ops.Carries(picked(body.params, entering), body.params)
        gives = ops.Carries(picked(node.results, leaving), node.results)
        self.functions[label] = _Function(entering, takes, leaving, gives)
        row, variables, entry = Var(ir.INDEX, "row"), takes.variables(), Builder()
        _define_all(entry, picked(body.params, entering), takes.unpack(variables))
        leave = partial(gives.pack, values=picked(body.results, leaving))
        inner = self.residuals.open(body, frame, node)
        return self.region(inner, [row, *variables], leave, lambda _: row, entry)

    def checkpoint(self, builder: Builder, node: Node) -> None:
        """The arm's known part runs again, from the values that it started with."""
        arm, positions = node.body, positions_in(node.results, self.wanted)
        planner, inner = _Planner(self.linear, self.wanted), Builder()
        frame, results = planner.residuals.open(arm, None, None), picked(node.results, positions)
        planner.nodes(inner, frame)
        pairs = zip(picked(arm.results, positions), results, strict=True)
        yields = [ops.checked_cast(inner, v, result.shape, UNREPEATABLE) for v, result in pairs]
        again = Region((), [*without_prints(planner.record(frame)), *inner.block.nodes], yields)
        # Without barriers, a pass would merge the second run with the first, and keep its arrays.
        arrays = by_age(v for v in again.uses - self.linear if v.shape and ir.is_inexact(v))
        outer = Builder(node.location)
        hidden = [
            outer.emit(ops.Barrier(), [a], a.type, ir.identity_index(len(a.shape))) for a in arrays
        ]
        again = Cloning(arrays, hidden).region(again)
        region = Region((), [*outer.block.nodes, *again.nodes], again.results)
        builder.keep(node.replace(results=results, regions=[region]))


def _define_all(builder: Builder, variables: Sequence[Var], values: Sequence[Operand]) -> None:
    for var, value in zip(variables, values, strict=True):
        ops.define(builder, var, value)
