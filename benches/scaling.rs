//! Whether ten times the operations take at most twelve times as long on the simulator.
//!
//! `cargo bench --bench scaling [-- WORKLOAD]`. It fails if any workload is past that.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Duration;

use gpulane::mock::{Mock, Schedule};
use gpulane::{Grid, Kernel, NativeKernel, Reduce, Result, Stream, Waits};

const LIMIT: f64 = 12.0;
const REPEATS: usize = 5;

type Workload = fn(&Mock, usize) -> Result<()>;

/// Each with its smaller size.
const WORKLOADS: &[(&str, usize, Workload)] = &[
    ("launches on one stream", 20_000, launches),
    ("eight streams, inferred waits", 10_000, relay),
    ("slices, then whole reads", 10_000, slices),
    ("allocate, use and drop", 5_000, temporaries),
    ("buffers that stay alive", 10_000, live_buffers),
    ("short-lived streams", 2_000, streams),
    ("behind a held stream", 10_000, held),
    ("four scheduled threads", 4_000, threads),
    ("all-reduces on four ranks", 1_500, all_reduces),
];

fn increment() -> Result<Kernel> {
    let declaration = NativeKernel::cuda("", "increment")
        .reads::<u32>("x")
        .writes::<u32>("y")
        .simulate(|launch| {
            launch.update_part::<u32>("y", ..1)?[0] += launch.read_part::<u32>("x", ..1)?[0];
            Ok(())
        });
    // SAFETY: only the simulator is given this kernel, and it never runs native code.
    unsafe { declaration.declare() }
}

/// Launches `count` kernels on `streams` in turn, each of which depends on the last.
fn count_on(streams: &[Stream], count: usize, queued: impl FnOnce()) -> Result<()> {
    let kernel = increment()?;
    let (x, mut y) = (streams[0].upload(&[1u32])?, streams[0].zeros::<u32>(1)?);
    for stream in streams.iter().cycle().take(count) {
        stream.launch(&kernel, Grid::threads(1), (&x, &mut y))?;
    }
    queued();
    assert_eq!(streams[0].download(&y)?.wait()?, [count as u32]);
    Ok(())
}

fn stream(mock: &Mock) -> Result<Stream> {
    mock.device(0)?.stream("work")
}

fn launches(mock: &Mock, count: usize) -> Result<()> {
    count_on(&[stream(mock)?], count, || ())
}

fn relay(mock: &Mock, count: usize) -> Result<()> {
    count_on(
        &(0..8).map(|_| stream(mock)).collect::<Result<Vec<_>>>()?,
        count,
        || (),
    )
}

fn held(mock: &Mock, count: usize) -> Result<()> {
    let streams = [stream(mock)?, stream(mock)?];
    let hold = streams[0].hold()?;
    count_on(&streams, count, || drop(hold))
}

fn threads(mock: &Mock, count: usize) -> Result<()> {
    mock.scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| launches(mock, count / 4)));
        threads.into_iter().try_for_each(|thread| thread.join())
    })
}

fn slices(mock: &Mock, count: usize) -> Result<()> {
    let (streams, kernel, len) = ([stream(mock)?, stream(mock)?], increment()?, count / 2);
    let (mut x, mut y) = (streams[0].empty::<u32>(len)?, streams[0].zeros::<u32>(1)?);
    for at in 0..len {
        streams[at % 2].fill(x.slice_mut(at..at + 1)?, 1)?;
    }
    for _ in 0..len {
        streams[0].launch(&kernel, Grid::threads(1), (&x, &mut y))?;
    }
    assert_eq!(streams[0].download(&y)?.wait()?, [len as u32]);
    Ok(())
}

fn temporaries(mock: &Mock, count: usize) -> Result<()> {
    let (producer, consumer) = (stream(mock)?, stream(mock)?);
    let mut last = consumer.empty::<usize>(1)?;
    (1..=count).try_for_each(|value| consumer.copy(&producer.upload(&[value])?, &mut last))?;
    assert_eq!(consumer.download(&last)?.wait()?, [count]);
    Ok(())
}

fn live_buffers(mock: &Mock, count: usize) -> Result<()> {
    let stream = stream(mock)?;
    let buffers = (0..count)
        .map(|value| stream.upload(&[value]))
        .collect::<Result<Vec<_>>>()?;
    assert_eq!(stream.download(&buffers[count - 1])?.wait()?, [count - 1]);
    Ok(())
}

