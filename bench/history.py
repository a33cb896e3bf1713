"""Long conversations, beside LangGraph's."""

from functools import partial

from . import prose
from .report import at_least, at_most, ratios, show, table, under
from .trials import Bench
from .workloads import CHAT_TURNS, EARLY_TURN, LATE_TURN, TURNS


def history(bench: Bench) -> None:
    trials = {
        "History": partial(bench.trial, "onceward", "history"),
        "A plain list": partial(bench.trial, "onceward", "plain_list"),
    }
    if "LangGraph" in bench.peers:
        trials["DeltaChannel"] = partial(bench.trial, "langgraph", "history")
    rounds = bench.interleave(trials)
    table(f"{TURNS} turns that each add 1 KB of prose, SQLite", rounds)
    for how, share in zip(("one at a time", "all together"), prose.compressed_shares(TURNS), strict=True):
        show(f"The messages under zlib ÷ text, {how}", [share])
    for name, target in {"History": 2, "A plain list": 1}.items():
        at_least(target, f"{name} ÷ DeltaChannel", ratios(rounds[name]["turns/s"], rounds["DeltaChannel"]["turns/s"]))
    under(1, "Disk ÷ text, with History", rounds["History"]["disk ÷ text"])

    rounds = bench.interleave({"History": partial(bench.trial, "onceward", "long_history")})
    table(f"{LATE_TURN + EARLY_TURN:,} such turns", rounds)
    late, early = rounds["History"]["ms for one late turn"], rounds["History"]["ms for one early turn"]
    at_most(1.3, f"A turn's time at {LATE_TURN:,} turns ÷ at {EARLY_TURN}", ratios(late, early))


def chat(bench: Bench) -> None:
    trials = {"OncewardSaver": partial(bench.trial, "langgraph", "chat_on_onceward")}
    if "LangGraph" in bench.peers:
        trials["SqliteSaver"] = partial(bench.trial, "langgraph", "chat")
    rounds = bench.interleave(trials)
    table(f"A MessagesState chat of {CHAT_TURNS} turns in LangGraph, SQLite", rounds)
    ours, theirs = rounds["OncewardSaver"]["turns/s"], rounds["SqliteSaver"]["turns/s"]
    at_least(1, "OncewardSaver ÷ SqliteSaver", ratios(ours, theirs))
