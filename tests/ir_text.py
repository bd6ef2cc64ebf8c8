"""Small programs and sizes from their text, for the tests of analyses."""

import qiln
from qiln import ops

PARAMS = (
    "[%n, %m](%x: f64[%n], %a: f64[%n, %m], %at: i64[%n], %k: i64, %c: bool, %y: f64, %o: object)"
)


class Snippet:
    """A program with these nodes, on lines or between semicolons, and the parameters `PARAMS`.

    Its values are looked up by name. Each must have a name of its own, without a `.1`.
    """

    def __init__(self, nodes, yields="", interface=""):
        lines = [f'program "f" {PARAMS} {{', nodes.replace(";", "\n"), f"yield {yields}", "}"]
        self.program = qiln.parse(
            "\n".join(["qiln 2", *lines, "arguments ()", "returns None", interface])
        )
        self.body = self.program.body
        self.nodes = self.body.nodes
        regions = [self.body, *(region for node in self.body.walk() for region in node.regions)]
        variables = [*self.program.sizes, *(var for region in regions for var in region.defines)]
        self.values = {var.name: var for var in variables}

    def __getitem__(self, name):
        return self.values[name]

    def node(self, name):
        """The node that defines this value."""
        return next(node for node in self.body.walk() if self[name] in node.results)

    @property
    def loop(self):
        """The first loop."""
        return next(node for node in self.body.walk() if isinstance(node.op, ops.Loop))


def names(variables):
    return {var.name for var in variables}


def spelled(size):
    return size.format(lambda var: var.name)


def loop(body, carry="f64", initial="%y", head="for [%n]"):
    """A loop on `%i` whose body takes the carry `%s` and computes `%next`."""
    return Snippet(
        f"%result: {carry} = {head} {initial}; (%i: i64, %s: {carry}) {{; {body}; yield %next; }}"
    )
