"""Traces a call into a program, with the steps that guard it and the recipes for its results."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, TracebackType
from typing import Any, NamedTuple

from qiln.ir import CompileError, Location, Program, Region, Var, VerifyError, tree, verify
from qiln.ir.guards import Action, Layout, Step
from qiln.trace.context import Options, Plan, Retrace, Stream, Trace, Unreachable, active
from qiln.trace.foreign import is_user_class
from qiln.trace.functions import interpret
from qiln.trace.guests import plugin_of
from qiln.trace.objects import call
from qiln.trace.outside import Axes, History, Outside, Source
from qiln.trace.recipes import Apply, make
from qiln.trace.results import Results, write
from qiln.trace.tracers import Array, Scalar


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
    fallbacks: dict[str, Location]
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
    plan = Plan()
    while True:
        trace = Trace(options, plan)
        token = active.set(trace)
        try:
            return _attempt(trace, function, arguments, keywords, history)
        except Retrace:
            continue
        except RecursionError:
            reasons = (plan.unrolled[key] for key in plan.recursive if key in plan.unrolled)
            raise next(reasons, trace.too_deep()) from None
        except Exception as error:
            if getattr(error, "location", None) is None:
                error.location = trace.location  # type: ignore[attr-defined]
            raise
        finally:
            active.reset(token)
            if trace.guest:
                trace.guest.close()


def users_part(error: Exception) -> TracebackType | None:
    """A traceback without the compiler's own frames. `python -X dev` keeps them."""
    location = getattr(error, "location", None)
    if sys.flags.dev_mode or not isinstance(location, Location):
        return error.__traceback__
    error.__suppress_context__ = True
    return location.traceback()


def _is_writeable(array: Any) -> bool:
    return bool(array.flags.writeable)


def _attempt(
    trace: Trace,
    function: Callable[..., Any],
    arguments: Sequence[Argument],
    keywords: Sequence[str],
    history: History,
) -> Traced:
    trace.interpret = interpret
    outside = trace.outside = Outside(trace, history, is_user_class)
    inner = inspect.unwrap(getattr(function, "func", getattr(function, "__func__", function)))
    if isinstance(inner, FunctionType):
        code = inner.__code__
        trace.location = Location(code.co_filename, code.co_firstlineno, code.co_name)
        outside.home = inner.__globals__
        package = str(inner.__globals__.get("__name__")).partition(".")[0]
        trace.package = None if package in ("numpy", "qiln") or plugin_of(inner) else package
    start = trace.location

    values = []
    for k, (name, value, static, axes) in enumerate(arguments):
        source = Source(value, outside.step(Action.ARGUMENT, None, k), name)
        values.append(outside.admit(source, not static, axes))
    signature = _signature(outside, values, keywords)
    if not isinstance(function, FunctionType):
        function = outside.admit(
            Source(function, outside.step(Action.CONSTANT, None, function), "function")
        )
    count, result = len(values) - len(keywords), None
    with suppress(Unreachable):
        result = call(function, values[:count], dict(zip(keywords, values[count:], strict=True)))

    trace.location = start
    results = Results()
    changes = results.changes()
    if changes and trace.options.standalone:
        trace.refuse(f"a captured program cannot change {changes[0][0].name}. Return the new value")
    results.survey([result, *(change[-1] for change in changes)])
    returns = results.recipe(result)
    writes = [
        Apply(write, results.pass_in(s), how, key, results.recipe(v)) for s, how, key, v in changes
    ]
    for source in {id(change[0]): change[0] for change in changes}.values():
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
            written.append(k)
            finals.append(final)
            if parameter.original is not None:
                pair = results.pass_in(parameter.original), results.pass_in(parameter.source)
                writes.append(Apply(write, pair[0], Action.ITEM, ..., pair[1]))

    for pack, *_ in outside.packs.values():
        pack.protect([outside.parameters[k].source for k in written])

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
        tuple(k for k, layout in enumerate(layouts) if layout == Layout.ROWS),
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

    def finish(values: Sequence[Any]) -> Any:
        made: dict[int, Any] = {}
        for change in writes:
            change.make(values, made)
        return make(returns, values, made)

    return Traced(
        program,
        outside.steps,
        results.passed[::-1],
        None if is_plain and not writes else finish,
        trace.bookkeeping,
        sorted(trace.plan.static),
        trace.fallbacks,
        outside.subjects,
        (count, tuple(keywords)),
        [_changed(*change[:3]) for change in changes]
        + [outside.parameters[k].source.name for k in written],
        trace.seeds,
        trace.calls_back
        or trace.guest is not None
        or bool(trace.seeds and not isinstance(trace.options.seeds, Stream)),
    )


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
