"""Splits nodes into a known part, which runs now, and a linear part, which can run later.

The linear part is a region from tangents to tangents. Its free variables are the residuals, which
the known part defines. In each of its regions the known nodes depend on no linear one. Its loops
are counted, and apart from linear values they carry only those values' sizes, so `transpose` can
run them backwards.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from qiln import ops
from qiln.analysis import Dataflow, picked, positions_in
from qiln.ir import (
    FALSE,
    INDEX,
    Builder,
    Cloning,
    CompileError,
    Effect,
    Failure,
    Node,
    Operand,
    Region,
    Size,
    Var,
    identity_index,
    is_inexact,
    is_object,
)
from qiln.transforms.recording import Recorder, Site
from qiln.transforms.residuals import Frame, Residuals, Store

UNREPEATABLE = Failure(ValueError, "a size was {0}, but is {1} when a derivative computes it again")
_STATE = Effect.IMPURE | Effect.READS | Effect.WRITES


class Split(NamedTuple):
    known: list[Node]
    linear: Region


def split(
    nodes: Sequence[Node], params: Sequence[Var], results: Sequence[Operand], kept: Collection[Var]
) -> Split:
    """`results` are linear in `params`. The known part must define all of `kept`."""
    flow = Dataflow(nodes)
    linear = flow.after(params)
    if (opened := _opened(nodes, linear)) != list(nodes):
        return split(opened, params, results, kept)
    _check(nodes, linear)
    for node in nodes:
        if any(result in linear and result in kept for result in node.results):
            raise CompileError("a custom rule's primal result depends on a tangent", node.location)
    planner, region = (
        _Planner(linear, linear & flow.before(results)),
        Region(params, nodes, results),
    )
    frame = planner.residuals.open(region, None, None)
    plan = planner.region(frame, params, lambda _: None, lambda _: results)
    return Split(planner.record(frame), Cloning().region(plan))


def require_linear(nodes: Sequence[Node], params: Sequence[Var]) -> None:
    linear = Dataflow(nodes).after(params)
    if (opened := _opened(nodes, linear)) != list(nodes):
        require_linear(opened, params)
    else:
        _check(nodes, linear)


def _opened(nodes: Sequence[Node], linear: set[Var]) -> list[Node]:
    """The nodes, with those that act on a tangent but are not plainly linear made so.

    A function with a custom rule is transposed by its body. An inner derivative's tests for
    structural zeros are dropped, since the transposed code gets tests of its own.
    """
    builder = Builder()
    for node in nodes:
        if isinstance(node.op, ops.Custom) and not linear.isdisjoint(node.uses):
            _define(builder, node.results, range(len(node.results)), node.op.lower(builder, node))
            continue
        if isinstance(node.op, ops.IsStructuralZero) and node.operands[0] in linear:
            ops.define(builder, node.result, ops.full(builder, FALSE, node.result.shape))
            continue
        if isinstance(node.op, ops.ControlFlow):
            inside = [_opened(region.nodes, linear) for region in node.regions]
            pairs = list(zip(node.regions, inside, strict=True))
            if any(list(region.nodes) != new for region, new in pairs):
                node = node.replace(regions=[Region(r.params, new, r.results) for r, new in pairs])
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
    """For code that runs a second time, when its effects have already happened."""
    kept = []
    for node in nodes:
        if not node.regions and has_state([node]):
            what = getattr(node.op, "label", "an access to an array that Python can see")
            message = f"{what} must run exactly once, but this derivative would run it again"
            raise CompileError(f"{message}. Use reverse mode", node.location)
        if node.effects and node.regions and not isinstance(node.op, ops.CustomLinear):
            quiet = [Region(r.params, without_prints(r.nodes), r.results) for r in node.regions]
            kept.append(node.replace(regions=quiet))
        elif node.results or not isinstance(node.op, ops.Host):
            kept.append(node)
    return kept


def _can_run_again(node: Node) -> bool:
    """Python's state may have changed by then, and no table can hold an object until then."""
    return not (has_state([node]) or ops.outer_calls(node) or any(map(is_object, node.uses)))


class _Function(NamedTuple):
    """The linear parameters and results of a recursive function."""

    entering: list[int]
    params: ops.Carries
    leaving: list[int]
    results: ops.Carries


