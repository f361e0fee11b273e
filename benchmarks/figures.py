"""A measured figure, its spread and its target."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    samples: Sequence[float]  # one for each round
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def value(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> tuple[float, float] | None:
        """The middle half of the rounds."""
        if len(self.samples) < 2:
            return None
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return low, high

    @property
    def holds(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least

    def row(self) -> str:
        spread = " to ".join(map(_number, self.spread or ()))
        bounds = (("at most", self.at_most), ("at least", self.at_least))
        target = "".join(f"{words} {_number(bound)}" for words, bound in bounds if bound is not None)
        verdict = {True: "yes", False: "**no**", None: ""}[self.holds]
        value = f"{_number(self.value)} {self.unit}".strip() if self.samples else "not measured"
        return f"| {self.what} | {value} | {spread} | {target} | {verdict} |"


HEADER = "| Work | Median | Middle half | Target | Holds |\n|---|---|---|---|---|"


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round, so that a slow moment of the machine falls on both sides."""
    return [a / b for a, b in zip(above, below, strict=True)]


def differences(more: Sequence[float], less: Sequence[float]) -> list[float]:
    return [a - b for a, b in zip(more, less, strict=True)]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}" if 0.9 < value < 1.1 else f"{value:.3g}"
