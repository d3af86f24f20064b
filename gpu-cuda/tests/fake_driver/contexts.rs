//! Two devices, and the threads' current contexts. The fake aborts on a call in the wrong one.

use gpu_core::backend::{Op, Origin, Region, Rows, StreamDescriptor};
use gpu_core::{ErrorKind, Grid, Priority, Result, Stream};

use crate::{add_one, fake, on_driver, on_driver_with, refused};

/// Makes every kind of call, one that fails among them, and frees what it made.
fn exercise(stream: &Stream) -> Result<()> {
    let (start, mut x) = (stream.timestamp()?, stream.upload(&[1u32, 2])?);
    stream.launch(&add_one()?, Grid::threads(2), (&mut x,))?;
    assert_eq!(stream.download(&x)?.wait()?, [2, 3]);
    stream.timestamp()?.since(&start)?;
    refused(
        stream.empty::<u8>(2 << 30),
        ErrorKind::OutOfMemory,
        &["cuMemAlloc"],
    );
    drop(x);
    assert!(stream.device().pool().trim() > 0);
    Ok(())
}

#[test]
fn a_thread_keeps_the_context_that_it_had() {
    on_driver(|| {
        let devices = gpu_cuda::devices()?;
        for expected in [(0, -1), (1, 1)] {
            for device in &devices {
                exercise(&device.stream("main")?)?;
                assert_eq!((fake("fakeDepth"), fake("fakeCurrentDevice")), expected);
            }
            fake("fakePushSecondDevice");
        }
        Ok(())
    });
}

#[test]
fn the_first_devices_buffer_is_used_and_freed_there_on_a_new_thread() {
    on_driver(|| {
        let devices = gpu_cuda::devices()?;
        let first = devices[0].stream("first")?;
        let mut x = first.upload(&[1u32, 2])?;
        let _second = devices[1].stream("second")?.zeros::<u32>(2)?;
        let thread = std::thread::spawn(move || {
            first.launch(&add_one()?, Grid::threads(2), (&mut x,))?;
            let values = first.download(&x)?.wait()?;
            drop(x);
            Result::<_>::Ok((values, first.device().pool().trim()))
        });
        assert_eq!(thread.join().unwrap()?, (vec![2, 3], 256));
        Ok(())
    });
}

#[test]
fn a_launch_that_fails_on_a_thread_with_no_context_is_not_made_again() {
    on_driver(|| {
        let stream = gpu_cuda::devices()?[0].stream("main")?;
        let mut x = stream.empty::<u32>(1)?;
        fake("fakeFailNextCall");
        let launched = stream.launch(&add_one()?, Grid::threads(1), (&mut x,));
        refused(launched, ErrorKind::Other, &["cuLaunchKernel"]);
        Ok(())
    });
}

#[test]
fn peer_access_is_enabled_once_each_way() {
    on_driver(|| {
        let devices = gpu_cuda::devices()?;
        let (here, there) = (devices[0].stream("here")?, devices[1].stream("there")?);
        let (mut near, mut far) = (here.upload(&[1u32, 2])?, there.empty(2)?);
        assert_eq!(fake("fakePeers"), 0);
        here.copy(&near, &mut far)?;
        there.launch(&add_one()?, Grid::threads(2), (&mut far,))?;
        there.copy(&far, &mut near)?;
        assert_eq!(
            (here.download(&near)?.wait()?, fake("fakePeers")),
            (vec![2, 3], 2)
        );
        Ok(())
    });
}

#[test]
fn rows_cross_between_devices_as_one_operation() {
    on_driver(|| {
        let devices = gpu_cuda::backend()?.devices()?;
        let stream = devices[0].stream(&StreamDescriptor::new("main"))?;
        let (near, far, host) = (
            devices[0].allocate(8)?,
            devices[1].allocate(8)?,
            devices[0].allocate_pinned(4)?,
        );
        let mut rows = Rows::new(2, 2);
        rows.source_pitch = 3;
        let (from, to) = (Region::new(&near, 0..5), Region::new(&far, 0..4));
        let ops = [
            Op::Write {
                data: &[1, 2, 3, 4, 5],
                to: from,
            },
            Op::CopyRows {
                from,
                to,
                rows: &rows,
            },
            Op::Copy {
                from: to,
                to: Region::new(&host, 0..4),
            },
        ];
        // SAFETY: the regions lie inside memory that outlives the wait, after which the host reads it.
        let copied = unsafe {
            ops[..2]
                .iter()
                .try_for_each(|op| stream.submit(op, &Origin::caller()))?;
            stream.record()?.wait()?;
            let other = devices[1].stream(&StreamDescriptor::new("other"))?;
            other.submit(&ops[2], &Origin::caller())?;
            other.record()?.wait()?;
            host.host_pointer().unwrap().cast::<[u8; 4]>().read()
        };
        assert_eq!((copied, fake("fakePeers")), ([1, 2, 4, 5], 2));
        Ok(())
    });
}

#[test]
fn priorities_span_the_drivers_range() {
    on_driver(|| {
        for (priority, number) in [
            (Priority::Normal, 0),
            (Priority::High, -3),
            (Priority::Highest, -5),
        ] {
            gpu_cuda::devices()?[0].stream_with_priority("main", priority)?;
            assert_eq!(fake("fakeLastPriority"), number);
        }
        Ok(())
    });
}

#[test]
fn a_write_from_a_pinned_guard_has_finished_with_it_when_it_returns() {
    on_driver(|| {
        let stream = gpu_cuda::devices()?[0].stream("main")?;
        let mut pinned = stream.device().pinned::<u8>(4)?;
        let mut guard = pinned.write()?;
        guard.fill(1);
        let x = stream.upload(&guard)?;
        guard.fill(2);
        assert_eq!(stream.download(&x)?.wait()?, [1; 4]);
        Ok(())
    });
}

#[test]
fn a_device_that_reads_pageable_memory_in_its_turn_gets_the_bytes_that_were_written() {
    on_driver_with("FAKE_CUDA_PAGEABLE", "1", || {
        let stream = gpu_cuda::devices()?[0].stream("main")?;
        let mut x = stream.empty::<u64>(4)?;
        // No driver repeats a pattern of eight bytes, so each fill begins with a write.
        stream.fill(x.slice_mut(..1)?, 1)?;
        stream.fill(x.slice_mut(1..2)?, 2)?;
        stream.write(&[3], x.slice_mut(2..3)?)?;
        stream.write(&[4], x.slice_mut(3..)?)?;
        assert_eq!(stream.download(&x)?.wait()?, [1, 2, 3, 4]);
        Ok(())
    });
}
