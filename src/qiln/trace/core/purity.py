"""What is known about other code: which calls may run while compiling, and what the others touch.

A function that is not described here is called at run time, and may do anything.
"""

from __future__ import annotations

import bisect
import builtins
import copy
import dataclasses
import datetime
import functools
import heapq
import itertools
import math
import operator
import re
import sys
import time
import types
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from qiln.ir import tree
from qiln.trace.core.libraries import is_standard_module, package_of
from qiln.trace.core.rules import Purity, declare, rule_for

PLACEHOLDER = getattr(functools, "Placeholder", object())
"""Since Python 3.14. Before that it is an object that no program has."""


def _all_of(module: Any) -> list[Any]:
    return [value for name, value in vars(module).items() if name[0] != "_" and callable(value)]


def _some_of(module: Any, names: str) -> list[Any]:
    """Older versions of Python lack a few of them."""
    return [getattr(module, name) for name in names.split() if hasattr(module, name)]


# A later line overrides an earlier one, so whole modules come first.
for _module in (bisect, heapq, itertools, math, operator):
    declare(*_all_of(_module), purity=Purity.COMPARES)
declare(operator.call, purity=None)
_BUILT_IN = """abs ascii bin bool bytes chr complex divmod float format frozenset hash hex int oct
    ord pow range repr round set sorted str"""
declare(*_some_of(builtins, _BUILT_IN), purity=Purity.COMPARES)
declare(Counter, re.compile, datetime.timedelta, purity=Purity.COMPARES)
_REARRANGING = """batched chain combinations combinations_with_replacement cycle islice pairwise
    permutations product starmap tee zip_longest"""
declare(*_some_of(itertools, _REARRANGING), functools.reduce, purity=Purity.ITERATES)
declare(enumerate, filter, iter, len, list, map, next, reversed, tuple, zip, purity=Purity.ITERATES)
declare(*tree.DICTS, deque, OrderedDict, defaultdict, purity=Purity.ITERATES)
declare(callable, isinstance, issubclass, slice, staticmethod, classmethod, purity=Purity.HOLDS)
declare(functools.partial, itertools.repeat, types.SimpleNamespace, purity=Purity.HOLDS)
declare(dataclasses.fields, dataclasses.is_dataclass, purity=Purity.HOLDS)
declare(copy.copy, copy.deepcopy, dataclasses.asdict, dataclasses.astuple, purity=Purity.COPIES)

declare(map, filter, functools.reduce, defaultdict, calls_first=True)
declare(*_some_of(itertools, "starmap takewhile dropwhile filterfalse"), calls_first=True)
declare(enumerate, filter, iter, list, map, set, sorted, tuple, zip, iterates=True)
declare(*(each for each in _all_of(itertools) if each is not itertools.repeat), iterates=True)
_ON_ITEMS = "getitem setitem delitem contains add iadd mul imul or_"
declare(*_some_of(operator, _ON_ITEMS), moves_items=True)

_REAL = "acos asin atan atan2 cos exp fabs fsum hypot log log10 log2 sin sqrt tan tanh"
declare(float, *_some_of(math, _REAL), result=float)
declare(time.time, time.perf_counter, time.monotonic, time.process_time, result=float)
declare(int, len, id, hash, ord, operator.index, time.perf_counter_ns, time.time_ns, result=int)
declare(bool, callable, hasattr, isinstance, issubclass, operator.contains, result=bool)
declare(operator.is_, math.isnan, math.isinf, math.isfinite, math.isclose, result=bool)
declare(complex, result=complex)

CONTAINERS: tuple[type, ...] = (list, *tree.DICTS, set, deque, OrderedDict, defaultdict, Counter)
VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_HOLDING = """append appendleft insert clear copy reverse keys values items popleft popitem rotate
    pop get setdefault _replace _asdict"""
