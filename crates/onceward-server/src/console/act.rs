//! Every change that a page can ask for.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Redirect, Response};
use onceward::operation::{
    Act, Amendable, Answer, Cancel, Describe, Edit, EffectView, Fork, Hello, Moment, Pause, Release, Resume, Settle,
    ShowRecord, Signal, TopUp, wire,
};
use onceward::{Budget, Error, Finding, Json, Millis, Result, Seq, Value};
use onceward_core::run::{Amendment, ForkEffects, MESSAGE};
use onceward_core::{Digest, RecordId, RunId};

use super::auth::check_origin;
use super::context::{PageContext, local_path, run_link};
use super::forms::Form;
use super::{Console, refused};

const FORM_BYTES: usize = 2 << 20;

pub(super) async fn answer(State(console): State<Arc<Console>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let done = async {
        check_origin(&head)?;
        let (cx, form) = (console.authenticate(&head).await?, Form::read(body, FORM_BYTES).await?);
        if Digest::of(form.text("token").as_bytes()) != Digest::of(cx.token.as_bytes()) {
            return Err(Error::Forbidden("this page is from an earlier sign-in; reload it".to_owned()));
        }
        if form.text("do") == "sign-out" {
            console.sessions.sign_out(&head);
            return Ok(Redirect::to("/ui/sign-in"));
        }
        let (flash, next) = carry_out(&cx, &form).await?;
        console.sessions.set_flash(&head, flash);
        Ok(Redirect::to(next.as_deref().unwrap_or(local_path(form.text("back")))))
    };
    done.await.map_or_else(|error| refused(None, error), IntoResponse::into_response)
}

/// Returns what to tell the person, and where to take them if not back.
async fn carry_out(cx: &PageContext, form: &Form) -> Result<(String, Option<String>)> {
    let (run, wait, reason) = (|| cx.run_id(form.text("run")), form.text("wait").to_owned(), form.optional("reason"));
    let value = |json| Value::from_plain(json, &cx.limits);
    let name = form.text("run");
    // These name no wait to the engine, and so would act on whatever the run has come to since the page was made.
    if matches!(form.text("do"), "signal" | "top-up" | "resume") && !wait.is_empty() {
        let waits = cx.ask(Describe { run: run()?, at: None, calls: 0 }).await?.waits;
        waits.iter().find(|it| it.id == wait).ok_or_else(stale)?;
    }
    let flash = match form.text("do") {
        "answer" => {
            cx.ask(Answer {
                run: run()?,
                wait,
                answer: value(form.value()?)?,
                by: form.optional("by"),
                reason,
                from_chat: None,
            })
            .await?;
            format!("Your answer to {name} is on record.")
        }
        "settle" => {
            let finding = match form.text("happened") {
                "yes" => Finding::Happened(value(form.json("result")?.unwrap_or_default())?),
                "no" => Finding::NotHappened,
                _ => return Err(Error::Invalid("say whether it happened".to_owned())),
            };
            cx.ask(Settle { run: run()?, wait, finding }).await?;
            format!("The doubt in {name} is settled.")
        }
        "signal" => {
            let (name, value) = (form.text("name").to_owned(), value(form.value()?)?);
            let what = if name == MESSAGE { "message" } else { "signal" };
            cx.ask(Signal { run: run()?, name, value, key: form.optional("once") }).await?;
            format!("The {what} has been sent.")
        }
        "top-up" => {
            let budget = cx.ask(TopUp { run: cx.run_id(form.text("budget"))?, more: more(form)? }).await?;
            format!("The budget of {} is now {}.", budget.run, budget.limit)
        }
        "pause" => cx.ask(Pause { run: run()?, reason }).await.map(|()| format!("{name} is paused."))?,
        "resume" => {
            cx.ask(Resume { run: run()?, keep_recorded: form.text("keep") == "yes" }).await?;
            format!("{name} goes on when a worker takes it, or when it is run again.")
        }
        "cancel" => {
            let report = cx.ask(Cancel { run: run()?, reason }).await?;
            let unsure = report.in_doubt.len() + report.in_flight.len();
            format!(
                "{name} is cancelled. Effects that had happened: {}. In flight or in doubt: {unsure}.",
                report.happened.len()
            )
        }
        "edit" => {
            let unchanged = || Error::Invalid("nothing has been changed".to_owned());
            let (at, amendment) = (entry(form)?, amendment(cx, &run()?, form).await?.ok_or_else(unchanged)?);
            let edited = cx.ask(Edit { run: run()?, at: Some(at), amendment }).await?;
            let flash = format!("{name} now goes on from your edit.{}", left_behind(&edited.left_behind));
            return Ok((flash, Some(run_link(&run()?, "state", None))));
        }
        "fork" => {
            let (new, at) = (cx.run_id(form.text("new").trim())?, Some(Moment::Seq(entry(form)?)));
            let effects = ForkEffects { live: form.text("live") == "yes", undo: false };
            let amendment = amendment(cx, &run()?, form).await?;
            let forked = cx.ask(Fork { run: run()?, new: new.clone(), at, amendment, effects, dry_run: false }).await?;
            let flash = format!("{new} is a fork of {name}.{}", left_behind(&forked.left_behind));
            return Ok((flash, Some(run_link(&new, "", None))));
        }
        "record" => {
            let action = wire::parse(&serde_json::json!({form.text("verb"): form.value()?}).to_string())?;
            let record = RecordId(form.text("record").to_owned());
            // Most actions name no revision to the engine. A page that has lain open must not cancel work since done.
            if cx.ask(ShowRecord { record: record.clone() }).await?.revision.to_string() != form.text("revision") {
                return Err(stale());
            }
            let record = cx.ask(Act { record, action }).await?;
            format!("{} is now {}.", record.id, record.status.to_string().to_lowercase())
        }
        "release" if cx.ask(Hello {}).await?.hold.as_deref() != Some(form.text("hold")) => return Err(stale()),
        "release" => format!("Effects may begin again. Runs that had parked for it: {}.", cx.ask(Release {}).await?),
        _ => return Err(Error::Invalid("the form asks for nothing that can be done".to_owned())),
    };
    Ok((flash, None))
}

