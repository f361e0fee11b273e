"""All that a ledger holds, as plain values to compare. It knows nothing of how the rules undo a change."""

import dataclasses
import enum

import msgspec

OF_AN_EVENT = {"rows", "turn", "now", "epoch"}  # not what the ledger remembers


def snapshot(ledger):
    objects, numbers = [ledger], {id(ledger): 0}

    def plain(value):
        if value is None or isinstance(value, str | bytes | int | float | enum.Enum):
            return value
        if isinstance(value, dict):
            return [(plain(key), plain(each)) for key, each in value.items()]
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(map(plain, value))
        if id(value) not in numbers:
            numbers[id(value)] = len(objects)
            objects.append(value)
        return f"object {numbers[id(value)]}"

    def fields(thing):
        if isinstance(thing, msgspec.Struct):
            return thing.__struct_fields__
        if dataclasses.is_dataclass(thing):
            return [field.name for field in dataclasses.fields(thing)]
        return getattr(thing, "__slots__", ()) or vars(thing).keys() - OF_AN_EVENT

    return [{name: plain(getattr(thing, name)) for name in sorted(fields(thing))} for thing in objects]
