"""The folder in which a run works."""

import os
from collections.abc import Iterable
from pathlib import Path

from ._context import in_agent
from ._modes import AWAITING, BLOCKING, Mode, complete
from ._options import text


def workspace(folder: str | os.PathLike[str], *, ignore: str | Iterable[str] = ()) -> Path:
    """Has `folder` snapshotted with each outcome and checkpoint, and returns where the run is to work.

    That is `folder` itself, unless the run has been forked, edited or moved to another machine. Then it is a new folder
    beside that one, which holds the latest snapshot. So give calls relative names, and never this path.

    Args:
        ignore: Patterns as in `.gitignore`, for what to leave out besides.
    """
    return complete(_open(BLOCKING, folder, ignore))


async def workspace_async(folder: str | os.PathLike[str], *, ignore: str | Iterable[str] = ()) -> Path:
    """The twin of `onceward.workspace`."""
    return await _open(AWAITING, folder, ignore)


async def _open(mode: Mode, folder: str | os.PathLike[str], ignore: str | Iterable[str]) -> Path:
    patterns = [text("a pattern to ignore", it) for it in ([ignore] if isinstance(ignore, str) else ignore)]
    return await mode.wait(in_agent("workspace").drive.driver.workspace(Path(folder).expanduser(), patterns))
