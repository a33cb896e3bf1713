//! Retrying a failed run on a person's word, though it has acted on its failure.

use onceward_core::run::{Aftermath, Rewind, Run};
use onceward_core::{Result, Seq};
use onceward_protocol::{Fields, Retry, Rewound};

use crate::Engine;
use crate::journal::Journal;

impl Engine {
    pub(crate) async fn retry(&self, Retry { run }: Retry) -> Result<Rewound> {
        loop {
            let mut change = self.existing(&run).await?;
            let mut rewound = Fields::<Rewound> { at: Seq(change.run.stored().0 - 1), left_behind: Vec::new() }.build();
            if let Some(point) = change.run.state.retry_point(&run)? {
                change.push(change.run.state.before_edit(&run, false)?).await?;
                let then = Journal::<Run>::load_at(self, &run, point.at).await?;
                let (since, effects) = self.aftermath(&change, Aftermath::since(&then.state), point.at.next()).await?;
                (rewound.at, rewound.left_behind) = (point.at, self.effect_views(&effects).await?);
                let rewind = Rewind::to(point.at, then.spans()?, effects);
                let (at, now) = (point.at, &change.run.state);
                let mut drafts = now.retry_from(point, &then.state, rewind, since);
                drafts.extend(now.note_rewinding(at)?);
                change.supersede_undone(&then.state, at).await?;
                change.run.go_back_to(then);
                change.push(drafts).await?;
                change.look_in_on_all().await?;
            } else {
                change.push(change.run.state.requeue(&run)?).await?;
            }
            change.follow_up().await?;
            if change.commit(&rewound).await? {
                return Ok(rewound);
            }
        }
    }
}
