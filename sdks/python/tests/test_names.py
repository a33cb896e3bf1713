"""A name is not an identity: namesakes, methods, and definitions that are made again."""

import importlib
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import partial

import pytest

import onceward as ow
from stage import Fuse, beside_a_worker, interrupted, only_wait, result, waits_of

version = ow.agent(name="agent")

HANDLER = """
    import onceward as ow

    @ow.agent
    def handle(order, waits=False, then=None):
        if then:
            ow.handoff(__import__(then).handle, order, waits)
        if waits:
            ow.ask("go on", answer=bool)
        return f"{__name__} {order}"
"""


@pytest.fixture
def modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("invoices", "parcels"):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(HANDLER))
    importlib.invalidate_caches()
    yield importlib.import_module("invoices"), importlib.import_module("parcels")
    del sys.modules["invoices"], sys.modules["parcels"]


def resumed(rt, *run):
    for wait in waits_of(rt, *run):
        if wait.kind == "question":
            rt.get(run[0]).answer(wait.id, True)
    return rt.run(*run)


class TestNamesakeAgents:
    def test_children_run_their_own_code_before_and_after_a_wait(self, rt, modules):
        parent = version(lambda: [it.result() for it in [ow.spawn(each.handle, 1, True) for each in modules]])
        assert resumed(rt, "r", parent) == ["invoices 1", "parcels 1"]

    def test_a_run_that_is_handed_to_a_namesake_resumes_there(self, rt, modules):
        assert resumed(rt, "r", modules[0].handle, 1, True, "parcels") == "parcels 1"

    def test_one_worker_drives_both(self, rt, modules):
        runs = [rt.start(it.__name__, it.handle, 1) for it in modules]
        results = beside_a_worker(rt, lambda: list(map(result, runs)), *(it.handle for it in modules))
        assert results == ["invoices 1", "parcels 1"]

    def test_the_other_one_never_drives_a_run_unless_it_is_given_the_name(self, rt, modules):
        invoices, parcels = modules
        run = rt.start("r", invoices.handle, 1)
        with pytest.raises(ow.Conflict, match="invoices:handle"):
            rt.run("r", parcels.handle, 1)
        assert (
            "name='handle'" in beside_a_worker(rt, lambda: only_wait(run, "diverged"), parcels.handle).detail["reason"]
        )
        assert rt.run("r", ow.agent(name="handle")(lambda order: "moved"), 1) == "moved"

    def test_a_module_may_be_reloaded_under_a_run(self, rt, modules):
        invoices, before = modules[0], modules[0].handle
        parent = version(lambda: ow.spawn(invoices.handle, 1, True).result())
        question = next(it for it in waits_of(rt, "r", parent) if it.kind == "question")
        assert importlib.reload(invoices).handle is not before
        rt.get("r").answer(question.id, True)
        assert rt.run("r", parent) == "invoices 1"


def agent_for(tenant):
    @ow.agent
    def serve(order):
        ow.ask("go on", answer=bool)
        return f"{tenant} {order}"

    return serve


def test_a_factorys_agent_runs_its_own_children_while_another_is_alive(rt):
    first, second = agent_for("acme"), agent_for("zenith")
    assert resumed(rt, "a", version(lambda: ow.spawn(first, 1).result())) == "acme 1"
    assert resumed(rt, "z", version(lambda: ow.spawn(second, 1).result())) == "zenith 1"


def test_one_run_may_spawn_a_factorys_agents_only_if_they_are_alike(rt):
    def parent(*tenants):
        return [it.result() for it in [ow.spawn(agent_for(tenant), 1) for tenant in tenants]]

    assert resumed(rt, "r", version(parent), "acme", "acme") == ["acme 1", "acme 1"]
    with pytest.raises(ow.Invalid, match="name= of its own"):
        rt.run("s", version(parent), "acme", "zenith")


def test_a_hand_off_is_not_resumed_by_guessing_among_a_factorys_agents(rt):
    first, _second = agent_for("acme"), agent_for("zenith")
    front = version(lambda: ow.handoff(first, 1))
    with pytest.raises(ow.Invalid, match="cannot be told from another"):
        resumed(rt, "r", front)
    assert beside_a_worker(rt, lambda: result(rt.get("r")), first) == "acme 1"


class Crm:
    @staticmethod
    @ow.step
    def get(id):
        return "crm"

    @staticmethod
    @ow.step(name="look up")
    def find(id):
        return "crm"


class Billing:
    @ow.step
    @staticmethod
    def get(id):
        return "billing"

    @staticmethod
    @ow.step(name="look up")
    def search(id):
        return "billing"


class Source:
    label = ""

    @ow.step(ignore="self")
    def read(self, id):
        return self.label

    @classmethod
    @ow.step
    def describe(cls, id):
        return cls.label

    def plain(self, id):
        return self.label


class CrmSource(Source):
    label = "crm"


