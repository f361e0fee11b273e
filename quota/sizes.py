"""Sizes and durations, as users type and read them.

All units are binary, as on the box of a GPU. Nothing that fails to parse ever means "no limit".
The start-up hook imports this, so it does without `re`, `dataclasses` and `typing`.
"""

from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.text import quoted

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
TIB = 1 << 40
MAX_BYTES = 64 * TIB  # far beyond any card, with room for a quota over many
MIN_LIMIT_BYTES = MIB
SMALLEST_ADVICE_BYTES = 2 * GIB  # some libraries take a fixed margin of over 1 GiB off the card's size
MAX_SECONDS = 3650 * 86400

_WHOLE = 100_000_000  # 100%, in the millionths of a percent that a Size holds
_MAX_CHARS = 64
_BYTE_UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: unit
    for prefix, unit in (("k", KIB), ("m", MIB), ("g", GIB), ("t", TIB))
    for suffix in ("", "i", "b", "ib")
}
_MILLISECOND_UNITS = {
    name: unit
    for names, unit in (
        ("ms", 1),
        ("s sec secs second seconds", 1000),
        ("m min mins minute minutes", 60_000),
        ("h hr hrs hour hours", 3_600_000),
        ("d day days", 86_400_000),
    )
    for name in names.split()
}


