"""qiln's functions with custom rules, as rules that were written for JAX expect them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from jax import custom_derivatives

from qiln.api import autodiff, vmap
from qiln.api.core import Function
from qiln.interop.jax.boundaries import named_like, rebuilt
from qiln.interop.jax.core import as_jax_tree
from qiln.trace.calls import adopt, aware, call, held_by
from qiln.trace.core import active


def _rebuilt_arguments(args: Sequence[Any], kept: Collection[int]) -> list[Any]:
    return [x if k in kept else rebuilt(x) for k, x in enumerate(args)]


def on_own_trees(function: Any, kept: Collection[int] = ()) -> Any:
    """The function with new containers for its result, and for the arguments that are not kept."""
    return named_like(
        function, lambda *args: rebuilt(call(function, _rebuilt_arguments(args, kept), {}))
    )


class _OnOwnTrees(autodiff.Wrapper):
    """JAX flattens the arguments and the result even of a call that nothing transforms."""

    _nondiff: list[int] = []  # noqa: RUF012

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active.get() is None:
            return super().__call__(*args, **kwargs)
        given = self._positional(held_by(self, "__wrapped__"), args, kwargs)
        return rebuilt(super().__call__(*_rebuilt_arguments(given, self._nondiff)))

    def _trace(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return super()._trace(on_own_trees(function, self._nondiff), args, kwargs)


@aware
class custom_jvp(_OnOwnTrees, autodiff.custom_jvp):
    zero_class = custom_derivatives.SymbolicZero


@aware
class custom_vjp(_OnOwnTrees, autodiff.custom_vjp):
    zero_class, primal_class = custom_derivatives.SymbolicZero, custom_derivatives.CustomVJPPrimal

    def _apply(self, inputs: Any) -> Any:
        forward, backward = inputs.rules
        rules = on_own_trees(forward, self._nondiff), backward
        return super()._apply(inputs._replace(rules=rules))


@aware
class custom_vmap(_OnOwnTrees, vmap.custom_vmap):
    """The rule's arguments and results are JAX's arrays, but its size and flags stay Python's."""

    @aware
    def def_vmap(self, vmap_rule: Function) -> Function:
        def rule(size: Any, in_batched: Any, *args: Any) -> Any:
            result, out_batched = call(vmap_rule, [size, in_batched, *as_jax_tree(args)])
            return as_jax_tree(result), out_batched

        super().def_vmap(named_like(vmap_rule, rule))
        return vmap_rule


def primal_values(tree: Any) -> Any:
    return adopt(custom_derivatives.custom_vjp_primal_tree_values(tree))
