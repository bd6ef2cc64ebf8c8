"""Names the passes, groups them into pipelines, and runs them.

A user's pipelines may hold any passes in any order. `stages` then adds what the back end still
needs, and verifies each program that a user's pass gives.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple

from qiln import ops
from qiln.ir import (
    Cloning,
    CompileError,
    DType,
    Node,
    Operand,
    Program,
    Region,
    VerifyError,
    tree,
    verify,
)
from qiln.optimize.array import (
    expand_powers,
    fuse,
    join_shifted_sums,
    scalarize,
    select_under_masks,
)
from qiln.optimize.checks import hoist_checks, peel_ends, remove_checks, simplify_divisions
from qiln.optimize.circuits import peephole
from qiln.optimize.core import eliminate_dead_code, simplify
from qiln.optimize.loops import (
    compare_squares,
    iterate_elements,
    reserve_appends,
    schedule_loops,
    settle_flags,
    unroll_short_loops,
)
from qiln.optimize.lower import expand_products, lower, resolve_platform, without_ownership
from qiln.optimize.memory import allocate_on_stack, bufferize
from qiln.optimize.nests import fuse_loops, promote_accumulators, restructure_nests
from qiln.optimize.products import find_positions, fold_products, share_matrix_passes
from qiln.optimize.recurrences import forward_stores, overlap_recurrences, replace_inductions
from qiln.optimize.stencils import block_rows, stage_stencils, tile_in_time

Function = Callable[[Program], Program]
Pipelines = Sequence[tuple[str, Sequence[str | Function]]]


def _lower_for(has_blas: Callable[[DType], object], program: Program) -> Program:
    """`lower` leaves matrix products for BLAS. Without a BLAS, they become sums."""
    program = lower(program)
    products = (node for node in program.body.walk() if isinstance(node.op, ops.MatMul))
    if all(has_blas(node.result.dtype) for node in products):
        return program
    return lower(expand_products(program))


def _decompose(body: Region, *names: str) -> Region:
    from qiln.optimize.synthesis import decompose  # Few programs need its tables.

    return decompose(body, *names)


_CIRCUIT_PASSES: dict[str, Callable[..., Region]] = {
    "cancel-inverses": peephole.cancel_inverses,
    "merge-rotations": peephole.merge_rotations,
    "combine-global-phases": peephole.combine_global_phases,
    "decompose": _decompose,
}


def with_passes_applied(node: Node, passes: Sequence[Sequence[str]] | None = None) -> Node:
    """The circuit node after these passes. By default, those attached to its QNode are run."""
    op, body = node.op, node.body
    assert isinstance(op, ops.Circuit | ops.Job)
    for name, *arguments in op.passes if passes is None else passes:
        if name not in _CIRCUIT_PASSES:
            raise CompileError(f"there is no circuit pass {name!r}", node.location)
        body = _CIRCUIT_PASSES[name](body, *arguments)
    return node.replace(op=replace(op, passes=()) if passes is None else op, regions=[body])


def _on_circuits(passes: Sequence[Sequence[str]] | None, program: Program) -> Program:
    def changed(region: Region) -> Region:
        nodes = [
            n.replace(regions=list(map(changed, n.regions))) if n.regions else n
            for n in region.nodes
        ]
        nodes = [with_passes_applied(n, passes) if n.op.contains else n for n in nodes]
        return Region(region.params, nodes, region.results)

    found = (node.op for node in program.body.walk() if node.op.contains)
    needed = any(passes or getattr(op, "passes", ()) for op in found)
    return replace(program, body=changed(program.body)) if needed else program


PASSES: dict[str, Function] = {
    "apply-transform-sequence": partial(_on_circuits, None),
    **{name: partial(_on_circuits, [[name]]) for name in _CIRCUIT_PASSES if name != "decompose"},
    "resolve-platform": resolve_platform,
    "simplify": simplify,
    "eliminate-dead-code": eliminate_dead_code,
    "compare-squares": compare_squares,
    "settle-flags": settle_flags,
    "unroll-short-loops": unroll_short_loops,
    "reserve-appends": reserve_appends,
    "expand-powers": expand_powers,
    "select-under-masks": select_under_masks,
    "lower": lower,
    "scalarize": scalarize,
    "join-shifted-sums": join_shifted_sums,
    "fold-products": fold_products,
    "share-matrix-passes": share_matrix_passes,
    "find-positions": find_positions,
    "fuse": fuse,
    "replace-inductions": replace_inductions,
    "peel-ends": peel_ends,
    "remove-checks": remove_checks,
    "hoist-checks": hoist_checks,
    "restructure-nests": restructure_nests,
    "fuse-loops": fuse_loops,
    "promote-accumulators": promote_accumulators,
    "iterate-elements": iterate_elements,
    "tile-in-time": tile_in_time,
    "stage-stencils": stage_stencils,
    "block-rows": block_rows,
    "simplify-divisions": simplify_divisions,
    "overlap-recurrences": overlap_recurrences,
    "forward-stores": forward_stores,
    "bufferize": lambda program: bufferize(without_ownership(program)),
    "schedule-loops": schedule_loops,
    "allocate-on-stack": allocate_on_stack,
    "drop-ownership": without_ownership,
}
_ALIASES = {"canonicalize": "simplify", "cse": "simplify", "dce": "eliminate-dead-code"}
_NEEDED: Sequence[str] = ("resolve-platform", "lower", "fuse", "bufferize", "schedule-loops")
"""The back end takes what has been through these, in this order."""
_REQUIRED = ("drop-ownership", *_NEEDED[:3], "eliminate-dead-code", *_NEEDED[3:])
_KEEPS_FUSED = {
    "unroll-short-loops",
    "compare-squares",
    "eliminate-dead-code",
    "replace-inductions",
    "peel-ends",
    "remove-checks",
    "hoist-checks",
    "restructure-nests",
    "fuse-loops",
    "promote-accumulators",
    "iterate-elements",
    "tile-in-time",
    "stage-stencils",
    "block-rows",
    "simplify-divisions",
    "overlap-recurrences",
}
"""The passes that may come between `fuse` and `bufferize`."""
_KEEPS_BUFFERIZED = {"forward-stores", "allocate-on-stack"}
"""The passes that may come after `bufferize`."""


def default_pipelines() -> list[tuple[str, list[str | Function]]]:
    """The standard `pipelines` of `jit`, as a new list."""
    cleaning: list[str | Function] = ["simplify", "eliminate-dead-code"]
    return [
        ("circuits", ["apply-transform-sequence"]),
        ("cleaning", ["resolve-platform", *cleaning]),
        (
            "lowering",
            [
                "expand-powers",
                "select-under-masks",
                "fold-products",
                "lower",
                *cleaning,
                "join-shifted-sums",
                "share-matrix-passes",
                "find-positions",
            ],
        ),
        (
            "fusion",
            [
                "settle-flags",
                "reserve-appends",
                "scalarize",
                "fuse",
                "eliminate-dead-code",
                "replace-inductions",
                "peel-ends",
                "remove-checks",
                "hoist-checks",
                "unroll-short-loops",
                "restructure-nests",
                "fuse-loops",
                "promote-accumulators",
                "iterate-elements",
                "compare-squares",
                "tile-in-time",
                "stage-stencils",
                "block-rows",
                "simplify-divisions",
                "overlap-recurrences",
            ],
        ),
        ("bufferization", ["bufferize", "schedule-loops", "forward-stores", "allocate-on-stack"]),
    ]


class Pass(NamedTuple):
    name: str
    function: Function
    is_users: bool = False

    @property
    def title(self) -> str:
        words = re.findall(r"[^\W_]+", self.name)
        return "".join(word[0].upper() + word[1:] for word in words).removesuffix("Pass") + "Pass"


class Pipeline(NamedTuple):
    name: str
    passes: tuple[Pass, ...]


def _passes(given: Any) -> Iterator[Pass]:
    if callable(given):
        name = getattr(getattr(given, "func", given), "__name__", type(given).__name__)
        yield Pass(name, given, is_users=True)
        return
    if not isinstance(given, str):
        raise TypeError(f"a pass is a name or a function from Program to Program, not {given!r}")
    # MLIR's spelling of a pipeline, such as "builtin.module(cse, dce)", is accepted too.
    for spelled in re.sub(r"(builtin\.module|func\.func)\(|\)", "", given).split(","):
        name = spelled.strip().replace("_", "-")
        if (name := _ALIASES.get(name, name)) not in PASSES:
            from difflib import get_close_matches  # Slow to import.

            near = get_close_matches(name[:99], PASSES)
            advice = (
                f"Near matches: {', '.join(near)}" if near else f"There are: {', '.join(PASSES)}"
            )
            if name == "decompose":
                advice = "It needs a gate set: put qiln.passes.decompose(gate_set) on the QNode"
            raise ValueError(f"there is no pass {spelled.strip()!r}. {advice}")
        yield Pass(name, PASSES[name])


def resolved(pipelines: Pipelines | None) -> tuple[Pipeline, ...]:
    """Check a user's pipelines and look up their passes. None stands for the default ones."""
    found = []
    for entry in default_pipelines() if pipelines is None else pipelines:
        match entry:
            case (str(name), [*passes]):
                found.append(Pipeline(name, tuple(p for each in passes for p in _passes(each))))
            case _:
                raise TypeError(f"a pipeline is a name and a list of passes, not {entry!r}")
    return tuple(found)


