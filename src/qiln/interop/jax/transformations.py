"""`jax.grad`, `jax.vmap`, `jax.jit` and the like. Each is qiln's own, on JAX's arrays.

One that JAX has applied outside the compiled function, as a decorator does, is taken apart and
applied again.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from qiln.api import autodiff, control
from qiln.api.core import born_if_traced, is_value, packed, unpacked
from qiln.api.jit import eval_shape
from qiln.api.vmap import vmap
from qiln.interop.jax import custom_rules
from qiln.interop.jax.boundaries import call_staged, entering, leaving, named_like, rebuilt, wrapped
from qiln.interop.jax.core import internals
from qiln.interop.jax.vectorizing import vectorized
from qiln.ir import Action, CompileError, signature_of, tree
from qiln.trace.calls import Direct, Interpreted, adopt, call
from qiln.trace.core import Source, current
from qiln.trace.outside import Outside
from qiln.trace.values import Python, holds_opaque

Function = Callable[..., Any]


@contextmanager
def or_else_in_jax() -> Iterator[None]:
    """If qiln cannot do the work of a transformation of JAX's, Python can have JAX do it."""
    try:
        yield
    except CompileError as error:
        inner, error.fallback_sites = error.fallback_sites or (), None
        current().fallback.attach(error, *inner)
        raise


class Transformed(Interpreted):
    """A function that one of JAX's transformations has made in the trace."""

    is_users = True

    def __init__(self, function: Any, run: Function, is_inlined: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"Expected a callable value, got {type(function).__name__}")
        functools.update_wrapper(born_if_traced(self), function, updated=())
        self._run, self._is_inlined = run, is_inlined

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace = current()
        if holds_opaque((args, *kwargs.values())) and not trace.needs_native:
            return trace[Python].call(self, args, kwargs)
        if self._is_inlined:
            return self._run(*args, **kwargs)
        with or_else_in_jax():
            return call(Direct(self._run), args, kwargs)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return () if value is None else (value,) if isinstance(value, int | str) else tuple(value)


def jit(
    fun: Any = None, *, static_argnums: Any = None, static_argnames: Any = None, **_: Any
) -> Any:
    """The function is inlined. All that is left of `jax.jit` is that it converts values."""
    options = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    if fun is None:
        return Direct(functools.partial(jit, **options))

    def run(*args: Any, **kwargs: Any) -> Any:
        numbers, names = _static(
            fun, _as_tuple(static_argnums), _as_tuple(static_argnames), len(args)
        )
        given = [x if k in numbers else _converted(x) for k, x in enumerate(args)]
        named = {name: x for name, x in kwargs.items() if name in names}
        named |= _converted({name: x for name, x in kwargs.items() if name not in names})
        return _converted(call_staged(fun, given, named))

    return Transformed(fun, run, is_inlined=True)


def _converted(value: Any) -> Any:
    return leaving(packed(value))


def _static(
    function: Any, numbers: Iterable[int], names: Iterable[str], count: int
) -> tuple[set[int], set[str]]:
    """An argument that is static by its position is static by its name too."""
    order = list(signature_of(function).parameters) if numbers or names else []
    places = {k + count * (k < 0) for k in numbers} | {order.index(n) for n in names if n in order}
    return places, {*names, *(order[k] for k in places if k < len(order))}


def _derivative(transform: Function) -> Function:
    """As in JAX, the function gets the very arguments that are not differentiated."""

    def make(fun: Any, argnums: Any = 0, *options: Any, **named: Any) -> Any:
        named.pop("reduce_axes", None)
        transform(fun, argnums, *options, **named)  # It checks the options.

        def run(*args: Any, **kwargs: Any) -> Any:
            varied = {k + len(args) * (k < 0) for k in _as_tuple(argnums)}

            def of_varied(*given: Any) -> Any:
                own = [leaving(given[k]) if k in varied else x for k, x in enumerate(args)]
                return entering(call(fun, own, kwargs))

            ours = transform(named_like(fun, of_varied), argnums, *options, **named)
            return leaving(
                ours(*(entering(x) if k in varied else None for k, x in enumerate(args)))
            )

        return Transformed(fun, run)

    return make


