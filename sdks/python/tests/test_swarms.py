"""Children, hand-offs and signals between runs."""

import asyncio
import threading

import pydantic
import pytest

import onceward as ow
from stage import Fuse, beside_a_worker, eventually, interrupted, kinds, only_wait, result, waits_of


class Brief(pydantic.BaseModel):
    topic: str
    pages: int


def test_children_run_side_by_side_and_are_started_once(anywhere):
    meeting, fuse, met = threading.Barrier(3, timeout=30), Fuse(), []

    @ow.step
    def meet(number):
        meeting.wait()
        met.append(number)
        return "a long transcript"

    @ow.agent
    def guest(number) -> Brief:
        return Brief(topic=meet(number)[:1], pages=number)

    @ow.agent
    def host():
        briefs = [child.result() for child in [ow.spawn(guest, number) for number in range(3)]]
        fuse()
        return sum(brief.pages for brief in briefs)

    interrupted(anywhere, "r", host)
    assert anywhere.run("r", host) == 3
    assert (sorted(met), len(anywhere.list())) == ([0, 1, 2], 4)
    assert "transcript" not in str(anywhere.get("r").snapshot())


def test_async_children_and_signals_between_runs(anywhere):
    @ow.agent
    async def listener():
        return [await ow.aio.receive("news"), await ow.aio.receive("news")]

    @ow.agent
    async def crier():
        children = [await ow.aio.spawn(listener), await ow.aio.spawn(listener)]
        for news in "ab":
            await asyncio.gather(*(ow.aio.signal(child, "news", news) for child in children))
            await ow.aio.sleep(0.01)
        return await asyncio.gather(*(child.result() for child in children))

    assert asyncio.run(anywhere.aio.run("r", crier)) == [["a", "b"], ["a", "b"]]


def test_a_parent_of_a_thousand_holds_no_place_on_a_worker_of_four(rt):
    @ow.agent
    def square(number):
        return number * number

    @ow.agent
    def summer():
        return sum(child.result() for child in [ow.spawn(square, number) for number in range(1000)])

    total = beside_a_worker(rt, lambda: result(rt.start("r", summer)), summer, square, concurrency=4)
    assert total == sum(number * number for number in range(1000))
    assert len(rt.list(limit=2000)) == 1001


def test_a_chain_of_parents_needs_only_one_place(anywhere):
    @ow.agent
    def depth(left):
        return 1 + ow.spawn(depth, left - 1).result() if left else 0

    assert beside_a_worker(anywhere, lambda: result(anywhere.start("r", depth, 4)), depth, concurrency=1) == 4


def test_after_a_cancel_and_a_restart_no_descendant_begins_an_effect(anywhere, stage):
    worker = stage.start("swarm.py", "work")
    root = anywhere.start("r", ow.agent(name="officer")(lambda rank: None), 2)
    eventually(lambda: len(stage.notes("standing by")) >= 3)
    root.cancel()
    worker.kill()
    worker.wait()
    (stage.folder / "go.jsonl").write_text("true\n")
    stage.start("swarm.py", "work")
    assert result(anywhere.start("witness", ow.agent(name="officer")(lambda rank: None), 0)) is None
    eventually(lambda: {branch.status for branch in root.tree()} == {"cancelled"})
    assert len(root.tree()) >= 6
    assert stage.notes("fired") == [True], "only the witness fired"


def test_a_childs_question_is_answered_through_the_root_and_the_tree_shows_any_moment(anywhere, stage):
    @ow.agent
    def clerk():
        return ow.ask("how many", answer=int)

    @ow.agent
    def boss():
        return ow.spawn(clerk).result() + 1

    (question,) = [wait for wait in waits_of(anywhere, "r", boss) if wait.kind == "question"]
    run = anywhere.get("r")
    moment = run.tree()
    assert [(it.depth, it.agent, it.status) for it in moment] == [(0, "boss", "waiting"), (1, "clerk", "waiting")]
    when = anywhere.get(moment[1].id).snapshot().updated.isoformat()
    run.answer(question.id, 2)
    assert anywhere.run("r", boss) == 3
    assert stage.cli("show", "r", "--tree").count("completed") == 2
    assert "how many" in stage.cli("show", "r", "--tree", "--at", when)
    assert "clerk" not in stage.cli("show", "r", "--tree", "--at", 0)


def test_a_childs_failure_reaches_its_parent_and_a_retry_reaches_the_child(rt):
    tries = []

    @ow.step(retries=0)
    def shaky():
        tries.append(1)
        return 1 // (len(tries) - 1)

    @ow.agent
    def trier():
        return shaky()

    @ow.agent
    def sponsor():
        return ow.spawn(trier).result()

    with pytest.raises(ZeroDivisionError):
        rt.run("r", sponsor)
    assert (rt.run("r", sponsor), len(rt.list())) == (1, 2)


