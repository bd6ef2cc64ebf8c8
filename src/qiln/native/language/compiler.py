"""The small language of the runtime library, and its translation to LLVM.

It is Python's syntax with C's meaning. Every value is a 64-bit word. `p[i]` is the word at address
`p + 8*i`, and `p.field` is a field of one of the records in `native/abi/records.py`. `c.name(...)`
calls a C function, and `c.name` alone is a symbol's address. There are functions, `if`, `while`,
`for` over a `range`, and the primitives in `runtime/__init__.py`. The simulator adds complex
numbers, as `simulators/statevector/native/layout.py` describes. Python never runs this code.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from qiln.ir import COMPLEX128, DType
from qiln.native.abi import FIELDS
from qiln.native.language.complex_vectors import PRIMITIVES, Wave, primitive
from qiln.native.llvm import Code, Lanes, Module, part_dtype

PREFIX = "qiln."
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem",
    ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.LShift: "shl", ast.RShift: "ashr",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge",
}  # fmt: skip
_TAKES_DOUBLES = ("PyFloat_FromDouble", "PyComplex_FromDoubles")
_INTRINSICS = {
    "int32": ("trunc i64 {0} to i32", "sext i32 {last} to i64"),
    "stack": ("alloca i64, i64 {0}, align 16", "ptrtoint ptr {last} to i64"),
    "atomic_load": ("inttoptr i64 {0} to ptr", "load atomic i64, ptr {last} seq_cst, align 8"),
    "atomic_add": ("inttoptr i64 {0} to ptr", "atomicrmw add ptr {last}, i64 {1} seq_cst"),
    "atomic_replace": (
        "inttoptr i64 {0} to ptr",
        "cmpxchg ptr {last}, i64 {1}, i64 {2} seq_cst seq_cst",
        "extractvalue {{i64, i1}} {last}, 1",
        "zext i1 {last} to i64",
    ),
}


class Dialect(NamedTuple):
    """A library's prefix, and its waves: their dtype, and how many amplitudes the wide ones have.

    The functions of the modules that come `twice` are also built for wide waves.
    """

    prefix: str = PREFIX
    dtype: DType = COMPLEX128
    lanes: int = 1
    twice: Sequence[ModuleType] = ()


def translate(modules: Sequence[ModuleType], dialect: Dialect | None = None) -> str:
    """The LLVM module of all functions in these files."""
    module, dialect = Module(), dialect or Dialect()
    own = {source.__name__ for source in modules}
    for source in modules:
        for node in ast.parse(inspect.getsource(source)).body:
            if isinstance(node, ast.FunctionDef):
                _Routine(module, vars(source), own, dialect, 1).define(node, node.name)
                if source in dialect.twice:
                    wide = _Routine(module, vars(source), own, dialect, dialect.lanes)
                    wide.define(node, f"{node.name}.wide")
    return str(module)


class _Routine:
    def __init__(
        self, module: Module, names: dict[str, Any], own: set[str], dialect: Dialect, lanes: int
    ) -> None:
        self.code, self.own, self.dialect, self.lanes = Code(module), own, dialect, lanes
        size = dialect.dtype.itemsize
        self.names = names | {"SIZE": size, "STEP": size * lanes, "LANES": dialect.lanes - 1}
        self.variables: dict[str, str] = {}
        self.waves: dict[str, Lanes] = {}
        """The variables that hold numbers or waves, each with a sample of its type."""
        self.loops: list[tuple[str, str]] = []

    def define(self, function: ast.FunctionDef, name: str) -> None:
        params = [argument.arg for argument in function.args.args]
        for param in params:
            self.assign(ast.Name(param), f"%{param}.in")
        self.block(function.body)
        self.code.do("ret i64 0")
        self.code.define(
            "i64", self.dialect.prefix + name, ", ".join(f"i64 %{p}.in" for p in params)
        )

    def function(self, function: Any, suffix: str = "") -> str:
        """Its address. One from another library is the runtime's."""
        prefix = self.dialect.prefix if function.__module__ in self.own else PREFIX
        types = ["i64"] * function.__code__.co_argcount
        symbol = self.code.function("i64", prefix + function.__name__ + suffix, types)
        return f"ptrtoint (ptr {symbol} to i64)"

    def place(self, node: ast.expr) -> tuple[str, int]:
        """The pointer and the width in bits of something that can be assigned."""
        if isinstance(node, ast.Name):
            if node.id not in self.variables:
                self.variables[node.id] = self.code.reserve(8)
            return self.variables[node.id], 64
        assert isinstance(node, ast.Attribute | ast.Subscript), ast.unparse(node)
        base = self.code.let(f"inttoptr i64 {self.value(node.value)} to ptr")
        if isinstance(node, ast.Subscript):
            return self.code.let(f"getelementptr i64, ptr {base}, i64 {self.value(node.slice)}"), 64
        offset, bits = FIELDS[node.attr]
        return self.code.offset(base, offset), bits

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(value, Wave):
            assert isinstance(target, ast.Name)
            if target.id not in self.waves:
                self.variables[target.id], self.waves[target.id] = (
                    self.code.reserve(128),
                    value.parts,
                )
            self.code.do(f"store {value.parts}, ptr {self.variables[target.id]}, align 16")
            return
        pointer, bits = self.place(target)
        if bits < 64:
            value = self.code.let(f"trunc i64 {value} to i{bits}")
        self.code.do(f"store i{bits} {value}, ptr {pointer}, align 1")

    def test(self, node: ast.expr, if_true: str, if_false: str) -> None:
        self.code.fork(self.code.let(f"icmp ne i64 {self.value(node)}, 0"), if_true, if_false)

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        code = self.code
        match node:
            case ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, word in zip(targets, list(map(self.value, values)), strict=True):
                    self.assign(target, word)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self.assign(target, self.value(value))
            case ast.AugAssign(target, operator, value):
                self.assign(target, self.value(ast.BinOp(target, operator, value)))
            case ast.If(condition, body, otherwise):
                *arms, after = code.label(), code.label(), code.label()
                self.test(condition, *arms)
                for label, statements in zip(arms, (body, otherwise), strict=True):
                    code.start(label)
                    self.block(statements)
                    code.jump(after)
                code.start(after)
            case ast.While(condition, body):
                self.loop(condition, body, [])
            case ast.For(counter, ast.Call(ast.Name("range"), [count]), body):
                assert isinstance(counter, ast.Name)
                self.assign(counter, "0")
                more = ast.Compare(counter, [ast.Lt()], [count])
                self.loop(more, body, [ast.AugAssign(counter, ast.Add(), ast.Constant(1))])
            case ast.Return(result):
                code.do(f"ret i64 {self.value(result) if result else 0}")
                code.start(code.label())
            case ast.Break() | ast.Continue():
                code.jump(self.loops[-1][isinstance(node, ast.Break)])
                code.start(code.label())
            case _:
                raise SyntaxError(f"not in the runtime's language: {ast.unparse(node)}")

    def loop(self, condition: ast.expr, body: list[ast.stmt], advance: list[ast.stmt]) -> None:
        code = self.code
        top, inside, again, after = (code.label() for _ in range(4))
        code.jump(top)
        code.start(top)
        self.test(condition, inside, after)
        self.loops.append((again, after))
        for label, statements, following in ((inside, body, again), (again, advance, top)):
            code.start(label)
            self.block(statements)
            code.jump(following)
        self.loops.pop()
        code.start(after)

    def choice(self, condition: ast.expr, *cases: ast.expr) -> str:
        code, incoming = self.code, []
        *arms, after = code.label(), code.label(), code.label()
        self.test(condition, *arms)
        for label, case in zip(arms, cases, strict=True):
            code.start(label)
            incoming.append((self.value(case), code.block))
            code.jump(after)
        code.start(after)
        return code.phi("i64", incoming)

    def value(self, node: ast.expr) -> Any:
        """A word's register, or a `Wave`."""
        code = self.code
        match node:
            case ast.Constant(float() | complex() as literal):
                return Wave.of(code, complex(literal))
            case ast.Name(name) if name in self.waves:
                sample = self.waves[name]
                return Wave(sample.let(f"load {sample.type}, ptr {self.variables[name]}, align 16"))
            case ast.Attribute(ast.Name(name), member) if inspect.ismodule(self.names.get(name)):
                return self.function(getattr(self.names[name], member))
            case ast.Constant(int(number)):
                return str(int(number))
            case ast.Name(name) if name not in self.variables:
                meaning = self.names[name]
                if isinstance(meaning, int):
                    return str(int(meaning))
                if inspect.isfunction(meaning):
                    return self.function(meaning)
                return f"ptrtoint (ptr {code.symbol(PREFIX + name)} to i64)"
            case ast.Attribute(ast.Name("c"), name):
                return f"ptrtoint (ptr {code.symbol(name)} to i64)"
            case ast.Attribute(ast.Name(name), member) if isinstance(self.names.get(name), type):
                return str(int(getattr(self.names[name], member)))
            case ast.Name() | ast.Attribute() | ast.Subscript():
                pointer, bits = self.place(node)
                if not bits:
                    return code.let(f"ptrtoint ptr {pointer} to i64")
                word = code.let(f"load i{bits}, ptr {pointer}, align 1")
                return word if bits == 64 else code.let(f"sext i{bits} {word} to i64")
            case ast.BinOp(left, operator, right):
                a, b, name = self.value(left), self.value(right), _OPERATORS[type(operator)]
                return (
                    getattr(a, f"__{name}__")(b)
                    if isinstance(a, Wave)
                    else code.let(f"{name} i64 {a}, {b}")
                )
            case ast.Compare(left, [comparison], [right]):
                operands = f"{self.value(left)}, {self.value(right)}"
                holds = code.let(f"icmp {_OPERATORS[type(comparison)]} i64 {operands}")
                return code.let(f"zext i1 {holds} to i64")
            case ast.UnaryOp(ast.USub(), operand):
                a = self.value(operand)
                return -a if isinstance(a, Wave) else code.let(f"sub i64 0, {a}")
            case ast.UnaryOp(ast.Invert(), operand):
                return code.let(f"xor i64 {self.value(operand)}, -1")
            case ast.UnaryOp(ast.Not(), operand):
                return self.value(ast.Compare(operand, [ast.Eq()], [ast.Constant(0)]))
            case ast.IfExp(condition, if_true, if_false):
                return self.choice(condition, if_true, if_false)
            case ast.BoolOp(connective, [first, *others]):
                rest = ast.BoolOp(connective, others) if others[1:] else others[0]
                if isinstance(connective, ast.And):
                    return self.choice(first, rest, ast.Constant(0))
                return self.choice(first, ast.Constant(1), rest)
            case ast.Call(callee, arguments):
                return self.call(callee, arguments)
        raise SyntaxError(f"not in the runtime's language: {ast.unparse(node)}")

    def call(self, callee: ast.expr, arguments: list[ast.expr]) -> Any:
        code = self.code
        if ast.unparse(callee) == "address":
            return code.let(f"ptrtoint ptr {self.place(arguments[0])[0]} to i64")
        match callee, arguments:
            case ast.Name("wide"), [ast.Attribute(ast.Name(source), member)]:
                return self.function(getattr(self.names[source], member), ".wide")
            case ast.Name(name), _ if name in PRIMITIVES:
                values = list(map(self.value, arguments))
                return primitive(code, name, values, part_dtype(self.dialect.dtype), self.lanes)
        words = [("i64", self.value(argument)) for argument in arguments]
        match callee:
            case ast.Name("min" | "max" as name):
                return code.call("i64", f"llvm.s{name}.i64", *words)
            case ast.Name("ones" | "mirrored" as name):
                return code.call(
                    "i64", f"llvm.{'ctpop' if name == 'ones' else 'bitreverse'}.i64", *words
                )
            case ast.Name("lowest"):
                return code.call("i64", "llvm.cttz.i64", *words, ("i1", "false"))
            case ast.Name("times"):
                return code.call("i64", "llvm.umul.fix.sat.i64", *words, ("i32", "0"))
            case ast.Name(name) if name in _INTRINSICS:
                last = ""
                for template in _INTRINSICS[name]:
                    last = code.let(template.format(*(word for _, word in words), last=last))
                return last
            case ast.Attribute(ast.Name("c"), name):
                if name in _TAKES_DOUBLES:
                    words = [("double", code.let(f"bitcast i64 {w} to double")) for _, w in words]
                return code.call("i64", name, *words)
        pointer = code.let(f"inttoptr i64 {self.value(callee)} to ptr")
        return code.let(f"call i64 {pointer}({', '.join(map(' '.join, words))})")
