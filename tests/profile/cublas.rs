//! Other libraries in the process: cuBLAS, whose kernels are caught, one that waits for the device, and
//! a tool that has CUPTI.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use gpulane::profile::Profiler;
use gpulane::{Error, ErrorKind, Grid, LibraryCall, NativeKernel, Result, Workload, range};
use libloading::Library;
use libtest_mimic::Trial;

use crate::gpu::{Rig, assert_close, measured};
use crate::harness::{assert_error, needing_gpu, tests};
use crate::{options, total};

pub fn tests() -> Vec<Trial> {
    let with_cublas = tests![kernels_of_cublas_are_caught_however_it_is_called].into_iter();
    let mut tests = Vec::from_iter(with_cublas.map(|test| match cublas() {
        Some(_) => test,
        None => test.with_kind("needs cuBLAS").with_ignored_flag(true),
    }));
    tests.extend(tests![
        events_stand_in_while_another_tool_has_cupti,
        a_library_that_waits_for_the_device_in_a_capture_fails_only_that
    ]);
    tests.into_iter().map(needing_gpu).collect()
}

type Pointer = *mut c_void;

fn cublas() -> Option<&'static Library> {
    // SAFETY: it is NVIDIA's library, and is never unloaded.
    let open = |name| unsafe { Library::new(name) }.ok();
    let library = ["libcublas.so.13", "libcublas.so.12"]
        .into_iter()
        .find_map(open)?;
    Some(Box::leak(Box::new(library)))
}

/// Calls a C function, with the arguments' types as written, and checks its status.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),* $(,)?)) => {{
        let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name));
        assert_eq!(function.unwrap()($($argument),*), 0, stringify!($name));
    }};
}

fn kernels_of_cublas_are_caught_however_it_is_called() -> Result<()> {
    const SIDE: c_int = 2048;
    const FLOPS: u64 = 2 * (SIDE as u64).pow(3);
    // `CUDA_R_32F`, `CUDA_R_16BF` and `CUBLAS_COMPUTE_32F`.
    const TYPES: [c_int; 3] = [0, 14, 68];
    let (library, stream) = (
        cublas().unwrap(),
        gpulane::cuda::devices()?[0].stream("main")?,
    );
    let (a, mut c) = (stream.zeros::<f32>(1 << 22)?, stream.zeros::<f32>(1 << 22)?);
    let mut handle = null_mut();
    // SAFETY: the signatures are those of `cublas_api.h`. The buffers outlive every call.
    let (from, to) = unsafe {
        stream.external((&a, &mut c), |raw| {
            call!(library, cublasCreate_v2(&mut handle => *mut Pointer));
            call!(library, cublasSetStream_v2(handle => Pointer, raw.stream()? => Pointer));
            Ok((raw.pointer::<c_void>(0)?, raw.pointer::<c_void>(1)?))
        })
    }?;
    let handle = handle.expose_provenance();
    // SAFETY: as above, each matrix fits in its buffer with either type, and one thread has the handle.
    let square_at = move |kind: c_int, from: Pointer, to: Pointer| unsafe {
        call!(library, cublasGemmEx(
            with_exposed_provenance_mut(handle) => Pointer, 0 => c_int, 0 => c_int,
            SIDE => c_int, SIDE => c_int, SIDE => c_int,
            &1.0 => *const f32, from => Pointer, kind => c_int, SIDE => c_int,
            from => Pointer, kind => c_int, SIDE => c_int,
            &0.0 => *const f32, to => Pointer, kind => c_int, SIDE => c_int,
            TYPES[2] => c_int, -1 => c_int,
        ));
        Ok(())
    };
    let square = |kind| square_at(kind, from, to);
    let declaration = NativeKernel::library("square", move |call| {
        square_at(TYPES[1], call.pointer("a")?, call.pointer("c")?)
    });
    // SAFETY: it is launched only on the handle's stream and on these buffers, and is never captured.
    let kernel = unsafe { declaration.reads::<f32>("a").writes::<f32>("c").declare() }?;
    for text in ["report", "counters"] {
        let profiler = Profiler::start(&options(text))?;
        for (name, kind) in [("f32", TYPES[0]), ("bf16", TYPES[1])] {
            range!("{name}");
            // SAFETY: the work is on this stream, and uses these buffers.
            let queue = || unsafe { stream.external((&a, &mut c), |_| square(kind)) };
            Workload::new(FLOPS, 0).declare(queue)?;
        }
        {
            range!("call");
            let launch = || stream.launch(&kernel, Grid::groups([1; 3]), (&a, &mut c));
            Workload::new(FLOPS, 0).declare(launch)?;
        }
        {
            range!("outside");
            square(TYPES[1])?;
        }
        stream.download(&c)?.wait()?;
        let profile = profiler.stop();
        println!("{profile}");
        for name in ["f32", "bf16", "call", "outside"] {
            let costs = total(&profile, &[name]);
            assert!(costs.launches > 0 && !costs.device_time.is_zero(), "{name}");
            let declared = costs
                .declared
                .as_ref()
                .map(|work| (work.flops, work.device_time));
            assert_eq!(
                declared,
                (name != "outside").then_some((FLOPS.into(), costs.device_time))
            );
            if text == "counters" {
                let work = measured(&profile, &[name]);
                assert_close(&format!("FLOPs of {name}"), work.flops as f64, FLOPS as f64);
                assert_eq!(
                    work.tensor_flops,
                    if name == "f32" { 0 } else { FLOPS.into() }
                );
            }
        }
        let named = profile.kernels().iter().find(|it| it.name == "square");
        assert_eq!(named.map(|it| it.total.launches), Some(1));
        assert!(profile.kernels().len() >= 3 && profile.dropped_records() == 0);
    }
    Ok(())
}

