//! Replacing a long history by the model's own summary of it.
//!
//! Usually this is done in good time, with one more message at the end of the history. If the provider has already
//! found the history too long, that request cannot be made. Nor can the history be trimmed, since signed reasoning is
//! valid only after the very messages that it followed. So the model then reads it as plain text, a piece at a time.

use onceward::{Context, History, Json, Result};

use crate::asking::{Heard, Purpose};
use crate::conversation::Conversation;
use crate::model::from_user;

const SUMMARISE: &str = "This conversation is about to be replaced by your summary of it. Call no tool. Write down all \
    that you need in order to finish the task: what is done and must not be done again, what you found, and what is next.";
const SUMMARISE_PIECE: &str = "You were working on the task below, and the log of your work grew too long, so you are \
    reading it in pieces. Rewrite your summary so that it covers this piece too. Write down, briefly, all that you need \
    in order to finish the task: what is done and must not be done again, what you found, and what is next.";
/// If a piece of this size overflows, then the piece is not what is too long.
const MIN_PIECE_BYTES: usize = 256;
/// Fields that only the provider can read.
const OPAQUE: [&str; 7] = [
    "signature",
    "encrypted_content",
    "encrypted_index",
    "data",
    "extra_content",
    "reasoning_details",
    "thinking_blocks",
];

impl Conversation<'_> {
    /// The message that takes the place of a history which is nearly too long.
    pub(crate) async fn summarise(&self, cx: &Context, messages: &History<Json>) -> Result<Json> {
        let mut asking = messages.clone();
        asking.push(&from_user(SUMMARISE))?;
        match self.ask(cx, &asking, Purpose::Summary).await? {
            Heard::Reply(reply) => Ok(self.restart(&reply.text)),
            Heard::Overflow { .. } => self.summarise_in_pieces(cx, messages).await,
        }
    }

    /// The message that takes the place of a history which is too long. A piece that overflows is halved.
    pub(crate) async fn summarise_in_pieces(&self, cx: &Context, messages: &History<Json>) -> Result<Json> {
        let log =
            messages.to_vec()?.iter().map(|message| readable(message, 2).to_string()).collect::<Vec<_>>().join("\n");
        // The pieces follow only from what is on record, so that a resumed run cuts the same ones whatever its file says.
        let (mut rest, mut summary, mut size) = (log.as_str(), "Nothing yet.".to_owned(), log.len() / 2 + 4);
        while !rest.is_empty() {
            size = size.max(MIN_PIECE_BYTES);
            let (piece, after) = rest.split_at((0..=size).rev().find(|end| rest.is_char_boundary(*end)).unwrap_or(0));
            let request = format!(
                "{SUMMARISE_PIECE}\n\n# The task\n{}\n\n# Your summary so far\n{summary}\n\n# The next piece\n{piece}",
                self.task
            );
            let asking = History::of(&[from_user(&request)])?;
            match self.ask(cx, &asking, Purpose::Piece { is_smallest: size == MIN_PIECE_BYTES }).await? {
                Heard::Reply(reply) => (summary, rest) = (reply.text, after),
                Heard::Overflow { .. } => size = piece.len() / 2,
            }
        }
        Ok(self.restart(&summary))
    }

    fn restart(&self, summary: &str) -> Json {
        let task = self.task;
        from_user(&format!(
            "{task}\n\nYou have already begun this. Here is your own summary of the work so far:\n\n{summary}"
        ))
    }
}

/// A message without its opaque fields, down to `depth` lists of blocks. A call's arguments are not in one, and stay.
fn readable(message: &Json, depth: u32) -> Json {
    let Some(fields) = message.as_object() else { return message.clone() };
    let inner = |value: &Json| match value {
        Json::Array(blocks) if depth > 0 => blocks.iter().map(|block| readable(block, depth - 1)).collect(),
        other => other.clone(),
    };
    let kept = fields.iter().filter(|(field, _)| !OPAQUE.contains(&field.as_str()));
    Json::Object(kept.map(|(field, value)| (field.clone(), inner(value))).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_history_is_read_without_its_signatures_but_with_all_of_a_calls_arguments() {
        let call = json!({"type": "tool_use", "input": {"data": "x", "signature": "Ada"}});
        let message = json!({"content": [{"thinking": "hm", "signature": "AAAA"}, call], "reasoning_details": []});
        assert_eq!(readable(&message, 2), json!({"content": [{"thinking": "hm"}, call]}));
    }
}
