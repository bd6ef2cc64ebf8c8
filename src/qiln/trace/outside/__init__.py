"""What a function gets from outside: its arguments, globals and attributes."""

from qiln.trace.outside.members import Change, Outside, Preloads, Slot, stored_attribute
from qiln.trace.outside.packing import Pack, packed_attribute
from qiln.trace.outside.self_overlap import refuse_self_overlap
