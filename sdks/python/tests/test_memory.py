"""A process's memory is bounded by its settings, and not by how much work has passed through it."""

import dataclasses
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import onceward as ow
from serving import Server
from stage import kinds, waits_of

MB = 1 << 20

# By default glibc keeps some of the large blocks that are freed, and how many depends on which threads had them. With
# this setting it gives them all back, so the peak is what the server really held. `scripts/bench` measures the default.
EXACT = {"MALLOC_MMAP_THRESHOLD_": "131072"}


def peak(process):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


@ow.step
def read(size):
    return "x" * size


@ow.step
def zeros(count):
    return [0] * count


@ow.agent
def child():
    return 1


@ow.agent
def parent(size):
    return len(read(size)) + ow.spawn(child.options(queue="elsewhere")).result()


@ow.agent
def counter(count):
    return len(zeros(count)) + ow.ask("more", answer=int)


@ow.agent
def reader(size):
    return len(read(size))


def test_parked_parents_take_no_more_than_the_cache_and_lose_nothing_by_leaving_it(stage):
    server = Server(stage, ONCEWARD_CACHE_BYTES=str(8 * MB), **EXACT)
    with server.operator.runtime() as rt:

        def park(ids):
            for id in ids:
                with pytest.raises(ow.Waiting):
                    rt.run(f"r{id}", parent, MB)

        park(range(8))
        before = peak(server.process)
        park(range(8, 48))
        assert peak(server.process) - before < 20 * MB
        rt.run(rt.get("r0").tree()[1].id, child)
        assert rt.run("r0", parent, MB) == MB + 1


def test_a_server_records_and_replays_an_array_in_six_times_its_size(stage):
    server = Server(stage, **EXACT)
    with server.operator.runtime() as rt:
        rt.run("warm", reader, 1)
        before = peak(server.process)
        with pytest.raises(ow.Waiting) as waiting:
            rt.run("r", counter, 4 * MB)
        rt.get("r").answer(waiting.value.waits[0].id, 1)
        assert rt.run("r", counter, 4 * MB) == 4 * MB + 1
        assert peak(server.process) - before < 6 * 8 * MB


def test_large_requests_that_come_together_take_turns_and_all_succeed(stage):
    server = Server(stage, "--body-bytes", str(MB), ONCEWARD_CACHE_BYTES="1", **EXACT)
    body = '{"run": "absent", "name": "n", "value": "%s"}' % ("x" * 4 * MB)
    server.operator.send("POST", "/v1/operations/signal", body)
    before = peak(server.process)
    with ThreadPoolExecutor(24) as threads:
        replies = threads.map(lambda _: server.operator.send("POST", "/v1/operations/signal", body), range(24))
        assert {reply["code"] for reply in replies} == {"not_found"}
    assert peak(server.process) - before < 48 * MB


def test_a_client_is_told_of_a_limit_that_it_did_not_know_and_does_not_try_again(server):
    with server.operator.runtime() as rt:
        server.kill()
        server.start(ONCEWARD_MAX_PAYLOAD_BYTES="1000")
        with pytest.raises(ow.Invalid, match=r"over the limit of \d+ bytes \(.*ONCEWARD_MAX_PAYLOAD_BYTES"):
            rt.start("r", reader, "x" * 16 * MB)


def test_a_page_of_notes_stops_at_16_mib(server):
    note = {"run": "r", "agent": "a", "note": "x" * 9 * MB, "attachments": []}
    written = [server.operator.post("/v1/operations/add_note", note) for _ in range(3)]
    first = server.operator.post("/v1/operations/read_notes", {"run": "r", "from": 0})
    rest = server.operator.post("/v1/operations/read_notes", {"run": "r", "from": first["next"]})
    assert [[seq for seq, _ in page["notes"]] for page in (first, rest)] == [written[:2], written[2:]]
    assert (first["is_last"], rest["is_last"]) == (False, True)


# A list of so many zeros is half a megabyte as text, and 20 MB as a tree.
ZEROS = MB // 4
ROOM = 16 * MB


@ow.effect(approval=True)
def store(to, rows):
    return len(rows)


@ow.effect
def upload(to, rows):
    raise ConnectionError("no reply")


WAITS = {
    "approval": lambda rows: store(("db://me:hunter2@host",), rows),
    "doubt": lambda rows: upload(("db://me:hunter2@host",), rows),
    "question": lambda rows: ow.ask("right", {"to": ("db://me:hunter2@host",), "rows": rows}, answer=bool),
}


@ow.agent
def waiter(kind, count):
    return WAITS[kind]([0] * count)


def signed_in(server):
    """Returns a way to the console's pages."""
    form = "application/x-www-form-urlencoded"
    reply = server.stranger.send("POST", "/ui/sign-in", f"key={server.operator.key}", Content_Type=form)

    def page(path):
        page = server.stranger.send("GET", path, Cookie=reply.headers["Set-Cookie"].split(";")[0])
        assert page.status == 200, page.text
        return page.text

    return page


