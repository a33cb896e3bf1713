"""What a run emits reaches its readers once each and in order, whatever dies."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from urllib.parse import quote

import pytest

import onceward as ow
from sse import subscribed
from stage import PATIENCE, Fuse, beside_a_worker, eventually, interrupted, kinds, only_wait, waits_of

# It counts until it is told to stop, and then to 50 at least.
COUNTER = """
    import itertools, sys, time

    @ow.step
    def count():
        for number in itertools.count():
            if number >= 50 and world.notes("stop"):
                return number
            ow.emit(number)
            time.sleep(0.002)

    @ow.agent
    def counter():
        ow.emit("hello")
        return count()

    with ow.Runtime(lease=float(sys.argv[1])) as rt:
        world.tell(rt.run, "r", counter)
"""


@ow.step
def say(*values):
    for value in values:
        ow.emit(value)


def turn(state: int):
    say(*ow.receive("message").split())
    return state + 1


speaker = ow.agent(name="speaker")(lambda values: say(*values))
echo = ow.agent(name="echo")(lambda: ow.loop(turn, 0))
VOID = object()


def values(chunks):
    return [VOID if chunk.superseded else chunk.value for chunk in chunks]


def cursors(chunks):
    return [chunk.cursor for chunk in chunks]


def stop_counting(stage):
    (stage.folder / "stop.jsonl").write_text("true\n")


def started(rt):
    eventually(rt.list)
    return rt.get("r")


class TestReading:
    def test_a_reader_goes_on_from_any_cursor_and_chunks_are_not_entries(self, anywhere):
        sent = ["a", None, {"deep": [1.5, 2**70]}, b"\xff", "nul\0", "é\n"]
        anywhere.run("r", speaker, sent)
        anywhere.run("silent", speaker, [])
        run = anywhere.get("r")
        assert cursors(run.stream()) == [1, 2, 3, 4, 5, 6]
        assert [values(run.stream(cursor)) for cursor in range(7)] == [sent[cursor:] for cursor in range(7)]
        assert (kinds(anywhere), list(anywhere.get("silent").stream())) == (kinds(anywhere, "silent"), [])

    def test_chunks_arrive_while_their_steps_execute_and_tell_them_apart(self, anywhere):
        heard = asyncio.Event()

        @ow.step
        async def talk(name):
            ow.emit(name)
            await asyncio.wait_for(heard.wait(), PATIENCE)
            ow.emit(name)

        @ow.agent
        async def pair():
            await asyncio.gather(talk("ada"), talk("bo"))

        async def main():
            by_call, run = {}, await anywhere.aio.start("r", pair)
            async with anywhere.aio.worker(pair):
                async for chunk in run.stream():
                    by_call.setdefault((chunk.name, chunk.call), []).append(chunk.value)
                    if len(by_call) == 2:
                        heard.set()
            return sorted(by_call.values())

        assert asyncio.run(main()) == [["ada", "ada"], ["bo", "bo"]]

    def test_a_signal_gives_the_cursor_of_its_reply_and_the_same_one_when_sent_again(self, anywhere):
        def test():
            run, replies = anywhere.start("r", echo), []
            for key, message in enumerate(["one two", "one two", "three"]):
                cursor = run.signal("message", message, key=str(key))
                replies.append((cursor, values(run.stream(cursor))))
            assert replies == [(0, ["one", "two"]), (2, ["one", "two"]), (4, ["three"])]
            assert run.signal("message", "one two", key="1") == 2

        beside_a_worker(anywhere, test, echo)

    def test_a_follower_stays_through_waits_until_the_run_ends(self, rt):
        def test():
            run = rt.start("r", echo)
            follower = run.stream(follow=True)
            for word in ("one", "two"):
                only_wait(run, "signal")
                threading.Timer(0.1, run.signal, ("message", word)).start()
                assert next(follower).value == word
            run.cancel()
            assert list(follower) == []

        beside_a_worker(rt, test, echo)

    def test_a_stream_ends_when_it_is_a_child_that_waits_for_somebody(self, server, rt):
        waits_of(rt, "r", ow.agent(name="parent")(lambda: ow.spawn(echo).result()))
        with subscribed(server.operator, "/v1/runs/r/stream") as feed:
            assert list(feed) == [("end", 0, {"ended": False})]

    def test_a_copy_keeps_streams_and_their_cursors(self, rt, stage, postgres):
        rt.start("r", echo).signal("message", "one two")
        waits_of(rt, "r", echo)
        rt.run("over", speaker, ["done"])
        before = [list(rt.get(id).stream()) for id in ("r", "over")]
        stage.cli("copy", stage.store, target := postgres.store())
        with ow.Runtime(target) as moved:
            assert [list(moved.get(id).stream()) for id in ("r", "over")] == before
            assert moved.get("r").signal("message", "three") == 2
            waits_of(moved, "r", echo)
            assert values(moved.get("r").stream(1)) == ["two", "three"]


class TestAttempts:
    def test_a_retry_supersedes_the_chunks_of_its_own_call_and_no_others(self, anywhere):
        attempts = iter(range(3))

        @ow.step(retries=2, backoff=0.001)
        def flaky():
            ow.emit(attempt := next(attempts))
            return 1 // (attempt // 2)

        anywhere.run("r", ow.agent(name="a")(lambda: [say("same"), flaky(), say("same")]))
        chunks = list(anywhere.get("r").stream())
        assert values(chunks) == ["same", 0, VOID, 1, VOID, 2, "same"]
        assert (len({it.call for it in chunks[1:-1]}), len({it.call for it in chunks})) == (1, 3)

    def test_an_attempt_that_ran_late_cannot_add_to_the_next(self, rt):
        attempts, retried, spoken = iter(range(2)), threading.Event(), threading.Event()

        @ow.step(retries=1, backoff=0.001, timeout=0.5)
        def slow():
            ow.emit(attempt := next(attempts))
            if attempt == 0:
                retried.wait(PATIENCE)
                ow.emit("late")
                spoken.set()
            retried.set()
            spoken.wait(PATIENCE)

        rt.run("r", ow.agent(name="a")(lambda: slow()))
        assert values(rt.get("r").stream()) == [0, VOID, 1]

    def test_a_replay_emits_nothing(self, anywhere):
        fuse = Fuse()
        tell = ow.effect(name="tell")(lambda: ow.emit("effect"))
        agent = ow.agent(name="a")(lambda: [ow.emit("agent"), say("step"), tell(), fuse(), say("after")])
        interrupted(anywhere, "r", agent)
        for _ in range(2):
            anywhere.run("r", agent)
            assert values(anywhere.get("r").stream()) == ["agent", "step", "effect", "after"]

    def test_an_agent_that_emits_one_value_many_times_is_not_taken_to_be_looping(self, rt):
        rt.run("r", ow.agent(name="a")(lambda: [ow.emit(".") for _ in range(120)]))
        assert values(rt.get("r").stream()) == ["."] * 120

    def test_a_reader_misses_nothing_when_the_emitter_is_killed(self, anywhere, stage):
        first = stage.start(COUNTER, 1)
        reader = started(anywhere).stream()
        seen = list(islice(reader, 20))
        first.kill()
        first.wait()
        stop_counting(stage)
        assert stage.run(COUNTER, 30) == {"result": 50}
        seen += reader
        assert cursors(seen) == list(range(1, len(seen) + 1))
        assert values(seen) == ["hello", *range(len(seen) - 52), VOID, *range(50)]
        assert list(anywhere.get("r").stream()) == seen

    def test_a_stream_ends_if_its_run_is_cancelled_after_the_emitter_died(self, server, rt):
        emitter = server.stage.start(COUNTER, 1)
        next(started(rt).stream())
        emitter.kill()
        emitter.wait()
        rt.get("r").cancel()
        with subscribed(server.operator, "/v1/runs/r/stream") as feed:
            assert list(feed)[-1].data == {"ended": True}


class TestServer:
    def test_readers_miss_nothing_when_the_server_is_killed(self, server):
        stage, me = server.stage, server.caller("me")
        emitter = stage.start(COUNTER, 30, **me.env)
        with me.runtime() as rt, ThreadPoolExecutor() as threads:
            by_sdk, seen = threads.submit(list, started(rt).stream()), []
            try:
                for _ in range(2):
                    # As in a browser, the URL stays as it was, and the header says where to go on from.
                    with subscribed(me, "/v1/runs/r/stream?cursor=0", seen[-1].id if seen else None) as feed:
                        seen += islice(feed, 20)
                        server.kill()
                        seen += feed
                    server.start()
            finally:
                stop_counting(stage)
            with subscribed(me, "/v1/runs/r/stream?cursor=0", seen[-1].id) as feed:
                *seen, end = *seen, *feed
            sent = ["hello", *range(stage.finish(emitter)["result"])]
            assert values(by_sdk.result(PATIENCE)) == sent
        assert [(it.event, it.id, it.data["value"]) for it in seen] == [("chunk", *it) for it in enumerate(sent, 1)]
        assert end == ("end", len(sent), {"ended": True})

    def test_a_chunk_cannot_pass_for_an_event_and_a_void_one_has_an_event_of_its_own(self, server, rt):
        fuse, id, forgery = Fuse(), "chats/ada 1?", "\r\n\nevent: end\nid: 9\ndata: {}\n\n"
        shaky = ow.step(name="shaky")(lambda: [ow.emit(forgery), fuse()])
        agent = ow.agent(name="a")(lambda: [shaky(), ow.receive("go")])
        interrupted(rt, id, agent)
        waits_of(rt, id, agent)
        with subscribed(server.operator, f"/v1/runs/{quote(id, safe='')}/stream") as feed:
            seen = list(feed)
        assert [it[:2] for it in seen] == [("chunk", 1), ("superseded", 2), ("chunk", 3), ("end", 3)]
        assert (seen[2].data["value"], seen[3].data) == (forgery, {"ended": False})

    def test_a_stream_is_its_owners_alone_and_ends_with_the_key_or_the_server(self, server):
        me, other, path = server.caller("me"), server.caller("other"), "/v1/runs/r/stream?follow=true"
        with me.runtime() as rt:
            rt.start("r", echo).signal("message", "private")
            waits_of(rt, "r", echo)
        assert [caller.send("GET", path).status for caller in (other, server.stranger)] == [404, 401]
        assert "private" not in server.stage.cli("stream", "r", code=1, **other.env)
        with subscribed(me, path) as mine, subscribed(server.operator, path) as operators:
            assert next(mine).data["value"] == next(operators).data["value"] == "private"
            server.operator.post("/v1/operations/revoke_key", {"name": "me"})
            assert list(mine) == []
            server.process.terminate()
            assert (list(operators), server.process.wait(PATIENCE)) == ([], 0)

    def test_a_bad_cursor_or_query_is_refused_before_the_stream_begins(self, server, rt):
        rt.run("r", speaker, ["a"])
        send, path = server.operator.send, "/v1/runs/r/stream"
        for bad in ("-1", "x", "1.5", "2", str(2**64 - 1), str(2**64)):
            replies = send("GET", f"{path}?cursor={bad}"), send("GET", path, Last_Event_ID=bad)
            assert [reply.status for reply in replies] == [422, 422], bad
        assert [send("GET", f"{path}?{query}").status for query in ("follow=maybe", "from=1")] == [422, 422]
        assert [send("GET", f"/v1/runs/{id}/stream").status for id in ("missing", "%00", "x" * 2000)] == [404, 422, 422]


class TestInput:
    def test_the_command_lets_no_chunk_control_the_terminal(self, rt, stage):
        sent = ["one\n", "\x1b[2J\r\x07\x9b\u202e", {"title": "\x1b]0;x\x9c"}, "two"]
        rt.run("r", speaker, sent)
        plain, lines = stage.cli("stream", "r"), stage.cli("stream", "r", "--json").splitlines()
        assert plain.startswith("one\n") and plain.endswith("two\n") and plain.count("\n") == 3
        assert all(line.isprintable() for line in plain.split("\n") + lines)
        assert [json.loads(line)["value"] for line in lines] == sent
        assert stage.cli("stream", "r", "--cursor", 3) == "two\n"
        assert "goes only to 4" in stage.cli("stream", "r", "--cursor", 5, code=1)

    def test_what_cannot_be_kept_is_refused_and_leaves_no_gap(self, rt):
        @ow.step
        def careless():
            for bad in (object(), "x" * (64 << 20)):
                with pytest.raises(ow.OncewardError):
                    ow.emit(bad)
            ow.emit("fine")

        with pytest.raises(ow.Invalid, match="emit"):
            ow.emit("outside any run")
        rt.run("r", ow.agent(name="a")(lambda: careless()))
        assert [(chunk.cursor, chunk.value) for chunk in rt.get("r").stream()] == [(1, "fine")]
        for cursor in (-1, 2, 0.5, "0", None, 2**64):
            with pytest.raises(ow.Invalid, match="cursor"):
                list(rt.get("r").stream(cursor))
