"""The Python SDK's reader of tagged values. Whatever JSON it is given, it returns a value or raises `Misfit`."""

import contextlib
import json
import sys

import atheris

with atheris.instrument_imports(include=["onceward"]):
    from onceward._values.classes import Hints, Misfit
    from onceward._values.decode import decode


def read(data: bytes) -> None:
    try:
        text = data.partition(b"\n")[0].decode()
        json.loads(text)
    except (ValueError, RecursionError):
        return
    if text.count("[") + text.count("{") <= 256:
        with contextlib.suppress(Misfit):
            decode(text, Hints())


atheris.Setup(sys.argv, read)
atheris.Fuzz()
