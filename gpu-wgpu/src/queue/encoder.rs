//! Cuts the list of commands into submissions.

use std::collections::VecDeque;
use std::ops::Range;

use gpu_core::{ErrorKind, Result};

use super::command::Command;
use super::recording::{Aftermath, Leftovers, Recording};
use super::{Entry, Queue};

/// The most that staged downloads hold before the oldest must land.
const UNLANDED_BYTES: usize = 256 << 20;

/// The right to submit, which one thread has at a time.
#[derive(Default)]
pub struct Encoder {
    leftovers: Leftovers,
    /// The staged downloads that may not have reached their pinned memory yet, with their numbers.
    unlanded: VecDeque<(u64, Range<usize>)>,
    unlanded_bytes: usize,
}

impl Encoder {
    /// Submits as many of `entries` together as can be, and at least one.
    pub fn submit(&mut self, queue: &Queue, entries: &mut VecDeque<Entry>) -> Result<()> {
        let Some(first) = entries.front() else {
            return Ok(());
        };
        if let Some(download) = self.obstacle(&first.command) {
            queue.wait_submitted(download)?;
        }
        let completed = queue.completed();
        while let Some((_, landed)) = self.unlanded.front().filter(|(at, _)| *at <= completed) {
            self.unlanded_bytes -= landed.len();
            self.unlanded.pop_front();
        }

        let mut last = first.number;
        let mut aftermath = Aftermath::default();
        let outcome = queue.context.guard(ErrorKind::Other, "submit work", || {
            let mut recording = Recording::new(queue);
            while let Some(entry) = entries.pop_front() {
                last = entry.number;
                if let Command::Download { to, .. } = &entry.command {
                    self.unlanded.push_back((last, to.addresses()));
                    self.unlanded_bytes += to.len as usize;
                }
                // SAFETY: the core lets no write by the host or by another device overlap a copy that
                // is not complete. This device's later writes are not submitted yet, and its earlier
                // ones are staged downloads, for which `obstacle` has waited.
                unsafe { recording.add(entry.command, entry.group, &mut self.leftovers) }?;
                let fits = |next: &Entry| {
                    recording.takes(&next.command) && self.obstacle(&next.command).is_none()
                };
                if !entries.front().is_some_and(fits) {
                    break;
                }
            }
            recording.submit(&mut self.leftovers, &mut aftermath)
        });
        // The work of many streams is in one submission, so no single one of them can take the blame.
        let outcome = outcome
            .and_then(|inner| inner)
            .map_err(|cause| queue.context.lose(cause));
        queue.track(last, aftermath);
        outcome
    }

    /// The last staged download that must land before `command` is recorded.
    fn obstacle(&self, command: &Command) -> Option<u64> {
        if matches!(command, Command::Download { .. }) && self.unlanded_bytes >= UNLANDED_BYTES {
            return self.unlanded.front().map(|(number, _)| *number);
        }
        let touched = command.touches()?.addresses();
        let overlaps =
            |bytes: &Range<usize>| bytes.start < touched.end && touched.start < bytes.end;
        let download = self.unlanded.iter().rfind(|(_, bytes)| overlaps(bytes));
        download.map(|(number, _)| *number)
    }
}
