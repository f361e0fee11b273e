"""The plot of a pair's cost against live blocks."""

import collections
import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks.figures import Figure

POINT = re.compile(r"(\w+): pair with (\d+) live")
LABELS = {"peer": "HAMi-core", "direct": "gpuquota direct", "pool": "gpuquota pool", "bare": "no limiter"}


def draw(figures: Iterable[Figure], path: Path) -> None:
    from matplotlib import pyplot

    lines: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for figure in figures:
        if match := POINT.fullmatch(figure.what):
            lines[match[1]][int(match[2])] = figure.value
    pyplot.rcParams["svg.fonttype"] = "none"
    picture, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    for side, label in LABELS.items():
        if points := lines[side]:
            axes.loglog(list(points), list(points.values()), "o--" if side == "bare" else "o-", label=label)
    axes.set(xlabel="live blocks", ylabel="ns", title="Allocating and freeing 4 KiB on a simulated card")
    axes.grid(alpha=0.3)
    axes.legend()
    picture.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
