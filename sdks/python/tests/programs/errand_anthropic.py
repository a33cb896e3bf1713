import asyncio

import errand
from anthropic import AsyncAnthropic

import onceward as ow
from onceward.anthropic import durable

client = durable(AsyncAnthropic(base_url=errand.MODEL_URL.removesuffix("/v1"), api_key="unused"))


def declared(function):
    async def tool(**arguments):
        return await asyncio.to_thread(function, **arguments)

    tool.__name__ = function.__name__
    return errand.TOOLS.get(function.__name__, ow.effect)(tool)


TOOLS = {it.__name__: declared(it) for it in (errand.look, errand.pay, errand.wire)}


async def use(call) -> dict:
    return {"type": "tool_result", "tool_use_id": call.id, "content": await TOOLS[call.name](**call.input)}


@ow.agent
async def work(task: str) -> str:
    messages = [{"role": "user", "content": task}]
    offered = [{"name": name, "input_schema": {"type": "object"}} for name in TOOLS]
    while True:
        async with client.messages.stream(
            model=errand.MODEL, max_tokens=500, messages=messages, tools=offered
        ) as stream:
            reply = await stream.get_final_message()
        calls = [it for it in reply.content if it.type == "tool_use"]
        if not calls:
            return "".join(it.text for it in reply.content if it.type == "text")
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": await asyncio.gather(*map(use, calls))})


errand.main(lambda rt, id, task: rt.run(id, work.options(budget=errand.BUDGET), task))
