"""Compiled functions as pickles."""

from qiln.api.pickling.pickles import Portable, Saved, _unpickle, is_importable, makes, record
