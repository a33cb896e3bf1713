"""Each program is killed with SIGKILL at each commit that it makes, and run again.

Every kill takes a process, and has a run of its own. One more process then resumes all those runs.
A kill just before a commit leaves the most done in the world and not recorded, so that side is always tried.
"""

import itertools

import pytest

import onceward as ow

from .rows import IS_SOAK
from .wires import Reply

ANSWERED, DOUBT = {"result": "Done."}, {"waits": ["doubt"]}


def script(request):
    """A run's id is the number of its commit, and is in each of its calls. Its second payment reuses a call's id."""
    id = request.task.removeprefix("Errand ")
    pay, look = ("pay", {"cents": int(id)}), ("look", {"me": id, "other": id})
    return [Reply(calls=[pay]), Reply(calls=[pay, look]), Reply("Done.")][request.turn]


def requests_of(trial, id):
    return [request for request in trial.requests if request.task == f"Errand {id}"]


def settle(trial, id):
    """As a person would, by looking."""
    is_paid = trial.executed.count(f"pay {id}") > requests_of(trial, id)[-1].turn
    trial.rt.get(id).settle(trial.wait(id).id, ow.Happened(f"paid {id}") if is_paid else ow.NotHappened())


@pytest.mark.parametrize("side", ["before", "after"] if IS_SOAK else ["before"])
def test_killed_at_each_commit_it_makes_each_effect_once_and_gives_its_answer(trial, side):
    trial.provider.script, runs = script, []
    for id in map(str, itertools.count(1)):
        if outcome := trial.run(id, ONCEWARD_CRASH=f"{side}:{id}"):
            assert outcome == ANSWERED
            break
        runs.append(id)

    outcomes = dict(zip(runs, trial.run_each(*runs), strict=True))
    doubts = [id for id in runs if outcomes[id] == DOUBT]
    # Parallel calls may share a commit, so only the first payment is sure to have a kill of its own.
    assert len(runs) > 10 and doubts, outcomes
    for id in doubts:
        settle(trial, id)
    assert outcomes | dict(zip(doubts, trial.run_each(*doubts), strict=True)) == dict.fromkeys(runs, ANSWERED)

    for id in runs:
        requests = requests_of(trial, id)
        assert trial.executed.count(f"pay {id}") == 2, id
        assert sorted(requests[-1].results) == [f"{id} saw {id}", f"paid {id}", f"paid {id}"], id
        # Only the step that the kill kept from being recorded is made again, and a request is then the same.
        assert len(requests) + trial.executed.count(f"look {id}") in (4, 5), id
        assert len({(it.turn, str(it.body)) for it in requests}) == 3, id
        assert trial.spent(id)[0] >= 3 * 110, id
