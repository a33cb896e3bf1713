"""What a server refuses from a driver that does not keep to an SDK's limits."""

import base64
import copy

import onceward as ow
from stage import waits_of


class Held:
    """A run whose lease is held by hand."""

    def __init__(self, caller, run):
        self.caller = caller
        launch = {"run": run, "agent": "a", "input": None, "ttl": 600_000, "retry": False}
        lease = caller.post("/v1/operations/acquire", launch)["lease"]
        self.lease, self.seen = {"run": run, "epoch": lease["epoch"]}, lease["len"]

    def send(self, operation, **fields):
        return self.caller.send("POST", f"/v1/operations/{operation}", self.lease | fields).status

    def report(self, *reports, stream=None):
        return self.send("report_calls", seen=self.seen, reports=reports, stream=stream)

    def park(self, id, kind):
        wait = {"id": id, "kind": kind, "name": "pay", "seq": 2, "detail": {"reason": "1 cent", "args": {"cents": 1}}}
        return self.send("end", ending={"park": {"waits": [wait], "seen": self.seen}})


def test_a_driver_cannot_show_people_a_wait_that_the_journal_does_not_have(server):
    bot = server.caller("bot")
    waits = [("question-2", "question"), ("doubt-2", "doubt"), ("question-2", "held"), ("held-2@other", "held")]
    assert [Held(bot, f"r{n}").park(*wait) for n, wait in enumerate(waits)] == [422] * 4
    assert Held(bot, "sound").park("held-2", "held") == 200


def test_the_engine_starts_a_child_or_sends_a_signal_only_as_its_call_shows(server):
    bot, child = server.caller("bot"), ow.agent(name="child")(lambda cents: cents)

    @ow.agent(name="parent")
    def parent():
        ow.spawn(child, 1)
        ow.signal(ow.run_id(), "pay", 1)
        ow.receive("never")

    with bot.runtime() as rt:
        waits_of(rt, "model", parent)
    entries = bot.post("/v1/operations/entries", {"run": "model", "from": 0, "limit": 100})
    spawn, signal = (it["event"]["effect.begun"]["call"] for it in entries if "effect.begun" in it["event"])
    begin = {"begin": {"key": "k", "terms": {"timeout_ms": 1}, "approval": False}}
    cases = [
        (spawn, {"spawn": {"agent": "child", "input": spawn["args"]}}, {"agent": "other", "input": {"cents": 9}}),
        (signal, {"signal": {"run": "model", "name": "pay", "value": 1}}, {"run": "r", "name": "other", "value": 9}),
    ]
    for call, deed, changes in cases:
        (kind,) = deed
        for field, value in changes.items():
            other = {kind: deed[kind] | {field: value}}
            held = Held(bot, f"{kind}-{field}")
            assert held.report({"call": call, "fact": begin, "rider": {"deed": other}}) == 422, other
        assert Held(bot, kind).report({"call": call, "fact": begin, "rider": {"deed": deed}}) == 200

    keyless = copy.deepcopy(begin)
    keyless["begin"]["key"] = ""
    assert Held(bot, "keyless").report({"call": spawn, "fact": keyless}) == 422


def test_what_could_not_be_read_back_is_not_stored(server):
    held = Held(server.caller("bot"), "r")
    whole = base64.b64encode(bytes(256 << 10)).decode()
    pieces = [{"base64": "not Base64!"}, {"text": "a" * ((256 << 10) + 1)}, {"base64": whole}]
    assert [held.send("store_files", pieces=[piece]) for piece in pieces] == [422, 422, 200]

    def batch(end, *cursors, name="reply"):
        chunks = [{"cursor": cursor, "call": "c", "name": name, "value": cursor} for cursor in cursors]
        return held.report(stream={"end": end, "chunks": chunks, "unfinished": []})

    assert [batch(1, 1, 2), batch(9, 1), batch(1, 2, 1), batch(5), batch(1, 1, name="\x1b[2J")] == [422] * 5
    assert batch(2, 1, 2) == 200


def test_a_name_that_nothing_can_have_is_refused_and_not_sent_back(server):
    name = "n" * 5000
    requests = {
        "describe": {"run": name, "calls": 0},
        "diff": {"run": "r", "other": name},
        "cancel": {"run": name},
        "answer": {"run": "r", "wait": name, "answer": 1},
        "list": {"limit": 1, "root": name},
        "show_record": {"record": name},
        "revoke_key": {"name": name},
    }
    for operation, body in requests.items():
        reply = server.operator.send("POST", f"/v1/operations/{operation}", body)
        assert (reply.status, name in reply.text) == (422, False), operation
