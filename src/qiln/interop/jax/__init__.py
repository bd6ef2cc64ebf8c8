"""Compiles programs that are written with JAX, optax and their arrays.

JAX traces each of its own calls, with symbolic sizes, and the jaxpr is imported into the trace. So
its rules for dtypes, indices and random bits hold without a copy of them here.

    core         the stand-ins for JAX's arrays, symbolic sizes, and all uses of JAX's internals
    primitives   the table from each primitive to qiln's ops
    frontend.py  what the tracer asks about JAX's objects
    versions.py  which versions of JAX reach the front end

Importing this imports nothing else. The rest is loaded when a trace meets an object of JAX's.
"""

from qiln.trace.values import ARRAY_LIBRARIES, PluginSpec

__all__: list[str] = []

# The methods of JAX's compiled classes have nanobind's types, and `jnp.finfo` is from ml_dtypes.
_PACKAGES = ("jax", "jaxlib", "optax", "ml_dtypes", "nanobind")
ARRAY_LIBRARIES.append(PluginSpec(_PACKAGES, "qiln.interop.jax.versions"))