fn stale() -> Error {
    Error::Conflict("this has been dealt with, or has changed, since the page was made; reload it".to_owned())
}

fn entry(form: &Form) -> Result<Seq> {
    form.text("at").parse().map(Seq).map_err(|_| Error::Invalid("the form names no entry".to_owned()))
}

fn more(form: &Form) -> Result<Budget> {
    let (amount, mut more) = (form.text("amount").trim().trim_start_matches('$'), Budget::default());
    let whole = || amount.parse::<u64>().map_err(|_| Error::Invalid("the amount must be a whole number".to_owned()));
    match form.text("lacks") {
        "money" => more.usd = Some(amount.parse()?),
        "tokens" => more.tokens = Some(whole()?),
        "calls" => more.calls = Some(whole()?),
        _ => more.ms = Some(Millis(whole()?.saturating_mul(1_000))),
    }
    Ok(more)
}

/// A patch, so that what the person has left alone keeps its type.
async fn amendment(cx: &PageContext, run: &RunId, form: &Form) -> Result<Option<Amendment>> {
    if let Some(answer) = form.json("answer")? {
        return Ok(Some(Amendment::Answer(Value::from_plain(answer, &cx.limits)?)));
    }
    let Some(changed) = form.json("value")? else { return Ok(None) };
    let original = cx.ask(Amendable { run: run.clone(), at: Some(entry(form)?) }).await?.value;
    let original =
        cx.limits.check_parts("the value that is to be changed", &original).and_then(|()| original.editable())?;
    let patch: Json = serde_json::json!(json_patch::diff(&original, &changed));
    Ok((changed != original).then_some(Amendment::Patch(patch)))
}

fn left_behind(effects: &[EffectView]) -> String {
    let names: Vec<_> = effects.iter().take(10).map(|effect| effect.name.as_str()).collect();
    match effects.len() {
        0 => String::new(),
        count => format!(" Effects that came later, and stay done ({count}): {}.", names.join(", ")),
    }
}