@pytest.mark.parametrize("kind", WAITS)
def test_a_wait_passes_on_all_of_a_large_value_and_the_server_does_not_parse_it(stage, kind):
    server = Server(stage, **EXACT)
    page = signed_in(server)
    with server.operator.runtime() as rt:
        waits_of(rt, "warm", waiter, kind, 1)
        assert "too large" not in page("/ui")
        before = peak(server.process)
        (wait,) = waits_of(rt, "r", waiter, kind, ZEROS)
        shown = wait.detail["question" if kind == "question" else "args"]
        assert shown == {"to": ["db://me:***@host"], "rows": [0] * ZEROS}
        card = page("/ui/run?id=r")
        assert peak(server.process) - before < ROOM
        assert "too large to show in full" in card and "db://me:***@host" in card and "Exact arguments" not in card
        if kind == "approval":
            rt.get("r").answer(wait.id, True)
            assert rt.run("r", waiter, kind, ZEROS) == ZEROS


@pytest.mark.parametrize("kind", WAITS)
def test_a_wait_passes_on_a_value_that_is_nested_as_deeply_as_is_allowed(server, kind):
    deep = json.loads("[" * 126 + "]" * 126)
    with server.operator.runtime() as rt:
        (wait,) = waits_of(rt, "r", ow.agent(name="deep")(lambda: WAITS[kind](deep)))
        assert wait.detail["question" if kind == "question" else "args"]["rows"] == deep
        assert [it.detail for it in rt.get("r").waits] == [wait.detail]
        rt.get("r").cancel()


def test_an_answer_that_is_wrong_throughout_is_refused_at_its_first_fault(stage):
    row = dataclasses.make_dataclass("Row", [(name, int) for name in "abcdefgh"])
    server = Server(stage, **EXACT)
    with server.operator.runtime() as rt:
        (wait,) = waits_of(rt, "r", ow.agent(name="a")(lambda: ow.ask("rows", answer=list[row])))
        before = peak(server.process)
        with pytest.raises(ow.Invalid, match="invalid at /0/a"):
            rt.get("r").answer(wait.id, [{}] * 30_000)
        assert peak(server.process) - before < 2 * ROOM


def test_a_divergence_a_diff_and_the_console_do_not_parse_a_large_value(stage):
    def agent(last):
        measure = ow.step(name="measure")(lambda rows: rows)
        return ow.agent(name="a")(lambda: len(measure([0] * ZEROS + [last])) + ow.ask("more", answer=int))

    server = Server(stage, **EXACT)
    page = signed_in(server)
    with server.operator.runtime() as rt:
        waits_of(rt, "warm", counter, 1)
        page("/ui/run?id=warm")
        before = peak(server.process)
        waits_of(rt, "r", agent(1))
        waits_of(rt, "other", agent(2))
        (diverged,) = [wait for wait in waits_of(rt, "r", agent(2)) if wait.kind == "diverged"]
        assert diverged.detail["attempted"]["args"] == {"rows": [0] * ZEROS + [2]}
        differences = server.operator.post("/v1/operations/diff", {"run": "r", "other": "other"})
        pages = [page("/ui/run?id=r"), page("/ui/run?id=r&view=state&at=2")]
        assert peak(server.process) - before < 2 * ROOM
        assert "too large" in next(it["note"] for it in differences if it["path"] == "/calls/measure/0/args")
        assert all("too large to show here" in it for it in pages)


def test_a_value_with_too_many_parts_to_check_is_refused_until_the_limit_is_raised(stage):
    @ow.agent
    def agent():
        return len(zeros(2000)) + len(ow.ask("rows", answer=list[int]))

    server, rows = Server(stage, ONCEWARD_MAX_PARTS="1000"), [0] * 1000
    with server.operator.runtime() as rt:
        (wait,) = waits_of(rt, "r", agent)
        run, entries, at = rt.get("r"), kinds(rt), kinds(rt).index("step.completed")
        for what, attempt in [
            ("the answer", lambda: run.answer(wait.id, rows)),
            ("the signal", lambda: run.signal("rows", rows)),
            ("the result", lambda: run.settle("doubt-2", ow.Happened(rows))),
            ("the request", lambda: run.edit([{"op": "replace", "path": "", "value": rows}], at=at)),
            ("the value that is to be changed", lambda: run.edit([{"op": "remove", "path": "/0"}], at=at)),
        ]:
            with pytest.raises(ow.Invalid, match=f"{what} has over 1000 parts.*ONCEWARD_MAX_PARTS"):
                attempt()
        assert kinds(rt) == entries
        server.kill()
        server.start(ONCEWARD_MAX_PARTS="1001")
        run.answer(wait.id, rows)
        assert rt.run("r", agent) == 3000
