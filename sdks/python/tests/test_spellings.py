"""Files and arguments as people really give them."""

import json
import re
from datetime import datetime, timedelta, timezone

import pytest

import onceward as ow


@pytest.fixture
def run(rt):
    rt.run("r", ow.agent(lambda: 1, name="a"))


def test_a_time_can_be_spelt_in_many_ways(stage):
    def deadline(spelling):
        made = stage.cli("records", "declare", "Deliver", "--deadline", spelling, "--json", TZ="Asia/Tokyo")
        return datetime.fromisoformat(json.loads(made)["deadline"].replace("Z", "+00:00"))

    spellings = ["2999-03-01T00:00:00Z", "2999-03-01 09:00", " 2999-03-01T01:00+01:00 ", "2999-03-01 00:00:00 UTC"]
    assert set(map(deadline, spellings)) == {datetime(2999, 3, 1, tzinfo=timezone.utc)}
    assert deadline("2999-03-02") == datetime(2999, 3, 1, 15, tzinfo=timezone.utc)
    assert abs(deadline("in 2d") - datetime.now(timezone.utc) - timedelta(days=2)) < timedelta(hours=1)
    assert "2026-03-01 09:30" in stage.cli("records", "declare", "Deliver", "--deadline", "1/3/2999", code=2)


def test_a_moment_can_be_a_time_of_day_or_an_age(stage, run):
    assert "completed" in stage.cli("show", "r", "--at", "23:59:59.999")
    assert "had not started" in stage.cli("show", "r", "--at", "10m ago", code=1)


def test_paths_may_have_a_tilde_spaces_and_accents_and_files_a_bom_and_crlf(stage, run):
    (home := stage.folder / "chez Zoé").mkdir()

    def saved_on_windows(name, text):
        (home / name).write_bytes(b"\xef\xbb\xbf" + f"{text}\n".replace("\n", "\r\n").encode())

    saved_on_windows("sceau gardé.txt", stage.cli("seal"))
    stage.cli("export", "--out=~/dossier é.bundle", HOME=home)
    assert "only grown" in stage.cli("verify", "~/dossier é.bundle", "--seal=~/sceau gardé.txt", HOME=home)
    saved_on_windows("critères.json", '{\n"n": 1\n}\n')
    made = stage.cli(
        "records", "declare", "Count", "--criteria=@~/critères.json", "--store=~/é.db", "--json", HOME=home
    )
    assert json.loads(made)["criteria"] == {"n": 1} and (home / "é.db").exists()


def test_a_value_can_come_from_a_file_and_one_in_utf16_is_named(stage, rt):
    rt.start("r", agent := ow.agent(lambda: ow.receive("count"), name="a"))
    (stage.folder / "five.json").write_text("5", encoding="utf-16")
    assert "UTF-16" in stage.cli("signal", "r", "count", "@five.json", code=2)
    (stage.folder / "five.json").write_text("5\n")
    stage.cli("signal", "r", "count", "@five.json")
    assert rt.run("r", agent) == 5


def test_bash_completes_commands_and_the_version_is_the_packages(stage):
    script = "source <($0 completions bash); COMP_WORDS=(onceward se); COMP_CWORD=1; _onceward onceward se onceward"
    program = stage.command("--version")
    assert program.communicate()[0] == f"onceward {ow.__version__}\n"
    printed, _ = stage.spawn("bash", "-c", script + '; echo "${COMPREPLY[@]}"', program.args[0]).communicate()
    assert set(re.findall(r"\w+", printed)) == {"settle", "serve", "seal"}
