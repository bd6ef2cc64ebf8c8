"""Runs a function's statements, turning control flow on traced values into loops and branches.

`break`, `continue` and `return` set flags. What follows a statement that may have jumped runs in a
branch on those flags.
"""

from __future__ import annotations

import ast
import importlib
import inspect
import operator
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from qiln.ir import BOOL, FALSE, INT64, Failure, Operand, Size
from qiln.trace import flow
from qiln.trace.builtins import logical_not
from qiln.trace.context import Unroll, current
from qiln.trace.expressions import BINARY, Expressions, fork, read
from qiln.trace.liveness import Names, always_jumps, analyse, breaks
from qiln.trace.numbers import require
from qiln.trace.objects import (
    Interpreted,
    apply_operator,
    call,
    get_attribute,
    get_item,
    iterate,
    set_attribute,
    set_item,
)
from qiln.trace.places import DEAD, UNBOUND, Variable, born
from qiln.trace.sequences import ADAPTERS, Counted, counted
from qiln.trace.source import FunctionNode
from qiln.trace.tracers import Scalar, Tracer, as_operand, dtype_of, integer, is_number

MAX_UNROLLED = 20_000
MAX_DEPTH = 48
_Parameter = inspect.Parameter


def _nothing() -> None:
    pass


class Function(Interpreted):
    """A function with its source. One defined while tracing has its maker as `parent`."""

    def __init__(
        self,
        node: FunctionNode,
        real: FunctionType,
        defaults: Sequence[Any],
        keyword_defaults: dict[str, Any],
        parent: Expressions | None = None,
    ) -> None:
        self._node, self._real, self._parent = node, real, parent
        self.__name__ = self.__qualname__ = getattr(node, "name", "<lambda>")
        spec = node.args
        kinds: list[Any] = [_Parameter.POSITIONAL_ONLY] * len(spec.posonlyargs)
        kinds += [_Parameter.POSITIONAL_OR_KEYWORD] * len(spec.args)
        given = [_Parameter.empty] * len(kinds) + list(defaults)
        positional = zip(spec.posonlyargs + spec.args, kinds, given[len(defaults) :], strict=True)
        parameters = [_Parameter(a.arg, kind, default=default) for a, kind, default in positional]
        if spec.vararg:
            parameters.append(_Parameter(spec.vararg.arg, _Parameter.VAR_POSITIONAL))
        for a in spec.kwonlyargs:
            default = keyword_defaults.get(a.arg, _Parameter.empty)
            parameters.append(_Parameter(a.arg, _Parameter.KEYWORD_ONLY, default=default))
        if spec.kwarg:
            parameters.append(_Parameter(spec.kwarg.arg, _Parameter.VAR_KEYWORD))
        self._signature = inspect.Signature(parameters)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace = current()
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}() {error}") from None
        bound.apply_defaults()
        if trace.depth >= MAX_DEPTH:
            raise RecursionError
        frame = Frame(self._real, self._node, self._parent)
        if frame.liveness.is_generator:
            trace.refuse(f"{self.__name__} is a generator, which cannot be compiled. Return a list")
        for name, value in bound.arguments.items():
            frame.variables[name].value = value
        if self._node.args.kwarg:
            born(bound.arguments[self._node.args.kwarg.arg])
        location = trace.location
        trace.depth += 1
        try:
            frame.block(frame.liveness.body)
        finally:
            trace.depth -= 1
        result = read(frame.result, RuntimeError)
        trace.location = location
        return result


class Comprehension(Expressions):
    def closure(self, node: FunctionNode) -> Function:
        spec = node.args
        keywords = zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
        defaults = self.each(spec.defaults)
        named = {a.arg: self.evaluate(default) for a, default in keywords if default}
        function: Function = born(Function(node, self.function, defaults, named, self))
        return function

    def comprehension_scope(self, variables: Sequence[str]) -> Expressions:
        return Comprehension(self.function, self.name, variables, self)


