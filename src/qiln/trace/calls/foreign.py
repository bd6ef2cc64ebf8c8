"""Calls code that is not traced: while compiling if that is safe, and else at run time.

It is safe if the function is pure, if the parts of its arguments that it looks at are known, and if
any change that it makes to a container happens once, outside run-time loops and branches.
"""

from __future__ import annotations

import operator
from collections import abc, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from qiln.ir import CompileError, tree
from qiln.trace import core, values
from qiln.trace.calls.reach import MUTATORS
from qiln.trace.core import CONTAINERS, VIEWS, Provenance, Purity, RunTime, Tracer, current, faults
from qiln.trace.outside import Outside
from qiln.trace.values import (
    Deferred,
    Objects,
    Python,
    birth_of,
    born,
    is_known,
    is_passive,
    parts_of,
)

_STATEFUL = (abc.MutableSequence, abc.MutableMapping, abc.MutableSet, Iterator)
_UNLIKE_REAL = (Deferred, values.RunTimeList, values.Range)
_KEYED = ("getitem", "setitem", "delitem", "contains", "get", "pop", "setdefault", "add", "discard")
_IN_PLACE = MUTATORS | {"iadd", "imul", "ior", "iand", "isub", "ixor", "setitem", "delitem"}


def adopt(value: Any) -> Any:
    """Take a library's result into the trace: arrays become traced, and containers get a birth."""
    if isinstance(value, Tracer):
        value.require_live()
        return value
    if type(value) is np.ndarray:
        return core.constant_array(value)
    if isinstance(value, np.ndarray):
        current().refuse(f"a {type(value).__name__} has no native form")
    if birth_of(value) or id(value) in current()[Outside].sources:
        return value
    if tree.children(value) is not None:
        value = map_children(adopt, value)
        return value if isinstance(value, tuple) else born(value)
    if library := values.library_for(value):
        return library.adopt(value)
    is_mutable = isinstance(value, (SimpleNamespace, *_STATEFUL, *VIEWS)) or is_passive(value)
    return born(value) if is_mutable else value


def map_children(convert: Callable[[Any], Any], value: Any) -> Any:
    """A container is rebuilt only if a child changes, so that writes to the others still land."""
    items = tree.children(value) or {}
    parts = list(map(convert, items.values()))
    if all(map(operator.is_, parts, items.values())):
        return value
    return tree.assemble(type(value), list(items), parts)


def birth_for_writing(value: Any) -> core.Scope:
    """The scope that made an object which is about to change. Refuses if it must not change."""
    trace = current()
    name, birth = type(value).__name__, birth_of(value)
    if birth is None:
        trace.refuse(f"this {name} comes from a library, so a write to it has no native form")
    if id(value) in trace[Objects].frozen:
        trace.refuse(
            f"this {name} may be one of several, or lies in a list that grows at run time, so it "
            "cannot be changed in place. Build a new one"
        )
    trace[Outside].is_modified |= id(value) in trace[Outside].sources
    return birth


def move_to_python(value: Any) -> None:
    """Start again with this container or iterator in Python. Returns only if that is impossible."""
    trace = current()
    source = trace[Outside].sources.get(id(value))
    key = trace[Objects].origins.get(id(value)) if source is None else trace[Outside].key_of(source)
    may_move = not trace.options.standalone if source else not trace.needs_native
    if key is not None and may_move and trace.fallback.leave_to_python(key):
        raise core.Retrace


def _contents(value: Any) -> Any:
    if isinstance(value, list | deque | set):
        return list(value)
    return dict(value) if isinstance(value, dict) else dict(getattr(value, "__dict__", {}))


def _restore(value: Any, contents: Any) -> None:
    target = value if isinstance(value, list | deque | set | dict) else vars(value)
    target.clear()
    (target.extend if isinstance(target, list | deque) else target.update)(contents)


def _identities(contents: Any) -> list[int]:
    parts = [*contents, *contents.values()] if isinstance(contents, dict) else contents
    return list(map(id, parts))


def _are_for_python(arguments: Sequence[Any]) -> bool:
    """Whether a list of these should live in Python, and not have its loop unrolled."""
    history = current().history
    has_text = any(isinstance(part, str | Deferred) for part in parts_of(arguments))
    is_recurring = history.specialisations > 0 and not history.is_transformed
    return values.holds_opaque(arguments) or (has_text and is_recurring)


