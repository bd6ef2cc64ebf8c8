"""Walks through one call of a program, and hands its job's gates to OpenQASM or QIR.

The text has the statistics of the call with these arguments, or the export raises. A branch on a
known value disappears. A loop is kept if the format can express its body without knowing the
iteration, and is otherwise unrolled. An adjoint region is walked twice: forwards and *muted*, which
writes no gates, for its values, and then backwards for its gates.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.exporters.core.bases import Readout, Request
from qiln.exporters.core.emitter import Emitter
from qiln.exporters.core.partial_evaluation import Inexpressible, Raised, flattened, is_late
from qiln.ir import BOOL, INT64, Node, Program, Region, Var, variables_in, walk
from qiln.optimize.core import eliminate_dead_code


def _contains(node: Node, *kinds: type) -> bool:
    return any(isinstance(each.op, kinds) for each in walk([node]))


def _acts(node: Node) -> bool:
    """Whether the node cannot be evaluated on NumPy, even if all its inputs are known."""
    return _contains(node, ops.Quantum, ops.Job, ops.Host) or bool(ops.outer_calls(node))


def _is_uniform(loop: Node) -> bool:
    """Whether every iteration runs the same nodes equally often."""
    return all(
        not isinstance(node.op, ops.Branch | ops.Call)
        and node.op.name != "while"
        and (node.op.name != "for" or loop.uses.issuperset(variables_in(node.sizes)))
        for node in walk([loop])
    )


class Exporter(Emitter):
    """What the formats share. Each appends its own kind of statement to `block`."""

    job: ops.Job | None = None
    in_job = False
    qubits = shots = bits = 0
    progress: tuple[str, ...] = "bits", "gates", "used"
    """The attributes that change as statements are written, and that a rollback restores."""

    def __init__(self, program: Program, keeps_loops: bool = True) -> None:
        super().__init__()
        gates = (node.op.gate for node in program.body.walk() if isinstance(node.op, ops.Gate))
        self.prepares = "StatePrep" in gates
        self.program, self.keeps_loops = eliminate_dead_code(program), keeps_loops
        self.block: list[Any] = []
        self.acts = cache(_acts)

    # What a format provides

    def measure(self, wire: Any, reset: bool) -> Any:
        raise NotImplementedError

    def keep(self, node: Node, count: Any, carries: list[Any]) -> list[Any]:
        """Write a loop that runs at least once as a loop. `count` is None if it has no limit."""
        raise NotImplementedError

    def joined(self, iterations: list[list[Any]]) -> list[Any]:
        """The statements of an unrolled loop."""
        return [statement for block in iterations for statement in block]

    def text(self, readout: Readout) -> str:
        raise NotImplementedError

    # The whole call

    def export(self, arguments: Sequence[Any]) -> str:
        body = self.program.body
        # The arguments' shapes give the program's sizes.
        for param, argument in zip(body.params, arguments, strict=True):
            for size, length in zip(param.shape, np.shape(argument), strict=True):
                if isinstance(size.atom, Var) and size.atom in self.program.sizes:
                    self.values.setdefault(size.atom, np.int64(length))
        typed = [np.asarray(a, p.dtype)[()] for p, a in zip(body.params, arguments, strict=True)]
        try:
            with np.errstate(all="ignore"):
                readout = Readout(self.requests(self.walk(body, typed)))
                self.emit(readout.rotation)
                return self.text(readout)
        except Raised as raised:
            raise raised.error from None
        except Inexpressible as error:
            message = f"{self.format} cannot express this: {error.args[0]}"
            raise Inexpressible(message, error.location or self.location) from None
        except RecursionError:
            self.refuse("branches or recursive calls that are nested so deeply")

    def requests(self, results: list[Any]) -> list[Request]:
        if self.job is None:
            self.refuse("a call that runs no QNode")
        if not all(isinstance(result, Request) for result in results):
            self.refuse(
                "a result that the circuit does not measure, such as a gradient or an argument "
                "that was written. Return only what the QNode measures"
            )
        return results

    def heading(self) -> list[str]:
        """Lines for comments. The user's text is quoted, so that it cannot end one."""
        assert self.job is not None
        shots = f", for {self.shots} shots" if self.shots else ""
        labels = [f"wire {k} is {label!a}" for k, label in enumerate(self.job.wires)]
        return [f"{self.job.label!a}, exported by qiln{shots}", *labels]

    def snapshot(self) -> Callable[[], None]:
        """Gives a function that rolls back all that is written from now on."""
        block, length = self.block, len(self.block)
        state = {name: getattr(self, name) for name in self.progress}

        def restore() -> None:
            del block[length:]
            vars(self).update(state)

        return restore

    # Regions

    @property
    def reversing(self) -> bool:
        return self.inverse and not self.muted

    def walk(self, region: Region, arguments: Sequence[Any] = ()) -> list[Any]:
        self.values.update(zip(region.params, arguments, strict=True))
        # Under an adjoint, the nodes with gates wait for the second pass.
        backwards = dict.fromkeys(filter(self.acts, region.nodes) if self.reversing else ())
        with self.setting(muted=self.muted or self.inverse):
            for node in region.nodes:
                if node.results or node not in backwards:
                    self.values.update(zip(node.results, self.step(node), strict=True))
        for node in reversed(backwards):
            self.step(node)
        return self.read(region.results)

    def step(self, node: Node) -> list[Any]:
        op, self.location = node.op, node.location
        late = self.late_inputs(node)
        if not late and not self.acts(node):
            return self.evaluated(node)
        operands = self.read(node.operands)
        if isinstance(op, ops.Forbidden):
            return []
        if isinstance(op, ops.Host):
            self.refuse(f"{op.label}, which calls back into Python. Pass what it gives as argument")
        if isinstance(op, ops.Job):
            return self.run_job(node, op, operands)
        # The format has no code after the circuit, so a result can only be passed on.
        if not self.in_job:
            inputs = [*operands, *self.read(list(variables_in(node.sizes)))]
            if any(isinstance(value, Request) for value in inputs) or (late and not node.regions):
                if isinstance(op, ops.Copy | ops.Cast) and node.result.type == late[0].type:
                    return operands
                self.refuse(f"{op.name} of a circuit's result. Return the result as it is")
        match op:
            case ops.Quantum() | ops.Modified():
                return self.quantum(node, operands)
            case ops.Branch():
                return self.fork(operands[0], [partial(self.walk, arm) for arm in node.regions])
            case ops.Loop():
                counts = list(map(self.number, node.sizes))
                return self.given(counts, lambda count=None: self.loop(node, count, operands))
            case ops.Call():
                self.spend(1)
                self.functions.update((op.label, region) for region in node.regions)
                # A recursive call is inlined, with a frame of its own.
                with self.setting(values=dict(self.values)):
                    return self.walk(self.functions[op.label], operands)
            case ops.Custom():
                return self.walk(node.regions[0])
        if node.regions:
            self.refuse(op.name)
        return self.computed(node, late)

    def run_job(self, node: Node, op: ops.Job, operands: list[Any]) -> list[Any]:
        if self.job is not None:
            self.refuse("more than one run of a QNode. Export each by itself")
        self.job, (self.qubits, self.shots) = op, map(int, operands)
        with self.setting(in_job=True):
            results = self.walk(node.body)
        self.location = node.location
        return [
            each
            if isinstance(each, Request)
            else Request(None, ops.finals.OfValue(each), node.location)
            for each in results
        ]

    # Loops

    def loop(self, node: Node, count: Any, carries: list[Any]) -> list[Any]:
        # A `while` loop has one condition, which is its first carry.
        conditions = len(ops.boundary(node).controls)

        def kept() -> list[Any]:
            if conditions and self.reversing:
                raise Inexpressible("the adjoint of a loop whose end depends on a measurement")
            # A format's loop tests after its body, so the first test is a branch around it.
            tests = [] if count is None else [self.ufunc("greater", INT64, count, 0)]
            entered = self.folded("bitwise_and", BOOL, [*tests, *carries[:conditions]])
            initial = [np.True_, *carries[1:]] if conditions else carries
            return self.fork(entered, [lambda: self.keep(node, count, initial), lambda: carries])

        # Try each way to write the loop in turn, and roll back those that fail.
        plans: list[Callable[[], list[Any] | None]] = [partial(self.unroll, node, count, carries)]
        if self.in_job:
            # Without variables, only outcomes can end a loop that has no limit.
            is_better = self.keeps_loops and (self.computes or count is not None)
            plans.insert(0 if is_better else 1, kept)
        failure = None
        for plan in plans:
            restore, self.location = self.snapshot(), node.location
            try:
                if (results := plan()) is not None:
                    return results
            except Inexpressible as error:
                failure = Inexpressible(error.args[0], error.location or self.location)
            restore()
        assert failure is not None
        raise failure

    def unroll(self, node: Node, count: Any, carries: list[Any]) -> list[Any] | None:
        """None if there is no telling when the loop ends."""
        if count is not None and is_late(count):
            return None
        conditional, iterations, blocks = bool(ops.boundary(node).controls), [], []

        def iterate(going: Any, k: int, carries: list[Any]) -> list[Any]:
            with self.setting(block=[]):
                body = partial(self.walk, node.body, [np.int64(k), *carries])
                results = self.fork(going, [body, lambda: [np.False_, *carries[1:]]])
                blocks.append(self.block)
            return results

        # Cases of earlier outcomes each end in time, but new outcomes might go on for ever.
        is_open = count is None and (self.computes or _contains(node, ops.Collapse, ops.Recur))
        self.spend(0 if conditional else max(int(count), 0))
        with self.setting(muted=self.muted or self.inverse):
            for k in itertools.count() if count is None else range(count):
                going, self.location = carries[0] if conditional else np.True_, node.location
                if is_late(going) and is_open and self.in_job:
                    return None
                if not is_late(going) and not going:
                    break
                self.spend(1 if conditional else 0)
                iterations.append((going, k, carries))
                spent, carries = self.unrolled, iterate(going, k, carries)
                # The first iteration shows whether all of them would pass the limit.
                if k == 0 and _is_uniform(node):
                    self.location = node.location
                    self.require_budget((self.unrolled - spent) * (int(count) - 1))
        for iteration in reversed(iterations) if self.reversing else ():
            iterate(*iteration)
        self.block += self.joined([block for block in blocks if block or not self.reversing])
        return carries

    # Quantum ops

    def quantum(self, node: Node, operands: list[Any]) -> list[Any]:
        op = node.op
        if isinstance(op, ops.Observe):
            final = ops.final_of(node, operands)
            if not isinstance(final.subject, ops.finals.OfValue) and any(map(is_late, operands)):
                raise Inexpressible(f"what {op.kind} measures depends on an earlier measurement")
            return [Request(final.kind, final.subject, node.location)]
        if isinstance(op, ops.Collapse):
            if len(operands) > 1:
                self.refuse("postselection. Return the outcome, and discard the other shots")
            return self.given(operands, partial(self.collapse, op.reset))
        if isinstance(op, ops.Modified):
            body = partial(self.modified, node.body, op.inverse)
            return self.controlled(*op.controls(operands), body)
        if not isinstance(op, ops.Gate):
            self.refuse(op.name)
        if self.muted:
            return []
        params, wires, controls, values = map(self.read, op.parts(node))

        def apply(*known: Any) -> list[Any]:
            self.gate(op, known[: len(params)], flattened(known[len(params) :]))
            return []

        needed = wires if op.has_masks else [param for param in params if np.ndim(param)]
        if self.computes and any(map(is_late, needed)):
            raise Inexpressible(f"the matrix or word of {op.gate} depends on a measurement")
        return self.controlled(controls, values, lambda: self.given([*params, *wires], apply))

    def collapse(self, reset: bool, wire: Any) -> list[Any]:
        if reset and not is_late(wire):
            self.used -= {int(wire)}
        return [self.measure(wire, reset)]

    def modified(self, body: Region, inverse: bool) -> list[Any]:
        with self.setting(inverse=self.inverse != inverse):
            return self.walk(body)
