"""Placing a call in its run, by the LangGraph task that makes it.

A resumed graph runs only its unfinished tasks again, so each task's calls are a *strand*, which nothing else waits for.
A task's id follows from its checkpoint's, which may be lost in a crash or never stored. Its step and path do not.
"""

import hashlib
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config

from .._context import Drive, InAgent
from .._native import Place

_MAX_NAME_BYTES = 400


class Tasks(BaseCallbackHandler):
    """Learns each task's name as it starts. A subgraph's task is told nothing of those round it but their ids."""

    run_inline = True

    def __init__(self, turn: Place) -> None:
        self._turn = turn
        self._names: dict[str, str] = {}

    def on_chain_start(self, *_: Any, metadata: dict[str, Any] | None = None, **__: Any) -> None:
        if metadata and "langgraph_checkpoint_ns" in metadata:
            name = f"{metadata['langgraph_step']} {metadata['langgraph_node']} {_indexes(metadata['langgraph_path'])}"
            self._names.setdefault(metadata["langgraph_checkpoint_ns"].rpartition("|")[2], name.strip())

    def place(self) -> Place:
        return self._turn.strand(self.strand())

    def strand(self, *, only_heard: bool = False) -> str:
        """With `only_heard` it leaves out the tasks round the graph, whose ids may be new on each replay."""
        namespace = (var_child_runnable_config.get() or {}).get("metadata", {}).get("langgraph_checkpoint_ns", "graph")
        parts = [self._names.get(it, it) for it in namespace.split("|") if it in self._names or not only_heard]
        name = ascii("|".join(parts) or "graph")[1:-1]
        return name if len(name) <= _MAX_NAME_BYTES else hashlib.sha256(name.encode()).hexdigest()


def _indexes(path: object) -> str:
    """What tells apart the tasks of one node in one step: their places among the sends and calls that made them."""
    if isinstance(path, tuple | list):
        return ".".join(filter(None, map(_indexes, path)))
    return "" if isinstance(path, bool) or str(path).startswith("__pregel") else str(path)


class InTask(InAgent):
    """The agent's own code, at the place of whichever task is running."""

    def __init__(self, drive: Drive, tasks: Tasks) -> None:
        vars(self).update(drive=drive, tasks=tasks)
        drive.task = tasks.strand

    @property
    def place(self) -> Place:
        tasks: Tasks = vars(self)["tasks"]
        return tasks.place()
