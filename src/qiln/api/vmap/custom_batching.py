"""`custom_vmap`: a function that says how to run it on a whole batch.

Under `vmap`, each element gathers the batch's arguments, calls the rule, and takes its own row of
the result. The call is the same for all elements, so it runs once.
"""

from __future__ import annotations

from typing import Any

from qiln.api import core
from qiln.api.autodiff import Wrapper
from qiln.api.core import Function, at, is_leaf, is_value
from qiln.api.lax import common_size, row_of
from qiln.api.pickling import Saved
from qiln.api.vmap.collectives import Axis, OpenAxes, exchanged
from qiln.ir import Var, tree
from qiln.trace.calls import adopt, aware, call, held_by
from qiln.trace.control import describe
from qiln.trace.core import active, integer, of_same_library


def _is_batched(value: Any, axis: Axis) -> bool:
    counter = axis.counter.atom
    return isinstance(counter, Var) and core.may_depend_on(core.operand_of(value), [counter])


@aware
class custom_vmap(Wrapper, kind="custom_vmap"):
    """A function whose form under `vmap` is the rule given to `def_vmap`."""

    def __init__(self, fun: Function, vmap_rule: Function | None = None) -> None:
        super().__init__(fun)
        self.vmap_rule = vmap_rule

    def _saved(self) -> Saved:
        return {}, (self.__wrapped__, self.vmap_rule)

    @aware
    def def_vmap(self, vmap_rule: Function) -> Function:
        """`vmap_rule(axis_size, in_batched, *args)` gives the result and `out_batched`.

        Those two are trees of booleans, which say what has the batch as its first axis.
        """
        self.vmap_rule = vmap_rule
        return vmap_rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace = active.get()
        rule = self.vmap_rule if trace is None else held_by(self, "vmap_rule")
        if rule is None:
            raise AttributeError(f"{self.__name__} has no batching rule yet. Give it with def_vmap")
        if trace is None:
            return self.__wrapped__(*args, **kwargs)
        function, state = held_by(self, "__wrapped__"), trace[OpenAxes]
        for axis in reversed(state.axes):
            given = core.as_arrays(core.unified(self._positional(function, args, kwargs)))
            values = core.values_in(given, f"an argument of {self.__name__}")
            if any(flags := [_is_batched(value, axis) for value in values]):
                with core.assigned(state, axes=tuple(a for a in state.axes if a is not axis)):
                    return self._by_rule(rule, axis, given, flags)
        return call(function, args, kwargs)

    def _by_rule(self, rule: Function, axis: Axis, args: list[Any], flags: list[bool]) -> Any:
        name, pairs = self.__name__, zip(core.value_leaves(args), flags, strict=True)
        whole = [exchanged(value, axis, gathers=True) if flag else value for value, flag in pairs]
        given = [integer(axis.size), core.with_values(args, flags), *core.with_values(args, whole)]
        complaint = f"the batching rule of {name} must give a result and which of it is batched"
        result, out_batched = core.as_pair(core.unified(call(rule, given, {})), complaint)
        result, rows = core.as_arrays(result), []
        for path, value, flag in core.matched(result, out_batched):
            if not is_leaf(value) or not is_leaf(flag):
                raise ValueError(
                    f"the batching rule of {name} must give a result and flags of one structure, "
                    f"but{at(path)} it gives {describe(value)} and {describe(flag)}"
                )
            if is_value(value) and flag:
                what = f"the batching rule of {name} gives a batched result{at(path)} with"
                if not core.rank(value):
                    raise ValueError(f"{what} no axis")
                text = core.escaped(what) + " {1} rows, for a batch of {0}"
                common_size([axis.size, value.extents[0]], text)
                value = of_same_library(value, row_of(value, axis.counter))
            rows.append(value)
        rest = iter(rows)
        return adopt(tree.map_leaves(lambda _: next(rest), result))
