//! Errors that last, and the end of things.

use std::any::Any;
use std::cell::RefCell;
use std::error::Error as _;

use gpu_core::ErrorKind::{DeviceLost, KernelFault, Other};
use gpu_core::{Device, Grid, NativeKernel};

use crate::{add_one, fake, on_driver, refused};

#[test]
fn a_fault_sticks_and_takes_the_other_device_with_it() {
    on_driver(|| {
        let devices = gpu_cuda::devices()?;
        let (stream, other) = (devices[0].stream("main")?, devices[1].stream("other")?);
        let (x, mut y) = (stream.zeros::<u32>(4)?, other.zeros::<u32>(4)?);
        // SAFETY: the fake driver's kernel of this name has no parameters and touches nothing.
        let fault = unsafe { NativeKernel::ptx("", "fault").declare() }?;
        stream.launch(&fault, Grid::threads(1), ())?;
        let words = ["CUDA_ERROR_LAUNCH_FAILED", "compute-sanitizer"];
        let first = refused(stream.download(&x)?.wait(), KernelFault, &words);
        let later = refused(stream.zeros::<u8>(1), DeviceLost, &[]);
        assert_eq!(later.source().unwrap().to_string(), first.to_string());
        refused(other.fill(&mut y, 1), KernelFault, &words);
        refused(other.sync(), DeviceLost, &words);
        assert_eq!(fake("fakeDepth"), 0);
        Ok(())
    });
}

#[test]
fn a_status_newer_than_the_bindings_is_reported_by_its_number() {
    on_driver(|| {
        let stream = gpu_cuda::devices()?[0].stream("main")?;
        fake("fakeUnknownError");
        refused(stream.zeros::<u8>(1), Other, &["12345"]);
        Ok(())
    });
}

#[test]
fn a_client_that_the_mps_server_has_ended_loses_its_device() {
    on_driver(|| {
        let stream = gpu_cuda::devices()?[0].stream("main")?;
        fake("fakeEndMpsClient");
        refused(stream.zeros::<u8>(1), DeviceLost, &["810"]);
        refused(stream.sync(), DeviceLost, &["lost earlier"]);
        Ok(())
    });
}

#[test]
fn dropping_every_handle_gives_the_driver_everything_back() {
    on_driver(|| {
        let devices = Device::open(gpu_cuda::backend()?)?;
        for device in devices {
            let stream = device.stream("main")?;
            let (mut x, mut pinned) = (stream.zeros::<u32>(4)?, device.pinned(4)?);
            stream.launch(&add_one()?, Grid::threads(4), (&mut x,))?;
            stream.copy(&x, &mut pinned)?;
            assert!(fake("fakeLiveBlocks") >= 2 && fake("fakeLiveStreams") >= 1);
        }
        assert_eq!((fake("fakeLiveBlocks"), fake("fakeLiveStreams")), (0, 0));
        Ok(())
    });
}

#[test]
fn handles_in_a_thread_local_are_dropped_silently_after_the_driver_has_shut_down() {
    thread_local!(static HANDLES: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) });
    on_driver(|| {
        let thread = std::thread::spawn(|| {
            let device = Device::open(gpu_cuda::backend()?)?.remove(0);
            let (stream, kernel) = (device.stream("main")?, add_one()?);
            let mut x = stream.zeros::<u32>(4)?;
            stream.launch(&kernel, Grid::threads(4), (&mut x,))?;
            let (download, event, hold) =
                (stream.download(&x)?, stream.timestamp()?, stream.hold()?);
            stream.fill(&mut x, 1)?;
            HANDLES.set(Some(Box::new((
                device.pinned::<u8>(4)?,
                x,
                kernel,
                download,
                event,
                stream,
                hold,
            ))));
            fake("fakeShutDown");
            gpu_core::Result::<_>::Ok(())
        });
        thread.join().unwrap()?;
        refused(
            gpu_cuda::devices()?[0].stream("late"),
            DeviceLost,
            &["CUDA_ERROR_DEINITIALIZED"],
        );
        Ok(())
    });
}
