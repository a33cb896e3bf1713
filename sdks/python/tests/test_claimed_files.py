"""A fork does not go on without the files that an effect which it left behind had written."""

import pytest

import onceward as ow
from stage import waits_of


@pytest.mark.parametrize("approval", [False, True])
def test_a_fork_waits_for_the_files_of_an_effect_that_it_does_not_make_again(rt, tmp_path, approval):
    folders, fired = [], []

    @ow.agent
    def counter():
        folders.append(folder := ow.workspace(tmp_path / "work"))
        (folder / "title").write_text(ow.ask("title", answer=str))
        ow.effect(name="notify")(lambda: fired.append("notify"))()
        ow.effect(name="fetch", approval=approval)(lambda: fired.append((folder / "orders.csv").write_text("1")))()
        return ow.step(name="count")(lambda: len(list(folder.glob("*.csv"))))()

    (question,) = waits_of(rt, "r", counter)
    rt.get("r").answer(question.id, "March")
    if approval:
        rt.get("r").answer(waits_of(rt, "r", counter)[0].id, True)
    assert rt.run("r", counter) == 1

    rt.get("r").fork("f", at=question.seq, answer="April")
    for _ in range(2):
        (wait,) = waits_of(rt, "f", counter)
        assert (wait.kind, wait.name) == ("held", "fetch") and 'changed ["orders.csv"]' in wait.detail["reason"]
    (folders[-1] / "orders.csv").write_text("1")
    assert (rt.run("f", counter), fired) == (1, ["notify", 1])
