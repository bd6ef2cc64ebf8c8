"""Emits the calls that Python makes at run time, each as one `host` op at its place in the program.

What a call costs depends on what it `Touches`. One that may run the user's code is wrapped in the
steps of `sync.py`, and one that may write to arrays makes the shared ones be loaded again.
"""

from __future__ import annotations

import enum
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import FLOAT64, OBJECT, Operand, Size, Var, is_inexact
from qiln.trace import core
from qiln.trace.calls import Interpreted, Reach
from qiln.trace.core import Array, RunTime, is_reporter, is_user_function
from qiln.trace.outside import Outside
from qiln.trace.python.escape import Handover
from qiln.trace.python.generator_state import lock_is_reentrant
from qiln.trace.python.sync import Sync
from qiln.trace.python.thunks import Invoke, unpacked_results
from qiln.trace.values import (
    Apply,
    BoundMethod,
    Counted,
    Memory,
    Object,
    Python,
    Range,
    Shareable,
    SharedArray,
    counted,
    forbid,
    is_opaque,
    make_range,
    new_site,
    parts_of,
    running_plugin,
)

Result = tuple[Any, Any]
"""A recipe, and what it gives: `object`, a class of Python's numbers, or a dtype and a rank."""


class Touches(enum.Enum):
    """What a call may get at besides its arguments."""

    NOTHING = 0
    """It runs no code that qiln does not know."""
    GENERATORS = 1
    """It only draws from a generator whose state the program holds."""
    OBJECTS = 2
    """It may run a handler of the user's, but leaves arrays alone."""
    ANYTHING = 3


def name_of(function: Any) -> str:
    """How warnings and the IR name a callable."""
    if isinstance(function, Object):
        return "a callable object"
    if isinstance(function, core.Method):
        return function.parts[0]
    if isinstance(function, Interpreted):
        return str(getattr(function, "__name__", "a function"))
    owner = getattr(function, "__self__", None)
    name = getattr(function, "__name__", None) or type(function).__name__
    if isinstance(function, MethodType | BuiltinMethodType) and not isinstance(owner, ModuleType):
        kind = getattr(owner, "python_type", None) or type(owner)
        return name if owner is None else f"{kind.__name__}.{name}"
    module = str(getattr(function, "__module__", None) or "builtins").split(".")
    public = [part for part in module if part[0] != "_" and part != "builtins"]
    return ".".join([*public[:2], name])


def _is_native_method(function: Any) -> bool:
    """Whether it is a method of a random generator, or one of qiln's own on a traced value."""
    if not isinstance(function, MethodType | BuiltinMethodType):
        return False
    owner, inner = function.__self__, getattr(function, "__func__", None)
    is_traced = inner is not None and isinstance(owner, RunTime)
    is_qilns = is_traced and core.is_own(inner) and not is_user_function(inner)
    return is_qilns or core.rule_for(type(owner)).draw is not None


def _makes_instances(kind: Any) -> bool:
    """Whether calling it surely gives an instance of exactly this class."""
    is_plain = isinstance(kind, type) and type(kind).__call__ is type.__call__
    return is_plain and kind not in (type, reversed) and not isinstance(kind.__new__, FunctionType)