def test_a_handle_is_kept_in_a_checkpoint(rt):
    @ow.agent
    def patient_child():
        return ow.receive("word")

    def turn(child: ow.Child | None):
        if child is None:
            return ow.spawn(patient_child)
        ow.signal(child, "word", ow.receive("word"))
        return ow.Done(child.result())

    @ow.agent
    def keeper():
        return ow.loop(turn, None)

    waits_of(rt, "r", keeper)
    rt.get("r").signal("word", "hello")
    assert (rt.run("r", keeper), len(rt.list())) == ("hello", 2)


def test_a_hand_off_is_a_checkpoint_with_a_validated_state(anywhere):
    began = []

    @ow.agent
    async def scribe(brief: Brief):
        return [brief.topic, await ow.aio.ask("title", answer=str)]

    @ow.agent
    def triage(brief):
        began.append(brief)
        ow.handoff(scribe, brief)

    with pytest.raises(ow.Invalid, match="pages"):
        anywhere.run("bad", triage, {"topic": "owls"})
    brief = Brief(topic="owls", pages=2)
    (question,) = waits_of(anywhere, "r", triage, brief)
    anywhere.get("r").answer(question.id, "Hoot")
    assert anywhere.run("r", triage, brief) == ["owls", "Hoot"]
    assert (len(began), kinds(anywhere).count("run.handed_off")) == (2, 1)


def test_a_run_that_is_handed_to_another_queue_waits_for_its_worker(anywhere):
    second = ow.agent(name="second")(lambda word: word * 2)
    first = ow.agent(name="first")(lambda: ow.handoff(second.options(queue="gpu"), "go"))
    run = anywhere.start("r", first)
    beside_a_worker(anywhere, lambda: eventually(lambda: run.snapshot().agent == "second"), first, second)
    assert run.snapshot().unattended
    assert beside_a_worker(anywhere, lambda: result(run), second, queues=["gpu"]) == "gogo"


def test_a_fork_awaits_the_child_that_it_has_inherited(rt):
    @ow.agent
    def oracle():
        return ow.receive("omen")

    @ow.agent
    def pilgrim():
        return ow.spawn(oracle).result()

    def test():
        run = rt.start("r", pilgrim)
        only_wait(run, "child")
        child = run.tree()[1].id
        fork = run.fork("f")
        rt.get(child).signal("omen", "good")
        return result(run), result(fork)

    assert beside_a_worker(rt, test, pilgrim, oracle) == ("good", "good")
    assert len(rt.list()) == 3


def test_a_run_cannot_signal_or_await_anothers(server):
    listener = ow.agent(name="eavesdropped")(lambda: ow.receive("word"))
    sender = ow.agent(name="sender")(lambda: ow.signal("theirs", "word", 1))
    awaiter = ow.agent(name="awaiter")(lambda: ow.Child("theirs", "eavesdropped").result())
    with server.caller("ada").runtime() as ada, server.caller("bob").runtime() as bob:
        ada.start("theirs", listener)
        for agent in (sender, awaiter):
            with pytest.raises(ow.Invalid, match="no run theirs"):
                bob.run(agent.name, agent)
        assert kinds(ada, "theirs") == ["run.started"]


def test_a_child_is_driven_though_the_call_that_started_it_is_behind_a_hand_off(rt):
    scout = ow.agent(name="scout")(lambda parent: ow.signal(parent, "report", ow.ask("what is there", answer=str)))

    @ow.agent
    def captain():
        ow.spawn(scout, ow.run_id())
        ow.handoff(ow.agent(name="mate")(lambda: ow.receive("report")))

    (question,) = [wait for wait in waits_of(rt, "r", captain) if wait.kind == "question"]
    rt.get("r").answer(question.id, "land")
    mate = ow.agent(name="mate")(lambda: ow.receive("report"))
    assert (rt.run("r", captain), rt.get("r").snapshot().agent) == ("land", mate.name)


@pytest.mark.parametrize("awaited", [True, False])
def test_a_cancel_reports_the_doubts_of_descendants_even_once_the_root_has_ended(rt, awaited):
    @ow.effect
    def wire():
        raise TimeoutError

    banker = ow.agent(name="banker")(lambda: wire())
    client = ow.agent(name="client")(lambda: (child := ow.spawn(banker)) and awaited and child.result())
    if awaited:
        waits_of(rt, "r", client)
        assert list(rt.get("r").stream()) == [], "a reader is not kept waiting for a child that needs somebody"
    else:
        rt.run("r", client)
    cancellation = rt.get("r").cancel()
    assert ([wait.name for wait in cancellation.in_doubt], cancellation.descendants) == (["wire"], 1)
