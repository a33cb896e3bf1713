"""The server as a process, its keys, and runs that go through it."""

import asyncio
import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import cbor2
import pytest

import onceward as ow
from serving import Caller, Server
from stage import PATIENCE, eventually, waits_of
from test_crashes import CALLS, COMMITS, FINISHED


def headers(stage, journal):
    """What the envelopes of a journal sign."""
    rows = stage.sql(
        "SELECT envelope FROM entries JOIN journals j ON j.id = journal WHERE name = ? ORDER BY seq", journal
    )
    return [cbor2.loads(cbor2.loads(bytes.fromhex(envelope)).value[2]) for (envelope,) in rows]


class TestRuns:
    # The server's first commit is its own start, where a local run's is the ledger's.
    @pytest.mark.parametrize("side", ["before", "after"])
    @pytest.mark.parametrize("commit", [3, 5, 7, 8, 11, 12, 13, COMMITS])
    def test_an_agent_rides_out_a_server_that_is_killed_at_a_commit(self, server, side, commit):
        stage, agent = server.stage, server.caller("bo")
        server.kill()
        server.start(ONCEWARD_CRASH=f"{side}:{commit}")
        shop = stage.start("shop.py", **agent.env)
        assert server.process.wait(PATIENCE) == -signal.SIGKILL
        server.start()
        assert stage.finish(shop) == FINISHED
        assert stage.notes("executed") == CALLS

    def test_a_failure_whose_reply_is_lost_counts_once(self, server):
        attempts = []

        @ow.step(retries=1, backoff=0)
        def flaky():
            attempts.append(1)
            return 1 / (len(attempts) - 1)

        server.kill()
        server.start(ONCEWARD_CRASH="after:3")
        with server.operator.runtime() as rt, ThreadPoolExecutor() as pool:
            result = pool.submit(rt.run, "r", ow.agent(name="a")(lambda: flaky()))
            server.process.wait(PATIENCE)
            server.start()
            assert result.result(PATIENCE) == 1

    def test_entries_name_the_key_and_its_owner_and_business_keys_hold_for_one_owner(self, server):
        paid = []

        @ow.effect(once=lambda: "invoice")
        def pay():
            paid.append(1)

        payer = ow.agent(name="payer")(lambda: pay())
        for name, owner in [("a", "north"), ("b", "north"), ("c", "south")]:
            with server.caller(name, owner=owner).runtime() as rt:
                rt.run(name, payer)
        with server.caller("d", owner="south").runtime() as rt, server.caller("w", "worker").runtime() as worker:
            rt.start("d", payer)
            worker.run("d", payer)
            signers = [(entry.actor, entry.principal) for entry in rt.get("d").entries()]
        assert len(paid) == 2 and signers[:2] == [("d", "south"), ("w", "operations")]

    def test_an_agent_cannot_approve_itself_and_an_approver_names_the_person(self, server):
        @ow.effect(approval=True)
        def pay():
            return "paid"

        payer = ow.agent(name="payer")(lambda: pay())
        with server.caller("bo").runtime() as rt, server.caller("desk", "approver").runtime() as desk:
            (wait,) = waits_of(rt, "r", payer)
            with pytest.raises(ow.Forbidden, match="needs the role approver or operator"):
                rt.get("r").answer(wait.id, True)
            desk.get("r").answer(wait.id, True, by="the treasurer")
            assert rt.run("r", payer) == "paid"
            (answer,) = (entry for entry in rt.get("r").entries() if entry.kind == "question.answered")
        assert (answer.actor, answer.data["by"]) == ("desk", "the treasurer")

    def test_the_servers_limits_hold_and_a_batch_is_split_to_fit_them(self, stage):
        server = Server(stage, ONCEWARD_MAX_PAYLOAD_BYTES="200000")

        @ow.step
        async def big(n, size):
            return str(n) * size

        @ow.agent
        async def agent(size):
            return sum(map(len, await asyncio.gather(*(big(n % 10, size) for n in range(20)))))

        with server.operator.runtime() as rt:
            assert rt.run("fits", agent, 190_000) == 20 * 190_000
            with pytest.raises(ow.Invalid, match="over the limit of 200000"):
                rt.run("too large", agent, 200_001)
        for input in (json.dumps("x" * 200_001), "[" * 129 + "]" * 129, "1e999"):
            body = f'{{"run": "r", "agent": "a", "input": {input}}}'
            assert server.operator.send("POST", "/v1/operations/start", body).status == 422

    def test_the_deepest_value_comes_back_in_a_question(self, server):
        value = ()
        for _ in range(125):
            value = (value,)
        with server.operator.runtime() as rt:
            (wait,) = waits_of(rt, "../r?%", ow.agent(name="a")(lambda: ow.ask("q", value, answer=bool)))
            assert len(rt.get("../r?%").entries()) == 4 and wait.name == "q"

    def test_a_run_stops_when_the_server_stays_away_and_goes_on_when_it_is_back(self, server, monkeypatch):
        monkeypatch.setenv("ONCEWARD_PATIENCE_SECONDS", "1")
        stops = [server.kill]

        @ow.step
        def think():
            while stops:
                stops.pop()()

        thinker = ow.agent(name="a")(lambda: think())
        with server.operator.runtime(lease=1) as rt:
            with pytest.raises(ow.StoreError, match="cannot be reached: Connection refused"):
                rt.run("r", thinker)
            server.start()
            assert rt.run("r", thinker) is None

    @pytest.mark.parametrize(("define", "wait"), [("def", ""), ("async def", "await ")])
    @pytest.mark.parametrize("trouble", [signal.SIGKILL, signal.SIGSTOP])
    def test_ctrl_c_ends_a_program_whose_server_is_away(self, server, define, wait, trouble):
        source = f"""
            import os
            @ow.effect
            {define} pay():
                os.kill({server.process.pid}, {trouble:d})
                print("paid", flush=True)
            @ow.agent
            {define} payer():
                {wait}pay()
            ow.Runtime().run("r", payer)
        """
        program = server.stage.start(source, **server.operator.env)
        assert program.stdout.readline() == "paid\n"
        program.send_signal(signal.SIGINT)
        assert program.wait(PATIENCE) == -signal.SIGINT

    def test_a_frozen_server_is_waited_for_no_longer_than_a_dead_one(self, server, monkeypatch):
        monkeypatch.setenv("ONCEWARD_PATIENCE_SECONDS", "1")
        with server.operator.runtime() as rt, ThreadPoolExecutor() as pool:
            server.process.send_signal(signal.SIGSTOP)
            assert "cannot be reached" in str(pool.submit(rt.list).exception(PATIENCE))