def circuit_passes(pipelines: Sequence[Pipeline]) -> list[list[str]]:
    """The circuit passes that the pipelines name before `lower`, which removes the gates."""
    names = (each.name for _, passes in pipelines for each in passes if not each.is_users)
    return [[name] for name in takewhile("lower".__ne__, names) if name in _CIRCUIT_PASSES]


class Stage(NamedTuple):
    """The program after pass number `step` of pipeline `number`, which both count from 1."""

    program: Program
    number: int = 0
    pipeline: str = ""
    step: int = 0
    last: Pass | None = None
    is_end: bool = False


def require_same_interface(old: Program, new: Program) -> None:
    """A pass must keep the calling convention, which the guards and the entry point rely on."""
    convention = attrgetter("written", "strided", "rows", "forms")
    if convention(old) != convention(new):
        raise VerifyError("the number, forms, layouts or writes of parameters and results differ")
    sizes = Cloning(old.sizes[: len(new.sizes)], new.sizes[: len(old.sizes)]).sizes
    if [p.type.substitute(sizes) for p in old.body.params] != [p.type for p in new.body.params]:
        raise VerifyError("the parameters have other types")
    kinds = [[(r.dtype, len(r.shape)) for r in each.body.results] for each in (old, new)]
    if kinds[0] != kinds[1]:
        raise VerifyError("the results have other dtypes or ranks")
    if _named(old.arguments, new.body.params) != _named(new.arguments, new.body.params):
        raise VerifyError("`arguments` must name the parameters in the same order as before")
    if _named(old.returns, new.body.results) != _named(new.returns, new.body.results):
        raise VerifyError("`returns` must name the yielded values in the same order as before")


