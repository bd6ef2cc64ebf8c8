"""Traces a QNode for `export`, which keeps its measurements and shots as the user wrote them."""

from __future__ import annotations

from functools import partial
from typing import Any

from qiln import ops
from qiln.api.core import Span, fresh, is_value, operand_of
from qiln.ir import INT64, walk
from qiln.ops import FinalKind, FinalMeasurement, finals
from qiln.quantum.devices import Run
from qiln.quantum.execution import EXACT, Execution
from qiln.quantum.known_arrays import operands_of
from qiln.quantum.measurements import Measurement, map_measurements
from qiln.quantum.tracing import without
from qiln.trace.core import Tracer, as_size


class Export(Execution):
    def results(self) -> list[Any]:
        return list(map(self.job, self.counts))

    def job(self, shots: Any) -> Any:
        self.shots = shots
        if self.trace.derivatives.count:
            self.trace.refuse("the gradient of a circuit cannot be exported. Export the circuit")
        settings, known = self.settings, len(self.learnt.wires)
        run, span = Run(settings.device, self.learnt.wires, None), Span()
        with run.open():
            result = self.body()
            nodes = [n for n in walk(span.nodes) if type(n.op) is ops.Collapse]
            each_shot = shots is not None and bool(nodes)
            # A second operand is the outcome to postselect.
            self.drops = each_shot and settings.drops_shots and any(n.operands[1:] for n in nodes)
            result = map_measurements(partial(self.observed, each_shot), result)
        self.settle_wires(run, known)
        span.replace(without(span.nodes, run.withdrawn))
        job = ops.Job(self.name, run.shown_labels, settings.mcm_method in EXACT, settings.passes)
        span.enclose(job, operands_of([run.count, 0 if shots is None else shots], INT64))
        return result

    def observed(self, each_shot: bool, leaf: Any) -> Any:
        self.collect(leaf, [], None)
        if each_shot and is_value(leaf):
            # A plain value is stacked over the shots, as a sample of it is.
            final = FinalMeasurement(FinalKind.sample, finals.OfValue(operand_of(leaf)))
            return fresh(ops.observe(self.trace, final, as_size(self.shots)))
        if isinstance(leaf, Tracer):
            # A view or a size is computed where it is first read, which must be inside the job.
            return fresh(operand_of(leaf))
        if not isinstance(leaf, Measurement):
            return leaf
        if self.drops and leaf.kind.is_per_shot:
            self.trace.refuse(
                "an export cannot drop the shots that fail a postselection. "
                "Pass postselect_mode='fill-shots' to the QNode"
            )
        shots = as_size(0 if self.shots is None else self.shots)
        return fresh(ops.observe(self.trace, leaf.mapped(operand_of), shots))
