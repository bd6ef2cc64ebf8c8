"""The kernels as a competent user would rewrite them for a peer that refuses the original.

A port is the same algorithm with the least rewriting that works: array expressions stay where the
peer takes them, and loops are written only for what it refuses.
"""
