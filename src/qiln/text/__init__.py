"""Reads the text that `str(program)` gives."""

from qiln.text.lines import ParseError
from qiln.text.parser import MAX_CHARACTERS, parse

__all__ = ["ParseError", "parse"]
