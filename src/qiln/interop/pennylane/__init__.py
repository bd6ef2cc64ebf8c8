"""Compiles programs that are written with PennyLane itself.

Importing this imports nothing else. The rest is loaded when a trace meets an object of PennyLane's.
"""

from qiln.trace.values import PLUGINS, PluginSpec

__all__: list[str] = []

# `pennylane.math` is made of autoray's functions, and `pennylane.numpy` of Autograd's.
PLUGINS.append(PluginSpec(("pennylane", "autoray", "autograd"), "qiln.interop.pennylane.frontend"))
