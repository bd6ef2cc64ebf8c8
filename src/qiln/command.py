"""The `qiln` command, which works on the text of programs."""

from __future__ import annotations

import argparse
import ast
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qiln.api.jit import as_mlir, evaluate, flat_values, jit
from qiln.inspection import FORMATS, export
from qiln.ir import Program, tree
from qiln.native.abi import blas
from qiln.native.llvm import cache
from qiln.optimize import PASSES, Stage, default_pipelines, resolved, stages
from qiln.text import MAX_CHARACTERS, ParseError, parse

_ARGUMENTS = (
    "one for each of the program's: a Python literal such as 3 or '[1, 2.5]', or a .npy file"
)


def _read(name: str) -> Program:
    # A character takes at most four bytes, so this reads enough for the parser to see an excess.
    with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
        data = file.read(4 * MAX_CHARACTERS + 1)
    try:
        return parse(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}: line {line} is not {error.encoding}. Save it as UTF-8") from None
    except ParseError as error:
        raise ValueError(f"{name}: {error}") from None


def _write(text: str, name: str | None) -> None:
    if name is None or name == "-":
        sys.stdout.write(text)
    else:
        Path(name).write_text(text, "utf-8")


def _fitted(program: Program, expected: Any, value: Any) -> Any:
    """The literal, with arrays of the parameters' dtypes in place of its lists."""
    if isinstance(expected, tree.Leaf):
        dtype, array = program.body.params[expected.position].dtype, np.asarray(value)
        # NumPy calls a cast from signed to unsigned unsafe, so the values decide below.
        is_unsigned = dtype.kind == "u" and array.dtype.kind == "i"
        if array.size and not (is_unsigned or np.can_cast(array.dtype, dtype, "same_kind")):
            raise TypeError(f"{value!r} does not fit the dtype {dtype}")
        fitted = np.array(value, dtype)
        if dtype.kind in "iu" and not np.array_equal(fitted, array):
            raise OverflowError(f"{value!r} does not fit the dtype {dtype}")
        return fitted if expected.form == "array" else fitted[()]
    parts, given = tree.children(expected), tree.children(value)
    if parts is None or given is None or parts.keys() != given.keys():
        return value
    values = [_fitted(program, part, given[key]) for key, part in parts.items()]
    return tree.assemble(type(expected), list(parts), values)


class _NonFinite(ast.NodeTransformer):
    """`run` prints `nan` and `inf`, so it reads them too."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(float(node.id)) if node.id in ("nan", "inf") else node


def _value(expected: Any, text: str) -> Any:
    if isinstance(expected, str) and text == expected:
        return text
    try:
        if text.endswith(".npy"):
            return np.load(text)
        return ast.literal_eval(_NonFinite().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, ValueError, EOFError):
        if isinstance(expected, str):
            return text
        raise ValueError(f"{text!r} is no Python literal and no .npy file of numbers") from None


def _arguments(program: Program, texts: Sequence[str]) -> tuple[Any, dict[str, Any]]:
    positional, keywords = program.arguments
    if len(texts) != (count := len(positional) + len(keywords)):
        raise TypeError(f"the program takes {count} arguments, not {len(texts)}")
    pairs = zip([*positional, *keywords.values()], texts, strict=True)
    values = [_fitted(program, expected, _value(expected, text)) for expected, text in pairs]
    count = len(positional)
    return tuple(values[:count]), dict(zip(keywords, values[count:], strict=True))


def _opt(options: argparse.Namespace) -> None:
    chosen = [("passes", options.passes)] if options.passes else []
    chosen += [(name, dict(default_pipelines())[name]) for name in options.pipeline]
    pipelines = resolved(default_pipelines() if options.all else chosen)
    start = Stage(_read(options.file))
    *_, last = start, *stages(start, pipelines, finishes=False, checks=True, has_blas=blas)
    _write((as_mlir if options.format == "mlir" else str)(last.program), options.output)


def _run(options: argparse.Namespace) -> None:
    program = _read(options.file)
    args, kwargs = _arguments(program, options.arguments)
    function = partial(evaluate, program) if options.evaluate else jit(program)
    result = function(*args, **kwargs)
    if result is not None:
        print(tree.map_leaves(lambda x: x.tolist() if hasattr(x, "tolist") else x, result))
    values = flat_values(program, args, kwargs)
    for k in program.written:
        print(f"{program.body.params[k].name} = {values[k].tolist()}")


def _export(options: argparse.Namespace) -> None:
    program = _read(options.file)
    args, kwargs = ((), {}) if options.format == "mlir" else _arguments(program, options.arguments)
    _write(export(program, options.format)(*args, **kwargs), options.output)


def _cache(options: argparse.Namespace) -> None:
    entries = cache.entries()
    size = sum(entry.stat().st_size for entry in entries)
    for entry in entries if options.clear else ():
        entry.unlink(missing_ok=True)
    done = "removed " if options.clear else ""
    print(f"{cache.folder()}: {done}{len(entries)} entries, {size / 1e6:.1f} MB")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("qiln", description="Work on programs in .qiln text.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def command(function: Any, text: str, has_file: bool = True) -> argparse.ArgumentParser:
        made = commands.add_parser(function.__name__.lstrip("_"), help=text, description=text)
        made.set_defaults(function=function)
        if has_file:
            made.add_argument("file", help="a program's text, or - for standard input")
        return made

    opt = command(_opt, "verify a program, run passes on it, and print it")
    which = opt.add_mutually_exclusive_group()
    passes = f"with commas between them: {', '.join(PASSES)}"
    which.add_argument("-p", "--passes", action="append", help=passes)
    names = [name for name, _ in default_pipelines()]
    which.add_argument(
        "--pipeline", action="append", default=[], choices=names, help="a standard pipeline"
    )
    which.add_argument("--all", action="store_true", help="all the standard pipelines")
    opt.add_argument("--format", choices=("qiln", "mlir"), default="qiln", help="how to print it")
    run = command(_run, "compile a program, run it, and print its result and writes")
    run.add_argument("--evaluate", action="store_true", help="run it on NumPy, op by op")
    exporting = command(_export, "write a program for another tool")
    exporting.add_argument(
        "-f", "--format", choices=FORMATS, required=True, help="mlir takes no arguments"
    )
    for each in (run, exporting):
        each.add_argument("arguments", nargs="*", help=_ARGUMENTS)
    for each in (opt, exporting):
        each.add_argument("-o", "--output", help="a file to write, in place of standard output")
    listing = command(_cache, "show the disk cache of machine code", has_file=False)
    listing.add_argument("--clear", action="store_true", help="remove its entries")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse takes an argument such as -1e3 for an unknown option, so those are added back.
    options, rest = parser.parse_known_args(arguments)
    if rest:
        if not hasattr(options, "arguments") or any(text.startswith("--") for text in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        options.arguments += rest
    try:
        options.function(options)
    except Exception as error:
        print(f"qiln: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    return 0
