"""Seals, proofs, bundles and keys, as an auditor meets them."""

import base64
import hashlib
import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import cbor2
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pycose.keys import OKPKey
from pycose.messages import CoseMessage
from scitt_cose import merkle

import onceward as ow
from stage import eventually, waits_of

RUN = "journal = (SELECT id FROM journals WHERE name = 'run/r')"


@ow.step
def think(number):
    return "thought " * 20 + str(number)


@ow.effect(once=lambda order: order)
def pay(order):
    return f"paid {order}"


@ow.agent
def shop(order, steps=3):
    return [think(number) for number in range(steps)], pay(order)


@ow.agent
def asker():
    return think(0), ow.ask("Go on?", answer=bool)


def report(stage, *args, **env):
    return json.loads(stage.cli(*args, "--json", **env))


def keep_seal(stage, name="kept"):
    (stage.folder / name).write_text(stage.cli("seal"), encoding="utf-8")
    return report(stage, "seal")


def signed_by(envelope, public_key):
    message = CoseMessage.decode(envelope)
    message.key = OKPKey(crv="Ed25519", x=bytes.fromhex(public_key))
    return message.verify_signature()


def frames(bundle):
    """Reads a bundle by `docs/format.md` alone. Also returns the signature at its end, and what that signs."""
    magic, at, found = bundle[:18], 18, []
    digest = hashlib.sha256(magic).digest()
    while size := int.from_bytes(bundle[at : at + 4], "big"):
        frame = bundle[at : at + 4 + size]
        found.extend(cbor2.loads(frame[4:]).items())
        digest, at = hashlib.sha256(digest + frame).digest(), at + len(frame)
    return found, (bundle[at + 4 :], magic + digest)


class TestOtherCheckers:
    def test_they_accept_a_bundles_envelopes_root_and_signatures(self, stage, anywhere):
        for number in range(5):
            anywhere.run(f"r{number}", shop, f"order {number}", 70 * number)
            seal = report(stage, "seal")
        stage.cli("export", "--out", "all")
        found, end = frames((stage.folder / "all").read_bytes())
        entries = [entry for kind, entry in found if kind == "entry"]
        assert all(signed_by(entry["envelope"], seal["public_key"]) for entry in entries)
        leaves = sorted((entry["leaf"], entry["envelope"].hex()) for entry in entries if "leaf" in entry)
        origin, size, root, _, signature = found[0][1]["seal"].splitlines()
        assert (origin, int(size)) == (f"onceward/{seal['ledger']}", len(leaves))
        assert base64.b64decode(root).hex() == merkle.merkle_root([envelope for _, envelope in leaves]) == seal["root"]
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(seal["public_key"]))
        key.verify(base64.b64decode(signature.split()[-1])[4:], f"{origin}\n{size}\n{root}\n".encode())
        key.verify(*end)

    def test_they_accept_every_proof_that_a_server_gives(self, server, rt):
        auditor, seals = server.caller("auditor", "auditor"), []
        for number in range(9):
            rt.run(f"r{number}", shop, f"order {number}", 300 if number == 4 else 1)
            seals.append(auditor.get("/v1/seal"))
        for at, then in enumerate(seals):
            for now in seals[at:]:
                proof = auditor.get(f"/v1/proofs/consistency?from={then['size']}&size={now['size']}")
                assert merkle.verify_consistency(then["root"], now["root"], then["size"], now["size"], proof["hashes"])
                proof = auditor.get(f"/v1/proofs/inclusion?journal=run/r{at}&seq=2&size={now['size']}")
                chain = [base64.b64decode(envelope) for envelope in proof["envelopes"]]
                signed = [cbor2.loads(CoseMessage.decode(envelope).payload) for envelope in chain]
                assert (signed[0][2], signed[0][3]) == (f"run/r{at}", 2) and len(chain) <= 256
                assert [header[4] for header in signed[1:]] == [hashlib.sha256(it).digest() for it in chain[:-1]]
                assert merkle.verify_inclusion(
                    chain[-1].hex(), proof["leaf"], now["size"], proof["hashes"], now["root"]
                )
        for query, status in [
            ("inclusion?journal=run/r8&seq=0&size=1", 404),
            ("inclusion?journal=run/r0&seq=18446744073709551615", 404),
            ("inclusion?journal=run/r0&seq=0&size=9999", 422),
            ("consistency?from=9999", 422),
        ]:
            assert auditor.send("GET", f"/v1/proofs/{query}").status == status