class Frame(Comprehension):
    """One call of a function."""

    def __init__(self, real: FunctionType, node: FunctionNode, parent: Expressions | None) -> None:
        self.liveness = analyse(node)
        super().__init__(
            real, getattr(node, "name", "<lambda>"), sorted(self.liveness.locals), parent
        )
        self.globals = self.liveness.globals
        self.result = Variable(f"the result of {self.name}", DEAD)
        self.flags = self.skipping, self.leaving, self.returned = tuple(
            Variable(name, False) for name in ("skipping", "leaving", "returned")
        )
        self.around: Names = frozenset()

    def set_flags(self, *values: Any) -> None:
        for flag, value in zip(self.flags, values, strict=False):
            if flag.value is not value:
                flag.assign(value)

    def forget(self, live: Names, everything: bool = False) -> None:
        """Drop the variables that nothing will read, of those that the current scope wrote."""
        if self.skipping.value is not False:
            live = self.around if self.skipping.value is True else live | self.around
        live = frozenset() if self.returned.value is True else live
        for place in list(self.variables.values() if everything else self.trace.scope.journal):
            name = place.name
            own = self.variables.get(name) is place and name not in self.liveness.captured
            if own and name not in live:
                place.assign(DEAD)

    def unless(self, flag: Variable, body: Callable[[], None]) -> None:
        def otherwise() -> None:
            self.set_flags(
                *(
                    False if k >= self.flags.index(flag) else f.value
                    for k, f in enumerate(self.flags)
                )
            )
            body()

        fork(flag.value, lambda: flag.assign(True), otherwise)

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for k, node in enumerate(statements):
            self.go_to(node)
            rest = statements[k + 1 :] if isinstance(node, ast.If) else ()
            if isinstance(node, ast.If):
                if self.conditional(node, rest):
                    return
            else:
                self.statement(node)
            if self.skipping.value is not False:
                if rest := statements[k + 1 :]:
                    self.unless(self.skipping, lambda: self.arm(rest, rest[-1]))  # noqa: B023
                return

    def arm(self, statements: Sequence[ast.stmt], last: ast.stmt) -> None:
        self.block(statements)
        self.forget(self.liveness.after[last], everything=self.skipping.value is True)

    def conditional(self, node: ast.If, rest: Sequence[ast.stmt]) -> bool:
        """Tells whether it ran the rest of the block too, as it does if just one arm goes on."""
        condition, arms, last = self.test(node.test), [node.body, node.orelse], node
        if not isinstance(condition, Tracer):
            self.block(arms[not condition])
            return False
        jumps = list(map(always_jumps, arms))
        absorbs = bool(rest) and jumps[0] != jumps[1]
        if absorbs:
            arms[jumps[0]], last = [*arms[jumps[0]], *rest], rest[-1]  # type: ignore[assignment]
        self.go_to(node)
        fork(condition, lambda: self.arm(arms[0], last), lambda: self.arm(arms[1], last))
        return absorbs

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr():
                self.evaluate(node.value)
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self.assign(target, value)
            case ast.AnnAssign():
                if node.value:
                    self.assign(node.target, self.evaluate(node.value))
            case ast.AugAssign():
                self.augment(node)
            case ast.For() | ast.While():
                Loop(self, node).run()
            case ast.Return():
                self.result.assign(self.evaluate(node.value))
                self.set_flags(True, True, True)
            case ast.Break():
                self.set_flags(True, True)
            case ast.Continue():
                self.set_flags(True)
            case ast.Raise(exc=ast.expr() as error):
                self.raise_error(error)
            case ast.Assert():
                self.assertion(node)
            case ast.FunctionDef():
                decorators, function = self.each(node.decorator_list), self.closure(node)
                for decorator in reversed(decorators):
                    function = call(decorator, [function], {})
                self.place(node.name).assign(function)
            case ast.Delete():
                for target in node.targets:
                    self.delete(target)
            case ast.Import() | ast.ImportFrom():
                self.import_names(node)
            case ast.With(items) if all(self.is_harmless(item) for item in items):
                self.block(node.body)
            case ast.Pass() | ast.Global() | ast.Nonlocal():
                pass
            case _:
                keyword = ast.unparse(node).split(maxsplit=1)[0].rstrip(":")
                self.trace.refuse(
                    f"this `{keyword}` statement cannot be compiled. Move it outside the function"
                )

    def is_harmless(self, item: ast.withitem) -> bool:
        """Compiled code gives no floating-point warnings, so there are none to silence."""
        call_node = item.context_expr
        if item.optional_vars or not isinstance(call_node, ast.Call):
            return False
        if self.evaluate(call_node.func) is not np.errstate:
            return False
        return set(self.arguments(call_node)[1].values()) <= {"ignore", "warn"}

    def augment(self, node: ast.AugAssign) -> None:
        function, target = getattr(operator, f"i{BINARY[type(node.op)]}"), node.target

        def updated(old: Any) -> Any:
            value = self.evaluate(node.value)
            self.go_to(node)
            return apply_operator(function, old, value)

        if isinstance(target, ast.Name):
            self.assign(target, updated(self.evaluate(target)))
        elif isinstance(target, ast.Attribute):
            owner = self.evaluate(target.value)
            set_attribute(owner, target.attr, updated(get_attribute(owner, target.attr)))
        else:
            owner, key = self.evaluate(target.value), self.evaluate(target.slice)
            set_item(owner, key, updated(get_item(owner, key)))

    def delete(self, target: ast.expr) -> None:
        if isinstance(target, ast.Name) and target.id in self.variables:
            self.evaluate(target)
            self.assign(target, UNBOUND)
        elif isinstance(target, ast.Subscript):
            call(operator.delitem, [self.evaluate(target.value), self.evaluate(target.slice)], {})
        else:
            self.trace.refuse(f"`del {ast.unparse(target)}` cannot be compiled")

    def import_names(self, node: ast.Import | ast.ImportFrom) -> None:
        names = self.function.__globals__
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                module = __import__(node.module or "", names, None, [alias.name], node.level)
                value = get_attribute(module, alias.name)
            else:
                value = (importlib.import_module if alias.asname else __import__)(alias.name)
            self.place((alias.asname or alias.name).partition(".")[0]).assign(value)

    def message(self, node: ast.JoinedStr) -> tuple[str, list[Operand]]:
        """An f-string as a template, and the run-time values that fill it."""
        template, values = "", list[Operand]()
        for part in node.values:
            value = self.evaluate(part.value) if isinstance(part, ast.FormattedValue) else None
            if isinstance(part, ast.FormattedValue) and _is_shown_at_run_time(value):
                spec = self.evaluate(part.format_spec) or ""
                fields = []
                for each in value if isinstance(value, tuple) else [value]:
                    fields.append(f"{{{len(values)}:{spec}}}")
                    values.append(as_operand(each, dtype_of(each)))
                inner = ", ".join(fields)
                template += (
                    f"({inner}{',' * (len(fields) == 1)})" if isinstance(value, tuple) else inner
                )
            else:
                known = part
                if isinstance(part, ast.FormattedValue):
                    known = ast.FormattedValue(
                        ast.Constant(value), part.conversion, part.format_spec
                    )
                template += self.evaluate(known).replace("{", "{{").replace("}", "}}")
        return template, values

    def raise_error(self, node: ast.expr) -> None:
        location = self.trace.location
        match node:
            case ast.Call(kind, [ast.JoinedStr() as text], []):
                exception = self.evaluate(kind)
                template, values = self.message(text)
                error = call(exception, [template.format(*[0] * len(values))], {})
                if values:
                    self.trace.location = location
                    require(FALSE, Failure(type(error), template, error), values)
            case _:
                error = self.evaluate(node)
        self.trace.location = location
        raise error

    def assertion(self, node: ast.Assert) -> None:
        error = ast.Call(ast.Constant(AssertionError), [node.msg] if node.msg else [], [])  # type: ignore[arg-type]
        if __debug__:
            fails = logical_not(self.test(node.test))
            fork(fails, lambda: self.raise_error(ast.copy_location(error, node)), _nothing)


