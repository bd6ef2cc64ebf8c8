"""Turns a program that simulates a circuit into one that asks a machine to run it, for export.

A `circuit` becomes a `job`, a `measure` a `collapse`, and a `request` an `observe`. The new program
returns what those give, in place of the code that simulates them. Nothing marks where that code
ends, so the program must be a QNode's own, and return nothing else.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from qiln import ir, ops
from qiln.ir import Builder, CompileError, Node, Operand, Program, Region, Var, size_of, tree
from qiln.optimize.core import eliminate_dead_code

_ADVICE = "Export the function itself"


def _paths(region: Region) -> Iterator[list[Node]]:
    """For each of the user's circuits, the nodes that run before it, and then it."""
    for k, node in enumerate(region.nodes):
        if isinstance(node.op, ops.Circuit) and node.op.label:
            yield list(region.nodes[: k + 1])
        for inner in node.regions:
            for path in _paths(inner):
                yield [*region.nodes[: k + 1], *path]


def _lifted(builder: Builder, region: Region, shots: Operand, found: list[Var]) -> Region:
    with builder.inside() as block:
        for node in region.nodes:
            builder.location, op = node.location, node.op
            if isinstance(op, ops.Request):
                found.append(ops.observe(builder, ops.final_of(node), size_of(shots)))
            elif isinstance(op, ops.Measure):
                # A machine needs no random number, and gives no probability.
                wire, outcome = node.operands[:1], node.results[:1]
                builder.keep(Node(ops.Collapse(op.reset), wire, outcome, location=node.location))
                ops.define(builder, node.results[1], ir.Const(1, ir.FLOAT64))
            elif node.regions and ir.Effect.QUANTUM in node.effects:
                regions = [_lifted(builder, inner, shots, found) for inner in node.regions]
                builder.keep(node.replace(regions=regions))
            elif not isinstance(op, ops.Queue | ops.Forbidden):
                builder.keep(node)
        return block.region(region.params, region.results)


def _is_qnode(program: Program, circuit: Node, label: str) -> bool:
    """A QNode's own circuit is placed at its first line, and another's at the line of the call."""
    file, first, function = circuit.location
    places = (node.location for node in program.body.walk())
    after = takewhile(lambda node: not _holds(node, circuit), reversed(program.body.nodes))
    return (
        program.name == label
        and all(p.line >= first for p in places if (p.file, p.function) == (file, function))
        and all(node.location == circuit.location for node in after)
    )


def _holds(node: Node, circuit: Node) -> bool:
    return circuit in ir.walk([node])


def _returns_more(program: Program, circuit: Node) -> bool:
    requests = [ops.final_of(n) for n in circuit.body.walk() if isinstance(n.op, ops.Request)]
    leaves = [leaf for leaf in tree.leaves(program.returns) if not isinstance(leaf, str | None)]
    # A dump has up to three values for each dict of counts.
    is_flat = all(isinstance(leaf, tree.Leaf) for leaf in leaves)
    spare = 2 * sum(final.kind is ops.FinalKind.counts for final in requests) if is_flat else 0
    return bool(program.written) or len(leaves) > len(requests) + spare


def as_job(program: Program) -> Program:
    paths = list(_paths(program.body))
    if not paths:
        return program
    *before, circuit = paths[0]
    op = circuit.op
    assert isinstance(op, ops.Circuit)
    around = [node for node in before if _holds(node, circuit)]
    (_, qubits, shots), found = circuit.operands, list[Var]()
    # A circuit that measures on the way has a loop over its shots around it.
    measures = any(isinstance(node.op, ops.Measure) for node in circuit.body.walk())
    is_shots = [node.op.name for node in around] == ["for"] and measures and size_of(shots) != 0
    if len(paths) > 1 or op.averages or (around and not is_shots):
        problem = "only a program that runs one circuit, once, can be exported"
        raise CompileError(f"{problem}. {_ADVICE}", circuit.location)
    if not _is_qnode(program, circuit, op.label) or _returns_more(program, circuit):
        problem = "only the program of a QNode that returns just measurements can be exported"
        raise CompileError(f"{problem}. {_ADVICE}", circuit.location)
    body = _lifted(Builder(), circuit.body, shots, found)
    # The job gives all that its region defines. Dead code elimination prunes that.
    defined = [var for node in body.nodes for var in node.results]
    region = ir.Cloning().region(Region((), body.nodes, defined))
    job_op = ops.Job(op.label, op.wires, False, op.passes)
    job = Node(job_op, [qubits, shots], defined, (), [region], circuit.location)
    # The simulator's random numbers are no longer needed.
    nodes = [n for n in before if n not in around and getattr(n.op, "label", "") != "seed"]
    forms = tuple(map(ir.plain_form, found))
    lifted = replace(
        program,
        body=Region(program.body.params, [*nodes, job], found),
        written=(),
        returns=tuple(tree.Leaf(k, form) for k, form in enumerate(forms)),
        forms=forms,
    )
    try:
        # If the circuit itself uses the random numbers, it now has an undefined value.
        ir.verify(lifted := eliminate_dead_code(lifted))
    except ir.VerifyError:
        problem = "a circuit that draws random numbers cannot be exported"
        raise CompileError(problem, circuit.location) from None
    return lifted
