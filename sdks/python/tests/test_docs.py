"""Each Python example in the documentation prints the text that follows it."""

import re
import sys
from pathlib import Path

import pytest

from stage import PATIENCE

ROOT = Path(__file__).parents[3]
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
EXAMPLES = {
    f"{page.name} {number}": example
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, example in enumerate(EXAMPLE.findall(page.read_text(encoding="utf-8")), 1)
}


def printed_by(stage, source):
    printed, complaints = stage.spawn(sys.executable, "-c", source, ONCEWARD_STORE="").communicate(timeout=PATIENCE)
    assert complaints == ""
    return printed


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_prints_what_the_page_says(stage, name):
    source, expected = EXAMPLES[name]
    assert printed_by(stage, source) == expected


def test_the_first_example_prints_only_its_last_line_when_run_again(stage):
    source, expected = EXAMPLES["README.md 1"]
    printed_by(stage, source)
    assert printed_by(stage, source).splitlines() == expected.splitlines()[-1:]
    assert "effect.completed" in stage.cli("log", "ticket-17", ONCEWARD_STORE="")
