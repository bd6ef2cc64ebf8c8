"""`export`: a call as text for another tool."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qiln import ops
from qiln.api.jit import capturing, flat_values
from qiln.inspection.lifting import as_job
from qiln.inspection.promotion import with_promoted_results
from qiln.inspection.watching import settings_of
from qiln.ir import CompileError, Node, Program, is_object
from qiln.optimize import PASSES, resolve_platform, without_ownership
from qiln.optimize.core import eliminate_dead_code

FORMATS = ("mlir", "qasm3", "qir")


def _object_users(program: Program) -> list[Node]:
    nodes = program.body.walk()
    return [node for node in nodes if any(map(is_object, (*node.operands, *node.results)))]


def _without_objects(program: Program) -> Program:
    """The program without its unused objects, or a `CompileError` that names a call into Python."""
    takes_objects = any(map(is_object, program.body.params))
    if not takes_objects and not _object_users(program):
        return program
    program = eliminate_dead_code(program)
    users = _object_users(program)
    if not takes_objects and not users:
        return program
    advice = "Compute it outside the exported function"
    for node in (*users, *program.body.walk()):
        if isinstance(node.op, ops.Host):
            message = f"cannot export {node.op.label}, which runs in Python. {advice}"
            raise CompileError(message, node.location)
    message = f"cannot export {program.name}, which handles a Python object. {advice}"
    raise CompileError(message, users[0].location if users else None)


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
        exported = _without_objects(program)
        # Each exporter is slow to import, and few programs need one.
        if format == "mlir":
            from qiln.exporters.mlir import export_mlir

            return export_mlir(with_promoted_results(exported))
        values = flat_values(program, args, kwargs)
        if format == "qir":
            from qiln.exporters.qir import export_qir

            return export_qir(exported, values)
        from qiln.exporters.qasm import export_qasm

        return export_qasm(exported, values)

    return text
