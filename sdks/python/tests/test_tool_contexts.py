"""What a tool changes in its framework's context is there after a replay, in the layer that all adapters share."""

import asyncio
import collections
import contextlib
import dataclasses  # noqa: F401
import functools
import importlib
import threading
import time
import types
from dataclasses import dataclass, field

import anyio
import httpx
import pydantic
import pytest

import onceward as ow
from onceward._adapting import Declined, Tools
from onceward._changes import collecting, restore
from onceward._changes.backlog import Backlog
from onceward.testing import Crash, Harness
from raw import payloads
from stage import waits_of

KEY = "sk-Zx81-never-stored"
STEPS = {"a": ow.step, "b": ow.step}


@dataclass(frozen=True)
class User:
    name: str = "Ada"
    token: str = KEY


class Cart(pydantic.BaseModel):
    items: list[str] = ["tea", "jam", "rye"]
    coupon: str | None = None
    _seen: int = 0


class Shop:
    """A client of the program's own."""

    def __init__(self):
        self.http, self._sent, self.access_token = httpx.AsyncHTTPTransport(verify=False), [], ""

    def buy(self):
        self._sent.append(KEY)
        self.access_token, self.socket = KEY, threading.Event()


class Deps:
    def __init__(self):
        self.key, self.user, self.cart, self.count, self.log = KEY, User(), Cart(), 0, []
        self.notes, self.tags, self.recent = {"old": 1, "key": KEY}, {"x"}, collections.deque([1], maxlen=2)
        self.lock, self.shop, self.users, self.same_log = threading.Lock(), Shop(), [User("Bo")], self.log
        self.groups, self.history = collections.defaultdict(list), ow.History(["a"])

    def data(self):
        data = {name: it for name, it in vars(self).items() if name not in ("lock", "shop")}
        return repr(data | {"tags": sorted(self.tags), "seen": self.cart._seen})


def twice(rt, body, make=Deps):
    """The contexts of the first execution and of the replay after a wait."""
    contexts = []

    @ow.agent
    async def agent():
        contexts.append(context := make())
        await body(context)
        await ow.aio.ask("go", answer=bool)

    with pytest.raises(ow.Waiting) as waiting:
        rt.run("r", agent)
    rt.get("r").answer(waiting.value.waits[0].id, True)
    rt.run("r", agent)
    return contexts


def call(tools, name, context, work, in_thread=False):
    async def changing():
        return work(context)

    if in_thread:
        return tools.call_async(
            name, "c", {}, lambda: asyncio.to_thread(work, context), context=context, in_thread=True
        )
    awaited = (lambda: work(context)) if asyncio.iscoroutinefunction(work) else changing
    return tools.call_async(name, "c", {}, awaited, context=context)


CHANGES = [
    "it.count += 1",
    "it.log += ['a', 'a']",
    "it.cart.items.remove('jam'); it.cart.coupon = 'TEN'; it.cart._seen = 2",
    "it.cart.items.sort()",
    "del it.notes['old']; it.notes[1, 2] = {'deep': [1]}",
    "del it.count; it.fresh = (1, 2)",
    "it.tags ^= {'x', 'y'}; it.recent.extend([2, 3])",
    "it.user = dataclasses.replace(it.user, name='Cy')",
    "it.notes = it.notes | {'new': 2}; it.users = [*it.users, User('Di', '')]",
    "it.user = it.users[0]",
    "it.groups['g'].append(1)",
    "it.history += ['a', ('b',)]",
    "it.history = ow.History(['summary'])",
]


@pytest.mark.parametrize("change", CHANGES)
def test_change_is_made_again_and_nothing_untouched_is_stored(stage, rt, change):
    executed, expected = [], Deps()
    exec(change, globals(), {"it": expected})

    def work(context):
        executed.append(1)
        exec(change, globals(), {"it": context})

    first, replayed = twice(rt, lambda context: call(Tools({}), "a", context, work))
    assert (first.data(), replayed.data(), executed) == (expected.data(), expected.data(), [1])
    stored = payloads(stage).decode(errors="replace")
    assert KEY not in stored and '"changed"' in stored