def _vmap(
    fun: Any, in_axes: Any = 0, out_axes: Any = 0, axis_name: Any = None, axis_size: Any = None
) -> Any:
    options = {"axis_name": axis_name, "axis_size": axis_size}

    def each(*args: Any, **kwargs: Any) -> Any:
        """As `wrapped`, but the leaves of an argument that is passed whole are not converted."""
        return entering(call_staged(fun, *unpacked(rebuilt((args, kwargs)))))

    ours = vmap(named_like(fun, each), *packed((in_axes, out_axes)), **options)

    def run(*args: Any, **kwargs: Any) -> Any:
        axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
        whole = {k for k, axis in enumerate(axes) if axis is None}
        given = [x if k in whole else entering(x) for k, x in enumerate(args)]
        return leaving(ours(*given, **entering(kwargs)))

    return Transformed(fun, run)


def _checkpoint(fun: Any = None, *, static_argnums: Any = (), **options: Any) -> Any:
    if fun is None:
        return Direct(functools.partial(_checkpoint, static_argnums=static_argnums, **options))
    return jit(autodiff.checkpoint(fun, **options), static_argnums=static_argnums)


def _vectorize(pyfunc: Any, *, excluded: Any = frozenset(), signature: Any = None) -> Any:
    return Transformed(pyfunc, vectorized(pyfunc, excluded, signature))


def _jvp(fun: Any, primals: Any, tangents: Any, has_aux: bool = False) -> Any:
    return leaving(autodiff.jvp(wrapped(fun), entering(primals), entering(tangents), has_aux))


def _on_jax_arrays(linear: Any) -> Any:
    return Transformed(linear, lambda *args: leaving(linear(*entering(args))))


def _linearizing(transform: Function) -> Function:
    def run(fun: Any, *primals: Any, has_aux: bool = False) -> Any:
        output, linear, *aux = transform(wrapped(fun), *entering(primals), has_aux=has_aux)
        return leaving(output), _on_jax_arrays(linear), *leaving(aux)

    return run


def _linear_transpose(fun: Any, *primals: Any) -> Any:
    return _on_jax_arrays(autodiff.linear_transpose(wrapped(fun), *entering(primals)))


def _pure_callback(callback: Any, types: Any, *args: Any, **kwargs: Any) -> Any:
    def described(leaf: Any) -> Any:
        is_jaxs = isinstance(leaf, jax.ShapeDtypeStruct)
        return control.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_jaxs else leaf

    given = tree.map_leaves(described, rebuilt(types)), *_converted(args)
    return _converted(control.pure_callback(callback, *given, **rebuilt(kwargs)))


def _device_get(x: Any) -> Any:
    x = rebuilt(x)
    return adopt(tree.map_leaves(lambda v: call(np.asarray, [v], {}) if is_value(v) else v, x))


def _custom_gradient(fun: Any) -> Any:
    return jit(autodiff.custom_gradient(custom_rules.on_own_trees(fun)))


