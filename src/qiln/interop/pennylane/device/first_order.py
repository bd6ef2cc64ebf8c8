"""Makes PyTorch raise where it would take the adjoint method's second derivative to be zero.

PennyLane hands PyTorch the device's Jacobian as a constant. So each result also passes through a
function that adds zero to the gradients of the tape's parameters, and that zero has no derivative.
A gradient can still be differentiated by whatever comes after the circuit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from pennylane.exceptions import DeviceError

from qiln.ir import tree


class _Zero(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, param: Any) -> Any:
        return torch.zeros_like(param)

    @staticmethod
    def backward(context: Any, _: Any) -> Any:
        raise DeviceError(
            "the adjoint method of qiln.qubit gives only first derivatives. For a second one in "
            "PyTorch, give the QNode max_diff=2"
        )


class _Result(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, result: Any, *params: Any) -> Any:
        context.params = params
        return result.clone()

    @staticmethod
    def backward(context: Any, cotangent: Any) -> Any:
        creates_graph = torch.is_grad_enabled()
        return cotangent, *(_Zero.apply(x) if creates_graph else None for x in context.params)


def guarded(results: Any, params: Sequence[Any]) -> Any:
    tracked = [each for each in params if getattr(each, "requires_grad", False)]

    def guard(leaf: Any) -> Any:
        is_tracked = isinstance(leaf, torch.Tensor) and leaf.requires_grad
        return _Result.apply(leaf, *tracked) if is_tracked else leaf

    return tree.map_leaves(guard, results)
