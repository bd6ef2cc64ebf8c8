"""The small language of the runtime library and the simulator, and its translation to LLVM.

It is Python's syntax with C's meaning, and Python never runs it. There are functions, `if`,
`while`, `for` over a `range`, and the built-in names of `primitives.py`. A value is a 64-bit word,
or one of the vectors of `complex_vectors.py`. `p.field` and `p[k]` read memory by the static type
of `p`, which `inference.py` finds.

    def second(header: Header) -> Word:        %v0 = inttoptr i64 %header to ptr
        return header.block                    %v1 = getelementptr i8, ptr %v0, i64 8
                                               %v2 = load i64, ptr %v1, align 1

Every variable gets a stack slot, which the example leaves out. LLVM's optimiser removes those.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from qiln.ir import COMPLEX128, DType
from qiln.native.abi import Address, Field, Floats, Record, Word
from qiln.native.language.complex_vectors import METHODS, ComplexVector
from qiln.native.language.inference import (
    LanguageError,
    Types,
    check_fits,
    declared,
    is_kind,
    resolve,
)
from qiln.native.llvm import Code, Lanes, Module, part_dtype

PREFIX = "qiln."
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem",
    ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.LShift: "shl", ast.RShift: "ashr",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge",
}  # fmt: skip
_TAKES_DOUBLES = ("PyFloat_FromDouble", "PyComplex_FromDoubles")
"""The C functions whose arguments go in floating-point registers."""
_INTRINSICS = {
    "min": ("smin", []),
    "max": ("smax", []),
    "popcount": ("ctpop", []),
    "reverse_bits": ("bitreverse", []),
    "lowest_bit": ("cttz", [("i1", "false")]),
    "saturating_mul": ("umul.fix.sat", [("i32", "0")]),
}
"""The primitives that are one of LLVM's intrinsics, with the extra arguments that it takes."""
_INSTRUCTIONS = {
    "int32": ("trunc i64 {0} to i32", "sext i32 {last} to i64"),
    "stack": ("alloca i64, i64 {0}, align 16", "ptrtoint ptr {last} to i64"),
    "atomic_load": ("inttoptr i64 {0} to ptr", "load atomic i64, ptr {last} seq_cst, align 8"),
    "atomic_add": ("inttoptr i64 {0} to ptr", "atomicrmw add ptr {last}, i64 {1} seq_cst"),
    "compare_and_swap": (
        "inttoptr i64 {0} to ptr",
        "cmpxchg ptr {last}, i64 {1}, i64 {2} seq_cst seq_cst",
        "extractvalue {{i64, i1}} {last}, 1",
        "zext i1 {last} to i64",
    ),
}
"""The primitives that are a few instructions. `last` is the result of the one before."""


class Dialect(NamedTuple):
    """The prefix of a library's symbols, and the dtype and the full width of its vectors.

    A vector has one lane, but the routines of the `vectorized` modules are built a second time with
    full vectors.
    """

    prefix: str = PREFIX
    dtype: DType = COMPLEX128
    lanes: int = 1
    vectorized: Sequence[ModuleType] = ()


def translate(modules: Sequence[ModuleType], dialect: Dialect | None = None) -> str:
    """The LLVM module of all the functions in these files."""
    module, dialect = Module(), dialect or Dialect()
    own = {source.__name__ for source in modules}
    for source in modules:
        for node in ast.parse(inspect.getsource(source)).body:
            if isinstance(node, ast.FunctionDef):
                if dialect.prefix + node.name in module.definitions:
                    raise LanguageError(f"{source.__file__}: `{node.name}` is defined twice")
                _Routine(module, source, own, dialect, 1).define(node, node.name)
                if source in dialect.vectorized:
                    wide = _Routine(module, source, own, dialect, dialect.lanes)
                    wide.define(node, f"{node.name}.wide")
    return str(module)


