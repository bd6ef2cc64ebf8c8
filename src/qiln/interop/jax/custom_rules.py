"""qiln's functions with custom rules, as rules that were written for JAX expect them."""

from __future__ import annotations

from typing import Any

from jax import custom_derivatives

from qiln.api import autodiff, vmap
from qiln.api.core import Function
from qiln.interop.jax.control_flow import named_like
from qiln.interop.jax.core import as_jax_tree
from qiln.trace.calls import adopt, aware, call


@aware
class custom_jvp(autodiff.custom_jvp):
    zero_class = custom_derivatives.SymbolicZero


@aware
class custom_vjp(autodiff.custom_vjp):
    zero_class, primal_class = custom_derivatives.SymbolicZero, custom_derivatives.CustomVJPPrimal


@aware
class custom_vmap(vmap.custom_vmap):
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
