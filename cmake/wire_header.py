"""Writes the shim's wire.h from quota/wire.py: python wire_header.py WIRE_PY WIRE_H"""

import ctypes
import enum
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Structures that live in the shared page, where another process writes while the shim reads.
SHARED = {"Share", "Row", "Page"}


def constant(name: str, value: object) -> str:
    if isinstance(value, tuple):
        text = ", ".join(f'"{item}"' for item in value)
    else:
        text = f'"{value}"' if isinstance(value, str) else f"UINT64_C({value})"
    return f"#define WIRE_{name} {text}"


def enumeration(members: type[enum.IntEnum] | type[enum.IntFlag]) -> Iterator[str]:
    yield f"enum wire_{members.__name__.lower()} {{"
    for member in members:
        yield f"    {members.__name__.upper()}_{member.name} = {member.value},"
    yield "};"


def structure(layout: Any) -> Iterator[str]:
    tag = f"struct wire_{layout.__name__.lower()}"
    yield f"{tag} {{"
    for name, field in layout._fields_:
        length = ""
        if issubclass(field, ctypes.Array):
            field, length = field._type_, f"[{field._length_}]"
        if issubclass(field, ctypes.Structure):
            kind = f"struct wire_{field.__name__.lower()}"
        else:
            kind = ("_Atomic " if layout.__name__ in SHARED else "") + f"uint{8 * ctypes.sizeof(field)}_t"
        yield f"    {kind} {name}{length};"
    yield "};"
    yield f'_Static_assert(sizeof({tag}) == {ctypes.sizeof(layout)}, "differs from wire.py");'


def header(names: dict[str, Any]) -> Iterator[str]:
    yield "/* Generated from quota/wire.py, which explains every name. */"
    yield "#pragma once"
    yield "#include <stdint.h>"
    for name, value in names.items():
        if name.isupper() and name[0] != "_" and isinstance(value, int | str | tuple):
            yield constant(name, value)
        elif isinstance(value, type) and issubclass(value, enum.IntEnum | enum.IntFlag):
            yield from enumeration(value)
        elif isinstance(value, type) and issubclass(value, ctypes.Structure):
            yield from structure(value)


if __name__ == "__main__":
    source, target = sys.argv[1], Path(sys.argv[2])
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(Path(source).resolve().parents[1] / "src"))  # for the table of options
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text("\n".join(header(runpy.run_path(source))) + "\n")
