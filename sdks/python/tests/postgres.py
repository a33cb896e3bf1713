"""Real PostgreSQL servers and poolers on loopback, and a link to them that can be cut.

Run as a program, it prints the URL of a new server, which lasts until its standard input is closed.
`POSTGRES_PROGRAMS` names a folder to take PostgreSQL from, in place of the system's.
"""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

PASSWORD = "hunter2-secret"
# Neither program will run as root.
USER = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
AS_USER = {"user": USER.pw_uid, "group": USER.pw_gid, "extra_groups": []} if os.geteuid() == 0 else {}
_schemas = itertools.count()


def program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda folder: -float(folder.parent.name))
    chosen = os.environ.get("POSTGRES_PROGRAMS")
    folders = [*([chosen] if chosen else map(str, debian)), os.environ["PATH"], "/usr/sbin"]
    found = shutil.which(name, path=os.pathsep.join(folders))
    assert found, f"{name} is not installed; scripts/test installs it"
    return found


def free_port():
    """One below the range from which the system gives out ports, so that it stays free during a restart."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 10_000 + int.from_bytes(os.urandom(2), "big") % 20_000))
            return probe.getsockname()[1]


def url(*ports, user="postgres", password=PASSWORD, database="postgres", **settings):
    places = ",".join(f"127.0.0.1:{port}" for port in ports)
    query = "&".join(f"{key}={value}" for key, value in settings.items())
    return f"postgres://{user}:{password}@{places}/{database}{query and '?'}{query}"


class Service(contextlib.ExitStack):
    """A process that speaks PostgreSQL's protocol, with a folder and a port of its own."""

    def __init__(self):
        super().__init__()
        self.folder, self.port = Path(self.enter_context(tempfile.TemporaryDirectory())), free_port()
        os.chown(self.folder, USER.pw_uid, USER.pw_gid)
        self.env = {"PGPASSWORD": PASSWORD, "PGHOST": "127.0.0.1", "PGUSER": "postgres", "LC_ALL": "C"}

    def write(self, name, text):
        (file := self.folder / name).write_text(text)
        os.chown(file, USER.pw_uid, USER.pw_gid)
        file.chmod(0o600)
        return file

    def run(self, name, *args, check=True):
        command = [program(name), *map(str, args)]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, **AS_USER)
        assert not (check and done.returncode), done.stderr
        return done

    def launch(self, name, *args):
        with open(self.folder / "log", "a") as log:
            command = [program(name), *map(str, args)]
            pipes = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(command, cwd=self.folder, env=self.env, **pipes, **AS_USER)
        self.callback(self.crash)
        while self.run("psql", "-p", self.port, "-c", "SELECT", check=False).returncode:
            assert self.process.poll() is None, (self.folder / "log").read_text()
            time.sleep(0.02)

    def crash(self):
        """Stops it at once. PostgreSQL flushes nothing, and must recover from its log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def sql(self, statement):
        return self.run("psql", "-p", self.port, "-XAtq", "-c", statement).stdout.strip()

    def store(self, **settings):
        """The name of a store that does not exist yet."""
        return url(self.port, **{"schema": f"store_{next(_schemas)}"} | settings)


class Postgres(Service):
    def __init__(self, replica_of=None, **settings):
        super().__init__()
        if replica_of:
            self.run("pg_basebackup", "-p", replica_of.port, "-D", "data", "-R", "-N", "--checkpoint=fast")
        else:
            login = ["-U", "postgres", "-A", "scram-sha-256", "--pwfile", self.write("password", PASSWORD)]
            self.run("initdb", "-D", "data", "-E", "UTF8", "--no-sync", *login)
        self.start(**settings)

    def start(self, **settings):
        settings |= {"port": self.port, "listen_addresses": "127.0.0.1", "unix_socket_directories": self.folder}
        self.launch("postgres", "-D", "data", *(f"--{key}={value}" for key, value in settings.items()))

    def wait_for_replicas(self):
        """Has each commit wait until a replica has it."""
        self.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.sql("SELECT pg_reload_conf()")
        while self.sql("SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'") != "1":
            time.sleep(0.02)


class Bouncer(Service):
    """PgBouncer in transaction mode, with fewer connections than its clients have."""

    def __init__(self, postgres):
        super().__init__()
        users = self.write("users", f'"postgres" "{PASSWORD}"')
        settings = f"""[databases]
            * = host=127.0.0.1 port={postgres.port}
            [pgbouncer]
            listen_addr = 127.0.0.1
            listen_port = {self.port}
            unix_socket_dir =
            auth_type = scram-sha-256
            auth_file = {users}
            pool_mode = transaction
            default_pool_size = 3
            max_client_conn = 500
            server_round_robin = 1
        """
        self.launch("pgbouncer", self.write("pgbouncer.ini", "\n".join(map(str.strip, settings.splitlines()))))

    def crash(self):
        self.process.kill()
        self.process.wait()


class Link(contextlib.ExitStack):
    """Passes connections on to a port. `lose` says of each request whether to cut the link in place of its reply."""

    def __init__(self, port):
        super().__init__()
        self.target, self.sockets, self.lose, self.lost = port, set(), lambda request: False, 0
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = listener.getsockname()[1]
        self.callback(self.cut)
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def cut(self, sockets=None):
        for end in list(sockets or self.sockets):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as far:
            doomed = threading.Event()

            def requests():
                with contextlib.suppress(OSError):
                    while data := near.recv(1 << 16):
                        if self.lose(data):
                            doomed.set()
                        far.sendall(data)
                self.cut([near, far])

            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.sockets.add(near)
            (forward := threading.Thread(target=requests, daemon=True)).start()
            try:
                while (data := far.recv(1 << 16)) and not doomed.is_set():
                    near.sendall(data)
                self.lost += doomed.is_set()
            finally:
                self.cut([near, far])
                forward.join()
                self.sockets.discard(near)


if __name__ == "__main__":
    with Postgres() as server:
        print(url(server.port), flush=True)
        sys.stdin.read()
