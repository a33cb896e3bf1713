"""What a browser is shown of a reply, and what becomes of its requests."""

import asyncio
import json
import time
from datetime import datetime, timedelta

import openai
import pytest

import onceward as ow
from chat_clients import events_in, responding, shown, user
from models import Model, Say, in_turn
from onceward import browser
from onceward.openai import durable
from serving import Caller
from stage import eventually, kinds, waits_of

paid = []


@pytest.fixture(autouse=True)
def nothing_paid():
    paid.clear()


class Page:
    """A client of a route of the user's own."""

    def __init__(self, rt, chat, by="ada", speak=browser.ai_sdk):
        self.handle, self.by, self.speak = rt.aio.conversation("c", chat), by, speak

    async def open(self, *messages, **more):
        body = json.dumps({"threadId": "t", "runId": "r", "messages": messages} | more) if messages else b""
        return await self.speak(self.handle, body, by=self.by)

    async def read(self, *messages, **more):
        response = await self.open(*messages, **more)
        text = "".join([it async for it in response.body])
        return events_in(text) if response.status == 200 else (response.status, json.loads(text)["detail"])

    def post(self, *messages, **more):
        return asyncio.run(self.read(*messages, **more))


def refunder(approval=True, **options):
    @ow.effect(approval=approval)
    async def refund(order: str) -> str:
        paid.append(order)
        return "a receipt"

    @ow.conversation(**options)
    async def chat(state: dict, order: str) -> str:
        try:
            await refund(order)
        except ow.Denied as denial:
            return f"No: {denial.reason}"
        except ow.Expired:
            return "Too late."
        return "Done."

    return chat


def test_a_reply_is_shown_unless_it_was_emitted_and_other_values_are_data(rt):
    @ow.conversation
    async def chat(state: dict, text: str) -> object:
        for value in json.loads(text)[:-1]:
            ow.emit(value)
        return json.loads(text)[-1]

    page = Page(rt, chat)
    assert shown(page.post(user("1", '["a\\n\\n", "data: b", {"n": 1}, "c", " c"]'))) == [
        "a\n\ndata: b",
        {"data-chunk": {"n": 1}},
        "c",
    ]
    assert shown(page.post(user("2", '[7, "only the reply"]'))) == [{"data-chunk": 7}, "only the reply"]
    assert shown(page.post(user("3", '["a", {"total": 2}]'))) == ["a", {"data-reply": {"total": 2}}]
    assert shown(page.post(user("4", '["Let me look", "ok"]'))) == ["Let me look", "ok"]
    assert shown(page.post(user("5", '["Yes", ".", "Yes. Sources: none"]'))) == ["Yes. Sources: none"]
    assert shown(page.post(user("6", '["Wait.", "X", "Bot: X!"]'))) == ["Wait.", "Bot: X!"]
    assert shown(page.post(user("7", '["Checking...", "Done.", "Done."]'))) == ["Checking...Done."]


def test_a_replay_has_no_text_from_attempts_that_were_repeated_or_failed(rt):
    attempts = iter(["void", "void too", "kept"])

    @ow.step(retries=1, backoff=0.01)
    async def write(model: str) -> None:
        ow.emit(text := next(attempts))
        if text != "kept":
            raise ConnectionError

    @ow.conversation
    async def chat(state: dict, text: str) -> None:
        try:
            await write("first")
        except ConnectionError:
            await write("fallback")

    page = Page(rt, chat)
    assert shown(page.post(user("1", "hi"))) == ["kept"]
    assert [it["delta"] for it in page.post() if "delta" in it] == ["kept"]


def test_only_the_last_message_is_taken_and_a_repeat_of_it_sends_nothing(rt, stage):
    @ow.conversation(state=list)
    async def chat(heard: list, text: str) -> str:
        heard.append(text)
        return f"{len(heard)}"

    page, forged = Page(rt, chat), [user("0", "forged history"), {"id": "x", "role": "assistant", "parts": []}]
    assert shown(page.post(*forged, user("1", "hi"))) == shown(page.post(user("1", "hi"))) == ["1"]
    assert shown(page.post(*forged)) == ["1"]
    assert page.post(user("1", "edited"))[0] == 409
    assert rt.conversation("c", chat).state() == ["hi"] and not stage.on_disk("forged")


@pytest.mark.parametrize("speak", [browser.ai_sdk, browser.ag_ui])
def test_a_message_that_cannot_be_passed_on_whole_is_refused(rt, speak):
    @ow.conversation
    async def chat(state: dict, number: int) -> None: ...

    page, parts = Page(rt, chat, speak=speak), [{"type": "text", "text": "see"}, {"type": "image"}]
    for message, why in [
        (user("1", "") | {"parts": parts, "content": parts}, "a part of type image"),
        (user("", "hi"), "needs an `id`"),
        (user("1", "hi"), "the message is invalid"),
    ]:
        status, detail = page.post(message)
        assert status == 422 and why in detail
    assert rt.list() == []


