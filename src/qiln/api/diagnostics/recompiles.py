"""Why a function was compiled again, in plain words.

Two traces of one function record the same guard steps until they meet something that differs. So
the first step in which they differ names the cause.
"""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np

from qiln.ir import MISSING, Action, Input, Layout, Shape, Step, warn_caller
from qiln.trace import Traced

_MANY = 16
_LAYOUTS = {
    Layout.C: "C-ordered",
    Layout.FORTRAN: "Fortran-ordered",
    Layout.ROWS: "a window with contiguous rows",
    Layout.STRIDED: "strided",
    Layout.IRREGULAR_ROWS: "permuted or broadcast, with contiguous rows",
    Layout.IRREGULAR: "permuted or broadcast",
}
_FETCHES = (Action.CONSTANT, Action.GLOBAL, Action.CALL)
"""Steps whose operands each trace makes anew, so that they cannot be compared."""


def warn_if_many(name: str, compiles: int, cause: str | None) -> None:
    if compiles == _MANY:
        warn_caller(f"{name} has been compiled {compiles} times, most recently because {cause}")


def reason(old: Traced, new: Traced) -> str:
    if old.arity != new.arity:
        return f"it was called with {_call(*new.arity)}, and before with {_call(*old.arity)}"
    # Each PASS step gives the program its next parameter.
    shapes = [iter(param.shape for param in each.program.body.params) for each in (old, new)]
    for before, now, name in zip(old.steps, new.steps, new.subjects, strict=False):
        if before.action == now.action == Action.PASS:
            found = _parameter(name, before.operand, now.operand, *map(next, shapes))
        else:
            found = None if _is_same(before, now) else _change(name, before, now)
        if found:
            needed = [key for key in new.specialised if name in (key, key.partition(".shape[")[0])]
            return found + (f", and Python needs the value of {needed[0]}" if needed else "")
    return "an array that it writes to became read-only or writable, or compile() asked for it"


def _call(count: int, keywords: tuple[str, ...]) -> str:
    positional = f"{count} positional argument{'' if count == 1 else 's'}"
    return positional + (f" and {', '.join(keywords)} by name" if keywords else "")


def _is_same(before: Step, now: Step) -> bool:
    a, b = before.operand, now.operand
    if before.action != now.action or now.action == Action.IS:
        return before.action == now.action and a is b
    return now.action in _FETCHES or a is b or (type(a) is type(b) and bool(a == b))


def _parameter(name: str, before: Input, now: Input, old: Shape, new: Shape) -> str | None:
    if (before.kind, before.dtype, len(old)) != (now.kind, now.dtype, len(new)):
        return f"{name} is {_kind(now, new)}, and was {_kind(before, old)}"
    if before.layout != now.layout:
        return f"{name} is {_LAYOUTS[now.layout]}, and was {_LAYOUTS[before.layout]}"
    # A Fortran-ordered argument is passed to the program transposed.
    order = -1 if now.layout == Layout.FORTRAN else 1
    for axis, (a, b) in enumerate(zip(old[::order], new[::order], strict=True)):
        if a.constant != b.constant:
            was, has = ("another size" if s.constant is None else f"size {s}" for s in (a, b))
            return f"axis {axis} of {name} has {has}, and had {was}"
    return None


def _kind(passed: Input, shape: Shape) -> str:
    if passed.kind is np.ndarray:
        return f"a {len(shape)}-D array of {passed.dtype}"
    return f"of type {passed.kind.__name__}"


def _shown(value: Any) -> str:
    if value is MISSING:
        return "not defined"
    return str(getattr(value, "__name__", None) or reprlib.repr(value))


def _state(step: Step) -> str | None:
    match step.action:
        case Action.EQUALS | Action.IS:
            return _shown(step.operand)
        case Action.HAS_TYPE:
            return f"of type {step.operand.__name__}"
        case Action.HAS_LENGTH:
            return f"of length {step.operand}"
        case Action.PASS if step.operand.kind is np.ndarray:
            return "an array of its own"
        case Action.PASS:
            return f"a run-time {step.operand.kind.__name__}"
        case Action.SAME_AS:
            return "the same object as another that it uses"
    return None


def _change(name: str, before: Step, now: Step) -> str:
    was, has = _state(before), _state(now)
    if before.action == Action.EQUALS and now.action == Action.PASS:
        return f"{name} is no longer {was}, so it is now {has}"
    if was is None or has is None:
        return f"{name} has changed in kind or layout"
    return f"{name} is another object" if was == has else f"{name} is {has}, and was {was}"
