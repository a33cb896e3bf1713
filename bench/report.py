"""Printing medians, their spread, and whether they meet their targets."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .trials import Rounds


@dataclass
class _Summary:
    """The lines that are printed again at the end, under the headings that they had."""

    heading: str = ""
    lines: dict[str, list[str]] = field(default_factory=dict)
    any_failed: bool = False

    def add(self, line: str) -> None:
        print(line, flush=True)
        self.lines.setdefault(self.heading, []).append(line)


_summary = _Summary()


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _line(title: str, values: Sequence[float], remark: str = "") -> str:
    median = number(statistics.median(values)) if values else "-"
    spread = f"({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return f"  {title:56}{median:>9} {spread:22}{remark}".rstrip()


def heading(title: str) -> None:
    _summary.heading = title
    print(f"\n{title}", flush=True)


def show(title: str, values: Sequence[float]) -> None:
    print(_line(title, values), flush=True)


def failed(title: str, reason: str) -> None:
    _summary.any_failed = True
    _summary.add(_line(title, [], f"FAILED: {reason}"))


def table(title: str, rounds: Rounds) -> None:
    heading(title)
    for name, figures in rounds.items():
        if figures.failure:
            failed(name, figures.failure)
        for figure, values in figures.items():
            show(f"{name}, {figure}", values)


def _judge(title: str, values: Sequence[float], target: str, meets: Callable[[float], bool]) -> None:
    verdict = "NOT MEASURED" if not values else "met" if meets(statistics.median(values)) else "MISSED"
    _summary.add(_line(title, values, f"{verdict}: {target}"))


def at_least(target: float, title: str, values: Sequence[float]) -> None:
    _judge(title, values, f"at least {target:g}", lambda median: median >= target)


def at_most(target: float, title: str, values: Sequence[float]) -> None:
    _judge(title, values, f"at most {target:g}", lambda median: median <= target)


def under(target: float, title: str, values: Sequence[float]) -> None:
    _judge(title, values, f"under {target:g}", lambda median: median < target)


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Taken within each round. There are none if either side was not measured."""
    return [a / b for a, b in zip(above, below, strict=True)] if above and below else []


def summarise() -> bool:
    """Prints all the targets and failures again, and returns whether anything failed."""
    if _summary.lines:
        print("\n==== Targets and failures ====")
    for title, lines in _summary.lines.items():
        print(title, *lines, sep="\n")
    return _summary.any_failed
