//! Copies between the host and the device.

use std::cell::RefCell;

use cudarc::driver::{CudaStream, DriverError, result, sys};

use crate::Outcome;
use crate::rig::{Rig, address};
use crate::timing::{compare, each};

const LARGE: usize = 256 << 20;

fn pattern(len: usize) -> Vec<u8> {
    (0..len)
        .map(|at| (at.wrapping_mul(2_654_435_761) >> 13) as u8)
        .collect()
}

/// The driver's own copies. Each benchmark waits for them before it touches the host's side again.
struct Raw<'a> {
    buffer: sys::CUdeviceptr,
    len: usize,
    stream: &'a CudaStream,
}

impl Raw<'_> {
    fn upload(&self, from: &[u8]) -> Result<(), DriverError> {
        // SAFETY: both ends have `len` bytes, and outlive the wait for the copy.
        unsafe {
            result::memcpy_htod_async(self.buffer, &from[..self.len], self.stream.cu_stream())
        }
    }

    fn download(&self, to: &mut [u8]) -> Result<(), DriverError> {
        // SAFETY: both ends have `len` bytes, and outlive the wait for the copy.
        unsafe {
            result::memcpy_dtoh_async(&mut to[..self.len], self.buffer, self.stream.cu_stream())
        }
    }
}

pub fn pinned(rig: &Rig) -> Outcome {
    let (stream, peer) = (rig.device.stream("pinned")?, rig.context.new_stream()?);
    let data = pattern(LARGE);
    // The raw copies use gpulane's pinned memory too: two allocations can differ by 5%, by where they lie.
    let (host, mut buffer) = (
        RefCell::new(rig.device.pinned::<u8>(LARGE)?),
        stream.empty::<u8>(LARGE)?,
    );
    host.borrow_mut().write()?.copy_from_slice(&data);
    // SAFETY: it is written before it is read. Flags of zero ask for plain pinned memory.
    let mut peer_host = unsafe { rig.context.alloc_pinned_with_flags::<u8>(LARGE, 0) }?;
    peer_host.as_mut_slice()?.copy_from_slice(&data);
    let mut peer_buffer = peer.alloc_zeros::<u8>(LARGE)?;
    let raw = Raw {
        buffer: address(&peer_buffer, &peer),
        len: peer_buffer.len(),
        stream: &peer,
    };
    let theirs = |queued: Result<(), _>| Ok(queued.and_then(|()| peer.synchronize())?);
    let ours = |queued: gpulane::Result<()>| Ok(queued.and_then(|()| stream.sync())?);

    compare(
        "256 MiB from pinned memory",
        21,
        Some(LARGE),
        &mut [
            ("raw", &mut || {
                each(1, || theirs(raw.upload(&host.borrow().read()?)))
            }),
            ("cudarc safe", &mut || {
                each(1, || theirs(peer.memcpy_htod(&peer_host, &mut peer_buffer)))
            }),
            ("gpulane", &mut || {
                each(1, || ours(stream.copy(&*host.borrow(), &mut buffer)))
            }),
        ],
    )?;
    compare(
        "256 MiB into pinned memory",
        21,
        Some(LARGE),
        &mut [
            ("raw", &mut || {
                each(1, || theirs(raw.download(&mut host.borrow_mut().write()?)))
            }),
            ("cudarc safe", &mut || {
                each(1, || theirs(peer.memcpy_dtoh(&peer_buffer, &mut peer_host)))
            }),
            ("gpulane", &mut || {
                each(1, || ours(stream.copy(&buffer, &mut *host.borrow_mut())))
            }),
        ],
    )?;
    let mut host = host.into_inner();
    host.write()?.fill(0);
    stream.copy(&buffer, &mut host)?;
    assert!(*host.read()? == *data);
    Ok(())
}

pub fn slices(rig: &Rig) -> Outcome {
    slices_of(rig, "256 MiB", LARGE, 11, 1)?;
    slices_of(rig, "4 MiB", 4 << 20, 31, 4)?;
    slices_of(rig, "4 KiB", 4 << 10, 101, 100)
}

fn slices_of(rig: &Rig, size: &str, len: usize, batches: usize, calls: usize) -> Outcome {
    let (stream, peer) = (rig.device.stream("slices")?, rig.context.new_stream()?);
    let data = pattern(len);
    let (mut buffer, mut peer_buffer) = (stream.empty::<u8>(len)?, peer.alloc_zeros::<u8>(len)?);
    let raw = Raw {
        buffer: address(&peer_buffer, &peer),
        len: peer_buffer.len(),
        stream: &peer,
    };
    let rate = (calls < 100).then_some(len);

    // Once with a wait after each copy, and for small ones also with one wait after them all.
    for run in [1, calls]
        .into_iter()
        .take(if rate.is_some() { 1 } else { 2 })
    {
        let time = |copy: &mut dyn FnMut() -> Outcome, sync: &dyn Fn() -> Outcome| {
            each(calls / run, || {
                (0..run).try_for_each(|_| copy()).and_then(|()| sync())
            })
            .map(|time| time / run as f64)
        };
        let (theirs, ours) = (|| Ok(peer.synchronize()?), || Ok(stream.sync()?));
        compare(
            &format!("{size} from an ordinary slice, with a wait after every {run}"),
            batches,
            rate,
            &mut [
                ("raw", &mut || time(&mut || Ok(raw.upload(&data)?), &theirs)),
                ("cudarc safe", &mut || {
                    time(
                        &mut || Ok(peer.memcpy_htod(&data, &mut peer_buffer)?),
                        &theirs,
                    )
                }),
                ("gpulane", &mut || {
                    rig.without_context(|| {
                        time(&mut || Ok(stream.write(&data, &mut buffer)?), &ours)
                    })
                }),
            ],
        )?;
    }

    let [mut raw_out, mut peer_out, mut out] = [(); 3].map(|()| vec![1u8; len]);
    compare(
        &format!("{size} into an ordinary slice"),
        batches,
        rate,
        &mut [
            ("raw", &mut || {
                each(calls, || {
                    Ok(raw
                        .download(&mut raw_out)
                        .and_then(|()| peer.synchronize())?)
                })
            }),
            ("cudarc safe", &mut || {
                each(calls, || {
                    Ok(peer
                        .memcpy_dtoh(&peer_buffer, &mut peer_out)
                        .and_then(|()| peer.synchronize())?)
                })
            }),
            ("gpulane", &mut || {
                rig.without_context(|| each(calls, || Ok(stream.read(&buffer, &mut out)?)))
            }),
        ],
    )?;
    assert!(out == data && raw_out == data);
    Ok(())
}
