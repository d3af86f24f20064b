//! Library calls as kernels, with the fake driver itself as the library.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use gpu_core::ErrorKind::{Capture, InvalidArgument, KernelFault, Other, Unavailable};
use gpu_core::{Error, Graph, Grid, Kernel, LibraryCall, NativeKernel, Result, Stream};

use crate::{ON_PURPOSE, add_one, fake, function, on_driver, refused};

const ONCE: Grid = Grid::groups([1, 1, 1]);

/// `(value, &mut x)`: after `first`, fills its scratch memory with `value` and copies that to `x`.
fn spread(first: impl Fn(&LibraryCall<'_>) -> Result<()> + Send + Sync + 'static) -> NativeKernel {
    type Pointer = *mut c_void;
    type Fill = unsafe extern "C" fn(Pointer, u32, usize, Pointer) -> i32;
    type Copy = unsafe extern "C" fn(Pointer, Pointer, usize, Pointer) -> i32;
    let queue = move |call: &LibraryCall<'_>| {
        first(call)?;
        let (x, scratch, stream) = (call.pointer("x")?, call.pointer("room")?, call.stream());
        let words = call.len("x")?.min(call.len("room")? / 4);
        // SAFETY: these are the functions' types, and both buffers have so many words.
        let statuses = unsafe {
            [
                function::<Fill>("cuMemsetD32Async")(scratch, call.value("value")?, words, stream),
                function::<Copy>("cuMemcpyDtoDAsync_v2")(x, scratch, 4 * words, stream),
            ]
        };
        assert_eq!(statuses, [0; 2]);
        Ok(())
    };
    let declaration = NativeKernel::library("spread", queue).scratch("room", 16);
    declaration.value::<u32>("value").writes::<u32>("x")
}

fn declare(spread: NativeKernel) -> Result<Kernel> {
    // SAFETY: it queues a fill and a copy on its stream, inside its scratch memory and `x`.
    unsafe { spread.declare() }
}

fn main_stream() -> Result<Stream> {
    gpu_cuda::devices()?[0].stream("main")
}

/// Two calls, so that the graph is the driver's.
fn capture(stream: &Stream, kernel: &Kernel) -> Result<Graph> {
    let mut x = stream.empty::<u32>(2)?;
    stream.capture(|s| (0..2).try_for_each(|_| s.launch(kernel, ONCE, (1u32, &mut x))))
}

/// A count, and a function that gives it and adds one.
fn counter() -> (Arc<AtomicUsize>, impl Fn() -> usize + Send + Sync) {
    let count = Arc::new(AtomicUsize::new(0));
    (count.clone(), move || count.fetch_add(1, SeqCst))
}

#[test]
fn the_closures_run_in_their_devices_context_and_the_thread_keeps_its_own() {
    on_driver(|| {
        let in_context = |device: usize| {
            assert_eq!(fake("fakeCurrentDevice"), device as i32);
            Ok(())
        };
        let kernel = declare(spread(move |call| in_context(call.device())).setup(in_context))?;
        for device in gpu_cuda::devices()? {
            let stream = device.stream("main")?;
            let mut x = stream.zeros::<u32>(3)?;
            stream.launch(&kernel, ONCE, (7u32, x.slice_mut(1..)?))?;
            assert_eq!(stream.download(&x)?.wait()?, [0, 7, 7]);
            assert_eq!(fake("fakeDepth"), 0);
        }
        Ok(())
    });
}

#[test]
fn a_graph_runs_the_closure_once_and_keeps_its_scratch_memory() {
    on_driver(|| {
        let (stream, (calls, count)) = (main_stream()?, counter());
        let kernel = declare(spread(move |_| Ok(_ = count())))?;
        let mut x = stream.zeros::<u32>(2)?;
        let graph = stream.capture(|s| {
            s.launch(&kernel, ONCE, (7u32, &mut x))?;
            s.launch(&add_one()?, Grid::threads(2), (&mut x,))
        })?;
        assert_eq!(stream.download(&x)?.wait()?, [0; 2]);
        drop(kernel);
        // The fake aborts on a copy from memory that has been freed.
        stream.device().pool().trim();
        (0..3).try_for_each(|_| stream.replay(&graph))?;
        assert_eq!(stream.download(&x)?.wait()?, [8; 2]);
        assert_eq!((calls.load(SeqCst), fake("fakeGraphLaunches")), (1, 3));
        drop(graph);
        assert_eq!(fake("fakeLiveGraphs"), 0);
        Ok(())
    });
}

#[test]
fn an_error_or_a_panic_fails_the_capture_or_the_stream_and_nothing_else() {
    on_driver(|| {
        let failing = spread(|_| Err(Error::new(KernelFault, "status 13")));
        let panicking = spread(|_| std::panic::panic_any(ON_PURPOSE));
        let mistyped = spread(|call| call.value::<f32>("value").map(drop));
        for (declaration, kind, words) in [
            (failing, Other, "`spread` failed: status 13"),
            (panicking, Other, "`spread` panicked: on purpose"),
            (mistyped, InvalidArgument, "not a value of type `f32`"),
        ] {
            let kernel = declare(declaration)?;
            for held in [false, true] {
                let stream = main_stream()?;
                refused(capture(&stream, &kernel), kind, &[words]);
                let mut x = stream.zeros::<u32>(1)?;
                let hold = held.then(|| stream.hold()).transpose()?;
                let launched = stream.launch(&kernel, ONCE, (1u32, &mut x));
                assert_eq!(launched.is_ok(), held);
                drop(hold);
                refused(stream.sync(), kind, &[words]);
            }
        }
        assert_eq!((fake("fakeDepth"), fake("fakeLiveGraphs")), (0, 0));
        main_stream()?.sync()
    });
}

#[test]
fn setup_runs_outside_the_drivers_capture_and_again_after_an_error_that_refuses_the_call() {
    on_driver(|| {
        let (stream, (setups, count)) = (main_stream()?, counter());
        let kernel = declare(spread(|_| Ok(())).setup(move |_| {
            assert_eq!(fake("cuCtxSynchronize"), 0);
            match count() {
                0 => Err(Error::new(Unavailable, "no handle")),
                _ => Ok(()),
            }
        }))?;
        let launched = stream.launch(&kernel, ONCE, (1u32, &mut stream.empty::<u32>(1)?));
        refused(launched, Unavailable, &["`spread`", "no handle"]);
        stream.replay(&capture(&stream, &kernel)?)?;
        assert_eq!(setups.load(SeqCst), 2);
        stream.sync()
    });
}

#[test]
fn a_capture_that_a_wait_for_the_device_invalidates_starts_over_and_then_says_so() {
    on_driver(|| {
        let stream = main_stream()?;
        let waiting = |times| {
            let (_, count) = counter();
            declare(spread(move |_| {
                Ok(_ = (count() < times).then(|| fake("cuCtxSynchronize")))
            }))
        };
        stream.replay(&capture(&stream, &waiting(1)?)?)?;
        assert_eq!(fake("fakeGraphLaunches"), 1);
        let words = ["invalidated the capture", "`setup`"];
        refused(capture(&stream, &waiting(usize::MAX)?), Capture, &words);
        assert_eq!((fake("fakeLiveGraphs"), fake("fakeLiveStreams")), (0, 1));
        stream.sync()
    });
}
