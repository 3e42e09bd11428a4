"""Reads an object's attributes without running any of its code."""

from collections.abc import Iterator
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

from piper.frontends.watching.slots import Getter


def is_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__")


def namespace(node: Any) -> dict[str, Any] | None:
    try:
        attributes = object.__getattribute__(node, "__dict__")
    except (AttributeError, TypeError):
        return None
    return attributes if isinstance(attributes, dict) else None


def _members(kind: type) -> list[Any]:
    """The descriptors of its `__slots__`."""
    classes = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    return [x for each in classes for x in each.values() if isinstance(x, MemberDescriptorType)]


def attributes(node: Any) -> Iterator[tuple[Getter, Any, str, Any]]:
    """Each attribute of `node`, with how to read it again: (getter, holder, name, value)."""
    entries = namespace(node) or {}
    for name, value in list(entries.items()):
        yield dict.get, entries, name, value
    for member in _members(type(node)):
        with suppress(AttributeError):  # it is unset
            yield object.__getattribute__, node, member.__name__, member.__get__(node)