def test_context_that_is_used_again_is_not_changed_twice(rt):
    async def body(context):
        await call(Tools({}), "a", context, lambda it: it["queue"].append("c"))
        await call(Tools({}), "b", context, lambda it: it["queue"].pop(0))

    context = {"queue": ["a", "b"]}
    assert twice(rt, body, lambda: context)[1] == {"queue": ["b", "c"]}


def test_workings_of_a_client_are_no_change_and_leave_the_result_bare(stage, rt):
    def work(context):
        context.lock.acquire()
        context.shop.buy()
        return "done"

    twice(rt, lambda context: call(Tools({}), "a", context, work))
    assert b'"changed"' not in payloads(stage)


@pytest.mark.parametrize("error", [Declined({"message": "no"}), KeyError("no"), ow.Invalid("no")])
@pytest.mark.parametrize("declare", [ow.step, ow.effect(fails=(KeyError, ow.Invalid))])
def test_change_before_an_error_is_made_again(rt, declare, error):
    def work(context):
        context["tries"] += 1
        raise error

    async def body(context):
        with pytest.raises(type(error)):
            await call(Tools({"a": declare}), "a", context, work)

    assert twice(rt, body, lambda: {"tries": 0}) == [{"tries": 1}] * 2


@pytest.mark.parametrize("declare", [ow.step, ow.effect])
def test_change_that_cannot_be_recorded_stops_the_run(rt, declare):
    @ow.agent
    async def agent():
        with contextlib.suppress(Exception):
            await call(Tools({"a": declare}), "a", Deps(), lambda it: it.notes.update(file=threading.Event()))

    with pytest.raises(ow.Invalid, match=r"a changed its context .* context\.notes\.file"):
        rt.run("r", agent)


def test_change_of_an_attempt_that_left_a_doubt_is_the_same_in_a_replay(rt):
    def work(context):
        context["tries"] += 1
        raise ConnectionError

    tools = Tools({"a": ow.effect(lookup=lambda key, context: ow.Happened(context["tries"]), timeout=0.05, backoff=0)})

    async def body(context):
        context["result"] = await call(tools, "a", context, work)

    first, replayed = twice(rt, body, lambda: {"tries": 0})
    assert first == replayed and first["result"] == 1


def add(context, name):
    context.log.append(name)
    context.notes.setdefault("by", []).append(name)
    context.count += 1


def in_parallel(tools, context):
    """`a` changes the context first, and ends last."""
    done = asyncio.Event()

    async def slow(context):
        add(context, "a")
        await done.wait()
        await asyncio.gather(asyncio.sleep(0), finish(context))

    async def finish(context):
        context.log.append("a again")

    async def quick():
        await call(tools, "b", context, lambda it: add(it, "b"))
        done.set()

    return asyncio.gather(call(tools, "a", context, slow), quick())


def test_parallel_tools_leave_the_same_context_in_a_replay(rt):
    first, replayed = twice(rt, lambda context: in_parallel(Tools(STEPS), context))
    assert (first.log, first.count) == (["a", "b", "a again"], 2) and replayed.data() == first.data()


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize(("name", "recorded"), [("a", False), ("b", False), ("b", True)])
def test_tool_that_executes_again_beside_a_recorded_one_changes_the_context_once(name, recorded, in_thread):
    contexts = []

    def slow(context):
        add(context, "a")
        time.sleep(0.15)
        context.log.append("a again")

    @ow.agent
    async def agent():
        contexts.append(context := Deps())
        if in_thread:
            quick = call(Tools(STEPS), "b", context, lambda it: add(it, "b"), True)
            await asyncio.gather(call(Tools(STEPS), "a", context, slow, True), quick)
        else:
            await in_parallel(Tools(STEPS), context)

    Tools(STEPS)
    with Harness() as harness:
        harness.crash_after(name, recorded=recorded)
        with pytest.raises(Crash):
            harness.run(agent)
        harness.run(agent)
        harness.runtime.replay("test", agent)
    _, resumed, replayed = contexts
    assert (sorted(resumed.log), sorted(resumed.notes["by"]), resumed.count) == (["a", "a again", "b"], ["a", "b"], 2)
    assert replayed.data() == resumed.data()


