"""Onceward, on the PostgreSQL database at the URL in `CONFORMANCE_POSTGRES`."""

import os
import subprocess

from .onceward import Onceward


class OnPostgres(Onceward):
    title = "On PostgreSQL"

    def store(self) -> str:
        return os.environ["CONFORMANCE_POSTGRES"]

    def overwrite(self, where: str, payload: bytes) -> None:
        edit = (
            f"SET search_path = onceward; UPDATE entries SET payload = decode('{payload.hex()}', 'hex') WHERE {where}"
        )
        subprocess.run(["psql", "-X", "-c", edit, self.store()], check=True)


if __name__ == "__main__":
    OnPostgres.main()
