"""LLVM itself: from text to object code, and from object code to addresses in this process."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from qiln.native.llvm.cache import digest
from qiln.native.llvm.processors import usable_cores

_library_numbers = itertools.count()
_LENGTH_BYTES = 8
_WORTH_A_THREAD = 12_000
"""A `cost` of about five milliseconds."""
_STACK_BYTES = 8 << 20
"""For a thread that runs LLVM, which recurses deeply."""
_LIBRARIES_PER_LINKER = 32
"""A linker takes 115 kB, and keeps 10 kB of each library that it has ever loaded."""


class Effort(IntEnum):
    """What LLVM spends on a text. Each level takes several times as long as the one before."""

    QUICK = 0
    """Instructions are picked one by one, and values live on the stack."""
    AS_WRITTEN = 1
    OPTIMISED = 2


class Source(NamedTuple):
    text: str
    effort: Effort

    @property
    def cost(self) -> int:
        return len(self.text) * int(3**self.effort)


def _started(work: Callable[[], None], count: int) -> list[threading.Thread]:
    """Start up to `count` threads. None can start while Python shuts down."""
    threads: list[threading.Thread] = []
    if count:
        users = threading.stack_size(_STACK_BYTES)
        try:
            with suppress(RuntimeError):
                for _ in range(count):
                    (thread := threading.Thread(target=work)).start()
                    threads.append(thread)
        finally:
            threading.stack_size(users)
    return threads


class Engine:
    """The code generator for this machine's processor."""

    def __init__(self) -> None:
        import llvmlite
        from llvmlite import binding  # Slow to import, and tracing does not need it.

        self.llvm: Any = binding
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features, self.cpu = binding.get_host_cpu_features(), binding.get_host_cpu_name()
        if (chosen := os.environ.get("QILN_CPU", "")) == "baseline":
            features.clear()
            self.cpu = "x86-64" if binding.get_process_triple().startswith("x86_64") else "generic"
        elif chosen:
            raise ValueError(f"QILN_CPU must be 'baseline' or unset, not {chosen!r}")
        self.features = features.flatten()
        self.vector_bytes = 64 if features.get("avx512bw") else 32 if features.get("avx2") else 16
        # This file has the options of the code generator, and the format of its output.
        own = digest(Path(__file__).read_bytes()).hex()
        self._identity = f"{own} {llvmlite.__version__} {sys.platform} {self.cpu} {self.features}"
        self._linker: Any = None
        self._idle: dict[bool, list[Any]] = {True: [], False: []}
        # llvmlite lets one thread at a time into LLVM, which itself asks only that threads share
        # no context and no target machine. Without these handles, texts are compiled in turn.
        self._unlocked, self._unlocked_passes = (
            getattr(getattr(binding.ffi.lib, name, None), "_cfn", None)
            for name in ("LLVMPY_TargetMachineEmitToMemory", "LLVMPY_RunNewModulePassManager")
        )

    def key(self, *texts: str) -> bytes:
        return digest("\0".join([self._identity, *texts]).encode())

    def source_key(self, *sources: Source) -> bytes:
        return self.key(*(f"{effort} {text}" for text, effort in sources))

    def _machine(self, effort: Effort) -> Any:
        """A target machine that no other thread is using. `_generate` gives it back."""
        try:
            return self._idle[effort == Effort.QUICK].pop()
        except IndexError:
            target = self.llvm.Target.from_triple(self.llvm.get_process_triple())
        # LLVM would otherwise split 512-bit vectors on some of the processors that have them.
        features = self.features + ",-prefer-256-bit" * (self.vector_bytes == 64)
        return target.create_target_machine(self.cpu, features, 2 * bool(effort), "pic", "small")

    def _module(self, source: Source, machine: Any) -> Any:
        module = self.llvm.parse_assembly(source.text, self.llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if source.effort == Effort.OPTIMISED:
            tuning = self.llvm.create_pipeline_tuning_options(speed_level=2)
            tuning.loop_unrolling = tuning.loop_interleaving = tuning.slp_vectorization = False
            builder = self.llvm.create_pass_builder(machine, tuning)
            passes = builder.getModulePassManager()
            (self._unlocked_passes or type(passes).run)(passes, module, builder)
            # Left to itself, llvmlite never frees a pass manager, which holds 75 kB.
            self.llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
            passes.detach()
        return module

    def _emit(self, machine: Any, module: Any) -> bytes:
        if self._unlocked is None:
            return bytes(machine.emit_object(module))
        ffi = self.llvm.ffi
        with ffi.OutputString() as error:
            if not (buffer := self._unlocked(machine, module, 1, error)):
                raise RuntimeError(str(error))
        code = ctypes.string_at(
            ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        )
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return code

    def _generate(self, source: Source, form: str) -> Any:
        machine = self._machine(source.effort)
        module = self._module(source, machine)
        if form == "object":
            made: Any = self._emit(machine, module)
        else:
            made = machine.emit_assembly(module) if form == "assembly" else str(module)
        self._idle[source.effort == Effort.QUICK].append(machine)
        return made

    def _generate_all(self, sources: Sequence[Source], form: str) -> list[Any]:
        """Threads take the texts one by one, the costliest first."""
        objects: list[Any] = [None] * len(sources)
        # The threads share this iterator, and the GIL gives each number to only one of them.
        todo = iter(sorted(range(len(sources)), key=lambda k: -sources[k].cost))

        def work() -> None:
            for k in todo:
                try:
                    objects[k] = self._generate(sources[k], form)
                except Exception as error:
                    objects[k] = error

        count = min(usable_cores(), sum(source.cost > _WORTH_A_THREAD for source in sources))
        # Any other thread than the main one may have too small a stack to take part.
        takes_part = threading.get_ident() == threading.main_thread().ident
        helpers = _started(work, max(count, 1) - takes_part)
        if takes_part or not helpers:
            work()
        for helper in helpers:
            helper.join()
        for made in objects:
            if isinstance(made, Exception):
                raise made
        return objects

    def compile(self, *sources: Source) -> bytes:
        """The object files, each preceded by its length."""
        objects = self._generate_all(sources, "object")
        return b"".join(len(code).to_bytes(_LENGTH_BYTES) + code for code in objects)

    def text(self, sources: Sequence[Source], form: str) -> str:
        """As "assembly", or as "llvm" after the optimiser."""
        return "\n".join(self._generate_all(sources, form))

    def link(self, code: bytes, imports: Mapping[str, int], exports: Sequence[str]) -> Any:
        """Load object code, for as long as the result lives. The result maps names to addresses."""
        builder, start = self.llvm.JITLibraryBuilder().add_current_process(), _LENGTH_BYTES
        while start < len(code):
            length = int.from_bytes(code[start - _LENGTH_BYTES : start])
            builder.add_object_img(code[start : start + length])
            start += length + _LENGTH_BYTES
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        if (number := next(_library_numbers)) % _LIBRARIES_PER_LINKER == 0 or self._linker is None:
            # The old linker is freed with the last of its libraries, which own it together.
            self._linker = self.llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        return builder.link(self._linker, f"qiln{number}")

    def link_for_good(
        self, code: bytes, imports: Mapping[str, int], exports: Sequence[str]
    ) -> dict[str, int]:
        """Load code that threads and arrays may need until the process is gone."""
        library = self.link(code, imports, exports)
        addresses = {name: library[name] for name in exports}
        library.detach()
        return addresses


@cache
def engine() -> Engine:
    return Engine()
