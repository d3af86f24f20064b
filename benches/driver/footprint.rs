//! Ten million calls with no wait by the host, to see that memory stays flat.

use gpulane::{Grid, range};

use crate::Outcome;
use crate::heap;
use crate::rig::{BLOCK, Rig};

fn resident() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))
        .map_or("unknown", str::trim)
        .to_owned()
}

pub fn run(rig: &Rig) -> Outcome {
    const LEN: usize = BLOCK as usize;
    const CALLS_IN_A_STEP: usize = 10;
    let device = &rig.device;
    device.pool().trim();
    device.pinned_pool().trim();
    let (first, second) = (device.stream("first")?, device.stream("second")?);
    let (one, mut total) = (first.upload(&[1.0f32; LEN])?, first.zeros::<f32>(4 * LEN)?);
    let before = heap::live_on_this_thread();
    println!("\nTen million calls on two streams");
    for step in 0..10_000_000 / CALLS_IN_A_STEP {
        range!("step {step}");
        let part = step % 4 * LEN..(step % 4 + 1) * LEN;
        let mut scratch = first.empty::<f32>(LEN)?;
        first.launch(
            &rig.add,
            Grid::threads(LEN),
            (total.slice(part.clone())?, &one, &mut scratch, 1u32),
        )?;
        second.wait(&first.record()?)?;
        let mut spare = second.empty::<f32>(LEN)?;
        second.write(&[0.0; 4], spare.slice_mut(..4)?)?;
        second.copy(&scratch, total.slice_mut(part)?)?;
        drop((scratch, spare));

        let calls = (step + 1) * CALLS_IN_A_STEP;
        if calls == 1_000_000 || calls.is_multiple_of(2_500_000) {
            let (pool, pinned) = (
                device.pool().stats().reserved >> 10,
                device.pinned_pool().stats().reserved >> 10,
            );
            let heap = (heap::live_on_this_thread() - before) >> 10;
            println!(
                "  after {calls:8}: heap {heap:+} KiB, resident {}, device pool {pool} KiB, pinned pool {pinned} KiB",
                resident()
            );
        }
    }
    assert_eq!(first.download(&total)?.wait()?, [250_000.0; 4 * LEN]);
    Ok(())
}
