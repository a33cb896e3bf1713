"""Erasing and pruning."""

import json
import os

import pytest

import onceward as ow
from stage import waits_of

paid = []


@ow.effect(once=lambda order: order)
def pay(order):
    paid.append(order)
    return f"paid {order}"


@ow.step
def say(text):
    ow.emit(text)
    return text


@ow.agent
def shop(order):
    return say(order), pay(order)


@ow.agent
def asker(text="text"):
    return say(text), ow.ask("Go on?", text, answer=bool)


@ow.agent
def parent(order, asks=False):
    return ow.spawn(shop, order).result(), asks and ow.ask("Go on?", answer=bool)


@pytest.fixture(autouse=True)
def nothing_paid():
    paid.clear()


def report(stage, *args):
    return json.loads(stage.cli(*args, "--json"))


def erase(stage, *args):
    return report(stage, "erase", *args, "--reason", "request 12")


def listed(rt):
    return sorted(run.id for run in rt.list())


def test_an_erased_run_verifies_says_who_and_why_and_keeps_its_id_and_keys(stage, anywhere):
    anywhere.run("r", shop, "order")
    (stage.folder / "kept").write_text(stage.cli("seal"), encoding="utf-8")
    assert erase(stage, "r")["erased"] == ["run/r"] and erase(stage, "r")["erased"] == []

    for attempt in (lambda: anywhere.run("r", shop, "order"), lambda: anywhere.get("r").entries()):
        with pytest.raises(ow.Erased, match=r"run r was erased by \S+ at 20.*: request 12"):
            attempt()
    for command in (["show", "r"], ["log", "r"], ["stream", "r"], ["fork", "r", "f"], ["resume", "r"]):
        assert "was erased" in stage.cli(*command, code=1)
    with pytest.raises(ow.AlreadyDone, match="run r, which has been erased"):
        anywhere.run("again", shop, "order")
    assert (paid, listed(anywhere)) == (["order"], ["again"])
    stage.cli("export", "r", "--seal", "kept", "--out", "bundle")
    assert [report(stage, "verify", *source, "--seal", "kept")["erased"] for source in ([], ["bundle"])] == [1, 1]


