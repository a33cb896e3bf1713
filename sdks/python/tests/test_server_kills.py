"""A server that is killed loses no write that it acknowledged, and repeats none that is sent again."""

import http.client
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stage import PATIENCE, eventually

WRITERS, KILLS = 64, 5
LOST = (OSError, http.client.HTTPException)


def everything(caller, path, parameter, link):
    """The items of all pages."""
    page = caller.get(f"{path}?limit=100")
    yield from page["items"]
    while page[link] is not None:
        page = caller.get(f"{path}?limit=100&{parameter}={page[link]}")
        yield from page["items"]


class Writer:
    """Declares records and adds notes to them, and keeps its own list of what was acknowledged."""

    def __init__(self, caller, name):
        self.caller, self.name = caller, name
        self.acknowledged, self.count, self.cut_off = {}, 0, 0

    def write(self, path, body, key):
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                reply = self.caller.send("POST", path, body, Idempotency_Key=key)
                break
            except LOST as error:
                assert time.monotonic() < deadline, error
                self.cut_off += not isinstance(error, ConnectionRefusedError)
                time.sleep(0.05)
        assert reply.status in (200, 201), reply.text
        self.count += 1
        return reply["id"]

    def work(self, stop):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            text = f"{self.name}/{number}"
            if number % 4 == 0:
                id = self.write("/v1/records", {"intent": text}, text)
                self.acknowledged[id] = []
            else:
                self.write(f"/v1/records/{id}/progress", {"note": text}, text)
            self.acknowledged[id].append(text)


def test_every_acknowledged_write_is_there_exactly_once_after_many_kills(server):
    callers = [server.caller(f"agent-{n}") for n in range(8)]
    writers, stop = [Writer(callers[n % 8], f"writer-{n}") for n in range(WRITERS)], threading.Event()

    def all_have_written():
        before = [writer.count for writer in writers]
        eventually(lambda: all(w.count > n or f.done() for w, n, f in zip(writers, before, futures, strict=True)))

    with ThreadPoolExecutor(WRITERS) as pool:
        futures = [pool.submit(writer.work, stop) for writer in writers]
        try:
            for _ in range(KILLS):
                all_have_written()
                server.kill()
                server.start()
            all_have_written()
        finally:
            stop.set()
    for future in futures:
        future.result()

    stored = {}
    for record in everything(server.operator, "/v1/records", "cursor", "next_cursor"):
        stored[record["id"]] = [record["intent"], *(note["note"] for note in record["progress"])]
    assert stored == {id: texts for writer in writers for id, texts in writer.acknowledged.items()}
    assert sum(writer.cut_off for writer in writers) >= KILLS, "the kills met no request in flight"
    server.stage.cli("verify")


@pytest.mark.parametrize(
    ("side", "replayed", "action"),
    [("after", "true", "declare"), ("after", "true", "completion"), ("before", None, "progress")],
)
def test_a_reply_that_a_crash_lost_is_replayed_if_its_write_was_made(server, side, replayed, action):
    ada = server.caller("ada")
    record = "/v1/records/" + ada.post("/v1/records", {"intent": "Pay"})["id"]
    path, body, status, kinds = {
        "declare": ("/v1/records", {"intent": "Pay again"}, 201, ["created"]),
        "progress": (f"{record}/progress", {"note": "Half"}, 200, ["created", "progressed"]),
        "completion": (f"{record}/completion", {}, 200, ["created", "submitted", "judged"]),
    }[action]
    server.kill()
    # The server's first commit is its own start.
    server.start(ONCEWARD_CRASH=f"{side}:2")
    with pytest.raises(LOST):
        ada.send("POST", path, body, Idempotency_Key="k")
    assert server.process.wait(PATIENCE) == -signal.SIGKILL
    server.start()

    first, again = (ada.send("POST", path, body, Idempotency_Key="k") for _ in range(2))
    assert (first.status, first.headers["x-idempotency-replayed"]) == (status, replayed)
    assert (again.text, again.headers["x-idempotency-replayed"]) == (first.text, "true")
    entries = ada.get(f"/v1/records/{first['id']}/entries")["items"]
    assert [entry["kind"] for entry in entries] == [f"record.{kind}" for kind in kinds]
    assert len(ada.get("/v1/records")["items"]) == 1 + (action == "declare")
    server.stage.cli("verify")
