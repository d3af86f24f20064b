//! What happened when, on each thread and stream.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{bounded, nanoseconds};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Timeline {
    #[serde(deserialize_with = "bounded::list::<{ bounded::RECORDS }, _, _>")]
    pub tracks: Vec<Track>,
    /// The names of slices, each once.
    #[serde(deserialize_with = "bounded::list::<{ bounded::RECORDS }, _, _>")]
    pub names: Vec<String>,
    /// In any order.
    #[serde(deserialize_with = "bounded::list::<{ bounded::RECORDS }, _, _>")]
    pub slices: Vec<Slice>,
    #[serde(deserialize_with = "bounded::list::<{ bounded::RECORDS }, _, _>")]
    pub waits: Vec<Wait>,
}

/// A stream, or else a thread of the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Track {
    pub name: String,
    /// For a stream, the index of its device.
    #[serde(default)]
    pub device: Option<usize>,
}

/// One call of a range, or one operation. The slices of a track may nest or overlap.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Slice {
    pub track: usize,
    /// An index into the names.
    pub name: usize,
    pub kind: SliceKind,
    /// Since the profile began, on the host's clock.
    #[serde(rename = "start_ns", with = "nanoseconds")]
    pub start: Duration,
    #[serde(rename = "duration_ns", with = "nanoseconds")]
    pub duration: Duration,
    /// The index of the range that this is a call of, or that queued it.
    #[serde(default)]
    pub range: usize,
    /// Of a copy, fill or collective.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// The number attached to this call of a range.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<i64>,
}

impl Slice {
    pub fn end(&self) -> Duration {
        self.start.saturating_add(self.duration)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SliceKind {
    Range,
    /// A range that belongs to no thread.
    Span,
    /// The host waits for a device.
    Blocked,
    Kernel,
    Upload,
    Download,
    /// Within a device, or between two.
    Copy,
    Fill,
    Collective,
    /// Anything else, which includes the kinds that a later release added.
    #[serde(other)]
    Other,
}

/// The slice `to` waited for the end of the slice `from`. Both are indices into the slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub from: usize,
    /// The next operation of the stream that waited, or the host's `Blocked` slice.
    pub to: usize,
    /// Whether gpulane added the wait.
    #[serde(default)]
    pub inferred: bool,
}
