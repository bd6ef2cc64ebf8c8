"""Traces a call into a program, with the steps that guard it and the recipes for its results.

`trace_call` is the only place that makes a `Trace`. It makes attempts until one runs to the end. An
attempt that learns something too late notes that in the `Plan`, from which the next one starts.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, TracebackType
from typing import Any, NamedTuple

import numpy as np

from qiln import ir
from qiln.ir import Action, CompileError, Layout, Location, Operand, Program, frozen, tree
from qiln.trace import core, values
from qiln.trace.calls import Interpreted, call
from qiln.trace.control import recursive_calls
from qiln.trace.core import WHOLE_FUNCTION, Fallback, Plan, Retrace, Source, Trace, current, faults
from qiln.trace.interpreter import interpret
from qiln.trace.numbers import raise_at_run_time
from qiln.trace.outside import Outside, Preloads, refuse_self_overlap
from qiln.trace.python import ErrorPaths, PythonCalls, Results, finisher, outline

_MAX_FALLBACK_ROUNDS = 60
"""After this many attempts that each left more to Python, the whole function is left to it."""


_ESCAPED = (
    "a value from a run-time loop or branch, or from another compiled call, is used outside it. "
    "It got there through an object that qiln cannot follow"
)
_UPCALLS = core.Upcalls(
    call,
    interpret,
    outline,
    before_failure=lambda node: current()[ErrorPaths].before_failure(node),
    has_plugin=lambda: values.running_plugin() is not None,
    plugin_has_control=values.plugin_has_control,
)


class Argument(NamedTuple):
    name: str
    value: Any
    static: bool = False
    axes: core.Axes | None = None


@frozen
class Traced:
    """A program, and all that its caller must do before and after running it."""

    program: Program
    steps: list[ir.Step]
    """They fetch the inputs, and check that the program is valid for them."""
    passed: list[int]
    """The steps whose values `finish` needs besides the program's results."""
    finish: Callable[[Sequence[Any]], Any] | None
    """Writes to outside objects and builds the return value. None if the results are that value."""
    bookkeeping: set[ir.Var]
    specialised: list[str]
    fallbacks: dict[str, Fallback]
    subjects: list[str]
    """What each step looks at, as the user would spell it."""
    arity: tuple[int, tuple[str, ...]]
    """The number of positional arguments, and the names of the others."""
    changed: list[str]
    """The outside objects that it writes to, by name."""
    seeds: list[Any]
    """The generators that it draws from."""
    is_tied: bool
    """Whether it uses objects at run time that no step names."""


def trace_call(
    function: Callable[..., Any],
    arguments: Sequence[Argument],
    keywords: Sequence[str],
    options: core.Options,
    history: core.History,
) -> Traced:
    """Trace `function`. The last of the arguments are passed by name, as `keywords` lists them."""
    plan, rounds = Plan(dict.fromkeys(history.in_python, "")), 0
    while True:
        trace = Trace(options, plan, history, _UPCALLS)
        token = core.active.set(trace)
        try:
            traced = _Attempt(trace, function).run(arguments, keywords)
            history.specialisations += bool(traced.specialised)
            return traced
        except Retrace:
            pass
        except RecursionError:
            # If a recursion was inlined because it had no run-time form, that is the real error.
            recursive = plan[recursive_calls.RecursionPlan].recursive
            reasons = (plan.unrolled[key] for key in recursive if key in plan.unrolled)
            if (reason := next(reasons, None)) is None or not _fall_back(trace, reason):
                raise reason or trace.stack.too_deep(trace.location) from None
        except Exception as error:
            # With a fallback pending, the error may not occur in the next attempt.
            cause = faults.doubt_about(error) or error
            if not trace.fallback.pending and not _fall_back(trace, cause):
                if getattr(error, "location", None) is None:
                    error.location = trace.location  # type: ignore[attr-defined]
                raise
        finally:
            core.active.reset(token)
            if plugin := trace[values.RunningPlugin].plugin:
                plugin.close()
        if trace.fallback.pending:
            # What was learnt about code that Python now runs may no longer hold.
            plan, rounds = Plan(plan.in_python | trace.fallback.pending), rounds + 1
            if rounds > _MAX_FALLBACK_ROUNDS:
                plan.in_python[WHOLE_FUNCTION] = ""


def _fall_back(trace: Trace, error: Exception) -> bool:
    """Leave the error's innermost site that is still native to Python. False if there is none."""
    if not isinstance(error, CompileError) or trace.options.exporting:
        return False
    keys = (WHOLE_FUNCTION,) if error.fallback_sites is None else error.fallback_sites
    # If Python has been given a part already, the cause of that is what the user needs to know.
    earlier = filter(None, (trace.plan.in_python.get(key) for key in keys))
    reason = next(earlier, None) or error.summary
    return any(
        trace.fallback.leave_to_python(key, reason)
        for key in keys
        if key != WHOLE_FUNCTION or not trace.options.standalone
    )


