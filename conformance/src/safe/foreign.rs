//! Adopted memory and streams. The backend's own traits play the other library.

use std::ffi::c_void;
use std::pin::pin;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use gpu_core::backend::{self, Memory, Op, Origin, Region, StreamDescriptor};
use gpu_core::{Capability, Device, ErrorKind, Refused, Stream, Waits};

use crate::Subject;
use crate::check::{Check, Stop, equal, refused, same};
use crate::host::Signal;
use crate::lab::{Lab, fetch};
use crate::probe::Call;

cases! {
    O1: an_adopted_stream_takes_work_from_any_thread;
    O2: an_adopted_streams_events_cover_its_owners_work;
    O3: adopted_memory_counts_as_written_on_its_stream;
    M1: the_owner_of_adopted_memory_outlives_its_work,
        the_owner_of_an_adopted_stream_outlives_its_work,
        a_panic_of_an_owners_drop_goes_no_further,
        an_owner_may_use_the_stream_in_whose_turn_its_buffer_was_dropped;
    G1: a_graph_replays_on_an_adopted_stream_and_keeps_adopted_memory;
    M3: adopted_memory_may_start_at_any_element;
    M4: what_cannot_be_adopted_is_refused_and_its_owner_given_back,
        another_devices_memory_is_not_adopted;
}

/// Sets its signal when it is dropped.
pub(super) struct Watched<T>(pub T, pub Signal);

impl<T> Drop for Watched<T> {
    fn drop(&mut self) {
        self.1.set();
    }
}

/// Runs its function when it is dropped.
pub(super) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Another library's allocation.
#[derive(Clone)]
pub(crate) struct Theirs(Arc<dyn Memory>);

impl Theirs {
    pub fn holding(device: &Device, values: &[impl bytemuck::Pod]) -> Check<Self> {
        let data: &[u8] = bytemuck::cast_slice(values);
        let memory = device.raw().allocate(data.len())?;
        let stream = device.raw().stream(&StreamDescriptor::new("theirs"))?;
        let to = Region::new(&memory, 0..data.len());
        // SAFETY: the memory is new, and outlives the write.
        unsafe { stream.submit(&Op::Write { data, to }, &Origin::caller()) }?;
        stream.record()?.wait()?;
        Ok(Self(memory))
    }

    /// The address of its byte `offset`.
    pub fn at<T>(&self, offset: usize) -> Check<*mut T> {
        let base = self.0.device_pointer();
        let base = base.ok_or_else(|| Stop::failed("the device adopts, but has no addresses"))?;
        Ok(without_provenance_mut(base as usize + offset))
    }
}

fn handle_of(stream: &dyn backend::Stream) -> Check<*mut c_void> {
    let mut handle = null_mut();
    stream.external(&[], &Origin::caller(), &mut |its| handle = its)?;
    Ok(handle)
}

/// Checks that `signal` stays unset for a moment, in which the library's threads can run.
pub(super) fn stays_unset<const N: usize>(lab: &Lab<N>, signal: &Signal) -> Check {
    lab.host.sleep(Duration::from_millis(3))?;
    ensure!(!signal.is_set(), "an owner was dropped under queued work");
    Ok(())
}

fn adopted_memory_counts_as_written_on_its_stream(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let ([a, b], theirs) = (
        lab.streams(Waits::Explicit)?,
        Theirs::holding(lab.device(), &[4u32, 5])?,
    );
    // SAFETY: the owner is the memory, and its write is complete.
    let x = unsafe { a.adopt(theirs.at::<u32>(0)?, 2, theirs) }?.named("theirs");
    refused(
        b.download(&x),
        ErrorKind::Race,
        &["theirs", "foreign code", "foreign.rs"],
    )?;
    b.wait(&a.record()?)?;
    same(&fetch(&b, &x)?, &[4, 5])?;
    equal(lab.device().live_buffers().len(), 1)?;
    drop(x);
    equal(lab.device().live_buffers().len(), 0)?;
    let pool = lab.device().pool().stats();
    equal((pool.peak_in_use, pool.cached), (0, 0))
}

