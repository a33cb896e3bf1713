//! A reply as the streams that browsers' chat clients read: the AI SDK's UI message stream, and AG-UI.
//!
//! ```text
//! request ── decode ──▶ a message or answers ──▶ the conversation
//!                                                     │ chunks, and the journal's calls
//! events ◀── encode ── what has changed ◀── parts ◀───┘
//! ```
//!
//! Nothing is kept between requests. Each response works out the reply's [parts](transcript::Part) from the start, and
//! makes the client show exactly those, whatever it showed before. So reconnecting is just asking again.
//!
//! While the parts only grow, an encoder sends what is new. After a crash, a step runs again and its earlier text is
//! void. The encoder then has the client drop what it shows, and sends the parts that stand.

mod ag_ui;
mod ai_sdk;
mod own_route;
mod relay;
mod request;
mod tools;
mod transcript;

use onceward_core::{Error, Limits, Result, Seq};

pub use self::relay::{Chat, Relay, Source};
pub use self::request::Answerer;
use self::request::Asked;
use self::transcript::Part;

/// The most that a request may have. Clients send their whole copy of the history each time.
pub const MAX_REQUEST_BYTES: usize = 8 << 20;

/// What a client speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// The Vercel AI SDK's UI message stream.
    AiSdk,
    /// AG-UI, as server-sent events.
    AgUi,
}

impl std::str::FromStr for Protocol {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "ai-sdk" => Ok(Self::AiSdk),
            "ag-ui" => Ok(Self::AgUi),
            _ => Err(Error::Invalid(format!("there is no protocol {name:?}"))),
        }
    }
}

impl Protocol {
    /// The headers of a response that has a stream.
    pub fn headers(self) -> Vec<(&'static str, &'static str)> {
        let always =
            [("content-type", "text/event-stream"), ("cache-control", "no-store"), ("x-accel-buffering", "no")];
        always.into_iter().chain((self == Self::AiSdk).then_some(("x-vercel-ai-ui-message-stream", "v1"))).collect()
    }

    /// What a request asks for, and the encoder of its response.
    fn decode(self, body: Option<&str>, limits: &Limits) -> Result<(Asked, Box<dyn Encoder>)> {
        let parse = |body| request::parse(body, limits);
        Ok(match (self, body) {
            (Self::AiSdk, None) => (Asked::default(), Box::new(ai_sdk::Encoder::default())),
            (Self::AiSdk, Some(body)) => (ai_sdk::decode(parse(body)?)?, Box::new(ai_sdk::Encoder::default())),
            (Self::AgUi, body) => {
                let (asked, encoder) = ag_ui::decode(parse(body.unwrap_or("{}"))?)?;
                (asked, Box::new(encoder))
            }
        })
    }
}

/// The HTTP status for an error that is the client's to mend. Other errors are not for a browser to see.
pub fn status_of(error: &Error) -> Option<u16> {
    match error {
        Error::Unauthorized(_) => Some(401),
        Error::Forbidden(_) => Some(403),
        Error::NotFound(_) => Some(404),
        Error::Conflict(_) | Error::Busy(_) | Error::Cancelled(_) | Error::Expired(_) => Some(409),
        Error::Erased(_) => Some(410),
        Error::Invalid(_) | Error::InvalidField { .. } => Some(422),
        _ => None,
    }
}

/// A response for a user's own route.
pub struct Response {
    /// Its HTTP status.
    pub status: u16,
    /// Its headers.
    pub headers: Vec<(&'static str, &'static str)>,
    /// Its body, unless that is a stream.
    pub text: String,
    /// Its stream.
    pub relay: Option<Relay>,
}

/// Like [`Relay::open`], but what is wrong with the request becomes a response too.
pub async fn respond(chat: Chat, protocol: Protocol, body: Option<&[u8]>) -> Result<Response> {
    let opened = match body.map(str::from_utf8).transpose() {
        Ok(body) => Relay::open(chat, protocol, body).await,
        Err(_) => Err(Error::Invalid("the body must be UTF-8".to_owned())),
    };
    Ok(match opened {
        Ok(None) => Response { status: 204, headers: Vec::new(), text: String::new(), relay: None },
        Ok(relay) => Response { status: 200, headers: protocol.headers(), text: String::new(), relay },
        Err(error) => {
            let Some(status) = status_of(&error) else { return Err(error) };
            let text = serde_json::json!({"status": status, "code": error.code(), "detail": error.to_string()});
            let headers = vec![("content-type", "application/problem+json"), ("x-content-type-options", "nosniff")];
            Response { status, headers, text: text.to_string(), relay: None }
        }
    })
}

/// Why a response ends.
#[derive(Clone, Debug, PartialEq)]
enum Ending {
    Replied,
    /// Some of its parts have questions, which the next request is to answer.
    Asking,
    Interrupted,
    Failed {
        code: String,
        message: String,
    },
}

/// Writes the events of one response.
trait Encoder: Send + Sync {
    /// Begins the reply to `message`, or else an empty response.
    fn start(&mut self, message: Option<Seq>, out: &mut Events);
    /// Makes the client show `parts`.
    fn show(&mut self, parts: Vec<Part>, out: &mut Events);
    /// Tells the client the kinds of wait that the reply is held up by. With none, it is moving again.
    fn waiting(&mut self, kinds: &[String], out: &mut Events);
    fn end(&mut self, ending: Ending, out: &mut Events);
}

/// Server-sent events.
#[derive(Default)]
struct Events(String);

impl Events {
    /// JSON has no line break outside its strings, and escapes those inside.
    fn add(&mut self, event: impl std::fmt::Display) {
        self.0.extend(["data: ", &event.to_string(), "\n\n"]);
    }
}
