"""`Command(resume=…)`, given as anybody would give an answer, so that of several only one is taken."""

import json
from typing import Any

from .._errors import Conflict, NotFound
from .._modes import Mode
from .._native import Store
from .._run import AsyncRun, Run
from .._values import encode

INTERRUPT = "interrupt"


class Answers:
    """A worker takes a thread as soon as it has an answer. So a caller first finds the questions that it means, then
    takes the lease, and only then answers them."""

    def __init__(self, mode: Mode, store: Store, thread: str) -> None:
        self._store, self._run = store, AsyncRun(store, thread) if mode.ordered else Run(store, thread)
        self.by_interrupt: dict[str, Any] = {}
        self._questions: dict[str, int] = {}

    async def _asked(self) -> dict[str, Any]:
        """The thread's questions, by the ids of their interrupts."""
        calls = (await self._run._snapshot()).calls
        return {it["args"]["id"]: it for it in calls if (it["kind"], it["name"]) == ("question", INTERRUPT)}

    async def address(self, resume: Any) -> None:
        asked = await self._asked()
        waiting = [id for id, call in asked.items() if "result" not in call]
        if not (isinstance(resume, dict) and resume and resume.keys() <= asked.keys()):
            if len(waiting) > 1 or not asked:
                advice = "give a dict of answers by their ids" if waiting else "invoke it with None first"
                raise Conflict(f"thread {self._run.id} waits on {len(waiting)} interrupts; {advice}")
            resume = {(waiting or list(asked))[-1]: resume}
        self.by_interrupt, self._questions = resume, {id: asked[id]["seq"] for id in resume}
        for id in resume.keys() - waiting:
            await self._give(id)

    async def give(self) -> None:
        for id in self.by_interrupt:
            await self._give(id)

    async def _give(self, id: str) -> None:
        answer = self.by_interrupt[id]
        try:
            await self._run._answer(f"question-{self._questions[id]}", answer)
        except (Conflict, NotFound):
            # The same answer again is a resume.
            given = (await self._asked()).get(id, {})
            if "result" not in given or given["result"] != json.loads(encode(self._store, answer, "").plain()):
                raise
