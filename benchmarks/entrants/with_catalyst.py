import catalyst
from entrants import functional, with_jax

place = with_jax.place
jit = catalyst.qjit


def _fori_loop(start, stop, body, initial):
    return catalyst.for_loop(start, stop, 1)(body)(initial)


def _while_loop(condition, body, initial):
    return catalyst.while_loop(condition)(body)(initial)


def _cond(predicate, if_true, if_false):
    return catalyst.cond(predicate)(if_true).otherwise(if_false)()


def prepare(name, **options):
    return catalyst.qjit(functional.workloads(_fori_loop, _while_loop, _cond)[name], **options)


def prepare_for_every_size(name):
    return prepare(name, abstracted_axes={0: "n"})
