"""Counters that threads share with no lock.

CPython switches threads only at calls and at the ends of iterations, so `self.n += 1` loses no
update. Compiled code reads `n` as the call starts and writes it much later. So for a number that
it only adds to, it writes how much it has added, if another thread has changed it meanwhile.
"""

from __future__ import annotations

import ast
import threading
from functools import lru_cache
from typing import Any

import numpy as np

from qiln.ir import Action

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
    """For a container of Python's. Other threads would run between a separate read and write."""
    owner[key] += number


def advance(owner: Any, action: Action, key: Any, number: Any, base: Any) -> None:
    """Make the member `number`, plus whatever others have added since it was `base`."""
    kind = type(base) if isinstance(base, int | float | complex | np.number) else None
    members: Any = owner if action == Action.ITEM else getattr(owner, "__dict__", None)
    is_item = type(members) is list and key < len(members)
    if is_item or (type(members) is dict and key in members):
        # No call lies between the read and the write, so no other thread runs there.
        now = members[key]
        is_moved = now.__class__ is kind and now != base and base == base
        members[key] = now + (number - base) if is_moved else number
    elif action == Action.ITEM:
        owner[key] = number
    else:
        with _lock:  # A cell or a slot. This keeps out only other compiled calls.
            now = getattr(owner, key, None)
            is_moved = type(now) is kind and now != base and base == base
            object.__setattr__(owner, key, now + (number - base) if is_moved else number)


def publish(owner: Any, action: Action, key: Any, number: Any, first: Any, bases: Any) -> None:
    """`bases` is a dict of what the call has written so far, or None if it writes only as it ends.

    It is False if the call runs Python's code, which may itself have changed the number.
    """
    place, base = (id(owner), key), None if bases is False else first
    if type(bases) is dict:
        base, bases[place] = bases.get(place, first), number
    advance(owner, action, key, number, base)
