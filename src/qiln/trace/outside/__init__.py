"""What a function reads and writes outside itself: its arguments, globals and attributes.

Each read adds *steps*, which fetch the object again and test it as each later call starts. Each
write is kept aside as a `Change`, for the program to apply. All of it is one object,
`trace[Outside]`, whose class is built up in `array_inputs.py`, `inputs.py` and `members.py`.
"""

from qiln.trace.outside.array_inputs import refuse_self_overlap
from qiln.trace.outside.members import Change, Outside, Preloads, Slot, stored_attribute
from qiln.trace.outside.packing import Pack, packed_attribute