def test_what_the_agent_changes_while_a_tool_runs_is_not_made_twice(rt):
    async def hook(context):
        await asyncio.sleep(0.05)
        context.log.append("hook")

    async def body(context):
        await asyncio.gather(call(Tools(STEPS), "a", context, slow), hook(context))

    async def slow(context):
        await asyncio.sleep(0.1)

    assert [it.log for it in twice(rt, body)] == [["hook"]] * 2


@pytest.mark.parametrize(
    "hand_over",
    [
        asyncio.to_thread,
        anyio.to_thread.run_sync,
        lambda work: asyncio.gather(asyncio.get_running_loop().run_in_executor(None, work)),
    ],
)
def test_change_that_an_async_tool_makes_in_a_thread_is_made_again(rt, hand_over):
    async def work(context):
        await hand_over(lambda: time.sleep(0.02) or context.log.append("thread"))

    assert [it.log for it in twice(rt, lambda context: call(Tools({}), "a", context, work))] == [["thread"]] * 2


@dataclass
class Card:
    number: str
    log: list[str] = field(default_factory=list)


def paying(declaration, contexts):
    tools = Tools({"pay": declaration})

    @ow.agent
    def agent(number="A"):
        contexts.append(context := Card(number))
        paid = tools.call("pay", "c", {"cents": 5}, lambda: context.log.append("paid") or "receipt", context=context)
        ow.uuid()
        return paid

    return agent


def test_business_key_gives_another_run_the_result_alone_and_a_fork_the_change_too(rt):
    agent = paying(ow.effect(once=lambda cents, context: context.number), contexts := [])
    assert [rt.run("r", agent), rt.run("other", agent), rt.run("third", agent, "B")] == ["receipt"] * 3
    rt.get("r").fork("fork", at=next(it.seq for it in rt.get("r").entries() if it.kind == "effect.completed"))
    rt.run("fork", agent)
    assert [it.log for it in contexts] == [["paid"], [], ["paid"], ["paid"]]


def test_undo_gets_the_bare_result(rt):
    undone = []
    agent = paying(ow.effect(undo=lambda result, **arguments: undone.append((result, arguments))), [])
    rt.run("r", agent)
    rt.get("r").revert("back", to=1)
    waits_of(rt, "back", agent)
    assert undone == [("receipt", {"cents": 5})]


def test_undo_that_wants_the_context_is_refused_before_the_effect(rt):
    agent = paying(ow.effect(undo=lambda result, cents, context: None), contexts := [])
    with pytest.raises(ow.Invalid, match="the undo of pay asks for the context"):
        rt.run("r", agent)
    assert contexts[0].log == []


def test_argument_named_context_is_the_tools_own(rt):
    seen = []
    tools = Tools({"a": ow.effect(approval=lambda context: seen.append(context) or False)})
    rt.run("r", ow.agent(name="agent")(lambda: tools.call("a", "c", {"context": "mine"}, int, context=Card("A"))))
    assert seen == ["mine"]


def test_collected_changes_are_restored_once(rt):
    @ow.agent
    def agent():
        context, fresh = Card("A"), Card("A")
        with collecting() as changes:
            Tools({}).call("a", "c", {}, lambda: context.log.append("paid"), context=context)
        for it in (context, fresh, fresh):
            restore(it, *changes)
        return context.log, fresh.log

    assert rt.run("r", agent) == (["paid"], ["paid"])


def note(context):
    return Tools({}).call("note", "c", {}, lambda: context.log.append("noted"), context=context)


SHARED = Card("A")


class Clerk:
    def __init__(self):
        self.card = Card("A")

    def work(self, _=None):
        return note(self.card)


