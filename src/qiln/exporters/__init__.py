"""Programs as text for other tools: MLIR for Catalyst, OpenQASM 3 and QIR.

An export has the results of the call that it stands for, or else raises a `CompileError`.
"""
