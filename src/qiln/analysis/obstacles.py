"""Why the iterations of a loop must keep their order, and the words that users see for that."""

from __future__ import annotations

from enum import Enum, auto

from qiln.ir import Var


class Obstacle(Enum):
    EARLY_EXIT = auto()
    HOST_CALL = auto()
    SHARED_WRITE = auto()
    USES_OBJECTS = auto()
    CARRIES_OBJECT = auto()
    RECURSION = auto()
    CARRIED_VALUE = auto()
    OVERLAP = auto()
    POSSIBLE_OVERLAP = auto()
    TOO_MANY_INDICES = auto()


_WORDING = {
    Obstacle.EARLY_EXIT: "it may end early",
    Obstacle.HOST_CALL: "it calls into Python",
    Obstacle.SHARED_WRITE: "it writes to an array that Python can see",
    Obstacle.USES_OBJECTS: "it handles Python objects",
    Obstacle.CARRIES_OBJECT: "it carries a Python object",
    Obstacle.RECURSION: "it is part of a recursion",
    Obstacle.CARRIED_VALUE: "each iteration needs {carry} from the one before",
    Obstacle.OVERLAP: "an iteration uses elements that another one writes",
    Obstacle.POSSIBLE_OVERLAP: "an iteration may use elements that another one writes",
    Obstacle.TOO_MANY_INDICES: "it has too many indices to compare",
}


class Dependent(Exception):
    """The loop must stay serial. A `CARRIED_VALUE` comes with the `carry` that is to blame."""

    def __init__(self, obstacle: Obstacle, carry: Var | None = None) -> None:
        super().__init__(obstacle, carry)
        self.obstacle, self.carry = obstacle, carry

    def __str__(self) -> str:
        """A clause that can follow "because"."""
        name = f"`{self.carry.name}`" if self.carry and self.carry.name else "a value"
        return _WORDING[self.obstacle].format(carry=name)
