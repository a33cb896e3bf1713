//! Telling apart functions that are recorded under one name, such as `Crm.get` and `Billing.get`.
//!
//! An SDK that knows where a function is defined gives its *qualified name*, written `module:Class.function`. That is
//! recorded beside the plain name. Older entries have none, and nor does an agent that was named by hand.

/// The module of a script that is run directly, whatever its file is called.
const MAIN: &str = "__main__";

fn parts(qualified: &str) -> (&str, &str) {
    qualified.split_once(':').unwrap_or(("", qualified))
}

/// The last of `defined` that `fits`, unless different ones do.
fn only(defined: &[Option<&str>], fits: impl Fn(Option<&str>) -> bool) -> Option<usize> {
    let last = defined.iter().rposition(|it| fits(*it))?;
    defined.iter().all(|it| !fits(*it) || *it == defined[last]).then_some(last)
}

/// Which of the steps or effects that are `defined` under one name made a call that was `recorded` under it.
///
/// If none has the recorded qualified name, the function has been moved or its class renamed. It is then the one with
/// the same name inside its module, or else the only one that there is.
pub fn pick_function(recorded: Option<&str>, defined: &[Option<&str>]) -> Option<usize> {
    let has_moved = |it: Option<&str>| it.zip(recorded).is_some_and(|(it, recorded)| parts(it).1 == parts(recorded).1);
    only(defined, |it| it == recorded).or_else(|| only(defined, has_moved)).or_else(|| only(defined, |_| true))
}

/// Which of the agents that are `defined` under one name may drive a run that was `recorded` for one of that name.
///
/// An agent is never taken to have moved, since the one on record may belong to another program on the same store.
pub fn pick_agent(recorded: Option<&str>, defined: &[Option<&str>]) -> Option<usize> {
    let exact = recorded.and_then(|_| only(defined, |it| it == recorded));
    exact.or_else(|| only(defined, |it| is_same_agent(recorded, it)))
}

/// One file has several module names: it may be run as a script, or be imported with or without its package.
pub(super) fn is_same_agent(recorded: Option<&str>, today: Option<&str>) -> bool {
    let Some(((old_module, old_name), (new_module, new_name))) = recorded.map(parts).zip(today.map(parts)) else {
        return true;
    };
    let is_another_name_for = |short: &str, long: &str| {
        short == MAIN || long.strip_suffix(short).is_some_and(|package| package.is_empty() || package.ends_with('.'))
    };
    old_name == new_name && (is_another_name_for(old_module, new_module) || is_another_name_for(new_module, old_module))
}
