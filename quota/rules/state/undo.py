"""Notes every change to the ledger, so that an event that meets a fault can be taken back whole.

The ledger's classes derive from `Undoable`. A dict or a list that is put in one of their fields is replaced
by a copy that notes its changes too. Anything else in a field, or in such a dict or list, must never change.
`tests/rules/test_faults.py` cuts events short at random, and would notice.
"""

from collections.abc import Callable
from typing import Any

# An object, a field and its old value; a dict, None and a key that is new; or a dict or list, "" and a copy.
Change = tuple[Any, str | None, Any]

_UNSET = object()
_set = object.__setattr__
# Of the current event. There is only ever one, since the rules run on one thread and call nobody.
_changes: list[Change] | None = None
_copied: set[int] = set()


def begin() -> list[Change]:
    """The list fills until `end`."""
    global _changes
    _changes = []
    return _changes


def end() -> None:
    global _changes
    _changes = None
    _copied.clear()


def revert(changes: list[Change]) -> None:
    for target, name, old in reversed(changes):
        if name:
            _set(target, name, old)
        elif name is None:
            dict.pop(target, old, None)  # it may have been deleted again since
        elif isinstance(target, dict):
            dict.clear(target)
            dict.update(target, old)
        else:
            list.__setitem__(target, slice(None), old)


def _noting(methods: str) -> Callable[[type], type]:
    def noted(method: Callable[..., Any]) -> Callable[..., Any]:
        def change(self: Any, *arguments: Any, **keywords: Any) -> Any:
            if _changes is not None and id(self) not in _copied:
                _copied.add(id(self))
                _changes.append((self, "", self.copy()))
            return method(self, *arguments, **keywords)

        return change

    def decorate(subclass: type) -> type:
        for name in methods.split():
            setattr(subclass, name, noted(getattr(subclass, name)))
        return subclass

    return decorate


@_noting("_replace __delitem__ __ior__ clear pop popitem setdefault update")
class _Dict(dict[Any, Any]):
    __slots__ = ()
    _replace = dict.__setitem__

    def __setitem__(self, key: Any, value: Any) -> None:
        """A new key needs no copy, which would make each new process cost as much as there are."""
        if key in self:
            return self._replace(key, value)
        if _changes is not None:
            _changes.append((self, None, key))
        dict.__setitem__(self, key, value)


@_noting("__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove reverse sort")
class _List(list[Any]):
    __slots__ = ()


class ScratchDict(dict[Any, Any]):
    """Notes nothing, which is quicker: for what its owner empties after every event."""


class ScratchList(list[Any]):
    """The same."""


_NOTING: dict[type, type] = {dict: _Dict, list: _List}


class Undoable:
    __slots__ = ()

    def _assign(self, name: str, value: object) -> None:
        old = getattr(self, name, _UNSET)
        if old is not value:
            if _changes is not None and old is not _UNSET:
                _changes.append((self, name, old))
            noting = _NOTING.get(type(value))
            _set(self, name, value if noting is None else noting(value))

    __setattr__ = _assign  # not a `def`, or a type checker would allow a field that does not exist


def fields_of(thing: Undoable) -> dict[str, Any]:
    slots: tuple[str, ...] = thing.__slots__
    return {name: getattr(thing, name) for name in slots} or dict(vars(thing))
