//! What a profile credits to each range, by the backend's own tracer and by timestamps.

use std::sync::Mutex;
use std::time::Duration;

use gpu_core::backend::Scheduler;
use gpu_core::{Capability, Device, DeviceKind, Grid, Range, Result, Stream, Waits, range};
use gpu_profile::{Costs, Options, Profile, Profiler};

use crate::Subject;
use crate::case::Fixture;
use crate::check::{Check, Stop, equal};
use crate::host::{Host, Signal, lock};
use crate::kernels::{Kernels, slow_rounds};
use crate::lab::{Lab, require};

cases! {
    T2: ranges_of_two_threads_have_their_own_lengths;
    T3: work_goes_to_the_range_that_queued_it_and_not_to_the_one_that_waited,
        a_range_has_the_time_of_all_its_submissions,
        held_work_keeps_its_range_when_another_thread_lets_it_go,
        a_replay_goes_to_the_range_that_replays;
}

/// A device as it is, and one behind a lab, which hides the backend's tracer.
struct Subjects {
    devices: [Device; 2],
    hosts: [Host; 2],
}

impl Fixture for Subjects {
    fn open(subject: &Subject) -> Check<Self> {
        let (lab, backend) = (Lab::<1>::open(subject)?, subject.instance()?.backend);
        let host = Host {
            scheduler: backend.scheduler(),
            patience: subject.patience(),
        };
        let device = Device::open(backend)?[subject.device].with_waits(Waits::Inferred);
        Ok(Self {
            devices: [device, lab.device().clone()],
            hosts: [host, lab.host],
        })
    }
}

/// The profile of `program` on `device`.
fn profiled<T>(device: &Device, program: impl FnOnce() -> Check<T>) -> Check<(Profile, T)> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = lock(&ONE_AT_A_TIME);
    let profiler = Profiler::start_on(device, &Options::default());
    let profiler = profiler.map_err(|error| Stop::Unsupported(error.to_string()))?;
    let outcome = program()?;
    Ok((profiler.stop(), outcome))
}

fn total(profile: &Profile, path: &[&str]) -> Check<Costs> {
    let range = profile.range(path).map(|range| range.total.clone());
    range.ok_or_else(|| Stop::failed(format_args!("there is no range {path:?} in\n{profile}")))
}

/// A stream, and a slow kernel for it.
struct Rig {
    stream: Stream,
    kernels: Kernels,
    host: Host,
}

impl Subjects {
    fn each(&self, case: impl Fn(&Rig) -> Check) -> Check {
        for (device, host) in self.devices.iter().zip(&self.hosts) {
            require(device.info(), Capability::Timestamps)?;
            let rig = Rig {
                stream: device.stream("main")?,
                kernels: Kernels::new(device.info())?,
                host: host.clone(),
            };
            // The first launch loads the kernel.
            rig.slow(&rig.stream)?;
            rig.stream.sync()?;
            case(&rig)?;
        }
        Ok(())
    }
}

impl Rig {
    fn slow(&self, stream: &Stream) -> Result<()> {
        let (rounds, mut to) = (slow_rounds(stream.device().info()), stream.empty::<u32>(1)?);
        stream.launch(
            &self.kernels.slow_fill,
            Grid::threads(1),
            (rounds, 7u32, &mut to),
        )
    }

    fn profiled<T>(&self, program: impl FnOnce() -> Check<T>) -> Check<(Profile, T)> {
        let (profile, outcome) = profiled(self.stream.device(), || {
            let outcome = program()?;
            self.stream.sync()?;
            Ok(outcome)
        })?;
        equal(profile.dropped_records(), 0)?;
        Ok((profile, outcome))
    }

    /// Whether time passes only when the backend says so. A simulated device may use the real clock.
    fn has_virtual_time(&self) -> bool {
        const PAUSE: Duration = Duration::from_millis(2);
        let before = self.host.now();
        std::thread::sleep(PAUSE);
        self.host.now() - before < PAUSE / 2
    }

    /// Checks the time of so many slow launches, which ran between timestamps `around` apart. In real
    /// time a busy host or another process can put any delay in between, so there the least is what
    /// the loop must take.
    #[track_caller]
    fn check_time(&self, launches: u32, credited: Duration, around: Duration) -> Check {
        let info = self.stream.device().info();
        let least = match info.kind {
            DeviceKind::Simulated if self.has_virtual_time() => around,
            // Each round is six operations that depend on each other.
            _ => launches * Duration::from_nanos(slow_rounds(info).into()),
        };
        ensure!(
            (least..=within(around)).contains(&credited),
            "a range has {credited:?} for work that took from {least:?} to {around:?}"
        );
        Ok(())
    }
}

/// A tracer's clock and the timestamps' need not agree exactly.
fn within(around: Duration) -> Duration {
    around * 21 / 20 + Duration::from_micros(2)
}

