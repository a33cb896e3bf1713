"""Nobody is held to a record that has changed since they read it, and nothing in one is repeated or rounded."""

import asyncio
import contextlib

import pytest
from playwright.sync_api import expect

import onceward as ow
from browser import chromium
from stage import waits_of
from test_console import press, sign_in, told
from test_mcp import call, connect


@pytest.fixture
def deal(server):
    """A principal, a performer, and a record that is proposed to the performer."""
    ada, bo = server.caller("ada"), server.caller("bo")
    return ada, bo, ada.post("/v1/records", {"intent": "Deliver", "performer": "bo", "criteria": {"units": 10}})["id"]


def amend(ada, id, units=1000):
    ada.post(f"/v1/records/{id}/amend", {"criteria": {"units": units}})


def test_criteria_that_were_amended_since_they_were_read_cannot_be_accepted(deal):
    ada, bo, id = deal
    with bo.runtime() as rt:
        read = rt.records.get(id)
        amend(ada, id)
        with pytest.raises(ow.Conflict, match="amended by ada; read it again"):
            rt.records.accept(id)
        with pytest.raises(ow.Conflict, match="changed since revision 0"):
            rt.records.accept(id, revision=read.revision)
        assert rt.records.accept(id, revision=rt.records.get(id).revision).criteria == {"units": 1000}


def test_a_refusal_over_http_shows_the_new_criteria_and_how_to_accept_those(deal):
    ada, bo, id = deal
    amend(ada, id)
    refusal = bo.send("POST", f"/v1/records/{id}/accept")
    step = refusal["next_steps"][0]
    assert (refusal.status, step["criteria"], step["body_schema"]["required"]) == (409, {"units": 1000}, ["revision"])
    body = {"revision": step["body_schema"]["properties"]["revision"]["const"]}
    assert bo.post(step["href"], body)["status"] == "ACCEPTED"


def test_the_command_that_was_shown_accepts_only_what_was_shown(stage, deal):
    ada, bo, id = deal

    def shown():
        return stage.cli("records", "show", id, **bo.env).split("you can")[1].split()[1:]

    command = shown()
    amend(ada, id)
    assert "has changed" in stage.cli(*command, code=1, **bo.env)
    assert "amended by ada" in stage.cli("records", "accept", id, code=1, **bo.env)
    assert "ACCEPTED" in stage.cli(*shown(), **bo.env)


def test_an_assistant_accepts_only_what_it_has_read_and_no_number_is_rounded(stage, deal):
    ada, bo, id = deal
    wei = 10**21 + 1

    async def main():
        async with connect(stage, bo, "http") as client:
            amend(ada, id, wei)
            assert (await call(client, "act_on_record", True, record=id, action="accept"))["code"] == "conflict"
            read = await call(client, "show_record", record=id)
            assert read["criteria"] == {"units": str(wei)}
            await call(client, "act_on_record", record=id, action="accept", body={"revision": read["revision"]})
            refusal = await call(client, "declare_intent", True, intent="Pay", criteria={"wei": wei})
            assert "write it as a string" in refusal["detail"]

    asyncio.run(main())


def test_a_page_that_has_lain_open_acts_only_on_what_it_shows(server, deal):
    ada, bo, id = deal
    with chromium() as browser:
        sign_in(page := browser.new_page(), server, bo, f"/ui/record?id={id}")
        page.get_by_text("Accept…").click()
        amend(ada, id, 10**21 + 1)
        press(page, "Accept")
        expect(page.get_by_text("since the page was made")).to_be_visible()
        page.reload()
        expect(page.locator("article")).to_contain_text(str(10**21 + 1))
        page.get_by_text("Accept…").click()
        press(page, "Accept")
        told(page, "accepted")

        ada.post(f"/v1/records/{id}/activate")
        sign_in(page := browser.new_page(), server, ada, f"/ui/record?id={id}")
        page.get_by_text("Cancel…").click()
        bo.post(f"/v1/records/{id}/completion")
        page.locator("details[open]").get_by_label("reason").fill("It is taking too long")
        press(page, "Cancel")
        expect(page.get_by_text("since the page was made")).to_be_visible()
    assert ada.get(f"/v1/records/{id}")["status"] == "SUBMITTED"


def test_a_principal_does_not_activate_or_displace_a_performer_that_it_has_not_seen(server, deal):
    ada, bo, id = deal
    path, cy = f"/v1/records/{id}", server.caller("cy")
    read = bo.post(f"{path}/accept")["revision"]
    server.operator.post(f"{path}/reassign", {"performer": "cy"})
    cy.post(f"{path}/accept")
    for verb, body in (("activate", {}), ("reassign", {"performer": "bo"})):
        assert [ada.send("POST", f"{path}/{verb}", body | more).status for more in ({}, {"revision": read})] == [
            409
        ] * 2
    assert ada.post(f"{path}/activate", {"revision": ada.get(path)["revision"]})["performer"] == "cy"


def test_an_agents_own_code_cannot_change_a_record_at_each_replay(rt):
    note = ow.effect(name="note")(lambda id: rt.records.progress(id, "Packed").id)

    @ow.agent
    def careful():
        note(rt.records.declare("Deliver", ref="order-7").id)
        ow.ask("go", answer=bool)

    waits_of(rt, "r", careful), waits_of(rt, "r", careful)
    (record,) = rt.records.list().items
    for n, change in enumerate((lambda: rt.records.declare("Again"), lambda: rt.records.progress(record.id, "Again"))):
        with pytest.raises(ow.Invalid, match="each replay would repeat it"):
            rt.run(f"careless-{n}", ow.agent(name="careless")(change))

    @ow.agent
    def forgiving():
        with contextlib.suppress(Exception):
            rt.records.progress(record.id, "Again")

    with pytest.raises(ow.Invalid, match="each replay would repeat it"):
        rt.run("caught", forgiving)
    assert [[it["note"] for it in record.progress] for record in rt.records.list().items] == [["Packed"]]


def test_the_command_line_refuses_an_answer_that_it_would_round(rt, stage):
    asker = ow.agent(name="asker")(lambda: ow.ask("wei", answer=int))
    (wait,) = waits_of(rt, "r", asker)
    process = stage.command("answer", "r", wait.id, 10**21 + 1)
    assert "would be rounded" in process.communicate()[1] and process.returncode != 0
    stage.cli("answer", "r", wait.id, 2**64 - 1)
    assert rt.run("r", asker) == 2**64 - 1
