"""`np.random.default_rng`. A compiled generator gives the same numbers as NumPy's."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, FLOAT64, INT64, UINT64, Action, Failure, Type, Var, named, product
from qiln.numpy import base
from qiln.numpy.base import new_array, new_shape, shape_of, value_of
from qiln.trace import core
from qiln.trace.calls import to_float
from qiln.trace.core import as_operand, as_size, current, implements, wrap
from qiln.trace.numbers import compare_sizes, require
from qiln.trace.outside import Outside
from qiln.trace.python import Handover, PythonCalls, SharedGenerator, Sync
from qiln.trace.values import Apply, BoundMethod, Call, Python, Shareable, Variable, born


class _SeededGenerators(dict[int, Any]):
    """The program's own random generators, by the `id` of what seeds them."""


class Generator(Shareable):
    """A generator whose state is `ops.GENERATOR_WORDS` traced integers."""

    @property
    def python_type(self) -> type:
        return np.random.Generator

    def __init__(self, words: tuple[Any, ...], seed: Any = None) -> None:
        self.words, self.seed = Variable("the random generator", words), seed
        born(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.random.Generator, name):
            raise AttributeError(f"'Generator' object has no attribute '{name}'")
        if callable(getattr(np.random.Generator, name)):
            return BoundMethod(self, name)
        return current()[Python].operate(f"the attribute {name}", getattr, [self, name])

    def share(self) -> None:
        """Make a real generator with this state, since Python is about to see it."""
        python, handover = current()[PythonCalls], Handover(copies=True)
        made = Apply(_from_words, *map(handover.recipe, (self.words.value, self.seed)))
        self.backing = python.make("making a generator", handover, made).operand
        python.sync.generators.append(SharedGenerator(self.backing, self.words))

    def _draw(self, method: str, size: Any, *parameters: Any, bounds: tuple[Any, ...] = ()) -> Any:
        trace, shapes = current(), [shape_of(value_of(value)) for value in parameters]
        shape = base.broadcast_shape(shapes) if size is None else new_shape(size)
        for each in shapes:
            base.require_broadcasts(each, shape)
        values = Type(INT64 if bounds else FLOAT64, (product(shape),) if shape else ())
        operands = [*(as_operand(word, UINT64) for word in self.words.value), *bounds]
        types = [*[Type(UINT64)] * ops.GENERATOR_WORDS, values]
        *words, drawn = trace.emit_several(ops.Draw(method), operands, types)
        self.words.assign(tuple(map(wrap, words)))
        if size is None and not shape:
            return wrap(drawn, weak=not bounds)
        return new_array(ops.reshape(trace, drawn, shape))

    def spawned(self) -> tuple[Any, ...]:
        """The words of another generator, which this one seeds."""
        low, high = (self.integers(2**63 - 1).astype(UINT64) for _ in range(2))
        return low, high, *self.words.value[2:]

    def random(self, size: Any = None, dtype: Any = FLOAT64) -> Any:
        _require_dtype(dtype, FLOAT64)
        return self._draw("random", size)

    def standard_normal(self, size: Any = None, dtype: Any = FLOAT64) -> Any:
        _require_dtype(dtype, FLOAT64)
        return self._draw("standard_normal", size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        low, span = _real(low), _real(high) - _real(low)
        too_wide = Failure(OverflowError, "high - low range exceeds valid bounds")
        _require_all(np.isfinite(span), too_wide)
        _require_all(span >= 0, Failure(ValueError, "high - low < 0"))
        return low + span * self._draw("random", size, span)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _real(loc) + _scale(scale) * self._draw("standard_normal", size, loc, scale)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return _scale(scale) * self._draw("standard_exponential", size, scale)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = INT64,
        endpoint: bool = False,
    ) -> Any:
        trace = current()
        _require_dtype(dtype, INT64)
        if any(shape_of(value_of(bound)) for bound in (low, high) if bound is not None):
            trace.refuse("Generator.integers cannot be compiled with arrays for bounds")
        least, most = (as_size(bound) for bound in ((0, low) if high is None else (low, high)))
        failure = Failure(ValueError, "low > high" if endpoint else "low >= high")
        require(compare_sizes("less_equal" if endpoint else "less", least, most), failure)
        bounds = ops.size(trace, least), ops.size(trace, most - (not endpoint))
        return self._draw("integers", size, bounds=bounds)


def native_methods() -> list[str]:
    return sorted(n for n in vars(Generator) if hasattr(np.random.Generator, n) and n[0] != "_")


def _require_dtype(dtype: Any, only: np.dtype[Any]) -> None:
    if np.dtype(dtype) != only:
        current().refuse(f"random numbers are native as {only} only. Draw those, and use astype")


