//! Work starts and ends with nobody polling, and an idle device does nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::Duration;

use gpu_core::backend::StreamDescriptor;
use gpu_core::{Capability, Grid, Result};
use gpu_wgpu::v31;

use crate::lab::{Lab, add_kernel, eventually, skipped};
use crate::witness::calls_during;

crate::cases![
    work_runs_with_no_further_call,
    a_future_completes_with_nobody_polling,
    a_future_wakes_when_a_blocked_thread_completes_its_work,
    a_held_stream_stalls_no_other,
    many_threads_share_one_queue,
    more_timestamps_than_one_query_set_has_stay_in_order,
    an_idle_device_makes_no_calls_and_wakes_no_thread,
    the_threads_end_with_the_last_handle,
    a_forked_child_gets_an_error_that_names_the_fork,
    a_process_may_exit_with_work_queued,
];

fn work_runs_with_no_further_call(lab: &Lab) -> Result<()> {
    let (stream, add) = (lab.stream()?, add_kernel()?);
    let mut x = stream.zeros::<u32>(1)?;
    add.load(stream.device())?;
    stream.sync()?;
    let (mut calls, mut launched) = (Vec::new(), false);
    eventually(|| {
        let more = calls_during(|| {
            if !std::mem::replace(&mut launched, true) {
                stream.launch(&add, Grid::threads(1), (1u32, &mut x))?;
            }
            std::thread::sleep(Duration::from_millis(300));
            Ok(())
        });
        calls.extend(more.unwrap());
        calls.iter().any(|call| call.starts_with("Queue::submit"))
    });
    Ok(())
}

fn a_future_completes_with_nobody_polling(lab: &Lab) -> Result<()> {
    let (stream, add) = (lab.stream()?, add_kernel()?);
    let mut x = stream.zeros::<u32>(1)?;
    for round in 1..=50 {
        stream.launch(&add, Grid::threads(1), (1u32, &mut x))?;
        assert_eq!(pollster::block_on(stream.download(&x)?)?, [round]);
    }
    Ok(())
}

fn a_future_wakes_when_a_blocked_thread_completes_its_work(lab: &Lab) -> Result<()> {
    struct Flag(AtomicBool);
    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Release);
        }
    }
    lab.needs(Capability::Timestamps)?;
    // On the backend's own handles, where nothing else wakes it.
    let device = lab.devices[0].raw();
    let stream = device.stream(&StreamDescriptor::new("raw"))?;
    for _ in 0..50 {
        let (event, woken) = (stream.timestamp()?, Arc::new(Flag(false.into())));
        assert!(event.notify(&woken.clone().into()));
        event.wait()?;
        eventually(|| woken.0.load(Ordering::Acquire));
    }
    Ok(())
}

fn a_held_stream_stalls_no_other(lab: &Lab) -> Result<()> {
    let (held, free) = (lab.stream()?, lab.stream()?);
    let ran = Arc::new(AtomicBool::new(false));
    let hold = held.hold()?;
    let late = held.download(&held.upload(&[1u32])?)?;
    let flag = ran.clone();
    held.host_fn(move || {
        flag.store(true, Ordering::Release);
        Ok(())
    })?;

    assert_eq!(free.download(&free.upload(&[2u32])?)?.wait()?, [2]);
    assert!(!late.is_done()? && !ran.load(Ordering::Acquire));
    drop(hold);
    eventually(|| ran.load(Ordering::Acquire));
    assert_eq!(late.wait()?, [1]);
    Ok(())
}

fn many_threads_share_one_queue(lab: &Lab) -> Result<()> {
    let add = add_kernel()?;
    let work = |thread: usize| {
        let stream = lab.stream()?;
        let mut x = stream.zeros::<u32>(8)?;
        let mut pinned = lab.devices[thread % 2].pinned::<u8>(5)?;
        for round in 1..=40u32 {
            stream.launch(&add, Grid::threads(8), (1u32, x.slice_mut(thread..)?))?;
            let last = x.slice(7..)?.cast::<u8>()?;
            stream.copy(last, pinned.slice_mut(1..)?)?;
            stream.copy(pinned.slice(1..)?, x.slice_mut(7..)?.cast::<u8>()?)?;
            if round % 4 == 0 {
                assert_eq!(pinned.read()?[1..], round.to_ne_bytes());
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..6).map(|at| scope.spawn(move || work(at))).collect();
        threads.into_iter().try_for_each(|it| it.join().unwrap())
    })
}