class TestSealing:
    UNSEALED = "SELECT count(*) FROM journals WHERE unsealed IS NOT NULL"

    def test_a_process_seals_its_writes_unasked(self, stage, rt):
        rt.run("r", shop, "order")
        eventually(lambda: stage.sql(self.UNSEALED) == [[0]])

    def test_a_short_program_seals_before_it_ends_and_a_server_seals_for_one_that_was_killed(self, stage, request):
        stage.run("rt = ow.Runtime(); print(rt.run('r', ow.agent(name='a')(lambda: 1)))")
        assert stage.sql(self.UNSEALED) == [[0]]
        request.getfixturevalue("server")
        assert stage.run("ow.Runtime().run('s', ow.agent(name='a')(lambda: world.die_the_first_time()))") is None
        eventually(lambda: stage.sql("SELECT 1 FROM leaves WHERE journal = 'run/s'"))

    def test_a_damaged_journal_is_never_sealed_and_holds_up_no_other(self, stage, rt):
        assert stage.run("ow.Runtime().run('r', ow.agent(name='a')(lambda: world.die_the_first_time()))") is None
        stage.sql(f"UPDATE entries SET envelope = x'00' WHERE {RUN}")
        stage.sql("UPDATE journals SET unsealed = 0 WHERE name = 'run/r'")
        rt.run("s", shop, "order")
        stage.cli("seal")
        assert stage.sql("SELECT name FROM journals WHERE unsealed IS NOT NULL") == [["run/r"]]

    def test_nothing_is_signed_on_top_of_an_altered_tree(self, stage, rt):
        rt.run("r", shop, "order")
        before = report(stage, "seal")["note"]
        stage.sql("UPDATE leaves SET hashes = zeroblob(length(hashes))")
        rt.run("s", shop, "another")
        assert "not the one that was sealed" in stage.cli("seal", code=1)
        assert stage.sql("SELECT note FROM seal") == [[before]]


class TestVerifying:
    def test_a_bundle_needs_no_store_and_says_what_it_could_not_prove(self, stage, anywhere):
        anywhere.run("r", shop, "order")
        seal = keep_seal(stage)
        (wait,) = waits_of(anywhere, "asker", asker)
        anywhere.get("asker").fork("fork", at=wait.seq, answer=True)
        anywhere.get("fork").fork("early", at=1)
        record = anywhere.records.declare("Pay").id
        anywhere.records.completion(record)
        stage.cli("export", "--out", "all")
        stage.cli("export", "early", record, "--seal", "kept", "--out", "some")
        pinned = ["--key", seal["public_key"], "--seal", "kept", "--store", "nowhere"]

        whole = report(stage, "verify", "all", *pinned)
        in_place = report(stage, "verify", *pinned[:4])
        assert "lists and queues" in in_place["proved"].pop() and whole == in_place and whole["whole"]
        some = report(stage, "verify", "some", *pinned)
        assert (some["whole"], some["journals"]) == (False, 5)
        assert "complete (3): run/early, run/fork, run/asker" in " ".join(some["unproved"])
        assert "no key was pinned" not in stage.cli("verify", "some", *pinned)
        assert "no key was pinned" in stage.cli("verify", "some")
        assert b"run/r" not in (stage.folder / "some").read_bytes()

    def test_another_ledgers_key_or_seal_is_refused(self, stage, rt):
        seal = keep_seal(stage)
        stage.cli("keys", "create", "k", "--store", "other.db")
        stage.cli("export", "--out", "other", "--store", "other.db")
        assert "has never had the key" in stage.cli("verify", "other", "--key", seal["public_key"], code=1)
        assert f"is of ledger {seal['ledger']}" in stage.cli("verify", "other", "--seal", "kept", code=1)
        assert "not one seal" in stage.cli("verify", "--seal", "other", code=1)
        assert "not a bundle" in stage.cli("verify", "kept", code=1)
        assert "not a bundle" in stage.cli("verify", "/dev/zero", code=1)
        assert "exists, and was left" in stage.cli("export", "--out", "kept", code=1)

    @pytest.mark.parametrize(
        ("statements", "complaint"),
        [
            (
                ["DELETE FROM journals WHERE name = 'run/r'"],
                "of run/r is not as it was written: it was sealed, and its",
            ),
            (
                [f"DELETE FROM entries WHERE {RUN} AND seq > 4", "UPDATE journals SET len = 5 WHERE name = 'run/r'"],
                "of run/r is not as it was written: it was sealed, and is now missing",
            ),
            (
                ["DELETE FROM journals WHERE name = 'run/r'", "DELETE FROM leaves WHERE journal = 'run/r'"],
                "not the one that was sealed",
            ),
            (
                [f"UPDATE entries SET payload = NULL WHERE {RUN} AND seq < 8", "UPDATE journals SET erased = 1"],
                "entry 0",
            ),
        ],
    )
    def test_what_is_removed_from_a_store_is_missed(self, stage, statements, complaint):
        with ow.Runtime(stage.store) as rt:
            stage.cli("seal")
            rt.run("r", shop, "order")
        for statement in statements:
            stage.sql(statement)
        assert complaint in stage.cli("verify", code=1)

    def test_a_ledger_of_many_pages_verifies_while_it_is_written(self, stage, anywhere):
        large = ow.agent(name="large")(
            lambda: [len(ow.step(name="s")(lambda: os.urandom(1 << 20))()) for _ in range(5)]
        )
        anywhere.run("large", large)
        checks = [stage.command("verify") for _ in range(3)]
        while any(check.poll() is None for check in checks):
            anywhere.run(os.urandom(4).hex(), shop, os.urandom(4).hex())
        assert [(check.returncode, check.stderr.read()) for check in checks] == [(0, "")] * 3

    def test_a_server_goes_on_from_no_cursor_but_its_own(self, server, rt):
        rt.run("large", ow.agent(name="large")(lambda: os.urandom(3 << 20)))
        cursor = server.operator.post("/v1/operations/export")["next_cursor"]
        for sent, status in [(cursor, 200), (cursor.replace('"whole":true', '"whole":false'), 422), ("é" * 40, 422)]:
            assert server.operator.send("POST", "/v1/operations/export", {"cursor": sent}).status == status

    def test_a_terminal_gets_a_progress_bar(self, stage, rt):
        stage.cli("export", "--out", "all")
        for source in (["all"], ["--store", stage.store]):
            ours, theirs = pty.openpty()
            command = [Path(sys.executable).with_name("onceward"), "verify", *source]
            env = os.environ | {"TERM": "xterm"}
            subprocess.run(command, cwd=stage.folder, env=env, stdout=subprocess.PIPE, stderr=theirs, check=True)
            os.close(theirs)
            assert b" left" in os.read(ours, 65536)
            os.close(ours)


