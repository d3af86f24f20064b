//! How late a wait ends, and how much of a core the library takes meanwhile.

use std::time::{Duration, Instant};

use cudarc::driver::sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
use gpulane::{Buffer, Grid, Stream};

use crate::Outcome;
use crate::rig::{BLOCK, Rig, address};
use crate::timing::{compare, median};

const LEN: usize = BLOCK as usize;

/// A kernel that runs for as long as it is told.
struct Steps<'a> {
    rig: &'a Rig,
    stream: Stream,
    input: Buffer<f32>,
    output: Buffer<f32>,
    rounds_per_second: f64,
}

impl<'a> Steps<'a> {
    fn new(rig: &'a Rig) -> Outcome<Self> {
        let stream = rig.device.stream("steps")?;
        let (input, output) = (stream.upload(&[1.0; LEN])?, stream.zeros(LEN)?);
        let mut steps = Self {
            rig,
            stream,
            input,
            output,
            rounds_per_second: 1e8,
        };
        for _ in 0..2 {
            let start = steps.stream.timestamp()?;
            steps.launch(0.1)?;
            let took = steps.stream.timestamp()?.since(&start)?;
            steps.rounds_per_second *= 0.1 / took.as_secs_f64();
        }
        Ok(steps)
    }

    fn rounds(&self, seconds: f64) -> u32 {
        (seconds * self.rounds_per_second) as u32
    }

    fn launch(&mut self, seconds: f64) -> Outcome {
        let rounds = self.rounds(seconds);
        let args = (&self.input, &self.input, &mut self.output, rounds);
        Ok(self
            .stream
            .launch(&self.rig.add, Grid::threads(LEN), args)?)
    }
}

/// The seconds that `wait` takes.
fn timed<E: Into<Box<dyn std::error::Error + Send + Sync>>>(
    wait: impl FnOnce() -> Result<(), E>,
) -> Outcome<f64> {
    let start = Instant::now();
    wait().map_err(Into::into)?;
    Ok(start.elapsed().as_secs_f64())
}

/// The CPU time of the process, and that of this thread.
#[cfg(target_os = "linux")]
fn cpu_times() -> Option<[f64; 2]> {
    unsafe extern "C" {
        fn clock_gettime(clock: i32, time: &mut [std::ffi::c_long; 2]) -> i32;
    }
    let [process, thread] = [2, 3].map(|clock| {
        let mut time = [0; 2];
        // SAFETY: a `timespec` is two `long`s.
        let status = unsafe { clock_gettime(clock, &mut time) };
        (status == 0).then(|| time[0] as f64 + time[1] as f64 / 1e9)
    });
    Some([process?, thread?])
}

#[cfg(not(target_os = "linux"))]
fn cpu_times() -> Option<[f64; 2]> {
    None
}

/// Prints the CPU time of all threads during `work`, less the seconds that it says it spent on queuing.
fn print_cpu(what: &str, work: impl FnOnce() -> Outcome<f64>) -> Outcome {
    let (before, start) = (cpu_times(), Instant::now());
    let (queuing, took) = (work()?, start.elapsed().as_secs_f64());
    match cpu_times().zip(before) {
        Some(([after, _], [before, _])) => {
            let share = (after - before - queuing) / took;
            println!("  {what:44} {:9.1} % of a core", 100.0 * share);
        }
        None => println!("  {what:44} skipped: it needs Linux's CPU clocks"),
    }
    Ok(())
}

pub fn run(rig: &Rig) -> Outcome {
    let executor = tokio::runtime::Builder::new_current_thread().build()?;
    let mut steps = Steps::new(rig)?;
    let peer = rig.context.new_stream()?;
    let memory = peer.alloc_zeros::<f32>(2 * LEN)?;
    let [input, output] = [0, 4 * LEN as u64].map(|at| address(&memory, &peer) + at);

    for (seconds, count) in [(0.5e-3, 40), (10e-3, 8)] {
        let rounds = steps.rounds(seconds);
        let raw = |flags| {
            let event = rig.context.new_event(Some(flags))?;
            let waits = (0..count).map(|_| {
                // SAFETY: both halves have `LEN` floats, and only this stream uses them.
                unsafe { rig.raw_launch(peer.cu_stream(), [input, input, output], LEN, rounds) }?;
                event.record(&peer)?;
                timed(|| event.synchronize())
            });
            waits.collect::<Outcome<_>>().map(median)
        };
        let mut awaited = || {
            let waits = (0..count).map(|_| {
                steps.launch(seconds)?;
                let event = steps.stream.record()?;
                timed(|| executor.block_on(event.into_future()))
            });
            waits.collect::<Outcome<_>>().map(median)
        };
        let times = compare(
            &format!("The wait for a step of {} ms", seconds * 1e3),
            3,
            None,
            &mut [
                ("raw event, spinning", &mut || raw(CU_EVENT_DISABLE_TIMING)),
                ("raw event, blocking", &mut || raw(CU_EVENT_BLOCKING_SYNC)),
                ("gpulane .await", &mut awaited),
            ],
        )?;
        let [blocking, ours] = [1, 2].map(|at| 1e6 * (times[at] - times[0]));
        println!("  that is: {blocking:.0} us late, and {ours:.0} us");
    }

    let thread_time = || cpu_times().map_or(0.0, |[_, thread]| thread);
    println!("\nThe CPU time of waiting, the executor's thread included");
    for (what, shortest, spread, count) in [
        ("steps of 0.5 ms", 500, 1, 600),
        ("steps of 10 ms", 10_000, 1, 30),
        ("steps of 10 us to 1 ms", 10, 990, 600),
    ] {
        print_cpu(what, || {
            (0..count).try_fold(0.0, |queuing, n| {
                let before = thread_time();
                steps.launch(f64::from(shortest + n * 7919 % spread) / 1e6)?;
                let (event, after) = (steps.stream.record()?, thread_time());
                executor.block_on(event.into_future())?;
                Ok(queuing + after - before)
            })
        })?;
    }
    let (rounds, event) = (
        steps.rounds(0.5e-3),
        rig.context.new_event(Some(CU_EVENT_BLOCKING_SYNC))?,
    );
    print_cpu("steps of 0.5 ms on a raw blocking event", || {
        (0..600).try_fold(0.0, |queuing, _| {
            let before = thread_time();
            // SAFETY: both halves have `LEN` floats, and only this stream uses them.
            unsafe { rig.raw_launch(peer.cu_stream(), [input, input, output], LEN, rounds) }?;
            let after = event.record(&peer).map(|()| thread_time())?;
            event.synchronize()?;
            Ok(queuing + after - before)
        })
    })?;
    for count in [12, 500] {
        let streams = (0..count).map(|_| rig.device.stream("waits"));
        let streams = streams.collect::<Result<Vec<_>, _>>()?;
        steps.launch(0.5)?;
        let (step, mut ends) = (steps.stream.record()?, Vec::new());
        for stream in &streams {
            stream.wait(&step).and(stream.host_fn(|| Ok(())))?;
            for _ in 0..20 {
                ends.push(executor.spawn(stream.record()?.into_future()));
            }
        }
        // Starting the threads and running the functions is work, and no part of the waiting.
        executor.block_on(tokio::task::yield_now());
        std::thread::sleep(Duration::from_millis(50));
        print_cpu(
            &format!("{count} host functions and {} futures", ends.len()),
            || {
                std::thread::sleep(Duration::from_millis(300));
                Ok(0.0)
            },
        )?;
        assert!(!step.is_done()?, "the step ended before the measurement");
        for end in ends {
            executor.block_on(end)??;
        }
    }
    Ok(())
}
