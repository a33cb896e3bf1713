//! Reading an agent's file, and checking all that can be checked before a run begins.

mod form;
mod source;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use onceward::{Budget, Error, Millis, Price, Result, Tokens};
use reqwest::header::{HeaderName, HeaderValue};
use toml::Spanned;

use self::source::{Source, WORKSPACE};
use crate::model::{Api, Extra, Model};
use crate::secrets::{Secrets, looks_secret};
use crate::servers::{Address, Server};

/// An agent's file, with its variables filled in.
pub struct AgentFile {
    pub(crate) main: Role,
    /// By the names of the tools that call them.
    pub(crate) sub_agents: BTreeMap<String, Role>,
    pub(crate) servers: BTreeMap<String, Arc<Server>>,
    pub(crate) budget: Option<Budget>,
    /// Its folder, and what to ignore there.
    pub(crate) workspace: Option<(PathBuf, Vec<String>)>,
    pub(crate) secrets: Secrets,
}

/// The main agent, or a sub-agent.
pub(crate) struct Role {
    /// What its runs are recorded under.
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) instructions: String,
    pub(crate) model: Arc<Model>,
    pub(crate) servers: Vec<String>,
}

impl AgentFile {
    /// Reads the file at `path`. An error names the line at fault. The prices in it hold for the whole process.
    pub fn read(path: &Path) -> Result<Self> {
        let mut source = Source::read(path)?;
        let form::File { name, instructions, model, budget, workspace, servers, agents } = source.parse()?;
        let name = match name {
            Some(name) => source.name(&name)?,
            None => path.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
        };
        let budget = budget.map(|budget| source.budget(budget)).transpose()?;
        let needs_price = budget.is_some_and(|budget| budget.usd.is_some());
        let workspace = workspace.map(|workspace| source.workspace(workspace, path)).transpose()?;
        let server =
            |(name, server)| Ok((source.name(&name)?, Arc::new(source.server(&name, server, workspace.is_some())?)));
        let servers: BTreeMap<_, _> = servers.into_iter().map(server).collect::<Result<_>>()?;
        let model = Arc::new(source.model(model, needs_price)?);

        let mut sub_agents = BTreeMap::new();
        for (tool, form::SubAgent { description, instructions, model: own, servers: its }) in agents {
            if let Some(unknown) = its.iter().find(|server| !servers.contains_key(server.get_ref())) {
                return Err(source.at(unknown.span(), format_args!("there is no [servers.{unknown}]")));
            }
            let own = own.map(|own| source.model(own, needs_price).map(Arc::new)).transpose()?;
            let (tool, servers) = (source.name(&tool)?, its.into_iter().map(Spanned::into_inner).collect());
            let (name, model) = (format!("{name}.{tool}"), own.unwrap_or_else(|| Arc::clone(&model)));
            sub_agents.insert(tool, Role { name, description, instructions, model, servers });
        }
        let main =
            Role { name, description: String::new(), instructions, model, servers: servers.keys().cloned().collect() };
        Ok(Self { main, sub_agents, servers, budget, workspace, secrets: source.secrets })
    }
}

impl Source {
    /// The agent's own `file` is left out, as it may hold credentials.
    fn workspace(
        &mut self,
        form::Workspace { folder, mut ignore }: form::Workspace,
        file: &Path,
    ) -> Result<(PathBuf, Vec<String>)> {
        let folder = self.path(&folder)?;
        if let (Ok(folder), Ok(file)) = (folder.canonicalize(), file.canonicalize())
            && let Ok(inside) = file.strip_prefix(folder)
        {
            let escaped = |unit: char| if "\\*?[]{} ".contains(unit) { format!("\\{unit}") } else { unit.into() };
            ignore.push(format!("/{}", inside.to_string_lossy().chars().map(escaped).collect::<String>()));
        }
        Ok((folder, ignore))
    }