fn more_timestamps_than_one_query_set_has_stay_in_order(lab: &Lab) -> Result<()> {
    lab.needs(Capability::Timestamps)?;
    let stream = lab.stream()?;
    let hold = stream.hold()?;
    let stamps = (0..600).map(|_| stream.timestamp());
    let stamps = stamps.collect::<Result<Vec<_>>>()?;
    drop(hold);
    let times = stamps.iter().map(|stamp| stamp.since(&stamps[0]));
    let times = times.collect::<Result<Vec<_>>>()?;
    assert!(times.is_sorted() && times[599] > Duration::ZERO);
    Ok(())
}

/// The `/proc` status of each of the backend's threads, and of those that they have started.
fn our_threads() -> Result<Vec<String>> {
    let tasks = std::fs::read_dir("/proc/self/task").map_err(|_| skipped("there is no /proc"))?;
    let statuses =
        tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("status")).ok());
    Ok(statuses
        .filter(|status| status.starts_with("Name:\twgpu "))
        .collect())
}

fn an_idle_device_makes_no_calls_and_wakes_no_thread(lab: &Lab) -> Result<()> {
    let stream = lab.stream()?;
    pollster::block_on(stream.download(&stream.upload(&[1u8])?)?)?;
    let switches = || -> Result<Vec<String>> {
        let threads = our_threads()?;
        assert!(threads.len() >= 2);
        let lines = threads.iter().flat_map(|status| status.lines());
        let counts = lines.filter(|line| line.contains("ctxt_switches") || line.contains("State:"));
        Ok(counts.map(str::to_owned).collect())
    };
    switches()?;
    // The threads may still be on their way to sleep at first.
    eventually(|| {
        let before = switches().unwrap();
        let calls = calls_during(|| {
            std::thread::sleep(Duration::from_millis(300));
            Ok(())
        });
        let running = before.iter().any(|line| line.contains("running"));
        calls.unwrap().is_empty() && !running && switches().unwrap() == before
    });
    Ok(())
}

fn the_threads_end_with_the_last_handle(lab: &Lab) -> Result<()> {
    let stream = v31::from_adapters([lab.adapter.clone()]).open()?[0].stream("main")?;
    let x = stream.upload(&[1u8])?;
    our_threads()?;
    eventually(|| our_threads().unwrap().len() >= 2);
    drop((stream, x));
    eventually(|| our_threads().unwrap().is_empty());
    Ok(())
}

const CHILD: &str = "--queue-work-and-exit";

/// Does the child's part of the next test, if this process is that child.
pub fn act_as_child() -> bool {
    let is_child = std::env::args().nth(1).is_some_and(|first| first == CHILD);
    if is_child {
        let stream = Lab::new().unwrap().stream().unwrap();
        let (add, mut x) = (add_kernel().unwrap(), stream.zeros::<u32>(1).unwrap());
        for amount in 0..600u32 {
            let launched = stream.launch(&add, Grid::threads(1), (amount, &mut x));
            launched.unwrap();
        }
        std::mem::forget((stream, x));
    }
    is_child
}

#[cfg(not(unix))]
fn a_forked_child_gets_an_error_that_names_the_fork(_: &Lab) -> Result<()> {
    Err(skipped("there is no fork"))
}

#[cfg(unix)]
fn a_forked_child_gets_an_error_that_names_the_fork(lab: &Lab) -> Result<()> {
    let stream = lab.stream()?;
    let mut x = stream.upload(&[1u32])?;
    stream.sync()?;
    // SAFETY: the other threads are idle, and the child ends without running the harness a second time.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            let calls = [
                gpu_wgpu::Wgpu::new().map(drop),
                stream.empty::<u32>(1 << 24).map(drop),
                stream.fill(&mut x, 2),
            ];
            let names_it = |call: &Result<()>| {
                call.as_ref()
                    .is_err_and(|it| it.to_string().contains("fork"))
            };
            libc::_exit((!calls.iter().all(names_it)).into());
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    assert_eq!(stream.download(&x)?.wait()?, [1]);
    Ok(())
}

fn a_process_may_exit_with_work_queued(_: &Lab) -> Result<()> {
    for _ in 0..3 {
        let mut child = std::process::Command::new(std::env::current_exe()?);
        let output = child.arg(CHILD).output()?;
        assert!(output.status.success(), "{output:?}");
    }
    Ok(())
}
