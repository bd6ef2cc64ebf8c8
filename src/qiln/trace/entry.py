"""Traces a call into a program, with the steps that guard it and the recipes for its results."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType, TracebackType
from typing import Any, NamedTuple

import numpy as np

from qiln.ir import (
    Action,
    CompileError,
    Layout,
    Location,
    Program,
    Region,
    Step,
    Var,
    VerifyError,
    tree,
    verify,
)
from qiln.trace.calls import Interpreted, call
from qiln.trace.control import flow
from qiln.trace.core import (
    Array,
    Fallback,
    Options,
    Plan,
    Retrace,
    Scalar,
    Source,
    Stream,
    Trace,
    Unreachable,
    active,
    faults,
)
from qiln.trace.interpreter import interpret
from qiln.trace.outside import Axes, History, Outside, refuse_self_overlap
from qiln.trace.python import Python, Results, finisher, outline
from qiln.trace.values import INPUTS, Apply, Object, plugin_of, write

_WHOLE = "the whole function"
_MAX_REMEDIES = 60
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
    plan, rounds = Plan(in_python=dict.fromkeys(history.in_python, "")), 0
    while True:
        trace = Trace(options, plan)
        token = active.set(trace)
        try:
            if (traced := _attempt(trace, function, arguments, keywords, history)) is not None:
                history.specialisations += bool(traced.specialised)
                return traced
        except Retrace:
            pass
        except RecursionError:
            reasons = (plan.unrolled[key] for key in plan.recursive if key in plan.unrolled)
            if (reason := next(reasons, None)) is None or not _remedy(trace, reason):
                raise reason or trace.too_deep() from None
        except Exception as error:
            if not trace.pending and not _remedy(trace, faults.doubt_about(error) or error):
                if getattr(error, "location", None) is None:
                    error.location = trace.location  # type: ignore[attr-defined]
                raise
        finally:
            active.reset(token)
            if trace.guest:
                trace.guest.close()
        if trace.pending:
            # What was learnt about code that Python now runs may no longer hold.
            rounds, left = rounds + 1, plan.in_python | trace.pending
            plan = Plan(in_python=left | ({_WHOLE: ""} if rounds > _MAX_REMEDIES else {}))


def _remedy(trace: Trace, error: Exception) -> bool:
    """Leave the innermost code around the error to Python that is not there yet."""
    if not isinstance(error, CompileError) or trace.options.exporting:
        return False
    keys: tuple[Hashable, ...] = getattr(error, "remedies", (_WHOLE,))
    # If Python has been given a part already, the cause of that is what the user needs to know.
    earlier = filter(None, (trace.plan.in_python.get(key) for key in keys))
    reason = next(earlier, None) or _reason(error.args[0])
    return any(
        trace.leave_to_python(key, reason)
        for key in keys
        if key != _WHOLE or not trace.options.standalone
    )


def _reason(message: str) -> str:
    """A refusal without its advice, which is about how to get it compiled."""
    first, *others = message.split(". ")
    return ". ".join([first, *(each for each in others if each.startswith("The source of"))])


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
    history: History,
) -> Traced | None:
    """None if it has found more to leave to Python."""
    trace.interpret, trace.outline, trace.remedies = interpret, outline, [_WHOLE]
    trace.call, trace.transformation = call, function if isinstance(function, Interpreted) else None
    outside = trace.outside = Outside(trace, history)
    trace.python = python = Python()
    inner = inspect.unwrap(getattr(function, "func", getattr(function, "__func__", function)))
    if isinstance(inner, FunctionType):
        code = inner.__code__
        trace.location = Location(code.co_filename, code.co_firstlineno, code.co_name)
        outside.home = python.globals[code.co_filename] = inner.__globals__
        package = str(inner.__globals__.get("__name__")).partition(".")[0]
        trace.package = None if package in ("numpy", "qiln") or plugin_of(inner) else package
    start = trace.location

    values = []
    for k, (name, value, static, axes) in enumerate(arguments):
        source = Source(value, outside.step(Action.ARGUMENT, None, k), name)
        if _WHOLE in trace.plan.in_python:
            outside.guard(source, _kind)  # Other calls may yet be native.
            values.append(Object(outside.reference(source)))
        else:
            values.append(outside.admit(source, not static, axes))
    signature = _signature(outside, values, keywords)
    if not isinstance(function, FunctionType):
        function = outside.admit(
            Source(function, outside.step(Action.CONSTANT, None, function), "function")
        )
    for load in trace.plan.preloaded:
        load(outside)
    count = len(values) - len(keywords)
    result = _run(trace, function, values[:count], dict(zip(keywords, values[count:], strict=True)))

    trace.location = start
    python.lifetimes.end(trace)
    python.sync.review()
    results, changes = Results(), outside.changes()
    if changes and trace.options.standalone:
        trace.refuse(f"a captured program cannot change {changes[0][0].name}. Return the new value")
    if trace.pending:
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
    if trace.pending:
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
    except VerifyError as error:
        if "outside its scope" not in str(error):
            raise
        message = (
            "a value from a run-time loop or branch, or from another compiled call, is used "
            "outside it. It got there through an object that qiln cannot follow"
        )
        raise CompileError(message, start) from error
    faults.require_no_doubts(program.body)
    for name, (location, runs_in, _) in trace.fallbacks.items():
        if trace.options.exporting and runs_in == "Python":
            raise CompileError(f"cannot export {name}, which runs in Python", location)
    if not trace.fallbacks:
        for label, location in list(python.unannounced.items())[:1]:
            trace.fallbacks[label] = Fallback(location, "Python")

    return Traced(
        program,
        outside.steps,
        results.passed[::-1],
        None if is_plain and not writes else finisher(writes, returns),
        trace.bookkeeping,
        sorted(trace.plan.static),
        trace.fallbacks,
        outside.subjects,
        (count, tuple(keywords)),
        [_changed(*change[:3]) for change in changes]
        + outside.changed_in_python
        + [each.source.name for each in python.sync.generators if each.source]
        + [outside.parameters[k].source.name for k in written],
        trace.seeds,
        trace.calls_back
        or trace.guest is not None
        or bool(trace.seeds and not isinstance(trace.options.seeds, Stream)),
    )


def _run(trace: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An exception is raised now, unless something must happen before it."""
    try:
        if _WHOLE in trace.plan.in_python:
            return trace.python.call(function, args, kwargs, trace.plan.in_python[_WHOLE])
        return call(function, args, kwargs)
    except Unreachable:
        return None
    except (CompileError, RecursionError):
        raise
    except Exception as error:
        outside = trace.outside
        is_written = any(p.storage and p.storage.read() is not p.var for p in outside.parameters)
        has_effects = is_written or bool(outside.changes() or trace.python.sync.generators)
        has_effects |= any(node.effects for node in trace.block.nodes)
        is_noted = any(error is each for each, _ in trace.suspects)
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
