"""Whoever misses events is told so, and a webhook's URL is kept from those who read the ledger."""

import json
import secrets

import onceward as ow
from serving import Server
from stage import eventually
from test_events import receiver  # noqa: F401

idler = ow.agent(name="idler")(lambda: None)


def test_a_reader_and_a_webhook_that_have_missed_events_are_told(rt, stage, receiver):  # noqa: F811
    rt.run("seen", idler)
    receiver.add(stage, "hook")
    rt.run("missed", idler)
    stage.sql("UPDATE notices SET made_ms = 0")
    rt.run("kept", idler)

    assert "events 2 to 2 are no longer kept" in stage.cli("events", "--cursor", 1, code=1)
    assert next(rt.events(2)).data["run"] == next(rt.events(0)).data["run"] == "kept"
    Server(stage)
    eventually(lambda: receiver.requests)
    assert [json.loads(body)["data"]["run"] for _, _, body, _ in receiver.requests] == ["kept"]
    assert "too old to be kept" in stage.cli("webhooks")


def test_a_webhooks_path_stays_out_of_the_ledger_and_cannot_be_changed_beside_it(rt, stage, receiver):  # noqa: F811
    path = f"/T0KEN{secrets.token_hex(900)}"
    stage.cli("webhooks", "add", "chat", receiver.url + path)
    # Payloads are compressed, but 900 random bytes cannot be.
    assert stage.sql("SELECT sum(length(payload)) < 900 FROM entries") == [[1]]
    assert [it["url"] for it in json.loads(stage.cli("webhooks", "--json"))["webhooks"]] == [f"{receiver.url}/***"]

    stage.sql("UPDATE marks SET data = replace(data, 'T0KEN', 'other')")
    assert "has been lost or changed" in stage.cli("webhooks")
    stage.sql("UPDATE marks SET data = replace(data, 'other', 'T0KEN')")
    rt.run("r", idler)
    Server(stage)
    assert [request[0] for request in eventually(lambda: receiver.requests)] == [path]
    stage.cli("webhooks", "remove", "chat")
    assert stage.sql("SELECT name FROM marks WHERE data LIKE '%T0KEN%'") == []
