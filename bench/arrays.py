"""How much memory a server needs for one large value."""

import re
from functools import partial
from pathlib import Path

import onceward as ow

from . import workloads
from .report import at_most, table
from .server import through_a_server
from .trials import Bench
from .workloads import Figures, sized

ARRAY_BYTES = sized(32_000_000)
# In JSON each takes two bytes. No array has more items for its size, so none costs a parser more.
ZEROS = ARRAY_BYTES // 2


@ow.step
def mask() -> list[int]:
    return [0] * ZEROS


@ow.agent
def masker() -> int:
    return len(mask())


def _peak_mb(pid: int) -> float:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def store_and_read(store: str) -> Figures:
    with through_a_server(store) as (pid, runtime):
        figures = {"MB at first": _peak_mb(pid)}
        assert runtime.run("array", masker) == ZEROS
        figures["peak MB once it is stored"] = _peak_mb(pid)
        runtime.replay("array", masker)
        return figures | {"peak MB once it is read back": _peak_mb(pid)}


def array(bench: Bench) -> None:
    rounds = bench.interleave({"The server": partial(bench.measure, "arrays", "store_and_read")}, most=1)
    table(f"An array of {ARRAY_BYTES / 1e6:g} MB through a server, SQLite", rounds)
    peaks = rounds["The server"]["peak MB once it is read back"]
    at_most(6, "Peak memory ÷ the array", [peak * 1e6 / ARRAY_BYTES for peak in peaks])


if __name__ == "__main__":
    workloads.main(store_and_read)
