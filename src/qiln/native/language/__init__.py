"""The compiler of the runtime library's language. It is loaded only when the cache is cold."""

from qiln.native.language import compiler
