//! The timeline in the Trace Event Format, which Perfetto and Chrome's DevTools open.
//!
//! The host and each device of a rank are a *process* there, and each lane of a track is a *thread*.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use crate::Profile;
use crate::model::timeline::SliceKind;
use crate::output::lanes;
use crate::plain;
use crate::report::heading;
use crate::saved::Saved;

/// Of every event, since DevTools joins an arrow only to slices of its own category.
const CATEGORY: &str = "gpulane";
/// How far inside the end of a slice a mark stands, so that it nests there.
const MARK: Duration = Duration::from_nanos(1);

#[derive(Clone, Copy, Serialize)]
struct Thread {
    pid: usize,
    tid: usize,
}

#[derive(Serialize)]
struct Complete<'a> {
    ph: &'static str,
    name: &'a str,
    cat: &'static str,
    #[serde(flatten)]
    thread: Thread,
    ts: f64,
    dur: f64,
    args: Arguments<'a>,
}

#[derive(Serialize)]
struct Arguments<'a> {
    kind: Saved<SliceKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    range: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<i64>,
}

struct Trace<'a> {
    out: &'a mut dyn Write,
    events: usize,
    /// Processes, threads and arrows are numbered from one sequence, so no viewer confuses them.
    ids: usize,
}

pub fn write(profiles: &[Profile], out: &mut dyn Write) -> io::Result<()> {
    write!(out, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
    let started = |profile: &Profile| profile.run.process.started;
    let first = profiles.iter().map(started).min().unwrap_or_default();
    let mut trace = Trace {
        out,
        events: 0,
        ids: 0,
    };
    for profile in profiles {
        trace.profile(profile, started(profile) - first)?;
    }
    writeln!(trace.out, "\n]}}")
}

impl Trace<'_> {
    fn profile(&mut self, profile: &Profile, offset: Duration) -> io::Result<()> {
        let timeline = &profile.run.timeline;
        let order = lanes::in_order(timeline);
        let threads = self.threads(profile, &order)?;
        let moment = |time: Duration| microseconds(time.saturating_add(offset));

        let names: Vec<_> = timeline
            .names
            .iter()
            .map(|name| plain::line(name, 1000))
            .collect();
        let paths = paths(profile);
        for &index in &order {
            let slice = &timeline.slices[index];
            let is_call = matches!(slice.kind, SliceKind::Range | SliceKind::Span);
            self.event(&Complete {
                ph: "X",
                name: &names[slice.name],
                cat: CATEGORY,
                thread: threads[index],
                ts: moment(slice.start),
                dur: microseconds(slice.duration),
                args: Arguments {
                    kind: Saved(slice.kind),
                    range: (!is_call && slice.range != 0).then(|| &*paths[slice.range]),
                    bytes: slice.bytes,
                    value: slice.value,
                },
            })?;
        }
        for wait in &timeline.waits {
            let (from, to) = (&timeline.slices[wait.from], &timeline.slices[wait.to]);
            let (tail, mut head) = (from.start, to.start);
            // Viewers join the starts of slices, from the earlier to the later. The host often
            // begins to wait before the work starts, so its arrow goes to a mark at the wait's end.
            if to.kind == SliceKind::Blocked && to.duration > MARK {
                head = to.end() - MARK;
                let Thread { pid, tid } = threads[wait.to];
                self.event(&json!({
                    "ph": "X", "name": "wakes", "cat": CATEGORY, "pid": pid, "tid": tid,
                    "ts": moment(head), "dur": 0,
                }))?;
            }
            // The host's clock and a device's agree only roughly.
            if head < tail {
                continue;
            }
            let (id, name) = (
                self.id(),
                if wait.inferred {
                    "inferred wait"
                } else {
                    "wait"
                },
            );
            for (phase, slice, time) in [("s", wait.from, tail), ("f", wait.to, head)] {
                let Thread { pid, tid } = threads[slice];
                let mut end = json!({
                    "ph": phase, "name": name, "cat": CATEGORY, "id": id,
                    "pid": pid, "tid": tid, "ts": moment(time),
                });
                if phase == "f" {
                    // Binds the head to the slice that encloses it, and not to the next.
                    end["bp"] = "e".into();
                }
                self.event(&end)?;
            }
        }
        Ok(())
    }

    /// Names a thread for each lane in use, and returns the thread of each slice.
    fn threads(&mut self, profile: &Profile, order: &[usize]) -> io::Result<Vec<Thread>> {
        let timeline = &profile.run.timeline;
        let rank = profile
            .rank()
            .map_or_else(String::new, |rank| format!("rank {rank} "));
        let host = self.process(&heading::title(profile))?;
        let devices = (profile.devices().iter())
            .map(|device| self.process(&format!("{rank}{}", heading::device_name(device))))
            .collect::<io::Result<Vec<_>>>()?;

        let places = lanes::places(timeline, order);
        let keys =
            || (timeline.slices.iter().zip(&places)).map(|(slice, at)| (slice.track, at.lane));
        let mut threads: BTreeMap<_, _> =
            keys().map(|key| (key, Thread { pid: 0, tid: 0 })).collect();
        for (&(track, lane), thread) in &mut threads {
            let track = &timeline.tracks[track];
            let pid = track.device.map_or(host, |device| devices[device]);
            *thread = Thread {
                pid,
                tid: self.id(),
            };
            let mut name = plain::line(&track.name, 100);
            if lane > 0 {
                name += &format!(" ({})", lane + 1);
            }
            self.describe("thread_name", *thread, json!({ "name": name }))?;
            self.describe(
                "thread_sort_index",
                *thread,
                json!({ "sort_index": thread.tid }),
            )?;
        }
        Ok(keys().map(|key| threads[&key]).collect())
    }

    fn process(&mut self, name: &str) -> io::Result<usize> {
        let pid = self.id();
        let thread = Thread { pid, tid: 0 };
        self.describe("process_name", thread, json!({ "name": name }))?;
        self.describe("process_sort_index", thread, json!({ "sort_index": pid }))?;
        Ok(pid)
    }

    fn describe(&mut self, what: &str, Thread { pid, tid }: Thread, args: Value) -> io::Result<()> {
        self.event(&json!({ "ph": "M", "name": what, "pid": pid, "tid": tid, "args": args }))
    }

    fn id(&mut self) -> usize {
        self.ids += 1;
        self.ids
    }

    fn event(&mut self, event: &impl Serialize) -> io::Result<()> {
        self.out
            .write_all(if self.events == 0 { b"\n" } else { b",\n" })?;
        self.events += 1;
        plain::json(self.out, event)
    }
}

/// Each range's names from the root, such as `step > forward`.
fn paths(profile: &Profile) -> Vec<String> {
    let mut paths = vec![String::new()];
    for range in &profile.ranges()[1..] {
        let name = plain::line(&range.name, 100);
        paths.push(match range.parent {
            Some(parent @ 1..) => plain::line(&format!("{} > {name}", paths[parent]), 300),
            _ => name,
        });
    }
    paths
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1000.0
}
