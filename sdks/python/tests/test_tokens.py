"""Tokens for one run, and the sites whose pages may use them."""

import asyncio
import base64
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import pytest
from pydantic import BaseModel, Field

import onceward as ow
from browser import chromium
from serving import Caller, Server
from sse import subscribed
from stage import eventually, kinds
from test_roles import OPERATIONS, Things, entry_count

EVERYTHING = {"can": ["read", "send", "answer"], "by": "ana"}


@ow.effect(approval=True)
def refund(card: str) -> str:
    return "refunded"


@ow.effect(approval=ow.Approval(approvers=["treasurer"]))
def wire(card: str) -> str:
    return "wired"


@ow.step
def model(prompt: str, text: str) -> str:
    ow.emit(text.upper())
    return text.upper()


@ow.agent
def helper() -> str:
    return refund("private-card")


@ow.conversation
def chat(state: dict, text: str) -> str:
    state["notes"] = "private-state"
    if text == "fail":
        raise ValueError("private-error")
    if text == "delegate":
        return ow.spawn(helper).result()
    if text == "ask":
        return str(len(ow.ask("private-question", answer=str)))
    return (
        {"refund": refund, "wire": wire}[text]("private-card") if text in ("refund", "wire") else model("private", text)
    )


def ask(caller, operation, **body):
    return caller.send("POST", f"/v1/operations/{operation}", body)


def read(caller, reply, run="c", **more):
    return ask(caller, "read_reply", run=run, message=reply.id, wait=0, **more)


def waiting(rt, text, run="c"):
    """A reply that waits, and the id of its wait."""
    reply = rt.conversation(run, chat).send(text)
    with pytest.raises(ow.Waiting) as stopped:
        reply.result()
    return reply, stopped.value.waits[0].id


class Order(BaseModel):
    cents: int = Field(gt=0)
    voucher: str = Field("private-voucher", repr=False)


def test_a_token_sends_only_what_is_validated_and_reads_no_secret(server, rt):
    @ow.conversation
    def shop(state: dict, order: Order) -> Order:
        ow.emit(order)
        return order

    handle = rt.conversation("c", shop)
    bearer = Caller(server, rt.token(handle, **EVERYTHING))
    tagged = {"$": "object", "class": "Order", "module": __name__, "v": {"cents": 5}, "private": {"cents": -9}}
    refused = [ask(bearer, "send", run="c", message=tagged), ask(bearer, "answer", run="c", wait="w", answer=tagged)]
    assert [(it.status, "must be plain JSON" in it.text) for it in refused] == [(422, True)] * 2

    reply = handle.reply(ask(bearer, "send", run="c", message={"cents": 5})["seq"])
    assert reply.result() == Order(cents=5)
    pages = [read(bearer, reply), read(bearer, reply, cursor=0), ask(bearer, "read_stream", run="c", cursor=0, wait=0)]
    assert [('"cents":5' in it.text, "private" in it.text) for it in pages] == [(True, False)] * 3


def answers(rt, run="c"):
    return [(it.actor, it.data.get("by")) for it in rt.get(run).entries() if it.kind == "question.answered"]


def stored(stage, rt):
    """Reading the files would drop the locks that `rt` has on them, so that is closed first."""
    rt.close()
    return b"".join(file.read_bytes() for file in stage.folder.glob("ledger.db*") if file.is_file())


