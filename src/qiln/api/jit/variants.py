"""A variant is one compilation of a function: its trace, its stages and its machine code."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from qiln.api.jit.dumps import Dump
from qiln.native import abi
from qiln.native.cpu import Executable, Table
from qiln.optimize import Pipeline, Stage, resolved, stages
from qiln.trace import Traced


class BuildOptions(NamedTuple):
    """The options of `jit` that apply after tracing."""

    pipelines: tuple[Pipeline, ...] = resolved(None)
    dump_level: int = 0
    is_native: bool = True


DEFAULT_BUILD = BuildOptions()


@dataclass
class Variant:
    traced: Traced
    stages: list[Stage] = field(default_factory=list)
    executable: Executable | None = None
    entry: Any = None
    """Its table of guards, as the native entry point takes it."""
    number: int = 0
    """How many variants its function had compiled, this one included."""
    is_strict: bool = False
    """Whether it is for calls under an `np.errstate` that reports floating-point errors."""

    def run_passes(self, first: Stage, options: BuildOptions, dump: Dump | None) -> None:
        """Append `first` and the stages that follow from it."""
        later = stages(first, options.pipelines, options.is_native, bool(dump), abi.blas)
        earlier, self.stages = self.stages, []
        # Each stage is dumped as soon as it exists, so a pass that fails leaves its input on disk.
        for stage in chain(earlier, [first], later):
            self.stages.append(stage)
            if dump:
                dump.add(stage)

    def make_entry(self) -> None:
        traced, code = self.traced, self.executable
        assert code is not None
        table = Table(
            code, traced.steps, traced.arity, traced.finish, traced.passed, _overlap, self.is_strict
        )
        self.entry = table.address, table


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    """Called for arguments that may share memory, if one is written. True rejects the variant.

    One array that is passed twice gets a variant of its own. Any other overlap is an error.
    """
    if a is b:
        return True
    try:
        shared = np.shares_memory(a, b, max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        shared = True
    if shared:
        raise ValueError(
            "two arrays given to this function overlap in memory, and it writes to one of them. "
            "Pass a copy, or pass the whole array and slice it inside"
        )
    return False
