//! The backend under test, and the settings of a run.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gpu_core::backend::{self, Backend, Device, DeviceInfo};
use gpu_core::{Error, ErrorKind, Result};

/// A backend to test, and how hard.
#[derive(Clone)]
pub struct Subject {
    name: String,
    open: Arc<dyn Fn() -> Result<Arc<dyn Backend>> + Send + Sync>,
    pub(crate) device: usize,
    expected_failures: Vec<(String, String)>,
    pub(crate) may_be_unavailable: bool,
    pub(crate) programs: u32,
    pub(crate) seed: u64,
    pub(crate) time_limit: Duration,
}

/// A fresh instance of a backend, with the chosen device first.
pub(crate) struct Opened {
    pub devices: Vec<Arc<dyn Device>>,
    pub backend: Arc<dyn Backend>,
}

impl Subject {
    /// `open` makes a fresh instance of the backend, once or more for each case. If it says
    /// `Unavailable`, the cases are reported as ignored.
    pub fn new(
        name: &str,
        open: impl Fn() -> Result<Arc<dyn Backend>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.to_owned(),
            open: Arc::new(open),
            device: 0,
            expected_failures: Vec::new(),
            may_be_unavailable: false,
            programs: 300,
            seed: 0,
            time_limit: Duration::from_secs(120),
        }
    }

    /// Tests the backend's device `index`, not its first. Cases for several devices add the others.
    #[must_use]
    pub fn device(self, index: usize) -> Self {
        Self {
            device: index,
            ..self
        }
    }

    /// Lets the backend be `Unavailable` where `CI` is set. Otherwise that fails there.
    #[must_use]
    pub fn may_be_unavailable(self) -> Self {
        Self {
            may_be_unavailable: true,
            ..self
        }
    }

    /// Sets how many random programs of one thread run. A few of several threads and of several
    /// ranks come on top. The default is 300.
    #[must_use]
    pub fn programs(self, count: u32) -> Self {
        Self {
            programs: count,
            ..self
        }
    }

    /// Chooses other random programs. The default is 0.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets how long one case may take. The default is two minutes.
    #[must_use]
    pub fn time_limit(self, limit: Duration) -> Self {
        Self {
            time_limit: limit,
            ..self
        }
    }

    /// Says that the case whose name ends in `case` is known to fail. If it passes, that fails.
    #[must_use]
    pub fn expect_failure(mut self, case: &str, reason: &str) -> Self {
        self.expected_failures
            .push((case.to_owned(), reason.to_owned()));
        self
    }

    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the device under test is.
    ///
    /// # Errors
    ///
    /// The backend's own, or `Unavailable` if it has no such device.
    pub fn info(&self) -> Result<DeviceInfo> {
        Ok(self.instance()?.devices[0].info())
    }

    pub(crate) fn instance(&self) -> Result<Opened> {
        let backend = (self.open)()?;
        let mut devices = backend.devices()?;
        if self.device >= devices.len() {
            let (name, index, count) = (backend.name(), self.device, devices.len());
            let text = format!("there is no device {name}:{index}; the backend lists {count}");
            return Err(Error::new(ErrorKind::Unavailable, text));
        }
        devices.rotate_left(self.device);
        Ok(Opened { devices, backend })
    }

    /// How long one wait may last. It leaves the case the time to say what it waited for.
    pub(crate) fn patience(&self) -> Duration {
        (self.time_limit / 4).min(Duration::from_secs(30))
    }

    /// Applies `GPULANE_CONFORM_PROGRAMS` and `GPULANE_CONFORM_SEED`.
    pub(crate) fn with_environment(self) -> Result<Self> {
        fn number<T: std::str::FromStr>(name: &str, default: T) -> Result<T> {
            backend::setting(name).map_or(Ok(default), |text| {
                text.parse().map_err(|_| {
                    let text = format!("{name} is {text:?}; set it to a whole number");
                    Error::new(ErrorKind::InvalidArgument, text)
                })
            })
        }
        Ok(Self {
            programs: number("GPULANE_CONFORM_PROGRAMS", self.programs)?,
            seed: number("GPULANE_CONFORM_SEED", self.seed)?,
            ..self
        })
    }

    /// Why the case of this name is expected to fail, if it is.
    pub(crate) fn expected_failure(&self, case: &str) -> Option<&str> {
        let mut expected = self.expected_failures.iter();
        expected
            .find(|(end, _)| case.ends_with(end))
            .map(|(_, reason)| &**reason)
    }
}

impl fmt::Debug for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subject")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
