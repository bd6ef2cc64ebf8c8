"""Traces a call into a program, with the steps that guard it and the recipes for its results."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType, TracebackType
from typing import Any, NamedTuple

import numpy as np

from qiln.ir import (
    Action,
    CompileError,
    Layout,
    Location,
    OutOfScopeError,
    Program,
    Region,
    Step,
    Var,
    tree,
    verify,
)
from qiln.trace.calls import Interpreted, call
from qiln.trace.control import flow, recursive_calls
from qiln.trace.core import (
    WHOLE_FUNCTION,
    Array,
    Axes,
    Fallback,
    History,
    Options,
    Plan,
    Provenance,
    Retrace,
    Scalar,
    Source,
    Stream,
    Suspects,
    Trace,
    TracedPackage,
    Unreachable,
    Upcalls,
    active,
    current,
    faults,
    package_of,
)
from qiln.trace.interpreter import interpret
from qiln.trace.outside import Outside, Preloads, refuse_self_overlap
from qiln.trace.python import ErrorPaths, PythonCalls, Results, Sync, finisher, outline
from qiln.trace.values import (
    INPUTS,
    Apply,
    Lifetimes,
    Object,
    Python,
    RunningPlugin,
    plugin_has_control,
    plugin_spec_of,
    running_plugin,
    write,
)

_MAX_FALLBACK_ROUNDS = 60
"""After so many attempts that each left something more to Python, all of it is."""


class Argument(NamedTuple):
    name: str
    value: Any
    static: bool = False
    axes: Axes | None = None


@dataclass(frozen=True)
class Traced:
    """`finish` is None if the program's results need no more than a tuple around them.

    `subjects` says what each step looks at, and `arity` how the arguments were passed.
    `changed` names what it writes to outside itself, and `seeds` are the generators that it draws
    from. It `is_tied` if it uses objects at run time that no step names.
    """

    program: Program
    steps: list[Step]
    passed: list[int]
    finish: Callable[[Sequence[Any]], Any] | None
    bookkeeping: set[Var]
    specialised: list[str]
    fallbacks: dict[str, Fallback]
    subjects: list[str]
    arity: tuple[int, tuple[str, ...]]
    changed: list[str]
    seeds: list[Any]
    is_tied: bool


def trace_call(
    function: Callable[..., Any],
    arguments: Sequence[Argument],
    keywords: Sequence[str],
    options: Options,
    history: History,
) -> Traced:
    """`keywords` name the last of the arguments."""
    plan, rounds = Plan(dict.fromkeys(history.in_python, "")), 0
    upcalls = Upcalls(
        call,
        interpret,
        outline,
        before_failure=lambda node: current()[ErrorPaths].before_failure(node),
        has_plugin=lambda: running_plugin() is not None,
        plugin_has_control=plugin_has_control,
    )
    while True:
        trace = Trace(options, plan, history, upcalls)
        token = active.set(trace)
        try:
            if (traced := _attempt(trace, function, arguments, keywords)) is not None:
                history.specialisations += bool(traced.specialised)
                return traced
        except Retrace:
            pass
        except RecursionError:
            recursive = plan[recursive_calls.RecursionPlan].recursive
            reasons = (plan.unrolled[key] for key in recursive if key in plan.unrolled)
            if (reason := next(reasons, None)) is None or not _fall_back(trace, reason):
                raise reason or trace.stack.too_deep(trace.location) from None
        except Exception as error:
            if not trace.fallback.pending and not _fall_back(
                trace, faults.doubt_about(error) or error
            ):
                if getattr(error, "location", None) is None:
                    error.location = trace.location  # type: ignore[attr-defined]
                raise
        finally:
            active.reset(token)
            if plugin := trace[RunningPlugin].plugin:
                plugin.close()
        if trace.fallback.pending:
            # What was learnt about code that Python now runs may no longer hold.
            rounds, left = rounds + 1, plan.in_python | trace.fallback.pending
            plan = Plan(left | ({WHOLE_FUNCTION: ""} if rounds > _MAX_FALLBACK_ROUNDS else {}))


def _fall_back(trace: Trace, error: Exception) -> bool:
    """Leave the innermost code around the error to Python that is not there yet."""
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


def _kind(value: Any) -> tuple[Any, ...]:
    return type(value), str(getattr(value, "dtype", None)) if type(value) is np.ndarray else None


def _is_writeable(array: Any) -> bool:
    return bool(array.flags.writeable)


def _attempt(
    trace: Trace,
    function: Callable[..., Any],
    arguments: Sequence[Argument],
    keywords: Sequence[str],
) -> Traced | None:
    """None if it has found more to leave to Python."""
    outside = Outside(trace, function if isinstance(function, Interpreted) else None)
    python = PythonCalls()
    inner = inspect.unwrap(getattr(function, "func", getattr(function, "__func__", function)))
    if isinstance(inner, FunctionType):
        code = inner.__code__
        trace.location = Location(code.co_filename, code.co_firstlineno, code.co_name)
        outside.own_globals = python.globals[code.co_filename] = inner.__globals__
        package = package_of(inner.__globals__.get("__name__"))
        if package not in ("numpy", "qiln") and not plugin_spec_of(inner):
            trace[TracedPackage].name = package
    start = trace.location

    values = []
    for k, (name, value, static, axes) in enumerate(arguments):
        source = Source(value, outside.step(Action.ARGUMENT, None, k), name)
        if WHOLE_FUNCTION in trace.plan.in_python:
            outside.guard(source, _kind)  # Other calls may yet be native.
            values.append(Object(outside.reference(source)))
        else:
            values.append(outside.admit(source, not static, axes))
    signature = _signature(outside, values, keywords)
    if not isinstance(function, FunctionType):
        function = outside.admit(
            Source(function, outside.step(Action.CONSTANT, None, function), "function")
        )
    for load in trace.plan[Preloads]:
        load(outside)
    count = len(values) - len(keywords)
    result = _run(trace, function, values[:count], dict(zip(keywords, values[count:], strict=True)))

    trace.location = start
    trace[Lifetimes].end(trace)
    python.sync.review()
    results, changes = Results(), outside.changes()
    if changes and trace.options.standalone:
        trace.refuse(f"a captured program cannot change {changes[0][0].name}. Return the new value")
    if trace.fallback.pending:
        return None
    results.survey([result, *(change.value for change in changes)])
    returns = results.recipe(result)
    writes = [python.sync.write(results, results.pass_in(each.source), each) for each in changes]
    returns = results.complete(returns)
    python.sync.finish()
    touched = [*(change.source for change in changes), *outside.in_python]
    for source in {id(source): source for source in touched}.values():
        for other in outside.by_type:
            if other is not source and type(other.value) is type(source.value):
                outside.step(Action.OTHER_THAN, source, other.step)

    written, finals = [], []
    for k, parameter in enumerate(outside.parameters):
        if (storage := parameter.storage) is None:
            continue
        if storage.write_refused:
            outside.guard(parameter.source, _is_writeable)
        if (final := storage.read()) is not parameter.var:
            refuse_self_overlap(outside, parameter)
            written.append(k)
            finals.append(final)
            if parameter.original is not None:
                pair = results.pass_in(parameter.original), results.pass_in(parameter.source)
                writes.append(Apply(write, pair[0], Action.ITEM, ..., pair[1]))

    for pack, *_ in outside.packs.values():
        if INPUTS in trace.plan.in_python:
            pack.give_up()
        pack.protect([outside.parameters[k].source for k in written])
    if trace.fallback.pending:
        return None

    layouts = [step.operand.layout for step in outside.steps if step.action == Action.PASS]
    is_plain = _is_plain(returns, len(results.operands))
    program = Program(
        getattr(inner, "__name__", type(inner).__name__),
        tuple(outside.sizes),
        Region([p.var for p in outside.parameters], trace.block.nodes, results.operands + finals),
        tuple(written),
        signature,
        returns if is_plain or trace.options.standalone else _all_results(results.forms),
        tuple(k for k, layout in enumerate(layouts) if layout >= Layout.ROWS),
        tuple(
            k for k, layout in enumerate(layouts) if layout in (Layout.ROWS, Layout.IRREGULAR_ROWS)
        ),
        tuple(results.forms),
    )
    try:
        verify(program)
    except OutOfScopeError as error:
        message = (
            "a value from a run-time loop or branch, or from another compiled call, is used "
            "outside it. It got there through an object that qiln cannot follow"
        )
        raise CompileError(message, start) from error
    faults.require_no_doubts(program.body)
    for name, (location, runs_in, _) in trace.fallback.taken.items():
        if trace.options.exporting and runs_in == "Python":
            raise CompileError(f"cannot export {name}, which runs in Python", location)
    if not trace.fallback.taken:
        for label, location in list(python.unannounced.items())[:1]:
            trace.fallback.taken[label] = Fallback(location, "Python")

    return Traced(
        program,
        outside.steps,
        results.passed[::-1],
        None if is_plain and not writes else finisher(writes, returns),
        trace[Provenance].bookkeeping,
        sorted(trace.plan.static),
        trace.fallback.taken,
        outside.subjects,
        (count, tuple(keywords)),
        [_changed(*change[:3]) for change in changes]
        + outside.changed_in_python
        + [each.source.name for each in python.sync.generators if each.source]
        + [outside.parameters[k].source.name for k in written],
        trace[Outside].seeds,
        trace[Python].calls_back
        or trace[RunningPlugin].plugin is not None
        or bool(trace[Outside].seeds and not isinstance(trace.options.seeds, Stream)),
    )


def _run(trace: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An exception is raised now, unless something must happen before it."""
    try:
        if WHOLE_FUNCTION in trace.plan.in_python:
            return trace[Python].call(function, args, kwargs, trace.plan.in_python[WHOLE_FUNCTION])
        return call(function, args, kwargs)
    except Unreachable:
        return None
    except (CompileError, RecursionError):
        raise
    except Exception as error:
        outside = trace[Outside]
        is_written = any(p.storage and p.storage.read() is not p.var for p in outside.parameters)
        has_effects = is_written or bool(outside.changes() or trace[Sync].generators)
        has_effects |= any(node.effects for node in trace.block.nodes)
        is_noted = any(error is each for each, _ in trace[Suspects])
        if trace.options.standalone or faults.doubt_about(error) or not (has_effects and is_noted):
            raise
        flow.raise_at_run_time(error)
        return None


