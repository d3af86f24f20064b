//! Ten thousand futures in flight under tokio, on every backend.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use gpu_testkit::harness;
use gpulane::mock::{Fault, Mock};
use gpulane::{Buffer, Device, ErrorKind, Grid, Hold, NativeKernel, Result, Stream, Waits};
use libtest_mimic::Arguments;
use tokio::runtime::Builder;
use tokio::task::JoinHandle;

const FUTURES: usize = 10_000;
const STREAMS: usize = 4;

/// Dooms the device. It is lost at the latest when the stream's work runs.
type Doom = Box<dyn Fn(&Stream) -> Result<()>>;

struct Rig {
    device: Device,
    doom: Doom,
}

fn rig(backend: &str) -> Result<Rig> {
    let (device, doom): (_, Doom) = match backend {
        "cuda" => (gpulane::cuda::devices()?.remove(0), Box::new(trap)),
        "wgpu" => {
            let device = gpulane::wgpu::Wgpu::new()?.open()?.remove(0);
            let (raw, _) = gpulane::wgpu::v31::raw(&device)?;
            let destroy = move |_: &Stream| {
                raw.destroy();
                Ok(())
            };
            (device, Box::new(destroy))
        }
        _ => {
            let mock = Mock::builder().trace_limit(0).build();
            let fault = Fault::DeviceLost {
                device: 0,
                after: 0,
            };
            (mock.device(0)?, Box::new(move |_| mock.inject(fault)))
        }
    };
    let device = device.with_waits(Waits::Explicit);
    Ok(Rig { device, doom })
}

fn trap(stream: &Stream) -> Result<()> {
    let source = r#"extern "C" __global__ void trap() { __trap(); }"#;
    // SAFETY: it touches no memory.
    let kernel = unsafe {
        NativeKernel::cuda(source, "trap")
            .group_size([1; 3])
            .declare()
    }?;
    stream.launch(&kernel, Grid::threads(1), ())
}

/// Tasks that each await one future, all behind holds.
struct Flight {
    tasks: Vec<JoinHandle<Result<()>>>,
    holds: Vec<Hold>,
    streams: Vec<Stream>,
    polls: Arc<AtomicUsize>,
}

/// A future of one of the four kinds, which checks that it gets the value `at`.
fn future(
    stream: &Stream,
    numbers: &Buffer<u32>,
    at: usize,
) -> Result<Pin<Box<dyn Future<Output = Result<()>> + Send>>> {
    let (number, expected) = (numbers.slice(at..=at)?, [at as u32]);
    let pinned = || {
        let mut pinned = stream.device().pinned::<u32>(1)?;
        stream.copy(number, &mut pinned).map(|()| pinned)
    };
    Ok(match at % 10 {
        0 => {
            let pinned = pinned()?;
            Box::pin(async move {
                pinned
                    .read_async()
                    .await
                    .map(|it| assert_eq!(*it, expected))
            })
        }
        1 => {
            let mut pinned = pinned()?;
            Box::pin(async move {
                pinned
                    .write_async()
                    .await
                    .map(|it| assert_eq!(*it, expected))
            })
        }
        2..5 => {
            let download = stream.download(number)?;
            Box::pin(async move { download.await.map(|it| assert_eq!(it, expected)) })
        }
        _ => {
            let event = stream.record()?;
            Box::pin(async move {
                (&event).await?;
                event.is_done().map(|done| assert!(done))
            })
        }
    })
}

