"""`jit`: a function, and the variants of it that have been compiled."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, takewhile
from types import MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Self,
    TypeVar,
    overload,
)

import numpy as np

from qiln.api.diagnostics import explained, recompiles, warn_of_fallbacks, warn_of_serial_loops
from qiln.api.jit import dumps
from qiln.api.jit.bystanders import disabled, is_part_of_trace, outside_any_trace, setting
from qiln.api.jit.compiling import compiling, on_one_stack, run_tracer, using_llvm
from qiln.api.jit.inlining import Inlining
from qiln.api.jit.signature import AbstractedAxes, Signature
from qiln.api.jit.turns import turn
from qiln.api.pickling import Portable, Saved
from qiln.ir import CompileError, Program, warn_caller
from qiln.native import abi
from qiln.native.cpu import Executable, Table, plain_python, runtime
from qiln.optimize import Pipeline, Pipelines, Stage, resolved, stages
from qiln.trace import Traced, users_part
from qiln.trace.calls import Inlined, Interpreted, call, inner_modes
from qiln.trace.core import History, Limits, Options, active
from qiln.trace.values import born

if TYPE_CHECKING:
    from qiln.api.jit.copies import Anatomy

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

_MAX_VARIANTS = 256
_MAX_TRIES = 5
_STOPPED = (
    "target='mlir' stops before native code, so this function cannot run. "
    "Use f.compile(*args), and then read f.mlir or f.mlir_opt"
)
_STRICT = (
    "np.errstate or np.seterr asks for floating-point errors, which machine code does not report, "
    "so this call runs {}"
)


@contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Run compiled functions as plain Python, in this thread, for a while."""
    with setting(disabled, disable), setting(plain_python, disable):
        yield


@dataclass
class Stats:
    """`compiles` counts the variants built or loaded. `times` has the seconds of each phase."""

    compiles: int = 0
    disk_hits: int = 0
    times: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("trace", "optimize", "emit", "llvm", "load"), 0.0)
    )


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    """One array passed twice has a variant of its own. Any other sharing is refused."""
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


def _unmatched(*args: Any, **kwargs: Any) -> Any:
    return _unmatched


class Route(NamedTuple):
    """What happens to a traced program. `keeps` is the level of its dump."""

    pipelines: tuple[Pipeline, ...] = resolved(None)
    keeps: int = 0
    is_native: bool = True


def _spelled(pipelines: Iterable[Pipeline]) -> Pipelines:
    return [(name, [p.function if p.is_users else p.name for p in ps]) for name, ps in pipelines]


@dataclass
class _Variant:
    """`entry` is what the entry point holds, once there is machine code."""

    traced: Traced
    stages: list[Stage] = field(default_factory=list)
    executable: Executable | None = None
    entry: Any = None
    number: int = 0
    """How many its function had compiled, with this one."""
    is_strict: bool = False
    """Whether it is for calls under a strict `np.errstate` (`trace/calls/errstate.py`)."""


_USUAL = Route()


