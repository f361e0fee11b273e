"""Which card a name means: in `--device`, in CUDA_VISIBLE_DEVICES and in the config alike."""

from collections.abc import Iterable
from typing import Protocol, TypeVar


class _Card(Protocol):
    index: int
    uuid: str


C = TypeVar("C", bound=_Card)


def find_card(cards: Iterable[C], name: str) -> C | None:
    """By index, or by UUID or the start of just one, as CUDA takes them."""
    found = _matches(cards, name)
    return found[0] if len(found) == 1 else None


def ambiguity(cards: Iterable[_Card], name: str) -> str:
    """For the end of a message that there is no such card, in case there are too many."""
    count = len(_matches(cards, name))
    return f" ({count} UUIDs start like that)" if count > 1 else ""


def _matches(cards: Iterable[C], name: str) -> list[C]:
    name = name.strip().lower()
    if name.startswith("gpu-"):
        return [card for card in cards if card.uuid.lower().startswith(name)]
    return [card for card in cards if name and str(card.index) == (name.lstrip("0") or "0")]
