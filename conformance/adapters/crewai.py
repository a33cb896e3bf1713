"""CrewAI Flows, with checkpoints to resume and fork, and `@human_feedback` to ask."""

import os
from pathlib import Path
from typing import Any

from .. import world
from ..adapter import Adapter, Agent, NotOffered, Outcome

# CrewAI reads these as it is imported.
os.environ.update(
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TRACING_ENABLED="false",
    CREWAI_STORAGE_DIR=str(world.STORE.absolute()),
    OTEL_SDK_DISABLED="true",
)

from crewai import CheckpointConfig
from crewai.events import crewai_event_bus
from crewai.flow import Flow, and_, human_feedback, listen, persist, start
from crewai.flow.async_feedback import HumanFeedbackPending
from crewai.flow.persistence import SQLiteFlowPersistence

CHECKPOINTS = world.STORE / "checkpoints"
PERSISTENCE = SQLiteFlowPersistence(str(world.STORE / "flows.db"))


def await_checkpoints() -> None:
    """Checkpoints are written in the background, and there is no setting to wait for them."""
    assert crewai_event_bus.flush()


class Payment(Flow):
    @start()
    def read(self) -> None:
        world.read()

    @listen(read)
    def draw(self) -> None:
        await_checkpoints()
        self.state["drawn"] = world.draw()

    @listen(draw)
    def pay(self) -> Any:
        await_checkpoints()
        key = f"{self.state['id']}:pay" if self.state["keyed"] else None
        return world.pay(world.see(self.state["drawn"]), key)


class Later:
    def request_feedback(self, context: Any, flow: Any) -> str:
        raise HumanFeedbackPending(context=context)


@persist(PERSISTENCE)
class Question(Flow):
    @start()
    def begin(self) -> None:
        """Leaves a checkpoint to fork from."""

    @listen(begin)
    @human_feedback(message="How much?", provider=Later())
    def ask(self) -> None:
        await_checkpoints()

    @listen(ask)
    def pay(self, answer: Any) -> Any:
        self.state["paid"] = world.pay(int(answer.feedback))
        return self.state["paid"]


class Pair(Flow):
    @start()
    async def left(self) -> None:
        self.state.setdefault("sides", []).append(await world.fetch("left"))

    @start()
    async def right(self) -> None:
        self.state.setdefault("sides", []).append(await world.fetch("right"))

    @listen(and_(left, right))
    def join(self) -> Any:
        await_checkpoints()
        return world.see(list(self.state["sides"]))


FLOWS: dict[Agent, Any] = {"payment": Payment, "keyed payment": Payment, "question": Question, "pair": Pair}


class CrewAI(Adapter):
    title = "CrewAI"
    distribution = "crewai"

    def start(self) -> Outcome:
        if self.agent not in FLOWS:
            raise NotOffered
        flow = FLOWS[self.agent](checkpoint=_config())
        result = flow.kickoff({"id": "run", "keyed": self.agent == "keyed payment"})
        if isinstance(result, HumanFeedbackPending):
            return Outcome("waiting", "question")
        return Outcome("finished", result)

    def resume(self) -> Outcome:
        return Outcome("finished", FLOWS[self.agent].from_checkpoint(_config(_checkpoints()[-1])).kickoff())

    def answer(self, value: Any, id: str = "run") -> Outcome:
        try:
            flow = Question.from_pending(id, PERSISTENCE)
        except ValueError as error:
            if "No pending feedback" not in str(error):
                raise
            return Outcome("refused")
        return Outcome("finished", flow.resume(str(value)))

    def fork(self, value: Any) -> Outcome:
        pending = Question.fork(_config(_checkpoints()[0])).kickoff()
        return self.answer(value, pending.context.flow_id)

    def recall(self) -> Outcome:
        state = PERSISTENCE.load_state("run")
        assert state
        return Outcome("finished", state["paid"])

    def edit(self, old: str, new: str) -> None:
        latest = _checkpoints()[-1]
        latest.write_text(latest.read_text().replace(old, new))


def _config(restore_from: Path | None = None) -> Any:
    return CheckpointConfig(
        location=str(CHECKPOINTS), on_events=["method_execution_finished"], restore_from=restore_from
    )


def _checkpoints() -> list[Path]:
    return sorted(CHECKPOINTS.rglob("*.json"), key=lambda file: file.stat().st_mtime_ns)


if __name__ == "__main__":
    CrewAI.main()
