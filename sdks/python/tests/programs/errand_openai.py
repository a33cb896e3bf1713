import json

import errand
from openai import OpenAI

import onceward as ow
from onceward.openai import durable

client = durable(OpenAI(base_url=errand.MODEL_URL, api_key="unused"))


def declared(function):
    def tool(**arguments):
        return function(**arguments)

    tool.__name__ = function.__name__
    return errand.TOOLS.get(function.__name__, ow.effect)(tool)


TOOLS = {it.__name__: declared(it) for it in (errand.look, errand.pay, errand.wire)}


def use(call: dict) -> dict:
    result = TOOLS[call["name"]](**json.loads(call["arguments"]))
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


@ow.agent
def work(task: str) -> str:
    messages = [{"role": "user", "content": task}]
    offered = [{"type": "function", "function": {"name": name}} for name in TOOLS]
    while True:
        reply = client.chat.completions.create(model=errand.MODEL, messages=messages, tools=offered).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages += [reply, *ow.map(use, [{"id": it.id} | it.function.to_dict() for it in reply.tool_calls])]


errand.main(lambda rt, id, task: rt.run(id, work.options(budget=errand.BUDGET), task))
