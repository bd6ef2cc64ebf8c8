"""What the compiler did with each line of a function, in plain words."""

from __future__ import annotations

import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator

from qiln import ops
from qiln.analysis import Dependent, is_declared_parallel, plan_loop
from qiln.ir import Location, Node, PerformanceWarning, Region
from qiln.native.cpu import Executable
from qiln.trace import Traced


class Explanation(str):
    """Text that a prompt or a notebook shows without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def warn_of_fallbacks(traced: Traced, warned: set[str]) -> None:
    """Warn of each function that runs in Python, unless it is in `warned`, and add it there."""
    for name, ((file, line, _), runs_in, reason) in traced.fallbacks.items():
        if name not in warned:
            message = f"{name} has no native form here, so it is called in {runs_in} at run time"
            message += f": {reason}" if reason else ""
            warnings.warn_explicit(message, PerformanceWarning, file, line)
            warned.add(name)


def warn_of_serial_loops(executable: Executable) -> None:
    for loop in filter(is_declared_parallel, _outside_cold_loops(executable.program.body)):
        assert isinstance(loop.op, ops.Loop)
        try:
            if not (loop.op.threaded or loop.op.as_kernel):
                plan_loop(loop, loop.op)
        except Dependent as reason:
            message = f"this prange loop runs on one thread, because {reason}"
            warnings.warn_explicit(message, PerformanceWarning, *loop.location[:2])


def _kernel(node: Node, lanes: int, is_threaded: bool) -> Iterator[tuple[Location, str]]:
    how = [f"{lanes} elements at a time"] if lanes > 1 else []
    how += ["threaded if large"] if is_threaded else []
    if not isinstance(node.op, ops.Kernel):
        yield node.location, ", ".join(["a loop whose checks are made before it starts", *how])
        return
    steps = [step for step in node.regions[0].nodes if not isinstance(step.op, ops.View)]
    # Each reduction among the outputs counts as an operation too.
    count = len(steps) + sum(kind not in (ops.NEW, ops.INTO) for kind in node.op.outputs)
    what = f"{count} operations are fused into one pass" if count > 1 else "one pass"
    yield node.location, ", ".join([what, *how])
    for step in steps:
        if step.location != node.location:
            yield step.location, f"fused into the pass of line {node.location.line}"


def _outside_cold_loops(region: Region) -> Iterator[Node]:
    for node in region.nodes:
        if not (isinstance(node.op, ops.Loop) and node.op.cold):
            yield node
            for inner in node.regions:
                yield from _outside_cold_loops(inner)


def _remarks(traced: Traced, executable: Executable) -> Iterator[tuple[Location, str]]:
    for name, (location, runs_in, why) in traced.fallbacks.items():
        yield location, f"{name} is sent to {runs_in} at run time" + (f": {why}" if why else "")
    yield from executable.program.remarks
    announced = {(name, each.location) for name, each in traced.fallbacks.items()}
    for node in _outside_cold_loops(executable.program.body):
        if node in executable.kernels:
            yield from _kernel(node, *executable.kernels[node])
        elif isinstance(node.op, ops.MatMul):
            yield node.location, "a matrix product, in tiles or in BLAS by its sizes"
        elif isinstance(node.op, ops.Sort | ops.UfuncLoop):
            yield node.location, "calls NumPy's native routine, without Python"
        elif isinstance(node.op, ops.Routine):
            yield node.location, "runs in the simulator"
        elif isinstance(node.op, ops.Host) and (node.op.label, node.location) not in announced:
            yield node.location, f"calls into Python for {node.op.label}"


def explained(traced: Traced, executable: Executable, cause: str | None) -> Explanation:
    """`cause` says why the variants before this one did not fit the call."""
    # The inner dicts keep the remarks in order and drop repeats.
    remarks: dict[Location, dict[str, None]] = defaultdict(dict)
    for location, remark in _remarks(traced, executable):
        remarks[location][remark] = None
    name, file = traced.program.name, None
    lines = [f"{name} was compiled again: {cause}." if cause else f"{name} was compiled once."]
    if traced.specialised:
        lines.append(f"It is specialised on the value of {', '.join(traced.specialised)}.")
    for location in sorted(remarks):
        if location.file != file:
            file = location.file
            lines += ["", file]
        source = linecache.getline(location.file, location.line).strip()
        lines.append(f"{location.line:5}  {source}")
        lines += [f"         - {remark}" for remark in remarks[location]]
    return Explanation("\n".join(lines))