def test_no_file_of_an_open_sqlite_store_holds_anything_of_it(stage, server):
    """Every payload is searched for as it was stored, since most are compressed."""
    private, agent = os.urandom(6).hex(), server.caller("agent")
    with agent.runtime() as rt:
        for number in range(12):
            waits_of(rt, f"r{number}", asker, private + os.urandom(9000).hex() if number == 5 else "public")
            rt.get(f"r{number}").cancel()
    record = agent.send("POST", "/v1/records", {"intent": private, "ref": "a"}, Idempotency_Key="k")["id"]
    agent.post(f"/v1/records/{record}/completion")
    mine = f"(SELECT id FROM journals WHERE name IN ('run/r5', 'record/{record}'))"
    stored = stage.sql(f"SELECT payload FROM entries WHERE journal IN {mine} AND length(payload) > 2000")
    stored += stage.sql(f"SELECT secret FROM journals WHERE id IN {mine}")
    traces = [private.encode()] + [
        bytes.fromhex(cell)[at:][:32] for (cell,) in stored for at in range(0, len(cell) // 2 - 31, 999)
    ]

    def found():
        files = b"".join(file.read_bytes() for file in stage.folder.glob("ledger.db*") if file.is_file())
        return sum(trace in files for trace in traces)

    assert found() > len(traces) // 2 > 4
    server.operator.post("/v1/operations/erase", {"ids": ["r5", record], "reason": "Asked"})
    assert found() == 0
    again = {"intent": private, "ref": "a"}
    replies = [agent.send("POST", "/v1/records", again, Idempotency_Key="k"), agent.send("POST", "/v1/records", again)]
    assert [reply.status for reply in (*replies, agent.send("GET", f"/v1/records/{record}"))] == [410] * 3
    other = server.caller("other")
    assert other.send("GET", f"/v1/records/{record}").status == 404
    assert other.send("POST", "/v1/operations/entries", {"run": "r5", "from": 0, "limit": 1}).status == 404
    assert agent.get("/v1/records")["items"] == [] and report(stage, "verify")["erased"] == 2


def test_forks_go_only_when_told_and_can_go_alone(stage, anywhere):
    anywhere.run("r", shop, "order")
    anywhere.get("r").fork("fork").fork("early", at=1)
    anywhere.get("r").fork("other")
    assert "forks share those entries (3)" in stage.cli("erase", "r", "--reason", "x", code=1)
    assert "has not ended" in stage.cli("erase", "r", "--reason", "x", "--forks", code=1)
    for fork in ("fork", "early", "other"):
        anywhere.run(fork, shop, "order")
    assert erase(stage, "other") == {"erased": ["run/other"], "relatives": ["r"]}
    assert "(1): early" in stage.cli("erase", "fork", "--reason", "x", code=1)
    assert anywhere.get("early").entries()[0].kind == "run.started"
    assert erase(stage, "r", "--forks")["erased"] == ["run/early", "run/fork", "run/r"]
    assert (listed(anywhere), paid, report(stage, "verify")["erased"]) == ([], ["order"], 4)


def test_what_is_unfinished_or_in_doubt_is_refused_and_then_nothing_is_erased(stage, rt):
    rt.run("done", shop, "order")
    waits_of(rt, "doubt", ow.agent(name="doubter")(lambda: ow.effect(name="e")(lambda: 1 / 0)()))
    rt.get("doubt").cancel()
    for id, complaint in [("doubt", "in doubt"), (rt.records.declare("Pay").id, "is ACTIVE"), ("ledger", "no run")]:
        assert complaint in stage.cli("erase", "done", id, "--reason", "x", code=1)
    assert "must say something" in stage.cli("erase", "done", "--reason", " ", code=1)
    assert report(stage, "verify")["erased"] == 0


def test_relatives_are_named_and_go_on_without_it(stage, rt):
    @ow.agent
    def quitter():
        ow.spawn(asker)
        raise ValueError

    with pytest.raises(ValueError):
        rt.run("r", quitter)
    (child,) = set(listed(rt)) - {"r"}
    (wait,) = waits_of(rt, child, asker)
    rt.get(child).answer(wait.id, True)
    assert rt.run(child, asker) == ("text", True)
    assert erase(stage, "r")["relatives"] == [child]

    rt.run("p", parent, "order")
    (child,) = [id for id in listed(rt) if id.startswith("p.")]
    assert erase(stage, child)["relatives"] == ["p"]
    assert child not in stage.cli("show", "p", "--tree") and rt.run("p", parent, "order")[0] == ("order", "paid order")
    stage.cli("verify")


@pytest.mark.parametrize("point", ["before:1", "after:1", "before:2", "after:2"])
def test_an_erasure_that_is_killed_leaves_a_ledger_that_verifies(stage, rt, point):
    rt.run("r", shop, "order")
    rt.get("r").fork("fork").cancel()
    assert stage.finish(stage.command("erase", "r", "--forks", "--reason", "x", ONCEWARD_CRASH=point)) is None
    stage.cli("verify")
    erase(stage, "r", "--forks")
    assert report(stage, "verify")["erased"] == 2


def test_a_pruning_takes_old_finished_work_that_nothing_needs(stage, anywhere):
    rt = anywhere
    open_record, closed_record = rt.records.declare("Pay").id, rt.records.declare("Ship").id
    rt.records.completion(closed_record)
    for id in ("plain", "forked", "tied", "both"):
        rt.run(id, shop, id)
    rt.run("tree", parent, "tree")
    waits_of(rt, "live", parent, "live", True)
    rt.get("forked").fork("fork")
    rt.get("both").fork("both too").cancel()
    rt.records.tie(open_record, "tied")
    before = listed(rt)
    (tree_child,), (live_child,) = ([id for id in before if id.startswith(it)] for it in ("tree.", "live."))
    assert report(stage, "prune", "--older-than", "1h") == {"erased": [], "spared": []}

    planned = report(stage, "prune", "--older-than", "0s", "--dry-run")
    gone = ["both too", "tree", "both", "plain", tree_child]
    assert planned == {
        "erased": [f"record/{closed_record}"] + [f"run/{id}" for id in gone],
        "spared": ["tied", "forked", live_child],
    }
    assert listed(rt) == before
    assert report(stage, "prune", "--older-than", "0s") == planned
    assert listed(rt) == sorted(set(before) - set(gone))
    assert rt.run("fork", shop, "forked") == ("forked", "paid forked")
    with pytest.raises(ow.Erased, match="pruned"):
        rt.run("plain", shop, "plain")
    with pytest.raises(ow.AlreadyDone):
        rt.run("new", shop, "plain")
    assert report(stage, "verify")["erased"] == 6
    assert "such as 90d" in stage.cli("prune", "--older-than", "90", code=2)


@ow.effect
def doubtful(text):
    raise TimeoutError


secretive = ow.agent(name="secretive")(lambda: doubtful("private" + " words"))
middle = ow.agent(name="middle")(lambda: ow.spawn(secretive) and None)
top = ow.agent(name="top")(lambda: (ow.spawn(middle).result(), ow.ask("Go on?", answer=bool)))


def test_a_run_stays_while_one_below_it_is_unfinished_and_a_cancellation_keeps_nothing_of_that(stage, server):
    with server.operator.runtime(grace=0.4) as rt:
        waits = waits_of(rt, "r", top)
    (doubt,) = [wait for wait in waits if wait.kind == "doubt"]
    lowest = doubt.id.split("@")[1]
    between = lowest.rsplit(".", 1)[0]
    assert f"{lowest}, below {between}," in stage.cli("erase", between, "--reason", "asked", code=1)

    assert "private words" in stage.cli("cancel", "r", "--json", **server.operator.env)
    stage.cli("settle", "r", doubt.id, "--not-happened")
    erase(stage, lowest, between)
    assert stage.sql("SELECT count(*) FROM memos WHERE instr(reply, 'private words')") == [[0]]


def test_a_pruning_that_is_cut_short_leaves_no_run_without_its_children(stage, rt):
    rt.run("r", parent, "order")
    killed = stage.command("prune", "--older-than", "0s", ONCEWARD_CRASH="after:1")
    assert stage.finish(killed) is None
    (left,) = listed(rt)
    assert left != "r" and report(stage, "prune", "--older-than", "0s")["erased"] == [f"run/{left}"]
