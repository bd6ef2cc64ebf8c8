"""Passes on loops."""

from qiln.optimize.loops.flags import settle_flags
