//! The way in: an operation is authorized and validated, and then goes to the method that carries it out.

use async_trait::async_trait;
use onceward_core::{Limits, Result};
use onceward_protocol::{Backend, Hello, Operation, Reply, Welcome};

use crate::Engine;

impl Engine {
    /// The limits on what is looked inside for this caller. One in our own process can only use up its own memory.
    pub(crate) fn inspection_limits(&self) -> Limits {
        if self.is_remote { self.limits } else { Limits::CEILING }
    }
}

#[async_trait]
impl Backend for Engine {
    async fn execute(&self, mut operation: Operation) -> Result<Reply> {
        self.authorize(&operation)?;
        if self.is_remote {
            if let Operation::ReportCalls(request) = &mut operation
                && request.has_histories()
            {
                Box::pin(self.restore_histories(request)).await?;
            }
            operation.validate(&self.limits)?;
        }
        macro_rules! dispatch {
            ($($name:ident => $method:ident,)*) => {
                match operation {
                    // Boxed, so that a step's future is not as large as the largest operation's.
                    $(Operation::$name(request) => Box::pin(self.$method(request)).await.map(Reply::$name),)*
                }
            };
        }
        let outcome = dispatch! {
            Start => start,
            Acquire => acquire,
            Renew => renew,
            ReportCalls => report_calls,
            UseNonce => use_nonce,
            StoreFiles => store_files,
            AddNote => add_note,
            ReadNotes => read_notes,
            End => end,
            FindDue => find_due,
            PickUp => pick_up,
            StartWorker => start_worker,
            RenewWorker => renew_worker,
            StopWorker => stop_worker,
            ListWorkers => list_workers,
            TopUp => top_up,
            Tree => tree,
            Survey => survey,
            ReadStream => read_stream,
            AwaitOutcome => await_outcome,
            Events => events,
            AddWebhook => add_webhook,
            RemoveWebhook => remove_webhook,
            ListWebhooks => list_webhooks,
            Settle => settle,
            Answer => answer,
            Signal => signal,
            OpenConversation => open_conversation,
            SendMessage => send_message,
            ShowConversation => show_conversation,
            ReadReply => read_reply,
            Recall => recall,
            Remember => remember,
            EraseMemory => erase_memory,
            Retry => retry,
            Pause => pause,
            Resume => resume,
            Cancel => cancel,
            Edit => edit,
            Amendable => amendable,
            Fork => fork,
            Describe => describe,
            Diff => diff,
            Entries => entries,
            List => list,
            Tally => tally,
            ShowStability => stability,
            Declare => declare,
            Act => act,
            ShowRecord => show_record,
            ListRecords => list_records,
            RecordEntries => record_entries,
            Publish => publish,
            ShowContract => show_contract,
            ListContracts => list_contracts,
            CreateKey => create_key,
            ReplaceKey => replace_key,
            RevokeKey => revoke_key,
            ListKeys => list_keys,
            MakeToken => make_token,
            Hello => welcome,
            LatestSeal => seal_view,
            ProveInclusion => prove_inclusion,
            ProveConsistency => prove_consistency,
            Export => export,
            Verify => verify,
            VerifyIndex => verify_index,
            Erase => erase,
            Prune => prune,
            Hold => hold,
            Release => release,
        };
        match &self.token {
            Some(claims) => Box::pin(self.shown_to_bearer(claims, outcome)).await,
            None => outcome,
        }
    }

    async fn insist(&self, operation: Operation) -> Result<Reply> {
        Self { is_patient: true, ..self.clone() }.execute(operation).await
    }

    async fn wind_up(&self) {
        self.notary.wind_up().await;
    }
}

impl Engine {
    async fn welcome(&self, Hello {}: Hello) -> Result<Welcome> {
        let term = self.notary.refresh().await?;
        let (ledger, public_key) = (self.ledger.to_string(), term.ring.current().to_string());
        let hold = term.ring.charter.hold.as_ref().map(|wait| wait.reason().to_owned());
        Ok(Welcome { caller: self.caller.clone(), ledger, public_key, hold, limits: self.limits })
    }
}
