"""What a broker with no jobs would make of the cards, without starting one."""

from collections.abc import Iterator, Sequence

from gpuquota.broker.cards.nvml import CardReading
from gpuquota.broker.core.rows import Members
from gpuquota.quota.config import Config
from gpuquota.quota.devices import ambiguity, find_card
from gpuquota.quota.messages import BrokerStatus, GpuStatus
from gpuquota.quota.rules import inputs
from gpuquota.quota.rules.machine import Rules
from gpuquota.quota.sizes import Size, format_bytes
from gpuquota.quota.text import printable


def gpus(config: Config, cards: Sequence[CardReading]) -> list[GpuStatus]:
    rules = Rules(config, Members(), BrokerStatus(0, ""), epoch=0, salt="")
    for card in cards:
        sizes = card.total_bytes, card.reserved_bytes
        rules.handle(inputs.CardFound(card.uuid, card.index, card.name, *sizes, traits=card.traits), now=0)
    for card in cards:
        if card.problem:
            rules.handle(inputs.SampleFailed(card.uuid, card.problem), now=1)
            continue
        figures = (card.processes or {}).items()
        seen = [inputs.Seen(pid, used_bytes, computes=pid not in card.drawing) for pid, used_bytes in figures]
        rules.handle(inputs.Sampled(card.uuid, 1, card.free_bytes, seen), now=1)
    return rules.status().gpus


def misfits(config: Config, cards: Sequence[CardReading]) -> Iterator[str]:
    """Settings that are valid, but cannot work on these cards or with each other."""
    found = gpus(config, cards)
    served = [gpu for gpu in found if not gpu.problem]
    for gpu in served:
        kept_bytes = sum(
            kept.request.of(gpu.capacity_bytes)
            for kept in config.reservations
            if find_card(found, kept.device) is gpu
        )
        if not gpu.capacity_bytes:
            yield f"headroom: it leaves nothing of GPU {gpu.index} for jobs"
        elif kept_bytes > gpu.capacity_bytes:
            kept, capacity = format_bytes(kept_bytes), format_bytes(gpu.capacity_bytes)
            yield f"reservations: they want {kept} of GPU {gpu.index}, which has {capacity} to give"
    for reservation in config.reservations:
        if find_card(found, reservation.device) is None:
            cause = f"this machine has no GPU {reservation.device}{ambiguity(found, reservation.device)}"
            yield f"reservations.{reservation.name}: {cause}"
    if served:
        yield from _limit_misfits("defaults", config.defaults.limit, config.default_quota_bytes, served)
    for name, options in config.user_defaults.items() if served else ():
        if "limit" in options.texts():
            quota_bytes = config.quota_bytes_of(name)
            yield from _limit_misfits(f"users.{printable(name)}", options.limit, quota_bytes, served)


def _limit_misfits(
    table: str, limit: Size, quota_bytes: int | None, served: list[GpuStatus]
) -> Iterator[str]:
    if limit.is_max or limit.is_auto:  # both are cut to what there is
        return
    fitting = [size for gpu in served if (size := limit.of(gpu.capacity_bytes)) <= gpu.capacity_bytes]
    if not fitting:
        yield f"{table}.limit: no GPU has {limit} to give, so a job that names no limit is refused"
    elif quota_bytes and min(fitting) > quota_bytes:
        quota = "defaults.quota" if table == "defaults" else "that user's quota"
        yield f"{table}.limit: it is above {quota}, so a job that names no limit is refused"
