//! Foreign code in a stream. What it queues is the backend's business, so these queue nothing.

use gpu_core::{Error, ErrorKind, Waits};

use crate::check::{Check, equal, refused, same};
use crate::host::Signal;
use crate::lab::{Lab, fetch};

cases! {
    O1: foreign_code_waits_for_a_held_stream;
    O3: the_uses_of_foreign_code_are_tracked_like_a_launchs;
    F1: a_stream_goes_on_after_foreign_code_fails_or_panics;
}

fn foreign_code_waits_for_a_held_stream(lab: &Lab) -> Check {
    let (stream, released) = (lab.stream()?, Signal::default());
    let (hold, host, releasing) = (stream.hold()?, lab.host.clone(), released.clone());
    let releaser = lab.host.thread(move || {
        host.sleep(std::time::Duration::from_millis(5))?;
        releasing.set();
        drop(hold);
        Ok(())
    })?;
    // SAFETY: the closure queues nothing.
    let in_turn = unsafe { stream.external((), |_| Ok(released.is_set())) }?;
    ensure!(in_turn, "foreign code ran while its stream was held");
    releaser.join()
}

fn the_uses_of_foreign_code_are_tracked_like_a_launchs(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Explicit)?;
    let (mut x, mut y) = (a.upload(&[1u32; 4])?, a.upload(&[2u32; 4])?);
    // SAFETY: the closure queues nothing.
    let early = unsafe { b.external((&x,), |_| Ok(())) };
    refused(early, ErrorKind::Race, &[])?;
    a.sync()?;
    // SAFETY: as above.
    let bytes = unsafe { a.external((&x, y.slice_mut(1..3)?), |raw| Ok(raw.region(1)?.range())) }?;
    equal(bytes, 4..12)?;
    refused(b.fill(&mut x, 0), ErrorKind::Race, &["external"])?;
    refused(b.download(y.slice(2..)?), ErrorKind::Race, &["external"])?;
    same(
        &[fetch(&b, &x)?, fetch(&b, y.slice(3..)?)?].concat(),
        &[1, 1, 1, 1, 2],
    )
}

fn a_stream_goes_on_after_foreign_code_fails_or_panics(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let x = stream.upload(&[1u8])?;
    // SAFETY: the closure queues nothing.
    let failed = unsafe { stream.external((&x,), |_| Err::<(), _>(Error::other("planned"))) };
    refused(failed, ErrorKind::Other, &["planned"])?;
    let panicked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        // SAFETY: as above.
        unsafe { stream.external::<()>((&x,), |_| std::panic::resume_unwind(Box::new("planned"))) }
    }));
    ensure!(panicked.is_err(), "the panic was swallowed");
    same(&fetch(&stream, &x)?, &[1])
}
