"""Runs a function's statements, turning control flow on traced values into loops and branches.

The IR has no jumps, so `break`, `continue` and `return` set the flags of `frame_state.py`. What
follows a statement that may have jumped runs in a branch on those flags.

To add a statement, give it a case in `Frame.statement`, and one in `Liveness._before` if it assigns
or jumps. A statement with no case is run by Python.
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

from qiln.ir import load, named
from qiln.trace import calls, core, values
from qiln.trace.calls import call, errstate
from qiln.trace.control import recursive_calls
from qiln.trace.core import Unreachable, current, faults
from qiln.trace.interpreter.expressions import BINARY, Expressions, fork
from qiln.trace.interpreter.frame_state import FrameState
from qiln.trace.interpreter.loops import Header, Loop
from qiln.trace.outside import Outside
from qiln.trace.syntax import FunctionNode, Jump, always_jumps, analyse, jumps, uses_type_parameters
from qiln.trace.values import Objects, Python

_MAX_NESTING = 10
_Parameter = inspect.Parameter


class Function(calls.Interpreted):
    """A function to interpret. One that is defined while tracing has that scope as `parent`."""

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
        # The defaults belong to the last positional parameters.
        names = [a.arg for a in spec.posonlyargs + spec.args]
        positional = dict(zip(reversed(names), reversed(defaults), strict=False))
        groups: Any = (
            (_Parameter.POSITIONAL_ONLY, spec.posonlyargs, positional),
            (_Parameter.POSITIONAL_OR_KEYWORD, spec.args, positional),
            (_Parameter.VAR_POSITIONAL, [spec.vararg], {}),
            (_Parameter.KEYWORD_ONLY, spec.kwonlyargs, keyword_defaults),
            (_Parameter.VAR_KEYWORD, [spec.kwarg], {}),
        )
        parameters = [
            _Parameter(a.arg, kind, default=given.get(a.arg, _Parameter.empty))
            for kind, group, given in groups
            for a in filter(None, group)
        ]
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
            values.born(bound.arguments[self.node.args.kwarg.arg])
        facts = analyse(self.node)
        if facts.is_generator:
            trace.refuse(f"{self.__name__} is a generator")
        if facts.sees_frame or (facts.quotes_locals and not trace.needs_native):
            trace.refuse(f"{self.__name__} looks at its own variables")
        location, path = trace.location, trace.stack.path
        trace.stack.path = (*path, location)
        try:
            key, arguments = (self.node, id(self.real)), tuple(bound.arguments.values())
            result = recursive_calls.enter(key, self.parent, arguments, self._run)
        finally:
            trace.stack.path = path
        trace.location = location
        return result

    def _run(self, arguments: tuple[Any, ...]) -> Any:
        frame = Frame(self.real, self.node, self.parent)
        for name, value in zip(self.__signature__.parameters, arguments, strict=True):
            frame.bind(name, value)
        frame.block(frame.liveness.body)
        frame.trace[values.Lifetimes].end(frame)
        return values.read(frame.result)


class Comprehension(Expressions):
    """A scope that can evaluate any expression, but has no statements."""

    def closure(self, node: FunctionNode) -> Function:
        spec = node.args
        keywords = zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
        defaults = self.each(spec.defaults)
        named = {a.arg: self.evaluate(default) for a, default in keywords if default}
        function: Function = values.born(Function(node, self.function, defaults, named, self))
        return function

    def header(self, items: ast.expr, loop: ast.AST) -> Any:
        header = Header(self, loop)
        sequence = header.sequence(items)
        return sequence if header.rolled is None else values.Hint(sequence, header.rolled)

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
                # The rest gets one branch, or if those nest too deeply, one for each statement.
                rest = statements[k + 1 :]
                if rest and not self.is_deep:
                    self.unless_skipping(rest)
                else:
                    for each in rest:
                        self.unless_skipping([each])
                return

    def step(self, node: ast.stmt, rest: Sequence[ast.stmt]) -> bool:
        """Run a statement. Tells whether that ran the rest of its block too."""
        trace = self.trace
        site = self.site(node, "statement")
        if self.is_users:
            trace.fallback.sites.append(site)
        try:
            if (reason := self.reason_for_python(site)) is not None:
                self.in_python(node, reason)
            elif isinstance(node, ast.If):
                return self.conditional(node, () if self.is_deep else rest)
            else:
                self.statement(node)
            return False
        except Exception as error:
            faults.examine(error)
            raise
        finally:
            if self.is_users:
                trace.fallback.sites.pop()

    def in_python(self, node: ast.stmt, reason: str) -> None:
        """Have Python run the statement, and then make here the jump that it made there."""
        liveness = self.liveness
        later = liveness.after[node] | self.around | liveness.captured
        before = liveness.before[node] | liveness.captured
        value, jump = self.trace.upcalls.outline(self, node, reason, before, later)

        def leave(way: Jump) -> None:
            if way is Jump.RETURN:
                self.result.assign(value)
            # `continue` sets one flag, `break` two, and `return` all three.
            self.set_flags(*[True] * way.value)

        def choose(ways: list[Jump]) -> None:
            first, *others = ways
            if others:
                fork(jump == first.value, lambda: leave(first), lambda: choose(others))
            else:
                leave(first)

        ways = sorted(jumps(node), key=lambda way: way.value)
        if isinstance(node, ast.Raise):
            raise Unreachable
        choose(ways if ways and always_jumps([node]) else [Jump.NONE, *ways])

    @property
    def is_deep(self) -> bool:
        """Whether early exits must now become branches in a row, and not one inside another."""
        return len(self.trace.since(self.result.birth)) >= _MAX_NESTING

    def unless_skipping(self, statements: Sequence[ast.stmt]) -> None:
        """Run the statements in a branch that is taken only if no jump has happened."""

        def skip() -> None:
            # Each arm knows the flag's value, and says so to save later branches on it.
            self.set_flags(True)
            self.forget(frozenset(), everything=True)

        def go_on() -> None:
            self.set_flags(False, False, False)
            self.arm(statements, statements[-1])

        fork(self.skipping.value, skip, go_on)

    def conditional(self, node: ast.If, rest: Sequence[ast.stmt]) -> bool:
        """Run an `if`. Tells whether that ran `rest` too, which is the rest of its block."""
        condition, body, orelse = self.test(node.test), node.body, node.orelse
        if not isinstance(condition, core.Tracer):
            self.block(body if condition else orelse)
            return False
        # If just one arm goes on, the rest moves into it, and so needs no branch on the flags.
        absorbs = bool(rest) and always_jumps(body) != always_jumps(orelse)
        if absorbs:
            body, orelse = (arm if always_jumps(arm) else [*arm, *rest] for arm in (body, orelse))
        last = rest[-1] if absorbs else node
        self.go_to(node)
        fork(condition, lambda: self.arm(body, last), lambda: self.arm(orelse, last))
        return absorbs

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.ListComp() as gates) if self.trace.fallback.circuits:
                self.fold(None, gates, None)  # No list of gates is made, so the loop can stay.
            case ast.Expr():
                value = self.evaluate(node.value)
                if isinstance(value, values.Algebraic) and not isinstance(node.value, ast.Name):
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
                # If it reaches Python, then Python must define it, to give it its type parameters.
                if getattr(node, "type_params", ()):
                    self.trace[Objects].origins[id(function)] = self.site(node, "statement")
                for decorator in reversed(decorators):
                    function = call(decorator, [function])
                self.bind(node.name, function)
            case ast.Delete():
                for target in node.targets:
                    self.delete(target)
            case ast.Import() | ast.ImportFrom():
                self.import_names(node)
            case ast.With(items) if all(self.is_quiet_errstate(item) for item in items):
                contexts: Any = (item.context_expr for item in items)
                with errstate.within(self.arguments(each)[1] for each in contexts):
                    self.block(node.body)
            case ast.Pass() | ast.Global() | ast.Nonlocal():
                pass
            case _:
                self.in_python(node, "")

    def is_quiet_errstate(self, item: ast.withitem) -> bool:
        """Whether it is an `np.errstate` that only ignores or warns. Native code never warns."""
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
        """Evaluate the target's parts once, and then read, update and write it."""
        function, target = getattr(operator, f"i{BINARY[type(node.op)]}"), node.target

        def update(get: Callable[..., Any], put: Callable[..., None], *place: Any) -> None:
            old, value = get(*place), self.evaluate(node.value)
            self.go_to(node)
            if self.is_users:
                errstate.repeat_operator(function, old, value)
            new = self.at_site(node, lambda _: calls.apply_operator(function, old, value))
            self.store(node, partial(put, *place, new))

        if isinstance(target, ast.Name):
            update(self.evaluate, self.assign, target)
        elif isinstance(target, ast.Attribute):
            owner = self.evaluate(target.value)
            update(calls.get_attribute, calls.set_attribute, owner, target.attr)
        else:
            owner, key = self.evaluate(target.value), self.evaluate(target.slice)
            # `counts[key] += 1` on Python's object takes one call into Python, and not three.
            number = self.plain_addend(node) if calls.needs_python(owner, "__setitem__") else None
            if number is not None:
                operands = [owner, key, number]
                self.trace[Python].operate("adding to an item", values.add_to_item, operands, None)
            else:
                update(calls.get_item, calls.set_item, owner, key)

    def plain_addend(self, node: ast.AugAssign) -> Any:
        """The number that it adds, if evaluating that early can make no difference."""
        if not isinstance(node.op, ast.Add):
            return None
        variable = self.variables.get(getattr(node.value, "id", ""))
        value = node.value.value if isinstance(node.value, ast.Constant) else None
        value = variable.value if type(variable) is values.Variable else value
        return value if core.is_number(value) else None

    def store(self, node: ast.stmt, write: Callable[[], None]) -> None:
        """Do an assignment's write. `Outside` is told if it only increments a counter."""
        outside = self.trace[Outside]
        outside.is_adding = values.is_increment(node)
        try:
            write()
        finally:
            outside.is_adding = False

    def delete(self, target: ast.expr) -> None:
        if isinstance(target, ast.Name) and target.id in self.variables:
            self.evaluate(target)
            self.assign(target, values.UNBOUND)
        elif isinstance(target, ast.Subscript):
            call(operator.delitem, [self.evaluate(target.value), self.evaluate(target.slice)])
        else:
            self.trace.refuse(f"`del {ast.unparse(target)}` has no native form")

    def import_names(self, node: ast.Import | ast.ImportFrom) -> None:
        names = self.function.__globals__
        wanted = [a.name for a in node.names] if isinstance(node, ast.Import) else [node.module]
        level = getattr(node, "level", 0)
        for name in () if level else wanted:
            if core.package_of(name) == "qiln" or name == "numpy.random":
                load(str(name))  # It has no effect that the program could see.
        is_loaded = level or all(name in sys.modules for name in wanted)
        if not is_loaded and not core.may_import_now():
            self.trace.refuse("importing a module runs its code")
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                module = __import__(node.module or "", names, None, [alias.name], node.level)
                value = calls.get_attribute(module, alias.name)
            else:
                value = (importlib.import_module if alias.asname else __import__)(alias.name)
            self.bind((alias.asname or alias.name).partition(".")[0], value)

    def raise_error(self, node: ast.expr) -> None:
        location, error = self.trace.location, self.evaluate(node)
        self.trace.location = location
        if isinstance(error, type) and issubclass(error, BaseException):
            error = call(error, ())
        is_new = isinstance(error, BaseException) and values.birth_of(error)
        parts = list(values.parts_of((error.args, *vars(error).values()))) if is_new else [error]
        if any(values.is_opaque(p) or _is_instance(p) for p in parts):
            self.trace.refuse("this exception holds an object")
        # Python builds an exception with traced parts at run time. It also raises those, such as
        # `SystemExit`, that the tracer would not catch.
        if isinstance(error, Exception) and not core.holds_tracer(parts):
            faults.accept(error)
        elif isinstance(error, BaseException):
            values.Call(_raise, [type(error), error.args, dict(vars(error))], {}).emit("raise")
            raise Unreachable
        raise error

    def assertion(self, node: ast.Assert) -> None:
        error = ast.Call(ast.Constant(AssertionError), [node.msg] if node.msg else [], [])  # type: ignore[arg-type]
        if __debug__:
            fails = calls.logical_not(self.test(node.test))
            fork(fails, lambda: self.raise_error(ast.copy_location(error, node)), lambda: None)


def _is_instance(value: Any) -> bool:
    return core.is_user_class(type(value)) and not isinstance(value, tuple | enum.Enum)


@named("throw")
def _raise(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
    # The user's `__init__` has been traced already, so it must not run again.
    error = kind.__new__(kind, *args)
    error.args = args
    vars(error).update(attributes)
    raise error
