"""Runs a function's statements, turning control flow on traced values into loops and branches.

`break`, `continue` and `return` set flags. What follows a statement that may have jumped runs in a
branch on those flags.
"""

from __future__ import annotations

import ast
import enum
import importlib
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from qiln.ir import named
from qiln.trace.calls import (
    Interpreted,
    apply_operator,
    call,
    errstate,
    get_attribute,
    get_item,
    logical_not,
    needs_python,
    set_attribute,
    set_item,
)
from qiln.trace.control import recursive_calls
from qiln.trace.core import (
    Suspects,
    Tracer,
    Unreachable,
    current,
    faults,
    holds_tracer,
    is_number,
    is_user_class,
    may_import_now,
)
from qiln.trace.interpreter.expressions import BINARY, Expressions, fork
from qiln.trace.interpreter.frame_state import FrameState
from qiln.trace.interpreter.loops import Header, Loop
from qiln.trace.outside import Outside
from qiln.trace.syntax import (
    FunctionNode,
    Jump,
    always_jumps,
    analyse,
    jumps,
    uses_type_parameters,
)
from qiln.trace.values import (
    UNBOUND,
    Algebraic,
    Call,
    Hint,
    Lifetimes,
    Object,
    Objects,
    Python,
    Variable,
    add_to_item,
    born,
    is_increment,
    is_opaque,
    parts_of,
    read,
)

_MAX_NESTING = 10
_Parameter = inspect.Parameter


def _nothing() -> None:
    pass


class Function(Interpreted):
    """A function with its source. One defined while tracing has its maker as `parent`."""

    is_users = True

    def __init__(
        self,
        node: FunctionNode,
        real: FunctionType,
        defaults: Sequence[Any],
        keyword_defaults: dict[str, Any],
        parent: Expressions | None = None,
    ) -> None:
        self.node, self.real, self.parent = node, real, parent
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
        self.__signature__ = inspect.Signature(parameters)

    @property
    def attributes(self) -> dict[str, Any]:
        """Those that the user's code has set on it."""
        own = ("node", "real", "parent", "__name__", "__qualname__", "__signature__")
        return {name: value for name, value in vars(self).items() if name not in own}

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace = current()
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}() {error}") from None
        bound.apply_defaults()
        if self.node.args.kwarg:
            born(bound.arguments[self.node.args.kwarg.arg])
        facts = analyse(self.node)
        if facts.is_generator:
            trace.refuse(f"{self.__name__} is a generator")
        if facts.sees_frame or (facts.quotes_locals and not trace.needs_native):
            trace.refuse(f"{self.__name__} looks at its own variables")
        location, path = trace.location, trace.stack.path
        trace.stack.path = (*path, location)
        try:
            key = self.node, id(self.real)
            result = recursive_calls.enter(
                key, self.parent, tuple(bound.arguments.values()), self._run
            )
        finally:
            trace.stack.path = path
        trace.location = location
        return result

    def _run(self, arguments: tuple[Any, ...]) -> Any:
        frame = Frame(self.real, self.node, self.parent)
        for name, value in zip(self.__signature__.parameters, arguments, strict=True):
            frame.bind(name, value)
        frame.block(frame.liveness.body)
        frame.trace[Lifetimes].end(frame)
        return read(frame.result)


class Comprehension(Expressions):
    def closure(self, node: FunctionNode) -> Function:
        spec = node.args
        keywords = zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
        defaults = self.each(spec.defaults)
        named = {a.arg: self.evaluate(default) for a, default in keywords if default}
        function: Function = born(Function(node, self.function, defaults, named, self))
        return function

    def header(self, items: ast.expr, loop: ast.AST) -> Any:
        header = Header(self, loop)
        sequence = header.sequence(items)
        return sequence if header.rolled is None else Hint(sequence, header.rolled)

    def outline(self, node: ast.expr, reason: str) -> Any:
        self.go_to(node)
        return self.trace.upcalls.outline(self, node, reason, None, None)[0]

    def comprehension_scope(self, variables: Sequence[str]) -> Expressions:
        return Comprehension(self.function, self.name, variables, self)