fn work_goes_to_the_range_that_queued_it_and_not_to_the_one_that_waited(all: &Subjects) -> Check {
    all.each(|rig| {
        let (stream, data) = (&rig.stream, rig.stream.zeros::<u32>(256)?);
        let (profile, [start, middle, end]) = rig.profiled(|| {
            let start = stream.timestamp()?;
            {
                range!("compute");
                rig.slow(stream)?;
            }
            let middle = stream.timestamp()?;
            range!("readback");
            stream.download(&data)?.wait()?;
            Ok([start, middle, stream.timestamp()?])
        })?;
        let (compute, readback) = (
            total(&profile, &["compute"])?,
            total(&profile, &["readback"])?,
        );
        equal([compute.launches, compute.downloaded_bytes], [1, 0])?;
        equal([readback.launches, readback.downloaded_bytes], [0, 1024])?;
        equal(compute.blocked_time, Duration::ZERO)?;
        let (copy, around) = (readback.device_time, end.since(&middle)?);
        ensure!(
            copy <= within(around),
            "a download that ran within {around:?} has {copy:?}"
        );
        rig.check_time(1, compute.device_time, middle.since(&start)?)
    })
}

fn a_range_has_the_time_of_all_its_submissions(all: &Subjects) -> Check {
    all.each(|rig| {
        let (profile, around) = rig.profiled(|| {
            range!("three");
            (0..3).try_fold(Duration::ZERO, |sum, _| {
                let start = rig.stream.timestamp()?;
                rig.slow(&rig.stream)?;
                Ok(sum + rig.stream.timestamp()?.since(&start)?)
            })
        })?;
        let (three, kernel) = (total(&profile, &["three"])?, &profile.kernels()[0]);
        equal((three.launches, &*kernel.name), (3, "slow_fill"))?;
        equal(three.device_time, kernel.total.device_time)?;
        ensure!(
            three.device_time >= 2 * kernel.shortest + kernel.longest,
            "a launch is missing from {kernel:?}"
        );
        rig.check_time(3, three.device_time, around)
    })
}

fn held_work_keeps_its_range_when_another_thread_lets_it_go(all: &Subjects) -> Check {
    all.each(|rig| {
        let (profile, ()) = rig.profiled(|| {
            let hold = rig.stream.hold()?;
            {
                range!("queues");
                rig.slow(&rig.stream)?;
                rig.stream.upload(&[0u8; 3])?;
            }
            let release = move || {
                range!("releases");
                drop(hold);
                Ok(())
            };
            rig.host.thread(release)?.join()
        })?;
        let queues = total(&profile, &["queues"])?;
        equal([queues.launches, queues.uploaded_bytes], [1, 3])?;
        equal(queues.device_time, profile.root().total.device_time)?;
        equal(total(&profile, &["releases"])?, Costs::default())
    })
}

fn a_replay_goes_to_the_range_that_replays(all: &Subjects) -> Check {
    all.each(|rig| {
        let (profile, ()) = rig.profiled(|| {
            let capturing = Range::new("captures");
            let graph = rig.stream.capture(|stream| {
                range!("layer");
                rig.slow(stream)
            })?;
            drop(capturing);
            range!("replays");
            Ok((0..2).try_for_each(|_| rig.stream.replay(&graph))?)
        })?;
        let layer = total(&profile, &["replays", "layer"])?;
        equal(
            [layer.launches, total(&profile, &["captures"])?.launches],
            [2, 0],
        )?;
        equal(layer.device_time, profile.root().total.device_time)
    })
}

fn ranges_of_two_threads_have_their_own_lengths(all: &Subjects) -> Check {
    const TICK: Duration = Duration::from_millis(5);
    let host = &all.hosts[0];
    let (profile, lengths) = profiled(&all.devices[0], || {
        let (opened, closed) = (Signal::default(), Signal::default());
        let (began, first) = (host.now(), Range::new("first"));
        host.sleep(TICK)?;
        let other = (host.clone(), opened.clone(), closed.clone());
        let second = host.thread(move || {
            let (host, opened, closed) = other;
            let (began, second) = (host.now(), Range::new("second"));
            opened.set();
            closed.wait(&host, "the first range to close")?;
            host.sleep(3 * TICK)?;
            drop(second);
            Ok(host.now() - began)
        })?;
        opened.wait(host, "the second range to open")?;
        host.sleep(TICK)?;
        drop(first);
        let length = host.now() - began;
        closed.set();
        Ok([length, second.join()?])
    })?;
    for ((name, ticks), most) in [("first", 2), ("second", 4)].into_iter().zip(lengths) {
        let time = profile.range(&[name]).map(|range| range.host_time);
        let least = ticks * TICK;
        ensure!(
            time.is_some_and(|time| (least * 99 / 100..=most * 101 / 100).contains(&time)),
            "range {name:?} was open for {least:?} to {most:?} inside no other, but has {time:?}"
        );
    }
    Ok(())
}
