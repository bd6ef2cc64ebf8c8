"""A program's text in colour, for notebooks."""

from __future__ import annotations

import html
import re

from qiln.ir.values import DTYPE_NAMES

_PARTS = {
    r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""": "color:#b35c00",
    r"%\w+(?:\.\d+)?|\$\d+": "color:#2b7bba",
    r"@\d+(?::\d+)?": "color:#888",
    rf"\b(?:{'|'.join(DTYPE_NAMES.values())}|object)\b": "color:#2e8b57",
    r"(?<== )[a-z]\w*|^ *[a-z]\w*": "font-weight:bold",
}
_PATTERN = re.compile("|".join(f"({part})" for part in (*_PARTS, "[<>&]")), re.MULTILINE)


def highlighted(text: str) -> str:
    styles = [*_PARTS.values(), ""]

    def marked(found: re.Match[str]) -> str:
        style, escaped = styles[(found.lastindex or 0) - 1], html.escape(found[0])
        return f'<span style="{style}">{escaped}</span>' if style else escaped

    return f"<pre>{_PATTERN.sub(marked, text)}</pre>"
