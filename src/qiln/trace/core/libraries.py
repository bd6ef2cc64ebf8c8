"""Decides which code is traced, and when a module may be imported during a trace.

Any function with source is traced, wherever it is installed, unless it is part of the standard
library or of a package that is listed here. That affects speed and never a result, since code that
is not traced is called in Python at run time.
"""

from __future__ import annotations

import os
import sys
import types
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeGuard

from qiln.trace.core.context import current

_OWN = str(Path(__file__).parents[2]) + os.sep
_STANDARD = Path(os.__file__).parent
_IMMUTABLE_TYPE = 1 << 8
_LAZY = getattr(types, "LazyImportType", None)  # Since Python 3.15.
_UNTRACED = frozenset(
    """IPython PIL _pytest astropy autograd autoray catalyst cirq cloudpickle cupy cvxpy dask
    distributed flax h5py jax jaxlib joblib llvmlite loguru matplotlib ml_dtypes mpi4py mpmath
    netCDF4 networkx numba numexpr numpy optax pandas pennylane pennylane_lightning pint plotly
    polars pyarrow pydantic pytest qiskit qutip requests rich scipy seaborn skimage sklearn
    statsmodels stim sympy tensorflow torch tqdm uncertainties wandb xarray yaml zarr""".split()  # noqa: SIM905
)
"""Large libraries. Tracing their Python would give little native code."""


class TracedPackage:
    """The package of the function that is being compiled. It is traced even if it is listed."""

    name: str | None = None


def is_own_file(file: str) -> bool:
    return file.startswith(_OWN)


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


@cache
def _is_standard_file(file: str) -> bool:
    """Whether the file belongs to the standard library, and not to a package installed below it."""
    path = Path(file)
    if not path.is_relative_to(_STANDARD):
        return file.startswith("<frozen")
    top = path.relative_to(_STANDARD).parts[0].removesuffix(".py")
    return top in sys.stdlib_module_names or top == "lib-dynload"


def is_standard_module(name: object) -> bool:
    module = sys.modules.get(str(name))
    file = getattr(module, "__file__", None)
    if file is None:
        return module is not None and package_of(name) in sys.stdlib_module_names
    return _is_standard_file(file)


def _is_traced(module: str, file: str) -> bool:
    if is_own_file(file):
        names = getattr(sys.modules.get(module), "__dict__", ())
        return module.startswith("qiln.numpy.library.") or "__traced__" in names
    package = package_of(module)
    return package == current()[TracedPackage].name or not (
        package in _UNTRACED or _is_standard_file(file)
    )


def is_user_function(value: Any) -> TypeGuard[FunctionType]:
    """Whether it is traced. So are `qiln.numpy.library` and qiln's modules with `__traced__`."""
    return isinstance(value, FunctionType) and _is_traced(
        str(value.__globals__.get("__name__")), value.__code__.co_filename
    )


def is_user_module(names: dict[str, Any]) -> bool:
    """Whether these are the globals of one of the user's modules, or of no module at all."""
    module, file = str(names.get("__name__")), str(names.get("__file__") or "")
    return not is_own_file(file) and not is_standard_module(module) and _is_traced(module, file)


def is_user_class(kind: type) -> bool:
    if kind.__flags__ & _IMMUTABLE_TYPE:
        return False
    module = sys.modules.get(name := str(kind.__module__))
    if is_standard_module(name):
        # `type` and `make_dataclass` may name a module that does not hold the class.
        return name in ("abc", "types") and kind.__name__ not in vars(module)
    return _is_traced(name, getattr(module, "__file__", None) or "")


def is_own(value: Any) -> bool:
    """Whether it is one of qiln's functions, classes or objects."""
    if isinstance(value, FunctionType):
        return is_own_file(value.__code__.co_filename)
    return package_of((value if isinstance(value, type) else type(value)).__module__) == "qiln"


def may_import_now() -> bool:
    """Whether the code being traced is sure to run, or else cannot be left to Python."""
    trace = current()
    return trace.scope is trace.root or trace.needs_native


def is_lazy(value: Any) -> bool:
    """Whether it stands in a module's globals for an import that has not happened."""
    return type(value) is _LAZY


def is_loaded(lazy: Any) -> bool:
    """Whether resolving it would run no code. Only its `repr` tells what it imports."""
    target = repr(lazy).partition("'")[2].rpartition("'")[0]
    module, _, name = target.rpartition(".")
    member = getattr(sys.modules.get(module), "__dict__", {}).get(name, lazy)
    return target in sys.modules or not is_lazy(member)


def resolve(names: dict[str, Any], name: str) -> Any:
    """Import it, and put the result in its place, as Python does when it reads the global."""
    value = names[name] = names[name].resolve()
    return value