def through_a_closure():
    card = Card("A")
    return lambda _=None: note(card)


def through_a_part():
    log = []
    return lambda _=None: note(Card("A", log))


def through_a_global():
    def helper():
        return note(SHARED)

    return lambda _=None: helper()


UNITS = {
    "a turn of": lambda body: ow.loop(lambda _: ow.Done(body()), 0, name="it"),
    "an item of": lambda body: ow.map(body, [1], name="it"),
    "a branch of": ow.first,
}


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize(
    "make",
    [
        through_a_closure,
        through_a_part,
        through_a_global,
        lambda: Clerk().work,
        lambda: functools.partial(lambda card, _=None: note(card), Card("A")),
    ],
)
def test_change_to_a_context_that_outlives_its_turn_item_or_branch_is_refused(rt, unit, make):
    with pytest.raises(ow.Invalid, match=rf"note changed context\.log in {unit} .* make it inside the"):
        rt.run("r", ow.agent(name="agent")(lambda: UNITS[unit](make())))


def test_change_to_a_context_that_a_racing_coroutine_was_given_is_refused(rt):
    async def branch(card):
        await call(Tools({}), "a", card or Card("A"), lambda it: it.log.append("noted"))

    @ow.agent
    async def agent(is_given):
        await ow.aio.first(branch(Card("A") if is_given else None))

    rt.run("made inside", agent, False)
    with pytest.raises(ow.Invalid, match="in the variable card"):
        rt.run("given", agent, True)


def test_context_that_only_a_library_holds_is_refused_once_it_is_seen_in_two_places(rt):
    @ow.agent
    def agent():
        (holder := threading.local()).card = Card("A")
        note(holder.card)
        ow.loop(lambda _: ow.Done(note(holder.card)), 0, name="it")

    with pytest.raises(ow.Invalid, match="keep it in the loop's state"):
        rt.run("r", agent)


def test_run_that_was_refused_goes_on_once_its_context_is_made_inside_and_pays_once(rt):
    paid, is_mended = [], False

    @ow.agent
    def agent():
        outer = Card("A")

        def turn(_):
            card = Card("A") if is_mended else outer
            Tools({}).call("pay", "c", {}, lambda: paid.append(1) or card.log.append("paid"), context=card)
            return ow.Done(card.log)

        return ow.loop(turn, 0)

    for _ in range(2):
        with pytest.raises(ow.Invalid, match="in the variable outer"):
            rt.run("r", agent)
    is_mended = True
    assert (rt.run("r", agent), paid) == (["paid"], [1])


def test_context_in_the_state_or_made_inside_or_only_read_outlives_a_resume(rt):
    @ow.agent
    def agent():
        first, fixed = Card("A"), Card("B")

        def item(_):
            note(own := Card("C"))
            return own.log

        def turn(card: Card):
            note(card)
            Tools({}).call("read", "c", {}, lambda: fixed.number, context=fixed)
            assert ow.map(item, [1, 2]) == [["noted"]] * 2 and not first.log
            if len(card.log) == 2:
                ow.ask("go", answer=bool)
            return ow.Done(card.log) if len(card.log) == 3 else card

        return ow.loop(turn, first)

    [question] = waits_of(rt, "r", agent)
    rt.get("r").answer(question.id, True)
    assert rt.run("r", agent) == ["noted"] * 3


@pytest.mark.parametrize("is_async", [False, True])
def test_changes_of_a_tool_and_of_the_lookup_that_finds_it_happened_are_made_again(rt, is_async):
    def work(context):
        context.log.append("sent")
        raise ConnectionError

    def lookup(key, context):
        context.log.append("found")
        return ow.Happened("receipt")

    tools = Tools({"a": ow.effect(lookup=lookup, timeout=0.2, backoff=0)})

    async def body(context):
        blocking = ow.bind(lambda: tools.call("a", "c", {}, lambda: work(context), context=context))
        assert await (call(tools, "a", context, work) if is_async else asyncio.to_thread(blocking)) == "receipt"

    assert [it.log for it in twice(rt, body, lambda: Card("A"))] == [["sent", "found"]] * 2


