"""Conversations: one turn for each message, whatever becomes of the turns before it."""

import asyncio
import threading
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel

import onceward as ow
from stage import beside_a_worker, eventually, kinds


@dataclass
class Chat:
    said: ow.History[str] = field(default_factory=ow.History)


class Shop:
    """A conversation that does as each word of a message says, and the refunds that it has really made."""

    def __init__(self, busy="queue"):
        self.refunds, self.told = [], []
        self.is_talking = threading.Event()

        @ow.effect
        def refund(order: str) -> str:
            self.refunds.append(order)
            return f"receipt {len(self.refunds)}"

        @ow.effect(approval=True)
        def close_account() -> None:
            self.refunds.append("closed")

        @ow.step
        def talk(word: str) -> None:
            ow.emit(word)
            while word == "forever":
                self.is_talking.set()
                ow.emit(word)
                threading.Event().wait(0.01)

        def do(word):
            verb, _, order = word.partition(":")
            if verb == "fail":
                raise ValueError("the model is down")
            if verb == "each":
                return ow.map(refund, order.split(","))[-1]
            return refund(order) if verb == "refund" else close_account() if verb == "close" else talk(word)

        @ow.conversation(state=Chat, busy=busy)
        def chat(state: Chat, text: str) -> list:
            state.said.append(text)
            missed = [ow.unanswered(), [[it.name, it.args, it.result] for it in ow.left_behind()]]
            return [*missed, [done for word in text.split() if (done := do(word))]]

        self.chat = chat


def question_of(reply):
    with pytest.raises(ow.Waiting) as waiting:
        reply.result()
    (wait,) = waiting.value.waits
    assert wait.kind == "question"
    return wait


def test_each_message_gets_its_own_reply_and_stream_in_order(anywhere):
    shop = Shop()
    chat = anywhere.conversation("c", shop.chat)
    assert chat.state() == Chat()
    first, second = chat.send("a b"), chat.send("c refund:1")
    assert second.result() == [[], [], ["receipt 1"]]
    assert first.result() == [[], [], []]
    assert [[it.value for it in reply.stream()] for reply in (first, second)] == [["a", "b"], ["c"]]
    assert [it.value for it in first.stream(next(first.stream()).cursor)] == ["b"]
    assert list(chat.state().said) == ["a b", "c refund:1"]
    assert chat.reply(second.id).result() == second.result()
    assert anywhere.get("c").status == "waiting"
    with pytest.raises(ow.NotFound, match="no message 0"):
        chat.reply(0).result()


def test_a_caller_answers_no_later_message_than_its_own(rt):
    shop = Shop()
    chat = rt.conversation("c", shop.chat)
    first, _ = chat.send("a"), chat.send("refund:1")
    first.result()
    assert shop.refunds == []


def test_a_stream_drives_the_conversation_when_no_worker_does(rt):
    chat = rt.conversation("c", Shop().chat)
    assert [it.value for it in chat.send("a b c").stream()] == ["a", "b", "c"]


def test_the_same_key_gives_the_same_reply(anywhere):
    shop = Shop("reject")
    chat = anywhere.conversation("c", shop.chat)
    replies = [chat.send("refund:1", key="k") for _ in range(2)]
    with pytest.raises(ow.Busy, match="earlier message"):
        chat.send("b")
    with pytest.raises(ow.Conflict, match="another message"):
        chat.send("refund:2", key="k")
    assert replies[0].result() == replies[1].result() == chat.send("refund:1", key="k").result()
    assert shop.refunds == ["1"]
    assert chat.send("b").result() == [[], [], []]


def test_a_failed_turn_fails_only_its_reply_and_its_effects_are_not_repeated(anywhere):
    shop = Shop()
    chat = anywhere.conversation("c", shop.chat)
    for text in ("refund:1 each:2,3 fail", "refund:1 fail"):
        with pytest.raises(ValueError, match="the model is down"):
            chat.send(text).result()
    unanswered, left_behind, results = chat.send("refund:1 refund:3").result()
    assert unanswered == ["refund:1 each:2,3 fail", "refund:1 fail"]
    assert sorted(args["order"] for _, args, _ in left_behind) == sorted(shop.refunds) == ["1", "2", "3"]
    assert results == ["receipt 1", f"receipt {shop.refunds.index('3') + 1}"]
    assert list(chat.state().said) == ["refund:1 refund:3"]
    # A turn has completed, so the same words now ask for another refund.
    assert chat.send("refund:1").result() == [[], [], ["receipt 4"]]
    anywhere.replay("c", shop.chat)


