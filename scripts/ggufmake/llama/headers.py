"""Reads the C declarations of a tree's headers into plain data, from which bindings.py makes calls that fit it.

A type is a name, or one of ["pointer", TYPE], ["array", TYPE, LENGTH], ["function", RESULT, [TYPE, ...]], and
["struct" or "union", [[FIELD, TYPE], ...]].
"""

import ctypes
import operator
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast, c_parser

from ggufmake.llama import toolchain
from ggufmake.llama.bindings import PRIMITIVES, Declarations
from ggufmake.llama.tree import Tree

FOLDERS = ("include", "ggml/include", "tools/mtmd")
SYSTEM_HEADER = re.compile(r"#\s*include\s*<(\w+\.h)>")
# The system's own headers are full of compiler extensions. Empty ones stand in, and these lines name their types.
STANDARD_TYPES = [name for name in PRIMITIVES if name.endswith("_t") or name == "bool"]
PRELUDE = "".join(f"typedef int {name};\n" for name in STANDARD_TYPES) + "typedef struct FILE FILE;\n"
UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "~": operator.invert}
BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "<<": operator.lshift, "|": operator.or_}
BINARY["/"] = lambda left, right: int(left / right)


def _preprocessed(tree: Tree, wanted: Iterable[str]) -> str:
    folders = [tree.folder / name for name in FOLDERS]
    texts = (path.read_text(errors="replace") for folder in folders for path in folder.glob("*.h"))
    with tempfile.TemporaryDirectory() as stand_ins:
        for name in {name for text in texts for name in SYSTEM_HEADER.findall(text)}:
            Path(stand_ins, name).touch()
        options = ["-E", "-P", "-undef", "-nostdinc", "-D__attribute__(x)=", *(f"-I{f}" for f in (*folders, stand_ins))]
        program = "".join(f'#include "{name}"\n' for name in wanted)
        command = [*toolchain.compiler("CC"), *options, "-xc", "-"]
        result = subprocess.run(command, input=program, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise tree.unfamiliar(f"its headers do not compile ({result.stderr.strip()[-300:]})")
    return PRELUDE + result.stdout


class _Reader:
    def __init__(self) -> None:
        self.found: Declarations = {"constants": {}, "types": {}, "functions": {}}

    def _number(self, node: Any) -> int | None:
        """None for what is not plain arithmetic. That matters only if we come to use it."""
        match node:
            case c_ast.Constant() if "int" in node.type:
                digits = node.value.rstrip("uUlL")
                return int(digits, 8 if re.fullmatch(r"0\d+", digits) else 0)
            case c_ast.ID():
                return self.found["constants"].get(node.name)
            case c_ast.UnaryOp() if node.op in UNARY and (value := self._number(node.expr)) is not None:
                return int(UNARY[node.op](value))
            case c_ast.UnaryOp(op="sizeof", expr=c_ast.Typename()):
                primitive = PRIMITIVES.get(str(self._type(node.expr)))
                return ctypes.sizeof(primitive) if primitive else None
            case c_ast.BinaryOp() if node.op in BINARY:
                left, right = self._number(node.left), self._number(node.right)
                return None if left is None or right is None else int(BINARY[node.op](left, right))
        return None

    def _enum(self, node: Any) -> str:
        following: int | None = 0
        for member in node.values.enumerators if node.values else ():
            if (value := self._number(member.value) if member.value else following) is not None:
                self.found["constants"][member.name] = value
            following = None if value is None else value + 1
        return "int"

    def _record(self, node: Any) -> Any:
        kind = "struct" if isinstance(node, c_ast.Struct) else "union"
        if node.decls is None:
            return node.name
        # llama-cpp-python, which runs the same code of ours, calls a nameless union `value`.
        fields = [
            [field.name or "value", "bit field" if field.bitsize else self._type(field.type)] for field in node.decls
        ]
        if not node.name:
            return [kind, fields]
        self.found["types"][node.name] = [kind, fields]
        return node.name

    def _type(self, node: Any) -> Any:
        match node:
            case c_ast.IdentifierType():
                return " ".join(node.names)
            case c_ast.Enum():
                return self._enum(node)
            case c_ast.Struct() | c_ast.Union():
                return self._record(node)
            case c_ast.PtrDecl():
                return ["pointer", self._type(node.type)]
            case c_ast.ArrayDecl():
                element = self._type(node.type)
                return ["array", element, self._number(node.dim)] if node.dim else ["pointer", element]
            case c_ast.FuncDecl():
                given = [each for each in (node.args.params if node.args else ()) if hasattr(each, "type")]
                parameters = [kind for kind in map(self._type, given) if kind != "void"]
                return ["function", self._type(node.type), parameters]
        return self._type(node.type)

    def read(self, node: Any) -> None:
        if isinstance(node, c_ast.Typedef) and node.name not in STANDARD_TYPES:
            if (kind := self._type(node.type)) != node.name:
                self.found["types"][node.name] = kind
        elif isinstance(node, c_ast.Decl):
            kind = self._type(node.type)
            if isinstance(node.type, c_ast.FuncDecl):
                self.found["functions"][node.name] = kind


def declarations(tree: Tree, wanted: Iterable[str]) -> Declarations:
    reader = _Reader()
    try:
        for node in CParser().parse(_preprocessed(tree, wanted)).ext:
            reader.read(node)
    except c_parser.ParseError as error:
        raise tree.unfamiliar(f"its headers cannot be read ({error})") from None
    return reader.found
