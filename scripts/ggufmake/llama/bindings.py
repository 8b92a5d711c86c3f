"""Calls a llama.cpp library as its own headers declare it, so that no structure or constant can mismatch."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from ggufmake.errors import UserError
from ggufmake.llama.tree import Tree

PRIMITIVES: dict[str, Any] = {
    "void": None, "bool": ctypes.c_bool, "char": ctypes.c_char, "unsigned char": ctypes.c_ubyte, "int": ctypes.c_int,
    "unsigned": ctypes.c_uint, "unsigned int": ctypes.c_uint, "long": ctypes.c_long, "float": ctypes.c_float,
    "double": ctypes.c_double, "size_t": ctypes.c_size_t, "uintptr_t": ctypes.c_size_t, "ptrdiff_t": ctypes.c_ssize_t,
    **{f"{sign}int{bits}_t": getattr(ctypes, f"c_{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip


class Declarations(TypedDict):
    """By name. headers.py writes them, and explains how a type is spelt."""

    constants: dict[str, int]
    types: dict[str, Any]
    functions: dict[str, Any]


class Bindings:
    """Its attributes are the headers' constants, types and functions. Every call releases the GIL."""

    def __init__(self, tree: Tree, declared: Declarations, library: Path) -> None:
        self._tree, self._declared, self._library = tree, declared, ctypes.CDLL(str(library))
        self._records: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name in self._declared["constants"]:
            found: Any = self._declared["constants"][name]
        elif name in self._declared["functions"]:
            found = self._function(name)
        else:
            found = self._type(name)
        setattr(self, name, found)
        return found

    def _function(self, name: str) -> Callable[..., Any]:
        function, (_, result, parameters) = self._library[name], self._declared["functions"][name]
        function.restype, function.argtypes = self._type(result), [self._type(each) for each in parameters]

        def call(*arguments: Any) -> Any:
            try:
                if len(arguments) == len(parameters):  # ctypes would let further ones pass
                    return function(*arguments)
            except ctypes.ArgumentError:
                pass
            raise self._tree.unfamiliar(f"its {name} takes other arguments")

        return call

    def _type(self, kind: Any, name: str = "") -> Any:
        match kind:
            case str() if kind in PRIMITIVES:
                return PRIMITIVES[kind]
            case str() if kind in self._declared["types"]:
                return self._records.get(kind) or self._type(self._declared["types"][kind], kind)
            case ["pointer", "char"]:
                return ctypes.c_char_p
            case ["pointer", ["function", result, parameters]]:
                return ctypes.CFUNCTYPE(self._type(result), *map(self._type, parameters))
            case ["pointer", target]:
                return self._pointer_to(target)
            case ["array", element, int(length)]:
                return self._type(element) * length
            case ["struct" | "union" as layout, fields]:
                return self._record(name, ctypes.Structure if layout == "struct" else ctypes.Union, fields)
        raise self._tree.unfamiliar(f"its headers declare no {kind} that ggufmake can read")

    def _pointer_to(self, kind: Any) -> Any:
        """What the headers leave opaque, or what we cannot read, can still be passed around by its address."""
        try:
            return ctypes.POINTER(self._type(kind))
        except UserError:
            return ctypes.c_void_p

    def _record(self, name: str, base: Any, fields: list[list[Any]]) -> Any:
        tree, known = self._tree, {field for field, _ in fields}

        def refuse(_: object, field: str) -> None:
            if field.startswith("_"):
                raise AttributeError(field)
            raise tree.unfamiliar(f"its {name} has no {field}")

        def assign(record: object, field: str, value: object) -> None:
            """ctypes would take an unknown name for a new attribute, and the setting would be lost."""
            if field not in known:
                refuse(record, field)
            base.__setattr__(record, field, value)

        record: Any = type(name or "nameless", (base,), {"__getattr__": refuse, "__setattr__": assign})
        self._records[name] = record  # before its fields, which may point back at it
        try:
            record._fields_ = [(field, self._type(kind)) for field, kind in fields]
        except Exception:
            del self._records[name]
            raise
        return record