def test_a_left_behind_effect_with_other_arguments_needs_approval(rt):
    shop = Shop()
    chat = rt.conversation("c", shop.chat)
    chat.send("refund:1 fail")
    wait = question_of(reply := chat.send("refund:2"))
    assert "work that was given up" in wait.detail["reason"] and shop.refunds == ["1"]
    rt.get("c").answer(wait.id, True)
    assert reply.result()[2] == ["receipt 2"]


def test_an_interruption_stops_a_streaming_turn_and_does_not_repeat_its_refund(anywhere):
    shop = Shop("interrupt")

    def test():
        chat = anywhere.conversation("c", shop.chat)
        first = chat.send("refund:1 forever")
        assert shop.is_talking.wait(60)
        second = chat.send("refund:1 done")
        with pytest.raises(ow.Cancelled, match="interrupted"):
            first.result()
        assert second.result() == [["refund:1 forever"], [["refund", {"order": "1"}, "receipt 1"]], ["receipt 1"]]
        assert [it.value for it in second.stream()] == ["done"]
        assert {it.value for it in first.stream()} <= {"forever"}
        assert list(chat.state().said) == ["refund:1 done"]

    beside_a_worker(anywhere, test, shop.chat)
    assert shop.refunds == ["1"]
    anywhere.replay("c", shop.chat)


def test_an_interruption_withdraws_questions_and_cancels_the_messages_that_wait(rt):
    shop = Shop()
    chat = rt.conversation("c", shop.chat)
    wait = question_of(first := chat.send("close"))
    question_of(second := chat.send("refund:1"))
    third = chat.send("never mind", busy="interrupt")
    with pytest.raises(ow.Conflict, match="withdrawn"):
        rt.get("c").answer(wait.id, True)
    for reply in (first, second):
        with pytest.raises(ow.Cancelled):
            reply.result()
    assert third.result() == [["close", "refund:1"], [], []]
    assert shop.refunds == []


def test_the_next_turn_waits_for_an_effect_in_doubt(rt):
    made = []

    @ow.effect
    def pay(cents: int) -> str:
        made.append(cents)
        raise ConnectionError("reset")

    @ow.conversation(busy="interrupt")
    def chat(state, cents: int):
        return pay(cents)

    handle = rt.conversation("c", chat)
    for _ in range(2):
        with pytest.raises(ow.Waiting) as waiting:
            (reply := handle.send(5)).result()
        (doubt,) = waiting.value.waits
    rt.get("c").settle(doubt.id, ow.Happened("paid"))
    assert (reply.result(), made) == ("paid", [5])


class Order(BaseModel):
    number: int


def test_a_message_of_the_wrong_type_is_refused_and_nothing_is_lost(rt):
    @ow.conversation(state=list)
    def chat(state, order: Order) -> int:
        state.append(order.number)
        return order.number

    handle = rt.conversation("c", chat)
    first = handle.send({"number": 1})
    with pytest.raises(ow.Invalid, match="the message to chat is invalid at /number"):
        handle.send({"number": "many"})
    with pytest.raises(ow.Invalid, match="the message is invalid"):
        rt.get("c").signal("onceward.message", "many")
    assert (first.result(), handle.send(Order(number=2)).result(), handle.state()) == (1, 2, [1, 2])


def test_a_deploy_may_change_the_first_state_and_upgrade_an_old_one(rt):
    def define(first, **options):
        @ow.conversation(state=lambda: dict(first), name="chat", **options)
        def chat(state, text):
            state["turns"] += 1
            return dict(state)

        return rt.conversation("c", chat)

    define({"turns": 0}).send("a").result()
    assert define({"turns": 100}).send("b").result() == {"turns": 2}
    with pytest.raises(ow.Waiting, match="upgrade from version 1 raised KeyError"):
        (reply := define({}, version=2, upgrade=lambda old, _: old["oops"]).send("c")).result()
    upgraded = define({}, version=2, upgrade=lambda old, _: old | {"new": True})
    assert upgraded.state() == {"turns": 2, "new": True}
    assert upgraded.reply(reply.id).result() == {"turns": 3, "new": True}


