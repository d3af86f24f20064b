//! Threads that the simulator schedules, and threads that it does not.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use gpu_core::ErrorKind::{Deadlock, OutOfMemory};
use gpu_core::{Grid, Result, Waits};
use gpu_mock::{Mock, Schedule};

use crate::kernels::double;
use crate::{assert_fails, next_line};

/// The order in which two threads and a host function got to run.
fn interleaving(seed: u64) -> String {
    interleaving_with_pauses(seed, Duration::ZERO)
}

fn interleaving_with_pauses(seed: u64, pause: Duration) -> String {
    let (mock, log) = (
        Mock::builder().seed(seed).build(),
        std::sync::Arc::new(Mutex::new(String::new())),
    );
    let stream = mock.device(0).unwrap().stream("main").unwrap();
    mock.scope(|scope| {
        for letter in ['a', 'b'] {
            let (stream, log) = (&stream, &log);
            scope.spawn(move || {
                for _ in 0..2 {
                    stream.record().unwrap();
                    std::thread::sleep(pause);
                    log.lock().unwrap().push(letter);
                }
            });
        }
        let log = log.clone();
        let note = move || {
            log.lock().unwrap().push('h');
            Ok(())
        };
        stream.host_fn(note).and_then(|()| stream.sync()).unwrap();
    });
    log.lock().unwrap().clone()
}

#[test]
fn a_seed_fixes_the_interleaving_and_seeds_reach_all_thirty() {
    let found: Vec<_> = (0..1_000).map(interleaving).collect();
    assert_eq!(found[..200], (0..200).map(interleaving).collect::<Vec<_>>());
    assert_eq!(found.iter().collect::<HashSet<_>>().len(), 30);
}

/// A thread may sleep on a lock of the allocator's, or of an emulator's.
#[test]
fn a_short_sleep_does_not_change_what_a_seed_gives() {
    let pause = Duration::from_millis(10);
    // On a thread of its own, since the harness may reuse one on which a test has blocked.
    let compare = move || {
        (0..6)
            .for_each(|seed| assert_eq!(interleaving_with_pauses(seed, pause), interleaving(seed)))
    };
    std::thread::spawn(compare).join().unwrap();
}

#[test]
fn a_kernel_sees_old_data_while_one_thread_drops_its_input_and_another_allocates() {
    let kernel = double();
    Mock::builder().waits(Waits::Explicit).check(|mock| {
        let (a, b) = (mock.device(0)?.stream("a")?, mock.device(0)?.stream("b")?);
        let (x, mut y) = (a.upload(&[1u32, 2])?, a.empty::<u32>(2)?);
        a.launch(&kernel, Grid::threads(2), (&x, &mut y))?;
        mock.scope(|scope| {
            scope.spawn(move || drop(x));
            scope
                .spawn(|| {
                    (0..3).try_for_each(|_| b.download(&b.upload(&[9u32, 9])?)?.wait().map(drop))
                })
                .join()
        })?;
        assert_eq!(a.download(&y)?.wait()?, [2, 4]);
        Ok(())
    });
}

#[test]
fn every_thread_of_a_deadlock_gets_the_whole_cycle() {
    Mock::builder().schedules(20).check(|mock| {
        let (a, b) = (mock.device(0)?.stream("a")?, mock.device(0)?.stream("b")?);
        let held_at = next_line();
        let holds = [a.hold()?, b.hold()?];
        let outcomes = mock.scope(|scope| {
            let wait = |(hold, other): (_, gpu_core::Stream)| {
                scope.spawn(move || other.sync().map(|()| drop(hold)))
            };
            let threads: Vec<_> = holds.into_iter().zip([b, a]).map(wait).collect();
            threads
                .into_iter()
                .map(|thread| thread.join())
                .collect::<Vec<_>>()
        });
        for outcome in outcomes {
            assert_fails(
                outcome,
                Deadlock,
                &[
                    "thread 1",
                    "thread 2",
                    "stream \"a\"",
                    "stream \"b\"",
                    &held_at,
                ],
            );
        }
        Ok(())
    });
}

