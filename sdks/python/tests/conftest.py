import os
import signal

import pytest

import onceward as ow
from chains import Anvil, Relay
from postgres import Postgres
from serving import Server
from stage import Stage

# A job in the background starts with Ctrl-C ignored, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("ONCEWARD_", "PG"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.fixture
def stage(tmp_path):
    with Stage(tmp_path) as stage:
        yield stage


@pytest.fixture
def rt(stage):
    with ow.Runtime(stage.store, grace=0.4) as runtime:
        yield runtime


@pytest.fixture
def server(stage):
    return Server(stage)


@pytest.fixture(scope="session")
def postgres():
    """A server that tests share, and so must not stop."""
    with Postgres() as server:
        yield server


@pytest.fixture
def own_postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres", "server"])
def anywhere(request, stage, monkeypatch):
    """A runtime on each kind of store, which the stage's programs use too."""
    if request.param == "postgres":
        stage.store = request.getfixturevalue("postgres").store()
    if request.param == "server":
        server = Server(stage)
        stage.store = server.url
        monkeypatch.setenv("ONCEWARD_API_KEY", server.operator.key)
    with ow.Runtime(stage.store, grace=0.4) as rt:
        yield rt


@pytest.fixture
def node(tmp_path):
    with Anvil(tmp_path) as node:
        yield node


@pytest.fixture
def relay(node):
    with Relay(node) as relay:
        yield relay