class TestWhatATokenCanDo:
    def test_it_sends_and_reads_replies_and_sees_no_state_prompt_or_error_text(self, server, rt):
        handle = rt.conversation("c", chat)
        browser = Caller(server, rt.token(handle, can=["read", "send"]))
        replies = [handle.reply(ask(browser, "send", run="c", message=text)["seq"]) for text in ("hello", "fail")]
        with pytest.raises(ValueError, match="private-error"):
            replies[1].result()
        seen = [read(browser, replies[0], cursor=0), *(read(browser, it) for it in replies)]
        assert [chunk["value"] for chunk in seen[0]["chunks"]] == ["HELLO"]
        assert seen[1]["standing"] == {"ended": {"result": "HELLO"}}
        assert seen[2]["standing"]["ended"]["error"]["class"].endswith("ValueError")
        seen.append(ask(browser, "conversation", run="c"))
        assert (seen[-1]["checkpoint"], seen[-1]["last_ended"]) == (None, replies[1].id)
        with subscribed(browser, "/v1/runs/c/stream") as feed:
            assert next(feed).data["value"] == "HELLO"
        rt.get("c").cancel(reason="private-reason")
        seen.append(ask(browser, "send", run="c", message="again"))
        assert (seen[-1].status, seen[-1]["detail"]) == (409, "run c has ended")
        assert "private-error" in read(server.operator, replies[1]).text
        assert "private-state" in ask(server.operator, "conversation", run="c").text
        server.operator.post("/v1/operations/erase", {"ids": ["c"], "reason": "private-request"})
        seen.append(read(browser, replies[0]))
        assert seen[-1].status == 410 and "private" not in "".join(it.text for it in seen)

    def test_every_other_operation_and_every_other_run_is_refused_and_nothing_is_written(self, server):
        with server.operator.runtime() as rt:
            bodies = {name: body(Things(rt, server.operator)) for name, (_, body) in OPERATIONS.items()}
            foreign = Caller(server, rt.token(rt.conversation("c", chat), **EVERYTHING))
            # Each of these is for the very run that its request names.
            own = {name: rt.token(body.get("run", "c"), **EVERYTHING) for name, body in bodies.items()}
        before = entry_count(server)
        assert {ask(foreign, name, **body).status for name, body in bodies.items()} == {403}
        assert "is for run c, and not for run thing-" in ask(foreign, "send", **bodies["send"])["detail"]
        assert entry_count(server) == before
        statuses = {name: ask(Caller(server, own[name]), name, **body).status for name, body in bodies.items()}
        taken = dict.fromkeys(["send", "answer", "conversation", "read_reply", "read_stream"], 200)
        assert statuses == dict.fromkeys(OPERATIONS, 403) | taken
        opening = ask(Caller(server, own["send"]), "send", **bodies["open_conversation"] | bodies["send"])
        assert (opening.status, "opening" in opening["detail"]) == (403, True)

    def test_the_other_routes_take_no_token_and_their_refusals_tell_nothing(self, server):
        record = server.operator.post("/v1/records", {"intent": "private"})["id"]
        with server.operator.runtime() as rt:
            browser = Caller(server, rt.token(rt.conversation("c", chat), **EVERYTHING))
        paths = ["/metrics", "/v1/events", "/v1/records", f"/v1/records/{record}", "/v1/seal", "/v1/runs/d/stream"]
        refusals = [browser.send("GET", path) for path in paths] + [browser.send("POST", "/mcp", {})]
        assert {(it.status, it["remaining"]) for it in refusals} == {(403, None)}
        assert record not in browser.send("GET", "/v1/nowhere").text
        console = server.stranger.send("POST", "/ui/sign-in", urlencode({"key": browser.key}))
        assert (console.status, console.headers["Set-Cookie"]) == (403, None) and "needs an API key" in console.text

    def test_each_ability_gives_only_its_own_operations(self, server, rt):
        reply, wait = waiting(rt, "refund")
        allowed = {}
        for can in ("read", "send", "answer"):
            browser = Caller(server, rt.token("c", can=can, by="ana" if can == "answer" else None))
            tries = [read(browser, reply), ask(browser, "send", run="c", message="hi")]
            allowed[can] = [it.status for it in [*tries, ask(browser, "answer", run="c", wait=wait, answer=True)]]
        assert allowed == {"read": [200, 403, 403], "send": [403, 200, 403], "answer": [403, 403, 200]}

    def test_a_message_that_is_busy_or_of_the_wrong_type_is_refused_clearly(self, server, rt):
        waiting(rt, "refund")
        browser = Caller(server, rt.token("c", can=["send"]))
        busy, wrong = (
            ask(browser, "send", run="c", **it) for it in ({"message": "a", "busy": "reject"}, {"message": 1})
        )
        assert [(it.status, it["code"]) for it in (busy, wrong)] == [(409, "busy"), (422, "invalid")]


