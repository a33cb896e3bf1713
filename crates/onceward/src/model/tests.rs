use serde_json::json;

use super::*;

fn read(answer: Json) -> (Reading, Exchange, Option<Usage>) {
    Answer::deserialize(answer).unwrap().read()
}

fn dollars(answer: Json) -> String {
    read(answer).2.unwrap().usd.unwrap().to_string()
}

fn claude(usage: Json) -> Json {
    let reply = json!({"content": [], "stop_reason": "end_turn", "usage": usage});
    json!({"api": "anthropic", "request": {"model": "claude-sonnet-4-6"}, "reply": reply})
}

#[test]
fn one_conversation_looks_the_same_in_each_api() {
    let arguments = r#"{"order":7}"#;
    let call = json!({"id": "c", "type": "function", "function": {"name": "pay", "arguments": arguments}});
    let chat = json!({"messages": [
        {"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Pay."},
        {"role": "assistant", "content": "Paying.", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "paid"},
    ]});
    let responses = json!({"instructions": "Be brief.", "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Pay."}]}, {"type": "reasoning", "summary": []},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Paying."}]},
        {"type": "function_call", "call_id": "c", "name": "pay", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c", "output": "paid"},
    ]});
    let said = json!([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Paying."},
        {"type": "tool_use", "id": "c", "name": "pay", "input": {"order": 7}}]);
    let anthropic = json!({"system": "Be brief.", "messages": [
        {"role": "user", "content": "Pay."}, {"role": "assistant", "content": said},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "paid"}]},
    ]});
    let expected = json!([
        {"role": "system", "text": "Be brief."}, {"role": "user", "text": "Pay."},
        {"role": "assistant", "text": "Paying.", "tool_calls": [{"id": "c", "name": "pay", "arguments": arguments}]},
        {"role": "tool", "text": "paid", "tool_call_id": "c"},
    ]);
    let neutral = json!({"messages": expected});
    for (api, request) in [("chat", chat), ("responses", responses), ("anthropic", anthropic), ("neutral", neutral)] {
        assert_eq!(json!(read(json!({"api": api, "request": request})).1.messages), expected, "{api}");
    }
}

#[test]
fn a_reply_is_usable_only_for_a_known_good_reason() {
    let is_usable = |finish: &str, calls: usize, whole: bool| {
        let reply = json!({"finish": finish, "tool_calls": vec![json!({"name": "pay"}); calls]});
        read(json!({"api": "neutral", "request": {}, "reply": reply, "whole": whole})).0.objection.is_none()
    };
    assert!(["stop", "STOP", "tool-calls", "pause_turn"].iter().all(|it| is_usable(it, 1, true)));
    assert!(!["error", "insufficient_system_resource", "other"].iter().any(|it| is_usable(it, 0, false)));
    for finish in ["length", "refusal"] {
        assert_eq!(
            [is_usable(finish, 0, false), is_usable(finish, 1, false), is_usable(finish, 0, true)],
            [true, false, false]
        );
    }
}

#[test]
fn a_stream_that_just_stops_is_broken_and_its_ceiling_stands() {
    let streams = [
        ("chat", json!([{"choices": [{"delta": {"content": "I"}}], "usage": {"prompt_tokens": 9}}])),
        ("responses", json!([{"type": "response.created", "response": {"status": "in_progress"}}])),
        ("anthropic", json!([{"type": "message_start", "message": {"usage": {"input_tokens": 9}}}])),
    ];
    for (api, events) in streams {
        let (reading, _, usage) = read(json!({"api": api, "request": {"model": "gpt-4o"}, "events": events}));
        assert_eq!((reading.ending, usage), (Ending::Broken, None), "{api}");
    }
}

#[test]
fn long_cache_writes_compaction_and_searches_are_charged() {
    let written = |lasting: u64| json!({"input_tokens": 0, "cache_creation_input_tokens": 100_000, "cache_creation": {"ephemeral_1h_input_tokens": lasting}});
    assert_eq!([dollars(claude(written(0))), dollars(claude(written(100_000)))], ["0.375", "0.60"]);
    let iterations =
        json!([{"type": "compaction", "input_tokens": 100_000}, {"type": "message", "output_tokens": 1000}]);
    assert_eq!(dollars(claude(json!({"output_tokens": 1000, "iterations": iterations}))), "0.315");
    assert_eq!(dollars(claude(json!({"output_tokens": 1000, "server_tool_use": {"web_search_requests": 3}}))), "0.045");
}

#[test]
fn audio_is_charged_at_its_own_price() {
    let audio = json!({"audio_tokens": 10_000});
    let usage = json!({"prompt_tokens": 10_000, "completion_tokens": 10_000, "prompt_tokens_details": audio, "completion_tokens_details": audio});
    assert_eq!(dollars(json!({"api": "chat", "request": {"model": "gpt-audio"}, "reply": {"usage": usage}})), "0.96");
}

#[test]
fn a_limit_on_output_is_any_positive_number() {
    let limit = |given: Json| Request::deserialize(json!({"max_output_tokens": given})).unwrap().max_output_tokens;
    assert_eq!([json!(100.0), json!(-1), json!("inf"), json!(null)].map(limit), [Some(100), None, None, None]);
}

#[test]
fn an_inline_image_that_is_sent_as_text_is_counted_as_text() {
    let address = format!("data:image/png;base64,{}", "A".repeat(100_000));
    assert!(most_tokens(&json!({"image_url": {"url": address}})) < 10_000);
    assert!(most_tokens(&json!({"role": "tool", "content": address})) > 100_000);
}

#[test]
fn only_the_end_of_a_long_conversation_is_kept() {
    let messages: Vec<_> = (0..1000).map(|n| json!({"role": "user", "content": n.to_string()})).collect();
    let exchange = read(json!({"api": "chat", "request": {"messages": messages}})).1.shortened();
    assert_eq!((exchange.omitted, exchange.messages.len(), exchange.messages[0].text.as_str()), (800, 200, "800"));
}
