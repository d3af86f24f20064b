//! What the backend asks of the driver for memory and streams that are not its own.

use std::ptr::without_provenance_mut;

use gpu_core::{ErrorKind, Grid};

use crate::{add_one, fake, fake_cuda, in_child, on_driver, refused};

#[test]
fn registered_memory_is_locked_in_place_until_it_is_given_back() {
    on_driver(|| {
        let device = &gpu_cuda::devices()?[0];
        let memory = vec![1u32; 3];
        let (stream, address) = (device.stream("main")?, memory.as_ptr());
        let mut host = device.register(memory)?;
        stream.launch(&add_one()?, Grid::threads(3), (&mut host,))?;
        assert_eq!(
            (host.read()?.as_ptr(), fake("fakeLiveBlocks")),
            (address, 1)
        );
        assert_eq!(host.unregister::<Vec<u32>>()?, [2; 3]);
        assert_eq!(fake("fakeLiveBlocks"), 0);
        Ok(())
    });
}

#[test]
fn memory_that_the_driver_will_not_lock_gets_a_stand_in() {
    let driver = fake_cuda::driver(&[]);
    let settings = [
        ("GPULANE_LIBCUDA", driver.as_os_str()),
        ("FAKE_CUDA_REGISTER", "1".as_ref()),
    ];
    in_child(&settings, || {
        let device = &gpu_cuda::devices()?[0];
        let memory = vec![1u32; 3];
        let (stream, address) = (device.stream("main")?, memory.as_ptr());
        let mut host = device.register(memory)?;
        assert_ne!(host.read()?.as_ptr(), address);
        stream.launch(&add_one()?, Grid::threads(3), (&mut host,))?;
        assert_eq!(host.unregister::<Vec<u32>>()?, [2; 3]);
        assert_eq!(fake("fakeLiveBlocks"), 0);
        Ok(())
    });
}

#[test]
fn only_a_stream_of_the_devices_context_is_adopted_and_it_is_never_destroyed() {
    on_driver(|| {
        let devices = gpu_cuda::devices()?;
        let theirs = devices[1].stream("theirs")?;
        // SAFETY: the closure queues nothing, and `theirs` outlives the adopted stream.
        unsafe {
            let handle = theirs.external((), |raw| raw.stream())?;
            let elsewhere = devices[0]
                .adopt_stream("adopted", handle, ())
                .map_err(Into::into);
            refused(elsewhere, ErrorKind::WrongDevice, &["cuda:0"]);
            let per_thread = devices[0].adopt_stream("adopted", without_provenance_mut(2), ())?;
            let legacy = per_thread.external((), |raw| raw.stream())?;
            assert_eq!(legacy.addr(), 1);
            devices[1].adopt_stream("adopted", handle, ())?.sync()?;
        }
        assert_eq!((fake("fakeLiveStreams"), fake("fakeDepth")), (1, 0));
        Ok(())
    });
}
