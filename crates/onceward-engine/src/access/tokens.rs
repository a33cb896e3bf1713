//! Making tokens, and telling who bears one. `confine` holds the bearer to what the token says.
//!
//! A token is `owt_LEDGER.CLAIMS.MAC`, and a link's is the same with `owl_`. The MAC is the ledger's keyed hash of all
//! that comes before it, and nothing in the claims is read until it has been checked.

use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use onceward_core::access::token::{Ability, Claims, DEFAULT_LIFE, LONGEST_LIFE, Maker};
use onceward_core::access::{Caller, Right};
use onceward_core::run::{Answering, Phase, Run};
use onceward_core::{Digest, Error, Millis, Result, RunId, Value, Wait, json};
use onceward_protocol::{MakeToken, TokenView};
use subtle::ConstantTimeEq;

use crate::{Engine, random};

/// What a signed text is for. One kind never passes for the other.
#[derive(Clone, Copy)]
pub(crate) struct Kind {
    pub(crate) prefix: &'static str,
    noun: &'static str,
}

pub(crate) const TOKEN: Kind = Kind { prefix: "owt_", noun: "token" };
pub(crate) const LINK: Kind = Kind { prefix: "owl_", noun: "link" };

impl Engine {
    pub(crate) async fn make_token(&self, MakeToken { run, can, expires, wait, by }: MakeToken) -> Result<TokenView> {
        let (can, life) = (Ability::parse_all(&can)?, expires.unwrap_or(DEFAULT_LIFE));
        if !(Millis(1)..=LONGEST_LIFE).contains(&life) {
            return Err(Error::field("/expires", "a token must last for more than zero, and for 24 hours at most"));
        }
        by.as_deref().map(|by| self.limits.check_name("answerer's name", by)).transpose()?;
        let name = self.caller.name.clone();
        let maker = match self.bearer {
            Some(len) => Maker::Key(name, len),
            None => Maker::Local(name),
        };
        let (id, expires) = (u64::from_le_bytes(random::bytes()?), self.clock.now() + life);
        let claims = Claims { id, maker, run, can, expires, wait, by, since: None };
        claims.check_maker(&self.caller, &self.look_at(&claims.run, |run| run.starter.clone()).await?)?;
        if let Some(wait) = &claims.wait {
            let (run, wait) = Wait::locate(claims.run.clone(), wait);
            if !self.look_at(&run, |state| self.would_take_answer(state, &wait, claims.by.as_deref())).await?? {
                return Err(Error::NotFound(format!("run {run} has no open question {wait:?}")));
            }
        }
        Ok(TokenView { token: self.sign_claims(TOKEN, &claims)?, expires })
    }

    /// Looks at a run that must exist, and be the caller's to read.
    pub(super) async fn look_at<T>(&self, id: &RunId, look: impl Fn(&Run) -> T) -> Result<T> {
        let if_visible = |run: &Run| {
            let is_there = run.phase != Phase::Absent && run.erased.is_none();
            (is_there && self.caller.reaches(Right::ReadRuns, &run.starter)).then(|| look(run))
        };
        match self.runs.read(self, id.journal(), if_visible).await? {
            Some(seen) => Ok(seen),
            None => Ok(look(&self.existing(id).await?.run.state)),
        }
    }

    /// Whether the question `wait` is open. It is an error if the caller may not answer it on behalf of `by`.
    pub(super) fn would_take_answer(&self, run: &Run, wait: &str, by: Option<&str>) -> Result<bool> {
        let answering = Answering { answer: &Value::default(), caller: &self.caller, by, reason: None };
        Ok(run.is_asking(wait) && run.answer(wait, answering, |_, _, _| Ok(None))?.is_some())
    }

    /// The engine as the bearer of `token` has it.
    pub(super) async fn admit_token(&self, token: &str) -> Result<Self> {
        let claims = self.read_claims(TOKEN, token)?;
        claims.check_time(self.clock.now())?;
        let ended = || Error::Unauthorized("the key that made the token has been replaced or revoked".to_owned());
        let (caller, bearer) = match &claims.maker {
            Maker::Key(name, made_at) => {
                let (len, key) = self.api_key_and_len(name).await?;
                (key.caller(name).filter(|_| len == *made_at).ok_or_else(ended)?, Some(len))
            }
            Maker::Local(name) => (Caller::local(name), None),
            Maker::Webhook(..) => return Err(Error::internal("a webhook has made a token")),
        };
        Ok(Self { caller, bearer, is_remote: true, token: Some(Arc::new(claims)), ..self.clone() })
    }

    pub(super) fn sign_claims(&self, kind: Kind, claims: &Claims) -> Result<String> {
        let signed = format!("{}{}.{}", kind.prefix, self.ledger_tag(), URL_SAFE_NO_PAD.encode(json::write(claims)?));
        Ok(format!("{signed}.{}", self.mac(&signed)))
    }

    pub(super) fn read_claims(&self, Kind { prefix, noun }: Kind, text: &str) -> Result<Claims> {
        let refusal = |why: &str| Error::Unauthorized(format!("the {noun} {why}"));
        let damaged = || refusal("is damaged; it may have been cut short or changed");
        let (signed, mac) = text.rsplit_once('.').ok_or_else(damaged)?;
        let (ledger, claims) = signed.strip_prefix(prefix).and_then(|it| it.split_once('.')).ok_or_else(damaged)?;
        if ledger != self.ledger_tag() {
            return Err(refusal("was made for another ledger than this server's"));
        }
        if !bool::from(mac.as_bytes().ct_eq(self.mac(signed).as_bytes())) {
            return Err(damaged());
        }
        let claims = URL_SAFE_NO_PAD.decode(claims).ok().and_then(|claims| serde_json::from_slice(&claims).ok());
        claims.ok_or_else(|| refusal("was made by a later release than this server's; upgrade the server"))
    }

    fn mac(&self, signed: &str) -> String {
        URL_SAFE_NO_PAD.encode(self.key.hash_key("token", &[&self.ledger.to_string(), signed]).0)
    }

    /// It serves only to tell a foreign token from a damaged one.
    fn ledger_tag(&self) -> String {
        format!("{:.8}", Digest::of(self.ledger.to_string().as_bytes()).to_string())
    }
}
