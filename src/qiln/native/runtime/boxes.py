"""References to Python objects, which compiled code passes on and drops without the GIL.

A box holds one of Python's references, and counts the program's own. A box whose count reaches 0
joins the context's `dead`, which give up their objects the next time that the GIL is held. They are
then `vacant`, for later objects. `boxes` lists them all, so that an error can empty them too.

A box that holds nothing stands for None, and the context itself is such a box. A parameter's box
lies in its record, and never dies.
"""

from __future__ import annotations

from qiln.native.abi import Word, state
from qiln.native.language import NULL, address, atomic_add, c
from qiln.native.runtime.blocks import raw_free, raw_malloc
from qiln.native.runtime.contexts import Box, Context


def new_box(context: Context, value: Word) -> Box:
    """A box with a new reference to the object, or NULL."""
    box = context.vacant
    if box:
        context.vacant = box.next
    else:
        box = raw_malloc(Box.SIZE)
        if not box:
            return NULL
        box.older, context.boxes = context.boxes, box
    c.Py_IncRef(value)
    box.references, box.held = 1, value
    return box


def object_in(box: Box) -> Word:
    return box.held if box.held else c._Py_NoneStruct


def release_box(context: Context, box: Box) -> None:
    box.references -= 1
    if box.references == 0:
        box.next, context.dead = context.dead, box


def empty_dead_boxes(context: Context) -> None:
    """Needs the GIL. The list is reversed first, so that finalizers run in the order of death."""
    first: Box = NULL
    while context.dead:
        box = context.dead
        context.dead, box.next, first = box.next, first, box
    while first:
        box, first = first, first.next
        # A finalizer may run any code, so the box is put away before the object is dropped.
        value, box.held = box.held, 0
        box.next, context.vacant = context.vacant, box
        c.Py_DecRef(value)


def close_boxes(context: Context, succeeded: Word) -> None:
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
        raw_free(box)
    c.PyErr_Restore(kind, error, traceback)
