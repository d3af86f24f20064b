//! Profiling ranges, as a sink sees them.

use std::panic::{catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use gpu_core::backend::{self, RangeInfo, RangeSubscription, subscribe_to_ranges};
use gpu_core::{Label, Range, Span, range};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::Subject;
use crate::case::Fixture;
use crate::check::{Check, Stop, equal};
use crate::host::lock;

cases! {
    T2: ranges_in_a_row_are_siblings,
        ranges_stay_balanced_through_early_return_and_panic,
        guards_dropped_in_any_order_keep_the_sink_nested,
        ranges_of_two_threads_do_not_nest,
        a_span_ends_on_another_thread,
        any_text_is_a_name,
        a_sink_sees_the_end_of_every_range_that_it_saw_open;
}

/// Writes down `name(` for a push, `)` for a pop, `name[` for a start and `]` for its end.
#[derive(Default)]
struct Log(Mutex<Vec<(ThreadId, String)>>);

impl Log {
    fn add(&self, entry: String) {
        lock(&self.0).push((thread::current().id(), entry));
    }

    /// Takes the entries of one thread: a sink also sees those of whatever else runs in the process.
    fn take(&self, thread: ThreadId) -> String {
        lock(&self.0)
            .extract_if(.., |entry| entry.0 == thread)
            .map(|entry| entry.1)
            .collect()
    }
}

impl backend::Range for Log {
    fn push(&self, range: &RangeInfo<'_>) {
        let color = range
            .color
            .map(|color| format!(" #{color:06x}"))
            .unwrap_or_default();
        let value = range
            .value
            .map(|value| format!(" ={value}"))
            .unwrap_or_default();
        self.add(format!("{}{color}{value}(", range.name));
    }

    fn pop(&self) {
        self.add(")".into());
    }

    fn start(&self, range: &RangeInfo<'_>) -> u64 {
        self.add(format!("{}[", range.name));
        range.name.len() as u64
    }

    fn end(&self, token: u64) {
        self.add(format!("]{token}"));
    }
}

/// Two sinks, which must see the same.
struct Sinks([(Arc<Log>, RangeSubscription); 2]);

impl Fixture for Sinks {
    fn open(_: &Subject) -> Check<Self> {
        Ok(Self([(); 2].map(|()| {
            let log = Arc::<Log>::default();
            (log.clone(), subscribe_to_ranges(log))
        })))
    }
}

impl Sinks {
    #[track_caller]
    fn take(&self, thread: ThreadId) -> Check<String> {
        let [first, second] = self.0.each_ref().map(|(log, _)| log.take(thread));
        equal(&second, &first)?;
        Ok(first)
    }

    #[track_caller]
    fn saw(&self, expected: &str) -> Check {
        equal(&*self.take(thread::current().id())?, expected)
    }
}

fn on_a_thread(body: impl FnOnce() + Send) -> Check<ThreadId> {
    let ended = thread::scope(|scope| scope.spawn(|| (body(), thread::current().id()).1).join());
    ended.map_err(|_| Stop::failed("a thread panicked"))
}

/// A sink's `push` has no result, so nothing that its tool returns can unbalance the stack.
fn ranges_in_a_row_are_siblings(sinks: &Sinks) -> Check {
    for layer in 0..3 {
        range!("layer {layer}");
    }
    sinks.saw("layer 0()layer 1()layer 2()")
}

fn ranges_stay_balanced_through_early_return_and_panic(sinks: &Sinks) -> Check {
    fn step(outcome: Option<()>) -> Option<()> {
        range!();
        range!("first");
        outcome?;
        range!("second");
        resume_unwind(Box::new("planned"))
    }
    step(None);
    sinks.saw("step(first())")?;
    ensure!(
        catch_unwind(|| step(Some(()))).is_err(),
        "the panic was not reached"
    );
    sinks.saw("step(first(second()))")
}

fn guards_dropped_in_any_order_keep_the_sink_nested(sinks: &Sinks) -> Check {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let (mut open, mut shown) = (Vec::<(String, Range)>::new(), Vec::new());
    for step in 0..400 {
        let choice = random.next_u32() as usize;
        if open.is_empty() || (choice.is_multiple_of(2) && step < 300) {
            open.push((format!("{step}("), Range::new(step)));
        } else {
            drop(open.remove(choice / 2 % open.len()));
        }
        for entry in sinks
            .take(thread::current().id())?
            .split_inclusive(['(', ')'])
        {
            if entry != ")" {
                shown.push(entry.to_owned());
            } else if shown.pop().is_none() {
                return Err(Stop::failed("a pop with no push"));
            }
        }
        equal(&shown, &open.iter().map(|(name, _)| name.clone()).collect())?;
    }
    Ok(())
}

fn ranges_of_two_threads_do_not_nest(sinks: &Sinks) -> Check {
    let (opened, closed) = (std::sync::Barrier::new(2), std::sync::Barrier::new(2));
    let a = Range::new("a");
    let other = thread::scope(|scope| {
        let other = scope.spawn(|| {
            let _b = Range::new("b");
            opened.wait();
            closed.wait();
        });
        opened.wait();
        drop(a);
        let early = sinks.take(other.thread().id());
        closed.wait();
        (other.thread().id(), early)
    });
    sinks.saw("a()")?;
    equal([other.1?, sinks.take(other.0)?], ["b(".into(), ")".into()])
}

fn a_span_ends_on_another_thread(sinks: &Sinks) -> Check {
    let outer = Range::new("outer");
    let span = Span::new("request");
    drop(outer);
    let other = on_a_thread(move || drop(span))?;
    sinks.saw("outer(request[)")?;
    equal(&*sinks.take(other)?, "]7")
}

fn any_text_is_a_name(sinks: &Sinks) -> Check {
    for name in ["", "nul\0%s{}\n\"流\"", &"x".repeat(100_000)] {
        drop(Range::new(name));
        sinks.saw(&format!("{name}()"))?;
    }
    drop(Range::open(|| {
        Label::constant("step").color(0x12_3456).value(-7)
    }));
    sinks.saw("step #123456 =-7()")
}

fn a_sink_sees_the_end_of_every_range_that_it_saw_open(sinks: &Sinks) -> Check {
    let (before, log) = (Range::new("before"), Arc::<Log>::default());
    let subscription = subscribe_to_ranges(log.clone());
    let during = Range::new("during");
    drop(subscription);
    drop((Range::new("after"), during, before));
    equal(&*log.take(thread::current().id()), "during()")?;
    sinks.saw("before(during(after()))")?;
    let leaker = on_a_thread(|| std::mem::forget(Range::new("leaked")))?;
    equal(&*sinks.take(leaker)?, "leaked()")
}
