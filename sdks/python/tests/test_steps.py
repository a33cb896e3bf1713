import asyncio
import threading

import pytest

import onceward as ow
from stage import Fuse, interrupted, kinds, waits_of


def test_a_step_is_retried_until_it_returns_and_then_never_again(rt):
    attempts, fuse = [], Fuse()

    @ow.step(retries=2, backoff=0.01)
    def flaky():
        attempts.append(len(attempts))
        if len(attempts) < 3:
            raise ConnectionError("down")
        return "up"

    @ow.agent
    def agent():
        return [flaky(), fuse()]

    interrupted(rt, "r", agent)
    assert rt.run("r", agent) == ["up", None]
    assert len(attempts) == 3
    pauses = [
        e.data["retry_at"] - round(e.time.timestamp() * 1000) for e in rt.get("r").entries() if "retry_at" in e.data
    ]
    assert pauses == [10, 20]


def test_a_restart_does_not_reset_the_count_of_retries(rt):
    attempts, fuse = [], Fuse()

    @ow.step(retries=2, backoff=0)
    def down():
        if len(attempts) == 2:
            fuse()
        attempts.append(1)
        raise ConnectionError("down")

    agent = ow.agent(lambda: down())
    interrupted(rt, "r", agent)
    with pytest.raises(ConnectionError):
        rt.run("r", agent)
    assert len(attempts) == 3


def test_an_error_declared_final_is_not_retried(rt):
    @ow.step(retries=5, fails=KeyError)
    def missing():
        raise KeyError("x")

    with pytest.raises(KeyError):
        rt.run("r", ow.agent(lambda: missing()))
    assert "step.retrying" not in kinds(rt)


def test_a_step_that_runs_late_times_out(rt):
    release = threading.Event()

    @ow.step(timeout=0.02)
    def blocking():
        release.wait()

    @ow.step(timeout=0.02)
    async def awaiting():
        await asyncio.Event().wait()

    async def main():
        await awaiting()

    for id, agent in [("sync", lambda: blocking()), ("async", main)]:
        with pytest.raises(TimeoutError, match=r"0\.02 s"):
            rt.run(id, ow.agent(agent))
    release.set()


def test_the_spelling_of_arguments_does_not_matter(rt):
    executed, fuse = [], Fuse()

    @ow.step(name="ask")
    def old(prompt, options, tags):
        executed.append(prompt)

    @ow.step(name="ask", ignore="client")
    def new(client, prompt, options, tags, temperature=1.0):
        executed.append(prompt)

    interrupted(rt, "r", ow.agent(name="a")(lambda: [old("hi", {"a": 1, "b": 2}, {"x", "y"}), fuse()]))
    rt.run(
        "r",
        ow.agent(name="a")(
            lambda: new(object(), tags={"y", "x"}, options={"b": 2, "a": 1}, prompt="hi", temperature=1.0)
        ),
    )
    assert executed == ["hi"]


@pytest.mark.parametrize(
    ("first", "second"), [(1, True), (1, 1.0), ([1], (1,)), ("1", 1), ([1, 2], [2, 1]), (b"a", "YQ==")]
)
def test_a_call_never_gets_the_result_of_other_arguments(rt, first, second):
    echo = ow.step(name="echo")(lambda value: value)
    interrupted(rt, "r", ow.agent(name="a")(lambda: [echo(first), Fuse()()]))
    assert [wait.kind for wait in waits_of(rt, "r", ow.agent(name="a")(lambda: echo(second)))] == ["diverged"]


def test_identical_calls_are_told_apart_by_their_count(rt):
    numbers, fuse = iter(range(10)), Fuse()
    draw = ow.step(name="draw")(lambda: next(numbers))
    agent = ow.agent(lambda: [draw(), draw(), fuse(), draw()])
    interrupted(rt, "r", agent)
    assert rt.run("r", agent) == [0, 1, None, 2]


def test_an_ignored_argument_stays_off_the_disk(rt, stage):
    @ow.step(ignore=["token", "password"])
    def fetch(url, token, **extra):
        return len(token) + len(extra["password"])

    @ow.agent(ignore="secret")
    def agent(url, secret):
        return fetch(url, secret, password=secret)

    assert rt.run("r", agent, "https://visible", "hunter2") == 14
    assert stage.on_disk("visible")
    assert not stage.on_disk("hunter2")


def test_changing_an_argument_in_place_is_refused(rt):
    @ow.step
    def chat(messages):
        messages.append("reply")

    with pytest.raises(ow.Invalid, match="changed while chat ran"):
        rt.run("r", ow.agent(lambda: chat(["hello"])))


def test_an_effect_is_not_made_with_other_arguments_than_were_recorded(rt):
    @ow.effect
    async def pay(order):
        pytest.fail("it ran")

    @ow.agent
    async def agent():
        paying = asyncio.ensure_future(pay(order := {"cents": 5}))
        await asyncio.sleep(0)
        order["cents"] = 5000
        await paying

    with pytest.raises(ow.Invalid, match="so it was not made"):
        rt.run("r", agent)


