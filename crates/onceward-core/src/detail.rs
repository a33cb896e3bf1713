//! The facts about a wait.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::value::{SHOWN_PARTS, deeper_than, has_more_parts, read_at_most};
use crate::{Json, Result, json};

/// Room for everything that Onceward itself says about a wait.
const OUTLINE_PARTS: usize = 256;

/// Text that is deeper than this is not passed on as it is. `json!` would parse it, and panic at 128 levels.
const PASSED_DEPTH: usize = 100;

/// The facts about a wait, which are read as plain JSON: `wait.detail["args"]`.
///
/// They may hold a user's value of any size, so they are kept as text until they are first read. A server only passes
/// that text on, or looks at its [`outline`](Self::outline).
#[derive(Clone)]
pub struct Detail(Arc<Forms>);

struct Forms {
    text: Box<RawValue>,
    outline: OnceLock<Json>,
    tree: OnceLock<Json>,
}

impl Detail {
    fn of_text(text: Box<RawValue>) -> Self {
        Self(Arc::new(Forms { text, outline: OnceLock::new(), tree: OnceLock::new() }))
    }

    /// The object `facts`, in which each field that `texts` names has that JSON text instead.
    pub(crate) fn with_texts(facts: &Json, texts: &[(&str, Option<String>)]) -> Self {
        let mut pieces = Vec::<Cow<'_, str>>::new();
        for (name, fact) in facts.as_object().into_iter().flatten() {
            let text = texts.iter().find(|(it, _)| it == name).and_then(|(_, text)| text.as_deref());
            pieces.push(format!("{}{}:", if pieces.is_empty() { '{' } else { ',' }, Json::from(name.as_str())).into());
            pieces.push(text.map_or_else(|| fact.to_string().into(), Into::into));
        }
        pieces.push("}".into());
        RawValue::from_string(pieces.concat()).map_or_else(|_| facts.clone().into(), Self::of_text)
    }

    /// The facts without what is large in them.
    #[doc(hidden)]
    pub fn outline(&self) -> &Json {
        self.0.outline.get_or_init(|| read_at_most(self.0.text.get(), OUTLINE_PARTS).unwrap_or_default())
    }

    /// The facts for a page, and whether that is all of them.
    #[doc(hidden)]
    pub fn shown(&self) -> Result<(Json, bool)> {
        let text = self.0.text.get();
        Ok((read_at_most(text, SHOWN_PARTS)?, !has_more_parts(text, SHOWN_PARTS)))
    }
}

impl Deref for Detail {
    type Target = Json;

    fn deref(&self) -> &Json {
        self.0.tree.get_or_init(|| read_at_most(self.0.text.get(), usize::MAX).unwrap_or_default())
    }
}

impl From<Json> for Detail {
    fn from(facts: Json) -> Self {
        let text = json::write(&facts).ok().and_then(|text| RawValue::from_string(text).ok());
        Self::of_text(text.unwrap_or_default())
    }
}

impl PartialEq for Detail {
    fn eq(&self, other: &Self) -> bool {
        self.0.text.get() == other.0.text.get()
    }
}

impl PartialEq<Json> for Detail {
    fn eq(&self, other: &Json) -> bool {
        **self == *other
    }
}

impl std::hash::Hash for Detail {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.0.text.get().hash(hasher);
    }
}

impl std::fmt::Debug for Detail {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.text.get())
    }
}

impl std::fmt::Display for Detail {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(&**self, f)
    }
}

impl Serialize for Detail {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match deeper_than(self.0.text.get(), PASSED_DEPTH) {
            true => (**self).serialize(serializer),
            false => self.0.text.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Detail {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::deserialize(deserializer).map(Self::of_text)
    }
}