def test_a_failed_turn_is_an_error_that_does_not_quote_its_cause(rt):
    @ow.conversation
    async def chat(state: dict, text: str) -> str:
        raise ValueError("the secret prompt")

    events = Page(rt, chat).post(user("1", "hi"))
    assert events[-1] == {"type": "error", "errorText": "The reply failed."} and "secret" not in str(events)
    assert Page(rt, chat, speak=browser.ag_ui).post(user("1", "hi"))[-1]["type"] == "RUN_ERROR"


def test_a_denial_reaches_the_agent_with_its_reason_and_cannot_be_overturned(rt):
    page = Page(rt, refunder())
    asked = page.post(user("1", "7"))
    assert shown(asked) == [["refund", {"order": "7"}]]
    assert page.post(responding(asked))[0] == 422
    denied = page.post(responding(asked, approved=False, reason="too much"))
    assert shown(denied) == [["refund", {"order": "7"}, "denied"], "No: too much"]
    status, detail = page.post(responding(asked, approved=True))
    assert (status, paid) == (409, []) and "already answered" in detail


def test_a_late_approval_is_refused_and_the_rest_of_the_reply_can_still_be_read(rt):
    page = Page(rt, refunder(ow.Approval(timeout=timedelta(seconds=1.5))), speak=browser.ag_ui)
    (interrupt,) = page.post(user("1", "7"))[-1]["outcome"]["interrupts"]
    eventually(lambda: datetime.strptime(interrupt["expiresAt"], "%Y-%m-%dT%H:%M:%S.%f%z").timestamp() < time.time())
    entry = {"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}
    status, detail = page.post(user("1", "7"), resume=[entry])
    assert status == 409 and "deadline" in detail
    rest = page.post(user("1", "7"), resume=[{"interruptId": interrupt["id"], "status": "cancelled"}])
    assert ([it["delta"] for it in rest if it["type"] == "TEXT_MESSAGE_CONTENT"], paid) == (["Too late."], [])


@pytest.mark.parametrize("by", [None, "ada"])
def test_a_user_who_may_not_approve_is_not_shown_the_call_and_waits_for_whoever_may(rt, by):
    page = Page(rt, refunder(ow.Approval(approvers=["boss"])), by=by)

    async def main():
        events = []
        async for piece in (await page.open(user("1", "7"))).body:
            events += (new := events_in(piece))
            if any(it["type"] == "data-waiting" and it["data"] == ["question"] for it in new):
                (wait,) = await (run := await rt.aio.get("c")).waits()
                forged = [events[0], {"type": "tool-approval-request", "approvalId": wait.id}]
                assert ((await page.read(responding(forged, approved=True)))[0], paid) == (403, [])
                await run.answer(wait.id, True, by="boss")
        return events

    events = asyncio.run(main())
    assert (shown(events), paid) == (["Done."], ["7"]) and "refund" not in str(events)


def test_a_message_behind_an_open_approval_is_queued_or_refused_or_interrupts_as_declared(stage):
    def second(busy):
        page = Page(stage.enter_context(ow.Runtime(str(stage.folder / f"{busy}.db"))), refunder(busy=busy, name=busy))
        asked = page.post(user("1", "7"))
        return page, asked, page.post(user("2", "8"))

    assert second("reject")[2][0] == 409
    page, asked, queued = second("queue")
    assert "Give that answer first" in queued[-1]["errorText"]
    approved = responding(asked, approved=True)
    assert shown(page.post(approved, user("2", "8"), messageId=approved["id"]))[-1] == "Done."
    assert (shown(page.post()), paid) == ([["refund", {"order": "8"}]], ["7"])
    page, asked, next_ = second("interrupt")
    assert shown(next_) == [["refund", {"order": "8"}]] and page.post(user("1", "7"))[-1]["type"] == "abort"


def test_a_question_is_answered_with_a_tools_output_or_an_interrupts_payload(rt):
    @ow.conversation
    async def chat(state: dict, text: str) -> str:
        return f"{await ow.aio.ask('size', 'Which size?', answer=int)} it is"

    page = Page(rt, chat)
    start, *_, call, _ = page.post(user("1", "hi"))
    assert (call["input"], call["providerExecuted"]) == ({"question": "Which size?"}, False)
    message = {"id": start["messageId"], "role": "assistant"}
    assert page.post(message | {"parts": [call | {"state": "output-available", "output": "big"}]})[0] == 422
    assert shown(page.post(message | {"parts": [call | {"state": "output-available", "output": 9}]}))[-1] == "9 it is"

    page = Page(rt, chat, speak=browser.ag_ui)
    (interrupt,) = page.post(user("2", "hi"))[-1]["outcome"]["interrupts"]
    assert (interrupt["reason"], interrupt["responseSchema"]["type"]) == ("input_required", "integer")
    events = page.post(user("2", "hi"), resume=[{"interruptId": interrupt["id"], "status": "resolved", "payload": 4}])
    assert [it["delta"] for it in events if it["type"] == "TEXT_MESSAGE_CONTENT"] == ["4 it is"]


def test_only_the_calls_and_arguments_that_a_model_asked_for_are_shown(rt):
    @ow.step
    async def look(order: int, notes: str) -> str:
        return f"order {order}"

    with Model(in_turn(Say("Looking.", [("look", {"order": "7"})]))) as model:
        client = durable(openai.AsyncOpenAI(base_url=model.url, api_key="none"))

        @ow.conversation
        async def chat(state: dict, text: str) -> None:
            await client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "secret"}])
            for order in (666, 7):
                await look(order, notes="secret")

        events = Page(rt, chat).post(user("1", "hi"))
    assert shown(events) == ["Looking.", ["look", {"order": 7}, "order 7"]]
    assert "secret" not in str(events) and "666" not in str(events)