def _is_shown_at_run_time(value: Any) -> bool:
    parts = value if type(value) is tuple else (value,)
    return all(map(is_number, parts)) and any(isinstance(part, Scalar) for part in parts)


class Loop:
    """One `for` or `while` statement. It stays a loop, unless Python must see each iteration."""

    def __init__(self, frame: Frame, node: ast.For | ast.While) -> None:
        self.frame, self.node, self.trace = frame, node, frame.trace

    def run(self) -> None:
        frame, node = self.frame, self.node
        items = self.sequence(node.iter) if isinstance(node, ast.For) else None
        going = Variable("going", frame.test(node.test) if isinstance(node, ast.While) else True)
        outer, frame.around = frame.around, frame.liveness.around[node]
        frame.go_to(node)
        try:
            self.repeat(items, going)
        finally:
            frame.around = outer
        endless = (
            isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and node.test.value
        )
        if endless and not breaks(node.body) and frame.returned.value is not False:
            frame.set_flags(True, True, True)
            return

        def ended_early() -> None:
            frame.set_flags(frame.returned.value, frame.returned.value)

        def ran_out() -> None:
            frame.set_flags(False, False, False)
            frame.arm(node.orelse, node)

        if node.orelse:
            fork(frame.leaving.value, ended_early, ran_out)
        else:
            ended_early()

    def sequence(self, node: ast.expr) -> Any:
        """A loop's items, as `Counted` if `enumerate`, `zip` or `reversed` can stay rolled."""
        frame = self.frame
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
            return frame.evaluate(node)
        function = frame.evaluate(node.func)
        if not any(function is adapter for adapter in ADAPTERS) or any(
            isinstance(a, ast.Starred) for a in node.args
        ):
            return frame.evaluate(node)
        args = [self.sequence(argument) for argument in node.args]
        kwargs = frame.arguments(ast.copy_location(ast.Call(node.func, [], node.keywords), node))[1]
        count = 1 if function is enumerate else len(args)
        sequences = [counted(value) for value in args[:count]]
        if sequences and None not in sequences:
            return ADAPTERS[function](*sequences, *args[count:], **kwargs)
        return call(function, [self.spelled_out(value) for value in args], kwargs)

    def spelled_out(self, items: Any) -> Any:
        if not isinstance(items, Counted):
            return items
        return map(items.item, map(Size.of, range(operator.index(integer(items.length)))))

    def repeat(self, items: Any, going: Variable) -> None:
        trace, node = self.trace, self.node
        sequence = counted(items)
        rolls = isinstance(node, ast.While) or sequence is not None
        if going.value is False or (sequence is not None and sequence.length == 0):
            return
        if rolls and trace.options.autograph and node not in trace.plan.unrolled:
            try:
                self.roll(sequence, going)
                return
            except Unroll as signal:
                if signal.key is not node:
                    raise
        if sequence is not None and (error := trace.plan.unrolled.get(node)):
            trace.concrete(as_operand(integer(sequence.length), INT64), error)
        self.unroll(iterate(self.spelled_out(items)) if isinstance(node, ast.For) else None, going)

    def iteration(self, item: Any) -> None:
        frame, node = self.frame, self.node
        frame.go_to(node)
        if isinstance(node, ast.For):
            frame.assign(node.target, item)
        frame.block(node.body)
        frame.set_flags(False)

    def go_on(self, going: Variable) -> None:
        frame, node = self.frame, self.node
        if isinstance(node, ast.For):
            going.assign(logical_not(frame.leaving.value))
        else:
            fork(
                frame.leaving.value,
                lambda: going.assign(False),
                lambda: going.assign(frame.test(node.test)),
            )

    def roll(self, sequence: Counted | None, going: Variable) -> None:
        frame, node = self.frame, self.node
        conditional = sequence is None or any(
            isinstance(n, ast.Return | ast.Break) for s in node.body for n in ast.walk(s)
        )

        def body(counter: Size) -> None:
            frame.set_flags(False, False, False)
            frame.go_to(node)
            self.iteration(sequence and sequence.item(counter))
            self.go_on(going)
            frame.forget(frame.around)

        limit = None if sequence is None else sequence.length
        places = frame.variables | {f"${v.name}": v for v in (*frame.flags, frame.result)}
        flow.Loop(node, limit, going if conditional else None, body, places).run()

    def unroll(self, items: Any, going: Variable) -> None:
        frame, trace = self.frame, self.trace
        error = trace.plan.unrolled.get(self.node)
        for _ in range(MAX_UNROLLED):
            if items is None and isinstance(going.value, Tracer):
                if error is None:
                    fork(going.value, _nothing, _nothing)  # Refuses, since autograph is off.
                assert error is not None
                going.value = bool(trace.concrete(as_operand(going.value, BOOL), error))
            item = None if items is None or going.value is False else next(items, UNBOUND)
            if going.value is False or item is UNBOUND:
                return

            def once(item: Any = item) -> None:
                frame.set_flags(False, False, False)
                self.iteration(item)
                self.go_on(going)
                frame.forget(frame.around)

            fork(going.value, once, _nothing)
        frame.go_to(self.node)
        reason = f" It is unrolled because {error}" if error else ""
        trace.refuse(f"this loop would be unrolled more than {MAX_UNROLLED} times.{reason}")
