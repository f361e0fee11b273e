"""A job's options, in one table. CONTRIBUTING.md follows one from the user to the rules.

A row gives the flag of `run`, the keyword of the Python API, the variable that the shim forwards and the
key in the config. A rule reads it as `job.options.NAME`, also after the broker has restarted.

The build imports this to write the shim's header, so it keeps to the standard library.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, TypeVar

from gpuquota.quota import values
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.sizes import parse_limit, parse_size
from gpuquota.quota.values import one_of

T = TypeVar("T")
Default = TypeVar("Default")

# Where an option can be given.
FLAG, KEYWORD, VARIABLE = "flag", "keyword", "variable"  # --time-limit, time_limit=, GPUQUOTA_TIME_LIMIT
DEFAULTS, USERS = "defaults", "users"  # those tables of the config
USUAL = frozenset((FLAG, KEYWORD, VARIABLE))

OPTIONS: dict[str, "Option[Any, Any]"] = {}


class Option(Generic[T, Default]):
    """`parse` raises InvalidValue, and reads back what `spell` writes. With no `metavar` it is a switch."""

    def __init__(
        self,
        parse: Callable[[Any], T],
        default: Default,
        places: Collection[str],
        metavar: str = "",
        help: str = "",
        spell: Callable[[T], str] = str,
        may_be_blank: bool = False,  # as in a script's `--spill "$UNSET"`, which means none
    ) -> None:
        self.parse, self.default, self.places = parse, default, places
        self.metavar, self.help, self.spell, self.may_be_blank = metavar, help, spell, may_be_blank

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.flag, self.variable = name, f"--{name.replace('_', '-')}", f"GPUQUOTA_{name.upper()}"
        OPTIONS[name] = self

    def read(self, value: object) -> T | None:
        return None if value is None or (value == "" and self.may_be_blank) else self.parse(value)

    def __get__(self, options: "Options", owner: type) -> T | Default:
        """Only for an option that was not given: one that was is found in the instance first."""
        return self.default


class Options:
    """The options that were given, parsed. The others read as their defaults. It never changes."""

    # fmt: off
    limit = Option(parse_limit, parse_size("max"), USUAL | {DEFAULTS, USERS},
        "SIZE", "the cap per GPU, context included: 4GiB, 25%, max or auto")
    request = Option(parse_size, None, USUAL | {DEFAULTS, USERS},
        "SIZE", "the guaranteed part of it (default: all)")
    name = Option(values.parse_name, "", USUAL,
        "NAME", "the job's name (default: from the command)")
    wait = Option(values.parse_seconds, None, USUAL,
        "TIME", "give up after 0, 30s, 2h (default: never)", values.spell_seconds)
    gpus = Option(values.parse_gpus, None, USUAL | {DEFAULTS, USERS},
        "N", "how many GPUs, all of them or none (default: 1)")
    device = Option(values.parse_devices, (), {FLAG, KEYWORD},
        "LIST", "these GPUs in this order: indexes as in status, or UUIDs", ",".join)
    device_ids = Option(one_of("a way to name GPUs", "uuid", "index"), "uuid", USUAL | {DEFAULTS, USERS},
        "KIND", "how CUDA_VISIBLE_DEVICES names them: uuid (default) or index", may_be_blank=True)
    placement = Option(one_of("a placement", "spread", "pack"), "spread", USUAL | {DEFAULTS, USERS},
        "KIND", "spread (default): the least busy GPU; pack: the fullest", may_be_blank=True)
    priority = Option(values.parse_priority, "normal", USUAL,
        "LEVEL", "low, normal (default) or high", may_be_blank=True)
    on_limit = Option(one_of("a thing to do at the limit", "fail", "wait"), "fail", USUAL,
        "ACTION", "fail (default), or wait for a resize or for room", may_be_blank=True)
    time_limit = Option(values.parse_time_limit, None, USUAL,
        "TIME", "stop the job once it has run this long", values.spell_seconds, may_be_blank=True)
    park_after = Option(values.parse_seconds, None, USUAL,
        "TIME", "once idle this long, it may wait in host memory while others need the room",
        values.spell_seconds, may_be_blank=True)
    hold = Option(values.parse_switch, False, {FLAG, KEYWORD},
        "", "take the request from the card now, out of unmanaged reach")
    on_pressure = Option(str, None, {FLAG},
        "CMD", "a shell command to run when the job is asked to give back")
    measure = Option(values.parse_switch, False, {FLAG},
        "", "print the job's peak and the limit to ask for")
    allocator = Option(one_of("an allocator", "auto", "pool", "direct"), "auto", USUAL | {DEFAULTS, USERS},
        "KIND", "auto (default), pool or direct", may_be_blank=True)
    scope = Option(one_of("a scope", "tree", "process"), "tree", {FLAG, VARIABLE},
        "SCOPE", "tree: one limit for all its processes (default); process: one each")
    spill = Option(values.parse_spill, values.NO_SPILL, USUAL,
        "TIERS", "where blocks go past the limit, like peer:8GiB,host:16GiB", may_be_blank=True)
    job_request = Option(parse_size, None, {VARIABLE})  # not for users: see `tree.leave_parent`
    # In place of `limit`, for a Kubernetes claim that has different sizes on its GPUs.
    card_limits = Option(values.parse_card_limits, (), (), spell=values.spell_card_limits)
    # fmt: on

    def __init__(self, **parsed: object) -> None:
        """None leaves an option out."""
        vars(self).update((name, value) for name, value in parsed.items() if value is not None)

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> "Options":
        """From text or Python's own values, by name. Raises InvalidValue."""
        return cls(**{name: OPTIONS[name].read(value) for name, value in given.items()})

    @classmethod
    def from_keywords(cls, given: Mapping[str, object], place: str = KEYWORD) -> "Options":
        if unknown := given.keys() - (given_in(place).keys() & given_in(FLAG).keys()):
            raise TypeError(f"{min(unknown)!r} is not a setting of a job")
        return cls.parse(given)

    @classmethod
    def from_variables(cls, environ: Mapping[str, str], but: Collection[str] = ()) -> "Options":
        found = {}
        for name, option in given_in(VARIABLE).items():
            text = environ.get(option.variable)
            # An empty limit is more likely a script's unset variable than a wish for the default.
            if text is not None and name not in but and (text.strip() or name == "limit"):
                try:
                    found[name] = option.parse(text)
                except InvalidValue as error:
                    raise InvalidValue(f"{option.variable}: {error}") from None
        return cls(**found)

    def texts(self) -> dict[str, str]:
        return {name: OPTIONS[name].spell(value) for name, value in sorted(vars(self).items())}

    def replace(self, **parsed: object) -> "Options":
        return Options(**vars(self) | parsed)

    def __or__(self, stronger: "Options") -> "Options":
        return self.replace(**vars(stronger))

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))

    def __repr__(self) -> str:
        return f"Options({self.texts()})"


def given_in(place: str) -> dict[str, Option[Any, Any]]:
    return {name: option for name, option in OPTIONS.items() if place in option.places}
