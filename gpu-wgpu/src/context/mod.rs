//! An open `wgpu::Device`, and the one way to call it that cannot panic.

mod bind_groups;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{self, Poll, Waker};

use gpu_core::internal::{Forks, panic_text};
use gpu_core::{Error, ErrorKind, Result};
use wgpu::{ErrorFilter, wgc};

use crate::exit::Pass;

pub use bind_groups::{BindGroups, Key};

pub static FORKS: Forks = Forks::new("wgpu");

/// What a device is opened from.
#[derive(Clone)]
pub enum Source {
    Adapter(wgpu::Adapter),
    Device(wgpu::Device, wgpu::Queue),
}

/// A number for a resource that no other has had, so that a cache cannot mistake one for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(u64);

impl Id {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// What everything of one device shares.
pub struct Context {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub limits: wgpu::Limits,
    /// Whether the device itself keeps each access to a buffer inside its binding.
    pub is_robust: bool,
    pub bind_groups: BindGroups,
    // `wgpu::Device::poll` panics once the device is lost. The layer below it returns the error.
    core_device: Arc<wgc::device::Device>,
    core_queue: Arc<wgc::device::queue::Queue>,
    loss: Arc<OnceLock<Error>>,
}

/// Where a submission stands in wgpu's queue. `None` if it had ended by the time that we asked.
#[derive(Clone, Copy, Debug)]
pub struct Ticket(Option<u64>);

impl Ticket {
    pub const ENDED: Self = Self(None);
}

impl Context {
    /// Opens a device with all that `adapter` offers.
    pub fn request(adapter: &wgpu::Adapter, wanted: wgpu::Features) -> Result<Self> {
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("gpulane"),
            required_features: adapter.features() & wanted,
            required_limits: adapter.limits(),
            // SAFETY: the only experimental feature that is wanted is cooperative matrices. What naga
            // leaves unchecked of those, `gpu-wgsl` refuses or `kernel::rewrite::tiles` bounds.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let (device, queue) = catching(|| at_once(adapter.request_device(&descriptor)))
            .and_then(|opened| opened.ok_or_else(|| "the adapter is not a native one".to_owned()))
            .and_then(|opened| opened.map_err(|cause| cause.to_string()))
            .map_err(|cause| {
                let text = format!("cannot open {}", adapter.get_info().name);
                Error::caused_by(ErrorKind::Unavailable, text, cause)
            })?;
        let context = Self::wrap(device, queue)?;

        let loss = context.loss.clone();
        context.device.set_device_lost_callback(move |why, text| {
            loss.get_or_init(|| lost(format!("{why:?}. {text}").trim_end()));
        });
        let loss = context.loss.clone();
        context.device.on_uncaptured_error(Arc::new(move |cause| {
            loss.get_or_init(|| lost(cause.to_string()));
        }));
        Ok(context)
    }

    /// Shares a device, and leaves its handlers as they are.
    pub fn wrap(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        let Some((core_device, core_queue)) = device.as_core().zip(queue.as_core()) else {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "only wgpu's native devices can be wrapped",
            ));
        };
        let own_queue = core_device.get_queue();
        if !own_queue.is_some_and(|own| Arc::ptr_eq(&own, &core_queue)) {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "the `wgpu::Queue` belongs to another `wgpu::Device`\n\
                 help: pass the pair that `request_device` returned",
            ));
        }
        Ok(Self {
            limits: device.limits(),
            is_robust: crate::vulkan::is_robust(&device),
            device,
            queue,
            bind_groups: BindGroups::default(),
            core_device,
            core_queue,
            loss: Arc::default(),
        })
    }

    /// Fails once the device is lost, always with the first cause.
    #[inline]
    pub fn check(&self) -> Result<()> {
        FORKS.check()?;
        match self.loss.get() {
            Some(error) => Err(error.clone()),
            None if self.core_device.is_valid() => Ok(()),
            None => Err(self.lose(lost("it was destroyed, or its driver gave it up"))),
        }
    }

    /// Gives the device up, and returns the error that says why.
    #[cold]
    pub fn lose(&self, cause: Error) -> Error {
        let fatal = || match cause.kind() {
            ErrorKind::DeviceLost => cause,
            _ => lost(cause),
        };
        self.loss.get_or_init(fatal).clone()
    }

    /// Runs `calls`, and turns whatever wgpu has against them into an error. A validation error gets
    /// the kind `invalid`, and all say that we could not do `what`.
    pub fn guard<T>(&self, invalid: ErrorKind, what: &str, calls: impl FnOnce() -> T) -> Result<T> {
        self.check()?;
        let outcome = catching(|| self.scoped(invalid, what, calls));
        // Scopes say nothing once the device is lost, and its resources are hollow.
        self.check()?;
        outcome.unwrap_or_else(|cause| {
            let text = format!("wgpu panicked when asked to {what}");
            Err(Error::caused_by(invalid, text, cause))
        })
    }

    fn scoped<T>(&self, invalid: ErrorKind, what: &str, calls: impl FnOnce() -> T) -> Result<T> {
        let validation = self.device.push_error_scope(ErrorFilter::Validation);
        let internal = self.device.push_error_scope(ErrorFilter::Internal);
        let memory = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let value = calls();
        // Running out of memory leaves a hollow resource, of which the other scopes then complain.
        let caught = [
            (ErrorKind::OutOfMemory, at_once(memory.pop())),
            (invalid, at_once(internal.pop())),
            (invalid, at_once(validation.pop())),
        ];
        for (kind, cause) in caught {
            if let Some(cause) = cause.flatten() {
                let cause = cause.to_string().trim_end().to_owned();
                return Err(Error::caused_by(kind, format!("cannot {what}"), cause));
            }
        }
        Ok(value)
    }

    pub fn buffer(
        &self,
        label: &str,
        bytes: u64,
        usage: wgpu::BufferUsages,
    ) -> Result<wgpu::Buffer> {
        self.guard(ErrorKind::Unsupported, "allocate a buffer", || {
            self.device.create_buffer(&wgpu::BufferDescriptor {
                label: Some(label),
                size: bytes,
                usage,
                mapped_at_creation: false,
            })
        })
    }

    /// Stands for all that has been submitted so far.
    pub fn ticket(&self) -> Ticket {
        Ticket(self.core_queue.on_submitted_work_done(Box::new(|| {})))
    }

    /// Blocks until the device has stopped working on `ticket`, and lets wgpu run its callbacks.
    pub fn wait(&self, ticket: Ticket) -> Result<()> {
        let how = match ticket.0 {
            Some(index) => wgpu::wgt::PollType::Wait {
                submission_index: Some(index),
                timeout: None,
            },
            None => wgpu::wgt::PollType::Poll,
        };
        // A program that shares the device has callbacks of its own, which run in here.
        catching(|| self.core_device.poll(how))
            .and_then(|status| status.map_err(|cause| cause.to_string()))
            .map_err(|cause| self.lose(lost(cause)))?;
        self.check()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("loss", &self.loss.get())
            .finish_non_exhaustive()
    }
}

fn lost(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::caused_by(ErrorKind::DeviceLost, "the wgpu device is lost", cause)
}

/// The output of one of wgpu's futures, which are ready from the start on every native API.
pub fn at_once<F: Future>(future: F) -> Option<F::Output> {
    match pin!(future).poll(&mut task::Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

/// Turns a panic into its message.
pub fn catching<T>(calls: impl FnOnce() -> T) -> Result<T, String> {
    let _pass = Pass::take();
    catch_unwind(AssertUnwindSafe(calls)).map_err(|payload| panic_text(&*payload).to_owned())
}
