"""`onceward agent` against what real providers send and refuse."""

import json
import sys

import jsonschema
import pytest
from openai.types.responses import FunctionToolParam, ResponseInputItemParam
from pydantic import TypeAdapter

from models import Refuse, Say, in_turn
from no_code import TASK, TOOLS, Agent, on_each_api, one_by_one
from stage import PROGRAMS

# No server has this tool, so the model is answered at once.
CALL = [("nothing", {})]
TOO_LONG = {"type": "response.failed", "response": {"status": "failed", "error": {"code": "context_length_exceeded"}}}


def ending(reason, text="", calls=(), **fields):
    """A reply that stops for this reason."""

    def edit(events):
        for event in events:
            if event.get("type") == "message_delta":
                event["delta"] = {"stop_reason": reason} | fields
            elif event.get("type") == "response.completed":
                event["type"] = "response.incomplete"
                event["response"] |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
            elif event.get("choices") and event["choices"][0]["finish_reason"]:
                event["choices"][0]["finish_reason"] = reason
        return events

    return Say(text, list(calls), edit=edit)


def after(*deltas):
    """Starts a stream of chat completions with these."""
    return lambda events: [events[0] | {"choices": [{"index": 0, "delta": it}]} for it in deltas] + events


class TestResponses:
    def test_nothing_is_stored_and_the_reasoning_goes_back_whole(self, stage):
        agent = Agent(stage, in_turn(Say("Paying.", [("pay", {"cents": 1})]), Say("Done.")), TOOLS, "responses")
        assert (agent.run()["answer"], stage.notes("paid")) == ("Done.", [1])
        body = agent.model.requests[-1].body
        kinds = [it.get("type") or it["role"] for it in body["input"]]
        assert kinds == ["system", "user", "reasoning", "message", "function_call", "function_call_output"]
        assert (body["store"], body["input"][2]["encrypted_content"], "include" in body) == (False, "c2ln==", False)
        TypeAdapter(list[ResponseInputItemParam]).validate_python(body["input"])
        assert {it["strict"] for it in TypeAdapter(list[FunctionToolParam]).validate_python(body["tools"])} == {False}

    def test_reasoning_that_has_only_an_id_is_not_sent_back(self, stage):
        def unencrypted(events):
            return json.loads(json.dumps(events).replace('"c2ln=="', "null"))

        agent = Agent(stage, in_turn(Say("", CALL, edit=unencrypted), Say("Done.")), api="responses")
        assert agent.run()["answer"] == "Done." and b'"id"' not in agent.model.requests[-1].raw

    def test_a_run_keeps_the_api_that_it_began_on(self, stage):
        agent = Agent(stage, one_by_one(Say("", CALL), Refuse(401), Say("Done.")), api="responses")
        agent.run()
        text = agent.file.read_text()
        agent.file.write_text(text.replace('"responses"', '"openai"'))
        assert 'written for api = "responses"' in agent.run()["error"]["message"]
        agent.file.write_text(text.replace('api = "responses"', ""))
        assert agent.run()["answer"] == "Done." and "input" in agent.model.requests[-1].body


class TestEndings:
    @on_each_api
    def test_a_reply_that_ends_for_an_unknown_reason_is_asked_for_again(self, stage, api):
        script = one_by_one(ending("out_of_cheese", "I will", [("pay", {"cents": 1})]), Say("Done."))
        report = Agent(stage, script, TOOLS, api).run()
        assert (report["answer"], stage.notes("paid")) == ("Done.", [])

    @on_each_api
    def test_a_refusal_fails_the_run_with_none_of_its_calls_made(self, stage, api):
        refusal = ending("refusal" if api == "anthropic" else "content_filter", "", [("pay", {"cents": 1})] * 2)
        agent = Agent(stage, in_turn(refusal), TOOLS, api)
        assert "refused" in agent.run()["error"]["message"]
        assert (len(agent.model.requests), stage.notes("paid")) == (1, [])

    def test_a_refusal_in_words_is_not_the_answer(self, stage):
        agent = Agent(stage, in_turn(Say(edit=after({"refusal": "I cannot."}))))
        assert "refused" in agent.run()["error"]["message"]

    def test_a_paused_reply_is_sent_back_and_continued(self, stage):
        paused = ending("pause_turn", "It is ", container={"id": "box"})
        # So small a context would have any other history summarised.
        model = "context = 100\nextra.tools = [{ type = 'web_search_20250305', name = 'web_search' }]"
        agent = Agent(stage, in_turn(paused, Say("sunny.")), "[agents.other]\ndescription = ''", "anthropic", model)
        assert agent.run()["answer"] == "It is sunny."
        _, continued = agent.model.requests
        assert [it["type"] for it in continued.messages[-1]["content"]] == ["thinking", "text"]
        assert (continued.body["container"], continued.tools) == ("box", ["other", "web_search"])

    def test_a_reply_is_not_paused_for_ever(self, stage):
        agent = Agent(stage, lambda request: ending("pause_turn", "Hm."), api="anthropic")
        assert "paused one reply more than 20 times" in agent.run()["error"]["message"]


