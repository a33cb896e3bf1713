"""What hosts of PostgreSQL hand out and do: libpq's settings, and the ways in which Neon differs."""

import struct
import subprocess
import time

import pytest
from psycopg import pq

import onceward as ow
from postgres import AS_USER, Bouncer, Link, program, url
from stage import eventually
from test_postgres import done, refusal
from test_postgres_tls import HOST, Made

TAKEN = {
    "application_name": "shop",
    "channel_binding": "prefer",
    "client_encoding": "LATIN1",
    "connect_timeout": "5",
    "dbname": "postgres",
    "fallback_application_name": "other",
    "gssdelegation": "0",
    "gssencmode": "disable",
    "gsslib": "gssapi",
    "host": "localhost",
    "hostaddr": "127.0.0.1",
    "keepalives": "1",
    "keepalives_count": "5",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "krbsrvname": "postgres",
    "load_balance_hosts": "random",
    "max_protocol_version": "latest",
    "min_protocol_version": "3.0",
    "options": "-c%20statement_timeout%3D60s",
    "passfile": "none",
    "replication": "false",
    "ssl_max_protocol_version": "TLSv1.3",
    "ssl_min_protocol_version": "tlsv1.2",
    "sslcertmode": "allow",
    "sslcompression": "0",
    "sslmode": "prefer",
    "sslnegotiation": "postgres",
    "sslpassword": "hunter2@key",
    "sslsni": "1",
    "target_session_attrs": "primary",
    "tcp_user_timeout": "9000",
}
REFUSED = {
    "gssencmode": "require",
    "keepalives_count": "many",
    "min_protocol_version": "3.2",
    "oauth_client_id": "app",
    "oauth_client_secret": "hunter2",
    "oauth_issuer": "issuer",
    "oauth_scope": "all",
    "replication": "database",
    "require_auth": "scram-sha-256",
    "requirepeer": "postgres",
    "scram_client_key": "hunter2",
    "scram_server_key": "hunter2",
    "service": "shop",
    "ssl_max_protocol_version": "TLSv1.1",
    "sslcertmode": "require",
    "sslkeylogfile": "keys",
    "sslmode": "REQUIRE",
    "sslsni": "perhaps",
    "target_session_attrs": "standby",
}
TESTED_ELSEWHERE = {"user", "password", "port", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslcrldir"}


class TestSettings:
    def test_each_that_libpq_has_is_taken_or_refused_by_name(self, postgres, monkeypatch):
        variables = {it.keyword.decode(): it.envvar and it.envvar.decode() for it in pq.Conninfo.get_defaults()}
        assert set(variables) == set(TAKEN) | set(REFUSED) | TESTED_ELSEWHERE
        with ow.Runtime(postgres.store(**TAKEN)) as rt:
            with pytest.raises(ow.Waiting) as waiting:
                rt.run("naïve-☃", ow.agent(name="a")(lambda: ow.ask("ok", answer=bool)))
            assert [it.id for it in rt.list()] == ["naïve-☃"]
            assert "sslsni=1" in str(waiting.value) and "hunter2" not in str(waiting.value)
            assert postgres.sql("SELECT count(*) > 0 FROM pg_stat_activity WHERE application_name = 'shop'") == "t"
        for key, value in REFUSED.items():
            why = refusal(postgres.store(**{key: value}), ow.Invalid)
            assert f"setting {key} " in why and "unknown" not in why
            if variables[key] and key != "service":
                with monkeypatch.context() as patch:
                    patch.setenv(variables[key], value)
                    assert variables[key] in refusal(postgres.store(), ow.Invalid)

    def test_a_service_in_the_environment_matters_only_if_the_name_rests_on_it(self, postgres, monkeypatch):
        monkeypatch.setenv("PGSERVICE", "shop")
        ow.Runtime(postgres.store(keepalives_count=0)).close()
        assert "PGSERVICE" in refusal(f"postgres:///postgres?port={postgres.port}", ow.Invalid)


@pytest.fixture
def neon(own_postgres):
    """PostgreSQL with Neon's settings. Its commits wait for a `walproposer`, which here is `pg_receivewal`."""
    own = Made(HOST)
    tls = {"ssl_cert_file": own_postgres.write("crt", own.pem), "ssl_key_file": own_postgres.write("key", own.key_pem)}
    own_postgres.crash()
    own_postgres.start(
        fsync="off", synchronous_standby_names="walproposer", ssl="on", **tls, **{"neon.timeline_id": "de200bd4" * 4}
    )
    command = [program("pg_receivewal"), "--synchronous", "-D", ".", "-p", str(own_postgres.port)]
    env = own_postgres.env | {"PGAPPNAME": "walproposer"}
    with subprocess.Popen(command, cwd=own_postgres.folder, env=env, **AS_USER) as storage:
        try:
            eventually(lambda: own_postgres.sql("SELECT sync_state FROM pg_stat_replication") == "sync")
            yield own_postgres
        finally:
            storage.kill()


class Sleepy(Link):
    """Turns its first connection away as Neon's proxy does when the database is not up, and is slow with the next."""

    def __init__(self, port):
        self.arrivals = iter(["refused", "slow"])
        super().__init__(port)

    def _serve(self, near):
        arrival = next(self.arrivals, None)
        if arrival == "refused":
            with near:
                near.recv(1 << 16)
                fields = b"SERROR\0CXX000\0MCouldn't connect to compute node\0\0"
                return near.sendall(b"E" + struct.pack("!I", len(fields) + 4) + fields)
        time.sleep(3.5 if arrival == "slow" else 0)
        super()._serve(near)


class TestNeon:
    def test_it_is_used_with_the_name_that_it_hands_out_and_through_its_pooler(self, neon):
        handed_out = {"sslmode": "require", "channel_binding": "require", "host": HOST, "hostaddr": "127.0.0.1"}
        with Link(neon.port) as link:
            for sni in (1, 0):
                sent = []
                link.lose = sent.append
                store = url(link.port, **handed_out, sslsni=sni, require_auth="scram-sha-256")
                with ow.Runtime(store) as rt:
                    assert rt.run("r", done) == "done"
                # Neon's proxy finds the database by the name in the TLS greeting.
                assert (HOST.encode() in b"".join(sent)) == bool(sni)
        with Bouncer(neon) as pooler, ow.Runtime(pooler.store()) as rt:
            assert rt.run("r", done) == "done"

    def test_no_other_server_may_have_fsync_off_whatever_its_client_says(self, own_postgres):
        own_postgres.crash()
        own_postgres.start(fsync="off")
        assert "fsync off" in refusal(own_postgres.store(options="-c%20neon.timeline_id%3Dde200bd4"))
        why = refusal(own_postgres.store(options="-c%20synchronous_standby_names%3Dwalproposer"))
        assert "cannot be changed" in why and "damaged" not in why
        own_postgres.crash()
        own_postgres.start(fsync="off", synchronous_standby_names="walproposer")
        assert "fsync off" in refusal(own_postgres.store())

    def test_a_database_that_is_waking_is_waited_for_and_is_not_called_damaged(self, postgres):
        with Sleepy(postgres.port) as proxy, ow.Runtime(url(proxy.port, schema="woken", sslmode="disable")) as rt:
            assert rt.run("r", done) == "done"
        assert "damaged" not in refusal(postgres.store(options="-c%20no_such_setting%3D1"))
