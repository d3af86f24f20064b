//! Data that lives on the host and is needed on every device.

mod init_lock;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

pub(crate) use init_lock::InitLock;

use crate::backend::Origin;
use crate::id::Table;
use crate::{Device, Event, Result, Stream};

/// Host data that knows how to put itself on a device. Wrap it in a [`Mirrored`].
pub trait MirroredProduct: Send + Sync + 'static {
    /// The device's copy: a buffer, or a struct of several.
    type OnDevice: Send + Sync + 'static;

    /// Queues the work that makes the copy on `stream`, which is private to this call. It need not
    /// wait for that work, and may launch kernels and use other mirrored products.
    fn to_device(&self, stream: &Stream) -> Result<Self::OnDevice>;
}

/// A [`MirroredProduct`], with one copy on each device that has asked for it.
///
/// Clones share the copies, which are freed when the last clone and its queued work are gone. For
/// data that changes during a job, see [`IntervalStore`](crate::IntervalStore).
///
/// ```
/// # use gpu_core::{Buffer, Mirrored, MirroredProduct, Result, Stream};
/// # let stream = gpu_mock::Mock::builder().build().device(0)?.stream("main")?;
/// struct Gains(Vec<f32>);
///
/// impl MirroredProduct for Gains {
///     type OnDevice = Buffer<f32>;
///
///     fn to_device(&self, stream: &Stream) -> Result<Buffer<f32>> {
///         stream.upload(&self.0)
///     }
/// }
///
/// let gains = Mirrored::new(Gains(vec![0.5, 2.0]));
/// assert_eq!(stream.download(gains.get(&stream)?)?.wait()?, gains.host().0);
/// # Ok::<(), gpu_core::Error>(())
/// ```
pub struct Mirrored<P: MirroredProduct>(Arc<Shared<P>>);

struct Shared<P: MirroredProduct> {
    product: P,
    replicas: Table<OnceLock<Box<Replica<P::OnDevice>>>>,
}

struct Replica<D> {
    value: D,
    ready: Event,
    /// For each queue, the serial number of the last stream there that has waited for `ready`.
    ordered: Table<AtomicU64>,
}

impl<P: MirroredProduct> Mirrored<P> {
    /// Wraps `product`. Nothing is transferred yet.
    pub fn new(product: P) -> Self {
        Self(Arc::new(Shared {
            product,
            replicas: Table::default(),
        }))
    }

    /// The product itself.
    pub fn host(&self) -> &P {
        &self.0.product
    }

    /// The copy on `stream`'s device, ready for the work that is queued on `stream` from now on.
    ///
    /// The first call for a device runs [`to_device`](MirroredProduct::to_device), and other threads
    /// wait for that one. From a stream's second call on, this takes no lock.
    ///
    /// # Errors
    ///
    /// That of `to_device`, which the next call then runs again. `Deadlock` if the product needs
    /// itself.
    #[track_caller]
    #[inline]
    pub fn get(&self, stream: &Stream) -> Result<&P::OnDevice> {
        let slot = self.0.replicas.get(stream.device().opened().id.0);
        match slot.get() {
            Some(replica)
                if replica
                    .ordered
                    .get(stream.queue().queue.id.0)
                    .load(Ordering::Acquire)
                    == stream.queue().serial =>
            {
                Ok(&replica.value)
            }
            _ => self.prepare(stream),
        }
    }

    #[cold]
    #[track_caller]
    fn prepare(&self, stream: &Stream) -> Result<&P::OnDevice> {
        let replica = self.replica(stream.device(), Origin::caller())?;
        stream.wait(&replica.ready)?;
        // A wait that is captured does nothing for the stream's work after the capture.
        if !stream.is_capturing() {
            let ordered = replica.ordered.get(stream.queue().queue.id.0);
            ordered.store(stream.queue().serial, Ordering::Release);
        }
        Ok(&replica.value)
    }

    /// Makes sure of the copy on `device`, and orders no stream after it.
    pub(crate) fn transfer_to(&self, device: &Device, origin: Origin) -> Result<()> {
        self.replica(device, origin).map(drop)
    }

    fn replica(&self, device: &Device, origin: Origin) -> Result<&Replica<P::OnDevice>> {
        let slot = self.0.replicas.get(device.opened().id.0);
        if let Some(replica) = slot.get() {
            return Ok(replica);
        }
        let name = std::any::type_name::<P>();
        let what = || format!("the copy of `{name}` on {device}");
        let address = std::ptr::from_ref(slot).addr();
        let _lock = InitLock::take(address, &what, device.runtime().scheduler(), origin)?;
        if let Some(replica) = slot.get() {
            return Ok(replica);
        }
        let private = device.stream(&format!("mirror {name}"))?;
        let replica = Box::new(Replica {
            value: self.host().to_device(&private)?,
            ready: private.event(false, origin)?,
            ordered: Table::default(),
        });
        device.family.captures.predate(&replica.ready.sync);
        Ok(slot.get_or_init(|| replica))
    }
}

impl<P: MirroredProduct> Clone for Mirrored<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: MirroredProduct> fmt::Debug for Mirrored<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mirrored<{}>", std::any::type_name::<P>())
    }
}
