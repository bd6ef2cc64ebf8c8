"""The module around a program's functions."""

from __future__ import annotations

from dataclasses import replace

from qiln.exporters.mlir.catalyst_jobs import expand_jobs
from qiln.exporters.mlir.legalize import legalize
from qiln.exporters.mlir.regions import Function
from qiln.exporters.mlir.syntax import Writer, identifier, quoted
from qiln.ir import CompileError, Program, Region, tree
from qiln.optimize import resolve_platform
from qiln.optimize.core import eliminate_dead_code, simplify

_HOOKS = {"setup": "quantum.init", "teardown": "quantum.finalize"}


def print_mlir(program: Program) -> str:
    """The program as it is. An op that no dialect has is a generic `"qiln.name"`."""
    name = f"jit_{program.name}"
    return _module(program, quoted(program.name), quoted(name), exporting=False)


def export_mlir(program: Program) -> str:
    """A module that Catalyst runs, or a `CompileError` that names the op which it cannot.

    `@jit_NAME` takes the program's parameters as tensors. It gives the leaves of what the function
    returns, and then the final value of each parameter that is written.
    """
    program = eliminate_dead_code(simplify(resolve_platform(_returning_leaves(program))))
    program = eliminate_dead_code(simplify(legalize(expand_jobs(program))))
    name = identifier(program.name) or "_"
    return _module(program, name, f"jit_{name}", exporting=True)


def _returning_leaves(program: Program) -> Program:
    """The program with a result for each leaf that it returns, even for a value returned twice."""
    body, results = program.body, []
    for leaf in tree.leaves(program.returns):
        if isinstance(leaf, tree.Leaf):
            results.append(body.results[leaf.position])
        elif not isinstance(leaf, str | None):
            raise CompileError(
                f"cannot export to MLIR: {program.name} returns an object that only Python can "
                "build, such as a list of run-time length. Return arrays and numbers",
                body.nodes[-1].location if body.nodes else None,
            )
    results += body.results[len(body.results) - len(program.written) :]
    return replace(program, body=Region(body.params, body.nodes, results))


def _module(program: Program, name: str, entry: str, exporting: bool) -> str:
    symbols: dict[str, list[str]] = {}
    lines = Function(Writer(exporting, symbols), {}).entry(program, entry)
    lines += [line for text in symbols.values() for line in text]
    # Catalyst's driver calls these two before and after the program.
    for hook, op in _HOOKS.items() if exporting else ():
        lines += [f"  func.func @{hook}() {{", f"    {op}", "    return", "  }"]
    return "\n".join([f"module @{name} {{", *lines, "}", ""])
