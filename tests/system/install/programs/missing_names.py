"""Prints each name of the standard library that the installed gpuquota uses and this Python lacks."""

import ast
import importlib
import sys
from pathlib import Path

import gpuquota

# What these hold depends on the C library that Python was built against.
MODULES = ("errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "termios", "time")


def names_used(tree):
    nodes = list(ast.walk(tree))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id=module)) if module in imported:
                yield module, node.attr
            case ast.ImportFrom(module=module):
                yield from ((module, alias.name) for alias in node.names)


sources = sorted(Path(gpuquota.__file__).parent.rglob("*.py"))
if len(sources) < 100:
    sys.exit(f"the package was not found at {gpuquota.__file__}")
for source in sources:
    for module, name in names_used(ast.parse(source.read_text())):
        if module in MODULES and not hasattr(importlib.import_module(module), name):
            print(f"{source}: {module}.{name}")
