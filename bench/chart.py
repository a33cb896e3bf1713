"""Drawing the contests as bars."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .report import number
from .trials import Rounds

COLOURS = {"Onceward": "#1f6feb", "Raw": "#d0d7de"}


def draw(contests: dict[str, Rounds], file: Path) -> None:
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "onceward", "font.size": 9})
    figure = Figure(figsize=(9, len(contests) + 0.3), layout="constrained")
    for axes, (title, rounds) in zip(figure.subplots(len(contests) // 2, 2).flat, contests.items(), strict=True):
        for name, figures in reversed(rounds.items()):
            if not (rates := figures["steps/s"]):
                continue
            median = statistics.median(rates)
            spread = [[median - min(rates)], [max(rates) - median]]
            axes.barh(name, median, xerr=spread, color=COLOURS.get(name, "#8c959f"), error_kw={"linewidth": 0.8})
            axes.text(max(rates), name, f"  {number(median)}", va="center")
        axes.set_title(title, loc="left", weight="bold", size=9)
        axes.set(xticks=[], xmargin=0.15)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Steps a second, each synced: the median, and a line from the lowest round to the highest", size=9)
    figure.savefig(file, metadata={"Date": None})
