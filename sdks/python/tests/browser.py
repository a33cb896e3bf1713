"""Headless Chromium."""

import contextlib
import os
import shutil

from playwright.sync_api import expect, sync_playwright

from stage import PATIENCE

expect.set_options(timeout=PATIENCE * 500)


@contextlib.contextmanager
def chromium():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "chromium is not installed; scripts/test installs it, or CHROMIUM can name it"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser


def local_link(stage):
    """Starts `onceward ui`, and returns its link."""
    return stage.command("ui").stdout.readline().strip()
