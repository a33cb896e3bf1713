"""Onceward, through the server at `CONFORMANCE_SERVER`, whose store is the file `CONFORMANCE_LEDGER`."""

import os
from pathlib import Path

from .onceward import Onceward


class ThroughServer(Onceward):
    title = "Through a server"
    ledger = Path(os.environ["CONFORMANCE_LEDGER"])

    def store(self) -> str:
        return os.environ["CONFORMANCE_SERVER"]


if __name__ == "__main__":
    ThroughServer.main()
