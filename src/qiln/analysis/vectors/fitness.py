"""How the building of a loop's vector form gives up."""


class Unfit(Exception):
    """The loop cannot have the form that is being built."""


def require(condition: object) -> None:
    if not condition:
        raise Unfit