_ITERATING = "extend extendleft update _make from_iterable"
_METHODS = dict.fromkeys(_HOLDING.split(), Purity.HOLDS)
_METHODS |= dict.fromkeys(_ITERATING.split(), Purity.ITERATES)
"""The methods of sequences and dicts that do not compare items. Keys are checked apart."""

_CONSTANTS = frozenset({
    object, type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes,
    range, re.Pattern, datetime.timedelta, datetime.date, np.finfo, np.iinfo, dataclasses.Field,
    types.GenericAlias, types.UnionType, type(np.s_), type(np.r_), type(np.c_), type(np.mgrid),
    type(np.ogrid), operator.attrgetter, operator.itemgetter, type(PLACEHOLDER),
})  # fmt: skip
_PURE_MODULES = ("cmath", "fractions", "statistics", "textwrap", "colorsys", "unicodedata")
_NUMERICAL = (
    "numpy.", "scipy.special.", "scipy.linalg.", "scipy.fft.", "scipy.constants.",
    "scipy.spatial.distance.", "scipy.signal.windows.",
)  # fmt: skip
_IMPURE_MODULES = (
    "numpy.random.", "numpy.testing.", "numpy.ctypeslib.", "numpy.matlib.", "numpy.lib.format.",
    "numpy.lib.npyio.", "numpy.ma.",
)  # fmt: skip
_SAVES = ("save", "savetxt", "savez", "savez_compressed", "tofile", "dump")
_IMPURE_NAMES = frozenset(
    """array2string array_repr array_str as_strided datetime64 errstate fromfile frombuffer
    fromregex genfromtxt get_printoptions getbufsize geterr geterrcall info isfortran load loadtxt
    may_share_memory memmap nditer printoptions resize set_printoptions setbufsize seterr seterrcall
    setflags set_workers set_backend set_global_backend shares_memory show_config show_runtime test
    clarkson_woodruff_transform""".split()  # noqa: SIM905
).union(_SAVES)
"""These use files or settings, or ask about memory, which compiled code lays out differently."""
_DENSITIES = ("pdf", "logpdf", "pmf", "logpmf", "cdf", "logcdf", "sf", "logsf", "ppf", "isf")


def is_constant(value: Any) -> bool:
    """Whether it is immutable and holds no other objects."""
    kind = type(value)
    if kind in _CONSTANTS or isinstance(value, np.dtype | np.number | np.bool_ | np.str_):
        return True
    return kind.__module__ == "fractions" and is_standard_module("fractions")


def is_scipy_distribution(value: Any) -> bool:
    """Whether it is a distribution of `scipy.stats` that is not frozen, and so has no state."""
    name = getattr(value, "name", None) if package_of(type(value).__module__) == "scipy" else None
    return isinstance(name, str) and getattr(sys.modules.get("scipy.stats"), name, None) is value


def is_numerical(function: Any) -> bool:
    """Whether it is a pure function of numbers and arrays, so that samples show what it gives."""
    if isinstance(function, np.ufunc):
        return not all("O" in loop for loop in function.types)  # `frompyfunc` wraps any function.
    name, module = getattr(function, "__name__", None), f"{getattr(function, '__module__', None)}."
    if isinstance(function, types.MethodType):
        return name in _DENSITIES and is_scipy_distribution(function.__self__)
    if name is None or name in _IMPURE_NAMES or isinstance(function, type | np.vectorize):
        return False
    if getattr(function, "__objclass__", None) is not None:  # A method, such as `ndarray.sum`.
        module = f"{function.__objclass__.__module__}."
    if module in ("math.", "math.integer.", "cmath."):
        return is_standard_module(package_of(module))
    return module.startswith(_NUMERICAL) and not module.startswith(_IMPURE_MODULES)