class TestKeys:
    def test_an_agent_is_not_given_the_name_of_the_person_who_makes_its_key(self, stage):
        assert "your own name" in stage.cli("keys", "create", "ada", ONCEWARD_ACTOR="ada", code=1)
        stage.cli("keys", "create", "ada", "--role", "operator", ONCEWARD_ACTOR="ada")

    def test_a_replaced_key_keeps_its_work_and_a_revoked_one_ends_at_once(self, server):
        stage, old = server.stage, server.caller("bo")
        id = old.post("/v1/records", {"intent": "Pay"})["id"]
        new = Caller(server, stage.cli("keys", "replace", "bo", **server.operator.env).split()[-1])
        assert old.send("GET", "/v1/records").status == 401
        assert new.get("/v1/records")["items"][0]["id"] == id
        assert "already a key bo" in stage.cli("keys", "create", "bo", "--role", "operator", code=1)
        stage.cli("keys", "revoke", "bo")
        with pytest.raises(ow.Forbidden, match="revoked"):
            new.runtime()
        assert [key["revoked"] for key in json.loads(stage.cli("keys", "--json"))["keys"]] == [True, False]

    def test_a_key_is_shown_once_and_stored_nowhere(self, server):
        first, again = (
            server.operator.send("POST", "/v1/operations/create_key", {"name": "bo"}, Idempotency_Key="k") for _ in "12"
        )
        assert again["key"] is None and Caller(server, first["key"]).get("/v1/records")["remaining"] == 0
        server.process.terminate()
        printed = "".join(server.process.communicate(timeout=PATIENCE)).encode()
        kept = printed + b"".join(
            file.read_bytes() for file in server.stage.folder.glob("ledger.db*") if file.is_file()
        )
        secret = first["key"].rpartition("_")[2]
        assert secret.encode() not in kept and bytes.fromhex(secret) not in kept

    def test_a_wrong_address_or_key_is_named_and_no_secret_is_shown(self, server):
        for url, key, error, why in [
            (server.url, None, ow.Forbidden, "ONCEWARD_API_KEY"),
            (server.url, "hunter2\nx", ow.Forbidden, "characters"),
            (server.url, "owk_operator_hunter2", ow.Forbidden, "unknown"),
            (server.url.replace("//", "//me:hunter2@"), "k", ow.Invalid, "no user, password or query"),
            (server.url + "/v1", "k", ow.Invalid, "/v1 answered 404"),
        ]:
            with pytest.raises(error, match=why) as raised:
                ow.Runtime(url, api_key=key)
            assert "hunter2" not in str(raised.value)