fn the_owner_of_adopted_memory_outlives_its_work(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let ([a, b], dropped) = (lab.streams(Waits::Inferred)?, Signal::default());
    let theirs = Theirs::holding(lab.device(), &[4u32, 5])?;
    // SAFETY: the owner holds the memory, and its write is complete.
    let mut head = unsafe { a.adopt(theirs.at::<u32>(0)?, 2, Watched(theirs, dropped.clone())) }?;
    let (tail, hold) = (head.split_off(1)?, b.hold()?);
    let pending = b.download(&tail)?;
    drop((head, tail));
    a.sync()?;
    stays_unset(lab, &dropped)?;
    drop(hold);
    // With no further call of the program.
    dropped.wait(&lab.host, "the owner's drop")?;
    same(&pending.wait()?, &[5])?;

    // With the work complete, the buffer's own drop does it.
    let (theirs, dropped) = (Theirs::holding(lab.device(), &[6u32])?, Signal::default());
    // SAFETY: as above.
    let x = unsafe { a.adopt(theirs.at::<u32>(0)?, 1, Watched(theirs, dropped.clone())) }?;
    same(&fetch(&a, &x)?, &[6])?;
    drop(x);
    ensure!(dropped.is_set(), "an idle buffer kept its owner");
    Ok(())
}

fn a_panic_of_an_owners_drop_goes_no_further(lab: &Lab) -> Check {
    struct Panics;
    impl Drop for Panics {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new("planned"));
        }
    }
    lab.require(Capability::Adoption)?;
    let (stream, theirs) = (lab.stream()?, Theirs::holding(lab.device(), &[1u32, 2, 3])?);
    let dropped = Signal::default();
    // SAFETY: `theirs` outlives all the work, and the three buffers do not overlap.
    unsafe {
        let idle = stream.adopt(theirs.at::<u32>(0)?, 1, Panics)?;
        stream.sync()?;
        drop(idle);
        let _hold = stream.hold()?;
        stream.adopt(theirs.at::<u32>(4)?, 1, Panics)?;
        stream.adopt(theirs.at::<u32>(8)?, 1, Watched((), dropped.clone()))?;
    }
    Ok(dropped.wait(&lab.host, "the next owner's drop")?)
}

/// Has `value` dropped by a thread that is calling the backend's stream.
///
/// The thread that releases a hold issues the held work, and wakes futures as it goes. A task that
/// has been cancelled is dropped with its last waker.
pub(super) fn drop_in_a_turn(stream: &Stream, value: impl Send + Sync + 'static) -> Check {
    struct Task<T>(T);
    #[allow(unknown_lints, clippy::manual_noop_waker, reason = "it owns a value")]
    impl<T> Wake for Task<T> {
        fn wake(self: Arc<Self>) {}
    }
    let hold = stream.hold()?;
    let mut future = pin!(stream.record()?.into_future());
    stream.zeros::<u32>(1)?;
    let waker = Waker::from(Arc::new(Task(value)));
    let polled = future.as_mut().poll(&mut Context::from_waker(&waker));
    ensure!(polled.is_pending(), "an event behind a hold is done");
    drop((waker, hold));
    Ok(())
}

fn an_owner_may_use_the_stream_in_whose_turn_its_buffer_was_dropped(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let (stream, theirs) = (lab.stream()?, Theirs::holding(lab.device(), &[1u32])?);
    let (own, synced) = (stream.clone(), Signal::default());
    let syncing = synced.clone();
    let owner = OnDrop(move || own.sync().into_iter().for_each(|()| syncing.set()));
    // SAFETY: the owner holds the memory, and its write is complete.
    let x = unsafe { stream.adopt(theirs.at::<u32>(0)?, 1, (owner, theirs)) }?;
    stream.sync()?;
    drop_in_a_turn(&stream, x)?;
    Ok(synced.wait(&lab.host, "the owner's use of the stream")?)
}

