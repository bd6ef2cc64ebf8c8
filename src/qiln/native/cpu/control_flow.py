"""Branches, plain loops and recursion. Values cross their edges in registers, joined by phis."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from qiln import ops
from qiln.analysis import by_age, is_brief, updated_carries
from qiln.ir import BOOL, Node, Operand, Region, Var
from qiln.native.cpu.frame import Frame, Unit
from qiln.native.cpu.outlining import Outline
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Effort, Lanes, Typed

_MAX_DEPTH = 200_000
"""How far recursion may go, if the thread's stack lasts."""
_MAX_PAIRS = 40
"""Of arrays that LLVM is told to be apart."""
Span = tuple[str, str]
"""Where a range of a loop's iterations begins and ends."""
Runner = Callable[["Function", Scope, Node, Span | None], None]
"""Emits a loop, or a range of it, as `Function.loop` does."""


class Function(Frame):
    """A frame that can emit regions. The subclass in `emit.py` knows how to emit each op."""

    def __init__(self, unit: Unit, effort: Effort, is_in_prange: bool = False) -> None:
        super().__init__(unit, effort)
        self.is_in_prange = is_in_prange
        self.has_looped = False
        self.recursions: Mapping[int, Outline] = {}
        """The recursive functions that this code lies in, by their labels."""

    def region(self, scope: Scope, region: Region) -> Sequence[Operand]:
        """Emit its nodes, and give what it yields."""
        raise NotImplementedError

    def bind_merged(
        self, scope: Scope, results: Sequence[Var], cases: list[list[Typed]], blocks: list[str]
    ) -> None:
        """Where the blocks meet, bind the results to the registers of the one that has run."""
        phis = []
        for registers in zip(*cases, strict=True):
            types, refs = zip(*registers, strict=True)
            phis.append(self.code.phi(types[0], zip(refs, blocks, strict=True)))
        self.bind_registers(scope, results, phis)

    def either(
        self,
        scope: Scope,
        selector: Lanes,
        results: Sequence[Var],
        arms: Sequence[Callable[[Scope], Sequence[Operand] | None]],
    ) -> None:
        """Run one arm, as a branch does. Each gives the results' values, or else binds them."""
        code = self.code
        labels, after, cases, blocks = [code.label() for _ in arms], code.label(), [], []
        if selector.dtype == BOOL:
            code.fork(selector.ref, *labels)
        else:
            table = " ".join(f"i64 {k}, label %{label}" for k, label in enumerate(labels[:-1]))
            code.do(f"switch {selector}, label %{labels[-1]} [{table}]")
        for label, arm in zip(labels, arms, strict=True):
            code.start(label)
            inner = scope.nested()
            cases.append(self.registers(inner, results, arm(inner) or results))
            blocks.append(code.block)
            code.jump(after)
        code.start(after)
        self.bind_merged(scope, results, cases, blocks)

    def loop(self, scope: Scope, node: Node, span: Span | None = None) -> None:
        """The loop as it is written. With a `span`, it runs only that range of its iterations."""
        code, op, edge = self.code, node.op, ops.boundary(node)
        assert isinstance(op, ops.Loop)
        begin, limit = span or ("0", scope.size(edge.extents[0]).ref if edge.extents else None)

        # `refs` has the counter and then the carries, of which a conditional loop tests the first.
        def more(refs: list[str]) -> str:
            if limit is None:
                return refs[1]
            below = code.let(f"icmp slt i64 {refs[0]}, {limit}")
            return code.let(f"and i1 {below}, {refs[1]}") if op.conditional else below

        def iteration(refs: list[str]) -> list[str]:
            inner, outer = scope.nested(), self.is_in_prange
            self.bind_registers(inner, node.body.params, refs)
            self.is_in_prange |= op.independent
            # A poll between a condition and the jump on it would keep the condition in a register.
            polls = not is_brief(node)
            if polls and op.conditional:
                self.poll()
            yielded = self.region(inner, node.body)
            self.is_in_prange = outer
            if polls and not op.conditional:
                self.poll()
            following = [ref for _, ref in self.registers(inner, edge.params, yielded)]
            return [code.let(f"add nuw nsw i64 {refs[0]}, 1"), *following]

        if self.effort == Effort.OPTIMISED:
            self.keep_apart(scope, node)
        initial = [("i64", begin), *self.registers(scope, edge.params, edge.inputs)]
        _, *finals = code.loop(initial, more, iteration)
        self.bind_registers(scope, node.results, finals)

    def keep_apart(self, scope: Scope, loop: Node) -> None:
        """Tell LLVM that a store in the function's first loop changes no other array."""
        if self.has_looped or self.unit.shares_arrays:
            return
        self.has_looped, written = True, updated_carries(loop)
        others = [var for var in by_age(loop.body.uses) if var.shape]
        others += (var for var in loop.operands if isinstance(var, Var) and var.shape)
        pointers = list(dict.fromkeys(scope.array(var).data for var in others))
        pairs = {
            tuple(sorted((scope.array(array).data, other))): None
            for array in written
            for other in pointers
            if other != scope.array(array).data
        }
        for a, b in pairs if len(pairs) <= _MAX_PAIRS else ():
            assume = self.code.function("void", "llvm.assume", ["i1"])
            self.code.do(f'call void {assume}(i1 true) ["separate_storage"(ptr {a}, ptr {b})]')

    def outlined_loop(self, scope: Scope, node: Node, run: Runner) -> None:
        """The loop as a function of its own, so that LLVM optimises it and not all its caller."""
        outline = Outline(self, "loop", scope, (), node.uses)
        arguments = outline.arguments(self, scope, ())
        callee = type(self)(self.unit, Effort.OPTIMISED, self.is_in_prange)
        outline.define(callee, arguments, node.results, lambda own: run(callee, own, node, None))
        outline.call(self, scope, node.results, *arguments)

    def recursion(self, scope: Scope, node: Node, label: int) -> None:
        # The body may call the recursions around it, and must then pass on what those capture.
        passed_on = (var for each in self.recursions.values() for var in each.captured)
        uses = [*node.body.uses, *passed_on]
        outline = Outline(self, "recursion", scope, ops.boundary(node).params, uses)
        callee = type(self)(self.unit, Effort.OPTIMISED, self.is_in_prange)
        code, callee.recursions = callee.code, {**self.recursions, label: outline}

        def body(own: Scope) -> Sequence[Operand]:
            # The address of any local tells how much of the stack is left.
            here = code.let(f"ptrtoint ptr {code.reserve(8)} to i64")
            tests = f"icmp sgt i64 %depth, {_MAX_DEPTH}", f"icmp ult i64 {here}, %floor"
            too_deep = code.let(f"or i1 {', '.join(map(code.let, tests))}")
            callee.fail_if(own, too_deep, node, ops.TOO_DEEP)
            callee.poll()
            return callee.region(own, node.body)

        arguments = outline.arguments(self, scope, node.operands)
        outline.define(callee, arguments, node.results, body, ["i64 %depth", "i64 %floor"])
        self.recur(scope, node, outline)

    def recur(self, scope: Scope, node: Node, outline: Outline) -> None:
        """Call a recursive function, from inside a recursion or to start one."""
        if self.recursions:
            depth, floor = self.code.let("add i64 %depth, 1"), "%floor"
        else:
            depth, floor = "0", self.code.call("i64", "qiln.stack_floor")
        arguments = outline.arguments(self, scope, node.operands)
        outline.call(self, scope, node.results, ("i64", depth), ("i64", floor), *arguments)
