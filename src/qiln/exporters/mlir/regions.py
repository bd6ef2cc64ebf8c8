"""A program's functions, with their loops and branches.

The program is one function, and each job and each recursion is another, which takes the outer
values that it uses as parameters. An op with no form is `"qiln.name"(...)` in a dump, with the
values that its sizes mention after its operands, and is refused in an export.
"""

from __future__ import annotations

import re
import string
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from qiln import ir, ops
from qiln.analysis import by_age, calls_any
from qiln.exporters.mlir import syntax
from qiln.exporters.mlir.array_ops import boxed, element, renewed, write_array_op
from qiln.exporters.mlir.quantum_dialect import REGISTER, Register
from qiln.exporters.mlir.scalar_ops import instruction, size_value, ufunc
from qiln.exporters.mlir.syntax import Value, Writer, declared, listed, quoted, types
from qiln.ir import CompileError, Failure, Node, Operand, Program, Region, Var, variables_in

MAX_DEPTH = 2000
"""An export's recursive calls raise beyond this depth, before they can overflow the stack."""
_INTERNAL = "llvm.linkage = #llvm.linkage<internal>"
_LIBRARY = f"liblightning_qubit_catalyst.{'dylib' if sys.platform == 'darwin' else 'so'}"
_DEVICE = "LightningSimulator", "{'mcmc': False, 'num_burnin': 0, 'kernel_name': None}"


class _Callee(NamedTuple):
    name: str
    params: Sequence[Var]
    captured: list[Var]
    is_quantum: bool


def _lightning() -> str:
    """The path of Lightning's library, or else its name, for the system's loader to look for."""
    spec = find_spec("pennylane_lightning")
    paths = (Path(folder, _LIBRARY) for folder in (spec and spec.submodule_search_locations) or ())
    return next((str(path) for path in paths if path.exists()), _LIBRARY)