class TestAnswers:
    def test_only_a_token_that_can_answer_an_approval_sees_its_arguments(self, server, rt):
        def sees(run, reply, **terms):
            page = read(Caller(server, rt.token(run, **terms)), reply, run)
            assert page["standing"]["waiting"][0]["kind"] == "question"
            return "private-card" in page.text

        (anybodys, _), (named, _) = waiting(rt, "refund"), waiting(rt, "wire", "d")
        assert [sees("c", anybodys, can=["read", "send"]), sees("c", anybodys, **EVERYTHING)] == [False, True]
        assert [sees("d", named, can=["read", "answer"], by=who) for who in ("ana", "treasurer")] == [False, True]

    def test_it_answers_as_its_own_person_and_only_its_own_question(self, server, rt):
        reply, first = waiting(rt, "ask")
        one = Caller(
            server, server.operator.post("/v1/operations/token", {"run": "c", "wait": first} | EVERYTHING)["token"]
        )
        assert ask(one, "answer", run="c", wait=first, answer="private-answer", by="boss").status == 200
        assert (reply.result(), answers(rt)) == ("14", [("operator", "ana")])
        reply, second = waiting(rt, "refund")
        assert f"only for {first}" in ask(one, "answer", run="c", wait=second, answer=True)["detail"]
        assert "private" not in read(one, reply).text
        any_ = Caller(server, rt.token("c", can=["answer"], by="bo"))
        late = ask(any_, "answer", run="c", wait=first, answer="other")
        assert (late.status, late["detail"]) == (409, f"{first} of run c was already answered")
        assert ask(any_, "answer", run="c", wait=second, answer=True).status == 200
        assert reply.result() == "refunded"

    def test_the_id_of_a_wait_leads_to_another_run_only_if_the_token_names_that_wait(self, server, rt):
        (reply, below), (_, beside) = waiting(rt, "delegate"), waiting(rt, "refund", "d")
        browser = Caller(server, rt.token("c", **EVERYTHING))
        for wait in (below, f"{beside}@d"):
            assert ask(browser, "answer", run="c", wait=wait, answer=True).status == 403
        browser = Caller(server, rt.token("c", wait=below, **EVERYTHING))
        assert ask(browser, "answer", run="c", wait=below, answer=True).status == 200
        assert (reply.result(), answers(rt, "d")) == ("refunded", [])

    def test_by_counts_for_a_named_approver_only_if_an_operator_made_the_token(self, server, rt):
        reply, wait = waiting(rt, "wire")

        def status(maker, by):
            token = maker.post("/v1/operations/token", {"run": "c", "can": ["answer"], "by": by})["token"]
            answered = ask(Caller(server, token), "answer", run="c", wait=wait, answer=True)
            assert "treasurer" not in answered.text
            return answered.status

        desk = server.caller("desk", "approver")
        assert ask(desk, "token", run="c", can=["answer"], by="treasurer", wait=wait).status == 403
        assert [status(desk, "treasurer"), status(server.operator, "ana")] == [403, 403]
        assert (status(server.operator, "treasurer"), reply.result()) == (200, "wired")


