"""Parses the text that `str(program)` gives. The text may come from anyone, so it runs no code."""

from qiln.text.lines import ParseError
from qiln.text.parser import MAX_CHARACTERS, parse

__all__ = ["ParseError", "parse"]