class Size:
    """A limit or request before the card is known: bytes, a percentage, or `max`.

    Two spellings of one size are equal, and `str()` gives one that `parse_size` reads back.
    """

    __slots__ = ("amount", "unit")

    def __init__(self, amount: int, unit: str = "B") -> None:
        self.amount = amount
        self.unit = unit  # "B", "%", "max" or "auto"

    @property
    def is_max(self) -> bool:
        return self.unit == "max"

    @property
    def is_auto(self) -> bool:
        """Only a limit can be. The broker puts a size in its place as the job begins."""
        return self.unit == "auto"

    def of(self, capacity_bytes: int) -> int:
        """The bytes that it means on a card where `capacity_bytes` can be promised."""
        return self.amount if self.unit == "B" else capacity_bytes * self.amount // _WHOLE

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and (self.amount, self.unit) == (other.amount, other.unit)

    def __hash__(self) -> int:
        return hash((self.amount, self.unit))

    def __repr__(self) -> str:
        return f"Size({self})"

    def __str__(self) -> str:
        if self.unit == "B":
            return spell_bytes(self.amount)
        if self.unit != "%":
            return self.unit
        whole, part = divmod(self.amount, _WHOLE // 100)
        return f"{whole}.{part:06}".rstrip("0").rstrip(".") + "%"


def parse_limit(value: str | int) -> Size:
    """As `parse_size`, and `auto` too."""
    is_auto = isinstance(value, str) and value.strip().lower() == "auto"
    return Size(_WHOLE, "auto") if is_auto else parse_size(value)


def advised_limit_bytes(need_bytes: int, most_bytes: int = MAX_BYTES) -> int:
    """For a job that needed this much: a tenth more, in steps of 64 MiB, within the most that it can have."""
    step_bytes = 64 * MIB
    advised_bytes = max(SMALLEST_ADVICE_BYTES, -(-need_bytes * 11 // 10 // step_bytes) * step_bytes)
    round_most_bytes = most_bytes // MIB * MIB
    return min(advised_bytes, round_most_bytes if need_bytes <= round_most_bytes else most_bytes)


def parse_size(value: str | int) -> Size:
    """Reads a limit or request: `4GiB`, `25%`, `max`, or an `int` of bytes. Raises InvalidValue."""
    if isinstance(value, str):
        text = value.strip().lower()
        if text == "max":
            return Size(_WHOLE, "max")
        if text == "auto":
            raise _bad(value, "size", "only the limit of a job that is yet to begin can be auto")
        if text.endswith("%"):
            numerator, denominator, unit = _split(value, "size", "25%")
            amount = numerator * (_WHOLE // 100) // denominator
            if unit != "%" or not 0 < amount <= _WHOLE:
                raise _bad(value, "size", "a percentage must be above 0 and at most 100", "25%")
            return Size(amount, "%")
    size_bytes = parse_bytes(value)
    if size_bytes < MIN_LIMIT_BYTES:
        cause = f"{format_bytes(size_bytes)} is too small for any job (a context alone takes over 100 MiB)"
        raise _bad(str(value), "size", cause)
    return Size(size_bytes)


def parse_bytes(value: str | int, *, allow_zero: bool = False) -> int:
    """Reads an absolute size: `4GiB`, `0.5 g`, or an `int` of bytes. Raises InvalidValue."""
    if isinstance(value, str):
        numerator, denominator, unit = _split(value, "size", "4GiB")
        if not unit and numerator:
            raise _bad(value, "size", "it has no unit", f"{value.strip()}MiB or {value.strip()}GiB")
        if unit and unit not in _BYTE_UNITS:
            raise _bad(value, "size", f"{quoted(unit)} is not a unit (KiB, MiB, GiB and TiB are)")
        size_bytes = numerator * _BYTE_UNITS.get(unit, 1) // denominator
        shown = value
    elif isinstance(value, bool) or not hasattr(value, "__index__"):
        raise _bad(repr(value), "size", "it is neither text nor a whole number of bytes")
    else:
        size_bytes = int(value)
        shown = str(size_bytes) if size_bytes.bit_length() < 128 else "a huge number"
    if size_bytes < 0:
        raise _bad(shown, "size", "it is negative")
    if size_bytes == 0 and not allow_zero:
        raise _bad(shown, "size", "it is zero")
    if size_bytes > MAX_BYTES:
        raise _bad(shown, "size", "it is too large, beyond any card")
    return size_bytes


def parse_duration(text: str) -> float:
    """Reads `0`, `500ms`, `30s`, `5m`, `1.5h`, `2d` or `1h30m` as seconds. Raises InvalidValue."""
    milliseconds = 0
    numerator, denominator, rest = _split(text, "duration", "30s")
    if not rest and numerator:
        raise _bad(text, "duration", "it has no unit", f"{text.strip()}s or {text.strip()}m")
    while rest:
        after = rest.lstrip("abcdefghijklmnopqrstuvwxyz")
        unit = rest[: len(rest) - len(after)]
        if unit not in _MILLISECOND_UNITS or (after and not after[-1].isalpha()):
            raise _bad(text, "duration", f"{quoted(rest)} is not a unit (ms, s, m, h and d are)", "30s")
        milliseconds += numerator * _MILLISECOND_UNITS[unit] // denominator
        numerator, denominator, rest = _split(after or "0", "duration", "30s")
    if milliseconds > MAX_SECONDS * 1000:
        raise _bad(text, "duration", "it is over ten years", "30s")
    return milliseconds / 1000


def format_bytes(size_bytes: int) -> str:
    """For people: `3.2 GiB`, `256 MiB`."""
    if size_bytes >= TIB:
        return f"{size_bytes / TIB:.1f} TiB"
    if size_bytes >= GIB:
        return f"{size_bytes / GIB:.1f} GiB"
    if size_bytes >= MIB or size_bytes == 0:
        return f"{size_bytes / MIB:.0f} MiB"
    return f"{size_bytes / KIB:.0f} KiB" if size_bytes >= KIB else f"{size_bytes} B"


def spell_bytes(size_bytes: int) -> str:
    """For a command line, exactly: `6GiB`, `1536MiB`."""
    for name, unit in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size_bytes % unit == 0:
            return f"{size_bytes // unit}{name}"
    return f"{size_bytes}B"


def format_duration(seconds: float) -> str:
    """For people, and `parse_duration` reads it back: `0.5s`, `45s`, `3m20s`, `2h05m`, `3d04h`."""
    if seconds < 10:
        return f"{round(seconds, 2):g}s"
    whole = int(seconds)
    for name, unit, lesser_name, lesser in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        if whole >= unit:
            rest = whole % unit // lesser
            return f"{whole // unit}{name}" + (f"{rest:02}{lesser_name}" if rest else "")
    return f"{whole}s"


def _split(typed: str, what: str, example: str) -> tuple[int, int, str]:
    """The leading number as an exact fraction, and what follows it in lower case."""
    text = typed.strip().lower()
    if not text:
        raise _bad(typed, what, "it is empty", example)
    if len(text) > _MAX_CHARS:
        raise _bad(typed, what, "it is too long", example)
    if text[0] in "+-\N{MINUS SIGN}":
        raise _bad(typed, what, "it has a sign, and cannot be negative or relative", example)
    if "," in text:
        raise _bad(typed, what, "it has a comma, where a fraction takes a point", example)
    rest = text.lstrip("0123456789.")
    whole, _, fraction = text[: len(text) - len(rest)].partition(".")
    if not (whole + fraction).isdigit():
        raise _bad(typed, what, "it does not start with a number", example)
    return int(whole + fraction), 10 ** len(fraction), rest.strip()


def _bad(typed: str, what: str, cause: str, example: str = "4GiB") -> InvalidValue:
    return InvalidValue(f"{quoted(typed)} is not a valid {what}: {cause}. Write it like {example}")
