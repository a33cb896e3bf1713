//! Keeping credentials out of what is recorded, when a provider or a tool repeats one.

/// Anything shorter would be found in ordinary text.
const MIN_BYTES: usize = 8;

#[derive(Clone, Default)]
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    pub(crate) fn add(&mut self, secret: &str) {
        let quoted = serde_json::json!(secret).to_string();
        let forms = [secret, &quoted[1..quoted.len() - 1]];
        self.0.extend(forms.into_iter().filter(|_| secret.len() >= MIN_BYTES).map(str::to_owned));
    }

    pub(crate) fn hide(&self, text: impl ToString) -> String {
        self.0.iter().fold(text.to_string(), |text, secret| text.replace(secret, "[secret]"))
    }
}

pub(crate) fn looks_secret(variable: &str) -> bool {
    ["KEY", "TOKEN", "SECRET", "PASS"].iter().any(|word| variable.to_uppercase().contains(word))
}
