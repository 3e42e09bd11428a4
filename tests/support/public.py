"""Piper's public names, as `docs/api.md` defines them."""

import inspect
from functools import cached_property

import piper

MODULES = (
    *(piper, piper.costs, piper.schedules, piper.strategies),
    *(piper.viz, piper.frontends, piper.errors),
)


def exported():
    """Every name of a public module, with what it stands for."""
    for module in MODULES:
        names = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
        for name in names:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def is_class(value):
    """Aliases of types, such as `list[int]`, are not."""
    return inspect.isclass(value) and value.__module__.startswith("piper")


def members(cls):
    """The public methods and properties that Piper gives the class, inherited ones included."""
    own = {name for base in cls.__mro__ if is_class(base) for name in vars(base)}
    for name in sorted(name for name in own if name[0] != "_"):
        member = getattr(cls, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        if isinstance(member, property | cached_property) or (
            is_method and member.__name__ == name
        ):
            yield name, member


def documented():
    """Every public function, class, method and property once, under its own name."""
    names = {}
    for name, value in exported():
        is_code = inspect.isfunction(value) or is_class(value)
        if is_code and name.endswith(f".{value.__name__}"):
            names.setdefault(value, name)
    for value, name in names.items():
        yield name, value
        if is_class(value):
            yield from ((f"{name}.{member}", code) for member, code in members(value))
