"""A body as an LLVM function of its own: a hot loop, a recursion, or the chunks of a threaded loop.

The function is passed the registers of its own parameters, and then those of the outer values that
it captures. Like `main`, it returns 0 or the number of a failure. Its results go through memory.

    %failure = call i64 @loop.0(ptr %context, ptr %outputs, ptr %results, ptr %buffer, ptr %data)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from qiln.analysis import by_age
from qiln.ir import Operand, Var, variables_in
from qiln.native.cpu.frame import CONTEXT, Frame
from qiln.native.cpu.scope import ArrayRef, Scope
from qiln.native.llvm import Typed


class Outline:
    """The interface of one such function, whose body `uses` some values of the `outer` scope."""

    def __init__(
        self, caller: Frame, kind: str, outer: Scope, params: Sequence[Var], uses: Iterable[Var]
    ) -> None:
        self.name = f"{kind}.{next(caller.unit.function_numbers)}"
        self.outer, self.params = outer, params
        captured = set(uses)
        for array in [var for var in captured if var.shape]:
            captured.update(variables_in((*array.shape, *outer.array(array).strides)))
        self.captured = by_age(captured)

    def arguments(self, caller: Frame, scope: Scope, values: Sequence[Operand]) -> list[Typed]:
        registers = caller.registers(scope, self.params, values)
        for var in self.captured:
            # A captured array needs only its two pointers, since its strides are captured too.
            registers += caller.registers(scope, [var], [var])[:2]
        return registers

    def enter(self, callee: Frame, refs: Iterable[str]) -> Scope:
        """The scope of the body, in which the `arguments` have arrived in these registers."""
        code, scope, rest = callee.code, Scope(callee.code), iter(refs)
        callee.bind_registers(scope, self.params, rest)
        for var in self.captured:
            if var.shape:
                scope.bind(var, ArrayRef(next(rest), next(rest), self.outer.array(var).strides))
            else:
                callee.bind_registers(scope, [var], rest)
        # The optimiser can merge index checks if it knows that no length is negative.
        lengths = {size.atom for var in self.captured for size in var.shape}
        for var in self.captured:
            if callee.effort and var in lengths:
                is_length = code.let(f"icmp ult {scope.lanes(var)}, {2**62}")
                code.call("void", "llvm.assume", ("i1", is_length))
        return scope

    def define(
        self,
        callee: Frame,
        arguments: Sequence[Typed],
        results: Sequence[Var],
        body: Callable[[Scope], Sequence[Operand] | None],
        leading: Sequence[str] = (),
    ) -> None:
        """The body gives the results' values, or binds them. `leading` are extra parameters."""
        code = callee.code
        params = [(type, code.name()) for type, _ in arguments]
        scope = self.enter(callee, (ref for _, ref in params))
        for k, register in enumerate(callee.registers(scope, results, body(scope) or results)):
            code.store(register, code.offset("%results", 8 * k))
        signature = "ptr %context, ptr %outputs, ptr %results", *leading, *map(" ".join, params)
        callee.define(self.name, ", ".join(signature))

    def call(self, caller: Frame, scope: Scope, results: Sequence[Var], *arguments: Typed) -> None:
        code = caller.code
        types = [type for var in results for type in caller.register_types(var)]
        memory = code.reserve(8 * len(types))
        caller.pass_on(code.call("i64", self.name, CONTEXT, "%outputs", memory, *arguments))
        refs = [code.load(type, code.offset(memory, 8 * k)) for k, type in enumerate(types)]
        caller.bind_registers(scope, results, refs)