@contextmanager
def watching(arguments: Sequence[Any]) -> Iterator[None]:
    """Make sure that untraced code changes these objects only outside run-time control flow.

    It runs just once, now, so a change in a loop or a branch would be wrong. Such a change is
    undone, and the trace starts again with a run-time list, with the object in Python, or without
    that flow.
    """
    trace, watched = current(), []

    def happens_once(value: Any, birth: core.Scope) -> None:
        # Each of these starts the trace again if it can help, and returns if it cannot.
        if not core.are_short(trace.since(birth)):
            values.make_run_time(value)
            if not isinstance(value, list | deque) or _are_for_python(arguments):
                move_to_python(value)
        message = (
            f"this changes a {type(value).__name__} in a run-time loop or branch. Use a list or "
            "an array instead, or make the loop's bounds static"
        )
        reason = trace.plan[values.ListPlan].compile_time.get(trace[Objects].sites.get(id(value)))
        trace[Provenance].happens_once(
            birth, CompileError(reason.args[0] if reason else message, trace.location)
        )

    for value in arguments:
        birth = birth_of(value)
        may_change = birth is trace.scope and id(value) not in trace[Objects].frozen
        if birth is None or may_change or isinstance(value, RunTime):
            continue
        # A change to an iterator or an unusual container cannot be seen, so assume one.
        if isinstance(value, _STATEFUL) and type(value) not in (list, deque, dict, set):
            happens_once(value, birth)
        else:
            watched.append((value, _contents(value)))
    yield
    for value, before in watched:
        if _identities(before) != _identities(_contents(value)):
            _restore(value, before)
            happens_once(value, birth_for_writing(value))


def is_key_known(key: Any) -> bool:
    """Whether a dict or a set can take it while compiling, without unrolling a long loop."""
    trace = current()
    if not is_known(key):
        return False
    operands = [operand for part in parts_of(key) for operand in _operands(part)]
    return trace.needs_native or not any(map(trace[Provenance].differs_by_iteration, operands))


def _operands(value: Any) -> list[Any]:
    if isinstance(value, Tracer):
        return [] if value.extents else [value.read()]
    return list(value.call.operands) if isinstance(value, Deferred) else []


def _takes_now(purity: Purity, subject: Any, arguments: Sequence[Any], has_key: bool) -> bool:
    """Whether the pure function can have these arguments while compiling."""
    if has_key and arguments and not is_key_known(arguments[0]):
        return False
    if purity is Purity.HOLDS:
        return True
    if purity is Purity.ITERATES:
        return not any(values.is_opaque(v) or _is_users_object(v) for v in arguments[has_key:])
    return is_known((subject, *arguments), reads_attributes=purity is Purity.COPIES)


def _is_users_object(value: Any) -> bool:
    kind = type(value)
    return core.is_user_class(kind) and not callable(value) and values.has_own_operators(kind)


def comparable(value: Any) -> Any:
    """The value, which a pure function is about to compare. Refuses unless it is known."""
    if not is_known(value):
        current().refuse("this compares objects that only Python can")
    return value