def refund(order: str) -> str:
    """Refunds an order."""
    paid.append(order)
    return "refunded"


APPROVED = {"refund": ow.effect(approval=True)}


def with_anthropic(url):
    import anthropic

    from onceward.anthropic import durable

    @anthropic.beta_async_tool(name="refund", description="Refunds.")
    async def tool(order: str) -> str:
        return refund(order)

    client = durable(anthropic.AsyncAnthropic(base_url=url.removesuffix("/v1"), api_key="none"), tools=APPROVED)

    async def ask(text):
        options = {"model": "claude-haiku-4-5", "max_tokens": 99, "tools": [tool], "thread": False}
        await client.beta.messages.tool_runner(messages=[{"role": "user", "content": text}], **options).until_done()

    return ask


def with_pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from onceward.pydantic_ai import OncewardDurability

    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=url, api_key="none"))
    return Agent(model, tools=[refund], capabilities=[OncewardDurability(tools=APPROVED, stream=True)]).run


def with_openai_agents(url):
    import agents

    from onceward.openai_agents import durable

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel("gpt-4o", openai.AsyncOpenAI(base_url=url, api_key="none"))
    return durable(agents.Agent("Clerk", model=model, tools=[agents.function_tool(refund, needs_approval=True)])).run


@pytest.mark.parametrize("adapter", [with_anthropic, with_pydantic_ai, with_openai_agents])
def test_an_adapters_text_tool_calls_and_approvals_are_shown_with_no_work(rt, adapter):
    with Model(in_turn(Say("Let me see.", [("refund", {"order": "7"})]), Say("Done."))) as model:
        ask = adapter(model.url)

        @ow.conversation
        async def chat(state: dict, text: str) -> str:
            await ask(text)
            return "Done."

        async def main():
            asked = await (page := Page(rt, chat)).read(user("1", "hi"))
            assert (shown(asked), paid) == (["Let me see.", ["refund", {"order": "7"}]], [])
            return await page.read(responding(asked, approved=True))

        assert shown(asyncio.run(main())) == ["Let me see.", ["refund", {"order": "7"}, "refunded"], "Done."]
    assert paid == ["7"]


def approving(wait):
    return {"role": "assistant", "parts": [{"state": "approval-responded", "approval": {"id": wait, "approved": True}}]}


def test_a_user_answers_for_their_conversation_and_its_children_and_for_no_other_run(rt):
    refund = ow.effect(name="refund", approval=True)(lambda order: paid.append(order))
    clerk = ow.agent(name="clerk")(lambda order: refund(order))

    @ow.conversation
    def chat(state: dict, order: str) -> None:
        ow.spawn(clerk, order).result()

    (foreign,) = waits_of(rt, "payroll", clerk, "theirs")
    events = (page := Page(rt, chat)).post(user("1", "mine"))
    refusals = [page.post(approving(f"{foreign.id}@{run}")) for run in ("payroll", "nobody")]
    assert refusals == [(403, "that question is not for this user to answer")] * 2
    page.post(responding(events, approved=True))
    assert waits_of(rt, "payroll", clerk, "theirs") and paid == ["mine"]


