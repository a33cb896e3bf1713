"""Why a run is not moving."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Wait:
    """One reason why a run is not moving.

    `kind` is `question`, `signal`, `timer`, `child`, `paused`, `doubt`, `diverged`, `held`, `budget`, `breaker`
    or `idle`. Later releases add more.
    """

    id: str
    kind: str
    name: str
    seq: int
    detail: dict[str, Any]


def read_waits(text: str) -> list[Wait]:
    return [Wait(**wait) for wait in json.loads(text)]