def _attribute(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and abs(value) < 2**63:
        return str(value)
    if type(value) is tuple:
        return f"[{listed(map(_attribute, value))}]"
    return quoted(value if isinstance(value, str) else re.sub(r" at 0x\w+", "", repr(value)))


def _message(failure: Failure, node: Node, shown: Sequence[Any] = ()) -> str:
    """An assertion's text is fixed, so `?` stands for each value that is not yet known."""
    text = "" if failure.prototype is None else str(failure.prototype)
    if failure.template is not None:
        known = {str(k): value for k, value in enumerate(shown) if value is not None}
        pieces = string.Formatter().parse(failure.template)
        text = "".join(
            plain + ("" if field is None else str(known.get(field, "?")))
            for plain, field, _, _ in pieces
        )
    file, line, _ = node.location
    return f"{failure.kind.__name__}: {text} ({Path(file).name}, line {line})"


class Function:
    """Writes one function. `callees` are the recursions around it."""

    register: Register | None = None
    depth: Value | None = None
    is_inverted = False

    def __init__(self, out: Writer, callees: dict[int, _Callee]) -> None:
        self.out, self.callees = out, callees

    def entry(self, program: Program, name: str) -> list[str]:
        """In an export, scalars come and go as tensors of rank 0, as Catalyst passes them."""
        out, body = self.out, program.body
        params = self.define(body.params)
        with out.indented():
            for k, var in enumerate(body.params):
                if out.exporting and not var.shape:
                    params[k] = params[k]._replace(type=syntax.type_text(syntax.Tensor(var.dtype)))
                    out.values[var] = element(out, params[k], ())
            self.bind_sizes(program)
            self.nodes(body)
            results = [self.returned(result, body.params) for result in body.results]
            out.finish("return", results)
        heading = f"@{name}({declared(params)}) -> ({types(results)})"
        attributes = " attributes {llvm.emit_c_interface}" if out.exporting else ""
        return [f"  func.func public {heading}{attributes} {{", *out.lines]

    def returned(self, result: Operand, params: Sequence[Var]) -> Value:
        out = self.out
        if not out.exporting:
            return out[result]
        if not result.shape:
            return boxed(out, out[result])
        # For a result that starts where an argument does, Catalyst gives the whole argument.
        may_alias = any(param.shape and param.dtype == result.dtype for param in params)
        return renewed(out, result) if may_alias else out[result]

    def bind_sizes(self, program: Program) -> None:
        """Read each size from the first axis that has it. An export checks the other axes."""
        out, shared = self.out, []
        for var in program.body.params:
            for k, size in enumerate(var.shape):
                is_new = size.atom in program.sizes and size.atom not in out.values
                if is_new or (out.exporting and size.constant is None):
                    text = f"tensor.dim {out[var]}, {out.index(k)} : {out[var].type}"
                    length = out.integer(out.let(text, "index"))
                    if is_new and isinstance(size.atom, Var):
                        out.values[size.atom] = length
                    else:
                        shared.append((var.name, k, size, length))
        for name, k, size, length in shared:
            message = f"ValueError: axis {k} of {name} differs in size from the axis of its name"
            self.insist(ufunc(out, "equal", length, size_value(out, size)), message)

    def insist(self, condition: Value, message: str) -> None:
        attributes = f"<{{error = {quoted(message)}}}>"
        self.out.line(f'"catalyst.assert"({condition}) {attributes} : (i1) -> ()')

    def define(self, variables: Iterable[Var]) -> list[Value]:
        values = {var: self.out.fresh(var.type, var.name) for var in variables}
        self.out.values.update(values)
        return list(values.values())

    def nodes(self, region: Region) -> None:
        for node in region.nodes:
            self.out.values.update(zip(node.results, self.node(node), strict=True))

    def node(self, node: Node) -> Sequence[Value]:
        out, op = self.out, node.op
        if isinstance(op, ops.Loop):
            return self.loop(node)
        # A dump shows a subclass of `Branch` under its own name.
        if type(op) is ops.Branch or (isinstance(op, ops.Branch) and out.exporting):
            return self.branch(node)
        if isinstance(op, ops.Job):
            return self.job(node, op)
        if isinstance(op, ops.Call) and (node.regions or op.label in self.callees):
            return self.call(node, op)
        if isinstance(op, ops.Check) and out.exporting:
            shown = [o.value if isinstance(o, ir.Const) else None for o in node.operands[1:]]
            message = _message(op.failure, node, [*shown, *(s.constant for s in node.sizes)])
            self.insist(out[node.operands[0]], message)
            return []
        if self.register is not None:
            if op == ops.Modified(inverse=True) and not node.operands and not node.results:
                return self.adjoint(node, self.register)
            if (results := self.register.write(node)) is not None:
                return results
        is_native = len(node.results) == 1 and not ir.is_object(node.result)
        if is_native and (result := write_array_op(out, node)) is not None:
            return [result]
        if out.exporting:
            dtypes = listed(dict.fromkeys(operand.dtype for operand in node.operands))
            detail = getattr(op, "label", None) or getattr(op, "ufunc", None) or dtypes
            message = f"Catalyst's MLIR has no form for the op {op.name} ({detail})"
            advice = "Compute it outside the exported function"
            raise CompileError(f"{message}. {advice}", node.location)
        return self.generic(node)

    # The register is the last value that a loop, a branch or a call carries.

    def is_quantum(self, node: Node) -> bool:
        labels = [label for label, callee in self.callees.items() if callee.is_quantum]
        acts = ir.Effect.QUANTUM in node.effects or calls_any(node, labels)
        return acts and self.register is not None

    def held(self, is_quantum: bool) -> list[Value]:
        """The register, if a node has to carry it."""
        return [self.register.value] if is_quantum and self.register else []

    def split(self, values: Sequence[Value], is_quantum: bool) -> Sequence[Value]:
        """The values without the register, which becomes the current one."""
        if is_quantum and self.register:
            *values, self.register.value = values
        return values

    def run(self, region: Region, is_quantum: bool, *arguments: Value) -> list[Value]:
        self.out.values.update(zip(region.params, self.split(arguments, is_quantum), strict=True))
        self.nodes(region)
        return [*self.out.read(region.results), *self.held(is_quantum)]

    def fitted(self, operands: Sequence[Operand], variables: Sequence[Var]) -> list[Value]:
        values = self.out.read(operands)
        return self.out.fitted(values, [self.out.fresh(var.type) for var in variables])

    def results(self, node: Node, is_quantum: bool) -> list[Value]:
        return [*self.define(node.results), *map(self.out.fresh, self.held(is_quantum))]

    def loop(self, node: Node) -> Sequence[Value]:
        out, body, edge, is_quantum = self.out, node.body, ops.boundary(node), self.is_quantum(node)
        initial = [*self.fitted(edge.inputs, edge.params), *self.held(is_quantum)]
        limits = [size_value(out, size) for size in edge.extents]

        def goes_on(counter: Value, *carries: Value) -> Value:
            if not limits:
                return carries[0]
            within = ufunc(out, "less", counter, *limits)
            return ufunc(out, "bitwise_and", within, carries[0]) if edge.controls else within

        def step(counter: Value, *carries: Value) -> list[Value]:
            yielded = self.run(body, is_quantum, counter, *carries)
            return [ufunc(out, "add", counter, 1), *yielded]

        # MLIR's rewrites of `scf.for` assume that each carry keeps its shape.
        sizes = variables_in(size for param in body.params for size in param.shape)
        if edge.controls or (out.exporting and not set(body.params).isdisjoint(sizes)):
            results = out.repeated([out.number(0), *initial], goes_on, step)[1:]
        else:
            results = out.counted(limits[0], initial, partial(self.run, body, is_quantum))
        return self.split(results, is_quantum)

    def branch(self, node: Node) -> Sequence[Value]:
        out, is_quantum, selector = self.out, self.is_quantum(node), self.out[node.operands[0]]
        arms = [partial(self.arm, r, is_quantum, *self.held(is_quantum)) for r in node.regions]
        results = self.results(node, is_quantum)
        if selector.dtype == ir.BOOL and out.exporting:
            arms[0] = partial(self.unselectable, node, arms[0])
        write = out.branch if selector.dtype == ir.BOOL else out.switch
        write(selector, results, *arms)
        return self.split(results, is_quantum)

    def arm(self, region: Region, is_quantum: bool, *held: Value) -> list[Value]:
        """Catalyst's adjoint does not find an arm's register if a branch is the first to use it."""
        nests = any(isinstance(node.op, ops.Branch) for node in region.walk())
        if not (self.register and is_quantum and self.is_inverted and nests):
            return self.run(region, is_quantum, *held)
        self.split(held, is_quantum)
        self.register.touch()
        yielded = self.run(region, False)
        self.register.touch()  # An adjoint around this one sees the arm reversed.
        return [*yielded, self.register.value]

    def unselectable(self, node: Node, arm: Callable[[], list[Value]]) -> list[Value]:
        """What the first arm yields, with a copy of each array of run-time size.

        Catalyst would turn a choice between two outer arrays into an elementwise select, even
        where they differ in size.
        """
        values = arm()
        for k, value in enumerate(ops.boundary(node).yields[0]):
            if any(size.constant is None for size in node.results[k].shape):
                values[k] = renewed(self.out, value)
        return values

    def adjoint(self, node: Node, register: Register) -> Sequence[Value]:
        out, outer, self.is_inverted = self.out, self.is_inverted, self.out.exporting
        result, inner = out.fresh(REGISTER), out.fresh(REGISTER)
        out.line(f"quantum.adjoint({register.value}) : {REGISTER} {{", [result])
        out.line(f"^bb0({declared([inner])}):")
        with out.indented():
            out.finish("quantum.yield", self.run(node.body, True, inner))
        self.is_inverted = outer
        return self.split([result], True)

    def generic(self, node: Node) -> Sequence[Value]:
        """The node in MLIR's generic syntax. In its sizes, `#k` is operand number `k`."""
        out, is_quantum = self.out, self.is_quantum(node)
        shapes = (size for result in node.results for size in result.shape)
        mentioned = set(variables_in([*node.sizes, *shapes])).difference(node.results)
        extra = by_age(mentioned)
        operands = [*out.read([*node.operands, *extra]), *self.held(is_quantum)]
        attributes = {k: v for k, v in node.op.attributes().items() if v is not None}
        if node.sizes:
            names = {var: f"#{k}" for k, var in enumerate(extra, len(node.operands))}
            attributes["sizes"] = tuple(size.format(names.__getitem__) for size in node.sizes)
        results = self.results(node, is_quantum)
        pairs = listed(f"{key} = {_attribute(value)}" for key, value in attributes.items())
        head = f"{quoted(f'qiln.{node.op.name}')}({listed(operands)})"
        tail = f"{f' {{{pairs}}}' if pairs else ''} : ({types(operands)}) -> ({types(results)})"
        out.line(head + (" ({" if node.regions else tail), results)
        for k, region in enumerate(node.regions, 1):
            params = [*self.define(region.params), *map(out.fresh, self.held(is_quantum))]
            if params:
                out.line(f"^bb0({declared(params)}):")
            with out.indented("}, {" if k < len(node.regions) else "})" + tail):
                if isinstance(node.op, ops.Circuit):
                    # The first operand is 2**qubits.
                    count = instruction(out, "math.cttz", operands[0])
                    yielded = self.on_qubits(region, count)
                else:
                    yielded = self.run(region, is_quantum, *params)
                out.line(f'"qiln.yield"({listed(yielded)}) : ({types(yielded)}) -> ()')
        return self.split(results, is_quantum)

    def on_qubits(self, region: Region, count: Value) -> list[Value]:
        outer, self.register = self.register, Register.allocate(self.out, count)
        yielded = self.run(region, False)
        self.register.release()
        self.register = outer
        return yielded

    def outlined(self, node: Node, label: str) -> tuple[Function, str, list[Var]]:
        """A writer for the node's region, the function's name, and the outer values it takes."""
        used = set(node.body.uses)
        # It must also pass on what the recursions that it calls have captured.
        for number in ops.outer_calls(node) & self.callees.keys():
            used.update(self.callees[number].captured)
        used.update(variables_in([size for var in used for size in var.shape]))
        name = f"{syntax.identifier(label)}.{len(self.out.symbols)}"
        self.out.symbols[name] = []  # Reserves the number.
        inner = Function(Writer(self.out.exporting, self.out.symbols), self.callees)
        inner.out.arrays = self.out.arrays
        return inner, name, by_age(used)

    def publish(
        self, name: str, params: Sequence[Value], results: Sequence[Value], attributes: str
    ) -> None:
        heading = f"@{name}({declared(params)}) -> ({types(results)}) attributes {{{attributes}}}"
        self.out.symbols[name] = [f"  func.func private {heading} {{", *self.out.lines]

    def invoke(self, name: str, arguments: Sequence[Value], results: Sequence[Value]) -> None:
        signature = f"({types(arguments)}) -> ({types(results)})"
        self.out.line(f"func.call @{name}({listed(arguments)}) : {signature}", results)

    def job(self, node: Node, op: ops.Job) -> Sequence[Value]:
        inner, name, captured = self.outlined(node, op.label)
        out, results = inner.out, self.define(node.results)
        given = [var for var in node.operands if isinstance(var, Var)]
        captured = list(dict.fromkeys([*captured, *given]))
        params = inner.define(captured)
        with out.indented():
            count, shots = out.read(node.operands)
            device = listed(map(quoted, (_lightning() if out.exporting else _LIBRARY, *_DEVICE)))
            out.line(f"quantum.device shots({shots}) [{device}]")
            yielded = out.fitted(inner.on_qubits(node.body, count), results)
            out.line("quantum.device_release")
            out.finish("return", yielded)
        pairs = op.attributes().items()
        notes = (f"qiln.{key} = {_attribute(v)}" for key, v in pairs if v and key != "label")
        inner.publish(name, params, results, listed([_INTERNAL, *notes, "quantum.node"]))
        self.invoke(name, self.out.read(captured), results)
        return results

    def call(self, node: Node, op: ops.Call) -> Sequence[Value]:
        out = self.out
        callee = self.recursion(node, op) if node.regions else self.callees[op.label]
        arguments = [*self.fitted(node.operands, callee.params), *out.read(callee.captured)]
        if out.exporting:
            depth = ufunc(out, "add", self.depth or out.number(0), 1)
            self.insist(ufunc(out, "less_equal", depth, MAX_DEPTH), _message(ops.TOO_DEEP, node))
            arguments.append(depth)
        if callee.is_quantum:
            # A dump may have a call from another circuit than the one that its gates act on.
            arguments.append((self.register or Register.allocate(out, out.number(0))).value)
        results = self.define(node.results)
        if callee.is_quantum:
            results.append(out.fresh(REGISTER))
        self.invoke(callee.name, arguments, results)
        return self.split(results, callee.is_quantum)[: len(node.results)]

    def recursion(self, node: Node, op: ops.Call) -> _Callee:
        body, (inner, name, captured) = node.body, self.outlined(node, "recursion")
        out, callee = inner.out, _Callee(name, body.params, captured, self.is_quantum(node))
        inner.callees = self.callees | {op.label: callee}
        own = inner.define(body.params)
        params = [*own, *inner.define(captured)]
        if out.exporting:
            inner.depth = out.fresh(ir.INT64, "depth")
            params.append(inner.depth)
        if callee.is_quantum:
            inner.register = Register(out, out.fresh(REGISTER))
            params.append(inner.register.value)
        held = inner.held(callee.is_quantum)
        results = [*(out.fresh(result.type) for result in node.results), *held]
        with out.indented():
            yielded = inner.run(body, callee.is_quantum, *own, *held)
            out.finish("return", out.fitted(yielded, results))
        inner.publish(name, params, results, _INTERNAL)
        return callee
