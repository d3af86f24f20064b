//! What the devices were asked to do, and when they do it on the virtual clock.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::ops::Deref;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use gpu_core::backend::CollectiveKind;

use crate::Link;
use crate::report::{Line, Source};

/// One piece of queued work.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Operation {
    /// What it does.
    pub kind: OperationKind,
    /// The index of its stream's device.
    pub device: usize,
    /// The name of its stream.
    pub stream: Arc<str>,
    /// The bytes that it moves. For a kernel, the size of all its buffers.
    pub bytes: usize,
    /// When it starts.
    pub start: Duration,
    /// When it ends.
    pub end: Duration,
    /// The call that queued it.
    pub location: &'static Location<'static>,
}

/// What an [`Operation`] does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OperationKind {
    /// A copy over this link. Uploads, writes and downloads are copies too.
    Copy(Link),
    /// A fill.
    Fill,
    /// A launch of the kernel of this name.
    Kernel(Arc<str>),
    /// One rank's part in a collective.
    Collective(CollectiveKind),
    /// Foreign code, which the simulator cannot run.
    External,
}

impl Operation {
    /// How long it takes.
    pub fn duration(&self) -> Duration {
        self.end - self.start
    }

    /// Whether the two run at the same time for a while.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.start.max(other.start) < self.end.min(other.end)
    }
}

impl fmt::Display for OperationKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Copy(Link::Upload) => f.write_str("upload"),
            Self::Copy(Link::Download) => f.write_str("download"),
            Self::Copy(Link::Peer) => f.write_str("peer copy"),
            Self::Copy(_) => f.write_str("copy"),
            Self::External => f.write_str("external code"),
            Self::Fill => f.write_str("fill"),
            Self::Kernel(name) => write!(f, "kernel `{name}`"),
            Self::Collective(kind) => write!(f, "{kind:?}"),
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kind,
            device,
            stream,
            bytes,
            start,
            end,
            location,
        } = self;
        let line = Line(location);
        write!(
            f,
            "{start:>10.3?} to {end:>10.3?}  mock:{device} {stream:?}  {kind}, {bytes} bytes, at {line}"
        )
    }
}

/// The latest operations, in the order in which they reached the devices. It derefs to a slice, and
/// prints one line for each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    operations: Vec<Operation>,
    omitted: u64,
}

impl Trace {
    /// How many older operations were left out. See [`Builder::trace_limit`](crate::Builder::trace_limit).
    pub fn omitted(&self) -> u64 {
        self.omitted
    }

    /// The launches of the kernel `name`.
    pub fn kernels<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Operation> {
        self.iter().filter(
            move |op| matches!(&op.kind, OperationKind::Kernel(kernel) if **kernel == *name),
        )
    }

    /// The copies over `link`.
    pub fn copies(&self, link: Link) -> impl Iterator<Item = &Operation> {
        self.iter()
            .filter(move |op| op.kind == OperationKind::Copy(link))
    }
}

impl Deref for Trace {
    type Target = [Operation];

    fn deref(&self) -> &[Operation] {
        &self.operations
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.omitted > 0 {
            writeln!(f, "({} earlier operations)", self.omitted)?;
        }
        self.iter()
            .try_for_each(|operation| writeln!(f, "{operation}"))
    }
}

/// A wait that gpulane added because the program did not order two conflicting accesses.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InferredWait {
    /// The stream that waited, the first time.
    pub stream: Arc<str>,
    /// The call that was made to wait.
    pub location: &'static Location<'static>,
    /// The stream that it waited for, the first time.
    pub after_stream: Arc<str>,
    /// The earlier access.
    pub after: &'static Location<'static>,
    /// How often the one source line waited for the other.
    pub count: u64,
}

impl fmt::Display for InferredWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (line, after) = (Line(self.location), Line(self.after));
        write!(
            f,
            "{line} on stream {:?} waits for {after} on stream {:?}",
            self.stream, self.after_stream
        )?;
        if self.count > 1 {
            write!(f, " ({} times)", self.count)?;
        }
        Ok(())
    }
}

/// Keeps the trace and the inferred waits, in bounded memory.
#[derive(Default)]
pub(crate) struct Recorder {
    limit: usize,
    operations: VecDeque<Operation>,
    omitted: u64,
    pub waits: Vec<InferredWait>,
    wait_of_lines: HashMap<(Source, Source), usize>,
}

impl Recorder {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    pub fn operation(&mut self, operation: Operation) {
        self.operations.push_back(operation);
        if self.operations.len() > self.limit {
            self.operations.pop_front();
            self.omitted += 1;
        }
    }

    pub fn wait(&mut self, wait: InferredWait) {
        let at = *self
            .wait_of_lines
            .entry((wait.location, wait.after))
            .or_insert(self.waits.len());
        match self.waits.get_mut(at) {
            Some(known) => known.count += wait.count,
            None => self.waits.push(wait),
        }
    }

    pub fn trace(&self) -> Trace {
        Trace {
            operations: self.operations.iter().cloned().collect(),
            omitted: self.omitted,
        }
    }
}
