//! Letting a person edit a value without seeing its secrets.
//!
//! If all secrets had the same mask, removing the first account of a list would look like renaming it, and the second
//! account would get its key. So each secret is replaced by a label of its own, and is put back where its label ends up.

use std::collections::HashMap;

use super::secret::{MASK, replace_passwords};
use super::{Json, Value, tag_of};
use crate::Result;

pub(super) struct Labels {
    /// What each label begins with. The value itself has that nowhere.
    prefix: String,
    /// The tag or the password that each label stands for.
    secrets: HashMap<String, Json>,
    /// How often the value's own text has a mask in it.
    masks: usize,
}

impl Labels {
    /// The tree of `value` with labels in the place of its secrets.
    pub(super) fn put_on(value: &Value) -> Result<(Json, Self)> {
        let (mut tree, text) = (value.tree()?, value.text());
        let hashes = text
            .split(MASK)
            .skip(1)
            .map(|rest| rest.trim_start_matches('*').chars().take_while(|it| *it == '#').count());
        let prefix = MASK.to_owned() + &"#".repeat(hashes.max().unwrap_or(0) + 1);
        let mut labels = Self { prefix, secrets: HashMap::new(), masks: text.matches(MASK).count() };
        labels.label_all(&mut tree);
        Ok((tree, labels))
    }

    fn label(&mut self, secret: Json) -> String {
        let label = format!("{}{}", self.prefix, self.secrets.len() + 1);
        self.secrets.insert(label.clone(), secret);
        label
    }

    fn label_all(&mut self, json: &mut Json) {
        if tag_of(json) == Some("secret") {
            json["v"] = self.label(json.clone()).into();
        } else {
            for_parts(json, &mut |text| replace_passwords(text, |password| self.label(password.into())).into_owned());
            children(json).for_each(|child| self.label_all(child));
        }
    }

    /// Puts the secrets back into an edited tree.
    pub(super) fn take_off(&self, mut json: Json) -> Result<Json, String> {
        if self.secrets.is_empty() {
            return Ok(json);
        }
        self.restore(&mut json);
        // Other views show every secret as the same mask, and a patch that was made from one may have that in it.
        match json.to_string().matches(MASK).count() > self.masks {
            true => Err(format!("it would write {MASK} over a secret; give the secret itself, or leave it alone")),
            false => Ok(json),
        }
    }

    fn restore(&self, json: &mut Json) {
        let content = if tag_of(json) == Some("secret") { &json["v"] } else { &*json };
        if let Some(tag) = content.as_str().and_then(|label| self.secrets.get(label)).filter(|it| it.is_object()) {
            *json = tag.clone();
            return;
        }
        let password = |label: &str| self.secrets.get(label).and_then(Json::as_str).unwrap_or(label).to_owned();
        for_parts(json, &mut |text| replace_passwords(text, password).into_owned());
        children(json).for_each(|child| self.restore(child));
    }
}

/// Rewrites a string, or the keys of an object.
fn for_parts(json: &mut Json, rewrite: &mut impl FnMut(&str) -> String) {
    match json {
        Json::String(text) => *text = rewrite(text),
        Json::Object(fields) => {
            *fields = std::mem::take(fields).into_iter().map(|(key, it)| (rewrite(&key), it)).collect()
        }
        _ => {}
    }
}

fn children(json: &mut Json) -> Box<dyn Iterator<Item = &mut Json> + '_> {
    match json {
        Json::Array(items) => Box::new(items.iter_mut()),
        Json::Object(fields) => Box::new(fields.values_mut()),
        _ => Box::new(std::iter::empty()),
    }
}
