"""`export`: a call as text for another tool."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from qiln import ops
from qiln.api.pipeline import PASSES
from qiln.api.programs import capturing, flat_values
from qiln.inspection.lifting import as_job
from qiln.inspection.watching import settings_of
from qiln.ir import CompileError, Node, Program, size_of, tree
from qiln.optimize import resolve_platform, without_ownership

FORMATS = ("mlir", "qasm3", "qir")


def _measures_in_each_shot(node: Node) -> bool:
    return (
        isinstance(node.op, ops.Job)
        and size_of(node.operands[1]) != 0
        and any(isinstance(inner.op, ops.Collapse) for inner in node.regions[0].walk())
    )


def _ranks(program: Program) -> list[int | None]:
    return [
        len(program.body.results[leaf.position].shape) if isinstance(leaf, tree.Leaf) else None
        for leaf in tree.leaves(program.returns)
    ]


def _require_no_plain_values(program: Program, simulated: Callable[[], Program]) -> None:
    """qiln stacks a QNode's plain values over the shots that measure, and a job does not."""
    if job := next(filter(_measures_in_each_shot, program.body.walk()), None):
        pairs = zip_longest(_ranks(program), _ranks(simulated()))
        if any(wanted is not None and found != wanted for found, wanted in pairs):
            raise CompileError(
                "cannot export to MLIR: with shots and mid-circuit measurements, a plain value "
                "that a QNode returns is kept from shot to shot. Return a sample of it",
                job.location,
            )


def exported(program: Program, format: str, values: Callable[[], Sequence[Any]]) -> str:
    # Each exporter is slow to import, and few programs need one.
    if format == "mlir":
        from qiln.exporters.mlir import export_mlir

        return export_mlir(program)
    if format == "qir":
        from qiln.exporters.qir import export_qir

        return export_qir(program, values())
    from qiln.exporters.qasm import export_qasm

    return export_qasm(program, values())


def export(function: Callable[..., Any] | Program, format: str) -> Callable[..., str]:
    """`export(f, format)(*args)` is the call as text in "mlir", "qasm3" or "qir".

    An MLIR module takes the arguments when it runs. The other two have these ones built in.
    """
    if format not in FORMATS:
        raise ValueError(f"the format must be one of {list(FORMATS)}, not {format!r}")
    passes: list[list[str]] = []
    if not isinstance(function, Program):
        signature, options, passes = settings_of(function)
        capture, simulate = (
            capturing(function, signature, replace(options, standalone=True, exporting=exporting))
            for exporting in (True, False)
        )

    def text(*args: Any, **kwargs: Any) -> str:
        if isinstance(function, Program):
            program = as_job(function)
        else:
            program = capture(*args, **kwargs)
            if format == "mlir":
                _require_no_plain_values(program, lambda: simulate(*args, **kwargs))
        program = resolve_platform(without_ownership(program))
        for name, *_ in (["apply-transform-sequence"], *passes):
            program = PASSES[name](program)
        return exported(program, format, lambda: flat_values(program, args, kwargs))

    return text