def _named(pytree: Any, operands: Sequence[Operand]) -> list[Operand]:
    """The caller passes and takes values by position, whatever a program's own trees say."""
    return [operands[leaf.position] for leaf in tree.leaves(pytree) if isinstance(leaf, tree.Leaf)]


def _run(each: Pass, program: Program, checks: bool) -> Program:
    try:
        result = each.function(program)
    except Exception as error:
        if isinstance(error, CompileError | NotImplementedError) and not each.is_users:
            raise
        raise CompileError(
            f"the pass {each.name} failed: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(result, Program):
        raise CompileError(f"the pass {each.name} gave {type(result).__name__}, not a Program")
    try:
        if result is not program and (checks or each.is_users):
            verify(result)
            require_same_interface(program, result)
    except VerifyError as error:
        raise CompileError(f"the pass {each.name} broke the program: {error}") from None
    return result


def stages(
    start: Stage,
    pipelines: Sequence[Pipeline],
    finishes: bool,
    checks: bool = False,
    has_blas: Callable[[DType], object] = lambda dtype: True,
) -> Iterator[Stage]:
    """Run the passes that come after `start`, and give the stage after each.

    Args:
        finishes: Add a last pipeline if the others leave a program that the back end cannot take.
        checks: Verify the program after qiln's own passes too.
        has_blas: Whether the back end has a matrix product for a dtype.
    """
    program, needed = start.program, _NEEDED
    if finishes:
        required = tuple(Pass(name, PASSES[name]) for name in _REQUIRED)
        pipelines = [*pipelines, Pipeline("required", required)]
    for number, (name, passes) in enumerate(pipelines, 1):
        if finishes and number == len(pipelines):
            if not needed:
                return
            passes = passes if "bufferize" in needed else passes[-1:]
            number = max(number, start.number + 1)  # The start may itself be in such a pipeline.
        for step, each in enumerate(passes, 1):
            if (number, step) > (start.number, start.step):
                if each.function is lower and not each.is_users:
                    each = each._replace(function=partial(_lower_for, has_blas))
                before, program = program, _run(each, program, checks)
                needed = _still_needed(needed, each, program is not before)
                yield Stage(program, number, name, step, each, step == len(passes))


def _still_needed(needed: Sequence[str], each: Pass, has_changed: bool) -> Sequence[str]:
    """What is left of `_NEEDED` after a pass. One that may have undone earlier work resets it."""
    if not each.is_users and needed and each.name == needed[0]:
        return needed[1:]
    # Any of qiln's passes may come before fusion, but only some after it.
    harmless = _KEEPS_FUSED if "bufferize" in needed else _KEEPS_BUFFERIZED
    is_safe = "fuse" in needed or each.name in harmless
    return needed if not has_changed or (is_safe and not each.is_users) else _NEEDED


def optimize(program: Program) -> Program:
    *_, last = stages(Stage(program), resolved(None), finishes=True)
    return last.program
