"""The console, in a real browser."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlencode

import pytest
from playwright.sync_api import expect

import onceward as ow
import scene
from browser import chromium, local_link
from onceward._model_calls import ModelCalls, Request, answered
from scene import attempt
from serving import Server

MARKUP = "</pre></textarea>\"'><img src=x onerror=window.harmed=1><script>window.harmed=1</script>"
VIEWS = ("", "conversation", "state", "stream", "family", "waits")


@pytest.fixture
def browser():
    """One for each test, as Playwright keeps an event loop on its thread that other tests must not find."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    scene.done.clear()
    yield page
    assert errors == []


@pytest.fixture
def console(stage, rt, page):
    """Signs in to `onceward ui`, and returns a way to its pages."""
    page.goto(link := local_link(stage))
    return lambda path="", **query: page.goto(f"{link.split('/sign-in')[0]}{path}?{urlencode(query)}")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def told(page, words):
    expect(page.get_by_role("status")).to_contain_text(words)


def sign_in(page, server, caller, path="/ui"):
    page.goto(server.url + path)
    page.get_by_label("API key").fill(caller.key)
    press(page, "Sign in")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def test_the_conversation_is_the_latest_exchange_however_much_followed_it(rt, page, console):
    calls, echo = ModelCalls("model", ow.step), ow.step(name="echo")(lambda messages: "not the assistant")
    request = {"model": "gpt-4o", "messages": [{"role": "user", "text": MARKUP}]}
    call = {"id": "1", "name": "pay", "arguments": {"order": 1042}}
    reply = {"text": "Paying.", "tool_calls": [call], "finish": "tool_calls", "usage": {"input": 70, "output": 9}}

    @ow.agent
    def talker():
        calls.call(request, lambda: answered("neutral", request, reply), Request("gpt-4o"))
        for number in range(120):
            echo([{"role": "user", "content": number}])

    rt.run("r", talker)
    console("/run", id="r", view="conversation")
    expect(page.locator(".message h3")).to_have_text(["user", "assistant"])
    expect(page.locator(".message")).to_contain_text([MARKUP, re.compile(r"Paying\.\s*Calls pay.*1042", re.S)])
    expect(page.locator("#talk")).to_contain_text("gpt-4o · 70 tokens in, 9 out")


def test_the_link_signs_in_once(stage, rt, browser, page):
    page.goto(link := local_link(stage))
    expect(page.get_by_text("Nothing needs you")).to_be_visible()
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Lax")
    (other := browser.new_page()).goto(link)
    expect(other.get_by_role("alert")).to_contain_text("has been used")


def test_an_approver_signs_in_and_approves_but_cannot_settle(stage, rt, page):
    server = Server(stage)
    attempt(rt, "ticket", scene.support, "Charged twice")
    doubt = attempt(rt, "invoice", scene.billing).waits[0]
    sign_in(page, server, approver := server.caller("desk", "approver"))
    assert approver.key not in json.dumps(page.context.cookies())
    expect(page.locator("article", has_text="refund")).to_contain_text('"cents": 12500')
    expect(page.locator("article", has_text="send_invoice")).to_contain_text("role cannot deal with this")
    form = {"do": "settle", "run": "invoice", "wait": doubt.id, "happened": "no"}
    token = page.locator("[name=token]").first.input_value()
    assert page.request.post(f"{server.url}/ui/act", form=form | {"token": token}).status == 403
    press(page, "Approve")
    told(page, "on record")
    assert (rt.run("ticket", scene.support, "Charged twice"), scene.done) == ("re_8Xk2", ["invoice", "refund 12500"])
    assert [it.actor for it in rt.get("ticket").entries() if it.kind == "question.answered"] == ["desk"]
    server.operator.post("/v1/operations/revoke_key", {"name": "desk"})
    page.reload()
    expect(page.get_by_label("API key")).to_be_visible()


def test_an_approvals_terms_are_shown_and_a_reason_for_denying_it_reaches_the_agent(rt, page, console):
    pay = ow.effect(name="pay", approval=ow.Approval(timeout=7500, approvers=["ana", MARKUP]))(lambda: "paid")
    payer = ow.agent(name="payer")(lambda: pay())
    attempt(rt, "r", payer)
    console()
    expect(page.locator("article")).to_contain_text(f"Its time is up in 2 hours.Only ana or {MARKUP} may answer.")
    page.get_by_label("On behalf of").select_option("ana")
    page.get_by_label("Reason").fill("Not owed")
    press(page, "Deny")
    told(page, "on record")
    with pytest.raises(ow.Denied, match="by ana") as denied:
        rt.run("r", payer)
    assert denied.value.reason == "Not owed"


