"""`onceward agent`: its models, its tools and its file."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from format1_agent import make as old
from models import Refuse, Say, in_turn
from no_code import FILES, TASK, TOOLS, Agent, mark, on_each_api, one_by_one
from stage import PATIENCE, PROGRAMS, eventually

KEY = "sk-never-to-be-stored"
SUB_AGENT = "[agents.a]\ndescription = ''\nmodel = { name = 'm', url = 'http://127.0.0.1', price.like = 'o3' }"


def only_wait(agent, id="r", **env):
    assert agent.run(id, **env)["error"]["code"] == "waiting"
    (wait,) = agent.show(id)["waits"]
    return wait


class TestTasks:
    def test_the_same_command_finds_the_same_run_and_record(self, stage):
        agent = Agent(stage, in_turn(Say("Looking.", [("nothing", {})]), Say("Done \x1b[2J.")))
        assert [stage.cli("agent", agent.file, TASK) for _ in range(2)] == ["Done \\u{1b}[2J.\n"] * 2
        (record,) = json.loads(stage.cli("records", "--json"))["items"]
        assert (len(agent.model.requests), record["intent"], record["status"]) == (2, TASK, "FULFILLED")
        assert record["progress"][0]["note"] == "Looking.\nCalled nothing."
        assert "Done" in stage.cli("agent", agent.file, "--id", record["runs"][0])
        assert "another agent or task" in stage.cli("agent", agent.file, "Other", "--id", record["runs"][0], code=1)
        assert "Looking.Done" in stage.cli("stream", record["runs"][0])

    def test_it_runs_through_a_server_with_an_agents_key(self, stage, server):
        agent = Agent(stage, in_turn(Say("", [mark("a")]), Say("Done.")), FILES)
        report = agent.run(**server.caller("helper").env)
        assert server.operator.get(f"/v1/records/{report['record']}")["status"] == "FULFILLED"
        assert agent.marks() == [1, 0, 0]

    def test_at_a_terminal_it_streams_and_asks_in_place(self, stage):
        script = in_turn(Say("Paying.", [("pay", {"cents": 1}), ("pay", {"cents": 2})]), Say("Paid one."))
        agent = Agent(stage, script, TOOLS + "tools.pay.approval = true")
        (ours, theirs), seen = pty.openpty(), ""
        command = [Path(sys.executable).with_name("onceward"), "agent", agent.file, TASK, "--store", stage.store]
        with (
            open(ours, "r+b", 0) as terminal,
            subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as it,
        ):
            stage.callback(it.kill)
            os.close(theirs)
            while "Paid one." not in seen:
                seen += terminal.read(4096).decode(errors="replace")
                if seen.endswith("[y/n] "):
                    terminal.write(b"y\n" if re.findall(r'"cents": (\d)', seen)[-1] == "1" else b"n\n")
            assert it.wait(PATIENCE) == 0
        assert "Paying." in seen and "spent 110 tokens" in seen and 'tools.pay {"cents":1}' in seen
        assert len(stage.notes("paid")) == 1 and "A person refused" in agent.model.requests[-1].results[1]

    def test_when_interrupted_it_lets_an_effect_finish(self, stage):
        agent = Agent(stage, in_turn(Say("", [("meet", {"me": "tool", "other": "test"})]), Say("Met.")), TOOLS)
        process = agent.start()
        eventually(lambda: stage.notes("tool"))
        process.send_signal(signal.SIGINT)
        stage.run("world.note('test'); print(0)")
        assert "stopped by SIGINT" in agent.finish(process)["error"]["message"]
        assert (agent.run()["answer"], len(stage.notes("tool"))) == ("Met.", 1)


class TestModels:
    @on_each_api
    def test_it_waits_as_told_and_keeps_the_key_out_of_the_store(self, stage, api):
        times, script = [], one_by_one(Refuse(429, f"slow down, {KEY}", {"Retry-After": "2"}), Say("Done."))
        agent = Agent(stage, lambda it: times.append(time.monotonic()) or script(it), "", api, 'key = "${MY}"')
        assert agent.run(MY=KEY)["spent"]["tokens"] == 110
        assert times[1] - times[0] >= 1.99
        headers = agent.model.requests[0].headers
        assert (headers["Authorization"], headers["x-api-key"]) in [(f"Bearer {KEY}", None), (None, KEY)]
        assert stage.on_disk("slow down, [secret]") and not stage.on_disk(KEY)

    def test_a_providers_key_is_not_sent_to_another_url(self, stage):
        agent = Agent(stage, in_turn(Say("Done.")))
        agent.run(OPENAI_API_KEY=KEY)
        assert "Authorization" not in agent.model.requests[0].headers

    @on_each_api
    def test_a_stream_that_breaks_off_is_asked_for_again(self, stage, api):
        agent = Agent(stage, in_turn(Say("", [("pay", {"cents": 1})]), Say("Done.")), TOOLS, api)
        last = {"openai": 5, "responses": 9, "anthropic": 14}[api]
        agent.model.interrupt = lambda request, sent: len(agent.model.requests) == 1 and sent == last
        assert (agent.run()["answer"], len(agent.model.requests), len(stage.notes("paid"))) == ("Done.", 3, 1)

    @on_each_api
    def test_broken_calls_and_all_those_of_a_cut_off_reply_are_answered_and_never_made(self, stage, api):
        broken = Say("", [("pay", '{"cents": 1'), ("pay", "[1]"), ("steal", {}), ("pay", {"cents": 4})])
        cut_off = Say("", [("pay", {"cents": 5}), ("pay", {"cents": 6})], cut_off=True)
        agent = Agent(stage, in_turn(broken, cut_off, Say("Done.")), TOOLS, api)
        assert agent.run()["answer"] == "Done."
        made = ["not made" not in it and "no tool" not in it for it in agent.model.requests[-1].results]
        assert (made, stage.notes("paid")) == ([False, False, False, True, False, False], [4])

    @pytest.mark.parametrize("bad", [Refuse(401), Say("Half a", cut_off=True), Say("", [("steal", {})])])
    def test_a_model_that_cannot_go_on_fails_the_run_until_it_can(self, stage, bad):
        agent = Agent(stage, lambda request: bad if request.turn else Say("", [mark("a")]), FILES)
        assert "The same command tries again" in agent.run()["error"]["message"]
        agent.model.script = lambda request: Say("Done.")
        assert (agent.run()["answer"], agent.marks()) == ("Done.", [1, 0, 0])

    def test_usage_is_charged_and_an_empty_budget_waits(self, stage):
        model = "max_tokens = 10\nprice = { input = 1000, output = 2000 }"
        script = in_turn(Say("", [("nothing", {})], input=900), Say("Done."))
        agent = Agent(stage, script, "[budget]\nusd = 1", model=model)
        assert (only_wait(agent)["kind"], len(agent.model.requests)) == ("budget", 1)
        stage.cli("top-up", "r", "--usd", "1")
        assert agent.run()["spent"]["usd"] == "1.04"

    @on_each_api
    def test_a_long_history_is_summarised_and_stays_in_the_journal(self, stage, api):
        def script(request):
            if request.body.get("tool_choice"):
                return Say("I have recited.")
            if "I have recited." in request.task:
                return Say("Done.")
            return Say("", [("recite", {"times": 1000})], input=len(request.raw) // 3)

        agent = Agent(stage, script, TOOLS, api, "context = 4000")
        assert agent.run()["answer"] == "Done."
        *_, summarising, last = agent.model.requests
        assert max(len(it.raw) for it in agent.model.requests) < 3 * 4000 and "left out" in summarising.results[0]
        assert (len(last.messages), last.task.startswith(TASK)) == (1, True) and stage.on_disk("THE END")


class TestTools:
    def test_calls_run_at_once_and_over_http_too(self, stage):
        port = stage.start("tools.py", "http").stdout.readline().strip()
        calls = [("meet", {"me": "x", "other": "y"}), ("tools_meet", {"me": "y", "other": "x"})]
        remote = f'[servers.remote]\nurl = "http://127.0.0.1:{port}/mcp"'
        agent = Agent(stage, in_turn(Say("", calls), Say("Done.")), remote + TOOLS)
        agent.run()
        assert agent.model.requests[-1].results == ["x met y", "y met x"]

    @pytest.mark.parametrize(
        ("rules", "kind"),
        [("", "effect"), ("trust_hints = true", "step"), ("tools.read_text_file.read_only = true", "step")],
    )
    def test_a_tool_is_an_effect_unless_the_file_says_otherwise(self, stage, rules, kind):
        rest = FILES.replace("trust_hints = true", f"{rules}\ntools.move_file.hidden = true")
        agent = Agent(stage, in_turn(Say("", [("read_text_file", {"path": "a"})]), Say("Done.")), rest)
        agent.run()
        entries = map(json.loads, stage.cli("log", "r", "--json").splitlines())
        (opened,) = [it for it in entries if it["data"].get("call", {}).get("name") == "files.read_text_file"]
        assert opened["kind"].startswith(kind) and "move_file" not in agent.model.requests[0].tools

    def test_a_server_that_is_slow_to_start_is_waited_for(self, stage):
        """After ten seconds of silence the client tries an older revision of MCP, which this server then refuses."""
        slow = f"test -e started || {{ touch started; sleep 11; }}; exec {sys.executable} {PROGRAMS / 'tools.py'}"
        server = f"[servers.tools]\ncommand = {json.dumps(['sh', '-c', slow])}"
        agent = Agent(stage, in_turn(Say("", [("pay", {"cents": 1})]), Say("Done.")), server)
        assert (agent.run().get("answer"), stage.notes("paid")) == ("Done.", [1])

    def test_a_server_that_dies_in_a_call_leaves_a_doubt_that_the_model_never_sees(self, stage):
        script = in_turn(Say("", [("pay", {"cents": 1, "die": True})]), Say("", [("pay", {"cents": 2})]), Say("Done."))
        agent = Agent(stage, script, TOOLS)
        assert (only_wait(agent)["kind"], len(agent.model.requests)) == ("doubt", 1)
        stage.cli("settle", "r", only_wait(agent)["id"], "--happened", '"it went through"')
        agent.run()
        assert (agent.model.requests[-1].results, len(stage.notes("paid"))) == (["it went through", "paid 2"], 2)

    @pytest.mark.parametrize("mishap", [{"code": -32602}, {"code": -32601}, {"code": -32603}, {"seconds": 30}], ids=str)
    def test_an_error_code_or_a_timeout_is_no_proof_that_an_effect_did_nothing(self, stage, mishap):
        agent = Agent(stage, in_turn(Say("", [("pay_badly", mishap)])), TOOLS + "timeout = 1")
        assert (only_wait(agent)["kind"], len(agent.model.requests), stage.notes("paid")) == ("doubt", 1, [0])

    def test_the_model_is_told_at_once_of_a_read_that_the_server_calls_wrong(self, stage):
        script = in_turn(Say("", [("pay_badly", {"code": -32602})]), Say("Done."))
        agent = Agent(stage, script, TOOLS + "tools.pay_badly.read_only = true")
        agent.run()
        assert "-32602: malformed" in agent.model.requests[-1].results[0] and stage.notes("paid") == [0]

    def test_a_server_that_dies_in_a_read_is_started_again(self, stage):
        script = in_turn(Say("", [("pay", {"cents": 1, "die": True})]), Say("", [("pay", {"cents": 2})]), Say("Done."))
        agent = Agent(stage, script, TOOLS + "tools.pay.read_only = true")
        agent.run()
        failed, paid = agent.model.requests[-1].results
        assert "gave no result" in failed and paid == "paid 2"

    def test_a_server_gets_only_the_variables_that_it_is_given_and_cannot_leak_them(self, stage):
        agent = Agent(stage, in_turn(Say("", [("environment", {})]), Say("Done.")), TOOLS + 'env.GIVEN = "${MY}"')
        agent.run(MY=KEY, OTHER="x")
        (seen,) = agent.model.requests[-1].results
        assert "'GIVEN': '[secret]'" in seen and "OTHER" not in seen and not stage.on_disk(KEY)

    def test_a_misspelt_rule_or_a_missing_server_loses_nothing(self, stage):
        agent = Agent(stage, in_turn(Say("Done.")), TOOLS + "tools.pya.approval = true")
        text = agent.file.read_text()
        assert "line 10: the server tools has no tool pya; it has pay" in agent.run()["error"]["message"]
        agent.file.write_text(text.replace(sys.executable, "no-such-program"))
        assert "no-such-program: No such file" in agent.run()["error"]["message"]
        agent.file.write_text(text.replace("pya", "pay"))
        assert agent.run()["answer"] == "Done."

    def test_a_sub_agent_is_a_child_run_that_returns_only_its_summary(self, stage):
        main = in_turn(Say("", [("marker", {"task": "Mark a"})]), Say("Done."))
        child = in_turn(Say("", [mark("a")]), Say("It is marked."))
        rest = FILES + 'tools.edit_file.approval = true\n[agents.marker]\ndescription = "Marks"\nservers = ["files"]'
        agent = Agent(stage, lambda request: (main if request.task == TASK else child)(request), rest)
        (wait,) = re.findall(r"answer (\S+ question-\d+) .*true", agent.run()["error"]["message"])
        stage.cli("answer", *wait.split(), "true")
        assert agent.run()["spent"]["tokens"] == 440
        assert (agent.model.requests[-1].results, agent.marks()) == (["It is marked."], [1, 0, 0])
        assert "marker" not in agent.model.requests[1].tools

    def test_a_fork_sends_the_same_history_and_works_in_its_own_folder(self, stage):
        agent = Agent(stage, in_turn(Say("", [mark("a")]), Say("", [mark("b")]), Say("Done.")), FILES)
        agent.run()
        entries = map(json.loads, stage.cli("log", "r", "--json").splitlines())
        at = next(it["seq"] for it in entries if it["kind"] == "loop.checkpoint")
        stage.cli("fork", "r", "f", "--at", at, "--effects", "live")
        assert agent.run("f")["answer"] == "Done."
        _, original, _, forked, _ = agent.model.requests
        assert forked.raw.startswith(original.raw.removesuffix(b"]}")) and "work.f" in forked.messages[-1]["content"]
        assert (agent.marks(), agent.marks(stage.folder / "work.f")) == ([1, 1, 0], [1, 1, 0])

    def test_a_fork_does_not_repeat_the_effect_of_a_server_that_merely_knows_the_workspace(self, stage):
        rest = f'[workspace]\nfolder = "."\n{TOOLS}env.HERE = "${{workspace}}"'
        agent = Agent(stage, in_turn(Say("", [("pay", {"cents": 1})]), Say("Done.")), rest, model=f'key = "{KEY}"')
        agent.file = agent.file.rename(agent.work / "helper.toml")
        agent.run()
        entries = map(json.loads, stage.cli("log", "r", "--json").splitlines())
        stage.cli(
            "fork",
            "r",
            "f",
            "--at",
            next(it["seq"] for it in entries if it["kind"] == "loop.started"),
            "--effects",
            "live",
        )
        # This server keeps its notes in the original's folder, so the fork waits until it has them too.
        assert 'changed ["paid.jsonl"]' in only_wait(agent, "f")["detail"]["reason"]
        forks_notes = stage.folder / "work.f/paid.jsonl"
        forks_notes.write_text("1\n")
        assert agent.run("f")["answer"] == "Done."
        assert (agent.work / "paid.jsonl").read_text() == forks_notes.read_text() == "1\n" and not stage.on_disk(KEY)

    @pytest.mark.parametrize("rule", ["pya.approval", "pay.hidden"])
    def test_a_rule_that_is_added_in_mid_run_binds_or_is_refused(self, stage, rule):
        agent = Agent(stage, lambda request: Refuse(401), TOOLS)
        agent.run()
        agent.model.script = in_turn(Say("", [("pay", {"cents": 1})]), Say("Done."))
        agent.file.write_text(f"{agent.file.read_text()}tools.{rule} = true")
        assert ("no tool pya" in json.dumps(agent.run()), stage.notes("paid")) == (rule == "pya.approval", [])

    def test_cancelling_its_record_stops_it(self, stage):
        def script(request):
            stage.cli(
                "records", "cancel", json.loads(stage.cli("records", "--json"))["items"][0]["id"], "--reason", "No"
            )
            return Say("", [("nothing", {})])

        agent = Agent(stage, script)
        assert all("NOT completed" in agent.run()["error"]["message"] for _ in range(2))
        assert len(agent.model.requests) == 1

    def test_the_model_is_told_of_a_sub_agent_that_fails(self, stage):
        main = in_turn(Say("", [("other", {"task": "Try"})]), Say("Done."))
        agent = Agent(
            stage, lambda it: main(it) if it.task == TASK else Refuse(401), '[agents.other]\ndescription = ""'
        )
        assert agent.run()["answer"] == "Done." and "401" in agent.model.requests[-1].results[0]


class TestFiles:
    def test_a_bom_and_crlf_make_no_difference(self, stage):
        agent = Agent(stage, in_turn(Say("Done.")))
        text = agent.file.read_text().replace('"Be brief."', '"""\nBe\nbrief."""')
        for id, form in [("plain", text), ("windows", "\ufeff" + text.replace("\n", "\r\n"))]:
            agent.file.write_bytes(form.encode())
            agent.run(id)
        assert agent.model.requests[0].raw == agent.model.requests[1].raw

    @pytest.mark.parametrize(
        ("rest", "complaint"),
        [
            ("temprature = 1", "line 7: unknown field `temprature`"),
            ('key = "${NOT_SET}"', "line 7: the environment variable NOT_SET is not set"),
            ("[servers.a]\ncommand = ['x']\ntools.b.readonly = true", "line 9: unknown field `readonly`"),
            ("[servers.a]", "line 7: a server has either"),
            ("[servers.a]\ncommand = ['x', '${workspace}']", "line 8: ${workspace} needs a [workspace]"),
            ("[agents.a]\ndescription = ''\nservers = ['b']", "line 9: there is no [servers.b]"),
            ("[budget]\nusd = 5", "line 2: the budget is in dollars, and m has no known price"),
            ("extra.mcp_servers = [{ url = 'x' }]", "line 2: extra has the provider call a hosted MCP server"),
            ("extra.tools = [{ type = 'mcp' }]", "line 2: extra has the provider call a hosted MCP server"),
            ("extra.background = true", "line 2: extra.background has the provider"),
            ("extra.conversation = 'c'", "line 2: extra.conversation has the provider"),
            ("extra.model = 'dearer'", "line 2: the agent sets model itself"),
            ("price = { input = -1, output = 1 }", "line 7: the price of m must be"),
            (f"price.like = 'gpt-4o'\n{SUB_AGENT}", "line 10: m already has another price"),
            (f"extra.tools = [{{ container.network_policy.domain_secrets = ['{KEY}'] }}]", "line 2: extra lets"),
            ("[budget]\nusd = -5", "line 8: "),
            (f'key = "{KEY}', "line 7: "),
        ],
    )
    def test_a_fault_is_named_with_its_line_before_anything_is_stored(self, stage, rest, complaint):
        message = Agent(stage, in_turn(), rest).run()["error"]["message"]
        assert f"helper.toml, {complaint}" in message and KEY not in message and not stage.store.exists()

    def test_the_manuals_file_works(self, stage):
        agent = Agent(stage, in_turn(Say("Done.")))
        (text,) = re.findall(r"```toml\n(.*?)```", (Path(__file__).parents[3] / "docs/agent.md").read_text(), re.S)
        text = re.sub(r'\["npx".*filesystem"', '["mcp-server-filesystem"', text)
        agent.file.write_text(text.replace("[model]\n", f'[model]\nurl = "{agent.model.url}"\n'))
        assert agent.run()["answer"] == "Done." and "reader" in agent.model.requests[0].tools


@pytest.mark.parametrize("api", old.APIS)
class TestRunsOfTheFirstRelease:
    @pytest.fixture(autouse=True)
    def stored(self, stage):
        for name in ["ledger.db", "ledger.db.key"]:
            shutil.copyfile(old.HERE / name, stage.folder / name).chmod(0o600)

    def test_one_that_waits_in_the_middle_of_a_turn_goes_on_and_repeats_nothing(self, stage, api):
        agent, id = Agent(stage, lambda request: Say("Done."), old.REST, api, old.MODEL), f"{api}-waiting"
        stage.cli("answer", id, agent.show(id)["waits"][0]["id"], "true")
        assert (agent.run(id)["answer"], stage.notes("paid")) == ("Done.", [])
        (request,) = agent.model.requests
        assert request.results[:4] == ["paid 1", "Helped.", "paid 2", "é word THE END"]

    def test_one_that_failed_sends_the_same_bytes_again(self, stage, api):
        agent, id = Agent(stage, lambda request: Say("Done."), old.REST, api, old.MODEL), f"{api}-summarising"
        assert (agent.run(id)["answer"], stage.notes("paid")) == ("Done.", [])
        assert old.digest(agent.model.requests[0]) == json.loads((old.HERE / "last_requests.json").read_text())[id]
