//! The communicator of all the processes that a launcher has started.

mod launcher;
mod noticeboard;

use std::sync::Mutex;

use gpu_core::backend::setting;
use gpu_core::internal::{WeakCollective, lock};
use gpu_core::{
    Collective, CommunicatorOptions, Device, Error, ErrorKind, Invitation, Meeting, Result,
};
pub use launcher::Placement;
use noticeboard::Notice;

use crate::Choice;

/// This process's rank among all that `mpirun`, `srun` or `torchrun` has started, or a world of one.
///
/// The first call blocks until every rank has made it. Later calls give the same rank for as long as
/// a handle to it is alive, so keep one. The device is picked by local rank, unless `GPULANE_DEVICE`
/// names one.
///
/// Ranks on one host need no settings. Across hosts, set `GPULANE_ADDRESS` to a `host:port` of rank
/// 0's host, and `GPULANE_TOKEN` to a secret.
///
/// # Errors
///
/// `Timeout`, naming the ranks that did not come within `GPULANE_TIMEOUT`. `Unavailable` if there is
/// no device, or on CUDA no NCCL.
#[track_caller]
pub fn world() -> Result<Collective> {
    static WORLD: Mutex<Option<WeakCollective>> = Mutex::new(None);
    let mut kept = lock(&WORLD);
    if let Some(world) = kept.as_ref().and_then(WeakCollective::upgrade) {
        return Ok(world);
    }
    let choice = Choice::from_settings()?;
    let devices = choice.devices()?;
    let local_rank = Placement::from_settings()?.local_rank;
    let world = world_with(
        &devices[choice.index().unwrap_or(local_rank % devices.len())],
        &CommunicatorOptions::from_settings()?,
    )?;
    *kept = Some(WeakCollective::new(&world));
    Ok(world)
}

/// Like [`world`], on a device and with options of your choice. Each call makes a new communicator.
#[track_caller]
pub fn world_with(device: &Device, options: &CommunicatorOptions) -> Result<Collective> {
    let place = Placement::from_settings()?;
    let Placement { rank, size, .. } = place;
    if size == 1 {
        return Ok(Collective::connect(std::slice::from_ref(device), options)?.remove(0));
    }
    if let Some(invitation) = given_invitation(&place)? {
        return Collective::join(device, rank, size, &invitation, options);
    }
    let notice = Notice::next(&place)?;
    if rank > 0 {
        return Collective::join(device, rank, size, &notice.read(options.timeout)?, options);
    }
    let meeting = Meeting::open("127.0.0.1:0")?;
    let _posted = notice.post(meeting.invitation())?;
    meeting.start(device, size, options)
}

/// Where the settings say to meet. There is no need for any on one host.
fn given_invitation(place: &Placement) -> Result<Option<Invitation>> {
    let missing = |what: &str| Error::new(ErrorKind::InvalidArgument, what);
    let address = match setting("GPULANE_ADDRESS") {
        Some(address) => address,
        None if !place.spans_hosts => return Ok(None),
        None => launcher::torch_address().ok_or_else(|| {
            missing("this job spans several hosts: set GPULANE_ADDRESS to a host:port on rank 0's host, and GPULANE_TOKEN to a secret, for every rank")
        })?,
    };
    let token = setting("GPULANE_TOKEN")
        .ok_or_else(|| missing("ranks that meet at an address need GPULANE_TOKEN: set it to the same secret for every rank, such as the output of `uuidgen`"))?;
    Invitation::new(&address, &token)
        .map(Some)
        .map_err(|cause| Error::caused_by(cause.kind(), "GPULANE_ADDRESS or GPULANE_TOKEN", cause))
}
