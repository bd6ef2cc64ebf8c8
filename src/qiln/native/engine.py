"""LLVM itself: from text to object code, and from object code to addresses in this process."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from typing import Any

from qiln.native.cache import digest

_library_numbers = itertools.count()


class Engine:
    """The code generator for this machine's processor."""

    def __init__(self) -> None:
        import llvmlite
        from llvmlite import binding  # Slow to import, and tracing does not need it.

        self.llvm: Any = binding
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features = binding.get_host_cpu_features()
        self.cpu, self.features = binding.get_host_cpu_name(), features.flatten()
        self.vector_bytes = 64 if features.get("avx512bw") else 32 if features.get("avx2") else 16
        self._identity = f"{llvmlite.__version__} {sys.platform} {self.cpu} {self.features}"
        self._linker = binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)

    def key(self, *texts: str) -> bytes:
        return digest("\0".join([self._identity, *texts]).encode())

    @cached_property
    def _machine(self) -> Any:
        target = self.llvm.Target.from_triple(self.llvm.get_process_triple())
        # LLVM would otherwise split 512-bit vectors on some of the processors that have them.
        features = self.features + ",-prefer-256-bit" * (self.vector_bytes == 64)
        return target.create_target_machine(self.cpu, features, 2, "pic", "small")

    def module(self, optimised: str, as_written: str) -> Any:
        """Two texts as one module, of which only the first goes through LLVM's optimiser."""
        modules = [self.llvm.parse_assembly(text) for text in (optimised, as_written)]
        for module in modules:
            module.triple = self._machine.triple
            module.data_layout = str(self._machine.target_data)
            module.verify()
        if optimised:
            tuning = self.llvm.create_pipeline_tuning_options(speed_level=2)
            tuning.loop_unrolling = tuning.loop_interleaving = tuning.slp_vectorization = False
            builder = self.llvm.create_pass_builder(self._machine, tuning)
            builder.getModulePassManager().run(modules[0], builder)
        modules[0].link_in(modules[1])
        return modules[0]

    def compile(self, optimised: str, as_written: str) -> bytes:
        return bytes(self._machine.emit_object(self.module(optimised, as_written)))

    def assembly(self, optimised: str, as_written: str) -> str:
        return str(self._machine.emit_assembly(self.module(optimised, as_written)))

    def link(self, code: bytes, imports: Mapping[str, int], exports: Iterable[str]) -> Any:
        """Load object code, for as long as the result lives. That maps names to addresses."""
        builder = self.llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        return builder.link(self._linker, f"qiln{next(_library_numbers)}")

    def link_for_good(
        self, code: bytes, imports: Mapping[str, int], exports: Iterable[str]
    ) -> dict[str, int]:
        """Load code that threads and arrays may need until the process is gone."""
        names = list(exports)
        library = self.link(code, imports, names)
        addresses = {name: library[name] for name in names}
        library.detach()
        return addresses


@cache
def engine() -> Engine:
    return Engine()
