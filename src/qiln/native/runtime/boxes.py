"""References to Python objects, which compiled code passes on and drops without the GIL.

A box holds one of Python's references, and counts the program's own. A box whose count reaches 0
joins the context's `dead`, which give up their objects the next time that the GIL is held. They are
then `vacant`, for later objects. `boxes` lists them all, so that an error can empty them too.

A box that holds nothing stands for None, and the context itself is such a box. A parameter's box
lies in its record, and never dies.
"""

from __future__ import annotations

from qiln.native.abi import BOX_WORDS, Word, address, atomic_add, c, state
from qiln.native.runtime.blocks import discard, obtain

IMMORTAL = 1 << 62
"""A count that never reaches 0."""


def new_box(context: Word, value: Word) -> Word:
    """A box with a new reference to the object, or 0."""
    box = context.vacant
    if box:
        context.vacant = box.behind
    else:
        box = obtain(8 * BOX_WORDS)
        if not box:
            return 0
        box.older, context.boxes = context.boxes, box
    c.Py_IncRef(value)
    box.references, box.held = 1, value
    return box


def object_in(box: Word) -> Word:
    return box.held if box.held else c._Py_NoneStruct


def release_box(context: Word, box: Word) -> None:
    box.references -= 1
    if box.references == 0:
        box.behind, context.dead = context.dead, box


def empty_dead_boxes(context: Word) -> None:
    """Needs the GIL. The list is reversed first, so that finalizers run in the order of death."""
    first: Word = 0
    while context.dead:
        box = context.dead
        context.dead, box.behind, first = box.behind, first, box
    while first:
        box, first = first, first.behind
        value, box.held = box.held, 0
        box.behind, context.vacant = context.vacant, box
        c.Py_DecRef(value)


def close_boxes(context: Word, succeeded: Word) -> None:
    """Needs the GIL. An exception that is set stays so, whatever the finalizers do."""
    kind, error, traceback = 0, 0, 0
    c.PyErr_Fetch(address(kind), address(error), address(traceback))
    empty_dead_boxes(context)
    while context.boxes:
        box = context.boxes
        context.boxes = box.older
        if box.held and succeeded:
            atomic_add(address(state.leaked), 1)
        c.Py_DecRef(box.held)
        discard(box)
    c.PyErr_Restore(kind, error, traceback)