class TestMaking:
    def test_a_token_can_do_no_more_than_its_maker(self, server):
        makers = {role: server.caller(f"an-{role}", role) for role in ("agent", "worker", "approver", "auditor")}
        makers["starter"] = server.caller("starter")
        with makers["starter"].runtime() as rt:
            rt.token(rt.conversation("c", chat), can=["read"])
        terms = [{"can": ["read"]}, {"can": ["send"]}, {"can": ["answer"], "by": "ana"}]
        assert {name: [ask(it, "token", run="c", **can).status for can in terms] for name, it in makers.items()} == {
            "starter": [200, 200, 403],
            "agent": [404, 404, 404],
            "worker": [200, 403, 403],
            "approver": [200, 403, 200],
            "auditor": [200, 403, 403],
        }

    def test_terms_that_make_no_sense_are_refused_by_name(self, rt):
        _, wait = waiting(rt, "refund")
        for terms, complaint in [
            ({"can": []}, "some of read"),
            ({"can": None}, "can must be"),
            ({"can": ["write"]}, "write is not one of"),
            ({"can": ["answer"]}, "must name the person"),
            ({"can": ["read"], "by": "ana"}, "/by"),
            ({"can": ["read"], "wait": wait}, "/wait"),
            ({"can": ["read"], "expires": 0}, "more than zero"),
            ({"can": ["read"], "expires": 24 * 3600 + 1}, "24 hours"),
        ]:
            with pytest.raises(ow.Invalid, match=complaint):
                rt.token("c", **terms)
        with pytest.raises(ow.NotFound, match="no open question"):
            rt.token("c", wait="question-999", **EVERYTHING)
        with pytest.raises(ow.NotFound, match="no run d"):
            rt.token("d", can=["read"])

    def test_it_is_made_in_every_way_lasts_fifteen_minutes_and_is_never_stored_or_logged(self, stage, rt):
        server, began = Server(stage, "--log-requests"), time.time()
        tokens = [
            asyncio.run(rt.aio.token(rt.aio.conversation("c", chat), can=["read"])),
            rt.token(rt.get("c"), can="read"),
        ]
        tokens.append(stage.cli("token", "c", "--can", "read,send", "--expires", "2h").strip())
        made = server.operator.send("POST", "/v1/operations/token", {"run": "c", "can": ["read"]}, Idempotency_Key="k")
        assert began - 1 <= made["expires"] / 1000 - 15 * 60 <= time.time()
        tokens.append(made["token"])
        assert {ask(Caller(server, it), "conversation", run="c").status for it in tokens} == {200}
        server.process.terminate()
        kept = stored(stage, rt) + server.process.stderr.read().encode()
        assert b"/v1/operations/token" in kept and not [it for it in tokens if it[-20:].encode() in kept]


class TestEnding:
    def test_expired_foreign_and_damaged_tokens_each_say_so(self, server, rt, tmp_path):
        token, brief = (rt.token(rt.conversation("c", chat), can=["read"], expires=it) for it in (60, 0.001))
        with ow.Runtime(tmp_path / "other.db") as other:
            foreign = other.token(other.conversation("c", chat), can=["read"])
        head, claims, mac = token.split(".")
        widened = base64.urlsafe_b64decode(claims + "==").replace(b'"read"', b'"send"')
        widened = ".".join([head, base64.urlsafe_b64encode(widened).decode().rstrip("="), mac])
        cases = {brief: "expired at", foreign: "another ledger"} | dict.fromkeys([token[:-1], head, widened], "damaged")
        for given, complaint in cases.items():
            refusal = ask(Caller(server, given), "conversation", run="c")
            assert (refusal.status, complaint in refusal["detail"]) == (401, True), refusal.text

    @pytest.mark.parametrize("ending", ["revoke_key", "replace_key", "expiry"])
    def test_a_token_and_its_open_stream_end_with_its_makers_key_or_its_time(self, server, rt, ending):
        with server.caller("web").runtime() as web:
            handle = web.conversation("c", chat)
            handle.send("before").result()
            browser = Caller(server, web.token(handle, can=["read"], expires=2 if ending == "expiry" else 60))
        with subscribed(browser, "/v1/runs/c/stream?follow=true") as feed:
            assert next(feed).data["value"] == "BEFORE"
            if ending != "expiry":
                server.operator.post(f"/v1/operations/{ending}", {"name": "web"})
            eventually(lambda: ask(browser, "conversation", run="c").status == 401)
            rt.conversation("c", chat).send("after").result()
            assert list(feed) == []
        refusal = browser.send("GET", "/v1/runs/c/stream")
        assert ("expired" if ending == "expiry" else "the key that made the token") in refusal["detail"]


