"""A process's memory is bounded by its settings, and not by how much work has passed through it."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import onceward as ow
from serving import Server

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
