"""The functions with which a running program writes a member of an outside object.

Counters get special care, because threads share them with no lock. CPython switches threads only at
calls and at the ends of iterations, so `self.n += 1` loses no update. Compiled code reads `n` as
the call starts and writes it much later. So for a number that it only adds to, it writes the amount
that it has added, if another thread has changed the number meanwhile.
"""

from __future__ import annotations

import ast
import threading
from functools import lru_cache
from typing import Any

import numpy as np

from qiln.ir import MISSING, Action

_lock = threading.Lock()


@lru_cache(maxsize=4096)
def is_increment(node: ast.stmt) -> bool:
    """Whether it is `t += e`, `t -= e`, `t = t + e` or `t = t - e`."""
    match node:
        case ast.AugAssign(op=ast.Add() | ast.Sub()):
            return True
        case ast.Assign([target], ast.BinOp(left, ast.Add() | ast.Sub())):
            return type(left) is type(target) and ast.unparse(left) == ast.unparse(target)
    return False


def add_to_item(owner: Any, key: Any, number: Any) -> None:
    """`owner[key] += number` in one call, so that no other thread runs between read and write."""
    owner[key] += number


def write_counter(owner: Any, action: Action, key: Any, number: Any, base: Any) -> None:
    """Sets the member to `number`, plus whatever others have added since it was `base`."""
    kind = type(base) if isinstance(base, int | float | complex | np.number) else None
    members: Any = owner if action == Action.ITEM else getattr(owner, "__dict__", None)
    is_item = type(members) is list and key < len(members)
    if is_item or (type(members) is dict and key in members):
        # No call lies between the read and the write, so no other thread runs there.
        now = members[key]
        # `base == base` excludes NaN, which would always seem to have changed.
        has_changed = now.__class__ is kind and now != base and base == base
        members[key] = now + (number - base) if has_changed else number
    elif action == Action.ITEM:
        owner[key] = number
    else:
        with _lock:  # A cell or a slot. This keeps out only other compiled calls.
            now = getattr(owner, key, None)
            has_changed = type(now) is kind and now != base and base == base
            object.__setattr__(owner, key, now + (number - base) if has_changed else number)


def write_counter_again(
    owner: Any, action: Action, key: Any, number: Any, first: Any, bases: Any
) -> None:
    """`write_counter` for a program that may write the member more than once.

    `bases` is a dict of what the call has written so far, or None if it writes only as it ends. It
    is False if the call runs Python's code, which may itself have changed the number.
    """
    place, base = (id(owner), key), None if bases is False else first
    if type(bases) is dict:
        base, bases[place] = bases.get(place, first), number
    write_counter(owner, action, key, number, base)


def write(owner: Any, action: Action | None, key: Any, value: Any) -> None:
    """Changes one member of an outside object, or with no `action` all the items of a list."""
    if action is None:
        owner[:] = value
    elif value is MISSING:
        (vars(owner) if action == Action.ATTRIBUTE else owner).pop(key, None)
    elif action == Action.ATTRIBUTE:
        object.__setattr__(owner, key, value)
    else:
        owner[key] = value