_POLICY_MAKERS = [
    getattr(jax.checkpoint_policies, f"save_{name}")
    for name in ("only_these_names", "any_names_but_these", "from_both_policies")
]
_BY_NAME: dict[str, Function] = {
    **{
        name: _derivative(getattr(autodiff, name))
        for name in ("grad", "value_and_grad", "jacfwd", "jacrev", "hessian")
    },
    "jit": jit,
    "vmap": _vmap,
    "checkpoint": _checkpoint,
    "jvp": _jvp,
    "vjp": _linearizing(autodiff.vjp),
    "linearize": _linearizing(autodiff.linearize),
    "linear_transpose": _linear_transpose,
    "custom_jvp": custom_rules.custom_jvp,
    "custom_vjp": custom_rules.custom_vjp,
    "custom_gradient": _custom_gradient,
    "closure_convert": lambda fun, *args: autodiff.closure_convert(jit(fun), *args),
    "eval_shape": lambda fun, *args, **kwargs: eval_shape(wrapped(fun), *args, **kwargs),
    "pure_callback": _pure_callback,
    "ShapeDtypeStruct": control.ShapeDtypeStruct,
    "block_until_ready": lambda x: x,
    "device_put": lambda x, device=None: _converted(x),
    "device_get": _device_get,
}
FUNCTIONS: dict[Any, Function] = {
    **{getattr(jax, name): function for name, function in _BY_NAME.items()},
    jax.jacobian: _BY_NAME["jacrev"],
    jax.remat: _checkpoint,
    jax.numpy.vectorize: _vectorize,
    jax.custom_batching.custom_vmap: custom_rules.custom_vmap,
    jax.custom_derivatives.custom_vjp_primal_tree_values: custom_rules.primal_values,
    checkpoint_name: lambda x, name: autodiff.checkpoint_name(_converted(x), name),
    # These only make a policy, which qiln asks while compiling.
    **{policy: policy for policy in _POLICY_MAKERS},
    jax.debug.print: lambda fmt, *args, **kwargs: control.debug_print(
        fmt, *_converted(args), **_converted(kwargs)
    ),
    jax.debug.callback: lambda f, *args, **kwargs: control.callback(
        f, *_converted(args), **_converted(kwargs)
    ),
}


def _admitted(value: Any, name: str) -> Any:
    """What a function of JAX's holds for good."""
    outside = current()[Outside]
    return outside.admit(Source(value, outside.step(Action.CONSTANT, None, value), name))


def _custom(function: Any) -> Any:
    """qiln's version of a function from outside that has a custom rule."""

    def read(name: str) -> Any:
        return current()[Outside].attribute(function, name).get()

    if isinstance(function, jax.custom_batching.custom_vmap):
        batched = custom_rules.custom_vmap(read("fun"))
        if (rule := read("vmap_rule")) is not None:
            batched.def_vmap(rule)
        return batched
    if (found := internals.transformation_of(function.fun)) and found[0] == "custom_gradient":
        return _custom_gradient(_admitted(found[1]["fun"], "the function"))
    is_forward = isinstance(function, jax.custom_jvp)
    kind = custom_rules.custom_jvp if is_forward else custom_rules.custom_vjp
    ours: Any = kind(read("fun"), function.nondiff_argnums)
    options = {"symbolic_zeros": read("symbolic_zeros")}
    if not is_forward:
        if read("fwd") is not None:
            ours.defvjp(read("fwd"), read("bwd"), **options)
    elif (found := internals.transformation_of(rule := read("jvp"))) and found[0] == "defjvps":
        ours.defjvps(*_admitted(found[1]["jvps"], "the rules"))
    elif rule is not None:
        ours.defjvp(rule, **options)
    return (
        jit(ours, static_argnums=function.nondiff_argnums) if current().derivatives.order else ours
    )


def applied_again(function: Any) -> Any:
    """qiln's version of a function that JAX has transformed, or None if it is no such function."""
    if isinstance(function, jax.custom_jvp | jax.custom_vjp | jax.custom_batching.custom_vmap):
        return _custom(function)
    name, held = internals.transformation_of(function) or ("", {})
    if name == "vectorize":
        inner = _admitted(held["pyfunc"], getattr(function, "__name__", name))
        return _vectorize(inner, excluded=held["excluded"], signature=held["signature"])
    if name not in _BY_NAME:
        return None
    known = inspect.signature(getattr(jax, name)).parameters.keys() - {
        "fun",
        "spmd_axis_name",
        "sum_match",
    }
    options = {key: value for key, value in held.items() if key in known}
    return _BY_NAME[name](_admitted(held["fun"], getattr(function, "__name__", name)), **options)
