//! The core's own locking, under the interleavings that shuttle picks.
//!
//! In these tests every ranked lock and every atomic of a queue is shuttle's, so threads switch
//! inside the core and not only between calls. A deadlock or a lost wake-up fails a test. The backend
//! here runs nothing, and checks that the core keeps its promises to it.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::Duration;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::thread;

use crate::backend::{
    self, Backend, Blocked, Job, KernelCode, Memory, Module, Op, Origin, Region, Scheduler,
    StreamDescriptor,
};
use crate::sync::lock;
use crate::{Buffer, Device, DeviceInfo, DeviceKind, Error, Graph, Result, Stream};

/// After so many of the same access, the next one hits its queue's cache.
const REPEATS_TO_CACHE: usize = 3;

/// The operations that come before something, by their numbers.
type Past = BTreeSet<usize>;

#[derive(Clone, Debug, Default)]
struct Checker(Arc<Log>);

#[derive(Debug, Default)]
struct Log {
    operations: AtomicUsize,
    /// What the host has seen complete.
    complete: Mutex<Past>,
    /// Each allocation's operations so far, and whether they wrote it.
    accesses: Mutex<HashMap<usize, Vec<(usize, bool)>>>,
    /// The value of each allocation: a fill sets it, and a copy adds one to its source's.
    values: Mutex<HashMap<usize, u8>>,
    /// Keeps every allocation, so that addresses tell them apart.
    allocations: Mutex<Vec<Arc<dyn Memory>>>,
    violations: Mutex<Vec<&'static str>>,
}

#[derive(Debug)]
struct CheckedStream(Checker, Mutex<Past>, AtomicBool);

#[derive(Debug)]
struct CheckedEvent(Checker, Past);

#[derive(Debug)]
struct Bytes;

impl Memory for Bytes {}

fn address(region: Region<'_>) -> usize {
    Arc::as_ptr(region.memory).addr()
}

// SAFETY: it touches no memory, and has none that the host can reach.
unsafe impl Backend for Checker {
    fn name(&self) -> &str {
        "checker"
    }

    fn devices(&self) -> Result<Vec<Arc<dyn backend::Device>>> {
        Ok(vec![Arc::new(self.clone())])
    }

    fn scheduler(&self) -> Arc<dyn Scheduler> {
        Arc::new(self.clone())
    }
}

impl backend::Device for Checker {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("checker", DeviceKind::Software)
    }

    fn stream(&self, _: &StreamDescriptor<'_>) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(CheckedStream(
            self.clone(),
            Mutex::default(),
            AtomicBool::new(false),
        )))
    }

    fn allocate(&self, _: usize) -> Result<Arc<dyn Memory>> {
        let memory: Arc<dyn Memory> = Arc::new(Bytes);
        lock(&self.0.allocations).push(memory.clone());
        Ok(memory)
    }

    fn allocate_pinned(&self, _: usize) -> Result<Arc<dyn Memory>> {
        Err(Error::other("no pinned memory"))
    }

    unsafe fn load(&self, _: &Arc<KernelCode>) -> Result<Arc<dyn Module>> {
        Err(Error::other("no kernels"))
    }
}

impl CheckedStream {
    /// Lets other threads run in the middle of a call, and checks that none calls this stream.
    fn call<R>(&self, body: impl FnOnce(&Log, &mut Past) -> R) -> R {
        let log = &self.0.0;
        lock(&log.violations).extend(self.2.swap(true, SeqCst).then_some("two calls overlap"));
        thread::sleep(Duration::ZERO);
        self.2.store(false, SeqCst);
        body(log, &mut lock(&self.1))
    }
}

impl backend::Stream for CheckedStream {
    unsafe fn submit(&self, op: &Op<'_>, _: &Origin) -> Result<()> {
        self.call(|log, past| {
            let mut values = lock(&log.values);
            let (from, to, value) = match *op {
                Op::Fill { to, pattern } => (None, address(to), pattern[0]),
                Op::Copy { from, to } => {
                    (Some(address(from)), address(to), values[&address(from)] + 1)
                }
                _ => unreachable!("the tests only fill and copy"),
            };
            values.insert(to, value);
            let (number, mut accesses) = (log.operations.fetch_add(1, SeqCst), lock(&log.accesses));
            past.extend(lock(&log.complete).iter().chain([&number]));
            for (memory, writes) in from
                .map(|from| (from, false))
                .into_iter()
                .chain([(to, true)])
            {
                let earlier = accesses.entry(memory).or_default();
                let races = earlier
                    .iter()
                    .any(|(other, wrote)| (writes || *wrote) && !past.contains(other));
                lock(&log.violations).extend(races.then_some("a conflict is not ordered"));
                earlier.push((number, writes));
            }
        });
        Ok(())
    }

