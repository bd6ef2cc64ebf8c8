"""`export`: a call as text for another tool."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from qiln.api.jit import capturing, flat_values
from qiln.exporters.core import without_objects
from qiln.inspection.lifting import as_job
from qiln.inspection.promotion import with_promoted_results
from qiln.inspection.watching import settings_of
from qiln.ir import Program
from qiln.optimize import PASSES, resolve_platform, without_ownership

FORMATS = ("mlir", "qasm3", "qir")


def exported(program: Program, format: str, values: Callable[[], Sequence[Any]]) -> str:
    program = without_objects(program)
    # Each exporter is slow to import, and few programs need one.
    if format == "mlir":
        from qiln.exporters.mlir import export_mlir

        return export_mlir(with_promoted_results(program))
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
        capture = capturing(function, signature, replace(options, standalone=True, exporting=True))

    def text(*args: Any, **kwargs: Any) -> str:
        program = as_job(function) if isinstance(function, Program) else capture(*args, **kwargs)
        program = resolve_platform(without_ownership(program))
        # The QNodes' own passes run first, and then those of the function's pipelines.
        for name, *_ in (["apply-transform-sequence"], *passes):
            program = PASSES[name](program)
        return exported(program, format, lambda: flat_values(program, args, kwargs))

    return text
