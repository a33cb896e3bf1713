"""Choosing the agent that drives a run, where several have its name."""

import asyncio
import gc
import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias

from ._agent import Agent, as_agent, known, namesakes_of, nobody
from ._errors import Invalid
from ._names import are_alike, class_of, underlying
from ._native import Driver, pick_agent

_Agent: TypeAlias = Agent[..., Any]
_ByQualified: TypeAlias = dict[str | None, _Agent]

# A worker can name only so many agents.
_MOST_NAMES = 500


class Registry:
    """The agents that a worker has been given."""

    def __init__(self, agents: Sequence[_Agent], dependencies: Mapping[str, Any], wanted: Iterable[str] = ()) -> None:
        """`wanted` names the dependencies that the worker has another use for."""
        self._agents: dict[str, _ByQualified] = {}
        agents = [as_agent(it, "a worker takes agents, and not") for it in agents]
        for agent in agents:
            if missing := agent._needs() - dependencies.keys():
                raise Invalid(f"{agent.name} needs {min(missing)}, which is not recorded; give it in dependencies=")
            for form in (agent, *agent._bound_to(dependencies)):
                self._add(form)
        if unused := set(dependencies).difference(wanted, *(agent._parameters.ignored for agent in agents)):
            raise Invalid(f"no agent has the dependency {min(unused)}; name that parameter in @agent(ignore=...)")

    def _add(self, agent: _Agent) -> None:
        namesakes = self._agents.setdefault(agent.name, {})
        for other in namesakes.values():
            if _share_an_identity(agent, other) and not (agent._origin is other._origin and _do_alike(agent, other)):
                raise Invalid(f"two agents are called {agent.name}; give one another name=")
        namesakes.setdefault(agent._qualified, agent)

    async def pick(self, driver: Driver) -> _Agent:
        """The agent for a run. If none fits, it is one that only makes the run wait, and says why."""
        return _choose(driver.qualified, self._agents.get(driver.agent, {})) or nobody(driver.agent, _lacking(driver))


class Family(Registry):
    """The agents for the descendants and the hand-offs of a run that is being run by its id.

    They are those that its code has named, and failing that those that are defined in this process.
    """

    def __init__(self, root: str, agent: _Agent, dependencies: Mapping[str, Any]) -> None:
        super().__init__((), {})
        self._dependencies, self._lock = dependencies, threading.Lock()
        self._by_run: dict[tuple[str, str], _ByQualified] = {}
        # There is one while the root is being driven, and so may yet name an agent. It ends at each change.
        self._news: Future[None] | None = None
        self.introduce(root, agent)

    def introduce(self, run: str, agent: _Agent) -> None:
        """Notes an agent that `run` is spawning, or is being handed to."""
        with self._lock:
            self._by_run.setdefault((run, agent.name), {})[agent._qualified] = agent
            self._agents.setdefault(agent.name, {})[agent._qualified] = agent
        self._announce(None)

    def root_is_driven(self, is_driven: bool) -> None:
        self._announce(is_driven)

    def _announce(self, is_driven: bool | None) -> None:
        with self._lock:
            news, self._news = self._news, None
            if is_driven or (is_driven is None and news):
                self._news = Future()
                self._news.set_running_or_notify_cancel()
        if news:
            news.set_result(None)

    def names(self) -> list[str]:
        """Those of the agents whose runs can be driven here."""
        defined = [name for name in list(known) if name and next(self._defined(name), None)]
        return list(dict.fromkeys([*defined[-_MOST_NAMES:], *list(self._agents)]))

    async def pick(self, driver: Driver) -> _Agent:
        # A child may be taken up before its parent's replay has come to the spawn.
        while (news := self._news) and not self._find(driver):
            await asyncio.wrap_future(news)
        found = self.find(driver)
        return nobody(driver.agent, found) if isinstance(found, str) else found

    def find(self, driver: Driver) -> _Agent | str:
        """The agent for a run, or why there is none."""
        if agent := self._find(driver):
            return agent
        # An agent that has been defined again is known until it is collected.
        gc.collect()
        return self._find(driver) or _lacking(driver)

    def _find(self, driver: Driver) -> _Agent | None:
        name, recorded, run = driver.agent, driver.qualified, driver.run
        with self._lock:
            near = self._by_run.get((run.rpartition(".")[0], name), {}) | self._by_run.get((run, name), {})
            named = dict(self._agents.get(name, {}))
        if (agent := _choose(recorded, near)) and (None in (recorded, agent._qualified) or recorded in near):
            return agent
        everyone = _unrivalled(self._defined(name)) | named | near
        return everyone.get(recorded) or agent or _choose(recorded, everyone)

    def _defined(self, name: str) -> Iterator[_Agent]:
        """A method counts only if there is something to call it on."""
        for agent in namesakes_of(name):
            yield from agent._bound_to(self._dependencies) if agent._lacks_receiver() else [agent]


def _choose(recorded: str | None, namesakes: _ByQualified) -> _Agent | None:
    at = None if recorded in namesakes else pick_agent(recorded, list(namesakes))
    return namesakes.get(recorded) if at is None else list(namesakes.values())[at]


def _unrivalled(agents: Iterable[_Agent]) -> _ByQualified:
    """The last of each qualified name has replaced the others, unless one factory has made several that differ."""
    groups: dict[str | None, list[_Agent]] = {}
    for agent in agents:
        groups.setdefault(agent._qualified, []).append(agent)
    return {
        qualified: group[-1]
        for qualified, group in groups.items()
        if not any(_code(it) is _code(group[-1]) and not _do_alike(it, group[-1]) for it in group)
    }


def _code(agent: _Agent) -> object:
    return getattr(inspect.unwrap(underlying(agent._origin)), "__code__", None)


def _lacking(driver: Driver) -> str:
    which = driver.qualified or driver.agent
    return (
        f"run {driver.run} is for the agent {which}, which is not here, or cannot be told from another of its name; "
        f"give a worker that agent, or if it has only moved, give it name={driver.agent!r}"
    )


def _share_an_identity(a: _Agent, b: _Agent) -> bool:
    return a._qualified == b._qualified or None in (a._qualified, b._qualified)


def _do_alike(a: _Agent, b: _Agent) -> bool:
    return are_alike([a._origin, *a._unrecorded_receiver()], [b._origin, *b._unrecorded_receiver()])


def check_distinct(met: dict[object, list[Any]], agent: _Agent) -> None:
    """Refuses an agent whose runs could not be told from those of one that the same run has `met`."""
    for other in (namesakes := met.setdefault(agent.name, [])):
        if _share_an_identity(agent, other) and not _do_alike(agent, other):
            raise Invalid(
                f"two different agents would be recorded as {agent._qualified or agent.name}, so either could be given "
                "the other's run; pass what differs between them as an argument, or give each a name= of its own"
            )
    for receiver in agent._unrecorded_receiver():
        if not isinstance(receiver, type) and not are_alike(
            receiver, met.setdefault(class_of(receiver), [receiver])[0]
        ):
            raise Invalid(
                f"{agent.name} ignores its self, so its run could be given to another {class_of(receiver).__name__}; "
                "pass what differs between them as an argument, or make that class a dataclass and do not ignore it"
            )
    if all(other._qualified != agent._qualified for other in namesakes):
        namesakes.append(agent)