    fn record(&self) -> Result<Box<dyn backend::Event>> {
        Ok(self.call(|_, past| Box::new(CheckedEvent(self.0.clone(), past.clone()))))
    }

    fn wait(&self, event: &dyn backend::Event, _: &Origin) -> Result<()> {
        let event = (event as &dyn std::any::Any).downcast_ref::<CheckedEvent>();
        self.call(|_, past| past.extend(&event.unwrap().1));
        Ok(())
    }
}

/// Work is complete only once the host has waited for it.
impl backend::Event for CheckedEvent {
    fn is_done(&self) -> Result<bool> {
        Ok(self.1.is_subset(&lock(&self.0.0.complete)))
    }

    fn wait(&self) -> Result<()> {
        lock(&self.0.0.complete).extend(&self.1);
        Ok(())
    }
}

#[derive(Default)]
struct Signal(shuttle::sync::Mutex<bool>, shuttle::sync::Condvar);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }
}

impl Scheduler for Checker {
    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn block(&self, _: &Blocked<'_>, ready: &mut dyn FnMut(&Waker) -> bool) -> Result<bool> {
        let signal = Arc::new(Signal::default());
        while !ready(&signal.clone().into()) {
            *signal
                .1
                .wait_while(signal.0.lock().unwrap(), |woken| !*woken)
                .unwrap() = false;
        }
        Ok(true)
    }

    fn spawn(&self, _: &str, job: Job) -> Result<()> {
        thread::spawn(job);
        Ok(())
    }

    fn at(&self, _: Duration, _: Job) -> Result<()> {
        Ok(())
    }
}

impl Checker {
    fn value(&self, buffer: &Buffer<u8>) -> u8 {
        lock(&self.0.values)[&address(buffer.view().region())]
    }
}

/// Runs `test` under seeded random schedules, and under ones that aim at bugs of small depth.
fn explore(test: fn(&Checker, &Device) -> Result<()>) {
    const SCHEDULES: usize = 150;
    let once = move || {
        let checker = Checker::default();
        test(
            &checker,
            &Device::open(Arc::new(checker.clone())).unwrap()[0].with_waits(Default::default()),
        )
        .unwrap();
        assert_eq!(*lock(&checker.0.violations), [""; 0]);
    };
    let mut config = shuttle::Config::new();
    (config.stack_size, config.silence_warnings) = (1 << 20, true);
    config.failure_persistence = shuttle::FailurePersistence::Print;
    shuttle::Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), config.clone()).run(once);
    shuttle::Runner::new(PctScheduler::new_from_seed(1, 4, SCHEDULES), config).run(once);
}

/// Runs `work` on this thread and on another, which it tells apart.
fn on_two_threads(work: impl Fn(usize) -> Result<()> + Send + Sync + 'static) -> Result<()> {
    let ours = Arc::new(work);
    let theirs = ours.clone();
    let other = thread::spawn(move || theirs(1));
    ours(0).and(other.join().unwrap())
}

fn streams(device: &Device) -> Result<[Stream; 2]> {
    Ok([device.stream("a")?, device.stream("b")?])
}

/// A graph that adds 2 to `x`, in two commands.
fn add_two(stream: &Stream, x: &mut Buffer<u8>) -> Result<Graph> {
    let mut next = stream.empty(1)?;
    stream.capture(|s| s.copy(&*x, &mut next).and_then(|()| s.copy(&next, x)))
}

#[test]
fn threads_share_a_stream_while_a_hold_is_released() {
    explore(|checker, device| {
        let stream = device.stream("shared")?;
        let hold = Mutex::new(Some(stream.hold()?));
        on_two_threads(move |thread| {
            let mut x = stream.zeros::<u8>(1)?;
            let hold = lock(&hold).take_if(|_| thread == 1);
            drop(hold);
            stream.fill(&mut x, 1)?;
            stream.sync()
        })?;
        assert_eq!(lock(&checker.0.complete).len(), 4);
        Ok(())
    });
}

