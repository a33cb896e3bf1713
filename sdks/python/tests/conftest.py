import pytest

import onceward as ow
from stage import Stage


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in ["STORE", "KEY_FILE", "CRASH", "ACTOR", "MAX_PAYLOAD_BYTES", "MAX_DEPTH", "MAX_NAME_BYTES"]:
        monkeypatch.delenv(f"ONCEWARD_{name}", raising=False)


@pytest.fixture
def stage(tmp_path):
    with Stage(tmp_path) as stage:
        yield stage


@pytest.fixture
def rt(stage):
    with ow.Runtime(stage.store, grace=0.4) as runtime:
        yield runtime
