//! The timeline: the first so many slices, and the waits between them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use gpu_core::backend::profiler::{Operation, Position};
use gpu_core::backend::{Activity, ActivityKind};

use super::clock::{Scale, Ticks};
use super::tree::RangeId;
use crate::model::timeline::{Slice, SliceKind, Timeline, Track, Wait};

/// What waited.
#[derive(Clone, Copy)]
enum Waiter {
    /// The first operation after this position.
    Stream { at: Position, inferred: bool },
    /// This slice.
    Host(usize),
}

#[derive(Default)]
pub(super) struct Recorder {
    limit: usize,
    tracks: Vec<Track>,
    /// The track of each stream, by its device, lane and name.
    streams: HashMap<(usize, Option<usize>, Arc<str>), usize>,
    span_track: Option<usize>,
    names: HashMap<Arc<str>, usize>,
    slices: Vec<Slice>,
    /// The slices of ranges and spans, whose times are still in ticks.
    in_ticks: Vec<(usize, Range<Ticks>)>,
    /// The slices of operations.
    positions: Vec<(Position, usize)>,
    waits: Vec<(Position, Waiter)>,
    pub dropped: u64,
}

impl Recorder {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    pub fn is_on(&self) -> bool {
        self.limit > 0
    }

    fn has_room(&self) -> bool {
        self.slices.len() < self.limit
    }

    /// A device's records come later than the host's, so ranges leave it half of the room.
    pub fn has_room_for_ranges(&self) -> bool {
        self.has_room() && self.in_ticks.len() < self.limit.div_ceil(2)
    }

    /// Counts a dropped record unless there is `room`.
    fn admits(&mut self, room: bool) -> bool {
        self.dropped += u64::from(!room && self.is_on());
        room
    }

    fn add_track(&mut self, name: String, device: Option<usize>) -> usize {
        self.tracks.push(Track { name, device });
        self.tracks.len() - 1
    }

    /// The calling thread's track, which it keeps in `known`. It gets none once the timeline is full.
    pub fn thread(&mut self, known: &mut Option<usize>) -> Option<usize> {
        if known.is_none() && self.has_room() {
            let name = std::thread::current().name().map(str::to_owned);
            let name = name.unwrap_or_else(|| format!("thread {}", self.tracks.len()));
            *known = Some(self.add_track(name, None));
        }
        *known
    }

    fn add(
        &mut self,
        track: usize,
        kind: SliceKind,
        range: RangeId,
        name: &str,
        times: &Range<Duration>,
    ) -> usize {
        let name = self.names.get(name).copied().unwrap_or_else(|| {
            self.names.insert(name.into(), self.names.len());
            self.names.len() - 1
        });
        self.slices.push(Slice {
            track,
            name,
            kind,
            start: times.start,
            duration: times.end.saturating_sub(times.start),
            range: range as usize,
            bytes: None,
            value: None,
        });
        self.slices.len() - 1
    }

    pub fn range(
        &mut self,
        track: Option<usize>,
        range: RangeId,
        name: &str,
        ticks: Range<Ticks>,
        value: Option<i64>,
    ) {
        if self.admits(self.has_room_for_ranges())
            && let Some(track) = track
        {
            let kind = match self.span_track {
                Some(spans) if spans == track => SliceKind::Span,
                _ => SliceKind::Range,
            };
            let slice = self.add(track, kind, range, name, &Range::default());
            self.slices[slice].value = value;
            self.in_ticks.push((slice, ticks));
        }
    }

    /// The track that all spans share.
    pub fn spans(&mut self) -> Option<usize> {
        if self.span_track.is_none() && self.has_room_for_ranges() {
            self.span_track = Some(self.add_track("spans".into(), None));
        }
        self.span_track
    }

    pub fn blocked(
        &mut self,
        track: Option<usize>,
        range: RangeId,
        times: &Range<Duration>,
        on: Position,
    ) {
        if self.admits(self.has_room())
            && let Some(track) = track
        {
            let slice = self.add(track, SliceKind::Blocked, range, "blocked", times);
            self.waits.push((on, Waiter::Host(slice)));
        }
    }

    pub fn operation(
        &mut self,
        operation: &Operation,
        activity: &Activity<'_>,
        kernel: &str,
        bytes: u64,
    ) {
        if !self.admits(self.has_room()) {
            return;
        }
        let (kind, name) = match activity.kind {
            ActivityKind::Kernel => (SliceKind::Kernel, kernel),
            ActivityKind::Upload => (SliceKind::Upload, "upload"),
            ActivityKind::Download => (SliceKind::Download, "download"),
            ActivityKind::Copy => (SliceKind::Copy, "copy"),
            ActivityKind::Fill => (SliceKind::Fill, "fill"),
            ActivityKind::Collective => (SliceKind::Collective, "collective"),
            _ => (SliceKind::Other, "external code"),
        };
        let lane = operation.position.map(|position| position.lane.1);
        let stream = (operation.device, lane, operation.stream.clone());
        let track = self.streams.get(&stream).copied().unwrap_or_else(|| {
            let track = self.add_track(operation.stream.to_string(), Some(operation.device));
            self.streams.insert(stream, track);
            track
        });
        let slice = self.add(track, kind, operation.range, name, &activity.times);
        self.slices[slice].bytes = Some(bytes).filter(|&bytes| bytes > 0);
        (self.positions).extend(operation.position.map(|position| (position, slice)));
    }

    pub fn wait(&mut self, from: Position, at: Position, inferred: bool) {
        if self.admits(self.has_room() && self.waits.len() < self.limit) {
            self.waits.push((from, Waiter::Stream { at, inferred }));
        }
    }

    pub fn timeline(&self, scale: Scale) -> Timeline {
        let mut slices = self.slices.clone();
        for (slice, ticks) in &self.in_ticks {
            let start = scale.time(ticks.start);
            let duration = scale.time(ticks.end).saturating_sub(start);
            (slices[*slice].start, slices[*slice].duration) = (start, duration);
        }
        let mut names = vec![String::new(); self.names.len()];
        for (name, &index) in &self.names {
            names[index] = name.to_string();
        }
        Timeline {
            tracks: self.tracks.clone(),
            names,
            waits: self.waits(),
            slices,
        }
    }

    /// The waits that have a slice at each end.
    fn waits(&self) -> Vec<Wait> {
        let mut positions = self.positions.clone();
        positions.sort_by_key(|&(position, slice)| (position, self.slices[slice].start));
        let after = |at: Position| positions.partition_point(|&(position, _)| position <= at);
        let slice = |index: usize, beside: Position| {
            let &(position, slice) = positions.get(index)?;
            (position.lane == beside.lane).then_some(slice)
        };
        let resolve = |&(from, waiter): &(Position, Waiter)| {
            let (to, inferred) = match waiter {
                Waiter::Stream { at, inferred } => (slice(after(at), at)?, inferred),
                Waiter::Host(slice) => (slice, false),
            };
            let from = slice(after(from).checked_sub(1)?, from)?;
            Some(Wait { from, to, inferred })
        };
        self.waits.iter().filter_map(resolve).collect()
    }
}
