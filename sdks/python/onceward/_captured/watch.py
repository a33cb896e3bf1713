"""Comparing the agent's variables before and after recorded code has run."""

import asyncio
import io
import random
import threading
import types
from collections.abc import Iterator
from typing import Any

from .._context import Drive
from .._defaults import IMMUTABLE
from .._errors import Invalid, Stopped
from .._groups import Member, runner
from .._ignored import CACHE, SCALARS, IgnoredData
from .._outside import Outside, from_outside
from .._readers import Readers, package_of, unwrapped
from .._values import History
from .._values.arrays import digest, is_array
from .._values.fields import is_record
from .._values.insides import COLLECTIONS
from .variables import Reach, Variable, callers, shared_with_closures
from .writes import writes

_CONTAINERS = (*COLLECTIONS, dict, History, bytearray)
# What each item, turn or call may spend on comparing one variable, in the units of `IgnoredData.cost`. It is about a
# millisecond. Without a limit, a map over a table that its function also captures would take quadratic time.
_ALLOWANCE = 20_000


class Captured:
    """The run's variables that `functions` can reach. `what` names them in a refusal, as in "a turn of chat".

    `is_call` says that they are a step, an effect or a tool. `context` is a framework's, whose changes are recorded.
    """

    def __init__(
        self, drive: Drive, what: str, remedy: str, *functions: Any, is_call: bool = False, context: object = None
    ) -> None:
        self._drive, self._what, self._remedy, self._context = drive, what, remedy, context
        self._lock, package = threading.Lock(), package_of(drive.agent)
        reach, frames = Reach(functions, package), callers(package)
        variables = [it for it in _to_blame(drive, reach, frames) if type(it.value) not in IMMUTABLE or it.is_assigned]
        # A graph has no agent. Its node takes that place, and this is what the node has from outside.
        self._node = from_outside(frames[-1]) if drive.agent is None and frames and variables else None
        seen = {id(it) for it in reach.variables}
        self._watches: dict[object, _Watch] = {}
        for it in self._own(variables):
            # Several functions may have one variable, and not all of them write to it.
            key, is_written = id(it.cell if it.is_assigned else it.value), id(it) in seen and it.is_written
            if key not in self._watches or (is_written and not self._watches[key].is_written):
                helpers = [] if is_call else _helpers(reach, it.value)
                self._watches[key] = _Watch(drive, what, it, is_written, unwrapped(functions[0]), helpers)

    def _own(self, variables: list[Variable]) -> list[Variable]:
        """Leaves out those that are plainly the process's. A full search is left until something has changed."""
        agent, variables = self._drive.agent, [it for it in variables if not CACHE.search(it.name)]
        if agent is None or not variables:
            return [it for it in variables if self._node is not None and it.name not in self._node]
        shared = {id(it.cell) for it in Reach([agent], package_of(agent)).variables if it.cell}
        return [it for it in variables if id(it.cell) not in shared]

    def objection(self, *, is_last: bool = True) -> str | None:
        """Why the code, which has run, cannot be skipped by a replay."""
        with self._lock:
            for key, watch in list(self._watches.items()):
                if changed := watch.change(is_last=is_last):
                    if self._would_be_lost(watch):
                        return (
                            f"{self._what} changed {changed}, which it has from outside. A replay skips what has "
                            f"finished, and so would lack the change; {self._remedy}. If the run does not depend on "
                            'it, as with a rate limiter, make it a global variable, or put "cache" in its name'
                        )
                    del self._watches[key]
        return None

    def check(self, *, is_last: bool = False) -> None:
        """Stops the run if there is an objection."""
        if why := self.objection(is_last=is_last):
            self._drive.abort(Invalid(why))
            raise Stopped

    def _would_be_lost(self, watch: "_Watch") -> bool:
        variable = watch.variable
        if self._context is not None and Outside(None, {"context": self._context}).variable_of(variable.value):
            return False
        if watch.is_rebound():
            parts = [variable.cell]
        elif any(variable.value is it for it in self._drive.given.ignored.values()):
            # Other runs may share it.
            return watch.is_written
        else:
            parts = [variable.cell, variable.value]
        return all(outside.variable_of(it) is None for outside in self._outsides() for it in parts)

    def _outsides(self) -> Iterator[Outside]:
        """What the process holds. The run's last search may be out of date, so a refusal rests on a new one."""
        drive = self._drive
        if drive.last_search:
            yield drive.last_search
        drive.last_search = search = Outside(drive.agent, self._node or drive.given.ignored, is_thorough=True)
        yield search


