"""A back end for the AI SDK's `useChat`, which can be killed in mid-reply. docs/browsers.md has the page for it.

With `fastapi`, `uvicorn`, `openai` and `$OPENAI_API_KEY`: `uvicorn --app-dir examples chat:app`. The shop is a
stand-in. Nobody signs in here: a real back end must check whose chat it is, and who may approve a refund.
"""

import json
from typing import Any

import openai
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from pydantic import create_model

import onceward as ow
from onceward import browser
from onceward.openai import durable

app, rt, client = FastAPI(), ow.Runtime(), durable(openai.AsyncOpenAI(), model=ow.step(retries=3))


@ow.step
async def track(order: str) -> str:
    return f"order {order} is on its way"


@ow.effect(approval=True)
async def refund(order: str) -> str:
    with open("refunds.txt", "a", encoding="utf-8") as refunds:
        print(order, file=refunds)
    return f"order {order} is refunded"


TOOLS = {"track": track, "refund": refund}
OFFERED = [openai.pydantic_function_tool(create_model(name, order=str)) for name in TOOLS]


async def use_tool(call: dict[str, Any]) -> dict[str, Any]:
    try:
        result = await TOOLS[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
    except ow.Denied as denial:
        result = str(denial)
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


@ow.conversation(state=list, busy="interrupt")
async def chat(messages: list[Any], text: str) -> None:
    # A turn that failed or was interrupted is not in `messages`, so the model is told what was said and done in it.
    messages += [{"role": "user", "content": it} for it in [*ow.unanswered(), text]]
    messages += [{"role": "system", "content": f"This has already been done: {it}"} for it in ow.left_behind()]
    while True:
        async with client.chat.completions.stream(model="gpt-4o-mini", messages=messages, tools=OFFERED) as stream:
            reply = (await stream.get_final_completion()).choices[0].message
        calls = [it.to_dict() for it in reply.tool_calls or []]
        messages.append({"role": "assistant", "content": reply.content} | ({"tool_calls": calls} if calls else {}))
        if not calls:
            return
        messages += await ow.aio.map(use_tool, calls)  # One that waits for approval holds up none of the others.


@app.post("/chats/{id}")
@app.get("/chats/{id}/{_}/stream")
async def talk(id: str, request: Request) -> StreamingResponse:
    return StreamingResponse(*await browser.ai_sdk(rt.aio.conversation(id, chat), await request.body(), by="clerk"))