class Frame(FrameState, Comprehension):
    """One call of a function."""

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for k, node in enumerate(statements):
            self.go_to(node)
            self.trace.spend()
            if self.step(node, statements[k + 1 :] if isinstance(node, ast.If) else ()):
                return
            if self.skipping.value is not False:
                rest = statements[k + 1 :]
                for part in [[each] for each in rest] if self.is_deep or not rest else [rest]:
                    self.unless_skipping(part)
                return

    def step(self, node: ast.stmt, rest: Sequence[ast.stmt]) -> bool:
        """Run a statement. Tells whether that ran the rest of its block too."""
        trace = self.trace
        key, planned = ("statement", node, trace.stack.path), trace.plan.in_python
        is_users = self.is_users
        trace.fallback.sites += [key] * is_users
        try:
            if planned and key in planned:
                self.in_python(node, planned[key])
            elif isinstance(node, ast.If):
                return self.conditional(node, () if self.is_deep else rest)
            else:
                self.statement(node)
            return False
        except Exception as error:
            faults.examine(error)
            raise
        finally:
            if is_users:
                trace.fallback.sites.pop()

    def in_python(self, node: ast.stmt, reason: str) -> None:
        liveness = self.liveness
        later = liveness.after[node] | self.around | liveness.captured
        before = liveness.before[node] | liveness.captured
        value, jump = self.trace.upcalls.outline(self, node, reason, before, later)

        def leave(way: Jump) -> None:
            if way is Jump.RETURN:
                self.result.assign(value)
            self.set_flags(*[True] * way.value)

        def choose(ways: list[Jump]) -> None:
            if len(ways) == 1:
                leave(ways[0])
            else:
                fork(jump == ways[0].value, lambda: leave(ways[0]), lambda: choose(ways[1:]))

        ways = sorted(jumps(node), key=lambda way: way.value)
        if isinstance(node, ast.Raise):
            raise Unreachable
        choose(ways if ways and always_jumps([node]) else [Jump.NONE, *ways])

    @property
    def is_deep(self) -> bool:
        """From here on, a long run of early exits becomes branches in a row, not one in another."""
        return len(self.trace.since(self.result.birth)) >= _MAX_NESTING

    def unless_skipping(self, statements: Sequence[ast.stmt]) -> None:
        def skip() -> None:
            self.set_flags(True)
            self.forget(frozenset(), everything=True)

        def go_on() -> None:
            self.set_flags(False, False, False)
            self.arm(statements, statements[-1])

        fork(self.skipping.value, skip, go_on)

    def arm(self, statements: Sequence[ast.stmt], last: ast.stmt) -> None:
        self.block(statements)
        self.forget(self.liveness.after[last], everything=self.skipping.value is True)

    def conditional(self, node: ast.If, rest: Sequence[ast.stmt]) -> bool:
        """Tells whether it ran the rest of the block too, as it does if just one arm goes on."""
        condition, arms = self.test(node.test), [node.body, node.orelse]
        last: ast.stmt = node
        if not isinstance(condition, Tracer):
            self.block(arms[not condition])
            return False
        leaves = list(map(always_jumps, arms))
        absorbs = bool(rest) and leaves[0] != leaves[1]
        if absorbs:
            other = 1 if leaves[0] else 0
            arms[other], last = [*arms[other], *rest], rest[-1]
        self.go_to(node)
        fork(condition, lambda: self.arm(arms[0], last), lambda: self.arm(arms[1], last))
        return absorbs

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.ListComp() as gates) if self.trace.fallback.circuits:
                self.fold(None, gates, None)  # No list of gates is made, so the loop can stay.
            case ast.Expr():
                value = self.evaluate(node.value)
                if isinstance(value, Algebraic) and not isinstance(node.value, ast.Name):
                    value.dropped()
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self.store(node, partial(self.assign, target, value))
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
            case ast.Raise(exc=ast.expr() as error, cause=None):
                self.raise_error(error)
            case ast.Assert():
                self.assertion(node)
            case ast.FunctionDef() if not uses_type_parameters(node):
                decorators, function = self.each(node.decorator_list), self.closure(node)
                if getattr(node, "type_params", ()):  # Only Python can make those.
                    self.trace[Objects].origins[id(function)] = (
                        "statement",
                        node,
                        self.trace.stack.path,
                    )
                for decorator in reversed(decorators):
                    function = call(decorator, [function], {})
                self.bind(node.name, function)
            case ast.Delete():
                for target in node.targets:
                    self.delete(target)
            case ast.Import() | ast.ImportFrom():
                self.import_names(node)
            case ast.With(items) if all(self.is_harmless(item) for item in items):
                calls: Any = (item.context_expr for item in items)
                with errstate.within(self.arguments(each)[1] for each in calls):
                    self.block(node.body)
            case ast.Pass() | ast.Global() | ast.Nonlocal():
                pass
            case _:
                self.in_python(node, "")

    def is_harmless(self, item: ast.withitem) -> bool:
        """Compiled code gives no floating-point warnings, so there are none to silence."""
        call_node = item.context_expr
        if item.optional_vars or not isinstance(call_node, ast.Call):
            return False
        # Any other expression is left for Python to evaluate, once.
        if ast.unparse(call_node.func).rpartition(".")[2] != "errstate":
            return False
        if self.evaluate(call_node.func) is not np.errstate:
            return False
        return set(self.arguments(call_node)[1].values()) <= {"ignore", "warn"}

    def augment(self, node: ast.AugAssign) -> None:
        function, target = getattr(operator, f"i{BINARY[type(node.op)]}"), node.target

        def updated(old: Any) -> Any:
            value = self.evaluate(node.value)
            self.go_to(node)
            if self.is_users:
                errstate.repeat_operator(function, old, value)
            return self.making(node, lambda _: apply_operator(function, old, value))

        if isinstance(target, ast.Name):
            self.store(node, partial(self.assign, target, updated(self.evaluate(target))))
        elif isinstance(target, ast.Attribute):
            owner = self.evaluate(target.value)
            value = updated(get_attribute(owner, target.attr))
            self.store(node, partial(set_attribute, owner, target.attr, value))
        else:
            owner, key = self.evaluate(target.value), self.evaluate(target.slice)
            if (
                needs_python(owner, "__setitem__")
                and (number := self.plain_addend(node)) is not None
            ):
                self.trace[Python].operate(
                    "adding to an item", add_to_item, [owner, key, number], None
                )
                return
            self.store(node, partial(set_item, owner, key, updated(get_item(owner, key))))

    def plain_addend(self, node: ast.AugAssign) -> Any:
        """The number that it adds, if evaluating that early can make no difference."""
        if not isinstance(node.op, ast.Add):
            return None
        variable = self.variables.get(getattr(node.value, "id", ""))
        value = node.value.value if isinstance(node.value, ast.Constant) else None
        value = variable.value if type(variable) is Variable else value
        return value if is_number(value) else None

    def store(self, node: ast.stmt, write: Callable[[], None]) -> None:
        outside = self.trace[Outside]
        outside.is_adding = is_increment(node)
        try:
            write()
        finally:
            outside.is_adding = False

    def delete(self, target: ast.expr) -> None:
        if isinstance(target, ast.Name) and target.id in self.variables:
            self.evaluate(target)
            self.assign(target, UNBOUND)
        elif isinstance(target, ast.Subscript):
            call(operator.delitem, [self.evaluate(target.value), self.evaluate(target.slice)], {})
        else:
            self.trace.refuse(f"`del {ast.unparse(target)}` has no native form")

    def import_names(self, node: ast.Import | ast.ImportFrom) -> None:
        names = self.function.__globals__
        wanted = [a.name for a in node.names] if isinstance(node, ast.Import) else [node.module]
        is_loaded = getattr(node, "level", 0) or all(name in sys.modules for name in wanted)
        if not is_loaded and not may_import_now():
            self.trace.refuse("importing a module runs its code")
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                module = __import__(node.module or "", names, None, [alias.name], node.level)
                value = get_attribute(module, alias.name)
            else:
                value = (importlib.import_module if alias.asname else __import__)(alias.name)
            self.bind((alias.asname or alias.name).partition(".")[0], value)

    def raise_error(self, node: ast.expr) -> None:
        location, error = self.trace.location, self.evaluate(node)
        self.trace.location = location
        if isinstance(error, type) and issubclass(error, BaseException):
            error = call(error, (), {})
        parts = (
            list(parts_of((error.args, *vars(error).values()))) if self._made(error) else [error]
        )
        if any(isinstance(p, Object) or is_opaque(p) or _is_instance(p) for p in parts):
            self.trace.refuse("this exception holds an object")
        if isinstance(error, BaseException) and (
            holds_tracer(parts) or not isinstance(error, Exception)
        ):
            Call(_raise, [type(error), error.args, dict(vars(error))], {}).emit("raise")
            raise Unreachable
        if isinstance(error, Exception):
            self.trace[Suspects].append((error, None))
        raise error

    def _made(self, error: Any) -> bool:
        return isinstance(error, BaseException) and id(error) in self.trace[Objects].births

    def assertion(self, node: ast.Assert) -> None:
        error = ast.Call(ast.Constant(AssertionError), [node.msg] if node.msg else [], [])  # type: ignore[arg-type]
        if __debug__:
            fails = logical_not(self.test(node.test))
            fork(fails, lambda: self.raise_error(ast.copy_location(error, node)), _nothing)


def _is_instance(value: Any) -> bool:
    return is_user_class(type(value)) and not isinstance(value, tuple | enum.Enum)


@named("throw")
def _raise(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
    error = kind.__new__(kind, *args)
    error.args = args
    vars(error).update(attributes)
    raise error