def purity_of(function: Any, owns: bool) -> Purity | None:
    """How far the function looks into its arguments, or None if it may have effects.

    The table of rules cannot list bound methods or whole libraries, so those are recognised here.
    `owns` says that it is a method of an object that the trace has made.
    """
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    kind = getattr(function, "__objclass__", None)
    if not owns and (declared := rule_for(function).purity):
        return declared
    # A method of a container. Those of a set or a counter all hash its members.
    if owns or isinstance(owner, tuple) or kind in (list, tuple, *tree.DICTS):
        holds_members = isinstance(owner, set | Counter)
        return Purity.COMPARES if holds_members else _METHODS.get(name, Purity.COMPARES)
    if isinstance(owner, type) and name in ("fromkeys", "from_iterable", "_make"):
        return Purity.ITERATES if is_standard_module(owner.__module__) or name == "_make" else None
    # A method of any other object is pure only if the object is immutable.
    if owner is not None and not isinstance(owner, types.ModuleType):
        is_plain = is_constant(owner) or isinstance(owner, frozenset | slice) or owner in (int, str)
        is_pure = (is_plain and name not in _IMPURE_NAMES) or is_numerical(function)
        return Purity.COMPARES if is_pure else None
    module = getattr(function, "__module__", None)
    if isinstance(function, type) and tree.is_named_tuple(function):
        return Purity.HOLDS
    if isinstance(function, type) and module == "numpy":
        return None if name in _IMPURE_NAMES else Purity.COMPARES
    is_standard = module in _PURE_MODULES and is_standard_module(module)
    if is_standard or kind in (str, int, float, set) or is_numerical(function):
        return Purity.COMPARES
    return None


def is_freezable(value: Any) -> bool:
    """Whether a trace can hold this result of a pure call, and give each run a fresh one."""
    if isinstance(value, np.ndarray):
        return type(value) is np.ndarray and value.dtype.kind in "biufc"
    held = (tuple, frozenset, slice, Iterator, functools.partial, types.SimpleNamespace, *VIEWS)
    return is_constant(value) or type(value) in CONTAINERS or isinstance(value, held)


def loaded_classes(module: str, *names: str) -> tuple[type[Any], ...]:
    """Those classes of a module, if it is loaded. This never imports it."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(each for each in found if isinstance(each, type))


def is_progress_bar(function: Any) -> bool:
    return isinstance(function, type) and issubclass(function, loaded_classes("tqdm", "tqdm"))


def bar_of_range(function: Any) -> Any:
    """For one of tqdm's `trange`s, the class of the bar that it makes."""
    # Each of tqdm's modules has its own `trange`, beside the class that it uses.
    is_trange = getattr(function, "__name__", None) == "trange"
    bar = getattr(function, "__globals__", {}).get("tqdm") if is_trange else None
    return bar if is_progress_bar(bar) else None


def is_isolated(function: Any) -> bool:
    """Whether it only reports or tells the time, so that no data flows to or from other calls."""
    module = getattr(function, "__module__", None)
    is_report = function is print or function is warnings.warn or is_progress_bar(function)
    return is_report or (module in ("logging", "time") and is_standard_module(module))


def is_holder(kind: type) -> bool:
    """Whether it is one of the standard containers, queues or iterators."""
    is_queue = kind.__module__ in ("queue", "_queue", "weakref", "_weakrefset")
    return is_queue or issubclass(kind, (*CONTAINERS, Iterator, types.MappingProxyType))


def is_reporter(kind: type) -> bool:
    """Whether its methods only report what they are given."""
    classes = loaded_classes("logging", "Logger", "LoggerAdapter") + loaded_classes("tqdm", "tqdm")
    return issubclass(kind, classes)


def only_reads(function: Any) -> bool:
    """Whether it neither keeps nor changes its arguments, so that copies of them will do."""
    # A copy would have another identity.
    if function is id or function is operator.is_:
        return False
    if rule_for(function).result or any(function is f for f in (str, repr, format, ascii)):
        return True
    if isinstance(getattr(function, "__self__", None), str):
        return True
    if getattr(function, "__module__", None) == "numpy":
        return getattr(function, "__name__", "") in _SAVES
    return is_isolated(function) and not is_progress_bar(function)  # A bar keeps its iterable.
