"""The `template` decorator, and the functions through which a template reaches its circuit."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from qiln.quantum.devices import this_run
from qiln.quantum.known_arrays import array, traced
from qiln.quantum.observables import as_operator, binary
from qiln.quantum.operations import Applied, PublicGate, angle, emit
from qiln.trace.calls import aware, call

TEMPLATES: dict[str, Any] = {}


class _Template(PublicGate):
    def __init__(self, function: Callable[..., None]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function

    def __call__(self, *args: Any, id: str | None = None, **kwargs: Any) -> Applied:
        return Applied(self.__name__, lambda: call(self._function, args, kwargs))


def template(function: Callable[..., None]) -> _Template:
    TEMPLATES[function.__name__] = made = _Template(function)
    return made


@aware
def positions(wires: Any) -> Any:
    return traced(this_run("a template").vector(wires))


@aware
def unbatched(parameter: Any, axes: int) -> Any:
    return traced(this_run("a template").unbatched(array(parameter), axes))


@aware
def bits_of(state: Any, count: Any, what: str) -> Any:
    return traced(binary(state, count, what))


@aware
def terms_of(hamiltonian: Any) -> Any:
    run = this_run("a template")
    return traced(as_operator(hamiltonian, "ApproxTimeEvolution").paulis().on(run))


@aware
def rotate_by_word(theta: Any, flips: Any, signs: Any) -> None:
    emit(this_run("a template"), "PauliRot", [angle(theta, "PauliRot")], [flips, signs])