/// It would invalidate the captures of other tests too, so it is among those that run in turn.
fn a_library_that_waits_for_the_device_in_a_capture_fails_only_that() -> Result<()> {
    let stream = gpulane::cuda::devices()?[0].stream("main")?;
    // SAFETY: it is the driver, which stays loaded, and the signature is that of `cuda.h`.
    let wait = unsafe {
        let driver = Library::new(gpulane::cuda::libraries::driver()?.path).unwrap();
        *driver
            .get::<extern "C" fn() -> c_int>("cuCtxSynchronize")
            .unwrap()
    };
    let mut x = stream.zeros::<u32>(1)?;
    let mut capture = |waits: u32| {
        let calls = AtomicU32::new(0);
        let queue =
            move |_: &LibraryCall<'_>| match (calls.fetch_add(1, SeqCst) < waits).then(|| wait()) {
                None | Some(0) => Ok(()),
                Some(status) => Err(Error::other(format!("status {status}"))),
            };
        // SAFETY: it queues nothing.
        let waiting = unsafe { NativeKernel::library("waiting", queue).declare() }?;
        stream.capture(|s| {
            s.launch(&waiting, Grid::threads(1), ())?;
            s.fill(&mut x, waits)
        })
    };
    assert_error(
        capture(u32::MAX),
        ErrorKind::Capture,
        &["`waiting`", "status 900"],
    );
    stream.replay(&capture(1)?)?;
    assert_eq!(stream.download(&x)?.wait()?, [1]);
    Ok(())
}

fn events_stand_in_while_another_tool_has_cupti() -> Result<()> {
    extern "C" fn ignore(_: Pointer, _: u32, _: u32, _: Pointer) {}
    type Callback = extern "C" fn(Pointer, u32, u32, Pointer);
    let (mut rig, mut tool) = (Rig::new()?, null_mut());
    // SAFETY: it is NVIDIA's library, and the signatures are those of `cupti_callbacks.h`.
    let profile = unsafe {
        let cupti = Library::new(gpulane::cuda::libraries::cupti()?.path).unwrap();
        call!(cupti, cuptiSubscribe(&mut tool => *mut Pointer, ignore => Callback, null_mut() => Pointer));
        let profile = rig.profile("counters", 5);
        call!(cupti, cuptiUnsubscribe(tool => Pointer));
        profile?
    };
    assert!(
        profile.notes().concat().contains("another tool"),
        "{profile}"
    );
    assert_eq!(total(&profile, &[]).measured, None);
    rig.check_times("events", &profile)
}