    fn budget(&self, budget: Spanned<form::Budget>) -> Result<Budget> {
        let form::Budget { usd, tokens, calls, seconds } = budget.into_inner();
        let dollars =
            |usd: Spanned<f64>| usd.get_ref().to_string().parse().map_err(|why: Error| self.at(usd.span(), why));
        let budget = Budget::default().with_usd(usd.map(dollars).transpose()?).with_tokens(tokens).with_calls(calls);
        Ok(budget.with_time(seconds.map(|it| Millis(u64::from(it) * 1000).into())))
    }

    fn model(&mut self, model: Spanned<form::Model>, needs_price: bool) -> Result<Model> {
        let (span, form::Model { name, api, url, key, context, max_tokens, retries, price, extra }) =
            (model.span(), model.into_inner());
        let family = api.unwrap_or(Api::Chat);
        // A provider's key goes by default only to that provider.
        let usual = || url.is_none().then(|| Spanned::new(span.clone(), format!("${{{}}}", family.key_variable())));
        let key = key
            .or_else(usual)
            .map(|key| self.header(&key, if family == Api::Anthropic { "" } else { "Bearer " }))
            .transpose()?;
        let is_official = url.is_none();
        let url = self.url(&url.unwrap_or_else(|| Spanned::new(span.clone(), family.url().to_owned())))?;
        let context = context.map_or(128_000, Into::into);
        if let Some(most) = max_tokens.as_ref().filter(|most| most.get_ref().get() > context / 4) {
            return Err(
                self.at(most.span(), format_args!("max_tokens may be at most a quarter of the context, {context}"))
            );
        }
        let max_tokens = max_tokens.map_or((context / 8).clamp(1, 8192), |most| most.get_ref().get());
        let (name, retries) = (self.fill(&name)?, retries.unwrap_or(8));
        price.map(|price| self.set_price(&name, price)).transpose()?;
        let extra = Extra::new(extra).map_err(|why| self.at(span.clone(), why))?;
        let http = Model::client(&url).map_err(|why| self.at(span.clone(), why))?;
        let model = Model { name, api, url, is_official, key, context, max_tokens, retries, extra, http };
        // The run would wait for the same reason, but here the remedy can be given with its line.
        let price = |provider| onceward::price(&model.name, provider, Tokens::default());
        match price(model.provider()).or_else(|_| price(None)) {
            Err(why) if needs_price && why.to_string().contains("cannot be priced") => {
                let remedy = "add price = { input = …, output = … }";
                Err(self.at(
                    span,
                    format_args!("the budget is in dollars, and {} has no known price; {remedy}", model.name),
                ))
            }
            _ => Ok(model),
        }
    }

    fn set_price(&mut self, model: &str, price: Spanned<Price>) -> Result<()> {
        let (span, price) = (price.span(), price.into_inner());
        if *self.prices.entry(model.to_owned()).or_insert_with(|| price.clone()) != price {
            return Err(self.at(span, format_args!("{model} already has another price in this file; give it only one")));
        }
        onceward::set_price(model, price).map_err(|why| self.at(span, why))
    }

