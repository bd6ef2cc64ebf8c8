"""Applies gates under the modifiers around them, as the instructions that a format has.

It raises what the simulator would for a control that is also a target, and for a state that is
prepared on a used wire.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np

from qiln import ops
from qiln.exporters.core import partial_evaluation
from qiln.exporters.core.bases import MAX_MATRIX_WIRES, Request
from qiln.exporters.core.partial_evaluation import Action, Inexpressible, Raised, flattened, is_late
from qiln.ir import BOOL, INT64, CompileError, Failure
from qiln.ops import GATES, NOT_FIRST, OVERLAP, letters_of
from qiln.optimize.synthesis import Instruction, sequences

_SOME_WIRE = -1
"""Stands for a late wire among the used ones."""
_UNITARY_WITHIN = 1e-5
"""The tolerance that the front end has for a state's norm and a diagonal's entries."""


class Emitter(partial_evaluation.Partial):
    computes: ClassVar[bool]
    """Whether the format has variables, and so takes late wires, angles and counts."""
    max_gates = 1_000_000
    gates = 0
    inverse = muted = False
    controls: tuple[Any, ...] = ()
    prepares: bool
    used = frozenset[int]()
    """The wires that may not be 0. They are followed only if the program `prepares` a state."""

    def is_native(self, name: str, controls: int) -> bool:
        """Whether the format has the instruction with so many controls."""
        raise NotImplementedError

    def write(self, instruction: Instruction) -> None:
        raise NotImplementedError

    def require(self, condition: Any, failure: Failure, values: Sequence[Any]) -> None:
        """A check of a late condition. Only a format that `computes` gets one."""
        raise NotImplementedError

    def diverge(self, selector: Any, arms: Sequence[Action]) -> list[Any]:
        """A branch on a late selector."""
        raise NotImplementedError

    def refuse(self, what: str) -> NoReturn:
        raise CompileError(f"{self.format} cannot express {what}", self.location)

    def given(self, values: Sequence[Any], action: Action) -> list[Any]:
        """Run the action on the values. A format without variables runs it once for each case."""
        return action(*values)

    def fork(self, selector: Any, arms: Sequence[Action]) -> list[Any]:
        """Run the arm that a known selector picks, or write a branch on a late one."""
        if isinstance(selector, Request):
            self.refuse("a loop on a circuit's result. Return the result as it is")
        if is_late(selector):
            return self.diverge(selector, arms)
        if selector.dtype == BOOL:
            return arms[0 if selector else 1]()
        return arms[selector if 0 <= selector < len(arms) else -1]()

    def controlled(self, wires: Sequence[Any], values: Sequence[Any], body: Action) -> list[Any]:
        if self.muted or not wires:
            return body()

        def flip(wire: Any) -> list[Any]:
            self.emit([Instruction("x", (self.plain(wire),))])
            return []

        def run(*controls: Any) -> list[Any]:
            # Instructions are controlled on 1, so a control on 0 is flipped before and after.
            def flip_zeros() -> None:
                for wire, value in zip(controls, flattened(values), strict=True):
                    self.fork(value, [list, partial(flip, wire)])

            self.touch(controls)
            flip_zeros()
            with self.setting(controls=(*self.controls, *controls)):
                results = body()
            flip_zeros()
            return results

        return self.given(flattened(wires), run)

    def touch(self, wires: Sequence[Any]) -> None:
        """Check that no wire is also a control, and note that they are used."""
        for wire, control in itertools.product(wires, self.controls):
            if is_late(apart := self.ufunc("not_equal", INT64, wire, control)):
                self.require(apart, OVERLAP, [wire])
            elif not apart:
                self.fail(OVERLAP, int(wire))
        if self.prepares:
            self.used |= {_SOME_WIRE if is_late(wire) else int(wire) for wire in wires}

    def fail(self, failure: Failure, *values: Any) -> NoReturn:
        error = failure.exception(values, self.location)
        assert isinstance(error, Exception)
        raise Raised(error)

    def gate(self, op: ops.Gate, params: Sequence[Any], wires: list[Any]) -> None:
        word, inverse = op.word, op.inverse != self.inverse
        if op.has_masks:
            letters = letters_of(*map(int, wires))
            wires, word = list(map(np.int64, letters)), "".join(letters.values())
        if not all(is_late(param) or np.isfinite(param).all() for param in params):
            self.refuse(f"{op.gate} of a number that is not finite")
        if GATES[op.gate].steps and op.gate != "GlobalPhase":
            self.require_fit(op.gate, params, wires, inverse)
            self.touch([wire for k, wire in enumerate(wires) if not word or word[k] != "I"])
        params, wires = list(map(self.plain, params)), list(map(self.plain, wires))
        controls = list(map(self.plain, self.controls))
        sequence = sequences.instructions(op.gate, params, wires, controls, word)
        self.emit(sequences.inverse(sequence) if inverse else sequence)

    def require_fit(
        self, gate: str, params: Sequence[Any], wires: list[Any], inverse: bool
    ) -> None:
        if gate == "QubitUnitary":
            if len(wires) > MAX_MATRIX_WIRES:
                self.refuse(f"QubitUnitary on more than {MAX_MATRIX_WIRES} wires")
            gaps = params[0] @ params[0].conj().T - np.eye(len(params[0]))
            if np.abs(gaps).max() > _UNITARY_WITHIN:
                self.refuse("a QubitUnitary whose matrix is not unitary")
        elif gate == "StatePrep":
            if inverse or abs(np.linalg.norm(params[0]) - 1) > _UNITARY_WITHIN:
                self.refuse("a StatePrep that is inverted, or whose state does not have norm 1")
            if _SOME_WIRE in self.used or any(map(is_late, wires)):
                raise Inexpressible("StatePrep on wires that may have been used before")
            if taken := self.used.intersection(map(int, wires)):
                self.fail(NOT_FIRST, min(taken))

    @staticmethod
    def plain(value: Any) -> Any:
        return value.item() if isinstance(value, np.generic) else value

    def emit(self, sequence: Sequence[Instruction]) -> None:
        for instruction in sequences.expanded(sequence, self.is_native):
            self.gates += 1
            if self.gates > self.max_gates:
                self.refuse(f"a circuit past the limit of {self.max_gates:,} gates written out")
            self.write(instruction)
