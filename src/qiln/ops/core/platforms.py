"""The choice between platforms, which is made when a program is lowered for one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qiln.ir import INDEX, Evaluator, Node, Op, require

CPU = "cpu"


@dataclass(frozen=True)
class Platform(Op):
    """The position of the platform among `names`. With a `default`, any other comes after them."""

    name = "platform"
    names: tuple[str, ...]
    default: bool

    def position(self, platform: str) -> int:
        if platform not in self.names and not self.default:
            raise NotImplementedError(
                f"platform_dependent has no branch for the platform {platform!r}, only for "
                f"{list(self.names)}. Add {platform}= or default="
            )
        return (*self.names, platform).index(platform)

    def verify(self, node: Node) -> None:
        require(not node.operands and node.result.type == INDEX, "it gives an i64 from nothing")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [np.int64(self.position(CPU))]
