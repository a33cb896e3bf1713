import json
import sys
from pathlib import Path

from chains import ETHER
from stage import PATIENCE, eventually

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_the_research_agent_is_paused_corrected_and_resumed(stage):
    def start():
        return stage.spawn(sys.executable, EXAMPLES / "research.py")

    agent = start()
    assert "the element mercury" in agent.stdout.readline()
    stage.cli("pause", "mercury")
    assert "onceward resume mercury" in agent.communicate(timeout=PATIENCE)[1]

    assert "/topic" in stage.cli("edit", "mercury", "--set", '/topic=""', code=1)
    stage.cli("edit", "mercury", "--set", "/topic=the planet Mercury", "--set", "/notes=[]")
    stage.cli("resume", "mercury")
    assert "publish needs approval" in start().communicate(timeout=PATIENCE)[1]
    assert not (stage.folder / "report.md").exists()

    (wait,) = json.loads(stage.cli("show", "mercury", "--json"))["waits"]
    stage.cli("answer", "mercury", wait["id"], "true")
    assert start().communicate(timeout=PATIENCE) == ("published in report.md\n", "")
    report = (stage.folder / "report.md").read_text()
    assert report.count("the planet Mercury") == 6 and "element" not in report
    stage.cli("replay", "mercury", "--", sys.executable, EXAMPLES / "research.py")


def test_the_rebalancing_agent_drops_a_plan_that_the_chain_has_overtaken_and_survives_a_kill(stage, node):
    env = {"NODE_URL": node.url, "HOT_KEY": node.payer.key.hex(), "VAULT": node.payee}

    def start():
        return stage.spawn(sys.executable, EXAMPLES / "rebalance.py", **env)

    def approve(ether):
        assert "transaction needs approval" in start().communicate(timeout=PATIENCE)[1]
        (wait,) = json.loads(stage.cli("show", "rebalance", "--json"))["waits"]
        assert f'"{ether * ETHER}"' in json.dumps(wait)
        stage.cli("answer", "rebalance", wait["id"], "true")

    approve(75)
    node.fund(node.payer.address, 200 * ETHER)
    approve(150)
    agent = start()
    eventually(node.pool)
    agent.kill()
    with node.mining():
        assert start().communicate(timeout=PATIENCE) == ("50.00 ether is hot, and 150.00 is in the vault\n", "")
    assert [int(it["value"], 16) for it in node.mined()] == [150 * ETHER]
    assert "rebalance" in stage.cli("ls", "--discrepancies")
    stage.cli("replay", "rebalance", "--", sys.executable, EXAMPLES / "rebalance.py", **env)