def _require_all(condition: Any, failure: Failure) -> None:
    require(as_operand(np.all(condition), BOOL), failure)


def _real(value: Any) -> Any:
    value = value_of(value)
    return value.astype(FLOAT64) if shape_of(value) else to_float(value)


def _scale(value: Any) -> Any:
    _require_all(np.logical_not(_real(value) < 0), Failure(ValueError, "scale < 0"))
    return _real(value)


@named("seeded_generator")
def _seeded(seed: Any) -> tuple[Any, ...]:
    return ops.generator_words(np.random.default_rng(seed))


def _default_rng(seed: Any = None) -> Generator:
    if isinstance(seed, Generator):
        return seed
    if seed is not None and not core.holds_tracer(seed):
        if not all(isinstance(part, int | np.integer) for part in np.ravel(seed).tolist()):
            current().refuse("default_rng is native with no seed, or with integers for one")
        return Generator(_seeded(seed), seed)
    return _seeded_by(_drawing(None) if seed is None else Call(_seeded, [seed], {}), seed)


def _drawing(seeds: np.random.Generator | None) -> Call:
    """The call that draws a state from these seeds, or else from those of `jit`."""
    trace, own = current(), current().options.seeds
    wanted = seeds or own
    if isinstance(wanted, np.random.Generator) and wanted not in trace[Outside].seeds:
        trace[Outside].seeds.append(wanted)
    return Call(partial(_drawn, own if isinstance(own, core.Stream) else wanted), [], {})


def _seeded_by(call: Call, seed: Any = None) -> Generator:
    words = call.emit("seed", tuple, [(UINT64, 0)] * ops.GENERATOR_WORDS)
    return Generator(tuple(map(wrap, words)), seed)


@named("fresh_generator")
def _drawn(seeds: np.random.Generator | core.Stream | None) -> tuple[Any, ...]:
    """A random state of PCG64, whose increment must be odd."""
    words = np.frombuffer(os.urandom(32) if seeds is None else seeds.bytes(32), UINT64)
    return words[0], words[1], words[2] | np.uint64(1), words[3], np.uint64(0), np.uint64(0)


def program_generator(seeds: np.random.Generator | Generator | None = None) -> Generator:
    """A generator that is seeded once per call of the program, from `seeds` or from `jit`'s."""
    trace = current()
    if isinstance(seeds, Generator):
        return seeds
    if id(seeds) not in trace[_SeededGenerators]:
        with trace.at(trace.root):
            trace[_SeededGenerators][id(seeds)] = _seeded_by(_drawing(seeds)), seeds
    generator: Generator = trace[_SeededGenerators][id(seeds)][0]
    return generator


def _from_words(words: tuple[Any, ...], seed: Any) -> np.random.Generator:
    """A real generator in this state. The seed is kept because `spawn` depends on it."""
    generator = np.random.default_rng(list(map(int, words)) if seed is None else seed)
    ops.set_generator_words(generator, words)
    return generator


def _from_outside(source: core.Source) -> Generator | None:
    """The stand-in for a generator from outside the function, or None if it is not a PCG64.

    The program reads its state, and takes its lock, when it starts.
    """
    trace, outside = current(), current()[Outside]
    outside.step(Action.HAS_TYPE, source, np.random.Generator)
    bits = outside.fetch(Action.ATTRIBUTE, source, "bit_generator", source.name)
    outside.step(Action.HAS_TYPE, bits, type(bits.value))
    known = [each for each in trace[Sync].generators if each.source is not None]
    if trace.options.standalone:
        trace.forbid(f"a captured program cannot change {source.name}. Pass a seed")
    twin = next((each for each in known if each.source and each.source.value is bits.value), None)
    if type(bits.value) is not np.random.PCG64:
        return None
    # Two generators may share a bit generator, and so a state. The guards pin down which ones do.
    for each in known:
        assert each.source is not None
        outside.step(Action.SAME_AS if each is twin else Action.OTHER_THAN, bits, each.source.step)
    with trace.at(trace.root):
        words = [Var(Type(UINT64), "word") for _ in range(ops.GENERATOR_WORDS)]
        trace[core.Provenance].inputs.update(dict.fromkeys(words))
        generator = Generator(first := tuple(core.Scalar(word, weak=False) for word in words))
    generator.backing = outside.reference(source)
    if twin is None:
        trace[Sync].generators.append(
            SharedGenerator(generator.backing, generator.words, bits, first)
        )
    else:
        generator.words = twin.words
    return generator


@core.once_imported("numpy.random")
def _declare() -> None:
    implements(np.random.default_rng, always=True)(_default_rng)
    core.declare(np.random.Generator, admit=_from_outside)
