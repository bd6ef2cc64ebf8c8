"""A compiled function's stages as text, and recompiling from edited text."""

from __future__ import annotations

from types import MethodType
from typing import Any

from qiln.api.jit.compiled import Compiled
from qiln.api.jit.compiling import compiling
from qiln.api.jit.dumps import as_mlir, end_name, stage_name
from qiln.api.jit.variants import Variant
from qiln.ir import CompileError, VerifyError
from qiln.optimize import Stage, require_same_interface


def _compiled(given: Any) -> Compiled[..., Any]:
    function = given.__func__ if isinstance(given, MethodType) else given
    if not isinstance(function, Compiled):
        raise TypeError(f"expected a function that jit has made, not {given!r}")
    return function


def _find(function: Compiled[..., Any], wanted: str | int) -> Stage:
    stages, names = function._latest_variant().stages, dict[str | int, Stage]()
    for stage in stages:
        names[stage_name(stage)] = stage
        # The traced program and the end of each pipeline also have short names and a number.
        if stage.is_end or stage.last is None:
            own = (stage.pipeline, end_name(stage)) if stage.last else ("traced", "mlir")
            names |= dict.fromkeys([stage.number, *own], stage)
    if wanted not in names:
        ends = ", ".join(repr(stage.pipeline) for stage in stages if stage.is_end)
        raise ValueError(
            f"there is no stage {wanted!r}. There are 'traced', {ends}, "
            f"and each pass by the name of its dump, such as {stage_name(stages[-1])!r}"
        )
    return names[wanted]


def get_compilation_stage(fn: Any, stage: str | int, format: str = "qiln") -> str:
    """The latest variant's text at a stage, as `keep_intermediate` would write it.

    Args:
        stage: "traced" or 0 for what the first pass receives, a pipeline's name or number for its
            end, or the path of a pass's dump without its extension.
        format: "qiln" or "mlir".
    """
    if format not in ("qiln", "mlir"):
        raise ValueError(f"format must be 'qiln' or 'mlir', not {format!r}")
    return (str if format == "qiln" else as_mlir)(_find(_compiled(fn), stage).program)


def replace_ir(fn: Any, stage: str | int, new_ir: str) -> None:
    """Compile the latest variant again, from this `.qiln` text in place of the stage."""
    function = _compiled(fn)
    from qiln.text import parse  # Few programs need the parser.

    found, program = _find(function, stage), parse(new_ir)
    try:
        require_same_interface(found.program, program)
    except VerifyError as error:
        raise CompileError(f"the text does not fit the function: {error}") from None
    with compiling(function._options.limits):
        old = function._latest_variant()
        earlier = [s for s in old.stages if (s.number, s.step) < (found.number, found.step)]
        variant = Variant(old.traced, earlier, is_strict=old.is_strict)
        function._build(variant, found._replace(program=program), replaced=old.entry)
