"""The narrowest of QIR's profiles that a program fits, judged by the instructions in its text.

The base profile is straight-line code that measures at its end. The adaptive profile adds branches
on outcomes, and what its capability flags announce. Any other program is "custom".
"""

from __future__ import annotations

import re
from collections.abc import Sequence

PROFILES = BASE, ADAPTIVE, CUSTOM = "base_profile", "adaptive_profile", "custom"
COUNTED_LOOP, OPEN_LOOP = "loop", "while"
"""How the label of a loop's head starts. An open loop's end depends on a run-time value."""

_ARITHMETIC = frozenset(
    """add sub mul udiv sdiv urem srem and or xor shl lshr ashr icmp zext sext trunc select phi
    fadd fsub fmul fdiv fcmp fpext fptrunc""".split()  # noqa: SIM905
)
_CONTROL = frozenset({"br", "switch", "ret", "inttoptr"})
_ALLOWED_CALL = re.compile(r"@__quantum__(qis__|rt__(initialize|read_result|\w+_record_output)\()")
_FLAGS = (
    'i32 1, !"qir_major_version", i32 2',
    'i32 7, !"qir_minor_version", i32 0',
    'i32 1, !"dynamic_qubit_management", i1 false',
    'i32 1, !"dynamic_result_management", i1 false',
)


def profile_of(lines: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The profile and the module flags, for the entry point's labels and instructions."""
    labels = {line.rstrip(":0123456789") for line in lines if line.endswith(":")}
    instructions = [line.rpartition(" = ")[2].strip() for line in lines if not line.endswith(":")]
    opcodes, types = set(), set()
    for instruction in instructions:
        opcodes.add(opcode := instruction.partition(" ")[0])
        if opcode in _ARITHMETIC:
            types.update(re.findall(r"(?<= )(?:i\d+|float|double)\b", instruction))
        elif not (_ALLOWED_CALL.search(instruction) if opcode == "call" else opcode in _CONTROL):
            return CUSTOM, _FLAGS
    if opcodes <= {"call"} and not any("read_result" in each for each in instructions):
        return BASE, _FLAGS

    floats = types & {"float", "double"}
    # Logic on outcomes alone needs the capability too, which has no width of one bit.
    integers = types - floats - {"i1"} or ({"i64"} if "i1" in types else set())
    flags = list(_FLAGS)
    for name, widths in (("int", integers), ("float", floats)):
        if widths:
            listed = ", ".join(f'!"{width}"' for width in sorted(widths))
            flags.append(f'i32 5, !"{name}_computations", !{{{listed}}}')
    # The flag has a bit for each kind of loop.
    if loops := (COUNTED_LOOP in labels) + 2 * (OPEN_LOOP in labels):
        flags.append(f'i32 7, !"backwards_branching", i2 {loops}')
    if "switch" in opcodes:
        flags.append('i32 1, !"multiple_target_branching", i1 true')
    return ADAPTIVE, flags