class _Watch:
    """One variable, as it was before the code ran."""

    def __init__(
        self, drive: Drive, what: str, variable: Variable, is_written: bool, function: Any, helpers: list[object]
    ) -> None:
        self.variable, self.is_written = variable, is_written
        self._debts, self._key = drive.debts, f"{variable.name} in {what}"
        self._mark, self._data = self._read_mark(), None
        if type(variable.value) not in IMMUTABLE and self._can_afford():
            self._data = _Data(self._key, variable, function, helpers, drive)

    def _can_afford(self) -> bool:
        self._debts[self._key] -= _ALLOWANCE
        return self.is_written or self._debts[self._key] <= 0

    def change(self, *, is_last: bool) -> str | None:
        """The name of the variable, or of an attribute of it, if that has changed."""
        cls = type(self.variable.value)
        # An iterator's position cannot be read, and there is no use for one that does not advance it.
        is_iterator = cls.__module__ in ("builtins", "itertools") and {"__next__", "__anext__"} & vars(cls).keys()
        if is_iterator or self.is_rebound() or self._read_mark() != self._mark:
            return self.variable.name
        if not self._data or not (is_last or self._can_afford()):
            return None
        changed = next(self._data.changes(), None)
        self._debts[self._key] = self._data.cost
        return changed

    def is_rebound(self) -> bool:
        before, now = self.variable.value, self.variable.now()
        if before is None:
            # Anything else is a client that has been made at its first use.
            return now is not None and (issubclass(type(now), (*SCALARS, *_CONTAINERS)) or is_record(type(now)))
        return now is not before and not (type(now) is type(before) in SCALARS and now == before)

    def _read_mark(self) -> object:
        """What is quick to read, or cannot be compared in another way."""
        value, cls = self.variable.value, type(self.variable.value)
        if cls in (io.StringIO, io.BytesIO):
            return value.closed or value.tell()
        if cls is random.Random:
            return value.getstate()
        if self.is_written and is_array(cls):
            return digest(value)
        base: Any = next((it for it in _CONTAINERS if issubclass(cls, it)), None)
        return base and base.__len__(value)


class _Data(IgnoredData):
    """The data in one variable. The rules are those for an ignored argument, but it is compared far more often."""

    _smallest_table, _allows_caches = 1, True

    def __init__(self, key: str, variable: Variable, function: Any, helpers: list[object], drive: Drive) -> None:
        self._helpers = tuple(helpers)
        super().__init__(key, {variable.name: variable.value}, function, drive)

    def _readers(self, classes: tuple[type, ...]) -> Readers:
        return self._drive.readers(*self._code, classes, self._helpers)


def _helpers(reach: Reach, value: object) -> list[object]:
    """The functions that a turn, an item or a branch may call without naming them. They are the agent's code too."""
    if not any("getattr" in it.__code__.co_names for it in reach.functions):
        return [*reach.functions]
    methods = (it for base in type(value).__mro__ for name, it in vars(base).items() if not name.startswith("__"))
    return [*reach.functions, *(it for it in methods if type(it) is types.FunctionType)]


def _to_blame(drive: Drive, reach: Reach, frames: list[types.FrameType]) -> list[Variable]:
    """The variables whose change would be this code's doing, and not that of the agent's code that runs beside it."""
    group = drive.group
    others = (it for it in list(group.tasks.items()) if it[0] is not group.runner)
    if group.guests or group.bound or group.timers or any(_runs_agents_code(*it) for it in others):
        return [it for it in reach.variables if it.is_written]
    shared = [it for frame in frames for it in shared_with_closures(frame)]
    if runner() == group.runner or (agent := unwrapped(drive.agent)) is None:
        return [*reach.variables, *shared]
    # The agent's own function may go on meanwhile.
    its = writes(agent.__code__).changed
    return [it for it in reach.variables if it.is_written] + [
        it for it in (*reach.variables, *shared) if it.name not in its
    ]


def _runs_agents_code(task: "asyncio.Task[Any]", member: Member) -> bool:
    """It does not if it is a library's task, an item or a branch, or if it was given a step or an effect to run."""
    namespace = getattr(getattr(task.get_coro(), "cr_frame", None), "f_globals", {})
    is_ours = str(namespace.get("__name__")).startswith("onceward.")
    return member.origin is not None and member.unit is None and not is_ours
