"""What a process says of itself in its HELLO. See `wire.HELLO_KEYS`."""

from dataclasses import dataclass

from gpuquota.quota import tree
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.options import Options
from gpuquota.quota.sizes import Size, parse_limit
from gpuquota.quota.text import MAX_NAME_CHARS, printable
from gpuquota.quota.values import parse_token
from gpuquota.quota.wire import HELLO_NAMES, HELLO_VARIABLES


@dataclass(frozen=True, slots=True)
class Greeting:
    options: Options
    token: str
    place: str  # see `tree.place_of`
    job_limit: Size | None
    job_name: str | None
    job_pid: int | None
    is_rank: bool  # of a distributed launch
    gpu_count: int | None  # how many its CUDA sees
    alone: bool  # it sees one GPU, and is no rank
    resume: str
    has_many_claims: bool  # of Kubernetes


@dataclass(frozen=True, slots=True)
class Sight:
    """What a PLACE says of the process's cards, with the entries' keys."""

    variable: str | None  # visible: CUDA_VISIBLE_DEVICES
    given: tuple[str, ...]  # given: what gpuquota wrote there for its job, or for a job above it
    is_surveyed: bool  # surveyed: its driver was asked for the next two
    cards: tuple[str, ...] | None  # cards: those that it can open
    shown: str | None  # shown: the variable with UUIDs for its numbers


def parse_greeting(text: bytes) -> Greeting:
    """Raises InvalidValue."""
    values = _entries(text)
    if values.get("too_long"):
        raise InvalidValue("the job's GPUQUOTA_ variables are too long together. Check what they are set to")
    environ = {
        name: values[key] for key, name in zip(HELLO_VARIABLES, HELLO_NAMES, strict=True) if key in values
    }
    token = values.get("job", "")
    if (place := tree.place_of(environ)) == tree.OWN:
        tree.leave_parent(environ)
    return Greeting(
        options=Options.from_variables(environ),
        token=_token(token) if token.strip() else "",
        place=place,
        job_limit=_size_or_none(values.get("job_limit", "")),
        job_name=printable(values.get("job_name", "").strip(), MAX_NAME_CHARS) or None,
        job_pid=_number_or_none(values.get("job_pid", "")),
        is_rank=values.get("ranked") == "1",
        gpu_count=_number_or_none(values.get("gpus", "")),
        alone=values.get("gpus", "1") == "1" and values.get("ranked") != "1",
        resume=values.get("resume", ""),
        has_many_claims="many_claims" in values,
    )


def parse_sight(text: bytes) -> Sight:
    values = {key: printable(value, len(value)) for key, value in _entries(text).items()}
    return Sight(
        variable=values.get("visible"),
        given=tuple(values.get("given", "").replace(",", " ").split()),
        is_surveyed="surveyed" in values,
        cards=tuple(values["cards"].split(",")) if "cards" in values else None,
        shown=values.get("shown", values.get("visible")),
    )


def _entries(text: bytes) -> dict[str, str]:
    entries = (entry.partition("=") for entry in text.decode(errors="surrogateescape").split("\0"))
    return {key: value for key, _, value in entries}


def _token(text: str) -> str:
    try:
        return parse_token(text)
    except InvalidValue as error:
        raise InvalidValue(f"GPUQUOTA_JOB: {error}") from None


def _number_or_none(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 10 else None


def _size_or_none(text: str) -> Size | None:
    """A parent's bad limit does not stop a child that has a good one."""
    try:
        return parse_limit(text)
    except InvalidValue:
        return None
