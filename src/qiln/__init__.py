"""A just-in-time compiler for plain Python and NumPy, compiled once for every array size."""

import gc
from typing import TYPE_CHECKING, Any

# Importing makes many objects and no garbage.
_collects = gc.isenabled()
gc.disable()
try:
    from qiln import interop as interop
    from qiln import ir as _ir
    from qiln import numpy as numpy
    from qiln.api.control import (
        ShapeDtypeStruct,
        accelerate,
        cond,
        for_loop,
        nounroll,
        prange,
        pure_callback,
        switch,
        unroll,
        while_loop,
    )
    from qiln.api.jit import capture, default_pipelines, disable_jit, eval_shape, evaluate, jit
    from qiln.api.pickling import _unpickle as _unpickle  # Pickles name it.
    from qiln.ir import CompileError, PerformanceWarning, Program
finally:
    if _collects:
        if not gc.get_freeze_count():
            # This makes all objects old at once. Two collections would otherwise visit each.
            gc.freeze()
            gc.unfreeze()
        gc.enable()

if TYPE_CHECKING:  # At run time, `__getattr__` loads these.
    from qiln import debug, lax, passes
    from qiln.api.autodiff import (
        CustomVJPPrimal,
        SymbolicZero,
        checkpoint,
        checkpoint_name,
        checkpoint_policies,
        closure_convert,
        custom_gradient,
        custom_jvp,
        custom_vjp,
        custom_vjp_primal_tree_values,
        grad,
        hessian,
        jacfwd,
        jacrev,
        jvp,
        linear_transpose,
        linearize,
        value_and_grad,
        vjp,
    )
    from qiln.api.lax import new_ref
    from qiln.api.vmap import custom_vmap, vmap
    from qiln.inspection import Interpreter, draw, draw_mpl, export, specs
    from qiln.quantum import (
        Hamiltonian,
        Hermitian,
        Projector,
        QNode,
        adjoint,
        apply,
        counts,
        ctrl,
        density_matrix,
        device,
        dot,
        expval,
        measure,
        probs,
        prod,
        qnode,
        s_prod,
        sample,
        set_shots,
        state,
        var,
    )
    from qiln.quantum import summed as sum
    from qiln.text import ParseError, parse

    jacobian = jacrev
    remat = checkpoint

__version__ = "0.1.0"

qjit = jit

__all__ = [
    "CompileError",
    "CustomVJPPrimal",
    "Hamiltonian",
    "Hermitian",
    "Interpreter",
    "ParseError",
    "PerformanceWarning",
    "Program",
    "Projector",
    "QNode",
    "ShapeDtypeStruct",
    "SymbolicZero",
    "accelerate",
    "adjoint",
    "apply",
    "capture",
    "checkpoint",
    "checkpoint_name",
    "checkpoint_policies",
    "closure_convert",
    "cond",
    "counts",
    "ctrl",
    "custom_gradient",
    "custom_jvp",
    "custom_vjp",
    "custom_vjp_primal_tree_values",
    "custom_vmap",
    "debug",
    "default_pipelines",
    "density_matrix",
    "device",
    "disable_jit",
    "dot",
    "draw",
    "draw_mpl",
    "eval_shape",
    "evaluate",
    "export",
    "expval",
    "for_loop",
    "grad",
    "hessian",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jit",
    "jvp",
    "lax",
    "linear_transpose",
    "linearize",
    "measure",
    "new_ref",
    "nounroll",
    "parse",
    "passes",
    "prange",
    "probs",
    "prod",
    "pure_callback",
    "qjit",
    "qnode",
    "remat",
    "s_prod",
    "sample",
    "set_shots",
    "specs",
    "state",
    "sum",
    "switch",
    "unroll",
    "value_and_grad",
    "var",
    "vjp",
    "vmap",
    "while_loop",
]

if not TYPE_CHECKING:
    _NAMES = globals().pop("__all__")
    _ALIASES = {"jacobian": "jacrev", "remat": "checkpoint", "sum": "summed"}

    def _find(name: str) -> Any:
        if name in ("debug", "lax", "passes", "quantum"):
            return _ir.load(f"qiln.{name}")
        if name in _NAMES:
            own = _ALIASES.get(name, name)
            packages = map(vars, map(_ir.load, _ir.LAZY_PACKAGES))
            return next(package[own] for package in packages if own in package)
        # The gates and templates are rows of tables.
        if name == "__all__":
            return [*_NAMES, *sorted(_ir.load("qiln.quantum").OPERATIONS)]
        return _ir.load("qiln.quantum").OPERATIONS.get(name) if name[:1].isupper() else None

    def __getattr__(name: str) -> Any:
        if (found := _find(name)) is None:
            raise AttributeError(f"module 'qiln' has no attribute {name!r}")
        return globals().setdefault(name, found)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
