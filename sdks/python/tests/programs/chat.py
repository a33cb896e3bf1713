"""An agent on the real OpenAI client, in two releases. The second has a new prompt and a new class for its state."""

import sys
from dataclasses import dataclass, field

import openai
import world
from pydantic import BaseModel

import onceward as ow

url, release, run, fatal_turn = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
client = openai.OpenAI(base_url=url, api_key="sk-never-on-disk", max_retries=0)
PROMPT = {1: "Be brief.", 2: "Be thorough."}[release]


class Verdict(BaseModel):
    sure: bool


@ow.step(on_change="keep")
def complete(prompt, question):
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": question}]
    if question.endswith("sure?"):
        return client.chat.completions.parse(model="mock", messages=messages, response_format=Verdict)
    return client.chat.completions.create(model="mock", messages=messages)


def answer(number):
    try:
        complete(PROMPT, f"{run} {number} too fast")
    except openai.RateLimitError as error:
        refusal = [type(error).__name__, error.status_code, error.code, error.body["message"], str(error)]
    reply, check = complete(PROMPT, f"{run} {number}"), complete(PROMPT, f"{run} {number} sure?")
    message, verdict = reply.choices[0].message, check.choices[0].message.parsed
    types = [type(it).__name__ for it in (reply, message.tool_calls[0], check, verdict)]
    world.note("seen", [run, number, refusal, types, reply.to_dict(), reply._request_id, verdict.sure])
    if number == fatal_turn:
        world.die_the_first_time(f"died {run}")
    return message


if release == 1:

    @dataclass
    class Notes:
        replies: list = field(default_factory=list)

    def turn(notes: Notes):
        if len(notes.replies) == 3:
            return ow.Done([reply.content for reply in notes.replies])
        return Notes([*notes.replies, answer(len(notes.replies))])

    agent = ow.agent(name="chat")(lambda: ow.loop(turn, Notes()))
else:

    class Transcript(BaseModel):
        lines: list[str]
        turns: int

    def turn(transcript: Transcript):
        if transcript.turns == 3:
            return ow.Done(transcript.lines)
        return Transcript(lines=[*transcript.lines, answer(transcript.turns).content], turns=transcript.turns + 1)

    def upgrade(old, version):
        return {"lines": [reply["content"] for reply in old["replies"]], "turns": len(old["replies"])}

    agent = ow.agent(name="chat")(lambda: ow.loop(turn, Transcript(lines=[], turns=0), version=2, upgrade=upgrade))

world.tell(ow.Runtime().run, run, agent)
