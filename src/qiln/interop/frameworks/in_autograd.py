"""A compiled function as a primitive of Autograd's, on which `pennylane.grad` is built."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from autograd import extend
from autograd.builtins import DictBox, SequenceBox
from autograd.tracer import getval, isbox

from qiln.api.jit import Dispatcher
from qiln.interop.frameworks.calls import Call, Pullback, Values
from qiln.ir import tree


@dataclass
class _Run:
    call: Call
    outputs: Values = ()
    saved: Pullback | None = None


def _is_inexact(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc"


@extend.primitive  # type: ignore[untyped-decorator]
def _primitive(run: _Run, *values: Any) -> tuple[Any, ...]:
    """Gives only the outputs that have derivatives."""
    if run.call.is_derivative:
        run.outputs = run.call.run(values)
    else:
        run.outputs, run.saved = run.call.linearized(values, range(len(values)))
    return tuple(each[()] for each in run.outputs if _is_inexact(each))


def _vjp(argnums: Values, _: Any, args: Values, __: Any) -> Any:
    run, values, active = args[0], args[1:], [k - 1 for k in argnums]

    def pull_back(given: Any) -> Values:
        cotangents = [given[k] for k in range(len(given))]
        if run.saved and not any(map(isbox, [*values, *cotangents])):
            found = run.saved(list(map(np.asarray, cotangents)))
            return [found[k] for k in active]
        # An outer derivative follows this one.
        found = _primitive(_Run(run.call.pulled_back(active, len(values))), *values, *cotangents)
        return [found[k] for k in range(len(active))]

    return pull_back


def _jvp(argnums: Values, tangents: Values, _: Any, args: Values, __: Any) -> Any:
    derivative = args[0].call.pushed_forward([k - 1 for k in argnums], len(args) - 1)
    return _primitive(_Run(derivative), *args[1:], *tangents)


extend.defvjp_argnums(_primitive, _vjp)
extend.defjvp_argnums(_primitive, _jvp)


def _opened(value: Any) -> Any:
    """The tree with each boxed container as a container of boxes."""
    if isinstance(value, SequenceBox | DictBox):
        plain = getval(value)
        keys = list(tree.children(plain) or ())
        return tree.assemble(type(plain), keys, [_opened(value[key]) for key in keys])
    items = tree.children(value) or {}
    parts = list(map(_opened, items.values()))
    is_same = all(new is old for new, old in zip(parts, items.values(), strict=True))
    return value if is_same else tree.assemble(type(value), list(items), parts)


def apply(function: Dispatcher, args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    call, boxes = Call.of("Autograd", function, _opened((args, kwargs)), isbox)
    if not call.is_differentiable(map(getval, boxes), range(len(boxes))):
        return NotImplemented
    found, count = _primitive(run := _Run(call), *boxes), iter(range(len(run.outputs)))
    return call.result([found[next(count)] if _is_inexact(x) else x[()] for x in run.outputs])