class TestProcess:
    def test_it_finishes_a_request_before_it_stops_and_signs_its_starts_and_stops(self, server):
        server.kill()
        server.start()
        address, body = urlsplit(server.url), b'{"intent": "Pay"}'
        head = f"POST /v1/records HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.operator.key}\r\n"

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex((address.hostname, address.port)) != 0

        with socket.create_connection((address.hostname, address.port), PATIENCE) as slow:
            slow.sendall(f"{head}Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n".encode())
            assert b"100 Continue" in slow.recv(100)
            server.process.terminate()
            eventually(is_closed)
            slow.sendall(body)
            assert b"201 Created" in slow.recv(100)
        assert server.process.wait(PATIENCE) == 0
        signed = [(header[6], header.get(10)) for header in headers(server.stage, "system")]
        assert signed == [
            ("server.started", None),
            ("process.lost", 0),
            ("server.started", None),
            ("server.stopped", 2),
        ]

    def test_it_serves_tls_to_a_client_that_trusts_its_certificate_only(self, stage):
        make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
        extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
        subprocess.run([*make.split(), *extensions], cwd=stage.folder, check=True, capture_output=True)
        assert "cannot be used for TLS" in stage.cli("serve", "--tls-cert", "key.pem", "--tls-key", "none", code=1)
        server = Server(stage, "--tls-cert", "cert.pem", "--tls-key", "key.pem")
        assert server.url.startswith("https://")
        assert "operator" in stage.cli("keys", SSL_CERT_FILE="cert.pem", **server.operator.env)
        assert "certificate" in stage.cli("keys", code=1, **server.operator.env)

    def test_a_body_over_the_limit_is_refused_before_it_is_sent(self, server):
        for path, size in [("/v1/records", 256 * 1024 + 1), ("/v1/operations/start", 1 << 40)]:
            reply = server.operator.send("POST", path, Content_Length=str(size))
            assert (reply.status, reply["code"]) == (413, "too_large")
        chunk = b" " * (256 * 1024 + 1)
        chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(chunk), chunk)
        assert server.operator.send("POST", "/v1/records", chunked, Transfer_Encoding="chunked").status == 413

    def test_one_key_is_held_to_its_rate_and_the_sdk_waits_its_turn(self, stage):
        server = Server(stage, "--rate", "2")
        bo, ada = server.caller("bo"), server.caller("ada")
        refused = eventually(lambda: (reply := bo.send("GET", "/v1/records")).status == 429 and reply)
        assert refused.headers["Retry-After"] == "1" and "2 requests a second" in refused["detail"]
        assert ada.get("/v1/records")["remaining"] == 0
        with bo.runtime() as rt:
            assert rt.records.declare("Pay").status == "ACTIVE"

    def test_an_address_in_use_is_named(self, server):
        assert "cannot be listened on" in server.stage.cli("serve", "--listen", urlsplit(server.url).netloc, code=1)