class BillingSource(Source):
    label = "billing"


def fetch(source, id):
    return source


PAIRS = {
    "static methods": (Crm.get, Billing().get),
    "one name by hand": (Crm.find, Billing.search),
    "subclasses": (CrmSource().read, BillingSource().read),
    "class methods": (CrmSource.describe, BillingSource.describe),
    "bound methods": (ow.step(CrmSource().plain), ow.step(BillingSource().plain)),
    "partials": (ow.step(partial(fetch, "crm")), ow.step(partial(fetch, "billing"))),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_namesake_steps_keep_their_results_when_a_deploy_reorders_them(rt, pair):
    (crm, billing), fuse = PAIRS[pair], Fuse()
    interrupted(rt, "r", version(lambda: [crm(7), billing(7), fuse()]))
    assert rt.run("r", version(lambda: [billing(7), crm(7)])) == ["billing", "crm"]


@pytest.mark.parametrize("pair", [it for it in PAIRS if it != "partials"])
def test_a_step_is_not_given_the_result_of_a_namesake_that_it_replaces(rt, pair):
    (crm, billing), fuse = PAIRS[pair], Fuse()
    interrupted(rt, "r", version(lambda: [crm(7), fuse()]))
    assert rt.run("r", version(lambda: billing(7))) == "billing"


def test_maps_and_loops_over_namesakes_keep_their_results_when_a_deploy_reorders_them(rt):
    def turn(n):
        return ow.Done("crm")

    class Other:
        @staticmethod
        def turn(n):
            return ow.Done("billing")

    calls = [partial(ow.map, it.get, [7]) for it in (Crm, Billing)] + [
        partial(ow.loop, it, 0) for it in (turn, Other.turn)
    ]
    fuse = Fuse()
    interrupted(rt, "r", version(lambda: [it() for it in (*calls, fuse)]))
    assert rt.run("r", version(lambda: [it() for it in calls[::-1]])) == ["billing", "crm", ["billing"], ["crm"]]


def test_a_function_may_be_renamed_or_moved_under_a_run(stage):
    program = """
        {definition}
            world.note("paid", cents)

        @ow.agent
        def agent():
            {call}(5)
            ow.receive("go")

        world.tell(ow.Runtime().run, "r", agent)
    """
    for definition, call in [
        ("@ow.effect\n        def pay(cents):", "pay"),
        ("@ow.effect(name='pay')\n        def send_money(cents):", "send_money"),
        ("class Bank:\n          @staticmethod\n          @ow.effect\n          def pay(cents):", "Bank.pay"),
    ]:
        assert stage.run(program.format(definition=definition, call=call)) == {"waits": ["signal"]}
    assert len(stage.notes("paid")) == 1


class Desk:
    greeting = "hello"

    def __init__(self, clerk="ada"):
        self.clerk = clerk

    @ow.agent(ignore="self")
    def serve(self, name="stranger", waits=False):
        if waits:
            ow.ask("go on", answer=bool)
        return f"{self.greeting} {name}, from {self.clerk}"

    @ow.agent(ignore="self")
    def delegate(self, name):
        ow.handoff(self.serve, ow.spawn(self.serve, name, True).result(), True)

    @ow.agent
    @classmethod
    def greet(cls, name):
        return f"{cls.greeting} {name}"

    @classmethod
    @ow.agent
    def welcome(cls, name):
        return f"{cls.greeting} {name}"

    @ow.agent
    @staticmethod
    def wave(name):
        return f"o/ {name}"


class FrenchDesk(Desk):
    greeting = "salut"


@dataclass
class Counter:
    start: int

    @ow.agent
    def count(self, more):
        return self.start + more


METHODS = [
    (Desk("bo").serve, "hello x, from bo"),
    (FrenchDesk().serve, "salut x, from ada"),
    (Desk.greet, "hello x"),
    (FrenchDesk().greet, "salut x"),
    (FrenchDesk.welcome, "salut x"),
    (Desk().wave, "o/ x"),
]


class TestAgentsAsMethods:
    def test_they_run_and_are_called_as_methods(self, rt):
        assert [rt.run(f"r{at}", it, "x") for at, (it, _) in enumerate(METHODS)] == [said for _, said in METHODS]
        assert rt.run("r", version(lambda: [it("x") for it, _ in METHODS])) == [said for _, said in METHODS]
        assert rt.run("unbound", Desk.serve, Desk("cy"), "x") == "hello x, from cy"

    def test_they_are_spawned_and_replayed(self, rt):
        @ow.agent
        def parent():
            children = [ow.spawn(desk.serve, "x", True) for desk in (Desk("bo"), FrenchDesk())]
            children += [ow.spawn(it, "x") for it, _ in METHODS[2:]]
            return [it.result() for it in children]

        assert resumed(rt, "r", parent) == [said for _, said in METHODS]

    def test_a_worker_drives_them_with_their_options(self, rt):
        agents = [it.options(queue="desks") for it, _ in METHODS[:4]]
        runs = [rt.start(f"r{at}", it, "x") for at, it in enumerate(agents)]
        assert beside_a_worker(rt, lambda: list(map(result, runs)), *agents) == [said for _, said in METHODS[:4]]

    def test_a_worker_may_be_given_self_as_a_dependency(self, rt):
        runs = [rt.start("r", FrenchDesk().serve, "x"), rt.start("s", Desk.serve, name="x")]
        said = beside_a_worker(rt, lambda: list(map(result, runs)), Desk.serve, dependencies={"self": FrenchDesk("bo")})
        assert said == ["salut x, from bo"] * 2

    def test_self_reaches_a_child_and_the_target_of_a_hand_off(self, rt):
        with pytest.raises(ow.Waiting):
            resumed(rt, "r", Desk("bo").delegate, "x")
        assert resumed(rt, "r", Desk("bo").delegate, "x") == "hello hello x, from bo, from bo"

    def test_a_self_that_is_data_is_recorded(self, rt):
        runs = [rt.start("r", Counter(10).count, 1), rt.start("s", Counter(20).count, 1)]
        assert beside_a_worker(rt, lambda: list(map(result, runs)), Counter(0).count) == [11, 21]

    def test_two_objects_of_one_class_are_refused_if_self_is_ignored(self, rt):
        with pytest.raises(ow.Invalid, match="name= of its own"):
            rt.run("r", version(lambda: [ow.spawn(Desk(clerk).serve) for clerk in ("ada", "bo")]))
        with pytest.raises(ow.Invalid, match="two agents are called serve"):
            rt.aio.worker(Desk("ada").serve, Desk("bo").serve)


class Bank:
    def __init__(self, log):
        self.log, self.limit = log, 100

    def _find(self, key, order, cents):
        self.log(f"looked up {order}")
        return ow.Happened("found")

    def _refund(self, result, order, cents):
        self.log(f"{type(self).__name__} refunded {cents}, {result}")

    @ow.effect(
        ignore="self",
        once=lambda order, cents: f"charge:{order}",
        approval=lambda self, order, cents: cents > self.limit,
        cost=lambda self, order, cents: cents / 100,
        lookup=_find,
        undo=_refund,
        timeout=0.01,
        backoff=0.01,
    )
    def charge(self, order, cents=500):
        self.log(f"charged {cents}")
        raise TimeoutError


class OtherBank(Bank):
    pass


def test_an_effects_rules_work_on_a_method(rt):
    log = []
    bank, agent = OtherBank(log.append), ow.agent(name="agent", ignore="bank")(lambda bank: bank.charge("1042"))
    assert resumed(rt, "r", agent.options(budget=ow.Budget(usd=20)), bank) == "found"
    assert resumed(rt, "again", agent, bank) == "found"
    rt.get("r").revert("back", to=0)
    assert "needs the self" in waits_of(rt, "back", agent, None)[0].detail["reason"]
    waits_of(rt, "back", agent, bank)
    assert log == ["charged 500", "looked up 1042", "OtherBank refunded 500, found"]


def test_namesake_effects_are_undone_by_their_own_undos(rt):
    undone = []

    class Mail:
        @staticmethod
        @ow.effect(undo=lambda _, to: undone.append("mail"))
        def notify(to): ...

    class Text:
        @staticmethod
        @ow.effect(undo=lambda _, to: undone.append("text"))
        def notify(to): ...

    agent = version(lambda: [ow.ask("go on", answer=bool), Mail.notify("a"), Text.notify("a")])
    resumed(rt, "r", agent)
    rt.get("r").revert("back", to=0)
    waits_of(rt, "back", agent)
    assert undone == ["text", "mail"]


def test_only_our_own_steps_are_free(rt):
    made = []
    sly = ow.step(name="onceward.now")(lambda n: made.append(n))
    agent = version(lambda: [ow.now(), ow.uuid(), ow.random(), ow.run_id(), ow.emit(1), sly(1), sly(2)])
    assert [wait.kind for wait in waits_of(rt, "r", agent.options(budget=ow.Budget(calls=1)))] == ["budget"]
    assert made == [1]


def test_a_script_that_is_also_imported_has_one_of_each_function(tmp_path):
    source = """
        import onceward as ow

        @ow.effect(once=lambda order: order)
        def pay(order):
            print("paying")
            return "paid"

        @ow.agent
        def support():
            return pay("1042")

        if __name__ == "__main__":
            import app

            rt = ow.Runtime("ledger.db")
            print(rt.run("a", support), rt.run("b", app.support), rt.run("a", app.support))
    """
    (tmp_path / "app.py").write_text(textwrap.dedent(source))
    ran = subprocess.run([sys.executable, "app.py"], cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout == "paying\npaid paid paid\n", ran.stderr