class _Planner:
    """Builds the linear part. A known value keeps its variable there, until the part is cloned."""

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
            if isinstance(node.op, ops.Checkpoint) and _can_run_again(node):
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
        enter: Callable[[Builder], None],
        leave: Callable[[Builder], Sequence[Operand]],
        find_row: Callable[[Builder], Operand] | None = None,
    ) -> Region:
        builder, start = Builder(), Builder()
        enter(builder)
        self.nodes(builder, frame)
        results = leave(builder)
        body = builder.block.region(params, results)
        prelude = self.residuals.prelude(frame, body.uses - self.linear)
        if frame.columns and find_row:
            ops.define(start, frame.row, find_row(start))
        return Region(params, [*start.block.nodes, *prelude, *body.nodes], results)

    def site(self, frame: Frame, node: Node) -> Site:
        site = self.sites[node] = Site(self.residuals.made_in(frame, "row"))
        return site

    def branch(self, builder: Builder, frame: Frame, node: Node) -> None:
        site, positions = self.site(frame, node), positions_in(node.results, self.wanted)
        results = [node.results[k] for k in positions]

        def plan(arm: Region) -> Region:
            def leave(inner: Builder) -> list[Operand]:
                pairs = zip(picked(arm.results, positions), results, strict=True)
                return [ops.cast(inner, value, result.shape) for value, result in pairs]

            inner = self.residuals.open(arm, frame, node)
            return self.region(inner, (), lambda _: None, leave, lambda _: site.row)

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
            site.rows = Store()
            rows = site.rows.add(counter, ())
            self.residuals.homes.update(dict.fromkeys([site.rows.capacity, rows], frame))
            return ops.view(start, rows, (Size.of(counter),))

        region = self.region(
            inner,
            [counter, *variables],
            lambda b: _define(b, params, positions, carries.unpack(variables)),
            lambda b: carries.pack(b, picked(body.results, positions)),
            find_row,
        )
        count = node.sizes[0] if site.count is None else Size.of(site.count)
        initial, results = (
            carries.pack(builder, picked(node.operands, positions)),
            carries.variables(),
        )
        builder.keep(Node(ops.Loop(), initial, results, [count], [region], node.location))
        _define(builder, node.results, positions, carries.unpack(results))

    def call(self, builder: Builder, frame: Frame, node: Node, op: ops.Call) -> None:
        site = self.site(frame, node)
        regions = [self.function(frame, node, op.label, body) for body in node.regions]
        function = self.functions[op.label]
        operands = function.params.pack(builder, picked(node.operands, function.entering))
        results = function.results.variables()
        builder.keep(Node(op, [site.row, *operands], results, (), regions, node.location))
        _define(builder, node.results, function.leaving, function.results.unpack(results))

    def function(self, frame: Frame, node: Node, label: int, body: Region) -> Region:
        entering, leaving = (positions_in(v, self.wanted) for v in (body.params, node.results))
        params = ops.Carries(picked(body.params, entering), body.params)
        results = ops.Carries(picked(node.results, leaving), node.results)
        self.functions[label] = _Function(entering, params, leaving, results)
        row, variables = Var(INDEX, "row"), params.variables()
        return self.region(
            self.residuals.open(body, frame, node),
            [row, *variables],
            lambda b: _define(b, body.params, entering, params.unpack(variables)),
            lambda b: results.pack(b, picked(body.results, leaving)),
            lambda _: row,
        )

    def checkpoint(self, builder: Builder, node: Node) -> None:
        """The arm's known part runs again, from the values that it started with."""
        (arm,), positions = node.regions, positions_in(node.results, self.wanted)
        planner, inner = _Planner(self.linear, self.wanted), Builder()
        frame, results = planner.residuals.open(arm, None, None), picked(node.results, positions)
        planner.nodes(inner, frame)
        pairs = zip(picked(arm.results, positions), results, strict=True)
        yields = [ops.checked_cast(inner, v, result.shape, UNREPEATABLE) for v, result in pairs]
        again = Region((), [*without_prints(planner.record(frame)), *inner.block.nodes], yields)
        arrays = [v for v in again.uses - self.linear if v.shape and is_inexact(v)]
        arrays.sort(key=lambda var: var.key)
        outer = Builder()
        outer.location = node.location
        hidden = [
            outer.emit(ops.Barrier(), [a], a.type, identity_index(len(a.shape))) for a in arrays
        ]
        again = Cloning(arrays, hidden).region(again)
        region = Region((), [*outer.block.nodes, *again.nodes], again.results)
        builder.keep(node.replace(results=results, regions=[region]))


def _define(
    builder: Builder, variables: Sequence[Var], positions: Sequence[int], values: Sequence[Operand]
) -> None:
    for k, value in zip(positions, values, strict=True):
        ops.define(builder, variables[k], value)
