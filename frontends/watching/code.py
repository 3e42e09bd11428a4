"""What a function's code names, and whose code it is."""

import dis
import functools
import sys
import sysconfig
from types import CodeType
from typing import NamedTuple

_LIBRARIES = (sysconfig.get_path("stdlib"), "<frozen")


class Names(NamedTuple):
    """What a function's code names."""

    variables: tuple[str, ...]
    """The globals that it reads, and the modules that it imports."""
    attributes: frozenset[str]
    """The attributes that it reads, and its strings, which may be keys or go to `getattr`."""


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    """What `code` names, that of the functions inside it included."""
    variables, attributes = list[str](), set[str]()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME"):
            variables.append(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            variables += names_in(constant).variables
            attributes |= names_in(constant).attributes
        items = constant if isinstance(constant, tuple) else (constant,)
        attributes.update(each for each in items if isinstance(each, str))
    return Names(tuple(dict.fromkeys(variables)), frozenset(attributes))


def package_of(module: object) -> str:
    """The first part of a module's name."""
    return str(module).partition(".")[0]


def is_library(module: object) -> bool:
    """Whether the module with this name is installed, and so not the user's own."""
    loaded = sys.modules.get(str(module))
    path = str(getattr(loaded, "__dict__", {}).get("__file__") or "")
    is_installed = path.startswith(_LIBRARIES) or "-packages/" in path
    is_built_in = not path and package_of(module) in sys.stdlib_module_names
    return module != "__main__" and (is_installed or is_built_in or package_of(module) == "piper")


def is_machinery(kind: type) -> bool:
    """Whether the class's methods read nothing that a user would set."""
    package = package_of(kind.__module__)
    is_standard = package in sys.stdlib_module_names and is_library(kind.__module__)
    return (
        is_standard and package != "collections"
    ) or kind.__module__ == "torch.nn.modules.module"