class _Routine:
    """The translation of one function, whose vectors have so many `lanes`."""

    def __init__(
        self, module: Module, source: ModuleType, own: set[str], dialect: Dialect, lanes: int
    ) -> None:
        self.code, self.own, self.dialect, self.lanes = Code(module), own, dialect, lanes
        self.source, self.line, size = source, 0, dialect.dtype.itemsize
        constants = {"SIZE": size, "STEP": size * lanes, "LANE_MASK": dialect.lanes - 1}
        self.types = Types(vars(source) | constants)
        self.slots: dict[str, str] = {}
        self.vectors: dict[str, Lanes] = {}
        """The variables that hold complex vectors, each with a sample of its type."""
        self.loops: list[tuple[str, str]] = []
        """Where `continue` and `break` go, for each loop around the current statement."""

    def define(self, node: ast.FunctionDef, name: str) -> None:
        function, self.line = getattr(self.source, node.name), node.lineno
        params = [argument.arg for argument in node.args.args]
        try:
            self.result = declared(function, "return")
            for param in params:
                self.assign(ast.Name(param), f"%{param}.in", declared(function, param))
            self.block(node.body)
        except LanguageError as error:
            raise LanguageError(f"{self.source.__file__}:{self.line}: {error}") from None
        self.code.do("ret i64 0")
        signature = ", ".join(f"i64 %{param}.in" for param in params)
        self.code.define("i64", self.dialect.prefix + name, signature)

    def function(self, function: Any, suffix: str = "") -> str:
        """Its address. One from another library is the runtime's."""
        prefix = self.dialect.prefix if function.__module__ in self.own else PREFIX
        types = ["i64"] * function.__code__.co_argcount
        symbol = self.code.function("i64", prefix + function.__name__ + suffix, types)
        return f"ptrtoint (ptr {symbol} to i64)"

    def stride(self, node: ast.expr) -> int:
        """The size of the record or the number that `p[k]` is, and 0 for anything else."""
        pointer = self.types.of(node.value) if isinstance(node, ast.Subscript) else Word
        return getattr(pointer, "SIZE", 0)

    def element(self, node: ast.Subscript) -> str:
        """The address of a record or a number, as a word."""
        offset = ast.BinOp(node.slice, ast.Mult(), ast.Constant(self.stride(node)))
        return str(self.value(ast.BinOp(node.value, ast.Add(), offset)))

    def place(self, node: ast.expr) -> tuple[str, Field]:
        """The pointer to a variable, a field or an element that is a word, and its width."""
        code = self.code
        if isinstance(node, ast.Name):
            if node.id not in self.slots:
                raise LanguageError(f"unknown name `{node.id}`")
            return self.slots[node.id], Field()
        if not isinstance(node, ast.Attribute | ast.Subscript) or self.stride(node):
            raise LanguageError(f"`{ast.unparse(node)}` is not a word in memory")
        base = code.let(f"inttoptr i64 {self.value(node.value)} to ptr")
        if isinstance(node, ast.Subscript):
            return code.let(f"getelementptr i64, ptr {base}, i64 {self.value(node.slice)}"), Field()
        field, _ = self.types.field(node)
        return code.offset(base, field.offset), field

    def assign(self, target: ast.expr, value: Any, type: Any = Word) -> None:
        code, is_vector = self.code, isinstance(value, ComplexVector)
        if isinstance(target, ast.Name) and target.id not in self.slots:
            # The first assignment declares the variable.
            self.slots[target.id] = code.reserve(128 if is_vector else 8)
            self.types.variables[target.id] = type
        check_fits(type, self.types.of(target))
        if is_vector and isinstance(target, ast.Name):
            self.vectors.setdefault(target.id, value.parts)
            code.do(f"store {value.parts}, ptr {self.slots[target.id]}, align 16")
        elif is_vector:
            if not (isinstance(target, ast.Subscript) and self.stride(target)):
                raise LanguageError(f"`{ast.unparse(target)}` cannot hold a complex number")
            value.store(self.element(target), real_only=self.types.of(target.value) is Floats)
        else:
            pointer, field = self.place(target)
            if field.is_inline:
                raise LanguageError(f"`{ast.unparse(target)}` is inline, and cannot be assigned")
            if field.size == 4:
                value = code.let(f"trunc i64 {value} to i32")
            code.do(f"store i{8 * field.size} {value}, ptr {pointer}, align 1")

    def test(self, node: ast.expr, if_true: str, if_false: str) -> None:
        self.code.fork(self.code.let(f"icmp ne i64 {self.value(node)}, 0"), if_true, if_false)

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.line = statement.lineno
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        code = self.code
        match node:
            case ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                # All the values come first, so that `a, b = b, a` swaps.
                typed = [(self.value(value), self.types.of(value)) for value in values]
                for target, pair in zip(targets, typed, strict=True):
                    self.assign(target, *pair)
            case ast.Assign([target], value):
                self.assign(target, self.value(value), self.types.of(value))
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                type = resolve(ast.unparse(annotation), self.types.names)
                self.assign(target, self.converted(value, type), type)
            case ast.AugAssign(target, operator, value):
                self.assign(target, self.value(ast.BinOp(target, operator, value)))
            case ast.If(condition, body, otherwise):
                self.either(condition, self.block, body, otherwise)
            case ast.While(condition, body, []):
                self.loop(condition, body)
            case ast.For(ast.Name() as counter, ast.Call(ast.Name("range"), [count]), body, []):
                # As in C, the count is computed again before each iteration.
                self.assign(counter, "0")
                advance = ast.AugAssign(counter, ast.Add(), ast.Constant(1))
                self.loop(ast.Compare(counter, [ast.Lt()], [count]), body, advance)
            case ast.For(counter, ast.Call(ast.Name("subsets"), [mask]), body, []):
                # Subtracting the mask adds 1 and carries through the bits outside it. After the
                # last subset, the counter is 0 again.
                self.assign(counter, "0")
                following = ast.BinOp(ast.BinOp(counter, ast.Sub(), mask), ast.BitAnd(), mask)
                self.loop(counter, body, ast.Assign([counter], following), runs_once=True)
            case ast.Return(result):
                code.do(f"ret i64 {self.converted(result, self.result) if result else 0}")
                code.start(code.label())  # Any code after it needs a block, though none reaches it.
            case ast.Break() | ast.Continue():
                again, after = self.loops[-1]
                code.jump(after if isinstance(node, ast.Break) else again)
                code.start(code.label())
            case _:
                raise LanguageError(f"not in the runtime's language: {ast.unparse(node)}")

    def loop(
        self, condition: ast.expr, body: list[ast.stmt], *advance: ast.stmt, runs_once: bool = False
    ) -> None:
        code = self.code
        top, inside, again, after = (code.label() for _ in range(4))
        code.jump(inside if runs_once else top)
        code.start(top)
        self.test(condition, inside, after)
        self.loops.append((again, after))
        code.start(inside)
        self.block(body)
        self.loops.pop()
        code.jump(again)
        code.start(again)
        for statement in advance:
            self.statement(statement)
        code.jump(top)
        code.start(after)

    def either(self, condition: ast.expr, emit: Callable[[Any], Any], *arms: Any) -> list[Any]:
        """Emit one of two arms. Gives what `emit` gave for each, with the block where it ended."""
        code, ends = self.code, []
        *labels, after = code.label(), code.label(), code.label()
        self.test(condition, *labels)
        for label, arm in zip(labels, arms, strict=True):
            code.start(label)
            ends.append((emit(arm), code.block))
            code.jump(after)
        code.start(after)
        return ends

    def choice(self, condition: ast.expr, *cases: ast.expr) -> str:
        return self.code.phi("i64", self.either(condition, self.value, *cases))

    def converted(self, node: ast.expr, wanted: Any) -> Any:
        check_fits(self.types.of(node), wanted)
        return self.value(node)

    def value(self, node: ast.expr) -> Any:
        """A word's register, or a `ComplexVector`."""
        code, meaning = self.code, self.types.meaning(node)
        match node:
            case ast.Name(name) if isinstance(meaning, Record):
                return f"ptrtoint (ptr {code.symbol(PREFIX + name)} to i64)"
            case _ if isinstance(meaning, int):
                return str(int(meaning))
            case _ if inspect.isfunction(meaning):
                return self.function(meaning)
            case ast.Constant(int(number)):
                return str(int(number))
            case ast.Constant(float() | complex() as literal):
                return ComplexVector.of(code, complex(literal))
            case ast.Name(name) if name in self.vectors:
                sample, slot = self.vectors[name], self.slots[name]
                return ComplexVector(sample.let(f"load {sample.type}, ptr {slot}, align 16"))
            case ast.Attribute(ast.Name("c"), name):
                return f"ptrtoint (ptr {code.symbol(name)} to i64)"
            case ast.Subscript(base) if self.stride(node):
                pointer, address = self.types.of(base), self.element(node)
                if is_kind(pointer, Record):
                    return address
                return ComplexVector.load_number(code, address, real_only=pointer is Floats)
            case ast.Name() | ast.Attribute() | ast.Subscript():
                pointer, field = self.place(node)
                if field.is_inline:
                    return code.let(f"ptrtoint ptr {pointer} to i64")
                word = code.let(f"load i{8 * field.size}, ptr {pointer}, align 1")
                return code.let(f"sext i32 {word} to i64") if field.size == 4 else word
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                a, b, name = self.value(left), self.value(right), _OPERATORS[type(operator)]
                if isinstance(a, ComplexVector):
                    return getattr(a, f"__{name}__")(b)
                return code.let(f"{name} i64 {a}, {b}")
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _OPERATORS:
                operands = f"{self.value(left)}, {self.value(right)}"
                holds = code.let(f"icmp {_OPERATORS[type(comparison)]} i64 {operands}")
                return code.let(f"zext i1 {holds} to i64")
            case ast.UnaryOp(ast.USub(), operand):
                a = self.value(operand)
                return -a if isinstance(a, ComplexVector) else code.let(f"sub i64 0, {a}")
            case ast.UnaryOp(ast.Invert(), operand):
                return code.let(f"xor i64 {self.value(operand)}, -1")
            case ast.UnaryOp(ast.Not(), operand):
                return self.value(ast.Compare(operand, [ast.Eq()], [ast.Constant(0)]))
            case ast.IfExp(condition, if_true, if_false):
                return self.choice(condition, if_true, if_false)
            case ast.BoolOp(connective, [first, *others]):
                # Unlike Python's, `a or b` gives 1 and not `a`.
                rest = ast.BoolOp(connective, others) if others[1:] else others[0]
                if isinstance(connective, ast.And):
                    return self.choice(first, rest, ast.Constant(0))
                return self.choice(first, ast.Constant(1), rest)
            case ast.Call(callee, arguments, []):
                return self.special_form(callee, arguments) or self.call(callee, arguments)
        raise LanguageError(f"not in the runtime's language: {ast.unparse(node)}")

    def special_form(self, callee: ast.expr, arguments: list[ast.expr]) -> Any:
        """A call whose arguments or result are not plain words. None for any other."""
        code, dtype = self.code, part_dtype(self.dialect.dtype)
        match callee, arguments:
            case _, [word] if is_kind(self.types.meaning(callee), Address):
                return self.value(word)
            case ast.Name("address"), [place]:
                return code.let(f"ptrtoint ptr {self.place(place)[0]} to i64")
            case ast.Name("new"), [record, *extra]:
                count: ast.expr = ast.Constant(self.types.meaning(record).SIZE // 8)
                count = ast.BinOp(count, ast.Add(), extra[0]) if extra else count
                return self.call(ast.Name("stack"), [count])
            case ast.Name("vector_if"), [condition, routine]:
                holds = code.let(f"icmp ne i64 {self.value(condition)}, 0")
                wide = self.function(self.types.meaning(routine), ".wide")
                return code.let(f"select i1 {holds}, i64 {wide}, i64 {self.value(routine)}")
            case ast.Name("load"), [address]:
                return ComplexVector.load(code, self.value(address), dtype, self.lanes)
            case ast.Name("store"), [address, vector]:
                word = self.value(address)
                self.value(vector).store(word)
                return "0"
            case ast.Name("splat"), [number]:
                return self.value(number).splat(dtype, self.lanes)
            case ast.Attribute(vector, name), _ if name in METHODS:
                return getattr(self.value(vector), name)(*map(self.value, arguments))
        return None

    def call(self, callee: ast.expr, arguments: list[ast.expr]) -> str:
        code, routine = self.code, self.types.meaning(callee)
        if inspect.isfunction(routine):
            params = routine.__code__.co_varnames[: routine.__code__.co_argcount]
            if len(params) != len(arguments):
                raise LanguageError(f"`{routine.__name__}` takes {len(params)} arguments")
            for param, argument in zip(params, arguments, strict=True):
                check_fits(self.types.of(argument), declared(routine, param))
        words = [("i64", self.value(argument)) for argument in arguments]
        match callee:
            case ast.Name(name) if name in _INTRINSICS:
                intrinsic, extra = _INTRINSICS[name]
                return code.call("i64", f"llvm.{intrinsic}.i64", *words, *extra)
            case ast.Name(name) if name in _INSTRUCTIONS:
                last = ""
                for template in _INSTRUCTIONS[name]:
                    last = code.let(template.format(*(word for _, word in words), last=last))
                return last
            case ast.Attribute(ast.Name("c"), name):
                if name in _TAKES_DOUBLES:
                    words = [("double", code.let(f"bitcast i64 {w} to double")) for _, w in words]
                return code.call("i64", name, *words)
        pointer = code.let(f"inttoptr i64 {self.value(callee)} to ptr")
        return code.let(f"call i64 {pointer}({', '.join(map(' '.join, words))})")
