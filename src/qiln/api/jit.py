"""`jit`: a function, and the variants of it that have been compiled."""

from __future__ import annotations

import functools
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, TypeVar, overload

import numpy as np

from qiln import native
from qiln.api.pipeline import optimize
from qiln.api.signature import AbstractedAxes, Signature
from qiln.ir import CompileError, PerformanceWarning
from qiln.trace import History, Inlined, Options, Traced, active, trace_call, users_part
from qiln.trace.objects import call
from qiln.trace.places import born

P = ParamSpec("P")
R = TypeVar("R")

_MANY_COMPILES = 16
_MAX_VARIANTS = 256
_compiling = threading.RLock()
_disabled: ContextVar[bool] = ContextVar("disabled", default=False)


@contextmanager
def _setting(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Run compiled functions as plain Python, in this thread, for a while."""
    with _setting(_disabled, disable), _setting(native.plain_python, disable):
        yield


def tracing() -> Any:
    """While this is entered, a compiled function that is called joins the trace."""
    return _setting(native.plain_python, True)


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


class Compiled(Inlined, Generic[P, R]):
    """What `jit` returns. A call runs machine code, which first finds the variant that applies."""

    # Held in a slot, the native entry point is called with no Python frame in between.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __name__: str

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def __init__(self, function: Callable[P, R], signature: Signature, options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        if active.get() is not None:
            born(self)
        self.stats = Stats()
        self._signature, self._options, self._history = signature, options, History()
        self._variants: list[Any] = [self._miss]
        self._warned: set[str] = set()
        self._latest: native.Executable | None = None
        self.__call__ = self._miss  # type: ignore[method-assign]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"

    def __deepcopy__(self, memo: Any) -> Compiled[P, R]:
        return self

    @property
    def llvmir(self) -> str:
        """The latest variant as LLVM IR."""
        return self._executable().llvmir

    @property
    def asm(self) -> str:
        """The latest variant as assembly."""
        return self._executable().asm

    def _executable(self) -> native.Executable:
        if self._latest is None:
            if self._signature.needs_arguments:
                raise ValueError("nothing has been compiled yet: call the function first")
            self._compile((), {})
        assert self._latest is not None
        return self._latest

    def _miss(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if active.get() is not None:
            return call(self, args, kwargs)
        if _disabled.get():
            return self._run_plainly(args, kwargs)
        try:
            variant = self._compile(args, kwargs)
        except Exception as error:
            raise error.with_traceback(users_part(error))  # noqa: B904
        return native.runtime().entry_point([self._unstable, variant])(*args, **kwargs)

    def _run_plainly(self, args: Any, kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def _unstable(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        del self._variants[1]
        raise CompileError(
            "something that this function reads from outside is different each time it is read, "
            "so no compiled code can stand for it. Read it before the call, and pass it in"
        )

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = self._signature.arguments(args, kwargs)
        with _compiling:
            start = time.perf_counter()
            with tracing():
                traced = trace_call(
                    self.__wrapped__, arguments, list(kwargs), self._options, self._history
                )
            middle = time.perf_counter()
            program = optimize(traced.program)
            times = {"trace": middle - start, "optimize": time.perf_counter() - middle}
            executable = native.Executable(program)
            table = native.Table(
                executable,
                traced.steps,
                (len(args), tuple(kwargs)),
                traced.finish,
                traced.passed,
                _overlap,
            )
            variant = table.address, table
            self._variants[1:] = [variant, *self._variants[1:_MAX_VARIANTS]]
            self.__call__ = native.runtime().entry_point(self._variants)  # type: ignore[method-assign]
            self._latest = executable
            self._count(traced, executable.from_disk, times | executable.times)
        return variant

    def _count(self, traced: Traced, from_disk: bool, times: dict[str, float]) -> None:
        stats = self.stats
        stats.compiles += 1
        stats.disk_hits += from_disk
        for phase, seconds in times.items():
            stats.times[phase] += seconds
        for name, (file, line, _) in traced.fallbacks.items():
            if name not in self._warned:
                message = f"{name} has no native form here, so it is called in NumPy at run time"
                warnings.warn_explicit(message, PerformanceWarning, file, line)
                self._warned.add(name)
        if stats.compiles == _MANY_COMPILES:
            cause = "its static arguments, dtypes, layouts or what it reads keep changing"
            if traced.specialised:
                cause = f"Python needs the value of {', '.join(traced.specialised)}"
            message = f"{traced.program.name} has been compiled {stats.compiles} times: {cause}"
            warnings.warn(message, PerformanceWarning, stacklevel=4)


@overload
def jit(function: Callable[P, R], /, **options: Any) -> Compiled[P, R]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def jit(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    dynamic: bool = True,
    abstracted_axes: AbstractedAxes = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    autograph: bool = True,
    checks: bool = True,
    seed: int | None = None,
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
    """

    def decorate(function: Callable[P, R]) -> Compiled[P, R]:
        signature = Signature(function, static_argnums, static_argnames, abstracted_axes)
        seeds = None if seed is None else np.random.default_rng(seed)
        return Compiled(function, signature, Options(dynamic, autograph, checks, seeds=seeds))

    return decorate if function is None else decorate(function)