class TestWhatIsSent:
    def test_reasoning_and_signatures_go_back_and_other_streamed_fields_do_not(self, stage):
        detail = {"type": "reasoning.text", "index": 0}
        edit = after(
            {"channel": "analysis", "reasoning": "H", "reasoning_details": [detail | {"text": "H"}]},
            {"channel": "analysis", "reasoning": "m.", "reasoning_details": [detail | {"text": "m."}]},
            {"reasoning_content": "Hm.", "annotations": [], "reasoning_details": [detail | {"signature": "s"}]},
        )
        agent = Agent(stage, in_turn(Say("", CALL, edit=edit), Say("Done.")))
        agent.run()
        call = {"id": "call_0", "type": "function", "function": {"name": "nothing", "arguments": "{}"}}
        assert agent.model.requests[-1].messages[1] == {
            "role": "assistant",
            "content": "",
            "reasoning": "Hm.",
            "reasoning_content": "Hm.",
            "reasoning_details": [detail | {"text": "Hm.", "signature": "s"}],
            "tool_calls": [call | {"extra_content": {"signature": "c2ln=="}}],
        }

    @on_each_api
    def test_schemas_are_loosened_to_what_providers_accept(self, stage, api):
        def choice(kind, **more):
            return {"properties": {"kind": {"const": kind}} | more, "required": ["kind", *more]}

        same_as_text = {"$ref": "#/oneOf/0/properties/text"}
        schemas = {
            "bare": {"type": "object"},
            "either": {"oneOf": [choice("a", text={"type": "string"}), choice("b", url=same_as_text)]},
            "both": {
                "allOf": [{"$ref": "#/$defs/a"}, choice("a", list={"type": "array"})],
                "$defs": {"a": choice("a")},
            },
            "circle": {"anyOf": [{"$ref": "#"}, {"$ref": "#"}]},
        }
        command = json.dumps([sys.executable, str(PROGRAMS / "listed_tools.py"), json.dumps(schemas)])
        agent = Agent(stage, in_turn(Say("Done.")), f"[servers.listed]\ncommand = {command}", api)
        agent.run()
        tools = [it.get("function", it) for it in agent.model.requests[0].body["tools"]]
        sent = {it["name"]: it.get("parameters") or it["input_schema"] for it in tools}
        assert all(it["type"] == "object" and not {"anyOf", "oneOf", "allOf"} & set(it) for it in sent.values())
        assert (sent["either"]["required"], sent["both"]["required"]) == (["kind"], ["kind", "list"])
        assert '"required":["kind","url"]' in sent["either"]["description"]
        calls = [{"kind": "a", "text": "x"}, {"kind": "b", "url": "x"}, {"kind": "b", "url": 1}, {"kind": "c"}]
        assert list(map(jsonschema.Draft202012Validator(sent["either"]).is_valid, calls)) == [True, True, False, False]
        if api == "anthropic":
            assert sent["bare"] == schemas["bare"], "signed thinking is valid only with the tools that it was given"
        else:
            assert (sent["bare"]["properties"], sent["both"]["properties"]["list"]["items"]) == ({}, {})


class TestOverflows:
    @pytest.mark.parametrize(
        ("api", "overflow"),
        [
            ("openai", Refuse(400, "request (9000 tokens) exceeds the available context size (1000 tokens)")),
            ("responses", Say(edit=lambda events: [events[0], TOO_LONG])),
            ("anthropic", Refuse(400, "prompt is too long: 9000 tokens > 1000 maximum")),
            ("anthropic", ending("model_context_window_exceeded", "So", [("pay", {"cents": 2})])),
        ],
    )
    def test_a_history_that_does_not_fit_is_read_in_pieces_and_summarised(self, stage, api, overflow):
        pieces = []

        def script(request):
            if len(request.raw) > 6000:
                return overflow
            if not request.tools:
                assert f"Summary {len(pieces)}." in request.task or not pieces
                pieces.append(request.task.partition("# The next piece\n")[2])
                return Say(f"Summary {len(pieces)}.")
            if request.task == TASK:
                return Say("", [("pay", {"cents": 1}), ("recite", {"times": 2000})])
            return Say(request.task.splitlines()[-1])

        assert Agent(stage, script, TOOLS, api).run()["answer"] == f"Summary {len(pieces)}."
        log = "".join(pieces)
        assert (log.count("é word "), "paid 1" in log, "c2ln==" in log, stage.notes("paid")) == (2000, True, False, [1])

    @pytest.mark.parametrize("fits", [0, 1])
    def test_if_no_summary_would_help_the_run_fails_until_the_model_has_room(self, stage, fits):
        too_long = Refuse(400, "This model's maximum context length is 10 tokens")
        agent = Agent(stage, lambda request: too_long if len(agent.model.requests) > fits else Say("", CALL))
        assert "a model with a larger context" in agent.run()["error"]["message"]
        agent.model.script = lambda request: Say("Done.")
        assert agent.run()["answer"] == "Done."

    @pytest.mark.parametrize("bad", [Say("I have pa", cut_off=True), Say("Let me look.", CALL)], ids=["cut", "calls"])
    def test_what_is_not_a_whole_summary_never_replaces_the_history(self, stage, bad):
        script = one_by_one(Say("", CALL, input=3000), bad, Say("All of it."), Say("Done."))
        agent = Agent(stage, script, model="context = 4000\nretries = 0")
        assert "summary" in agent.run()["error"]["message"]
        assert agent.run()["answer"] == "Done."
        _, first, again, last = agent.model.requests
        assert first.raw == again.raw and last.task.endswith("All of it.")
