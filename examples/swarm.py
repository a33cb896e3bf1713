"""A planner that sends out researchers under one budget, and hands their summaries to a writer.

    python examples/swarm.py               # kill it part-way
    onceward show report --tree            # who has finished, and what each has spent
    python examples/swarm.py               # it goes on, and no finished research is repeated

A call that the kill cut short is charged its ceiling, since nobody knows what it used. If the money runs out, the swarm
waits for `onceward top-up report --usd 1`. Its model is a stand-in that takes a second, or what its argument says.
"""

import sys
import time

import onceward as ow

# The pages that there are to read on each angle.
PAGES = {"orbit": 1, "surface": 2, "core": 3, "missions": 4}


def model(prompt: str, reply: str) -> str:
    sys.stdout.write(f"asking the model to {prompt}\n")  # One write, since threads share the terminal.
    sys.stdout.flush()
    time.sleep(float(sys.argv[1]) if len(sys.argv) > 1 else 1)
    ow.spend(usd=0.01)  # With a real one: ow.spend(model=..., input_tokens=..., output_tokens=...)
    return reply


@ow.step(cost=0.05)  # The ceiling is reserved first, so researchers cannot overspend by asking all at once.
def plan(topic: str) -> list[str]:
    return model(f"plan a report on {topic}", ", ".join(PAGES)).split(", ")


@ow.step(cost=0.05)
def read(subject: str, page: int) -> str:
    return model(f"read page {page} on {subject}", "A great many words. " * 500)


@ow.step(cost=0.05)
def summarise(subject: str, notes: list[str]) -> str:
    return model(f"summarise {subject}", f"On {subject}: the gist of {len(notes)} page(s).")


@ow.step(cost=0.05)
def write(topic: str, summaries: list[str]) -> str:
    return model(f"write about {topic}", "\n".join([f"# {topic}", *summaries]))


@ow.agent
def researcher(topic: str, angle: str) -> str:
    """Each is a run of its own. The long notes stay in its journal, and the planner gets only what it returns."""
    subject = f"{topic}'s {angle}"
    notes = [read(subject, page + 1) for page in range(PAGES[angle])]
    return summarise(subject, notes)


@ow.agent
def writer(topic: str, summaries: list[str]) -> str:
    return write(topic, summaries)


@ow.agent
def planner(topic: str) -> str:
    researchers = [ow.spawn(researcher, topic, angle) for angle in plan(topic)]
    ow.handoff(writer, topic, [child.result() for child in researchers])


if __name__ == "__main__":
    rt = ow.Runtime()
    try:
        print(rt.run("report", planner.options(budget=ow.Budget(usd=1)), "Mercury"))
    except ow.Waiting as waiting:
        sys.exit(str(waiting))
    (budget,) = rt.get("report").snapshot().budgets
    print(f"spent ${budget.spent.usd:.2f} of ${budget.limit.usd:.2f}")
