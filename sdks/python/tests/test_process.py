"""Living inside somebody else's process: imports, forks, Ctrl-C and exit."""

import json
import signal

import pytest

from stage import PATIENCE, eventually


def test_importing_starts_no_thread_and_loads_no_framework(stage):
    program = """
        import os, sys
        threads = len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 1
        world.tell(lambda: [threads, "pydantic" in sys.modules, os.listdir()])
    """
    assert stage.run(program) == {"result": [1, False, []]}


FORKING = """
    import gc, os, sys, warnings
    warnings.simplefilter("ignore")  # Python warns about any fork of a process with threads.

    agent = ow.agent(name="a")(lambda: str(ow.uuid()))
    rt = ow.Runtime()
    rt.run("before", agent)
    if sys.argv[1] == "closed":
        rt.close()
    if os.fork() == 0:
        sys.stdout = open("child.json", "w")
        world.tell(lambda: len((rt if sys.argv[1] == "inherited" else ow.Runtime()).run("child", agent)))
        del rt
        gc.collect()
        sys.exit()
    assert os.wait()[1] == 0
    world.tell(lambda: len((ow.Runtime() if sys.argv[1] == "closed" else rt).run("after", agent)))
"""


@pytest.mark.parametrize("runtime", ["inherited", "new", "closed"])
def test_a_forked_child_works_or_is_told_what_to_do_and_never_harms_its_parent(stage, runtime):
    assert stage.run(FORKING, runtime) == {"result": 36}
    child = json.loads((stage.folder / "child.json").read_text())
    assert child == {"result": 36} if runtime == "closed" else "open the Runtime after the fork" in child["message"]
    stage.cli("verify")


SLOW = """
    import asyncio, signal, sys, time
    signal.signal(signal.SIGINT, signal.default_int_handler)
    where = sys.argv[1]

    def slow():
        world.note("started")
        if where == "backoff":
            raise ow.Retry(after=3600)
        time.sleep(3600)

    async def slow_async():
        world.note("started")
        await asyncio.sleep(3600)

    async def brief():
        world.note("started")
        await asyncio.sleep(0.5)

    async def main():
        await asyncio.gather(ow.step(slow_async)())

    agents = {
        "step": lambda: ow.step(slow)(),
        "backoff": lambda: ow.step(retries=1)(slow)(),
        "effect": lambda: ow.effect(slow)(),
        "map": lambda: ow.map(lambda _: ow.step(slow)(), [1, 2]),
        "async": main,
        "async effect": ow.effect(brief),
    }
    try:
        ow.Runtime().run("r", ow.agent(name="a")(agents[where]))
    except KeyboardInterrupt:
        print('"interrupted"')
"""


@pytest.mark.parametrize("where", ["step", "backoff", "effect", "map", "async", "async effect"])
def test_ctrl_c_gives_the_lease_back_and_records_no_failure(stage, rt, where):
    process = stage.start(SLOW, where)
    eventually(lambda: stage.notes("started"))
    process.send_signal(signal.SIGINT)
    assert stage.finish(process) == "interrupted"
    kinds = [entry.kind for entry in rt.get("r").entries()]
    assert kinds[-1] == "run.released" and "call.cancelled" not in kinds
    assert rt.get("r").status == ("waiting" if where == "effect" else "queued")


def test_ctrl_c_just_before_a_write_is_awaited_gives_the_lease_back(stage, rt):
    program = """
        from onceward import _modes

        def interrupt(op, block=_modes.block):
            _modes.block = block
            raise KeyboardInterrupt

        def work():
            _modes.block = interrupt

        try:
            ow.Runtime().run("r", ow.agent(name="a")(lambda: ow.step(work)()))
        except KeyboardInterrupt:
            print('"interrupted"')
    """
    assert stage.run(program) == "interrupted"
    assert rt.get("r").entries()[-1].kind == "run.released"


def test_exit_is_clean_while_other_threads_are_in_the_middle_of_runs(stage):
    program = """
        import asyncio, itertools, threading

        @ow.agent
        def busy():
            for number in itertools.count():
                ow.random()
                if number == 20:
                    world.note("busy")

        rt = ow.Runtime()
        threading.Thread(target=rt.run, args=("sync", busy), daemon=True).start()
        threading.Thread(target=lambda: asyncio.run(rt.aio.run("async", busy)), daemon=True).start()
        world.wait_for("busy", 2)
    """
    process = stage.start(program)
    assert process.communicate(timeout=PATIENCE) == ("", "")
    assert process.returncode == 0
    stage.cli("verify")


def test_importing_the_package_imports_no_framework(stage):
    source = "import json, sys; print(json.dumps([name.partition('.')[0] for name in sys.modules]))"
    frameworks = {
        "agents",
        "anthropic",
        "langchain",
        "langchain_core",
        "langgraph",
        "openai",
        "pydantic",
        "pydantic_ai",
    }
    assert not frameworks.intersection(stage.run(source))
