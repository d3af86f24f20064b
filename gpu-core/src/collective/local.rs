//! Communicators whose ranks are all in this process.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use super::Collective;
use super::communicator::{Communicator, Seat};
use crate::backend::CommunicatorOptions;
use crate::error::error;
use crate::lock::lock;
use crate::order::Engine;
use crate::{Device, Result};

/// The communicators that [`Collective::local`] has made, by their devices.
#[derive(Default)]
pub(crate) struct LocalCommunicators(Mutex<HashMap<Vec<usize>, Arc<Slot>>>);

/// Stays locked while its communicator connects, so that threads which ask at once get the same one.
type Slot = Mutex<Option<Arc<Communicator>>>;

impl Collective {
    /// One rank for each of `devices`, in their order.
    ///
    /// The communicator is kept, so asking for the same list again gives the same ranks at no cost,
    /// unless it has failed. Each thread may ask for itself and keep just its own rank.
    ///
    /// Since anyone may ask again, a rank does not leave when its handles are dropped, unless a panic
    /// drops the last. A rank that stops calling gives the others `Timeout`. With
    /// [`connect`](Self::connect) they get `PeerLost` at once.
    ///
    /// ```
    /// # use gpu_core::{Buffer, Collective, Device, Reduce, Stream};
    /// # fn sum(devices: &[Device], streams: &[Stream], buffers: &mut [Buffer<f32>]) -> gpu_core::Result<()> {
    /// for rank in Collective::local(devices)? {
    ///     rank.all_reduce(&streams[rank.rank()], &mut buffers[rank.rank()], Reduce::Sum)?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` for no devices or one twice, `WrongDevice` for several backends, and
    /// `Unavailable` on CUDA without NCCL.
    pub fn local(devices: &[Device]) -> Result<Vec<Self>> {
        let (engine, indices) = family(devices)?;
        let slot = Arc::clone(
            lock(&engine.communicators.0)
                .entry(indices.clone())
                .or_default(),
        );
        let mut kept = lock(&slot);
        if let Some(communicator) = kept.as_ref().filter(|communicator| communicator.reseat()) {
            return Ok(seat_all(communicator, devices));
        }
        let communicator =
            Communicator::connect(engine, indices, CommunicatorOptions::from_settings()?)?;
        communicator.lock().kept = true;
        let failed = kept.replace(communicator.clone());
        drop(kept);
        if let Some(failed) = failed {
            // A mismatch has left its earlier rounds running.
            failed.lock().kept = false;
            failed.outlive_running();
        }
        Ok(seat_all(&communicator, devices))
    }

    /// Like [`local`](Self::local), but always a new communicator, with its own options. A rank
    /// leaves when its last handle is dropped.
    pub fn connect(devices: &[Device], options: &CommunicatorOptions) -> Result<Vec<Self>> {
        let (engine, indices) = family(devices)?;
        Ok(seat_all(
            &Communicator::connect(engine, indices, options.clone())?,
            devices,
        ))
    }
}

fn family(devices: &[Device]) -> Result<(&Arc<Engine>, Vec<usize>)> {
    let first = devices
        .first()
        .ok_or_else(|| error!(InvalidArgument, "a communicator needs at least one device"))?;
    let mut seen = HashSet::new();
    for device in devices {
        first.check_family(device, "a rank's device")?;
        if !seen.insert(device.index) {
            return Err(error!(
                InvalidArgument,
                "{device} is listed twice; each rank needs a device of its own"
            ));
        }
    }
    Ok((&first.engine, devices.iter().map(Device::index).collect()))
}

fn seat_all(communicator: &Arc<Communicator>, devices: &[Device]) -> Vec<Collective> {
    let seat = |(member, device): (usize, &Device)| {
        Collective::new(
            device.clone(),
            Seat {
                communicator: communicator.clone(),
                member,
            },
        )
    };
    devices.iter().enumerate().map(seat).collect()
}

impl Communicator {
    pub fn connect(
        engine: &Arc<Engine>,
        devices: Vec<usize>,
        options: CommunicatorOptions,
    ) -> Result<Arc<Self>> {
        options.check()?;
        devices
            .iter()
            .try_for_each(|&device| engine.lock().check_device(device))?;
        let raw: Vec<_> = devices
            .iter()
            .map(|&device| &*engine.devices[device].raw)
            .collect();
        let ranks = engine.backend.connect(&raw, &options);
        let ranks = ranks
            .map_err(|cause| options.explain(cause))?
            .unwrap_or_default();
        let communicator = Self::new(engine, devices, options, None);
        communicator.lock().raw = ranks.into_iter().map(Arc::from).collect();
        Ok(communicator)
    }

    /// Adds a seat for each member, unless the communicator has failed.
    fn reseat(&self) -> bool {
        let mut state = self.lock();
        if state.failure.is_none() {
            state
                .members
                .iter_mut()
                .for_each(|member| member.seats += 1);
            state.gone.clear();
        }
        state.failure.is_none()
    }
}
