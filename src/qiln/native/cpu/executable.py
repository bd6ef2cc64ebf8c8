"""A program as machine code in this process, and the table that lets the entry point call it."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import Action, Atom, Input, Operand, Program, Step, is_object, tree
from qiln.native.abi import (
    ANY_SIZE,
    NOT_ONE,
    SAME_SIZE,
    Array,
    Boxing,
    Form,
    GuardStep,
    ValueSpec,
    Variant,
    words,
)
from qiln.native.cpu.emit import emit
from qiln.native.cpu.frame import Raise, slots
from qiln.native.cpu.kernels import SLOT
from qiln.native.cpu.loader import runtime
from qiln.native.llvm import cache, engine

_TAKE_NUMBERS = (Action.ARGUMENT, Action.HAS_LENGTH, Action.SAME_AS, Action.OTHER_THAN)
_LONG = (
    ops.Clone,
    ops.Loop,
    ops.Kernel,
    ops.MatMul,
    ops.Recursion,
    ops.Sort,
    ops.UfuncLoop,
    ops.Draw,
    ops.Routine,
    ops.Store,
)
_PYTHON_FORMS = {"b": Form.BOOL, "i": Form.INT, "f": Form.FLOAT, "c": Form.COMPLEX}


class Executable:
    """Compiles a bufferized program, or loads it from the disk cache. `times` are in seconds."""

    def __init__(self, program: Program) -> None:
        self.program = program
        clock = [time.perf_counter()]
        library, llvm = runtime(), engine()
        clock.append(time.perf_counter())
        unit = emit(program, llvm.vector_bytes)
        self.raises, self._kept = unit.raises, unit.kept
        self.kernels, self.loops = unit.kernels, unit.loops
        nodes = list(program.body.walk())
        self.runs_long = any(isinstance(n.op, _LONG) for n in nodes)
        self._sources = unit.sources()
        clock.append(time.perf_counter())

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


def _port(operand: Operand, form: Form, slot: int, **fields: int) -> list[int]:
    dtype = operand.dtype
    return ValueSpec.pack(
        slot=slot,
        form=form,
        rank=len(operand.shape),
        itemsize=dtype.itemsize,
        dtype=id(dtype),
        **fields,
    )


class Table:
    """Ties an executable to the steps that fetch its parameters. It owns all that it points to.

    `finish` makes the call's result from a tuple of the program's results and the objects of the
    steps in `passed`. Without it, the program must return None, one value or a flat tuple.
    `overlap` gets two arguments that may share memory, and says whether the variant must give way.
    It serves only the calls whose error state is as `strict` as it is.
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
        self._kept: list[Any] = [executable, steps]
        self._inputs = words(ValueSpec.pack() * len(params))
        self._outputs = words(ValueSpec.pack() * len(results))
        self._fill_inputs([step for step in steps if step.action == Action.PASS])
        self._fill_outputs()

        boxing = Boxing.PYTHON
        if finish is None:
            single = isinstance(program.returns, tree.Leaf)
            boxing = Boxing.SINGLE if single else Boxing.TUPLE if forms else Boxing.NONE
        shown = max((len(each.dtypes) for each in executable.raises), default=0)
        self.address = self._words(
            Variant.pack(
                main=executable.address,
                positional=signature[0],
                keywords=self._object(signature[1]),
                steps=self._words(self._pack_steps(steps)),
                step_count=len(steps),
                inputs=ctypes.addressof(self._inputs),
                input_count=len(params),
                input_words=slots(params)[-1] // 8,
                outputs=ctypes.addressof(self._outputs),
                output_count=len(results),
                output_words=max(slots(results)[-1], SLOT * shown) // 8,
                boxing=boxing,
                finish=self._object(finish),
                passed=self._words(passed),
                passed_count=len(passed),
                fail=self._object(partial(_exception, executable.raises)),
                overlap=self._object(overlap),
                releases_gil=executable.runs_long,
                strict=strict,
            )
        )

    def _object(self, value: Any) -> int:
        self._kept.append(value)
        return id(value)

    def _words(self, values: Sequence[int]) -> int:
        self._kept.append(words(values))
        return ctypes.addressof(self._kept[-1])

    def _pack_steps(self, steps: Sequence[Step]) -> list[int]:
        packed, port = [], ctypes.addressof(self._inputs)
        for action, source, operand in steps:
            dicts = {}
            if action == Action.PASS:
                operand, port = port, port + ValueSpec.SIZE
            elif action == Action.GLOBAL:
                dicts = {"first_dict": id(operand[1]), "second_dict": id(operand[2])}
                operand = id(operand[0])
            elif action not in _TAKE_NUMBERS:
                operand = id(operand)
            packed += GuardStep.pack(action=action, source=source, operand=operand, **dicts)
        return packed

    def _fill_inputs(self, steps: Sequence[Step]) -> None:
        program = self._program
        params, packed = program.body.params, []
        first_final = len(program.body.results) - len(program.written)
        bound: dict[Atom | None, int] = {}
        for k, (param, step, slot) in enumerate(zip(params, steps, slots(params), strict=False)):
            wanted: Input = step.operand
            form = Form.NUMPY_SCALAR
            if is_object(param):
                form = Form.OBJECT
            elif not issubclass(wanted.kind, np.generic):
                is_array = issubclass(wanted.kind, np.ndarray)
                form = Form.ARRAY if is_array else _PYTHON_FORMS[param.dtype.kind]
            sizes = []
            for number, size in enumerate(param.shape):
                if size.constant is not None:
                    sizes.append(size.constant)
                elif size.atom in bound:
                    sizes.append(SAME_SIZE - bound[size.atom])
                else:
                    bound[size.atom] = (slot + Array.SIZE) // 8 + number
                    sizes.append(ANY_SIZE if number in wanted.any_size else NOT_ONE)
            partner = 0
            if k in program.written:
                final = first_final + program.written.index(k)
                partner = ctypes.addressof(self._outputs) + ValueSpec.SIZE * final
            packed += _port(
                param,
                form,
                slot,
                kind=id(wanted.kind),
                layout=wanted.layout,
                sizes=self._words(sizes),
                partner=partner,
                origin=step.source if wanted.original is None else wanted.original,
            )
        self._inputs[:] = list[Any](packed)

    def _fill_outputs(self) -> None:
        program = self._program
        results, forms, packed = program.body.results, program.forms, []
        for k, (result, slot) in enumerate(zip(results, slots(results), strict=False)):
            if k < len(forms):
                form = Form.ARRAY if forms[k] == "array" else Form.NUMPY_SCALAR
                form = _PYTHON_FORMS[result.dtype.kind] if forms[k] == "python" else form
                packed += _port(result, Form.OBJECT if is_object(result) else form, slot)
            else:
                param = program.written[k - len(forms)]
                partner = ctypes.addressof(self._inputs) + ValueSpec.SIZE * param
                packed += _port(result, Form.ARRAY, slot, partner=partner)
        self._outputs[:] = list[Any](packed)
