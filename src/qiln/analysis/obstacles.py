"""Why the iterations of a loop must keep their order, and the words that users see for that."""

from __future__ import annotations

from enum import Enum

from qiln.ir import Var


class Obstacle(Enum):
    """Each value is a clause that can follow "because"."""

    EARLY_EXIT = "it may end early"
    HOST_CALL = "it calls into Python"
    SHARED_WRITE = "it writes to an array that Python can see"
    USES_OBJECTS = "it handles Python objects"
    CARRIES_OBJECT = "it carries a Python object"
    RECURSION = "it is part of a recursion"
    CARRIED_VALUE = "each iteration needs {carry} from the one before"
    OVERLAP = "an iteration uses elements that another one writes"
    POSSIBLE_OVERLAP = "an iteration may use elements that another one writes"
    TOO_MANY_INDICES = "it has too many indices to compare"


class Dependent(Exception):
    """The loop must stay serial. A `CARRIED_VALUE` comes with the `carry` that is to blame."""

    def __init__(self, obstacle: Obstacle, carry: Var | None = None) -> None:
        super().__init__(obstacle, carry)
        self.obstacle, self.carry = obstacle, carry

    def __str__(self) -> str:
        name = f"`{self.carry.name}`" if self.carry and self.carry.name else "a value"
        return self.obstacle.value.format(carry=name)