class TestNeighbours:
    def test_one_bearer_uses_up_neither_its_makers_rate_nor_anothers(self, stage, rt):
        server = Server(stage, "--rate", "5")
        rt.conversation("c", chat).send("hello")
        greedy, other = (Caller(server, ask(server.operator, "token", run="c", can=["read"])["token"]) for _ in "12")
        eventually(lambda: ask(greedy, "conversation", run="c").status == 429)
        assert [ask(it, "conversation", run="c").status for it in (other, other, server.operator)] == [200] * 3

    def test_one_bearer_cannot_take_every_readers_place(self, stage, rt):
        server, path = Server(stage, "--readers", "4"), "/v1/runs/c/stream?follow=true"
        greedy, other = (Caller(server, rt.token(rt.conversation("c", chat), can=["read"])) for _ in "12")
        with contextlib.ExitStack() as feeds:
            for bearer in (greedy, greedy, other):
                feeds.enter_context(subscribed(bearer, path))
            refusal = greedy.send("GET", path)
            assert (refusal.status, "2 requests open" in refusal["detail"]) == (429, True)
        eventually(lambda: ask(greedy, "conversation", run="c").status == 200)

    def test_an_idempotency_key_outlives_a_token_and_is_not_its_makers(self, server):
        with server.operator.runtime() as rt:
            first, second = (Caller(server, rt.token(rt.conversation("c", chat), can=["send"])) for _ in "12")
        sent = [
            who.send("POST", "/v1/operations/send", {"run": "c", "message": text}, Idempotency_Key="k")["seq"]
            for who, text in [(first, "a"), (second, "a"), (server.operator, "b")]
        ]
        assert sent[0] == sent[1] != sent[2]


class Blank(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


FETCH = """([url, token, body]) => fetch(url, {
    method: body ? "POST" : "GET", body,
    headers: {authorization: `Bearer ${token}`, "content-type": "application/json", "last-event-id": "0"},
}).then((it) => [it.status, it.headers.has("x-onceward-time")], () => "blocked")"""


class TestOrigins:
    def test_only_a_named_sites_page_can_call_the_api_and_it_can_read_refusals(self, stage, rt):
        token, message = rt.token(rt.conversation("c", chat), can=["read", "send"]), '{"run": "c", "message": "hi"}'
        requests = [("/v1/operations/send", token, message), ("/v1/operations/send", token[:-1], message)]
        requests += [(path, token, None) for path in ("/v1/events", "/v1/nowhere", "/ui/sign-in", "/metrics")]
        with site() as named, site() as other, chromium() as browser:
            server = Server(stage, "--allow-origin", "https://app.example", "--allow-origin", f"{named.upper()}/")
            page, seen = browser.new_page(), []
            for origin in (named, other):
                page.goto(origin)
                seen.append([page.evaluate(FETCH, [server.url + path, *rest]) for path, *rest in requests])
        assert seen == [[[200, True], [401, True], [403, True], [404, True], "blocked", "blocked"], ["blocked"] * 6]
        assert kinds(rt, "c").count("signal.sent") == 1

    def test_a_chat_client_may_read_its_protocols_header_and_no_site_is_allowed_by_default(self, stage):
        closed, opened = Server(stage), Server(stage, "--allow-origin", "https://app.example:443", name="other")
        replies = [
            it.stranger.send("POST", "/v1/conversations/c/x", Origin="https://app.example") for it in (closed, opened)
        ]
        assert [it.headers["Access-Control-Allow-Origin"] for it in replies] == [None, "https://app.example"]
        assert "x-vercel-ai-ui-message-stream" in replies[1].headers["Access-Control-Expose-Headers"]
        assert replies[1].headers["Access-Control-Allow-Credentials"] is None

    def test_a_wildcard_or_a_malformed_origin_stops_the_server_from_starting(self, stage):
        for origin in ("*", "https://*.example", "null", "localhost:3000", "https://app.example/chat", "http://a,b"):
            assert "as in https://app.example" in stage.cli("serve", "--allow-origin", origin, code=2)
