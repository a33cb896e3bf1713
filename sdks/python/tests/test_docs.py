"""Each Python example in the documentation prints the text that follows it."""

import os
import re
import sys
from pathlib import Path

import pytest

from stage import PATIENCE

ROOT = Path(__file__).parents[3]
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n(?:Run it with .*?:\n\n)?```text\n(.*?)```)?", re.DOTALL)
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


def test_the_tutorial_works_as_it_is_written(stage):
    (stage.folder / "support.py").write_text(source := EXAMPLES["tutorial.md 1"][0])
    printed_by(stage, source)
    sessions = re.findall(r"```console\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    steps = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(sessions), re.MULTILINE)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for command, expected in steps:
        process = stage.spawn("sh", "-c", command, ONCEWARD_STORE="", PATH=path)
        printed, complaints = process.communicate(timeout=PATIENCE)
        assert printed.startswith(expected.rstrip()) and bool(process.returncode) == ("CRASH" in command), complaints
    assert len(steps) == 12 and (stage.folder / "bank.txt").read_text().count("paid") == 1


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub("(?s)```.*?```", "", page.read_text())
        ):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings], (
                page.name,
                anchor,
            )
