//! The file's text: its lines, for errors, and its variables.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use onceward::{Error, Price, Result};
use reqwest::Url;
use reqwest::header::HeaderValue;
use serde::de::DeserializeOwned;
use toml::Spanned;

use super::form::Template;
use crate::secrets::{Secrets, looks_secret};

/// Stands for the folder in which the run works, which is not known until it begins.
pub(super) const WORKSPACE: &str = "${workspace}";

pub(super) struct Source {
    shown: String,
    text: String,
    /// The folder that the file is in, from which its paths start.
    pub(super) folder: PathBuf,
    pub(super) secrets: Secrets,
    /// Those that the file has given so far, by the models' names.
    pub(super) prices: BTreeMap<String, Price>,
}

impl Source {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let unread = |why: &dyn Display| Error::Invalid(format!("{} cannot be read: {why}", path.display()));
        let bytes = std::fs::read(path).map_err(|why| unread(&why))?;
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| unread(&"it is not UTF-8; save it as that"))?;
        let folder = std::path::absolute(path).map_err(|why| unread(&why))?.with_file_name("");
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        Ok(Self {
            shown: path.display().to_string(),
            text,
            folder,
            secrets: Secrets::default(),
            prices: BTreeMap::new(),
        })
    }

    /// The error does not quote the line, which may hold a credential.
    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| self.at(error.span().unwrap_or_default(), error.message()))
    }

    pub(super) fn place(&self, span: Range<usize>) -> String {
        let line = 1 + self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
        format!("{}, line {line}", self.shown)
    }

    pub(super) fn at(&self, span: Range<usize>, why: impl Display) -> Error {
        Error::Invalid(format!("{}: {why}", self.place(span)))
    }

    /// A name that any provider accepts for a tool.
    pub(super) fn name(&self, name: &Spanned<String>) -> Result<String> {
        let is_plain = name.get_ref().chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it));
        match is_plain && (1..=32).contains(&name.get_ref().len()) {
            true => Ok(name.to_string()),
            false => Err(self.at(name.span(), "a name has up to 32 letters, digits, _ and -")),
        }
    }

    /// The text on either side of each [`WORKSPACE`], with its variables filled in. `$${` stands for `${`.
    pub(super) fn pieces(&mut self, template: &Template, is_secret: bool) -> Result<Vec<String>> {
        let (mut pieces, mut piece, mut rest) = (Vec::new(), String::new(), template.get_ref().as_str());
        while let Some((before, after)) = rest.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                (piece, rest) = (piece + before + "${", after);
                continue;
            }
            let (name, after) = after.split_once('}').ok_or_else(|| self.at(template.span(), "a ${ has no }"))?;
            (piece, rest) = (piece + before, after);
            if name == "workspace" {
                pieces.push(std::mem::take(&mut piece));
                continue;
            }
            let value = std::env::var(name).ok().filter(|value| !value.is_empty());
            let value = value
                .ok_or_else(|| self.at(template.span(), format_args!("the environment variable {name} is not set")))?;
            // A path that is given to a server is part of its results.
            if looks_secret(name) || (is_secret && !Path::new(&value).exists()) {
                self.secrets.add(value.trim());
            }
            Url::parse(&value).iter().filter_map(Url::password).for_each(|password| self.secrets.add(password));
            piece += &value;
        }
        pieces.push(piece + rest);
        Ok(pieces)
    }

    fn whole(&mut self, template: &Template, is_secret: bool) -> Result<String> {
        let whole = <[String; 1]>::try_from(self.pieces(template, is_secret)?).map(|[text]| text);
        whole.map_err(|_| self.at(template.span(), format_args!("{WORKSPACE} is only for a server's command and env")))
    }

    pub(super) fn fill(&mut self, template: &Template) -> Result<String> {
        self.whole(template, false)
    }

    pub(super) fn path(&mut self, template: &Template) -> Result<PathBuf> {
        let path = self.fill(template)?;
        let at_home = path.strip_prefix("~/").zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
        Ok(at_home.unwrap_or_else(|| self.folder.join(path)))
    }

    pub(super) fn url(&mut self, template: &Template) -> Result<Url> {
        let url = Url::parse(&self.fill(template)?).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or_else(|| self.at(template.span(), "a url begins with http:// or https://"))?;
        url.password().into_iter().chain(url.query()).for_each(|secret| self.secrets.add(secret));
        Ok(url)
    }

    pub(super) fn header(&mut self, template: &Template, prefix: &str) -> Result<HeaderValue> {
        let text = self.whole(template, true)?;
        self.secrets.add(text.trim());
        let value = HeaderValue::try_from(format!("{prefix}{}", text.trim()));
        let mut value = value.map_err(|_| self.at(template.span(), "it has a character that a header cannot hold"))?;
        value.set_sensitive(true);
        Ok(value)
    }
}
