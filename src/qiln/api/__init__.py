"""The public functions, which tie tracing, the passes and the back ends together.

`jit` starts traces and compiles them. `autodiff`, `vmap`, `lax` and `control` act inside a trace.
"""
