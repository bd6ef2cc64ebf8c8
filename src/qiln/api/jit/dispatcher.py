"""Finds the variant for a call, and compiles one if there is none.

A call goes straight to the native entry point, which tries the guards of each variant in turn. If
none holds, it calls `_miss`, which traces the call, builds a variant and installs it.
"""

from __future__ import annotations

import functools
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pickle import PicklingError
from typing import TYPE_CHECKING, Any

from qiln.api.core import Function, born_if_traced
from qiln.api.diagnostics import recompiles, warn_of_fallbacks, warn_of_serial_loops
from qiln.api.jit.compile_queue import turn
from qiln.api.jit.compiling import compiling, on_one_stack, run_tracer, using_llvm
from qiln.api.jit.dumps import Dump
from qiln.api.jit.reentry import disable_jit, disabled, is_part_of_trace, outside_any_trace
from qiln.api.jit.signature import Signature
from qiln.api.jit.variants import DEFAULT_BUILD, BuildOptions, Variant
from qiln.api.pickling import Portable
from qiln.ir import CompileError, warn_caller
from qiln.native.abi import has_strict_errstate
from qiln.native.cpu import Executable, plain_python, runtime
from qiln.optimize import Stage
from qiln.trace import Traced, users_part
from qiln.trace.calls import Inlined, Interpreted, call
from qiln.trace.core import History, Options, active
from qiln.trace.values import tracking_framework

if TYPE_CHECKING:
    from qiln.api.jit.shared_variants import CodeGraph

_MAX_VARIANTS = 256
_MAX_TRIES = 5
NOT_NATIVE = (
    "target='mlir' stops before native code, so this function cannot run. "
    "Use f.compile(*args), and then read f.mlir or f.mlir_opt"
)
_STRICT = (
    "np.errstate or np.seterr asks for floating-point errors, which machine code does not report, "
    "so this call runs {}"
)


@dataclass
class Stats:
    """`compiles` counts the variants built or loaded. `times` has the seconds of each phase."""

    compiles: int = 0
    disk_hits: int = 0
    times: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("trace", "optimize", "emit", "llvm", "load"), 0.0)
    )


def _unmatched(*args: Any, **kwargs: Any) -> Any:
    return _unmatched


