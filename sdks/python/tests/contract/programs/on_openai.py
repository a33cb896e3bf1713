"""A loop of the user's own, round the plain client."""

import asyncio
import json

import errand
from bank import described
from errand import settings
from openai import AsyncOpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState

import onceward as ow
from onceward.openai import durable

client = durable(AsyncOpenAI(base_url=f"{settings.url}/v1", api_key="none"), model=errand.MODEL)


def declared(function):
    async def tool(**arguments):
        return await asyncio.to_thread(function, **arguments)

    tool.__name__ = function.__name__
    return errand.TOOLS.get(function.__name__, ow.effect)(tool)


TOOLS = {it.__name__: declared(it) for it in errand.FUNCTIONS}
OFFERED = [
    {"name": it["name"], "description": it["description"], "parameters": it["inputSchema"]}
    for it in map(described, errand.FUNCTIONS)
]


async def use(call):
    try:
        return await TOOLS[call.name](**json.loads(call.arguments))
    except ow.Denied:
        return "A person refused this call."


async def chat(messages):
    """Adds a reply and its calls' results to the messages. Returns its text, if it made no calls."""
    tools = [{"type": "function", "function": it} for it in OFFERED]
    options = {"model": settings.model, "messages": messages, "tools": tools, "max_tokens": errand.MAX_TOKENS}
    if settings.stream:
        stream = await client.chat.completions.create(**options, stream=True)
        state = ChatCompletionStreamState()
        async for chunk in stream:
            state.handle_chunk(chunk)
        reply = state.current_completion_snapshot.choices[0].message
    else:
        reply = (await client.chat.completions.create(**options)).choices[0].message
    calls = reply.tool_calls or []
    messages.append(reply.to_dict(exclude_none=True))
    results = await asyncio.gather(*(use(it.function) for it in calls))
    messages += [
        {"role": "tool", "tool_call_id": it.id, "content": text} for it, text in zip(calls, results, strict=True)
    ]
    return None if calls else reply.content


async def respond(items):
    """The same, for the Responses API."""
    tools = [{"type": "function"} | it for it in OFFERED] + errand.OPENAI_TOOLS
    options = {"model": settings.model, "input": items, "tools": tools, "max_output_tokens": errand.MAX_TOKENS}
    reply = await client.responses.create(**options, stream=settings.stream)
    if settings.stream:
        reply = [event async for event in reply][-1].response
    calls = [it for it in reply.output if it.type == "function_call"]
    items += [it.to_dict() for it in reply.output]
    for call, text in zip(calls, await asyncio.gather(*map(use, calls)), strict=True):
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": text})
    return None if calls else reply.output_text


async def ask(task, earlier):
    messages = [*earlier, {"role": "user", "content": task}]
    while (answer := await (chat if settings.api == "chat" else respond)(messages)) is None:
        pass
    return answer, messages


errand.main(errand.as_agent(ask, dict))
