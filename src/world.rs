//! The communicator of all the processes that a launcher has started.

use std::sync::Mutex;

use gpu_core::backend::setting;
use gpu_core::internal::{WeakCollective, lock};
use gpu_core::{
    Collective, CommunicatorOptions, Device, Error, ErrorKind, Invitation, Meeting, Result,
};
use gpu_net::{FileStore, Launcher, Place};

use crate::Choice;

/// A process's place in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// Its rank.
    pub rank: usize,
    /// How many processes the job has.
    pub size: usize,
    /// Its rank among those on its host.
    pub local_rank: usize,
    /// Whether the job has processes on other hosts.
    pub spans_hosts: bool,
    launcher: Option<&'static Launcher>,
}

impl Placement {
    /// What the launcher's variables say, or rank 0 of 1 if there is no launcher. This contacts nobody.
    ///
    /// With no launcher, `GPULANE_RANK`, `GPULANE_SIZE` and `GPULANE_LOCAL_RANK` serve.
    pub fn from_settings() -> Result<Self> {
        Ok(Self::of(Place::read(&setting)?))
    }

    /// The launcher's name, such as `Open MPI`.
    pub fn launcher(&self) -> Option<&'static str> {
        self.launcher.map(|launcher| launcher.name)
    }

    fn of(
        Place {
            rank,
            size,
            local_rank,
            spans_hosts,
            launcher,
        }: Place,
    ) -> Self {
        Self {
            rank,
            size,
            local_rank,
            spans_hosts,
            launcher,
        }
    }
}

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
    let place = Place::read(&setting)?;
    let Place { rank, size, .. } = place;
    if size == 1 {
        return Ok(Collective::connect(std::slice::from_ref(device), options)?.remove(0));
    }
    if let Some(invitation) = given_invitation(&place)? {
        return Collective::join(device, rank, size, &invitation, options);
    }
    let store = FileStore::next(&place, &setting)?;
    if rank > 0 {
        return Collective::join(
            device,
            rank,
            size,
            &store.read(options.timeout)?.to_string().parse()?,
            options,
        );
    }
    let meeting = Meeting::open("127.0.0.1:0")?;
    let _published = store.publish(&meeting.invitation().to_string().parse()?)?;
    meeting.start(device, size, options)
}

/// Where the settings say to meet. There is no need for any on one host.
fn given_invitation(place: &Place) -> Result<Option<Invitation>> {
    let missing = |what: &str| Error::new(ErrorKind::InvalidArgument, what);
    let address = match setting("GPULANE_ADDRESS") {
        Some(address) => address,
        None if !place.spans_hosts => return Ok(None),
        None => gpu_net::torch_address(&setting).ok_or_else(|| {
            missing("this job spans several hosts: set GPULANE_ADDRESS to a host:port on rank 0's host, and GPULANE_TOKEN to a secret, for every rank")
        })?,
    };
    let token = setting("GPULANE_TOKEN")
        .ok_or_else(|| missing("ranks that meet at an address need GPULANE_TOKEN: set it to the same secret for every rank, such as the output of `uuidgen`"))?;
    Invitation::new(&address, &token)
        .map(Some)
        .map_err(|cause| Error::caused_by(cause.kind(), "GPULANE_ADDRESS or GPULANE_TOKEN", cause))
}
