//! The handle to one simulator.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gpu_core::backend::{Backend, CommunicatorOptions};
use gpu_core::{Collective, Device, Result};

use crate::backend::{MockBackend, Simulator};
use crate::clock::nanoseconds;
use crate::{Builder, Fault, InferredWait, JoinHandle, Schedule, Scope, Trace};

/// A family of simulated devices. Clones are the same simulator, and its devices may outlive them.
#[derive(Clone)]
pub struct Mock {
    pub(crate) simulator: Arc<Simulator>,
    devices: Result<Arc<[Device]>>,
}

impl Builder {
    /// The simulator.
    pub fn build(self) -> Mock {
        Mock::new(self)
    }

    /// A fresh simulator as a bare backend, for [`Device::open`] or for tests of the raw traits.
    pub fn backend(self) -> Arc<dyn Backend> {
        Arc::new(MockBackend(Simulator::new(self)))
    }
}

impl Mock {
    /// The settings for a new simulator.
    pub fn builder() -> Builder {
        Builder::default()
    }

    fn new(settings: Builder) -> Self {
        let waits = settings.waits;
        let simulator = Simulator::new(settings);
        let with_policy = |device: Device| device.with_waits(waits.unwrap_or(device.waits()));
        let devices = Device::open(Arc::new(MockBackend(simulator.clone())))
            .map(|devices| devices.into_iter().map(with_policy).collect());
        Self { simulator, devices }
    }

    /// The device `index`.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if there is no such device, or if a setting was bad.
    pub fn device(&self, index: usize) -> Result<Device> {
        let devices = self.devices.clone()?;
        devices.get(index).cloned().ok_or_else(|| {
            error!(
                InvalidArgument,
                "there is no device {index}: the simulator has {}\nhelp: ask for more with `Mock::builder().devices(n)`",
                devices.len()
            )
        })
    }

    /// All the devices.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if a setting was bad.
    pub fn devices(&self) -> Result<Vec<Device>> {
        Ok(self.devices.clone()?.to_vec())
    }

    /// The schedule that it follows.
    pub fn schedule(&self) -> Schedule {
        self.simulator.settings.chosen_schedule()
    }

    /// Like [`std::thread::scope`], for threads that take turns as the schedule says. A thread that
    /// starts others opens a scope of its own.
    ///
    /// If all of them wait and nothing can wake one, each gets `Deadlock`. A thread may also block on
    /// a lock, a channel or a barrier: the simulator notices in a few milliseconds, and runs another.
    ///
    /// ```
    /// gpu_mock::Mock::builder().check(|mock| {
    ///     let stream = mock.device(0)?.stream("main")?;
    ///     let x = stream.upload(&[7])?;
    ///     let read = || stream.download(&x)?.wait();
    ///     mock.scope(|scope| {
    ///         let other = scope.spawn(read);
    ///         assert_eq!(read()?, other.join()?);
    ///         Ok(())
    ///     })
    /// });
    /// ```
    #[track_caller]
    pub fn scope<'env, T>(&self, body: impl for<'scope> FnOnce(&Scope<'scope, 'env>) -> T) -> T {
        Scope::run(&self.simulator.threads, body)
    }

    /// Runs `body` as each rank of a new communicator, on a [`scope`](Self::scope)'s thread for each
    /// device, and gives the results in order of rank. A rank leaves when its `body` returns.
    ///
    /// ```
    /// use gpu_core::Reduce;
    ///
    /// let mock = gpu_mock::Mock::builder().devices(3).build();
    /// let sums = mock.ranks(|world| {
    ///     let stream = world.device().stream("main")?;
    ///     let mut x = stream.upload(&[world.rank() as u32])?;
    ///     world.all_reduce(&stream, &mut x, Reduce::Sum)?;
    ///     stream.download(&x)?.wait()
    /// });
    /// assert!(sums.into_iter().all(|sum| sum.unwrap() == [3]));
    /// ```
    ///
    /// If the ranks cannot be connected, each result is that error, and there is at least one.
    #[track_caller]
    pub fn ranks<T: Send>(&self, body: impl Fn(&Collective) -> Result<T> + Sync) -> Vec<Result<T>> {
        let connect = |devices: &[Device]| {
            Collective::connect(devices, &CommunicatorOptions::from_settings()?)
        };
        let ranks = match self.devices.clone().and_then(|devices| connect(&devices)) {
            Ok(ranks) => ranks,
            Err(error) => {
                let count = self
                    .devices
                    .as_ref()
                    .map_or(1, |devices| devices.len().max(1));
                return (0..count).map(|_| Err(error.clone())).collect();
            }
        };
        let body = &body;
        self.scope(|scope| {
            let start = |world: Collective| {
                scope.start(format!("rank {}", world.rank()), move || body(&world))
            };
            let threads: Vec<_> = ranks.into_iter().map(start).collect();
            threads.into_iter().map(JoinHandle::join).collect()
        })
    }

    /// The time on the virtual clock. Calls take none: it moves when the host waits.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.simulator.clock.now())
    }

    /// Lets `duration` pass on the virtual clock, as if this thread computed for so long.
    pub fn sleep(&self, duration: Duration) {
        let simulator = &self.simulator;
        simulator
            .threads
            .sleep_until(simulator.clock.now().saturating_add(nanoseconds(duration)));
    }

    /// The operations so far, with their times. Work behind a host function or a collective that not
    /// all ranks have called is not in it yet.
    pub fn trace(&self) -> Trace {
        let trace = self.simulator.with(|machine| Ok(machine.recorder.trace()));
        trace.unwrap_or_else(|_| crate::trace::Recorder::default().trace())
    }

    /// The waits that gpulane has inferred so far, one for each pair of source lines.
    ///
    /// No wait is needed for work that is known to be complete, so [`Schedule::Latest`] shows most.
    pub fn inferred_waits(&self) -> Vec<InferredWait> {
        self.simulator
            .with(|machine| Ok(machine.recorder.waits.clone()))
            .unwrap_or_default()
    }

    /// Adds a fault, counted from now.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if it could never strike.
    pub fn inject(&self, fault: Fault) -> Result<()> {
        fault
            .objection(self.devices.clone()?.len())
            .map_or(Ok(()), Err)?;
        self.simulator.with(|machine| {
            machine.inject(fault);
            Ok(())
        })
    }
}

impl fmt::Debug for Mock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mock")
            .field("devices", &self.simulator.settings.devices)
            .field("schedule", &self.schedule())
            .field("now", &self.now())
            .finish()
    }
}