    fn server(&mut self, name: &Spanned<String>, server: form::Server, has_workspace: bool) -> Result<Server> {
        let form::Server { command, env, url, headers, trust_hints, workspace_only, approval, timeout, tools } = server;
        let in_workspace = command.iter().chain(env.values()).find(|word| word.get_ref().contains(WORKSPACE));
        if let Some(word) = in_workspace.filter(|_| !has_workspace) {
            return Err(self.at(word.span(), format_args!("{WORKSPACE} needs a [workspace] with a folder")));
        }
        if workspace_only && in_workspace.is_none() {
            return Err(self.at(name.span(), format_args!("a server that is workspace_only must be given {WORKSPACE}")));
        }
        for (_, literal) in env.iter().filter(|(name, _)| looks_secret(name)) {
            self.secrets.add(literal.get_ref());
        }
        let address = match url {
            None if !command.is_empty() && headers.is_empty() => Address::Command {
                words: command.iter().map(|word| self.pieces(word, false)).collect::<Result<_>>()?,
                env: env.into_iter().map(|(name, it)| Ok((name, self.pieces(&it, true)?))).collect::<Result<_>>()?,
                folder: self.folder.clone(),
            },
            Some(url) if command.is_empty() && env.is_empty() => {
                let url = self.url(&url)?;
                let header = |(name, value): (String, form::Template)| -> Result<(HeaderName, HeaderValue)> {
                    Ok((name.parse().map_err(|why| self.at(value.span(), why))?, self.header(&value, "")?))
                };
                Address::Url { url, headers: headers.into_iter().map(header).collect::<Result<_>>()? }
            }
            _ => {
                return Err(self.at(name.span(), "a server has either a command and its env, or a url and its headers"));
            }
        };
        Ok(Server {
            name: name.to_string(),
            address,
            workspace_only,
            trust_hints,
            approval,
            timeout: Duration::from_secs(timeout.map_or(300, |seconds| seconds.get().into())),
            rules: tools.into_iter().map(|(tool, rule)| (tool.to_string(), (self.place(tool.span()), rule))).collect(),
            connection: Default::default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a file whose first three lines give a model, and whose fourth is the first of `rest`.
    fn read(rest: &str) -> Result<AgentFile> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("agent.toml");
        std::fs::write(&path, format!("[model]\nname = 'm'\nurl = 'http://127.0.0.1/v1'\n{rest}")).unwrap();
        AgentFile::read(&path)
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (rest, expected) in [
            ("temprature = 1", "line 4: unknown field `temprature`"),
            ("context = 100\nmax_tokens = 26", "line 5: max_tokens may be at most a quarter"),
            ("key = '${A_VARIABLE_THAT_NOBODY_SETS}'", "line 4: the environment variable A_VARIABLE_THAT_NOBODY_SETS"),
            ("[servers.files]\ncommand = ['serve', '${workspace}']", "line 5: ${workspace} needs a [workspace]"),
            ("[servers.files]", "line 4: a server has either a command"),
            ("[agents.helper]\ndescription = ''\nservers = ['files']", "line 6: there is no [servers.files]"),
            ("[budget]\nusd = 1", "line 1: the budget is in dollars, and m has no known price"),
        ] {
            let said = read(rest).err().map(|error| error.to_string()).unwrap_or_default();
            assert!(said.contains(expected), "{rest}: {said}");
        }
    }

    #[test]
    fn an_error_does_not_quote_a_line_that_may_hold_a_key() {
        let said = read("key = 'hunter2").err().unwrap().to_string();
        assert!(said.contains("line 4") && !said.contains("hunter2"), "{said}");
    }

    #[test]
    fn another_server_gets_no_key_but_the_one_that_the_file_gives() {
        assert_eq!(read("").unwrap().main.model.key, None);
        assert_eq!(read("key = '$${k}'").unwrap().main.model.key.as_ref().unwrap(), "Bearer ${k}");
    }

    #[test]
    fn a_sub_agent_has_only_the_servers_that_it_names() {
        let servers = "[servers.files]\ncommand = ['a']\n[servers.mail]\ncommand = ['b']";
        let file = read(&format!("{servers}\n[agents.reader]\ndescription = ''\nservers = ['files']")).unwrap();
        assert_eq!(file.main.servers, ["files", "mail"]);
        assert_eq!(file.sub_agents["reader"].servers, ["files"]);
    }

    /// The other tests all give a `url`, and so never meet the default for OpenAI's own address.
    #[test]
    fn only_at_openais_own_address_do_new_runs_use_responses_and_old_runs_keep_their_api() {
        let folder = tempfile::tempdir().unwrap();
        let model = |rest: &str| {
            let path = folder.path().join("agent.toml");
            std::fs::write(&path, format!("[model]\nname = 'm'\nkey = 'k'\n{rest}")).unwrap();
            AgentFile::read(&path).unwrap().main.model
        };
        let apis = ["", "api = 'openai'", "url = 'http://127.0.0.1/v1'"].map(|rest| model(rest).usual_api());
        assert_eq!(apis, [Api::Responses, Api::Chat, Api::Chat]);
        assert_eq!([Api::Chat, Api::Responses, Api::Anthropic].map(|api| model("").speaks(api)), [true, true, false]);
    }
}
