"""Onceward beside its peers and the bare databases."""

import statistics
from functools import partial
from pathlib import Path

from .load import records_a_second
from .report import at_least, at_most, ratios, table
from .trials import DATABASES, Bench, Database, Rounds, figures_of
from .workloads import RESUME_AT, RUNS, STEPS, STEPS_EACH, TURNS, WARM_UP, Figures

PEERS = ("LangGraph", "DBOS", "Restate")
RUST_STEPS = Path("target/release/bench-steps")
RUST_RUNS = 256


def _contest(bench: Bench, workload: str, database: Database, with_raw: bool) -> Rounds:
    # Restate has a store of its own, on the same disk as SQLite.
    peers = [peer for peer in PEERS if peer in bench.peers and (peer, database) != ("Restate", "PostgreSQL")]
    names = ["Raw"] * with_raw + ["Onceward", *peers]
    return bench.interleave({name: partial(bench.trial, name.lower(), workload, database) for name in names})


def _beats_peers(target: float, rounds: Rounds) -> None:
    rates = {name: figures["steps/s"] for name, figures in rounds.items()}
    if peers := rates.keys() & PEERS:
        best = max(peers, key=lambda peer: statistics.median(rates[peer]))
        at_least(target, f"Onceward ÷ {best}", ratios(rates["Onceward"], rates[best]))


def steps(bench: Bench) -> dict[str, Rounds]:
    charted = {}
    for database, of_raw, of_peer in zip(DATABASES, (0.7, 0.5), (4, 3), strict=True):
        title, rounds = f"1 run of {STEPS:,} steps, {database}", _contest(bench, "steps", database, with_raw=True)
        table(title, rounds)
        at_least(of_raw, "Onceward ÷ raw", ratios(rounds["Onceward"]["steps/s"], rounds["Raw"]["steps/s"]))
        _beats_peers(of_peer, rounds)
        charted[title] = rounds
    return charted


def concurrent(bench: Bench) -> dict[str, Rounds]:
    charted = {}
    for database in DATABASES:
        title = f"{RUNS} async runs of {STEPS_EACH} steps, {database}"
        charted[title] = _contest(bench, "concurrent", database, with_raw=False)
        table(title, charted[title])
        _beats_peers(8, charted[title])
    return charted


def rust(bench: Bench) -> None:
    def trial() -> Figures:
        with bench.store("SQLite") as store:
            return figures_of([str(RUST_STEPS), store, str(RUST_RUNS), str(STEPS_EACH)])

    rounds = bench.interleave({"Raw": partial(bench.trial, "raw", "steps"), "Onceward": trial})
    table(f"{RUST_RUNS} Rust runs of {STEPS_EACH} steps, SQLite", rounds)
    at_least(5, "Onceward ÷ raw", ratios(rounds["Onceward"]["steps/s"], rounds["Raw"]["steps/s"]))


def typescript(bench: Bench) -> None:
    def in_node(database: Database) -> Figures:
        with bench.store(database) as store:
            return figures_of(["node", "bench/contenders/steps.mjs", store, str(WARM_UP), str(STEPS)])

    for database in DATABASES:
        workloads = {"Python": "steps", "Python, async": "steps_async"}
        trials = {name: partial(bench.trial, "onceward", it, database) for name, it in workloads.items()}
        rounds = bench.interleave({**trials, "TypeScript": partial(in_node, database)})
        table(f"1 run of {STEPS:,} steps in each language, {database}", rounds)
        for name in workloads:
            at_least(1, f"TypeScript ÷ {name}", ratios(rounds["TypeScript"]["steps/s"], rounds[name]["steps/s"]))


def http(bench: Bench) -> None:
    trials = {"Raw": partial(bench.trial, "raw", "steps"), "Onceward": partial(records_a_second, bench)}
    rounds = bench.interleave(trials)
    table("Signed records over HTTP, SQLite", rounds)
    at_least(1, "Onceward ÷ raw", ratios(rounds["Onceward"]["records/s"], rounds["Raw"]["steps/s"]))


def history(bench: Bench) -> None:
    names = ["Onceward", *bench.peers & {"LangGraph"}]
    rounds = bench.interleave({name: partial(bench.trial, name.lower(), "history") for name in names})
    table(f"{TURNS} turns of a growing history, SQLite", rounds)
    at_most(2, "Onceward's disk ÷ text", rounds["Onceward"]["disk ÷ text"])
    for peer in names[1:]:
        at_least(1, f"Onceward ÷ {peer}, turns/s", ratios(rounds["Onceward"]["turns/s"], rounds[peer]["turns/s"]))


def resume(bench: Bench) -> None:
    # LangGraph loads a snapshot, and replays nothing. Restate's trial resumes by itself.
    resumes = {"Onceward": 5, "DBOS": 1, "Restate": 0}
    names = [name for name in resumes if name in bench.peers | {"Onceward"}]
    trials = {name: partial(bench.trial, name.lower(), "resume", resumes=resumes[name]) for name in names}
    rounds = bench.interleave(trials, most=3)
    table(f"Resuming after {RESUME_AT:,} steps", rounds)
    if best := min(names[1:], key=lambda peer: statistics.median(rounds[peer]["ms"]), default=None):
        at_least(5, f"{best} ÷ Onceward", ratios(rounds[best]["ms"], rounds["Onceward"]["ms"]))

    loop = partial(bench.trial, "onceward", resumes=5)
    short, long = "10 turns", f"{RESUME_AT:,} turns"
    trials = {short: partial(loop, "resume_short_loop"), long: partial(loop, "resume_long_loop")}
    rounds = bench.interleave(trials, most=3)
    table("Resuming a loop", rounds)
    at_most(2, "long ÷ short", ratios(rounds[long]["ms"], rounds[short]["ms"]))