class Dispatcher(Inlined, Portable):
    """The variants of a function, and the way from a call to one of them."""

    # With the native entry point in the `__call__` slot, a call runs no Python frame at all.
    # The other slots keep `functools.wraps` from copying this function's state to a wrapper.
    __slots__ = (
        "__call__", "__dict__", "__weakref__", "_build_options", "_entries", "_history",
        "_inherited", "_is_copy", "_latest", "_options", "_recompile_reason", "_signature",
        "_warned", "stats",
    )  # fmt: skip
    __call__: Function

    def __init__(
        self,
        function: Function,
        signature: Signature,
        options: Options,
        build_options: BuildOptions = DEFAULT_BUILD,
    ) -> None:
        functools.update_wrapper(born_if_traced(self), function, updated=())
        self._signature, self._options, self._build_options = signature, options, build_options
        self.stats, self._history = Stats(), History()
        self._entries: list[Any] = []
        """Each change makes a new list, so its identity shows whether there has been one."""
        self._latest: Variant | None = None
        self._recompile_reason: str | None = None
        """Why the latest variant was needed, if it is not the first."""
        self._warned: set[str] = set()
        self._is_copy = False
        """Whether it was unpickled, and may share variants with other copies of its function."""
        self._inherited: set[Executable] = set()
        """The machine code that it shares with them."""
        self.__call__ = functools.partial(self._miss, self._entries)

    def _publish(self, entries: list[Any]) -> None:
        """Install a new entry point. A call that is under way keeps the one it started with."""
        with using_llvm():
            self._entries = entries
            miss = functools.partial(self._miss, entries)
            self.__call__ = runtime().entry_point([miss, *entries])

    def _miss(self, tried: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        """Handle a call that none of the `tried` entries has taken."""
        __tracebackhide__ = True
        if is_part_of_trace():
            return call(self, args, kwargs)
        if active.get() is not None or plain_python.get() != disabled.get():
            # The caller is a finalizer or another thread, in the context of an unrelated trace.
            with outside_any_trace():
                return self(*args, **kwargs)
        if disabled.get():
            if not getattr(type(self.__wrapped__), "always_compiles", False):
                return self.__wrapped__(*args, **kwargs)
            with disable_jit(False):
                return self(*args, **kwargs)
        if framework := tracking_framework((args, kwargs)):
            result = framework.call(self, args, kwargs)
            if result is not NotImplemented:
                return result
        if has_strict_errstate():
            is_plain = self._is_plain_python(args, kwargs)
            if _STRICT not in self._warned:
                how = "as plain Python" if is_plain else "each NumPy operation in NumPy too"
                warn_caller(_STRICT.format(how))
                self._warned.add(_STRICT)
            if is_plain:
                return self.__wrapped__(*args, **kwargs)
        # A new variant's guards can fail, if another thread changes what the function reads.
        for _ in range(_MAX_TRIES):
            try:
                with turn():
                    # Another thread, or another copy, may have compiled the variant meanwhile.
                    has_new = tried is not self._entries or self._inherit(args, kwargs)
                    variant = None if has_new else self._compile(args, kwargs)
            except Exception as error:
                raise error.with_traceback(users_part(error))  # noqa: B904
            if variant is None:
                return self(*args, **kwargs)
            self._warn(variant)
            if variant.entry is None:
                raise CompileError(NOT_NATIVE)
            # This entry point has only the new variant, so a miss comes back here.
            result = runtime().entry_point([_unmatched, variant.entry])(*args, **kwargs)
            if result is not _unmatched:
                return result
            with turn():
                self._publish([other for other in self._entries if other is not variant.entry])
                tried = self._entries
        raise CompileError(
            "something that this function reads from outside is different each time it is read, "
            "so no compiled code can stand for it. Read it before the call, and pass it in"
        )

    @property
    def _needs_compiler(self) -> bool:
        """Whether plain Python is known to differ, as with a seed or a transformation."""
        is_ours = isinstance(self.__wrapped__, Interpreted) or self._options.seeds is not None
        return is_ours or self._history.is_transformed or not self._build_options.is_native

    def _is_plain_python(self, args: Any, kwargs: Any) -> bool:
        """Whether the function can simply run as Python under a strict `np.errstate`."""
        if not (self._needs_compiler or self._latest or _STRICT in self._warned):
            # Only a trace shows what the function uses. Python will meet any error again.
            with suppress(Exception), compiling(self._options.limits):
                self._trace(args, kwargs, is_strict=False)
        return not self._needs_compiler

    def _code_graph(self, args: Any, kwargs: Any) -> CodeGraph | None:
        if not self._is_copy:
            return None
        from qiln.api.jit.shared_variants import CodeGraph  # Only unpickled functions need it.

        try:
            return CodeGraph(self, (args, kwargs))
        except PicklingError:
            return None

    def _inherit(self, args: Any, kwargs: Any) -> bool:
        """Take the variants that other copies have compiled, and say whether any was new."""
        if (graph := self._code_graph(args, kwargs)) is None:
            return False
        self._history, before = graph.family.history, self._entries
        for traced, (stages, executable) in graph.inherited():
            if executable not in self._inherited:
                self._inherited.add(executable)
                self._latest = Variant(traced, stages, executable)
                self._install(self._latest)
        return self._entries is not before

    def _install(self, variant: Variant, replaced: Any = None) -> None:
        """The newest variant is tried first, and the oldest is dropped if there are too many."""
        variant.make_entry()
        others = [entry for entry in self._entries if entry is not replaced]
        self._publish([variant.entry, *others[: _MAX_VARIANTS - 1]])

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_strict: bool) -> Traced:
        start, arguments = time.perf_counter(), self._signature.arguments(args, kwargs)
        function, options = self.__wrapped__, self._options
        traced = run_tracer(function, arguments, kwargs, options, self._history, is_strict)
        self.stats.times["trace"] += time.perf_counter() - start
        return traced

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        limits = self._options.limits
        is_strict = has_strict_errstate() and self._needs_compiler
        with compiling(limits):
            traced = self._trace(args, kwargs, is_strict)
            reason = recompiles.reason(self._latest.traced, traced) if self._latest else None
            if self._latest and self._latest.is_strict != is_strict:
                reason = "it was called under another np.errstate"
            if self.stats.compiles >= limits.compiles:
                raise CompileError(
                    f"{traced.program.name} has been compiled {self.stats.compiles} times, and "
                    f"would be again: {reason}. Keep that the same between calls, "
                    f"{limits.advice('compiles')}"
                )
            variant = Variant(traced, is_strict=is_strict)
            on_one_stack(self._build, variant, Stage(traced.program))
            self._recompile_reason, variant.number = reason, self.stats.compiles
            if variant.executable and not is_strict and (graph := self._code_graph(args, kwargs)):
                self._inherited.add(variant.executable)
                graph.share(traced, (variant.stages, variant.executable))
        return variant

    def _warn(self, variant: Variant) -> None:
        """Called after compiling, since a warning runs the user's code, which may do anything."""
        warn_of_fallbacks(variant.traced, self._warned)
        recompiles.warn_if_many(variant.traced.program.name, variant.number, self._recompile_reason)
        if variant.executable:
            warn_of_serial_loops(variant.executable)

    def _build(self, variant: Variant, first: Stage, replaced: Any = None) -> None:
        """Take a variant from its stage `first` to machine code, and make it the latest."""
        options, stats = self._build_options, self.stats
        dump = Dump(variant.traced.program.name, options.dump_level) if options.dump_level else None
        start = time.perf_counter()
        variant.run_passes(first, options, dump)
        stats.times["optimize"] += time.perf_counter() - start
        if options.is_native:
            last = variant.stages[-1]
            with using_llvm():
                variant.executable = executable = Executable(last.program)
                if dump:
                    dump.write(f"{last.number + 1}_Native.ll", executable.llvmir)
                self._install(variant, replaced)
            stats.disk_hits += executable.from_disk
            for phase, seconds in executable.times.items():
                stats.times[phase] += seconds
        self._latest = variant
        stats.compiles += 1
