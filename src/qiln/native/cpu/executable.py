"""A program as machine code in this process, and the table that lets the entry point call it."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.analysis import brief_size
from qiln.ir import Action, Atom, Input, Program, Step, tree
from qiln.native import abi
from qiln.native.abi import Boxing, ValueSpec
from qiln.native.cpu.emit import emit
from qiln.native.cpu.frame import Raise, failure_bytes, slots, value_spec
from qiln.native.cpu.loader import runtime
from qiln.native.cpu.partial_results import SLOT
from qiln.native.llvm import cache, engine

_TAKE_NUMBERS = (Action.ARGUMENT, Action.HAS_LENGTH, Action.SAME_AS, Action.OTHER_THAN)
_OWN_WHAT_THEY_FETCH = (Action.ATTRIBUTE, Action.ITEM, Action.GLOBAL, Action.CALL)
_LIBRARY_OPS = (ops.MatMul, ops.MatVecPair, ops.Sort, ops.UfuncLoop, ops.Draw, ops.Routine)
_LONG = (ops.Loop, ops.Recursion, ops.Kernel, ops.Clone, ops.Store, *_LIBRARY_OPS)
"""A program with any of these ops releases the GIL while it runs, unless its arrays are tiny."""


class Executable:
    """Compiles a bufferized program, or loads it from the disk cache. `times` are in seconds."""

    def __init__(self, program: Program) -> None:
        self.program = program
        clock = [time.perf_counter()]
        library, llvm = runtime(), engine()
        clock.append(time.perf_counter())
        unit = emit(program, llvm.vector_bytes)
        self.raises, self._pinned = unit.raises, unit.pinned
        self.kernels = unit.kernels
        self.runs_long = any(isinstance(node.op, _LONG) for node in program.body.walk())
        self._sources = unit.sources()
        clock.append(time.perf_counter())

        # The text has symbols in place of addresses, so it is the same in every process.
        key = llvm.source_key(*self._sources)
        code = cache.read(key) if cache.reuses_programs() else None
        self.from_disk = code is not None
        if code is None:
            code = llvm.compile(*self._sources)
            if cache.reuses_programs():
                cache.write(key, code)
        clock.append(time.perf_counter())

        for needed in unit.libraries:
            library.load(needed)
        imports = unit.imports
        for name in {name for module in unit.modules.values() for name in module.declarations}:
            if address := library.address(name):
                imports[name] = address
        self._loaded = llvm.link(code, imports, ["main"])
        self.address: int = self._loaded["main"]
        clock.append(time.perf_counter())
        start, text, compile, link = np.diff(clock).tolist()
        self.times = {"emit": text, "llvm": compile, "load": start + link}

    @property
    def llvmir(self) -> str:
        return engine().text(self._sources, "llvm")

    @property
    def asm(self) -> str:
        return engine().text(self._sources, "assembly")


def _exception(raises: Sequence[Raise], number: int, data: bytes) -> BaseException:
    failure, dtypes, location = raises[number - 1]
    values = [np.frombuffer(data, dtype, 1, SLOT * k).item() for k, dtype in enumerate(dtypes)]
    return failure.exception(values, location)


class Table:
    """Ties an executable to the steps that fetch its parameters. It owns all that it points to.

    `finish` makes the call's result from a tuple of the program's results and the objects of the
    steps in `passed`. Without it, the program must return None, one value or a flat tuple.
    `overlap` gets two arguments that may share memory, and says whether the variant must give way.
    The table serves a call only if `strict` says rightly whether NumPy's error state is strict.
    """

    def __init__(
        self,
        executable: Executable,
        steps: Sequence[Step],
        signature: tuple[int, tuple[str, ...]],
        finish: Callable[[tuple[Any, ...]], Any] | None,
        passed: Sequence[int],
        overlap: Callable[[Any, Any], bool],
        strict: bool = False,
    ) -> None:
        program = self._program = executable.program
        params, results, forms = program.body.params, program.body.results, program.forms
        pinned = self._pinned = abi.Pinned([executable, steps])
        # A written parameter and its final value point at each other, so both get memory first.
        self._inputs = abi.words(ValueSpec.pack() * len(params))
        self._outputs = abi.words(ValueSpec.pack() * len(results))
        self._fill_inputs([step for step in steps if step.action == Action.PASS])
        self._fill_outputs()

        if finish is not None:
            boxing = Boxing.PYTHON
        elif isinstance(program.returns, tree.Leaf):
            boxing = Boxing.SINGLE
        else:
            boxing = Boxing.TUPLE if forms else Boxing.NONE
        variant = abi.Variant.pack(
            main=executable.address,
            positional=signature[0],
            keywords=pinned.object(signature[1]),
            steps=pinned.words(self._pack_steps(steps)),
            step_count=len(steps),
            inputs=ctypes.addressof(self._inputs),
            input_count=len(params),
            input_words=slots(params)[-1] // 8,
            outputs=ctypes.addressof(self._outputs),
            output_count=len(results),
            output_words=max(slots(results)[-1], failure_bytes(executable.raises)) // 8,
            boxing=boxing,
            finish=pinned.object(finish),
            passed=pinned.words(passed),
            passed_count=len(passed),
            fail=pinned.object(partial(_exception, executable.raises)),
            overlap=pinned.object(overlap),
            runs_long=executable.runs_long,
            brief_size=brief_size(program) if executable.runs_long else 0,
            strict=strict,
        )
        self.address = pinned.words(variant)

    def _pack_steps(self, steps: Sequence[Step]) -> list[int]:
        packed, spec = [], ctypes.addressof(self._inputs)
        for number, (action, source, operand) in enumerate(steps):
            fields = {"owns": int(action in _OWN_WHAT_THEY_FETCH)}
            fields["reads_code"] = action == Action.ATTRIBUTE and operand == "__code__"
            if action == Action.PASS:
                operand, spec = spec, spec + ValueSpec.SIZE
            elif action == Action.GLOBAL:
                fields |= {"first_dict": id(operand[1]), "second_dict": id(operand[2])}
                for test in steps[number + 1 : number + 2]:
                    if (test.action, test.source) == (Action.IS, number):
                        fields |= {"expected": id(test.operand), "owns": 0}
                operand = id(operand[0])
            elif action not in _TAKE_NUMBERS:
                operand = id(operand)
            packed += abi.GuardStep.pack(action=action, source=source, operand=operand, **fields)
        return packed

    def _fill_inputs(self, steps: Sequence[Step]) -> None:
        program = self._program
        params, packed = program.body.params, []
        first_final = len(program.body.results) - len(program.written)
        bound: dict[Atom | None, int] = {}
        for k, (param, step, slot) in enumerate(zip(params, steps, slots(params), strict=False)):
            wanted: Input = step.operand
            form = "array" if issubclass(wanted.kind, np.ndarray) else "python"
            if issubclass(wanted.kind, np.generic):
                form = "scalar"
            # The first axis with a symbolic size binds it, and later ones are compared with that.
            sizes = []
            for number, size in enumerate(param.shape):
                if size.constant is not None:
                    sizes.append(size.constant)
                elif size.atom in bound:
                    sizes.append(abi.SAME_SIZE - bound[size.atom])
                else:
                    bound[size.atom] = (slot + abi.Array.SIZE) // 8 + number
                    sizes.append(abi.ANY_SIZE if number in wanted.any_size else abi.NOT_ONE)
            partner = 0
            if k in program.written:
                final = first_final + program.written.index(k)
                partner = ctypes.addressof(self._outputs) + ValueSpec.SIZE * final
            packed += value_spec(
                param,
                form,
                slot=slot,
                partner=partner,
                origin=step.source if wanted.original is None else wanted.original,
                kind=id(wanted.kind),
                layout=wanted.layout,
                sizes=self._pinned.words(sizes),
            )
        self._inputs[:] = list[Any](packed)

    def _fill_outputs(self) -> None:
        program = self._program
        results, forms, packed = program.body.results, program.forms, []
        for k, (result, slot) in enumerate(zip(results, slots(results), strict=False)):
            if k < len(forms):
                packed += value_spec(result, forms[k], slot=slot)
            else:
                # The results past the `forms` are the final values of the written parameters.
                param = program.written[k - len(forms)]
                partner = ctypes.addressof(self._inputs) + ValueSpec.SIZE * param
                packed += value_spec(result, "array", slot=slot, partner=partner)
        self._outputs[:] = list[Any](packed)