def test_effect_that_a_person_settles_leaves_no_change_in_a_context_that_is_used_again(rt):
    context = {"log": [], "bytes": bytearray(b"a")}

    def work():
        context["log"].append("sent")
        context["bytes"] += b"b"
        raise ConnectionError

    agent = ow.agent(name="agent")(lambda: Tools({}).call("a", "c", {}, work, context=context))
    [doubt] = waits_of(rt, "r", agent)
    rt.get("r").settle(doubt.id, ow.Happened("by hand"))
    assert (rt.run("r", agent), context) == ("by hand", {"log": [], "bytes": b"a"})


@pytest.mark.parametrize("how", ["plain", "async", "blocking"])
@pytest.mark.parametrize("changes", [False, True])
def test_thread_that_changes_the_context_after_its_timeout_stops_the_run(rt, how, changes):
    tools, timed_out, ended = Tools({"a": ow.step(timeout=0.2)}), threading.Event(), threading.Event()

    def late(context):
        timed_out.wait()
        context.log += ["late"] * changes
        ended.set()

    async def handing_over(context):
        await asyncio.to_thread(late, context)

    @ow.agent
    async def agent():
        context = Card("A")
        with pytest.raises(TimeoutError):
            if how == "blocking":
                await asyncio.to_thread(lambda: tools.call("a", "c", {}, lambda: late(context), context=context))
            else:
                await call(tools, "a", context, late if how == "plain" else handing_over, how == "plain")
        timed_out.set()
        ended.wait()
        return context.log

    if changes:
        with pytest.raises(ow.Invalid, match=r"context\.log changed while the tool a, which timed out"):
            rt.run("r", agent)
    assert rt.run("r", agent) == []


def test_effect_that_changes_the_context_after_it_was_cancelled_stops_the_run(rt):
    @ow.agent
    async def agent():
        context, began, cancelled, ended = Card("A"), asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def work(context):
            began.set()
            await cancelled.wait()
            context.log.append("late")
            ended.set()

        task = asyncio.ensure_future(call(Tools({}), "a", context, work))
        await began.wait()
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()
        await ended.wait()
        return context.log

    with pytest.raises(ow.Invalid, match="which timed out or was cancelled"):
        rt.run("r", agent)


def test_call_that_a_business_key_answers_in_a_later_turn_changes_nothing(rt):
    tools = Tools({"pay": ow.effect(once=lambda: "order")})

    def turn(state: dict):
        tools.call(
            "pay", f"call {state['turn']}", {}, lambda: state.update(balance=state["balance"] - 5), context=state
        )
        return ow.Done(state["balance"]) if state["turn"] else {"turn": 1, "balance": state["balance"] + 100}

    assert rt.run("r", ow.agent(name="agent")(lambda: ow.loop(turn, {"turn": 0, "balance": 10}))) == 105


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: bytearray(b"abc"), "it[0] = 0; it += b'd'"),
        (lambda: collections.deque([1, 2, 3]), "it.rotate(); it.appendleft(0); it[2] = 9"),
        (lambda: collections.OrderedDict(a=1, b=2, c=3), "it.move_to_end('a'); it.move_to_end('c', last=False)"),
        (lambda: {"a": 1, "b": 2}, "it['c'] = 3; it['a'] = it.pop('a')"),
        (lambda: collections.Counter("aab"), "it.update('bc')"),
    ],
)
def test_change_in_place_is_made_again_in_the_same_object(rt, make, change):
    def with_alias():
        return types.SimpleNamespace(one=(it := make()), other=it)

    exec(change, {"it": (expected := make())})
    contexts = twice(rt, lambda it: call(Tools({}), "a", it, lambda it: exec(change, {"it": it.one})), with_alias)
    assert [(repr(it.one), it.one is it.other) for it in contexts] == [(repr(expected), True)] * 2


