//! What a test harness sees of an agent's steps and effects, and what it can do to them.

use std::collections::HashMap;

use onceward_core::run::Attempt;
use onceward_core::{Json, Limits, Value};
use parking_lot::Mutex;

use crate::driver::Driver;

pub(crate) type Stub = Box<dyn FnMut(Json) -> Json + Send>;

#[derive(Default)]
pub(crate) struct Probe {
    pub(crate) stubs: Mutex<HashMap<String, Stub>>,
    pub(crate) calls: Mutex<Vec<(String, Json)>>,
    pub(crate) crash_after: Mutex<Option<String>>,
}

impl Probe {
    /// Notes that a function is about to execute, and returns what its stub makes of that, if it has one.
    pub(super) fn before(&self, name: &str, args: Json, limits: &Limits) -> Option<Attempt> {
        self.calls.lock().push((name.to_owned(), args.clone()));
        let result = Value::from_plain(self.stubs.lock().get_mut(name)?(args), limits);
        Some(result.map_or_else(|error| Attempt::Unrecordable(error.to_string()), Attempt::Returned))
    }

    /// Whether the run dies now, with the function executed and its outcome not recorded.
    pub(super) fn crashes_after(&self, name: &str, driver: &Driver) -> bool {
        self.crash_after.lock().take_if(|chosen| chosen == name).inspect(|_| driver.stop()).is_some()
    }
}
