"""Traces a QNode for `export`, which keeps its measurements and shots as the user wrote them."""

from __future__ import annotations

from typing import Any

import numpy as np

from qiln import ops
from qiln.api.staging import Span
from qiln.api.values import fresh, operand_of
from qiln.ir import COMPLEX128, FLOAT64, INT64, Size, Type
from qiln.quantum.circuits import without
from qiln.quantum.devices import Run, running
from qiln.quantum.execution import EXACT, Execution
from qiln.quantum.measurements import Measurement, map_measurements
from qiln.quantum.operations import operands_of
from qiln.quantum.readout import SAMPLED
from qiln.trace.tracers import as_size, integer


class Export(Execution):
    def result(self) -> Any:
        settings, known = self.settings, len(self.learnt.wires)
        run, span = Run(settings.device, self.learnt.wires, None), Span()
        token = running.set(run)
        try:
            result = map_measurements(self.observed, self.body())
        finally:
            running.reset(token)
        self.settle_wires(known)
        span.replace(without(span.nodes, run.withdrawn))
        labels = () if run.labels in (None, tuple(range(len(run.labels or ())))) else run.labels
        job = ops.Job(
            self.name, tuple(map(str, labels or ())), settings.mcm_method in EXACT, settings.passes
        )
        span.enclose(job, operands_of([run.count, 0 if self.shots is None else self.shots], INT64))
        return result

    def observed(self, leaf: Any) -> Any:
        self.collect(leaf, [], None)
        if not isinstance(leaf, Measurement):
            return leaf
        kind, source, data = leaf.kind, leaf.source, list(map(operand_of, leaf.data))
        first = data[0]
        if kind in SAMPLED:
            row = first.shape if source in ("wires", "value") else ()
            dtype = {"wires": INT64, "value": first.dtype}.get(source, FLOAT64)
            type = Type(dtype, (as_size(self.shots), *row))
        elif kind in ("expval", "var"):
            type = Type(FLOAT64, first.shape if source == "value" else ())
        else:
            length = as_size(np.left_shift(1, integer((*first.shape, Size.of(1))[0])))
            shape = (length,) * (1 + (kind == "density_matrix"))
            type = Type(FLOAT64 if kind == "probs" else COMPLEX128, shape)
        return fresh(self.trace.emit(ops.Observe(kind, source), data, type))
