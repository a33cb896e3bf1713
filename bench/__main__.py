"""Measures Onceward beside its peers and the bare databases. `docs/performance.md` describes the workloads."""

import argparse
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from . import arrays, chart, compare, console, growth, history, managed, primary, readers, report, scale, syncs
from .trials import Bench, Rounds, explain, why_restate_cannot_run
from .workloads import SHRINK

SECTIONS: dict[str, Callable[[Bench], dict[str, Rounds] | None]] = {
    section.__name__: section
    for section in (
        compare.steps,
        compare.concurrent,
        compare.resume,
        compare.queues,
        history.history,
        history.chat,
        readers.readers,
        arrays.array,
        growth.growth,
        managed.managed,
        primary.primary,
        compare.resume_loop,
        compare.rust,
        compare.typescript,
        syncs.syncs,
        compare.http,
        scale.scale,
        scale.memory,
        console.console,
    )
}


def main() -> None:
    epilog = "To try the sections quickly, set BENCH_SHRINK=10, which makes the workloads ten times smaller."
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__, epilog=epilog)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default, all")
    parser.add_argument("--rounds", type=int, default=7, help="how often to repeat the shorter workloads")
    parser.add_argument("--folder", type=Path, default=Path("target"), help="a folder on the disk to measure")
    parser.add_argument("--no-peers", action="store_true", help="measure only Onceward and the bare databases")
    parser.add_argument("--without", action="append", default=[], choices=compare.PEERS, help="a peer to leave out")
    parser.add_argument("--patience", type=float, default=90, help="the seconds after which a trial has failed")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file in which to draw steps and concurrent")
    args = parser.parse_args()
    sections = args.sections or list(SECTIONS)
    if unknown := [name for name in sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; there are {', '.join(SECTIONS)}")
    if args.rounds < 1 or not args.folder.is_dir():
        parser.error("--rounds must be at least 1" if args.rounds < 1 else f"there is no folder {args.folder}")
    if args.chart and not ({"steps", "concurrent"} & set(sections) and args.chart.suffix in (".svg", ".png")):
        parser.error("--chart needs a name that ends in .svg or .png, and the section steps or concurrent")

    peers = set() if args.no_peers else set(compare.PEERS) - set(args.without)
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(", ".join(f"{name} {version(name)}" for name in ("langgraph", "dbos", "restate-sdk")))
    if SHRINK > 1:
        print(f"The workloads are {SHRINK} times smaller than those for which the targets were set")
    if "Restate" in peers and (why := why_restate_cannot_run()):
        print(f"Restate is left out, as {why}")
        peers.remove("Restate")

    contests: dict[str, Rounds] = {}
    with tempfile.TemporaryDirectory(dir=args.folder.resolve()) as folder:
        # Where the keys of PostgreSQL stores go.
        os.environ["XDG_DATA_HOME"] = folder
        os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
        os.environ["BENCH_PATIENCE"] = str(args.patience)
        bench = Bench(Path(folder), os.environ["BENCH_POSTGRES"], args.rounds, frozenset(peers))
        for name in sections:
            began = time.monotonic()
            try:
                contests |= SECTIONS[name](bench) or {}
            except Exception as error:
                report.heading(f"The section {name}")
                report.failed("The rest of it", explain(error))
            print(f"  ({name} took {time.monotonic() - began:.0f} s)", flush=True)
    any_failed = report.summarise()
    if args.chart and contests:
        chart.draw(contests, args.chart)
    sys.exit(1 if any_failed else 0)


if __name__ == "__main__":
    main()
