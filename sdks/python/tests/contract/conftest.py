"""Gives each test its cases: one for each row that has what the test `needs`, or one for each way of such a row."""

import functools
import subprocess

import pytest

from .forks import Forks
from .rows import ROWS, TYPESCRIPT
from .trial import ENVIRONMENT, Trial


def pytest_generate_tests(metafunc):
    if "row" not in metafunc.fixturenames:
        return
    needs = {subject for mark in metafunc.definition.iter_markers("needs") for subject in mark.args}
    ways = metafunc.definition.get_closest_marker("ways")
    cases = [
        pytest.param(row, way, id=f"{row.name}-{way}")
        for row in ROWS
        if needs.isdisjoint(row.lacks)
        for way in (ways.kwargs["choose"](row.ways) if ways else row.ways[:1])
    ]
    metafunc.parametrize(("row", "way"), cases)


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    cache = tmp_path_factory.mktemp("node")

    @functools.cache
    def bundled(program):
        subprocess.run(["node", TYPESCRIPT / "bundle.js", program, file := cache / f"{program.stem}.mjs"], check=True)
        return file

    def launch(program, folder, env, stdout, stderr):
        if program.suffix == ".py":
            return forks.start(program, folder, env, stdout, stderr)
        with stdout.open("w") as out, stderr.open("w") as err:
            env = env | {"NODE_COMPILE_CACHE": str(cache)}
            return subprocess.Popen(["node", bundled(program)], cwd=folder, env=env, stdout=out, stderr=err)

    with Forks(ENVIRONMENT) as forks:
        yield launch


@pytest.fixture
def trial(tmp_path, launch, row, way):
    with Trial(tmp_path, launch, row, way) as trial:
        yield trial


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*subjects): the test has no case for a row that lacks one of these")
    config.addinivalue_line("markers", "ways(choose): gives those of a row's ways that the test has a case for")
