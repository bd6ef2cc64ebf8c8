"""Compiled functions as pickles."""

from qiln.api.pickling.pickles import Saved, _unpickle, is_importable, makes, record
from qiln.api.pickling.portable import Portable
