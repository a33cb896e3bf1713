//! Our own shape, into which an adapter puts what its framework has made of a reply.
//!
//! ```json
//! {"model": "gpt-4o-2024-08-06", "text": "…", "tool_calls": [{"id": "1", "name": "pay", "arguments": {}}],
//!  "finish": "tool_calls", "streamed": false, "usage": {"input": 100, "output": 20}}
//! ```
//!
//! `finish` is the provider's own word where the framework has kept it. `streamed` says that the reply is a real
//! provider's stream, which must have one. `usage` may also have `total`, and the other counts of [`Tokens`]. Any part of
//! it that is counted apart, such as a compaction, is in `more_usage`: a list of the same, each perhaps with a `model`.
//!
//! Frameworks make up a good reason for some of OpenAI's responses that did not end well. So `response` has such a reply
//! in its own shape, or as much of its `status`, `incomplete_details` and `output` as was kept.

use onceward_core::Json;

use super::content::{self, count, items, string};
use super::{Ending, Reply, chat, responses};
use crate::Tokens;

pub(super) fn reply(reply: &Json) -> Reply {
    let parts = [&reply["usage"]].into_iter().chain(items(&reply["more_usage"]));
    let own = responses::whole(&reply["response"], &Json::Null).finish_reason;
    Reply {
        model: string(&reply["model"]),
        message: chat::message(reply),
        finish_reason: own.filter(|it| Ending::of(it) != Ending::Complete).or(string(&reply["finish"])),
        is_streamed: reply["streamed"] == true,
        usage: parts.map(|usage| (string(&usage["model"]), tokens(usage))).collect(),
    }
}

fn tokens(usage: &Json) -> Tokens {
    Tokens {
        cache_read: count(&usage["cache_read"]),
        cache_write: count(&usage["cache_write"]),
        cache_write_1h: count(&usage["cache_write_1h"]),
        input_audio: count(&usage["input_audio"]),
        output_audio: count(&usage["output_audio"]),
        web_searches: count(&usage["web_searches"]),
        file_searches: count(&usage["file_searches"]),
        code_executions: count(&usage["code_executions"]),
        ..content::tokens(&usage["input"], &usage["output"], &usage["total"])
    }
}