def call_library(function: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
    """Call an untraced function now, or else emit a call of it in Python."""
    trace, owner, kwargs = current(), getattr(function, "__self__", None), kwargs or {}
    if core.is_own(getattr(function, "__func__", function)):
        with trace.fallback.boundary():
            return _run(function, owner, args, kwargs)
    owns = birth_of(owner) is not None and isinstance(owner, (*CONTAINERS, *VIEWS, Iterator))
    purity, subject, rest = core.purity_of(function, owns), owner if owns else None, args
    name = getattr(function, "__name__", "")
    if purity is None and values.is_passive_call(function):
        return _call_passive(function, owner, args, kwargs)
    if name in _IN_PLACE and args and is_passive(args[0]):
        return trace[Python].call(function, args, kwargs)
    # `operator.getitem(items, k)` and the like count as methods of their first argument.
    is_on_container = not owns and args and type(args[0]) in (*CONTAINERS, tuple)
    if is_on_container and not values.is_opaque(args[0]):
        subject, rest = args[0], args[1:]
        is_search = function is operator.contains and not isinstance(subject, tree.DICTS)
        moves_items = core.rule_for(function).moves_items and not is_search
        purity = Purity.ITERATES if moves_items and not isinstance(subject, set) else purity
    if name in _IN_PLACE and id(subject) in trace[Outside].sources:
        move_to_python(subject)
    # With a key, it compares the key's results and not the items. `Callback` checks those.
    if name in ("sort", "sorted") and kwargs.get("key") is not None and purity:
        purity = Purity.ITERATES
    is_keyed = isinstance(subject, (set, *tree.DICTS)) and name in _KEYED
    # The value is only stored, so it need not be known.
    if function is operator.setitem:
        rest = rest[:1]
    if purity is None or not _takes_now(purity, subject, [*rest, *kwargs.values()], is_keyed):
        return trace[Python].call(function, args, kwargs)

    given = list(args)
    if purity is Purity.COMPARES:
        # An iterator's items can be checked only as they come.
        given = [(comparable(item) for item in v) if isinstance(v, Iterator) else v for v in args]
    result = _run(function, owner, given, kwargs, args)
    if function is operator.getitem:
        part_of(args[0], result)
    if purity is Purity.COPIES:
        for part in parts_of(result) if tree.children(result) else [result]:
            if core.is_user_class(type(part)) and not isinstance(part, tuple):
                born(part)
    elif purity is Purity.COMPARES and not is_keyed and not _can_hold(result):
        return trace[Python].call(function, args, kwargs)
    # A function that only moves items may still have hashed some, as `dict(pairs)` does.
    for made in (result, subject) if purity is Purity.ITERATES else ():
        if isinstance(made, tree.DICTS) and name != "getitem" and not is_known(tuple(made)):
            trace.refuse("only Python can hash these keys")
    return result


def _call_passive(function: Any, owner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a data library now if all its arguments are constants. See `data_libraries.py`."""
    trace, arguments = current(), [*args, *kwargs.values()]
    tracers = [part for part in parts_of(arguments) if isinstance(part, RunTime)]
    is_constant = trace[Provenance].is_constant
    is_fixed = all(isinstance(t, Tracer) and is_constant(t.read()) for t in tracers)
    callbacks = (callable(v) and not is_passive(v) and not isinstance(v, type) for v in arguments)
    if not is_fixed or not is_known(arguments) or any(callbacks):
        return trace[Python].call(function, args, kwargs)
    args, kwargs = tree.map_leaves(_as_constant, (tuple(args), kwargs))
    return part_of(owner, _run(function, owner, args, kwargs))


def _as_constant(value: Any) -> Any:
    return value.concrete("this call") if isinstance(value, Tracer) else value


def part_of(owner: Any, value: Any) -> Any:
    """Forbid changes to what a passive object has given, since it may be a part of that object."""
    trace = current()
    for part in parts_of(value) if is_passive(owner) else ():
        if isinstance(part, core.Array):
            part.storage.sealed = partial(trace.refuse, f"this array is a {type(owner).__name__}'s")
        elif birth_of(part) and not isinstance(part, Iterator):
            trace[Objects].frozen.add(id(part))
    return value


def _can_hold(result: Any) -> bool:
    """Whether the trace can keep this result, without its state leaking from call to call."""
    trace = current()
    return all(
        core.is_freezable(part) or not values.is_opaque(part) or id(part) in trace[Outside].sources
        for part in parts_of(result)
    )


def _run(
    function: Any, owner: Any, args: Sequence[Any], kwargs: dict[str, Any], held: Sequence[Any] = ()
) -> Any:
    """Make the call now. `held` are the arguments to watch, if `args` only wrap them."""
    trace, arguments = current(), [*(held or args), *kwargs.values()]
    with watching([owner, *arguments]):
        try:
            result = function(*args, **kwargs)
        except CompileError:
            raise
        except Exception as error:
            # The function may have failed only because it got a stand-in. Then Python gets the
            # call.
            is_traced = core.holds_tracer(arguments) and not core.is_own(function)
            # An operator takes a traced number or array as it would the real one.
            is_operator = getattr(function, "__module__", None) == "_operator"
            acts_as_real = is_operator and not any(isinstance(v, _UNLIKE_REAL) for v in arguments)
            is_doubtful = isinstance(error, TypeError | AttributeError) or not trace.needs_native
            if is_traced and not acts_as_real and is_doubtful:
                message = "it cannot take a value that is known only at run time"
                trace.refuse(message, needs_value=True)
            faults.accept(error)
            raise
    if plugin := values.running_plugin():
        plugin.settle()
    return adopt(result)
