"""`jnp.vectorize`: it broadcasts the arguments' leading axes, and takes a `vmap` over each."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp

from qiln.api.core import with_items
from qiln.api.vmap import vmap
from qiln.interop.jax.boundaries import entering, leaving, named_like, wrapped
from qiln.interop.jax.core import JaxArray
from qiln.ir import Failure, Size
from qiln.numpy import base
from qiln.trace.calls import call
from qiln.trace.control import each_type
from qiln.trace.core import current

_Names = list[list[str]]
"""For each argument or result, the names of its core axes."""


def _parsed(signature: str) -> list[_Names]:
    sides = (re.findall(r"\((.*?)\)", side) for side in signature.split("->"))
    return [[re.findall(r"\w+", group) for group in side] for side in sides]


def _bind(sizes: dict[str, Size], arrays: Sequence[Any], names: _Names, is_input: bool) -> None:
    """Checks that the core axes of one name have one size. JAX reports any other misuse."""
    if len(arrays) != len(names) or not all(isinstance(array, JaxArray) for array in arrays):
        current().refuse("jnp.vectorize needs one array for each entry of its signature")
    for array, own in zip(arrays, names, strict=True):
        spare = len(array.extents) - len(own)
        if spare < 0 or (spare and not is_input):
            current().refuse("an array of jnp.vectorize does not have the axes of its signature")
        for name, size in zip(own, array.extents[spare:], strict=True):
            pair = size, sizes.setdefault(name, size)
            message = f"inconsistent size for core dimension {name!r}: {{0}} vs {{1}}"
            base.require_equal([pair], Failure(ValueError, message), pair)


def vectorized(pyfunc: Any, excluded: Collection[int | str], signature: str | None) -> Any:
    jnp.vectorize(abs, excluded=excluded, signature=signature)  # It checks `excluded`.

    def run(*args: Any, **kwargs: Any) -> Any:
        places = [k for k, x in enumerate(args) if k not in excluded and x is not None]
        if not kwargs.keys() <= set(excluded):
            current().refuse("jnp.vectorize takes only keyword arguments that it excludes")
        sides = [] if signature is None else _parsed(signature)
        inputs: _Names = sides[0] if sides else [[] for _ in places]

        def on_arrays(given: list[Any]) -> Any:
            arrays, sizes = [call(jnp.asarray, [x]) for x in given], dict[str, Size]()
            _bind(sizes, arrays, inputs, is_input=True)

            def on_cores(*cores: Any) -> Any:
                result = call(pyfunc, with_items(args, places, cores), kwargs)
                if sides:
                    results = result if isinstance(result, tuple) else (result,)
                    _bind(dict(sizes), entering(results), sides[1], is_input=False)
                return result

            return _mapped(named_like(pyfunc, on_cores), arrays, inputs)

        return each_type([args[k] for k in places], on_arrays)

    return run


def _mapped(function: Any, arrays: list[Any], names: _Names) -> Any:
    ranks = [len(array.extents) - len(own) for array, own in zip(arrays, names, strict=True)]
    if not any(ranks):
        return function(*arrays)
    pairs = list(zip(arrays, ranks, strict=True))
    shape = base.broadcast_shape([array.extents[:rank] for array, rank in pairs], ValueError)
    # An array with fewer axes is passed whole to the outer maps, and so is not repeated.
    stretched = [
        array.of(base.stretched(array, (*shape[len(shape) - rank :], *array.extents[rank:])).read())
        for array, rank in pairs
    ]
    function = wrapped(function)
    for depth in range(len(shape)):
        function = vmap(function, tuple(0 if depth < rank else None for rank in ranks))
    return leaving(function(*stretched))
