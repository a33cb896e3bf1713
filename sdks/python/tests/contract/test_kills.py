"""Each program is killed with SIGKILL at each commit that it makes, and run again."""

import pytest

import onceward as ow

from .trial import Trial
from .wires import Reply

# The second payment is the model's own, under an id that it has used before.
PAY = ("pay", {"cents": 5})
SCRIPT = Reply(calls=[("look", {"me": "x", "other": "x"}), PAY]), Reply(calls=[PAY]), Reply("Done.")


def see_through(trial):
    """Resumes the run, and settles a doubt as a person would, by looking. Returns whether there was one."""
    if has_doubt := (outcome := trial.run()) == {"waits": ["doubt"]}:
        is_paid = trial.executed.count("pay 5") > trial.turns[-1]
        trial.rt.get("r").settle(trial.wait().id, ow.Happened("paid 5") if is_paid else ow.NotHappened())
        outcome = trial.run()
    assert outcome == {"result": "Done."}
    return has_doubt


@pytest.mark.parametrize("side", ["before", "after"])
def test_killed_at_each_commit_it_makes_each_effect_once_and_gives_the_same_answer(tmp_path, launch, row, way, side):
    doubts = commit = 0
    while True:
        (folder := tmp_path / str(commit := commit + 1)).mkdir()
        with Trial(folder, launch, row, way) as trial:
            trial.script(*SCRIPT)
            if trial.run(ONCEWARD_CRASH=f"{side}:{commit}"):
                break
            doubts += see_through(trial)
            assert trial.executed.count("pay 5") == 2, commit
            assert trial.requests[-1].results == ["x saw x", "paid 5", "paid 5"], commit
            # Only what the kill kept from being recorded is done again, and a request is then the same.
            assert sorted(set(trial.turns)) == [0, 1, 2] and len(trial.turns) <= 4, commit
            assert trial.executed.count("look x") <= 2, commit
            assert len({(it.turn, str(it.body)) for it in trial.requests}) == 3, commit
            tokens, _ = trial.spent()
            assert tokens >= 3 * 110, commit
    print(commit)
    assert commit > 10 and doubts >= 2