#[test]
fn a_write_evicts_the_cached_reads_of_a_stream_that_is_still_reading() {
    explore(|_, device| {
        let [reader, writer] = streams(device)?;
        let mut x = reader.zeros::<u8>(1)?;
        let write = writer.capture(|s| s.fill(&mut x, 1))?;
        on_two_threads(move |thread| match thread {
            0 => reader.empty(1).and_then(|mut y| {
                (0..REPEATS_TO_CACHE + 2).try_for_each(|_| reader.copy(&x, &mut y))
            }),
            _ => (0..2).try_for_each(|_| writer.replay(&write)),
        })
    });
}

#[test]
fn a_read_that_is_evicted_while_its_call_locks_another_buffer_is_checked_again() {
    explore(|_, device| {
        let [reader, writer] = streams(device)?;
        let (mut x, mut y) = (reader.zeros::<u8>(1)?, reader.empty(1)?);
        let write = writer.capture(|s| s.fill(&mut x, 1))?;
        (0..REPEATS_TO_CACHE).try_for_each(|_| reader.copy(&x, &mut y))?;
        on_two_threads(move |thread| match thread {
            0 => reader.empty(1).and_then(|mut z| reader.copy(&x, &mut z)),
            _ => writer.replay(&write),
        })
    });
}

#[test]
fn a_cached_access_waits_behind_a_hold() {
    explore(|checker, device| {
        let stream = device.stream("held")?;
        let mut x = stream.empty::<u8>(1)?;
        (0..REPEATS_TO_CACHE).try_for_each(|_| stream.fill(&mut x, 1))?;
        let hold = stream.hold()?;
        stream.fill(&mut x, 2)?;
        assert_eq!(checker.value(&x), 1);
        let releaser = thread::spawn(move || drop(hold));
        stream.fill(&mut x, 3)?;
        releaser.join().unwrap();
        assert_eq!(checker.value(&x), 3);
        Ok(())
    });
}

#[test]
fn a_write_comes_before_or_after_the_whole_of_a_replay() {
    explore(|checker, device| {
        let [replayer, writer] = streams(device)?;
        let mut x = replayer.zeros::<u8>(1)?;
        let graph = add_two(&replayer, &mut x)?;
        let replay = thread::spawn(move || replayer.replay(&graph));
        writer.fill(&mut x, 100)?;
        replay.join().unwrap()?;
        assert!(matches!(checker.value(&x), 100 | 102));
        Ok(())
    });
}

#[test]
fn replays_on_two_streams_lose_no_update() {
    explore(|checker, device| {
        let streams = streams(device)?;
        let mut x = streams[0].zeros::<u8>(1)?;
        let graph = add_two(&streams[0], &mut x)?;
        on_two_threads(move |thread| {
            (0..2).try_for_each(|_| streams[thread].replay(&graph))?;
            streams[thread].sync()
        })?;
        assert_eq!(checker.value(&x), 8);
        Ok(())
    });
}

#[test]
fn blocks_and_queues_pass_between_threads_only_when_they_are_free() {
    explore(|_, device| {
        let device = device.clone();
        on_two_threads(move |thread| {
            for _ in 0..2 {
                let stream = device.stream("brief")?;
                stream.copy(&stream.zeros::<u8>(1)?, &mut stream.empty(1)?)?;
                (0..thread).try_for_each(|_| stream.sync())?;
            }
            Ok(())
        })
    });
}

#[test]
fn a_failure_reaches_the_waits_that_are_added_while_it_spreads() {
    explore(|checker, device| {
        // The last stream has the first queue, so the failure passes it before it gets to the middle one.
        let ([last, middle], failing) = (streams(device)?, device.stream("failing")?);
        let (mut x, mut y, hold) = (last.empty::<u8>(1)?, last.empty(1)?, failing.hold()?);
        failing.host_fn(|| Err(Error::other("planned")))?;
        failing.fill(&mut x, 1)?;
        middle.copy(&x, &mut y)?;
        let event = middle.record()?;
        drop(hold);
        let by_conflict = device.stream("by conflict")?;
        let waited = last
            .wait(&event)
            .and_then(|()| last.fill(&mut last.empty(1)?, 2u8));
        let copied = by_conflict
            .empty(1)
            .and_then(|mut z| by_conflict.copy(&y, &mut z));
        assert!(waited.and(last.sync()).is_err() && copied.and(by_conflict.sync()).is_err());
        assert_eq!(checker.0.operations.load(SeqCst), 0);
        Ok(())
    });
}
