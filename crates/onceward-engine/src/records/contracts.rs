//! Publishing and reading contracts.

use onceward_core::record::{Terms, Versions};
use onceward_core::{Error, JournalId, Result};
use onceward_protocol::{ContractPage, ContractView, Fields, ListContracts, Outlook, Publish, ShowContract};

use crate::Engine;
use crate::journal::Journal;
use crate::schema::validate;

impl Engine {
    pub(crate) async fn publish(&self, Publish { contract }: Publish) -> Result<ContractView> {
        let id = JournalId::contract(&contract.name);
        loop {
            let mut journal = Journal::<Versions>::load(self, id.clone()).await?;
            let writes = journal.write(self, journal.state.publish(&self.caller, &contract, validate)?)?;
            let terms = Terms { version: journal.state.all.len() as u64, contract: contract.clone() };
            let view = self.contract_view(journal.state.author, terms).await?;
            if self.append(writes, self.idempotency_record_of(id.clone(), &view)?).await? {
                return Ok(view);
            }
        }
    }

    pub(crate) async fn show_contract(&self, ShowContract { name, version }: ShowContract) -> Result<ContractView> {
        let (author, terms) = self.terms(&name, version).await?;
        self.contract_view(author, terms).await
    }

    /// A contract's author, and one of its versions.
    pub(crate) async fn terms(&self, name: &str, version: Option<u64>) -> Result<(String, Terms)> {
        let Versions { author, all } = Journal::<Versions>::load(self, JournalId::contract(name)).await?.state;
        let problem = match all.len() {
            0 => format!("there is no contract {name:.64}; GET /v1/contracts or `onceward contracts` lists them"),
            latest => format!("the contract {name} has versions 1 to {latest}"),
        };
        let terms = all.into_iter().rfind(|terms| version.is_none_or(|version| version == terms.version));
        Ok((author, terms.ok_or(Error::NotFound(problem))?))
    }

    async fn contract_view(&self, author: String, Terms { version, contract }: Terms) -> Result<ContractView> {
        let Outlook { remaining, next_steps } = self.outlook(None).await?;
        let (name, gate, evidence_schema, rules) =
            (contract.name, contract.gate, contract.evidence_schema, contract.rules);
        Ok(Fields::<ContractView> { name, version, author, gate, evidence_schema, rules, remaining, next_steps }
            .build())
    }

    pub(crate) async fn list_contracts(&self, ListContracts { cursor }: ListContracts) -> Result<ContractPage> {
        let (items, next_cursor) = self.names(JournalId::contract(&cursor.unwrap_or_default())).await?;
        let Outlook { remaining, next_steps } = self.outlook(None).await?;
        Ok(ContractPage { items, next_cursor, remaining, next_steps })
    }
}
