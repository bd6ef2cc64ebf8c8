"""A compiled function as a `torch.autograd.Function`. The function itself gets NumPy's arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from qiln.api.jit import Dispatcher
from qiln.interop.frameworks.calls import Call, Pullback, Values


@dataclass
class _Run:
    """One application. `active` has the positions of the tensors that need a gradient."""

    call: Call
    active: list[int]
    saved: Pullback | None = None


def _arrays(tensors: Values) -> list[np.ndarray]:
    return [each.numpy(force=True) for each in tensors]


def _tensors(arrays: Values, device: Any) -> tuple[Any, ...]:
    return tuple(torch.from_numpy(np.require(each, None, ["C", "W"])).to(device) for each in arrays)


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _active(tensors: Values) -> list[int]:
    return [k for k, each in enumerate(tensors) if each.requires_grad]


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(run: _Run, *tensors: Any) -> tuple[Any, ...]:
        if run.call.is_derivative:
            return _tensors(run.call.run(_arrays(tensors)), tensors[0].device)
        outputs, run.saved = run.call.linearized(_arrays(tensors), run.active)
        return _tensors(outputs, tensors[0].device)

    @staticmethod
    def setup_context(context: Any, inputs: Values, outputs: Values) -> None:
        context.run, context.is_inexact = inputs[0], list(map(_is_inexact, outputs))
        context.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        run, tensors = context.run, context.saved_tensors
        active = [k for k, needs in enumerate(context.needs_input_grad[1:]) if needs]
        # PyTorch's gradient by a complex number is the conjugate of qiln's cotangent.
        pairs = zip(gradients, context.is_inexact, strict=True)
        cotangents = [each.conj() for each, is_inexact in pairs if is_inexact]
        if run.saved and active == run.active and not torch.is_grad_enabled():
            found = _tensors(run.saved(_arrays(cotangents)), tensors[0].device)
        else:
            # This gradient may be differentiated in turn.
            values = [*tensors, *cotangents]
            derivative = _Run(run.call.pulled_back(active, len(tensors)), _active(values))
            found = _Function.apply(derivative, *values)
        by_position = {k: each.conj().resolve_conj() for k, each in zip(active, found, strict=True)}
        return None, *map(by_position.get, range(len(tensors)))

    @staticmethod
    def vmap(info: Any, axes: Values, run: _Run, *tensors: Any) -> tuple[Any, int]:
        def item(k: int) -> Any:
            pairs = zip(tensors, axes[1:], strict=True)
            own = [each if axis is None else each.select(axis, k) for each, axis in pairs]
            return _Function.apply(_Run(run.call, run.active), *own)

        return tuple(map(torch.stack, zip(*map(item, range(info.batch_size)), strict=True))), 0


def _example(tensor: Any) -> np.ndarray:
    """An array like the tensor, whose elements `torch.func` may be hiding."""
    return np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch."))


def apply(function: Dispatcher, args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    call, tensors = Call.of("PyTorch", function, (args, kwargs), torch.is_tensor)
    active = _active(tensors)
    if not call.is_differentiable(map(_example, tensors), active):
        return NotImplemented
    return call.result(_Function.apply(_Run(call, active), *tensors))