def test_calls_outside_a_run_are_refused_before_they_execute():
    for decorator in (ow.step, ow.effect, ow.agent):
        with pytest.raises(ow.Invalid, match="outside a run"):
            decorator(lambda: pytest.fail("it ran"))()


def test_inside_a_step_a_step_is_plain_and_an_effect_is_refused(rt):
    inner, pay = ow.step(name="inner")(lambda: 1), ow.effect(name="pay")(lambda: pytest.fail("it ran"))

    @ow.step
    def outer():
        with pytest.raises(ow.Invalid, match="pay was called inside outer"):
            pay()
        return inner()

    assert rt.run("r", ow.agent(lambda: outer())) == 1
    assert kinds(rt).count("step.completed") == 1


def test_a_run_may_run_another_but_not_itself(rt):
    @ow.agent
    def agent(inner):
        return ow.step(name="nested")(lambda: rt.run(inner, agent, None))() if inner else "innermost"

    assert rt.run("outer", agent, "inner") == "innermost"
    with pytest.raises(ow.Invalid, match="inside itself"):
        rt.run("same", agent, "same")


def test_the_clock_and_the_dice_replay(rt):
    seen, fuse = [], Fuse()

    @ow.agent
    async def agent():
        seen.append([ow.now(), ow.uuid(), ow.random(), await ow.aio.now(), await ow.aio.uuid(), await ow.aio.random()])
        fuse()

    interrupted(rt, "r", agent)
    rt.run("r", agent)
    assert seen[0] == seen[1]
    assert seen[0][1] != seen[0][4]


@pytest.mark.parametrize(
    "options",
    [{"retries": -1}, {"timeout": 0}, {"backoff": "1s"}, {"on_change": "skip"}, {"ignore": "typo"}, {"fails": (int,)}],
)
def test_a_bad_option_is_named_when_it_is_given(options):
    with pytest.raises(ow.Invalid, match=next(iter(options))):
        ow.step(**options)(lambda x: x)


class TestFailedRuns:
    def outage(self):
        down, executed = {"a", "c"}, []

        @ow.step
        def fetch(page):
            executed.append(page)
            if page in down:
                raise ConnectionError(page)
            return page

        return fetch, down, executed

    def test_only_the_steps_behind_the_error_are_retried(self, rt):
        fetch, down, executed = self.outage()

        @ow.agent
        def agent():
            with pytest.raises(ConnectionError):
                fetch("a")
            try:
                return fetch("c")
            except ConnectionError as error:
                raise RuntimeError(fetch("apology")) from error

        with pytest.raises(RuntimeError, match="apology"):
            rt.run("r", agent)
        with pytest.raises(RuntimeError, match="apology"):
            rt.get("r").result()
        down.clear()
        assert rt.run("r", agent) == "c"
        assert executed == ["a", "c", "apology", "c"]

    def test_a_run_that_has_compensated_stays_failed(self, rt):
        fetch, down, executed = self.outage()
        undo = ow.effect(name="undo")(lambda: executed.append("undo"))

        @ow.agent
        def agent():
            try:
                fetch("a")
            except ConnectionError:
                undo()
                raise

        with pytest.raises(ConnectionError):
            rt.run("r", agent)
        down.clear()
        with pytest.raises(ow.Failed, match=r"stays failed, because the effect undo.*onceward retry r"):
            rt.run("r", agent)
        assert executed == ["a", "undo"]
        rt.get("r").fork("again", at=1)
        rt.run("again", agent)
        assert executed == ["a", "undo", "a"]

    def test_effects_of_other_items_do_not_keep_a_batch_failed(self, rt):
        fetch, down, executed = self.outage()
        sent = []
        send = ow.effect(name="send")(lambda page: sent.append(page))
        agent = ow.agent(lambda: ow.map(lambda page: send(fetch(page)), "abcd", limit=1))
        with pytest.raises(ConnectionError, match="a"):
            rt.run("r", agent)
        down.clear()
        rt.run("r", agent)
        assert (executed, sent) == (list("abcdac"), list("bdac"))

    def test_a_sibling_that_was_cancelled_by_the_failure_runs_on_the_retry(self, rt):
        down = [True]

        @ow.step
        async def fetch(page):
            if down and page == "bad":
                raise ConnectionError
            await asyncio.sleep(3600 if down else 0)
            return page

        @ow.agent
        async def agent():
            slow = asyncio.ensure_future(fetch("slow"))
            try:
                return [await fetch("bad"), await slow]
            finally:
                slow.cancel()
                await asyncio.wait([slow])

        with pytest.raises(ConnectionError):
            rt.run("r", agent)
        down.clear()
        assert rt.run("r", agent) == ["bad", "slow"]
        (retried,) = [entry for entry in rt.get("r").entries() if entry.kind == "run.retried"]
        assert retried.data["excused"] == [kinds(rt).index("call.cancelled")]

    def test_a_failed_step_may_be_given_better_arguments(self, rt):
        fetch, _, _ = self.outage()
        with pytest.raises(ConnectionError):
            rt.run("r", ow.agent(lambda: fetch("a")))
        assert rt.run("r", ow.agent(lambda: fetch("b"))) == "b"