def _changed(source: Source, action: Action | None, key: Any) -> str:
    return key if source.name == "globals" and action == Action.ITEM else source.name


def _all_results(forms: Sequence[str]) -> tuple[tree.Leaf, ...]:
    return tuple(tree.Leaf(k, form) for k, form in enumerate(forms))


def _is_plain(returns: Any, count: int) -> bool:
    if returns is None or isinstance(returns, tree.Leaf):
        return count == (returns is not None) and getattr(returns, "position", 0) == 0
    positions = (
        [getattr(part, "position", None) for part in returns] if type(returns) is tuple else None
    )
    return bool(count) and positions == list(range(count))


def _signature(outside: Outside, values: Sequence[Any], keywords: Sequence[str]) -> Any:
    """The arguments as a pytree whose leaves point at the program's parameters."""
    positions: dict[Any, int] = {p.storage or p.var: k for k, p in enumerate(outside.parameters)}

    def leaf(value: Any) -> Any:
        if isinstance(value, Array) and value.storage in positions:
            return tree.Leaf(positions[value.storage], "array")
        if isinstance(value, Scalar) and value.content in positions:
            return tree.Leaf(positions[value.content], "python" if value.weak else "scalar")
        return value

    described = tree.map_leaves(leaf, tuple(values))
    count = len(values) - len(keywords)
    return described[:count], dict(zip(keywords, described[count:], strict=True))