class Compiled(Inlined, Portable, Generic[P, R], kind="jit"):
    """What `jit` returns. A call runs machine code, which first finds the variant that applies."""

    # Held in a slot, the native entry point is called with no Python frame in between.
    # The other slots keep `functools.wraps` from handing this function's state on.
    __slots__ = (
        "__call__", "__dict__", "__weakref__", "_entries", "_generation", "_history", "_inherited",
        "_is_copy", "_latest", "_options", "_recompile_reason", "_route", "_signature", "_warned",
        "stats",
    )  # fmt: skip
    __name__: str

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def __init__(
        self,
        function: Callable[P, R],
        signature: Signature,
        options: Options,
        route: Route = _USUAL,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        if active.get() is not None:
            born(self)
        self.stats = Stats()
        self._signature, self._options, self._history = signature, options, History()
        self._entries: list[Any] = []
        self._generation = 0
        """How often the entries have changed."""
        self._recompile_reason: str | None = None
        """Why the latest variant was needed, if it is not the first."""
        self._warned: set[str] = set()
        self._route, self._is_copy = route, False
        self._inherited: set[Executable] = set()
        """What it has in common with other copies of an unpickled function."""
        self._latest: _Variant | None = None
        self.__call__ = functools.partial(self._miss, 0)  # type: ignore[method-assign]

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Compiled[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> Callable[Q, R]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"

    def _saved(self) -> Saved:
        options, (pipelines, keeps, is_native) = self._options, self._route
        settings = self._signature.settings | {
            "dynamic": options.dynamic,
            "autograph": options.autograph,
            "checks": options.checks,
            "limits": options.limits.chosen,
            "keep_intermediate": keeps,
            "target": "binary" if is_native else "mlir",
        }
        passes = None if pipelines is _USUAL.pipelines else _spelled(pipelines)
        return settings, (self.__wrapped__, options.seeds, passes, self._attributes())

    def _attributes(self) -> dict[str, Any]:
        """Those that its user may have set."""
        own = ("__name__", "__qualname__", "__doc__")
        return {k: v for k, v in vars(self).items() if k in own or not k.startswith("_")}

    def _restore(self, *held: Any, **settings: Any) -> None:
        function, seeds, pipelines, attributes = held
        like = jit(function, seed=seeds, pipelines=pipelines, **settings)
        Compiled.__init__(self, function, like._signature, like._options, like._route)
        vars(self).update(attributes)

    def _arrived(self) -> None:
        self._is_copy = self._route == _USUAL

    @property
    def user_function(self) -> Any:
        """What PennyLane draws."""
        return self.__wrapped__

    @property
    def llvmir(self) -> str:
        """The latest variant as LLVM IR."""
        executable = self._executable()
        with using_llvm():
            return executable.llvmir

    @property
    def asm(self) -> str:
        """The latest variant as assembly."""
        executable = self._executable()
        with using_llvm():
            return executable.asm

    @property
    def mlir(self) -> str:
        """The latest variant as the first pass receives it, in MLIR's dialects."""
        return dumps.as_mlir(self._latest_stages()[0].program)

    @property
    def mlir_opt(self) -> str:
        """The same after the last pass before fusion."""
        first, *later = self._latest_stages()
        *_, last = first, *takewhile(lambda stage: not dumps.is_fused(stage), later)
        return dumps.as_mlir(last.program)

    def explain(self) -> str:
        """What became of each source line in the latest variant, and why that was compiled."""
        return explained(self._latest_variant().traced, self._executable(), self._recompile_reason)

    def compile(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Compile the variant for these arguments, and do not run it."""
        __tracebackhide__ = True
        try:
            self._warn(self._compile(args, kwargs))
        except Exception as error:
            raise error.with_traceback(users_part(error))  # noqa: B904

    def _latest_variant(self) -> _Variant:
        if self._latest is None:
            if self._signature.needs_arguments:
                raise ValueError("nothing has been compiled yet: call the function first")
            self._warn(self._compile((), {}))
        assert self._latest is not None
        return self._latest

    def _latest_stages(self) -> list[Stage]:
        return self._latest_variant().stages

    def _executable(self) -> Executable:
        if (executable := self._latest_variant().executable) is None:
            raise CompileError(_STOPPED)
        return executable

    def _publish(self, entries: list[Any]) -> None:
        """A call that is under way keeps the list that it started with."""
        with using_llvm():
            self._entries, self._generation = entries, self._generation + 1
            miss = functools.partial(self._miss, self._generation)
            self.__call__ = runtime().entry_point([miss, *entries])  # type: ignore[method-assign]

    def _miss(self, generation: int, /, *args: Any, **kwargs: Any) -> Any:
        """None of that generation's entries applies. Another thread may have added one since."""
        __tracebackhide__ = True
        if is_part_of_trace():
            return call(self, args, kwargs)
        if active.get() is not None or plain_python.get() != disabled.get():
            with outside_any_trace():
                return self(*args, **kwargs)
        if disabled.get():
            return self._run_plainly(args, kwargs)
        if abi.has_strict_errstate():
            is_plain = self._is_plain_python(args, kwargs)
            if _STRICT not in self._warned:
                how = "as plain Python" if is_plain else "each NumPy operation in NumPy too"
                warn_caller(_STRICT.format(how))
                self._warned.add(_STRICT)
            if is_plain:
                return self.__wrapped__(*args, **kwargs)
        # Another thread may also change what the function reads, between its trace and its call.
        for _ in range(_MAX_TRIES):
            try:
                with turn():
                    is_news = generation != self._generation or self._inherit(args, kwargs)
                    variant = None if is_news else self._compile(args, kwargs)
            except Exception as error:
                raise error.with_traceback(users_part(error))  # noqa: B904
            if variant is None:
                return self(*args, **kwargs)
            self._warn(variant)
            if variant.entry is None:
                raise CompileError(_STOPPED)
            result = runtime().entry_point([_unmatched, variant.entry])(*args, **kwargs)
            if result is not _unmatched:
                return result
            with turn():
                self._publish([other for other in self._entries if other is not variant.entry])
                generation = self._generation
        raise CompileError(
            "something that this function reads from outside is different each time it is read, "
            "so no compiled code can stand for it. Read it before the call, and pass it in"
        )

    @property
    def _needs_compiler(self) -> bool:
        """As far as is known. Python alone follows no seed, and lacks some of PennyLane's forms."""
        is_ours = isinstance(self.__wrapped__, Interpreted) or self._options.seeds is not None
        return is_ours or self._history.is_transformed or not self._route.is_native

    def _is_plain_python(self, args: Any, kwargs: Any) -> bool:
        if not (self._needs_compiler or self._latest or _STRICT in self._warned):
            # Only a trace shows what the function uses. Python will meet any error again.
            with suppress(Exception), compiling(self._options.limits):
                self._trace(args, kwargs, is_strict=False)
        return not self._needs_compiler

    def _anatomy(self, args: Any, kwargs: Any) -> Anatomy | None:
        if not self._is_copy:
            return None
        from qiln.api.jit.copies import anatomy_of  # Only a process that unpickles needs it.

        return anatomy_of(self, args, kwargs)

    def _inherit(self, args: Any, kwargs: Any) -> bool:
        """Take the variants that other copies have compiled, and say whether there were any."""
        if (anatomy := self._anatomy(args, kwargs)) is None:
            return False
        self._history, before = anatomy.family.history, self._generation
        for traced, (kept, executable) in anatomy.inherited():
            if executable not in self._inherited:
                self._inherited.add(executable)
                self._latest = _Variant(traced, kept, executable)
                self._enter(self._latest)
        return self._generation != before

    def _enter(self, variant: _Variant, replaced: Any = None) -> None:
        traced, executable = variant.traced, variant.executable
        assert executable is not None
        table = Table(
            executable,
            traced.steps,
            traced.arity,
            traced.finish,
            traced.passed,
            _overlap,
            variant.is_strict,
        )
        variant.entry = table.address, table
        others = [entry for entry in self._entries if entry is not replaced]
        self._publish([variant.entry, *others[: _MAX_VARIANTS - 1]])

    def _run_plainly(self, args: Any, kwargs: Any) -> Any:
        if isinstance(self.__wrapped__, Inlining):
            with disable_jit(False):
                return self(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_strict: bool) -> Traced:
        start, arguments = time.perf_counter(), self._signature.arguments(args, kwargs)
        with setting(inner_modes, () if is_strict else None):
            traced = run_tracer(self.__wrapped__, arguments, kwargs, self._options, self._history)
        self.stats.times["trace"] += time.perf_counter() - start
        return traced

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Variant:
        limits = self._options.limits
        is_strict = abi.has_strict_errstate() and self._needs_compiler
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
            variant = _Variant(traced, is_strict=is_strict)
            on_one_stack(self._build, variant, Stage(traced.program))
            self._recompile_reason, variant.number = reason, self.stats.compiles
            if variant.executable and not is_strict and (anatomy := self._anatomy(args, kwargs)):
                self._inherited.add(variant.executable)
                anatomy.share(traced, (variant.stages, variant.executable))
        return variant

    def _warn(self, variant: _Variant) -> None:
        """Not while compiling, since a warning runs the user's code, which may do anything."""
        warn_of_fallbacks(variant.traced, self._warned)
        recompiles.warn_if_many(variant.traced.program.name, variant.number, self._recompile_reason)
        if variant.executable:
            warn_of_serial_loops(variant.executable)

    def _continue_from(self, stage: Stage) -> None:
        """Put another program in the place of one of the latest variant's stages."""
        with compiling(self._options.limits):
            old = self._latest_variant()
            earlier = [s for s in old.stages if (s.number, s.step) < (stage.number, stage.step)]
            self._build(_Variant(old.traced, earlier, is_strict=old.is_strict), stage, old.entry)

    def _build(self, variant: _Variant, first: Stage, replaced: Any = None) -> None:
        (pipelines, keeps, is_native), traced, stats = self._route, variant.traced, self.stats
        dump = dumps.Dump(traced.program.name, keeps) if keeps else None
        start, later = (
            time.perf_counter(),
            stages(first, pipelines, is_native, bool(keeps), abi.blas),
        )
        earlier, variant.stages = variant.stages, []
        for stage in chain(earlier, [first], later):
            variant.stages.append(stage)
            if dump:
                dump.add(stage)
        stats.times["optimize"] += time.perf_counter() - start
        if is_native:
            with using_llvm():
                variant.executable = executable = Executable(stage.program)
                if dump:
                    dump.write(f"{stage.number + 1}_Native.ll", executable.llvmir)
                self._enter(variant, replaced)
            stats.disk_hits += executable.from_disk
            for phase, seconds in executable.times.items():
                stats.times[phase] += seconds
        self._latest = variant
        stats.compiles += 1


# By this name PennyLane refuses to transform a compiled function, where it would else do nothing.
Compiled.__name__ = "QJIT"


@overload
def jit(function: Callable[P, R], /, **options: Any) -> Compiled[P, R]: ...
@overload
def jit(program: Program, /, **options: Any) -> Compiled[..., Any]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def jit(  # type: ignore[misc]
    function: Callable[..., Any] | Program | None = None,
    /,
    *,
    dynamic: bool = True,
    abstracted_axes: AbstractedAxes = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    autograph: bool = True,
    checks: bool = True,
    seed: int | None = None,
    limits: Mapping[str, int] | None = None,
    keep_intermediate: bool | int | str | None = False,
    pipelines: Pipelines | None = None,
    target: str = "binary",
) -> Any:
    """Compile a function to machine code when it is first called, once for every array size.

    Args:
        dynamic: False bakes the sizes of the arguments in, and compiles again for new ones.
        abstracted_axes: Names for axes, such as `{0: "n"}`, for every array argument or in one
            entry per argument. Axes with one name must be equal, and are never specialised.
        static_argnums: Positions of the arguments that are compile-time values.
        static_argnames: Names of the arguments that are compile-time values.
        autograph: False leaves Python's own loops and branches to run while tracing.
        checks: False drops the checks on indices and on the overflow of Python's ints.
        seed: Makes the sequence of calls reproducible, where they sample circuits or draw from
            `np.random.default_rng()`. Each call still gets fresh numbers.
        limits: Other values for some of the limits on "operations" traced, iterations to
            "unroll", "depth" of nesting and "compiles".
        keep_intermediate: Writes the program to a folder after each "pipeline" (1 or True), each
            pass that "changed" it (2), or each "pass" (3).
        pipelines: Pairs of a name and a list of passes, in place of `default_pipelines()`. A pass
            is a name, or a function from `Program` to `Program`.
        target: "mlir" stops before native code.
    """
    if not isinstance(keep_intermediate, int | str | None) or keep_intermediate not in dumps.LEVELS:
        levels = "0 to 3, 'pipeline', 'changed' or 'pass'"
        raise ValueError(f"keep_intermediate must be {levels}, not {keep_intermediate!r}")
    if target not in ("binary", "mlir"):
        raise ValueError(f"target must be 'binary' or 'mlir', not {target!r}")
    chosen = _USUAL.pipelines if pipelines is None else resolved(pipelines)
    route = Route(chosen, dumps.LEVELS[keep_intermediate], target == "binary")
    bounds = Limits.of(limits)

    def decorate(given: Callable[P, R] | Program) -> Compiled[P, R]:
        function: Any = Inlining(given) if isinstance(given, Program) else given
        signature = Signature(function, static_argnums, static_argnames, abstracted_axes)
        seeds = None if seed is None else np.random.default_rng(seed)
        options = Options(dynamic, autograph, checks, seeds=seeds, limits=bounds)
        return Compiled(function, signature, options, route)

    return decorate if function is None else decorate(function)
