"""Passes on array expressions."""

from qiln.optimize.array.fuse import fuse
from qiln.optimize.array.masked_stores import narrow_masked_stores
from qiln.optimize.array.masks import select_under_masks
from qiln.optimize.array.powers import expand_powers
from qiln.optimize.array.scalarize import scalarize
from qiln.optimize.array.shifts import join_shifted_sums
