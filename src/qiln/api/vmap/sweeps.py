"""`vmap` on an executor: the batch is cut into parts, and each part is a task.

The cut depends on the size of the batch alone, and each part has its own stream of random numbers.
So the result does not depend on the number of workers, nor on which of them runs a part.
"""

from __future__ import annotations

import functools
import itertools
import operator
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from qiln.api.core import Function, setting, value_leaves, with_values
from qiln.api.jit import Compiled, Signature, Transformation, Transformed, pickled_as, trace_afresh
from qiln.api.pickling import Portable, Saved
from qiln.api.vmap import tasks
from qiln.api.vmap.batches import NO_AXIS, Axes, in_order, inconsistent, mapped_axes, vectorized
from qiln.ir import CompileError, forward_annotations, tree
from qiln.trace import Argument
from qiln.trace.calls import Interpreted
from qiln.trace.core import Stream, active, converted, current, stands_for_array

_MAX_PARTS = 256
_SEED_BYTES = 32


@pickled_as("part of a sweep", Axes)
def _part(function: Any, axes: Axes, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    count, *rest = args
    return vectorized(function, axes._replace(axis_size=count), rest, kwargs)


def _cuts(count: int) -> list[tuple[int, int]]:
    """Each part's bounds. Size 1 needs a variant of its own, so all parts have it or none has."""
    parts = max(count, 1) if count <= _MAX_PARTS else min(_MAX_PARTS, count // 2)
    return list(itertools.pairwise(count * k // parts for k in range(parts + 1)))


def _is_interactive(stream: Any) -> bool:
    """Whether the stream goes to a terminal or to a notebook's cell."""
    jupyter = sys.modules.get("ipykernel.iostream")
    if jupyter is not None and isinstance(stream, jupyter.OutStream):
        return True
    return stream is not None and stream.isatty()


@contextmanager
def _progress_bar(name: str, parts: Sequence[tasks.Part]) -> Iterator[tasks.Report]:
    """Gives a function to call with each finished part. No bar is made for a file or a pipe."""
    total = sum(part[0] for part in parts)
    if not total or not _is_interactive(sys.stderr):
        yield lambda part: None
        return
    from tqdm.auto import tqdm  # It is slow to import.

    # Without this, tqdm starts a thread that outlives the bar, just before a process pool forks.
    # The thread only redraws bars that skip updates, and with `miniters=1` this one skips none.
    unmonitored = type("tqdm", (tqdm,), {"monitor_interval": 0})
    with unmonitored(desc=name, total=total, miniters=1) as bar:
        yield lambda part: bar.update(part[0])


class _Job(Portable, kind="sweep"):
    """What all parts share. `given` is `(args, kwargs)`, with zeros for the values that are cut."""

    def __init__(self, function: Transformed, given: Any, *, is_cut: list[bool]) -> None:
        self.function, self.given, self.is_cut = function, given, is_cut

    def _saved(self) -> Saved:
        return {"is_cut": self.is_cut}, (self.function, self.given)

    def run(self, count: int, slices: list[Any], seeds: np.random.SeedSequence, modes: Any) -> Any:
        rest, pairs = iter(slices), zip(value_leaves(self.given), self.is_cut, strict=True)
        args, kwargs = with_values(self.given, (next(rest) if cut else v for v, cut in pairs))
        with setting(Stream.source, np.random.default_rng(seeds)), np.errstate(**modes):
            return self.function(count, *args, **kwargs)


class Sweep(Interpreted):
    """What `vmap` returns if it is given an executor."""

    __wrapped__: Function

    def __init__(self, function: Function, axes: Axes, executor: Any) -> None:
        rule = Transformation(_part, function, axes._replace(axis_size=None))
        if not callable(getattr(executor, "submit", None)):
            raise TypeError(
                "executor must be a concurrent.futures executor or a Dask client, "
                f"not {type(executor).__name__}"
            )
        functools.update_wrapper(self, function, updated=())
        self._axes, self._executor = axes, executor
        self._part = Transformed(rule, Stream())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active.get() is not None:
            current().refuse(
                "a vmap with an executor cannot be compiled or transformed. Make it the outermost, "
                "as in vmap(grad(f), executor=...)"
            )
        args, kwargs = given = tree.map_leaves(_as_numpy, (args, kwargs))
        found = list(mapped_axes(self._axes, args, kwargs))
        count = self._count(found)
        entropy = self._check_and_seed(count, args, kwargs)
        blanks = with_values(given, (v if axis is None else 0 for _, axis, v in found))
        job = _Job(self._part, blanks, is_cut=[axis is not None for _, axis, _ in found])
        modes: dict[str, Any] = dict(np.geterr())  # A worker does not inherit the error state.
        if not {"call", "log"}.isdisjoint(modes.values()):
            modes["call"] = np.geterrcall()

        def part(number: int, start: int, stop: int) -> tuple[Any, ...]:
            cut = ((v, axis % v.ndim) for _, axis, v in found if axis is not None)
            slices = [v[(*[slice(None)] * axis, slice(start, stop))] for v, axis in cut]
            return stop - start, slices, np.random.SeedSequence(entropy, spawn_key=(number,)), modes

        parts = [part(k, *cut) for k, cut in enumerate(_cuts(count))]
        name = getattr(self, "__name__", "vmap")

        async def awaited() -> Any:
            with _progress_bar(name, parts) as report:
                return self._joined(await tasks.await_results(self._executor, job, parts, report))

        if tasks.is_dask(self._executor) and self._executor.asynchronous:
            return awaited()
        if not count:
            return job.run(*parts[0])
        with _progress_bar(name, parts) as report:
            return self._joined(tasks.results(self._executor, job, parts, report))

    def _count(self, found: Sequence[tuple[str, int | None, Any]]) -> int:
        sizes = [(name, value.shape[axis]) for name, axis, value in found if axis is not None]
        if self._axes.axis_size is not None:
            sizes.insert(0, ("axis_size", operator.index(self._axes.axis_size)))
        if not sizes:
            raise ValueError(NO_AXIS)
        (first, count), *others = sizes
        if count < 0:
            raise ValueError(f"vmap has a negative axis_size, {count}")
        for name, size in others:
            if size != count:
                raise ValueError(inconsistent(first, name).format(count, size))
        return int(count)

    def _check_and_seed(self, count: int, args: Any, kwargs: Any) -> int:
        """Trace the call here, to refuse what workers cannot do. Gives the seed of this call."""
        part, function = self._part, self.__wrapped__
        arguments = [Argument("axis_size", count)]
        arguments += Signature(function).arguments(args, kwargs)
        traced = trace_afresh(part.__wrapped__, arguments, kwargs, part._options)
        if traced.changed:
            raise CompileError(
                f"this function changes {traced.changed[0]}, and on an executor it would change a "
                "copy. Return the new value. For random numbers, call np.random.default_rng inside"
            )
        # With no seeded generator in the function, each call gets fresh entropy.
        sources = [*traced.seeds, *_seeds_of(function)]
        drawn = b"".join(source.bytes(_SEED_BYTES) for source in sources)
        return int.from_bytes(drawn or os.urandom(_SEED_BYTES))

    def _joined(self, results: list[Any]) -> Any:
        """The parts' results, concatenated along `out_axes`."""
        axes = (axis for _, axis, _ in in_order(self._axes.out_axes, results[0], "out_axes"))
        pairs = zip(axes, zip(*map(value_leaves, results), strict=True), strict=True)
        joined = (each[0] if axis is None else np.concatenate(each, axis) for axis, each in pairs)
        return with_values(results[0], joined)


forward_annotations(Sweep)


def _seeds_of(function: Any) -> Iterator[np.random.Generator]:
    """The generators from `jit(seed=...)` on the function, or on one that it wraps."""
    while function is not None:
        seeds = function._options.seeds if isinstance(function, Compiled) else None
        if isinstance(seeds, np.random.Generator):
            yield seeds
        function = getattr(function, "__wrapped__", None)


def _as_numpy(value: Any) -> Any:
    return converted(value) if stands_for_array(type(value)) else value
