"""Rewrites each job as jobs that Catalyst runs with qiln's statistics.

A Catalyst device follows one path through the mid-circuit measurements, however many shots it has.
So a job that has both becomes a loop over jobs of one shot:

    %mean: f64 = job<label='coin'> i64(1), i64(100)
      { ... collapse ... observe<kind='expval', source='value'> ... }

becomes

    %sum: f64 = for [100] f64(0.0)
      (%i: i64, %total: f64) {
        %one: f64 = job<label='coin'> i64(1), i64(1)
          { ... collapse ... }
        %more: f64 = add %total, %one
        yield %more
      }
    %mean: f64 = divide %sum, f64(100.0)

A job that postselects may also get a `while` loop, which runs it until the outcomes are the wanted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from qiln import ir, ops
from qiln.exporters.mlir.catalyst_measurements import Readout, variance
from qiln.exporters.mlir.lightning_gates import FoldingBuilder, Gates
from qiln.exporters.mlir.modifiers import Flattening
from qiln.ir import BOOL, ONE, Node, Operand, Program, Region, Size, Type, Var
from qiln.ops import FinalKind, Term, final_of
from qiln.optimize.core import Rewriter

_MAX_TRIES = 1_000_000
_NEVER = ir.Failure(
    ValueError, "postselection on an outcome of probability zero, or too close to it"
)


def expand_jobs(program: Program) -> Program:
    return _Expansion().program(program)


def _one_shot(node: Node) -> Node:
    """The measurement that each shot makes. A variance needs the samples themselves."""
    final, (dtype, shape) = final_of(node), node.result.type
    if final.kind is FinalKind.var:
        final, shape = replace(final, kind=FinalKind.sample), (ONE, *shape)
        dtype = (
            final.subject.value.dtype if isinstance(final.subject, ops.finals.OfValue) else dtype
        )
    elif final.kind.is_per_shot:
        shape = (ONE, *shape[1:])
    return node.replace(op=ops.Observe(*final.attributes), results=[Var(Type(dtype, shape))])


def _has_outer_sizes(values: Sequence[Operand], nodes: Sequence[Node]) -> bool:
    """Whether a loop around the nodes can carry the values, since their shapes are known before."""
    sizes = ir.variables_in(size for value in values for size in value.shape)
    return Region((), nodes, ()).defines.isdisjoint(sizes)


class _Expansion(Rewriter):
    builder: FoldingBuilder

    def __init__(self) -> None:
        super().__init__()
        self.builder = FoldingBuilder()

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        op, builder = node.op, self.builder
        if not isinstance(op, ops.Job):
            return None
        body, shots = node.body, ir.size_of(node.operands[1])
        inside = {type(each.op) for each in body.walk()}
        if ops.Job in inside or ops.outer_calls(node):
            builder.refuse("Catalyst has one device at a time, but this job calls another QNode")
        collapses = ops.Collapse in inside
        if collapses and op.averages and shots == 0:
            builder.refuse(
                "Catalyst samples mid-circuit measurements, but this job is the exact average over "
                "them. Give it shots, or leave out mcm_method"
            )
        nodes = self.hoist(body.nodes)
        requests = [each for each in nodes if isinstance(each.op, ops.Observe)]
        nodes = [each for each in nodes if not isinstance(each.op, ops.Observe)]
        defined = Region((), nodes, ()).defines
        values = list(dict.fromkeys(result for result in body.results if result in defined))
        if collapses and shots != 0:
            if values or any(final_of(each).kind.reads_state for each in requests):
                builder.refuse(
                    "with shots, this job gives a value or a state that differs from shot to shot. "
                    "Return a sample of it"
                )
            results = self.shot_by_shot(node, nodes, requests, shots)
        else:
            results = self.once(node, nodes, values, requests, shots)
        found = dict(zip([*values, *(each.result for each in requests)], results, strict=True))
        return [found.get(result, result) for result in body.results]

    def hoist(self, nodes: Sequence[Node]) -> list[Node]:
        """Emit what needs no device, such as the sizes of the results, and give the rest."""
        kept, inner = [], set[Var]()
        for node in nodes:
            if ir.Effect.QUANTUM in node.effects or not inner.isdisjoint(node.uses):
                kept.append(node)
                inner.update(node.results)
            else:
                self.builder.keep(node)
        return kept

    def once(
        self,
        job: Node,
        nodes: Sequence[Node],
        values: Sequence[Operand],
        requests: Sequence[Node],
        shots: Size,
    ) -> Sequence[Operand]:
        """These values and the results of the requests, from one run that is not discarded."""
        builder, qubits = self.builder, job.operands[0]
        operands = [qubits, ops.size(builder, shots)]
        with builder.inside() as block:
            flattening = Flattening(Gates(builder, qubits), Region((), nodes, ()))
            flattening.nodes(nodes)
            measured = Readout(builder, qubits, None if shots == 0 else shots).results(requests)
        valid, builder.location = flattening.carries.get("valid"), job.location
        yielded = [*([] if valid is None else [valid]), *values, *measured]
        if valid is not None and not _has_outer_sizes(yielded, nodes):
            builder.refuse("this job postselects, and the size of a result depends on its outcomes")
        # A result's shape may mention an earlier result, which has another name outside the job.
        renaming, results = ir.Renaming(), []
        for value in yielded:
            results.append(Var(value.type.substitute(renaming.sizes)))
            if isinstance(value, Var) and value in values:
                renaming.bind(value, results[-1])
        run = Node(job.op, operands, results, (), [block.region((), yielded)], job.location)
        return builder.add(run) if valid is None else self.until_valid(run)

    def until_valid(self, run: Node) -> Sequence[Operand]:
        builder, types = self.builder, [Type(BOOL), *(each.type for each in run.results[1:])]
        with builder.inside() as block:
            valid, *found = builder.add(run)
            again = ops.ufunc(builder, "invert", valid)
        body = block.region([Var(ir.INDEX, "tries"), *map(Var, types)], [again, *found])
        initial = [ir.TRUE, *(ops.zeros(builder, *type) for type in types[1:])]
        limit, results = [Size.of(_MAX_TRIES)], list(map(Var, types))
        builder.add(Node(ops.Loop(True), initial, results, limit, [body], run.location))
        Term(builder, results[0]).invert().require(_NEVER)
        return results[1:]

    def shot_by_shot(
        self, job: Node, nodes: Sequence[Node], requests: Sequence[Node], shots: Size
    ) -> Sequence[Operand]:
        """A loop of one-shot jobs. It stacks their samples, and adds up their other results."""
        builder, singles = self.builder, list(map(_one_shot, requests))
        is_stacked = [final_of(each).kind.is_per_shot for each in singles]
        if not _has_outer_sizes([each.result for each in singles], nodes):
            builder.refuse("with shots, the size of a result of this job depends on its outcomes")

        def step(shot: Size, *totals: Operand) -> list[Operand]:
            found, results = self.once(job, nodes, (), singles, ONE), []
            for total, value, stacks in zip(totals, found, is_stacked, strict=True):
                if stacks:
                    row, *others = ir.identity_index(len(value.shape))
                    results.append(ops.update(builder, total, (row + shot, *others), value))
                else:
                    results.append(ops.ufunc(builder, "add", total, value))
            return results

        initial = []
        for single, stacks in zip(singles, is_stacked, strict=True):
            dtype, shape = single.result.type
            initial.append(ops.zeros(builder, dtype, (shots, *shape[1:]) if stacks else shape))
        totals, results = ops.for_range(builder, shots, initial, step), []
        for request, total in zip(requests, totals, strict=True):
            kind, term = final_of(request).kind, Term(builder, total)
            if not kind.is_per_shot:
                term = variance(term) if kind is FinalKind.var else term / term.size(shots)
            results.append(term.operand)
        return results
