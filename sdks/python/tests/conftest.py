import os

import pytest

import onceward as ow
from serving import Server
from stage import Stage


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ONCEWARD_")]:
        monkeypatch.delenv(name)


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
