"""Code, saved as the source of the top-level statement that it is in."""

import __future__

import ast
import dis
import io
import re
import sys
import warnings
from collections.abc import Iterator
from functools import cached_property
from types import CodeType
from typing import Any

from ..protocol import FINAL_ANSWER, UNLESS_STOPPING
from .format import Call, Load, LoadError, builder

_STRING_ANNOTATIONS = __future__.annotations.compiler_flag


class Step:
    """A step that is being saved from."""

    def __init__(self, filename: str, text: str, codes: list[CodeType]) -> None:
        self._filename, self._text, self._codes = filename, text, codes
        self._excerpts: dict[int, Call] = {}
        self._located: dict[int, Call] = {}

    @cached_property
    def statements(self) -> list[ast.stmt]:
        tree: ast.Module = compile_quietly(self._text, self._filename, ast.PyCF_ONLY_AST)
        return tree.body

    def locate(self, code: CodeType) -> Call | None:
        """What loads as `code`, if it was compiled from this step."""
        if id(code) not in self._located:
            name, line = code.co_name, code.co_firstlineno
            rivals = _find_codes(self._codes, name, line)
            for index, rival in enumerate(rivals):
                place = name, line, index, len(rivals)
                self._located[id(rival)] = Call(build_code, self.excerpt(line), *place)
        return self._located.get(id(code))

    def excerpt(self, line: int) -> Call:
        """What loads as the compiled statement around a line, with any that share its lines."""
        start = end = 0
        for statement in self.statements:
            if statement.lineno > end:
                if end >= line:
                    break
                start = end
            end = statement.end_lineno or end
        if start not in self._excerpts:
            text = "".join(_lines(self._text)[start:end])
            body = text.lstrip("\n")
            first_line = 1 + start + len(text) - len(body)
            future = bool(self._codes[0].co_flags & _STRING_ANNOTATIONS)
            place = self._filename, first_line
            self._excerpts[start] = Call(build_statement, *place, body, future, self._can_answer)
        return self._excerpts[start]

    @cached_property
    def _can_answer(self) -> bool:
        """Whether the host sent calls of `final_answer` to the tool. In a notebook it does not."""
        codes = (code for root in self._codes for _, code in _nested(root))
        return any(FINAL_ANSWER in code.co_names for code in codes)


@builder("statement")
def build_statement(
    load: Load,
    filename: str,
    first_line: int,
    text: str,
    string_annotations: bool,
    can_answer: bool,
) -> CodeType:
    filename = _loaded_name(filename)
    flags = _STRING_ANNOTATIONS if string_annotations else 0
    try:
        tree = compile_quietly("\n" * (first_line - 1) + text, filename, ast.PyCF_ONLY_AST)
        _rewrite(tree, can_answer)
        code: CodeType = compile_quietly(tree, filename, flags)
    except SyntaxError as error:
        python, line = "{}.{}".format(*sys.version_info), (error.text or "").strip()
        raise LoadError(f"Python {python} cannot compile `{line}`: {error.msg}") from None
    # The statements that were saved from one step are put back on their lines.
    lines, added = _lines(load.scope.sources.texts.get(filename, "")), _lines(text)
    lines += ["\n"] * (first_line - 1 - len(lines))
    lines[first_line - 1 : first_line - 1 + len(added)] = added
    load.scope.sources.add(filename, "".join(lines), code)
    return code


@builder("code")
def build_code(_: Load, statement: CodeType, name: str, line: int, index: int, of: int) -> CodeType:
    rivals = _find_codes([statement], name, line)
    if len(rivals) != of:
        raise LoadError(f"this Python compiles line {line} of {statement.co_filename} differently")
    return rivals[index]


def compile_quietly(source: str | ast.Module, filename: str, flags: int = 0) -> Any:
    # Any warning was given when the step ran.
    with warnings.catch_warnings(action="ignore"):
        return compile(source, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)


def _lines(text: str) -> list[str]:
    return io.StringIO(text).readlines()


def _loaded_name(filename: str) -> str:
    """`<step 3, saved>`, then `<step 3, saved x2>`: the loader may have a step 3 of its own."""
    if match := re.fullmatch(r"(.*), saved(?: x(\d+))?>", filename):
        return f"{match[1]}, saved x{int(match[2] or 1) + 1}>"
    return f"{filename[:-1]}, saved>"


def _find_codes(roots: list[CodeType], name: str, line: int) -> list[CodeType]:
    """The code with this name that starts on this line, from left to right."""
    found = [
        (parent, code)
        for root in roots
        for parent, code in _nested(root)
        if code.co_firstlineno == line and code.co_name == name
    ]
    if len(found) == 1:
        return [found[0][1]]
    # The order of constants differs between versions. The order of columns does not.
    wanted = {id(code) for _, code in found}
    by_column = {
        instruction.positions.col_offset or 0: instruction.argval
        for parent in {id(parent): parent for parent, _ in found}.values()
        for instruction in dis.get_instructions(parent)
        if id(instruction.argval) in wanted and instruction.positions
    }
    return [by_column[column] for column in sorted(by_column)]


def _nested(parent: CodeType) -> Iterator[tuple[CodeType, CodeType]]:
    for constant in parent.co_consts:
        if type(constant) is CodeType:
            yield parent, constant
            yield from _nested(constant)


def _rewrite(tree: ast.Module, can_answer: bool) -> None:
    """Repeats the edits that the host makes inside functions, in `src/step/rules.rs`."""
    pending: list[tuple[ast.AST, bool]] = [(tree, not can_answer)]
    while pending:
        node, shadowed = pending.pop()
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                parameters = (each for each in ast.walk(node.args) if isinstance(each, ast.arg))
                shadowed |= any(each.arg == "final_answer" for each in parameters)
            case ast.Call(func=ast.Name(id="final_answer") as callee) if not shadowed:
                callee.id = FINAL_ANSWER
            case ast.ExceptHandler(type=caught) if caught is None or _catches_exit(caught):
                guard = ast.copy_location(ast.Name(UNLESS_STOPPING, ast.Load()), node)
                node.type = ast.copy_location(ast.Call(guard, [caught] if caught else [], []), node)
        pending += ((child, shadowed) for child in ast.iter_child_nodes(node))


def _catches_exit(caught: ast.expr) -> bool:
    names = (node.id for node in ast.walk(caught) if isinstance(node, ast.Name))
    return not {"BaseException", "SystemExit"}.isdisjoint(names)
