"""The public functions, which tie tracing, the passes and the back ends together."""
