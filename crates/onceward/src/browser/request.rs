//! What the two protocols' requests have in common.

use onceward_core::{Error, Json, Limits, Result, Seq};

use super::MAX_REQUEST_BYTES;

/// A reader who may answer questions.
#[derive(Clone, Debug)]
pub struct Answerer {
    /// Their name.
    pub name: String,
    /// Whether the caller must say that it answers on their behalf.
    pub is_represented: bool,
    /// The one question that they may answer, if they are held to one.
    pub only: Option<String>,
}

impl Answerer {
    /// Whether the question `wait` is theirs to see. It is the engine that rules on their answer.
    pub(super) fn is_asked(&self, wait: &str, approvers: &[String], is_for_staff: bool) -> bool {
        let is_meant = self.only.as_deref().map_or(!is_for_staff, |only| only == wait);
        is_meant && (approvers.is_empty() || approvers.contains(&self.name))
    }
}

/// What a client asks for. The rest of its history is its own affair, and is neither believed nor stored.
#[derive(Debug, Default)]
pub(super) struct Asked {
    pub(super) answers: Vec<Answering>,
    pub(super) message: Option<Message>,
    /// The message whose reply it has begun to read, if it is going on with one.
    pub(super) reply: Option<Seq>,
}

#[derive(Debug)]
pub(super) struct Message {
    pub(super) key: String,
    pub(super) text: String,
}

#[derive(Debug)]
pub(super) struct Answering {
    pub(super) wait: String,
    pub(super) answer: Json,
    pub(super) reason: Option<String>,
    /// Whether the client only wants to be rid of the question, so that it is no error if that has closed.
    pub(super) is_dismissal: bool,
}

impl Answering {
    /// Reads an object with `approved`, and perhaps a `reason`.
    pub(super) fn approval(wait: &str, given: &Json) -> Result<Self> {
        let unclear = || Error::Invalid(format!("the response to approval {wait:.64} needs `approved`: true or false"));
        let answer = given["approved"].as_bool().ok_or_else(unclear)?.into();
        let reason = given["reason"].as_str().map(str::to_owned);
        Ok(Self { wait: wait.to_owned(), answer, reason, is_dismissal: false })
    }

    pub(super) fn question(wait: &str, answer: &Json) -> Self {
        Self { wait: wait.to_owned(), answer: answer.clone(), reason: None, is_dismissal: false }
    }
}

impl Message {
    /// Reads a user's message, whose `content` is text or a list of parts.
    pub(super) fn read(id: &Json, content: &Json) -> Result<Self> {
        let key = id.as_str().filter(|id| !id.is_empty()).ok_or_else(|| {
            Error::Invalid("the last message needs an `id`, by which a repeat of it is known".to_owned())
        })?;
        let text_of = |part: &Json| match (part["type"].as_str(), part["text"].as_str()) {
            (Some("text"), Some(text)) => Ok(text.to_owned()),
            (kind, _) => Err(Error::Invalid(format!(
                "the message was not sent, as it has a part of type {:.32} and only text can be passed on; upload \
                 files elsewhere, and refer to them in the text",
                kind.unwrap_or("unknown")
            ))),
        };
        let text = match content {
            Json::String(text) => text.clone(),
            Json::Array(parts) if !parts.is_empty() => {
                parts.iter().map(text_of).collect::<Result<Vec<_>>>()?.join("\n")
            }
            _ => return Err(Error::Invalid("the last message has no text".to_owned())),
        };
        Ok(Self { key: key.to_owned(), text })
    }
}

/// A request's body, which is an object with a list of `messages`.
pub(super) fn parse(body: &str, limits: &Limits) -> Result<Json> {
    if body.len() > MAX_REQUEST_BYTES {
        return Err(Error::Invalid(format!("the body is over {MAX_REQUEST_BYTES} bytes; send fewer old messages")));
    }
    limits.check_parts_of_text("the body", body)?;
    let body: Json = serde_json::from_str(body).map_err(|it| Error::Invalid(format!("the body is not JSON: {it}")))?;
    match body["messages"].is_array() {
        true => Ok(body),
        false => Err(Error::Invalid("the body must be an object with a list of `messages`".to_owned())),
    }
}

pub(super) fn items(json: &Json) -> &[Json] {
    json.as_array().map_or(&[], Vec::as_slice)
}

/// The id by which clients know the reply to `message`. The ids of its parts are this, a hyphen and more.
pub(super) fn reply_id(message: Seq) -> String {
    format!("reply-{message}")
}

/// The message whose reply has this id, or has a part with it.
pub(super) fn reply_in(id: &Json) -> Option<Seq> {
    id.as_str()?.strip_prefix("reply-")?.split('-').next()?.parse().ok().map(Seq)
}
