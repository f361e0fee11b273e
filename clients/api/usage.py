"""What a job uses, as its own code asks for it."""

import os
from typing import Self

import msgspec

from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.quota import messages, tree
from gpuquota.quota.errors import NoSuchJob
from gpuquota.quota.sizes import parse_limit


class Usage(msgspec.Struct, frozen=True):
    """One job at one moment. Sizes are summed over its GPUs; `gpus` has them for each."""

    id: str | None  # none until the job is admitted to a GPU
    name: str
    limit_bytes: int
    request_bytes: int
    used_bytes: int = 0
    peak_bytes: int = 0
    pooled_bytes: int = 0
    spilled_bytes: int = 0
    denials: int = 0
    gpus: tuple[messages.ShareStatus, ...] = ()
    parked_bytes: int = 0

    @property
    def free_bytes(self) -> int:
        """The room under the limit. What lies above the request is there only while nobody else needs it."""
        return max(0, self.limit_bytes - self.used_bytes)

    @classmethod
    def of(cls, job: messages.JobStatus) -> Self:
        fields = [name for name in cls.__struct_fields__ if name.endswith("_bytes")]
        sums = {name: sum(getattr(share, name) for share in job.gpus) for name in fields}
        return cls(id=job.id, name=job.name, denials=job.denials, gpus=tuple(job.gpus), **sums)


def usage() -> Usage:
    """What this process's job uses. Raises NoSuchJob if the process has no limit."""
    if not any(os.environ.get(f"GPUQUOTA_{key}") for key in ("LIMIT", "ALLOCATOR", "JOB")):
        raise NoSuchJob("this process has no limit. Set GPUQUOTA_LIMIT, or call gpuquota.limit() first")
    control = Control(Rendezvous())
    # The broker knows a process from its first CUDA call. Until then the token names the job it will join.
    for token in (None, *_inherited_token()):
        try:
            job = control.call(messages.GetUsage(token), messages.JobReply).job
        except NoSuchJob:
            continue
        if job.gpus:
            return Usage.of(job)
    return _before_admission(control)


def _inherited_token() -> list[str]:
    return [os.environ["GPUQUOTA_JOB"]] if tree.place_of(os.environ) == tree.SHARED else []


def _before_admission(control: Control) -> Usage:
    """Nothing is in use, and the limit is what the variables would mean on the first card."""

    def size_bytes(text: str | None) -> int:
        if not text:
            return 0
        size = parse_limit(text)
        if size.unit == "B":
            return size.amount
        cards = control.call(messages.GetStatus(), messages.StatusReply).status.gpus
        return size.of(cards[0].capacity_bytes) if cards else 0

    limit = os.environ.get("GPUQUOTA_LIMIT")
    name = os.environ.get("GPUQUOTA_NAME") or os.environ.get("GPUQUOTA_JOB_NAME", "")
    request = os.environ.get("GPUQUOTA_REQUEST") or (None if limit and parse_limit(limit).is_auto else limit)
    limit_bytes, request_bytes = size_bytes(limit), size_bytes(request)
    return Usage(None, name, limit_bytes, min(request_bytes, limit_bytes or request_bytes))