#[test]
fn a_wait_with_a_deadline_takes_virtual_time_and_is_no_deadlock() {
    Mock::builder().memory(1 << 20).schedules(20).check(|mock| {
        let stream = mock.device(0)?.stream("main")?;
        let _hold = stream.hold()?;
        drop(stream.zeros::<u8>(1 << 20)?);
        assert_fails(stream.empty::<u8>(1 << 19), OutOfMemory, &[]);
        assert_eq!(mock.now().as_secs(), 1);
        Ok(())
    });
}

#[test]
fn scheduled_threads_may_block_on_channels_barriers_and_locks() {
    Mock::builder().schedules(10).check(|mock| {
        let stream = mock.device(0)?.stream("main")?;
        let ((go, gate), barrier, total) = (mpsc::channel(), Barrier::new(3), Mutex::new(0));
        stream.host_fn(move || gate.recv().map_err(gpu_core::Error::other))?;
        let x = stream.upload(&[21])?;
        mock.scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    barrier.wait();
                    let mut total = total.lock().unwrap();
                    *total += stream.download(&x).unwrap().wait().unwrap()[0];
                });
            }
            barrier.wait();
            go.send(()).unwrap();
        });
        assert_eq!(total.into_inner().unwrap(), 42);
        Ok(())
    });
}

#[test]
fn a_panic_in_a_scope_reaches_the_caller_after_all_threads_end() {
    for join in [false, true] {
        let (mock, ended) = (
            Mock::builder().schedule(Schedule::Latest).build(),
            Mutex::new(false),
        );
        let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            mock.scope(|scope| {
                let failing = scope.spawn(|| panic!("inner"));
                scope.spawn(|| *ended.lock().unwrap() = true);
                if join {
                    failing.join()
                }
            })
        }));
        assert_eq!(panic.unwrap_err().downcast_ref::<&str>(), Some(&"inner"));
        assert!(ended.into_inner().unwrap());
    }
}

#[test]
fn threads_that_the_simulator_did_not_start_share_streams_and_buffers() -> Result<()> {
    let (mock, kernel) = (
        Mock::builder().devices(2).waits(Waits::Inferred).build(),
        double(),
    );
    let (shared, barrier) = (mock.device(0)?.stream("shared")?, Barrier::new(4));
    let work = |n: u32| -> Result<()> {
        let own = mock.device(n as usize % 2)?.stream("own")?;
        barrier.wait();
        for round in 0..200 {
            let (x, mut near, mut y) = (
                shared.upload(&[n, round])?,
                own.empty::<u32>(2)?,
                own.empty::<u32>(2)?,
            );
            own.copy(&x, &mut near)?;
            own.host_fn(|| Ok(()))?;
            own.launch(&kernel, Grid::threads(2), (&near, &mut y))?;
            assert_eq!(pollster::block_on(own.download(&y)?)?, [2 * n, 2 * round]);
        }
        Ok(())
    };
    thread::scope(|scope| {
        [0, 1, 2, 3]
            .map(|n| scope.spawn(move || work(n)))
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })
}

#[test]
fn no_deadlock_is_reported_while_another_thread_may_end_the_wait() -> Result<()> {
    let mock = Mock::builder().build();
    let stream = mock.device(0)?.stream("main")?;
    for scheduled in [false, true] {
        let (held, is_held) = mpsc::channel();
        thread::scope(|outside| {
            outside.spawn(|| {
                let _hold = stream.hold().unwrap();
                held.send(()).unwrap();
                thread::sleep(Duration::from_millis(50));
            });
            is_held.recv().unwrap();
            if scheduled {
                mock.scope(|scope| scope.spawn(|| stream.sync()).join())
            } else {
                stream.sync()
            }
        })?;
    }
    // Once those threads are gone, a deadlock can be proved again.
    let _hold = stream.hold()?;
    assert_fails(mock.scope(|_| stream.sync()), Deadlock, &["`hold`"]);
    Ok(())
}

