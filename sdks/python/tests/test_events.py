"""Lifecycle events reach subscribers and webhooks."""

import asyncio
import base64
import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

import onceward as ow
from serving import Server
from sse import subscribed
from stage import PATIENCE, eventually, waits_of


@ow.effect
def pay(card):
    raise TimeoutError


asker = ow.agent(name="asker")(lambda: ow.ask("Go on?", answer=bool))
doubter = ow.agent(name="doubter")(lambda: pay("4242-4242"))
idler = ow.agent(name="idler")(lambda: None)


class Hook(BaseHTTPRequestHandler):
    """Notes each request, and gives it the next of the server's `script`, or else its `status`."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.script.pop(0) if self.server.script else self.server.status
        self.server.requests.append((self.path, status, body, dict(self.headers)))
        self.send_response(status)
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Hook)
        self.requests, self.script, self.status, self.secrets = [], [], 204, {}
        self.retry_after = None
        self.url = f"http://127.0.0.1:{self.server_port}"

    def add(self, stage, name, *flags):
        added = stage.cli("webhooks", "add", name, f"{self.url}/{name}", *flags, "--json")
        self.secrets[name] = json.loads(added)["secret"]

    def taken(self, name, count):
        """The events that `name` has accepted, once there are `count`. Each must verify."""

        def accepted():
            return [signed for path, status, *signed in self.requests if (path, status) == (f"/{name}", 204)]

        eventually(lambda: len(accepted()) >= count)
        return [Webhook(self.secrets[name]).verify(*signed) for signed in accepted()]


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.01,)).start()
        yield receiver
        receiver.shutdown()


def printed(stage, *flags):
    return [json.loads(line) for line in stage.cli("events", "--json", *flags).splitlines()]


def webhooks(server):
    return server.operator.post("/v1/operations/list_webhooks")


def runs(events):
    return [event["data"]["run"] for event in events]


class TestSubscriptions:
    def test_a_question_and_a_doubt_are_told_once_with_what_it_takes_to_end_them(self, anywhere, stage):
        anywhere.run("earlier", idler)
        from_now = anywhere.events()
        for _ in range(2):
            waits_of(anywhere, "q", asker)
            waits_of(anywhere, "d", doubter)
        question, doubt = islice(from_now, 2)
        assert [(it.type, it.data["run"]) for it in (question, doubt)] == [("run.question", "q"), ("run.doubt", "d")]
        anywhere.get("q").answer(question.data["wait"]["id"], True)
        anywhere.get("d").settle(doubt.data["wait"]["id"], ow.Happened("paid"))
        assert (anywhere.run("q", asker), anywhere.run("d", doubter)) == (True, "paid")

        told = printed(stage)
        types = ["run.completed", "run.question", "run.doubt", "run.completed", "run.completed"]
        assert [(it["cursor"], it["type"]) for it in told] == list(enumerate(types, 1))
        assert printed(stage, "--cursor", doubt.cursor) == told[3:] and "4242-4242" not in json.dumps(told)
        assert next(anywhere.events(question.cursor)) == doubt

        async def first_after(cursor):
            async for event in anywhere.aio.events(cursor):
                return event

        assert asyncio.run(first_after(question.cursor)) == doubt
        for cursor in (-1, 6, "0"):
            with pytest.raises(ow.Invalid, match="cursor"):
                next(anywhere.events(cursor))

    def test_a_subscriber_misses_nothing_when_the_server_is_killed(self, server, rt):
        rt.run("earlier", idler)
        with subscribed(server.operator, "/v1/events") as feed:
            waits_of(rt, "q", asker)
            seen = [next(feed)]
            server.kill()
            seen += feed
        waits_of(rt, "d", doubter)
        server.start()
        with subscribed(server.operator, "/v1/events", seen[-1].id) as feed:
            rt.get("q").cancel()
            seen += islice(feed, 2)
        assert [it[:2] for it in seen] == [("run.question", 2), ("run.doubt", 3), ("run.cancelled", 4)]
        assert [it.data for it in seen] == printed(server.stage, "--cursor", 1)

    def test_a_key_that_cannot_read_everything_gets_no_events(self, server):
        callers = [server.caller("agent"), server.caller("worker", "worker"), server.stranger]
        assert [caller.send("GET", "/v1/events?cursor=0").status for caller in callers] == [403, 403, 401]
        with callers[0].runtime() as rt, pytest.raises(ow.OncewardError, match="agent"):
            next(rt.events(0))
        assert [server.operator.send("GET", f"/v1/events?cursor={bad}").status for bad in (1, -1, "x")] == [422] * 3


class TestWebhooks:
    @pytest.mark.parametrize("store", ["sqlite", "postgres"])
    def test_a_question_a_doubt_and_a_stall_arrive_signed_and_once_from_two_servers(
        self, stage, receiver, request, store
    ):
        if store == "postgres":
            stage.store = request.getfixturevalue("postgres").store()
        server, _ = Server(stage), Server(stage, name="second")
        ada, bo = server.caller("ada"), server.caller("bo")
        with ada.runtime() as rt:
            rt.run("earlier", idler)
            receiver.add(stage, "all")
            receiver.add(stage, "chat", "--type", "run.question", "--type", "run.doubt", "--type", "record.stalled")
            waits_of(rt, "q", asker)
            waits_of(rt, "d", doubter)
        id = ada.post("/v1/records", {"intent": "Write", "performer": "bo", "stall_after_seconds": 1})["id"]
        bo.post(f"/v1/records/{id}/accept")
        ada.post(f"/v1/records/{id}/activate")

        question, doubt, stall = receiver.taken("chat", 3)
        assert [it["type"] for it in (question, doubt, stall)] == ["run.question", "run.doubt", "record.stalled"]
        assert "Go on?" in json.dumps(question) and (stall["data"]["record"], stall["data"]["performer"]) == (id, "bo")
        eventually(lambda: not any(webhook["behind"] for webhook in webhooks(server)))
        everything = [event | {"cursor": cursor} for cursor, event in enumerate(receiver.taken("all", 6), 2)]
        assert (everything, len(receiver.requests)) == (printed(stage, "--cursor", 1), 9)
        path, _, body, headers = receiver.requests[0]
        with pytest.raises(WebhookVerificationError):
            Webhook(receiver.secrets["chat" if path == "/all" else "all"]).verify(body, headers)

    def test_an_event_is_sent_again_in_its_turn_and_under_its_id_after_an_error_and_a_kill(self, server, rt, receiver):
        receiver.add(server.stage, "chat")
        receiver.script, receiver.status = [307], 500
        for id in ("one", "two"):
            waits_of(rt, id, asker)
        eventually(lambda: "500" in (webhooks(server)[0]["error"] or ""))
        server.kill()
        receiver.status = 204
        waits_of(rt, "three", asker)
        server.start()
        assert runs(receiver.taken("chat", 3)) == ["one", "two", "three"]
        ids = [headers["webhook-id"] for *_, headers in receiver.requests]
        assert len(ids) >= 5 and len(set(ids[:-2])) == 1 and len(set(ids)) == 3
        assert {path for path, *_ in receiver.requests} == {"/chat"}, "a redirect is not followed"
        eventually(lambda: [(it["behind"], it["error"]) for it in webhooks(server)] == [(0, None)])

    @pytest.mark.parametrize("form", ["seconds", "date"])
    def test_an_event_is_sent_again_no_sooner_than_retry_after_says(self, server, rt, receiver, form):
        receiver.add(server.stage, "chat")
        soonest = int(time.time()) + 4
        receiver.script, receiver.retry_after = [429], "3" if form == "seconds" else formatdate(soonest, usegmt=True)
        rt.run("one", idler)
        receiver.taken("chat", 1)
        first, second = (int(headers["webhook-timestamp"]) for *_, headers in receiver.requests)
        assert second >= (first + 3 if form == "seconds" else soonest - 1)

    def test_one_that_is_gone_is_sent_nothing_more_and_the_operator_is_shown(self, server, rt, receiver):
        receiver.add(server.stage, "old")
        receiver.script = [410]
        rt.run("one", idler)
        assert "webhook old is gone" in server.process.stderr.readline()
        server.kill()
        server.start()
        receiver.add(server.stage, "new")
        # The pause before this one's second try is as long as the other's would be.
        receiver.script = [500]
        rt.run("two", idler)
        receiver.taken("new", 1)
        assert [path for path, *_ in receiver.requests] == ["/old", "/new", "/new"]
        assert {it["name"]: it["gone"] for it in webhooks(server)} == {"new": False, "old": True}
        assert "410 Gone" in (listed := server.stage.cli("webhooks")) and "--cursor 0" in listed
        assert 'onceward_webhooks{state="gone"} 1' in server.caller("scraper", "auditor").send("GET", "/metrics").text

        server.stage.cli("webhooks", "remove", "old")
        receiver.add(server.stage, "old")
        rt.run("three", idler)
        assert runs(receiver.taken("old", 1)) == ["three"]

    def test_a_secret_is_shown_once_is_not_stored_and_ends_with_its_webhook(self, server, rt, receiver):
        stage, body = server.stage, {"name": "chat", "url": f"{receiver.url}/chat"}
        first, again = (
            server.operator.send("POST", "/v1/operations/add_webhook", body, Idempotency_Key="k") for _ in "12"
        )
        secret = receiver.secrets["chat"] = first["secret"]
        assert again.json == first.json | {"secret": None}
        rt.run("one", idler)
        receiver.taken("chat", 1)
        eventually(lambda: webhooks(server)[0]["behind"] == 0)
        assert secret not in stage.cli("webhooks") + stage.cli("webhooks", "--json")

        stage.cli("webhooks", "remove", "chat")
        rt.run("unheard", idler)
        receiver.requests.clear()
        receiver.add(stage, "chat")
        rt.run("two", idler)
        assert runs(receiver.taken("chat", 1)) == ["two"] and receiver.secrets["chat"] != secret
        stage.cli("verify")

        server.process.terminate()
        logged = "".join(server.process.communicate(timeout=PATIENCE)).encode()
        rt.close()
        kept = logged + b"".join(file.read_bytes() for file in stage.folder.glob("ledger.db*") if file.is_file())
        for text in (it.removeprefix("whsec_") for it in (secret, receiver.secrets["chat"])):
            raw = base64.b64decode(text)
            assert not any(form in kept for form in (text.encode(), raw, raw.hex().encode()))

    def test_a_copy_waits_for_what_is_owed_and_then_signs_with_the_same_secret(self, server, rt, receiver, postgres):
        stage, target = server.stage, postgres.store()
        server.kill()
        receiver.add(stage, "chat")
        waits_of(rt, "before", asker)
        assert "webhook chat is behind" in stage.cli("copy", stage.store, target, code=1)
        server.start()
        eventually(lambda: webhooks(server)[0]["behind"] == 0)
        server.kill()
        stage.cli("copy", stage.store, target)
        stage.store = target
        server.start()
        with server.operator.runtime() as moved:
            waits_of(moved, "after", asker)
        assert runs(receiver.taken("chat", 2)) == ["before", "after"]

    def test_a_bad_webhook_is_refused(self, server, receiver):
        def status(operation, **body):
            return server.operator.send("POST", f"/v1/operations/{operation}_webhook", body).status

        good, place = {"name": "chat", "url": receiver.url}, receiver.url.removeprefix("http://")
        urls = ["", "/path", f"ftp://{place}", f"http://ada:hunter2@{place}", f"{receiver.url}/{'x' * 2048}"]
        changes = [{"url": url} for url in urls] + [{"name": ""}, {"name": "a/b\n"}, {"types": ["run.asked"]}]
        assert [status("add", **good | change) for change in changes] == [422] * len(changes)
        assert (webhooks(server), status("remove", name="chat")) == ([], 404)
        assert status("remove", name="\0" * 5000) in (404, 422)
        assert [status("add", **good) for _ in range(2)] == [200, 409]
