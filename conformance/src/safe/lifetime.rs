//! Dropped handles, and the reuse of their memory.

use gpu_core::{Buffer, Result, Stream, Waits};

use crate::Subject;
use crate::check::{Check, equal, same};
use crate::lab::{Lab, POLICIES, fetch};

cases! {
    M1: a_buffer_dropped_during_its_download_is_not_overwritten,
        a_temporary_outlives_the_function_that_queued_its_copy,
        a_drop_on_one_thread_and_an_allocation_on_another_never_collide,
        a_reused_block_waits_for_its_last_owner_on_any_stream,
        a_block_that_is_reused_twice_still_waits_for_its_first_owner,
        reuse_never_waits_for_a_held_stream,
        a_pinned_block_serves_one_device_and_then_another,
        pinned_memory_dropped_during_its_upload_is_not_overwritten,
        leaked_handles_harm_nothing,
        work_finishes_after_every_other_handle_is_gone;
}

fn a_buffer_dropped_during_its_download_is_not_overwritten(lab: &Lab) -> Check {
    for (waits, held) in POLICIES
        .into_iter()
        .flat_map(|waits| [(waits, false), (waits, true)])
    {
        let [a, b] = lab.streams(waits)?;
        let x = a.upload(&[1u32, 2, 3, 4])?;
        b.wait(&a.record()?)?;
        let hold = held.then(|| b.hold()).transpose()?;
        lab.stall(&b)?;
        let download = b.download(&x)?;
        drop(x);
        let nines = [a.upload(&[9u32; 4])?, a.upload(&[9u32; 4])?];
        a.sync()?;
        drop((hold, nines));
        same(&download.wait()?, &[1, 2, 3, 4])?;
    }
    Ok(())
}

fn a_temporary_outlives_the_function_that_queued_its_copy(lab: &Lab) -> Check {
    fn copy_threes(stream: &Stream, to: &mut Buffer<u32>) -> Result<()> {
        let mut temporary = stream.empty(to.len())?;
        stream.fill(&mut temporary, 3)?;
        stream.copy(&temporary, to)
    }
    let [a, b] = lab.streams(Waits::Explicit)?;
    let mut y = a.empty(4)?;
    lab.stall(&a)?;
    copy_threes(&a, &mut y)?;
    lab.device().pool().trim();
    drop((b.upload(&[9u32; 4])?, a.upload(&[9u32; 4])?));
    b.sync()?;
    same(&fetch(&a, &y)?, &[3; 4])
}

fn a_drop_on_one_thread_and_an_allocation_on_another_never_collide(lab: &Lab) -> Check {
    let device = lab.device().with_waits(Waits::Explicit);
    let churn = move |thread: usize| {
        let (stream, mut reads) = (device.stream("churn")?, Vec::new());
        for round in 0..60 {
            let value = (1000 * thread + round) as u32;
            let mut x = stream.empty(16)?;
            stream.fill(&mut x, value)?;
            reads.push((stream.download(&x)?, value));
        }
        reads
            .into_iter()
            .try_for_each(|(read, value)| same(&read.wait()?, &[value; 16]))
    };
    lab.host.threads(4, churn).map(drop)
}

fn a_reused_block_waits_for_its_last_owner_on_any_stream(lab: &Lab) -> Check {
    for waits in POLICIES {
        let [a, b] = lab.streams(waits)?;
        lab.device().pool().trim();
        lab.slow_fill(&a, &mut a.empty(300)?, 1)?;
        let hits = lab.device().pool().stats().hits;
        let mut y = a.empty::<u32>(300)?;
        equal(lab.device().pool().stats().hits, hits + 1)?;
        b.fill(&mut y, 2)?;
        b.sync()?;
        same(&fetch(&a, &y)?, &[2; 300])?;
    }
    Ok(())
}

fn a_block_that_is_reused_twice_still_waits_for_its_first_owner(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Explicit)?;
    lab.slow_fill(&a, &mut a.empty(300)?, 1)?;
    drop(a.empty::<u32>(300)?);
    let mut y = b.empty::<u32>(300)?;
    b.fill(&mut y, 2)?;
    b.sync()?;
    same(&fetch(&a, &y)?, &[2; 300])
}

fn reuse_never_waits_for_a_held_stream(lab: &Lab) -> Check {
    let [held, free] = lab.streams(Waits::Explicit)?;
    let _hold = held.hold()?;
    for allocator in [&free, &held] {
        drop(held.zeros::<u8>(100)?);
        let mut x = allocator.empty::<u8>(100)?;
        free.fill(&mut x, 1)?;
        same(&fetch(&free, &x)?, &[1; 100])?;
        std::mem::forget(x);
    }
    Ok(())
}

fn a_pinned_block_serves_one_device_and_then_another(lab: &Lab<2>) -> Check {
    let streams = lab.stream_on_each(Waits::Explicit)?;
    let mut uploads = Vec::new();
    for (value, stream) in (1..=6).zip(streams.iter().cycle()) {
        let (mut pinned, mut x) = (lab.device().pinned::<u32>(50)?, stream.empty(50)?);
        pinned.write()?.fill(value);
        lab.stall(stream)?;
        stream.copy(&pinned, &mut x)?;
        uploads.push((stream, x, value));
        if value > 2 {
            stream.sync()?;
        }
    }
    ensure!(
        lab.device().pinned_pool().stats().hits > 0,
        "no pinned block was reused"
    );
    uploads
        .iter()
        .try_for_each(|(stream, x, value)| same(&fetch(stream, x)?, &[*value; 50]))
}

fn pinned_memory_dropped_during_its_upload_is_not_overwritten(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let (mut pinned, mut x) = (lab.device().pinned::<u8>(40)?, stream.empty(40)?);
    pinned.write()?.fill(1);
    lab.stall(&stream)?;
    stream.copy(&pinned, &mut x)?;
    drop(pinned);
    lab.device().pinned::<u8>(40)?.write()?.fill(2);
    same(&fetch(&stream, &x)?, &[1; 40])
}

fn leaked_handles_harm_nothing(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Inferred)?;
    let (mut x, mut pinned) = (a.empty(4)?, lab.device().pinned::<u32>(4)?);
    lab.slow_fill(&a, &mut x, 1)?;
    std::mem::forget((a.download(&x)?, a.record()?, a));
    std::mem::forget(pinned.write()?);
    b.copy(&x, &mut pinned)?;
    std::mem::forget(x);
    same(&pinned.read()?, &[1; 4])
}

fn work_finishes_after_every_other_handle_is_gone(subject: &Subject) -> Check {
    let (download, hold) = {
        let lab = Lab::<1>::staging(subject)?;
        let stream = lab.stream()?;
        let (hold, mut x) = (stream.hold()?, stream.upload(&[1u32; 4])?);
        lab.slow_fill(&stream, x.slice_mut(2..)?, 2)?;
        (stream.download(&x)?, hold)
    };
    drop(hold);
    same(&download.wait()?, &[1, 1, 2, 2])
}
