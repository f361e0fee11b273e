"""What a card can be other than plain, healthy and discrete, and what follows from each such trait.

The broker reads a card's traits in `broker/cards/card.py`. All else asks this table what they mean.
"""

from collections.abc import Iterable
from typing import NamedTuple

MIG = "mig"
PROHIBITED = "prohibited"
DENIED = "denied"
EXCLUSIVE = "exclusive"
MPS = "mps"
INTEGRATED = "integrated"
NUMA = "numa"
NO_MEMORY_FIGURE = "no_memory_figure"
NO_NVML = "no_nvml"
UNMEASURED = "unmeasured"

Traits = frozenset[str]


class Trait(NamedTuple):
    meaning: str
    advice: str  # `{index}` is the card's
    is_refused: bool = False
    no_pools: str | None = None  # why the broker takes no context there


TRAITS = {
    MIG: Trait(
        "MIG is on, and gpuquota shares only whole cards",
        "Use MIG's own limits there, or turn it off: sudo nvidia-smi -i {index} -mig 0",
        is_refused=True,
    ),
    PROHIBITED: Trait(
        "its compute mode is prohibited",
        "Allow CUDA there with: sudo nvidia-smi -i {index} -c DEFAULT",
        is_refused=True,
    ),
    DENIED: Trait(
        "NVML has no permission to read it",
        "Let the broker's user open its /dev/nvidia* file, and check that MIG is off: nvidia-smi -i {index}",
        is_refused=True,
    ),
    EXCLUSIVE: Trait(
        "exclusive-process mode: one job at a time, of one process",
        "To share it: sudo nvidia-smi -i {index} -c DEFAULT",
        no_pools="the card is exclusive",  # our context would take it from its one job
    ),
    MPS: Trait(
        "under MPS: idle time is unknown, and contexts may be estimated", "Limits hold, with direct memory."
    ),
    # On the next four, a self-test could not see a slab come back.
    INTEGRATED: Trait(
        "its memory is the host's: its size comes from CUDA and its use from the host, page cache aside",
        "Limits hold. What programs take as host memory counts as unmanaged, so leave headroom for it.",
        no_pools="the card's memory is the host's",
    ),
    NUMA: Trait(
        "the system keeps freed pages on it: its use is what NVML's processes have",
        "Limits hold. Run the broker where it sees every process.",
        no_pools="the system keeps freed pages on the card",
    ),
    NO_MEMORY_FIGURE: Trait(
        "NVML has no memory figure: its size comes from CUDA, and its use is what NVML's processes have",
        "Limits hold. Run the broker where it sees every process.",
        no_pools="NVML has no memory figure",
    ),
    NO_NVML: Trait(
        "there is no NVML: CUDA describes it, contexts are estimated, and idle time is unknown",
        "Limits hold. Check nvidia-smi. In a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES.",
        no_pools="there is no NVML",
    ),
    UNMEASURED: Trait(
        "its use is unknown, so memory outside jobs may be promised",
        "Set `headroom` to what other programs use there.",
    ),
}


def described(traits: Iterable[str]) -> list[Trait]:
    """In the table's order, and without those that only a later release knows."""
    present = set(traits)
    return [trait for name, trait in TRAITS.items() if name in present]


def refusal(traits: Iterable[str]) -> Trait | None:
    """What keeps every job off the card, until someone changes it."""
    return next((trait for trait in described(traits) if trait.is_refused), None)


def notes(traits: Iterable[str]) -> list[str]:
    """How a card that is served differs from a plain one."""
    return [] if refusal(traits) else [trait.meaning for trait in described(traits)]


def why_no_pools(traits: Iterable[str]) -> str | None:
    if refusal(traits):
        return "the card is not served"
    return next((trait.no_pools for trait in described(traits) if trait.no_pools), None)


def why_no_parking(traits: Iterable[str]) -> str | None:
    """A wake needs a plain card, whose free memory NVML can show."""
    return next(
        (f"only plain cards park jobs, and here {trait.meaning}" for trait in described(traits)), None
    )


def problem_phrase(traits: Iterable[str]) -> str:
    """What goes between a card and its problem."""
    return "cannot be used" if refusal(traits) else "cannot be read"
