"""The policies for `checkpoint`, which say what reverse mode saves besides the inputs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from qiln.api.core import Function
from qiln.api.pickling import Portable, Saved
from qiln.trace.calls import Interpreted, aware


class _Policy(Interpreted, Portable, kind="checkpoint policy"):
    """Saves what its `rule` picks, and what any of the `others` saves."""

    def __init__(self, *others: Function, rule: str = "nothing", names: Iterable[str] = ()) -> None:
        self.others, self.rule, self.names = others, rule, list(names)

    def _saved(self) -> Saved:
        return {"rule": self.rule, "names": self.names}, self.others

    def __call__(self, primitive: Any, /, *operands: Any, **params: Any) -> bool:
        is_product, is_named = primitive.name == "dot_general", primitive.name == "name"
        picks = {
            "everything": True,
            "nothing": False,
            "products": is_product,
            "plain products": is_product and not any(params["dimension_numbers"][1]),
            "these names": is_named and params["name"] in self.names,
            "other names": is_named and params["name"] not in self.names,
            "all but these names": not (is_named and params["name"] in self.names),
        }
        return picks[self.rule] or any(p(primitive, *operands, **params) for p in self.others)


everything_saveable = _Policy(rule="everything")
nothing_saveable = _Policy(rule="nothing")
dots_saveable = checkpoint_dots = _Policy(rule="products")
dots_with_no_batch_dims_saveable = _Policy(rule="plain products")
checkpoint_dots_with_no_batch_dims = dots_with_no_batch_dims_saveable


@aware
def save_only_these_names(*names_which_can_be_saved: str) -> Function:
    """Save the values that `checkpoint_name` has given one of these names."""
    return _Policy(rule="these names", names=names_which_can_be_saved)


@aware
def save_any_names_but_these(*names_not_to_save: str) -> Function:
    """Save the values that `checkpoint_name` has given any other name."""
    return _Policy(rule="other names", names=names_not_to_save)


@aware
def save_anything_except_these_names(*names_not_to_save: str) -> Function:
    """Save all values, named or not, but those with these names."""
    return _Policy(rule="all but these names", names=names_not_to_save)


@aware
def save_from_both_policies(policy_1: Function, policy_2: Function) -> Function:
    """Save what either policy saves."""
    return _Policy(policy_1, policy_2)


@aware
def offload_dot_with_no_batch_dims(offload_src: str, offload_dst: str) -> Function:
    """All memory is the host's, so this is `dots_with_no_batch_dims_saveable`."""
    return dots_with_no_batch_dims_saveable


@aware
def save_and_offload_only_these_names(
    *,
    names_which_can_be_saved: Iterable[str],
    names_which_can_be_offloaded: Iterable[str],
    offload_src: str,
    offload_dst: str,
) -> Function:
    """All memory is the host's, so this saves the values with either kind of name."""
    return save_only_these_names(*names_which_can_be_saved, *names_which_can_be_offloaded)
