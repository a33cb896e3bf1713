import json
import sys
from pathlib import Path

from stage import PATIENCE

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
