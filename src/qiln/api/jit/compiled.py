"""`jit` and the function that it returns: its options, its views of the code, and its pickle.

A compiled function gives the results, writes and exceptions of the plain one, for any array size.

>>> norm = qiln.jit(lambda x: np.sqrt(np.sum(x * x)))
>>> print(norm(np.array([3.0, 4.0])), norm(np.ones(9)), norm.stats.compiles)
5.0 3.0 1
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import numpy as np

from qiln.api.core import Function
from qiln.api.diagnostics import explained
from qiln.api.jit import dumps, examples
from qiln.api.jit.compiling import trace_afresh, using_llvm
from qiln.api.jit.dispatcher import NOT_NATIVE, Dispatcher
from qiln.api.jit.inlining import Inlining
from qiln.api.jit.signature import AbstractedAxes, Signature
from qiln.api.jit.variants import DEFAULT_BUILD, BuildOptions, Variant
from qiln.api.pickling import Saved
from qiln.ir import CompileError, Program
from qiln.native.cpu import Executable
from qiln.optimize import Pipeline, Pipelines, resolved
from qiln.trace import users_part
from qiln.trace.core import Limits, Options
from qiln.trace.values import plugin_hook

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


def _spelled(pipelines: Iterable[Pipeline]) -> Pipelines:
    """The pipelines as a user would pass them to `jit`."""
    return [(name, [p.function if p.is_users else p.name for p in ps]) for name, ps in pipelines]


class Compiled(Dispatcher, Generic[P, R], kind="jit"):
    """What `jit` returns. A call runs machine code, which first finds the variant that applies."""

    __slots__ = ()
    __name__: str

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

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
        options, (pipelines, dump_level, is_native) = self._options, self._build_options
        settings = self._signature.settings | {
            "dynamic": options.dynamic,
            "autograph": options.autograph,
            "checks": options.checks,
            "limits": options.limits.chosen,
            "keep_intermediate": dump_level,
            "target": "binary" if is_native else "mlir",
        }
        passes = None if pipelines is DEFAULT_BUILD.pipelines else _spelled(pipelines)
        return settings, (self.__wrapped__, options.seeds, passes, self._attributes())

    def _attributes(self) -> dict[str, Any]:
        """The attributes that the user may have set on it."""
        own = ("__name__", "__qualname__", "__doc__")
        return {k: v for k, v in vars(self).items() if k in own or not k.startswith("_")}

    def _restore(self, *held: Any, **settings: Any) -> None:
        function, seeds, pipelines, attributes = held
        # `jit` turns the stored settings back into options, with all its checks.
        like = jit(function, seed=seeds, pipelines=pipelines, **settings)
        Compiled.__init__(self, function, like._signature, like._options, like._build_options)
        vars(self).update(attributes)

    def _arrived(self) -> None:
        # With other pipelines or with dumps, a copy must do its own compiling.
        self._is_copy = self._build_options == DEFAULT_BUILD

    @property
    def user_function(self) -> Any:
        """The plain function, under the name by which `pennylane.draw` looks for it."""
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
        return dumps.as_mlir(self._latest_variant().stages[0].program)

    @property
    def mlir_opt(self) -> str:
        """The latest variant after the last pass before fusion, in MLIR's dialects."""
        first, *later = self._latest_variant().stages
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

    def _latest_variant(self) -> Variant:
        if self._latest is None:
            self._warn(self._compile(*self._annotated_call()))
        assert self._latest is not None
        return self._latest

    def _annotated_call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments of the types that the function's annotations give."""
        if not self._signature.needs_arguments:
            return (), {}
        found = examples.example_arguments(self.__wrapped__)
        args, kwargs = self._signature.split(found)
        arguments = self._signature.arguments(args, kwargs)
        examples.require_only_types((each.name for each in arguments if each.static), found)
        # Only a trace shows whether Python needs a value, as a comprehension over `range(n)` does.
        traced = trace_afresh(self.__wrapped__, arguments, kwargs, self._options)
        examples.require_only_types(traced.specialised, found)
        return args, kwargs

    def _executable(self) -> Executable:
        if (executable := self._latest_variant().executable) is None:
            raise CompileError(NOT_NATIVE)
        return executable


# PennyLane recognises a compiled function by this name, and then refuses to transform it.
# Otherwise its transforms would silently do nothing.
Compiled.__name__ = "QJIT"


@overload
def jit(function: Callable[P, R], /, **options: Any) -> Compiled[P, R]: ...
@overload
def jit(program: Program, /, **options: Any) -> Compiled[..., Any]: ...
@overload
def jit(**options: Any) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def jit(  # type: ignore[misc]
    function: Function | Program | None = None,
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
    chosen = DEFAULT_BUILD.pipelines if pipelines is None else resolved(pipelines)
    build_options = BuildOptions(chosen, dumps.LEVELS[keep_intermediate], target == "binary")
    bounds = Limits.of(limits)

    def decorate(given: Callable[P, R] | Program) -> Compiled[P, R]:
        function: Any = Inlining(given) if isinstance(given, Program) else given
        signature = Signature(function, static_argnums, static_argnames, abstracted_axes)
        if notify := plugin_hook(function, "on_jit"):
            notify(function)
        seeds = None if seed is None else np.random.default_rng(seed)
        options = Options(dynamic, autograph, checks, seeds=seeds, limits=bounds)
        return Compiled(function, signature, options, build_options)

    return decorate if function is None else decorate(function)