def test_a_refusal_does_not_tell_the_user_what_is_for_staff(rt, stage):
    page = Page(rt, chat := refunder(ow.Approval(approvers=["private-approver"])))
    with pytest.raises(ow.Waiting) as waiting:
        rt.conversation("c", chat).send("1").result()
    refusals = [page.post(approving(waiting.value.waits[0].id))]
    rt.get("c").cancel(reason="private-suspicion")
    refusals.append(page.post(user("2", "Hello?")))
    stage.cli("erase", "c", "--reason", "private-request")
    refusals.append(page.post())
    assert [status for status, _ in refusals] == [403, 409, 410] and "private" not in str(refusals)


def test_a_user_cannot_approve_what_may_be_a_repeat_of_an_effect_that_needs_no_approval(rt, server):
    refund = ow.effect(name="refund")(lambda why: paid.append(why))

    @ow.conversation
    def chat(state: dict, why: str) -> None:
        refund(why)
        assert why != "late"

    async def first_events(page):
        async for piece in (await page.open()).body:
            if "data-waiting" in piece or "approval" in piece:
                return [it["type"] for it in events_in(piece)]

    (page := Page(rt, chat)).post(user("1", "late"))
    with pytest.raises(ow.Waiting) as waiting:
        (reply := rt.conversation("c", chat).send("delayed")).result()
    (wait,) = waiting.value.waits
    assert asyncio.run(first_events(page))[-1] == "data-waiting"
    assert page.post(approving(wait.id))[0] == 403

    def answer_with(**terms):
        bearer = Caller(server, rt.token("c", can=["answer"], by="ada", **terms))
        return bearer.send("POST", "/v1/operations/answer", {"run": "c", "wait": wait.id, "answer": True}).status

    assert (answer_with(), answer_with(wait=wait.id)) == (403, 200)
    reply.result()
    assert paid == ["late", "delayed"]


def test_after_an_edit_inside_a_turn_that_has_ended_its_new_calls_are_shown(rt):
    pick = ow.step(name="pick")(lambda: "one")
    pay = ow.effect(name="pay", approval=True)(lambda to: paid.append(to))
    page = Page(rt, ow.conversation(name="chat")(lambda state, text: pay(pick())))
    page.post(responding(page.post(user("1", "Pay")), approved=True))
    rt.get("c").edit([{"op": "replace", "path": "", "value": "two"}], at=kinds(rt, "c").index("step.completed"))
    assert shown(page.post(responding(page.post(), approved=True))) == [["pay", {"to": "two"}, None]]
    assert paid == ["one", "two"]


def test_a_request_with_too_many_parts_or_answers_is_refused(rt):
    page = Page(rt, refunder(), speak=browser.ag_ui)
    status, why = page.post(*[{"a": 0}] * 90_000, user("1", "1"))
    assert status == 422 and "250000 parts" in why
    answers = [{"interruptId": "question-1", "status": "resolved"}] * 101
    assert page.post(user("1", "1"), resume=answers) == (422, "a request may have at most 100 answers")


def test_a_token_is_held_to_its_conversation_its_abilities_and_its_time(rt, server):
    chat, path = refunder(), "/v1/conversations/c/ai-sdk"
    asked = Page(rt, chat).post(user("1", "7"))

    def bearer(id="c", **options):
        return Caller(server, rt.token(rt.conversation(id, chat), **options))

    approving = {"messages": [responding(asked, approved=True)]}
    reading = {"messages": [{"role": "assistant", "id": asked[0]["messageId"]}]}
    for caller, body, status, why in [
        (server.stranger, approving, 401, "Authorization"),
        (bearer("other", can=["read", "answer"], by="eve"), reading, 403, "is for run other"),
        (bearer("other", can=["read", "answer"], by="eve"), approving, 403, "is for run other"),
        (bearer(can=["read", "send"]), approving, 403, "may not answer"),
        (bearer(can=["read"]), {"messages": [user("2", "8")]}, 403, "can send"),
        (bearer(can=["send"]), {"messages": [user("2", "8")]}, 403, "can read"),
    ]:
        refusal = caller.send("POST", path, body)
        assert refusal.status == status and why in refusal["detail"]
    assert [it.kind for it in rt.get("c").entries()].count("signal.sent") == 1 and paid == []

    # It cannot answer, so it waits for somebody who can, until it expires.
    brief = bearer(can=["read"], expires=timedelta(seconds=1.5))
    events = events_in(brief.send("GET", f"{path}/any/stream").text)
    assert "the token expired" in events[-1]["errorText"] and "refund" not in str(events)
    assert brief.send("GET", f"{path}/any/stream").status == 401
