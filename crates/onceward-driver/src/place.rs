//! Where in a run a piece of code is.

use std::sync::Arc;

use onceward_core::run::{Frame, MaxAge, Origin, Site};
use onceward_protocol::EffectView;

/// Where in a run a piece of code is. The default is the agent's own function. Cloning is cheap.
#[derive(Clone, Debug, Default)]
pub struct Place {
    /// The items and turns round it, outermost first.
    pub(crate) frames: Arc<[Frame]>,
    pub(crate) scope: Vec<String>,
    pub(crate) undoes: Option<Origin>,
    pub(crate) strand: Option<String>,
    /// The limits that those turns set on the age of steps.
    pub(crate) max_ages: Vec<MaxAge>,
}

impl Place {
    /// The place of the effect that undoes `effect`.
    pub fn undoing(effect: &EffectView) -> Self {
        Self { undoes: Some(effect.completed.clone()), ..Self::default() }
    }

    /// The named scope inside this place.
    pub fn scope(&self, name: &str) -> Self {
        Self { scope: [self.scope.as_slice(), &[name.to_owned()]].concat(), ..self.clone() }
    }

    /// The named [strand](Site::strand) of this place.
    pub fn strand(&self, name: &str) -> Self {
        Self { strand: Some(name.to_owned()), ..self.clone() }
    }

    /// The innermost item or turn, or none at the top of the run.
    pub fn frame(&self) -> Option<Frame> {
        self.frames.last().copied()
    }

    pub(crate) fn enter(&self, frame: Frame) -> Self {
        Self {
            frames: self.frames.iter().copied().chain([frame]).collect(),
            max_ages: self.max_ages.clone(),
            strand: self.strand.clone(),
            ..Self::default()
        }
    }

    pub(crate) fn site(&self, name: String) -> Site {
        let Self { scope, undoes, strand, .. } = self;
        Site { name, frame: self.frame(), scope: scope.clone(), undoes: undoes.clone(), strand: strand.clone() }
    }
}
