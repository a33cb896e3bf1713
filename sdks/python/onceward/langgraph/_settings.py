"""What an invocation depends on besides its input, so that a worker can go on as its caller would have.

LangGraph copies the plain values of a config into each checkpoint, and those are recorded. Of the context, and of any
other value, it is only recorded that the caller gave one, as it may hold credentials. A worker must bring its own.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.base import EXCLUDED_METADATA_KEYS

from .._modes import Mode
from ._saver import OncewardSaver
from ._thread import Attachments, Thread

_SECTIONS = ("configurable", "metadata")
_OTHERS = ("recursion_limit", "max_concurrency", "tags")
_BREAKPOINTS = ("interrupt_before", "interrupt_after")


@dataclass(frozen=True)
class Settings:
    graph: str | None
    is_async: bool
    has_context: bool
    config: dict[str, Any]
    # The section and the name of each value in the config that is not recorded.
    unrecorded: list[list[str]]
    options: dict[str, Any]
    # The checkpoints at whose breakpoints the caller asked to go on.
    passed: list[str] = field(default_factory=list)
    # The interrupts that the caller answered with a `Command` that also has an update or a goto.
    commanded: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, graph: str | None, mode: Mode, config: RunnableConfig, options: Mapping[str, Any]) -> "Settings":
        given = cast(dict[str, Any], merge_configs(config))
        kept: dict[str, Any] = {name: given[name] for name in _OTHERS if given.get(name)}
        unrecorded = []
        for section in _SECTIONS:
            for name, it in given.get(section, {}).items():
                if name in EXCLUDED_METADATA_KEYS or name.startswith("__pregel"):
                    continue
                if isinstance(it, str | int | float | None) and not name.startswith("__"):
                    kept.setdefault(section, {})[name] = it
                else:
                    unrecorded.append([section, name])
        stops = {name: it if it == "*" else list(it) for name in _BREAKPOINTS if (it := options.get(name))}
        return cls(graph, mode.ordered, options.get("context") is not None, kept, unrecorded, stops)

    @classmethod
    async def read(cls, mode: Mode, saver: OncewardSaver, thread: Thread, input: int) -> "Settings | None":
        """Those of the latest caller for the input of that number."""
        refs = [ref for number, ref in thread.settings if number <= input]
        return cls(**await saver._load(mode, thread, refs[-1])) if refs else None

    async def write(self, mode: Mode, saver: OncewardSaver, thread: Thread, input: int, lease: RunnableConfig) -> None:
        """They stand for later inputs too, so most invocations write nothing."""
        if self != await self.read(mode, saver, thread, input):
            attached = Attachments()
            ref = attached.add("settings", saver.serde.dumps_typed(dataclasses.asdict(self)))
            # A worker needs the last two in order to choose the graph, whose serializer can read the rest.
            note = {"op": "invoked", "input": input, "settings": ref, "graph": self.graph, "is_async": self.is_async}
            await thread.add(mode, note, attached, lease)
