"""A research agent that a person can pause, correct and resume.

    python examples/research.py                      # it starts to research the wrong Mercury
    onceward pause mercury                           # from another terminal
    onceward edit mercury --set '/topic=the planet Mercury' --set '/notes=[]'
    onceward resume mercury
    python examples/research.py                      # it goes on, and asks before it publishes
    onceward answer mercury QUESTION_ID true
    python examples/research.py

Its sources are a stand-in that takes a second, or as many as its argument says. It publishes to `report.md`.
"""

import sys
import time
from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel, Field

import onceward as ow

ANGLES = ["discovery", "composition", "temperature", "open questions", "further reading"]


class Research(BaseModel):
    topic: str = Field(min_length=1)
    notes: list[str] = []


@ow.step(retries=2)
def read_about(topic: str, angle: str) -> str:
    print(f"reading about {topic}: {angle}", flush=True)
    time.sleep(float(sys.argv[1]) if len(sys.argv) > 1 else 1)
    return f"Notes on {topic}: {angle}."


# Writing the same file again changes nothing, which is all that `keyed` promises.
@ow.effect(approval=True, keyed=timedelta(days=1))
def publish(report: str) -> str:
    Path("report.md").write_text(report + "\n", encoding="utf-8")
    return "report.md"


def turn(research: Research) -> Research | ow.Done[str]:
    if len(research.notes) >= len(ANGLES):
        return ow.Done("\n".join([f"# {research.topic}", *research.notes]))
    research.notes.append(read_about(research.topic, ANGLES[len(research.notes)]))
    return research


@ow.agent
def researcher(topic: str) -> str:
    report = ow.loop(turn, Research(topic=topic))
    try:
        return f"published in {publish(report)}"
    except ow.Denied as denial:
        return str(denial)


if __name__ == "__main__":
    try:
        print(ow.Runtime().run("mercury", researcher, "the element mercury"))
    except ow.Waiting as waiting:
        sys.exit(str(waiting))