def test_an_idle_conversation_says_so_and_an_effect_that_may_be_a_repeat_is_marked(rt, page, console):
    refund = ow.effect(name="refund")(lambda cents: None)

    @ow.conversation
    def chat(state: dict, cents: int) -> None:
        refund(cents)
        raise ValueError

    with pytest.raises(ValueError):
        rt.conversation("c", chat).send(1).result()
    console("/run", id="c")
    expect(page.locator("article.wait")).to_contain_text(re.compile("idle.*Conversation.*the next message", re.S))
    page.get_by_label("A message").fill("2")
    press(page, "Send")
    told(page, "has been sent")
    attempt(rt, "c", chat)
    console()
    expect(page.locator("article")).to_contain_text("this may be done twice")


def test_an_agents_key_sees_only_its_own_runs(stage, rt, page):
    server = Server(stage)
    attempt(rt, "private", scene.billing)
    sign_in(page, server, server.caller("bot"), "/ui/runs")
    expect(page.get_by_text("No runs yet")).to_be_visible()
    pages = ["/ui/run?id=private", "/ui/compare?before=private&after=private", "/ui/ledger", "/ui/stability"]
    assert [page.goto(server.url + it).status for it in pages] == [404, 404, 403, 403]


def test_another_site_can_change_nothing(rt, page, console):
    wait = attempt(rt, "ticket", scene.support, "Charged twice").waits[0]
    policy = console().headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    act, token = page.url.split("?")[0] + "/act", page.locator("[name=token]").first.input_value()
    form = {"do": "answer", "run": "ticket", "wait": wait.id, "json": "true"}
    assert page.request.post(act, form=form).status == 403
    for header in ({"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}):
        assert page.request.post(act, form=form | {"token": token}, headers=header).status == 403
    assert rt.get("ticket").waits == [wait]
    done = page.request.post(act, form=form | {"token": token, "back": "//example.invalid/ui"}, max_redirects=0)
    assert (done.headers["location"], rt.get("ticket").waits) == ("/ui", [])


def test_a_double_click_approves_one_run(rt, page, console):
    runs = [attempt(rt, f"ticket-{n}", scene.support, "Charged twice") for n in range(3)]
    console()
    page.get_by_role("button", name="Approve").first.click()
    told(page, "on record")
    with page.expect_navigation():
        page.get_by_role("button", name="Approve").first.click()
    page.evaluate("document.querySelector('.wait button').click()")
    page.reload()
    assert [run.status for run in runs] == ["waiting", "queued", "queued"]


def test_a_page_that_is_out_of_date_changes_nothing(rt, page, console):
    run = attempt(rt, "digest", scene.reader.options(budget=ow.Budget(usd="0.01")), "news")
    console()
    page.get_by_label("Dollars to add").fill("5")
    run.top_up(usd=5)
    press(page, "Top up")
    expect(page.locator("article").get_by_role("alert")).to_contain_text("has been dealt with")
    assert float(run.snapshot().budgets[0].limit.usd) == 5.01


def test_a_doubt_is_settled_and_a_refused_form_keeps_what_was_typed(rt, page, console):
    attempt(rt, "invoice", scene.billing)
    console()
    page.get_by_label("Its result").fill("sent by hand")
    press(page, "It happened")
    expect(page.locator("article").get_by_role("alert")).to_contain_text("must be JSON")
    expect(page.get_by_label("Its result")).to_have_value("sent by hand")
    page.get_by_label("Its result").fill('"sent by hand"')
    press(page, "It happened")
    told(page, "settled")
    assert (rt.run("invoice", scene.billing), scene.done) == ("sent by hand", ["invoice"])


def test_a_form_is_made_from_the_answers_schema_and_works_by_keyboard(rt, page, console):
    attempt(rt, "offsite", scene.travel, "Paris")
    console()
    expect(page.get_by_role("button", name="Answer")).to_be_enabled()
    page.get_by_role("combobox").first.focus()
    for keys in ("O", "2", "y", "late"):
        page.keyboard.type(keys)
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    told(page, "on record")
    choice = {"hotel": "Old Town", "rooms": 2, "breakfast": True, "remark": "late"}
    assert rt.run("offsite", scene.travel, "Paris") == ["Paris", choice]


def test_a_run_is_paused_edited_and_resumed(rt, page, console):
    run = attempt(rt, "offsite", scene.travel, "Paris")
    console("/run", id="offsite")
    press(page, "Pause")
    told(page, "paused")
    page.get_by_role("link", name="Edit or fork").click()
    editor = page.get_by_label("The value there")
    editor.fill(editor.input_value().replace('"city": "Paris"', '"city": 7'))
    press(page, "Save the edit")
    expect(page.locator("#change")).to_contain_text("/city")
    editor.fill(editor.input_value().replace('"city": 7', '"city": "Lyon"'))
    press(page, "Save the edit")
    told(page, "from your edit")
    press(page, "Resume")
    told(page, "goes on when")
    attempt(rt, "offsite", scene.travel, "Paris")
    run.answer(run.waits[0].id, {"hotel": "Riverside", "rooms": 1, "breakfast": False})
    assert rt.run("offsite", scene.travel, "Paris")[0] == "Lyon"


def test_the_scrubber_finds_a_moment_to_fork_and_the_two_are_compared(rt, page, console):
    run = attempt(rt, "offsite", scene.travel, "Paris")
    checkpoint = next(it.seq for it in run.entries() if it.kind == "loop.checkpoint")
    console("/run", id="offsite", view="state")
    page.get_by_role("slider").fill(str(checkpoint))
    expect(page.locator("#changes")).to_contain_text("/state/nights")
    expect(page.locator("#state")).not_to_contain_text("hotel 1")
    editor = page.get_by_label("Its value")
    editor.fill(editor.input_value().replace('"city": "Paris"', '"city": "Rome"'))
    press(page, "Fork")
    told(page, "offsite-fork is a fork of offsite")
    assert attempt(rt, "offsite-fork", scene.travel, "Paris").state()["hotels"] == ["Paris hotel 0", "Rome hotel 1"]
    page.get_by_role("link", name="Compare").click()
    for path in ["/state/city", "/calls/plan/0/turns/2/state/city"]:
        expect(page.get_by_role("row", name=f'{path} "Paris" "Rome"', exact=True)).to_be_visible()
    console("/run", id="offsite", view="family")
    expect(page.get_by_role("link", name="offsite-fork")).to_be_visible()


def test_budgets_divergences_and_verdicts_are_dealt_with_in_the_inbox(stage, rt, page):
    server = Server(stage)
    scene.fill(rt)
    bot = server.caller("bot")
    record = server.operator.post("/v1/records", {"intent": "Audit March", "performer": "bot"})
    for caller, verb in ((bot, "accept"), (server.operator, "activate"), (bot, "completion")):
        caller.post(f"/v1/records/{record['id']}/{verb}")
    sign_in(page, server, server.operator)
    expect(page.get_by_role("row", name="/args/cents")).to_have_text(re.compile("310000.*325000"))
    page.get_by_label("Dollars to add").fill("$2")
    press(page, "Top up")
    told(page, "now $2.01")
    press(page, "Accept")
    told(page, "fulfilled")
    page.get_by_role("link", name="Records", exact=True).click()
    page.get_by_role("link", name="Deliver 100 units").click()
    expect(page.get_by_role("row", name="/units")).to_contain_text("failed")
    expect(page.get_by_role("row", name="/pallets")).to_contain_text("passed")
    page.get_by_role("link", name="Ledger", exact=True).click()
    press(page, "Verify now")
    expect(page.locator("#verification h2")).to_contain_text("passed")


def test_markup_and_control_characters_stay_text_on_every_page(stage, rt, page, console):
    said, id = MARKUP + "\x1b[2J\u202e\u200f", f"../{MARKUP}&id=?#"

    def turn(state):
        ow.emit(said)
        request = {"model": said, "messages": [{"role": said, "text": said}]}
        reply = {"text": said, "tool_calls": [{"name": said, "arguments": said}], "finish": "stop"}
        ModelCalls(MARKUP, ow.step).call(request, lambda: answered("neutral", request, reply), Request(said))
        return ow.Done(ow.ask(MARKUP, {said: said}))

    attempt(rt, id, ow.agent(lambda given: ow.loop(turn, given), name=MARKUP), {said: said}).fork("fork", state={})
    record = rt.records.declare(MARKUP, criteria={said: said})
    pages = [("", {}), ("/runs", {"search": MARKUP}), ("/records", {}), ("/record", {"id": record.id})]
    pages += [("/compare", {"before": id, "after": "fork"}), ("/run", {"id": MARKUP})]
    for path, query in pages + [("/run", {"id": id, "view": view}) for view in VIEWS]:
        console(path, **query)
        shown = page.locator("main").text_content()
        assert "<img src=x" in shown and not set("\x1b\u202e\u200f") & set(shown), (path, query)
        assert page.evaluate("[window.harmed, document.querySelectorAll('main img, main script').length]") == [None, 0]
    for command in (["ls"], ["show", "--", id], ["log", "--", id], ["stream", "--", id]):
        assert not {"\x1b", "\u202e"} & set(stage.cli(*command))


def test_pages_follow_a_run_as_it_goes(rt, page, console):
    go = threading.Event()

    @ow.step
    def talk():
        ow.emit("first ")
        go.wait(60)
        ow.emit("second")

    console("/runs")
    with ThreadPoolExecutor() as threads:
        threads.submit(rt.run, "live", ow.agent(lambda: talk(), name="talker"))
        try:
            expect(page.get_by_role("row", name="live")).to_contain_text("running")
            console("/run", id="live", view="stream")
            expect(page.get_by_role("log")).to_contain_text("first")
        finally:
            go.set()
        expect(page.get_by_role("log")).to_have_text("first second")
        expect(page.locator("#head")).to_contain_text("completed")


def test_a_long_run_opens_at_its_end_and_its_waits_follow(stage, rt, page, console):
    count = ow.step(lambda n: n, name="count")
    attempt(rt, "long", ow.agent(lambda: [[count(n) for n in range(600)], ow.ask("more", answer=bool)], name="long"))
    assert console("/run", id="long").text().count("<details id=") <= 80
    expect(page.locator("#timeline")).to_contain_text("599")
    console()
    press(page, "Yes")
    expect(page.get_by_text("Nothing needs you")).to_be_visible()


def test_a_server_is_left_to_its_own_console(stage, server):
    assert stage.cli("ui", **server.operator.env).split()[0] == f"{server.url}/ui"


@pytest.mark.parametrize("anywhere", ["sqlite", "postgres"], indirect=True)
def test_runs_are_searched_filtered_and_paged(anywhere, stage, page):
    async def queue():
        await asyncio.gather(*(anywhere.aio.start(f"job-{n}", scene.reader, "news") for n in range(52)))

    with ThreadPoolExecutor() as threads:
        threads.submit(asyncio.run, queue()).result()
    attempt(anywhere, "100%_Sure", scene.travel, "Paris").fork("copy")
    page.goto(local_link(stage))
    base = page.url
    for query, rows in {
        "": 50,
        f"search={quote('%_s')}": 1,
        "search=TRAVEL": 2,
        "wait=question": 2,
        "search=un/": 0,
    }.items():
        page.goto(f"{base}/runs?{query}")
        expect(page.locator("tbody tr")).to_have_count(rows)
    page.goto(f"{base}/runs?status=queued")
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody tr")).to_have_count(2)
    anywhere.run("job-0", scene.reader, "news")
    page.goto(f"{base}/stability")
    expect(page.locator(".chart strong")).to_have_text(["1", "$0.00"])
    page.goto(f"{base}/run?id=copy&view=family")
    expect(page.get_by_role("row")).to_have_count(2)


def test_no_page_is_wider_than_a_phone(rt, page, console):
    record = scene.fill(rt)
    page.set_viewport_size({"width": 360, "height": 740})
    pages = [(it, {}) for it in ("", "/runs", "/records", "/ledger", "/stability")] + [("/record", {"id": record})]
    for path, query in pages + [("/run", {"id": "ticket-17", "view": view}) for view in VIEWS]:
        assert console(path, **query).status == 200
        assert page.evaluate("document.documentElement.scrollWidth") == 360, (path, query)