class Table:
    def __init__(self, rows):
        self._rows = rows

    def rows(self):
        return self._rows


@pytest.mark.parametrize(
    ("module", "make", "read", "change"),
    [
        ("array", "array('i', [1])", "it.tolist()", "it[0] = 2"),
        ("io", "StringIO('a')", "it.getvalue()", "it.write('b')"),
        ("io", "BytesIO(b'a')", "it.getvalue()", "it.write(b'b')"),
        ("numpy", "zeros((2, 2)).T", "it.sum()", "it[0, 1] = 1"),
    ],
)
def test_array_may_be_read_and_a_change_to_it_stops_the_run(rt, module, make, read, change):
    namespace = vars(importlib.import_module(module))

    @ow.agent
    async def agent(code):
        context = {"table": Table(eval(make, dict(namespace)))}
        await call(Tools(STEPS), "a", context, lambda it: exec(code, {"it": it["table"].rows()}))

    rt.run("reads", agent, read)
    with pytest.raises(ow.Invalid, match=r"at context\.table\._rows was changed in place"):
        rt.run("changes", agent, change)


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("fails", [False, True])
def test_tool_that_executes_sees_the_recorded_change_of_a_slower_sibling(rt, monkeypatch, is_async, fails):
    tools = Tools({"a": ow.effect, "b": ow.effect(approval=True)})
    is_resumed, paid, refund_has_had_its_chance = False, [], threading.Event()
    first = Backlog._first

    async def noticing(*args):
        if waited_for := await first(*args):
            refund_has_had_its_chance.set()
        return waited_for

    def choose(context):
        context["total"] += 50
        if fails:
            raise Declined({})

    def refund(context):
        context["total"] += 700
        paid.append(context["total"])
        refund_has_had_its_chance.set()

    async def make(name, work, context):
        if is_resumed and name == "a":
            assert await asyncio.to_thread(refund_has_had_its_chance.wait, 30)
        if not is_resumed and name == "b":
            await chosen.wait()
        with contextlib.suppress(Declined):
            if is_async:
                await call(tools, name, context, work)
            else:
                await asyncio.to_thread(tools.call, name, "c", {}, lambda: work(context), context=context)
        chosen.set()

    @ow.agent
    async def agent():
        context = {"total": 0}
        await asyncio.gather(make("b", refund, context), make("a", choose, context))
        return context["total"]

    chosen = asyncio.Event()
    (wait,) = waits_of(rt, "r", agent)
    rt.get("r").answer(wait.id, True)
    monkeypatch.setattr(Backlog, "_first", noticing)
    is_resumed = True
    assert (rt.run("r", agent), paid) == (750, [750])


def test_tool_is_refused_if_a_recorded_change_is_never_made_again(rt, monkeypatch):
    monkeypatch.setattr("onceward._changes.backlog._PATIENCE_SECONDS", 0)
    tools, names, paid = Tools({"a": ow.step, "b": ow.effect(approval=True)}), ["a", "b"], []

    @ow.agent
    async def agent():
        context = []
        for name in names:
            await call(tools, name, context, paid.append if name == "b" else lambda it: it.append(1))

    (wait,) = waits_of(rt, "r", agent)
    rt.get("r").answer(wait.id, True)
    names.remove("a")
    with pytest.raises(ow.Invalid, match="b must first see what the call a c changed"):
        rt.run("r", agent)
    assert not paid


def test_tool_does_not_wait_for_the_changes_of_an_item_that_has_not_begun_again(rt):
    tools = Tools({"a": ow.step, "b": ow.effect(approval=True)})

    async def item(card):
        context = {}
        await call(tools, "a", context, lambda it: it.update(card=card))
        return await call(tools, "b", context, lambda it: it["card"])

    @ow.agent
    async def agent():
        return await ow.aio.map(item, ["A", "B"], limit=1)

    for wait in waits_of(rt, "r", agent):
        rt.get("r").answer(wait.id, True)
    assert rt.run("r", agent) == ["A", "B"]
