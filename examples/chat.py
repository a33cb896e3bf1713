"""A chat back end that can be killed in mid-reply. It needs `fastapi`, `uvicorn`, `openai` and `$OPENAI_API_KEY`.

    uvicorn --app-dir examples chat:app --timeout-graceful-shutdown 1
    curl -X PUT localhost:8000/chats/desk/messages/1 --json '{"text": "Where is order 1042? Refund order 1043."}'
    curl -N localhost:8000/chats/desk/events                  # add -H 'Last-Event-ID: 7' to go on from there
    curl localhost:8000/chats/desk/approvals
    curl -X PUT localhost:8000/chats/desk/approvals/APPROVAL_ID --json '{"approved": true}'

Each chat is a run. A reply that a crash cut short is asked for again, and may come out differently, so a `superseded`
event tells the reader to drop the chunks that it has from that `call`. If the model stays down, the chat fails until
`onceward resume desk`. The shop is a stand-in that writes its refunds to `refunds.txt`. Nobody signs in here: a real
back end must check whose chat it is.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import openai
from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel

import onceward as ow

client = openai.AsyncOpenAI(max_retries=0)  # The step retries instead, and so readers hear of it.
rt = ow.Runtime()


class Order(BaseModel):
    order: str


@ow.step
async def track(order: str) -> str:
    """Says where an order is."""
    print(f"tracking {order}", flush=True)
    await asyncio.sleep(1)
    print(f"tracked {order}", flush=True)
    return f"order {order} is on its way"


@ow.effect(approval=True)
async def refund(order: str) -> str:
    """Refunds an order."""
    with open("refunds.txt", "a", encoding="utf-8") as refunds:
        print(order, file=refunds)
    return f"order {order} is refunded"


TOOLS = {"track": track, "refund": refund}


@ow.step(retries=3)
async def complete(messages: list[Any]) -> dict[str, Any]:
    tools = [openai.pydantic_function_tool(Order, name=name, description=it.__doc__) for name, it in TOOLS.items()]
    async with client.chat.completions.stream(model="gpt-4o-mini", messages=messages, tools=tools) as stream:
        async for event in stream:
            if event.type == "content.delta":
                ow.emit({"text": event.delta})
        reply = (await stream.get_final_completion()).choices[0].message
    calls = [
        {"id": it.id, "type": "function", "function": {"name": it.function.name, "arguments": it.function.arguments}}
        for it in reply.tool_calls or []
    ]
    return {"role": "assistant", "content": reply.content} | ({"tool_calls": calls} if calls else {})


async def use_tool(call: dict[str, Any]) -> dict[str, Any]:
    try:
        result = await TOOLS[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
    except ow.Denied as denial:
        result = str(denial)
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


async def turn(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    messages.append({"role": "user", "content": await ow.aio.receive("message", type=str)})
    while True:
        messages.append(reply := await complete(messages))
        if "tool_calls" not in reply:
            ow.emit({"done": True})
            return messages
        # The tools run side by side, and one that waits for approval holds up none of the others.
        messages += await ow.aio.map(use_tool, reply["tool_calls"])


@ow.agent
async def chat() -> None:
    await ow.aio.loop(turn, [{"role": "system", "content": "You help the customers of a shop."}])


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with rt.aio.worker(chat):  # It also takes up the chats that the last process left unfinished.
        yield


async def find(chat_id: str) -> ow.aio.Run:
    try:
        return await rt.aio.get(chat_id)
    except ow.NotFound as error:
        raise HTTPException(404, str(error)) from None


app = FastAPI(lifespan=lifespan)
Chat = Annotated[ow.aio.Run, Depends(find)]


@app.put("/chats/{chat_id}/messages/{message_id}")
async def say(chat_id: str, message_id: str, text: Annotated[str, Body(embed=True)]) -> dict[str, int]:
    """Safe to send twice. The reply comes after the cursor that this returns."""
    run = await rt.aio.start(chat_id, chat)
    return {"cursor": await run.signal("message", text, key=message_id)}


@app.get("/chats/{chat_id}/events", response_class=EventSourceResponse)
async def events(run: Chat, last_event_id: Annotated[int, Header(ge=0)] = 0) -> AsyncIterator[ServerSentEvent]:
    async for chunk in run.stream(last_event_id, follow=True):
        kind = "superseded" if chunk.superseded else "chunk"
        yield ServerSentEvent(id=str(chunk.cursor), event=kind, data={"call": chunk.call, **(chunk.value or {})})


@app.get("/chats/{chat_id}/approvals")
async def approvals(run: Chat) -> list[ow.Wait]:
    return [wait for wait in await run.waits() if wait.kind == "question"]


@app.put("/chats/{chat_id}/approvals/{approval_id}")
async def approve(run: Chat, approval_id: str, approved: Annotated[bool, Body(embed=True)]) -> None:
    try:
        await run.answer(approval_id, approved)
    except (ow.NotFound, ow.Conflict) as error:
        raise HTTPException(404 if isinstance(error, ow.NotFound) else 409, str(error)) from None
