"""Libraries whose objects are only data, such as graphs, sparse matrices and splines.

Such an object is called *passive*. Python normally handles it at run time like any other. A
derivative or a circuit must see through the code, though. So there a call on constants runs while
compiling, and an outside object is guarded by a snapshot of all its contents.
"""

from __future__ import annotations

import pickle
from types import FunctionType, MethodType
from typing import Any

from qiln.ir import signature_of
from qiln.trace.core import Steps, current, is_scipy_distribution, is_user_class, is_user_function
from qiln.trace.values.journal import Objects, birth_of

_MODULES = ["networkx.", "numpy.polynomial.", "scipy.interpolate.", "scipy.signal."]
_MODULES += ["scipy.sparse.", "scipy.spatial.", "scipy.stats._distn_infrastructure."]
_IMPURE = ("rand", "rvs", "read", "write", "load", "save", "draw", "plot", "layout", "eigs", "svds")
"""Parts of the names of functions that are random, or that read or write files or screens."""
_CHANGES = ("add_", "remove_", "set", "clear", "update", "resize", "sort", "sum_dup", "elim", "ext")
"""How the names of methods start that change their object."""


def _is_listed(kind: Any) -> bool:
    name = f"{getattr(kind, '__module__', None)}."
    return name.startswith(tuple(_MODULES)) or (name, kind.__name__) == ("numpy.", "poly1d")


def is_graph(value: Any) -> bool:
    is_networkx = any(base.__module__.startswith("networkx.") for base in type(value).__mro__)
    return is_networkx and hasattr(value, "edges")


def snapshot(value: Any) -> Any:
    """The object's contents for a guard to compare, without what it only caches."""
    if is_graph(value):
        return repr((value.graph, list(value.nodes(data=True)), list(value.edges(data=True))))
    if hasattr(value, "tocoo"):
        entries = value.tocoo()
        return value.format, value.shape, pickle.dumps((entries.data, entries.coords))
    if hasattr(value, "dist") and hasattr(value, "kwds"):  # A frozen distribution of SciPy's.
        return pickle.dumps((value.dist.name, value.args, value.kwds))
    return pickle.dumps(value)


def is_passive(value: Any) -> bool:
    """Whether the trace may use the object now. If so, and it is from outside, this guards it."""
    trace, kind = current(), type(value)
    if not trace.needs_native or not _is_listed(kind) or is_user_class(kind) or kind is type:
        return False
    outside = trace[Steps]
    if outside.holds(value) and all(each.value is not value for each in outside.converted):
        outside.converted.append(source := outside.sources[id(value)])
        outside.guard(source, snapshot)
    return True


def _takes_seed(function: Any) -> bool:
    try:
        return not {"seed", "rng", "random_state"}.isdisjoint(signature_of(function).parameters)
    except ValueError:
        return True


def is_passive_call(function: Any) -> bool:
    """Whether it is a pure function of such a library, or a method that the trace may call now."""
    trace, name = current(), getattr(function, "__name__", "")
    if not trace.needs_native or is_user_function(function) or any(w in name for w in _IMPURE):
        return False
    if is_scipy_distribution(function) and trace[Steps].holds(function):
        trace[Steps].pin(function)
        return True
    if isinstance(function, MethodType):
        owner = function.__self__
        may_change = birth_of(owner) is trace.scope and id(owner) not in trace[Objects].frozen
        return is_passive(owner) and (may_change or not name.startswith(_CHANGES))
    if isinstance(function, FunctionType | type) or hasattr(function, "__wrapped__"):
        return _is_listed(function) and not name.startswith(_CHANGES) and not _takes_seed(function)
    return is_passive(function)
