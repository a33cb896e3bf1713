"""`onceward crashtest`, on the examples and on seeded mistakes in one of them."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from stage import PATIENCE, eventually

EXAMPLES = Path(__file__).parents[3] / "examples"
LOOP = "    for order in orders:\n"
KEYED = "@ow.effect(keyed=timedelta(hours=24))"


def crashtest(stage, *args):
    """Returns the exit code and what was printed. Each point starts the agent two or three times, so this is slow."""
    process = stage.command("crashtest", *args)
    printed, complaints = process.communicate(timeout=5 * PATIENCE)
    assert "effects really fire" in complaints
    return process.returncode, json.loads(printed) if "--json" in args else printed


def refunds(stage, *flags, changes=(), orders='{"1042": 1250}'):
    """Tests the refund example, changed so. Returns the exit code and the report."""
    source = (EXAMPLES / "refunds.py").read_text()
    for old, new in [('{"1042": 1250, "1043": 800}', orders), *changes]:
        assert old in source
        source = source.replace(old, new)
    (stage.folder / "agent.py").write_text(source)
    world = ["--reset", "rm -f bank.db", "--check", f"{shlex.quote(sys.executable)} agent.py audit"]
    return crashtest(stage, *world, *flags, "--", sys.executable, "agent.py")


def found(report):
    return {(finding["kind"], finding["point"]) for finding in report["findings"]}


def test_the_refund_example_passes_and_its_own_store_is_left_alone(stage):
    named = [("ow.Runtime()", "ow.Runtime('real.db')")]
    code, printed = refunds(stage, changes=named, orders='{"1042": 1250, "1043": 800}')
    assert (code, printed) == (0, "Killed at 18 of 18 points, and recovered at 18.\n")
    assert not stage.store.exists() and not (stage.folder / "real.db").exists()


def test_the_research_example_passes_through_its_approval(stage):
    world = ["--reset", "rm -f report.md", "--check", "test $(grep -c mercury report.md) = 6"]
    agent = ["--", sys.executable, EXAMPLES / "research.py", 0]
    code, report = crashtest(stage, "--json", "--sample", 12, *world, "--answer", "publish=true", *agent)
    assert code == 0 and report["passed"] and report["tried"] == 12 and report["notes"] == []
    assert "use --answer publish=JSON" in stage.cli("crashtest", "--sample", 1, *agent)


def test_a_side_effect_outside_any_effect_is_caught(stage):
    insert = '    bank("INSERT INTO refunds VALUES (NULL, ?, ?)", "1042", 1250)\n'
    changes = [(LOOP, insert + LOOP), ("refund(order, assess(order))", "assess(order)")]
    code, report = refunds(stage, "--json", changes=changes)
    assert (code, found(report)) == (1, {("check_failed", point) for point in ("before:3", "after:3", "before:4")})
    assert all("outside any effect" in finding["advice"] for finding in report["findings"])
    assert "the bank paid" in report["findings"][0]["output"][-1]


def test_a_clock_read_in_arguments_is_caught(stage):
    changes = [
        ("import sys", "import sys, time"),
        ("def assess(order: str)", "def assess(order, at)"),
        ("assess(order))", "assess(order, time.time_ns()))"),
    ]
    code, printed = refunds(stage, "--sample", 2, changes=changes)
    assert code == 1
    assert printed.startswith("Diverged: entry 2 records the step assess") and "differs at /at" in printed
    assert "killed after:4 (effect.begun of refund)" in printed and "Read clocks" in printed


def test_a_target_that_ignores_the_key_is_caught(stage):
    code, report = refunds(stage, "--json", "--keep", "kept", changes=[("key TEXT UNIQUE", "key TEXT")])
    (finding,) = report["findings"]
    assert (code, finding["point"], finding["commit"]) == (1, "before:5", "effect.completed of refund")
    assert finding["advice"].startswith("refund is declared keyed")
    assert "effect.retried" in stage.cli("log", "refunds", "--store", "kept/before-5/ledger.db")


def test_a_lookup_that_misses_an_attempt_is_caught(stage):
    blind = "@ow.effect(lookup=lambda *args: ow.NotHappened(), timeout=0.05)"
    _, report = refunds(stage, "--json", "--point", "before:5", changes=[(KEYED, blind), ("TEXT UNIQUE", "TEXT")])
    assert report["findings"][0]["advice"].startswith("the lookup of refund")


@pytest.mark.parametrize(("flags", "code"), [([], 1), (["--allow-doubts"], 0)])
def test_doubts_are_reported_and_fail_unless_allowed(stage, flags, code):
    ended, report = refunds(stage, "--json", "--sample", 4, *flags, changes=[(KEYED, "@ow.effect")])
    assert (ended, found(report)) == (code, {("doubt", "after:4"), ("doubt", "before:5")})


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ([('run("refunds"', 'run(__import__("uuid").uuid4().hex')], "made 2 runs where it had made 1"),
        (
            [("return OWED[order]", "global seen; seen = 1; return OWED[order]"), ("(order))", "(order) * seen)")],
            "failed with NameError",
        ),
        (
            [
                ("return OWED[order]", "return OWED.setdefault('seen', OWED[order])"),
                ("assess(order))", "assess(order))\n    return len(OWED)"),
            ],
            "returned something else",
        ),
    ],
)
def test_a_resume_that_goes_wrong_is_a_failure(stage, changes, problem):
    code, report = refunds(stage, "--json", "--point", "after:3", changes=changes)
    assert (code, found(report)) == (1, {("failed", "after:3")})
    assert problem in report["findings"][0]["problem"]


@pytest.mark.parametrize(
    ("args", "error"),
    [
        (["--", "true"], "the command ran no agent"),
        (["--", "no-such-program"], "no-such-program cannot be started"),
        (["--timeout", 1, "--", "sleep", 30], "ran past --timeout"),
        (["--reset", "echo no; false", "--", "true"], "--reset failed: it ended with exit status: 1\n  | no"),
        (["--check", "false", "--", sys.executable, EXAMPLES / "refunds.py"], "even without a kill, --check fails"),
        (["--point", "after:99", "--", sys.executable, EXAMPLES / "refunds.py"], "the command makes 9 commits"),
    ],
)
def test_a_test_that_could_show_nothing_is_refused(stage, args, error):
    assert error in stage.cli("crashtest", *args, code=1)


def test_a_run_that_fails_unkilled_is_pointed_out(stage):
    program = (
        "import onceward as ow\ntry: ow.Runtime().run('r', ow.agent(name='a')(lambda: 1 / 0))\nexcept Exception: 0"
    )
    assert "fails even without a kill" in stage.cli("crashtest", "--sample", 1, "--", sys.executable, "-c", program)


def test_stopping_it_leaves_no_process_and_no_store(stage):
    (scratch := stage.folder / "tmp").mkdir()
    process = stage.command(
        "crashtest", "--", "sh", "-c", "sleep 600 & echo $! > id; mv id pid; wait", TMPDIR=str(scratch)
    )
    eventually((stage.folder / "pid").exists)
    process.terminate()
    assert "stopped by SIGTERM" in process.communicate(timeout=PATIENCE)[1]
    eventually(lambda: has_ended(int((stage.folder / "pid").read_text())))
    assert not list(scratch.iterdir())


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True
