//! The host's time for one call.

use std::hint::black_box;

use cudarc::driver::{LaunchConfig, PushKernelArg, result, sys};
use gpulane::Grid;

use crate::Outcome;
use crate::rig::{BLOCK, Rig, address};
use crate::timing::{compare, each};

/// Few enough that the driver's queue never fills, so the host is timed and not the device.
const LAUNCHES: usize = 500;

pub fn launch(rig: &Rig) -> Outcome {
    const LEN: usize = BLOCK as usize;
    // Several streams are open and have used the inputs, as in a real program.
    let streams = ["compute", "copies", "reduce", "spare"].map(|name| rig.device.stream(name));
    let streams = streams.into_iter().collect::<Result<Vec<_>, _>>()?;
    let (a, b) = (
        streams[1].upload(&[1.0f32; LEN])?,
        streams[2].upload(&[2.0f32; LEN])?,
    );
    let c = std::cell::RefCell::new(streams[3].zeros::<f32>(LEN)?);
    let ours = || {
        let c = &mut *c.borrow_mut();
        let time = each(LAUNCHES, || {
            Ok(streams[0].launch(&rig.add, Grid::threads(LEN), (&a, &b, &mut *c, 1u32))?)
        })?;
        streams[0].sync()?;
        Ok(time)
    };

    let peers = [(); 4]
        .map(|()| rig.context.new_stream())
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?;
    let (peer_a, peer_b) = (
        peers[1].clone_htod(&[1.0f32; LEN])?,
        peers[2].clone_htod(&[2.0f32; LEN])?,
    );
    let mut peer_c = peers[3].alloc_zeros::<f32>(LEN)?;
    let buffers = [&peer_a, &peer_b, &peer_c].map(|buffer| address(buffer, &peers[0]));
    rig.context.synchronize()?;
    let mut raw = || {
        // SAFETY: the buffers have `LEN` floats, and each batch ends with its stream idle.
        let time = each(LAUNCHES, || unsafe {
            rig.raw_launch(peers[0].cu_stream(), buffers, LEN, 1)
        })?;
        peers[0].synchronize()?;
        Ok(time)
    };
    let mut safe = || {
        let config = LaunchConfig {
            grid_dim: (1, 1, 1),
            block_dim: (BLOCK, 1, 1),
            shared_mem_bytes: 0,
        };
        let time = each(LAUNCHES, || {
            let mut launch = peers[0].launch_builder(&rig.safe_add);
            launch
                .arg(&peer_a)
                .arg(&peer_b)
                .arg(&mut peer_c)
                .arg(&LEN)
                .arg(&1u32);
            // SAFETY: these are the kernel's parameters, and the buffers have `LEN` floats.
            Ok(unsafe { launch.launch(config) }.map(drop)?)
        })?;
        peers[0].synchronize()?;
        Ok(time)
    };
    compare(
        "Launch with 3 buffers",
        301,
        None,
        &mut [
            ("raw cuLaunchKernel", &mut raw),
            ("cudarc safe", &mut safe),
            ("gpulane", &mut || rig.without_context(ours)),
            ("gpulane, on a thread that has the context", &mut { ours }),
        ],
    )?;
    assert_eq!(streams[0].download(&*c.borrow())?.wait()?, [3.0; LEN]);
    Ok(())
}

pub fn allocate(rig: &Rig) -> Outcome {
    const BYTES: usize = 1 << 20;
    const CALLS: usize = 2000;
    let (stream, peer) = (rig.device.stream("allocate")?, rig.context.new_stream()?);
    // SAFETY: the device is valid, and the threshold is the 64-bit value that the attribute takes.
    // Without it the driver's pool would give its memory back at each sync, and never be warm.
    unsafe {
        let pool = result::device::get_default_mem_pool(rig.context.cu_device())?;
        let mut keep_all = u64::MAX;
        sys::cuMemPoolSetAttribute(
            pool,
            sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
            (&raw mut keep_all).cast(),
        )
        .result()?;
    }
    let mut raw = || {
        each(CALLS, || {
            // SAFETY: the stream is alive, and the memory is freed once.
            Ok(unsafe {
                result::free_async(
                    result::malloc_async(peer.cu_stream(), BYTES)?,
                    peer.cu_stream(),
                )
            }?)
        })
    };
    // SAFETY: the memory is never read.
    let mut safe = || each(CALLS, || Ok(unsafe { peer.alloc::<u8>(BYTES) }.map(drop)?));
    let mut ours = || {
        each(CALLS, || {
            Ok(black_box(stream.empty::<u8>(black_box(BYTES))).map(drop)?)
        })
    };
    let contenders = &mut [
        ("raw cuMemAllocAsync + cuMemFreeAsync", &mut raw as _),
        ("cudarc safe", &mut safe as _),
        ("gpulane", &mut ours as _),
    ];
    compare("Allocate and drop 1 MiB", 101, None, contenders).map(drop)
}
