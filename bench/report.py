"""Printing medians, their spread, and whether they meet their targets."""

import statistics
from collections.abc import Iterable, Sequence

from .trials import Rounds


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def show(title: str, values: Sequence[float], remark: str = "") -> None:
    spread = f"({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    print(f"  {title:52}{number(statistics.median(values)):>9} {spread:22}{remark}".rstrip(), flush=True)


def table(title: str, rounds: Rounds) -> None:
    print(f"\n{title}")
    for name, figures in rounds.items():
        for figure, values in figures.items():
            show(f"{name}, {figure}", values)


def at_least(target: float, title: str, values: Sequence[float]) -> None:
    show(title, values, f"{'met' if statistics.median(values) >= target else 'MISSED'}: at least {target:g}")


def at_most(target: float, title: str, values: Sequence[float]) -> None:
    show(title, values, f"{'met' if statistics.median(values) <= target else 'MISSED'}: at most {target:g}")


def ratios(over: Iterable[float], under: Iterable[float]) -> list[float]:
    """Taken within each round."""
    return [a / b for a, b in zip(over, under, strict=True)]