def _warn(*args: Any, stacklevel: int, **kwargs: Any) -> None:
    """At run time, `warnings.warn`. `stacklevel` counts the user's frames outside the call."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), 1)
    levels = [k for k, (frame, _) in frames if not core.is_own_file(frame.f_code.co_filename)]
    kwargs["stacklevel"] = levels[: stacklevel + 1][-1]
    warnings.warn(*args, **kwargs)


def _are_clean(values: Sequence[Any]) -> bool:
    """Whether none of the values can hide something that a derivative would have to follow."""
    return all(p.is_clean if isinstance(p, Object) else not is_opaque(p) for p in parts_of(values))


class PythonCalls(Python):
    """The implementation of `trace[Python]`."""

    def __init__(self) -> None:
        super().__init__()
        trace = self.trace
        trace[Python] = trace[PythonCalls] = self
        # These are made now, since their variables belong to the outermost scope.
        self.memory, self.reach, self.sync = trace[Memory], trace[Reach], trace[Sync]

    def emit(
        self,
        label: str,
        handover: Handover,
        action: Any,
        results: Sequence[Result],
        touches: Touches = Touches.ANYTHING,
        isolated: bool = False,
    ) -> list[Any]:
        """Emits an op that follows the recipe `action`, and gives traced values for the results.

        An `isolated` call's results depend on its operands alone, and no later call sees those.
        """
        trace, sync, count = self.trace, self.sync, len(results)
        if trace.fallback.circuits and self.reach.sees_plugin:
            trace.refuse(f"{label} would run in Python, where the circuit cannot see its gates")
        is_outermost = not trace.fallback.boundaries and not trace.options.standalone
        plugin = running_plugin()
        if self.reach.sees_plugin and is_outermost and plugin and plugin.has_own_arrays:
            trace.give_up(f"{label} needs PennyLane's tensors, with their requires_grad")
        self.count += 1
        steps, results = [action], list(results)
        if trace.scope.is_isolated:
            touches = Touches.NOTHING
        is_clean = isolated and not any(map(self._may_vary, handover.operands))
        only_reports = touches in (Touches.GENERATORS, Touches.OBJECTS)
        # The token links this call's operands to later results, unless they cannot get there.
        is_harmless = trace.scope.is_isolated or (isolated and (is_clean or only_reports))
        if takes_token := trace.derivatives.order and not is_harmless:
            token = core.as_operand(self.token.value, FLOAT64)
            results.append((handover.leaf(token, "python"), float))
        syncs = touches is not Touches.NOTHING and not trace.options.standalone
        draws = syncs and touches is Touches.GENERATORS and lock_is_reentrant()
        if draws:  # It keeps the lock, and nothing outside can change.
            syncs = False
            sync.store_generators()
        if syncs:
            first, (last, changed) = sync.before(handover), sync.after(handover)
            # Converting a result may run the user's code too, so it comes before the comparison.
            steps = [*first, action, *(recipe for recipe, _ in results), *last]
            results.append((changed, bool))
        clobbers = touches is Touches.ANYTHING or draws or (syncs and bool(sync.generators))
        variables = handover.host(label, steps, results, clobbers)
        values = [
            Object(var) if var.dtype == OBJECT else core.wrap(var, not isinstance(kind, tuple))
            for var, (_, kind) in zip(variables, results, strict=True)
        ]
        if clobbers:
            sync.clobbers |= touches is Touches.ANYTHING
            self.memory.clobber()
        for value in values:
            if isinstance(value, Object):
                value.is_clean, value.is_fetched = is_clean, handover.has_outside_items
        if takes_token:
            self.token.assign(values.pop(count))
        if syncs:
            sync.resume(values[-1])
        if draws:
            sync.load_generators()
        return values[:count]

    def announce(self, label: str, reason: str = "") -> None:
        """Has a warning name this use of Python."""
        fallback = core.Fallback(self.trace.location, "Python", reason)
        self.trace.fallback.taken.setdefault(label, fallback)

    def may_reach(self, value: Any) -> None:
        self.reach.add(value)

    def may_write_arrays(self) -> bool:
        return self.reach.may_write_arrays()

    def _emit_typed(
        self, label: str, handover: Handover, action: Any, result: Any, *how: Any
    ) -> Any:
        """`emit` for an action that gives one value of the type `result`, or a list, or None."""
        if isinstance(result, list):
            return self.emit(label, handover, action, unpacked_results(action, result), *how)
        results = [] if result is None else [(action, result)]
        return next(iter(self.emit(label, handover, action, results, *how)), None)

    def access(self, label: str, function: Any, values: Sequence[Any], result: Any = object) -> Any:
        handover = Handover()
        handover.may_write = False
        action = Apply(function, *map(handover.recipe, values))
        return self._emit_typed(label, handover, action, result, Touches.NOTHING)

    def operate(
        self,
        label: str,
        function: Any,
        values: Sequence[Any],
        result: Any = object,
        copies: bool = False,
    ) -> Any:
        handover = Handover(copies)
        action = Apply(function, *map(handover.recipe, values))
        kind = values[0].kind if isinstance(values[0], Object) else type(values[0])
        touches = Touches.OBJECTS if kind and is_reporter(kind) else Touches.ANYTHING
        self.mention(label)
        isolated = touches is Touches.OBJECTS or (copies and _are_clean(values))
        made = self._emit_typed(label, handover, action, result, touches, isolated)
        if function is iter and touches is Touches.OBJECTS and isinstance(made, Object):
            made.kind = kind  # A progress bar's iterator only reports, too.
        return made

    def call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str = ""
    ) -> Any:
        if isinstance(function, Object) and function.is_fetched:
            self.reach.give_up()  # It may be any function, so nothing can be forecast.
        if isinstance(function, BoundMethod):
            return self.call_method(function.owner, function.name, args, kwargs)
        if _is_native_method(function):
            return self.call_method(function.__self__, function.__name__, args, kwargs)
        if bar := core.bar_of_range(function):
            return self.call(bar, [make_range(*args)], kwargs, reason)
        if (module := getattr(function, "__module__", None)) == "logging":
            self.reach.add(sys.modules[module].root)
        if function is warnings.warn and type(kwargs.get("stacklevel")) is int:
            return self._warn(args, kwargs)
        reads = not isinstance(function, Object) and core.only_reads(function)
        is_ufunc = isinstance(function, np.ufunc) and core.is_numerical(function)
        has_no_out = is_ufunc and len(args) == function.nin and "out" not in kwargs
        handover = Handover(copies=reads or has_no_out)
        inner = function.__func__ if isinstance(function, MethodType) else function
        is_users = is_user_function(inner) or isinstance(inner, Interpreted)
        if not is_users and inner is not function:
            # A library's method may change its object at will, like any other argument.
            handover.is_for_library = True
            callee = Apply(MethodType, handover.shared(inner), handover.recipe(function.__self__))
        else:
            callee = handover.shared(function)
        handover.is_for_library = not is_users
        handover.is_for_logger = module == "logging"
        label, kind = name_of(function), None if is_users else core.rule_for(function).result
        is_text = isinstance(getattr(function, "__self__", None), str)
        is_conversion = reads and (module == "builtins" or is_text)
        isolated = core.is_isolated(function) or (is_conversion and _are_clean(args))
        if function is not print and function is not warnings.warn:
            if is_conversion:
                self.mention(label)
            else:
                self.announce(label, reason)
        items = counted(args[0]) if args and core.is_progress_bar(function) else None
        if items and (item := self._native_items(args[0], items)):
            # Python counts through a copy, and the loop takes its items from the sequence itself.
            handover.copies = True
            bar = self._invoke(label, handover, callee, args, kwargs, None, True, True)
            bar.kind, bar.item = function, item
            return bar
        made = self._invoke(label, handover, callee, args, kwargs, kind, reads, isolated)
        if isinstance(made, Object) and _makes_instances(function):
            made.kind = function
        return made

    def _native_items(self, sequence: Any, items: Counted) -> Callable[[Size], Any] | None:
        """How a loop over a progress bar gets its items. None if the bar needs the real sequence.

        A copy will do for the bar only if the items are taken natively, so `Sync.review` starts
        the trace again if no loop has asked for them.
        """
        site, live = new_site(("bar", self.trace.location)), items.live
        if site in self.trace.plan.in_python:
            return None
        if not isinstance(sequence, range | Range):  # A range cannot change.
            self.sync.idle_bars.add(site)

        def item(index: Size) -> Any:
            self.sync.idle_bars.discard(site)
            if live is None:
                return items.item(index)
            if live.length != items.length:
                live.give_up("changing the length under a progress bar")
            return live[core.integer(index)]

        return item

    def _warn(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Inlined calls have no frames, so the op gets the line that `stacklevel` points at."""
        trace, handover = self.trace, Handover(copies=True)
        here, level = trace.location, max(kwargs["stacklevel"], 1)
        lines = [*trace.stack.path[1:], here]
        trace.location = lines[-min(level, len(lines))]
        try:
            named = kwargs | {"stacklevel": max(level - len(lines), 0)}
            return self._invoke("warnings.warn", handover, _warn, args, named, None, True, True)
        finally:
            trace.location = here

    def call_method(
        self, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        kind = getattr(owner, "python_type", type(owner))
        if isinstance(owner, Object):
            kind = owner.kind
        label = f"{kind.__name__}.{name}" if kind else self._spelling(name)
        # Appending runs no code of the user's, so nothing outside needs to be synchronised.
        if kind is list and name == "append" and len(args) == 1 and not kwargs:
            if source := self.trace[Outside].sources.get(id(owner)):
                self.trace[Outside].changed_in_python.append(source.name)
            else:
                self.mention(label)
            # A new `Object` is not known as the outside list, so this does not count as a read.
            owner = Object(owner.operand, list) if isinstance(owner, Object) else owner
            return self.access(label, list.append, [owner, *args], result=None)
        draw = core.rule_for(kind).draw
        if draw and not isinstance(owner, RunTime):
            self.trace[Outside].changed_in_python.append(f"the generator of {label}")
        if draw and (drawn := draw(owner, name, args, kwargs, label)) is not None:
            self.announce(label)
            return drawn
        reads = kind is not None and is_reporter(kind)
        handover = Handover(copies=reads)
        handover.is_for_library = True
        handover.is_for_logger = kind is not None and kind.__module__ == "logging"
        callee = Apply(getattr, handover.recipe(owner), name)
        isolated = reads or draw is not None
        self.reach.name(name)
        self.announce(label)
        return self._invoke(label, handover, callee, args, kwargs, None, reads, isolated)

    def _spelling(self, name: str) -> str:
        text = self.trace.fallback.innermost_callee()
        return text if text.endswith(f".{name}") and len(text) < 40 else f"the method {name}"

    def _invoke(
        self,
        label: str,
        handover: Handover,
        callee: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        kind: type | None,
        reads: bool,
        isolated: bool,
    ) -> Any:
        named = {name: handover.recipe(value) for name, value in kwargs.items()}
        action = Invoke(callee, list(map(handover.recipe, args)), named)
        touches = Touches.OBJECTS if reads else Touches.ANYTHING
        (made,) = self.emit(label, handover, action, [(action, kind or object)], touches, isolated)
        if isinstance(made, Object):
            made.may_finalize = not reads
        return made

    def box(self, value: Any) -> Var:
        if isinstance(value, Object):
            return value.operand
        if value is None:
            made = ops.empty(self.trace, OBJECT, ())
            assert isinstance(made, Var)
            return made
        handover = Handover()
        return self._boxed(handover, handover.recipe(value))

    def _boxed(self, handover: Handover, recipe: Any) -> Var:
        """Makes an object without the token, which a join could no longer assign."""
        for operand in filter(self._may_vary, handover.operands):
            names = " or ".join(self.trace.fallback.taken) or "an object"
            forbid(operand, f"{names} has no derivative, and this value is joined with its result")
        return handover.host("making an object", [], [(recipe, object)])[0]

    def _may_vary(self, operand: Operand) -> bool:
        """A captured program may be differentiated later, in anything."""
        is_captured = self.trace.options.standalone
        return is_inexact(operand) if is_captured else self.trace[core.Provenance].may_vary(operand)

    def make(self, label: str, handover: Handover, recipe: Any) -> Object:
        made: Object = self.emit(label, handover, None, [(recipe, object)], Touches.NOTHING)[0]
        return made

    def make_function(self, function: Any) -> Var:
        handover = Handover()
        handover.makes_functions = True
        label = self.trace.fallback.innermost_callee() or function.__name__
        made = self.make(label, handover, handover.recipe(function)).operand
        self.functions[function] = made, self.trace.scope
        return made

    def share(self, value: Any, callee: str) -> Any:
        handover = Handover()
        if isinstance(value, Shareable):
            value.share()
            return value
        if isinstance(value, Array):
            storage = value.storage
            backing = self._boxed(handover, handover.leaf(storage.read(), "array"))
            storage.shared = SharedArray(backing, storage.type, strided=False)
            self.memory.is_used = True
            return value
        handover.may_write = False
        recipe, kind = handover.fresh(value), getattr(value, "python_type", type(value))
        made = self.make(f"a {kind.__name__} for {callee or 'Python'}", handover, recipe)
        made.kind = kind
        return made