class TestRotation:
    def test_both_keys_sign_it_and_a_running_process_changes_over(self, stage, anywhere):
        own = ["--store", stage.folder / "ledger.db"] if str(stage.store).startswith("http") else []
        (wait,) = waits_of(anywhere, "before", asker)
        old = keep_seal(stage)["public_key"]

        @ow.agent
        def across():
            think(0)
            return ow.step(name="rotate")(lambda: report(stage, "rotate", *own))(), pay("order")

        rotated, _ = anywhere.run("across", across)
        new = rotated["public_key"]
        anywhere.get("before").answer(wait.id, True)
        assert anywhere.run("before", asker)[1] and rotated["previous_key"] == old != new

        stage.cli("export", "before", "across", "--seal", "kept", "--out", "some")
        for key in (old, new):
            assert report(stage, "verify", "--key", key, "--seal", "kept")["earlier_keys"] == [old]
            stage.cli("verify", "some", "--key", key, "--seal", "kept")
        envelopes = [
            entry["envelope"] for kind, entry in frames((stage.folder / "some").read_bytes())[0] if kind == "entry"
        ]
        signers = {cbor2.loads(CoseMessage.decode(it).payload)[6]: signed_by(it, new) for it in envelopes}
        assert [signers[kind] for kind in ("ledger.rotated", "ledger.key_retired", "effect.begun")] == [
            False,
            True,
            True,
        ]

    def test_a_machine_needs_the_new_key_which_can_be_handed_out_first(self, stage, rt):
        for name, step in [("stale.key", ["seal"]), ("ready.key", ["rotate", "--prepare"])]:
            prepared = report(stage, *step)
            shutil.copy(stage.folder / "ledger.db.key", stage.folder / name)
        assert report(stage, "seal")["public_key"] != prepared["public_key"] == report(stage, "rotate")["public_key"]
        assert "has been rotated" in stage.cli("ls", code=1, ONCEWARD_KEY_FILE="stale.key")
        stage.cli("keys", "create", "k", ONCEWARD_KEY_FILE="ready.key")
        assert (stage.folder / "ledger.db.key").stat().st_mode & 0o777 == 0o600

    @pytest.mark.parametrize("point", ["before:1", "after:1", "before:2"])
    def test_one_that_is_killed_leaves_a_working_ledger_and_is_finished_by_the_next(self, stage, rt, point):
        rt.run("r", shop, "order")
        assert stage.finish(stage.command("rotate", ONCEWARD_CRASH=point)) is None
        rt.run("s", shop, "another")
        assert ("unfinished" in stage.cli("verify")) == (point != "before:1")
        stage.cli("rotate")
        verified = report(stage, "verify")
        assert len(verified["earlier_keys"]) == 1 and "unfinished" not in str(verified)

    @pytest.mark.parametrize("database", ["sqlite", "postgres"])
    def test_rotations_among_busy_writers_strand_no_entry(self, stage, database, request):
        if database == "postgres":
            stage.store = request.getfixturevalue("postgres").store()
        writer = """
            import itertools, sys
            def agent():
                world.note("began")
                return next(n for n in itertools.count() if ow.step(name="s")(lambda n: world.notes("stop"))(n))
            print(ow.Runtime().run(sys.argv[1], ow.agent(agent)))
        """
        writers = [stage.start(writer, name) for name in "abc"]
        eventually(lambda: len(stage.notes("began")) == 3)
        for _ in range(5):
            stage.cli("rotate")
        (stage.folder / "stop.jsonl").write_text("1\n")
        assert all(stage.finish(writer) > 0 for writer in writers)
        assert len(report(stage, "verify")["earlier_keys"]) == 5
