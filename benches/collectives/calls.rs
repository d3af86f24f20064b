//! What one small all-reduce costs the host.

use std::time::{Duration, Instant, SystemTime};

use cudarc::driver::CudaEvent;
use cudarc::driver::result::event;
use cudarc::driver::sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
use gpulane::{Collective, Reduce, Stream};

use crate::rig::{Rig, address};
use crate::timing::{compare, each, median};
use crate::{Mode, Outcome};

const LEN: usize = 1024;

/// NCCL has nothing to do for one rank in place, so this is gpulane's own cost.
pub fn overhead(rig: &Rig, [mode, _]: &[Mode; 2]) -> Outcome {
    compare_queuing(rig, mode, "A call that NCCL skips", 512, 51)
}

pub fn queue(rig: &Rig, modes: &[Mode; 2]) -> Outcome {
    modes
        .iter()
        .try_for_each(|mode| compare_queuing(rig, mode, "Queuing 4 KiB", 32, 15))
}

fn compare_queuing(rig: &Rig, mode: &Mode, title: &str, calls: usize, batches: usize) -> Outcome {
    let (stream, peer) = (rig.device.stream("queue")?, rig.context.new_stream()?);
    let (mut buffer, peer_buffer) = (stream.zeros::<f32>(LEN)?, peer.alloc_zeros::<f32>(LEN)?);
    let (peer_stream, peer_address) = (peer.cu_stream(), address(&peer_buffer, &peer));
    // SAFETY: all ranks run this same code.
    let unchecked = unsafe { mode.ours.unchecked() };

    // The first call of a batch wakes NCCL's threads, and is not timed.
    let raw = |event: Option<&CudaEvent>| {
        let call = || {
            // SAFETY: the buffer has `LEN` floats and one stream, and all ranks run this same code.
            unsafe { mode.raw.all_reduce(peer_stream, peer_address, LEN) }?;
            // SAFETY: the event and the stream are alive, and of the current context.
            let record =
                |event: &CudaEvent| unsafe { event::record(event.cu_event(), peer_stream) };
            Ok(event.map_or(Ok(()), record)?)
        };
        let time = call().and_then(|()| each(calls, call));
        peer.synchronize()?;
        time
    };
    let event = rig.context.new_event(Some(CU_EVENT_DISABLE_TIMING))?;
    let mut ours = || {
        rig.without_context(|| {
            let mut call = || Ok(unchecked.all_reduce(&stream, &mut buffer, Reduce::Sum)?);
            let time = call().and_then(|()| each(calls, call));
            stream.sync()?;
            time
        })
    };
    compare(
        &format!("{title}, {} mode", mode.name),
        batches,
        None,
        &mut [
            ("raw NCCL", &mut || raw(None)),
            // Whatever tells that a call has ended, as a deadline must, needs at least this.
            ("raw NCCL, and an event after each call", &mut || {
                raw(Some(&event))
            }),
            ("gpulane, unchecked", &mut ours),
        ],
    )
    .map(drop)
}

pub fn agreement(rig: &Rig, modes: &[Mode; 2]) -> Outcome {
    let stream = rig.device.stream("agreement")?;
    for Mode { name, ours, .. } in modes {
        // SAFETY: all ranks run this same code.
        let unchecked = unsafe { ours.unchecked() };
        let times = compare(
            &format!("From a lone 4 KiB call until the last rank has launched it, {name} mode"),
            9,
            None,
            &mut [
                ("unchecked", &mut || until_launched(&unchecked, &stream)),
                ("checked", &mut || until_launched(ours, &stream)),
            ],
        )?;
        println!("  agreement adds {:.0} us", (times[1] - times[0]) * 1e6);
    }
    Ok(())
}

/// The ranks call at the same moments by the host's clock, so that none is timed waiting for another
/// to arrive. The device's part is left out: it is the same with and without agreement.
fn until_launched(world: &Collective, stream: &Stream) -> Outcome<f64> {
    const LEAD: Duration = Duration::from_millis(15);
    const PERIOD: Duration = Duration::from_millis(1);
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let greatest = |value: f64| -> Outcome<f64> {
        let mut value = stream.upload(&[value])?;
        world.all_reduce(stream, &mut value, Reduce::Max)?;
        Ok(stream.download(&value)?.wait()?[0])
    };
    let mut buffer = stream.zeros::<f32>(LEN)?;
    let first = Duration::from_secs_f64(greatest(now().as_secs_f64())?) + LEAD;
    let mut times = Vec::new();
    for call in 0..9 {
        while now() < first + call * PERIOD {
            std::hint::spin_loop();
        }
        let start = Instant::now();
        world.all_reduce(stream, &mut buffer, Reduce::Sum)?;
        // SAFETY: it queues nothing. It returns once the stream is no longer held.
        unsafe { stream.external((), |_| Ok(())) }?;
        times.push(start.elapsed().as_secs_f64());
    }
    greatest(median(times))
}
