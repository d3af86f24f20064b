//! Panics in the code that the core calls: a backend's, and a waker's.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};

use gpu_core::{Result, Stream};
use gpu_testkit::Null;

fn unfinished_backend() -> Result<Stream> {
    Null {
        submit: |_| unimplemented!("submit"),
        ..Null::default()
    }
    .device()?
    .stream("main")
}

#[test]
fn a_backend_that_panics_in_submit_fails_its_stream() -> Result<()> {
    let stream = unfinished_backend()?;
    let mut x = stream.empty::<u32>(4)?;
    assert!(catch_unwind(AssertUnwindSafe(|| stream.fill(&mut x, 1))).is_err());
    assert!(stream.sync().unwrap_err().to_string().contains("panic"));
    Ok(())
}

#[test]
fn a_backend_that_panics_on_held_work_fails_that_stream_and_spares_whoever_released_it()
-> Result<()> {
    let stream = unfinished_backend()?;
    let hold = stream.hold()?;
    stream.fill(&mut stream.empty::<u32>(4)?, 1)?;
    drop(hold);
    assert!(
        stream
            .sync()
            .unwrap_err()
            .to_string()
            .contains("not implemented: submit")
    );
    Ok(())
}

/// Has `on_wake` woken while a stream submits the held work behind a future's event.
fn wake_during_a_flush(on_wake: fn(&Stream)) -> Result<()> {
    struct Task(Stream, fn(&Stream), AtomicBool);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.2.store(true, SeqCst);
            self.1(&self.0);
        }
    }
    let stream = Null::default().device()?.stream("main")?;
    let (mut x, hold) = (stream.empty::<u32>(1)?, stream.hold()?);
    let future = pin!(stream.record()?.into_future());
    stream.fill(&mut x, 1)?;
    let task = Arc::new(Task(stream.clone(), on_wake, AtomicBool::new(false)));
    assert!(
        future
            .poll(&mut Context::from_waker(&Waker::from(task.clone())))
            .is_pending()
    );
    drop(hold);
    assert!(task.2.load(SeqCst));
    stream.sync()
}

#[test]
fn a_waker_that_panics_harms_nothing() -> Result<()> {
    wake_during_a_flush(|_| panic!("the executor is gone"))
}

#[test]
fn a_waker_may_use_the_stream_that_wakes_it() -> Result<()> {
    wake_during_a_flush(|stream| stream.sync().unwrap())
}
