"""Starts Python programs quickly. A framework takes seconds to import, so one process does that, and then forks.

Run as a program, this file is that process. It answers each line of JSON on its input with one on its output.
"""

import ast
import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path


class Forks(contextlib.AbstractContextManager):
    def __init__(self, env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._parent = subprocess.Popen([sys.executable, __file__], env=env, **pipes)

    def __exit__(self, *error):
        self._parent.__exit__(*error)

    def ask(self, *request):
        print(json.dumps(request, default=str), file=self._parent.stdin, flush=True)
        return json.loads(self._parent.stdout.readline())

    def start(self, program, folder, env, stdout, stderr):
        return Fork(self, self.ask("start", program, folder, env, stdout, stderr))


class Fork:
    """As much of a `Popen` as the tests need."""

    def __init__(self, forks, pid):
        self._forks, self.pid, self.returncode = forks, pid, None

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.returncode is None:
            assert time.monotonic() < deadline, "the program never ended"
            time.sleep(0.01)
            self.returncode = self._forks.ask("poll", self.pid)
        return self.returncode

    def kill(self):
        # Until it has been waited for, its id cannot be another process's.
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)


def import_for(program):
    """Imports what the program does, and what it was seen to import later on. None of the program's own code runs."""
    for node in ast.parse(Path(program).read_text()).body:
        if isinstance(node, ast.Import | ast.ImportFrom) and "errand" not in ast.unparse(node):
            exec(ast.unparse(node), {})
    while late_imports:
        with contextlib.suppress(ImportError):
            importlib.import_module(late_imports.pop(0))


def run(program, folder, env, stdout, stderr):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, file in enumerate([os.devnull, stdout, stderr]):
        os.dup2(os.open(file, os.O_RDWR | os.O_CREAT), descriptor)
    sys.argv, before = [program], {*sys.modules, "errand"}
    runpy.run_path(program, run_name="__main__")
    sys.stdout.flush()
    Path(f"{stdout}.imports").write_text(" ".join(it for it in list(sys.modules) if it not in before))


def start(program, folder, env, stdout, stderr):
    # If an import fails, it does so again in the program, which reports it.
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        import_for(program)
    if pid := os.fork():
        reports[pid] = Path(f"{stdout}.imports")
        return pid
    try:
        run(program, folder, env, stdout, stderr)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def poll(pid):
    ended, status = os.waitpid(pid, os.WNOHANG)
    if ended and (report := reports.pop(pid)).exists():
        late_imports.extend(report.read_text().split())
    return os.waitstatus_to_exitcode(status) if ended else None


if __name__ == "__main__":
    # Collecting would copy every page of a fork, which does not live long enough to need it.
    gc.disable()
    # This reads the table of prices, which takes a while.
    importlib.import_module("onceward").price("gpt-4o")
    late_imports, reports = [], {}
    for line in sys.stdin:
        verb, *arguments = json.loads(line)
        print(json.dumps({"start": start, "poll": poll}[verb](*arguments)), flush=True)