fn streams(mock: &Mock, count: usize) -> Result<()> {
    let mut last = stream(mock)?.empty::<usize>(1)?;
    (1..=count).try_for_each(|value| stream(mock)?.write(&[value], &mut last))?;
    assert_eq!(stream(mock)?.download(&last)?.wait()?, [count]);
    Ok(())
}

fn all_reduces(mock: &Mock, count: usize) -> Result<()> {
    let greatest = mock.ranks(|world| {
        let stream = world.device().stream("work")?;
        let mut x = stream.upload(&[world.rank() as u32])?;
        (0..count).try_for_each(|_| world.all_reduce(&stream, &mut x, Reduce::Max))?;
        stream.download(&x)?.wait()
    });
    assert_eq!(greatest.into_iter().collect::<Result<Vec<_>>>()?, [[3]; 4]);
    Ok(())
}

/// The processor time of this process where the system tells it, which other programs disturb least.
fn clock() -> Duration {
    #[cfg(unix)]
    {
        // SAFETY: zeros are a valid `timespec`.
        let mut time: libc::timespec = unsafe { std::mem::zeroed() };
        // SAFETY: the call writes only the `timespec` that it is given.
        if unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) } == 0 {
            return Duration::new(time.tv_sec as u64, time.tv_nsec as u32);
        }
    }
    static START: std::sync::LazyLock<std::time::Instant> =
        std::sync::LazyLock::new(std::time::Instant::now);
    START.elapsed()
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = clock();
    work()?;
    Ok((clock() - start).as_secs_f64())
}

/// The best times of two pieces of work, which take turns.
fn best(
    mut first: impl FnMut() -> Result<()>,
    mut second: impl FnMut() -> Result<()>,
) -> Result<(f64, f64)> {
    (0..REPEATS).try_fold((f64::MAX, f64::MAX), |(a, b), _| {
        Ok((a.min(seconds(&mut first)?), b.min(seconds(&mut second)?)))
    })
}

fn copy_speed() -> Result<()> {
    const BYTES: usize = 64 << 20;
    let stream = stream(&Mock::builder().build())?;
    let (mut pinned, mut buffer) = (
        stream.device().pinned::<u8>(BYTES)?,
        stream.empty::<u8>(BYTES)?,
    );
    pinned.write()?.fill(1);
    let (from, mut to) = (vec![1u8; BYTES], vec![0u8; BYTES]);
    let (simulated, plain) = best(
        || {
            stream
                .copy(&pinned, &mut buffer)
                .and_then(|()| stream.sync())
        },
        || {
            black_box(&mut to).copy_from_slice(&from);
            Ok(())
        },
    )?;
    println!(
        "\nA checked upload of 64 MiB runs at {:.2} times the speed of memcpy.",
        plain / simulated
    );
    Ok(())
}

/// By default glibc keeps a small run's freed heap for the next run, but gives a large run's back to
/// the system. Only the large runs would then pay for page faults.
fn keep_the_heap_warm() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: these only tune the allocator, and no other thread is running yet.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, libc::c_int::MAX);
        libc::mallopt(libc::M_MMAP_MAX, 0);
    }
}

fn main() -> Result<ExitCode> {
    keep_the_heap_warm();
    let filter = std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with('-'))
        .unwrap_or_default();
    println!(
        "| Workload | Schedule | N | µs for each, at N | Time of 10 N over time of N |\n|---|---|---|---|---|"
    );
    let mut worst = 0f64;
    for &(name, count, workload) in WORKLOADS.iter().filter(|(name, ..)| name.contains(&filter)) {
        for schedule in [Schedule::Latest, Schedule::Random(1)] {
            let builder = Mock::builder()
                .devices(4)
                .schedule(schedule)
                .waits(Waits::Inferred);
            let run = |count| workload(&builder.clone().build(), count);
            // Ten small runs last as long as one large one, so both meet the same noise.
            let (ten_small, large) =
                best(|| (0..10).try_for_each(|_| run(count)), || run(10 * count))?;
            let (each, ratio) = (ten_small * 1e5 / count as f64, 10.0 * large / ten_small);
            println!("| {name} | {schedule} | {count} | {each:.2} | {ratio:.1} |");
            worst = worst.max(ratio);
        }
    }
    copy_speed()?;
    println!("The worst ratio is {worst:.1}; the limit is {LIMIT}.");
    Ok(if worst > 0.0 && worst <= LIMIT {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
