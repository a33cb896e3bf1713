"""Prints the table. Each argument is `ADAPTER=PYTHON`: a module in `adapters`, and an interpreter that can run it."""

import os
import sys

from .probes import PROBES
from .trial import Broken, Trial


def column(adapter: str, python: str) -> list[str]:
    command = [os.path.abspath(python), "-m", f"conformance.adapters.{adapter}"]
    with Trial(command, "payment") as trial:
        cells = [trial.expect("finished", "name").value]
    for probe in PROBES:
        print(f"{adapter}: {probe.guarantee} {probe.claim}", file=sys.stderr)
        cells.append(str(probe.judge(command)))
    return cells


def main() -> None:
    columns = [["", *(probe.guarantee for probe in PROBES)], ["Probe", *(probe.claim for probe in PROBES)]]
    try:
        columns += [column(*argument.split("=", 1)) for argument in sys.argv[1:]]
    except Broken as error:
        sys.exit(f"error: {error}")
    head, *rows = (f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    print(head, "|---" * len(columns) + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
