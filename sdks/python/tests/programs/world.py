"""The world outside the store, for programs under test: files of JSON lines in the working folder."""

import json
import os
import signal
import time
from pathlib import Path

import onceward as ow


def note(topic, fact=True):
    with open(f"{topic}.jsonl", "a") as file:
        file.write(json.dumps(fact) + "\n")


def notes(topic):
    file = Path(f"{topic}.jsonl")
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def wait_for(topic, count=1):
    while len(notes(topic)) < count:
        time.sleep(0.002)


def die_the_first_time(topic="died"):
    if not notes(topic):
        note(topic)
        os.kill(os.getpid(), signal.SIGKILL)


def tell(function, *args):
    """Prints what came of a call."""
    try:
        told = {"result": function(*args)}
    except ow.Waiting as waiting:
        told = {"waits": [wait.kind for wait in waiting.waits]}
    except ow.OncewardError as error:
        told = {"code": error.code, "message": str(error)}
    print(json.dumps(told))