def users_part(error: Exception) -> TracebackType | None:
    """A traceback without the compiler's own frames. `python -X dev` keeps them."""
    location = getattr(error, "location", None)
    if sys.flags.dev_mode or not isinstance(location, Location):
        return error.__traceback__
    error.__suppress_context__ = True
    return location.traceback()


def _type_and_dtype(value: Any) -> tuple[Any, ...]:
    return type(value), str(value.dtype) if type(value) is np.ndarray else None


def _is_writeable(array: Any) -> bool:
    return bool(array.flags.writeable)


class _Attempt:
    """One attempt at a trace. `run` lists its phases."""

    def __init__(self, trace: Trace, function: Callable[..., Any]) -> None:
        self.trace, self.function = trace, function
        self.outside = Outside(trace, function if isinstance(function, Interpreted) else None)
        self.python = PythonCalls()
        inner = inspect.unwrap(getattr(function, "func", getattr(function, "__func__", function)))
        self.name = getattr(inner, "__name__", type(inner).__name__)
        if isinstance(inner, FunctionType):
            code = inner.__code__
            trace.location = Location(code.co_filename, code.co_firstlineno, code.co_name)
            self.outside.own_globals = self.python.globals[code.co_filename] = inner.__globals__
            package = core.package_of(inner.__globals__.get("__name__"))
            if package not in ("numpy", "qiln") and not values.plugin_spec_of(inner):
                trace[core.TracedPackage].name = package

    def run(self, arguments: Sequence[Argument], keywords: Sequence[str]) -> Traced:
        trace, outside, start = self.trace, self.outside, self.trace.location
        given = [self.admit(k, argument) for k, argument in enumerate(arguments)]
        count = len(given) - len(keywords)
        args, kwargs = tuple(given[:count]), dict(zip(keywords, given[count:], strict=True))
        signature = self.describe_parameters((args, kwargs))
        result = self.call(args, kwargs)

        trace.location = start
        changes = self.end_call()
        results = Results()
        results.survey([result, *(change.value for change in changes)])
        returns = results.recipe(result)
        writes = [self.python.sync.write(results, results.pass_in(c.source), c) for c in changes]
        returns = results.complete(returns)
        self.python.sync.finish()
        self.guard_against_aliases([*(change.source for change in changes), *outside.in_python])
        written = self.written_parameters(results, writes)

        is_plain = _is_plain(returns, len(results.operands))
        flat = tuple(tree.Leaf(k, form) for k, form in enumerate(results.forms))
        shown = returns if is_plain or trace.options.standalone else flat
        program = self.assemble(signature, results, shown, written)
        self.check(program, start)
        return Traced(
            program,
            outside.steps,
            results.passed[::-1],
            None if is_plain and not writes else finisher(writes, returns),
            trace[core.Provenance].bookkeeping,
            sorted(trace.plan.static),
            trace.fallback.taken,
            outside.subjects,
            (count, tuple(keywords)),
            [_changed(*change[:3]) for change in changes]
            + outside.changed_in_python
            + [each.source.name for each in self.python.sync.generators if each.source]
            + [outside.parameters[k].source.name for k in written],
            outside.seeds,
            self.python.calls_back
            or values.running_plugin() is not None
            or bool(outside.seeds and not isinstance(trace.options.seeds, core.Stream)),
        )

    def admit(self, position: int, argument: Argument) -> Any:
        """Guard an argument, and give what the traced code gets in its place."""
        outside = self.outside
        step = outside.step(Action.ARGUMENT, None, position)
        source = Source(argument.value, step, argument.name)
        if WHOLE_FUNCTION in self.trace.plan.in_python:
            outside.guard(source, _type_and_dtype)  # A call with other types may yet be native.
            if values.framework_of(argument.value):
                outside.guard(source, values.is_tracked)
            return values.Object(outside.reference(source))
        return outside.admit(source, not argument.static, argument.axes)

    def describe_parameters(self, arguments: Any) -> Any:
        """The arguments as a pytree whose leaves point at the program's parameters."""
        parameters = self.outside.parameters
        positions: dict[Any, int] = {p.storage or p.var: k for k, p in enumerate(parameters)}

        def leaf(value: Any) -> Any:
            if isinstance(value, core.Array) and value.storage in positions:
                return tree.Leaf(positions[value.storage], "array")
            if isinstance(value, core.Scalar) and value.content in positions:
                return tree.Leaf(positions[value.content], "python" if value.weak else "scalar")
            return value

        return tree.map_leaves(leaf, arguments)

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Interpret the function. Gives None if it always raises at run time."""
        trace, outside, function = self.trace, self.outside, self.function
        if not isinstance(function, FunctionType):
            function = outside.admit(outside.constant(function, "function"))
        for load in trace.plan[Preloads]:
            load(outside)
        try:
            if (reason := trace.plan.in_python.get(WHOLE_FUNCTION)) is not None:
                return self.python.call(function, args, kwargs, reason)
            return call(function, args, kwargs)
        except core.Unreachable:
            return None
        except (CompileError, RecursionError):
            raise
        except Exception as error:
            # The program's own exception is raised now, unless effects must happen before it.
            if trace.options.standalone or not (self.has_effects() and faults.is_accepted(error)):
                raise
            raise_at_run_time(error)
            return None

    def has_effects(self) -> bool:
        """Whether the program so far does anything that its caller could see."""
        return (
            any(p.storage and p.storage.read() is not p.var for p in self.outside.parameters)
            or bool(self.outside.changes() or self.python.sync.generators)
            or any(node.effects for node in self.trace.block.nodes)
        )

    def end_call(self) -> list[Any]:
        """Release what the function still holds, and give its changes to outside objects."""
        trace = self.trace
        trace[values.Lifetimes].end(trace)
        self.python.sync.review()
        changes = self.outside.changes()
        if changes and trace.options.standalone:
            name = changes[0].source.name
            trace.refuse(f"a captured program cannot change {name}. Return the new value")
        if trace.fallback.pending:
            raise Retrace
        return changes

    def guard_against_aliases(self, touched: Sequence[Source]) -> None:
        """The trace took these to differ from the other objects of their class, so check that."""
        for source in {id(source): source for source in touched}.values():
            for other in self.outside.by_type:
                if other is not source and type(other.value) is type(source.value):
                    self.outside.step(Action.OTHER_THAN, source, other.step)

    def written_parameters(self, results: Results, writes: list[Any]) -> dict[int, Operand]:
        """The last value of each array parameter that is written to. This may add to `writes`."""
        outside, written = self.outside, {}
        for k, parameter in enumerate(outside.parameters):
            if (storage := parameter.storage) is None:
                continue
            if storage.write_refused:
                outside.guard(parameter.source, _is_writeable)
            if (final := storage.read()) is not parameter.var:
                refuse_self_overlap(outside, parameter)
                written[k] = final
                if parameter.original is not None:  # The program got a copy, so copy that back.
                    original, copy = map(results.pass_in, (parameter.original, parameter.source))
                    writes.append(values.Apply(values.write, original, Action.ITEM, ..., copy))
        for pack, *_ in outside.packs.values():
            if values.INPUTS in self.trace.plan.in_python:
                pack.give_up()
            pack.protect([outside.parameters[k].source for k in written])
        if self.trace.fallback.pending:
            raise Retrace
        return written

    def assemble(
        self, signature: Any, results: Results, returns: Any, written: dict[int, Operand]
    ) -> Program:
        outside = self.outside
        layouts = [step.operand.layout for step in outside.steps if step.action == Action.PASS]
        outputs = [*results.operands, *written.values()]
        by_rows = Layout.ROWS, Layout.IRREGULAR_ROWS
        return Program(
            self.name,
            tuple(outside.sizes),
            ir.Region([p.var for p in outside.parameters], self.trace.block.nodes, outputs),
            tuple(written),
            signature,
            returns,
            tuple(k for k, layout in enumerate(layouts) if layout >= Layout.ROWS),
            tuple(k for k, layout in enumerate(layouts) if layout in by_rows),
            tuple(results.forms),
        )

    def check(self, program: Program, start: Location) -> None:
        """Reject a program that is not valid, and complete the list of its fallbacks."""
        taken = self.trace.fallback.taken
        try:
            ir.verify(program)
        except ir.OutOfScopeError as error:
            raise CompileError(_ESCAPED, start) from error
        faults.require_no_doubts(program.body)
        for name, (location, runs_in, _) in taken.items():
            if self.trace.options.exporting and runs_in == "Python":
                raise CompileError(f"cannot export {name}, which runs in Python", location)
        # A mere conversion in Python, such as `str(x)`, is reported only if nothing else is.
        if self.python.unannounced and not taken:
            label, location = next(iter(self.python.unannounced.items()))
            taken[label] = Fallback(location, "Python")


def _changed(source: Source, action: Action | None, key: Any) -> str:
    return key if source.name == "globals" and action == Action.ITEM else source.name


def _is_plain(returns: Any, count: int) -> bool:
    """Whether the function returns just the program's results: none, one, or a tuple of all."""
    if returns is None:
        return count == 0
    parts = returns if type(returns) is tuple else [returns]
    positions = [part.position if isinstance(part, tree.Leaf) else None for part in parts]
    return count > 0 and positions == list(range(count))
