"""Reads data from a later release, which may hold words and fields that our types lack.

The type is widened to fit the data: a `Literal` becomes `str`, and a struct becomes a subclass with the
new fields. So what is new is printed, indexed and copied by the same code as the rest.
"""

import functools
import itertools
import operator
import re
from types import GenericAlias, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

import msgspec

Known = TypeVar("Known")

_UNFIT = re.compile(r'["\\\x00-\x1f]')  # msgspec takes none of these in a field's name


def read(data: object, kind: type[Known]) -> Known:
    """As `msgspec.convert`, for decoded JSON. A known field of the wrong type is still a ValidationError."""
    return cast(Known, msgspec.convert(data, _widened(kind, [data])))


def _widened(kind: Any, values: list[Any]) -> Any:
    """A type for all the values at once, since the items of a list share one."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is list:
        items = [item for value in values if isinstance(value, list) for item in value]
        return GenericAlias(list, _widened(arguments[0], items))
    if origin in (Union, UnionType):
        return functools.reduce(operator.or_, (_widened(member, values) for member in arguments))
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return _widened_struct(kind, [value for value in values if isinstance(value, dict)])
    return str if origin is Literal else kind


def _widened_struct(kind: type[msgspec.Struct], objects: list[dict[str, Any]]) -> type:
    fields = msgspec.structs.fields(kind)
    known = {kind.__struct_config__.tag_field, *(field.name for field in fields)}
    keys = [key for key in dict.fromkeys(itertools.chain.from_iterable(objects)) if key not in known]
    for key, each in itertools.product(filter(_UNFIT.search, keys), objects):
        each[_UNFIT.sub("?", key)] = each.pop(key, None)
    types = tuple(_widened(field.type, [each.get(field.name) for each in objects]) for field in fields)
    return _subclass(kind, types, tuple(dict.fromkeys(_UNFIT.sub("?", key) for key in keys)))


@functools.lru_cache(maxsize=256)  # structs are equal only if their class is the same
def _subclass(kind: type[msgspec.Struct], types: tuple[Any, ...], keys: tuple[str, ...]) -> type:
    declare: Any = msgspec.field  # its stubs allow only one of the two, though either may be NODEFAULT
    fields = [
        (field.name, wide, declare(default=field.default, default_factory=field.default_factory))
        for field, wide in zip(msgspec.structs.fields(kind), types, strict=True)
    ]
    names = {key if _can_be_attribute(kind, key) else f"_{at}": key for at, key in enumerate(keys)}
    namespace = {
        "unknown_keys": keys,
        "__reduce__": lambda self: (read, (msgspec.to_builtins(self), kind)),  # pickle finds classes by name
    }
    return msgspec.defstruct(
        kind.__name__,
        [*fields, *((name, Any, None) for name in names)],
        bases=(kind,),
        rename=names,
        namespace=namespace,
    )


def _can_be_attribute(kind: type, key: str) -> bool:
    return key.isidentifier() and not key.startswith("_") and not hasattr(kind, key)