impl Flight {
    /// Returns when every future has been polled once, and has been found pending.
    async fn start(device: &Device) -> Result<Self> {
        let streams = (0..STREAMS).map(|at| device.stream(&format!("requests {at}")));
        let streams = streams.collect::<Result<Vec<_>>>()?;
        let numbers = streams[0].upload(&(0..FUTURES as u32).collect::<Vec<_>>())?;
        streams[0].record()?.await?;
        let holds = streams.iter().map(Stream::hold).collect::<Result<_>>()?;

        let (polls, mut tasks) = (Arc::new(AtomicUsize::new(0)), Vec::new());
        for at in 0..FUTURES {
            let (mut future, polls) = (
                future(&streams[at / 10 % STREAMS], &numbers, at)?,
                polls.clone(),
            );
            tasks.push(tokio::spawn(poll_fn(move |context| {
                let poll = future.as_mut().poll(context);
                polls.fetch_add(1, SeqCst);
                poll
            })));
        }
        while polls.load(SeqCst) < FUTURES {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        assert!(!tasks.iter().any(JoinHandle::is_finished));
        Ok(Self {
            tasks,
            holds,
            streams,
            polls,
        })
    }
}

/// The threads of this process, where the system tells.
fn threads() -> Option<usize> {
    std::fs::read_dir("/proc/self/task")
        .ok()
        .map(Iterator::count)
}

async fn all_complete_with_no_thread_each_and_no_poll_while_held(rig: Rig) -> Result<()> {
    rig.device.stream("opens the device")?.zeros::<u8>(1)?;
    let before = threads();
    let Flight {
        tasks,
        holds,
        polls,
        ..
    } = Flight::start(&rig.device).await?;
    tokio::time::sleep(Duration::from_millis(50)).await;
    assert_eq!(polls.load(SeqCst), FUTURES);
    drop(holds);
    for (at, task) in tasks.into_iter().enumerate() {
        if at % 1000 == 0 {
            assert!(
                threads() <= before.map(|before| before + 8),
                "{before:?}, {:?}",
                threads()
            );
        }
        task.await.unwrap()?;
    }
    // Each is polled at the start, when its work is issued, and when that is complete.
    assert!(polls.load(SeqCst) <= 4 * FUTURES, "{polls:?}");
    Ok(())
}

async fn aborted_tasks_spoil_no_other_and_leave_no_memory(rig: Rig) -> Result<()> {
    let Flight {
        tasks,
        holds,
        streams,
        ..
    } = Flight::start(&rig.device).await?;
    // A third go while their work is held, and a third while it runs.
    tasks.iter().step_by(3).for_each(JoinHandle::abort);
    tokio::task::yield_now().await;
    drop(holds);
    tasks.iter().skip(1).step_by(3).for_each(JoinHandle::abort);
    for (at, task) in tasks.into_iter().enumerate() {
        match task.await {
            Err(error) if error.is_cancelled() && at % 3 < 2 => {}
            outcome => outcome.unwrap()?,
        }
    }
    for stream in streams {
        stream.record()?.await?;
    }
    for pool in [rig.device.pool(), rig.device.pinned_pool()] {
        pool.trim();
        assert_eq!(pool.stats().reserved, 0, "{:?}", pool.stats());
    }
    Ok(())
}

async fn a_lost_device_wakes_them_all(rig: Rig) -> Result<()> {
    let doomed = rig.device.stream("doomed")?;
    let (hold, mut x) = (doomed.hold()?, doomed.empty::<u32>(1)?);
    doomed.fill(&mut x, 1)?;
    let flight = Flight::start(&rig.device).await?;
    (rig.doom)(&doomed)?;
    let witness = doomed.record()?;
    drop(hold);
    let mut errors = vec![witness.await.unwrap_err()];
    // Their holds are never released.
    for task in flight.tasks {
        errors.push(task.await.unwrap().unwrap_err());
    }
    errors.retain(|error| error.kind() != ErrorKind::DeviceLost);
    assert!(
        errors.len() <= 1 && errors.iter().all(|it| it.kind() == ErrorKind::KernelFault),
        "{errors:?}"
    );
    Ok(())
}

fn run(mut runtime: Builder, test: impl Future<Output = Result<()>>) -> Result<()> {
    let (runtime, test) = (runtime.enable_time().build()?, pin!(test));
    let limited = async { tokio::time::timeout(Duration::from_secs(120), test).await };
    runtime.block_on(limited).expect("a future was never woken")
}

fn one_thread() -> Builder {
    Builder::new_current_thread()
}

fn four_threads() -> Builder {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(4);
    builder
}

fn main() -> ExitCode {
    let mut tests = Vec::new();
    for backend in ["mock", "wgpu", "cuda"] {
        macro_rules! under {
            ($runtime:ident, $name:ident) => {
                let name = format!("{backend}::{}::{}", stringify!($runtime), stringify!($name));
                let trial = harness::test(name, move || run($runtime(), $name(rig(backend)?)));
                tests.push(match backend {
                    "cuda" => harness::needing_gpu(trial),
                    "wgpu" => {
                        harness::needing(trial, "a wgpu adapter", gpulane::wgpu::devices().is_ok())
                    }
                    _ => trial,
                });
            };
        }
        under!(
            one_thread,
            all_complete_with_no_thread_each_and_no_poll_while_held
        );
        under!(
            four_threads,
            all_complete_with_no_thread_each_and_no_poll_while_held
        );
        under!(
            four_threads,
            aborted_tasks_spoil_no_other_and_leave_no_memory
        );
        under!(four_threads, a_lost_device_wakes_them_all);
    }
    // One at a time and in order: they count the process's threads, and CUDA's fault must come last.
    let arguments = Arguments {
        test_threads: Some(1),
        ..Arguments::from_args()
    };
    libtest_mimic::run(&arguments, tests).exit_code()
}