fn adopted_memory_may_start_at_any_element(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let (stream, theirs) = (lab.stream()?, Theirs::holding(lab.device(), &[0u32; 4])?);
    // SAFETY: the owner holds the memory, and its write is complete.
    let mut odd = unsafe { stream.adopt(theirs.at::<[u8; 4]>(1)?, 3, theirs.clone()) }?;
    stream.fill(&mut odd, [1, 2, 3, 4])?;
    stream.fill(odd.slice_mut(2..)?, [5; 4])?;
    refused(
        odd.slice(..)?.cast::<u32>(),
        ErrorKind::InvalidArgument,
        &["aligned"],
    )?;
    drop(odd);
    // SAFETY: as above, and the first buffer's work is before this point of the stream.
    let (whole, none) = unsafe {
        let whole = stream.adopt(theirs.at::<u8>(0)?, 16, theirs)?;
        (whole, stream.adopt(null_mut::<u8>(), 0, ())?)
    };
    equal(none.len(), 0)?;
    same(
        &fetch(&stream, &whole)?,
        &[0, 1, 2, 3, 4, 1, 2, 3, 4, 5, 5, 5, 5, 0, 0, 0],
    )
}

fn what_cannot_be_adopted_is_refused_and_its_owner_given_back(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let refuses = |pointer: *mut u32, len, kind, word| {
        // SAFETY: each call is refused.
        let adopted = unsafe { stream.adopt(pointer, len, "the owner") };
        let error = adopted.as_ref().map_err(|it| it.error().clone());
        refused(error, kind, &[word])?;
        equal(adopted.err().map(Refused::into_inner), Some("the owner"))
    };
    if !lab.device().supports(Capability::Adoption) {
        // SAFETY: the call is refused.
        let adopted = unsafe { lab.device().adopt_stream("theirs", null_mut(), ()) };
        refused(adopted, ErrorKind::Unsupported, &["streams", "`external`"])?;
        return refuses(&mut 0, 1, ErrorKind::Unsupported, "`external`");
    }
    let (theirs, kind) = (
        Theirs::holding(lab.device(), &[0u32; 4])?,
        ErrorKind::InvalidArgument,
    );
    refuses(null_mut(), 1, kind, "not device memory")?;
    refuses(&mut 0, 1, kind, "not device memory")?;
    refuses(theirs.at(0)?, 1 << 48, kind, "not device memory")?;
    refuses(theirs.at(2)?, 1, kind, "aligned")?;
    refuses(theirs.at(0)?, usize::MAX, kind, "overflows")?;
    refuses(
        without_provenance_mut(usize::MAX - 3),
        2,
        kind,
        "cannot be the start",
    )?;
    Ok(stream.sync()?)
}

fn another_devices_memory_is_not_adopted(subject: &Subject) -> Check {
    let lab = Lab::<2>::disguised(subject, Default::default())?;
    lab.require(Capability::Adoption)?;
    let [here, there] = &lab.devices;
    if here.info().dlpack_device == there.info().dlpack_device {
        return Err(Stop::Unsupported("the backend has one device".into()));
    }
    let theirs = Theirs::holding(there, &[1u32])?;
    // SAFETY: the call is refused.
    let adopted = unsafe { lab.stream()?.adopt(theirs.at::<u32>(0)?, 1, ()) };
    refused(adopted, ErrorKind::WrongDevice, &[]).map(drop)
}

fn an_adopted_stream_takes_work_from_any_thread(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let theirs = lab
        .device()
        .raw()
        .stream(&StreamDescriptor::new("theirs"))?;
    for handle in [handle_of(&*theirs)?, null_mut()] {
        // SAFETY: `theirs` outlives all the work, and the default stream never goes.
        let stream = unsafe { lab.device().adopt_stream("adopted", handle, ()) }?;
        let (ours, mut x) = (lab.stream()?, stream.empty(2)?);
        lab.slow_fill(&ours, &mut x, 1)?;
        let worker = lab.host.thread(move || {
            stream.fill(x.slice_mut(1..)?, 2)?;
            Ok(fetch(&stream, &x)?)
        })?;
        same(&worker.join()?, &[1, 2])?;
    }
    // Dropping the adopted stream has not destroyed it.
    Ok(theirs.record()?.wait()?)
}

