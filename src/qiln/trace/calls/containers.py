"""`list`, `deque`, `sorted` and `heapq` on run-time lists.

`_listed`, `_push` and `_pop` are interpreted like the user's code, so their loops stay loops. They
cannot share a helper, since a function of qiln's that they called would not be interpreted.
"""

from __future__ import annotations

import heapq
from collections import deque
from functools import partial
from typing import Any

from qiln.trace.calls.dispatch import for_library
from qiln.trace.calls.foreign import call_library
from qiln.trace.calls.protocols import has_object
from qiln.trace.core import Array, current, holds_tracer, implements
from qiln.trace.values import ListPlan, Range, RunTimeList, holds_opaque, make_run_time, new_site


def _listed(items: Any) -> list[Any]:
    return [item for item in items]  # noqa: C416


def _copy(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    if kind is list and len(args) == 1 and isinstance(args[0], Array | Range):
        return current().upcalls.interpret(_listed, args, kwargs)
    if len(args) != 1 or kwargs or not isinstance(args[0], RunTimeList):
        return call_library(kind, args, kwargs)
    result = args[0].copy()
    result.python_type = kind
    return result


implements(list, declines=has_object)(partial(_copy, list))
implements(deque)(partial(_copy, deque))


@implements(sorted, declines=has_object)
def _sorted(items: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
    if key is None and not holds_opaque(items):
        items = items if isinstance(items, RunTimeList) else _as_run_time_list(items)
    if not isinstance(items, RunTimeList):
        options = {"key": for_library(key, compares=True), "reverse": reverse}
        return call_library(sorted, [items], options)
    result = _copy(list, items)
    result.sort(key=key, reverse=reverse)
    return result


def _as_run_time_list(items: Any) -> Any:
    """The items in a new run-time list, unless an earlier attempt found that they cannot be."""
    trace = current()
    site = new_site(trace.location)
    if site in trace.plan[ListPlan].compile_time:
        return items
    trace.plan[ListPlan].item_types.setdefault(site, None)
    result = RunTimeList(site, list)
    result.extend(items)
    return result


def _push(heap: Any, item: Any) -> None:
    heap.append(item)
    place = len(heap) - 1
    while place > 0 and item < heap[(place - 1) // 2]:
        heap[place] = heap[(place - 1) // 2]
        place = (place - 1) // 2
    heap[place] = item


def _pop(heap: Any) -> Any:
    """Pops as `heapq` does, so that ties come out in the same order."""
    least, last = heap[0], heap.pop()
    if heap:
        place = 0
        # The hole sinks to a leaf, along the smaller children.
        while (child := 2 * place + 1) < len(heap):
            if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
                child += 1
            heap[place] = heap[child]
            place = child
        # The last item then rises from there to its place.
        while place > 0 and last < heap[(place - 1) // 2]:
            heap[place] = heap[(place - 1) // 2]
            place = (place - 1) // 2
        heap[place] = last
    return least


def _on_heap(function: Any, traced: Any, heap: Any, *args: Any) -> Any:
    if holds_tracer((heap, args)):
        make_run_time(heap)
    if isinstance(heap, RunTimeList):
        return current().upcalls.interpret(traced, [heap, *args], {})
    return call_library(function, [heap, *args])


implements(heapq.heappush)(partial(_on_heap, heapq.heappush, _push))
implements(heapq.heappop)(partial(_on_heap, heapq.heappop, _pop))
