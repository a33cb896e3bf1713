"""A kit for unit tests of agents. It runs them on the real engine, in a throwaway store and in virtual time."""

import functools
import tempfile
import warnings
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, overload

from ._agent import Agent
from ._call import Definition, defined
from ._conversation import Conversation
from ._errors import Invalid, Waiting
from ._memory import Memory, Part
from ._native import Store
from ._options import Duration, millis
from ._replies import ConversationHandle, Reply
from ._run import Run
from ._runtime import Runtime
from ._views import moment

__all__ = ["Call", "Crash", "Harness"]

P = ParamSpec("P")
T = TypeVar("T")


class Crash(BaseException):
    """The run died where `Harness.crash_after` asked. Run it again, or `resume` a conversation."""


@dataclass(frozen=True)
class Call:
    """One execution of a step or an effect. `args` has its recorded arguments, by name."""

    name: str
    args: dict[str, Any]


def _name(call: Callable[..., Any] | str) -> str:
    if not isinstance(call, str):
        if not isinstance(definition := getattr(call, "_definition", None), Definition):
            raise Invalid(f"{call!r} is not a step or an effect")
        return definition.parameters.name
    if call not in defined:
        warnings.warn(f"no step or effect called {call!r} has been defined so far", stacklevel=3)
    return call


class Harness:
    """Runs agents for a test. Use it in a `with` block, or `close` it.

    Timers and pauses between attempts take no time: they move the clock.

    Attributes:
        calls: The steps and effects that have executed, in order. Replayed ones are not among them.
        runtime: The runtime, for anything else. Its runs have the same stubs and clock.
    """

    def __init__(self, *, id: str = "test") -> None:
        self.calls: list[Call] = []
        self._id = id
        self._stubs: dict[str, Callable[..., Any]] = {}
        self._answers: list[tuple[str, object, str | None, str | None]] = []
        self._latest: tuple[ConversationHandle, Reply] | None = None
        self._crashes: dict[str, tuple[int, bool]] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="onceward-")
        self._store = Store(str(Path(self._folder.name, "ledger.db")), None, 300, None, True)
        self.runtime = Runtime._over(self._store, _Probe(self))

    @overload
    def run(self, agent: Agent[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def run(self, agent: Agent[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def run(self, agent: Agent[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Starts or resumes the run, giving it the prepared answers as it asks. Raises `Waiting` if there is none."""
        if isinstance(agent, Conversation):
            raise Invalid(f"{agent.name} is a conversation; give it a message with send")
        return self._answering(functools.partial(self.runtime.run, self._id, agent, *args, **kwargs))

    @overload
    def send(self, conversation: Conversation[Coroutine[Any, Any, T]], message: object, /, **ignored: Any) -> T: ...
    @overload
    def send(self, conversation: Conversation[T], message: object, /, **ignored: Any) -> T: ...
    def send(self, conversation: Conversation[Any], message: object, /, **ignored: Any) -> Any:
        """Sends a message, and returns its reply. Like `run`, it gives the prepared answers or raises `Waiting`."""
        handle = self.runtime.conversation(self._id, conversation, **ignored)
        self._latest = handle, handle.send(message)
        return self.resume()

    def resume(self) -> Any:
        """Goes on with the latest message after `Waiting` or `Crash`, and returns its reply."""
        return self._answering(self._sent()[1].result)

    @property
    def state(self) -> Any:
        """The conversation's state, after the last turn that completed."""
        return self._sent()[0].state()

    def _sent(self) -> tuple[ConversationHandle, Reply]:
        if self._latest is None:
            raise Invalid("no message has been sent; call send first, or for an agent use run and handle")
        return self._latest

    def memory(self, *namespace: Part) -> Memory:
        """A namespace of the memory that the run sees, to fill beforehand or to read afterwards."""
        return self.runtime.memory(*namespace)

    def _answering(self, drive: Callable[[], Any]) -> Any:
        while True:
            try:
                return drive()
            except Waiting as waiting:
                asked = {wait.name: wait.id for wait in reversed(waiting.waits) if wait.kind == "question"}
                prepared = next((at for at, (name, *_) in enumerate(self._answers) if name in asked), None)
                if prepared is None:
                    raise
            name, answer, by, reason = self._answers.pop(prepared)
            self.handle.answer(asked[name], answer, by=by, reason=reason)

    @property
    def handle(self) -> Run:
        """The run's handle."""
        return self.runtime.get(self._id)

    def stub(self, call: Callable[..., Any] | str, result: Any) -> None:
        """Has a step or an effect return `result`. An exception is raised instead, and a function is called instead."""

        raises = issubclass(result if isinstance(result, type) else type(result), BaseException)

        def constant(*_: object, **__: object) -> Any:
            if raises:
                raise result
            return result

        self._stubs[_name(call)] = result if callable(result) and not raises else constant

    def answer(self, name: str, value: object, *, by: str | None = None, reason: str | None = None) -> None:
        """Prepares the answer to the next question, or request for approval, of this name.

        An approval that names its approvers needs one of them as `by`.
        """
        self._answers.append((name, value, by, reason))

    def crash_after(self, call: Callable[..., Any] | str, *, nth: int = 1, recorded: bool = False) -> None:
        """Has the run die after the `nth` execution from now of a step or an effect, and `run` raise `Crash`.

        It dies before the outcome is recorded, which is the moment that leaves an effect in doubt, unless `recorded`.
        """
        self._crashes[_name(call)] = (nth, recorded)

    @property
    def now(self) -> datetime:
        return moment(self._store.advance(0))

    def advance(self, span: Duration) -> None:
        """Moves the clock on."""
        self._store.advance(millis("span", span) or 0)

    def close(self) -> None:
        self.runtime.close()
        self._folder.cleanup()

    def __enter__(self) -> "Harness":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Probe:
    def __init__(self, harness: Harness) -> None:
        self._harness = harness

    def executing(self, name: str, args: dict[str, Any], is_builtin: bool) -> Callable[..., Any] | None:
        if not is_builtin:
            self._harness.calls.append(Call(name, args))
        return self._harness._stubs.get(name)

    def crash(self, name: str, recorded: bool) -> BaseException | None:
        crashes = self._harness._crashes
        left, when = crashes.get(name, (0, None))
        if when is not recorded:
            return None
        crashes[name] = (left - 1, when)
        return Crash(f"the run died after {name}") if left == 1 else None
