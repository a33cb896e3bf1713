//! Keeping credentials out of what is recorded, when a provider or a tool repeats one.

/// Anything shorter would be found in ordinary text.
const MIN_BYTES: usize = 8;

#[derive(Clone, Default)]
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    pub(crate) fn add(&mut self, secret: &str) {
        self.0.extend((secret.len() >= MIN_BYTES).then(|| secret.to_owned()));
    }

    pub(crate) fn hide(&self, text: impl ToString) -> String {
        self.0.iter().fold(text.to_string(), |text, secret| text.replace(secret, "[secret]"))
    }
}
