//! What a kernel did wrong.

use std::fmt;

use super::Hazard;
use crate::Location;

/// The reason that a run stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FaultKind {
    /// The kernel has this mistake.
    Hazard(Hazard),
    /// A workgroup used up [`Options::step_budget`](super::Options::step_budget).
    StepBudget,
    /// The arguments or options do not suit the program. Nothing ran.
    InvalidArgument,
    /// The kernel or a binding is too large for the interpreter. Nothing ran.
    Unsupported,
}

/// Why a run stopped. It displays with the invocations, their WGSL lines and a fix.
#[derive(Clone, PartialEq, Eq)]
pub struct Fault(Box<Report>);

#[derive(Clone, PartialEq, Eq)]
struct Report {
    kind: FaultKind,
    message: String,
    labels: Vec<(Location, String)>,
    help: Option<&'static str>,
}

impl Fault {
    pub(super) fn new(kind: FaultKind, message: String) -> Self {
        Self(Box::new(Report {
            kind,
            message,
            labels: Vec::new(),
            help: None,
        }))
    }

    pub(super) fn label(mut self, location: Option<Location>, label: String) -> Self {
        self.0
            .labels
            .extend(location.map(|location| (location, label)));
        self
    }

    pub(super) fn help(mut self, help: &'static str) -> Self {
        self.0.help = Some(help);
        self
    }

    /// The reason that the run stopped.
    pub fn kind(&self) -> FaultKind {
        self.0.kind
    }

    /// Where the mistake is. For a poisoned value that is where it was made, not where it was used.
    pub fn location(&self) -> Option<&Location> {
        self.0.labels.first().map(|(location, _)| location)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        for (location, label) in &self.0.labels {
            write!(f, "\n{location} {label}")?;
        }
        self.0
            .help
            .map_or(Ok(()), |help| write!(f, "\nhelp: {help}"))
    }
}

impl fmt::Debug for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Fault {}