#[test]
fn a_replay_into_a_capture_that_ends_meanwhile_runs_nothing() {
    let mut cut_short = 0;
    Mock::builder().check(|mock| {
        let device = mock.device(0)?;
        let (main, side) = (device.stream("main")?, device.stream("side")?);
        let mut x = main.zeros::<u8>(2)?;
        let inner = main.capture(|s| {
            s.record()?;
            s.fill(x.slice_mut(..1)?, 1)?;
            s.record()?;
            s.fill(x.slice_mut(1..)?, 1)
        })?;
        let replayed = mock.scope(|scope| {
            let mut replayer = None;
            // It fails if the other thread has given `side` more work by the end.
            let _ = main.capture(|s| {
                side.wait(&s.record()?)?;
                replayer = Some(scope.spawn(|| side.replay(&inner)));
                s.wait(&side.record()?)
            });
            replayer.unwrap().join()
        });
        let values = main.download(&x)?.wait()?;
        assert_eq!(values[0], values[1], "half a graph ran");
        if let Err(error) = replayed {
            assert_eq!((error.kind(), values[0]), (gpu_core::ErrorKind::Capture, 0));
            cut_short += 1;
        }
        Ok(())
    });
    assert!(cut_short > 0);
}

#[test]
fn a_kernels_closure_that_uses_its_own_stream_is_refused_under_every_schedule() {
    Mock::builder().schedules(10).allow_leaks().check(|mock| {
        let stream = mock.device(0)?.stream("main")?;
        let (own, (tell, told)) = (stream.clone(), std::sync::mpsc::channel());
        let meddler = crate::kernels::effect("meddler", move || _ = tell.send(own.sync()));
        stream.launch(&meddler, gpu_core::Grid::threads(1), ())?;
        let _ = stream.sync();
        let refusal = told.try_recv().unwrap().unwrap_err();
        assert!(
            refusal
                .to_string()
                .contains("cannot use a simulated device"),
            "{refusal}"
        );
        Ok(())
    });
}

/// How many replays another thread makes, with no pause, during a read in chunks and a download.
/// It stops at `most`. `together` runs the two threads.
fn replays_during_reads(
    mock: &Mock,
    most: usize,
    together: impl Fn(&(dyn Fn() + Sync), &(dyn Fn() + Sync)),
) -> Result<usize> {
    const LEN: usize = 1 << 20;
    let device = mock.device(0)?;
    device.pinned_pool().set_limit(Some(LEN / 2));
    let (reader, other) = (device.stream("reader")?, device.stream("other")?);
    let mut x = reader.zeros::<u8>(LEN)?;
    let graph = other.capture(|s| (1..4).try_for_each(|value| s.fill(&mut x, value)))?;
    let (replays, is_read) = (AtomicUsize::new(0), AtomicBool::new(false));
    let replay = || {
        while !is_read.load(SeqCst) && replays.fetch_add(1, SeqCst) < most {
            other.replay(&graph).unwrap();
        }
    };
    let read = || {
        while replays.load(SeqCst) == 0 {
            reader.record().unwrap();
        }
        let mut seen = vec![0; LEN];
        reader.read(&x, &mut seen).unwrap();
        seen.extend(
            reader
                .download(x.slice(..1).unwrap())
                .unwrap()
                .wait()
                .unwrap(),
        );
        is_read.store(true, SeqCst);
        assert!(seen.iter().step_by(4096).all(|byte| [0, 3].contains(byte)));
    };
    together(&replay, &read);
    Ok(replays.into_inner())
}

#[test]
fn a_thread_that_replays_with_no_pause_starves_no_reader() -> Result<()> {
    for seed in 0..8 {
        let mock = Mock::builder().seed(seed).build();
        let replays = replays_during_reads(&mock, 500, |a, b| {
            mock.scope(|scope| drop([scope.spawn(a), scope.spawn(b)]));
        })?;
        assert!(replays < 500, "with seed {seed}, the reader went last");
    }
    let mock = Mock::builder().schedule(Schedule::Earliest).build();
    let replays = replays_during_reads(&mock, 20_000, |a, b| {
        thread::scope(|scope| drop([scope.spawn(a), scope.spawn(b)]));
    })?;
    assert!(
        replays < 20_000,
        "among the system's threads, the reader went last"
    );
    Ok(())
}
