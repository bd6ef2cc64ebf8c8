"""The state-vector simulator."""