fn the_owner_of_an_adopted_stream_outlives_its_work(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let theirs = lab
        .device()
        .raw()
        .stream(&StreamDescriptor::new("theirs"))?;
    let (handle, dropped) = (handle_of(&*theirs)?, Signal::default());
    let owner = Watched(theirs, dropped.clone());
    // SAFETY: the owner holds the stream.
    let stream = unsafe { lab.device().adopt_stream("adopted", handle, owner) }?;
    let hold = stream.hold()?;
    let x = stream.upload(&[1u8, 2])?;
    drop(stream);
    stays_unset(lab, &dropped)?;
    drop(hold);
    dropped.wait(&lab.host, "the owner's drop")?;
    same(&fetch(&lab.stream()?, &x)?, &[1, 2])
}

fn an_adopted_streams_events_cover_its_owners_work(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let raw = lab.device().raw();
    let theirs = raw.stream(&StreamDescriptor::new("theirs"))?;
    let handle = handle_of(&*theirs)?;
    // SAFETY: `theirs` outlives all the work.
    let stream = unsafe { lab.device().adopt_stream("adopted", handle, ()) }?;
    stream.sync()?;
    // gpulane has queued nothing since, yet must ask the device.
    let records = lab.tap().count(Call::Record);
    stream.sync()?;
    equal(lab.tap().count(Call::Record), records + 1)?;
    if handle.is_null() {
        // No other code can reach a stream that has no handle.
        return Ok(());
    }

    const LEN: usize = 16 << 20;
    let (memory, origin) = (raw.allocate(LEN)?, Origin::caller());
    for pattern in [[1], [2], [3]] {
        let (to, pattern) = (Region::new(&memory, 0..LEN), &pattern);
        // SAFETY: the memory is new, and outlives the fills.
        unsafe { theirs.submit(&Op::Fill { pattern, to }, &origin) }?;
    }
    let (memory, ours) = (Theirs(memory), lab.stream()?);
    ours.wait(&stream.record()?)?;
    // SAFETY: the owner is the memory, and the event covers its fills.
    let last = unsafe { ours.adopt(memory.at::<u8>(LEN - 1)?, 1, memory) }?;
    same(&fetch(&ours, &last)?, &[3])
}

fn a_graph_replays_on_an_adopted_stream_and_keeps_adopted_memory(lab: &Lab) -> Check {
    lab.require(Capability::Adoption)?;
    let (theirs, dropped) = (
        Theirs::holding(lab.device(), &[1u32, 2])?,
        Signal::default(),
    );
    let pointer = theirs.at::<u32>(0)?;
    // SAFETY: the default stream never goes. The owner holds the memory, whose write is complete.
    let (stream, x) = unsafe {
        let stream = lab.device().adopt_stream("adopted", null_mut(), ())?;
        let x = stream.adopt(pointer, 2, Watched(theirs, dropped.clone()))?;
        (stream, x)
    };
    let mut y = stream.zeros(4)?;
    let graph = stream.capture(|stream| {
        // SAFETY: the call is refused.
        let inside = unsafe { stream.adopt(pointer, 1, ()) };
        assert_eq!(
            inside.err().map(|refused| refused.error().kind()),
            Some(ErrorKind::Capture)
        );
        stream.copy(&x, y.slice_mut(..2)?)?;
        stream.copy(&x, y.slice_mut(2..)?)
    })?;
    drop(x);
    stream.sync()?;
    stays_unset(lab, &dropped)?;
    stream.replay(&graph)?;
    drop(graph);
    dropped.wait(&lab.host, "the owner's drop")?;
    same(&fetch(&stream, &y)?, &[1, 2, 1, 2])
}
