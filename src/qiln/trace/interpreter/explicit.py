"""`for_loop`, `while_loop`, `cond` and `switch` in a trace. They give the IR of plain Python."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from qiln import ops
from qiln.ir import BOOL, INT64, Const, Failure, Size, tree
from qiln.trace.calls import Handle, call, truth
from qiln.trace.control import flow
from qiln.trace.core import Array, Provenance, Unroll, as_operand, as_size, current, integer
from qiln.trace.numbers import compare_sizes, require
from qiln.trace.values import DEAD, Range, Variable, conversions, read

Body = Callable[..., Any]
_ADVICE = "Pass allow_array_resizing=True to the loop if its arrays may change size"
_RESIZED = f"the loop's body changes a carried array's size from {{0}} to {{1}}. {_ADVICE}"


def as_carries(result: Any, count: int) -> tuple[Any, ...]:
    """What a loop's body has returned, as a tuple with one value for each carry."""
    if isinstance(result, Handle) and not count:
        return ()
    if count == 1:
        return (result,)
    result = () if result is None else result
    carries = tuple(result) if isinstance(result, tuple | list) else (result,)
    if len(carries) != count:
        raise TypeError(f"the loop has {count} carries, but its body returns {len(carries)} values")
    return carries


def _preserve(before: Any, after: Any) -> None:
    """Make sure that the carried arrays keep their sizes."""
    trace = current()
    for old, new in zip(tree.leaves(before), tree.leaves(after), strict=False):
        if not (isinstance(old, Array) and isinstance(new, Array)):
            continue
        for a, b in zip(old.extents, new.extents, strict=False):
            if trace.facts.equal(a, b):
                continue
            # A new size that is fixed before the loop, and unrelated to the old, may equal it.
            varies = not trace[Provenance].is_older(b, trace.scope) or a.leaves & b.leaves
            # A broadcast keeps the size, unless that is 1 at run time.
            if (varies and not trace.facts.broadcasts(a, b)) or trace.facts.different(a, b):
                trace.refuse(f"the loop's body changes the size of a carried array. {_ADVICE}")
            require(compare_sizes("equal", a, b), Failure(ValueError, _RESIZED), sizes=[a, b])
            trace.facts.assume_equal(a, b)


def loop(
    bounds: tuple[Any, Any, Any] | None,
    condition: Body | None,
    body: Body,
    initial: tuple[Any, ...],
    resizes: bool,
) -> tuple[Any, ...]:
    """A loop over `range(*bounds)`, or else while the condition holds. Gives the last carries."""
    trace = current()
    sequence = None if bounds is None else Range(*bounds).counted()
    carries = [Variable(f"carry {k}", value) for k, value in enumerate(initial)]

    def values() -> tuple[Any, ...]:
        return tuple(read(carry) for carry in carries)

    def holds() -> Any:
        return condition is None or truth(call(condition, values()))

    def iteration(counter: Size) -> None:
        before = values()
        args = before if sequence is None else (sequence.item(counter), *before)
        after = as_carries(call(body, args), len(carries))
        if not resizes:
            _preserve(before, after)
        for carry, value in zip(carries, after, strict=True):
            carry.assign(value)
        going.assign(holds())

    going = Variable("going", holds())
    key, limit = (trace.location, trace.stack.path), sequence and sequence.length
    if key not in trace.plan.unrolled:
        try:
            names = {carry.name: carry for carry in carries}
            flow.Loop(key, limit, None if sequence else going, iteration, names).run()
            return values()
        except Unroll as signal:
            if signal.key != key:
                raise
    # The loop must be unrolled, so its count or its condition has to be known.
    error = trace.plan.unrolled[key]
    most = trace.options.limits.unroll
    count = most + 1 if limit is None else trace[Provenance].concrete(ops.size(trace, limit), error)
    for k in range(count):
        if not trace[Provenance].concrete(as_operand(going.value, BOOL), error):
            break
        if k == most or (limit is not None and count > most):
            raise trace.stack.too_many_iterations(error, trace.location)
        iteration(Size.of(k))
    return values()


def choose(selector: Any, arms: Sequence[Callable[[], Any]]) -> Any:
    result = Variable("the result", DEAD)
    flow.branch(selector, [partial(lambda arm: result.assign(arm()), arm) for arm in arms])
    return read(result)


def cond(
    cases: Sequence[tuple[Any, Body]], default: Body, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if not cases:
        return call(default, args, kwargs)
    (predicate, body), *others = cases
    arms = partial(call, body, args, kwargs), partial(cond, others, default, args, kwargs)
    return choose(as_operand(truth(predicate), BOOL), arms)


def switch(
    index: Any,
    cases: Sequence[tuple[int, Body]],
    default: Body,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    trace, keys = current(), [operator.index(key) for key, _ in cases]
    index = integer(as_size(conversions.index(index)))
    # A branch takes the number of its arm. Any number out of range picks the last, the default.
    selector = value = as_operand(index, INT64)
    if isinstance(index, int):
        selector = Const(keys.index(index) if index in keys else -1, INT64)
    elif keys != list(range(len(keys))):
        selector = Const(-1, INT64)
        for number, key in enumerate(keys):
            matches = ops.ufunc(trace, "equal", value, Const(key, INT64))
            selector = ops.select(trace, matches, Const(number, INT64), selector)
    bodies = [*(body for _, body in cases), default]
    return choose(selector, [partial(call, body, args, kwargs) for body in bodies])
