"""Links in a webhook's events, with which a person answers one question once."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode, urlsplit

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel, field_validator

import onceward as ow
from browser import chromium
from serving import Server
from stage import kinds, waits_of
from test_console import MARKUP, press
from test_events import receiver  # noqa: F401
from test_roles import entry_count
from test_tokens import answers, stored


def paying(paid, **terms):
    @ow.effect(approval=ow.Approval(**terms))
    def pay(to: str, cents: int) -> str:
        paid.append(to)
        return "paid"

    @ow.agent(name="payer")
    def payer(to: str = "bo") -> str:
        try:
            return pay(to, 1250)
        except ow.Denied as denied:
            return f"denied: {denied.reason}"

    return payer


class Site:
    """A server, and a webhook of it that asks for links."""

    def __init__(self, stage, hook):
        self.server, self.hook, self.seen = Server(stage, "--log-requests"), hook, 0
        hook.add(stage, "desk", "--links", f"{self.server.url}/", "--type", "run.question", "--type", "run.reminder")

    def next_links(self):
        self.seen += 1
        return {it["by"]: it["url"] for it in self.hook.taken("desk", self.seen)[self.seen - 1]["data"]["links"]}

    def open(self, url):
        return self.server.stranger.send("GET", url.removeprefix(self.server.url))

    def press(self, url, answer="true", **more):
        form = urlencode({"json": answer} | more)
        return self.server.stranger.send("POST", "/answer", f"{urlsplit(url).query}&{form}")

    def refuses(self, url, words, status=410):
        return all((it.status, words in it.text) == (status, True) for it in (self.open(url), self.press(url)))


@pytest.fixture
def site(stage, receiver):  # noqa: F811
    return Site(stage, receiver)


def test_a_person_sees_what_would_be_done_and_only_their_button_answers(stage, rt, site):
    payer = paying(paid := [], timeout=3600, approvers=["ana", "cy"])
    waits_of(rt, "r", payer, MARKUP)
    links, before = site.next_links(), entry_count(site.server)
    assert list(links) == ["ana", "cy"]
    with chromium() as browser:
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request))
        headers = page.goto(links["ana"] + "&utm_source=mail").headers
        assert "frame-ancestors 'none'" in headers["content-security-policy"] and headers["cache-control"] == "no-store"
        assert json.loads(page.locator("pre").inner_text()) == {"to": MARKUP, "cents": 1250}
        for words in ("pay needs approval", "Its time is up", "Only ana or cy may answer", "You answer as ana"):
            expect(page.locator("article")).to_contain_text(words)
        assert page.evaluate("[window.harmed, getComputedStyle(document.body).margin]") == [None, "0px"]
        page.get_by_label("Reason").fill("Too much")
        page.get_by_label("Reason").press("Enter")
        assert entry_count(site.server) == before
        press(page, "Deny")
        expect(page.get_by_role("heading")).to_have_text("Denied")
        assert "owl_" not in page.url and not any(it.header_value("referer") for it in requests)
        page.goto(links["cy"])
        expect(page.locator("#outcome")).to_contain_text("already been answered, by ana")
    assert (rt.run("r", payer, MARKUP), paid, answers(rt, "r")) == ("denied: Too much", [], [("webhook:desk", "ana")])
    metrics = site.server.operator.send("GET", "/metrics").text
    site.server.process.terminate()
    log = site.server.process.stderr.read()
    assert "/answer" in metrics and "/answer" in log
    assert b"owl_" not in (metrics + log + stage.cli("events", "--json")).encode() + stored(stage, rt)
    stage.cli("verify")


def test_of_many_presses_at_once_only_one_counts(rt, site):
    waits_of(rt, "r", payer := paying(paid := []))
    url = site.next_links()[None]
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: site.press(url).status, range(8))) == [200] + [410] * 7
    assert (rt.run("r", payer), paid) == ("paid", ["bo"]) and site.refuses(url, "already been answered")


def test_a_delivery_that_is_repeated_keeps_its_id_and_only_a_webhook_that_asks_gets_links(stage, rt, site):
    site.hook.script.append(500)
    waits_of(rt, "first", paying([]))
    url = site.next_links()[None]
    assert len(site.hook.requests) == 2 and len({it[3]["webhook-id"] for it in site.hook.requests}) == 1
    assert site.open(url).status == 200
    site.hook.add(stage, "plain")
    waits_of(rt, "second", paying([]))
    assert "links" not in site.hook.taken("plain", 1)[0]["data"]


def test_a_reminder_has_links_too_and_a_late_link_says_so(rt, site):
    payer = paying(paid := [], timeout=3, remind=[0.01])
    (wait,) = waits_of(rt, "r", payer)
    first = site.next_links()[None]
    waits_of(rt, "r", payer)
    reminded = site.next_links()[None]
    assert site.open(first).status == site.open(reminded).status == 200
    time.sleep(max(0, wait.detail["deadline"] / 1000 - time.time()) + 0.01)
    assert site.refuses(first, "deadline for this has passed") and "wait.expired" not in kinds(rt)
    with pytest.raises(ow.Expired):
        rt.run("r", payer)
    assert site.refuses(reminded, "deadline for this has passed") and paid == []


def test_a_used_link_does_not_work_again_when_its_question_is_reopened_or_forked(rt, site):
    amount = ow.step(name="amount")(lambda: 1)
    asker = ow.agent(name="asker")(lambda: [amount(), ow.ask("How many?", answer=Even).number])
    (wait,) = waits_of(rt, "r", asker)
    first = site.next_links()[None]
    rt.get("r").fork("copy")

    def give(url, number):
        return site.server.stranger.send("POST", "/answer", f"{urlsplit(url).query}&json.number={number}&run=copy")

    unfit = give(first, "1.5")
    assert (unfit.status, "is invalid" in unfit.text, "<form" in unfit.text) == (422, True, True)
    assert give(first, 3).status == 200
    assert [it.id for it in waits_of(rt, "r", asker)] == [wait.id] and "wait.reopened" in kinds(rt)
    assert site.refuses(first, "already been answered") and give(first, 4).status == 410
    assert give(site.next_links()[None], 4).status == 200
    assert rt.run("r", asker) == [1, 4] and [it.id for it in waits_of(rt, "copy", asker)] == [wait.id]


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def is_even(cls, number):
        assert number % 2 == 0
        return number


def test_a_link_ends_with_its_question_its_approvers_key_and_its_webhook(stage, rt, site):
    site.server.caller("ana", "approver")
    payer = paying(paid := [], approvers=["ana", "cy"])
    for run in ("cancelled", "r"):
        waits_of(rt, run, payer)
    withdrawn, links = site.next_links()["cy"], site.next_links()
    rt.get("cancelled").cancel(reason="private")
    assert site.refuses(withdrawn, "has been withdrawn") and site.refuses(links["cy"][:-1], "is damaged", 403)
    bearer = {"Authorization": f"Bearer {links['cy'].partition('=')[2]}"}
    body = {"run": "r", "wait": rt.get("r").waits[0].id, "answer": True}
    assert site.server.stranger.send("POST", "/v1/operations/answer", body, **bearer).status == 401
    assert site.refuses(f"/answer?link={rt.token('r', can=['answer'], by='cy')}", "is damaged", 403)
    stage.cli("keys", "revoke", "ana")
    assert site.refuses(links["ana"], "key of ana has been revoked", 403) and site.open(links["cy"]).status == 200
    stage.cli("webhooks", "remove", "desk")
    site.hook.add(stage, "desk", "--links", site.server.url)
    assert site.refuses(links["cy"], "has been removed", 403) and (paid, answers(rt, "r")) == ([], [])


def test_what_is_too_large_to_show_can_be_denied_from_a_link_but_not_approved(rt, site):
    waits_of(rt, "r", paying([]), "x" * 250_000)
    url = site.next_links()[None]
    assert ">Approve<" not in site.open(url).text and "too large to show in full" in site.open(url).text
    assert [site.press(url).status, site.press(url, "false").status] == [422, 200]


def test_nor_can_a_question_that_is_too_large_be_answered_yes(rt, site):
    waits_of(rt, "r", ow.agent(name="asker")(lambda: ow.ask("Send it?", {"body": "x" * 250_000}, answer=bool)))
    url = site.next_links()[None]
    assert ">Yes<" not in site.open(url).text and 'name="reason"' in site.open(url).text
    assert [site.press(url).status, site.press(url, "false").status] == [422, 200]


def test_an_address_for_links_that_cannot_work_is_refused(stage, rt):
    for flags in (["onceward.example"], ["https://a.example/?x=1"], ["https://a.example", "--type", "run.failed"]):
        assert "/links is invalid" in stage.cli("webhooks", "add", "a", "http://127.0.0.1/", "--links", *flags, code=1)
