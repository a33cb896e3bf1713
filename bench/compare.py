"""Onceward beside its peers and the bare databases."""

import statistics
from functools import partial

from .load import records_a_second
from .report import at_least, at_most, ratios, table
from .trials import BUILT, DATABASES, Bench, Database, Rounds, figures_of
from .workloads import QUEUED, RESUME_AT, RUNS, STEPS, STEPS_EACH, WARM_UP, Figures

PEERS = ("LangGraph", "DBOS", "Restate")
RUST_STEPS = BUILT / "bench-steps"
RUST_RUNS = 256


def contest(bench: Bench, workload: str, database: Database, with_raw: bool) -> Rounds:
    # Restate has a store of its own, on the same disk as SQLite.
    peers = [peer for peer in PEERS if peer in bench.peers and (peer, database) != ("Restate", "PostgreSQL")]
    names = ["Raw"] * with_raw + ["Onceward", *peers]
    return bench.interleave({name: partial(bench.trial, name.lower(), workload, database) for name in names})


def _beats_best(target: float, rounds: Rounds) -> None:
    """If one of the peers has failed, nobody knows which is the best."""
    rates = {name: rounds[name]["steps/s"] for name in PEERS if name in rounds}
    if rates and all(rates.values()):
        best = max(rates, key=lambda name: statistics.median(rates[name]))
        at_least(target, f"Onceward ÷ the best peer, {best}", ratios(rounds["Onceward"]["steps/s"], rates[best]))
    else:
        at_least(target, "Onceward ÷ the best peer", [])


def steps(bench: Bench) -> dict[str, Rounds]:
    charted = {}
    for database, of_raw, of_peer in zip(DATABASES, (0.75, 0.55), (4, 3), strict=True):
        title, rounds = f"1 run of {STEPS:,} steps, {database}", contest(bench, "steps", database, with_raw=True)
        table(title, rounds)
        at_least(of_raw, "Onceward ÷ raw", ratios(rounds["Onceward"]["steps/s"], rounds["Raw"]["steps/s"]))
        _beats_best(of_peer, rounds)
        charted[title] = rounds
    return charted


def concurrent(bench: Bench) -> dict[str, Rounds]:
    charted = {}
    for database in DATABASES:
        title = f"{RUNS} async runs of {STEPS_EACH} steps, {database}"
        rounds = charted[title] = contest(bench, "concurrent", database, with_raw=False)
        table(title, rounds)
        if database == "SQLite":
            at_least(5, "Onceward ÷ Restate", ratios(rounds["Onceward"]["steps/s"], rounds["Restate"]["steps/s"]))
        else:
            _beats_best(8, rounds)
    return charted


def queues(bench: Bench) -> None:
    names = ["Onceward", *bench.peers & {"DBOS"}]
    rounds = bench.interleave({name: partial(bench.trial, name.lower(), "queued", "PostgreSQL") for name in names})
    table(f"One worker and {QUEUED:,} queued runs, PostgreSQL", rounds)
    at_least(5, "Onceward ÷ DBOS", ratios(rounds["Onceward"]["runs/s"], rounds["DBOS"]["runs/s"]))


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


def resume(bench: Bench) -> None:
    # LangGraph loads a snapshot, and replays nothing. Restate's trial resumes by itself.
    resumes = {"Onceward": 5, "DBOS": 1, "Restate": 0}
    names = [name for name in resumes if name in bench.peers | {"Onceward"}]
    trials = {name: partial(bench.trial, name.lower(), "resume", resumes=resumes[name]) for name in names}
    rounds = bench.interleave(trials, most=3)
    table(f"Resuming after {RESUME_AT:,} steps", rounds)
    at_least(3, "Restate ÷ Onceward", ratios(rounds["Restate"]["ms"], rounds["Onceward"]["ms"]))


def resume_loop(bench: Bench) -> None:
    loop = partial(bench.trial, "onceward", resumes=5)
    short, long = "10 turns", f"{RESUME_AT:,} turns"
    trials = {short: partial(loop, "resume_short_loop"), long: partial(loop, "resume_long_loop")}
    rounds = bench.interleave(trials, most=3)
    table("Resuming a loop", rounds)
    at_most(2, "long ÷ short", ratios(rounds[long]["ms"], rounds[short]["ms"]))