def test_a_conversation_can_be_edited_forked_and_cancelled(rt):
    shop = Shop()
    chat = rt.conversation("c", shop.chat)
    chat.send("a").result()
    rt.get("c").edit([{"op": "add", "path": "/said/-", "value": "by hand"}])
    with pytest.raises(ValueError):
        chat.send("fail").result()
    at = len(kinds(rt, "c")) - 1
    chat.send("refund:1").result()
    rt.get("c").fork("f", at=at, effects="live")
    fork = rt.conversation("f", shop.chat)
    fork.send("refund:1 fail")
    assert fork.send("refund:1").result()[2] == ["receipt 1"] and shop.refunds == ["1"]
    assert list(fork.state().said) == ["a", "by hand", "refund:1"]

    unread = chat.send("b")
    rt.get("c").cancel()
    with pytest.raises(ow.Cancelled):
        unread.result()
    with pytest.raises(ow.Conflict, match="cancelled"):
        chat.send("c")


def test_a_long_conversation_loads_the_same_from_its_bookmarks(rt, stage):
    shop = Shop()
    chat = rt.conversation("c", shop.chat)
    for number in range(30):
        chat.send(f"refund:{number} fail")
        chat.send(f"refund:{number} fail")
        chat.send("x", busy="interrupt" if number % 5 == 0 else "queue")
        with ow.Runtime(stage.store) as other:
            other.conversation("c", shop.chat).send(f"y{number}").result()
    assert shop.refunds == [str(it) for it in range(30) if it % 5]
    assert "journal.bookmarked" in kinds(rt, "c")
    stage.cli("verify")


def test_async_turns_are_interrupted_and_brought_their_dependencies(rt):
    @ow.step(ignore="client")
    async def talk(text: str, client) -> str:
        ow.emit(text)
        await asyncio.sleep(3600 if text == "slow" else 0)
        return client(text)

    @ow.conversation(busy="interrupt", ignore="client")
    async def chat(state: dict, text: str, client) -> str:
        return await talk(" ".join([*ow.unanswered(), text]), client)

    async def main():
        handle = rt.aio.conversation("c", chat, client=str.upper)
        first = await handle.send("slow")
        async for _ in first.stream():
            second = await handle.send("quick")
        with pytest.raises(ow.Cancelled):
            await first.result()
        return await second.result()

    assert asyncio.run(main()) == "SLOW QUICK"


def test_many_processes_send_at_once_and_each_gets_its_own_reply(anywhere, stage):
    program = """
        import json, sys

        @ow.conversation(state=list, name="chat")
        def chat(state, text):
            state.append(text)
            return text.upper()

        handle = ow.Runtime().conversation("c", chat)
        replies = [handle.send(text, key=text) for n in range(5) for text in (f"{sys.argv[1]}{n}", f"both{n}")]
        print(json.dumps([it.result() for it in replies]))
    """
    for name, process in [(name, stage.start(program, name)) for name in "abc"]:
        assert stage.finish(process) == [it for n in range(5) for it in (f"{name.upper()}{n}", f"BOTH{n}")]
    assert len(state := anywhere.get("c").state()) == len(set(state)) == 20


def test_a_failed_turn_is_a_lifecycle_event(rt):
    reply = rt.conversation("c", Shop().chat).send("fail")
    list(reply.stream())
    event = eventually(lambda: next(rt.events(0)))
    assert (event.type, event.data["message"]) == ("run.turn_failed", reply.id)


def test_a_library_that_lets_out_a_cancellation_fails_only_its_turn(rt):
    @ow.conversation(state=list)
    async def chat(state: list, text: str) -> list:
        state.append(text)
        if text == "first":
            raise asyncio.CancelledError
        return state

    desk = rt.conversation("c", chat)
    with pytest.raises(RuntimeError, match="raised CancelledError, though nothing had interrupted it"):
        desk.send("first").result()
    assert desk.send("second").result() == ["second"]
