//! The spans of the `tracing` crate, as the tools that listen to ranges see them.

use std::future::{Future, poll_fn};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::thread::{self, ThreadId};

use gpu_core::backend::{self, RangeInfo, subscribe_to_ranges};
use gpu_profile::{Options, Profiler, RangeLayer};
use tracing::{Dispatch, Instrument, dispatcher, field, info_span};
use tracing_subscriber::layer::SubscriberExt;

/// What each thread did, as `name(` for a range that opens and `)` for one that ends.
#[derive(Default)]
struct Log(Mutex<Vec<(ThreadId, String)>>);

impl Log {
    fn add(&self, text: String) {
        self.0.lock().unwrap().push((thread::current().id(), text));
    }
}

impl backend::Range for Log {
    fn push(&self, range: &RangeInfo<'_>) {
        let value = range.value.map(|value| format!("={value}"));
        let color = range.color.map(|color| format!("#{color:x}"));
        self.add(format!(
            "{}{}{}(",
            range.name,
            value.unwrap_or_default(),
            color.unwrap_or_default()
        ));
    }

    fn pop(&self) {
        self.add(")".into());
    }

    fn start(&self, _: &RangeInfo<'_>) -> u64 {
        0
    }

    fn end(&self, _: u64) {}
}

fn subscriber() -> Dispatch {
    tracing_subscriber::registry()
        .with(RangeLayer::new())
        .into()
}

/// The ranges that `program` opens on this thread.
fn ranges_of(subscriber: &Dispatch, program: impl FnOnce()) -> String {
    let log = Arc::new(Log::default());
    let _listening = subscribe_to_ranges(log.clone());
    dispatcher::with_default(subscriber, program);
    let (entries, this) = (log.0.lock().unwrap(), thread::current().id());
    let own = entries.iter().filter(|(thread, _)| *thread == this);
    own.map(|(_, text)| text.as_str()).collect()
}

#[test]
fn spans_nest_with_ranges_and_carry_a_number_and_a_colour() {
    let ranges = ranges_of(&subscriber(), || {
        let step = info_span!("step", color = 0xff8000, name = "x", number = field::Empty);
        step.in_scope(|| {
            gpu_core::range!("plain");
            info_span!("layer", index = 3usize, width = 512).in_scope(|| {});
        });
        step.record("number", -7).in_scope(|| {});
    });
    assert_eq!(ranges, "step#ff8000(plain(layer=3()))step=-7#ff8000()");
}

#[test]
fn spans_that_are_left_out_of_order_stay_balanced() {
    let ranges = ranges_of(&subscriber(), || {
        let outer = info_span!("outer").entered();
        let _inner = info_span!("inner").entered();
        drop(outer);
    });
    assert_eq!(ranges, "outer(inner())inner()");
}

#[test]
fn a_task_is_in_its_span_on_whichever_thread_polls_it() {
    let subscriber = subscriber();
    let task = |name: &'static str| {
        let mut polls = 0;
        poll_fn(move |_| {
            polls += 1;
            gpu_core::range!("{name}{polls}");
            if polls < 2 {
                Poll::Pending
            } else {
                Poll::Ready(())
            }
        })
    };
    let (mut a, mut b) = dispatcher::with_default(&subscriber, || {
        let a = Box::pin(task("a").instrument(info_span!("A")));
        (a, Box::pin(task("b").instrument(info_span!("B"))))
    });
    let context = || Context::from_waker(Waker::noop());

    let here = ranges_of(&subscriber, || {
        assert!(a.as_mut().poll(&mut context()).is_pending());
        assert!(b.as_mut().poll(&mut context()).is_pending());
    });
    let there = thread::scope(|scope| {
        let finish = || assert!(a.as_mut().poll(&mut context()).is_ready());
        scope
            .spawn(|| ranges_of(&subscriber, finish))
            .join()
            .unwrap()
    });
    assert_eq!((&*here, &*there), ("A(a1())B(b1())", "A(a2())"));
}

#[test]
fn work_after_an_await_is_credited_to_its_task() -> gpu_core::Result<()> {
    let device = gpu_mock::Mock::builder().build().device(0)?;
    let (stream, subscriber) = (device.stream("main")?, subscriber());
    let profiler = Profiler::start_on(&device, &Options::default())?;
    let mut is_first = true;
    let pause = poll_fn(move |_| match std::mem::take(&mut is_first) {
        true => Poll::Pending,
        false => Poll::Ready(()),
    });
    let request = async {
        stream.upload(&[0u8; 100])?;
        pause.await;
        stream.upload(&[0u8; 20])
    };
    let span = dispatcher::with_default(&subscriber, || info_span!("request"));
    let mut request = Box::pin(request.instrument(span));
    let mut poll = || {
        let mut context = Context::from_waker(Waker::noop());
        request.as_mut().poll(&mut context).is_ready()
    };

    assert!(!poll());
    stream.upload(&[0u8; 3])?;
    assert!(thread::scope(|scope| scope.spawn(poll).join().unwrap()));
    stream.sync()?;
    let profile = profiler.stop();
    assert_eq!(
        profile.range(&["request"]).unwrap().total.uploaded_bytes,
        120
    );
    assert_eq!(profile.root().own.uploaded_bytes, 3);
    Ok(())
}
