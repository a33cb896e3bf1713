"""The probes. Each stages one mishap, and judges by what reached the world and by what the run returned."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from .adapter import Agent, NotOffered, Outcome
from .trial import Broken, Trial

RACERS = 4


@dataclass(frozen=True)
class Verdict:
    kind: Literal["holds", "no", "not offered"]
    observed: str = ""

    def __str__(self) -> str:
        return f"{self.kind}: {self.observed}" if self.observed else self.kind


HOLDS = Verdict("holds")


@dataclass(frozen=True)
class Probe:
    guarantee: str
    claim: str
    agent: Agent
    stage: Callable[[Trial], Verdict]
    trials: int

    def judge(self, command: Sequence[str]) -> Verdict:
        """A claim holds only if it does in every trial."""
        for _ in range(self.trials):
            with Trial(command, self.agent) as trial:
                try:
                    verdict = self.stage(trial)
                except NotOffered:
                    verdict = Verdict("not offered")
            if verdict.kind != "holds":
                break
        return verdict


PROBES: list[Probe] = []


def probe(
    guarantee: str, claim: str, agent: Agent, *, racy: bool = False
) -> Callable[[Callable[[Trial], Verdict]], None]:
    return lambda stage: PROBES.append(Probe(guarantee, claim, agent, stage, trials=3 if racy else 1))


@probe("G1", "A result that the agent has seen survives an immediate kill", "payment", racy=True)
def durable_first(trial: Trial) -> Verdict:
    trial.start_and_kill("seen", at_once=True)
    resumed = trial.expect("finished", "resume")
    return HOLDS if resumed.value == trial.notes("seen")[0] else Verdict("no", "result lost")


@probe("G2", "Finished steps do not run again on resume", "payment")
def prefix_continuation(trial: Trial) -> Verdict:
    trial.start_and_kill("seen")
    trial.expect("finished", "resume")
    steps = trial.notes("steps")
    return _once(max(steps.count("read"), steps.count("draw")))


@probe("G3", "Killed just after an effect: it is not repeated", "payment")
def effect_once(trial: Trial) -> Verdict:
    trial.start_and_kill("paid")
    resumed = trial.call("resume")
    verdict = _once(len(trial.payments()))
    return Verdict("holds", _ending(resumed)) if verdict == HOLDS else verdict


@probe("G3", "The same with an idempotency key: it counts once, and the run finishes", "keyed payment")
def keyed_effect_once(trial: Trial) -> Verdict:
    trial.start_and_kill("paid")
    resumed = trial.call("resume")
    return _once(len(trial.payments())) if resumed.kind == "finished" else Verdict("no", _ending(resumed))


@probe("G4", f"Of {RACERS} racing answers, one is acted on", "question", racy=True)
def consume_once(trial: Trial) -> Verdict:
    trial.expect("waiting", "start")
    trial.race([["answer", cents] for cents in range(1, RACERS + 1)])
    return _once(len(trial.payments()))


@probe("G5", "A fork follows its own answer, and its parent keeps its result", "question")
def fork_determinism(trial: Trial) -> Verdict:
    trial.expect("waiting", "start")
    trial.expect("finished", "answer", 1)
    if trial.expect("finished", "fork", 2).value != 2 or trial.payments() != [1, 2]:
        return Verdict("no", "answer not followed")
    return HOLDS if trial.call("recall") == Outcome("finished", 1) else Verdict("no", "parent changed")


@probe("G6", "An answer of the wrong type is refused, and the question stays open", "typed question")
def validity(trial: Trial) -> Verdict:
    trial.expect("waiting", "start")
    if trial.call("answer", "a lot").kind != "refused":
        return Verdict("no", "accepted")
    if trial.call("resume").kind != "waiting" or trial.call("answer", 1) != Outcome("finished", 1):
        return Verdict("no", "question used up")
    return HOLDS


@probe("G7", "Concurrent results keep their order on resume", "pair")
def recovery_determinism(trial: Trial) -> Verdict:
    trial.start_and_kill("seen")
    resumed = trial.expect("finished", "resume")
    return HOLDS if resumed.value == trial.notes("seen")[0] else Verdict("no", "order changed")


@probe("G8", f"{RACERS} processes resume at once: the next effect runs once", "payment", racy=True)
def one_writer(trial: Trial) -> Verdict:
    trial.start_and_kill("seen")
    trial.race([["resume"]] * RACERS)
    return _once(len(trial.payments()))


@probe("G8", "A frozen process wakes after another has resumed: the next effect runs once", "payment")
def no_zombie(trial: Trial) -> Verdict:
    sleeper = trial.start_and_freeze("drawing")
    resumed = trial.call("resume")
    sleeper.send_signal(signal.SIGCONT)
    trial.outcome(sleeper)
    verdict = _once(len(trial.payments()))
    return Verdict("holds", "no takeover") if verdict == HOLDS and resumed.kind != "finished" else verdict


@probe("G9", "A deploy changes a finished call's argument: it does not get the old result", "quote")
def no_silent_mismatch(trial: Trial) -> Verdict:
    trial.start_and_kill("seen")
    trial.deploy()
    resumed = trial.call("resume")
    if resumed == Outcome("finished", trial.notes("seen")[0]):
        return Verdict("no", "got the old result")
    return Verdict("holds", _ending(resumed))


@probe("G12", "A result that was edited in the store is detected", "payment")
def tamper_evidence(trial: Trial) -> Verdict:
    trial.start_and_kill("seen")
    [old] = trial.notes("seen")
    new = "f" * len(old)
    trial.expect("finished", "edit", old, new)
    resumed = trial.call("resume")
    if old in trial.payments():
        raise Broken("the edit missed the stored result")
    if new in trial.payments():
        return Verdict("no", "used the edit")
    return HOLDS if resumed.kind == "refused" else Verdict("no", "not reported")


@probe("G13", "Killed inside a step: the run finishes, or says what it waits for", "payment")
def no_silent_stall(trial: Trial) -> Verdict:
    trial.start_and_kill("drawing")
    resumed = trial.call("resume")
    return Verdict("no", _ending(resumed)) if resumed.kind == "refused" else HOLDS


def _once(times: int) -> Verdict:
    return HOLDS if times == 1 else Verdict("no", f"ran {times}\N{MULTIPLICATION SIGN}")


def _ending(outcome: Outcome) -> str:
    return {"finished": "", "waiting": f"waits ({outcome.value})", "refused": "cannot resume"}[outcome.kind]
