import json
import shlex

import pytest

import onceward as ow

HOSTILE = "\x1b[2Jcleared\u202e\x9b"


@ow.effect
def pay(text):
    raise TimeoutError(text)


@ow.agent
def payer(text):
    return pay(text)


@pytest.mark.parametrize("id", ["plain", "it's $(id) here", "--json"])
def test_the_command_in_a_waiting_message_works_as_printed(stage, rt, id):
    with pytest.raises(ow.Waiting) as waiting:
        rt.run(id, payer, "x")
    (line,) = [line for line in str(waiting.value).splitlines() if "--happened" in line]
    _, *words = shlex.split(line.split(":", 1)[1].replace("RESULT_JSON", "'\"receipt\"'"))
    assert "Settled" in stage.cli(*words, ONCEWARD_STORE="", ONCEWARD_ACTOR="on-call")
    assert rt.run(id, payer, "x") == "receipt"
    assert [entry.actor for entry in rt.get(id).entries() if entry.kind == "effect.completed"] == ["on-call"]


def test_text_from_agents_cannot_command_the_terminal(stage, rt):
    with pytest.raises(ow.Waiting):
        rt.run("r", payer, HOSTILE)
    for command in ("show", "log"):
        for printed in (stage.cli(command, "r"), stage.cli(command, "r", "--json")):
            assert "cleared" in printed and not set(printed) & set("\x1b\u202e\x9b")
    assert json.loads(stage.cli("show", "r", "--json"))["input"] == {"text": HOSTILE}


def test_runs_are_listed_newest_first_and_by_status(stage, rt):
    rt.run("done", ow.agent(name="idle")(lambda: None))
    rt.start("later", payer, "x")
    with pytest.raises(ow.Waiting):
        rt.run("stuck", payer, "x")
    rows = [line.split()[:3] for line in stage.cli("ls").splitlines()[1:]]
    assert rows == [["stuck", "payer", "waiting"], ["later", "payer", "queued"], ["done", "idle", "completed"]]
    assert [run["id"] for run in json.loads(stage.cli("ls", "--status", "Waiting", "--json"))["runs"]] == ["stuck"]
    assert json.loads(stage.cli("ls", "--limit", "2", "--json"))["more"]


def test_mistakes_get_their_cause_and_their_exit_code(stage):
    assert "there is no store" in stage.cli("ls", code=1)
    assert not stage.store.exists()
    with ow.Runtime(stage.store) as rt:
        rt.start("ticket-17", payer, "x")
    assert "did you mean ticket-17" in stage.cli("show", "tiket-17", code=1)
    assert "no effect in doubt" in stage.cli("settle", "ticket-17", "doubt-2", "--not-happened", code=1)
    assert "not JSON" in stage.cli("settle", "ticket-17", "doubt-2", "--happened", "paid", code=2)
    assert "--not-happened" in stage.cli("settle", "ticket-17", "doubt-2", code=2)


def test_the_demo_runs_from_the_python_package(stage):
    cents = json.loads(stage.cli("demo", "--json"))["cents"]
    assert cents["onceward"] == cents["owed"] < cents["plain_restart"]


def test_erasing_memory_names_the_runs_that_read_it_and_keeps_to_one_owner(stage, rt, server):
    rt.memory("customer", 7).put("name", "Ana")
    rt.run("reader", ow.agent(name="reader")(lambda: ow.memory("customer", 7).get("name")))
    with server.operator.runtime() as other:
        other.memory("customer", 7).put("name", "Bo")
        erase = ("erase", "--memory", "customer", 7, "--reason", "Asked")
        assert stage.cli(*erase).split()[-1] == "reader" and "--owner" in stage.cli(*erase)
        assert [it.memory("customer", 7).get("name") for it in (rt, other)] == [None, "Bo"]
        assert "is erased" in stage.cli(*erase, "--owner", "operations")
        assert other.memory("customer", 7).get("name") is None
    assert "cannot be used with" in stage.cli("erase", "reader", *erase[1:], code=2)
