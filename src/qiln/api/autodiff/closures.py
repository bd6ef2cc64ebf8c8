"""`custom_gradient` and `closure_convert`, which let custom derivatives work with closures.

>>> @qiln.custom_gradient
... def square(x):
...     return x * x, lambda cotangent: 3 * x * cotangent
>>> print(*qiln.value_and_grad(square)(2.0))
4.0 6.0
"""

from __future__ import annotations

import functools
from typing import Any

from qiln.analysis import by_age
from qiln.api import core
from qiln.api.autodiff.custom import custom_vjp
from qiln.api.autodiff.symbolic_zeros import is_perturbed
from qiln.api.autodiff.wrappers import Wrapper, isolated
from qiln.api.core import Function
from qiln.ir import Cloning, Operand, Var
from qiln.trace.calls import Direct, aware, call, held_by
from qiln.trace.control import describe
from qiln.trace.core import active


def _pull_back(rule: Any, cotangent: Any) -> Any:
    found = call(rule, [cotangent], {})
    return found if isinstance(found, tuple | list) else (found,)


@aware
class custom_gradient(Wrapper, kind="custom_gradient"):
    """A function that returns its result, and a function from its cotangent to its arguments'.

    Calling it gives only the result. The second function is its derivative in reverse mode.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        complaint = f"{self.__name__} must give a result and the function for its gradient"
        if active.get() is None:
            return core.as_pair(self.__wrapped__(*args, **kwargs), complaint)[0]
        function = held_by(self, "__wrapped__")
        result = Direct(lambda *given: core.as_pair(call(function, given, {}), complaint)[0])
        with_rule = custom_vjp(functools.update_wrapper(result, function, updated=()))
        with_rule.defvjp(function, Direct(_pull_back))
        return with_rule(*args, **kwargs)


@aware
def closure_convert(fun: Function, *example_args: Any) -> tuple[Function, list[Any]]:
    """A function that closes over nothing that is being differentiated, and those values.

    It takes arguments like `example_args`, followed by the values. So a function with a custom
    derivative can take both as arguments, and give the values their derivatives.
    """
    if (trace := active.get()) is None or not trace.derivatives.order:
        return fun, []
    examples, output = core.unified(example_args), None
    leaves = core.values_in(examples, "an argument of closure_convert")
    params = [Var(core.type_of(leaf)) for leaf in leaves]

    def body() -> list[Operand]:
        nonlocal output
        given = core.with_values(examples, map(core.stand_in, leaves, params))
        output = core.as_arrays(core.unified(call(fun, given, {})))
        return list(map(core.operand_of, core.values_in(output, "the result")))

    block, results = isolated("closure_convert is given this function, so it may not", body)
    region = block.region(params, results or ())
    if results is None or not (hoisted := by_age(filter(is_perturbed, region.uses))):
        return fun, []

    def converted(*args: Any) -> Any:
        args, count = core.unified(args), len(examples)
        if len(args) != count + len(hoisted):
            raise TypeError(
                f"the converted function takes {count} arguments and then {len(hoisted)} values "
                f"from its closure, but got {len(args)} in all"
            )
        values = []
        for path, example, value in core.matched(examples, args[:count]):
            if core.is_value(example):
                values.append(value)
            elif not core.is_leaf(example) or core.is_value(value):
                raise TypeError(
                    f"the function was converted for {describe(example)}{core.at(path)}, but got "
                    f"{describe(value)}"
                )
        cloning, what = Cloning(), "an argument of the converted function"
        for var, value in zip([*params, *hoisted], [*values, *args[count:]], strict=True):
            cloning.bind(var, core.conformed(value, var.type, what))
        found = cloning.inline(trace, region)
        return core.with_values(output, map(core.fresh, found))

    return Direct(converted), core.map_leaves(core.fresh, hoisted)
